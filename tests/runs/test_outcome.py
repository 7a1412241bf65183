"""The rules that take a run from one turn to the next, on any sequence of segment results."""

from typing import get_args

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from hpcnb.backends.job import Cause
from hpcnb.experiment.settings import Settings
from hpcnb.ledger.records import JobMissing
from hpcnb.runs.outcome import SegmentResult, conclude_segment
from hpcnb.runs.recovery import recover_from_ended_job
from hpcnb.runs.states import RunState, Turn

rare_flags = st.sampled_from([False, False, True])
segment_results = st.builds(
    SegmentResult,
    exit_status=st.sampled_from([0, 0, 1, 85, 137]),
    failed_steps=st.lists(st.tuples(st.sampled_from([1, 85]), st.just("x")), max_size=1),
    error_message=st.sampled_from(["", "", "background process"]),
    cancel_reason=st.sampled_from(["", "", "", "by the user"]),
    interrupted=rare_flags,
    timed_out=rare_flags,
    restore_failed=rare_flags,
    has_checkpoint=st.booleans(),
    has_new_checkpoint=rare_flags,
    # The files never change, so no run may continue indefinitely.
    progress_digest=st.sampled_from(["a.1", "a.2"]),
)
causes = st.sampled_from(get_args(Cause))


def ensure_started(run):
    return run if run.status == "running" else run.start_segment(1, "")


def supersedes_state(new, old):
    return new.to_record().supersedes_record(old.to_record())


@given(segment_results, causes, st.booleans())
def test_done_needs_a_clean_result_and_a_cancel_is_final(result, cause, has_checkpoint):
    run = ensure_started(RunState(Turn("r_1", 1)))
    concluded = conclude_segment(run, result, Settings.from_values({"retries": 1}))
    outcome_fields = replace(
        result, has_checkpoint=False, has_new_checkpoint=False, progress_digest=""
    )
    assert (concluded.status == "done") == (outcome_fields == SegmentResult())
    assert supersedes_state(concluded, run)
    assert not result.cancel_reason or concluded.status == "cancelled"
    recovered = recover_from_ended_job(
        run, JobMissing("j", 0, cause), "", has_checkpoint, False, Settings()
    )
    assert recovered.status != "done" and supersedes_state(recovered, run)
    assert cause not in ("", "cancelled") or recovered.status != "waiting"


@given(st.lists(st.one_of(segment_results, causes), min_size=1, max_size=3))
def test_a_run_that_makes_no_progress_is_not_retried_indefinitely(cycle):
    run, has_checkpoint = RunState(Turn("r_1", 1)), False
    for turn in range(400):
        event = cycle[turn % len(cycle)]
        if is_result := isinstance(event, SegmentResult):
            has_checkpoint |= event.requests_continuation or event.has_new_checkpoint
            result = replace(event, has_checkpoint=has_checkpoint)
            run = conclude_segment(
                ensure_started(run), result, Settings.from_values({"retries": 2})
            )
        if run.status == "running" or not is_result:
            job = JobMissing("j", 0, "preempted" if is_result else event)
            run = recover_from_ended_job(
                ensure_started(run), job, "", has_checkpoint, False, Settings()
            )
        if run.status != "waiting":
            break
    assert run.status != "waiting"
