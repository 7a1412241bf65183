"""Merging the summaries of a job's nodes into one `merged-v1` record."""

import os
import warnings
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from hpcnb.recorder import discovery
from hpcnb.recorder.diagnostics import TelemetryWarning, WarningHandler
from hpcnb.recorder.formats import (
    compute_percentage,
    describe_exit_status,
    encode_indented_json,
    format_walltime,
)
from hpcnb.recorder.paths import get_merged_summary_path, shorten_hostname
from hpcnb.recorder.records import Manifest, NodeSummary
from hpcnb.system.files import write_atomically

_SUMMED_FIELDS = (
    "net_recv_bytes_total",
    "net_sent_bytes_total",
    "major_faults_total",
    "minor_faults_total",
)
_PER_NODE_FIELDS = (
    "hostname", "node_rank", "duration_sec", "samples", "cpus", "cpu_core_seconds",
    "cpu_pct_sum_peak", "mem_peak_bytes", "exit_status", "partial",
)  # fmt: skip
_STORED_NOTES = {
    "totals": "Sums over the reporting nodes. Network totals are the whole nodes'.",
    "peaks": "The job's peak at one moment lies between max_node and sum_of_nodes.",
    "missing_nodes": "The use of nodes_missing is left out, and that of nodes_partial cut short.",
}


def _sort_timestamps(timestamps: Iterable[str]) -> list[str]:
    """Return the non-empty ISO timestamps in chronological order, or [""] if there are none."""
    text_order = sorted(filter(None, timestamps))
    try:
        # Text order is wrong across time zones, and when daylight saving time ends.
        return sorted(text_order, key=datetime.fromisoformat) or [""]
    except ValueError, TypeError:
        return text_order


def _merge_exit_statuses(exit_statuses: Sequence[int | None]) -> int | None:
    """Return the first failure, or else None if any status is unknown, or else 0."""
    for exit_status in exit_statuses:
        if exit_status:
            return exit_status
    return None if None in exit_statuses else 0


def _build_node_row(node: NodeSummary) -> dict[str, Any]:
    row = {name: getattr(node, name) for name in _PER_NODE_FIELDS}
    efficiency = compute_percentage(node.cpu_core_seconds, node.duration_sec * node.cpus)
    return row | {"cpu_efficiency_pct_avg": efficiency}


def combine_node_summaries(
    nodes: Sequence[NodeSummary], expected_hosts: Sequence[str]
) -> dict[str, Any]:
    """Return the merged record of one allocation. `nodes` must not be empty."""
    nodes = sorted(
        nodes, key=lambda node: (node.node_rank is None, node.node_rank or 0, node.hostname)
    )
    head_node, reporting_hosts = nodes[0], {node.hostname for node in nodes}
    duration = max(node.duration_sec for node in nodes)
    cpu_seconds = sum(node.cpu_core_seconds for node in nodes)
    cpu_count = sum(node.cpus for node in nodes)
    exit_status = _merge_exit_statuses([node.exit_status for node in nodes])
    allocated_count = max(head_node.num_nodes_allocated or 0, len(expected_hosts))

    def get_values(name: str) -> list[Any]:
        return [getattr(node, name) or 0 for node in nodes]

    def sum_io_bytes(name: str) -> int:
        # A cgroup counts only block devices, and logger-rs may write either count alone.
        return sum(map(max, get_values(name), get_values(f"cgroup_{name}"), strict=True))

    return {
        "event": "job_summary",
        "schema": "merged-v1",
        **head_node.get_identity_fields(),
        "booked_walltime": format_walltime(head_node.booked_walltime_sec),
        "booked_walltime_sec": head_node.booked_walltime_sec,
        "t_start": _sort_timestamps(node.t_start for node in nodes)[0],
        "t_end": _sort_timestamps(node.t_end for node in nodes)[-1],
        "duration_sec": duration,
        "num_nodes_reporting": len(reporting_hosts),
        "num_nodes_allocated": (
            max(allocated_count, len(reporting_hosts)) if allocated_count else None
        ),
        "nodes_missing": [host for host in expected_hosts if host not in reporting_hosts],
        "nodes_partial": [node.hostname for node in nodes if node.partial],
        "total_cpus": cpu_count,
        "samples_total": sum(get_values("samples")),
        "cpu_core_seconds": cpu_seconds,
        "cpu_core_hours": cpu_seconds / 3600,
        **{name: sum_io_bytes(name) for name in ("io_read_bytes_total", "io_write_bytes_total")},
        **{name: sum(get_values(name)) for name in _SUMMED_FIELDS},
        "cpu_pct_sum_peak_max_node": max(get_values("cpu_pct_sum_peak")),
        "cpu_pct_sum_peak_sum_of_nodes": sum(get_values("cpu_pct_sum_peak")),
        "mem_peak_bytes_max_node": max(get_values("mem_peak_bytes")),
        "mem_peak_bytes_sum_of_nodes": sum(get_values("mem_peak_bytes")),
        "n_procs_peak_max_node": max(get_values("n_procs_peak")),
        "n_threads_peak_max_node": max(get_values("n_threads_peak")),
        "cpu_efficiency_pct_avg": compute_percentage(cpu_seconds, duration * cpu_count),
        "walltime_efficiency_pct": compute_percentage(duration, head_node.booked_walltime_sec),
        "exit_status": exit_status,
        "exit_reason": describe_exit_status(exit_status),
        "per_node": [_build_node_row(node) for node in nodes],
        "notes": dict(_STORED_NOTES),
    }


def combine_segment_summaries(segments: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return one merged record for consecutive allocations."""
    combined = dict(segments[-1])
    if len(segments) == 1:
        return combined
    for name in combined:
        values = [segment[name] for segment in segments]
        if name.endswith(("_total", "_sec")) or name.startswith("cpu_core_"):
            combined[name] = sum(values)
        elif name.endswith(("_max_node", "_sum_of_nodes")):
            combined[name] = max(values)
        elif name in ("nodes_missing", "nodes_partial", "per_node"):
            combined[name] = [item for value in values for item in value]
    cpu_seconds, booked_walltime = combined["cpu_core_seconds"], combined["booked_walltime_sec"]
    booked_seconds = sum(segment["duration_sec"] * segment["total_cpus"] for segment in segments)
    return combined | {
        "t_start": segments[0]["t_start"],
        "booked_walltime": format_walltime(booked_walltime),
        "cpu_efficiency_pct_avg": compute_percentage(cpu_seconds, booked_seconds),
        "walltime_efficiency_pct": compute_percentage(combined["duration_sec"], booked_walltime),
    }


def describe_missing_data(merged: dict[str, Any], is_running: bool = False) -> list[str]:
    """Return one message for each kind of data that the merged record omits."""
    messages = []
    reporting_count = merged["num_nodes_reporting"]
    allocated_count = merged["num_nodes_allocated"] or 0
    if missing_hosts := ", ".join(merged["nodes_missing"]):
        messages.append(f"missing from the totals: {missing_hosts}")
    elif reporting_count < allocated_count:
        messages.append(f"only {reporting_count} of {allocated_count} nodes reported")
    if merged["nodes_partial"] and not is_running:
        partial_hosts = ", ".join(merged["nodes_partial"])
        messages.append(f"partial, as the logger did not finish: {partial_hosts}")
    return messages


def list_expected_hosts(
    manifest: Manifest | None, expect_nodes: str | Iterable[str] | None = None
) -> list[str]:
    """Return the distinct short host names in `expect_nodes`, or else in `manifest`."""
    hosts: Iterable[str]
    if expect_nodes is None:
        hosts = [entry.hostname for entry in manifest.files] if manifest else []
    elif isinstance(expect_nodes, str):
        hosts = expect_nodes.replace(",", " ").split()
    else:
        hosts = expect_nodes
    return list(dict.fromkeys(map(shorten_hostname, hosts)))


def write_merged_summary(
    directory: Path,
    job_id: str | int | None,
    expect_nodes: str | Iterable[str] | None,
    warn: WarningHandler,
) -> dict[str, Any]:
    """Do what `merge` does, passing each warning's message to `warn`."""
    job_id = discovery.resolve_job_id(directory, job_id)
    manifest = discovery.read_manifest(directory, job_id, warn)
    nodes = discovery.read_node_summaries(directory, job_id, manifest, warn)
    if not nodes:
        raise discovery.build_lookup_error(directory, f"no node summary of job {job_id}")
    merged = combine_node_summaries(nodes, list_expected_hosts(manifest, expect_nodes))
    for message in describe_missing_data(merged):
        warn(f"job {job_id}: {message}")
    try:
        write_atomically(get_merged_summary_path(directory, job_id), encode_indented_json(merged))
    except OSError as error:
        warn(f"the merged summary was not saved in {directory}: {error.strerror}")
    return merged


def merge(
    directory: str | os.PathLike[str],
    job_id: str | int | None = None,
    expect_nodes: str | Iterable[str] | None = None,
) -> dict[str, Any]:
    """Merge the summaries of a job's nodes, save the result in `directory`, and return it.

    Totals are exact sums; each peak has a lower and an upper bound. Nodes in `expect_nodes` (by
    default the manifest's) that have no summary are listed in `nodes_missing`, and those whose
    logger did not finish in `nodes_partial`; both also emit a `TelemetryWarning`. `job_id` is
    optional if `directory` contains only one job.
    """
    path = Path(directory).expanduser()
    messages: list[str] = []
    try:
        return write_merged_summary(path, job_id, expect_nodes, messages.append)
    finally:
        for message in messages:
            warnings.warn(message, TelemetryWarning, stacklevel=2)
