import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcnb import sim
from hpcnb.sim.engine import Engine
from hpcnb.sim.host_table import load_hosts
from hpcnb.sim.ranking import Ranking
from hpcnb.sim.simulation import POLICIES, create_scheduler
from hpcnb.sim.trace import normalize_trace


def start_newest_job(cluster):
    for job in reversed(cluster.waiting):
        if cluster.fits(job, span=True):
            return cluster.start(job, span=True)


def generate_scenario(seed):
    """Return the arguments of `simulate` for a small overloaded cluster that triggers all rules."""
    random = np.random.default_rng(seed)

    def choose_value(*values):
        return values[random.integers(len(values))]

    count = random.integers(1, 40)
    cpu_requests = choose_value([1, 2, 3], [1, 1, 2, 4, 9], [0.1, 0.7, 1, 2.5])
    trace = pd.DataFrame(
        {
            "job_id": range(count),
            "user": random.choice(list("aaabbc"), count),
            "submit_time_ms": random.integers(0, 30, count) * choose_value(1, 997),
            "run_time_ms": random.integers(0, 12, count) * choose_value(3, 1000),
            "cpus": random.choice(cpu_requests, count),
            "mem": random.integers(0, 700, count) * choose_value(0, 1),
            "estimate_ms": random.integers(0, 20, count) * 1000,
            "priority": random.choice(choose_value([50], [10, 50, 90]), count),
            "status": random.choice(["finished"] * 4 + ["lost"], count),
            "max_retries": random.integers(1, 4, count),
            "max_runtime_ms": random.choice([np.nan, 9000], count),
        }
    )
    hosts = pd.DataFrame(
        {"cpus": random.choice(choose_value([1], [4], [3, 6]), choose_value(1, 3)), "mem": 1000}
    )
    is_short_trace = bool(max(trace.submit_time_ms.max(), trace.run_time_ms.max()) < 50)
    cycle_steps = (None, 400, 1000, 3) if is_short_trace else (None, 400, 1000)
    config = sim.Config(
        cycle_step_ms=choose_value(*cycle_steps),
        shares={"default": {"cpus": 1, "mem": 400}, "b": {"cpus": 2}},
        time_ms_between_rebalancing=choose_value(0, 1500, 4000),
        max_jobs_considered=choose_value(2, 5, 2000),
        scaleback=0.5,
        max_preemption=choose_value(1, 100),
    )
    return trace, hosts, config, choose_value("fairshare", "fairshare", *POLICIES, start_newest_job)


def test_no_host_is_oversubscribed_and_no_job_is_lost():
    preemption_count = 0
    for seed in range(80):
        result = sim.simulate(*generate_scenario(seed))
        tasks, placements = result.tasks, result.placements
        start, end = (
            tasks[f"{event}_time_ms"].to_numpy()[placements.task] for event in ("start", "end")
        )
        host_indices = placements.hostname.astype(int).to_numpy()
        is_concurrent = (
            (host_indices == host_indices[:, None])
            & (start <= start[:, None])
            & (start[:, None] < end)
        )
        for name in ("cpus", "mem"):
            usage = is_concurrent @ placements[name].to_numpy()
            assert (usage <= result.hosts[name].to_numpy()[host_indices] + 0.01).all(), seed
        assert (tasks.start_time_ms >= tasks.submit_time_ms).all(), seed
        assert {*tasks.job_id, *result.never_ran.job_id} == set(result.trace.job_id), seed
        preemption_count += tasks.reason.str.startswith("Preempted").sum()
    assert preemption_count > 20


def simulate_attempt_log(trace, hosts, config, policy, drain=True, skip_idle_cycles=True):
    engine = Engine(normalize_trace(trace), load_hosts(hosts), config)
    engine.run_simulation(create_scheduler(policy, engine), drain, skip_idle_cycles)
    return engine.attempt_log


def test_schedule_is_invariant_under_a_shift_of_submit_times():
    for seed in range(60):
        trace, *other_arguments = generate_scenario(seed)
        shift = (-1) ** seed * 1_234_567 * seed**3
        shifted_log = simulate_attempt_log(
            trace.assign(submit_time_ms=trace.submit_time_ms + shift), *other_arguments
        )
        unshifted_log = [
            (job, start - shift, end - shift, *other_fields)
            for job, start, end, *other_fields in shifted_log
        ]
        assert unshifted_log == simulate_attempt_log(trace, *other_arguments), seed


def test_skipping_idle_cycles_does_not_change_the_schedule():
    for seed in range(150):
        trace, hosts, config, policy = generate_scenario(seed)
        arguments = (
            trace,
            hosts,
            config.replace_settings(cycle_step_ms=config.cycle_step_ms or 700),
            policy,
        )
        assert simulate_attempt_log(*arguments, seed % 4 > 0) == simulate_attempt_log(
            *arguments, seed % 4 > 0, skip_idle_cycles=False
        ), seed


def compute_reference_queue(trace, running, config):
    """Merge the users' complete lists by DRU. A tie goes to the most recently selected list."""
    user_lists = []
    for user, rows in trace.groupby("user"):
        order = sorted(rows.index, key=lambda job: (-rows.priority[job], job not in running, job))
        cumulative_usage = rows.loc[order, ["cpus", "mem"]].cumsum()
        dru = np.maximum(
            *(cumulative_usage[name] / config.get_share(user, name) for name in cumulative_usage)
        )
        user_lists.append(list(zip(dru, order, strict=True)))
    queue = []
    while user_lists := sorted(filter(None, user_lists), key=lambda items: items[0][0]):
        queue.append(user_lists[0].pop(0)[1])
    return [job for job in queue if job not in running]


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.sampled_from([1, 2, 4]), st.sampled_from([1, 7, 60, 500]))
def test_ranking_equals_the_reference_merge(seed, size_count, count):
    random = np.random.default_rng(seed)
    trace = sim.generate(200, users=4, cpus=(1, size_count), mem_per_cpu=0, seed=seed)
    trace["priority"] = random.integers(0, 1 + seed % 2, 200)
    trace["mem"] = random.integers(0, size_count, 200) * 1000.0
    shares = {"default": {"cpus": 2, "mem": 1000}, "user2": {"cpus": [2, 4, np.inf][seed % 3]}}
    config = sim.Config(shares=shares)
    ranking = Ranking(Engine(trace, sim.hosts(1, 1), config))
    running = set(np.flatnonzero(random.random(200) < 0.2).tolist())
    for job in range(200):
        ranking.add_waiting_job(job)
        if job in running:
            ranking.mark_running(job)
    assert (
        ranking.select_top_jobs(count).tolist()
        == compute_reference_queue(trace, running, config)[:count]
    )


@pytest.mark.parametrize("policy", POLICIES)
def test_simulation_is_deterministic_and_does_not_modify_its_input(policy):
    trace, hosts, config, _ = generate_scenario(5)
    original_trace = trace.copy()
    first_tasks, second_tasks = (sim.simulate(trace, hosts, config, policy).tasks for _ in range(2))
    pd.testing.assert_frame_equal(first_tasks, second_tasks)
    pd.testing.assert_frame_equal(trace, original_trace)
    assert first_tasks.instance_id.is_unique


def test_backfilling_with_exact_estimates_never_delays_the_first_waiting_job():
    backfill_count = 0
    for seed in range(60):
        trace, hosts, *_ = generate_scenario(seed)
        trace = trace.drop(columns=["estimate_ms", "status"]).query("run_time_ms > 0")
        fifo_starts, easy_starts = (
            {
                job: start
                for job, start, *_ in simulate_attempt_log(trace, hosts, sim.Config(), policy)
            }
            for policy in ("fifo", "easy")
        )
        submit_times = normalize_trace(trace).submit_time_ms
        if delayed_jobs := [job for job in fifo_starts if fifo_starts[job] > submit_times[job]]:
            assert easy_starts[min(delayed_jobs)] == fifo_starts[min(delayed_jobs)], seed
        backfill_count += fifo_starts != easy_starts
    assert backfill_count > 20
