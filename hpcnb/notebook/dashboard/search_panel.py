"""The card of each search: its best value so far, and a chart of its trials' values."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape

import numpy as np

from hpcnb.api import SearchProgress
from hpcnb.display import markup, theme

_WIDTH, _HEIGHT = 520, 130
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 8, 8, 22
_MAX_POINTS = 1000
_MAX_SEARCHES = 6
_LOGARITHMIC_RATIO = 50  # of the largest value to the smallest
_STATUS_LABELS = {"COMPLETE": "complete", "PRUNED": "pruned", "FAIL": "unsuccessful"}

type _Point = tuple[int, float]  # a trial's number and value


def render_searches(searches: Sequence[SearchProgress]) -> str:
    """Render nothing if there is no search."""
    html = "".join(map(_render_search, searches[:_MAX_SEARCHES]))
    if (hidden_count := len(searches) - _MAX_SEARCHES) > 0:
        html += markup.render_muted(f"and {hidden_count:,} more")
    return html


def _find_improvements(points: Sequence[_Point], direction: str) -> Iterator[_Point]:
    sign, best_value = 1 if direction == "minimize" else -1, None
    for number, value in points:
        if best_value is None or sign * value < sign * best_value:
            yield number, (best_value := value)


def _render_search(progress: SearchProgress) -> str:
    search, trials = progress.search, progress.trials
    points = [
        (number, trial.result.value)
        for number, trial in enumerate(trials)
        if trial.status == "COMPLETE" and trial.result.value is not None
    ]
    improvements = list(_find_improvements(points, search.direction))
    counts = Counter[str](trial.status for trial in trials)
    count_texts = [f"{counts[key]:,} {text}" for key, text in _STATUS_LABELS.items() if counts[key]]
    subtitle = ", ".join([markup.format_count(progress.trial_count, "trial"), *count_texts])
    extreme = "lowest" if search.direction == "minimize" else "highest"
    label = f"best so far: the {extreme} {search.metric or 'value'}"
    html = f"<div><b>{escape(search.name)}</b> {markup.render_muted(subtitle)}</div>"
    if improvements:
        best_trial = trials[improvements[-1][0]]
        parameters = ", ".join(
            f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in best_trial.parameters.items()
        )
        html += markup.render_tiles([(f"{improvements[-1][1]:.6g}", label)])
        text = escape(markup.shorten_text(f"{best_trial.run}: {parameters}", 300))
        html += f'<div class="hpcnb-code" style="overflow-wrap:anywhere">{text}</div>'
    else:
        html += markup.render_muted("no trial is complete yet")
    chart = markup.render_svg_image(
        "Each complete trial's value, and the best so far",
        _render_chart(points, improvements, progress.trial_count),
    )
    style = "display:inline-block;vertical-align:top;max-width:100%"
    return (
        f'<div><div style="{style};width:380px;margin-right:24px">{html}</div>'
        f'<div style="{style}">{chart}</div></div>'
    )


def _render_chart(points: list[_Point], improvements: list[_Point], trial_count: int) -> str:
    if not (points := [point for point in points if math.isfinite(point[1])]):
        return ""
    low, high = min(value for _, value in points), max(value for _, value in points)
    is_logarithmic = low > 0 and high > low * _LOGARITHMIC_RATIO
    scale = math.log if is_logarithmic else float

    def locate_point(number: int, value: float) -> tuple[str, str]:
        x = np.interp(number, (0, max(trial_count - 1, 1)), (_LEFT + 6, _WIDTH - _RIGHT))
        value = min(max(value, low), high)
        y = np.interp(scale(value), (scale(low), scale(high)), (_HEIGHT - _BOTTOM - 5, _TOP))
        return f"{x:.1f}", f"{y:.1f}"

    corners = [locate_point(*point) for point in improvements]
    path = "M{},{}".format(*corners[0]) + "".join(f"H{x}V{y}" for x, y in corners[1:])
    path += f"H{locate_point(*points[-1])[0]}"
    shown_points = points[:: math.ceil(len(points) / _MAX_POINTS)]
    circles = "".join(
        '<circle cx="{}" cy="{}" r="2.5"/>'.format(*locate_point(*point)) for point in shown_points
    )
    axis_y, label_y = _HEIGHT - _BOTTOM, _HEIGHT - 6
    labels = [
        (_LEFT - 6, axis_y - 1, "end", f"{low:.4g}"),
        (_LEFT - 6, _TOP + 4, "end", f"{high:.4g}" if high > low else ""),
        (_LEFT - 6, axis_y // 2 + 6, "end", "log scale" if is_logarithmic else ""),
        (_LEFT + 2, label_y, "start", "trial 0"),
        (_WIDTH - 2, label_y, "end", f"{trial_count - 1:,}"),
    ]
    texts = "".join(
        f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'
        for x, y, anchor, text in labels
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}">'
        f'<path d="M{_LEFT},0V{axis_y}H{_WIDTH}" fill="none" stroke="{theme.INK}"/>'
        f'<g fill="{theme.SKY}" opacity="0.8">{circles}</g>'
        f'<path d="{path}" fill="none" stroke="{theme.ORANGE}" stroke-width="2"/>'
        f'<g fill="{theme.INK}" font-family="sans-serif" font-size="11">{texts}</g></svg>'
    )
