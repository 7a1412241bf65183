"""The overview chart, with one line for each result in each panel."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from hpcnb.display.theme import create_figure
from hpcnb.sim.metrics import select_user_rows
from hpcnb.sim.result_data import ResultData
from hpcnb.sim.views.figures import attach_png_repr, get_result_colour, select_time_unit

LINE_STYLES = ("-", "--", ":", "-.")  # so that identical lines remain distinguishable
MAX_POINTS = 250


class _ChartData(NamedTuple):
    """One result's values for the line panels and for the histogram panels."""

    time_series: dict[str, pd.Series[float]]
    distributions: dict[str, np.ndarray]


def plot_overview(results: Mapping[str, ResultData], user: str | None = None) -> Figure:
    """Plot load, waits and slowdown and, if any job requests memory, fairness and starvation."""
    unit_name, unit_ms = select_time_unit(max(result.span_ms for result in results.values()))
    cycle_steps = {result.config.cycle_step_ms for result in results.values()}
    step_ms = cycle_steps.pop() if len(cycle_steps) == 1 else None
    wait_unit_name = "cycles" if step_ms else unit_name
    data = [
        _compute_chart_data(result, user, unit_ms, wait_unit_ms=step_ms or unit_ms)
        for result in results.values()
    ]
    max_wait = _find_maximum(data, "wait", 0) or 1

    has_memory = any(result.tasks["mem"].any() for result in results.values())
    grid_size = 3 if has_memory else 2
    with create_figure(10, 2.3 * grid_size + 0.3) as figure:
        panels = list(figure.subplots(grid_size, grid_size).flat)
        if all(result.hosts["cpus"].notna().all() for result in results.values()):
            _draw_lines(panels[0], data, "utilisation", "Utilisation (% of CPUs)", unit_name)
        else:
            _draw_lines(panels[0], data, "cpus", "CPUs in use", unit_name)
        _draw_lines(panels[1], data, "waiting", "Tasks waiting", unit_name)
        _draw_slowdown(panels[2], data)
        edges = np.linspace(0, max_wait, 30)
        _draw_histograms(panels[3], data, "wait", "Tasks by wait", wait_unit_name, edges)
        if has_memory:
            title, x_label = "Samples by share received", "running / fair memory"
            _draw_histograms(panels[4], data, "ratio", title, x_label, np.linspace(0, 1, 20))
            panels[4].set_xlim(0, 0.99)
            _draw_lines(panels[5], data, "ratio", "Median running / fair memory", unit_name)
            title = "Tasks that waited little"
            wait_edges = np.arange(20) if step_ms else np.linspace(0, max_wait / 20, 20)
            _draw_histograms(panels[6], data, "wait", title, wait_unit_name, wait_edges)
            edges = np.linspace(0, _find_maximum(data, "starvation", 0) or 1, 101)
            title = "Samples by starvation"
            _draw_histograms(panels[7], data, "starvation", title, "GB below fair", edges)
            _draw_lines(panels[8], data, "starvation", "Median starvation (log10 GB)", unit_name)
        figure.legend(figure.axes[0].lines, list(results), loc="outside upper center", ncols=5)
    return attach_png_repr(figure)


def _compute_chart_data(
    result: ResultData, user: str | None, time_unit_ms: int, wait_unit_ms: int
) -> _ChartData:
    samples = result.sample_usage().select_user(user)
    usage = {
        name: pd.DataFrame(values, index=samples.times / time_unit_ms)
        for name, values in samples.values.items()
    }
    running_cpus = usage["cpus_running"].sum(axis=1)
    ratios = usage["fair_ratio"].where(usage["fair_ratio"] > 0)
    starved_gb = usage["starved_mem_gb"].to_numpy(float)
    time_series = {
        "cpus": running_cpus,
        "utilisation": running_cpus * 100 / result.hosts["cpus"].sum(skipna=False),
        "waiting": usage["count_waiting"].sum(axis=1),
        "ratio": ratios.median(axis=1),
        "starvation": usage["starved_mem_log10"].median(axis=1),
    }
    distributions = {
        "wait": select_user_rows(result.timeline, user)["overhead"].to_numpy() / wait_unit_ms,
        "slowdown": select_user_rows(result.jobs(), user)["bounded_slowdown"].to_numpy(float),
        "ratio": ratios.to_numpy(float)[ratios.notna().to_numpy(bool)],
        "starvation": starved_gb[starved_gb > 0],
    }
    return _ChartData(time_series, distributions)


def _find_maximum(data: Sequence[_ChartData], key: str, lower_bound: float) -> float:
    return max(float(item.distributions[key].max(initial=lower_bound)) for item in data)


def _get_line_style(result_index: int) -> dict[str, Any]:
    return {
        "color": get_result_colour(result_index),
        "linestyle": LINE_STYLES[result_index % len(LINE_STYLES)],
        "linewidth": 1.2,
    }


def _draw_lines(axes: Axes, data: Sequence[_ChartData], key: str, title: str, x_label: str) -> None:
    for index, item in enumerate(data):
        series = item.time_series[key]
        block_size = len(series) // MAX_POINTS + 1  # a long series is downsampled to block means
        means = series.rolling(block_size, min_periods=1, center=True, step=block_size).mean()
        axes.plot(means.index, means.to_numpy(), **_get_line_style(index))
    axes.set(title=title, xlabel=x_label)


def _draw_histograms(
    axes: Axes, data: Sequence[_ChartData], key: str, title: str, x_label: str, edges: np.ndarray
) -> None:
    for index, item in enumerate(data):
        counts, _ = np.histogram(item.distributions[key], edges)
        axes.stairs(counts, edges, **_get_line_style(index))
    axes.set(title=title, xlabel=x_label)


def _draw_slowdown(axes: Axes, data: Sequence[_ChartData]) -> None:
    edges = np.geomspace(1, _find_maximum(data, "slowdown", 10), 30)
    _draw_histograms(axes, data, "slowdown", "Jobs by bounded slowdown", "slowdown", edges)
    axes.set_xscale("log")
    # Scientific notation requires mathtext, which is disabled so that labels are not parsed.
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(which="minor", labelbottom=False)
