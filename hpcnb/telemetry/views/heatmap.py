"""A heat map of one measure, by node and time."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hpcnb.display import theme
from hpcnb.recorder.diagnostics import TelemetryError
from hpcnb.telemetry.job_data import JobData
from hpcnb.telemetry.series import get_time_range
from hpcnb.telemetry.views.labels import (
    MAX_TIME_STEPS,
    MISSING_DATA_STYLE,
    PANELS,
    build_host_labels,
    format_panel_title,
    select_time_unit,
)

_MAX_ROW_LABELS = 40


def _label_rows(axes: Axes, labels_by_host: dict[str, str]) -> None:
    """Label evenly spaced rows, and in red every row whose data is incomplete."""
    labels = list(labels_by_host.values())
    incomplete_rows = {row for row, host in enumerate(labels_by_host) if labels[row] != host}
    row_step = 1 + len(labels) // _MAX_ROW_LABELS
    rows = sorted(incomplete_rows.union(range(0, len(labels), row_step)))
    axes.set_yticks(rows, [labels[row] for row in rows])
    for row, tick_label in zip(rows, axes.get_yticklabels(), strict=True):
        if row in incomplete_rows:
            tick_label.set(color=theme.RED, weight="bold")


def draw_heatmap(job: JobData, measure: str) -> Figure:
    """Draw each node's mean of `measure` over time."""
    if measure not in PANELS:
        raise TelemetryError(f"measure must be one of {', '.join(PANELS)}; not {measure!r}")
    with job.lock, theme.create_figure(9, min(1.3 + 0.22 * len(job.hosts), 9)) as figure:
        axes = figure.add_subplot()
        if not job.series_by_host:
            axes.set_title(f"Job {job.name} has no samples")
            return figure
        start, end = get_time_range(job.series_by_host.values())
        unit_name, unit_seconds = select_time_unit(end - start)
        edges, labels = np.linspace(start, end, MAX_TIME_STEPS + 1), build_host_labels(job)
        unnamed_count = (job.summary["num_nodes_allocated"] or 0) - len(labels)
        if unnamed_count > 0:
            labels[""] = f"{unnamed_count} more (missing)"
        cells = np.full((len(labels), MAX_TIME_STEPS), np.nan)
        for row, host in enumerate(labels):
            if series := job.series_by_host.get(host):
                means = series.compute_means(edges, [measure])
                cells[row] = means[measure] / PANELS[measure].divisor
        extent = (0, (end - start) / unit_seconds, len(labels) - 0.5, -0.5)
        axes.axvspan(*extent[:2], **MISSING_DATA_STYLE)  # visible wherever there is no sample
        image = axes.imshow(
            cells, "viridis", aspect="auto", extent=extent, interpolation="nearest", vmin=0
        )
        figure.colorbar(image, ax=axes, pad=0.01)
        _label_rows(axes, labels)
        axes.grid(False)
        axes.set_xlabel(f"{unit_name} from the start")
        title = format_panel_title(job, measure)
        axes.set_title(f"{title}, mean by node; hatched where there is no sample")
    return figure
