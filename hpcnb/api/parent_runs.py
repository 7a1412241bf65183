"""The program of a function run that takes `parent_runs`. Unlike the engine's, it needs pandas."""

import os
import sys
from pathlib import Path
from typing import Any

import pandas as pd

from hpcnb.api import transport
from hpcnb.api.selection import Selection
from hpcnb.api.status_frame import build_status_frame
from hpcnb.engine.function import run_function
from hpcnb.errors import Error
from hpcnb.experiment.definitions import FUNCTION_PREFIX
from hpcnb.experiment.values import PARENTS_ARGUMENT
from hpcnb.results.return_values import load_return_value
from hpcnb.runs.layout import find_result_path
from hpcnb.runs.parents import PARENTS_VARIABLE
from hpcnb.runs.states import ACTIVE_STATUSES
from hpcnb.service import requests
from hpcnb.system.polling import wait_until

_VISIBILITY_TIMEOUT_SECONDS = 120  # a pool starts a child before its parent's record is written


def _load_parent_value(run_directory: str) -> Any:
    if not (path := find_result_path(run_directory)):
        raise Error(f"its parent {os.path.basename(run_directory)} has no stored return value")
    return load_return_value(path)


def read_own_parents() -> dict[str, Any]:
    paths = Path(os.environ[PARENTS_VARIABLE]).read_text().splitlines()
    return read_parent_runs(os.environ["HPCNB_DEST_DIR"], list(map(os.path.basename, paths)))


def read_parent_runs(dest_dir: str, runs: list[str]) -> dict[str, Any]:
    """Return the keyword argument: the parents' status rows, with each function's `value`."""
    rows = pd.DataFrame()

    def read_finished_rows() -> bool:
        nonlocal rows
        table = transport.send_request(requests.ReadRecordedStatus(dest_dir))
        status = build_status_frame([Selection(dest_dir)], [table])
        rows = status.loc[runs]
        # A parameter that only other runs have is not the parents'.
        parameters = table.definitions.defining_columns[1:]
        used_columns = rows.dropna(axis=1, how="all").columns
        rows = rows.drop(columns=rows.columns.intersection(parameters).difference(used_columns))
        return not rows["state"].isin(ACTIVE_STATUSES).any()

    if not wait_until(read_finished_rows, _VISIBILITY_TIMEOUT_SECONDS, 0.1):
        raise Error("a parent is running again, so its result cannot be read")
    is_function = rows["command"].str.startswith(FUNCTION_PREFIX)
    if is_function.any() or rows.empty:
        values = [
            _load_parent_value(path) if has_value else None
            for path, has_value in zip(rows["path"], is_function, strict=True)
        ]
        if "value" in rows.columns:
            rows = rows.rename(columns={"value": "value_parameter"})
        column = pd.Series(index=rows.index, dtype=object)
        for position, value in enumerate(values):  # one by one, so that no value is unpacked
            column.array[position] = value
        rows = rows.assign(value=column.infer_objects() if is_function.all() else column)
    return {PARENTS_ARGUMENT: rows}


if __name__ == "__main__":
    sys.exit(run_function(read_own_parents))
