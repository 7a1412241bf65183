"""The dashboard's data sources: an experiment, or a task server's job."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import pandas as pd

from hpcnb import api, tasks
from hpcnb.errors import Error
from hpcnb.notebook.dashboard.snapshot import Snapshot
from hpcnb.notebook.dashboard.states import ACTIVE_STATES, IntArray

NUMBER_PATTERN = re.compile(r"(?<![A-Za-z\d])\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_TASK_JOURNAL_GLOB = "journal-*.jsonl"


class DataSource(Protocol):
    """The operations that the dashboard needs from an experiment or a task server."""

    directories: list[str]
    item_noun: str  # "run" or "task"

    def read_snapshot(self, advance: bool) -> Snapshot:
        """Return the current status, after submitting ready runs if `advance` is set."""

    def read_version(self) -> object:
        """Return a value that is cheap to read, and changes whenever the status may have."""

    def get_log_path(self, snapshot: Snapshot, row: int) -> str:
        """Return the path of a run's log, or "" if it has none yet."""

    def cancel_rows(self, rows: IntArray) -> None:
        """Cancel the runs at `rows`, and their dependents."""


class ExperimentSource:
    """A `DataSource` for the runs of an experiment."""

    item_noun = "run"

    def __init__(self, where: api.Where, dest_dir: api.DestDir) -> None:
        self._frame: pd.DataFrame | None = None
        if isinstance(where, pd.DataFrame):
            where = self._frame = where.copy()  # the user's later edits must not reorder the rows
        self._monitor = api.ExperimentMonitor(where, dest_dir)
        self.directories = self._monitor.dest_dirs
        self._last_status = pd.DataFrame()

    def read_snapshot(self, advance: bool) -> Snapshot:
        frame = self._monitor.read_status(may_submit=advance)
        if len(self._last_status) and not self._monitor.has_ledger:
            raise Error(f"{os.path.basename(self.directories[0])} has been deleted or moved")
        self._last_status = frame
        stale_reason = frame.attrs.get("stale", "")
        searches = tuple(
            progress
            for progress in (*api.read_searches(path) for path in self.directories)
            if (frame["name"] == progress.search.name).any()
        )
        return Snapshot(frame, self._monitor.read_name_edges(), stale_reason, time.time(), searches)

    def read_version(self) -> object:
        return self._monitor.read_version()

    def get_log_path(self, snapshot: Snapshot, row: int) -> str:
        # Until a run starts, its directory may hold the log of an earlier attempt or another tool.
        if pd.isna(snapshot.get_value(row, "started")):
            return ""
        return f"{snapshot.get_value(row, 'path')}/{api.LOG_FILE}"

    def cancel_rows(self, rows: IntArray) -> None:
        api.cancel(self._select_runs(rows))

    def resubmit_rows(self, rows: IntArray, options: Mapping[str, Any]) -> None:
        """Resubmit the runs at `rows`, with `options` as keyword arguments of `resubmit`."""
        api.resubmit(self._select_runs(rows), quiet=True, **options)

    def _select_runs(self, rows: IntArray) -> pd.DataFrame:
        status = self._last_status.iloc[rows]
        if self._frame is None:
            return status
        return self._frame.iloc[rows].assign(dest_dir=status["dest_dir"].to_numpy())


class TaskSource:
    """A `DataSource` for a task server's job. A task's id is its row number plus 1.

    Tasks whose bundles differ only in their numbers form one condition.
    """

    item_noun = "task"

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self.directories = [directory]

    def read_snapshot(self, advance: bool) -> Snapshot:
        stale_reason = ""
        try:
            with tasks.connect(self._directory) as client:
                task_frame = client.status()
        except tasks.Unreachable:
            task_frame = tasks.status(self._directory)
            if task_frame["state"].isin(ACTIVE_STATES).any():
                stale_reason = "the task server is not running"
        names = [
            NUMBER_PATTERN.sub("#", bundle) or "(not queued)"
            for bundle in task_frame["bundle"].tolist()
        ]
        edges = frozenset(
            (names[parent_id - 1], name)
            for name, parent_ids in zip(names, task_frame["parents"].tolist(), strict=True)
            for parent_id in parent_ids
            if parent_id <= len(names)
        )
        return Snapshot(_build_status_frame(task_frame, names), edges, stale_reason, time.time())

    def read_version(self) -> object:
        journal_paths = Path(self._directory).glob(_TASK_JOURNAL_GLOB)
        return sorted(path.stat().st_size for path in journal_paths)

    def get_log_path(self, snapshot: Snapshot, row: int) -> str:
        return f"{self._directory}/logs/{row + 1}.log"

    def cancel_rows(self, rows: IntArray) -> None:
        with tasks.connect(self._directory) as client:
            for row in rows.tolist():
                try:
                    client.cancel(row + 1, "cancelled by the user")
                except tasks.Unreachable:
                    raise
                except tasks.TaskError:  # the task finished after the last snapshot
                    continue


def _build_status_frame(task_frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Convert a task server's status to the columns of `hpcnb.status`."""
    is_waiting = (task_frame["state"] == "queued") & ~task_frame["ready"]
    durations = task_frame["ended_at"] - task_frame["started_at"]
    return pd.DataFrame(
        {
            "name": pd.Series(names, task_frame.index, object),
            "command": task_frame["bundle"],
            "state": task_frame["state"].mask(is_waiting, "waiting"),
            "reason": task_frame["reason"],
            "attempt": task_frame["attempt"],
            "segment": 1,
            "job_id": "",
            "host": task_frame["instance"],
            "submitted": task_frame["queued_at"],
            "started": task_frame["started_at"],
            "ended": task_frame["ended_at"],
            "seconds": durations.dt.total_seconds().fillna(0),
        }
    ).set_axis([f"task {task_id}" for task_id in task_frame.index.tolist()])


def create_data_source(where: Any, dest_dir: api.DestDir) -> DataSource:
    """Return the source for the `where` of `progress`. `ExperimentSource` rejects invalid types."""
    if not isinstance(where, pd.DataFrame):
        path = getattr(where, "directory", where)  # a task server has this attribute
        if isinstance(path, str | os.PathLike):
            directory = Path(path).expanduser().absolute()
            if any(directory.glob(_TASK_JOURNAL_GLOB)) and not api.has_ledger(directory):
                return TaskSource(str(directory))
    return ExperimentSource(where, dest_dir)
