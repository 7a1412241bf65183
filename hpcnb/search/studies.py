"""Optuna studies, built in memory from the ledger. Importing this module imports Optuna."""

import copy
import functools
import json
import logging
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Self

import optuna
from msgspec.structs import replace
from optuna.distributions import BaseDistribution, CategoricalDistribution, json_to_distribution
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from hpcnb.experiment.literals import format_literals
from hpcnb.experiment.values import is_integral_float
from hpcnb.ledger.search_records import Search, Trial
from hpcnb.runs.trial_results import TrialResult
from hpcnb.search.history import TrialSummary

_parse_distribution = functools.lru_cache(maxsize=1024)(json_to_distribution)
_parse_attributes = functools.lru_cache(maxsize=2**15)(json.loads)


class _SharedTrial(FrozenTrial):
    """The in-memory storage copies on write, so its deep copy of each template is only a cost."""

    def __deepcopy__(self, memo: object) -> Self:
        return copy.copy(self)


class _StoppableStudy(optuna.Study):
    """A sampler that has exhausted the space calls `stop`, which raises outside `optimize`."""

    is_stopped = False

    def stop(self) -> None:
        self.is_stopped = True


def _get_distributions(search: Search) -> dict[str, BaseDistribution]:
    return {item.name: _parse_distribution(item.distribution) for item in search.dimensions}


def _freeze_trial(
    trial_class: type[FrozenTrial], trial: TrialSummary, distributions: dict[str, BaseDistribution]
) -> FrozenTrial:
    result, state = trial.result, TrialState[trial.status]
    value = result.value if state == TrialState.COMPLETE else None
    if state == TrialState.PRUNED and result.intermediate_values:
        last_value = result.intermediate_values[max(result.intermediate_values)]
        value = last_value if last_value == last_value else None
    start_time = datetime.fromtimestamp(trial.start_time) if trial.start_time else datetime.now()
    end_time = datetime.fromtimestamp(trial.end_time) if trial.end_time else start_time
    return trial_class(
        number=-1,
        trial_id=-1,
        state=state,
        value=value,
        datetime_start=start_time,
        datetime_complete=end_time if state.is_finished() else None,
        params=trial.parameters,
        distributions=distributions,
        user_attrs={"run": trial.run},
        system_attrs=_parse_attributes(trial.attributes or "{}") | result.attributes,
        intermediate_values=result.intermediate_values,
    )


def _create_storage(
    search: Search, trials: Sequence[TrialSummary], trial_class: type[FrozenTrial] = _SharedTrial
) -> tuple[optuna.storages.InMemoryStorage, int, list[int]]:
    """Return the storage, the study's id and the trials' ids."""
    storage = optuna.storages.InMemoryStorage()
    logger = logging.getLogger(type(storage).__module__)
    logger.addFilter(log_filter := lambda _record: False)  # it announces each new study
    try:
        direction = optuna.study.StudyDirection[search.direction.upper()]
        study_id = storage.create_new_study([direction], search.name)
    finally:
        logger.removeFilter(log_filter)
    distributions = _get_distributions(search)
    templates = (_freeze_trial(trial_class, trial, distributions) for trial in trials)
    return storage, study_id, [storage.create_new_trial(study_id, item) for item in templates]


def build_study(search: Search, trials: Sequence[TrialSummary]) -> optuna.Study:
    """Return a study that shares no object with this process's caches."""
    return optuna.Study(search.name, _create_storage(search, trials, FrozenTrial)[0])


def evaluate_pruner(
    search: Search,
    pruner: BasePruner,
    trials: Sequence[TrialSummary],
    run: str,
    result: TrialResult,
) -> TrialResult:
    """Return the `result` of the running trial `run`, with the verdict on its latest value."""
    if (number := next((n for n, item in enumerate(trials) if item.run == run), None)) is None:
        return result
    trials = list(trials)
    trials[number] = replace(trials[number], status="RUNNING", result=result)
    storage, _, trial_ids = _create_storage(search, trials)
    study = optuna.Study(search.name, storage, optuna.samplers.RandomSampler(), pruner)
    is_pruned = bool(pruner.prune(study, storage.get_trial(trial_ids[number])))
    attributes = storage.get_trial_system_attrs(trial_ids[number])
    return replace(_add_attributes(trials[number], attributes), is_pruned=is_pruned)


def _add_attributes(trial: TrialSummary, attributes: dict[str, Any]) -> TrialResult:
    """Return the trial's result, with the `attributes` that were set after its sampling."""
    sampled = _parse_attributes(trial.attributes or "{}")
    added = {key: item for key, item in attributes.items() if sampled.get(key, sampled) != item}
    # As in Optuna's persistent storages, an attribute that is not JSON raises here.
    return replace(trial.result, attributes=json.loads(json.dumps(added)))


class SamplingSession:
    """Tells a sampler the outcomes that are new to it, and then asks it for parameters."""

    def __init__(
        self,
        search: Search,
        sampler_state: tuple[BaseSampler, dict[str, Any]],
        pruner: BasePruner | None,
        trials: Sequence[TrialSummary],
    ) -> None:
        self._search, self._distributions = search, _get_distributions(search)
        self._storage, self._study_id, trial_ids = _create_storage(
            search,
            [replace(item, status="RUNNING") if item.new_outcome_key else item for item in trials],
        )
        sampler, study_attributes = sampler_state
        for key, attribute in study_attributes.items():
            self._storage.set_study_system_attr(self._study_id, key, attribute)
        self._study = _StoppableStudy(search.name, self._storage, sampler, pruner)
        self.told_results: dict[str, TrialResult] = {}  # by run
        for number, trial in enumerate(trials):
            if trial.new_outcome_key:
                value = trial.result.value if trial.status == "COMPLETE" else None
                self._study.tell(number, value, TrialState[trial.status])
                attributes = self._storage.get_trial_system_attrs(trial_ids[number])
                self.told_results[trial.run] = _add_attributes(trial, attributes)

    @property
    def is_exhausted(self) -> bool:
        return self._study.is_stopped

    def get_sampler_state(self) -> tuple[BaseSampler, dict[str, Any]]:
        return self._study.sampler, self._storage.get_study_system_attrs(self._study_id)

    def sample_trial(self) -> Trial:
        trial = self._study.ask(self._distributions)
        values, parameters, literals = trial.params, dict[str, Any](), {}
        for dimension in self._search.dimensions:
            name, distribution = dimension.name, self._distributions[dimension.name]
            internal_value = distribution.to_internal_repr(values[name])
            value = distribution.to_external_repr(internal_value)  # never a NumPy scalar
            if isinstance(distribution, CategoricalDistribution):
                literals[name] = dimension.literals[int(internal_value)]
            elif isinstance(value, float):
                value = float(value)
                literals[name] = repr(value) if is_integral_float(value) else ""
            parameters[name] = value
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(
            self._study_id, trial.number
        )
        attributes = json.dumps(self._storage.get_trial_system_attrs(trial_id))
        as_typed = format_literals({name: text for name, text in literals.items() if text})
        return Trial(parameters, as_typed, attributes)
