"""The second half of `advance` on a scheduler: decide what to cancel and to submit. No I/O."""

import math
import os
from collections import Counter

from hpcnb.backends.base import shorten_message
from hpcnb.control import actions
from hpcnb.control.actions import Action
from hpcnb.control.batches import Batch, BatchKey, get_batch_key, get_batches, split_into_arrays
from hpcnb.control.notices import (
    MAX_REASON_LENGTH,
    count_failures,
    format_cron_advice,
    is_retry_due,
    update_notice,
)
from hpcnb.control.observations import (
    SNAPSHOT_MAX_AGE_SECONDS,
    Observations,
    SubmitOutcome,
    SubmitResult,
)
from hpcnb.control.obsolete_packs import find_obsolete_pack_jobs
from hpcnb.control.orphaned_claims import decide_claim_recovery
from hpcnb.control.queue_capacity import QueueCapacity, compute_queue_capacity
from hpcnb.control.view import BackendView
from hpcnb.control.watchdog_dispatch import WatchdogDispatch
from hpcnb.experiment.settings import MIN_QUEUE_LIMIT
from hpcnb.ledger.claims import CONTROLLER
from hpcnb.ledger.records import (
    COMPUTE_JOB_KINDS,
    AnyRecord,
    FinalEmailHandled,
    JobEnded,
    JobKind,
    QueueLimit,
)
from hpcnb.runs.dependencies import find_active_runs, get_effective_status, get_status_overrides
from hpcnb.runs.failure_limit import explain_hold, has_failure_limit
from hpcnb.runs.states import FAILED, NEW, QUEUED, RunState

_MIN_BACKOFF_SECONDS = 1  # of a poller. It doubles up to `watchdog_seconds`


class SchedulerDispatch:
    """One decision. It keeps no state from one decision to the next."""

    def __init__(self, view: BackendView, observations: Observations, grace_seconds: float) -> None:
        self._view, self._state, self._observations = view, view.state, observations
        self._watchdog = WatchdogDispatch(view, observations, grace_seconds)

    def decide_actions(self) -> list[Action]:
        view, observations = self._view, self._observations
        if observations.problem:
            return self._finish_failed_step()
        if observations.has_submit_lock is None and not observations.has_cancelled_jobs:
            if cancellations := self._cancel_obsolete_jobs():
                return cancellations
        if observations.submit_results:
            return self._submit_jobs(compute_queue_capacity(view, observations))
        if observations.has_submit_lock is False or not self._has_work_to_submit():
            return self._finish_step()
        # A poller trusts a recent snapshot that shows a full queue. An exiting job may be the
        # experiment's last, so it always checks under the lock. So does the submitter of an
        # experiment with no job, since the jobs in the snapshot may all have exited.
        may_be_last_step = view.caller.job or (
            view.caller.has_new_plan and not view.get_live_jobs()
        )
        if may_be_last_step and not observations.has_submit_lock:
            return [actions.AcquireSubmitLock()]
        if observations.queue is None:
            return [actions.QueryQueue(fresh=bool(observations.has_submit_lock))]
        if observations.queue.problem:
            return [actions.ReportUnreachable(observations.queue.problem)]
        capacity = compute_queue_capacity(view, observations)
        has_free_slot = capacity.count_free_slots() > 0
        if not (has_free_slot or self._needs_watchdog(capacity) or self._is_email_due()):
            is_obsolete = count_failures(self._state, view.backend_name) > 0
            return self._finish_step(self._build_notice("") if is_obsolete else None)
        if not observations.has_submit_lock:
            return [actions.AcquireSubmitLock()]
        return self._submit_jobs(capacity)

    def _finish_failed_step(self) -> list[Action]:
        """Record the failure, and ensure that a watchdog repeats the step."""
        view, problem = self._view, self._observations.problem
        if view.caller.is_poller and not self._observations.has_submit_lock:
            return [actions.FinishStep()]  # it reports the failed query itself
        if view.caller.on_compute_node:
            problem = f"a compute node could not reach {view.backend_name} ({problem})"
            notice = format_cron_advice(view.dest_dir, problem)
        else:
            notice = f"{view.backend_name} could not be reached ({problem})"
        return self._finish_step(self._build_notice(notice, is_failure=True))

    def _build_notice(self, text: str, is_failure: bool = False) -> list[AnyRecord]:
        failure_time = self._observations.wall_time if is_failure else None
        return update_notice(self._state, self._view.backend_name, text, failure_time)

    def _finish_step(self, records: list[AnyRecord] | None = None) -> list[Action]:
        view = self._view
        if records is None:
            records = [] if get_batches(view) else self._build_notice("")
        if adjustment := self._watchdog.decide_adjustment():
            return [adjustment]
        records = [*records, *self._watchdog.build_notices()]
        is_starved = bool(
            (view.get_ready_runs() and not view.get_live_jobs(*COMPUTE_JOB_KINDS))
            or (view.find_staged_submissions() and not view.get_live_jobs("watchdog"))
        )
        commits = [actions.CommitRecords(records)] if records else []
        return [*commits, actions.SetStarved(is_starved), actions.FinishStep()]

    def _find_idle_jobs(self) -> list[str]:
        """Return the watchdogs and pool jobs for which no run is left."""
        view = self._view
        idle_jobs = self._watchdog.find_idle_watchdogs()
        idle_jobs += find_obsolete_pack_jobs(view)
        return [job for job in idle_jobs if job in self._state.job_ids]

    def _find_withdrawn_jobs(self) -> list[str]:
        """Return the jobs whose runs `max_failures` holds, or whose `dest_dir` has been moved."""
        view, state = self._view, self._state
        jobs = [
            job
            for job, item in view.get_live_jobs().items()
            if item.is_for_other_path(view.dest_dir)
        ]
        for index in view.find_runs(QUEUED) if has_failure_limit(state) else ():
            if explain_hold(state, index):
                jobs.append(state.records[index].job)
        return [job for job in jobs if job in state.job_ids]

    def _cancel_obsolete_jobs(self) -> list[Action]:
        state, observations = self._state, self._observations
        idle_jobs = list(dict.fromkeys([*self._find_idle_jobs(), *self._find_withdrawn_jobs()]))
        if unfenced_jobs := [job for job in idle_jobs if job not in observations.claim_holders]:
            return [actions.FenceClaims(unfenced_jobs)]
        idle_jobs = [job for job in idle_jobs if observations.claim_holders[job] == CONTROLLER]
        jobs_of_cancelled_runs = {state.records[index].job for index in state.cancel_reasons}
        jobs = [job for job in self._view.get_live_jobs("runs") if job in jobs_of_cancelled_runs]
        if jobs and observations.queue is None:
            return [actions.QueryQueue()]
        statuses = observations.job_statuses
        jobs = [
            job
            for job in jobs
            if job in statuses and statuses[job].state not in ("ending", "ended")
        ]
        if not (jobs or idle_jobs):
            return []
        # Recorded first; otherwise this cancel of the watchdog would look like the user's.
        records: list[AnyRecord] = list(map(JobEnded, idle_jobs))
        ended_jobs = set(idle_jobs)
        for record in (state.records[index] for index in self._view.find_runs(QUEUED)):
            if record.job in ended_jobs:
                records.append(RunState.from_record(record).requeue_segment("").to_record())
        return [actions.CommitRecords(records), actions.CancelJobs(jobs + idle_jobs)]

    def _has_work_to_submit(self) -> bool:
        view, missing_jobs = self._view, self._state.missing_jobs
        watchdogs = filter(self._state.job_ids.__contains__, view.get_live_jobs("watchdog"))
        if any(job in missing_jobs and not missing_jobs[job].cause for job in watchdogs):
            return False  # on a scheduler with no history, a cancel of every job begins like this
        limit = self._state.queue_limits.get(view.backend_name)
        if limit and not view.caller.job and limit.job_count < MIN_QUEUE_LIMIT:
            # The limit is too low to plan with, so pollers only rate-limit their retries.
            if abs(self._observations.wall_time - limit.time) < SNAPSHOT_MAX_AGE_SECONDS:
                return False
        if self._watchdog.is_watchdog_due():
            return True
        now, max_seconds = self._observations.wall_time, view.settings.dispatch.watchdog_seconds
        if view.caller.is_poller and not is_retry_due(
            self._state, view.backend_name, now, _MIN_BACKOFF_SECONDS, max_seconds
        ):
            return False
        return bool(get_batches(view)) or self._is_email_due()

    def _find_results(self, outcome: SubmitOutcome, *kinds: JobKind) -> list[SubmitResult]:
        return [
            result
            for result in self._observations.submit_results
            if result.outcome is outcome and (not kinds or result.action.kind in kinds)
        ]

    def _submit_jobs(self, capacity: QueueCapacity) -> list[Action]:
        view = self._view
        refusals = self._find_results(SubmitOutcome.QUEUE_FULL)
        if refusals and refusals[-1].action.count == 1:
            limit = QueueLimit(view.backend_name, capacity.job_count, self._observations.wall_time)
            notice = f"the scheduler's queue is full: {refusals[-1].message}"
            return self._finish_step([limit, *self._build_notice(notice)])
        if self._needs_watchdog(capacity):
            return [self._watchdog.build_submission()]
        deferral_by_key = self._find_messages_by_batch(SubmitOutcome.UNAVAILABLE)
        rejection_by_key = self._find_messages_by_batch(SubmitOutcome.REJECTED)
        batches, problem = [], ""
        candidates = [
            *(batch.fallbacks if batch.key in rejection_by_key and batch.fallbacks else [batch])
            for batch in get_batches(view)
        ]
        for batch in candidates:
            if batch.key in deferral_by_key:
                problem = f"the scheduler accepts no jobs at present ({deferral_by_key[batch.key]})"
            elif batch.key not in rejection_by_key:
                batches.append(batch)
            elif view.caller.on_compute_node:
                problem = f"a compute node could not submit ({rejection_by_key[batch.key]})"
                problem = format_cron_advice(view.dest_dir, problem)
            else:
                return [self._reject_runs(batch, rejection_by_key[batch.key])]
        pooled_runs = [*batch.run_indexes for batch in batches if batch.kind == "pool"]
        if pooled_runs and (action := decide_claim_recovery(view, self._observations, pooled_runs)):
            return [action]
        # The scheduler does not report its limit; halve `count` and retry.
        max_array_size = refusals[-1].action.count // 2 if refusals else math.inf
        if submissions := split_into_arrays(self._state, batches, capacity, max_array_size):
            return [*submissions]
        return self._send_final_email(capacity, self._build_notice(problem, bool(problem)))

    def _find_messages_by_batch(self, outcome: SubmitOutcome) -> dict[BatchKey, str]:
        messages = {}
        for result in self._find_results(outcome, *COMPUTE_JOB_KINDS):
            key = get_batch_key(self._state, result.action.run_indexes[0], result.action.pack_size)
            messages[key] = result.message
        return messages

    def _reject_runs(self, batch: Batch, message: str) -> Action:
        reason = f"rejected: {shorten_message(message, MAX_REASON_LENGTH)}"
        records: list[AnyRecord] = []
        for index in batch.run_indexes:
            run = RunState.from_record(self._state.records[index])
            status = FAILED if run.execution.started or run.attempt.segment > 1 else NEW
            records.append(run.infer_outcome(status, reason).to_record())
        runs = [self._state.runs[index] for index in batch.run_indexes]
        return actions.RejectRuns(records, runs, message)

    def _needs_watchdog(self, capacity: QueueCapacity) -> bool:
        return self._watchdog.is_watchdog_due() and self._watchdog.has_slot(capacity)

    def _is_email_due(self) -> bool:
        state, allocation = self._state, self._view.settings.allocation
        return (
            bool(allocation.email)
            and allocation.email_when == "final"
            and state.last_emailed_plan < self._view.plan.number
            and not state.get_cached("active_runs", find_active_runs)
        )

    def _send_final_email(self, capacity: QueueCapacity, notices: list[AnyRecord]) -> list[Action]:
        """The scheduler's mailer reports a minimal job, whose name summarizes the outcomes."""
        view, state = self._view, self._state
        if not self._is_email_due() or self._find_results(SubmitOutcome.UNAVAILABLE, "mail"):
            return self._finish_step(notices)
        overrides = get_status_overrides(state)
        counts = Counter(
            get_effective_status(state, overrides, index)
            for index in range(len(state.runs))
            if index not in state.removed_indexes
        )
        is_user_present = NEW in counts or (state.cancel_reasons and not view.caller.job)
        if not is_user_present and not view.get_live_jobs("mail"):
            was_rejected = self._find_results(SubmitOutcome.REJECTED, "mail")
            if capacity.is_full or (was_rejected and view.caller.on_compute_node):
                return self._finish_step(notices)
            if not was_rejected:
                summary = "-".join(f"{count}{status}" for status, count in sorted(counts.items()))
                label = f"{os.path.basename(view.dest_dir)[:24]}-{summary}"
                return [actions.SubmitJob("mail", 1, label=label)]
        return self._finish_step([FinalEmailHandled(view.plan.number), *notices])
