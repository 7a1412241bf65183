"""Translating a run's settings into a request for the allocator of its engine."""

import os

from hpcnb.engine.allocation import Allocation
from hpcnb.engine.allocator import UNITS_PER_GPU, ResourceRequest
from hpcnb.engine.grant import NO_GRANT, ResourceGrant
from hpcnb.experiment.settings import AllocationSettings
from hpcnb.ledger.records import PackSize, Plan
from hpcnb.runs.environment import build_share_variables
from hpcnb.system.log import log_os_errors
lazy from hpcnb.engine.gpu_devices import GpuDevices, find_gpu_devices
lazy from hpcnb.engine.shared_cores import SharedCores, open_shared_cores


class RequestBuilder:
    def __init__(self, allocation: Allocation, job_size: PackSize) -> None:
        self._allocation, self._job_size = allocation, job_size
        self._devices_by_environment: dict[str, GpuDevices] = {}
        self._has_opened_cores = False
        self.shared_cores: SharedCores | None = None

    def list_own_cpus(self) -> list[int]:
        """Return the job's CPUs, if the scheduler has confined it to exactly those."""
        if not (self._allocation.strategy.uses_compute_nodes and hasattr(os, "sched_getaffinity")):
            return []
        cpu_ids = list(os.sched_getaffinity(0))
        return cpu_ids if len(cpu_ids) == self._job_size.core_count else []

    def build_request(
        self, settings: AllocationSettings, plan: Plan, is_isolated: bool
    ) -> ResourceRequest:
        """A run that `is_isolated` takes every core."""
        strategy, environment = self._allocation.strategy, self._read_environment(plan)
        capacity = strategy.get_pool_capacity(settings, self._job_size)
        megabyte_limit = int((capacity.gigabytes or 0) * 1024)
        devices = self._get_devices(plan, capacity.gpu_count) if settings.gpus else None
        grant, host = NO_GRANT, None
        if not strategy.uses_compute_nodes:
            host = None if settings.slots else self._get_shared_cores(plan)
        elif settings.ppn < capacity.core_count or settings.ranks_per_node:
            grant = ResourceGrant(build_share_variables(environment, settings))
        return ResourceRequest(
            capacity.core_count if is_isolated else min(settings.ppn, capacity.core_count),
            capacity.core_count,
            min(int((settings.mem_request or 0) * 1024), megabyte_limit),
            megabyte_limit,
            min(max(int(settings.gpus), 1), len(devices.ids)) if devices else 0,
            int(min(settings.gpus, 1) * UNITS_PER_GPU),
            devices,
            grant,
            host,
        )

    def _read_environment(self, plan: Plan) -> dict[str, str]:
        with log_os_errors(f"read {plan.environment}"):  # the run's segment reports the error
            return self._allocation.get_run_environment(plan.environment)[0]
        return dict(os.environ)

    def _get_devices(self, plan: Plan, allocated_count: int) -> GpuDevices:
        if plan.environment not in self._devices_by_environment:
            devices = find_gpu_devices(self._read_environment(plan), allocated_count)
            self._devices_by_environment[plan.environment] = devices
        return self._devices_by_environment[plan.environment]

    def _get_shared_cores(self, plan: Plan) -> SharedCores | None:
        if not self._has_opened_cores:
            self._has_opened_cores = True
            self.shared_cores = open_shared_cores(plan.state_directory)
        return self.shared_cores
