"""The I/O between `advance` and one backend's jobs, for the duration of one step."""

import contextlib
import time
from abc import ABC, abstractmethod
lazy from collections.abc import Sequence

from hpcnb.backends.base import Backend, Unreachable
from hpcnb.backends.job import JobStatus
from hpcnb.control.observations import QueueSnapshot
from hpcnb.control.view import BackendView
lazy from hpcnb.control.starved_experiments import StarvedExperiments


class JobQueue(ABC):
    # Set where experiments share a queue limit, and can therefore starve each other.
    starved_experiments: StarvedExperiments | None = None

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._fresh_snapshot: QueueSnapshot | None = None

    def get_snapshot(self, view: BackendView, fresh: bool = False) -> QueueSnapshot:
        """Return a recent snapshot or, if `fresh`, one that was queried in this step."""
        if self._fresh_snapshot is None:
            shared_snapshot = self._read_shared_snapshot()
            # A recent failure also answers a fresh query, to spare an overloaded scheduler.
            if shared_snapshot and (not fresh or shared_snapshot.problem):
                return shared_snapshot
            try:
                jobs, problem = self.backend.query(self._get_query_ids(view)), ""
            except Unreachable as error:
                jobs, problem = [], str(error)
            self._fresh_snapshot = QueueSnapshot(time.time(), jobs, problem)
            if not (problem and view.caller.is_job):  # that problem may be specific to one node
                self._share_snapshot(self._fresh_snapshot)
        return self._fresh_snapshot

    def invalidate_cache(self, shared: bool = True) -> None:
        """Discard this step's snapshot and, if `shared`, the one that other callers read."""
        self._fresh_snapshot = None

    def _read_shared_snapshot(self) -> QueueSnapshot | None:
        return None

    def _share_snapshot(self, snapshot: QueueSnapshot) -> None:
        return None

    def supports_dependency(self, view: BackendView) -> bool:
        return False

    def find_launch_failures(self, view: BackendView, jobs: Sequence[str]) -> frozenset[str]:
        """Of cancelled jobs, return those that the scheduler may have failed to start."""
        job_by_id = {view.state.job_ids[job]: job for job in jobs if job in view.state.job_ids}
        failed_ids = self.backend.find_launch_failures(list(job_by_id)) if job_by_id else ()
        return frozenset(map(job_by_id.__getitem__, failed_ids))

    def lock_submissions(self) -> contextlib.AbstractContextManager[bool]:
        return contextlib.nullcontext(True)

    @abstractmethod
    def _get_query_ids(self, view: BackendView) -> list[str]: ...

    @abstractmethod
    def get_job_statuses(self, view: BackendView, snapshot: QueueSnapshot) -> dict[str, JobStatus]:
        """Return the statuses of `snapshot` by hpcnb's job names."""

    @abstractmethod
    def get_display_snapshot(self, view: BackendView) -> QueueSnapshot | None:
        """Return a snapshot if it adds to what the ledger shows, such as why a job is held."""

    @abstractmethod
    def explain_absent_jobs(self, view: BackendView, jobs: Sequence[str]) -> dict[str, JobStatus]:
        """Return the final status of jobs that are not in the queue, where it is recorded."""

    @abstractmethod
    def kill_orphan_processes(self, job: str) -> bool:
        """Return whether no process of an ended job's runs is left."""
