"""The live view of a job's telemetry."""

import threading
from datetime import datetime

import ipywidgets

from hpcnb.display import markup, theme
from hpcnb.display.poller import subscribe_view
from hpcnb.display.view import View, set_visible
from hpcnb.errors import Error
from hpcnb.telemetry.job_data import JobData
from hpcnb.telemetry.series import list_measures
from hpcnb.telemetry.views.charts import draw_untitled_chart
from hpcnb.telemetry.views.heatmap import draw_heatmap
from hpcnb.telemetry.views.labels import PANELS
from hpcnb.telemetry.views.summary import render_job_summary

REFRESH_INTERVAL_SECONDS = 2.0  # the interval at which loggers flush
_HEATMAP_TAB_INDEX = 1


def _build_measure_options(measures: list[str]) -> tuple[tuple[str, str], ...]:
    return tuple((panel.title, name) for name, panel in PANELS.items() if name in measures)


class TelemetryView(View):
    """A job's summary, charts and advice, redrawn in the background until the job ends.

    `measure` is the dropdown that selects what the heat map shows.
    """

    def __init__(self, job: JobData) -> None:
        self.job = job
        self._lock = threading.RLock()  # both the poller and the controls redraw
        self._drawn_state: object = None
        self.text = ipywidgets.HTML()
        self.charts, self.heatmap = (
            ipywidgets.Image(format="png", layout={"max_width": "100%", "width": "990px"})
            for _ in range(2)
        )
        self.measure = ipywidgets.Dropdown(
            options=_build_measure_options(["cpu_pct_sum"]), description="Measure"
        )
        self.tabs = ipywidgets.Tab(
            [ipywidgets.VBox([self.charts]), ipywidgets.VBox([self.measure, self.heatmap])],
            titles=("Over time", "By node"),
        )
        super().__init__([self.text, self.tabs])
        job.refresh()
        self._draw_view()
        self.tabs.observe(lambda _: self._draw_heatmap(), "selected_index")
        self.measure.observe(lambda _: self._draw_heatmap(), "value")
        poller_key = f"telemetry {job.directory} {job.name}"
        subscribe_view(poller_key, self, REFRESH_INTERVAL_SECONDS, self.is_live)

    def refresh(self) -> bool:
        """Redraw if the files have changed, and return whether polling should continue."""
        if self.comm is None:  # the widget is closed
            return False
        try:
            self.job.refresh()
            if self._drawn_state != self._get_job_state():
                self._draw_view()
                self.update_static_copy(not self.is_live)
            elif self.is_live:
                self._draw_text()
        except (Error, OSError) as error:
            self.show_stopped(f"the telemetry cannot be read: {error}")
            return self.job.directory.exists()
        return self.is_live

    def show_stopped(self, reason: str) -> None:
        """Show a notice that the displayed data is no longer refreshed."""
        self._drawn_state = None
        notice = markup.render_notice("Stale:", reason)
        self.text.value = self._render_heading() + self._summary_html + notice

    def _get_job_state(self) -> object:
        # The result of `job.refresh` is insufficient: a user's call may have read the new data.
        job = self.job
        return job.running, job.nodes, [stream.offset for stream in job.streams]

    def _render_heading(self, liveness_html: str = "") -> str:
        return markup.render_heading(f"Job {self.job.name}", self._outcome, liveness_html)

    def _draw_view(self) -> None:
        job = self.job
        with self._lock:
            with job.lock:
                self.is_live = job.running
                self._drawn_state = self._get_job_state()
                has_ended = job.nodes and not self.is_live
                self._outcome = job.summary["exit_reason"] if has_ended else "running"
                self._summary_html = render_job_summary(job)
                options = _build_measure_options(list_measures(job.series_by_host.values()))
                figure = draw_untitled_chart(job)
            self.charts.value = theme.render_png(figure)
            if options != self.measure.options:
                self.measure.options = options
            self._draw_heatmap()
            self._draw_text()

    def _draw_text(self) -> None:
        liveness_html = ""
        if self.is_live:
            liveness_html = markup.render_liveness(True, f"{datetime.now():%H:%M:%S}")
        self.text.value = self._render_heading(liveness_html) + self._summary_html

    def _draw_heatmap(self) -> None:
        with self._lock:
            # For a single node it repeats the charts, so it is drawn only when its tab is open.
            is_visible = len(self.job.hosts) > 1 or self.tabs.selected_index == _HEATMAP_TAB_INDEX
            if is_visible:
                self.heatmap.value = theme.render_png(draw_heatmap(self.job, self.measure.value))
            else:
                self.heatmap.value = b""
            set_visible(self.heatmap, is_visible)

    def render_static_html(self) -> str:
        """Return the current view as HTML with embedded images."""
        images = {"Use over time": self.charts.value, "Use by node": self.heatmap.value}
        images_html = "".join(markup.render_image(name, png) for name, png in images.items() if png)
        return self._render_heading() + self._summary_html + images_html

    def __repr__(self) -> str:
        return repr(self.job)
