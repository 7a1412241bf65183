"""The process reader for systems that have no /proc, such as macOS."""

import os
from collections.abc import Callable

import psutil

from hpcnb.system.log import log_os_errors
from hpcnb.system.process_record import ProcessRecord


def _query_process[T](pid: int, query: Callable[[psutil.Process], T]) -> T | None:
    """Return the result of `query`, or None if the process has exited or is inaccessible."""
    with log_os_errors(f"read process {pid}", ProcessLookupError, PermissionError):
        try:
            return query(psutil.Process(pid))
        except psutil.Error:
            return None
    return None


def _build_record(process: psutil.Process) -> ProcessRecord:
    return ProcessRecord(
        pid=process.pid,
        start_time=round(process.create_time() * 1_000_000),
        parent_pid=process.ppid(),
        group_id=os.getpgid(process.pid),
        is_zombie=process.status() == psutil.STATUS_ZOMBIE,
    )


def list_pids() -> set[int]:
    """Return the id of every visible process."""
    return set(psutil.pids())


def read_process(pid: int) -> ProcessRecord | None:
    """Return the record of `pid`, or None if there is no such process."""
    return _query_process(pid, _build_record)


def read_user_id(pid: int) -> int | None:
    """Return the real user id of `pid`, or None if there is no such process."""
    return _query_process(pid, lambda process: process.uids().real)


def read_environment(pid: int) -> set[bytes]:
    """Return the `NAME=VALUE` entries with which `pid` started, if they are readable."""
    environment = _query_process(pid, psutil.Process.environ) or {}
    return {os.fsencode(f"{name}={value}") for name, value in environment.items()}


def read_program_name(process: ProcessRecord) -> str:
    """Return the name of the program, or "" if the process has exited."""
    return _query_process(process.pid, psutil.Process.name) or ""


def read_signal_masks(pid: int) -> tuple[int, int] | None:
    """Return None, because psutil does not report which signals a process catches."""
    return None
