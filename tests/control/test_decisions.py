"""`decide_actions` alone: every input is built in memory, with no directory and no scheduler."""

import copy

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcnb.backends.job import JobStatus
from hpcnb.control import actions
from hpcnb.control.decisions import decide_actions
from hpcnb.control.observations import (
    JobSurvey,
    Observations,
    QueueSnapshot,
    SubmitOutcome,
    SubmitResult,
)
from hpcnb.control.strategies import get_strategy
from hpcnb.control.view import BackendView, Caller
from hpcnb.ledger import records
from hpcnb.ledger.claims import CONTROLLER, ClaimHolder
from hpcnb.ledger.state import LedgerState
from hpcnb.runs.states import RunState

NOW = 1000
CLIENT = Caller()


def create_state(run_count, backend="slurm", largest_array=1000, **settings):
    group = records.SettingsGroup(
        records.SettingsRecord(backend, **settings), site=records.Site("site", largest_array)
    )
    specs = [records.RunSpec(f"r_{seed}", 1, "r", seed, 0, 0, {}) for seed in range(run_count)]
    state = LedgerState()
    state.apply_records(
        [records.Plan(1, NOW, "python", "", "", run_count, [group], [records.Program("")], specs)]
    )
    return state


def add_job(state, tag, kind, run_index=None, is_started=False):
    """Record a job of one element, whose scheduler id is its tag. Return its name."""
    job = f"{tag}.0"
    state.apply_records(
        [records.Submission(tag, kind, 1, 0, 1), records.SubmissionAccepted({job: tag})]
    )
    if run_index is not None:
        run = RunState.from_record(state.records[run_index]).assign_job(job)
        state.apply_records([(run.start_segment(NOW, "") if is_started else run).to_record()])
    return job


def create_status(tag, state, cause="", label="r"):
    return JobStatus(tag, f"{label}.{tag}", 0, state, cause)


def decide_once(state, observations, caller=CLIENT, may_submit=True):
    """Return the actions, and check that deciding changed neither input."""
    backend = state.get_settings(0).allocation.backend
    inputs_before = msgspec.msgpack.encode(state), copy.deepcopy(observations)
    view = BackendView(state, backend, "/nonexistent", caller)
    decided = decide_actions(view, observations, get_strategy(backend), may_submit)
    assert (msgspec.msgpack.encode(state), observations) == inputs_before
    return decided


def observe_survey(state, statuses, holders, survey_count=2, server_time=NOW):
    """Return observations that have all that reconciliation may ask for."""
    by_job = {f"{status.id}.0": status for status in statuses}
    jobs = state.get_live_jobs()
    return Observations(
        queue=QueueSnapshot(NOW, statuses),
        job_statuses=by_job,
        surveys=[JobSurvey(by_job, {}, server_time)] * survey_count,
        claim_holders=holders,
        has_orphans_by_job=dict.fromkeys(jobs, False),
        has_checkpoint_by_run=dict.fromkeys(state.runs, False),
        last_log_line_by_job=dict.fromkeys(jobs),
    )


def observe_for_dispatch(statuses=(), **fields):
    snapshot = QueueSnapshot(NOW, list(statuses))
    return Observations(
        wall_time=NOW, is_reconciled=True, has_submit_lock=True, queue=snapshot, **fields
    )


def apply_commits(state, decided):
    for action in decided:
        if isinstance(action, actions.CommitRecords | actions.RejectRuns):
            state.apply_records(action.records)


def test_absence_from_a_shared_snapshot_only_causes_a_fresh_query():
    state = create_state(1)
    add_job(state, "a", "runs", 0, is_started=True)
    assert decide_once(state, Observations()) == [actions.QueryQueue()]
    assert decide_once(state, Observations(queue=QueueSnapshot(NOW))) == [actions.SurveyJobs()]


def test_nothing_is_recorded_while_the_scheduler_is_unreachable():
    state = create_state(1)
    add_job(state, "a", "runs", 0)
    observations = Observations(queue=QueueSnapshot(NOW, problem="timed out"))
    assert decide_once(state, observations) == [actions.ReportUnreachable("timed out")]


def test_a_vanished_job_is_fenced_and_its_run_is_lost_only_after_the_grace_period():
    state = create_state(1, grace_seconds=60)
    job = add_job(state, "a", "runs", 0, is_started=True)
    assert decide_once(state, observe_survey(state, [], {})) == [actions.FenceClaims([job])]
    for elapsed, expected_status in ((0, "running"), (59, "running"), (60, "lost")):
        observations = observe_survey(state, [], {job: ClaimHolder(job)}, server_time=NOW + elapsed)
        apply_commits(state, decide_once(state, observations))
        assert state.records[0].state == expected_status


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        ("preempted", ("waiting", 2)),
        ("node", ("waiting", 2)),
        ("memory", ("failed", 1)),
        ("timeout", ("timeout", 1)),
        ("cancelled", ("cancelled", 1)),
    ],
)
def test_the_cause_of_a_jobs_end_decides_its_runs_next_state(cause, expected):
    state = create_state(1, grace_seconds=0)
    job = add_job(state, "a", "runs", 0, is_started=True)
    observations = observe_survey(
        state, [create_status("a", "ended", cause)], {job: ClaimHolder(job)}
    )
    apply_commits(state, decide_once(state, observations))
    assert (state.records[0].state, state.records[0].attempt) == expected
    assert not state.get_live_jobs()


@pytest.mark.parametrize(("run_job_state", "is_stopped"), [("ended", True), ("running", False)])
def test_the_experiment_stops_only_if_more_than_the_watchdog_was_cancelled(
    run_job_state, is_stopped
):
    state = create_state(2)
    job, watchdog = add_job(state, "a", "runs", 0, is_started=True), add_job(state, "w", "watchdog")
    statuses = [
        create_status("a", run_job_state, "cancelled"),
        create_status("w", "ended", "cancelled"),
    ]
    holders = {job: ClaimHolder(job), watchdog: CONTROLLER}
    first_survey = observe_survey(state, statuses, holders, survey_count=1)
    assert decide_once(state, first_survey) == [actions.SurveyJobs(delay_seconds=1)]
    decided = decide_once(state, observe_survey(state, statuses, holders))
    apply_commits(state, decided)
    assert (1 in state.cancel_reasons) == is_stopped
    assert (actions.StopStarvedExperiments() in decided) == is_stopped


def test_a_job_whose_processes_survive_has_not_ended():
    state = create_state(1, "local")
    job = add_job(state, "a", "pool", 0, is_started=True)
    observations = observe_survey(state, [create_status("a", "ended")], {job: ClaimHolder(job)})
    observations.has_orphans_by_job = {}
    assert decide_once(state, observations) == [actions.KillOrphanProcesses([job])]
    observations.has_orphans_by_job = {job: True}
    apply_commits(state, decide_once(state, observations))
    assert state.records[0].state == "running" and job in state.get_live_jobs()


def test_status_submits_nothing():
    decided = decide_once(create_state(3), observe_for_dispatch(), may_submit=False)
    assert decided == [actions.FinishStep()]


def test_submission_needs_the_lock_then_a_fresh_queue_and_starts_with_the_watchdog():
    state, observations = create_state(3), observe_for_dispatch()
    observations.has_submit_lock = None
    assert decide_once(state, observations) == [actions.AcquireSubmitLock()]
    observations.has_submit_lock, observations.queue = True, None
    assert decide_once(state, observations) == [actions.QueryQueue(fresh=True)]
    [action] = decide_once(state, observe_for_dispatch())
    assert (action.kind, action.schedule.delay_seconds) == ("watchdog", 20)


@given(st.integers(1, 60), st.integers(4, 30), st.integers(0, 35), st.integers(1, 9))
def test_arrays_respect_max_queue_and_assign_each_run_once(
    run_count, max_queue, foreign_count, largest_array
):
    state = create_state(run_count, largest_array=largest_array, max_queue=max_queue)
    add_job(state, "w", "watchdog")
    statuses = [create_status(f"other{index}", "queued") for index in range(foreign_count)]
    statuses.append(create_status("w", "queued", label="hpcnb-watchdog"))
    decided = decide_once(state, observe_for_dispatch(statuses))
    arrays = [action for action in decided if isinstance(action, actions.SubmitJob)]
    expected_count = min(run_count, max(max_queue - 2 - len(statuses), 0))
    assert [*array.run_indexes for array in arrays] == list(range(expected_count))
    assert all(array.count == len(array.run_indexes) <= largest_array for array in arrays)
    assert (actions.SetStarved(True) in decided) == (expected_count == 0)


def test_a_refused_array_is_halved_until_one_job_is_refused():
    state = create_state(8)
    add_job(state, "w", "watchdog")
    observations, counts = observe_for_dispatch(), []
    while isinstance(action := decide_once(state, observations)[0], actions.SubmitJob):
        counts.append(action.count)
        observations.submit_results.append(SubmitResult(action, SubmitOutcome.QUEUE_FULL, "full"))
    apply_commits(state, [action])
    assert counts == [8, 4, 2, 1]
    assert "full" in state.notices["slurm"] and state.queue_limits["slurm"].job_count == 0


@pytest.mark.parametrize(
    ("on_compute_node", "expected_status"), [(False, "new"), (True, "waiting")]
)
def test_a_rejection_is_final_unless_a_compute_node_received_it(on_compute_node, expected_status):
    state = create_state(2)
    add_job(state, "w", "watchdog")
    rejection = SubmitResult(actions.SubmitJob("runs", 2, [0, 1]), SubmitOutcome.REJECTED, "denied")
    observations = observe_for_dispatch(submit_results=[rejection])
    apply_commits(state, decide_once(state, observations, Caller(on_compute_node=on_compute_node)))
    assert [record.state for record in state.records] == [expected_status] * 2
    assert ("from cron" in state.notices.get("slurm", "")) == on_compute_node


def test_an_idle_watchdog_is_fenced_and_recorded_before_it_is_cancelled():
    state = create_state(1)
    watchdog = add_job(state, "w", "watchdog")
    state.apply_records([records.CancelRequested(["r_0"], "by the user")])
    observations = Observations(is_reconciled=True)
    assert decide_once(state, observations) == [actions.FenceClaims([watchdog])]
    observations.claim_holders[watchdog] = CONTROLLER
    assert decide_once(state, observations) == [
        actions.CommitRecords([records.JobEnded(watchdog)]),
        actions.CancelJobs([watchdog]),
    ]


def test_the_local_strategy_frees_a_dead_engines_claim_and_starts_one_engine():
    state, observations = create_state(2, "local"), Observations(is_reconciled=True)
    assert decide_once(state, observations) == [actions.ReadRunClaims([0, 1])]
    observations.claimed_ready_runs = [1]
    observations.claim_holders[state.records[1].claim_name] = ClaimHolder("dead.0")
    apply_commits(state, decide_once(state, observations))
    assert [record.turn for record in state.records] == [0, 1]
    assert decide_once(state, observations) == [actions.SubmitJob("pool", 1, [0])]
    add_job(state, "a", "pool")
    assert decide_once(state, observations) == [actions.FinishStep()]


@pytest.mark.parametrize(("cause", "is_replaced"), [("exited", True), ("", False)])
def test_a_watchdog_that_is_known_to_have_died_is_replaced_within_its_grace_period(
    cause, is_replaced
):
    state = create_state(1)
    add_job(state, "a", "runs", 0, is_started=True)
    watchdog = add_job(state, "w", "watchdog")
    state.apply_records([records.JobMissing(watchdog, NOW, cause)])
    decided = decide_once(state, observe_for_dispatch([create_status("a", "running")]))
    kinds = [action.kind for action in decided if isinstance(action, actions.SubmitJob)]
    assert kinds == (["watchdog"] if is_replaced else [])
