"""Following a ledger at a cost that follows its changes, and not its size."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np
import pandas as pd

from hpcnb.api import transport
from hpcnb.api.selection import Selection
from hpcnb.runs.states import QUEUED, RUNNING, WAITING
from hpcnb.service import requests
from hpcnb.service.replies import ChangeCursor, PollResult, RunChanges

PROGRESSING_STATUSES = frozenset(status.value for status in (WAITING, QUEUED, RUNNING))
STEP_CPU_FRACTION = 0.01
_MAX_STEP_INTERVAL_SECONDS = 60
_MAX_LOCAL_POLL_SECONDS = 0.1
_MAX_SCHEDULER_POLL_SECONDS = 2


class CpuBudget:
    """Spaces the repetitions of an operation whose cost grows with the experiment."""

    def __init__(self) -> None:
        self._end_time = self._cpu_seconds = self._last_cpu_seconds = 0.0

    def get_due_time(self, cpu_fraction: float, min_interval: float = 0) -> float:
        """Return the monotonic time from which a repetition keeps to `cpu_fraction` of a core."""
        interval = min(self._cpu_seconds / cpu_fraction, _MAX_STEP_INTERVAL_SECONDS)
        return self._end_time + max(interval, min_interval)

    def is_due(self, cpu_fraction: float) -> bool:
        return time.monotonic() >= self.get_due_time(cpu_fraction)

    @contextlib.contextmanager
    def measure_cost(self) -> Iterator[None]:
        """The estimate is the lesser of two costs, since an import or a compaction inflates one."""
        start_seconds = time.thread_time()
        yield
        cpu_seconds = time.thread_time() - start_seconds
        self._cpu_seconds = min(cpu_seconds, self._last_cpu_seconds)
        self._end_time, self._last_cpu_seconds = time.monotonic(), cpu_seconds


class ChangeFeed:
    """The successive changes of one ledger."""

    def __init__(self, dest_dir: str) -> None:
        self._dest_dir = dest_dir
        self._cursor: ChangeCursor | None = None
        # Compaction drops ended jobs from the ledger, so they are accumulated here.
        self._awaitable_jobs: dict[str, set[str]] = {}

    @property
    def has_local_jobs(self) -> bool:
        return bool(self._awaitable_jobs)

    @property
    def max_poll_seconds(self) -> float:
        return _MAX_LOCAL_POLL_SECONDS if self.has_local_jobs else _MAX_SCHEDULER_POLL_SECONDS

    def read_changes(self, may_submit: bool = False) -> RunChanges:
        request = requests.PollChanges(self._dest_dir, self._cursor, may_submit)
        changes = transport.send_request(request)
        self._cursor = changes.cursor
        self.add_awaitable_jobs(changes.awaitable_jobs)
        return changes

    def add_awaitable_jobs(self, job_ids_by_backend: dict[str, list[str]]) -> None:
        for backend_name, job_ids in job_ids_by_backend.items():
            self._awaitable_jobs.setdefault(backend_name, set()).update(job_ids)

    def await_job_exit(self) -> None:
        if self._awaitable_jobs:
            job_ids = {name: sorted(job_ids) for name, job_ids in self._awaitable_jobs.items()}
            transport.send_request(requests.AwaitJobExit(job_ids))


class SelectionPoller:
    """Reads a selection's table and runs a step when that is due, and only changes in between."""

    def __init__(self, selection: Selection) -> None:
        self.selection, self.feed = selection, ChangeFeed(selection.dest_dir)
        self.budget = CpuBudget()
        self.row_indexes = np.zeros(0, dtype=int)  # each row's index in the ledger, or -1
        self._is_progressing = np.zeros(0, dtype=bool)  # for each run of the ledger
        self.feed.read_changes()
        self._has_live_jobs = True
        self.read_table()

    def read_table(self) -> None:
        """Run a step, and update `result`."""
        with self.budget.measure_cost():
            self.result: PollResult = transport.send_request(
                requests.PollRuns(self.selection.dest_dir)
            )
        is_progressing = self.result.is_progressing
        if not len(is_progressing) or len(is_progressing) != len(self._is_progressing):
            self.row_indexes = self.selection.locate_runs(self.result.table.definitions)[1]
            self._indexes = pd.unique(self.row_indexes[self.row_indexes >= 0])
        self._is_progressing = np.zeros(len(is_progressing), dtype=bool)
        self._is_progressing[self._indexes] = is_progressing[self._indexes]
        self.run_count, self.progressing_count = len(self._indexes), int(self._is_progressing.sum())
        self.has_unread_changes = False  # a selected run has ended since `result` was read
        self.feed.add_awaitable_jobs(self.result.awaitable_jobs)

    def poll_runs(self) -> None:
        """Update `progressing_count`. If that becomes 0, `result` is current."""
        changes = self.feed.read_changes()
        for index, status in zip(changes.indexes, changes.statuses, strict=True):
            if status not in PROGRESSING_STATUSES and index < len(self._is_progressing):
                if self._is_progressing[index]:
                    self._is_progressing[index], self.has_unread_changes = False, True
                    self.progressing_count -= 1
        has_last_job_ended = self._has_live_jobs and not changes.has_live_jobs
        self._has_live_jobs = changes.has_live_jobs
        has_last_run_ended = self.has_unread_changes and not self.progressing_count
        if has_last_job_ended or has_last_run_ended or self.budget.is_due(STEP_CPU_FRACTION):
            self.read_table()
