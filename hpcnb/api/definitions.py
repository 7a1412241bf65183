"""A frame's rows as the service receives them: to be submitted, or to be compared."""

from typing import Any

import numpy as np
import pandas as pd

from hpcnb.api import transport
from hpcnb.api.selection import DestDir, Selection, Where, compare_columns, select_runs
from hpcnb.experiment.definitions import DefinitionBatch, define_runs
from hpcnb.experiment.frame import get_cell_values, read_rows
from hpcnb.experiment.row_checks import check_submitted_rows
from hpcnb.experiment.setting_parsers import SETTING_COLUMNS, parse_setting
from hpcnb.experiment.settings import FILE_SETTING_KEYS
from hpcnb.experiment.values import DEFINITION_COLUMNS
from hpcnb.service import requests
from hpcnb.service.replies import RunDefinitions
lazy from hpcnb.experiment.functions import describe_function
lazy from hpcnb.experiment.introspection.fingerprint import compute_fingerprint

_MIN_ROWS_PER_FUNCTION = 1000  # fewer are compared exactly in less time than a fingerprint takes


def _define_frame(frame: pd.DataFrame, dest_dir: str, is_submitted: bool) -> DefinitionBatch:
    rows = read_rows(frame)
    if is_submitted:
        check_submitted_rows(rows)
    needs_format1_texts = any(row.function is not None for row in rows) and (
        transport.send_request(requests.ReadFormat(dest_dir)).has_format1_digests
    )
    return define_runs(rows, is_submitted, needs_format1_texts)


def define_selection(selection: Selection) -> DefinitionBatch:
    assert selection.frame is not None
    return _define_frame(selection.frame, selection.dest_dir, is_submitted=True)


def select_rows(where: Where, dest_dir: DestDir, discover: bool = False) -> list[Selection]:
    """Like `select_runs`, but a `dest_dir` gives its runs as they were submitted."""
    if not isinstance(where, pd.DataFrame):
        request = requests.ReadDefinitions(select_runs(where)[0].dest_dir, discover)
        definitions = transport.send_request(request)
        where, dest_dir = definitions.get_remaining_rows(), dest_dir or definitions.dest_dir
    return select_runs(where, dest_dir)


def describe_rows(
    selection: Selection, definitions: RunDefinitions, run_ids: pd.Index, indexes: np.ndarray
) -> requests.FrameRows | None:
    """Return what the service needs to compare a frame with the ledger, or None with no frame."""
    if (frame := selection.frame) is None or not (indexes >= 0).any():
        return None
    batch = DefinitionBatch()
    if len(row_numbers := _find_possible_changes(frame, definitions, indexes)):
        batch = _define_frame(frame.iloc[row_numbers], selection.dest_dir, is_submitted=False)
    new_runs = []
    if "after" in frame.columns or "after" in definitions.frame.columns:
        for run_id in run_ids[indexes < 0].unique():
            name, _, seed = run_id.rpartition("_")
            new_runs.append((run_id, name, int(seed)))
    return requests.FrameRows(
        indexes, batch, new_runs, "after" in frame.columns, *_factorize_file_settings(frame)
    )


def _find_possible_changes(
    frame: pd.DataFrame, definitions: RunDefinitions, indexes: np.ndarray
) -> np.ndarray:
    """Select rows by a vectorized comparison, so that few need the exact one."""
    stored = definitions.frame
    existing_columns = {*stored.columns, *SETTING_COLUMNS, *DEFINITION_COLUMNS}
    added_names = [str(key) for key in frame.columns if key not in existing_columns]
    if added_names:
        if any(name in command for command in stored["command"].unique() for name in added_names):
            return np.flatnonzero(indexes >= 0)
    may_differ = np.zeros(len(frame), dtype=bool)
    for key in (*definitions.defining_columns, "after"):
        if key in frame.columns and key in stored.columns:
            column = _describe_functions(frame[key]) if key == "command" else frame[key]
            may_differ |= ~compare_columns(column, stored[key], indexes)
        elif key in frame.columns:
            may_differ |= frame[key].notna().to_numpy()
    if "as_typed" in stored.columns:
        may_differ |= _compare_literals(frame, stored, indexes)
    return np.flatnonzero(may_differ & (indexes >= 0))


def _describe_functions(commands: pd.Series[Any]) -> pd.Series[Any]:
    """Replace each function with its stored text, if equal texts mean that nothing changed."""
    if commands.dtype != object or len(commands) < _MIN_ROWS_PER_FUNCTION:
        return commands
    values = commands.to_numpy(copy=True)
    codes = pd.factorize(np.fromiter(map(id, values), np.intp, len(values)))[0]
    for code in np.flatnonzero(np.bincount(codes) >= _MIN_ROWS_PER_FUNCTION):
        if callable(function := values[(is_selected := codes == code).argmax()]):
            # The service needs the definition to compare modules at their current paths.
            if not (fingerprint := compute_fingerprint(function)).modules:
                values[is_selected] = describe_function(function, fingerprint.digest)
    return pd.Series(values, dtype=object, copy=False)


def _compare_literals(frame: pd.DataFrame, stored: pd.DataFrame, indexes: np.ndarray) -> np.ndarray:
    """Return where an integer may have become the equal float, or the converse."""
    may_differ = np.zeros(len(frame), dtype=bool)
    for key, dtype in stored.dtypes.items():
        if dtype.kind == "f" and key in frame.columns and frame[key].dtype.kind == "i":
            may_differ[:] = True
    if "as_typed" in frame.columns:
        may_differ |= ~compare_columns(frame["as_typed"], stored["as_typed"], indexes)
    if may_differ.any():  # format 1 stored few literals, and with none the type is no change
        may_differ &= stored["as_typed"].notna().to_numpy()[indexes]
    return may_differ


def _factorize_file_settings(frame: pd.DataFrame) -> tuple[list[dict[str, Any]], np.ndarray]:
    """Return the distinct values of the settings that name files, and each row's index in them."""
    codes = np.zeros(len(frame), dtype=np.intp)
    keys = [key for key in FILE_SETTING_KEYS if key in frame.columns]
    for column in (frame[key] for key in keys):
        if not compare_columns(column, column, slice(1)).all():
            texts = column.map(repr) if column.dtype == object else column  # it may hold lists
            column_codes, values = texts.factorize(use_na_sentinel=False)
            codes = pd.factorize(codes * len(values) + column_codes)[0]
    examples = np.empty(codes.max() + 1, dtype=np.intp)
    examples[codes] = np.arange(len(frame))
    settings: list[dict[str, Any]] = [{} for _ in examples]
    for key in keys:
        cells = get_cell_values(frame[key].iloc[examples])
        for columns, value in zip(settings, cells, strict=True):
            if value not in (None, ""):
                columns[key] = parse_setting(key, value)
    return settings, codes
