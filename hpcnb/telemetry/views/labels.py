"""The titles, units and labels that the charts and the heat map share."""

from typing import Any, NamedTuple

from hpcnb.display import theme
from hpcnb.recorder.formats import GB
from hpcnb.telemetry.job_data import JobData

MAX_TIME_STEPS = 400  # about one for every two pixels
MISSING_DATA_STYLE: dict[str, Any] = {
    "facecolor": "none",
    "edgecolor": theme.RED,
    "hatch": "//",
    "linewidth": 0,
    "alpha": 0.45,
    "zorder": 0,
}


class Panel(NamedTuple):
    """How a measure is displayed. Its values are divided by `divisor`."""

    title: str
    divisor: float


PANELS = {
    "cpu_pct_sum": Panel("CPU (busy cores)", 100),
    "mem_bytes": Panel("Memory (GB)", GB),
    "io_read_bytes_per_sec": Panel("Read (bytes/s)", 1),
    "io_write_bytes_per_sec": Panel("Written (bytes/s)", 1),
    "net_recv_bytes_per_sec": Panel("Network in (bytes/s, whole nodes)", 1),
    "net_sent_bytes_per_sec": Panel("Network out (bytes/s, whole nodes)", 1),
    "gpu_pct_sum": Panel("GPU (busy GPUs)", 100),
    "gpu_mem_bytes": Panel("GPU memory (GB)", GB),
}


def select_time_unit(duration_seconds: float) -> tuple[str, int]:
    """Return the name of the time axis's unit, and its length in seconds."""
    if duration_seconds > 7200:
        return "hours", 3600
    if duration_seconds > 300:
        return "minutes", 60
    return "seconds", 1


def format_panel_title(job: JobData, measure: str) -> str:
    """Return the title of `measure`, which states if GPU values are those of whole nodes."""
    title = PANELS[measure].title
    events = [stream.latest_event for stream in job.streams if stream.latest_event]
    if measure.startswith("gpu_") and any(event.gpu_is_node_scoped for event in events):
        return title.replace(")", ", whole nodes)")
    return title


def build_host_labels(job: JobData) -> dict[str, str]:
    """Return each host's name, followed by its condition if its data is incomplete."""
    summary = job.summary
    conditions = {host: "no samples" for host in job.hosts if host not in job.series_by_host}
    if not job.running:
        conditions |= dict.fromkeys(summary["nodes_partial"], "partial")
    conditions |= dict.fromkeys(summary["nodes_missing"], "missing")
    return {
        host: f"{host} ({conditions[host]})" if host in conditions else host for host in job.hosts
    }
