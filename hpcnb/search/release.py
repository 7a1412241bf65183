"""The step of a search: giving its free slots to waiting trials, with their parameters.

A release is one ledger entry, with the sampler's next state. A crash before it changes nothing,
and of two processes that decide at once only one commits, so no trial is sampled twice.
"""

import importlib.util
lazy from collections.abc import Sequence

from hpcnb.ledger.records import AnyRecord, CancelRequested
from hpcnb.ledger.search_records import SamplerSaved, Search, TrialConcluded, TrialReleased
from hpcnb.ledger.state import LedgerState
from hpcnb.ledger.store import Ledger
from hpcnb.runs.dependencies import (
    find_releasable_trials,
    get_effective_status,
    get_status_overrides,
)
from hpcnb.runs.states import ACTIVE_STATUSES, FAILED, RunState
from hpcnb.runs.trial_results import encode_result
from hpcnb.search.history import list_trial_indexes, list_trials
from hpcnb.system import files
from hpcnb.system.log import log_warning
lazy from hpcnb.search.pickles import (
    load_search_object,
    pickle_search_object,
    store_search_file,
)
lazy from hpcnb.search.studies import SamplingSession

_MAX_REASON_LENGTH = 300


def count_free_slots(state: LedgerState, search: Search) -> int:
    overrides = get_status_overrides(state)
    return search.max_parallel - sum(
        get_effective_status(state, overrides, index) in ACTIVE_STATUSES
        for index in list_trial_indexes(state, search.name)
        if index not in state.unreleased_trials
    )


def release_trials(ledger: Ledger) -> bool:
    """Return whether any entry was committed. The caller holds the lock."""
    state = ledger.state
    entry_count, indexes_by_name = state.entry_count, dict[str, list[int]]()
    for index in find_releasable_trials(state):
        indexes_by_name.setdefault(state.specs[index].name, []).append(index)
    for name, indexes in indexes_by_name.items():
        if (slot_count := count_free_slots(state, state.searches[name])) > 0:
            sampler_file = state.sampler_files[name]
            ledger.commit_entry(_decide_releases(ledger, state.searches[name], indexes, slot_count))
            if state.sampler_files[name] != sampler_file:
                files.remove_if_exists(ledger.get_path("private", sampler_file))
    return state.entry_count > entry_count


def _decide_releases(
    ledger: Ledger, search: Search, indexes: list[int], slot_count: int
) -> list[AnyRecord]:
    """Resubmitted trials come first, since the sampler needs their results."""
    state = ledger.state
    new_indexes = [index for index in indexes if state.trials[state.runs[index]].parameters is None]
    resubmitted_indexes = sorted(set(indexes).difference(new_indexes))[:slot_count]
    records: list[AnyRecord] = [TrialReleased(state.runs[index]) for index in resubmitted_indexes]
    if new_indexes and len(records) < slot_count:
        if importlib.util.find_spec("optuna"):
            records += _sample_trials(ledger, search, new_indexes, slot_count - len(records))
        else:
            log_warning("Optuna is not installed, so this process cannot advance %s.", search.name)
    return records


def _sample_trials(
    ledger: Ledger, search: Search, indexes: Sequence[int], slot_count: int
) -> list[AnyRecord]:
    state, records = ledger.state, list[AnyRecord]()
    trials = list_trials(ledger.dest_dir, state, search.name)
    try:
        sampler_state = load_search_object(ledger, state.sampler_files[search.name])
        pruner = load_search_object(ledger, search.pruner_file) if search.pruner_file else None
        session = SamplingSession(search, sampler_state, pruner, trials)
        for trial in trials:
            if result := session.told_results.get(trial.run):
                key, text = trial.new_outcome_key, encode_result(result)
                records.append(TrialConcluded(trial.run, key, text))
        if session.is_exhausted:
            reason = "the sampler has exhausted the search space"
            records.append(CancelRequested([state.runs[index] for index in indexes], reason))
        for index in () if session.is_exhausted else indexes[:slot_count]:
            records.append(TrialReleased(state.runs[index], session.sample_trial()))
        sampler_data = pickle_search_object(session.get_sampler_state())
    except MemoryError:
        raise  # another process may have enough
    except Exception as error:  # a user's sampler can raise any exception
        reason = f"the sampler failed: {type(error).__name__}: {error}"[:_MAX_REASON_LENGTH]
        runs = (RunState.from_record(state.records[index]) for index in indexes)
        return [run.infer_outcome(FAILED, reason).to_record() for run in runs]
    return [*records, SamplerSaved(search.name, store_search_file(ledger, sampler_data))]
