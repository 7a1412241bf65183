"""Execution through a scheduler: array jobs under a queue limit, and a watchdog."""

import math
lazy from collections.abc import Callable

from hpcnb.control.strategies.base import DispatchStrategy
from hpcnb.runs.time_limits import compute_stop_margin, compute_usable_seconds
lazy from hpcnb.backends.base import Backend
lazy from hpcnb.control.actions import Action
lazy from hpcnb.control.dispatch import SchedulerDispatch
lazy from hpcnb.control.observations import Observations
lazy from hpcnb.control.scheduler_queue import SchedulerQueue
lazy from hpcnb.control.view import BackendView
lazy from hpcnb.experiment.settings import AllocationSettings, DispatchSettings, Settings
lazy from hpcnb.ledger.records import PackSize

DEFAULT_GRACE_SECONDS = 60  # as long as NFS may cache a directory's listing


class SchedulerStrategy(DispatchStrategy):
    uses_compute_nodes = True
    has_watchdog = True
    has_job_registry = True
    has_awaitable_jobs = False
    mass_cancel_seconds = 1
    max_poll_seconds = 10
    ledger_poll_seconds = 2
    heartbeat_seconds = math.inf  # the scheduler reports whether the job is alive
    interrupt_timeout_seconds = math.inf  # the scheduler follows SIGTERM with SIGKILL

    def check_settings(self, allocation: AllocationSettings) -> None:
        return  # the backend checks the job's description

    def uses_pool(self, allocation: AllocationSettings) -> bool:
        return allocation.pack > 0

    def get_job_allocation(self, settings: Settings) -> AllocationSettings:
        return settings.allocation

    def get_grace_seconds(self, settings: DispatchSettings) -> float:
        return DEFAULT_GRACE_SECONDS if settings.grace_seconds is None else settings.grace_seconds

    def open_queue(self, backend: Backend, view: BackendView) -> SchedulerQueue:
        return SchedulerQueue(backend, view)

    def decide_dispatch(self, view: BackendView, observations: Observations) -> list[Action]:
        grace_seconds = self.get_grace_seconds(view.settings.dispatch)
        return SchedulerDispatch(view, observations, grace_seconds).decide_actions()

    def explain_missing_job(self, settings: Settings, notice: str) -> str:
        max_queue = settings.dispatch.max_queue
        limit_text = f" (max_queue {max_queue})" if max_queue else ""
        return notice or f"for a free slot in the queue{limit_text}"

    def get_pool_capacity(self, allocation: AllocationSettings, job_size: PackSize) -> PackSize:
        return job_size

    def find_job_time_limit(
        self, allocation: AllocationSettings, query_time_left: Callable[[], float | None]
    ) -> float | None:
        if allocation.walltime:
            return compute_usable_seconds(allocation.walltime)
        return query_time_left()  # the queue's default applies, and checkpoints must respect it

    def compute_run_deadlines(
        self, settings: Settings, now: float, job_start_time: float, job_time_limit: float | None
    ) -> tuple[float, float]:
        if not job_time_limit:
            return math.inf, math.inf
        margin = compute_stop_margin(job_time_limit)
        kill_time = job_start_time + job_time_limit
        if settings.execution.scratch:  # the files must be copied back before the job is killed
            kill_time -= margin
        return kill_time - margin, kill_time
