"""Slurm as administrators configure it: Prologs, drained partitions, QOS and several clusters."""

import json
from pathlib import Path

import pytest

import hpcnb
from backends.slurm.helpers import (
    IS_FIRST_ARRAY,
    uses_accounting,
    wait_for_empty_queue,
    wait_for_started_runs,
)
from clusters.slurm import SlurmCluster
from programs import get_states, read_run_log, submit_from_subprocess
from support import wait_until

uses_prolog = pytest.mark.xdist_group("prolog")
BARRIER_COMMAND = "until [ -e ../../go ]; do sleep 0.1; done"


@pytest.fixture(scope="module")
def prolog_cluster(tmp_path_factory):
    """Its Prolog and PrologSlurmctld each execute a test's script once, for a job of runs."""
    directory = tmp_path_factory.mktemp("prolog")
    for name in ("Prolog", "PrologSlurmctld"):
        path = directory / name
        path.write_text(f"#!/bin/sh\nmv {path}.once {path}.$$ || exit 0\n. {path}.$$\n")
        path.chmod(0o755)
    config = f"Prolog={directory}/Prolog\nPrologSlurmctld={directory}/PrologSlurmctld"
    with SlurmCluster(extra_config=config) as cluster:
        cluster.script_directory = directory
        yield cluster


@pytest.fixture
def prolog_slurm(prolog_cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", prolog_cluster.config_path)
    yield prolog_cluster
    prolog_cluster.cancel_all_jobs()
    for node in prolog_cluster.run_command("sinfo", "-hN", "-t", "drain", "-o", "%N").split():
        prolog_cluster.run_command("scontrol", "update", f"NodeName={node}", "State=RESUME")


@uses_prolog
@pytest.mark.parametrize(
    ("hook", "script", "pack"),
    [("Prolog", "exit 1", 0), ("Prolog", "sleep 2; exit 1", 1), ("PrologSlurmctld", "exit 1", 0)],
)
def test_prolog_failure_is_not_treated_as_a_cancel(prolog_slurm, hook, script, pack):
    (script_path := prolog_slurm.script_directory / f"{hook}.once").write_text(script)
    submit_from_subprocess(f"set pack {pack}\n1 r true", "--set", "watchdog_seconds=8")
    wait_for_empty_queue(prolog_slurm)
    assert not script_path.exists()
    assert get_states(hpcnb.status("results")) == {"r_1": "done"}


@uses_prolog
def test_scancel_during_a_slow_prolog_is_a_cancel(prolog_slurm):
    (prolog_slurm.script_directory / "Prolog.once").write_text("sleep 5")
    status = hpcnb.submit(hpcnb.parse_runlist("1 r true"), watchdog_seconds=8)
    wait_until(lambda: "0:02" in prolog_slurm.list_jobs("%M"))
    prolog_slurm.run_command("scancel", status["job_id"].item())
    wait_for_empty_queue(prolog_slurm)
    assert get_states(hpcnb.status("results")) == {"r_1": "cancelled"}


@pytest.fixture
def set_partition_state(slurm):
    def set_state(state):
        slurm.run_command("scontrol", "update", "PartitionName=debug", f"State={state}")

    yield set_state
    set_state("UP")


@pytest.mark.parametrize("partition_state", ["DRAIN", "INACTIVE"])
def test_runs_wait_while_their_partition_accepts_no_jobs(set_partition_state, partition_state):
    runlist = (
        f"1 first {BARRIER_COMMAND}\n1 second true\nafter second first\n"
        f"1 long if [ $HPCNB_SEGMENT = 1 ]; then {BARRIER_COMMAND}; exit 85; fi"
    )
    hpcnb.submit(hpcnb.parse_runlist(runlist))
    wait_for_started_runs(2)
    set_partition_state(partition_state)
    Path("go").touch()
    status = hpcnb.wait("results", timeout=4)
    assert get_states(status) == {"first_1": "done", "second_1": "waiting", "long_1": "waiting"}
    assert "inactive or drain" in status["reason"]["second_1"]
    set_partition_state("UP")
    assert set(hpcnb.wait("results", timeout=60)["state"]) == {"done"}


def test_watchdog_requeues_itself_while_its_partition_is_drained(slurm, set_partition_state):
    submit_from_subprocess(f"1 first {BARRIER_COMMAND}\n1 second true\nafter second first")
    wait_for_started_runs(1)
    set_partition_state("DRAIN")
    Path("go").touch()
    wait_until(
        lambda: "1" in slurm.run_command("squeue", "-h", "-O", "RestartCnt").split(), interval=0.3
    )
    set_partition_state("UP")
    wait_for_empty_queue(slurm)
    assert set(hpcnb.status("results")["state"]) == {"done"}


@uses_accounting
@pytest.mark.parametrize("step", ["sleep 300", "sh -c 'trap \"exit 0\" TERM; sleep 300 & wait'"])
def test_run_whose_step_is_preempted_with_a_grace_time_restarts(accounting_slurm, step):
    command = f"[ $HPCNB_ATTEMPT = 2 ] || srun {step}"
    submit_from_subprocess(f"set queue graceful\n1 r {command}")
    wait_until(lambda: "_0.0" in accounting_slurm.run_command("squeue", "-hs", "-o", "%i"))
    accounting_slurm.run_command(
        "sbatch", "-p", "urgent", "-N2", "--exclusive", "-o", "/dev/null", "--wrap=true"
    )
    wait_for_empty_queue(accounting_slurm)
    assert hpcnb.status("results").loc["r_1", ["state", "attempt"]].tolist() == ["done", 2]


@uses_accounting
def test_request_below_a_qos_minimum_is_rejected_permanently(accounting_slurm):
    def change_accounts(*arguments):
        accounting_slurm.run_command("sacctmgr", "-i", *arguments)

    change_accounts("add", "qos", "wide", "Flags=DenyOnLimit", "MinTRESPerJob=cpu=4")
    change_accounts("modify", "user", "root", "set", "qos+=wide")
    wait_until(lambda: "wide" in accounting_slurm.run_command("scontrol", "show", "assoc_mgr"))
    with pytest.raises(hpcnb.Error, match="QOSMinCpu"):
        hpcnb.submit(hpcnb.parse_runlist("1 r true"), directives=["--qos=wide"])
    assert get_states(hpcnb.status("results")) == {"r_1": "new"}


@uses_accounting
@pytest.mark.parametrize("clusters", ["test", "all"])
def test_job_sent_with_clusters_is_queried_and_cancelled_there(
    accounting_slurm, wrap_command, clusters
):
    # Without the option, these commands behave as if the jobs were on another cluster.
    for program in ("squeue", "scancel"):
        wrap_command(program, '[[ "$*" != *--clusters=test* ]] || exec $REAL "$@"')
    # No id is stored for the first array, whose reply is lost.
    wrap_command(
        "sbatch",
        f'if {IS_FIRST_ARRAY}; then $REAL "$@" >/dev/null; '
        'echo "sbatch: error: Socket timed out" >&2; exit 1; fi; exec $REAL "$@"',
    )
    runs = hpcnb.parse_runlist("set queue short\n1 r echo $HPCNB_DEADLINE; sleep 300")
    hpcnb.submit(runs, directives=[f"--clusters={clusters}"])
    wait_for_started_runs(1)
    assert int(wait_until(lambda: read_run_log("r_1"))) > 0  # from the partition's time limit
    status = hpcnb.wait("results", timeout=4).loc["r_1"]
    assert (status["state"], status["attempt"]) == ("running", 1)
    assert status["job_id"].endswith("_0;test") and Path("once").exists()
    assert get_states(hpcnb.cancel("results")) == {"r_1": "cancelled"}
    wait_for_empty_queue(accounting_slurm, 20)


def test_run_gets_the_users_slurm_settings_but_not_the_submit_hosts(slurm, monkeypatch):
    settings = {"SLURM_MPI_TYPE": "pmi2", "SLURM_EXPORT_ENV": "ALL", "PMIX_MCA_gds": "hash"}
    host_variables = {"KRB5CCNAME": "FILE:/tmp/krb5cc_0_abc", "SSH_AUTH_SOCK": "/tmp/agent"}
    for name, value in (settings | host_variables).items():
        monkeypatch.setenv(name, value)
    dump_command = "python -c 'import json, os; print(json.dumps(dict(os.environ)))'"
    submit_from_subprocess(f"1 a {dump_command}\n1 b {dump_command}\nafter b a")
    wait_for_empty_queue(slurm)
    for environment in map(json.loads, map(read_run_log, ("a_1", "b_1"))):
        assert settings.items() <= environment.items()
        assert not host_variables.keys() & environment.keys()
        assert environment["SLURM_SUBMIT_DIR"] == str(Path.cwd())
