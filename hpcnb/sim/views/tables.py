"""Score cards as HTML."""

from html import escape

import numpy as np
import pandas as pd

from hpcnb.display import markup
from hpcnb.display.theme import GREEN, RED
from hpcnb.sim.comparison import CHANGE_TOLERANCE, compute_changes, compute_improvements
from hpcnb.sim.metrics import get_metric_direction
from hpcnb.sim.result_data import ResultData, format_summary

DURATION_METRIC_PREFIXES = ("scheduling_latency", "total_sim_time", "flow_time")
DIRECTION_LABELS = {1: "higher", -1: "lower", 0: ""}
KEY_METRIC_LABELS = {
    "scheduling_latency_mean": "mean wait",
    "bounded_slowdown_mean": "mean slowdown",
    "utilisation": "utilisation",
}


def render_scorecards(scorecards: pd.DataFrame) -> str:
    """Render a table that compares each column with the first. All-zero rows are omitted."""
    changes, improvements = compute_changes(scorecards), compute_improvements(scorecards)
    header = [("", "left"), ("better", "left")]
    for label in scorecards:
        header += [(escape(str(label)), "right"), ("", "left")]
    rows = [markup.render_row(header, "th")]
    for metric in scorecards.index[scorecards.fillna(0).ne(0).any(axis=1)]:
        direction = markup.render_muted(DIRECTION_LABELS[get_metric_direction(metric)])
        cells = [(metric, "left"), (direction, "left")]
        for label in scorecards:
            change = ""
            if label in changes:
                change = _render_change(changes[label][metric], improvements[label][metric])
            cells += [(_format_value(metric, scorecards[label][metric]), "right"), (change, "left")]
        rows.append(markup.render_row(cells))
    return markup.render_table(rows)


def render_key_metrics(scorecards: pd.DataFrame) -> str:
    """Render a tile for each key metric, with its values in the first and the last result."""
    first_label, last_label = scorecards.columns[[0, -1]]
    caption_suffix = "" if len(scorecards.columns) == 2 else f", {first_label} → {last_label}"
    tiles = []
    for metric, caption in KEY_METRIC_LABELS.items():
        first_value = _format_value(metric, scorecards[first_label][metric])
        last_value = _format_value(metric, scorecards[last_label][metric])
        tiles.append((f"{first_value} → {last_value}", caption + caption_suffix))
    return markup.render_tiles(tiles)


def render_summary(result: ResultData) -> str:
    """Render one result's summary line and score card."""
    table = render_scorecards(result.scorecard().to_frame())
    return f"<p>{escape(format_summary(result))}</p>{table}"


def _format_value(metric: str, value: float) -> str:
    if np.isnan(value):
        return "\N{EN DASH}"
    if metric.startswith(DURATION_METRIC_PREFIXES):
        return markup.format_duration(value / 1000)
    if metric == "utilisation":
        return f"{value:.1%}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _render_change(change: float, improvement: float) -> str:
    # The negated comparisons are also true for NaN.
    if not abs(change) > CHANGE_TOLERANCE:
        return ""
    precision = 1 if abs(change) >= 0.001 else 2
    percentage = f"{change:+,.{precision}%}" if np.isfinite(change) else ""
    if not abs(improvement) > CHANGE_TOLERANCE:
        return percentage
    label, colour = ("better", GREEN) if improvement > 0 else ("worse", RED)
    return f'<span style="color:{colour}">{percentage} <b>{label}</b></span>'
