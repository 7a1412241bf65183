"""The state machine, and its conversion to and from the stored record."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcnb.ledger.records import RunRecord
from hpcnb.ledger.state import UNFINISHED_STATES
from hpcnb.runs.states import (
    ACTIVE_STATUSES,
    TRANSITIONS,
    IllegalTransitionError,
    RunState,
    RunStatus,
    Turn,
)

FIELD_STRATEGIES = {
    str: st.text(min_size=1, max_size=3),
    int: st.integers(1, 99),
    bool: st.booleans(),
}
# Every field gets a value, so that a field that is dropped or swapped is detected.
records = st.builds(
    RunRecord,
    **{
        name: FIELD_STRATEGIES.get(annotation, st.integers(1, 99))
        for name, annotation in RunRecord.__annotations__.items()
    }
    | {"state": st.sampled_from([status.value for status in TRANSITIONS])},
)
EVENTS = {
    "assign": lambda run: run.assign_job("tag.0"),
    "start": lambda run: run.start_segment(1, ""),
    "requeue": lambda run: run.requeue_segment(""),
    "next segment": lambda run: run.queue_next_segment(""),
    "next attempt": lambda run: run.queue_next_attempt(""),
    "finish": lambda run: run.record_outcome(RunStatus.DONE),
    "lose": lambda run: run.infer_outcome(RunStatus.LOST, ""),
    "accept": lambda run: run.override_outcome(RunStatus.DONE, ""),
}


@given(records)
def test_a_record_survives_conversion_to_a_state_and_back(record):
    converted = RunState.from_record(record).to_record()
    assert converted == record and type(converted.state) is str


def test_only_derived_statuses_are_missing_from_the_transition_table():
    assert set(RunStatus) - TRANSITIONS.keys() == {RunStatus.HELD, RunStatus.BLOCKED}
    assert set().union(*TRANSITIONS.values()) == TRANSITIONS.keys()
    assert ACTIVE_STATUSES & TRANSITIONS.keys() == UNFINISHED_STATES


@pytest.mark.parametrize("status", [RunStatus.NEW, RunStatus.WAITING, RunStatus.QUEUED])
def test_a_run_that_has_not_started_cannot_become_done(status):
    with pytest.raises(IllegalTransitionError, match=f"r_1 cannot go from {status} to done"):
        RunState(Turn("r_1", 1), status).record_outcome(RunStatus.DONE)


@given(st.lists(st.sampled_from(sorted(EVENTS)), max_size=12))
def test_a_run_that_has_ended_is_never_active_again_within_its_plan(event_names):
    run, has_ended = RunState(Turn("r_1", 1)), False
    for name in event_names:
        try:
            run = EVENTS[name](run)
        except IllegalTransitionError:
            continue
        assert not (has_ended and run.status in ACTIVE_STATUSES)
        has_ended = run.status not in ACTIVE_STATUSES
