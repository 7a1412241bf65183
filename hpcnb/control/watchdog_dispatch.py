"""Deciding when to submit, reschedule and cancel watchdogs. Nothing here does I/O."""

from hpcnb.control import actions
from hpcnb.control.actions import Action
from hpcnb.control.dependent_watchdog import (
    build_backoff_records,
    decide_dependent_watchdog,
    find_obsolete_watchdogs,
)
from hpcnb.control.notices import format_cron_advice, is_retry_due, update_notice
from hpcnb.control.observations import Observations, SubmitOutcome
from hpcnb.control.queue_capacity import WATCHDOG_LABEL, QueueCapacity, compute_queue_capacity
from hpcnb.control.view import BackendView
from hpcnb.control.watchdog_schedule import (
    WatchdogPlanner,
    find_pending_watchdogs,
    get_watchdog_subject,
)
from hpcnb.experiment.settings import QUEUE_HEADROOM
from hpcnb.ledger.records import COMPUTE_JOB_KINDS, WATCHDOG_JOB_KINDS, AnyRecord

_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 4, 3600


class WatchdogDispatch:
    """One decision. It keeps no state from one decision to the next."""

    def __init__(self, view: BackendView, observations: Observations, grace_seconds: float) -> None:
        self._view, self._observations, self._grace_seconds = view, observations, grace_seconds
        self._subject = get_watchdog_subject(view.backend_name)
        self._results = observations.find_submit_results("watchdog")
        self._pending_jobs = find_pending_watchdogs(view)

    def _create_planner(self) -> WatchdogPlanner:
        return WatchdogPlanner(self._view, self._observations, self._grace_seconds)

    def find_idle_watchdogs(self) -> list[str]:
        """Return all of them if no run is active, and otherwise those that were replaced."""
        if self._view.get_active_runs():
            return self._pending_jobs[:-1] + find_obsolete_watchdogs(self._view)
        return list(self._view.get_live_jobs(*WATCHDOG_JOB_KINDS))

    def _may_submit(self, ignores_backoff: bool = False) -> bool:
        view = self._view
        if not view.get_active_runs():
            return False
        if self._results:  # a second attempt omits the dependency, which a site may forbid
            schedule = self._results[-1].action.schedule
            was_rejected = self._results[-1].outcome is SubmitOutcome.REJECTED
            return bool(was_rejected and schedule and schedule.awaited_tags)
        is_last_job = view.caller.job and not view.get_live_jobs(*COMPUTE_JOB_KINDS)
        if ignores_backoff or is_last_job or view.caller.has_new_plan:
            return True
        now = self._observations.wall_time
        return is_retry_due(
            view.state, self._subject, now, _MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS
        )

    def is_watchdog_due(self) -> bool:
        """Return whether a watchdog should be submitted, if the queue has a slot for it."""
        return not self._pending_jobs and self._may_submit()

    def has_slot(self, capacity: QueueCapacity) -> bool:
        # The watchdogs of starved experiments must not fill the queue; other jobs advance those.
        max_idle_watchdogs = max((capacity.limit - QUEUE_HEADROOM) / 2, 1)
        has_compute_jobs = bool(self._view.get_live_jobs(*COMPUTE_JOB_KINDS))
        return not capacity.is_full and (
            has_compute_jobs or capacity.watchdog_count < max_idle_watchdogs
        )

    def build_submission(self) -> Action:
        schedule = self._create_planner().plan_schedule(allows_dependency=not self._results)
        return actions.SubmitJob("watchdog", 1, label=WATCHDOG_LABEL, schedule=schedule)

    def _request_submission(self) -> Action | None:
        """Respect `max_queue` if the queue can be read. If it cannot, submit regardless."""
        observations = self._observations
        if not observations.problem:
            if observations.has_submit_lock is None:
                return actions.AcquireSubmitLock()
            if observations.queue is None:
                return actions.QueryQueue(fresh=True)
            if observations.queue.problem:
                return actions.ReportUnreachable(observations.queue.problem)
            if not self.has_slot(compute_queue_capacity(self._view, observations)):
                return None
        return self.build_submission()

    def decide_successor(self) -> list[Action]:
        """The first step of a watchdog, which no failure of its second step can undo."""
        if not self._pending_jobs and self._may_submit(ignores_backoff=True):
            if action := self._request_submission():
                return [action]
        return [actions.CommitRecords(self.build_notices()), actions.FinishStep()]

    def decide_adjustment(self) -> Action | None:
        """Return what makes the watchdogs cover the experiment's jobs, at the end of a step."""
        action = self._decide_schedule_change()
        if not action and self._observations.needs_dependent_watchdog and self._pending_jobs:
            return decide_dependent_watchdog(self._view, self._observations)
        return action

    def _decide_schedule_change(self) -> Action | None:
        view, observations = self._view, self._observations
        if not self._pending_jobs:
            is_due = observations.problem and self._may_submit()
            return self._request_submission() if is_due else None
        job = self._pending_jobs[-1]
        status = observations.job_statuses.get(job)
        has_started = job in view.state.missing_jobs or (status and status.state == "running")
        if has_started or observations.was_rescheduled or not view.get_active_runs():
            return None
        planner = self._create_planner()
        is_late = planner.is_late(job, schedule := planner.plan_schedule())
        if observations.supports_dependency and observations.was_rescheduled is None:
            needs_update = is_late or planner.is_early(job, schedule)
            return actions.RescheduleWatchdog(job, schedule) if needs_update else None
        # A later step cancels the one that is replaced.
        return self._request_submission() if is_late and self._may_submit() else None

    def build_notices(self) -> list[AnyRecord]:
        """Return the records of this step's failed submissions, or those that clear earlier ones."""
        return self._build_own_notice() + build_backoff_records(self._view, self._observations)

    def _build_own_notice(self) -> list[AnyRecord]:
        view, now = self._view, self._observations.wall_time
        if self._results and self._results[-1].outcome is not SubmitOutcome.ACCEPTED:
            problem = f"no watchdog was accepted ({self._results[-1].message})"
            text = format_cron_advice(view.dest_dir, problem)
            return update_notice(view.state, self._subject, text, failure_time=now)
        is_resolved = self._pending_jobs or not view.get_active_runs()
        return update_notice(view.state, self._subject, "") if is_resolved else []
