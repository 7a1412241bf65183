"""The part of an experiment's state that concerns one backend. Nothing here does I/O."""

lazy from collections.abc import Iterable, Sequence

import msgspec

from hpcnb.runs.dependencies import find_active_runs, find_ready_runs
lazy from hpcnb.backends.job import JobStatus
lazy from hpcnb.ledger.records import JobKind, Submission
lazy from hpcnb.ledger.state import LedgerState


class Caller(msgspec.Struct, frozen=True):
    """The process that calls `advance`."""

    job: str = ""  # the job that it belongs to, which is about to exit
    on_compute_node: bool = False
    has_new_plan: bool = False  # it has just submitted or resubmitted runs
    is_poller: bool = False  # it calls again soon, so it observes the backoff of failed submissions
    is_periodic: bool = False  # it belongs to an engine that continues to run

    @property
    def is_job(self) -> bool:
        return bool(self.job) or self.is_periodic


def find_backends(state: LedgerState) -> dict[str, tuple[int, int]]:
    """Return each backend in use, with its newest plan's number and a group index in that plan."""
    return state.get_graph_cached("backends", _index_backends)


def _index_backends(state: LedgerState) -> dict[str, tuple[int, int]]:
    return {
        group.settings.allocation.backend: (plan_number, group_index)
        for plan_number in sorted(state.plans)
        for group_index, group in reversed(list(enumerate(state.plans[plan_number].groups)))
    }


class BackendView:
    def __init__(
        self, state: LedgerState, backend_name: str, dest_dir: str, caller: Caller
    ) -> None:
        self.state, self.backend_name = state, backend_name
        self.dest_dir, self.caller = dest_dir, caller
        plan_number, self.group_index = find_backends(state)[backend_name]
        self.plan = state.plans[plan_number]
        self.group = self.plan.groups[self.group_index]
        self.settings = self.group.settings

    def get_live_jobs(self, *kinds: JobKind) -> dict[str, Submission]:
        """Return this backend's jobs of `kinds` (by default all), except the caller's."""
        return self.state.get_cached(
            ("live_jobs", self.backend_name, self.caller.job, kinds),
            lambda state: {
                job: submission
                for job, submission in state.get_live_jobs().items()
                if (not kinds or submission.kind in kinds)
                and job != self.caller.job
                and state.get_group(submission).settings.allocation.backend == self.backend_name
            },
        )

    def get_usable_jobs(self, *kinds: JobKind) -> dict[str, Submission]:
        """Return the live jobs, less those that cannot find the ledger or read its new format."""
        jobs = self.get_live_jobs(*kinds)
        return {
            job: submission
            for job, submission in jobs.items()
            if not submission.is_for_other_path(self.dest_dir)
            and (submission.ledger_format > 1 or not self.state.upgraded_python)
        }

    def find_staged_submissions(self) -> set[Submission]:
        """Return the live submissions whose nodes share no file system with this host."""
        return {
            submission
            for submission in set(self.get_live_jobs("runs").values())
            if self.state.get_group(submission).settings.allocation.requires_file_staging
        }

    def filter_runs_by_backend(self, indexes: list[int]) -> list[int]:
        state = self.state
        if len(find_backends(state)) == 1:
            return indexes
        name = self.backend_name
        return [index for index in indexes if state.get_settings(index).allocation.backend == name]

    def find_runs(self, *statuses: str) -> list[int]:
        return self.filter_runs_by_backend(self.state.find_runs(*statuses))

    def get_ready_runs(self) -> list[int]:
        return self.filter_runs_by_backend(self.state.get_cached("ready_runs", find_ready_runs))

    def get_active_runs(self) -> list[int]:
        return self.filter_runs_by_backend(self.state.get_cached("active_runs", find_active_runs))

    def get_job_ids(self, jobs: Iterable[str]) -> list[str]:
        """Return the scheduler's ids of those `jobs` that have one."""
        return [self.state.job_ids[job] for job in jobs if job in self.state.job_ids]

    def index_by_job(self, statuses: Sequence[JobStatus]) -> dict[str, JobStatus]:
        """Key `statuses` by hpcnb's job names. A job's name ends in its tag, so no id is needed."""
        job_by_id = {job_id: job for job, job_id in self.state.job_ids.items()}
        status_by_job = {}
        for status in sorted(statuses, key=lambda status: status.state != "ended"):
            if status.name:
                status_by_job[f"{status.name.rpartition('.')[2]}.{status.index}"] = status
            else:
                status_by_job[job_by_id.get(status.id, "")] = status
        return status_by_job
