"""The samples of a job's nodes as step functions on a common time axis.

A sample represents the `dt_sec` before its timestamp, so a node's usage is a step function that
is undefined where the node has no sample. Every computation is exact for those functions.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from hpcnb.telemetry.streams import BYTE_COUNT_COLUMNS, FloatArray, Stream

type IndexArray = NDArray[np.intp]

TIME_TOLERANCE_SECONDS = 1e-5
_MIN_GAP_SECONDS = 0.005  # a shorter gap between samples is a rounding error of their timestamps
_RATES = tuple(f"{name}_per_sec" for name in BYTE_COUNT_COLUMNS)
_MEASURES = ("cpu_pct_sum", "mem_bytes", *_RATES, "n_procs", "gpu_pct_sum", "gpu_mem_bytes")


class NodeSeries:
    """One node's samples from one or more streams, in time order and without overlaps."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams = streams
        self._order: slice | IndexArray = slice(None)
        timestamps = self.get_column("t")
        if (np.diff(timestamps) <= 0).any():
            self._order = np.unique(timestamps, return_index=True)[1]
        # Without rounding, floating-point error could overlap consecutive samples of two nodes.
        self.end_times = self.get_column("t").round(5)
        self.start_times = (self.end_times - self.get_column("dt_sec")).round(5)
        is_contiguous = self.start_times[1:] < self.end_times[:-1] + _MIN_GAP_SECONDS
        self.start_times[1:][is_contiguous] = self.end_times[:-1][is_contiguous]

    def get_column(self, name: str) -> FloatArray:
        """Return a column of the streams, in time order."""
        arrays = [stream[name] for stream in self._streams]
        return (arrays[0] if len(arrays) == 1 else np.concatenate(arrays))[self._order]

    def get_measure(self, measure: str) -> FloatArray:
        """Return each sample's value of `measure`, which is a column or a rate."""
        if measure in _RATES:
            return self.get_column(measure.removesuffix("_per_sec")) / self.get_column("dt_sec")
        values = self.get_column(measure)
        return np.nan_to_num(values) if measure.startswith("gpu_") else values

    def find_gpu_samples(self, measure: str) -> NDArray[np.bool_]:
        """Return which samples have the GPU `measure`, for which `get_measure` is otherwise 0.

        It is missing if nvidia-smi failed, had not yet returned, or printed N/A.
        """
        return (self.get_column("gpu_count") > 0) & ~np.isnan(self.get_column(measure))

    def _create_distributor(self, edges: FloatArray) -> Callable[[FloatArray], FloatArray]:
        """Return a function that divides each sample's amount among the buckets it overlaps."""
        indices = np.searchsorted(self.end_times, edges).clip(max=len(self.end_times) - 1)
        durations = np.maximum(self.end_times[indices] - self.start_times[indices], 1e-9)
        fraction_after_edge = ((self.end_times[indices] - edges) / durations).clip(0, 1)

        def distribute_amounts(amounts: FloatArray) -> FloatArray:
            cumulative: FloatArray = (
                np.cumsum(amounts)[indices] - amounts[indices] * fraction_after_edge
            )
            return np.diff(cumulative).clip(0)

        return distribute_amounts

    def compute_means(self, edges: FloatArray, measures: Iterable[str]) -> dict[str, FloatArray]:
        """Return each bucket's means over its `observed_seconds`, or NaN if it has no sample.

        If `measures` includes `cpu_pct_sum`, the result also has `cpu_core_seconds`.
        """
        distribute_amounts, durations = self._create_distributor(edges), self.get_column("dt_sec")
        observed_seconds = distribute_amounts(durations)
        observed_seconds[observed_seconds < TIME_TOLERANCE_SECONDS] = np.nan
        means = {"observed_seconds": observed_seconds}
        for measure in measures:
            integral = distribute_amounts(self.get_measure(measure) * durations)
            if measure.startswith("gpu_"):
                gpu_durations = np.where(self.find_gpu_samples(measure), durations, 0)
                gpu_seconds = distribute_amounts(gpu_durations)
                gpu_seconds[gpu_seconds < TIME_TOLERANCE_SECONDS] = np.nan
                means[measure] = integral / gpu_seconds
            else:
                means[measure] = integral / observed_seconds
            if measure == "cpu_pct_sum":
                means["cpu_core_seconds"] = np.where(observed_seconds > 0, integral / 100, np.nan)
        return means

    def get_values_at(self, measure: str, times: FloatArray) -> FloatArray:
        """Return the value immediately after each of `times`, or NaN where there is no sample."""
        indices = np.searchsorted(self.end_times, times, side="right")
        indices = indices.clip(max=len(self.end_times) - 1)
        is_sampled = (self.start_times[indices] <= times) & (times < self.end_times[indices])
        if measure.startswith("gpu_"):
            is_sampled &= self.find_gpu_samples(measure)[indices]
        return np.where(is_sampled, self.get_measure(measure)[indices], np.nan)


class Timeline:
    """The sum over several nodes, as a step function with a breakpoint wherever any changes."""

    def __init__(self, node_series: Sequence[NodeSeries]) -> None:
        self._node_series = node_series
        # The start of a sample that follows a gap is a breakpoint too.
        self._indices_after_gaps = [
            np.flatnonzero(series.start_times > np.r_[-np.inf, series.end_times[:-1]])
            for series in node_series
        ]
        times = np.concatenate(
            [
                np.insert(series.end_times, indices, series.start_times[indices])
                for series, indices in zip(node_series, self._indices_after_gaps, strict=True)
            ]
        )
        self._order = np.argsort(times, kind="stable")
        times = times[self._order]
        self._is_last_at_time = np.r_[times[1:] > times[:-1], True]
        self.breakpoints: FloatArray = times[self._is_last_at_time]

    def compute_totals(self, measure: str) -> FloatArray:
        """Return the sum over the nodes from each breakpoint to the next."""
        changes = [
            np.diff(np.r_[np.insert(series.get_measure(measure), indices, 0), 0])
            for series, indices in zip(self._node_series, self._indices_after_gaps, strict=True)
        ]
        totals: FloatArray = np.cumsum(np.concatenate(changes)[self._order])[self._is_last_at_time]
        return totals.round(6).clip(0)

    def _find_bucket_steps(self, edges: FloatArray) -> tuple[IndexArray, IndexArray]:
        """Return the indices of the first and the last step that each bucket overlaps."""
        breakpoints = self.breakpoints
        first = np.searchsorted(breakpoints, edges[:-1] + TIME_TOLERANCE_SECONDS, side="right") - 1
        last = np.searchsorted(breakpoints, edges[1:] - TIME_TOLERANCE_SECONDS) - 1
        return first.clip(0), np.maximum(first, last).clip(0)

    def compute_peaks(self, measure: str, edges: FloatArray) -> FloatArray:
        """Return the highest total in each bucket."""
        totals = self.compute_totals(measure)
        first_steps, last_steps = self._find_bucket_steps(edges)
        # `reduceat` excludes a step that extends into the next bucket.
        return np.asarray(np.maximum(np.maximum.reduceat(totals, first_steps), totals[last_steps]))

    def find_peak_times(self, measure: str, edges: FloatArray) -> FloatArray:
        """Return the time of the highest total in each bucket. It loops over the buckets."""
        totals = self.compute_totals(measure)
        step_ranges = zip(*self._find_bucket_steps(edges), strict=True)
        indices = [first + totals[first : last + 1].argmax() for first, last in step_ranges]
        return self.breakpoints[indices]


def get_time_range(node_series: Iterable[NodeSeries]) -> tuple[float, float]:
    """Return the start of the first sample and the end of the last."""
    ranges = [(series.start_times[0], series.end_times[-1]) for series in node_series]
    return float(min(start for start, _ in ranges)), float(max(end for _, end in ranges))


def list_measures(node_series: Iterable[NodeSeries]) -> list[str]:
    """Return the available measures, which include one of GPUs only if a node reports it."""
    node_series = list(node_series)
    return [
        name
        for name in _MEASURES
        if not name.startswith("gpu_")
        or any(series.find_gpu_samples(name).any() for series in node_series)
    ]
