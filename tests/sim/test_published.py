"""Comparisons with the published results of Cook and predictsim."""

import numpy as np
import pandas as pd
import pytest

from hpcnb import sim

NAN = float("nan")
COOK_SCORECARD = {
    "cpu_hours": 75.374752,
    "cpu_hours_success": 67.208086,
    "cpu_hours_preemption": 0,
    "cpu_hours_running": 8.166667,
    "mem_tb_hours": 0.08960560,
    "mem_tb_hours_success": 0.08020528,
    "mem_tb_hours_preemption": 0,
    "mem_tb_hours_running": 0.00940032,
    "scheduling_latency_mean": 2860173.574,
    "scheduling_latency_mean_success": 2409900.15,
    "scheduling_latency_mean_preemption": NAN,
    "scheduling_latency_p50": 2790002,
    "scheduling_latency_p50_success": 2475000,
    "scheduling_latency_p50_preemption": NAN,
    "tasks_run": 115,
    "tasks_run_success": 100,
    "tasks_run_preemption": 0,
    "total_sim_time": 7259999,
    "mem_running_over_fair_alloc_median": 0.924205,
    "starvation_log10_median": 0.134576,
    "starvation_log10_mean_cycle_median": 0.122829,
}


def test_every_row_of_cooks_example_is_reproduced(cook_paths):
    expected = pd.read_csv(
        cook_paths[0].with_name("example-out-trace.csv"), dtype={"hostname": str}
    )
    expected = expected.set_index("job_id")
    result = sim.simulate(*cook_paths, drain=False)
    actual = result.tasks.set_index("job_id")
    assert len(actual) == len(expected) == 115
    actual = actual.loc[expected.index]
    for name in ("hostname", "status", "user", "mem", "cpus", "job_name", "requested_run_time"):
        assert actual[name].tolist() == expected[name].tolist()
    time_columns = [name for name in expected if name.endswith("time_ms")]
    actual, expected = (
        frame[time_columns] - frame.submit_time_ms.min() for frame in (actual, expected)
    )
    assert np.abs(actual - expected).to_numpy().max() <= 1
    assert result.never_ran.job_id.tolist() == result.trace.job_id[[100, 103, 112, 118]].tolist()


def test_simulated_and_recorded_results_match_cooks_scorecard(cook_paths):
    recorded = sim.read_result(cook_paths[0].with_name("example-out-trace.csv"), *cook_paths[1:])
    for result in (recorded, sim.simulate(*cook_paths, drain=False)):
        scorecard = result.scorecard()[list(COOK_SCORECARD)].to_dict()
        assert scorecard == pytest.approx(COOK_SCORECARD, rel=5e-6, nan_ok=True)


def test_draining_finishes_all_jobs_of_cooks_example(cook_paths):
    tasks = sim.simulate(*cook_paths).tasks
    assert tasks.status.tolist() == [":instance.status/success"] * 119


@pytest.mark.parametrize("host_shape", [(1, 100), (100, 1)])
@pytest.mark.parametrize(
    ("policy", "mean_flow_seconds", "max_flow_seconds", "mean_slowdown"),
    [("easy", 15_696.80, 309_231, 92.5765), ("easy-sjbf", 14_764.00, 372_238, 69.4054)],
)
def test_kth_matches_predictsim(
    shared_data, host_shape, policy, mean_flow_seconds, max_flow_seconds, mean_slowdown
):
    with pytest.warns(UserWarning, match="left out 8 of 28,489 jobs: 8 with no run time"):
        trace = sim.read_trace(shared_data / "swf" / "KTH-SP2.swf")
    scorecard = sim.simulate(trace, sim.hosts(*host_shape), policy=policy).scorecard()
    assert scorecard.tasks_run == 28_481
    assert scorecard.flow_time_mean / 1000 == pytest.approx(mean_flow_seconds, rel=0.002)
    assert scorecard.bounded_slowdown_mean == pytest.approx(mean_slowdown, rel=0.002)
    assert scorecard.flow_time_max / 1000 == max_flow_seconds
    assert scorecard.bounded_slowdown_max == pytest.approx(14_805.2)
