"""Estimates of the throughput and of the remaining time."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hpcnb.api import RunStatus
from hpcnb.notebook.dashboard.snapshot import Snapshot
from hpcnb.notebook.dashboard.states import ACTIVE_STATES, SUCCESS_STATES, FloatArray

MIN_WINDOW_RUNS = 100  # the throughput is measured over at least this many recently ended runs
WINDOW_RUNS_PER_WORKER = 3  # enough for the idle time between a worker's runs to be represented


class Throughput(NamedTuple):
    """A value that cannot be estimated yet is NaN."""

    runs_per_second: float = np.nan
    seconds: float = np.nan  # the remaining time; the makespan, once all runs have ended


def compute_elapsed_seconds(snapshot: Snapshot) -> FloatArray:
    """Return each run's run time. A running later segment is excluded: its start is unknown."""
    is_running = snapshot.match_states([RunStatus.RUNNING])
    is_in_first_segment = is_running & (snapshot.frame["segment"].to_numpy() <= 1)
    seconds_since_start = np.fmax(snapshot.read_time - snapshot.get_timestamps("started"), 0)
    recorded_seconds = snapshot.frame["seconds"].to_numpy(float)
    return np.where(is_in_first_segment, seconds_since_start, recorded_seconds)


def estimate_throughput(snapshot: Snapshot, fraction_by_row: Mapping[int, float]) -> Throughput:
    """Estimate from ended runs, and from the completed fractions of some running runs."""
    start_times, end_times = snapshot.get_timestamps("started"), snapshot.get_timestamps("ended")
    is_active = snapshot.match_states(ACTIVE_STATES)
    has_ended = ~is_active & ~np.isnan(end_times + start_times)
    if not is_active.any():
        if not has_ended.any():
            return Throughput()
        makespan = end_times[has_ended].max() - start_times[has_ended].min()
        return Throughput(has_ended.sum() / makespan, makespan) if makespan > 0 else Throughput()

    # Runs that ended before a resubmission do not represent the current throughput.
    submit_times = snapshot.get_timestamps("submitted")[is_active]
    first_submit_time = np.nan_to_num(submit_times, nan=snapshot.read_time).min()
    ended_rows = np.flatnonzero(has_ended & (end_times >= first_submit_time))
    ended_rows = ended_rows[np.argsort(end_times[ended_rows])]
    running_count = snapshot.count_runs([RunStatus.RUNNING])
    window_size = max(MIN_WINDOW_RUNS, WINDOW_RUNS_PER_WORKER * running_count)
    window_rows = ended_rows[-window_size:]
    elapsed_seconds = compute_elapsed_seconds(snapshot)
    runs_per_second, concurrency = np.nan, float(running_count)
    if len(window_rows):
        if len(ended_rows) > window_size:
            window_start = end_times[ended_rows[-window_size - 1]]
        else:
            window_start = start_times[window_rows].min()
        window_seconds = max(snapshot.read_time, end_times[window_rows[-1]]) - window_start
        if window_seconds > 0:
            runs_per_second = len(window_rows) / window_seconds
            if len(window_rows) >= WINDOW_RUNS_PER_WORKER * max(running_count, 1):
                concurrency = elapsed_seconds[window_rows].sum() / window_seconds

    remaining_seconds = _estimate_remaining_seconds(snapshot, elapsed_seconds, fraction_by_row)
    if remaining_seconds is None or concurrency <= 0:
        return Throughput(runs_per_second)
    remaining_seconds = remaining_seconds[is_active]
    return Throughput(
        runs_per_second, max(remaining_seconds.sum() / concurrency, remaining_seconds.max())
    )


def _estimate_remaining_seconds(
    snapshot: Snapshot, elapsed_seconds: FloatArray, fraction_by_row: Mapping[int, float]
) -> FloatArray | None:
    """Return each run's remaining run time, or None if no run's total duration is available."""
    durations = np.where(snapshot.match_states(SUCCESS_STATES), elapsed_seconds, np.nan)
    for row, fraction in fraction_by_row.items():
        if fraction > 0 and elapsed_seconds[row] > 0:
            durations[row] = elapsed_seconds[row] / fraction
    has_duration = ~np.isnan(durations)
    if not has_duration.any():
        return None
    conditions, condition_count = snapshot.condition_codes, len(snapshot.condition_names)
    sample_conditions, samples = conditions[has_duration], durations[has_duration]
    sample_counts = np.bincount(sample_conditions, minlength=condition_count)
    sample_sums = np.bincount(sample_conditions, samples, minlength=condition_count)
    means = np.where(sample_counts > 0, sample_sums / np.maximum(sample_counts, 1), samples.mean())
    # A run that has exceeded its condition's mean is assumed to need another 10 %.
    estimates = np.maximum(means[conditions] - elapsed_seconds, elapsed_seconds / 10)
    return np.where(has_duration, durations - elapsed_seconds, estimates)
