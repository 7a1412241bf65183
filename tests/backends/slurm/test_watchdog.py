"""The watchdog and the periodic step, with no client."""

import time
from pathlib import Path

import psutil
import pytest

import hpcnb
from backends.slurm.helpers import (
    uses_accounting,
    wait_for_dependent_watchdog,
    wait_for_empty_queue,
    wait_for_started_runs,
)
from hpcnb.control import observations
from programs import get_states, submit_from_subprocess
from support import wait_until

FIRST_ATTEMPT_BLOCKS = "[ $HPCNB_ATTEMPT = 2 ] || { echo $PPID > ../../engine; sleep 300; }"
IS_WATCHDOG = "grep -qz ^SLURM_JOB_NAME=hpcnb-watchdog /proc/$PPID/environ"


def kill_blocked_engine():
    engine_pid = wait_until(lambda: Path("engine").exists() and Path("engine").read_text())
    psutil.Process(int(engine_pid)).kill()


def list_watchdog_ids(cluster):
    lines = cluster.run_command("squeue", "-h", "-t", "all", "-o", "%A %j").splitlines()
    return {line.split()[0] for line in lines if "hpcnb-watchdog" in line}


def test_one_watchdog_awaits_a_whole_chain_of_arrays(slurm):
    earlier_ids = list_watchdog_ids(slurm)
    submit_from_subprocess("1 r sleep 2; [ $HPCNB_SEGMENT = 6 ] || { date +%N >state; exit 85; }")
    wait_for_empty_queue(slurm)
    assert hpcnb.status("results").loc["r_1", ["state", "segment"]].tolist() == ["done", 6]
    assert len(list_watchdog_ids(slurm) - earlier_ids) <= 3


@pytest.mark.parametrize("program", ["squeue", "sbatch"])
def test_chain_survives_errors_of_a_command_in_the_watchdog(slurm, wrap_command, program):
    wrap_command(
        program,
        f"if [ -e fail ] && {IS_WATCHDOG} && {{ mkdir 1 || mkdir 2; }} 2>/dev/null; then "
        'echo "error: Socket timed out on send/recv operation" >&2; exit 1; fi; exec $REAL "$@"',
    )
    submit_from_subprocess(f"1 blocked {FIRST_ATTEMPT_BLOCKS}\n1 last true\nafter last blocked")
    wait_for_dependent_watchdog(slurm)
    Path("fail").touch()
    kill_blocked_engine()
    wait_for_empty_queue(slurm)
    assert Path("1").exists() and Path("results/last_1").exists()
    assert set(hpcnb.status("results")["state"]) == {"done"}


@uses_accounting
def test_chain_survives_an_accounting_error(accounting_slurm, wrap_command):
    wrap_command("squeue", '$REAL "$@" | grep -v "|FAILED|"; true')  # as after Slurm purges it
    wrap_command(
        "sacct",
        "if mkdir failed 2>/dev/null; then echo 'sacct: error: Problem talking to the database' "
        '>&2; exit 1; fi; exec $REAL "$@"',
    )
    submit_from_subprocess(f"1 blocked {FIRST_ATTEMPT_BLOCKS}", "--set", "grace_seconds=6")
    wait_for_dependent_watchdog(accounting_slurm)
    kill_blocked_engine()
    wait_for_empty_queue(accounting_slurm)
    assert Path("failed").exists()
    assert get_states(hpcnb.status("results")) == {"blocked_1": "done"}


def test_successor_continues_after_the_watchdogs_whole_job_is_killed(slurm, wrap_command):
    wrap_command(
        "sbatch",
        f'$REAL "$@" || exit; if [ -e fail ] && {IS_WATCHDOG} && mkdir killed 2>/dev/null; then '
        "kill -KILL $(cut -d' ' -f4 /proc/$PPID/stat) $PPID; fi",
    )
    submit_from_subprocess(f"1 blocked {FIRST_ATTEMPT_BLOCKS}")
    wait_for_dependent_watchdog(slurm)
    Path("fail").touch()
    kill_blocked_engine()
    wait_for_empty_queue(slurm)
    assert Path("killed").exists()
    assert get_states(hpcnb.status("results")) == {"blocked_1": "done"}


def test_running_engine_restarts_a_dead_element_of_its_array(slurm):
    sibling_command = "until [ -e ../../go ]; do sleep 0.1; done"
    submit_from_subprocess(f"1 blocked {FIRST_ATTEMPT_BLOCKS}\n1..2 sibling {sibling_command}")
    wait_for_started_runs(3)
    wait_for_dependent_watchdog(slurm)
    watchdog_ids = list_watchdog_ids(slurm)
    kill_blocked_engine()
    wait_until(Path("results/.backups/blocked_1_bak").exists)
    assert list_watchdog_ids(slurm) <= watchdog_ids
    Path("go").touch()
    wait_for_empty_queue(slurm)
    assert set(hpcnb.status("results")["state"]) == {"done"}


def test_scancel_of_all_jobs_stops_an_experiment_whose_watchdog_awaits_them(slurm):
    submit_from_subprocess("set max_queue 5\n1..6 r sleep 300")
    wait_for_dependent_watchdog(slurm)
    slurm.run_command("scancel", "-u", "root")
    wait_for_empty_queue(slurm, 20)
    time.sleep(observations.SNAPSHOT_MAX_AGE_SECONDS)  # a periodic step's may predate the cancel
    assert set(hpcnb.advance("results")["state"]) == {"cancelled"}
    assert slurm.list_jobs() == []


def test_rejected_watchdog_is_retried_with_backoff_and_reported(slurm, wrap_command, capsys):
    wrap_command(
        "sbatch",
        'if [ ! -e allowed ] && grep -q -e --begin "${@: -1}"; then echo >>rejections; '
        "echo 'sbatch: error: deferred jobs are not allowed' >&2; exit 1; fi; exec $REAL \"$@\"",
    )
    hpcnb.submit(hpcnb.parse_runlist("1 r sleep 300"))
    assert "deferred jobs are not allowed" in capsys.readouterr().out
    status = hpcnb.wait("results", timeout=7)
    assert "deferred jobs are not allowed" in status["reason"].item()
    assert 2 <= Path("rejections").read_text().count("\n") <= 5
    Path("allowed").touch()
    wait_for_dependent_watchdog(slurm)
    wait_until(lambda: hpcnb.status("results")["reason"].item() == "")
