"""The controls that select runs."""

import contextlib
import fnmatch
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import ipywidgets
import numpy as np

from hpcnb.display.markup import shorten_text
from hpcnb.notebook.dashboard.failure_causes import FailureCause
from hpcnb.notebook.dashboard.snapshot import Snapshot
from hpcnb.notebook.dashboard.states import STATE_NAMES, BoolArray, IntArray

ALL_RUNS = "all"
MAX_OPTIONS_PER_TYPE = 50  # for conditions, and for causes
MAX_LABEL_LENGTH = 70


class RunSelector:
    """A dropdown that selects a group of runs, and a text box that filters it by name.

    A group's key is `ALL_RUNS`, "state NAME", "cause ID" or "condition CODE,CODE,...".
    """

    def __init__(self, item_noun: str, on_change: Callable[[], None]) -> None:
        self._label_by_key = {ALL_RUNS: f"all {item_noun}s"}
        self._on_change = on_change
        self._is_updating = False
        self._pattern_mask_key: tuple[str, int] | None = None
        self._pattern_mask: BoolArray = np.array([], bool)
        self.group_dropdown = ipywidgets.Dropdown(
            options=[(self._label_by_key[ALL_RUNS], ALL_RUNS)],
            tooltip="Select by state, cause or condition",
            layout={"width": "230px"},
        )
        self.pattern_input = ipywidgets.Text(
            placeholder="names, or patterns with *",
            continuous_update=False,
            layout={"width": "190px"},
        )
        for widget in (self.group_dropdown, self.pattern_input):
            widget.observe(self._handle_value_change, "value")

    def _handle_value_change(self, _change: object) -> None:
        if not self._is_updating:
            self._on_change()

    @contextlib.contextmanager
    def _suppress_change_events(self) -> Iterator[None]:
        self._is_updating = True
        try:
            yield
        finally:
            self._is_updating = False

    def update_options(
        self, snapshot: Snapshot, causes: Sequence[FailureCause], visible_conditions: Sequence[int]
    ) -> None:
        """Add the states, causes and conditions of `snapshot` that the dropdown lacks."""
        states = [STATE_NAMES[code] for code in np.flatnonzero(snapshot.state_totals)]
        labels = {f"state {state}": state for state in states}
        for cause in causes[:MAX_OPTIONS_PER_TYPE]:
            description = shorten_text(cause.last_log_line or cause.reason, MAX_LABEL_LENGTH)
            labels[f"cause {cause.id}"] = f"{cause.state}: {description}"
        names = snapshot.condition_names
        for code in sorted({*range(min(len(names), MAX_OPTIONS_PER_TYPE)), *visible_conditions}):
            labels[f"condition {code}"] = shorten_text(names[code], MAX_LABEL_LENGTH)
        self._append_options(labels)

    def _append_options(self, labels: Mapping[str, str]) -> None:
        # The browser reports a selection as an index, so existing options must never move.
        new_labels = {key: label for key, label in labels.items() if key not in self._label_by_key}
        if not new_labels:
            return
        self._label_by_key |= new_labels
        dropdown = self.group_dropdown
        with self._suppress_change_events():
            selected_key = dropdown.value
            with dropdown.hold_sync():
                dropdown.options = [(label, key) for key, label in self._label_by_key.items()]
                dropdown.value = selected_key
            dropdown.send_state("index")

    def select_group(self, key: str, label: str = "", patterns: str = "") -> None:
        """Select the group `key`, filtered by `patterns`. A new key is added with `label`."""
        self._append_options({key: label})
        with self._suppress_change_events():
            self.group_dropdown.value = key
            self.pattern_input.value = patterns
        self._on_change()

    def find_rows(self, snapshot: Snapshot, causes: Sequence[FailureCause]) -> IntArray:
        """Return the row numbers of the selected runs, in ascending order."""
        group_type, _, group_id = self.group_dropdown.value.partition(" ")
        is_selected = np.full(len(snapshot.frame), group_type == ALL_RUNS)
        if group_type == "state":
            is_selected = snapshot.match_states([group_id])
        elif group_type == "condition":
            is_selected = np.isin(snapshot.condition_codes, list(map(int, group_id.split(","))))
        elif group_type == "cause":
            for cause in causes:
                if cause.id == int(group_id):
                    is_selected[cause.rows] = True
        if patterns := self.pattern_input.value.strip():
            cache_key = patterns, len(is_selected)
            if cache_key != self._pattern_mask_key:
                self._pattern_mask = _match_patterns(snapshot, patterns)
                self._pattern_mask_key = cache_key
            is_selected &= self._pattern_mask
        return np.flatnonzero(is_selected)


def _match_patterns(snapshot: Snapshot, patterns: str) -> BoolArray:
    """Return, for each run, whether its id or name matches any of the globs in `patterns`."""
    run_ids = snapshot.frame.index
    if patterns in run_ids:  # an exact id may contain spaces or glob characters
        return np.asarray(run_ids == patterns)
    globs = patterns.replace(",", " ").split()
    fullmatch = re.compile("|".join(map(fnmatch.translate, globs))).fullmatch
    name_matches = np.array([bool(fullmatch(name)) for name in snapshot.condition_names], bool)
    id_matches = np.array([bool(fullmatch(run_id)) for run_id in run_ids.tolist()], bool)
    return np.asarray(name_matches[snapshot.condition_codes] | id_matches)
