"""Coloured HTML elements for states: swatches, stacked bars and progress bars."""

import math
from collections.abc import Sequence

import numpy as np

from hpcnb.api import RunStatus
from hpcnb.notebook.dashboard.states import STATE_NAMES, STATE_STYLES, IntArray

INLINE_STYLE = "display:inline-block;vertical-align:middle"
MIN_SEGMENT_FRACTION = 0.006  # so that one failure among thousands of runs is visible
PROGRESS_BAR_HEIGHT = 8


def format_state_counts(state_counts: IntArray) -> str:
    """Format the number of runs with each state code, as in "2 done, 1 failed"."""
    pairs = zip(STATE_NAMES, state_counts, strict=True)
    return ", ".join(f"{count:,} {state}" for state, count in pairs if count)


def render_swatch(state: str) -> str:
    """Render a small square in the style of `state`."""
    geometry = f"{INLINE_STYLE};width:11px;height:11px;border-radius:3px;margin:0 5px 2px 0"
    return _render_fill(state, geometry, state)


def render_stacked_bar(state_counts: IntArray, width_percent: int, height_pixels: int) -> str:
    """Render a bar with one segment for each state that has runs."""
    fractions = state_counts / max(int(state_counts.sum()), 1)
    fractions = np.where(state_counts > 0, np.maximum(fractions, MIN_SEGMENT_FRACTION), 0)
    percents = np.floor(1e4 * fractions / (fractions.sum() or 1)) / 100
    segments = [
        _render_segment(state, percent, height_pixels, f"{count:,} {state}")
        for state, count, percent in zip(STATE_NAMES, state_counts, percents, strict=True)
        if count
    ]
    return _render_bar(segments, width_percent, height_pixels)


def render_progress_bar(fraction: float, width_percent: int, state: str = RunStatus.RUNNING) -> str:
    """Render a bar of which `fraction` is filled in the style of `state`."""
    percent = math.floor(100 * fraction)
    segments = [
        _render_segment(state, percent, PROGRESS_BAR_HEIGHT, f"{percent}%"),
        _render_segment(RunStatus.WAITING, 100 - percent, PROGRESS_BAR_HEIGHT, f"{percent}%"),
    ]
    return _render_bar(segments, width_percent, PROGRESS_BAR_HEIGHT)


def _render_fill(state: str, geometry_css: str, tooltip: str) -> str:
    style = STATE_STYLES[state]
    return (
        f'<span class="hpcnb-{style.texture}" title="{tooltip}" '
        f'style="{geometry_css};background-color:{style.colour}"></span>'
    )


def _render_segment(state: str, width_percent: float, height_pixels: int, tooltip: str) -> str:
    geometry = f"float:left;width:{width_percent:g}%;height:{height_pixels}px"
    return _render_fill(state, geometry, tooltip)


def _render_bar(segments: Sequence[str], width_percent: int, height_pixels: int) -> str:
    geometry = f"{INLINE_STYLE};width:{width_percent}%;height:{height_pixels}px"
    return f'<span class="hpcnb-bar" style="{geometry}">{"".join(segments)}</span>'
