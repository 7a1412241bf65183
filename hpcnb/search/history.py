"""A search's trials as its study has them. Their states are derived from their runs' states."""

import functools
lazy from typing import Any, Literal

import msgspec

from hpcnb.ledger.state import LedgerState
from hpcnb.runs.dependencies import get_effective_status, get_status_overrides
from hpcnb.runs.states import ACTIVE_STATUSES, DONE
from hpcnb.runs.trial_results import (
    TrialResult,
    decode_result,
    encode_result,
    read_partial_result,
    read_stored_result,
)
from hpcnb.system.client_cache import refresh_path

type TrialStatus = Literal["RUNNING", "COMPLETE", "PRUNED", "FAIL"]


class TrialSummary(msgspec.Struct, frozen=True, gc=False):
    run: str
    status: TrialStatus
    parameters: dict[str, Any]
    attributes: str  # as in `Trial`
    result: TrialResult
    start_time: float | None
    end_time: float | None
    new_outcome_key: str = ""  # set if it has ended, and the sampler has not been told


def list_trial_indexes(state: LedgerState, search_name: str) -> list[int]:
    indexes = map(state.run_indexes.__getitem__, state.trials)
    return [index for index in indexes if state.specs[index].name == search_name]


def _read_result(dest_dir: str, run: str, is_done: bool) -> TrialResult:
    refresh_path(dest_dir, f"{run}/")
    return (read_stored_result if is_done else read_partial_result)(f"{dest_dir}/{run}")


@functools.lru_cache(maxsize=2**15)
def _read_final_result(dest_dir: str, run: str, is_done: bool, _version: object) -> str:
    return encode_result(_read_result(dest_dir, run, is_done))


def list_trials(dest_dir: str, state: LedgerState, search_name: str) -> list[TrialSummary]:
    """Return the trials that have parameters, in the order of their numbers in the study.

    Only those whose results are not in the ledger yet are read from their directories.
    """
    overrides, summaries = get_status_overrides(state), []
    for index in list_trial_indexes(state, search_name):
        record = state.records[index]
        if (trial := state.trials[record.run]).parameters is None:
            continue
        run_status = get_effective_status(state, overrides, index)
        is_active, is_done = run_status in ACTIVE_STATUSES, run_status == DONE
        outcome_key = "" if is_active else f"{record.plan}.{record.turn} {run_status}"
        if outcome_key and outcome_key == trial.outcome_key:
            result, outcome_key = decode_result(trial.result), ""
        elif record.started is None:  # the directory may be an earlier attempt's
            result = TrialResult()
        elif is_active:
            result = _read_result(dest_dir, record.run, False)
        else:
            result = decode_result(_read_final_result(dest_dir, record.run, is_done, record))
        status: TrialStatus = "RUNNING" if is_active else "FAIL"
        if is_done and (result.is_pruned or result.value is not None):
            status = "PRUNED" if result.is_pruned else "COMPLETE"
        summaries.append(
            TrialSummary(
                record.run, status, trial.parameters, trial.attributes, result,
                record.started, record.ended, outcome_key,
            )
        )  # fmt: skip
    return summaries
