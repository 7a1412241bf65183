"""The duration of each run in a forecast: specified, measured, or estimated from other runs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from hpcnb.sim.arrays import FloatArray
from hpcnb.sim.columns import ColumnReader
from hpcnb.sim.errors import SimulationError

# The values of the `basis` column.
BASIS_SPECIFIED = "given"
BASIS_MEASURED = "measured"
BASIS_SAME_NAME = "same name"
BASIS_OTHER_NAMES = "other names"


def compute_elapsed_seconds(status: pd.DataFrame) -> FloatArray:
    """Return each run's elapsed time. The `seconds` column excludes a segment that is running."""
    seconds = status["seconds"].to_numpy(float, na_value=np.nan)
    if not {"started", "segment"} <= set(status.columns):
        return seconds
    time_since_start = pd.Timestamp.now("UTC") - pd.to_datetime(status["started"], utc=True)
    is_in_first_segment = (status["state"] == "running") & (status["segment"] == 1)
    running_seconds = time_since_start.dt.total_seconds().where(is_in_first_segment).to_numpy()
    elapsed: FloatArray = np.fmax(seconds, running_seconds)
    return elapsed


def estimate_durations(durations: Any, status: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """Return each run's total duration in `seconds` (NaN if there is no data), and its `basis`."""
    seconds = _parse_durations(durations, status, runs)
    basis = np.where(np.isnan(seconds), "", BASIS_SPECIFIED).astype(object)
    elapsed = compute_elapsed_seconds(status)
    is_done = (status["state"] == "done").to_numpy() & ~np.isnan(elapsed)
    is_measured = is_done & np.isnan(seconds)
    seconds[is_measured], basis[is_measured] = elapsed[is_measured], BASIS_MEASURED
    for rows in map(np.asarray, runs.groupby("name").indices.values()):
        missing_rows, done_rows = rows[np.isnan(seconds[rows])], rows[is_done[rows]]
        samples = elapsed[done_rows] if len(done_rows) else elapsed[is_done]
        if not len(missing_rows) or not len(samples):
            continue
        # Complete repetitions of the samples preserve their variance. The remainder get the mean.
        repeat_count = len(missing_rows) // len(samples)
        seconds[missing_rows] = samples.mean()
        seconds[missing_rows[: repeat_count * len(samples)]] = np.tile(samples, repeat_count)
        # For a run that has started, the estimate is conditional on its elapsed time.
        for row in missing_rows[elapsed[missing_rows] > 0]:
            longer_samples = samples[samples > elapsed[row]]
            seconds[row] = longer_samples.mean() if len(longer_samples) else elapsed[row]
        basis[missing_rows] = BASIS_SAME_NAME if len(done_rows) else BASIS_OTHER_NAMES
    return pd.DataFrame({"seconds": seconds, "basis": basis}, index=runs.index)


def _parse_durations(durations: Any, status: pd.DataFrame, runs: pd.DataFrame) -> FloatArray:
    """Return the seconds that `durations` specifies for each run, or NaN if it specifies none."""
    seconds = [
        value.total_seconds() if hasattr(value, "total_seconds") else value
        for value in pd.Series(_align_durations(durations, status, runs))
    ]
    reader = ColumnReader(pd.DataFrame({"duration": seconds}), lambda row: str(runs.index[row]))
    return reader.read_numbers("duration", 0, np.nan)


def _align_durations(durations: Any, status: pd.DataFrame, runs: pd.DataFrame) -> Any:
    """Return one value per run from a column name, a mapping, a sequence or a scalar."""
    if isinstance(durations, str):
        if durations not in status:
            raise SimulationError(f"durations: the experiment has no column {durations!r}")
        return status[durations].array
    if isinstance(durations, Mapping | pd.Series):
        values_by_key = dict(durations.items())
        unknown_keys = values_by_key.keys() - {*runs.index, *runs["name"]}
        if not unknown_keys:
            return [
                values_by_key.get(run, values_by_key.get(name))
                for run, name in runs["name"].items()
            ]
        if not values_by_key.keys() >= set(status.index):
            raise SimulationError(f"durations: no run or name is {min(map(str, unknown_keys))!r}")
        return [values_by_key[label] for label in status.index]
    if pd.api.types.is_list_like(durations):
        if len(values := list(durations)) != len(runs):
            raise SimulationError(f"there are {len(values)} durations for {len(runs)} runs")
        return values
    return [durations] * len(runs)
