import os
import signal
import sys
import threading

import pytest

from hpcnb.system.supervision import ChildProcess, ExitGuard, Termination, to_shell_status
from support import wait_until


def spawn_script(script, **options):
    return ChildProcess(["bash", "-c", script], os.environ, **options)


def test_both_streams_are_appended_to_the_log_and_stdin_is_empty(tmp_path):
    log_path = tmp_path / "log"
    log_path.write_text("earlier\n")
    child = spawn_script("cat; echo out; echo err >&2; exit 3", log_path=str(log_path))
    assert child.wait_for_exit() == child.wait_for_exit() == 3
    assert log_path.read_text() == "earlier\nout\nerr\n"
    assert child.resource_usage.ru_maxrss > 0


def test_a_child_leads_its_own_group_and_reports_its_signal():
    child = spawn_script("exec sleep 60")
    assert os.getpgid(child.pid) == child.pid
    assert child.poll_exit_code(0.05) is None
    os.kill(child.pid, signal.SIGPIPE)  # which Python ignores, and the child must not
    assert child.poll_exit_code(30) == -signal.SIGPIPE
    assert to_shell_status(child.wait_for_exit()) == 128 + signal.SIGPIPE


def test_reap_if_exited_neither_blocks_nor_starts_a_thread():
    previous_threads = set(threading.enumerate())
    child = spawn_script("exec sleep 60")
    assert child.reap_if_exited() is None
    assert set(threading.enumerate()) <= previous_threads
    os.kill(child.pid, signal.SIGKILL)
    assert wait_until(child.reap_if_exited) == child.wait_for_exit() == -signal.SIGKILL


def test_reap_if_exited_tolerates_a_child_that_the_application_reaped():
    child = spawn_script("exit 3")
    os.waitpid(child.pid, 0)
    assert child.reap_if_exited() == 0


@pytest.mark.parametrize(("close_descriptors", "expected_data"), [(False, b"x"), (True, b"")])
def test_an_inheritable_pipe_is_closed_on_request(close_descriptors, expected_data):
    read_end, write_end = os.pipe()
    os.set_inheritable(write_end, True)
    child = spawn_script(f"printf x >&{write_end}", close_descriptors=close_descriptors)
    os.close(write_end)
    child.wait_for_exit()
    with open(read_end, "rb") as pipe:
        assert pipe.read() == expected_data


@pytest.mark.parametrize(
    ("setup_command", "grace_seconds", "expected_signal"),
    [(":", 30, signal.SIGTERM), ("trap '' TERM", 1, signal.SIGKILL)],
)
def test_termination_escalates_only_if_sigterm_is_ignored(
    tmp_path, setup_command, grace_seconds, expected_signal
):
    ready_path = tmp_path / "ready"
    child = spawn_script(f"{setup_command}; : > {ready_path}; exec sleep 60")
    wait_until(ready_path.exists)
    termination = Termination(lambda number: os.kill(child.pid, number), grace_seconds)
    assert termination.wait_for_exit(lambda: child.reap_if_exited() is not None)
    assert child.exit_code == -expected_signal


def test_termination_reports_a_process_that_survives_sigkill():
    sent_signals = []
    assert not Termination(sent_signals.append, 0.05).wait_for_exit(lambda: False)
    assert (sent_signals[0], sent_signals[-1]) == (signal.SIGTERM, signal.SIGKILL)


def test_a_disarmed_guard_does_not_run_its_command(tmp_path):
    guard = ExitGuard(["touch", str(tmp_path / "cleaned")])
    guard.disarm_guard()
    os.waitpid(guard.pid, 0)
    assert not (tmp_path / "cleaned").exists()


def test_a_guard_runs_its_command_when_its_parent_is_killed(tmp_path):
    code = (
        "import os; from hpcnb.system.supervision import ExitGuard; "
        f"ExitGuard(['touch', '{tmp_path}/cleaned']); os.kill(os.getpid(), 9)"
    )
    assert ChildProcess([sys.executable, "-c", code], os.environ).wait_for_exit() == -9
    wait_until((tmp_path / "cleaned").exists)


def test_killing_a_guard_kills_the_members_of_its_group():
    guard = ExitGuard(["true"])
    child = spawn_script("exec sleep 60", process_group=guard.pid)
    guard.kill_group()
    assert child.wait_for_exit() == -signal.SIGKILL
