"""Finding and signalling processes, with both the /proc reader and the psutil reader."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from hpcnb.system import process_procfs, process_psutil, processes
from hpcnb.system.process_record import ProcessRecord, find_process_trees
from support import wait_until

OWNER_VARIABLE = processes.OWNER_VARIABLE


@pytest.fixture(params=[process_procfs, process_psutil], ids=["procfs", "psutil"])
def reader(request, monkeypatch):
    if request.param is process_procfs and sys.platform != "linux":
        pytest.skip("/proc exists only on Linux")
    monkeypatch.setattr(processes, "_reader", request.param)
    return request.param


@pytest.fixture
def job_id():
    return f"test-{os.urandom(8).hex()}"


@pytest.fixture
def spawn_run(job_id):
    """Starts a bash script as a run of `job_id`, and kills its group after the test."""
    children = []

    def spawn_script(script, run_name="1"):
        environment = os.environ | {OWNER_VARIABLE: f"{job_id}/{run_name}", "PY": sys.executable}
        child = subprocess.Popen(
            ["bash", "-c", script], env=environment, stdout=subprocess.PIPE, process_group=0
        )
        children.append(child)
        return child

    yield spawn_script
    for child in children:
        if child.returncode is None:  # the unreaped leader keeps the group id valid
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        child.stdout.close()


def build_python_command(setup_code):
    """Return a command that runs `setup_code`, prints its pid and sleeps."""
    code = f"import os, signal, time; {setup_code}; os.write(1, b'%d\\n' % os.getpid())"
    return f'$PY -Sc "{code}; time.sleep(60)"'


def read_printed_pids(child, count):
    return {int(child.stdout.readline()) for _ in range(count)}


def find_owned_pids(prefix, group=None):
    return {process.pid for process in processes.find_owned_processes(prefix, group)}


def test_orphans_group_members_and_descendants_are_found_and_killed(reader, spawn_run, job_id):
    new_session, same_group = build_python_command("os.setsid()"), build_python_command("pass")
    unmarked = f"env -u {OWNER_VARIABLE}"
    run = spawn_run(f"({new_session} &); ({unmarked} {same_group} &); {unmarked} {new_session}; :")
    other_run = spawn_run(f"exec {same_group}", run_name="2")
    expected_pids = {run.pid} | read_printed_pids(run, 3)
    read_printed_pids(other_run, 1)
    assert find_owned_pids(f"{job_id}/1") == expected_pids
    assert find_owned_pids(f"{job_id}/") == expected_pids | {other_run.pid}
    assert processes.kill_owned_processes(f"{job_id}/1")
    assert run.wait() == -signal.SIGKILL
    assert run.stdout.read() == b""  # every process has closed the pipe
    assert find_owned_pids(f"{job_id}/") == {other_run.pid}


def test_a_group_is_found_without_the_variable_unless_it_is_the_callers(reader, spawn_run, job_id):
    run = spawn_run(f"exec env -u {OWNER_VARIABLE} {build_python_command('pass')}")
    read_printed_pids(run, 1)
    assert find_owned_pids(job_id) == set()
    assert find_owned_pids(job_id, run.pid) == {run.pid}
    assert find_owned_pids(job_id, os.getpgrp()) == set()


def test_program_names_are_complete_and_exclude_zombies(reader, spawn_run, tmp_path):
    name = "a program (with) a long name"
    shutil.copy(shutil.which("sleep"), tmp_path / name)
    run = spawn_run(f"exec '{tmp_path / name}' 60")

    def list_names():
        return list(map(processes.read_program_name, processes.find_owned_processes("-/", run.pid)))

    wait_until(lambda: list_names() == [name])
    os.kill(run.pid, signal.SIGKILL)
    wait_until(lambda: list_names() == [])


def test_a_reused_pid_is_not_signalled(reader, spawn_run):
    run = spawn_run("exec sleep 60")
    process = reader.read_process(run.pid)
    earlier_process = replace(process, start_time=process.start_time - 1)
    processes.send_signal([earlier_process], signal.SIGKILL)
    processes.send_signal([process], signal.SIGTERM)
    assert run.wait() == -signal.SIGTERM
    assert not processes.is_process_running(process.pid, process.start_time)
    processes.send_signal([process], 0)  # an exited process is not an error


@pytest.mark.parametrize(
    "setup_code",
    [
        "signal.signal(signal.SIGUSR1, print)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])",
    ],
)
def test_the_program_is_selected_and_not_its_wrapper(reader, spawn_run, job_id, setup_code):
    run = spawn_run(f"trap : EXIT; {build_python_command(setup_code)}; :")
    expected_pids = read_printed_pids(run, 1)
    owned = processes.find_owned_processes(job_id)
    handlers = processes.select_signal_handlers(owned, signal.SIGUSR1)
    assert {process.pid for process in handlers} == expected_pids


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports signal handlers")
@pytest.mark.parametrize(
    ("setup_command", "is_selected"), [(":", False), ("trap : USR1", True), ("trap : EXIT", True)]
)
def test_a_shell_is_selected_only_if_it_has_a_trap(spawn_run, job_id, setup_command, is_selected):
    run = spawn_run(f"{setup_command}; {build_python_command('pass')}; :")
    read_printed_pids(run, 1)
    owned = processes.find_owned_processes(job_id)
    handlers = processes.select_signal_handlers(owned, signal.SIGUSR1)
    assert [process.pid for process in handlers] == ([run.pid] if is_selected else [])


@given(st.data())
def test_the_descendant_search_agrees_with_following_each_parent_chain(data):
    pids = data.draw(st.permutations(range(1, 13)))
    parent_pids = {pid: data.draw(st.sampled_from([0, *pids[:i]])) for i, pid in enumerate(pids)}
    root_pids = data.draw(st.sets(st.sampled_from(pids), max_size=3))
    excluded_pids = data.draw(st.sets(st.sampled_from(pids), max_size=3))
    records = [ProcessRecord(pid, pids.index(pid), parent_pids[pid], 0, False) for pid in pids]

    def is_in_tree(pid):
        while pid and pid not in root_pids | excluded_pids:
            pid = parent_pids[pid]
        return pid in root_pids

    trees = find_process_trees(
        [record for record in records if record.pid in root_pids],
        data.draw(st.permutations(records)),
        is_excluded=lambda record: record.pid in excluded_pids,
    )
    assert [record.pid for record in trees] == list(filter(is_in_tree, pids))
