"""Resubmitting the runs of a results directory that dist_qsub created."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import hpcnb
from programs import read_run_log, run_cli, write_config_file
from support import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")


def format_progress_line(update, organism_count=60, suffix=""):
    return f"UD: {update:<6} Gen: {update / 10:<9} Fit: 0.25 Orgs: {organism_count}{suffix}\n"


@pytest.fixture
def dist_qsub_results():
    """A dist_qsub results directory, with one run in each state that dist_qsub misclassifies."""
    write_config_file("avida", f"#!/bin/sh\necho \"$@\"; printf '{format_progress_line(100000)}'")
    Path("config/avida").chmod(0o755)
    log_texts = {
        "a_101": format_progress_line(100000),
        "a_102": format_progress_line(100010),  # past the last update
        "a_103": format_progress_line(100000) + "Saving population\n",
        "a_104": format_progress_line(500, organism_count=0),
        "a_105": format_progress_line(500, suffix=" Demes: 1 Para: 0"),
        "a_106": "",
        "a_107": format_progress_line(900) + "UD: 1000",  # a truncated last line
        "a_107_bak": format_progress_line(3),
        "no_bakery_5": format_progress_line(5),
        "no_bakery_6": format_progress_line(5),
    }
    for run_name, log_text in log_texts.items():
        directory = shutil.copytree("config", Path("results", run_name))
        seed = run_name.removesuffix("_bak").rpartition("_")[2]
        steps = f"./avida -set X 5 -s {seed} -set A B C D E", f"echo 'a b' > out_{seed}.txt"
        script = ";".join(f"{step} 2>&1 | cat >> run.log" for step in steps)
        (directory / "command.sh").write_text(f"#!/bin/bash\n{script}\n")
        (directory / "run.log").write_text(log_text)
        os.utime(directory / "run.log", (1e9, 1e9))
    Path("results/a_107/checkpoint_safe.blcr").write_text("older")
    Path("results/a_107/checkpoint.blcr").write_text("newest")


INCOMPLETE_RUNS = ["a_105", "a_106", "a_107", "no_bakery_5", "no_bakery_6"]


def generate_resubmit_list(*flags, cwd="results"):
    result = run_cli("resubmit", *flags, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return hpcnb.read_runlist(Path(cwd, "run_list_resubmit"))


def test_logs_are_parsed_by_label_and_commands_are_recovered_intact(dist_qsub_results):
    runs = generate_resubmit_list()
    assert list(runs.index) == INCOMPLETE_RUNS and Path("results/extinct").read_text() == "a_104\n"
    assert set(runs["command"]) == {
        "./avida -set X 5 -s $seed -set A B C D E;echo 'a b' > out_$seed.txt"
    }
    assert not Path("results/.hpcnb").exists()


def test_dist_qsub_flags_select_runs(dist_qsub_results):
    assert list(generate_resubmit_list("-u", "800").index) == [
        "a_105",
        "a_106",
        "no_bakery_5",
        "no_bakery_6",
    ]
    assert list(generate_resubmit_list("-g", "0.5").index) == ["a_106"]
    assert generate_resubmit_list("-c")["cpr"].to_dict() == {"a_107": True}
    assert Path("results/a_107/checkpoint.blcr").read_text() == "newest"
    assert list(generate_resubmit_list("-n").index) == [
        run_name for run_name in INCOMPLETE_RUNS if run_name != "a_107"
    ]
    inferred_runs = generate_resubmit_list("-i", "-r", "10").query("name == 'a'")
    assert list(inferred_runs["seed"]) == [105, 106, 107, 108, 109, 110]
    Path("list").write_text(
        'set walltime 3\n#set dest_dir x\n101..108 a ./avida "$seed"\n1 never ./avida\n'
    )
    runs = generate_resubmit_list("-l", "list", "-t", cwd=".")
    assert set(runs.index) == {*INCOMPLETE_RUNS, "never_1"} and set(runs["walltime"]) == {3}
    assert runs["command"]["a_105"] == './avida "$seed"'


def test_run_that_is_active_outside_hpcnb_is_not_resubmitted(dist_qsub_results):
    with subprocess.Popen(["sleep", "60"], cwd="results/a_105") as idle_process:
        append_command = "for i in $(seq 300); do echo >> results/a_106/run.log; sleep 0.1; done"
        with subprocess.Popen(["sh", "-c", append_command]) as writer_process:
            wait_until(lambda: read_run_log("a_106"))
            runs = generate_resubmit_list()
            writer_process.kill()
        idle_process.kill()
    assert list(runs.index) == INCOMPLETE_RUNS[2:]


def test_python_api_adopts_every_run_of_the_directory(dist_qsub_results):
    status = hpcnb.wait(hpcnb.resubmit("results"))
    assert status["state"].value_counts().to_dict() == {"done": 8, "extinct": 1}
    assert read_run_log("a_105").startswith("-set X 5 -s 105 -set A B C D E\n")
    assert read_run_log("a_101") == format_progress_line(100000) and read_run_log(
        "a_107_bak"
    ) == format_progress_line(3)
    assert Path("results/.backups/a_107_bak2/checkpoint.blcr").exists()


def test_cpr_resumes_in_the_run_directory_and_keeps_a_backup(dist_qsub_results):
    assert run_cli("resubmit", "results", "-c", "--submit").returncode == 0
    assert hpcnb.wait("results").loc["a_107", ["state", "segment"]].tolist() == ["done", 2]
    assert read_run_log("a_107").startswith(read_run_log(".backups/a_107_bak2")) and read_run_log(
        "a_107"
    ).endswith(format_progress_line(100000))
