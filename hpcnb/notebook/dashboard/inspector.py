"""The detail view of one run: its log, attempts, checkpoints and telemetry."""

import os
import time
from collections.abc import Callable
from datetime import datetime
from html import escape
from typing import Any

import ipywidgets
import pandas as pd

from hpcnb import api, telemetry
from hpcnb.display import markup, theme
from hpcnb.display.markup import render_muted, shorten_text
from hpcnb.errors import Error
from hpcnb.notebook.dashboard import bars
from hpcnb.notebook.dashboard.log_progress import ProgressParser, get_last_line, read_log_text
from hpcnb.notebook.dashboard.panels import format_rounded_duration
from hpcnb.notebook.dashboard.snapshot import Snapshot
from hpcnb.notebook.dashboard.sources import DataSource, ExperimentSource
from hpcnb.notebook.dashboard.throughput import compute_elapsed_seconds

CHART_REFRESH_SECONDS = 5
MAX_SEGMENT_LINES = 30


class Inspector:
    """A heading and tabs for one run. Only the visible tab's data is read from disk."""

    def __init__(self, source: DataSource, progress_parser: ProgressParser) -> None:
        self._source = source
        self._progress_parser = progress_parser
        self._renderers: dict[str, Callable[[Snapshot, int], str]] = {"Log": self._render_log}
        if isinstance(source, ExperimentSource):
            self._renderers |= {
                "Attempts": _render_attempts,
                "Checkpoints": _render_checkpoints,
                "Telemetry": _render_telemetry,
            }
        self.heading = ipywidgets.HTML(layout={"flex": "1 1 0"})
        titles = list(self._renderers)
        self.tabs = ipywidgets.Tab([ipywidgets.HTML() for _ in titles], titles=titles)
        self._rendered_key: object = None

    def show_run(self, snapshot: Snapshot, row: int) -> None:
        """Update the heading, and the visible tab if its content may have changed."""
        run = snapshot.frame.iloc[row]
        self.heading.value = _render_heading(run, compute_elapsed_seconds(snapshot)[row])
        tab_index = self.tabs.selected_index or 0
        title = self.tabs.titles[tab_index]
        run_version = run["state"], run["attempt"], run["segment"], str(run["ended"])
        cache_key = row, title, run_version, _get_time_key(title, run["state"], snapshot)
        if cache_key == self._rendered_key:
            return
        self._rendered_key = cache_key
        try:
            html = self._renderers[title](snapshot, row)
        except (Error, OSError) as error:
            html = render_muted(f"This tab's data cannot be read: {error}")
        self.tabs.children[tab_index].value = html

    def _render_log(self, snapshot: Snapshot, row: int) -> str:
        log_text = read_log_text(self._source.get_log_path(snapshot, row))
        if not log_text:
            return render_muted("The log is empty.")
        log_html = f'<div class="hpcnb-log hpcnb-code">{escape(log_text, quote=False)}</div>'
        text, fraction = self._progress_parser.parse_log(log_text)
        if fraction is None:
            return log_html
        bar_html = bars.render_progress_bar(fraction, 30, snapshot.get_value(row, "state"))
        return f'<div style="margin-bottom:6px">{bar_html} {render_muted(text)}</div>{log_html}'


def _get_time_key(title: str, state: str, snapshot: Snapshot) -> float:
    """Return a value that changes when a tab must be rendered again for an unchanged run."""
    if title == "Attempts":
        return 0
    if title == "Telemetry":
        return time.monotonic() // CHART_REFRESH_SECONDS if state == api.RunStatus.RUNNING else 0
    return snapshot.read_time


def _render_heading(run: pd.Series[Any], elapsed_seconds: float) -> str:
    details = []
    if elapsed_seconds:
        details.append(format_rounded_duration(elapsed_seconds))
    if run["attempt"] > 1:
        details.append(f"attempt {run['attempt']}")
    if run["segment"] > 1:
        details.append(f"segment {run['segment']}")
    if run["job_id"] and "@" not in run["job_id"]:  # a local job's id, PID.TOKEN@HOST, is internal
        details.append(f"job {run['job_id']} on {run['host']}")
    if description := run["reason"] or run["command"]:
        details.append(description)
    details_text = shorten_text("".join(f" · {detail}" for detail in details), 400)
    return (
        f'<div class="hpcnb-line" title="{escape(shorten_text(run["reason"], 1000))}">'
        f'<b style="margin:0 10px 0 6px">{escape(str(run.name))}</b> '
        f"{bars.render_swatch(run['state'])}{run['state']} {render_muted(details_text)}</div>"
    )


def _render_attempts(snapshot: Snapshot, row: int) -> str:
    if not snapshot.get_value(row, "attempt"):
        return render_muted("The run has not been submitted.")
    segments = api.attempts(snapshot.get_value(row, "dest_dir"), snapshot.frame.index[row])
    if segments.empty:
        return render_muted("The run has not started.")
    # An attempt's segments share one log, whose last line belongs to the last of them.
    segments = segments.assign(is_last=~segments["attempt"].duplicated(keep="last"))
    table_rows = []
    for segment in segments.tail(MAX_SEGMENT_LINES).to_dict("records"):
        log_path = f"{segment['path']}/{api.LOG_FILE}"
        table_rows.append(
            (
                *(segment[column] for column in ("attempt", "segment", "state", "host")),
                shorten_text(segment["reason"], 200),
                os.path.basename(segment["path"]),
                get_last_line(read_log_text(log_path)) if segment["is_last"] else "",
            )
        )
    header = ("attempt", "segment", "state", "host", "reason", "directory", "last log line")
    return markup.render_text_table(header, table_rows)


def _render_checkpoints(snapshot: Snapshot, row: int) -> str:
    checkpoints = api.list_checkpoints(snapshot.get_value(row, "path"))
    table_rows = [
        (
            checkpoint.name,
            f"{datetime.fromtimestamp(checkpoint.modification_time):%Y-%m-%d %H:%M:%S}",
            f"{checkpoint.byte_count / 1000:,.1f} kB",
        )
        for checkpoint in checkpoints.saved
    ]
    if table_rows:
        return markup.render_text_table(("checkpoint", "saved", "size"), table_rows)
    if checkpoints.can_resume:
        return render_muted("The program manages its own checkpoint files.")
    return render_muted("The run has no checkpoint. A program saves one with hpcnb.checkpoint.")


def _render_telemetry(snapshot: Snapshot, row: int) -> str:
    job = telemetry.load_run(snapshot.get_value(row, "path"))
    if not (job and job.nodes):
        return render_muted("The run has no telemetry. Submit with telemetry=True to record it.")
    summary_html = telemetry.render_job_summary(job)
    chart_png = theme.render_png(telemetry.draw_untitled_chart(job))
    return summary_html + markup.render_image("Resource usage over time", chart_png)
