"""Validated access to the columns of an input frame."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from hpcnb.sim.arrays import FloatArray
from hpcnb.sim.errors import SimulationError

MAX_NUMBER = 1e15  # 30,000 years in milliseconds, and still exact as a float

# Returns the text by which an error message identifies the row at a position.
type RowLabeler = Callable[[int], str]


def create_line_labeler(frame: pd.DataFrame) -> RowLabeler:
    """Return the labeler for a frame that is indexed by line number."""
    return lambda row: f"line {frame.index[row]}"


class ColumnReader:
    """Reads a frame's columns as arrays. An error identifies the first invalid row."""

    def __init__(self, frame: pd.DataFrame, label_row: RowLabeler) -> None:
        self.frame = frame
        self.label_row = label_row

    def require_columns(self, names: Iterable[str], frame_description: str) -> None:
        """Raise an error if one of `names` is missing, or if any column name is repeated."""
        columns = self.frame.columns
        if missing_names := [name for name in names if name not in self.frame]:
            actual_names = ", ".join(map(str, columns[:20]))[:300] or "none"
            raise SimulationError(
                f"{frame_description} requires {', '.join(missing_names)}; "
                f"the columns are: {actual_names}"
            )
        if columns.has_duplicates:
            duplicate_name = columns[columns.duplicated()][0]
            raise SimulationError(f"{frame_description} has two columns named {duplicate_name}")

    def reject_rows(self, is_invalid: Any, name: str, requirement: str) -> None:
        """Raise an error for the first row where the mask `is_invalid` is true, if any."""
        if np.any(is_invalid):
            row = int(np.argmax(is_invalid))
            value = self.frame[name].iloc[row : row + 1].tolist()[0]
            raise SimulationError(f"{self.label_row(row)}: {name} {requirement}, not {value!r:.80}")

    def read_numbers(self, name: str, minimum: float, default: float | None = None) -> FloatArray:
        """Return a numeric column. Blank cells are invalid unless there is a `default`."""
        if name not in self.frame:
            return np.full(len(self.frame), default, float)
        column = self.frame[name]
        is_time_or_complex = column.dtype.kind in "mMc"
        self.reject_rows(is_time_or_complex and column.size, name, "must be a plain number")
        values = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan, copy=True)
        is_invalid = ~((values >= minimum) & (values <= MAX_NUMBER))
        if default is not None and is_invalid.any():
            is_blank = (column.isna() | column.isin([""])).to_numpy()
            values[is_blank] = default
            is_invalid &= ~is_blank
        self.reject_rows(is_invalid, name, f"must be a number from {minimum:g} to {MAX_NUMBER:g}")
        return values

    def read_strings(self, name: str, default: str | None = None) -> Any:
        """Return a string column. Blank cells are invalid unless there is a `default`."""
        if name not in self.frame:
            return np.full(len(self.frame), default, object)
        codes, unique_values = pd.factorize(self.frame[name])
        # A missing value has the code -1, which selects the appended default.
        strings = [str(value) or default for value in unique_values.tolist()] + [default]
        if default is None:
            is_blank = np.array([string is None for string in strings])[codes]
            self.reject_rows(is_blank, name, "must be non-empty")
        return np.array(strings, object)[codes]

    def read_choices(
        self, name: str, default: str, choices: Iterable[str], choices_description: str
    ) -> list[str]:
        """Return a column whose values are among `choices`, ignoring case and whitespace."""
        valid_values = set(choices)
        values: list[str] = self.read_strings(name, default).tolist()
        if not set(values) <= valid_values:
            values = [value.strip().lower() for value in values]
            is_invalid = [value not in valid_values for value in values]
            self.reject_rows(is_invalid, name, f"must be {choices_description}")
        return values
