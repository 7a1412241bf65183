"""How jobs that have left the queue ended, for experiments and for single jobs."""

from collections.abc import Mapping

import msgspec

from hpcnb.backends.base import Backend
from hpcnb.backends.job import JobStatus, read_exit_record


def query_history(backend: Backend, job_ids: list[str]) -> list[JobStatus]:
    """Return what the scheduler's history has on exactly these jobs, not their whole arrays."""
    requested_ids = set(job_ids)
    statuses = backend.explain(job_ids) if job_ids else []
    return [status for status in statuses if status.id in requested_ids]


def read_exit_records(directory: str, job_id_by_index: Mapping[int, str]) -> list[JobStatus]:
    """Return the statuses that an array's own script recorded in `directory`."""
    statuses = (read_exit_record(directory, index) for index in job_id_by_index)
    return [
        msgspec.structs.replace(status, id=job_id_by_index[status.index])
        for status in statuses
        if status
    ]
