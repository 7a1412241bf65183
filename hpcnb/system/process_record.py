"""The record of one process, and the search for descendants among such records."""

lazy from collections.abc import Callable, Iterable

import msgspec


class ProcessRecord(msgspec.Struct, frozen=True, gc=False):
    """A process at the time it was read. Only the /proc reader fills the optional fields."""

    pid: int
    start_time: int  # in the reader's unit; distinguishes processes that had the same pid
    parent_pid: int
    group_id: int
    is_zombie: bool
    session_id: int = 0
    name: bytes = b""  # the kernel truncates it to 15 bytes
    is_fork_without_exec: bool = False
    thread_count: int = 0
    rss_bytes: int = 0
    cpu_ticks: int = 0
    # The kernel adds a child's counts to the remaining fields when the process reaps it.
    children_cpu_ticks: int = 0
    minor_faults: int = 0
    major_faults: int = 0


def sort_by_start_time(processes: Iterable[ProcessRecord]) -> list[ProcessRecord]:
    """Return the processes from oldest to newest, which puts parents before their children."""
    return sorted(processes, key=lambda process: (process.start_time, process.pid))


def find_process_trees(
    roots: Iterable[ProcessRecord],
    candidates: Iterable[ProcessRecord],
    is_excluded: Callable[[ProcessRecord], bool] | None = None,
) -> list[ProcessRecord]:
    """Return `roots` and their descendants among `candidates`, from oldest to newest.

    The search omits a descendant for which `is_excluded` is true, and does not continue below it.
    """
    selected = {root.pid: root for root in roots}
    children_by_parent: dict[int, list[ProcessRecord]] = {}
    for process in candidates:
        if process.pid not in selected:
            children_by_parent.setdefault(process.parent_pid, []).append(process)
    pending_pids = list(selected)
    while pending_pids:
        for child in children_by_parent.pop(pending_pids.pop(), ()):
            if is_excluded is None or not is_excluded(child):
                selected[child.pid] = child
                pending_pids.append(child.pid)
    return sort_by_start_time(selected.values())
