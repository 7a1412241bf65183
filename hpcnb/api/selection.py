"""Which runs a `where` argument refers to."""

import os
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hpcnb.api import transport
from hpcnb.api.stored_names import restore_stored_names
from hpcnb.errors import Error
from hpcnb.experiment.frame import get_cell_values, get_run_ids, strip_status_columns
from hpcnb.experiment.setting_parsers import parse_setting
from hpcnb.experiment.settings import get_default_dest_dir
from hpcnb.ledger.paths import get_ledger_path
from hpcnb.service import requests
from hpcnb.service.replies import RunDefinitions
from hpcnb.system.files import resolve_path

type Where = pd.DataFrame | str | os.PathLike[str]
type DestDir = str | os.PathLike[str] | None


def compare_columns(column: Any, stored_column: Any, indexes: Any = slice(None)) -> np.ndarray:
    """Return where the values are certainly equal. An exact comparison may find more."""
    values, stored_values = np.asarray(column.array), np.asarray(stored_column.array)[indexes]
    try:
        is_equal = np.asarray(values == stored_values, dtype=bool)
    except TypeError, ValueError:
        return np.zeros(len(values), dtype=bool)
    if not is_equal.all():
        is_equal |= pd.isna(values) & pd.isna(stored_values)
    return is_equal


class Selection(NamedTuple):
    """The rows of a `where` that are in one `dest_dir`. With no frame, all of its runs."""

    dest_dir: str
    frame: pd.DataFrame | None = None
    row_numbers: np.ndarray | None = None  # in the whole `where`, if it has several selections

    def locate_runs(self, definitions: RunDefinitions) -> tuple[pd.Index, np.ndarray]:
        """Return each row's run id, and its index in the ledger or -1. A removed run has none."""
        run_ids, indexes = self._locate_rows(definitions)
        if not definitions.removed_indexes:
            return run_ids, indexes
        is_removed = np.isin(indexes, definitions.removed_indexes)
        if self.frame is None:
            return run_ids[~is_removed], indexes[~is_removed]
        return run_ids, np.where(is_removed, -1, indexes)

    def _locate_rows(self, definitions: RunDefinitions) -> tuple[pd.Index, np.ndarray]:
        frame, stored = self.frame, definitions.frame
        if frame is None:
            return stored.index, np.arange(len(stored))
        # The frame's index usually holds the run ids, which avoids formatting them.
        if frame.index.dtype == stored.index.dtype and len(stored):
            is_whole = (
                len(frame) == len(stored) and compare_columns(frame.index, stored.index).all()
            )
            indexes = np.arange(len(frame)) if is_whole else stored.index.get_indexer(frame.index)
            if (indexes >= 0).all() and all(
                compare_columns(frame[key], stored[key], indexes).all() for key in ("seed", "name")
            ):
                return frame.index.rename("run"), indexes
        run_ids = pd.Index(get_run_ids(frame), name="run", dtype=str)
        return run_ids, stored.index.get_indexer(run_ids)

    def find_submitted_runs(self) -> list[str] | None:
        """Return the ids of the rows that are in the ledger, or None for all of its runs."""
        if self.frame is None:
            return None
        definitions = transport.send_request(requests.ReadDefinitions(self.dest_dir))
        indexes = self.locate_runs(definitions)[1]
        run_ids: list[str] = definitions.frame.index[pd.unique(indexes[indexes >= 0])].tolist()
        return run_ids


def has_ledger(path: str | os.PathLike[str]) -> bool:
    """Return whether a local path is the `dest_dir` of an experiment."""
    return os.path.isdir(get_ledger_path(os.fspath(path)))


def select_runs(where: Where, dest_dir: DestDir = None) -> list[Selection]:
    if not isinstance(where, pd.DataFrame):
        if not isinstance(where, str | os.PathLike):
            kind = type(where).__name__
            raise Error(f"expected an experiment's DataFrame or its dest_dir, not {kind}")
        return [Selection(resolve_path(where))]
    return [
        Selection(path, restore_stored_names(frame, path), row_numbers)
        for path, frame, row_numbers in _split_frame(strip_status_columns(where), dest_dir)
    ]


def _split_frame(
    frame: pd.DataFrame, dest_dir: DestDir
) -> list[tuple[str, pd.DataFrame, np.ndarray | None]]:
    if dest_dir is not None or "dest_dir" not in frame.columns or frame.empty:
        return [(resolve_path(dest_dir or get_default_dest_dir()), frame, None)]
    column = frame["dest_dir"]
    if compare_columns(column, column, slice(1)).all():
        return [(_resolve_dest_dirs(column.iloc[:1])[0], frame, None)]
    value_codes, values = column.factorize(use_na_sentinel=False)
    path_codes, paths = pd.factorize(np.array(_resolve_dest_dirs(pd.Series(values)), dtype=object))
    if len(paths) == 1:
        return [(paths[0], frame, None)]
    row_groups = (np.flatnonzero(path_codes[value_codes] == code) for code in range(len(paths)))
    return [(path, frame.iloc[rows], rows) for path, rows in zip(paths, row_groups, strict=True)]


def _resolve_dest_dirs(values: pd.Series[Any]) -> list[str]:
    return [
        resolve_path(parse_setting("dest_dir", value) if value else get_default_dest_dir())
        for value in get_cell_values(values)
    ]


def require_submitted(selections: list[Selection], definitions: list[RunDefinitions]) -> None:
    """Raise unless at least one selection has a ledger, or the frame is empty."""
    dest_dir, frame = selections[0].dest_dir, selections[0].frame
    if any(reply.has_ledger for reply in definitions) or (frame is not None and frame.empty):
        return
    message = f"nothing has been submitted in {dest_dir}"
    if frame is not None:
        message += (
            "; if submit was given a dest_dir, give the same here, "
            "or use the frame that it returned"
        )
    raise Error(message)
