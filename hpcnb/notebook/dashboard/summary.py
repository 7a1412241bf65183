"""The overview and the cards of one snapshot, in their live and static forms."""

from collections.abc import Sequence
from typing import NamedTuple

from hpcnb.display import markup, theme
from hpcnb.notebook.dashboard import dependency_graph, panels, run_map, search_panel
from hpcnb.notebook.dashboard.failure_causes import FailureCause
from hpcnb.notebook.dashboard.log_progress import ProgressParser, read_running_progress
from hpcnb.notebook.dashboard.snapshot import Snapshot
from hpcnb.notebook.dashboard.sources import DataSource
from hpcnb.notebook.dashboard.throughput import estimate_throughput

_STATIC_CARD_STYLES = {
    "search": "width:100%",
    "conditions": "width:100%",
    "failures": "width:48%;padding-right:1%",
    "running": "width:48%",
    "graph": "max-width:100%",
}
CARD_NAMES = tuple(_STATIC_CARD_STYLES)


class Card(NamedTuple):
    """A titled panel, which is hidden if its body is empty."""

    title: str
    body_html: str


class Summary:
    """The rendered panels, with the layouts that translate a click into runs.

    `svg_id_prefix` must be unique in the page.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        source: DataSource,
        progress_parser: ProgressParser,
        causes: Sequence[FailureCause],
        svg_id_prefix: str,
    ) -> None:
        self._snapshot = snapshot
        self.visible_conditions = panels.select_visible_conditions(snapshot)
        self.map_layout = run_map.compute_layout(snapshot, self.visible_conditions)
        self.graph_nodes = dependency_graph.build_nodes(snapshot.condition_names, snapshot.edges)

        progress_by_row = read_running_progress(
            snapshot, source, progress_parser, panels.MAX_RUNNING_LINES
        )
        fraction_by_row = {
            row: progress.fraction for row, progress in progress_by_row.items() if progress.fraction
        }
        throughput = estimate_throughput(snapshot, fraction_by_row)
        self.overview_html = panels.render_overview(snapshot, throughput, source.item_noun)

        map_blocks = run_map.render_blocks(self.map_layout, snapshot, svg_id_prefix)
        graph_svg = dependency_graph.render_graph(self.graph_nodes, snapshot.counts)
        self.cards = {
            "search": Card("Search", search_panel.render_searches(snapshot.searches)),
            "conditions": Card(
                _format_conditions_title(source.item_noun, self.map_layout.runs_per_square),
                panels.render_conditions(snapshot, self.visible_conditions, map_blocks),
            ),
            "failures": Card("Failures by cause", panels.render_failures(snapshot, causes)),
            "running": Card("Running", panels.render_running(snapshot, progress_by_row)),
            "graph": Card("Dependencies", graph_svg),
        }

    def render_static_html(self) -> str:
        """Return the overview and the cards, with each SVG embedded as an image."""
        snapshot = self._snapshot
        map_images = [
            markup.render_svg_image("Run map", svg)
            for svg in run_map.render_blocks(self.map_layout, snapshot)
        ]
        graph_svg = dependency_graph.render_graph(self.graph_nodes, snapshot.counts, theme.INK)
        static_bodies = {
            "conditions": panels.render_conditions(snapshot, self.visible_conditions, map_images),
            "graph": markup.render_svg_image("Dependency graph", graph_svg),
        }
        html = self.overview_html
        for name, card in self.cards.items():
            if card_html := markup.render_card(card.title, static_bodies.get(name, card.body_html)):
                html += (
                    '<div style="display:inline-block;vertical-align:top;margin:12px 0 0 0;'
                    f'{_STATIC_CARD_STYLES[name]}">{card_html}</div>'
                )
        return html


def _format_conditions_title(item_noun: str, runs_per_square: int) -> str:
    subject = "Conditions" if item_noun == "run" else "Kinds of task"
    scale = f"{runs_per_square:,} {item_noun}s" if runs_per_square > 1 else item_noun
    return f"{subject}, with a square for each {scale}"
