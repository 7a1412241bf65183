"""How many more jobs the user may have in a scheduler's queue. Nothing here does I/O."""

import math

import msgspec

from hpcnb.control.observations import Observations, SubmitOutcome
from hpcnb.control.view import BackendView
from hpcnb.experiment.settings import MIN_QUEUE_LIMIT, QUEUE_HEADROOM, Settings
from hpcnb.ledger.records import WATCHDOG_JOB_KINDS

WATCHDOG_LABEL = "hpcnb-watchdog"
_LIMIT_EXPIRY_SECONDS = 60  # after which a limit that the scheduler enforced is probed again


class QueueCapacity(msgspec.Struct, frozen=True):
    limit: float
    job_count: int  # all of the user's jobs
    staying_count: int  # those that are not about to exit
    watchdog_count: int  # the watchdogs among those

    def count_free_slots(self) -> int:
        """Two slots are reserved: for an exiting job's successor, and for the watchdog's."""
        free_count = min(
            self.limit - QUEUE_HEADROOM - self.staying_count, self.limit - 1 - self.job_count, 10**9
        )
        if not self.is_full and self.staying_count == self.watchdog_count:
            free_count = max(free_count, 1)
        return int(free_count)

    @property
    def is_full(self) -> bool:
        return self.job_count >= self.limit

    def add_jobs(self, count: int, are_watchdogs: bool = False) -> QueueCapacity:
        watchdog_count = self.watchdog_count + (count if are_watchdogs else 0)
        return QueueCapacity(
            self.limit, self.job_count + count, self.staying_count + count, watchdog_count
        )


def get_active_settings(view: BackendView) -> list[Settings]:
    """Return the settings of each group that has an active run."""

    def find_settings(_state: object) -> list[Settings]:
        index_by_group = {
            view.state.get_settings_key(index): index for index in view.get_active_runs()
        }
        return list(map(view.state.get_settings, index_by_group.values()))

    return view.state.get_cached(("active_settings", view.backend_name), find_settings)


def _find_queue_limit(view: BackendView, wall_time: float) -> float:
    configured_limits = (settings.dispatch.max_queue for settings in get_active_settings(view))
    limit = min(filter(None, configured_limits), default=view.group.site.max_queue or math.inf)
    enforced = view.state.queue_limits.get(view.backend_name)
    if enforced and abs(wall_time - enforced.time) < _LIMIT_EXPIRY_SECONDS:
        if enforced.job_count >= MIN_QUEUE_LIMIT:
            return min(limit, enforced.job_count)
    return limit


def compute_queue_capacity(view: BackendView, observations: Observations) -> QueueCapacity:
    """Count the observed queue, and the jobs that this step has submitted since."""
    assert observations.queue is not None
    jobs = [status for status in observations.queue.jobs if status.state != "ended"]
    exiting_ids = {
        status.id
        for job, status in view.index_by_job(jobs).items()
        if job in view.state.ended_jobs or (job and job == view.caller.job)
    }
    staying_names = [status.name for status in jobs if status.id not in exiting_ids]
    capacity = QueueCapacity(
        _find_queue_limit(view, observations.wall_time),
        len(jobs),
        len(staying_names),
        sum(name.startswith(WATCHDOG_LABEL) for name in staying_names),
    )
    for result in observations.submit_results:
        if result.outcome is SubmitOutcome.ACCEPTED:
            are_watchdogs = result.action.kind in WATCHDOG_JOB_KINDS
            capacity = capacity.add_jobs(result.action.count, are_watchdogs)
    return capacity
