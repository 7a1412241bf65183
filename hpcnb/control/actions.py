"""What `decide_actions` can ask for. The executor stores each result in the observations."""

import msgspec

lazy from hpcnb.ledger.records import AnyRecord, JobKind, PackSize, Submission, WatchdogSchedule


class Action(msgspec.Struct, frozen=True):
    pass


class QueryQueue(Action, frozen=True):
    """Observe the queue. Unless `fresh`, another caller's recent snapshot suffices."""

    fresh: bool = False


class SurveyJobs(Action, frozen=True):
    """After a delay, observe the queue afresh, and the history of the jobs that are not in it."""

    delay_seconds: float = 0


class FenceClaims(Action, frozen=True):
    """Take these claims where they are free, and observe their holders."""

    claim_names: list[str]


class ReadRunClaims(Action, frozen=True):
    """Observe which of these ready runs are already claimed, without taking any claim."""

    run_indexes: list[int]


class KillOrphanProcesses(Action, frozen=True):
    jobs: list[str]


class InspectFiles(Action, frozen=True):
    """Observe whether `runs` have checkpoints, and the last line of the logs of `jobs`."""

    runs: list[str]
    jobs: list[str]


class CommitRecords(Action, frozen=True):
    records: list[AnyRecord]


class RejectRuns(Action, frozen=True):
    """Commit the records of runs that the scheduler rejected, and report them to the caller."""

    records: list[AnyRecord]
    runs: list[str]
    message: str


class RecordStagedStarts(Action, frozen=True):
    submissions: set[Submission]


class RemoveStagedArchives(Action, frozen=True):
    submissions: set[Submission]


class ClearStopRequest(Action, frozen=True):
    pass


class StopStarvedExperiments(Action, frozen=True):
    pass


class FinishReconciliation(Action, frozen=True):
    pass


class CancelJobs(Action, frozen=True):
    jobs: list[str]


class AcquireSubmitLock(Action, frozen=True):
    """Exclude the user's other experiments, which share `max_queue`, until the step ends."""


class SubmitJob(Action, frozen=True):
    """Submit an array of `count` elements. If that fails, the rest of the actions are dropped.

    Kind "runs" has one element for each of `run_indexes`. A pool has its first run's settings.
    """

    kind: JobKind
    count: int
    run_indexes: list[int] = []
    label: str = ""
    schedule: WatchdogSchedule | None = None
    pack_size: PackSize | None = None


class RescheduleWatchdog(Action, frozen=True):
    """Change when a queued watchdog starts, without submitting another job."""

    job: str
    schedule: WatchdogSchedule


class SetStarved(Action, frozen=True):
    is_starved: bool


class ReportUnreachable(Action, frozen=True):
    """Abandon reconciliation and dispatch for this backend, with `problem` in its report."""

    problem: str


class FinishStep(Action, frozen=True):
    pass
