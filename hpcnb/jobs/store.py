"""The stored state of a single job, in the user's state directory."""

import contextlib
import os
from typing import Any
from urllib.parse import quote

import msgspec
import platformdirs

from hpcnb.errors import Error
from hpcnb.jobs.states import SagaStatus
from hpcnb.system import files

FORMAT = 1


class JobRecord(msgspec.Struct, frozen=True):
    """The content of `job.json`."""

    format: int
    ids: list[str]
    output: str = ""
    suspended: bool = False
    cancelled: bool = False
    missing_since: float | None = None
    ended: SagaStatus | None = None


def get_job_directory(tag: str) -> str:
    return os.path.join(platformdirs.user_state_dir("hpcnb"), "jobs", tag)


def get_link_path(site_name: str, job_id: str) -> str:
    """Return the symbolic link from a job's id to its directory."""
    return get_job_directory(quote(f"{site_name} {job_id}", safe=""))


class JobStore:
    """With no `directory`, as for a job that hpcnb did not submit, the record is only in memory."""

    def __init__(self, job_ids: list[str], directory: str = "") -> None:
        self.directory = directory
        self.record = JobRecord(FORMAT, job_ids)

    def reload_record(self) -> JobRecord:
        if self.directory:
            with contextlib.suppress(FileNotFoundError):
                fields = msgspec.json.decode(files.read_bytes(f"{self.directory}/job.json"))
                if fields["format"] != FORMAT:
                    raise Error(f"{self.directory} was stored by a later hpcnb; upgrade to read it")
                self.record = msgspec.convert(fields, JobRecord)
        return self.record

    def update_record(self, **changes: Any) -> None:
        self.record = msgspec.structs.replace(self.reload_record(), **changes)
        if self.directory:
            files.write_atomically(f"{self.directory}/job.json", msgspec.json.encode(self.record))
