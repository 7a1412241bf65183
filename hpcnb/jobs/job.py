"""A single job, outside any experiment, with SAGA's operations."""

import os
import time
from typing import Self

from msgspec.structs import replace

from hpcnb.backends import load_backend
from hpcnb.backends.base import Unreachable
from hpcnb.backends.job import JobDescription, JobStatus
from hpcnb.control.job_history import query_history, read_exit_records
from hpcnb.control.job_script import submit_job_script
from hpcnb.control.site_settings import apply_profile, load_profile
from hpcnb.control.strategies import get_strategy
from hpcnb.errors import Error
from hpcnb.experiment.setting_parsers import parse_settings
from hpcnb.experiment.settings import Settings
from hpcnb.jobs.paths import resolve_paths
from hpcnb.jobs.states import (
    CANCELLED_BY_USER,
    FINAL_STATES,
    SagaState,
    SagaStatus,
    combine_statuses,
    convert_status,
)
from hpcnb.jobs.store import JobStore, get_job_directory, get_link_path
from hpcnb.runs.environment import capture_environment
from hpcnb.system import files
from hpcnb.system.polling import Backoff


class Job:
    """One job on any backend, outside an experiment.

        job = Job(JobDescription(executable="hostname")).run()
        job.wait()               # "Done", "Failed" or "Canceled"
        Job.attach(job.id)       # later, from any process

    With no `backend`, the profile's or the machine's scheduler is used. The site profile also
    supplies the defaults of `queue`, `account` and `directives`.
    """

    def __init__(
        self,
        description: JobDescription | None,
        backend: str | None = None,
        *,
        scheduler_bin: str | None = None,
        shared_files: bool | None = None,
    ) -> None:
        self.description = description
        self.id: str | None = None  # BACKEND:ID, once it has been run
        overrides = {
            "backend": backend,
            "scheduler_bin": scheduler_bin,
            "shared_files": shared_files,
        }
        self._settings = Settings.from_values(
            apply_profile(load_profile(), parse_settings(overrides))
        )
        self.backend = self._settings.allocation.backend
        self._strategy = get_strategy(self.backend)
        environment = capture_environment(self._strategy.uses_compute_nodes)
        self._backend = load_backend(
            self.backend, environment, self._settings.allocation.scheduler_bin
        )
        self._store = JobStore([])

    def __repr__(self) -> str:
        return f"<Job {self.id or 'not yet run'}>"

    @classmethod
    def attach(cls, job_id: str, *, scheduler_bin: str | None = None) -> Self:
        """Return the job with this `id`. Any id of the scheduler's works, after `BACKEND:`."""
        backend, _, native_id = str(job_id).partition(":")
        if not native_id:
            raise Error(f"a job's id is BACKEND:ID, such as 'condor:12.0', not {job_id!r}")
        job = cls(None, backend, scheduler_bin=scheduler_bin)
        job.id, job._store = f"{job.backend}:{native_id}", JobStore([native_id])
        if os.path.exists(link_path := get_link_path(job._backend.site().name, job.id)):
            job._store.directory = os.path.realpath(link_path)
            job._store.reload_record()
        elif not job._strategy.has_job_registry or not job._query_statuses():
            raise Error(f"{job.backend} knows no job {native_id} of yours")
        return job

    def _prepare_description(self, tag: str) -> JobDescription:
        if not isinstance(job := self.description, JobDescription):
            raise Error(f"a Job is made from a JobDescription, not {type(job).__name__}")
        backend, allocation = self._backend, self._settings.allocation
        defaults = {
            field: getattr(allocation, field)
            for field in ("queue", "account", "directives")
            if not getattr(job, field) and self._strategy.uses_compute_nodes
        }
        job = replace(job, **defaults)
        if backend.has_submit_host_jobs and job.queue in ("local", "scheduler"):
            shares_files = True
        elif allocation.shared_files is None:
            shares_files = backend.shares_files()
        else:
            shares_files = allocation.shared_files
        inherited = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
        job = replace(
            job,
            environment={**inherited, **job.environment} if shares_files else job.environment,
            shared_files=shares_files,
            exit_records=get_job_directory(tag) if shares_files else "",
        )
        return resolve_paths(job, tag)

    def script(self) -> str:
        """Return the script that `run` would submit."""
        return self._backend.script(self._prepare_description("TAG"))

    def run(self) -> Self:
        """Submit the job, and return it at once. An unsupported field is rejected by name."""
        if self.id or self._store.record.ended:
            raise Error("this job has been run; make another from its description")
        tag = files.generate_token()
        description = self._prepare_description(tag)
        self._backend.script(description)  # an invalid description leaves the job New
        try:
            job_ids = self._submit_description(description, tag)
        except Error as error:
            self._store.update_record(ended=SagaStatus("Failed", f"it was not submitted: {error}"))
            raise
        self.id, self._store.directory = f"{self.backend}:{job_ids[0]}", get_job_directory(tag)
        self._store.update_record(ids=job_ids, output=description.output)
        link_path = get_link_path(self._backend.site().name, self.id)
        files.remove_if_exists(link_path)  # schedulers reuse their ids
        os.symlink(tag, link_path)
        return self

    def _submit_description(self, description: JobDescription, tag: str) -> list[str]:
        try:
            return submit_job_script(self._backend, description, get_job_directory(tag), 0o700)
        except Unreachable:
            statuses = [job for job in self._backend.query([]) if job.name.endswith(f".{tag}")]
            if not statuses:
                raise
            return [status.id for status in sorted(statuses, key=lambda status: status.index)]

    def _query_statuses(self) -> dict[str, JobStatus]:
        """Return each process's status by id. One that left no record is omitted."""
        job_ids, directory = self._store.record.ids, self._store.directory
        own_ids = set(job_ids)
        statuses = {
            status.id: status
            for status in self._backend.query(job_ids)
            # Without a registry, "ended" only means that the process no longer exists.
            if status.id in own_ids and (self._strategy.has_job_registry or status.state != "ended")
        }
        # The script's own record has the program's exit status, and the scheduler's the script's.
        job_id_by_index = {
            index: job_id
            for index, job_id in enumerate(job_ids if directory else ())
            if job_id not in statuses or statuses[job_id].cause == "exited"
        }
        statuses |= {status.id: status for status in read_exit_records(directory, job_id_by_index)}
        absent_ids = [job_id for job_id in job_ids if job_id not in statuses]
        return statuses | {status.id: status for status in query_history(self._backend, absent_ids)}

    def _get_status(self) -> SagaStatus:
        record = self._store.reload_record()
        if record.ended or not self.id:
            return record.ended or SagaStatus("New")
        try:
            statuses = list(map(convert_status, self._query_statuses().values()))
        except Unreachable as error:
            return SagaStatus("Unknown", f"the scheduler can't be reached ({error})")
        if len(statuses) < len(record.ids):
            statuses.append(self._get_missing_status())
        status = combine_statuses(statuses)
        if status.state == "Running" and record.suspended:  # few schedulers report this
            return SagaStatus("Suspended", "suspended by the user")
        if status.state in FINAL_STATES:
            status = CANCELLED_BY_USER if record.cancelled else status
            self._store.update_record(ended=status)
        return status

    def _get_missing_status(self) -> SagaStatus:
        if self._store.record.cancelled:
            return CANCELLED_BY_USER
        if (missing_since := self._store.record.missing_since) is None:
            missing_since = time.time()
            self._store.update_record(missing_since=missing_since)
        if time.time() - missing_since < self._strategy.get_grace_seconds(self._settings.dispatch):
            return SagaStatus("Unknown", "it has left the queue; waiting for its record")
        return SagaStatus("Failed", "it was killed, or cancelled outside hpcnb, and left no status")

    @property
    def state(self) -> SagaState:
        """New, Running (which includes waiting), Suspended, Done, Failed, Canceled or Unknown."""
        return self._get_status().state

    @property
    def reason(self) -> str:
        """Why it waits, is held or has failed, as the scheduler reports it where possible."""
        return self._get_status().reason

    @property
    def exit_code(self) -> int | None:
        """The exit status once it has ended; of several processes, the first failure's."""
        return self._get_status().exit_code

    @property
    def output(self) -> str:
        """The path of its standard output."""
        return self._store.record.output

    def wait(self, timeout: float | None = None) -> SagaState:
        """Block until it has ended or is suspended, or for `timeout` seconds. Return the state."""
        self._require_id("waited for")
        backoff, max_interval = Backoff(timeout), self._strategy.max_poll_seconds
        while (state := self.state) not in (*FINAL_STATES, "Suspended"):
            if not backoff.wait_for_next_poll(max_interval, min_interval=max_interval / 40):
                break
        return state

    def _require_id(self, operation: str) -> None:
        if not self.id:
            raise Error(f"a job can't be {operation} before it is run")

    def _find_live_processes(self, operation: str, required_state: SagaState) -> list[JobStatus]:
        self._require_id(operation)
        if (state := self.state) != required_state:
            raise Error(f"{self.id} is {state}, and only a {required_state} job can be {operation}")
        statuses = self._query_statuses().values()
        return [status for status in statuses if status.state in ("queued", "held", "running")]

    def suspend(self) -> None:
        """Keep it from starting, or pause it. HTCondor holds it, which restarts it on resume."""
        statuses = self._find_live_processes("suspended", "Running")
        self._backend.suspend([status for status in statuses if status.state != "held"])
        self._store.update_record(suspended=True)

    def resume(self) -> None:
        """Undo `suspend`, or release a hold that the scheduler placed."""
        self._backend.resume(self._find_live_processes("resumed", "Suspended"))
        self._store.update_record(suspended=False)

    def cancel(self) -> None:
        """End the job. One that has already ended is unaffected."""
        self._require_id("cancelled")
        if self.state not in FINAL_STATES:
            # Recorded first, since a program may exit 0 when it is told to stop.
            self._store.update_record(cancelled=True)
            try:
                self._backend.cancel(self._store.record.ids)
            except Error:
                self._store.update_record(cancelled=False)
                raise
            self._store.update_record(suspended=False)
