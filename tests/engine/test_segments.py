"""Runs that checkpoint at a time limit, and resume in another segment."""

import os
import re
import signal
from pathlib import Path

import pytest

import hpcnb
from programs import (
    CHECKPOINT_DIRECTORY,
    RANDOM_WALK_PROGRAM,
    find_engine_processes,
    get_states,
    read_run_log,
    run_experiment,
    submit_from_subprocess,
    write_config_file,
)
from support import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize("scratch", [False, True])
def test_cooperative_program_has_the_same_output_in_three_segments(scratch):
    write_config_file("walk.py", RANDOM_WALK_PROGRAM)
    status = run_experiment(
        "set walltime 0.001\n7 a python walk.py 7 3\n7 b python walk.py 7 1", scratch=scratch
    )
    assert status[["state", "attempt", "segment"]].to_numpy().tolist() == [
        ["done", 1, 3],
        ["done", 1, 1],
    ]
    assert read_run_log("a_7") == read_run_log("b_7") != ""
    assert sorted(os.listdir("results/a_7" / CHECKPOINT_DIRECTORY)) == ["state.1", "state.2"]


def test_segment_count_is_unlimited_and_the_stop_file_precedes_the_deadline():
    counting_command = "echo $HPCNB_SEGMENT > n; [ $HPCNB_SEGMENT = 25 ] || exit 85"
    waiting_command = (
        "until [ -e $HPCNB_STOP_FILE ]; do sleep 0.02; done; echo $(($(date +%s) - HPCNB_DEADLINE))"
    )
    status = run_experiment(
        f"1 many {counting_command}\n1 timed {waiting_command}\nwith timed walltime=0.0008"
    )
    assert set(status["state"]) == {"done"} and status["segment"]["many_1"] == 25
    assert read_run_log("timed_1") in ("0\n", "1\n")


@pytest.mark.parametrize(
    "command_template",
    ["X; echo b", "X | cat; echo b", "X || true; echo b", "(X; echo b)", "X && echo b"],
)
def test_step_that_exits_85_skips_the_remaining_steps(command_template):
    write_config_file("x", "echo $HPCNB_SEGMENT | tee n; [ $HPCNB_SEGMENT = 2 ] || exit 85")
    assert get_states(run_experiment(f"1 a {command_template.replace('X', 'sh x')}")) == {
        "a_1": "done"
    }
    assert read_run_log("a_1") == "1\n2\nb\n"


def test_step_failure_in_an_earlier_segment_fails_the_run():
    status = run_experiment("1 a test -e n; [ -e n ] || { touch n; sh -c 'exit 85'; }").iloc[0]
    assert (status["state"], status["segment"]) == ("failed", 2) and "test -e n" in status["reason"]


SIGNAL_HANDLER_PROGRAM = """
import os, signal, sys, time
signal.signal(getattr(signal, sys.argv[1]), lambda *_: (print("saved"), sys.exit(85)))
if os.environ["HPCNB_SEGMENT"] == "1":
    time.sleep(60)
"""


@pytest.mark.parametrize("signal_name", ["SIGUSR1", "SIGHUP"])
def test_checkpoint_signal_reaches_the_program_but_not_its_parent_shell(signal_name):
    write_config_file("catch.py", SIGNAL_HANDLER_PROGRAM)
    write_config_file("wrapper.sh", f"trap 'true' EXIT; python catch.py {signal_name}; exit $?")
    settings = {"checkpoint": "signal", "checkpoint_signal": signal_name, "walltime": 0.0008}
    assert get_states(run_experiment("1 a bash wrapper.sh | tee copy; echo after", **settings)) == {
        "a_1": "done"
    }
    assert read_run_log("a_1") == "saved\nafter\n"


def test_program_without_checkpoints_gets_its_full_walltime_and_no_signal():
    write_config_file("catch.py", SIGNAL_HANDLER_PROGRAM)
    status = run_experiment("set walltime 0.0007\n1 a python catch.py SIGUSR1").iloc[0]
    assert (status["state"], status["attempt"], status["segment"]) == ("timeout", 1, 1)
    assert (
        status["seconds"] >= 2.5
        and "saved" not in read_run_log("a_1")
        and "dmtcp" in status["reason"]
    )


def test_exit_0_on_sigterm_at_the_time_limit_is_a_timeout():
    status = run_experiment("set walltime 0.0003\n1 a trap 'exit 0' TERM; sleep 60 & wait")
    assert get_states(status) == {"a_1": "timeout"}


def test_periodically_saving_program_resumes_after_the_time_limit():
    write_config_file(
        "p.py",
        "import time\nfrom hpcnb import checkpoint as c\nc.load() or c.save(1) or time.sleep(60)",
    )
    status = run_experiment("set walltime 0.0008\n1 a python p.py").iloc[0]
    assert (status["state"], status["segment"]) == ("done", 2)


@pytest.mark.parametrize(
    "command",
    [
        "echo same > state; exit 85",
        "date +%N; exit 85",
        "date +%N > junk; python -c 'import hpcnb; hpcnb.checkpoint.stop(1)'",
    ],
)
def test_run_without_progress_fails_with_that_reason(command):
    status = run_experiment(f"1 a {command}").iloc[0]
    assert status["state"] == "failed"
    assert "no progress" in status["reason"]
    assert status["segment"] <= 10


def test_failed_restore_is_retried_twice_and_then_fails_the_run():
    write_config_file(
        "p.py", "from hpcnb import checkpoint as c\nprint('try')\nc.load() or c.stop(1)"
    )
    status = run_experiment(
        "1 a for f in .hpcnb-checkpoint/state.*; do [ ! -e $f ] || : >$f; done; python p.py"
    )
    assert status["state"].item() == "failed"
    assert "did not restore in 3 tries" in status["reason"].item()
    assert len(re.findall("^try$", read_run_log("a_1"), re.MULTILINE)) == 4


def test_sigterm_to_a_local_engine_checkpoints_and_cancels_resumably():
    write_config_file("walk.py", RANDOM_WALK_PROGRAM)
    submit_from_subprocess("7 a python walk.py 7 2\n7 b python walk.py 7 1", "--set", "slots=1")
    wait_until(Path("results/a_7/waiting").exists)
    find_engine_processes()[0].send_signal(signal.SIGTERM)
    assert set(hpcnb.wait("results", 30)["state"]) == {"cancelled"}
    assert list(hpcnb.wait(hpcnb.resubmit("results"))["segment"]) == [2, 1]
    assert read_run_log("a_7") == read_run_log("b_7")
