"""The base class of all widgets: a live view, with a timestamped static copy."""

import re
import time
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from importlib.resources import files
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython
from IPython.display import display

from hpcnb.display.markup import render_muted

COPY_SECONDS = 10  # the minimum interval between throttled updates of a static copy
NO_MATHJAX_CLASSES = "tex2jax_ignore mathjax_ignore"  # user commands may contain `$`


@cache
def load_style_sheet() -> str:
    """Return theme.css without its comments."""
    return re.sub(r"/\*.*?\*/\n", "", (files(__package__) / "theme.css").read_text("utf-8"))


def create_box(children: Sequence[Any], class_suffix: str) -> Any:
    """Return a horizontal box with the CSS class `hpcnb-{class_suffix}`."""
    return ipywidgets.HBox(children).add_class(f"hpcnb-{class_suffix}")


def set_visible(widget: Any, visible: object) -> None:
    """Show `widget` if `visible` is true, and hide it otherwise."""
    widget.layout.display = None if visible else "none"


def is_in_kernel() -> bool:
    """Return whether this process is a Jupyter kernel."""
    return hasattr(get_ipython(), "kernel")


class View(ipywidgets.VBox):  # type: ignore[misc]
    """A widget that also outputs a static HTML copy, for readers who have no kernel.

    JupyterLab prefers a disconnected widget to any other MIME type of the same output, so the copy
    is a separate output. CSS shows the widget while it has a kernel, and the copy otherwise.
    """

    def __init__(self, children: Sequence[Any]) -> None:
        style_widget = ipywidgets.HTML().add_class("hpcnb-sheet")
        super().__init__([style_widget, *children], _dom_classes=("hpcnb", "hpcnb-live"))
        self._static_copy_id = f"hpcnb-{self.model_id}"
        self._static_copy_html: str | None = None
        self._static_copy_time = 0.0
        style_widget.value = (
            f"<style>{load_style_sheet()}.{self._static_copy_id}{{display:none}}"
            f".jp-OutputArea-child:has(.{self._static_copy_id}){{display:none}}</style>"
        )

    def render_static_html(self) -> str:
        """Return the current state of the view as HTML, with user-supplied text escaped."""
        raise NotImplementedError

    def update_static_copy(self, at_once: bool = True) -> None:
        """Update the static copy, if one is displayed. Any thread may call this.

        Unless `at_once` is set, updates are throttled to one in `COPY_SECONDS`.
        """
        is_due = at_once or time.monotonic() - self._static_copy_time > COPY_SECONDS
        if self._static_copy_html is None or not is_due:
            return
        html = self.render_static_html()
        if html != self._static_copy_html:
            static_bundle = self._create_static_copy(html)
            display(static_bundle, raw=True, display_id=self._static_copy_id, update=True)

    def _create_static_copy(self, html: str) -> dict[str, str]:
        self._static_copy_html, self._static_copy_time = html, time.monotonic()
        timestamp = datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z")
        footer = render_muted(f"As of {timestamp}. Run the cell for the live view.")
        css_classes = f"hpcnb hpcnb-static {self._static_copy_id} {NO_MATHJAX_CLASSES}"
        return {
            "text/plain": repr(self),
            "text/html": f'<div class="{css_classes}">'
            f"<style>{load_style_sheet()}</style>{html}"
            f'<div style="margin-top:8px">{footer}</div></div>',
        }

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        widget_bundle = super()._repr_mimebundle_(**options)
        static_bundle = self._create_static_copy(self.render_static_html())
        if not is_in_kernel():
            self._static_copy_html = None
            return {**widget_bundle, **static_bundle}
        display(static_bundle, raw=True, display_id=self._static_copy_id)
        return {**widget_bundle, "text/plain": "", "text/html": "<span></span>"}
