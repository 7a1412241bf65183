"""The dashboard's HTML panels. A clickable element's `data-pick` never contains user text."""

import math
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

from hpcnb.api import FUNCTION_PREFIX, RunStatus
from hpcnb.display import markup
from hpcnb.display.markup import format_count, render_muted, shorten_text
from hpcnb.notebook.dashboard import bars
from hpcnb.notebook.dashboard.bars import INLINE_STYLE
from hpcnb.notebook.dashboard.failure_causes import FailureCause, strip_command
from hpcnb.notebook.dashboard.log_progress import RunProgress
from hpcnb.notebook.dashboard.snapshot import Snapshot
from hpcnb.notebook.dashboard.states import (
    FAILURE_STATES,
    PROBLEM_STATES,
    STATE_NAMES,
    SUCCESS_STATES,
    build_state_mask,
    format_success_ratio,
)
from hpcnb.notebook.dashboard.throughput import Throughput

MAX_CONDITION_LINES = 14
MAX_CAUSE_LINES = 4
MAX_RUNNING_LINES = 5
EMPTY_LOG_TEXT = "(no output yet)"
PENDING_VALUE_TEXT = "…"


def format_rounded_duration(seconds: float) -> str:
    """Format a duration, rounding one of less than two minutes up to whole seconds."""
    return f"{math.ceil(seconds)} s" if seconds < 120 else markup.format_duration(seconds)


def _render_cell(html: str, width_percent: int, alignment: str = "left") -> str:
    style = f"{INLINE_STYLE};width:{width_percent}%;text-align:{alignment}"
    return f'<span class="hpcnb-line" style="{style}">{html} </span>'


def render_overview(snapshot: Snapshot, throughput: Throughput, item_noun: str) -> str:
    """Render the headline figures, a bar of all runs and its legend."""
    totals = snapshot.state_totals
    legend = " ".join(
        f'<span data-pick="state {state}" style="{INLINE_STYLE};margin-right:14px">'
        f"{bars.render_swatch(state)}{count:,} {state}</span>"
        for state, count in zip(STATE_NAMES, totals, strict=True)
        if count
    )
    return (
        f"{markup.render_tiles(_build_tiles(snapshot, throughput, item_noun))}"
        f'<div style="margin:10px 0 3px 0">{bars.render_stacked_bar(totals, 100, 16)}</div>'
        f"<div>{legend}</div>"
    )


def _build_tiles(
    snapshot: Snapshot, throughput: Throughput, item_noun: str
) -> list[tuple[str, str]]:
    """Return the value and the label of each headline figure."""
    run_count, done_count = len(snapshot.frame), snapshot.count_runs(SUCCESS_STATES)
    tiles = [
        (f"{100 * done_count // max(run_count, 1)}%", f"{done_count:,} of {run_count:,} done"),
        (f"{snapshot.count_runs([RunStatus.RUNNING]):,}", "running"),
    ]
    if item_noun != "task":  # tasks have no failure states
        tiles.append((f"{snapshot.count_runs(FAILURE_STATES):,}", "failed"))

    rate, time_unit = throughput.runs_per_second, "second"
    for larger_unit, factor in (("minute", 60), ("hour", 60), ("day", 24)):
        if rate < 2:
            rate, time_unit = rate * factor, larger_unit
    rate_label = f"{item_noun}s per {time_unit}"
    if not math.isnan(rate):
        tiles.append((f"{rate:,.1f}" if rate < 10 else f"{rate:,.0f}", rate_label))
    elif snapshot.is_active:
        tiles.append((PENDING_VALUE_TEXT, rate_label))

    if math.isnan(throughput.seconds):
        if snapshot.is_active:
            tiles.append((PENDING_VALUE_TEXT, "left"))
    elif snapshot.is_active:
        tiles.append((f"~{format_rounded_duration(throughput.seconds)}", "left"))
    else:
        tiles.append((format_rounded_duration(throughput.seconds), "from start to end"))
    return tiles


def select_visible_conditions(snapshot: Snapshot) -> list[int]:
    """Return the conditions that get a line: those with problems first, then running ones."""
    counts = snapshot.counts
    if len(counts) <= MAX_CONDITION_LINES:
        return list(range(len(counts)))
    has_problems = counts[:, build_state_mask(PROBLEM_STATES)].any(axis=1)
    is_running = counts[:, build_state_mask([RunStatus.RUNNING])].any(axis=1)
    conditions_by_priority = np.lexsort((~is_running, ~has_problems))
    return sorted(conditions_by_priority[: MAX_CONDITION_LINES - 1].tolist())


def render_conditions(
    snapshot: Snapshot, visible_conditions: Sequence[int], map_blocks: Sequence[str]
) -> str:
    """Render each condition's name, bar, count and block of the run map. The rest share a line."""
    names = snapshot.condition_names
    lines = [
        (f' data-pick="condition {code}"', shorten_text(names[code], 60), snapshot.counts[code])
        for code in visible_conditions
    ]
    if hidden_count := len(names) - len(visible_conditions):
        visible_totals = snapshot.counts[list(visible_conditions)].sum(axis=0)
        lines.append(("", f"{hidden_count:,} others", snapshot.state_totals - visible_totals))

    # The widths are percentages of the card.
    max_name_length = max((len(name) for _, name, _ in lines), default=0)
    max_run_count = max((counts.sum() for _, _, counts in lines), default=0)
    name_width = min(3 + round(0.8 * max_name_length), 28)
    ratio_width = 3 + round(1.5 * len(f"{max_run_count:,}"))
    bar_width = max(41 - name_width - ratio_width, 14)
    map_width = 97.5 - name_width - bar_width - ratio_width
    return "".join(
        f'<div{click_attribute} title="{escape(name)}: {bars.format_state_counts(counts)}">'
        f"{_render_cell(escape(name), name_width)}"
        f"{bars.render_stacked_bar(counts, bar_width, 11)}"
        f"{_render_cell(render_muted(format_success_ratio(counts)), ratio_width, 'right')}"
        f'<span style="{INLINE_STYLE};width:{map_width}%;margin:1px 0 1px 2%">'
        f"{map_block}</span></div>"
        for (click_attribute, name, counts), map_block in zip(lines, map_blocks, strict=True)
    )


def render_failures(snapshot: Snapshot, causes: Sequence[FailureCause]) -> str:
    """Render the first causes, and a count of the others."""
    lines = [_render_cause(snapshot, cause) for cause in causes[:MAX_CAUSE_LINES]]
    if hidden_causes := causes[MAX_CAUSE_LINES:]:
        run_count = sum(len(cause.rows) for cause in hidden_causes)
        cause_count = format_count(len(hidden_causes), "other cause")
        lines.append(render_muted(f"and {run_count:,} with {cause_count}"))
    return "".join(lines)


def _render_cause(snapshot: Snapshot, cause: FailureCause) -> str:
    conditions = np.unique(snapshot.condition_codes[cause.rows])
    if len(conditions) == 1:
        scope = shorten_text(snapshot.condition_names[conditions[0]], 30)
    else:
        scope = f"{len(conditions):,} conditions"
    reason = shorten_text(cause.reason, 300)
    if cause.has_unread_logs:
        note = "logs not read"
    elif cause.last_log_line and not _is_generic_failure(snapshot, cause.rows[0]):
        note = strip_command(reason)
    else:
        note = ""
    tooltip = escape(f"{cause.last_log_line}\n{reason}".strip())
    return (
        f'<div data-pick="cause {cause.id}" title="{tooltip}" style="margin-bottom:5px">'
        f'<div class="hpcnb-line">{bars.render_swatch(cause.state)}'
        f"<b>{len(cause.rows):,} {cause.state}</b> in {escape(scope)} {render_muted(note)}</div>"
        f'<div class="hpcnb-line hpcnb-code" style="margin-left:16px">'
        f"{escape(cause.last_log_line or reason)}</div></div>"
    )


def _is_generic_failure(snapshot: Snapshot, row: int) -> bool:
    """Return whether a shell command exited with status 1, which adds nothing to its log.

    A function's reason is its exception, which is informative whatever the exit status.
    """
    is_function = str(snapshot.get_value(row, "command")).startswith(FUNCTION_PREFIX)
    return not is_function and bool(snapshot.frame["exit_code"].iloc[[row]].eq(1).any())


def render_running(snapshot: Snapshot, progress_by_row: Mapping[int, RunProgress]) -> str:
    """Render the progress or the last log line of the first runs of `progress_by_row`."""
    lines = []
    for row, (text, fraction) in list(progress_by_row.items())[:MAX_RUNNING_LINES]:
        if fraction is None:
            log_line_html = render_muted(text or EMPTY_LOG_TEXT)
            progress_html = _render_cell(f'<span class="hpcnb-code">{log_line_html}</span>', 55)
        else:
            percent_html = _render_cell(render_muted(f"{math.floor(100 * fraction)}%"), 15, "right")
            progress_html = bars.render_progress_bar(fraction, 40) + percent_html
        run_id = escape(shorten_text(snapshot.frame.index[row], 60))
        lines.append(
            f'<div data-pick="run {row}" title="{run_id}: {escape(text)}">'
            f"{_render_cell(run_id, 44)}{progress_html}</div>"
        )
    if hidden_count := snapshot.count_runs([RunStatus.RUNNING]) - len(lines):
        lines.append(render_muted(f"and {hidden_count:,} more"))
    return "".join(lines)
