"""Resampling a job's series into DataFrames."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from hpcnb.recorder.diagnostics import TelemetryError
from hpcnb.telemetry.series import (
    TIME_TOLERANCE_SECONDS,
    NodeSeries,
    Timeline,
    get_time_range,
    list_measures,
)
from hpcnb.telemetry.streams import FloatArray

_MAX_BUCKETS = 5_000_000
_MAX_NODE_ROWS = 4 * _MAX_BUCKETS
_PEAK_MEASURES = ("cpu_pct_sum", "mem_bytes")


def parse_bucket(bucket: str | float | pd.Timedelta) -> float:
    """Return the length of `bucket` in seconds. Raise `TelemetryError` if it is invalid."""
    try:
        seconds = float(bucket)  # type: ignore[arg-type]
    except TypeError, ValueError:
        try:
            seconds = pd.Timedelta(bucket).total_seconds()
        except TypeError, ValueError:
            seconds = 0
    if not 0.001 <= seconds <= 1e8:
        raise TelemetryError(
            f"bucket must be 1 ms or longer, such as '1s' or '5min', not {bucket!r}"
        )
    return seconds


def _compute_bucket_edges(node_series: Sequence[NodeSeries], bucket_seconds: float) -> FloatArray:
    """Return multiples of `bucket_seconds`, so that buckets do not move as samples are added."""
    if not node_series:
        return np.zeros(1)
    start, end = get_time_range(node_series)
    first_bucket = np.floor((start + TIME_TOLERANCE_SECONDS) / bucket_seconds)
    end_bucket = np.ceil((end - TIME_TOLERANCE_SECONDS) / bucket_seconds)
    bucket_count = max(int(end_bucket - first_bucket), 1)
    if bucket_count > _MAX_BUCKETS:
        raise TelemetryError(
            f"the samples span {end - start:,.0f} s, which is over {_MAX_BUCKETS:,} buckets "
            f"of {bucket_seconds:g} s: choose a longer bucket"
        )
    return np.asarray((first_bucket + np.arange(bucket_count + 1)) * bucket_seconds)


def _build_time_index(times: FloatArray) -> pd.DatetimeIndex:
    timestamps = np.rint(times * 1000).astype("datetime64[ms]").astype("datetime64[ns]")
    return pd.DatetimeIndex(timestamps, name="time", tz="UTC")


def build_job_frame(node_series: Sequence[NodeSeries], bucket_seconds: float) -> pd.DataFrame:
    """Return the sums over the nodes, with one row for each bucket."""
    measures = list_measures(node_series)
    edges = _compute_bucket_edges(node_series, bucket_seconds)
    bucket_count = len(edges) - 1
    columns = {name: np.full(bucket_count, np.nan) for name in (*measures, "cpu_core_seconds")}
    reporting_counts = np.zeros(bucket_count, dtype=np.int64)
    for series in node_series:
        means = series.compute_means(edges, measures)
        reporting_counts += means["observed_seconds"] > 0
        for name, total in columns.items():
            # An addition of non-negative values in which NaN + x is x.
            np.fmax(np.fmax(total, means[name]), total + means[name], out=total)
    timeline = Timeline(node_series) if node_series else None
    for name in _PEAK_MEASURES:
        peaks = timeline.compute_peaks(name, edges) if timeline else np.empty(0)
        columns[f"{name}_peak"] = np.where(reporting_counts > 0, peaks, np.nan)
    index = _build_time_index(edges[:-1])
    return pd.DataFrame({**columns, "nodes_reporting": reporting_counts}, index=index, copy=False)


def build_node_frame(
    series_by_host: Mapping[str, NodeSeries], hosts: Sequence[str], bucket_seconds: float
) -> pd.DataFrame:
    """Return the means, with one row for each of `hosts` and each bucket."""
    measures = list_measures(series_by_host.values())
    edges = _compute_bucket_edges(list(series_by_host.values()), bucket_seconds)
    if len(edges) * len(hosts) > _MAX_NODE_ROWS:
        raise TelemetryError(
            f"{len(hosts)} nodes with {len(edges):,} buckets each exceed {_MAX_NODE_ROWS:,} rows: "
            "choose a longer bucket"
        )
    index = _build_time_index(edges[:-1])
    frames_by_host = {
        host: pd.DataFrame(
            series_by_host[host].compute_means(edges, measures) if host in series_by_host else {},
            index=index,
            columns=[*measures, "cpu_core_seconds"],
            dtype=float,
        )
        for host in hosts
    }
    return pd.concat(frames_by_host, names=["hostname"])


def build_peak_frame(node_series: Sequence[NodeSeries]) -> pd.DataFrame:
    """Return the `peak` of the sum over the nodes and its `time`, for each measure."""
    rows = {}
    if node_series:
        timeline = Timeline(node_series)
        for measure in list_measures(node_series):
            totals = timeline.compute_totals(measure)
            peak_time = _build_time_index(timeline.breakpoints[[totals.argmax()]])[0]
            rows[measure] = (totals.max(), peak_time)
    return pd.DataFrame.from_dict(rows, orient="index", columns=["peak", "time"])
