"""Determining which of a node's processes belong to the job."""

import os
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol

from hpcnb.system.process_procfs import TICKS_PER_SECOND, list_pids, read_environment, read_process
from hpcnb.system.process_record import ProcessRecord, find_process_trees, sort_by_start_time

# Set to 1 for loggers and their launchers, which do not count as the job's usage.
LOGGER_VARIABLE = "HPCNB_TELEMETRY_LOGGER"
STEP_DAEMON_NAME = b"slurmstepd"
_LOGGER_MARKER = f"{LOGGER_VARIABLE}=1".encode()
_MAX_RECHECK_AGE_SECONDS = 30
_MAX_RECHECK_SEARCHES = 128


class ProcessFinder(Protocol):
    """A source of the job's processes."""

    def find_new_members(self, member_pids: Collection[int]) -> list[ProcessRecord]:
        """Return the job's processes other than `member_pids`, parents before children."""


def _read_processes(pids: Iterable[int]) -> list[ProcessRecord]:
    return [process for process in map(read_process, pids) if process]


def _is_logger(pid: int) -> bool:
    return _LOGGER_MARKER in read_environment(pid)


class CgroupProcessFinder:
    """Finds the processes that `list_cgroup_pids` returns, other than loggers."""

    def __init__(self, list_cgroup_pids: Callable[[], set[int]]) -> None:
        self._list_cgroup_pids = list_cgroup_pids
        self._logger_pids: set[int] = set()

    def find_new_members(self, member_pids: Collection[int]) -> list[ProcessRecord]:
        """Return the job's processes other than `member_pids`, parents before children."""
        new_pids = self._list_cgroup_pids().difference(member_pids)
        self._logger_pids &= new_pids
        self._logger_pids.update(filter(_is_logger, new_pids - self._logger_pids))
        return sort_by_start_time(_read_processes(new_pids - self._logger_pids - {os.getpid()}))


class ProcessTreeFinder:
    """Finds `root_pid`, the processes that have all of `markers`, and their descendants.

    Markers are `NAME=VALUE` environment entries. They identify processes that do not descend
    from the root: orphans, and tasks that a scheduler's daemon starts.
    """

    def __init__(self, root_pid: int | None, markers: Sequence[str] = ()) -> None:
        self._root_pid = root_pid
        self._markers = set(map(os.fsencode, markers))
        self._unrelated_pids: set[int] = set()
        self._search_counts: dict[int, int] = {}  # since each recent unrelated process appeared
        self._is_first_search = True

    def find_new_members(self, member_pids: Collection[int]) -> list[ProcessRecord]:
        """Return the job's processes other than `member_pids`, parents before children."""
        candidates = _read_processes(self._select_candidate_pids(member_pids))
        roots = [process for process in candidates if self._is_tree_root(process, member_pids)]
        roots += self._find_step_daemons(roots, member_pids)
        new_members = find_process_trees(roots, candidates, self._is_excluded)
        self._record_unrelated_processes(candidates, new_members)
        self._is_first_search = False
        return new_members

    def _select_candidate_pids(self, member_pids: Collection[int]) -> set[int]:
        current_pids = list_pids()
        self._unrelated_pids &= current_pids
        # A task receives its markers only at exec, so recheck it after 1, 2, 4, ... searches.
        self._search_counts = {
            pid: count + 1
            for pid, count in self._search_counts.items()
            if pid in current_pids and count < _MAX_RECHECK_SEARCHES
        }
        recheck_pids = {pid for pid, count in self._search_counts.items() if count.bit_count() == 1}
        new_pids = current_pids.difference(member_pids, self._unrelated_pids)
        return (new_pids | recheck_pids) - {os.getpid()}

    def _is_tree_root(self, process: ProcessRecord, member_pids: Collection[int]) -> bool:
        if process.pid == self._root_pid:
            return self._is_first_search  # in a later search, the pid has been reused
        is_in_root_group = self._root_pid in (process.group_id, process.session_id)
        if is_in_root_group or process.parent_pid in member_pids:
            return not _is_logger(process.pid)
        if not (self._markers and process.rss_bytes):  # kernel threads have no resident memory
            return False
        environment = read_environment(process.pid)
        return self._markers <= environment and _LOGGER_MARKER not in environment

    def _is_excluded(self, descendant: ProcessRecord) -> bool:
        return descendant.pid == self._root_pid or _is_logger(descendant.pid)

    def _find_step_daemons(
        self, roots: list[ProcessRecord], member_pids: Collection[int]
    ) -> list[ProcessRecord]:
        """Return the Slurm step daemons that started `roots`.

        A daemon serves one step and reaps its tasks, so only its counters have their final usage.
        """
        parent_pids = {process.parent_pid for process in roots if process.pid != self._root_pid}
        parent_pids = parent_pids.difference(member_pids, (process.pid for process in roots))
        return [
            parent for parent in _read_processes(parent_pids) if parent.name == STEP_DAEMON_NAME
        ]

    def _record_unrelated_processes(
        self, candidates: list[ProcessRecord], new_members: list[ProcessRecord]
    ) -> None:
        uptime_seconds = time.clock_gettime(time.CLOCK_BOOTTIME)
        min_start_time = (uptime_seconds - _MAX_RECHECK_AGE_SECONDS) * TICKS_PER_SECOND
        for process in candidates:
            self._unrelated_pids.add(process.pid)
            if self._markers and process.start_time > min_start_time:
                self._search_counts.setdefault(process.pid, 0)
        for process in new_members:
            self._unrelated_pids.discard(process.pid)
            self._search_counts.pop(process.pid, None)
