"""The chart of each result's hosts and queue at one time."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from hpcnb.display.theme import INK, create_figure
from hpcnb.sim.result_data import ResultData
from hpcnb.sim.views.figures import get_result_colour

MAX_USERS = 12
MAX_HOST_BARS = 64


def plot_snapshots(results: Mapping[str, ResultData], time_ms: float, user: str | None) -> Figure:
    """Plot one row per result: the CPUs in use by host, and the waiting jobs by user."""
    snapshots = {label: result.at(time_ms, user) for label, result in results.items()}
    queue_counts = [snapshot.queue["count"] for snapshot in snapshots.values()]
    all_counts = pd.concat(queue_counts, axis=1).fillna(0)
    users = all_counts.sum(axis=1).nlargest(MAX_USERS).index.sort_values()
    with create_figure(10, 0.3 + 1.7 * len(results)) as figure:
        rows = figure.subplots(len(results), 2, squeeze=False, width_ratios=(3, 2))
        for index, (label, (host_axes, queue_axes)) in enumerate(zip(results, rows, strict=True)):
            colour, used_cpus = get_result_colour(index), snapshots[label].per_host["cpus"]
            _draw_hosts(host_axes, label, results[label].hosts, used_cpus.to_numpy(), colour)
            _draw_queue(queue_axes, queue_counts[index], users, colour)
            queue_axes.set_ylim(0, 1.05 * all_counts.to_numpy().max(initial=1))
    return figure


def _draw_hosts(
    axes: Axes, label: str, hosts: pd.DataFrame, used_cpus: np.ndarray, colour: str
) -> None:
    host_count = len(used_cpus)
    edges = np.arange(host_count + 1) - 0.5
    if host_count <= MAX_HOST_BARS:
        axes.bar(range(host_count), used_cpus, color=colour)
    else:
        axes.stairs(used_cpus, edges, fill=True, color=colour)
    axes.stairs(hosts["cpus"].fillna(0), edges, color=INK, baseline=None)
    ticks = range(0, host_count, host_count // 12 + 1)
    axes.set_xticks(ticks, [name[-10:] for name in hosts["hostname"].iloc[:: ticks.step]])
    axes.set(title=f"{label}: {used_cpus.sum():,g} CPUs in use, by host", ylim=(0, None))


def _draw_queue(axes: Axes, counts: pd.Series[int], users: pd.Index[str], colour: str) -> None:
    positions = range(len(users))
    axes.bar(positions, counts.reindex(users, fill_value=0), color=colour)
    axes.set_xticks(positions, [name[:10] for name in users], rotation=45 if len(users) > 6 else 0)
    axes.locator_params(axis="y", integer=True, nbins=4)
    axes.set_title(f"{counts.sum():,} waiting, by user")
