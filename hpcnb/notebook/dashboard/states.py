"""The displayed states and their styles, which differ in texture and symbol as well as colour."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcnb.api import ACTIVE_STATUSES, RunStatus
from hpcnb.display.theme import BLUE, GREEN, ORANGE, PINK, RED, SKY, YELLOW

type IntArray = NDArray[np.intp]
type FloatArray = NDArray[np.float64]
type BoolArray = NDArray[np.bool_]

# The states of a task that have no counterpart in `RunStatus`.
TASK_FINISHED, TASK_ASSIGNED = "finished", "assigned"


class StateStyle(NamedTuple):
    """The appearance of a state in a bar, and in a square of the run map."""

    colour: str
    texture: str = "plain"  # the suffix of a class in theme.css
    symbol_path: str = ""  # an SVG path in a 10 by 10 square
    symbol_colour: str = "#000b"


_GREY, _LIGHT_GREY = "rgba(128,128,128,0.42)", "rgba(128,128,128,0.17)"
# In the order of a bar's segments.
STATE_STYLES: dict[str, StateStyle] = {
    RunStatus.DONE: StateStyle(GREEN),
    TASK_FINISHED: StateStyle(GREEN),
    RunStatus.FAILED: StateStyle(RED, "cross", "M3 3l4 4M7 3l-4 4", "#fff"),
    RunStatus.TIMEOUT: StateStyle(ORANGE, "vertical-lines", "M5 2.5V5h2.5"),
    RunStatus.LOST: StateStyle(PINK, "dots", "M3.5 3.5h3L5 5.5M5 7.5v.1"),
    RunStatus.EXTINCT: StateStyle(BLUE, "horizontal-lines", "M5 2.5v5M3 4h4", "#fff"),
    RunStatus.STALE: StateStyle(YELLOW, "dots", "M2.5 5.5l1.7-1.5 1.6 2 1.7-1.5"),
    RunStatus.CANCELLED: StateStyle("#777777", "cross", "M7 3l-4 4", "#fff"),
    RunStatus.BLOCKED: StateStyle("rgba(205,135,105,0.5)", "vertical-lines", "M3 5h4"),
    RunStatus.HELD: StateStyle(YELLOW, "vertical-lines", "M4 3v4M6 3v4"),
    RunStatus.RUNNING: StateStyle(SKY, "stripes", "M4 3l3 2-3 2z"),
    RunStatus.QUEUED: StateStyle(_GREY),
    RunStatus.WAITING: StateStyle(_LIGHT_GREY),
    TASK_ASSIGNED: StateStyle(_LIGHT_GREY),
    RunStatus.NEW: StateStyle(_LIGHT_GREY, "dots", "M5 5h.1", "#888"),
}
STATE_NAMES = tuple(map(str, STATE_STYLES))  # a state's code is its index in this tuple

SUCCESS_STATES = frozenset((RunStatus.DONE, TASK_FINISHED))
ACTIVE_STATES = ACTIVE_STATUSES | {TASK_ASSIGNED}
FAILURE_STATES = frozenset((RunStatus.FAILED, RunStatus.TIMEOUT, RunStatus.LOST))
PROBLEM_STATES = FAILURE_STATES | {
    RunStatus.EXTINCT, RunStatus.HELD, RunStatus.BLOCKED, RunStatus.STALE, RunStatus.CANCELLED,
}  # fmt: skip


def build_state_mask(states: Iterable[str]) -> BoolArray:
    """Return, for each state code, whether that state is in `states`."""
    state_set = frozenset(states)
    return np.array([name in state_set for name in STATE_NAMES])


def format_success_ratio(state_counts: IntArray) -> str:
    """Return "SUCCESSFUL/TOTAL" from the number of runs with each state code."""
    return f"{state_counts[build_state_mask(SUCCESS_STATES)].sum():,}/{state_counts.sum():,}"
