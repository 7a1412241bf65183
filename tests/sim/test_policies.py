import pandas as pd
import pytest

from hpcnb import sim

JOB_ROWS = [
    ("running", "u", 0, 100, 6),
    ("head", "u", 1, 10, 8),
    ("too long", "u", 2, 200, 3),
    ("spare", "u", 3, 200, 2),
    ("no spare", "u", 4, 200, 1),
    ("short", "u", 5, 50, 2),
]


def get_start_seconds(result):
    return dict(zip(result.tasks.job_id, result.tasks.start_time_ms // 1000, strict=True))


def test_fifo_starts_no_job_before_the_head(make_trace):
    start_seconds = get_start_seconds(
        sim.simulate(make_trace(*JOB_ROWS), sim.hosts(1, 10), policy="fifo")
    )
    assert [start_seconds[row[0]] for row in JOB_ROWS] == [0, 100, 110, 110, 110, 110]


@pytest.mark.parametrize("host_shape", [(1, 10), (10, 1), (5, 2)])
def test_easy_backfills_jobs_that_end_before_the_reservation_or_fit_the_extra_cpus(
    make_trace, host_shape
):
    start_seconds = get_start_seconds(
        sim.simulate(make_trace(*JOB_ROWS), sim.hosts(*host_shape), policy="easy")
    )
    assert [start_seconds[row[0]] for row in JOB_ROWS] == [0, 100, 110, 3, 110, 5]


def test_easy_uses_estimates_and_sjbf_backfills_the_shortest_first(make_trace):
    rows = ("a", "u", 0, 100, 3), ("head", "u", 0, 9, 4), ("b", "u", 0, 5, 1), ("c", "u", 0, 5, 1)
    trace = make_trace(
        *rows, ("d", "u", 0, 1, 1), estimate_ms=[None, None, 90_000, 20_000, 500_000]
    )
    for policy, expected in (("easy", [0, 5, 109]), ("easy-sjbf", [5, 0, 109])):
        start_seconds = get_start_seconds(sim.simulate(trace, sim.hosts(1, 4), policy=policy))
        assert [start_seconds[job] for job in "bcd"] == expected


def test_easy_reserves_memory(make_trace):
    rows = ("a", "u", 0, 100, 1), ("head", "u", 1, 9, 1), ("high_mem", "u", 2, 500, 1)
    trace = make_trace(*rows, ("low_mem", "u", 3, 500, 1), mem=[500, 900, 400, 100])
    start_seconds = get_start_seconds(sim.simulate(trace, sim.hosts(1, 8, 1000), policy="easy"))
    assert start_seconds == {"a": 0, "low_mem": 3, "head": 100, "high_mem": 109}


def test_job_spans_hosts_by_whole_cpus_with_proportional_memory(make_trace):
    trace = make_trace(("wide", "u", 0, 9, 6), ("high_mem", "u", 0, 9, 1), mem=[600, 1500])
    result = sim.simulate(trace, sim.hosts(2, 4, 1000), policy="fifo")
    assert result.tasks.hostname.tolist() == ["0,1"]
    assert result.placements.values.tolist() == [[0, "0", 4, 400], [0, "1", 2, 200]]
    assert result.never_ran.reason.tolist() == ["larger than the cluster"]


def test_retry_keeps_its_queue_position(make_trace, get_attempts):
    trace = make_trace(
        ("a", "u", 0, 5, 1), ("b", "u", 1, 5, 1), status=["lost", None], max_retries=2
    )
    attempts = get_attempts(sim.simulate(trace, sim.hosts(1, 1), policy="fifo"))
    assert attempts == {"a": [(0, 5), (5, 10)], "b": [(10, 15)]}


def test_policy_can_be_a_function_or_an_object(make_trace):
    def start_shortest_first(cluster):
        for job in sorted(cluster.waiting, key=lambda job: job.estimate_ms):
            if cluster.fits(job):
                cluster.start(job)

    class LeastLoadedPolicy:
        def schedule(self, cluster):
            for job in cluster.waiting:
                cluster.start(job, cluster.free.cpus.idxmax())

    trace = make_trace(("long", "u", 0, 50, 1), ("short", "u", 0, 5, 1))
    result = sim.simulate(trace, sim.hosts(1, 1), policy=start_shortest_first)
    assert (result.policy, get_start_seconds(result)) == (
        "start_shortest_first",
        {"short": 0, "long": 5},
    )
    balanced_result = sim.simulate(trace, sim.hosts(2, 4), policy=LeastLoadedPolicy())
    assert balanced_result.tasks.hostname.tolist() == ["0", "1"]


def test_policy_can_request_a_wake_time(make_trace):
    def start_after_delay(cluster):
        if cluster.now < 60_000:
            return cluster.wake_at(60_000)
        cluster.start(cluster.waiting[0], span=True)

    result = sim.simulate(
        make_trace(("a", "u", 0, 5, 2)), sim.hosts(2, 1), policy=start_after_delay
    )
    assert get_start_seconds(result) == {"a": 60}


def test_policy_cannot_oversubscribe_a_host_or_loop_indefinitely(make_trace):
    trace, hosts = make_trace(("a", "u", 0, 5, 1), ("b", "u", 0, 5, 1)), sim.hosts(1, 1)
    idle_result = sim.simulate(trace, hosts, policy=lambda cluster: None)
    assert idle_result.never_ran.reason.tolist() == ["the policy did not start it"] * 2
    for policy, message in (
        (lambda cluster: [cluster.start(job) for job in cluster.waiting], "b at 0 ms, when it did"),
        (lambda cluster: cluster.start(cluster.waiting[0], "x"), "chose host 'x'"),
        (lambda cluster: cluster.wake_at(cluster.now + 1), "started nothing"),
        ("eazy", "one of fairshare, fifo, easy"),
    ):
        with pytest.raises(sim.SimulationError, match=message):
            sim.simulate(trace, hosts, policy=policy)


def test_sweep_returns_one_row_per_combination(make_trace):
    hosts = {"small": sim.hosts(1, 10), "large": sim.hosts(4, 10)}
    frame = sim.sweep(make_trace(*JOB_ROWS), hosts, policy=["fifo", "easy"], max_cpus=9)
    assert frame[["hosts", "policy"]].values.tolist() == [
        [size, policy] for size in hosts for policy in ("fifo", "easy")
    ]
    expected_waits = pd.Series([99 + 108 + 107 + 106 + 105, 99 + 108 + 106, 0, 0]) * 1000 / 6
    assert frame.scheduling_latency_mean.tolist() == pytest.approx(expected_waits.tolist())
    with pytest.raises(sim.SimulationError, match="did you mean scaleback"):
        sim.sweep(make_trace(*JOB_ROWS), hosts, scale_back=[0.5])
