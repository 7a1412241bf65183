"""Measuring one node's share of a job, one sample at a time."""

import os
import time
from typing import Any

from hpcnb.recorder import allocation
from hpcnb.recorder.accounting import ProcessTreeMonitor
from hpcnb.recorder.allocation import Environment, parse_or_zero
from hpcnb.recorder.cgroup import UNIFIED, Cgroup, find_cgroup
from hpcnb.recorder.devices import GpuMonitor, NetworkMonitor
from hpcnb.recorder.diagnostics import TelemetryError
from hpcnb.recorder.formats import format_size, format_walltime
from hpcnb.recorder.membership import LOGGER_VARIABLE, CgroupProcessFinder, ProcessTreeFinder
from hpcnb.recorder.options import LoggerOptions


def _select_markers(options: LoggerOptions, environment: Environment) -> list[str]:
    """Return the environment entries that identify the processes to measure."""
    # Tasks on every node inherit `options.mark`. Only the scheduler's markers identify the node.
    markers = allocation.get_scheduler_markers(environment)
    if markers and options.procs_from == "auto":
        return markers
    return [*markers, options.mark] if options.mark else []


class Sampler:
    """Measures the job's cgroup if it has one, and otherwise its process tree."""

    def __init__(
        self, options: LoggerOptions, environment: Environment, include_past_usage: bool
    ) -> None:
        if not os.path.exists("/proc/self/stat"):
            raise TelemetryError("recording requires Linux")
        options.validate_intervals()
        self._options, self._environment = options, environment
        is_whole_job = options.procs_from == "auto"
        job_id = allocation.get_scheduler_job_id(environment) if is_whole_job else ""
        self._cgroup = cgroup = find_cgroup(options.tree_pid or os.getpid(), job_id, options.cgroup)
        markers = _select_markers(options, environment)
        if cgroup:
            self.process_tree = ProcessTreeMonitor(CgroupProcessFinder(cgroup.list_pids))
        elif options.tree_pid or markers:
            finder = ProcessTreeFinder(options.tree_pid, markers)
            self.process_tree = ProcessTreeMonitor(finder, include_past_usage)
        else:
            raise TelemetryError("cannot identify the job's processes: --tree-pid is required")
        cgroup_cpu_ids = cgroup.read_cpu_ids() if cgroup else []
        self._allowed_cpus = cgroup_cpu_ids or sorted(os.sched_getaffinity(0))
        self._cpu_count = len(cgroup_cpu_ids) or options.booked_cpus or len(self._allowed_cpus)
        self._network_monitor = NetworkMonitor()
        self.gpu_monitor = GpuMonitor(
            {**environment, LOGGER_VARIABLE: "1"},
            interval_seconds=max(options.gpu_interval, options.interval),
            is_shared=not is_whole_job,
        )
        self._cpu_seconds = 0.0
        self._cgroup_peak_bytes = 0
        self._seconds_by_cpu = cgroup.read_seconds_by_cpu() if cgroup else []
        # The monotonic clock keeps samples contiguous if the system clock is adjusted.
        self.start_timestamp, self._monotonic_start = round(time.time(), 3), time.monotonic()
        self.last_sample_seconds = 0.0  # since the start

    def get_elapsed_seconds(self) -> float:
        """Return the time since the start of the recording."""
        return time.monotonic() - self._monotonic_start

    def _read_memory_limit(self) -> int | None:
        return self._cgroup.read_memory_limit() if self._cgroup else None

    def build_common_fields(self) -> dict[str, Any]:
        """Return the fields that the start event, every sample and the summary contain."""
        options, environment = self._options, self._environment
        memory_bytes = self._read_memory_limit() or options.booked_mem
        tasks_per_node = parse_or_zero(environment.get("SLURM_NTASKS_PER_NODE", ""))
        cpus_per_task = parse_or_zero(environment.get("SLURM_CPUS_PER_TASK", ""))
        return {
            **options.get_identity_fields(),
            "hostname": options.hostname or allocation.get_hostname(environment),
            "allowed_cpus": self._allowed_cpus,
            "booked_walltime": format_walltime(options.booked_walltime),
            "booked_walltime_sec": options.booked_walltime,
            "booked_mem": format_size(memory_bytes),
            "booked_mem_bytes": memory_bytes,
            "num_nodes": options.num_nodes,
            "tasks_per_node": tasks_per_node or 1,
            "cpus_per_task": cpus_per_task or self._cpu_count,
        }

    def build_start_fields(self) -> dict[str, Any]:
        """Return the fields that only the start event and the summary contain."""
        has_cgroup_limit = bool(self._read_memory_limit())
        if has_cgroup_limit:
            memory_source = "cgroup-limit"
        elif self._options.booked_mem:
            memory_source = "pbs-env"  # the format's name for any request for the whole job
        else:
            memory_source = "unknown"
        return {
            "node_rank": self._options.node_rank,
            "booked_cpus": self._cpu_count,
            "booked_mem_source": memory_source,
            "booked_mem_is_per_node": has_cgroup_limit,
            "cgroup_version": self._cgroup.version if self._cgroup else "none",
        }

    def build_method_fields(self) -> dict[str, Any]:
        """Return the summary's description of how the job was measured."""
        directories = self._cgroup.directories if self._cgroup else {}
        return {
            "num_nodes_allocated": self._options.num_nodes,
            "tree_pid": self._options.tree_pid or 0,
            "logger_pid": os.getpid(),
            "interval_sec": self._options.interval,
            "mode": "cgroup" if self._cgroup else "process-tree",
            "proc_source": "cgroup.procs" if self._cgroup else "process-tree",
            "cpuacct_path": str(directories.get("cpuacct") or directories.get(UNIFIED) or ""),
            "cpuset_path_used": str(directories["cpuset"]) if "cpuset" in directories else None,
        }

    def take_sample(self) -> dict[str, Any]:
        """Return the usage since the previous sample."""
        self.process_tree.update_counters()
        fields: dict[str, Any] = self.process_tree.get_totals()
        if self._cgroup:
            fields |= self._cgroup.read_totals()
        elapsed_seconds = round(self.get_elapsed_seconds(), 3)
        interval_seconds = max(round(elapsed_seconds - self.last_sample_seconds, 3), 0.001)
        cpu_seconds = max(fields.pop("cpu"), self._cpu_seconds)
        cpu_percent = round(100 * (cpu_seconds - self._cpu_seconds) / interval_seconds, 3)
        fields |= self.process_tree.read_gauges(interval_seconds)
        percent_by_cpu = []
        if self._cgroup:
            fields |= self._read_cgroup_gauges(self._cgroup)
            percent_by_cpu = self._measure_percent_by_cpu(self._cgroup, interval_seconds)
        self._cpu_seconds, self.last_sample_seconds = cpu_seconds, elapsed_seconds
        return {
            "t": round(self.start_timestamp + elapsed_seconds, 3),
            "dt_sec": interval_seconds,
            "cpu_pct_sum": cpu_percent,
            "cpu_efficiency_pct": round(cpu_percent / self._cpu_count, 3),
            "system_cpu_efficiency": cpu_percent,
            "system_percpu_pct": percent_by_cpu,
            "tree_percpu_pct": percent_by_cpu,
            **fields,
            **self._network_monitor.measure_traffic(),
            "net_is_node_scoped": True,
            **self.gpu_monitor.latest_fields,
        }

    def _read_cgroup_gauges(self, cgroup: Cgroup) -> dict[str, int]:
        gauges = cgroup.read_gauges()
        if "cgroup_mem_peak_bytes" in gauges:
            self._cgroup_peak_bytes = max(self._cgroup_peak_bytes, gauges["cgroup_mem_peak_bytes"])
            gauges["cgroup_mem_peak_bytes"] = self._cgroup_peak_bytes
        return gauges

    def _measure_percent_by_cpu(self, cgroup: Cgroup, interval_seconds: float) -> list[float]:
        previous_seconds, self._seconds_by_cpu = self._seconds_by_cpu, cgroup.read_seconds_by_cpu()
        return [
            round(min(100 * max(current - previous, 0) / interval_seconds, 100), 2)
            for previous, current in zip(previous_seconds, self._seconds_by_cpu, strict=False)
        ]
