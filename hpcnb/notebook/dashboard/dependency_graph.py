"""The graph of dependencies between names, condensed and drawn from left to right."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from itertools import takewhile
from typing import NamedTuple

from hpcnb.display.markup import shorten_text
from hpcnb.notebook.dashboard.states import STATE_STYLES, IntArray, format_success_ratio

type Edge = tuple[str, str]  # the parent's name, and the child's

MAX_UNMERGED_SIBLINGS = 3  # more names with the same parents and children share one node
MAX_NODES = 24
# In pixels.
NODE_HEIGHT = 34
ROW_HEIGHT = 42
COLUMN_GAP = 36
CHARACTER_WIDTH = 7.0


class Node(NamedTuple):
    """One box of the graph, which represents one or more conditions."""

    label: str
    conditions: list[int]
    parents: frozenset[int]  # node indexes, including its own if its runs depend on each other


class _NodeBounds(NamedTuple):
    x: float
    y: float
    width: float


def build_nodes(names: Sequence[str], edges: Iterable[Edge]) -> list[Node]:
    """Return a node for each name that has an edge. Many structurally equal names share one."""
    code_by_name = {name: code for code, name in enumerate(names)}
    parents, children = defaultdict[int, set[int]](set), defaultdict[int, set[int]](set)
    for parent, child in edges:
        if parent in code_by_name and child in code_by_name:
            parents[code_by_name[child]].add(code_by_name[parent])
            children[code_by_name[parent]].add(code_by_name[child])
    connected_codes = sorted({*parents, *children})

    codes_by_neighbours = defaultdict[object, list[int]](list)
    for code in connected_codes:
        codes_by_neighbours[frozenset(parents[code]), frozenset(children[code])].append(code)
    groups = []
    for siblings in codes_by_neighbours.values():
        if len(siblings) > MAX_UNMERGED_SIBLINGS:
            groups.append(siblings)
        else:
            groups.extend([code] for code in siblings)
    groups.sort()
    if len(groups) > MAX_NODES:  # as with a separate chain for each condition
        codes_by_prefix = defaultdict[str, list[int]](list)
        for code in connected_codes:
            codes_by_prefix[names[code].partition("_")[0]].append(code)
        groups = list(codes_by_prefix.values())

    node_by_code = {code: index for index, group in enumerate(groups) for code in group}
    return [
        Node(
            _format_label([names[code] for code in group]),
            group,
            frozenset(node_by_code[parent] for code in group for parent in parents[code]),
        )
        for group in groups
    ]


def _format_label(names: list[str]) -> str:
    """Return the only name, or the common prefix of several followed by `*`."""
    if len(names) == 1:
        return names[0]
    columns = zip(*names, strict=False)
    common_columns = takewhile(lambda characters: len(set(characters)) == 1, columns)
    return "".join(characters[0] for characters in common_columns) + "*"


def _assign_columns(nodes: Sequence[Node]) -> list[list[int]]:
    """Return each column's nodes, after their parents. A cycle from merging is cut anywhere."""
    depths: dict[int, int] = {}

    def compute_depth(index: int) -> int:
        if index not in depths:
            depths[index] = -1  # terminates the recursion in a cycle
            parents = [parent for parent in sorted(nodes[index].parents) if parent < len(nodes)]
            depths[index] = 1 + max(map(compute_depth, parents), default=-1)
        return depths[index]

    for index in reversed(range(len(nodes))):
        compute_depth(index)
    columns: list[list[int]] = [[] for _ in range(max(depths.values()) + 1)]
    for index in range(len(nodes)):
        columns[depths[index]].append(index)
    return columns


def render_graph(all_nodes: Sequence[Node], counts: IntArray, colour: str = "currentColor") -> str:
    """Return an SVG element of the first `MAX_NODES` nodes. `counts` is `Snapshot.counts`."""
    nodes = all_nodes[:MAX_NODES]
    if not nodes:
        return ""
    state_counts = [counts[node.conditions].sum(axis=0) for node in nodes]
    ratios = list(map(format_success_ratio, state_counts))
    labels = [
        shorten_text(node.label, 26) + (" ↻" if index in node.parents else "")
        for index, node in enumerate(nodes)
    ]

    columns = _assign_columns(nodes)
    height, column_x = ROW_HEIGHT * max(map(len, columns)), 1.0
    bounds_by_node: dict[int, _NodeBounds] = {}
    for column in columns:
        text_length = max((len(labels[index] + ratios[index]) for index in column), default=0)
        node_width = 28 + CHARACTER_WIDTH * text_length
        column_y = (height - ROW_HEIGHT * len(column)) / 2 + 4
        for line, index in enumerate(column):
            bounds_by_node[index] = _NodeBounds(column_x, column_y + ROW_HEIGHT * line, node_width)
        column_x += node_width + COLUMN_GAP
    width = column_x - COLUMN_GAP + 1

    shapes = []
    for index, bounds in bounds_by_node.items():
        for parent in sorted(nodes[index].parents):
            if parent != index and parent in bounds_by_node:
                shapes.append(_render_arrow(bounds_by_node[parent], bounds, colour))
        shapes.append(
            f'<g data-pick="box {index}" transform="translate({bounds.x:g} {bounds.y:g})">'
            f'<rect width="{bounds.width:g}" height="{NODE_HEIGHT}" rx="6" fill="#8881" '
            f'stroke="#8886"/><text x="8" y="17">{escape(labels[index])}</text>'
            f'<text x="{bounds.width - 8:g}" y="17" text-anchor="end" opacity=".72">'
            f"{ratios[index]}</text>{_render_state_bar(state_counts[index], bounds.width - 16)}</g>"
        )
    if hidden_count := len(all_nodes) - len(nodes):
        height += 18
        shapes.append(f'<text x="1" y="{height - 4}">and {hidden_count:,} more names</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:g}" '
        f'viewBox="0 0 {width:g} {height}" style="max-width:100%;display:block" '
        f'font-size="12" font-family="system-ui,sans-serif" fill="{colour}">{"".join(shapes)}</svg>'
    )


def _render_arrow(parent: _NodeBounds, child: _NodeBounds, colour: str) -> str:
    start_x, start_y = parent.x + parent.width, parent.y + NODE_HEIGHT / 2
    end_x, end_y = child.x - 2, child.y + NODE_HEIGHT / 2
    curve = (
        f"M{start_x:g} {start_y:g}"
        f"C{start_x + 20:g} {start_y:g} {end_x - 20:g} {end_y:g} {end_x:g} {end_y:g}"
    )
    return f'<path d="{curve}m-5-4l5 4-5 4" fill="none" stroke="{colour}" opacity=".7"/>'


def _render_state_bar(state_counts: IntArray, width: float) -> str:
    segment_widths = (state_counts * width / state_counts.sum()).tolist()
    segments, x = [], 8.0
    for style, segment_width in zip(STATE_STYLES.values(), segment_widths, strict=True):
        if segment_width:
            path = f"M{x:.1f} 26h{segment_width:.1f}"
            segments.append(f'<path d="{path}" stroke="{style.colour}" stroke-width="5"/>')
            x += segment_width
    return "".join(segments)
