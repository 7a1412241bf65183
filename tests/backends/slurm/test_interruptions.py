"""Jobs that are killed, cancelled or preempted."""

import contextlib
import subprocess
from pathlib import Path

import pytest

import hpcnb
from backends.slurm.helpers import (
    is_watchdog,
    kill_engines,
    uses_accounting,
    wait_for_dependent_watchdog,
    wait_for_empty_queue,
    wait_for_started_runs,
)
from programs import (
    RANDOM_WALK_PROGRAM,
    find_engine_processes,
    get_states,
    read_run_log,
    submit_from_subprocess,
    write_config_file,
)
from support import wait_until


def find_engines_during_watchdog():
    engines = find_engine_processes()
    return engines if any(map(is_watchdog, engines)) else []


def test_experiment_finishes_after_every_engine_is_killed(any_slurm):
    submit_from_subprocess("1..4 r [ $HPCNB_ATTEMPT = 2 ] || sleep 300\n0 last true\nafter last r")
    wait_for_started_runs(4)
    watchdog_id = wait_for_dependent_watchdog(any_slurm)
    any_slurm.run_command("scontrol", "update", f"JobId={watchdog_id}", "Dependency=")
    # The watchdog is killed as it starts, before it has submitted its successor.
    engines = wait_until(find_engines_during_watchdog, interval=0.005)
    kill_engines(engines)
    assert len(engines) >= 5
    wait_for_empty_queue(any_slurm)
    status = hpcnb.status("results")
    assert list(status["state"]) == ["done"] * 5
    assert list(status["attempt"]) == [2, 2, 2, 2, 1]
    assert Path("results/.backups/r_1_bak/run.log").exists()


def test_scancel_of_all_jobs_cancels_the_elements_that_had_not_started(slurm):
    submit_from_subprocess("set ppn 8\n1..6 r sleep 300")
    wait_for_started_runs(2)
    slurm.run_command("scancel", "-u", "root")
    wait_for_empty_queue(slurm)

    assert set(hpcnb.wait("results", 30)["state"]) == {"cancelled"}


@pytest.mark.parametrize("pack", [0, 2])
def test_no_run_is_resubmitted_after_scancel_of_all_jobs(slurm, pack):
    write_config_file("walk.py", RANDOM_WALK_PROGRAM)
    runlist = "1..30 r python walk.py 1 3\n0 last true\nafter last r"
    submit_from_subprocess(runlist, "-m", "6", "--set", f"pack={pack}")
    wait_until(lambda: list(Path("results").glob("*/waiting")))
    slurm.run_command("scancel", "-u", "root")
    wait_for_empty_queue(slurm)
    assert set(hpcnb.wait("results", timeout=30)["state"]) == {"cancelled"}
    hpcnb.submit(hpcnb.parse_runlist(runlist))
    hpcnb.advance("results")
    assert slurm.list_jobs() == []


def test_scancel_of_one_job_cancels_only_its_run(slurm):
    submit_from_subprocess(
        "1 cancelled sleep 300\n1..3 r until [ -e ../../go ]; do sleep 0.1; done", "-m", "5"
    )
    wait_for_started_runs(2)
    slurm.run_command("scancel", hpcnb.status("results")["job_id"]["cancelled_1"])
    Path("go").touch()
    wait_for_empty_queue(slurm)
    assert list(hpcnb.status("results")["state"]) == ["cancelled", "done", "done", "done"]


def test_cancel_empties_the_queue_and_resubmit_restarts_the_runs(slurm):
    runs = hpcnb.parse_runlist("set ppn 8\n1..4 r [ -e ../../go ] || sleep 300")
    hpcnb.submit(runs)
    wait_for_started_runs(2)
    assert set(hpcnb.cancel(runs)["state"]) == {"cancelled"}
    wait_for_empty_queue(slurm, 10)
    Path("go").touch()
    assert set(hpcnb.wait(hpcnb.resubmit(runs))["state"]) == {"done"}


@uses_accounting
def test_preempted_run_checkpoints_on_sigterm_and_resumes(accounting_slurm):
    write_config_file("walk.py", RANDOM_WALK_PROGRAM)
    submit_from_subprocess("7 preempted python walk.py 7 2\n7 continuous python walk.py 7 1")
    wait_until(Path("results/preempted_7/waiting").exists)
    wait_until(lambda: hpcnb.status("results")["state"]["continuous_7"] == "done")
    accounting_slurm.run_command(
        "sbatch", "-p", "urgent", "-N2", "--exclusive", "-o", "/dev/null", "--wrap=true"
    )
    wait_for_empty_queue(accounting_slurm)
    status = hpcnb.status("results").loc["preempted_7"]
    assert (status["state"], status["attempt"], status["segment"]) == ("done", 1, 2)
    assert read_run_log("preempted_7") == read_run_log("continuous_7")


def test_run_on_a_failed_node_restarts(slurm):
    submit_from_subprocess("1 r [ $HPCNB_ATTEMPT = 2 ] || sleep 300")
    wait_for_started_runs(1)
    node = wait_until(lambda: hpcnb.status("results")["host"]["r_1"])
    slurm.run_command("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    with contextlib.suppress(subprocess.CalledProcessError):  # it may already have resumed
        slurm.run_command("scontrol", "update", f"nodename={node}", "state=resume")
    wait_for_empty_queue(slurm)
    assert hpcnb.status("results").loc["r_1", ["state", "attempt"]].tolist() == ["done", 2]


def test_job_missing_from_the_queue_is_lost_after_grace_seconds(slurm, wrap_command):
    wrap_command("squeue", '$REAL "$@" | grep -v "|FAILED|"; true')  # as after Slurm purges it
    hpcnb.submit(hpcnb.parse_runlist("1 r sleep 300"), watchdog_seconds=200)
    wait_for_started_runs(1)
    [engine] = [engine for engine in find_engine_processes() if not is_watchdog(engine)]
    engine.kill()
    wait_until(lambda: "left the queue" in hpcnb.status("results")["reason"]["r_1"])
    assert get_states(hpcnb.status("results")) == {"r_1": "running"}
    assert get_states(hpcnb.wait("results")) == {"r_1": "lost"}
    wait_for_empty_queue(slurm, 10)
