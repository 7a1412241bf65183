import numpy as np
import pandas as pd
import pytest

from hpcnb import sim
from hpcnb.display.theme import render_png


@pytest.fixture
def small_result(make_trace):
    """User a's jobs run at 0-10 s and 0-20 s; user b's at 0-5 s and, after waiting, 10-30 s."""
    rows = ("a1", "a", 0, 10, 2), ("a2", "a", 0, 20, 1), ("b1", "b", 0, 5, 1), ("b2", "b", 0, 20, 2)
    trace = make_trace(*rows, ("oversized", "b", 0, 1, 99), mem=[4000, 2000, 1000, 4000, 0])
    return sim.simulate(trace, sim.hosts(1, 4), policy="fifo")


def test_utilisation_and_slowdown(small_result):
    scorecard = small_result.scorecard()
    assert scorecard.utilisation == pytest.approx((20 + 20 + 5 + 40) / (4 * 30))
    assert small_result.jobs().set_index("job_id").bounded_slowdown.to_dict() == (
        {"b1": 1, "a1": 1, "a2": 1, "b2": 1.5}
    )
    assert (scorecard.flow_time_max, scorecard.jobs_never_ran) == (30_000, 1)
    assert small_result.scorecard(user="b").scheduling_latency_mean == 5000


def test_fair_memory_is_the_max_min_share(small_result):
    first_samples = small_result.series(5000).query("time_ms == 0").set_index("user")
    # 7000 MB is in use, and each user requests more than half of it.
    assert first_samples.mem_fair.tolist() == [3500, 3500]
    assert first_samples.starved_mem_gb.tolist() == [0, 2.5]
    assert first_samples.fair_ratio["b"] == pytest.approx(1000 / 3500)
    assert first_samples.count_waiting.tolist() == [0, 1]


def test_snapshot_has_hosts_users_and_queue(small_result):
    snapshot = small_result.at(7000)
    assert (snapshot.running.job_id.tolist(), snapshot.waiting.job_id.tolist()) == (
        ["a1", "a2"],
        ["b2"],
    )
    assert snapshot.per_host.loc["0"].tolist() == [6000, 3, 2]
    assert snapshot.per_user.index.tolist() == ["a"]
    assert snapshot.queue["count"].to_dict() == {"b": 2}


def test_gantt_area_equals_cpu_time(small_result):
    rectangles = [path.vertices for path in small_result.gantt().axes[0].collections[0].get_paths()]
    assert sum(np.ptp(rectangle, axis=0).prod() for rectangle in rectangles) == 85
    assert max(rectangle[:, 1].max() for rectangle in rectangles) == 4


@pytest.mark.parametrize("rows", [[], [("oversized", "u", 0, 1, 99)], [("instant", "u", 0, 0, 1)]])
def test_empty_and_zero_length_results_can_be_rendered(make_trace, rows):
    result = sim.simulate(make_trace(*rows), sim.hosts(2, 1))
    assert result.scorecard().cpu_hours == 0
    assert result.series().empty
    assert render_png(result.gantt()).startswith(b"\x89PNG")
    assert sim.compare({"a": result, "b": result}).differences == []
    assert "tasks on 2 hosts" in result._repr_html_()


def test_output_trace_round_trip_preserves_the_scorecard(results_by_policy, tmp_path):
    result = results_by_policy["easy"]
    result.to_csv(tmp_path / "out.csv")
    reloaded = sim.read_result(tmp_path / "out.csv", result.hosts)
    pd.testing.assert_series_equal(reloaded.scorecard(), result.scorecard(), check_names=False)


def test_comparison_marks_improvements_and_follows_its_controls(results_by_policy):
    view = sim.compare(results_by_policy)
    scorecards, improvements = view.scorecards, view.improvements["easy"]
    assert scorecards.easy.scheduling_latency_mean < scorecards.fifo.scheduling_latency_mean
    assert scorecards.easy.utilisation > scorecards.fifo.utilisation
    assert (
        improvements[["scheduling_latency_mean", "utilisation", "bounded_slowdown_mean"]] > 0
    ).all()
    rows = {
        row.split(">")[1].split("<")[0]: row for row in view.render_static_html().split("<tr>")[1:]
    }
    assert "<b>better" in rows["scheduling_latency_mean"]
    assert "<b>better" in rows["utilisation"]
    assert "<b>" not in rows["tasks_run"]
    assert view.differences == []

    previous_image = view._snapshot_image.value
    view.time.value = 0.01
    assert view._snapshot_image.value != previous_image
    view.user.value = "user2"
    user_job_count = (results_by_policy["fifo"].trace.user == "user2").sum()
    assert view.scorecards.loc["tasks_run"].tolist() == [user_job_count] * 2


def test_preempted_work_is_not_an_improvement(results_by_policy):
    baseline = results_by_policy["easy"]
    fairshare = sim.simulate(baseline.trace, baseline.hosts, time_ms_between_rebalancing=600_000)
    view = sim.compare({"easy": baseline, "fair": fairshare})
    assert view.scorecards.fair.tasks_run > view.scorecards.easy.tasks_run
    assert view.improvements.fair[["tasks_run", "cpu_hours"]].tolist() == pytest.approx([0, 0])
    assert view.improvements.fair.tasks_run_preemption < 0


def test_comparison_reports_different_inputs_and_escapes_labels(results_by_policy):
    baseline = results_by_policy["easy"]
    slower_trace = baseline.trace.assign(run_time_ms=baseline.trace.run_time_ms * 2)
    shifted_trace = baseline.trace.assign(submit_time_ms=baseline.trace.submit_time_ms + 5)
    view = sim.compare(
        {
            "base": baseline,
            "<i>$slow$": sim.simulate(slower_trace, baseline.hosts, policy="easy"),
            "large": sim.simulate(shifted_trace, sim.hosts(4, 8), policy="easy"),
        }
    )
    assert view.differences == [
        "“base” and “<i>$slow$” ran different traces.",
        "“base” and “large” ran on different hosts.",
    ]
    html = view.render_static_html()
    assert "The inputs differ" in html
    assert "<b>worse" in html
    assert "<i>" not in html
    with pytest.raises(sim.SimulationError, match="two or more"):
        sim.compare({"base": baseline})
