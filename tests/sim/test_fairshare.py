"""Cook's rules, on cases small enough to compute manually."""

import pytest

from hpcnb import sim

PREEMPTED = "Preempted by rebalancer"
# The counter exceeds 15 s in the third cycle, so the rebalancer runs at 20 s, 50 s, 80 s, ...
FREQUENT_REBALANCING = sim.Config(
    cycle_step_ms=10_000, time_ms_between_rebalancing=15_000, shares={"default": {"cpus": 1}}
)


def test_each_cycle_action_takes_one_millisecond(make_trace):
    trace = make_trace(("a", "u", 0, 15, 1), ("b", "u", 0, 9.996, 1), ("c", "u", 12, 1, 1))
    tasks = sim.simulate(trace, sim.hosts(1, 4), cycle_step_ms=10_000).tasks
    # b is due at 10,001, which is not strictly before the second cycle's completions.
    assert tasks[["submit_time_ms", "start_time_ms", "end_time_ms"]].values.tolist() == [
        [1, 5, 20_002],
        [2, 5, 20_002],
        [20_001, 20_004, 30_001],
    ]


def test_clock_is_monotonic_after_a_cycle_longer_than_the_step(make_trace):
    trace = make_trace(*[(index, "u", 0, 0, 1) for index in range(50)])
    tasks = sim.simulate(trace, sim.hosts(1, 1), cycle_step_ms=5).timeline
    assert (tasks.overhead > 0).all()
    assert (tasks.start_time_ms[1:].to_numpy() > tasks.end_time_ms[:-1].to_numpy()).all()


def list_jobs_started_at_zero(trace, cpus, **settings):
    tasks = sim.simulate(trace, sim.hosts(1, cpus), **settings).tasks
    return sorted(tasks.job_id[tasks.start_time_ms == 0])


def test_shares_weight_the_queue_and_ties_go_to_the_last_selected_user(make_trace):
    trace = make_trace(*[(f"{user}{index}", user, 0, 10, 1) for user in "ab" for index in range(4)])
    assert list_jobs_started_at_zero(trace, 1) == ["a0"]
    assert list_jobs_started_at_zero(trace, 3) == ["a0", "b0", "b1"]
    shares = {"default": {"cpus": 1}, "a": {"cpus": 3}}
    assert list_jobs_started_at_zero(trace, 4, shares=shares) == ["a0", "a1", "a2", "b0"]


def test_ranking_uses_the_dominant_resource(make_trace):
    trace = make_trace(
        ("a0", "a", 0, 9, 1), ("b0", "b", 0, 9, 1), ("b1", "b", 0, 9, 1), mem=[3000, 1, 1]
    )
    assert list_jobs_started_at_zero(trace, 2) == ["b0", "b1"]  # 3000 / 4000 is above 2 / 4


def test_priority_applies_only_within_one_user(make_trace):
    rows = ("low", "a", 0, 9, 1), ("high", "a", 0, 9, 1), ("other", "b", 0, 9, 1)
    assert list_jobs_started_at_zero(make_trace(*rows, priority=[60, 90, 1]), 2) == [
        "high",
        "other",
    ]


def test_jobs_use_the_most_utilised_host_and_ties_go_to_the_last(make_trace):
    trace = make_trace(("a", "u", 0, 9, 3), ("b", "u", 0, 9, 2), ("c", "u", 0, 9, 1))
    assert sim.simulate(trace, sim.hosts(3, 4)).tasks.hostname.tolist() == ["2", "1", "2"]


def test_fitness_threshold_stops_the_search_after_a_batch_of_hosts(make_trace):
    trace, hosts = make_trace(("a", "u", 0, 9, 4)), sim.hosts(25, 4)
    for fitness_threshold, expected_host in ((0.4, "9"), (0.5, "24")):
        assert (
            sim.simulate(trace, hosts, good_enough_fitness=fitness_threshold).tasks.hostname[0]
            == expected_host
        )


def test_scaleback_shrinks_the_window_while_the_head_is_blocked(make_trace, get_attempts):
    small_jobs = [(f"s{index}", "u", 0, 1000, 1) for index in range(9)]
    trace = make_trace(("blocker", "u", 0, 1000, 10), ("head", "u", 0, 1, 20), *small_jobs)
    settings = {"cycle_step_ms": 10_000, "max_jobs_considered": 4, "scaleback": 0.5}
    attempts = get_attempts(sim.simulate(trace, sim.hosts(1, 20), **settings))
    # The window is 4 (the head, blocker, starts), 4, 2, 1 (nothing starts, so it resets), 4, 2.
    assert [attempts[f"s{index}"][0][0] for index in range(9)] == [0, 0, 10, 10, 10, 20, 40, 40, 40]


def test_rebalancer_preempts_the_task_with_the_highest_dru(make_trace, get_attempts):
    trace = make_trace(("a1", "a", 0, 95, 1), ("a2", "a", 0, 95, 1), ("b", "b", 5, 15, 1))
    result = sim.simulate(trace, sim.hosts(1, 2), FREQUENT_REBALANCING)
    # a2 has DRU 2 and b would have 1. b starts at the next match, and a2 restarts after it.
    assert get_attempts(result, "reason") == {
        "a1": [(0, 100, "")],
        "a2": [(0, 20, PREEMPTED), (50, 150, "")],
        "b": [(30, 50, "")],
    }
    assert result.tasks.end_time_ms[1] == 20_004
    assert result.tasks.submit_time_ms.tolist() == [1, 2, 10_001, 2]
    assert result.scorecard().cpu_hours_preemption == pytest.approx(19_999 / 3.6e6)


@pytest.mark.parametrize(
    "setting", [{"min_dru_diff": 1}, {"safe_dru_threshold": 2.1}, {"max_preemption": 0}]
)
def test_thresholds_prevent_preemption(make_trace, get_attempts, setting):
    trace = make_trace(("a1", "a", 0, 95, 1), ("a2", "a", 0, 95, 1), ("b", "b", 5, 15, 1))
    assert get_attempts(sim.simulate(trace, sim.hosts(1, 2), FREQUENT_REBALANCING, **setting))[
        "b"
    ] == [(100, 120)]


@pytest.mark.parametrize(("max_preemption", "expected_victims"), [(1, ["a3"]), (2, ["a2", "a3"])])
def test_max_preemption_limits_the_waiting_jobs_considered(
    make_trace, max_preemption, expected_victims
):
    running_jobs = [(f"a{index}", "a", 0, 35, 1) for index in range(4)]
    trace = make_trace(*running_jobs, ("b", "b", 5, 5, 1), ("c", "c", 5, 5, 1))
    tasks = sim.simulate(
        trace, sim.hosts(1, 4), FREQUENT_REBALANCING, max_preemption=max_preemption
    ).tasks
    assert tasks.job_id[tasks.reason == PREEMPTED].tolist() == expected_victims


def test_host_with_two_preempted_tasks_is_reserved(make_trace, get_attempts):
    running_jobs = [(f"a{index}", "a", 0, 500, 1) for index in range(4)]
    trace = make_trace(*running_jobs, ("wide", "b", 5, 5, 2), ("newcomer", "c", 25, 5, 1))
    attempts = get_attempts(sim.simulate(trace, sim.hosts(1, 4), FREQUENT_REBALANCING))
    # newcomer ranks first at 30 s, with DRU 1 against 2, but may not use the host.
    assert (attempts["a2"][0], attempts["a3"][0]) == ((0, 20), (0, 20))
    assert (attempts["wide"], attempts["newcomer"]) == ([(30, 40)], [(40, 50)])


def test_free_capacity_is_used_before_preemption(make_trace):
    trace = make_trace(
        ("a1", "a", 0, 95, 1), ("a2", "a", 0, 95, 1), *[(index, index, 15, 5, 1) for index in "bc"]
    )
    tasks = sim.simulate(trace, sim.hosts(2, 2), FREQUENT_REBALANCING, max_jobs_considered=1).tasks
    assert tasks.reason.tolist() == [""] * 4


@pytest.mark.parametrize(
    ("limit", "disable_mea_culpa", "retries", "expected_reasons"),
    [
        (5, False, 1, [PREEMPTED, PREEMPTED, ""]),
        (-1, False, 1, [PREEMPTED, PREEMPTED, ""]),
        (1, False, 1, [PREEMPTED, PREEMPTED]),
        (1, False, 2, [PREEMPTED, PREEMPTED, ""]),
        (5, True, 1, [PREEMPTED]),
    ],
)
def test_preemptions_are_not_attempts_up_to_the_mea_culpa_limit(
    make_trace, limit, disable_mea_culpa, retries, expected_reasons
):
    rows = ("a1", "a", 0, 900, 1), ("a2", "a", 0, 95, 1), ("b", "b", 5, 5, 1), ("c", "c", 65, 5, 1)
    trace = make_trace(*rows, max_retries=retries, disable_mea_culpa=disable_mea_culpa)
    tasks = sim.simulate(
        trace, sim.hosts(1, 2), FREQUENT_REBALANCING, mea_culpa_failure_limit=limit
    ).tasks
    assert tasks.reason[tasks.job_id == "a2"].tolist() == expected_reasons


@pytest.mark.parametrize("status", ["failed", "killed", "lost", "error"])
def test_failed_job_is_retried_on_a_different_host(make_trace, get_attempts, status):
    result = sim.simulate(
        make_trace(("a", "u", 0, 7, 1), status=status, max_retries=2), sim.hosts(3, 1)
    )
    assert get_attempts(result, "hostname") == {"a": [(0, 7, "2"), (7, 14, "1")]}
    assert set(result.tasks.status) == {":instance.status/failed"}
    assert set(result.tasks.requested_status) == {status}
    assert result.unfinished.empty


def test_simulation_terminates_when_a_job_has_failed_on_every_host(make_trace):
    trace = make_trace(("a", "u", 0, 7, 1), status="failed", max_retries=5)
    result = sim.simulate(trace, sim.hosts(2, 1), FREQUENT_REBALANCING)
    assert result.unfinished[["attempts", "reason"]].values.tolist() == [
        [2, "has failed on every host that could run it"]
    ]
    assert result.never_ran.empty


def test_tasks_expire_at_the_minimum_of_max_runtime_and_timeout(make_trace, get_attempts):
    rows = ("own", "u", 0, 9000, 1), ("site", "u", 0, 9000, 1), ("exact", "u", 0, 60, 1)
    trace = make_trace(*rows, max_runtime_ms=[60_000, None, 60_000], max_retries=[2, 1, 1])
    expired = "Task max runtime exceeded"
    assert get_attempts(sim.simulate(trace, sim.hosts(2, 4), timeout_hours=1), "reason") == {
        "own": [(0, 60, expired), (60, 120, expired)],
        "site": [(0, 3600, expired)],
        "exact": [(0, 60, "")],
    }


def test_task_constraints_apply_only_when_set(make_trace):
    rows = ("wide", "u", 0, 7200, 50), ("high_mem", "u", 0, 1, 1), ("oversized", "u", 0, 1, 65)
    trace, hosts = make_trace(*rows, mem=[0, 150_000, 0]), sim.hosts(1, 64)
    unconstrained = sim.simulate(trace, hosts)
    assert unconstrained.tasks.reason.tolist() == ["", ""]
    assert unconstrained.never_ran.reason.tolist() == ["larger than every host"]
    assert sim.simulate(trace, hosts, max_cpus=40, max_memory_gb=140).never_ran.reason.tolist() == [
        f"above the {resource} constraint" for resource in ("CPU", "memory", "CPU")
    ]


def test_jobs_blocked_by_unschedulable_jobs_are_reported(make_trace):
    trace = make_trace(("oversized", "u", 0, 1, 9), ("small", "u", 0, 1, 1))
    result = sim.simulate(trace, sim.hosts(1, 4), FREQUENT_REBALANCING, max_jobs_considered=1)
    assert result.never_ran.reason[1] == "behind jobs that can never start"
