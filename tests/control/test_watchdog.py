"""How many watchdogs a long experiment queues, and that it finishes with no client."""

import pytest

import hpcnb
from control.simulated_cluster import SimulatedBackend, SimulatedCluster
from hpcnb.engine.periodic_advance import StepElection

WEEK_HOURS = 168
# Each takes about a week: the cluster's arguments, and a run list.
WORKLOADS = {
    "one_long_run": ({"hours": 170}, "1 r true"),
    "one_array": ({"hours": 14}, "1..96 r true"),
    "checkpoints": ({"hours": 12, "segment_count": 14}, "1..4 r true"),
    "backlog": ({"hours": 14}, "set max_queue 20\n1..96 r true"),
    "stages": ({"hours": 28}, "1..16 a true\n1..16 b true\n1..16 c true\nafter b a\nafter c b"),
}


@pytest.fixture
def create_cluster(working_directory, profile, monkeypatch):
    profile('backend = "slurm"')
    return lambda seed=1, **arguments: SimulatedCluster(monkeypatch, seed, **arguments)


def run_unattended(cluster, runlist):
    hpcnb.submit(hpcnb.parse_runlist(runlist), quiet=True)
    cluster.run_until_idle()
    cluster.query_error_probability = 0
    print(f"{cluster.elapsed_hours:.0f} h: {dict(cluster.submission_counts)}")
    status = hpcnb.status("results")
    assert status.loc[status["state"] != "done", "reason"].to_dict() == {}


def assert_watchdog_count_is_within_target(cluster):
    week_count, counts = max(cluster.elapsed_hours / WEEK_HOURS, 1), cluster.submission_counts
    assert counts["watchdog"] <= counts["array"] + 30 * week_count


@pytest.mark.parametrize("has_faults", [False, True])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_week_queues_at_most_one_watchdog_per_array_plus_30(create_cluster, workload, has_faults):
    arguments, runlist = WORKLOADS[workload]
    cluster = create_cluster(**arguments)
    if has_faults:
        cluster.kill_probability = cluster.query_error_probability = 0.05
    run_unattended(cluster, runlist)
    assert cluster.elapsed_hours > WEEK_HOURS / 2
    assert_watchdog_count_is_within_target(cluster)


@pytest.mark.parametrize("workload", ["one_long_run", "checkpoints"])
def test_the_delay_grows_on_a_backend_without_dependencies(create_cluster, monkeypatch, workload):
    monkeypatch.setattr(SimulatedBackend, "supports", SimulatedBackend.supports - {"dependency"})
    arguments, runlist = WORKLOADS[workload]
    run_unattended(cluster := create_cluster(**arguments), runlist)
    assert_watchdog_count_is_within_target(cluster)


@pytest.fixture
def create_simple_cluster(create_cluster, monkeypatch):
    """Its dependencies are those of PBS: on one array, with no timeout and no update."""
    monkeypatch.setattr(SimulatedBackend, "has_simple_dependencies", True)
    return create_cluster


@pytest.mark.parametrize("workload", WORKLOADS)
def test_dependent_watchdogs_stay_within_the_target(create_simple_cluster, workload):
    arguments, runlist = WORKLOADS[workload]
    cluster = create_simple_cluster(**arguments)
    cluster.allows_updates = False
    cluster.kill_probability = cluster.query_error_probability = 0.05
    run_unattended(cluster, runlist)
    assert_watchdog_count_is_within_target(cluster)


@pytest.mark.parametrize("max_queue", [4, 100])
def test_a_dependent_watchdog_restarts_the_last_job_at_once(create_simple_cluster, max_queue):
    cluster = create_simple_cluster(seed=4, hours=50)
    cluster.allows_updates, cluster.kill_probability = False, 0.5
    run_unattended(cluster, f"set max_queue {max_queue}\n1 r true")
    assert cluster.submission_counts["killed"] >= 1
    assert cluster.max_idle_seconds < 120
    assert cluster.max_job_count <= max_queue


def test_a_rejected_dependent_watchdog_is_retried_with_backoff(create_simple_cluster):
    cluster = create_simple_cluster(**WORKLOADS["one_array"][0])
    cluster.rejects_dependencies = True
    run_unattended(cluster, WORKLOADS["one_array"][1])
    assert 1 < cluster.submission_counts["rejected"] <= 20


def test_watchdogs_are_replaced_at_a_site_that_forbids_updates(create_cluster):
    cluster = create_cluster(**WORKLOADS["checkpoints"][0])
    cluster.allows_updates, cluster.kill_probability = False, 0.05
    run_unattended(cluster, WORKLOADS["checkpoints"][1])
    assert cluster.submission_counts["watchdog"] <= 2 * cluster.submission_counts["array"] + 30


def test_watchdogs_back_off_at_a_site_that_ignores_dependencies(create_cluster):
    cluster = create_cluster(hours=WEEK_HOURS)
    cluster.ignores_dependencies = True
    run_unattended(cluster, "1 r true")
    assert cluster.submission_counts["watchdog"] <= cluster.elapsed_hours / 2 + 12


def test_the_last_job_is_restarted_while_its_cause_is_remembered(create_cluster):
    cluster = create_cluster(seed=4, hours=50)
    cluster.kill_probability = 0.5
    run_unattended(cluster, "1 r true")
    assert cluster.submission_counts["killed"] >= 1


def test_an_experiment_continues_after_a_partition_was_drained_for_three_days(create_cluster):
    cluster = create_cluster(hours=2)
    cluster.drain_hours = (0.5, 72)
    run_unattended(cluster, "1 a true\n1 b true\nafter b a")
    assert 72 < cluster.elapsed_hours < 72 + 2 + 3.1  # the longest backoff, and run b
    assert cluster.submission_counts["watchdog start"] <= 50


def test_one_engine_is_elected_for_each_step_and_another_takes_over(tmp_path):
    (tmp_path / ".hpcnb").mkdir()
    elections = [StepElection(str(tmp_path)) for _ in range(5)]
    rounds = [[election.try_election() for election in elections] for _ in range(4)]
    assert list(map(sum, rounds)) == [0, 1, 1, 1]
    del elections[rounds[-1].index(True)]
    assert [sum(election.try_election() for election in elections) for _ in range(2)] == [1, 1]
