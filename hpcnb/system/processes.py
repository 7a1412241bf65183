"""Finding and signalling a run's processes, even those that left its group or lost their parent."""

import os
import signal
import sys
from typing import Protocol
lazy from collections.abc import Iterable

from hpcnb.system.log import log_os_errors
from hpcnb.system.polling import wait_until
from hpcnb.system.process_record import ProcessRecord, find_process_trees
from hpcnb.system.process_tags import compute_tags, read_tag
lazy from hpcnb.system import process_procfs, process_psutil

OWNER_VARIABLE = "HPCNB_OWNER"  # JOB/RUN, in the environment of every process of a run
LOCAL_JOB_VARIABLE = "HPCNB_LOCAL_JOB"  # TOKEN@HOST, which identifies a job of the local backend
_SHELL_NAMES = ("bash", "sh", "dash", "zsh", "ksh")


class ProcessReader(Protocol):
    """The functions that `process_procfs` and `process_psutil` both provide."""

    def list_pids(self) -> set[int]: ...
    def read_process(self, pid: int) -> ProcessRecord | None: ...
    def read_user_id(self, pid: int) -> int | None: ...
    def read_environment(self, pid: int) -> set[bytes]: ...
    def read_program_name(self, process: ProcessRecord) -> str: ...
    def read_signal_masks(self, pid: int) -> tuple[int, int] | None: ...


_reader: ProcessReader = process_procfs if sys.platform == "linux" else process_psutil


def _read_running_process(pid: int) -> ProcessRecord | None:
    process = _reader.read_process(pid)
    return None if process is None or process.is_zombie else process


def is_process_running(pid: int, start_time: int) -> bool:
    """Return whether the process that started as `pid` at `start_time` has not yet exited."""
    process = _read_running_process(pid)
    return process is not None and process.start_time == start_time


def find_owned_processes(prefix: str, group: int | None = None) -> list[ProcessRecord]:
    """Return this user's running processes whose `OWNER_VARIABLE` or tag matches `prefix`.

    The result includes the other members of their process groups and of `group`, and all their
    descendants. It never includes the caller, and the caller's group does not count as a match.
    """
    user_id = os.getuid()
    user_pids = [pid for pid in _reader.list_pids() if _reader.read_user_id(pid) == user_id]
    candidates = [process for pid in user_pids if (process := _read_running_process(pid))]
    entry_prefix = os.fsencode(f"{OWNER_VARIABLE}={prefix}")
    tags, job_prefix = compute_tags(prefix), os.fsencode(f"{LOCAL_JOB_VARIABLE}=")
    own_job_entry = job_prefix + os.fsencode(os.environ.get(LOCAL_JOB_VARIABLE, ""))

    def is_owned(process: ProcessRecord) -> bool:
        entries = _reader.read_environment(process.pid) - {own_job_entry}
        if any(entry.startswith(entry_prefix) for entry in entries):
            return True
        # A local job that the run submitted inherits the tag, and has to outlive the run.
        return read_tag(process.pid) in tags and not any(e.startswith(job_prefix) for e in entries)

    owned = list(filter(is_owned, candidates))
    group_ids = {group, *(process.group_id for process in owned)} - {os.getpgrp()}
    group_members = [process for process in candidates if process.group_id in group_ids]
    trees = find_process_trees(owned + group_members, candidates)
    return [process for process in trees if process.pid != os.getpid()]


def read_program_name(process: ProcessRecord) -> str:
    return _reader.read_program_name(process)


def is_detached(process: ProcessRecord) -> bool:
    """Return whether `process` has left the caller's session, as a daemon does."""
    try:
        return os.getsid(process.pid) != os.getsid(0)
    except ProcessLookupError, PermissionError:
        return True


def signal_process(pid: int, start_time: int, number: int) -> None:
    """Send signal `number` to `pid`, unless it has exited or another process now has that id."""
    if is_process_running(pid, start_time):
        with log_os_errors(f"send signal {number} to process {pid}", ProcessLookupError):
            os.kill(pid, number)


def send_signal(processes: Iterable[ProcessRecord], number: int) -> None:
    """Send signal `number` to those of `processes` that are still running."""
    for process in processes:
        signal_process(process.pid, process.start_time, number)


def kill_owned_processes(
    prefix: str, group: int | None = None, timeout_seconds: float = 10
) -> bool:
    """Kill what `find_owned_processes` returns. Return False if any outlives the timeout."""

    def kill_and_check() -> bool:
        remaining = find_owned_processes(prefix, group)
        send_signal(remaining, signal.SIGKILL)
        return not remaining

    return wait_until(kill_and_check, timeout_seconds)


def _has_signal(mask: int, number: int) -> bool:
    return bool(mask >> (number - 1) & 1)


def select_signal_handlers(processes: Iterable[ProcessRecord], number: int) -> list[ProcessRecord]:
    """Return the processes that handle signal `number`.

    The signal would kill the others, such as `tee` or a wrapper script. Where the system does
    not report handlers, every process other than a shell is assumed to have one.
    """
    handlers: list[ProcessRecord] = []
    possible_handlers: list[ProcessRecord] = []
    for recorded_process in processes:
        process = _read_running_process(recorded_process.pid)  # its name changes at exec
        if process is None or process.start_time != recorded_process.start_time:
            continue
        is_shell = _reader.read_program_name(process) in _SHELL_NAMES
        masks = _reader.read_signal_masks(process.pid)
        if masks is None:
            if not is_shell:
                handlers.append(process)
            continue
        caught_mask, blocked_mask = masks
        # A program that blocks the signal may receive it with sigwait. A shell does not.
        if not _has_signal(caught_mask if is_shell else caught_mask | blocked_mask, number):
            continue
        # A shell with an EXIT trap catches every fatal signal, but exits after running the trap.
        if is_shell and _has_signal(caught_mask, signal.SIGVTALRM):
            possible_handlers.append(process)
        else:
            handlers.append(process)
    return handlers or possible_handlers
