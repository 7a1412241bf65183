"""Building the request of `submit_search`. Importing this module imports Optuna."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, TPESampler

from hpcnb.api.definitions import define_selection
from hpcnb.api.search_space import SearchSpace
from hpcnb.api.selection import select_runs
from hpcnb.engine.trial_function import TrialFunction
from hpcnb.errors import Error
from hpcnb.experiment.introspection.fingerprint import compute_fingerprint
from hpcnb.experiment.setting_parsers import parse_settings
from hpcnb.experiment.sweep import sweep
from hpcnb.experiment.values import check_name, check_run_count
from hpcnb.ledger.search_records import Search
from hpcnb.runs.trial_metrics import check_command_metric
from hpcnb.search.pickles import pickle_search_object, unpickle_search_object
from hpcnb.service.requests import SubmitSearch


def _parse_count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise Error(f"{name} must be an integer of at least 1, not {value!r}")
    return int(value)


def _pickle_argument(name: str, value: Any, base_class: type, state: Any) -> bytes:
    if not isinstance(value, base_class):
        raise Error(f"{name} must be an instance of a class in optuna.{name}s, not {value!r}")
    try:
        return pickle_search_object(state)
    except Exception as error:  # a user's __reduce__ can raise any exception
        raise Error(f"{name} cannot be pickled, so no job could use it: {error}") from None


def _build_examples(
    name: str, command: Any, space: SearchSpace, metric: str, settings: Mapping[str, Any]
) -> pd.DataFrame:
    columns = space.build_example_columns()
    axes: dict[str, Any] = {key: [0] for key in columns.columns.drop("as_typed")}
    axes |= {
        key: settings[key]
        for key in ("after", "setup", "source_files", "expect_file")
        if settings.get(key)
    }
    # It rejects an invalid command, and a parameter that is unused or was meant as a setting.
    first_run = sweep("trial", command, 0, **axes).iloc[0]
    if not callable(command):
        check_command_metric(metric)
    elif inspect.isgeneratorfunction(command) or inspect.isasyncgenfunction(command):
        raise Error(f"{command.__name__} is a generator function; call report_metric, not `yield`")
    else:
        command = TrialFunction(command, metric, space.objects)
    return columns.assign(
        name=name,
        seed=range(len(columns)),
        command=[command] * len(columns),
        after=first_run.get("after"),
    )


def build_search_request(
    name: str,
    command: str | Callable[..., Any],
    search_space: Mapping[str, Any],
    trial_count: int,
    max_parallel: int,
    metric: str | None,
    direction: str,
    sampler: Any,
    pruner: Any,
    on_change: str,
    dry_run: bool,
    settings: Mapping[str, Any],
) -> SubmitSearch:
    if not isinstance(name, str):
        raise Error(f"name must be a string, not {name!r}")
    check_name(name)
    check_run_count(trial_count := _parse_count("trial_count", trial_count))
    max_parallel = _parse_count("max_parallel", max_parallel)
    if direction not in ("minimize", "maximize"):
        raise Error(f'direction must be "minimize" or "maximize", not {direction!r}')
    if metric is not None and not (isinstance(metric, str) and metric):
        raise Error(f"metric must be a name or None, not {metric!r}")
    overrides = parse_settings({key: value for key, value in settings.items() if key != "after"})
    space = SearchSpace(search_space, callable(command))
    examples = _build_examples(name, command, space, metric or "", settings)
    (selection,) = select_runs(examples, overrides.get("dest_dir"))
    batch = define_selection(selection)

    sampler = TPESampler() if sampler is None else sampler
    sampler_data = _pickle_argument("sampler", sampler, BaseSampler, (sampler, {}))
    (reseeded_sampler := unpickle_search_object(sampler_data)[0]).reseed_rng()
    pruner_data = b"" if pruner is None else _pickle_argument("pruner", pruner, BasePruner, pruner)
    search = Search(
        name,
        space.build_dimensions(batch.runs),
        metric or "",
        direction,
        max_parallel,
        compute_fingerprint(sampler).digest,
        compute_fingerprint(pruner).digest if pruner_data else "",
    )
    return SubmitSearch(
        selection.dest_dir, search, batch, trial_count, sampler_data,
        pickle_search_object((reseeded_sampler, {})), pruner_data, overrides, on_change, dry_run,
    )  # fmt: skip
