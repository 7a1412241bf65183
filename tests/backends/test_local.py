"""Experiments on the local backend."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import hpcnb
from hpcnb.backends.local import Local
from hpcnb.control.advance import try_step
from hpcnb.ledger.store import Ledger
from programs import (
    find_engine_processes,
    get_states,
    is_process_alive,
    read_run_log,
    run_experiment,
    submit_from_subprocess,
)
from support import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")


def test_engine_survives_the_submitters_process_group():
    sweep_code = "hpcnb.sweep('r', 'sleep 0.5; touch end', range(3))"
    code = f"import hpcnb, os; hpcnb.submit({sweep_code}); os.killpg(0, 9)"
    assert subprocess.run([sys.executable, "-c", code], start_new_session=True).returncode == -9
    wait_until(lambda: len(list(Path("results").glob("*/end"))) == 3)
    assert set(hpcnb.wait("results")["state"]) == {"done"}


def read_peak_core_count():
    core_count, peak_core_count = 0, 0
    for delta in Path("trace").read_text().split():
        core_count += int(delta)
        peak_core_count = max(peak_core_count, core_count)
    return peak_core_count


def test_core_usage_stays_within_slots_as_runs_are_added():
    command = "echo $ppn >> ../../trace; sleep 0.2; echo -$ppn >> ../../trace"
    for first_seed in (0, 4):
        hpcnb.submit(
            hpcnb.sweep("r", command, range(first_seed, first_seed + 4), ppn=[1, 2]), slots=3
        )
    assert list(hpcnb.wait("results")["state"]) == ["done"] * 16
    assert read_peak_core_count() == 3


def test_cancel_kills_the_process_tree_of_only_that_run():
    child_commands = [
        "sleep 300",
        "setsid sleep 300",
        "env -i setsid sleep 300",
        "sh -c 'trap \"\" TERM; sleep 300'",
    ]
    tree_command = "".join(f"{child} & echo $! >> ../../pids; " for child in child_commands)
    tree_command += "(setsid sleep 300 & echo $! >> ../../pids); touch ../../up; wait"
    runs = hpcnb.parse_runlist(
        f"1 tree {tree_command}\n1 other until [ -e ../../go ]; do sleep 0.05; done"
    )
    hpcnb.submit(runs, slots=2)
    wait_until(Path("up").exists)
    assert get_states(hpcnb.cancel(runs.iloc[:1])) == {"tree_1": "cancelled"}
    assert [
        pid for pid in map(int, Path("pids").read_text().split()) if is_process_alive(pid)
    ] == []
    Path("go").touch()
    assert get_states(hpcnb.wait(runs)) == {"tree_1": "cancelled", "other_1": "done"}


@pytest.mark.parametrize("kills_exit_handler", [False, True])
def test_runs_of_a_killed_engine_are_terminated_and_restarted(kills_exit_handler):
    first_attempt = "echo $$ > ../../pid; sleep 300"
    second_attempt = "! grep -qs 'State:.[RS]' /proc/$(cat ../../pid)/status && touch ../../again"
    submit_from_subprocess(
        f"1 r if [ $HPCNB_ATTEMPT = 1 ]; then {first_attempt}; else {second_attempt}; fi"
    )
    wait_until(Path("pid").exists)
    [engine] = find_engine_processes()
    if kills_exit_handler:
        for child in engine.children():
            if "hpcnb.engine.exit_handler" in child.cmdline():
                child.kill()
    engine.kill()
    if not kills_exit_handler:
        wait_until(Path("again").exists)  # the restart needs no client
    assert hpcnb.wait("results", 30).loc["r_1", ["state", "attempt"]].tolist() == ["done", 2]


def test_job_whose_entry_appears_during_the_query_is_not_treated_as_missing(monkeypatch):
    runs = hpcnb.submit(hpcnb.sweep("r", "until [ -e ../../go ]; do sleep 0.05; done", 1))
    wait_until(Path("results/r_1").exists)
    acceptance_entry = Path("results/.hpcnb/entries/3")
    assert b"accepted" in acceptance_entry.read_bytes()
    acceptance_entry.rename("late")
    stale_ledger, original_query = Ledger(os.path.realpath("results")), Local.query

    def restore_entry_and_query(self, job_ids):
        if Path("late").exists():
            Path("late").rename(acceptance_entry)
        return original_query(self, job_ids)

    monkeypatch.setattr(Local, "query", restore_entry_and_query)
    try_step(stale_ledger, may_submit=True)
    Path("go").touch()
    assert hpcnb.wait(runs).loc["r_1", ["state", "attempt"]].tolist() == ["done", 1]


def test_run_that_always_kills_its_engine_is_lost_without_affecting_others():
    status = run_experiment("1 r sleep 0.2; kill -9 $PPID; sleep 300\n1 other sleep 1", slots=2)
    assert get_states(status) == {"r_1": "lost", "other_1": "done"}
    assert status["attempt"]["r_1"] == 6 and "6 times" in status["reason"]["r_1"]


def test_engine_start_failures_are_retried_a_limited_number_of_times(
    monkeypatch, working_directory
):
    (working_directory / "python").write_text(
        "#!/bin/sh\necho 'No module named hpcnb' >&2; exit 1\n"
    )
    (working_directory / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(working_directory / "python"))
    status = run_experiment("1 r true").iloc[0]
    assert status["state"] == "lost" and "No module named hpcnb" in status["reason"]


def test_failure_is_retried_only_with_retries_and_every_log_is_kept():
    status = run_experiment(
        "1 r echo try $HPCNB_ATTEMPT; [ $HPCNB_ATTEMPT = 3 ]\n1 once false\nwith r retries=5"
    )
    assert status[["state", "attempt"]].to_numpy().tolist() == [["done", 3], ["failed", 1]]
    logs = [hpcnb.logs("results", attempt=attempt)["log"]["r_1"] for attempt in (1, 2, 3, 4)]
    assert logs == ["try 1", "try 2", "try 3", ""]


def test_programs_get_default_signal_handlers_and_no_terminal():
    run_experiment("1 r grep SigIgn /proc/self/status; cat")
    ignored_mask = int(read_run_log("r_1").split()[1], 16)
    for signal_number in (signal.SIGINT, signal.SIGPIPE, signal.SIGTERM):
        assert not ignored_mask & (1 << (signal_number - 1))


def test_wait_honours_its_timeout_and_no_engine_remains_afterwards():
    runs = hpcnb.submit(hpcnb.sweep("r", "until [ -e ../../go ]; do sleep 0.05; done", 1))
    assert hpcnb.wait(runs, timeout=0.3)["state"].item() in ("queued", "running")
    Path("go").touch()
    hpcnb.wait(runs)
    wait_until(lambda: not find_engine_processes(), 10)
    assert not [
        child
        for child in psutil.Process(os.getpid()).children()
        if "hpcnb.engine" in child.cmdline()
    ]
