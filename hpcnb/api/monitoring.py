"""Following an experiment: `status`, `advance`, `wait` and `iter_completed`."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
lazy from tqdm.auto import tqdm

from hpcnb.api import transport
from hpcnb.api.polling import CpuBudget, SelectionPoller
from hpcnb.api.selection import DestDir, Selection, Where, require_submitted, select_runs
from hpcnb.api.status_frame import build_status_frame
from hpcnb.runs.states import HELD, WAITING
from hpcnb.service import requests
from hpcnb.service.replies import RunTable
from hpcnb.system.polling import Backoff

_ROW_CPU_FRACTION = 0.1


def read_tables(
    selections: list[Selection], may_submit: bool = False, waits_for_lock: bool = False
) -> list[RunTable]:
    return [
        transport.send_request(requests.ReadStatus(selection.dest_dir, may_submit, waits_for_lock))
        for selection in selections
    ]


def status(where: Where, *, dest_dir: DestDir = None) -> pd.DataFrame:
    """Return the experiment with `state`, `reason`, times and `path` added for each run.

    `where` is an experiment, any of its rows, or its `dest_dir`, which needs nothing else.
    Commands, parameters and settings are shown as they were submitted. This never submits.
    """
    selections = select_runs(where, dest_dir)
    is_path = selections[0].frame is None
    frame = build_status_frame(selections, read_tables(selections), check_ledger=is_path)
    if "stale" in frame.attrs:
        warnings.warn(f"these states may be out of date: {frame.attrs['stale']}", stacklevel=2)
    return frame


def advance(where: Where, *, dest_dir: DestDir = None) -> pd.DataFrame:
    """Record what has happened, submit what is ready and fits, and return the status.

    Jobs do this as they end. Call it, or `hpcnb advance` from cron, where they may not submit.
    """
    selections = select_runs(where, dest_dir)
    tables = read_tables(selections, may_submit=True, waits_for_lock=True)
    return build_status_frame(selections, tables)


def _create_pollers(selections: list[Selection]) -> list[SelectionPoller]:
    pollers = list(map(SelectionPoller, selections))
    require_submitted(selections, [poller.result.table.definitions for poller in pollers])
    return pollers


def _poll_after_interval(pollers: list[SelectionPoller], backoff: Backoff) -> bool:
    """Return False, with every `result` current, once the timeout has expired."""
    max_interval = min(poller.feed.max_poll_seconds for poller in pollers)
    has_time_left = backoff.wait_for_next_poll(max_interval, min_interval=0.01)
    for poller in pollers:
        if has_time_left:
            poller.poll_runs()
        else:
            poller.read_table()
    return has_time_left


def _await_job_exit(pollers: list[SelectionPoller]) -> None:
    for poller in pollers:
        if not poller.result.has_running_runs:
            poller.feed.await_job_exit()


def wait(
    where: Where, timeout: float | None = None, *, bar: bool = False, dest_dir: DestDir = None
) -> pd.DataFrame:
    """Block until every run has ended or is held, or for `timeout` seconds. Return the status.

    It advances the experiment meanwhile. A failed run raises nothing: check `state`.
    `bar=True` shows a progress bar.
    """
    selections, backoff = select_runs(where, dest_dir), Backoff(timeout)
    pollers, has_time_left = _create_pollers(selections), timeout is None or timeout > 0
    progress_bar = tqdm(total=0, unit="run", desc="ended") if bar else None
    while True:
        progressing_count = sum(poller.progressing_count for poller in pollers)
        if progress_bar is not None:
            progress_bar.total = sum(poller.run_count for poller in pollers)
            progress_bar.update(progress_bar.total - progressing_count - progress_bar.n)
        if not (progressing_count and has_time_left):
            break
        has_time_left = _poll_after_interval(pollers, backoff)
    _await_job_exit(pollers)
    if progress_bar is not None:
        progress_bar.close()
    return build_status_frame(selections, [poller.result.table for poller in pollers])


def iter_completed(
    runs: Where, timeout: float | None = None, *, dest_dir: DestDir = None
) -> Iterator[pd.Series[Any]]:
    """Yield each run's status row as the run ends, beginning with those that have ended.

    It advances the experiment meanwhile. Runs that are held or not submitted come last. It raises
    `TimeoutError` if some are still active `timeout` seconds after this call.
    """
    backoff = Backoff(timeout)
    return _iter_ended_rows(_create_pollers(select_runs(runs, dest_dir)), backoff)


def _iter_ended_rows(pollers: list[SelectionPoller], backoff: Backoff) -> Iterator[pd.Series[Any]]:
    readers, has_time_left = list(map(_EndedRowReader, pollers)), True
    while True:
        progressing_count = sum(poller.progressing_count for poller in pollers)
        if not progressing_count:
            _await_job_exit(pollers)
        for reader in readers:
            yield from reader.iter_new_rows(not progressing_count, not has_time_left)
        if not progressing_count:
            return
        if not has_time_left:
            raise TimeoutError(f"{progressing_count:,} of the runs have not ended")
        has_time_left = _poll_after_interval(pollers, backoff)


class _EndedRowReader:
    """Reports each run of one selection once."""

    def __init__(self, poller: SelectionPoller) -> None:
        self._poller, self._budget = poller, CpuBudget()
        self._last_result: object = None
        self._is_reported = np.zeros(0, dtype=bool)  # for each run of the ledger

    def iter_new_rows(self, is_final: bool, is_expired: bool) -> Iterator[pd.Series[Any]]:
        poller = self._poller
        has_news = poller.has_unread_changes or poller.result is not self._last_result
        if is_final or is_expired or (has_news and self._budget.is_due(_ROW_CPU_FRACTION)):
            with self._budget.measure_cost():
                if poller.has_unread_changes:
                    poller.read_table()
                rows = self._read_new_rows(is_final)
            for _, row in () if rows is None else rows.iterrows():
                yield row

    def _read_new_rows(self, is_final: bool) -> pd.DataFrame | None:
        result = self._last_result = self._poller.result
        selection, indexes = self._poller.selection, self._poller.row_indexes
        if selection.frame is None:
            indexes = selection.locate_runs(result.table.definitions)[1]
        # The last element stands for index -1, which rows that are not in the ledger have.
        is_reported = np.zeros(len(result.is_progressing) + 1, dtype=bool)
        is_reported[: len(self._is_reported)] = self._is_reported[: len(result.is_progressing)]
        has_ended = np.append(~result.is_progressing, False)
        has_ended[:-1] &= ~np.isin(result.table.columns["state"], (HELD.value, WAITING.value))
        row_numbers = np.flatnonzero((has_ended | is_final)[indexes] & ~is_reported[indexes])
        if not len(row_numbers):
            return None
        is_reported[indexes[row_numbers]] = True
        self._is_reported = is_reported[:-1]
        if selection.frame is None:
            rows = build_status_frame([selection], [result.table]).iloc[row_numbers]
        else:
            selection = Selection(selection.dest_dir, selection.frame.iloc[row_numbers])
            rows = build_status_frame([selection], [result.table], check_ledger=False)
        return rows[~rows.index.duplicated()].sort_values("ended", kind="stable")


class ExperimentMonitor:
    """Repeated reads of the same runs, for a live view."""

    def __init__(self, where: Where, dest_dir: DestDir = None) -> None:
        self._selections = select_runs(where, dest_dir)
        self.dest_dirs = [selection.dest_dir for selection in self._selections]
        self.has_ledger = True  # as of the last read
        definitions = [
            transport.send_request(requests.ReadDefinitions(path)) for path in self.dest_dirs
        ]
        require_submitted(self._selections, definitions)

    def read_status(self, may_submit: bool) -> pd.DataFrame:
        """Return the status. Unlike `advance`, this never waits for another process's step."""
        tables = read_tables(self._selections, may_submit)
        self.has_ledger = any(table.definitions.has_ledger for table in tables)
        return build_status_frame(self._selections, tables, check_ledger=False)

    def read_name_edges(self) -> frozenset[tuple[str, str]]:
        """Return the dependencies between names, as pairs of a parent and a child."""
        graphs = (transport.send_request(requests.ReadNameGraph(path)) for path in self.dest_dirs)
        return frozenset().union(*(graph.edges for graph in graphs))

    def read_version(self) -> object:
        """Return a value that is cheap to get, and changes whenever a record is added."""
        return [transport.send_request(requests.ReadVersion(path)) for path in self.dest_dirs]
