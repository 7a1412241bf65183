"""The dashboard of an experiment, or of a task server's job."""

import os
import threading
from datetime import datetime

import ipywidgets
import numpy as np
import pandas as pd

from hpcnb.api import DestDir, RunStatus, Where
from hpcnb.display import markup
from hpcnb.display.poller import subscribe_view
from hpcnb.display.view import View, create_box, set_visible
from hpcnb.errors import Error
from hpcnb.notebook.dashboard import run_map
from hpcnb.notebook.dashboard.actions import ActionControls, create_button
from hpcnb.notebook.dashboard.bars import format_state_counts
from hpcnb.notebook.dashboard.failure_causes import FailureGrouper
from hpcnb.notebook.dashboard.inspector import Inspector
from hpcnb.notebook.dashboard.log_progress import ProgressParser
from hpcnb.notebook.dashboard.selection import ALL_RUNS, RunSelector
from hpcnb.notebook.dashboard.sources import DataSource, create_data_source
from hpcnb.notebook.dashboard.states import (
    FAILURE_STATES,
    PROBLEM_STATES,
    SUCCESS_STATES,
    IntArray,
)
from hpcnb.notebook.dashboard.summary import CARD_NAMES, Summary
lazy from hpcnb.tasks import Server

REFRESH_SECONDS = 1.0
# ipywidgets reports no clicks inside HTML, so this handler writes the target's `data-pick` to a
# hidden text box. The timestamp makes a repeated click a change of value.
CLICK_HANDLER = """
const item = event.target.closest('[data-pick]');
if (!item || event.button) return;
const {pick, columns, lines} = item.dataset, area = item.getBoundingClientRect();
const x = Math.floor(columns * (event.clientX - area.left) / area.width);
const y = Math.floor(lines * (event.clientY - area.top) / area.height);
const input = this.closest('.hpcnb').querySelector('.hpcnb-pick input');
input.value = (columns ? `${pick} ${y} ${x}` : pick) + ` ${Date.now()}`;
input.dispatchEvent(new Event('input', {bubbles: true}));
""".replace("\n", "")


class Progress(View):
    """The widget that `hpcnb.progress` returns. `selected` has the status of the selected runs."""

    def __init__(self, source: DataSource, progress_parser: ProgressParser) -> None:
        self.source = source
        self._progress_parser = progress_parser
        self._source_version = source.read_version()
        self.snapshot = source.read_snapshot(advance=False)
        self._lock = threading.RLock()  # the poller's thread and the controls both render
        self._failure_grouper = FailureGrouper(source)
        self._pinned_row: int | None = None  # the run that the user chose to inspect
        self._inspected_row: int | None = None
        self._read_error = ""
        self._stop_reason = ""
        super().__init__(self._create_children())
        self._update_widgets()
        self.click_input.observe(
            lambda change: self._handle_click(*change.new.split()[:-1]), "value"
        )
        self.inspector.tabs.observe(lambda _: self._update_selection(), "selected_index")
        self.actions.settings_input.observe(lambda _: self._update_selection(), "value")
        self._subscribe_to_poller()

    def _create_children(self) -> list[ipywidgets.Widget]:
        self.header, self.overview = ipywidgets.HTML(), ipywidgets.HTML()
        self.cards = {name: ipywidgets.HTML().add_class(f"hpcnb-{name}") for name in CARD_NAMES}
        self.selector = RunSelector(self.source.item_noun, self._handle_selection_change)
        self.actions = ActionControls(self.source, self._handle_action_end)
        self.inspector = Inspector(self.source, self._progress_parser)
        self.click_input = ipywidgets.Text().add_class("hpcnb-pick")
        self._count_label = ipywidgets.HTML(layout={"flex": "1 1 auto", "padding": "0 6px"})
        navigation = [
            create_button("←", lambda: self._move_inspector(-1), tooltip="Previous in selection"),
            create_button("→", lambda: self._move_inspector(1), tooltip="Next in selection"),
            self.inspector.heading,
        ]
        self._inspector_box = ipywidgets.VBox(
            [create_box(navigation, "controls"), self.inspector.tabs]
        )
        toolbar = [
            self.selector.group_dropdown,
            self.selector.pattern_input,
            self._count_label,
            create_box(self.actions.widgets, "controls"),
        ]
        return [
            ipywidgets.VBox([self.header, self.overview]),
            create_box(list(self.cards.values()), "cards"),
            create_box(toolbar, "controls"),
            self.actions.dialog,
            self._inspector_box,
            self.click_input,
        ]

    def _subscribe_to_poller(self) -> None:
        self._stop_reason = ""
        source_key = " ".join(self.source.directories)
        self._poller = subscribe_view(source_key, self, REFRESH_SECONDS, self._expects_changes)

    @property
    def selected(self) -> pd.DataFrame:
        """The status of the selected runs, as a frame that is valid as any function's `where`."""
        with self._lock:
            return self.snapshot.frame.iloc[self._find_selected_rows()]

    @property
    def _expects_changes(self) -> bool:
        # A task server's job starts empty, and can gain tasks without any cell being executed.
        awaits_tasks = self.source.item_noun == "task" and self.snapshot.frame.empty
        return self.snapshot.is_active or self._failure_grouper.has_unread_logs or awaits_tasks

    def refresh(self) -> bool:
        """Advance the experiment and display its state. Return whether it can still change."""
        if self.comm is None:  # the widget is closed
            return False
        try:
            version = self.source.read_version()
            if version == self._source_version and not (self._expects_changes or self._read_error):
                return False
            snapshot, read_error = self.source.read_snapshot(advance=self.snapshot.is_active), ""
            self._source_version = version
        except (Error, OSError) as error:
            snapshot, read_error = self.snapshot, str(error)
        with self._lock:
            self.snapshot, self._read_error = snapshot, read_error
            self._update_widgets()
            if read_error:
                keep_polling = any(map(os.path.exists, self.source.directories))
            else:
                keep_polling = self._expects_changes
            self.update_static_copy(at_once=not keep_polling)
        return keep_polling

    def show_stopped(self, reason: str) -> None:
        """Display that this view is no longer refreshed, with `reason`."""
        self._stop_reason = reason
        self._update_header()

    def render_static_html(self) -> str:
        """Return the heading and the panels as HTML that needs no kernel."""
        with self._lock:
            return self._render_heading() + self._summary.render_static_html()

    def __repr__(self) -> str:
        with self._lock:
            return f"{self._title}: {format_state_counts(self.snapshot.state_totals) or 'empty'}"

    @property
    def _title(self) -> str:
        return markup.shorten_text(", ".join(map(os.path.basename, self.source.directories)), 80)

    @property
    def _stale_reason(self) -> str:
        return self._read_error or self.snapshot.stale_reason

    def _render_heading(self, corner_html: str = "") -> str:
        item_noun = self.source.item_noun
        item_count = markup.format_count(len(self.snapshot.frame), item_noun)
        group_noun = "kind" if item_noun == "task" else "condition"
        group_count = markup.format_count(len(self.snapshot.condition_names), group_noun)
        html = markup.render_heading(self._title, f"{item_count} in {group_count}", corner_html)
        if self._stale_reason:
            detail = markup.shorten_text(self._stale_reason, 500)
            html += markup.render_notice("Stale: these states may be out of date.", detail)
        return html

    def _update_header(self) -> None:
        time_text = f"{datetime.fromtimestamp(self.snapshot.read_time):%H:%M:%S}"
        if self._stop_reason:
            reason_html = markup.render_muted(self._stop_reason)
            corner_html = f"<b>Stale since {time_text}:</b> {reason_html}"
        elif self._stale_reason:
            corner_html = markup.render_muted(f"read at {time_text}")
        else:
            corner_html = markup.render_liveness(self._expects_changes, time_text)
        self.header.value = self._render_heading(corner_html)

    def _update_widgets(self) -> None:
        snapshot = self.snapshot
        self._causes = self._failure_grouper.group_runs(snapshot)
        self._summary = summary = Summary(
            snapshot, self.source, self._progress_parser, self._causes, f"map{self.model_id[:8]}"
        )
        self.selector.update_options(snapshot, self._causes, summary.visible_conditions)
        self._update_header()
        self.overview.value = _make_clickable(summary.overview_html)
        for name, card in summary.cards.items():
            self.cards[name].value = _make_clickable(markup.render_card(*card))
            set_visible(self.cards[name], card.body_html)
        self._update_selection()

    def _find_selected_rows(self) -> IntArray:
        return self.selector.find_rows(self.snapshot, self._causes)

    def _update_selection(self) -> None:
        with self._lock:
            snapshot, rows = self.snapshot, self._find_selected_rows()
            self._count_label.value = markup.render_muted(f"{len(rows):,} selected")
            self.actions.update_buttons(snapshot, rows)
            row = self._pinned_row
            if row is None or row >= len(snapshot.frame):
                row = self._find_default_row(rows)
            self._inspected_row = row
            set_visible(self._inspector_box, row is not None)
            if row is not None:
                self.inspector.show_run(snapshot, row)

    def _find_default_row(self, rows: IntArray) -> int | None:
        """Return the run to inspect among `rows`, preferring states with an informative log."""
        for states in (FAILURE_STATES, [RunStatus.RUNNING], SUCCESS_STATES, PROBLEM_STATES):
            matching_rows = rows[self.snapshot.match_states(states)[rows]]
            if len(matching_rows):
                return int(matching_rows[0])
        return int(rows[0]) if len(rows) else None

    def _handle_selection_change(self) -> None:
        with self._lock:
            self._pinned_row = self._find_default_row(self._find_selected_rows())
            self._update_selection()
        self._poller.wake()  # user activity resets the polling interval

    def _move_inspector(self, direction: int) -> None:
        """Inspect the next (1) or the previous (-1) selected run, wrapping around."""
        with self._lock:
            rows, current_row = self._find_selected_rows(), self._inspected_row or 0
            if not len(rows):
                return
            if direction > 0:
                index = np.searchsorted(rows, current_row, "right")
            else:
                index = np.searchsorted(rows, current_row, "left") - 1
            self._pinned_row = int(rows[index % len(rows)])
            self._update_selection()

    def _handle_click(self, target_type: str = "", *target_fields: str) -> None:
        with self._lock:
            run_ids = self.snapshot.frame.index
            if target_type == "square":
                row = self._summary.map_layout.get_row(*map(int, target_fields))
                if row != run_map.EMPTY:
                    self.selector.select_group(ALL_RUNS, patterns=run_ids[row])
            elif target_type == "run":
                self.selector.select_group(ALL_RUNS, patterns=run_ids[int(target_fields[0])])
            elif target_type == "box":
                nodes, node_index = self._summary.graph_nodes, int(target_fields[0])
                if node_index < len(nodes):  # the graph may have changed since the click
                    conditions = ",".join(map(str, nodes[node_index].conditions))
                    self.selector.select_group(f"condition {conditions}", nodes[node_index].label)
            elif target_type:
                self.selector.select_group(f"{target_type} {target_fields[0]}")

    def _handle_action_end(self) -> None:
        self._pinned_row = self._inspected_row
        if self._stop_reason:
            self._subscribe_to_poller()
        self._update_selection()
        self._poller.wake()


def _make_clickable(html: str) -> str:
    # `mousedown`, since a refresh may replace the element before `mouseup`.
    return f'<div onmousedown="{CLICK_HANDLER}">{html}</div>' if html else ""


def progress(
    where: Where | Server,
    *,
    pattern: str | None = None,
    total: float | None = None,
    updates: float | None = None,
    generations: float | None = None,
    dest_dir: DestDir = None,
) -> Progress:
    r"""Return the dashboard, which monitors and advances an experiment without blocking the kernel.

    `where` is an experiment, any of its rows or its `dest_dir`; or a task server or its directory.
    Click a state, condition, cause or square to read those runs' logs, or resubmit or cancel them.

    To show the progress of running runs, pass a `pattern` for their logs, such as
    `r"step (\d+) of (\d+)"`, or `r"step (\d+)"` with a `total`. Avida's logs need no pattern: pass
    the `updates` or `generations` at which a run ends.
    """
    progress_parser = ProgressParser(pattern, total, updates, generations)
    return Progress(create_data_source(where, dest_dir), progress_parser)
