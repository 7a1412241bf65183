"""The run map: a square for each run or, in a large experiment, for each group of runs."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from hpcnb.display.markup import shorten_text
from hpcnb.notebook.dashboard.snapshot import Snapshot
from hpcnb.notebook.dashboard.states import STATE_NAMES, STATE_STYLES, BoolArray, IntArray

MAX_SQUARES = 2000
MAX_RARE_STATE_RUNS = MAX_SQUARES // 20
MAX_TOOLTIPS = 400
MAX_WIDTH_PIXELS = 590
MAX_SQUARE_PIXELS = 18
DEFAULT_COLUMN_LIMIT = 50  # with more columns, the symbols in the squares are illegible
EMPTY = -1


class MapLayout(NamedTuple):
    """One block for each line of the conditions panel: a matrix of row numbers, or EMPTY."""

    blocks: list[IntArray]
    runs_per_square: int

    def get_row(self, block_index: int, line: int, column: int) -> int:
        """Return the row number of the run in a square, or EMPTY."""
        try:
            return int(self.blocks[block_index][max(line, 0), max(column, 0)])
        except IndexError:  # the layout has changed since the click
            return EMPTY


def compute_layout(snapshot: Snapshot, visible_conditions: Sequence[int]) -> MapLayout:
    """Return a block for each of `visible_conditions`, and one for all other conditions."""
    if snapshot.frame.empty:
        return MapLayout([], 1)
    block_by_condition = np.full(len(snapshot.condition_names), len(visible_conditions), np.int8)
    block_by_condition[list(visible_conditions)] = range(len(visible_conditions))
    block_codes = block_by_condition[snapshot.condition_codes]
    block_ends = np.bincount(block_codes).cumsum()
    row_groups = np.split(np.argsort(block_codes, kind="stable"), block_ends[:-1])
    runs_per_square = math.ceil(len(block_codes) / MAX_SQUARES)
    samples = [_sample_rows(rows, snapshot, runs_per_square) for rows in row_groups]

    # A large map is about four times as wide as it is high, in multiples of 10 columns.
    square_count = sum(map(len, samples))
    column_limit = max(DEFAULT_COLUMN_LIMIT, 10 * round(math.sqrt(4 * square_count) / 10))
    column_count = min(max(map(len, samples)), column_limit)
    blocks = []
    for rows in samples:
        padded_rows = np.pad(rows, (0, -len(rows) % column_count), constant_values=EMPTY)
        blocks.append(padded_rows.reshape(-1, column_count))
    return MapLayout(blocks, runs_per_square)


def _sample_rows(rows: IntArray, snapshot: Snapshot, runs_per_square: int) -> IntArray:
    """Return each square's first run, which preserves proportions, or one with a rare state."""
    sampled_rows = rows[::runs_per_square].copy()
    if runs_per_square > 1:
        state_codes, totals = snapshot.state_codes[rows], snapshot.state_totals
        for state_code in np.argsort(-totals):
            if 0 < totals[state_code] <= MAX_RARE_STATE_RUNS:
                indexes = np.flatnonzero(state_codes == state_code)
                sampled_rows[indexes // runs_per_square] = rows[indexes]
    return sampled_rows


def render_blocks(layout: MapLayout, snapshot: Snapshot, id_prefix: str = "") -> list[str]:
    """Return an SVG element for each block.

    With an `id_prefix` they are for the live view: clickable, and sharing pattern definitions.
    Without one, each is a self-contained image.
    """
    is_live = bool(id_prefix)
    has_tooltips = is_live and len(snapshot.frame) <= MAX_TOOLTIPS
    run_ids = snapshot.frame.index.tolist() if has_tooltips else []
    svg_elements, defined_codes = [], set[int]()
    for block_index, block in enumerate(layout.blocks):
        line_count, column_count = block.shape
        state_codes = np.where(block == EMPTY, EMPTY, snapshot.state_codes[block])
        used_codes = np.unique(state_codes[state_codes != EMPTY]).tolist()
        if is_live or column_count <= DEFAULT_COLUMN_LIMIT:
            shapes = [
                _render_pattern(code, f"{id_prefix}s{code}")
                for code in used_codes
                if code not in defined_codes
            ]
            shapes += [
                _render_squares(state_codes == code, f"url(#{id_prefix}s{code})")
                for code in used_codes
            ]
        else:  # each image would need its own patterns, for symbols that are illegible
            paths = "".join(
                _render_squares(state_codes == code, STATE_STYLES[STATE_NAMES[code]].colour)
                for code in used_codes
            )
            shapes = [f'<g stroke-width=".84" stroke-dasharray=".84 .16">{paths}</g>']
        if is_live:
            defined_codes.update(used_codes)
            tooltips = _render_tooltips(block, run_ids) if has_tooltips else ""
            shapes.append(
                f'<g data-pick="square {block_index}" data-columns="{column_count}" '
                f'data-lines="{line_count}" fill="#0000">'
                f'<rect width="{column_count}" height="{line_count}"/>{tooltips}</g>'
            )
        width = min(MAX_WIDTH_PIXELS, MAX_SQUARE_PIXELS * column_count)
        svg_elements.append(
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" '
            f'viewBox="0 0 {column_count} {line_count}" style="max-width:100%;display:block">'
            f"{''.join(shapes)}</svg>"
        )
    return svg_elements


def _render_pattern(state_code: int, pattern_id: str) -> str:
    style = STATE_STYLES[STATE_NAMES[state_code]]
    return (
        f'<pattern id="{pattern_id}" width="1" height="1" viewBox="0 0 10 10" '
        'patternUnits="userSpaceOnUse"><rect x=".8" y=".8" width="8.4" height="8.4" rx="2" '
        f'fill="{style.colour}"/><path d="{style.symbol_path}" fill="none" '
        f'stroke="{style.symbol_colour}" stroke-linecap="round" stroke-linejoin="round"/></pattern>'
    )


def _render_squares(mask: BoolArray, stroke: str) -> str:
    """Render the squares of `mask` as one path, run-length encoded to reduce its size."""
    transitions = np.diff(mask, axis=1, prepend=False, append=False)
    lines, columns = (indexes.tolist() for indexes in np.nonzero(transitions))
    commands, previous_line, previous_end = [], -1, 0
    for line, start, end in zip(lines[::2], columns[::2], columns[1::2], strict=True):
        if line == previous_line:
            commands.append(f"m{start - previous_end} 0h{end - start}")
        else:
            commands.append(f"M{start} {line}.5H{end}")
        previous_line, previous_end = line, end
    return f'<path d="{"".join(commands)}" stroke="{stroke}"/>'


def _render_tooltips(block: IntArray, run_ids: Sequence[str]) -> str:
    return "".join(
        f'<path d="M{x} {y}h1v1h-1"><title>{escape(shorten_text(run_ids[row], 40))}</title></path>'
        for y, rows in enumerate(block.tolist())
        for x, row in enumerate(rows)
        if row != EMPTY
    )
