"""Reading searches, and treating their trials correctly in the requests for ordinary runs."""

from msgspec.structs import replace

from hpcnb.errors import Error
from hpcnb.experiment.definitions import DefinitionBatch, RunDefinition
from hpcnb.ledger.state import LedgerState
from hpcnb.ledger.store import open_ledger
from hpcnb.search.history import list_trial_indexes, list_trials
from hpcnb.service.parameter_changes import iter_parameter_differences
from hpcnb.service.replies import Searches, SearchProgress


def read_searches(dest_dir: str) -> Searches:
    ledger, searches = open_ledger(dest_dir), []
    with ledger.thread_lock:
        state = ledger.refresh_state(reads_journals=False)
        for name, search in state.searches.items():
            if trial_count := len(list_trial_indexes(state, name)):
                trials = list_trials(dest_dir, state, name)
                searches.append(SearchProgress(search, trial_count, trials))
    return Searches(searches)


def _get_dimension_names(state: LedgerState, search_name: str) -> set[str]:
    return {dimension.name for dimension in state.searches[search_name].dimensions}


def assign_stored_parameters(state: LedgerState, definition: RunDefinition) -> RunDefinition:
    """Return a trial's definition with the values that its search has chosen, if it has yet."""
    spec = state.specs[state.run_indexes[definition.run]]
    names = _get_dimension_names(state, spec.name)
    parameters = {key: value for key, value in definition.parameters.items() if key not in names}
    parameters |= {key: value for key, value in spec.parameters.items() if key in names}
    return replace(definition, parameters=parameters, as_typed=spec.as_typed, inferred_names=())


def complete_trial_rows(dest_dir: str, batch: DefinitionBatch) -> DefinitionBatch:
    """A frame may have been read before its trials were sampled, but must not contradict them."""
    ledger = open_ledger(dest_dir)
    with ledger.thread_lock:
        if not (state := ledger.refresh_state(reads_journals=False)).trials:
            return batch
        search_names = {state.specs[state.run_indexes[run]].name for run in state.trials}
        return replace(
            batch,
            runs=[
                _complete_row(state, run) if run.name in search_names else run for run in batch.runs
            ],
        )


def _complete_row(state: LedgerState, definition: RunDefinition) -> RunDefinition:
    if definition.run not in state.trials:
        raise Error(
            f"{definition.run} has the name of a search, but is not one of its trials; give it "
            "another name, or call submit_search to add trials"
        )
    spec = state.specs[state.run_indexes[definition.run]]
    names = _get_dimension_names(state, spec.name)
    for name, old, new in iter_parameter_differences(spec, state.get_group(spec), definition, True):
        if name in names:
            raise Error(
                f"{spec.run} is a trial, whose search chose {old!r} for {name}, but the frame has "
                f"{new!r}; use the frame that status returns, or give the run another name"
            )
    return assign_stored_parameters(state, definition)
