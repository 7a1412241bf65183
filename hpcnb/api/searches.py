"""Searches: `submit_search` and `load_study`."""

import importlib.util
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from hpcnb.api import transport
from hpcnb.api.collection import add_versions
from hpcnb.api.monitoring import status
from hpcnb.api.reporting import print_preview, print_summary
from hpcnb.api.selection import DestDir, Selection, Where
from hpcnb.api.status_frame import build_status_frame
from hpcnb.errors import Error, format_suggestion
from hpcnb.runs.states import DONE, STALE
from hpcnb.service import requests
from hpcnb.service.replies import SearchProgress
lazy from hpcnb.api.search_submission import build_search_request
lazy from hpcnb.search.studies import build_study


def require_optuna() -> None:
    """Raise `Error` unless Optuna is installed."""
    if not importlib.util.find_spec("optuna"):
        raise Error("searches need Optuna: pip install 'hpcnb[search]'")


def submit_search(
    name: str,
    command: str | Callable[..., Any],
    search_space: Mapping[str, Any],
    trial_count: int,
    max_parallel: int,
    metric: str | None = None,
    direction: str = "minimize",
    sampler: Any = None,
    pruner: Any = None,
    *,
    on_change: str = "refuse",
    dry_run: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> pd.DataFrame:
    """Submit an Optuna search, and return its trials' status at once. The notebook may then close.

    `search_space` maps each parameter to `(low, high)`, a list of choices or an Optuna
    distribution. The trials are the runs `NAME_0`, `NAME_1`, and so on. Each gets its parameters
    when one of the `max_parallel` slots becomes free.

    A function returns the objective's value, or a dict with the key `metric`. A command prints
    the value last, or prints `METRIC=VALUE`; a `metric` such as "out.csv:loss" reads a file.
    `sampler` is Optuna's TPE by default. Trials are pruned only if there is a `pruner`.

    Calling this again runs nothing twice, and a higher `trial_count` continues the search. If the
    command, its sources or the space have changed, this raises, unless `on_change` is "rerun",
    which starts again, or "keep". `settings`, `dry_run` and `quiet` are those of `submit`.
    """
    require_optuna()
    if on_change not in ("refuse", "rerun", "keep"):
        raise Error(f'on_change must be "refuse", "rerun" or "keep", not {on_change!r}')
    request = build_search_request(
        name, command, search_space, trial_count, max_parallel, metric, direction, sampler, pruner,
        on_change, dry_run, settings,
    )  # fmt: skip
    summary = transport.send_request(request)
    if dry_run:
        print_preview(summary)
    elif not quiet:
        print_summary(summary, request.trial_count - summary.submitted_count)
    runs = build_status_frame([Selection(request.dest_dir)], [summary.table], check_ledger=False)
    return runs[runs["name"] == name]


def read_searches(dest_dir: str) -> list[SearchProgress]:
    """Return the searches of a resolved `dest_dir`, as of the last read of its status."""
    return transport.send_request(requests.ReadSearches(dest_dir)).searches


def load_study(runs: Where, *, name: str | None = None, dest_dir: DestDir = None) -> Any:
    """Return a search as an `optuna.Study` in memory, with the trials that have been sampled.

    `runs` is a `dest_dir`, or any rows of one search; `name` selects one of several. A trial's
    `user_attrs["run"]` is its run. The study is a copy: call this again to see later trials.
    """
    require_optuna()
    frame = status(runs, dest_dir=dest_dir)
    matches = [
        (rows[rows["name"] == progress.search.name], progress)
        for path, rows in frame.groupby("dest_dir")
        for progress in read_searches(str(path))
        if (rows["name"] == progress.search.name).any()
    ]
    names = [progress.search.name for _, progress in matches]
    if not names:
        raise Error("none of these runs is a trial of a search")
    if name is not None and name not in names:
        raise Error(f"there is no search named {name!r}{format_suggestion(name, names)}")
    matches = [match for match in matches if name in (None, match[1].search.name)]
    if len(matches) > 1:
        raise Error(f"the runs belong to the searches {', '.join(names)}; select one with name=")
    rows, progress = matches[0]
    if len(stale_rows := rows[rows["state"] == STALE]):
        example = f"{stale_rows.index[0]}: {stale_rows['reason'].iloc[0]}"
        warnings.warn(f"{len(stale_rows):,} trial(s) are stale, such as {example}", stacklevel=2)
    add_versions(rows[rows["state"].isin((DONE, STALE))], has_column=False)
    return build_study(progress.search, progress.trials)
