"""Grouping of unsuccessful runs by their state, their reason and the last line of their log."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hpcnb.api import RunStatus
from hpcnb.notebook.dashboard.log_progress import (
    MAX_LOGS_PER_REFRESH,
    get_last_line,
    read_log_text,
)
from hpcnb.notebook.dashboard.snapshot import Snapshot
from hpcnb.notebook.dashboard.sources import NUMBER_PATTERN, DataSource
from hpcnb.notebook.dashboard.states import PROBLEM_STATES, STATE_NAMES, IntArray

MAX_FAILURE_LOGS = 5000  # further failed runs are grouped only by their reasons
_SECONDARY_STATES = (RunStatus.BLOCKED, RunStatus.STALE)  # the consequences of another run's state


class FailureCause(NamedTuple):
    """Runs with the same problem. `reason` and `last_log_line` are those of the first run."""

    id: int  # constant across refreshes, so that a selection of this cause remains valid
    state: str
    reason: str
    last_log_line: str
    rows: IntArray
    has_unread_logs: bool  # so the group may still be split


class FailureGrouper:
    """Groups the runs of successive snapshots. It reads each failed run's log once, in batches."""

    def __init__(self, source: DataSource) -> None:
        self.has_unread_logs = False
        self._source = source
        self._id_by_signature: dict[str, int] = {}
        self._line_cache: dict[tuple[int, float], str] = {}  # by row and end time

    def group_runs(self, snapshot: Snapshot) -> list[FailureCause]:
        """Return the causes, largest first, with secondary ones last."""
        rows = np.flatnonzero(snapshot.match_states(PROBLEM_STATES))
        line_by_row = self._read_last_lines(snapshot) if len(rows) else {}
        reasons = snapshot.frame["reason"].to_numpy()
        groups = [
            (signature, STATE_NAMES[snapshot.state_codes[group_rows[0]]], group_rows)
            for signature, group_rows in _group_by_signature(snapshot, rows, line_by_row).items()
        ]
        groups.sort(key=lambda group: (group[1] in _SECONDARY_STATES, -len(group[2])))
        return [
            FailureCause(
                self._id_by_signature.setdefault(signature, len(self._id_by_signature)),
                state,
                reasons[group_rows[0]],
                line_by_row.get(group_rows[0], ""),
                group_rows,
                state == RunStatus.FAILED and group_rows[-1] not in line_by_row,
            )
            for signature, state, group_rows in groups
        ]

    def _read_last_lines(self, snapshot: Snapshot) -> dict[int, str]:
        failed_rows = np.flatnonzero(snapshot.match_states([RunStatus.FAILED]))[:MAX_FAILURE_LOGS]
        end_times = np.nan_to_num(snapshot.get_timestamps("ended")[failed_rows])
        keys = list(zip(failed_rows.tolist(), end_times.tolist(), strict=True))
        lines = {key: self._line_cache[key] for key in keys if key in self._line_cache}
        unread_keys = [key for key in keys if key not in lines]
        for row, end_time in unread_keys[:MAX_LOGS_PER_REFRESH]:
            log_text = read_log_text(self._source.get_log_path(snapshot, row))
            lines[row, end_time] = get_last_line(log_text)
        self._line_cache = lines
        self.has_unread_logs = len(lines) < len(keys)
        return {row: line for (row, _), line in lines.items()}


def strip_command(reason: str) -> str:
    """Return the part of `reason` after its backquoted command, if it has one."""
    return reason.rpartition("`")[2]


def _mask_numbers(text: str) -> str:
    """Replace the numbers in `text` with `#`, except exit statuses, which identify a cause."""

    def replace_number(match: re.Match[str]) -> str:
        return match[0] if text.endswith("status ", 0, match.start()) else "#"

    return NUMBER_PATTERN.sub(replace_number, text)


def _group_by_signature(
    snapshot: Snapshot, rows: IntArray, line_by_row: Mapping[int, str]
) -> dict[str, IntArray]:
    """Partition `rows` by state, reason and last line, ignoring differences in numbers."""
    # Identical runs are first reduced to variants with NumPy, so that the Python loop is short.
    reason_codes, reasons = snapshot.frame["reason"].iloc[rows].factorize()
    distinct_lines = dict.fromkeys(["", *line_by_row.values()])
    code_by_line = {line: code for code, line in enumerate(distinct_lines)}
    line_codes = np.zeros(len(snapshot.frame), np.intp)
    line_codes[list(line_by_row)] = [code_by_line[line] for line in line_by_row.values()]
    text_codes = reason_codes * len(code_by_line) + line_codes[rows]
    _, first_indexes, variant_codes = np.unique(
        text_codes * len(STATE_NAMES) + snapshot.state_codes[rows],
        return_index=True,
        return_inverse=True,
    )

    masked_reasons = [_mask_numbers(str(reason)) for reason in reasons.tolist()]
    variants_by_signature = defaultdict[str, list[int]](list)
    for variant, index in enumerate(first_indexes.tolist()):
        row, description = int(rows[index]), masked_reasons[reason_codes[index]]
        if last_line := line_by_row.get(row):  # it identifies a cause better than the command
            description = f"{strip_command(description)}: {_mask_numbers(last_line)}"
        state = STATE_NAMES[snapshot.state_codes[row]]
        variants_by_signature[f"{state} {description}"].append(variant)

    group_by_variant = np.zeros(len(first_indexes), np.intp)
    for group, variants in enumerate(variants_by_signature.values()):
        group_by_variant[variants] = group
    group_codes = group_by_variant[variant_codes]
    group_ends = np.bincount(group_codes, minlength=len(variants_by_signature)).cumsum()
    row_groups = np.split(rows[np.argsort(group_codes, kind="stable")], group_ends[:-1])
    return dict(zip(variants_by_signature, row_groups, strict=False))
