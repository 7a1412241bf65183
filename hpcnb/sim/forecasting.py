"""Forecasts of an experiment's finish time."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from hpcnb.control.strategies import get_strategy
from hpcnb.experiment.dependencies import build_graph
from hpcnb.experiment.pickling import restore_attributes
from hpcnb.experiment.setting_parsers import parse_settings
from hpcnb.experiment.settings import QUEUE_HEADROOM, AllocationSettings, Settings
from hpcnb.sim import host_table, metrics
from hpcnb.sim.backlog import Backlog
from hpcnb.sim.cook_config import ConfigSource, load_config
from hpcnb.sim.durations import BASIS_OTHER_NAMES, compute_elapsed_seconds, estimate_durations
from hpcnb.sim.engine import Engine
from hpcnb.sim.errors import SimulationError
from hpcnb.sim.experiments import build_run_table, load_status
from hpcnb.sim.output import build_result
from hpcnb.sim.readers import load_trace
from hpcnb.sim.result import Result
from hpcnb.sim.segments import build_segment_jobs
from hpcnb.sim.simulation import create_scheduler, iter_combinations

PENDING_STATES = ("new", "waiting", "queued", "held", "running")


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """The predicted finish of an experiment.

    runs: for each pending run, its remaining `seconds`, the `basis` of that estimate, its number
        of `segments`, its `start` and `end` in seconds after `created_at`, and its `outcome`.
    result: the simulation, including the background, for `gantt`, `plot` and `sim.compare`.
    created_at: the time at which the forecast was computed.
    """

    runs: pd.DataFrame
    result: Result
    created_at: datetime
    _recompute_forecast: Callable[..., Forecast]

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_attributes(self, state, {"made": "created_at", "_again": "_recompute_forecast"})

    @property
    def complete(self) -> bool:
        """Whether every pending run will be done. If not, `runs.outcome` has the reasons."""
        return bool((self.runs["outcome"] == "done").all())

    @property
    def seconds(self) -> float:
        """The time until the last run that can start has ended."""
        return float(self.runs["end"].max()) if self.runs["end"].notna().any() else 0.0

    @property
    def finish(self) -> datetime:
        """The time at which the last run ends."""
        return self.created_at + timedelta(seconds=self.seconds)

    def vary(self, **axes: Any) -> pd.DataFrame:
        """Forecast each combination of `axes`, as in `vary(walltime=[4, 24], max_queue=[50, 500])`.

        An axis is any argument of `sim.forecast`. Returns one row per combination, with `hours`
        and `finish`, which are missing if some runs (counted in `not_done`) would never be done.
        """
        rows = []
        for labels, values in iter_combinations(axes):
            variant = self._recompute_forecast(**values)
            finish = (
                self.created_at + timedelta(seconds=variant.seconds) if variant.complete else None
            )
            summary = {
                "hours": variant.seconds / 3600 if variant.complete else np.nan,
                "finish": finish,
                "segments": variant.runs["segments"].sum(),
                "not_done": (variant.runs["outcome"] != "done").sum(),
            }
            rows.append(labels | summary)
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        runs = self.runs
        if not len(runs):
            return "No run is pending. Pass afresh=True to forecast all runs from the start."
        outcome_counts = runs["outcome"].value_counts()
        lines = [
            f"{outcome_counts.get('done', 0):,} of {len(runs):,} runs will be done in "
            f"{timedelta(seconds=round(self.seconds))}, at "
            f"{self.finish.astimezone():%Y-%m-%d %H:%M %Z}."
        ]
        for outcome, count in outcome_counts.items():
            if outcome != "done":
                lines.append(f"{count:,} will not: {outcome}.")
        if fallback_count := (runs["basis"] == BASIS_OTHER_NAMES).sum():
            lines.append(
                f"{fallback_count:,} have no finished run of the same name, "
                "so the durations of other names are used."
            )
        return "\n".join(lines)


def forecast(
    experiment: Any,
    hosts: Any = None,
    *,
    durations: Any = None,
    background: Any = None,
    start_ms: int | None = None,
    policy: Any = "easy",
    config: ConfigSource = None,
    checkpoints: bool = True,
    startup_seconds: float = 0,
    afresh: bool = False,
    user: str = "you",
    **settings: Any,
) -> Forecast:
    """Predict when an experiment finishes, by simulating its pending runs.

    experiment: an experiment, its status or its `dest_dir`.
    hosts: the cluster. Without it, the runs share `slots`, as on the local backend.
    durations: seconds (or timedeltas), as one value, a column's name, or a dict or Series by run
        or by name. Other runs use the durations of the finished runs of the same name.
    background: a trace of other jobs. The experiment is submitted at `start_ms` on that trace's
        clock, by default with its first job, and belongs to `user`.
    policy, config: the scheduler, as in `sim.simulate`.
    checkpoints: whether a run longer than `walltime` continues in segments, or times out.
    startup_seconds: the overhead of each segment before it makes progress.
    afresh: simulate all runs from the start, whatever their state.
    settings: as for `hpcnb.submit`, such as `walltime`, `max_queue`, `ppn` and `slots`.
    """
    arguments = dict(locals())
    overrides = parse_settings(arguments.pop("settings"))
    if not 0 <= startup_seconds < math.inf:
        raise SimulationError(f"startup_seconds must be a number from 0 up, not {startup_seconds}")
    if "dest_dir" in overrides and isinstance(experiment, pd.DataFrame):
        experiment = experiment.assign(dest_dir=overrides["dest_dir"])
    status = load_status(experiment)
    runs = _prepare_runs(status, overrides, durations, afresh)
    is_pending = runs["state"].isin(PENDING_STATES).to_numpy()
    if len(runs_without_duration := runs.index[is_pending & runs["seconds"].isna()]):
        raise SimulationError(
            f"the duration of {runs_without_duration[0]} is unknown: pass durations (in seconds), "
            "or wait until some runs have finished"
        )

    if hosts is None:
        if background is not None:
            raise SimulationError("`hosts` is required with a `background` trace")
        slot_count = max(map(_count_local_slots, runs["settings"]))
        hosts, max_active_runs = host_table.hosts(1, slot_count), math.inf
        runs = runs.assign(cpus=runs["cpus"].clip(upper=slot_count), mem=0.0)
    else:
        max_active_runs = min(map(_compute_max_active_runs, set(runs["settings"])))
    jobs, ranges = build_segment_jobs(runs, is_pending, checkpoints, startup_seconds, str(user))
    graph = build_graph(
        runs.index.tolist(), runs["name"].tolist(), runs["seed"].tolist(), runs["after"].tolist()
    )
    backlog = Backlog(graph, ranges, (runs["state"] == "done").tolist(), max_active_runs)
    background = jobs.iloc[:0] if background is None else load_trace(background)[jobs.columns]
    if start_ms is None:
        start_ms = int(background["submit_time_ms"].min()) if len(background) else 0
    jobs = jobs.assign(submit_time_ms=int(start_ms))
    result = _simulate_backlog(jobs, backlog, background, hosts, config, policy)

    runs = runs.assign(segments=[len(segments) for segments in ranges])[is_pending]
    run_by_job_id = pd.Series(np.repeat(runs.index, runs["segments"]), index=jobs["job_id"])
    arguments |= overrides | {"experiment": status}
    summary = _summarize_runs(runs, run_by_job_id, result, start_ms)
    return Forecast(summary, result, datetime.now(UTC), partial(forecast, **arguments))


def _prepare_runs(
    status: pd.DataFrame, overrides: Mapping[str, Any], durations: Any, afresh: bool
) -> pd.DataFrame:
    """Return the run table with each run's `state` and remaining `seconds`, running runs first."""
    runs = build_run_table(status, overrides)
    if not len(runs):
        raise SimulationError("the experiment has no runs")
    runs = runs.join(estimate_durations(durations, status, runs), validate="1:1")
    runs["state"] = "new" if afresh else status["state"].array
    if not afresh:
        elapsed_seconds = np.nan_to_num(compute_elapsed_seconds(status))
        runs["seconds"] = (runs["seconds"] - elapsed_seconds).clip(lower=0)
    return runs.iloc[np.argsort((runs["state"] != "running").to_numpy(), kind="stable")]


def _count_local_slots(settings: Settings) -> int:
    return settings.allocation.slots or os.process_cpu_count() or 1


def _may_run_locally(allocation: AllocationSettings) -> bool:
    """Return whether the backend is local, or is unresolved because the run is not submitted."""
    return not allocation.backend or not get_strategy(allocation.backend).uses_compute_nodes


def _compute_max_active_runs(settings: Settings) -> float:
    """Return how many runs with `settings` can be queued or running at the same time."""
    allocation, max_queue = settings.allocation, settings.dispatch.max_queue
    max_jobs = max_queue - QUEUE_HEADROOM if max_queue else math.inf
    if allocation.pack:
        return min(max_jobs, allocation.pack) * (allocation.slots or 1)
    # Without `pack`, a scheduler backend ignores `slots`.
    if allocation.slots and _may_run_locally(allocation):
        return max(1, allocation.slots // allocation.ppn)
    return max_jobs


def _simulate_backlog(
    jobs: pd.DataFrame,
    backlog: Backlog,
    background: pd.DataFrame,
    hosts: Any,
    config: ConfigSource,
    policy: Any,
) -> Result:
    """Simulate `background` together with `jobs`, which `backlog` submits."""
    segment_count = len(jobs)
    trace = pd.concat([jobs, background], ignore_index=True) if len(background) else jobs
    is_deferred = np.arange(len(trace)) < segment_count
    is_deferred[backlog.pop_ready_segments()] = False
    order = np.lexsort((trace["submit_time_ms"], is_deferred))
    segment_by_job, job_by_segment = order.tolist(), order.argsort().tolist()
    trace = trace.take(order).reset_index(drop=True)
    deferred_count = int(is_deferred.sum())
    engine = Engine(trace, host_table.load_hosts(hosts), load_config(config), deferred_count)

    def advance_backlog(job: int, succeeded: bool) -> list[int]:
        if segment_by_job[job] >= segment_count:  # a background job
            return []
        backlog.record_segment_end(segment_by_job[job], succeeded)
        return [job_by_segment[segment] for segment in backlog.pop_ready_segments()]

    engine.on_job_end = advance_backlog
    engine.run_simulation(create_scheduler(policy, engine), drain=True)
    return build_result(engine, policy, drained=True)


def _summarize_runs(
    runs: pd.DataFrame, run_by_job_id: pd.Series[str], result: Result, start_ms: int
) -> pd.DataFrame:
    """Return the frame of `Forecast.runs`."""
    tasks_by_run = result.tasks.assign(
        run=result.tasks["job_id"].map(run_by_job_id),
        succeeded=result.tasks["status"] == metrics.STATUS_SUCCESS,
    ).groupby("run")
    is_done = tasks_by_run["succeeded"].sum().reindex(runs.index) == runs["segments"]
    failures = tasks_by_run["reason"].last().replace(metrics.REASON_EXPIRED, "longer than walltime")
    unfinished = result.unfinished.assign(run=result.unfinished["job_id"].map(run_by_job_id))
    outcomes = unfinished.groupby("run")["reason"].last().reindex(runs.index).astype(object)
    outcomes = outcomes.where(outcomes.notna(), failures.reindex(runs.index))
    has_reason = outcomes.notna() & (outcomes != "")
    outcomes = outcomes.where(has_reason, "waiting for a run that won't be done")
    return runs[["name", "seconds", "basis", "segments"]].assign(
        start=(tasks_by_run["start_time_ms"].min() - start_ms) / 1000,
        end=(tasks_by_run["end_time_ms"].max() - start_ms) / 1000,
        outcome=outcomes.mask(is_done, "done"),
    )
