"""A run's next state after its job or its engine failed before recording an outcome."""

from hpcnb.runs.outcome import ALLOCATION_EXPIRED_REASON, CONTINUATION_REASON, TIMEOUT_REASON
from hpcnb.runs.states import CANCELLED, FAILED, LOST, MAX_RESTARTS, TIMEOUT, Phase, RunState
lazy from hpcnb.experiment.settings import Settings
lazy from hpcnb.ledger.records import JobMissing
lazy from hpcnb.runs.limits import (
    describe_reached_limit,
    retry_with_more_memory,
    retry_with_more_time,
)

# Two causes in addition to those that schedulers report.
NEVER_SUBMITTED = "unsubmitted"
LAUNCH_FAILED = "launch"
EXTERNAL_CANCEL_REASON = "its job was cancelled outside hpcnb"


def _restart_run(run: RunState, reason: str, has_checkpoint: bool) -> RunState:
    run = run.update_recovery(restart_count=run.recovery.restart_count + 1)
    if run.turn.phase < Phase.STARTED:  # the directory and its checkpoint may be an earlier plan's
        return run.requeue_segment(reason)
    return run.queue_restart(reason, has_checkpoint)


def recover_from_engine_error(run: RunState, reason: str, has_checkpoint: bool) -> RunState:
    """The engine could not prepare or start the run, for example on a faulty node."""
    if run.recovery.restart_count >= MAX_RESTARTS:
        return run.record_outcome(FAILED, reason)
    return _restart_run(run, reason, has_checkpoint)


def recover_from_ended_job(
    run: RunState,
    job: JobMissing,
    cancel_reason: str,
    has_checkpoint: bool,
    is_pooled: bool,
    settings: Settings,
) -> RunState:
    """The run continues only if there is evidence that its job was not cancelled."""
    detail = f" ({job.detail})" if job.detail else ""
    if cancel_reason or job.cause == "cancelled":
        return run.infer_outcome(CANCELLED, cancel_reason or EXTERNAL_CANCEL_REASON + detail)
    if job.cause == NEVER_SUBMITTED:
        return run.requeue_segment("")
    if not job.cause:
        reason = "its job left the queue with no recorded cause; resubmit runs it again"
        return run.infer_outcome(LOST, reason)
    if job.cause == "memory":
        reason = f"out of memory{detail}: resubmit with a larger mem_request"
        may_resume = has_checkpoint and (run.turn.phase >= Phase.STARTED or run.attempt.segment > 1)
        retried_run = retry_with_more_memory(run, settings, may_resume)
        reason = describe_reached_limit(settings, "mem_request") + reason
        return retried_run or run.infer_outcome(FAILED, reason)
    if run.checkpoint.is_saved and has_checkpoint:
        return run.update_recovery(restart_count=0).queue_next_segment(CONTINUATION_REASON + detail)
    if job.cause == "timeout" and run.turn.phase >= Phase.STARTED and not has_checkpoint:
        if not is_pooled or run.recovery.needs_full_allocation:
            reason = describe_reached_limit(settings, "walltime") + TIMEOUT_REASON
            return retry_with_more_time(run, settings) or run.infer_outcome(TIMEOUT, reason)
        run = run.update_recovery(needs_full_allocation=True)
        return run.queue_next_attempt(ALLOCATION_EXPIRED_REASON)
    event = "it was preempted" if job.cause == "preempted" else "its job died"
    if run.recovery.restart_count >= MAX_RESTARTS:
        reason = f"{event} {run.recovery.restart_count + 1} times{detail}; resubmit runs it again"
        return run.infer_outcome(TIMEOUT if job.cause == "timeout" else LOST, reason)
    return _restart_run(run, f"restarting, as {event}{detail}", has_checkpoint)
