"""A node's summary, accumulated from its samples."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from hpcnb.recorder.accounting import COUNTER_NAMES
from hpcnb.recorder.cgroup import IO_COUNTERS
from hpcnb.recorder.devices import NETWORK_COLUMNS
from hpcnb.recorder.formats import GB, compute_percentage, describe_exit_status, format_timestamp

# Each table maps a field of a sample to the field of the summary that stores its maximum.
_REQUIRED_PEAKS = {
    "cpu_pct_sum": "cpu_pct_sum_peak",
    "cpu_efficiency_pct": "cpu_efficiency_pct_peak",
    "rss_bytes_sum": "rss_bytes_peak",
    **{name: f"{name}_peak" for name in ("n_procs", "n_threads", "n_open_fds", "swap_bytes")},
    **{name: f"{name}_total" for name in COUNTER_NAMES},
}
_SCALAR_PEAKS = {
    **_REQUIRED_PEAKS,
    "cgroup_mem_peak_bytes": "cgroup_mem_peak_bytes",
    "cgroup_swap_bytes": "cgroup_swap_peak_bytes",
    "mem_held_bytes": "mem_held_bytes_peak",
    **{name: f"{name}_total" for name in IO_COUNTERS},
}
_LIST_PEAKS = {
    "gpu_memory_total": "gpu_memory_total",
    "gpu_utilization": "gpu_utilization_peak",
    "gpu_memory_used": "gpu_memory_used_peak",
    "gpu_temperature": "gpu_temperature_peak",
    "gpu_power": "gpu_power_peak",
    "system_percpu_pct": "system_percpu_pct_peak",
    "tree_percpu_pct": "tree_percpu_pct_peak",
}
_STORED_NOTES = {
    "method": "The job's own cgroup where it has one; otherwise its processes and ended children.",
    "cpu_pct_sum": "100 for each busy core.",
    "system_percpu_pct": "The job's use of each CPU, by the node's CPU id. Needs cgroup v1.",
    "cpuset_alignment": "Efficiency is against booked_cpus, which can be fewer than allowed_cpus.",
    "memory": "RSS counts shared pages once for each process. The cgroup's includes cached files.",
    "node_scoped_metrics": "Network figures, and GPU figures where so marked, are the node's.",
    "legacy_fields": "system_cpu_efficiency and the tree_ fields are copies, for other readers.",
}


def _find_known_maximum(values: tuple[float | None, ...]) -> float | None:
    return max((value for value in values if value is not None), default=None)


class SummaryBuilder:
    """Accumulates the peaks and totals of a node's samples."""

    def __init__(self, constant_fields: Mapping[str, Any], start_timestamp: float) -> None:
        self._constant_fields, self._start_timestamp = constant_fields, start_timestamp
        self._peaks: dict[str, Any] = dict.fromkeys(_REQUIRED_PEAKS.values(), 0)
        self._peaks |= {name: [] for name in _LIST_PEAKS.values()}
        self._peaks |= {"gpu_indices": [], "gpu_is_node_scoped": True}
        self._network_totals = dict.fromkeys(NETWORK_COLUMNS, 0)
        self._sample_count = 0
        self._duration_seconds = self._cpu_seconds = self._busy_process_seconds = 0.0
        self._seconds_by_cpu: list[float] = []

    def add_sample(self, sample: Mapping[str, Any]) -> None:
        """Include `sample` in the peaks and totals."""
        peaks, interval_seconds = self._peaks, sample["dt_sec"]
        for name, peak_name in _SCALAR_PEAKS.items():
            if name in sample:
                peaks[peak_name] = max(peaks.get(peak_name, 0), sample[name])
        for name, peak_name in _LIST_PEAKS.items():
            if sample[name]:
                pairs = zip_longest(sample[name], peaks[peak_name])
                peaks[peak_name] = list(map(_find_known_maximum, pairs))
        if sample["gpu_indices"]:
            peaks |= {name: sample[name] for name in ("gpu_indices", "gpu_is_node_scoped")}
        for name in NETWORK_COLUMNS:
            self._network_totals[name] += sample[name]
        self._sample_count += 1
        self._duration_seconds += interval_seconds
        self._cpu_seconds += sample["cpu_pct_sum"] * interval_seconds / 100
        self._busy_process_seconds += sample["busy_procs"] * interval_seconds
        cpu_pairs = zip_longest(self._seconds_by_cpu, sample["system_percpu_pct"], fillvalue=0.0)
        self._seconds_by_cpu = [
            seconds + percent * interval_seconds / 100 for seconds, percent in cpu_pairs
        ]

    def build_record(
        self, is_partial: bool, exit_status: int | None, peak_rss_bytes: int
    ) -> dict[str, Any]:
        """Return the stored summary. `peak_rss_bytes` covers the time between samples."""
        constants, peaks = self._constant_fields, dict(self._peaks)
        duration, cpu_seconds = round(self._duration_seconds, 3), self._cpu_seconds
        for name in peaks.keys() & {"rss_bytes_peak", "mem_held_bytes_peak"}:
            peaks[name] = max(peaks[name], peak_rss_bytes)
        if "cgroup_mem_peak_bytes" in peaks:
            peaks["cgroup_mem_peak_gb"] = peaks["cgroup_mem_peak_bytes"] / GB
        memory_bytes = peaks.get("cgroup_mem_peak_bytes") or peaks["rss_bytes_peak"]
        booked_cpu_seconds = duration * constants["booked_cpus"]
        booked_walltime = constants["booked_walltime_sec"]
        return {
            **constants,
            "t_start": format_timestamp(self._start_timestamp),
            "t_end": format_timestamp(self._start_timestamp + duration),
            "duration_sec": duration,
            "samples": self._sample_count,
            "partial": is_partial,
            **peaks,
            "rss_gb_peak": peaks["rss_bytes_peak"] / GB,
            "cpu_core_seconds": cpu_seconds,
            "cpu_core_hours": cpu_seconds / 3600,
            "avg_cpu_percent_over_run": compute_percentage(cpu_seconds, duration),
            "cpu_efficiency_pct_avg": compute_percentage(cpu_seconds, booked_cpu_seconds),
            "cpu_core_seconds_by_cpu": self._seconds_by_cpu,
            "tree_avg_cpu_percent_by_cpu": [
                compute_percentage(seconds, duration) for seconds in self._seconds_by_cpu
            ],
            "busy_procs_avg": compute_percentage(self._busy_process_seconds, duration) / 100,
            **{f"{name}_total": total for name, total in self._network_totals.items()},
            "booked_mem_gb": constants["booked_mem_bytes"] / GB,
            "walltime_efficiency_pct": compute_percentage(duration, booked_walltime),
            "mem_efficiency_pct": compute_percentage(memory_bytes, constants["booked_mem_bytes"]),
            "exit_status": exit_status,
            "exit_reason": describe_exit_status(exit_status),
            "notes": _STORED_NOTES,
        }
