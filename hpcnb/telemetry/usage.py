"""A job's requested and used resources, reduced to the values that advice depends on."""

import math

import msgspec
import numpy as np

from hpcnb.recorder.formats import GB
from hpcnb.telemetry.job_data import JobData
from hpcnb.telemetry.series import NodeSeries

_CPU_QUANTILE = 0.95


class ResourceUsage(msgspec.Struct, frozen=True, kw_only=True):
    """CPUs and memory (GB) are the maxima over the nodes; times are in hours. NaN is unknown."""

    ppn_booked: float = math.nan
    mem_booked: float = math.nan
    walltime_booked: float = math.nan
    cpus_mean: float = math.nan
    cpus_busy: float = math.nan  # the time-weighted 95th percentile
    mem_peak: float = math.nan
    walltime_used: float = math.nan
    extra_hours: float = 0  # the time that a limit of `cpus_busy` CPUs would add
    busy_process_count: float = 0
    segment_count: int = 1
    incomplete_reason: str = ""  # why the measured usage may be too low
    was_killed: bool = False
    timed_out: bool = False


def round_cpu_count(busy_cpus: float) -> int:
    """Round up, with a tolerance, because samples jitter slightly above a whole number."""
    tolerance = min(0.1 + 0.02 * busy_cpus, 0.5)
    return max(math.ceil(busy_cpus - tolerance), 1)


def _compute_busy_cpus(series: NodeSeries) -> float:
    cpus, durations = series.get_column("cpu_pct_sum") / 100, series.get_column("dt_sec")
    order = np.argsort(cpus)
    index = np.searchsorted(np.cumsum(durations[order]), _CPU_QUANTILE * durations.sum())
    return float(cpus[order][index])


def _compute_extra_hours(series: NodeSeries, cpu_count: int) -> float:
    excess_ratio = (series.get_column("cpu_pct_sum") / 100 / cpu_count - 1).clip(0)
    return float((excess_ratio * series.get_column("dt_sec")).sum() / 3600)


def _find_incomplete_reason(job: JobData, exit_status: int | None) -> str:
    if job.running:
        return "still running"
    if warnings := job.warnings:
        return warnings[0]
    if exit_status is None:
        return "no exit status"
    return f"exit status {exit_status}" if exit_status else ""


def measure_usage(job: JobData) -> ResourceUsage:
    """Return the job's requested and used resources."""
    nodes, node_series = job.nodes, job.series_by_host.values()
    if not nodes:
        return ResourceUsage(incomplete_reason="no node has reported")
    summary = job.summary
    exit_status = summary["exit_status"]
    if all(node.hostname in job.series_by_host for node in nodes):
        busy_cpus = max(map(_compute_busy_cpus, node_series))
    else:
        busy_cpus = max(node.cpu_pct_sum_peak for node in nodes) / 100
    cpu_count = round_cpu_count(busy_cpus)
    extra_hours = [_compute_extra_hours(series, cpu_count) for series in node_series]
    return ResourceUsage(
        ppn_booked=max(node.cpus for node in nodes) or math.nan,
        mem_booked=round(max(node.booked_node_bytes for node in nodes) / GB, 6) or math.nan,
        walltime_booked=nodes[-1].booked_walltime_sec / 3600 or math.nan,
        cpus_mean=max(node.cpu_core_seconds / (node.duration_sec or math.inf) for node in nodes),
        cpus_busy=busy_cpus,
        mem_peak=max(node.mem_held_bytes_peak or node.mem_peak_bytes for node in nodes) / GB,
        walltime_used=summary["duration_sec"] / 3600,
        extra_hours=max(extra_hours, default=0),
        busy_process_count=max(node.busy_procs_avg for node in nodes),
        segment_count=len(job.segments),
        incomplete_reason=_find_incomplete_reason(job, exit_status),
        was_killed=not job.running and (exit_status is None or exit_status > 128),
    )
