"""When the watchdog should start, and whether the queued one does. Nothing here does I/O."""

from hpcnb.backends.job import JobDependency
from hpcnb.control.batches import get_batches
from hpcnb.control.notices import count_failures
from hpcnb.control.observations import Observations, SubmitOutcome
from hpcnb.control.view import BackendView
from hpcnb.experiment.settings import DispatchSettings
from hpcnb.ledger.paths import get_job_tag
from hpcnb.ledger.records import COMPUTE_JOB_KINDS, WatchdogSchedule

MIN_DELAY_SECONDS = 20
# As multiples of `watchdog_seconds`, whose default makes them 10 hours and 2 hours.
_FALLBACK_DELAY_FACTOR = 150
_MAX_RETRY_DELAY_FACTOR = 30
_SUPPLEMENTED_DELAY_FACTOR = 7  # a dependent watchdog notices most failures first
_MAX_AWAITED_ARRAYS = 20  # the scheduler evaluates each condition in every scheduling cycle
_DEFAULT_WATCHDOG_SECONDS = DispatchSettings().watchdog_seconds


def get_fallback_seconds(view: BackendView) -> float:
    return _FALLBACK_DELAY_FACTOR * view.settings.dispatch.watchdog_seconds


def get_watchdog_subject(backend_name: str) -> str:
    """Return the key of the notice about a backend's watchdog."""
    return f"{backend_name} watchdog"


def compute_retry_delay(view: BackendView, retry_count: int) -> float:
    watchdog_seconds = view.settings.dispatch.watchdog_seconds
    delay_seconds = min(MIN_DELAY_SECONDS, watchdog_seconds) * 2.0 ** min(retry_count - 1, 30)
    return min(delay_seconds, _MAX_RETRY_DELAY_FACTOR * watchdog_seconds)


def find_pending_watchdogs(view: BackendView) -> list[str]:
    """Return the watchdogs that are going to run a step, oldest first.

    One that has died is live until its grace period ends, and one with no id may not exist. A
    watchdog's predecessor may still be running, but will submit no other successor.
    """
    state, jobs = view.state, list(view.get_usable_jobs("watchdog"))
    caller_tag = get_job_tag(view.caller.job)
    if caller_tag in state.submissions and state.submissions[caller_tag].kind == "watchdog":
        tags = list(state.submissions)
        later_tags = set(tags[tags.index(caller_tag) :])
        jobs = [job for job in jobs if get_job_tag(job) in later_tags]
    return [
        job
        for job in jobs
        if job in state.job_ids
        and not (job in state.missing_jobs and state.missing_jobs[job].cause)
    ]


def build_dependency(
    view: BackendView, schedule: WatchdogSchedule, now: float
) -> JobDependency | None:
    """The timeout counts from an array's start, which is at most that array's age ago."""
    if not (tags := schedule.awaited_tags):
        return None
    job_by_tag = {
        get_job_tag(job): job
        for job in view.get_live_jobs(*COMPUTE_JOB_KINDS)
        if job in view.state.job_ids
    }
    submission = view.state.submissions[tags[0]]
    age_seconds = abs(now - (submission.time or view.state.plans[submission.plan].time))
    job_ids = tuple(view.get_job_ids(job_by_tag[tag] for tag in tags))
    return JobDependency(job_ids, age_seconds + get_fallback_seconds(view))


class WatchdogPlanner:
    """One decision, from the ledger and from whatever has been observed of the queue."""

    def __init__(self, view: BackendView, observations: Observations, grace_seconds: float) -> None:
        self._view, self._state, self._observations = view, view.state, observations
        self._grace_seconds = grace_seconds
        self._watchdog_seconds = view.settings.dispatch.watchdog_seconds
        self._min_delay_seconds = compute_retry_delay(view, 1)
        compute_jobs = view.get_live_jobs(*COMPUTE_JOB_KINDS)
        self._present_jobs = list(filter(self._is_present, compute_jobs))
        self._has_absent_jobs = len(self._present_jobs) < len(compute_jobs)
        self._present_tags = list(dict.fromkeys(map(get_job_tag, self._present_jobs)))

    def _is_present(self, job: str) -> bool:
        state, observations = self._state, self._observations
        if job in state.missing_jobs or job not in state.job_ids:
            return False
        if observations.is_reconciled or not observations.queue or observations.queue.problem:
            return True
        status = observations.job_statuses.get(job)
        return status is not None and status.state != "ended"

    def _has_periodic_advance(self) -> bool:
        """Return whether a running engine is known to repeat the step."""
        if self._view.caller.is_periodic:
            return True
        statuses = map(self._observations.job_statuses.get, self._present_jobs)
        return not self._observations.problem and any(
            status and status.state == "running" for status in statuses
        )

    def _needs_retry(self) -> bool:
        """Return whether a step is needed soon, although no array may end."""
        has_unsubmitted_runs = any(
            result.outcome in (SubmitOutcome.REJECTED, SubmitOutcome.UNAVAILABLE)
            for result in self._observations.find_submit_results(*COMPUTE_JOB_KINDS)
        ) or bool(count_failures(self._state, self._view.backend_name))
        has_unsubmitted_runs = has_unsubmitted_runs and bool(get_batches(self._view))
        if not self._present_jobs:
            return True
        return (
            bool(self._observations.problem or self._has_absent_jobs or has_unsubmitted_runs)
            and not self._has_periodic_advance()
        )

    def _compute_growing_delay(self) -> float:
        """The delay grows with the plan's age, since most failures happen early."""
        age_seconds = abs(self._observations.wall_time - self._view.plan.time)
        delay_seconds = age_seconds * min(self._watchdog_seconds / _DEFAULT_WATCHDOG_SECONDS, 1)
        if self._observations.needs_dependent_watchdog:
            delay_seconds *= _SUPPLEMENTED_DELAY_FACTOR
        return min(max(delay_seconds, self._min_delay_seconds), get_fallback_seconds(self._view))

    def plan_schedule(self, allows_dependency: bool = True) -> WatchdogSchedule:
        view, observations = self._view, self._observations
        predecessor = self._state.submissions.get(get_job_tag(view.caller.job))
        previous = (predecessor and predecessor.schedule) or WatchdogSchedule()
        retry_count = previous.retry_count + 1
        retry_delay = compute_retry_delay(view, retry_count)
        if self._needs_retry():
            if self._has_absent_jobs:  # their runs are resolved when the grace period ends
                retry_delay = max(retry_delay, self._grace_seconds + 2)
            return WatchdogSchedule(retry_delay, (), retry_count)
        if not (observations.supports_dependency and allows_dependency):
            return WatchdogSchedule(self._compute_growing_delay())
        tags = tuple(self._present_tags[-_MAX_AWAITED_ARRAYS:])
        # Without a backoff, a site that ignores dependencies would get a job every few seconds.
        if predecessor and previous.awaited_tags and set(previous.awaited_tags) <= set(tags):
            if abs(observations.wall_time - predecessor.time) < get_fallback_seconds(view) / 2:
                return WatchdogSchedule(retry_delay, tags, retry_count)
        return WatchdogSchedule(self._min_delay_seconds, tags)

    def is_late(self, job: str, schedule: WatchdogSchedule) -> bool:
        """Return whether the queued watchdog `job` may start much later than `schedule` asks."""
        submission = self._state.submissions[get_job_tag(job)]
        current = submission.schedule or WatchdogSchedule()
        if current.awaited_tags:
            if set(current.awaited_tags).difference(self._present_tags):
                return False  # that array has ended, so the watchdog is about to start
            is_complete = len(current.awaited_tags) == _MAX_AWAITED_ARRAYS
            has_new_arrays = set(schedule.awaited_tags).difference(current.awaited_tags)
            return not schedule.awaited_tags or bool(has_new_arrays and not is_complete)
        if current.retry_count and schedule.retry_count and not self._view.caller.has_new_plan:
            return False  # its longer delay is the backoff
        remaining_seconds = current.delay_seconds - abs(
            self._observations.wall_time - submission.time
        )
        tolerance = self._min_delay_seconds if self._has_absent_jobs else self._watchdog_seconds
        return remaining_seconds > schedule.delay_seconds + tolerance

    def is_early(self, job: str, schedule: WatchdogSchedule) -> bool:
        """Return whether `job` would start with nothing to do, and cost a successor."""
        submission = self._state.submissions[get_job_tag(job)]
        current = submission.schedule or WatchdogSchedule()
        is_first = abs(submission.time - self._view.plan.time) < self._min_delay_seconds
        if is_first and not current.awaited_tags:
            return False  # it notices jobs that fail as they start, before any engine is running
        has_ended_array = set(current.awaited_tags).difference(self._present_tags)
        return bool(schedule.awaited_tags and (has_ended_array or not current.awaited_tags))
