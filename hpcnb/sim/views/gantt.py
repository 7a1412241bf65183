"""The Gantt chart: time on the x axis, each host's CPUs on the y axis, and one colour per user."""

from heapq import heappop, heappush

import numpy as np
import pandas as pd
lazy from matplotlib.collections import PolyCollection
lazy from matplotlib.figure import Figure
lazy from matplotlib.patches import Patch

from hpcnb.display.theme import INK, PALETTE, create_figure
from hpcnb.sim.arrays import FloatArray, IntArray
from hpcnb.sim.metrics import STATUS_FAILED
from hpcnb.sim.result_data import ResultData
from hpcnb.sim.views.figures import attach_png_repr, select_time_unit

CPU_TOLERANCE = 1e-6
FAILED_ALPHA = 0.35
MAX_HOST_LABELS = 20

type CpuRange = tuple[float, float]


class CpuRangeAllocator:
    """Assigns disjoint CPU ranges to the tasks of one host, which must arrive in order of start."""

    def __init__(self) -> None:
        self.free_ranges: list[CpuRange] = [(0, np.inf)]  # a heap
        self.used_ranges: list[tuple[float, CpuRange]] = []  # a heap, by end time

    def allocate_ranges(self, start_ms: float, end_ms: float, cpus: float) -> list[CpuRange]:
        while self.used_ranges and self.used_ranges[0][0] <= start_ms:
            heappush(self.free_ranges, heappop(self.used_ranges)[1])
        ranges = []
        while cpus > CPU_TOLERANCE:
            low, high = heappop(self.free_ranges)
            while self.free_ranges and self.free_ranges[0][0] == high:
                high = heappop(self.free_ranges)[1]
            if high - low > cpus + CPU_TOLERANCE:
                heappush(self.free_ranges, (low + cpus, high))
                high = low + cpus
            cpus -= high - low
            ranges.append((low, high))
            heappush(self.used_ranges, (end_ms, (low, high)))
        return ranges


def plot_gantt(result: ResultData, start_ms: float, end_ms: float) -> Figure:
    """Plot the tasks that ran between `start_ms` and `end_ms`."""
    unit_name, unit_ms = select_time_unit(end_ms - start_ms)
    placements = _select_placements(result, start_ms, end_ms)
    rectangles, rows, host_heights = _compute_rectangles(placements, result.hosts, unit_ms)
    host_offsets = np.concatenate([[0], host_heights.cumsum()])
    hostnames = result.hosts["hostname"].tolist()
    user_colours = _assign_user_colours(placements)
    colours = np.array([user_colours.get(user, INK) for user in placements["user"]], object)[rows]
    has_failed = (placements["status"] == STATUS_FAILED).to_numpy()[rows]

    with create_figure(10, 4.5) as figure:
        axes = figure.subplots()
        for mask, alpha in ((~has_failed, 1), (has_failed, FAILED_ALPHA)):
            collection = PolyCollection(
                rectangles[mask],  # type: ignore[arg-type]
                facecolors=colours[mask].tolist(),
                alpha=alpha,
                edgecolors="white",
                linewidths=0.4 if len(rectangles) < 2000 else 0,
            )
            axes.add_collection(collection)
        ticks = range(0, len(hostnames), len(hostnames) // MAX_HOST_LABELS + 1)
        host_centres = host_offsets[:-1] + host_heights / 2
        axes.set_yticks(host_centres[ticks], [hostnames[tick] for tick in ticks])
        axes.grid(visible=False, axis="y")
        axes.set_xlim(start_ms / unit_ms, max(end_ms, start_ms + 1) / unit_ms)
        axes.set_ylim(host_offsets[-1], 0)
        axes.set(
            title=f"{result.policy}: who held each host's CPUs", xlabel=unit_name, ylabel="host"
        )
        if len(hostnames) <= MAX_HOST_LABELS:
            axes.hlines(host_offsets[1:-1], *axes.get_xlim(), color=INK, linewidth=0.8)
        has_other_users = placements["user"].nunique() > len(user_colours)
        _add_legend(figure, user_colours, has_other_users, bool(has_failed.any()))
    return attach_png_repr(figure)


def _select_placements(result: ResultData, start_ms: float, end_ms: float) -> pd.DataFrame:
    """Return the placements that overlap the interval, in order of start."""
    columns = ["start_time_ms", "end_time_ms", "user", "status"]
    placements = result.placements.join(result.timeline[columns], on="task")
    starts, ends = placements["start_time_ms"], placements["end_time_ms"]
    is_visible = (ends > starts.clip(lower=start_ms)) & (starts < end_ms)
    return placements[is_visible].sort_values("start_time_ms", kind="stable")


def _compute_rectangles(
    placements: pd.DataFrame, hosts: pd.DataFrame, unit_ms: int
) -> tuple[FloatArray, IntArray, FloatArray]:
    """Return the rectangles' vertices, their rows in `placements`, and each host's height."""
    index_by_hostname = {name: index for index, name in enumerate(hosts["hostname"])}
    allocators = {name: CpuRangeAllocator() for name in index_by_hostname}
    values = placements[["hostname", "start_time_ms", "end_time_ms", "cpus"]].to_numpy(object)
    records = [
        (row, index_by_hostname[hostname], start_ms, end_ms, *cpu_range)
        for row, (hostname, start_ms, end_ms, cpus) in enumerate(values.tolist())
        for cpu_range in allocators[hostname].allocate_ranges(start_ms, end_ms, cpus)
    ]
    rows, host_indices, left, right, low, high = np.array(records, float).reshape(-1, 6).T
    host_indices = host_indices.astype(int)
    heights = hosts["cpus"].fillna(1).to_numpy(float, copy=True)
    np.maximum.at(heights, host_indices, high)
    offsets = np.concatenate([[0], heights.cumsum()])[host_indices]
    left, right, low, high = left / unit_ms, right / unit_ms, low + offsets, high + offsets
    vertices = np.stack([left, low, right, low, right, high, left, high], axis=1)
    return vertices.reshape(-1, 4, 2), rows.astype(int), heights


def _assign_user_colours(placements: pd.DataFrame) -> dict[str, str]:
    """Assign the palette to the users with the most CPU time."""
    cpu_ms = placements["cpus"] * (placements["end_time_ms"] - placements["start_time_ms"])
    top_users = cpu_ms.groupby(placements["user"]).sum().nlargest(len(PALETTE)).index.sort_values()
    return dict(zip(top_users, PALETTE, strict=False))


def _add_legend(
    figure: Figure, user_colours: dict[str, str], has_other_users: bool, has_failures: bool
) -> None:
    labels = list(user_colours)
    patches = [Patch(color=colour) for colour in user_colours.values()]
    if has_other_users:
        labels.append("other users")
        patches.append(Patch(color=INK))
    if has_failures:
        labels.append("pale: failed")
        patches.append(Patch(color=INK, alpha=FAILED_ALPHA))
    figure.legend(patches, labels, loc="outside right upper")
