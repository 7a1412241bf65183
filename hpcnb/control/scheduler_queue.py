"""A scheduler's queue, whose snapshot and limit all of a user's experiments share."""

import contextlib
import os
import time
import zlib
lazy from collections.abc import Sequence

import msgspec

from hpcnb.backends.base import Backend, Unreachable
from hpcnb.backends.job import JobStatus
from hpcnb.control import observations
from hpcnb.control.job_history import query_history, read_exit_records
from hpcnb.control.job_queue import JobQueue
from hpcnb.control.observations import QueueSnapshot
from hpcnb.control.starved_experiments import StarvedExperiments
from hpcnb.control.view import BackendView
from hpcnb.ledger.lease import acquire_lease
from hpcnb.ledger.paths import get_ledger_path
from hpcnb.system import files
from hpcnb.system.log import log_debug, log_os_errors

_SUBMIT_LOCK_TIMEOUT_SECONDS = 120


class SchedulerQueue(JobQueue):
    def __init__(self, backend: Backend, view: BackendView) -> None:
        super().__init__(backend)
        self._selectors = backend.list_cluster_selectors(view.settings.allocation.directives)
        cluster = f"{view.group.site.name} {backend.environment.get(backend.config_variable)}"
        cluster += "".join(self._list_all_selectors(view))
        name = f"{view.backend_name}-{zlib.crc32(cluster.encode()):08x}"
        directory = os.path.join(view.plan.state_directory, name)
        try:
            self.starved_experiments = StarvedExperiments(directory, view)
        except OSError as error:  # some sites do not mount home directories on compute nodes
            log_debug("cannot use %s: %s", directory, error)
            directory = get_ledger_path(view.dest_dir, f"queue-{view.backend_name}")
            self.starved_experiments = StarvedExperiments(directory, view)
        self._snapshot_path, self._lock_path = f"{directory}/queue", f"{directory}/lock"

    def _list_all_selectors(self, view: BackendView) -> list[str]:
        """Return a selector for each cluster that has a live job, or may receive the next one."""
        groups = map(view.state.get_group, set(view.get_live_jobs().values()))
        all_directives = {group.settings.allocation.directives for group in groups}
        return sorted(
            {*self._selectors, *(*self.backend.list_cluster_selectors(d) for d in all_directives)}
        )

    def _get_query_ids(self, view: BackendView) -> list[str]:
        ids = view.get_job_ids(jobs := view.get_live_jobs())
        selectors = self._list_all_selectors(view)
        # Ids take precedence over the default selector: a wrapper may have chosen their cluster.
        return ids if selectors == [""] and len(ids) == len(jobs) else ids + selectors

    def supports_dependency(self, view: BackendView) -> bool:
        """A dependency cannot name a job on another cluster."""
        selectors = self._list_all_selectors(view)
        return "dependency" in self.backend.supports and len(selectors) == 1

    def _read_shared_snapshot(self) -> QueueSnapshot | None:
        with (
            log_os_errors(f"read {self._snapshot_path}", FileNotFoundError),
            contextlib.suppress(msgspec.DecodeError),
        ):
            data = files.read_bytes(self._snapshot_path)
            snapshot = msgspec.msgpack.decode(data, type=QueueSnapshot)
            if abs(time.time() - snapshot.time) < observations.SNAPSHOT_MAX_AGE_SECONDS:
                return snapshot
        return None

    def _share_snapshot(self, snapshot: QueueSnapshot) -> None:
        with log_os_errors(f"write {self._snapshot_path}"):
            files.write_atomically(self._snapshot_path, msgspec.msgpack.encode(snapshot))

    def invalidate_cache(self, shared: bool = True) -> None:
        super().invalidate_cache(shared)
        if shared:
            files.remove_if_exists(self._snapshot_path)

    def lock_submissions(self) -> contextlib.AbstractContextManager[bool]:
        return acquire_lease(self._lock_path, _SUBMIT_LOCK_TIMEOUT_SECONDS)

    def get_job_statuses(self, view: BackendView, snapshot: QueueSnapshot) -> dict[str, JobStatus]:
        return view.index_by_job(snapshot.jobs)

    def get_display_snapshot(self, view: BackendView) -> QueueSnapshot:
        return self.get_snapshot(view)

    def explain_absent_jobs(self, view: BackendView, jobs: Sequence[str]) -> dict[str, JobStatus]:
        state, backend = view.state, self.backend
        # A job that selects its cluster is found from any host, including that cluster's nodes.
        uses_default_cluster = self._list_all_selectors(view) == [""]
        if uses_default_cluster and (site_name := backend.site().name) != view.group.site.name:
            raise Unreachable(f"this is {site_name}, but the jobs are on {view.group.site.name}")
        jobs = [
            job
            for job in jobs
            if job not in state.missing_jobs or not state.missing_jobs[job].cause
        ]
        statuses = view.index_by_job(query_history(backend, view.get_job_ids(jobs)))
        for job in () if backend.remembers else set(jobs) - statuses.keys():
            tag, _, index = job.partition(".")
            directory = get_ledger_path(view.dest_dir, "jobs", tag)
            for status in read_exit_records(directory, {int(index): state.job_ids.get(job, "")}):
                statuses[job] = status
        return statuses

    def kill_orphan_processes(self, job: str) -> bool:
        return True  # the scheduler has killed them
