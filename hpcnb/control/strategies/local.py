"""Execution on this machine: one detached pool engine for each experiment."""

import math
import os
lazy from collections.abc import Callable

from hpcnb.control.strategies.base import DispatchStrategy
from hpcnb.errors import Error
from hpcnb.experiment.settings import AllocationSettings, DispatchSettings, Settings
from hpcnb.ledger.records import PackSize
from hpcnb.runs.time_limits import compute_stop_margin
from hpcnb.system.host_memory import read_memory_gigabytes
lazy from hpcnb.backends.base import Backend
lazy from hpcnb.control.actions import Action, FinishStep, ReportUnreachable, SubmitJob
lazy from hpcnb.control.local_queue import LocalQueue
lazy from hpcnb.control.observations import Observations, SubmitOutcome
lazy from hpcnb.control.orphaned_claims import decide_claim_recovery
lazy from hpcnb.control.view import BackendView


class LocalStrategy(DispatchStrategy):
    uses_compute_nodes = False
    has_watchdog = False
    has_job_registry = False
    has_awaitable_jobs = True
    mass_cancel_seconds = 0
    max_poll_seconds = 0.2
    ledger_poll_seconds = 0.2
    heartbeat_seconds = 10
    interrupt_timeout_seconds = 30

    def __init__(self) -> None:
        self._core_count = os.process_cpu_count() or 1

    def check_settings(self, allocation: AllocationSettings) -> None:
        if allocation.nodes > 1:
            raise Error(f"nodes={allocation.nodes} needs a cluster, but the backend is local")

    def uses_pool(self, allocation: AllocationSettings) -> bool:
        return True

    def get_job_allocation(self, settings: Settings) -> AllocationSettings:
        return AllocationSettings(settings.allocation.backend)

    def get_grace_seconds(self, settings: DispatchSettings) -> float:
        return 0

    def open_queue(self, backend: Backend, view: BackendView) -> LocalQueue:
        return LocalQueue(backend)

    def decide_dispatch(self, view: BackendView, observations: Observations) -> list[Action]:
        if observations.submit_results:
            result = observations.submit_results[-1]
            if result.outcome is not SubmitOutcome.ACCEPTED:
                return [ReportUnreachable(result.message)]
        elif not view.get_usable_jobs() and not view.caller.on_compute_node:
            if ready_runs := view.get_ready_runs():
                recovery = decide_claim_recovery(view, observations, ready_runs)
                return [recovery or SubmitJob("pool", 1, ready_runs[:1])]
        return [FinishStep()]

    def explain_missing_job(self, settings: Settings, notice: str) -> str:
        return "no engine is running; wait or advance starts one"

    def get_pool_capacity(self, allocation: AllocationSettings, job_size: PackSize) -> PackSize:
        """The engine detects the GPUs, and only for a run that requests one."""
        return PackSize(allocation.slots or self._core_count, read_memory_gigabytes(), 0)

    def find_job_time_limit(
        self, allocation: AllocationSettings, query_time_left: Callable[[], float | None]
    ) -> float | None:
        return None

    def compute_run_deadlines(
        self, settings: Settings, now: float, job_start_time: float, job_time_limit: float | None
    ) -> tuple[float, float]:
        if not settings.allocation.walltime:
            return math.inf, math.inf
        limit_seconds = settings.allocation.walltime * 3600
        return now + limit_seconds - compute_stop_margin(limit_seconds), now + limit_seconds
