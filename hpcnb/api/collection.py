"""`collect`: the runs' results in one frame, beside their parameters."""

import glob
import os
import string
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pandas as pd

from hpcnb.api import transport
from hpcnb.api.monitoring import read_tables
from hpcnb.api.selection import DestDir, Where, select_runs
from hpcnb.api.status_frame import build_status_frame
from hpcnb.errors import Error
from hpcnb.experiment.definitions import FUNCTION_PREFIX
from hpcnb.experiment.dependencies import is_glob
from hpcnb.experiment.frame import read_rows
from hpcnb.experiment.literals import format_run_variables
from hpcnb.experiment.setting_parsers import SETTING_COLUMNS
from hpcnb.experiment.shell import VARIABLE_PATTERN
from hpcnb.experiment.values import STATUS_COLUMNS
from hpcnb.results.collection import CollectedTable
from hpcnb.runs.states import DONE, check_status_names
from hpcnb.service import requests
from hpcnb.service.replies import RunDefinitions
lazy from hpcnb.ledger.search_records import Search
lazy from hpcnb.runs.trial_results import TrialResult

type _Trial = tuple[Search, TrialResult]


class LeftOut(UserWarning):
    """Some runs are not in the frame that `collect` returned."""


class MixedVersions(UserWarning):
    """The frame that `collect` returned has runs of one name that had different sources."""


class _ReasonByRun(dict[str, str]):
    def __deepcopy__(self, memo: object) -> Self:
        return self  # pandas copies `attrs` in every operation, and this one may be large


def collect(
    where: Where,
    file: str | os.PathLike[str] | None = None,
    states: str | Iterable[str] = ("done",),
    *,
    dest_dir: DestDir = None,
    **options: Any,
) -> pd.DataFrame:
    """Return each run's table, with its `run`, name, seed and parameters on every row.

    `file` is a CSV, TSV, JSON Lines or Avida table in each run's directory. It may contain `$seed`,
    a parameter or a glob. `options` go to pandas' reader. With no `file`, the table is what each
    run's function returned, or the metric of a search's command. If a search prunes trials,
    the column `pruned` marks them.

    Runs in other `states`, or without the file, add no rows. A warning counts them, and
    `.attrs["left_out"]` has each one's reason. A frame's stale runs are among them. A `dest_dir`
    is not compared with the current sources, but if the runs of one name had different ones, a
    warning says so, and the column `version` tells them apart.
    """
    selected_states = {states} if isinstance(states, str) else set(states)
    check_status_names(selected_states)
    selections = select_runs(where, dest_dir)
    runs = build_status_frame(selections, tables := read_tables(selections))
    # Until a run starts, its directory may hold the results of an earlier attempt.
    is_usable = runs["state"].isin(selected_states) & runs["started"].notna()
    left_out = _ReasonByRun(zip(runs.index[~is_usable], runs["state"][~is_usable], strict=True))
    runs = runs[is_usable]
    # A status frame repeats the ledger's commands, so it does not show that they differ.
    if not isinstance(where, pd.DataFrame) or "state" in where.columns:
        runs = add_versions(runs)
    trials = _read_trials([table.definitions for table in tables], runs)
    is_pruned = [bool(trial and trial[1].is_pruned) for trial in trials]
    if any(is_pruned) or any(trial and trial[0].pruner_file for trial in trials):
        runs = runs.assign(pruned=is_pruned)
    pattern = None if file is None else os.fspath(file)
    is_command = pattern is None and not runs["command"].map(_is_function).all()
    if is_command and not (trials and all(trials)):
        raise Error('`file` is required for shell-command runs, for example file="out.csv"')
    if pattern and os.path.isabs(pattern):
        raise Error(f"file is a path inside each run's directory, not {pattern}")
    patterns = (
        _substitute_variables(pattern, runs)
        if pattern and VARIABLE_PATTERN.search(pattern)
        else None
    )
    request = requests.Collect(runs["path"].tolist(), pattern, patterns, options)
    reply = _tabulate_metrics(trials) if is_command else transport.send_request(request)
    for row_number in set(range(len(runs))) - set(reply.row_owners.tolist()):
        has_file = row_number in reply.directories_with_file
        left_out[runs.index[row_number]] = f"no {'rows in ' if has_file else ''}{reply.file_name}"
    result = _join_parameters(runs, reply.row_owners, reply.table, selected_states != {DONE})
    result.attrs["left_out"] = left_out
    if left_out:
        _warn_of_left_out_runs(left_out)
    return result


def _read_trials(all_definitions: list[RunDefinitions], runs: pd.DataFrame) -> list[_Trial | None]:
    """Return an item for each run, or no items if there is no search."""
    trials = {
        (definitions.dest_dir, trial.run): (progress.search, trial.result)
        for definitions in all_definitions
        if definitions.trial_indexes
        for progress in transport.send_request(requests.ReadSearches(definitions.dest_dir)).searches
        for trial in progress.trials
    }
    return list(map(trials.get, zip(runs["dest_dir"], runs.index, strict=True))) if trials else []


def _tabulate_metrics(trials: list[_Trial | None]) -> CollectedTable:
    """A trial that did not finish has its last intermediate value."""
    rows = []
    for search, result in filter(None, trials):
        steps = result.intermediate_values
        value = steps.get(max(steps, default=0), np.nan) if result.value is None else result.value
        rows.append({search.metric.split(":", 1)[-1] or "value": value})
    return CollectedTable("", pd.DataFrame(rows), np.arange(len(rows)), set())


def add_versions(runs: pd.DataFrame, has_column: bool = True) -> pd.DataFrame:
    """Warn if the runs of a name had different sources. With `has_column`, the user gets those."""
    numbers: dict[object, int] = {}
    for path, rows in runs.groupby("dest_dir") if len(runs) else ():
        reply = transport.send_request(requests.ReadRunVersions(str(path), list(rows.index)))
        numbers |= {(path, run): number for run, number in reply.by_run.items()}
    if not numbers:
        return runs
    keys = zip(runs["dest_dir"], runs.index, strict=True)
    versions = np.array([numbers.get(key, 1) for key in keys])
    column = "source_version" if "version" in runs.columns else "version"
    column_hint = f"the column `{column}` tells them apart, and " if has_column else ""
    message = (
        f"the runs of {', '.join(runs['name'][versions > 1].unique()[:5])} had different sources; "
        f"{column_hint}get_provenance shows the differences"
    )
    warnings.warn_explicit(message, MixedVersions, "hpcnb.collect", 0)
    return runs.assign(**{column: versions})


def _is_function(command: Any) -> bool:
    return callable(command) or command.startswith(FUNCTION_PREFIX)


def _substitute_variables(pattern: str, runs: pd.DataFrame) -> list[str]:
    patterns, template = [], string.Template(pattern)
    for row in read_rows(runs):
        values = format_run_variables(row)
        if is_glob(pattern):
            values = {name: glob.escape(text) for name, text in values.items()}
        patterns.append(template.safe_substitute(values))
    return patterns


def _warn_of_left_out_runs(reason_by_run: dict[str, str]) -> None:
    example_by_reason = {reason: run for run, reason in reversed(reason_by_run.items())}
    summary = "; ".join(
        f"{reason}: {count:,} (such as {example_by_reason[reason]})"
        for reason, count in Counter(reason_by_run.values()).most_common()
    )
    # Unlike `warn`, this is shown at every call, not only at the first call from each line.
    message = f"{len(reason_by_run):,} run(s) are left out. {summary}"
    warnings.warn_explicit(message, LeftOut, "hpcnb.collect", 0)


def _join_parameters(
    runs: pd.DataFrame, row_owners: np.ndarray, table: pd.DataFrame, include_state: bool
) -> pd.DataFrame:
    excluded_columns = {"command", "after", "as_typed", *STATUS_COLUMNS}
    if include_state:
        excluded_columns.remove("state")
    # A setting gets a column only if the runs differ in it, as in a sweep over `ppn`.
    keys = [
        key
        for key in runs.columns
        if key not in excluded_columns and (key not in SETTING_COLUMNS or runs[key].nunique() > 1)
    ]
    parameters = runs[keys].reset_index()
    for key in parameters.columns[parameters.dtypes == "object"]:
        if pd.api.types.infer_dtype(parameters[key]) == "mixed-integer-float":
            parameters[key] = parameters[key].astype(float)  # so that it can be plotted
    parameters = parameters.take(row_owners).reset_index(drop=True)
    parameters.attrs = {}
    for key in parameters.columns.intersection(table.columns):
        if (parameters[key].astype(object) == table[key].astype(object)).all():
            table = table.drop(columns=key)
        else:
            table = table.rename(columns={key: f"{key}_result"})
    return pd.concat([parameters, table], axis=1)
