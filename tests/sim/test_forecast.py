import pandas as pd
import pytest

import hpcnb
from hpcnb import sim

HOUR_SECONDS = 3600


def make_experiment(count, **columns):
    frame = pd.DataFrame({"name": "fit", "seed": range(count), "command": "true", **columns})
    return frame.set_axis(frame.name + "_" + frame.seed.astype(str)).rename_axis("run")


def make_status(states, seconds, **columns):
    return make_experiment(
        len(states), state=states, seconds=seconds, reason="", attempt=1, **columns
    )


def make_new_status(count, **columns):
    return make_status(["new"] * count, float("nan"), **columns)


def test_runs_share_the_hosts_or_the_slots():
    assert sim.forecast(make_new_status(10), sim.hosts(2, 2), durations=100).seconds == 300
    assert sim.forecast(make_new_status(10, ppn=2), sim.hosts(2, 2), durations=100).seconds == 500
    assert (
        sim.forecast(
            make_new_status(10), sim.hosts(1, 8, 4096), durations=100, mem_request=2
        ).seconds
        == 500
    )
    assert (
        sim.forecast(make_new_status(10), durations=pd.Timedelta(minutes=1), slots=3).seconds == 240
    )
    assert sim.forecast(make_new_status(10), sim.hosts(1, 8), durations=60, slots=3).seconds == 240


def test_durations_are_accepted_by_column_name_run_or_position():
    frame, hosts = make_new_status(2, cost=[5, 7]), sim.hosts(1, 1)
    for durations in ("cost", frame.cost, [5, 7], {"fit": 5, "fit_1": 7}):
        assert sim.forecast(frame, hosts, durations=durations).runs.end.tolist() == [5, 12]
    for durations, message in (
        (None, "the duration of fit_0 is unknown"),
        ({"fits": 1}, "no run or name is 'fits'"),
        ([1, -1], "fit_1: duration must be a number"),
    ):
        with pytest.raises(sim.SimulationError, match=message):
            sim.forecast(frame, hosts, durations=durations)


def test_pending_runs_use_the_durations_of_finished_runs():
    frame = make_status(["done", "done", "queued", "running", "failed"], [10, 30, None, 25, 2])
    forecast = sim.forecast(frame, sim.hosts(1, 1))
    # After 25 s, only the 30 s sample applies to the running run, and it is scheduled first.
    assert forecast.runs.end.to_dict() == {"fit_3": 5, "fit_2": 15}
    assert "2 of 2 runs will be done in 0:00:15" in repr(forecast)
    assert sim.forecast(frame[:2], sim.hosts(1, 1)).seconds == 0
    assert sim.forecast(frame[:2], sim.hosts(1, 1), afresh=True).seconds == 40


def test_elapsed_time_of_a_running_run_is_subtracted():
    start_time = pd.Timestamp.now("UTC") - pd.Timedelta(hours=1)
    frame = make_status(["running"], 0, segment=1, started=start_time)
    assert sim.forecast(frame, durations=3 * HOUR_SECONDS).seconds == pytest.approx(
        2 * HOUR_SECONDS, abs=60
    )


def test_dependents_wait_and_are_blocked_by_a_timeout():
    frame = make_new_status(4, name=["fit"] * 3 + ["report"], after=[None] * 3 + ["fit"])
    durations = {"fit": 2 * HOUR_SECONDS, "report": 60}
    assert (
        sim.forecast(frame, sim.hosts(1, 8), durations=durations).seconds == 2 * HOUR_SECONDS + 60
    )
    timed_out_forecast = sim.forecast(
        frame, sim.hosts(1, 8), durations=durations, walltime=1, checkpoints=False
    )
    assert not timed_out_forecast.complete
    assert timed_out_forecast.runs.outcome.tolist() == ["longer than walltime"] * 3 + [
        "waiting for a run that won't be done"
    ]


def test_oversized_runs_do_not_block_the_backlog():
    frame = make_new_status(6, ppn=[9, 9, 9, 1, 1, 1], max_queue=4)
    forecast = sim.forecast(frame, sim.hosts(1, 1), durations=10)
    assert forecast.runs.outcome.tolist() == ["larger than the cluster"] * 3 + ["done"] * 3
    assert forecast.seconds == 30


def test_walltime_and_max_queue_change_the_forecast():
    forecast = sim.forecast(
        make_new_status(8), sim.hosts(1, 8), durations=2 * HOUR_SECONDS, startup_seconds=60
    )
    frame = forecast.vary(walltime=[1, 4], max_queue=[6, 100])
    # A 1 h segment progresses for 56 minutes, so a run needs three. max_queue=6 allows four runs.
    assert frame.segments.tolist() == [24, 24, 8, 8]
    assert (frame.hours * 60).tolist() == pytest.approx([246, 123, 242, 121])


def test_short_walltime_is_backfilled_among_background_jobs(make_trace):
    background = make_trace(
        ("half", "x", 0, 3 * HOUR_SECONDS, 1), ("whole", "x", 1, 10 * HOUR_SECONDS, 2)
    )
    forecast = sim.forecast(
        make_new_status(1),
        sim.hosts(1, 2),
        durations=1.5 * HOUR_SECONDS,
        background=background,
        start_ms=2000,
    )
    assert forecast.vary(walltime=[1, 24]).hours.tolist() == pytest.approx([1.5, 14.5], abs=0.01)
    fairshare_variants = forecast.vary(policy=["fairshare"], config=[{"cycle_step_ms": 1000}])
    assert fairshare_variants.hours[0] == pytest.approx(1.5, abs=0.01)


def test_real_experiment_yields_a_trace_and_a_forecast(tmp_path):
    frame = make_experiment(
        4, command=["sleep 0.3"] * 3 + ["false"], dest_dir=str(tmp_path / "results")
    )
    assert sim.forecast(frame, durations=1, slots=2).seconds == 2
    hpcnb.submit(frame.iloc[[0, 3]], backend="local", slots=2)
    status = hpcnb.wait(tmp_path / "results")

    trace = sim.trace_of(tmp_path / "results", user="ann").set_index("job_id")
    assert trace.status.to_dict() == {"fit_0": "finished", "fit_3": "failed"}
    assert trace.run_time_ms["fit_0"] == pytest.approx(status.seconds["fit_0"] * 1000, abs=1)
    assert trace.run_time_ms["fit_0"] >= 300
    assert len(sim.simulate(trace, sim.hosts(1, 1)).tasks) == 2

    forecast = sim.forecast(frame, slots=1)
    assert forecast.runs.basis.to_dict() == {"fit_1": "same name", "fit_2": "same name"}
    assert forecast.seconds == pytest.approx(2 * status.seconds["fit_0"], abs=0.01)
