"""The simulated jobs of a forecast: one for each segment of each pending run."""

import numpy as np
import pandas as pd

from hpcnb.runs.time_limits import compute_stop_margin
from hpcnb.sim.arrays import BoolArray
from hpcnb.sim.columns import MAX_NUMBER
from hpcnb.sim.errors import SimulationError
from hpcnb.sim.trace import normalize_trace

MAX_SEGMENTS = 5_000_000


def build_segment_jobs(
    runs: pd.DataFrame, is_pending: BoolArray, checkpoints: bool, startup_seconds: float, user: str
) -> tuple[pd.DataFrame, list[range]]:
    """Return a trace with one job per segment of the pending runs, and each run's range of rows."""
    walltime_hours = [settings.allocation.walltime or np.inf for settings in runs["settings"]]
    walltime_seconds = np.array(walltime_hours) * 3600
    remaining_seconds = np.where(is_pending, runs["seconds"], 0)
    if checkpoints:
        # A segment makes progress until it is signalled, one stop margin before its walltime.
        stop_margins = [compute_stop_margin(walltime) for walltime in walltime_seconds]
        seconds_per_segment = walltime_seconds - stop_margins - startup_seconds
        seconds_per_segment = np.minimum(seconds_per_segment, MAX_NUMBER)
    else:
        seconds_per_segment = np.maximum(remaining_seconds, 1)
    if (makes_no_progress := is_pending & (seconds_per_segment <= 0)).any():
        raise SimulationError(
            f"the walltime of {runs.index[makes_no_progress][0]} does not exceed startup_seconds "
            "plus the stop margin, so its segments make no progress"
        )
    seconds_per_segment = np.where(is_pending, seconds_per_segment, 1)
    counts = np.maximum(1, np.ceil((remaining_seconds / seconds_per_segment).round(9)))
    counts = np.where(is_pending, counts, 0)
    if counts.sum() > MAX_SEGMENTS:
        raise SimulationError(
            f"the runs require {counts.sum():,.0f} segments, above the limit of {MAX_SEGMENTS:,}; "
            "walltime is in hours, and durations are in seconds"
        )

    counts = counts.astype(int)
    first_rows = counts.cumsum() - counts
    run_indices = np.repeat(np.arange(len(runs)), counts)
    segment_indices = np.arange(len(run_indices)) - first_rows[run_indices]  # within the run
    max_seconds = seconds_per_segment[run_indices]
    seconds = np.minimum(
        max_seconds, remaining_seconds[run_indices] - segment_indices * max_seconds
    )
    limits_ms = np.where(np.isinf(walltime_seconds), np.nan, walltime_seconds * 1000)[run_indices]
    columns = {
        "job_id": [
            f"{run}#{index + 1}"
            for run, index in zip(runs.index[run_indices], segment_indices, strict=True)
        ],
        "user": user,
        "submit_time_ms": 0,
        "run_time_ms": (seconds + startup_seconds) * 1000,
        "estimate_ms": limits_ms,
        "max_runtime_ms": limits_ms,
        **{name: runs[name].to_numpy()[run_indices] for name in ("cpus", "mem", "name")},
    }
    ranges = [range(first, first + count) for first, count in zip(first_rows, counts, strict=True)]
    return normalize_trace(pd.DataFrame(columns)), ranges
