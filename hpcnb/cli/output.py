"""Printing of frames as text tables, JSON and CSV."""

import contextlib
import sys
lazy from argparse import Namespace
lazy from collections.abc import Sequence
lazy from typing import Any

lazy import msgspec
lazy import numpy as np
lazy import pandas as pd

from hpcnb import api

_STATUS_COLUMNS = ("run", "state", "attempt", "segment", "job_id", "host", "reason")
_FORMULA_PREFIXES = tuple("=+-@\t\r")
_CONTROL_REPLACEMENTS = {
    code: "\n" if chr(code) == "\r" else "\ufffd"
    for code in (*range(32), *range(127, 160))
    if chr(code) not in "\t\n"
}


def replace_control_characters(text: str) -> str:
    """Make `text` safe to print: a terminal would execute the escape sequences in a log."""
    return text if text.isprintable() else text.translate(_CONTROL_REPLACEMENTS)


def redirect_messages(arguments: Namespace) -> contextlib.AbstractContextManager[Any]:
    """With --json, redirect the API's messages to stderr, so that stdout is only JSON."""
    return contextlib.redirect_stdout(sys.stderr) if arguments.json else contextlib.nullcontext()


def print_json(frame: pd.DataFrame) -> None:
    """Print an array with one object for each row. Timestamps are in ISO 8601, in UTC."""
    frame = _include_named_index(frame)
    columns = [_get_json_values(column) for _, column in frame.items()]
    keys = list(map(str, frame.columns))
    rows = [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]
    print(msgspec.json.encode(rows, enc_hook=str).decode())


def _include_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.reset_index() if frame.index.name else frame


def _get_json_values(column: pd.Series[Any]) -> list[Any]:
    if not str(column.dtype).startswith("datetime"):
        return api.get_cell_values(column)
    timestamps = np.datetime_as_string(column.to_numpy("M8[us]"), timezone="UTC").tolist()
    return [None if timestamp == "NaT" else timestamp for timestamp in timestamps]


def print_table(frame: pd.DataFrame, column_names: Sequence[str] = ()) -> None:
    """Print `column_names`, by default all columns, as left-aligned text."""
    frame = _include_named_index(frame)
    columns = []
    for name in column_names or frame.columns:
        cells = [str(name)]
        cells += (
            "" if value is None else replace_control_characters(str(value))
            for value in api.get_cell_values(frame[name])
        )
        width = max(map(len, cells))
        columns.append([cell.ljust(width) for cell in cells])
    print("\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True)))


def print_csv(table: pd.DataFrame) -> None:
    """Print `table` as CSV, with text escaped so that a spreadsheet does not evaluate it."""
    table = table.rename(columns=_escape_formula)
    for name in table.select_dtypes(exclude=["number", "bool"]).columns:
        table[name] = table[name].map(_escape_formula)
    table.to_csv(sys.stdout, index=False)


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value


def format_state_counts(frame: pd.DataFrame) -> str:
    """Summarize a status frame, as in "3 runs: 2 done, 1 failed"."""
    total = "1 run" if len(frame) == 1 else f"{len(frame):,} runs"
    counts = [f"{count:,} {state}" for state, count in frame["state"].value_counts().items()]
    return f"{total}: {', '.join(counts)}" if counts else total


def print_status(
    arguments: Namespace, frame: pd.DataFrame, listed_runs: pd.DataFrame | None = None
) -> None:
    """Print all of `frame` with --json; otherwise `listed_runs`, and the counts of `frame`."""
    if arguments.json:
        print_json(frame)
        return
    if listed_runs is not None and len(listed_runs):
        print_table(listed_runs, _STATUS_COLUMNS)
    print(format_state_counts(frame))
