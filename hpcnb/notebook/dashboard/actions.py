"""The controls that resubmit or cancel the selected runs."""

import shlex
import threading
from collections.abc import Callable
from typing import Any

import ipywidgets
import numpy as np

from hpcnb import api
from hpcnb.display import theme
from hpcnb.display.markup import format_count, render_notice, shorten_text
from hpcnb.display.view import create_box, set_visible
from hpcnb.errors import ChangedError, Error
from hpcnb.notebook.dashboard.snapshot import Snapshot
from hpcnb.notebook.dashboard.sources import DataSource, ExperimentSource
from hpcnb.notebook.dashboard.states import ACTIVE_STATES, IntArray


def create_button(description: str, on_click: Callable[[], object], **options: Any) -> Any:
    """Return a button that calls `on_click` with no arguments."""
    button = ipywidgets.Button(description=description, **options)
    button.on_click(lambda _: on_click())
    return button


class ActionControls:
    """The buttons and their dialog. An action runs in a thread, since a scheduler can be slow."""

    def __init__(self, source: DataSource, on_action_end: Callable[[], None]) -> None:
        self.is_busy = False
        self._source = source
        self._on_action_end = on_action_end
        self._resubmittable_rows = self._active_rows = np.array([], np.intp)
        self.settings_input = ipywidgets.Text(
            placeholder="changes: walltime=8",
            tooltip="New settings for the runs that are resubmitted",
            layout={"width": "170px"},
        )
        self.resubmit_button = create_button(
            "Resubmit",
            lambda: self._start_resubmit(self._resubmittable_rows, "refuse"),
            button_style="primary",
        )
        self.cancel_button = create_button("Cancel", self._confirm_cancel)
        self.dialog_message = ipywidgets.HTML()
        self.dialog_buttons = create_box([], "controls")
        self.dialog = ipywidgets.VBox([self.dialog_message, self.dialog_buttons])
        if isinstance(source, ExperimentSource):
            self.widgets = [self.resubmit_button, self.settings_input, self.cancel_button]
        else:
            self.widgets = [self.cancel_button]
        self._close_dialog()

    def update_buttons(self, snapshot: Snapshot, selected_rows: IntArray) -> None:
        """Label each button with the number of selected runs to which it applies."""
        resubmittable_states = api.RESUBMITTABLE_STATUSES
        if self.settings_input.value.strip():  # new settings may release a held run
            resubmittable_states |= {api.RunStatus.HELD}
        is_resubmittable = snapshot.match_states(resubmittable_states)[selected_rows]
        self._resubmittable_rows = selected_rows[is_resubmittable]
        self._active_rows = selected_rows[snapshot.match_states(ACTIVE_STATES)[selected_rows]]
        for button, verb, rows in (
            (self.resubmit_button, "Resubmit", self._resubmittable_rows),
            (self.cancel_button, "Cancel", self._active_rows),
        ):
            button.description = f"{verb} {self._format_row_count(rows)}" if len(rows) else verb
            button.disabled = self.is_busy or not len(rows)

    def _format_row_count(self, rows: IntArray) -> str:
        return format_count(len(rows), self._source.item_noun)

    def _show_dialog(self, html: str, *buttons: Any) -> None:
        previous_buttons = self.dialog_buttons.children
        self.dialog_buttons.children = buttons
        for button in previous_buttons:
            button.close()
        self.dialog_message.value = html
        set_visible(self.dialog, html)

    def _close_dialog(self) -> None:
        self._show_dialog("")

    def _confirm_cancel(self) -> None:
        rows = self._active_rows  # the confirmation applies to these, even if the selection changes
        count_text = self._format_row_count(rows)

        def start_cancel() -> None:
            self._start_action("Cancelling", rows, lambda: self._source.cancel_rows(rows))

        question = f"Cancel {count_text}?"
        self._show_dialog(
            render_notice(question, "Their dependents are cancelled too.", theme.RED),
            create_button(f"Yes, cancel {count_text}", start_cancel, button_style="danger"),
            create_button("No, keep them", self._close_dialog),
        )

    def _start_resubmit(self, rows: IntArray, on_change: str) -> None:
        def resubmit_rows() -> None:
            assert isinstance(self._source, ExperimentSource)
            settings = _parse_setting_assignments(self.settings_input.value)
            self._source.resubmit_rows(rows, {**settings, "on_change": on_change})

        self._start_action("Resubmitting", rows, resubmit_rows)

    def _start_action(self, description: str, rows: IntArray, action: Callable[[], None]) -> None:
        if self.is_busy or not len(rows):
            return
        self.is_busy = self.resubmit_button.disabled = self.cancel_button.disabled = True
        notice_text = f"{description} {self._format_row_count(rows)}…"
        self._show_dialog(render_notice(notice_text, colour=theme.SKY))
        threading.Thread(
            target=self._run_action, args=(rows, action), name="hpcnb action", daemon=True
        ).start()

    def _run_action(self, rows: IntArray, action: Callable[[], None]) -> None:
        try:
            action()
            self._close_dialog()
        except ChangedError as error:
            # The buttons replace the message's last line, which describes `on_change`.
            self._show_dialog(
                render_notice("Not resubmitted.", str(error).rpartition("\n")[0]),
                create_button("Run with the changes", lambda: self._start_resubmit(rows, "rerun")),
                create_button("Run as submitted", lambda: self._start_resubmit(rows, "keep")),
                create_button("Do not resubmit", self._close_dialog),
            )
        except Exception as error:  # a thread's traceback would be printed in an arbitrary cell
            message = shorten_text(str(error) or repr(error), 2000)
            self._show_dialog(render_notice("Error:", message, theme.RED))
        self.is_busy = False
        self._on_action_end()


def _parse_setting_assignments(text: str) -> dict[str, str]:
    assignments = [token.rstrip(",").partition("=") for token in shlex.split(text)]
    if not all(key and value for key, _, value in assignments):
        raise Error(f"settings must be KEY=VALUE, as in walltime=8 mem_request=4, not {text!r}")
    settings = {key: value for key, _, value in assignments}
    api.parse_settings(settings)  # rejects other keys, including `resubmit`'s own parameters
    return settings
