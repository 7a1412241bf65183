"""Whole experiments on Slurm, which advance without a client."""

import json
import os
import time
from pathlib import Path

import pytest

import hpcnb
from backends.slurm.helpers import uses_accounting, wait_for_empty_queue
from clusters.slurm import SlurmCluster
from programs import (
    RANDOM_WALK_PROGRAM,
    get_states,
    read_run_log,
    run_cli,
    run_experiment,
    submit_from_subprocess,
    write_config_file,
)


def test_demo_finishes_after_its_submitter_exits(any_slurm, demo):
    assert run_cli("submit").returncode == 0
    assert not Path("results/report_0").exists()
    wait_for_empty_queue(any_slurm)
    status = hpcnb.status("results")
    assert list(status["state"]) == ["done"] * 61
    assert set(status["host"]) == {"n1", "n2"}
    assert status["started"]["report_0"] > status["ended"].drop("report_0").max()
    assert "over 30 seeds" in read_run_log("report_0")
    table = hpcnb.collect(status.query("rate > 0"), "fitness.csv")
    mean_fitness = table.query("generation == 100").groupby("rate").fitness.mean()
    assert mean_fitness[0.01] > mean_fitness[0.1]
    array_sizes = status["job_id"].drop("report_0").str.partition("_")[0].value_counts()
    assert array_sizes.max() == (8 if any_slurm.script_variables["ACCOUNTING"] == "1" else 60)


def test_three_segments_have_the_output_of_an_uninterrupted_run(slurm):
    write_config_file("walk.py", RANDOM_WALK_PROGRAM)
    submit_from_subprocess(
        "set walltime 0.001\n7 segmented python walk.py 7 3\n7 continuous python walk.py 7 1"
    )
    wait_for_empty_queue(slurm)
    status = hpcnb.status("results")
    assert get_states(status) == {"segmented_7": "done", "continuous_7": "done"}
    assert list(status["segment"]) == [3, 1]
    assert read_run_log("segmented_7") == read_run_log("continuous_7") != ""


def test_program_without_checkpoints_times_out_once(slurm):
    status = run_experiment("set walltime 0.0006\n1 r sleep 300").iloc[0]
    assert (status["state"], status["attempt"]) == ("timeout", 1)
    assert "longer walltime" in status["reason"]


@uses_accounting
def test_partition_time_limit_sets_the_deadline_without_a_walltime(accounting_slurm):
    run_experiment("set queue short\n1 r echo $((HPCNB_DEADLINE - $(date +%s)))")
    assert 100 < int(read_run_log("r_1")) <= 114


def test_enclosing_job_variables_are_dropped_and_the_stored_environment_is_private(
    slurm, monkeypatch
):
    enclosing_variables = {
        "SLURM_JOB_ID": "987654",
        "SLURM_MEM_PER_CPU": "77",
        "CUDA_VISIBLE_DEVICES": "3",
    }
    for name, value in (enclosing_variables | {"TOKEN": "s3cret'\n$x"}).items():
        monkeypatch.setenv(name, value)
    dump_command = "python -c 'import json, os; print(json.dumps(dict(os.environ)))'"
    # The dependency causes `a` to be submitted from a node.
    submit_from_subprocess(f"1 first true\n1 a {dump_command}\nafter a first")
    wait_for_empty_queue(slurm)
    run_environment = json.loads(read_run_log("a_1"))
    assert (
        run_environment["SLURM_CONF"] == slurm.config_path
        and run_environment["TOKEN"] == "s3cret'\n$x"
    )
    assert not [
        name for name, value in enclosing_variables.items() if run_environment.get(name) == value
    ]
    for path in Path("results/.hpcnb").rglob("*"):
        if path.is_file() and b"s3cret" in path.read_bytes():
            assert path.stat().st_mode & 0o077 == 0


def test_runs_on_nodes_can_add_runs_and_dependencies(slurm):
    write_config_file(
        "grow.sh", "echo '1..2 leaf echo $seed' | hpcnb submit -\nhpcnb add-dependency leaf sum"
    )
    submit_from_subprocess("1 root sh grow.sh\n0 sum cat ../leaf_*/run.log\nafter sum root")
    wait_for_empty_queue(slurm)
    assert read_run_log("sum_0") == "1\n2\n"
    assert set(hpcnb.status("results")["host"]) <= {"n1", "n2"}


@pytest.mark.parametrize(("email_when", "expected_email_count"), [("Job", 1), ("always", 3)])
def test_email_is_sent_once_at_the_end_or_per_array_element(
    working_directory, monkeypatch, email_when, expected_email_count
):
    mail_program = working_directory / "mailer"
    mail_program.write_text(f'#!/bin/sh\necho "$@" >> {working_directory}/mail\n')
    mail_program.chmod(0o755)
    with SlurmCluster(extra_config=f"MailProg={mail_program}") as cluster:
        monkeypatch.setenv("SLURM_CONF", cluster.config_path)
        submit_from_subprocess(
            f"set email me@example.org\nset email_when {email_when}\n1..3 r [ $seed != 2 ]"
        )
        wait_for_empty_queue(cluster)
        hpcnb.advance("results")
        time.sleep(2)
        lines = Path("mail").read_text().splitlines()
        assert cluster.list_jobs() == []
    assert len(lines) == expected_email_count and all(
        line.endswith("me@example.org") for line in lines
    )
    assert expected_email_count > 1 or "2done-1failed" in lines[0]


def test_doctor_probes_the_site_and_leaves_no_files(slurm):
    result = run_cli("doctor", "--json")
    rows_by_check = {row["check"]: row for row in json.loads(result.stdout)}
    assert result.returncode == 0 and rows_by_check["backend"]["found"].startswith("slurm")
    assert rows_by_check["submitting from a node"]["result"] == "ok"
    assert os.listdir() == []
    assert run_cli("doctor", "--set", "queue=nowhere").returncode == 1
