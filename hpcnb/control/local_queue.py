"""The jobs of the local strategy, which are processes."""

import contextlib
import os
lazy from collections.abc import Sequence

from msgspec.structs import replace

from hpcnb.backends.job import JobStatus
from hpcnb.control.job_queue import JobQueue
from hpcnb.control.observations import QueueSnapshot
from hpcnb.control.view import BackendView
from hpcnb.ledger.paths import get_job_tag, get_ledger_path, get_manifest_path
from hpcnb.system import files
lazy from hpcnb.system.processes import kill_owned_processes

HEARTBEAT_TIMEOUT_SECONDS = 300  # after which an engine on another host counts as dead


class LocalQueue(JobQueue):
    def _get_query_ids(self, view: BackendView) -> list[str]:
        return view.get_job_ids(view.get_live_jobs())

    def get_job_statuses(self, view: BackendView, snapshot: QueueSnapshot) -> dict[str, JobStatus]:
        statuses = view.index_by_job(snapshot.jobs)
        for job, status in statuses.items():
            if job in view.state.interrupted_jobs:  # nothing preempts here, so the user sent it
                detail = "its engine got SIGTERM"
                statuses[job] = replace(status, state="ended", cause="cancelled", detail=detail)
            elif status.state == "remote" and _has_heartbeat_expired(view.dest_dir, job):
                statuses[job] = replace(status, state="ended")
        return statuses

    def get_display_snapshot(self, view: BackendView) -> None:
        return None

    def explain_absent_jobs(self, view: BackendView, jobs: Sequence[str]) -> dict[str, JobStatus]:
        return {}

    def kill_orphan_processes(self, job: str) -> bool:
        """Nothing else cleans up after an engine that was killed together with its guard."""
        return kill_owned_processes(f"{job}/")


def _has_heartbeat_expired(dest_dir: str, job: str) -> bool:
    journal_path = get_ledger_path(dest_dir, "journals", job)
    for path in (journal_path, get_manifest_path(dest_dir, get_job_tag(job))):
        with contextlib.suppress(FileNotFoundError):
            heartbeat_time = os.path.getmtime(path)
            now = files.read_server_time(get_ledger_path(dest_dir))
            return now - heartbeat_time > HEARTBEAT_TIMEOUT_SECONDS
    return True
