"""Joining the service's run tables to the caller's rows, as the frame that `status` returns."""

from typing import Any

import numpy as np
import pandas as pd

from hpcnb.api import transport
from hpcnb.api.definitions import describe_rows
from hpcnb.api.selection import Selection, require_submitted
from hpcnb.experiment.setting_parsers import SETTING_COLUMNS
from hpcnb.experiment.values import DEFINITION_COLUMNS, check_parameter
from hpcnb.runs.states import DONE, LOST, NEW, STALE
from hpcnb.service import requests
from hpcnb.service.replies import OutdatedRuns, RunTable

type Columns = dict[str, np.ndarray]

_MISSING_DIRECTORY_REASON = "its directory is missing; resubmit runs it again"
_NEW_RUN_VALUES = {
    "state": NEW.value, "reason": "", "job_id": "", "host": "", "attempt": 0, "segment": 0,
    "seconds": 0,
}  # fmt: skip


def build_status_frame(
    selections: list[Selection], tables: list[RunTable], check_ledger: bool = True
) -> pd.DataFrame:
    """Unless `check_ledger`, rows that were never submitted are not an error, and are `new`."""
    if check_ledger:
        require_submitted(selections, [table.definitions for table in tables])
    frames = list(map(_build_selection_frame, selections, tables, strict=True))
    status = frames[0]
    if len(frames) > 1:
        row_numbers = [part.row_numbers for part in selections if part.row_numbers is not None]
        status = pd.concat(frames).iloc[np.argsort(np.concatenate(row_numbers))]
    if problem := next((table.problem for table in tables if table.problem), ""):
        status.attrs["stale"] = problem
    return status


def _build_selection_frame(selection: Selection, table: RunTable) -> pd.DataFrame:
    definitions, columns = table.definitions, table.columns
    run_ids, indexes = selection.locate_runs(definitions)
    for key in selection.frame.columns.tolist() if selection.frame is not None else ():
        if key not in SETTING_COLUMNS and key not in DEFINITION_COLUMNS:
            check_parameter(str(key))
    outdated_runs = OutdatedRuns([])
    if (indexes >= 0).any():
        rows = describe_rows(selection, definitions, run_ids, indexes)
        outdated_runs = transport.send_request(requests.FindOutdatedRuns(selection.dest_dir, rows))
        _mark_outdated_runs(columns, outdated_runs)
    if not np.array_equal(indexes, np.arange(len(definitions.frame))):
        columns = _take_rows(columns, indexes, run_ids, selection.dest_dir)
    if selection.frame is None:
        frame = definitions.get_remaining_rows()
    else:
        frame = selection.frame.set_axis(run_ids)
        if (indexes >= 0).any():
            changed_indexes = outdated_runs.redefined_indexes + definitions.trial_indexes
            is_changed = np.isin(indexes, changed_indexes)
            _restore_submitted_values(frame, definitions.frame, indexes, is_changed)
        frame["dest_dir"] = selection.dest_dir
    return pd.concat([frame, _convert_columns(columns, run_ids)], axis=1)


def _take_rows(columns: Columns, indexes: np.ndarray, run_ids: pd.Index, dest_dir: str) -> Columns:
    is_new, selected = indexes < 0, {}
    for key, values in columns.items():
        selected[key] = values[indexes] if len(values) else np.empty(len(indexes), values.dtype)
        selected[key][is_new] = _NEW_RUN_VALUES.get(key, np.nan)
    selected["path"][is_new] = [f"{dest_dir}/{run}" for run in run_ids[is_new]]
    return selected


def _mark_outdated_runs(columns: Columns, outdated_runs: OutdatedRuns) -> None:
    """The columns have a row for each run of the ledger, which may have grown since."""
    states, reasons = columns["state"], columns["reason"]
    for index, reason in outdated_runs.stale_reasons.items():
        if index < len(states) and states[index] == DONE:
            states[index], reasons[index] = STALE.value, reason
    for index in outdated_runs.missing_indexes:
        if index < len(states) and states[index] in (DONE, STALE):
            states[index], reasons[index] = LOST.value, _MISSING_DIRECTORY_REASON


def _restore_submitted_values(
    frame: pd.DataFrame, stored: pd.DataFrame, indexes: np.ndarray, is_changed: np.ndarray
) -> None:
    """Show what was executed, so that old results are never joined to new parameters."""
    is_submitted = indexes >= 0
    for key in stored.columns.drop(["name", "seed", "dest_dir"], errors="ignore"):
        uses_stored = is_submitted if key in SETTING_COLUMNS or key not in frame else is_changed
        if key == "source_files" and key in frame:  # narrowing it applies to finished runs too
            uses_stored = is_submitted & frame[key].isna().to_numpy()
        if not uses_stored.any():
            continue
        values = stored[key].array.take(indexes, allow_fill=True)
        if key in frame and not uses_stored.all():
            merged = np.where(uses_stored, values.astype(object), frame[key].to_numpy(dtype=object))
            frame[key] = pd.Series(merged, index=frame.index).infer_objects()
        elif key in frame or not values.isna().all():
            frame[key] = values


def build_empty_status(selections: list[Selection]) -> pd.DataFrame:
    """An empty frame must not create a ledger."""
    table = transport.send_request(requests.ReadStatus(selections[0].dest_dir))
    return build_status_frame(selections, [table], check_ledger=False)


def _convert_times(seconds: np.ndarray) -> Any:
    is_missing = np.isnan(seconds)
    microseconds = (np.where(is_missing, 0, seconds) * 1e6).astype(np.int64)
    microseconds[is_missing] = np.iinfo(np.int64).min
    return pd.array(microseconds.view("M8[us]")).tz_localize("UTC")


def _convert_columns(columns: Columns, run_ids: pd.Index) -> pd.DataFrame:
    """Return the status columns in the types that users see."""

    def convert_text(key: str) -> pd.Series[Any]:
        return pd.Series(columns[key], index=run_ids, dtype=object, copy=False)

    has_no_code = np.isnan(columns["exit_code"])
    exit_codes = np.where(has_no_code, 0, columns["exit_code"]).astype(np.int64)
    converted = {
        "state": convert_text("state"),
        "reason": convert_text("reason"),
        "exit_code": pd.arrays.IntegerArray(exit_codes, has_no_code),
        "attempt": columns["attempt"],
        "segment": columns["segment"],
        "job_id": convert_text("job_id"),
        "host": convert_text("host"),
        **{key: _convert_times(columns[key]) for key in ("submitted", "started", "ended")},
        "seconds": columns["seconds"],
        "path": convert_text("path"),
    }
    return pd.DataFrame(converted, index=run_ids, copy=False)
