"""A run's state machine: its statuses, the legal transitions, and the events that cause them."""

import enum
lazy from collections.abc import Iterable
lazy from typing import Any, Self

import msgspec
from msgspec.structs import replace

from hpcnb.errors import Error
from hpcnb.ledger.records import RaisedLimits, RunRecord
from hpcnb.runs.layout import parse_backup_name

MAX_RESTARTS = 5  # of a run whose job died, between one checkpoint and the next


class RunStatus(enum.StrEnum):
    """The values of the `state` column. HELD and BLOCKED are never stored; REMOVED never shown."""

    NEW = "new"
    WAITING = "waiting"
    QUEUED = "queued"
    HELD = "held"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    TIMEOUT = "timeout"
    LOST = "lost"
    EXTINCT = "extinct"
    CANCELLED = "cancelled"
    BLOCKED = "blocked"
    STALE = "stale"
    REMOVED = "removed"


NEW, WAITING, QUEUED, HELD, RUNNING = (
    RunStatus.NEW, RunStatus.WAITING, RunStatus.QUEUED, RunStatus.HELD, RunStatus.RUNNING,
)  # fmt: skip
DONE, FAILED, TIMEOUT, LOST = RunStatus.DONE, RunStatus.FAILED, RunStatus.TIMEOUT, RunStatus.LOST
EXTINCT, CANCELLED = RunStatus.EXTINCT, RunStatus.CANCELLED
BLOCKED, STALE, REMOVED = RunStatus.BLOCKED, RunStatus.STALE, RunStatus.REMOVED

ACTIVE_STATUSES = frozenset((WAITING, QUEUED, HELD, RUNNING))
FAILURE_STATUSES = frozenset((FAILED, TIMEOUT, LOST, CANCELLED, STALE))
RESUBMITTABLE_STATUSES = FAILURE_STATUSES | {NEW}  # in a ledger, `new` means rejected

# Within one plan. A new plan for a run restarts it at WAITING, whatever its status was.
# STALE is reached by restoring a backup; DONE from a failure by `accept`; EXTINCT, and FAILED
# from DONE, by a completion test.
TRANSITIONS = frozendict({
    WAITING: {WAITING, QUEUED, RUNNING, NEW, FAILED, LOST, STALE, REMOVED},
    QUEUED: {WAITING, RUNNING, FAILED, TIMEOUT, LOST, CANCELLED, STALE, REMOVED},
    RUNNING: {WAITING, RUNNING, DONE, FAILED, TIMEOUT, LOST, CANCELLED, EXTINCT},
    NEW: {STALE, REMOVED},
    DONE: {DONE, FAILED, EXTINCT, STALE, REMOVED},
    EXTINCT: {DONE, STALE, REMOVED},
    **{status: {DONE, EXTINCT, STALE, REMOVED} for status in FAILURE_STATUSES},
    REMOVED: set(),
})  # fmt: skip

_STATUS_BY_TEXT = {status.value: status for status in RunStatus}
STATUS_TEXTS = {status: text for text, status in _STATUS_BY_TEXT.items()}


def check_status_names(names: Iterable[str]) -> None:
    valid_names = [text for text in _STATUS_BY_TEXT if text != REMOVED]
    if unknown_names := sorted(set(names).difference(valid_names)):
        raise Error(f"{unknown_names[0]!r} is not a state; those are {', '.join(valid_names)}")


class Phase:
    """The progress of one turn. A later phase supersedes an earlier one, in any read order."""

    READY = 0
    SUBMITTED = 1
    STARTED = 2
    INTERRUPTED = 3
    RECONCILED = 4  # the outcome was inferred by `advance`
    ENDED = 5  # the outcome was recorded by the engine or the user


class IllegalTransitionError(RuntimeError):
    """A transition that is not in TRANSITIONS, which indicates a defect in hpcnb."""


class Turn(msgspec.Struct, frozen=True, gc=False):
    """One claim on a run's directory. Each segment and each attempt takes a new turn."""

    run: str
    plan: int
    number: int = 0
    phase: int = Phase.READY


class Attempt(msgspec.Struct, frozen=True, gc=False):
    number: int = 1
    segment: int = 1
    basis_entry: int = 0  # the last ledger entry when the run's parents were found to be done
    backup_name: str = ""  # what this attempt renamed the previous directory to
    adopts_directory: bool = False  # it resumes from a checkpoint that hpcnb did not record
    parents_digest: str = ""  # identifies the parents' results that it read
    file_versions: tuple[tuple[str, str], ...] = ()  # what it read, where the plan's differ
    origin: str = ""  # of a directory that was restored or renamed: the claim that last wrote it


class Counters(msgspec.Struct, frozen=True, gc=False):
    """What outlives every plan, so that no number is used twice."""

    backup_count: int = 0
    highest_attempt: int = 0  # only after an earlier attempt has been restored


class Execution(msgspec.Struct, frozen=True, gc=False):
    """Where and when the attempt ran. The times are only displayed, and decide nothing."""

    job: str = ""  # hpcnb's name for the array element: TAG.INDEX
    job_id: str = ""  # the scheduler's
    host: str = ""
    started: float | None = None
    ended: float | None = None
    seconds: float = 0
    exit_code: int | None = None


class Recovery(msgspec.Struct, frozen=True, gc=False):
    """The history of failures that outlives an attempt, and bounds further ones."""

    restart_count: int = 0
    retry_count: int = 0
    needs_full_allocation: bool = False  # a shared allocation expired, so it must start one
    raised_limits: RaisedLimits = None


class CheckpointProgress(msgspec.Struct, frozen=True, gc=False):
    restore_failure_count: int = 0
    stall_score: int = 0
    is_saved: bool = False  # the interrupted segment wrote a new checkpoint
    digest: str = ""


class RunState(msgspec.Struct, frozen=True, gc=False):
    """One run at one moment. The event methods return its next state."""

    turn: Turn
    status: RunStatus = WAITING
    reason: str = ""
    attempt: Attempt = Attempt()
    execution: Execution = Execution()
    recovery: Recovery = Recovery()
    checkpoint: CheckpointProgress = CheckpointProgress()
    counters: Counters = Counters()

    @classmethod
    def from_record(cls, record: RunRecord) -> Self:
        return cls(
            Turn(record.run, record.plan, record.turn, record.phase),
            _STATUS_BY_TEXT[record.state],
            record.reason,
            Attempt(
                record.attempt, record.segment, record.basis_entry, record.backup_name,
                record.adopts_directory, record.parents_digest, record.file_versions, record.origin,
            ),
            Execution(
                record.job, record.job_id, record.host, record.started, record.ended,
                record.seconds, record.exit_code,
            ),
            Recovery(
                record.restart_count, record.retry_count, record.needs_full_allocation,
                record.raised_limits,
            ),
            CheckpointProgress(
                record.restore_failure_count, record.stall_score, record.saved_checkpoint,
                record.progress_digest,
            ),
            Counters(get_backup_count(record), record.highest_attempt),
        )  # fmt: skip

    def to_record(self) -> RunRecord:
        turn, attempt, execution = self.turn, self.attempt, self.execution
        recovery, checkpoint = self.recovery, self.checkpoint
        return RunRecord(
            turn.run, turn.plan, turn.number, turn.phase, STATUS_TEXTS[self.status],
            attempt.number, attempt.segment,
            execution.job, execution.job_id, execution.host, execution.started, execution.ended,
            execution.seconds, execution.exit_code,
            attempt.basis_entry, self.reason, recovery.restart_count, recovery.retry_count,
            checkpoint.restore_failure_count, checkpoint.stall_score, checkpoint.is_saved,
            recovery.needs_full_allocation, attempt.adopts_directory, checkpoint.digest,
            attempt.backup_name, attempt.parents_digest, self.counters.backup_count,
            attempt.file_versions, self.counters.highest_attempt, attempt.origin,
            recovery.raised_limits,
        )  # fmt: skip

    def update_attempt(self, **changes: Any) -> Self:
        return replace(self, attempt=replace(self.attempt, **changes))

    def update_execution(self, **changes: Any) -> Self:
        return replace(self, execution=replace(self.execution, **changes))

    def update_recovery(self, **changes: Any) -> Self:
        return replace(self, recovery=replace(self.recovery, **changes))

    def update_checkpoint(self, **changes: Any) -> Self:
        return replace(self, checkpoint=replace(self.checkpoint, **changes))

    def _apply_transition(
        self, status: RunStatus, reason: str, phase: int, new_turn: bool = False
    ) -> RunState:
        turn = self.turn
        if status not in TRANSITIONS[self.status]:
            raise IllegalTransitionError(f"{turn.run} cannot go from {self.status} to {status}")
        turn = Turn(turn.run, turn.plan, turn.number + 1 if new_turn else turn.number, phase)
        return RunState(
            turn, status, reason, self.attempt, self.execution, self.recovery, self.checkpoint,
            self.counters,
        )  # fmt: skip

    def _record_backup(self, backup_name: str) -> Self:
        if backup_name == self.attempt.backup_name:
            return self
        backup_count = max(self.counters.backup_count, parse_backup_name(backup_name)[1])
        counters = replace(self.counters, backup_count=backup_count)
        return replace(self, counters=counters).update_attempt(backup_name=backup_name)

    def _get_next_attempt_number(self) -> int:
        return max(self.attempt.number, self.counters.highest_attempt) + 1

    def confirm_parents(self, entry_count: int, parents_digest: str) -> Self:
        """All parents are done as of ledger entry `entry_count`. Later segments keep the first."""
        if self.attempt.segment > 1 and self.attempt.basis_entry:
            return self
        return self.update_attempt(basis_entry=entry_count, parents_digest=parents_digest)

    def assign_job(self, job: str) -> RunState:
        queued = self._apply_transition(QUEUED, self.reason, Phase.SUBMITTED)
        return queued.update_execution(job=job)

    def start_segment(self, start_time: float, backup_name: str) -> RunState:
        return (
            self._apply_transition(RUNNING, "", Phase.STARTED)
            ._record_backup(backup_name)
            .update_attempt(adopts_directory=False, origin="")
            .update_execution(started=self.execution.started or start_time, exit_code=None)
        )

    def interrupt_segment(self, saved_checkpoint: bool) -> RunState:
        """The engine received SIGTERM. `advance` later finds the cause, and decides the outcome."""
        interrupted = self._apply_transition(RUNNING, "stopped by SIGTERM", Phase.INTERRUPTED)
        return interrupted.update_checkpoint(is_saved=saved_checkpoint)

    def record_outcome(self, status: RunStatus, reason: str = "") -> RunState:
        """The engine observed the end of the run."""
        return self._apply_transition(status, reason, Phase.ENDED)

    def infer_outcome(self, status: RunStatus, reason: str) -> RunState:
        """No engine recorded an end. A record that becomes visible later supersedes this one."""
        return self._apply_transition(status, reason, Phase.RECONCILED)

    def override_outcome(self, status: RunStatus, reason: str) -> RunState:
        """The user changes the outcome of a run that has ended."""
        return self._apply_transition(status, reason, Phase.ENDED, new_turn=True)

    def remove_run(self, entry_number: int, backup_name: str) -> RunState:
        """The run leaves the experiment in ledger entry `entry_number`."""
        removed = self.override_outcome(REMOVED, "")._record_backup(backup_name)
        return removed.update_attempt(basis_entry=entry_number)

    def requeue_segment(self, reason: str) -> RunState:
        """Wait for a new turn of the same attempt and segment."""
        waiting = self._apply_transition(WAITING, reason, Phase.READY, new_turn=True)
        return waiting.update_execution(job="", job_id="").update_checkpoint(is_saved=False)

    def queue_next_segment(self, reason: str) -> RunState:
        return (
            self.requeue_segment(reason)
            .update_attempt(segment=self.attempt.segment + 1)
            .update_execution(exit_code=None, ended=None)
        )

    def queue_next_attempt(self, reason: str) -> RunState:
        turn = self._apply_transition(WAITING, reason, Phase.READY, new_turn=True).turn
        attempt = Attempt(self._get_next_attempt_number())
        return RunState(
            turn, WAITING, reason, attempt, recovery=self.recovery, counters=self.counters
        )

    def queue_restart(self, reason: str, has_checkpoint: bool) -> RunState:
        """Continue from the checkpoint if there is one, else start again in a new directory."""
        if has_checkpoint:
            return self.queue_next_segment(reason)
        return self.queue_next_attempt(reason)

    def restart_without_directory(self) -> RunState:
        return self.queue_next_attempt("its directory was deleted, and its checkpoint with it")

    def replan_run(self, plan: int, resume: bool) -> RunState:
        """A later plan runs it again: from its checkpoint if `resume`, else as a new attempt."""
        attempt, execution = self.attempt, self.execution
        turn = Turn(self.turn.run, plan, 1)
        if not resume:
            has_started = execution.started is not None
            number = self._get_next_attempt_number() if has_started else attempt.number
            return RunState(turn, attempt=Attempt(number), counters=self.counters)
        has_run = self.turn.phase >= Phase.STARTED and self.status != NEW and execution.host
        segment = max(attempt.segment + 1 if has_run else attempt.segment, 2)
        return RunState(
            turn,
            attempt=replace(attempt, segment=segment, adopts_directory=False),
            execution=Execution(started=execution.started, seconds=execution.seconds),
            counters=self.counters,
        )

    def adopt_result(self, plan: int, result: RunState) -> RunState:
        """A later plan takes a finished attempt, of this run or another, in place of a new one."""
        highest_attempt = max(self.attempt.number, self.counters.highest_attempt)
        attempt = replace(result.attempt, basis_entry=plan, backup_name="")
        if result.turn.run != self.turn.run and self.turn.phase > Phase.READY:
            attempt = replace(attempt, number=highest_attempt + 1)
        counters = replace(self.counters, highest_attempt=highest_attempt)
        turn = Turn(self.turn.run, plan, 1, Phase.ENDED)
        return RunState(turn, DONE, result.reason, attempt, result.execution, counters=counters)


def get_backup_count(record: RunRecord) -> int:
    """Return the highest backup number that a run has used. Format 1 stored only the last name."""
    if record.backup_count or not record.backup_name:
        return record.backup_count
    return parse_backup_name(record.backup_name)[1]


def create_adopted_state(run: str, plan: int) -> RunState:
    """Return the state of a run that resumes in a directory that hpcnb did not create."""
    return RunState(Turn(run, plan, 1), attempt=Attempt(segment=2, adopts_directory=True))


def create_imported_state(
    run: str, plan: int, status: RunStatus, reason: str, end_time: float
) -> RunState:
    """Return the state of a run that ended before its directory had a ledger."""
    execution = Execution(started=end_time, ended=end_time)
    return RunState(
        Turn(run, plan, 1, Phase.ENDED), status, reason, Attempt(basis_entry=plan), execution
    )
