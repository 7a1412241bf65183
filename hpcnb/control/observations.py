"""What one step has observed of one backend. None means not observed yet."""

import enum

import msgspec

from hpcnb.backends.job import JobStatus
lazy from hpcnb.control.actions import SubmitJob
lazy from hpcnb.ledger.claims import ClaimHolder
lazy from hpcnb.ledger.records import JobKind, Submission

SNAPSHOT_MAX_AGE_SECONDS = 10


class QueueSnapshot(msgspec.Struct, frozen=True):
    """All of the user's jobs at one time, or why the query failed. It is shared through a file."""

    time: float
    jobs: list[JobStatus] = []
    problem: str = ""


class JobSurvey(msgspec.Struct, frozen=True):
    """The result of a query that was made after every live job was submitted."""

    in_queue: dict[str, JobStatus]
    from_history: dict[str, JobStatus]  # for jobs that are not in the queue
    server_time: float
    launch_failures: frozenset[str] = frozenset()  # cancelled by the scheduler, unless they ran


class SubmitOutcome(enum.Enum):
    ACCEPTED = enum.auto()
    QUEUE_FULL = enum.auto()
    REJECTED = enum.auto()
    UNAVAILABLE = enum.auto()
    UNCONFIRMED = enum.auto()  # a watchdog's submission got no reply


class SubmitResult(msgspec.Struct, frozen=True):
    action: SubmitJob
    outcome: SubmitOutcome
    message: str = ""


class Observations(msgspec.Struct, kw_only=True):
    wall_time: float = 0
    is_stop_requested: bool = False  # by another experiment that saw all jobs cancelled
    supports_dependency: bool = False  # whether a watchdog can depend on the experiment's jobs
    needs_dependent_watchdog: bool = False  # whether only a second one can
    problem: str = ""  # why reconciliation or dispatch was abandoned
    queue: QueueSnapshot | None = None
    job_statuses: dict[str, JobStatus] = {}  # from `queue`
    server_time: float = 0  # observed with `queue`, if a job is missing
    claim_holders: dict[str, ClaimHolder] = {}

    staged_submissions: set[Submission] | None = None
    surveys: list[JobSurvey] = []
    has_orphans_by_job: dict[str, bool] = {}  # after the attempt to kill them
    has_checkpoint_by_run: dict[str, bool] = {}
    last_log_line_by_job: dict[str, str | None] = {}  # None if the job has no log
    is_reconciled: bool = False

    has_cancelled_jobs: bool = False
    has_submit_lock: bool | None = None
    claimed_ready_runs: list[int] | None = None
    submit_results: list[SubmitResult] = []
    was_rescheduled: bool | None = None
    is_finished: bool = False

    def find_submit_results(self, *kinds: JobKind) -> list[SubmitResult]:
        return [result for result in self.submit_results if result.action.kind in kinds]
