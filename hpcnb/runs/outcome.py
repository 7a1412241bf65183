"""A run's next state after a segment whose end was observed."""

import signal

import msgspec

from hpcnb.runs.layout import CONTINUE_STATUS
from hpcnb.runs.states import CANCELLED, DONE, EXTINCT, FAILED, TIMEOUT, RunState
lazy from hpcnb.experiment.settings import Settings
lazy from hpcnb.runs.limits import (
    describe_reached_limit,
    retry_with_more_memory,
    retry_with_more_time,
)

KILLED_STATUS = 128 + signal.SIGKILL
MAX_RESTORE_RETRIES = 2
# A segment that changes nothing scores 3. One that only prints something new scores 1, since its
# checkpoint may be outside the run's directory.
MAX_STALL_SCORE = 9
VERBATIM_PREFIX = "!"  # marks a step's text as a complete reason, such as a function's exception
PROVISIONAL_PREFIX = "~~"  # marks a record of the ERR trap, which the step's check may repeat

TIMEOUT_REASON = (
    "reached its walltime with no checkpoint: resubmit with a longer walltime, or have it save "
    "and exit 85 when asked, or set checkpoint dmtcp"
)
ALLOCATION_EXPIRED_REASON = "its shared allocation ran out"
CONTINUATION_REASON = "continues from its checkpoint"


class SegmentResult(msgspec.Struct):
    """What was observed of one segment."""

    exit_status: int = 0  # in the shell's convention
    failed_steps: list[tuple[int, str]] = []
    error_message: str = ""  # a failure that the exit status does not show
    cancel_reason: str = ""
    interrupted: bool = False
    timed_out: bool = False
    had_full_walltime: bool = True
    restore_failed: bool = False
    has_checkpoint: bool = False
    has_new_checkpoint: bool = False
    progress_digest: str = ""
    only_step: str = ""  # the text of a command that has one step, and therefore no check
    is_single_step: bool = False  # that, or a function
    is_extinct: bool = False  # a completion test's verdict, which `error_message` explains
    had_oom_kill: bool = False  # the kernel killed a process of the job, for its memory limit
    pruned_reason: str = ""  # a pruned trial is done, however its program exited

    @property
    def is_successful(self) -> bool:
        return not (
            self.has_failure
            or self.restore_failed
            or self.cancel_reason
            or self.interrupted
            or self.pruned_reason
        )

    @property
    def has_failure(self) -> bool:
        return bool(self.exit_status or self.failed_steps or self.error_message or self.timed_out)

    @property
    def step_errors(self) -> list[tuple[int, str]]:
        """The failed steps, other than requests to continue."""
        return [step for step in self.failed_steps if step[0] != CONTINUE_STATUS]

    @property
    def requests_continuation(self) -> bool:
        return self.exit_status == CONTINUE_STATUS or self.step_errors != self.failed_steps


def describe_background_process(description: str) -> str:
    return (
        f"it left {description} running in the background, which was killed: end the command with "
        "`wait`, or stop that process"
    )


def _describe_failed_step(exit_status: int, step: str) -> str:
    if step.startswith(VERBATIM_PREFIX):
        return step.removeprefix(VERBATIM_PREFIX)
    step = " ".join(step.split())
    if len(step) > 120:
        step = f"{step[:120]}…"
    subject = f"`{step}`" if step else "the command"
    if (signal_number := exit_status - 128) in signal.Signals:
        hint = ", possibly because it ran out of memory" if signal_number == signal.SIGKILL else ""
        return f"{subject} was killed by {signal.Signals(signal_number).name}{hint}"
    hint = {126: " (not executable)", 127: " (not found)"}.get(exit_status, "")
    return f"{subject} exited with status {exit_status}{hint}"


def _record_progress(run: RunState, digest: str) -> RunState:
    previous = run.checkpoint
    if digest == previous.digest:
        stall_score = previous.stall_score + 3
    elif digest.partition(".")[0] == previous.digest.partition(".")[0]:
        stall_score = previous.stall_score + 1
    else:
        stall_score = 0
    return run.update_checkpoint(digest=digest, stall_score=stall_score)


def _handle_restore_failure(run: RunState) -> RunState:
    failure_count = run.checkpoint.restore_failure_count + 1
    if failure_count <= MAX_RESTORE_RETRIES:
        run = run.update_checkpoint(restore_failure_count=failure_count)
        return run.requeue_segment("its checkpoint did not restore")
    advice = "see its log; resubmit(fresh=True) starts it again"
    reason = f"its checkpoint did not restore in {MAX_RESTORE_RETRIES + 1} tries: {advice}"
    return run.record_outcome(FAILED, reason)


def _continue_from_checkpoint(run: RunState) -> RunState:
    if run.checkpoint.stall_score >= MAX_STALL_SCORE:
        advice = "is the walltime too short to load, work and save?"
        reason = f"no progress: its checkpoint has stopped changing; {advice}"
        return run.record_outcome(FAILED, reason)
    run = run.update_recovery(restart_count=0).update_checkpoint(restore_failure_count=0)
    return run.queue_next_segment(CONTINUATION_REASON)


def conclude_segment(run: RunState, result: SegmentResult, settings: Settings) -> RunState:
    """Return the next state of a running `run`, whose times are already updated."""
    if result.is_successful:
        return run.update_execution(exit_code=0).record_outcome(DONE)
    if result.pruned_reason and not (result.cancel_reason or result.error_message):
        return run.update_execution(exit_code=0).record_outcome(DONE, result.pruned_reason)
    if result.is_extinct:
        return run.update_execution(exit_code=0).record_outcome(EXTINCT, result.error_message)
    step_errors = result.step_errors
    exit_status, step = step_errors[0] if step_errors else (result.exit_status, result.only_step)
    run = run.update_execution(exit_code=exit_status)
    if result.cancel_reason:
        return run.record_outcome(CANCELLED, result.cancel_reason)
    has_saved = result.requests_continuation or result.has_new_checkpoint
    if has_saved:
        run = _record_progress(run, result.progress_digest)
    if result.interrupted:
        # A checkpoint that has stalled no longer resets the restart count.
        return run.interrupt_segment(has_saved and run.checkpoint.stall_score < MAX_STALL_SCORE)
    if result.restore_failed:
        return _handle_restore_failure(run)
    if not result.error_message:
        if result.requests_continuation or (result.timed_out and has_saved):
            return _continue_from_checkpoint(run)
        if result.timed_out and result.had_full_walltime:
            reason = describe_reached_limit(settings, "walltime") + TIMEOUT_REASON
            return retry_with_more_time(run, settings) or run.record_outcome(TIMEOUT, reason)
        if result.timed_out:
            run = run.update_recovery(needs_full_allocation=True)
            return run.queue_restart(ALLOCATION_EXPIRED_REASON, result.has_checkpoint)
    is_out_of_memory = result.had_oom_kill or exit_status == KILLED_STATUS
    if is_out_of_memory:
        # Unless the kill ended the script, its later steps have already changed the directory.
        has_stopped = result.exit_status == KILLED_STATUS or result.is_single_step
        may_resume = result.has_checkpoint and has_stopped
        if retried_run := retry_with_more_memory(run, settings, may_resume):
            return retried_run
    reason = result.error_message
    if exit_status and (step_errors or not reason):
        reason = _describe_failed_step(exit_status, step)
    if is_out_of_memory:
        reason = describe_reached_limit(settings, "mem_request") + reason
    if run.recovery.retry_count < settings.execution.retries:
        run = run.update_recovery(retry_count=run.recovery.retry_count + 1)
        return run.queue_restart(f"retrying: {reason}", result.has_checkpoint)
    return run.record_outcome(FAILED, reason)
