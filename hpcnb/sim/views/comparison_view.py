"""The widget that compares simulations."""

from collections.abc import Iterable, Mapping
from typing import Any

import ipywidgets
import pandas as pd

from hpcnb.display import markup
from hpcnb.display.theme import render_png
from hpcnb.display.view import View
from hpcnb.sim import comparison
from hpcnb.sim.errors import SimulationError
from hpcnb.sim.result_data import ResultData
from hpcnb.sim.views.charts import plot_overview
from hpcnb.sim.views.figures import select_time_unit
from hpcnb.sim.views.snapshot_chart import plot_snapshots
from hpcnb.sim.views.tables import render_key_metrics, render_scorecards

ALL_USERS = ""  # a user's name cannot be empty


class Comparison(View):
    """A widget that compares simulations with the first one.

    scorecards: one row per metric and one column per result.
    differences: a message for each input that differs from the first result's.
    user, time: the widgets of the user filter and the time slider.
    """

    def __init__(self, results: Mapping[str, ResultData]) -> None:
        self.results = results
        self.differences = comparison.describe_input_differences(results)
        self.scorecards = pd.DataFrame()
        user_options = [(user, user) for user in _list_users(results.values())]
        self.user = ipywidgets.Dropdown(
            options=[("all users", ALL_USERS), *user_options], description="User"
        )
        span_ms = max(1, *(result.span_ms for result in results.values()))
        unit_name, self._unit_ms = select_time_unit(span_ms)
        start_times = next(iter(results.values())).timeline["start_time_ms"]
        self.time = ipywidgets.FloatSlider(
            value=start_times.median() / self._unit_ms if len(start_times) else 0,
            max=span_ms / self._unit_ms,
            step=span_ms / self._unit_ms / 1000,
            description=unit_name.capitalize(),
            continuous_update=False,
            layout={"width": "90%", "max_width": "1000px"},
        )
        self._table = ipywidgets.HTML(layout={"overflow": "auto"})
        self._overview_image, self._snapshot_image = _create_image(), _create_image()
        tabs = ipywidgets.Tab(
            [
                self._table,
                ipywidgets.VBox([self._overview_image]),
                ipywidgets.VBox([self.time, self._snapshot_image]),
            ],
            titles=("Score cards", "Plots", "Hosts and queue"),
        )
        self._header = ipywidgets.HTML()
        super().__init__([self._header, self.user, tabs])
        self._update_all_tabs()
        self.user.observe(self._update_all_tabs, "value")
        self.time.observe(self._update_snapshot, "value")

    @property
    def improvements(self) -> pd.DataFrame:
        """Each result's change relative to the first, as a fraction that is positive if better."""
        return comparison.compute_improvements(self.scorecards)

    def render_static_html(self) -> str:
        """Return the header, the overview chart and the score cards as HTML."""
        image = markup.render_image("The results plotted together", self._overview_image.value)
        return f"{self._header.value}{image}{self._table.value}"

    def __repr__(self) -> str:
        table = self.scorecards.to_string(float_format="{:.6g}".format)
        return "\n".join([*self.differences, table])

    def _render_header(self, user: str | None) -> str:
        baseline_label, *other_labels = self.results
        subtitle = f"the jobs of {user}" if user else "all users' jobs"
        html = markup.render_heading(
            f"{', '.join(other_labels)} against {baseline_label}", subtitle
        )
        html += render_key_metrics(self.scorecards)
        if self.differences:
            detail = (
                f"{' '.join(self.differences)} The scores reflect that, not only the scheduler."
            )
            html += markup.render_notice("The inputs differ.", detail)
        return html

    def _update_all_tabs(self, _change: Any = None) -> None:
        user = self.user.value or None
        self.scorecards = comparison.build_scorecards(self.results, user)
        self._header.value = self._render_header(user)
        self._table.value = render_scorecards(self.scorecards)
        self._overview_image.value = render_png(plot_overview(self.results, user))
        self._update_snapshot()
        self.update_static_copy()

    def _update_snapshot(self, _change: Any = None) -> None:
        time_ms, user = self.time.value * self._unit_ms, self.user.value or None
        self._snapshot_image.value = render_png(plot_snapshots(self.results, time_ms, user))


def _create_image() -> Any:
    return ipywidgets.Image(format="png", layout={"width": "100%", "max_width": "1000px"})


def _list_users(results: Iterable[ResultData]) -> list[str]:
    frames = [frame for result in results for frame in (result.tasks, result.unfinished)]
    return sorted({str(user) for frame in frames for user in frame["user"].unique()})


def compare(results: Mapping[Any, ResultData]) -> Comparison:
    """Compare two or more `sim.Result`s, passed as {"label": result, ...}, with the first.

    The widget shows their score cards with each change marked better or worse, their overlaid
    plots, and their hosts and queues at any time, for all users or one. Its `scorecards` and
    `improvements` are frames.
    """
    results_by_label = {}
    if isinstance(results, Mapping):
        results_by_label = {str(label): result for label, result in results.items()}
    are_results = all(isinstance(result, ResultData) for result in results_by_label.values())
    if len(results_by_label) < 2 or not are_results:
        raise SimulationError(
            'compare takes two or more results of sim.simulate, as {"before": one, "after": other}'
        )
    return Comparison(results_by_label)
