"""Charts of a job's usage over time, stacked by node."""

import math
import textwrap
from collections.abc import Mapping
from contextlib import ExitStack

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from hpcnb.display import theme
from hpcnb.recorder.diagnostics import TelemetryError
from hpcnb.telemetry.job_data import JobData
from hpcnb.telemetry.series import Timeline, get_time_range, list_measures
from hpcnb.telemetry.streams import FloatArray
from hpcnb.telemetry.views.labels import (
    MAX_TIME_STEPS,
    MISSING_DATA_STYLE,
    PANELS,
    build_host_labels,
    format_panel_title,
    select_time_unit,
)

_NODE_COLORS = [color for color in theme.PALETTE if color != theme.RED]  # red marks missing data


def _compute_booked_total(job: JobData, measure: str) -> float:
    """Return the whole job's request in the unit of `measure`, or 0 if there is none."""
    segment = next(segment for segment in reversed(job.segments) if segment.nodes)
    if measure == "gpu_pct_sum":
        return 100 * sum(
            float(stream["gpu_count"].max())
            for stream in segment.streams
            if stream.latest_event and not stream.latest_event.gpu_is_node_scoped
        )
    if measure == "cpu_pct_sum":
        node_values = [100.0 * node.cpus for node in segment.nodes]
    elif measure == "mem_bytes":
        node_values = [node.booked_node_bytes for node in segment.nodes]
    else:
        return 0
    # The request includes the nodes that did not report.
    node_count: int = segment.merge_summaries()["num_nodes_allocated"] or len(segment.nodes)
    return float(np.mean(node_values)) * node_count


def _select_node_colors(node_count: int) -> list[str]:
    if node_count <= len(_NODE_COLORS):
        return _NODE_COLORS[:node_count]
    gradient = matplotlib.colormaps["viridis"](np.linspace(0.15, 0.95, node_count))
    return [matplotlib.colors.to_hex(color) for color in gradient]


def _repeat_last_value(values: FloatArray) -> FloatArray:
    """Extend per-step values to one per edge, which matplotlib's step plots require."""
    return np.concatenate([values, values[..., -1:]], axis=-1)


def _draw_panels(job: JobData, panels: Mapping[str, Axes], unit_seconds: int) -> list[Artist]:
    """Draw one job on the axes of each measure, and return the handles of the legend."""
    hosts = [host for host in job.hosts if host in job.series_by_host]
    node_series = [job.series_by_host[host] for host in hosts]
    colors = _select_node_colors(len(hosts))
    timeline = Timeline(node_series)
    start, end = get_time_range(node_series)
    is_downsampled = len(timeline.breakpoints) > MAX_TIME_STEPS
    edges = np.linspace(start, end, MAX_TIME_STEPS + 1) if is_downsampled else timeline.breakpoints
    x_values = (edges - start) / unit_seconds
    node_means = [series.compute_means(edges, panels) for series in node_series]
    reporting_counts = np.sum([means["observed_seconds"] > 0 for means in node_means], axis=0)
    is_incomplete = reporting_counts < (job.summary["num_nodes_allocated"] or len(hosts))
    incomplete_ranges = np.flatnonzero(np.diff(np.r_[0, is_incomplete, 0])).reshape(-1, 2)
    for measure, axes in panels.items():
        # Each step shows every node at the time of the step's peak, so that the stacked values
        # were simultaneous, and averaging hides no peak.
        peak_times, divisor = timeline.find_peak_times(measure, edges), PANELS[measure].divisor
        values = [series.get_values_at(measure, peak_times) for series in node_series]
        layers = _repeat_last_value(np.nan_to_num(values) / divisor)
        axes.stackplot(x_values, layers, colors=colors, step="post", linewidth=0)
        if is_downsampled:
            measure_means = np.array([means[measure] for means in node_means])
            mean = np.nansum(measure_means, axis=0) / divisor
            mean[np.isnan(measure_means).all(axis=0)] = np.nan
            y_values = _repeat_last_value(mean)
            axes.step(x_values, y_values, where="post", color=theme.INK, linewidth=0.7)
        if booked_total := _compute_booked_total(job, measure) / divisor:
            axes.axhline(booked_total, color=theme.INK, linestyle="--", linewidth=1)
        for left, right in x_values[incomplete_ranges]:
            if right - left > x_values[-1] / 200:
                axes.axvspan(left, right, **MISSING_DATA_STYLE)
        axes.set_title(format_panel_title(job, measure))
    colors_by_host = dict(zip(hosts, colors, strict=True))
    return _build_legend_handles(job, colors_by_host, is_downsampled, bool(is_incomplete.any()))


def _build_legend_handles(
    job: JobData, colors_by_host: dict[str, str], is_downsampled: bool, has_missing_data: bool
) -> list[Artist]:
    labels, hosts = build_host_labels(job), list(colors_by_host)
    if len(hosts) > len(_NODE_COLORS):  # the colors are a gradient, so its two ends suffice
        hosts = [hosts[0], hosts[-1]]
        labels[hosts[-1]] = f"… {labels[hosts[-1]]}"
    handles: list[Artist] = [
        Patch(color=colors_by_host[host], label=labels[host]) for host in hosts
    ]
    handles.append(Line2D([], [], color=theme.INK, linestyle="--", label="booked"))
    if is_downsampled:
        handles.append(Line2D([], [], color=theme.INK, linewidth=0.7, label="mean (bands: peak)"))
    if has_missing_data:
        absent_labels = [labels[host] for host in job.hosts if host not in colors_by_host]
        label = ", ".join(absent_labels) if 0 < len(absent_labels) < 3 else "a node absent"
        handles.append(Patch(label=label, **MISSING_DATA_STYLE))
    return handles


def _draw_header(axes: Axes, title: str, job: JobData, max_line_length: int) -> None:
    axes.axis("off")
    if not title:
        return
    axes.text(0, 1, title, weight="bold", size=11, va="top", in_layout=False)
    lines = [textwrap.shorten(text, max_line_length, placeholder=" …") for text in job.warnings[:2]]
    axes.annotate(
        "\n".join(lines),
        (0, 1),
        xytext=(0, -14),
        textcoords="offset points",
        color=theme.RED,
        weight="bold",
        size=8,
        va="top",
        in_layout=False,
    )


def _draw_legend(axes: Axes, handles: list[Artist], column_count: int) -> None:
    legend = axes.legend(
        handles=handles,
        loc="lower left",
        ncols=column_count,
        borderaxespad=0,
        borderpad=0,
        fontsize=8,
        columnspacing=1,
    )
    legend.set_in_layout(False)


def _draw_jobs(titled_jobs: list[tuple[str, JobData]]) -> Figure:
    """Draw the panels of one job in two columns, or those of several in one column each."""
    series_by_job = [list(job.series_by_host.values()) for _, job in titled_jobs]
    available_measures = list_measures(series for group in series_by_job for series in group)
    measures = [measure for measure in available_measures if measure in PANELS]
    time_ranges = [get_time_range(group) for group in series_by_job if group]
    max_duration = max((end - start for start, end in time_ranges), default=1)
    unit_name, unit_seconds = select_time_unit(max_duration)
    job_count = len(titled_jobs)
    if job_count == 1:
        columns_per_job, legend_columns = 2, 5
        header_height = 0.9 if titled_jobs[0][0] else 0.15
    else:
        columns_per_job, legend_columns, header_height = 1, 2, 1.5
    row_count = math.ceil(len(measures) / columns_per_job)
    width, height = max(9, 4.5 * job_count), 0.4 + 1.45 * (row_count + header_height * 0.7)
    with theme.create_figure(width, height) as figure:
        height_ratios = [header_height] + [1] * row_count
        grid = figure.add_gridspec(
            row_count + 1, columns_per_job * job_count, height_ratios=height_ratios
        )
        shared_axes: dict[str, Axes] = {}
        for job_index, (title, job) in enumerate(titled_jobs):
            first_column = job_index * columns_per_job
            header = figure.add_subplot(grid[0, first_column : first_column + columns_per_job])
            _draw_header(header, title, job, max_line_length=58 * columns_per_job)
            panels = {}
            for index, measure in enumerate(measures):
                row, column = divmod(index, columns_per_job)
                cell = grid[1 + row, first_column + column]
                axes = panels[measure] = figure.add_subplot(cell, sharey=shared_axes.get(measure))
                shared_axes.setdefault(measure, axes)
                axes.set_xlim(0, max_duration / unit_seconds)
                if index >= len(measures) - columns_per_job:
                    axes.set_xlabel(f"{unit_name} from the start")
                if PANELS[measure].divisor == 1:
                    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
            if job.series_by_host:
                _draw_legend(header, _draw_panels(job, panels, unit_seconds), legend_columns)
        for measure, axes in shared_axes.items():
            min_upper_limit = 10 if PANELS[measure].divisor == 1 else 0
            axes.set_ylim(0, max(axes.get_ylim()[1], min_upper_limit))
    return figure


def compare(*jobs: JobData | Mapping[str, JobData]) -> Figure:
    """Draw jobs from `load` or `load_run` side by side, on the same scales.

    Call it as `compare(a, b)`, or with titles as `compare({"old": a, "new": b})`.
    """
    titled_jobs: list[tuple[str, JobData]] = []
    for argument in jobs:
        if isinstance(argument, Mapping):
            titled_jobs += argument.items()
        elif isinstance(argument, JobData):
            titled_jobs.append((f"Job {argument.name}", argument))
        else:
            raise TelemetryError(
                f"compare() takes jobs from load() or load_run(), not {argument!r}"
            )
    if not titled_jobs:
        raise TelemetryError("compare() requires at least one job")
    with ExitStack() as locks:
        for _, job in titled_jobs:
            locks.enter_context(job.lock)
        return _draw_jobs(titled_jobs)


def draw_untitled_chart(job: JobData) -> Figure:
    """Draw a job's chart without its name and warnings, for a view that shows them itself."""
    with job.lock:
        return _draw_jobs([("", job)])
