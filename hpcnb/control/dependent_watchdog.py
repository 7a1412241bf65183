"""A second watchdog, which starts when one array ends. Nothing here does I/O.

It is for schedulers whose dependencies have no timeout. They may also delete or hold a dependent
job forever if its array is deleted, so it only supplements the watchdog that starts after a delay.
"""

from hpcnb.control import actions
from hpcnb.control.notices import is_retry_due, update_notice
from hpcnb.control.observations import Observations, SubmitOutcome
from hpcnb.control.queue_capacity import WATCHDOG_LABEL, compute_queue_capacity
from hpcnb.control.view import BackendView
from hpcnb.ledger.paths import get_job_tag
from hpcnb.ledger.records import COMPUTE_JOB_KINDS, AnyRecord, WatchdogSchedule

_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 60, 86_400


def _list_live_tags(view: BackendView) -> list[str]:
    """Return the arrays that are not known to have left the queue, oldest first."""
    state = view.state
    jobs = view.get_usable_jobs(*COMPUTE_JOB_KINDS)
    return list(
        dict.fromkeys(
            get_job_tag(job)
            for job in jobs
            if job in state.job_ids and job not in state.missing_jobs
        )
    )


def _get_subject(view: BackendView) -> str:
    return f"{view.backend_name} dependent watchdog"


def find_awaiting_watchdogs(view: BackendView) -> list[str]:
    """Return the dependent watchdogs whose array is still in the queue."""
    if not (jobs := view.get_usable_jobs("dependent")):
        return []
    live_tags = set(_list_live_tags(view))
    return [
        job
        for job, submission in jobs.items()
        if job in view.state.job_ids
        and job not in view.state.missing_jobs
        and live_tags.issuperset((submission.schedule or WatchdogSchedule()).awaited_tags)
    ]


def find_obsolete_watchdogs(view: BackendView) -> list[str]:
    """Return the dependent watchdogs for whose array the current step has done the work."""
    awaiting_jobs = find_awaiting_watchdogs(view)
    return [job for job in view.get_live_jobs("dependent") if job not in awaiting_jobs]


def decide_dependent_watchdog(
    view: BackendView, observations: Observations
) -> actions.Action | None:
    """Return the next action of its submission, if one is due."""
    if observations.problem or observations.find_submit_results("dependent"):
        return None
    if find_awaiting_watchdogs(view) or not (tags := _list_live_tags(view)):
        return None
    subject, now = _get_subject(view), observations.wall_time
    if not is_retry_due(view.state, subject, now, _MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS):
        return None
    if observations.has_submit_lock is None:
        if view.caller.is_poller:
            return None  # it notices a killed job itself, and each exit of a job retries
        return actions.AcquireSubmitLock()
    if observations.queue is None:
        return actions.QueryQueue(fresh=True)
    capacity = compute_queue_capacity(view, observations)
    if observations.queue.problem or capacity.add_jobs(1).is_full:
        return None  # the last slot is for a successor
    schedule = WatchdogSchedule(awaited_tags=(tags[-1],))
    return actions.SubmitJob("dependent", 1, label=WATCHDOG_LABEL, schedule=schedule)


def build_backoff_records(view: BackendView, observations: Observations) -> list[AnyRecord]:
    """Return the record of this step's failed submission, or one that clears an earlier one."""
    if not (results := observations.find_submit_results("dependent")):
        return []
    if results[-1].outcome is SubmitOutcome.ACCEPTED:
        return update_notice(view.state, _get_subject(view), "")
    text = f"no dependent watchdog was accepted ({results[-1].message})"
    return update_notice(view.state, _get_subject(view), text, observations.wall_time)
