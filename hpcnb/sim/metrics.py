"""Metrics of a frame of tasks, as Cook's analysis notebook defines them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from hpcnb.sim.arrays import FloatArray, IntArray

STATUS_SUCCESS = ":instance.status/success"
STATUS_FAILED = ":instance.status/failed"
STATUS_RUNNING = ":instance.status/running"
REASON_FAILED = "Command exited non-zero"
REASON_EXPIRED = "Task max runtime exceeded"
REASON_PREEMPTED = "Preempted by rebalancer"
TIME_COLUMNS = ["submit_time_ms", "mesos_start_time_ms", "start_time_ms", "end_time_ms"]
STARVATION_CAP_MB = 2_500_000
SLOWDOWN_FLOOR_MS = 10_000
MS_PER_HOUR = 3.6e6
MAXIMIZED_METRIC_PREFIXES = ("cpu_hours", "mem_", "tasks_run", "utilisation")


def get_metric_direction(metric: str) -> int:
    """Return 1 if a higher value of `metric` is better, -1 if a lower one is, and otherwise 0."""
    if metric.endswith("_running"):
        return 0
    if metric.startswith(MAXIMIZED_METRIC_PREFIXES) and not metric.endswith("_preemption"):
        return 1
    return -1


def build_timeline(tasks: pd.DataFrame) -> pd.DataFrame:
    """Make times relative to the first submission, and add `run_time_ms` and `overhead`."""
    origin = tasks["submit_time_ms"].min() if len(tasks) else 0
    tasks = tasks.assign(**{name: tasks[name] - origin for name in TIME_COLUMNS})
    start, end = tasks["start_time_ms"], tasks["end_time_ms"]
    end = end.where(end >= start, end.max())
    return tasks.assign(
        end_time_ms=end, run_time_ms=end - start, overhead=start - tasks["submit_time_ms"]
    )


def summarize_jobs(timeline: pd.DataFrame) -> pd.DataFrame:
    """Return each job's last task, with its flow time, total wait and bounded slowdown."""
    jobs = timeline.sort_values("end_time_ms", kind="stable").drop_duplicates("job_id", keep="last")
    flow_time = jobs["end_time_ms"] - jobs["submit_time_ms"]
    slowdown = flow_time / jobs["run_time_ms"].clip(lower=SLOWDOWN_FLOOR_MS)
    return jobs.assign(
        submit_to_complete_ms=flow_time,
        job_overhead=flow_time - jobs["run_time_ms"],
        bounded_slowdown=slowdown.clip(lower=1),
    ).reset_index(drop=True)


class UsageSamples(NamedTuple):
    """Usage over time. Each array of `values` has one row per time and one column per user."""

    times: IntArray
    users: list[str]
    values: dict[str, FloatArray]

    def to_frame(self) -> pd.DataFrame:
        """Return one row per time and user."""
        return pd.DataFrame(
            {
                "time_ms": np.repeat(self.times, len(self.users)),
                "user": np.tile(np.array(self.users, object), len(self.times)),
                **{name: values.ravel() for name, values in self.values.items()},
            }
        )

    def select_user(self, user: str | None) -> UsageSamples:
        """Return the samples of `user` only, or all samples if `user` is None."""
        if user is None:
            return self
        is_selected = np.array([name == str(user) for name in self.users], bool)
        return UsageSamples(
            self.times,
            [name for name in self.users if name == str(user)],
            {name: values[:, is_selected] for name, values in self.values.items()},
        )


def select_user_rows(frame: pd.DataFrame, user: str | None) -> pd.DataFrame:
    """Return the rows of `user`, or all rows if `user` is None."""
    return frame if user is None else frame[frame["user"] == str(user)]


def sample_usage(timeline: pd.DataFrame, step_ms: int, has_cycles: bool) -> UsageSamples:
    """Sample usage and fairness at each multiple of `step_ms` before the last end."""
    user_indices, users = timeline["user"].factorize(sort=True)
    times = np.arange(0, timeline["end_time_ms"].max() if len(timeline) else 0, step_ms)
    shape = len(times) + 1, len(users)
    # A cycle's tasks can end exactly at a sample time, just before their successors start.
    # Counting those ends in that sample would understate the usage.
    end_offset_ms = 1 if has_cycles else 0
    submit_cells, start_cells, end_cells = (
        times.searchsorted(timeline[f"{event}_time_ms"] + offset_ms) * len(users) + user_indices
        for event, offset_ms in (("submit", 0), ("start", 0), ("end", end_offset_ms))
    )

    def accumulate_amounts(cells: IntArray, amounts: FloatArray) -> FloatArray:
        return np.bincount(cells, amounts, shape[0] * shape[1]).reshape(shape).cumsum(axis=0)[:-1]

    values = {}
    ones = np.ones(len(timeline))
    for suffix, entry_cells, exit_cells in (
        ("_waiting", submit_cells, start_cells),
        ("_running", start_cells, end_cells),
    ):
        has_entered = accumulate_amounts(entry_cells, ones) > 0
        for name in ("count", "cpus", "mem"):
            # Integer thousandths, so that additions and subtractions cancel exactly.
            amounts = ((ones if name == "count" else timeline[name].to_numpy()) * 1000).round()
            net = accumulate_amounts(entry_cells, amounts) - accumulate_amounts(exit_cells, amounts)
            values[name + suffix] = np.where(has_entered, net / 1000, np.nan)

    values |= _compute_fairness(values["mem_running"], values["mem_waiting"])
    return UsageSamples(times, list(map(str, users)), values)


def _compute_fairness(running_mem: FloatArray, waiting_mem: FloatArray) -> dict[str, FloatArray]:
    fair_mem = _compute_max_min_shares(running_mem + waiting_mem, np.nansum(running_mem, axis=1))
    starved_gb = np.maximum(0, np.minimum(fair_mem, STARVATION_CAP_MB) - running_mem) / 1000
    with np.errstate(all="ignore"):
        return {
            "mem_fair": fair_mem,
            "fair_ratio": running_mem / fair_mem,
            "fair_minus_running": np.abs(fair_mem - running_mem),
            "starved_mem_gb": starved_gb,
            "starved_mem_log10": np.where(starved_gb > 0, np.log10(starved_gb), np.nan),
        }


def _compute_max_min_shares(demands: FloatArray, totals: FloatArray) -> FloatArray:
    """Divide each row's total by max-min fairness. A NaN demand marks an inactive user."""
    sorted_demands = np.sort(np.nan_to_num(demands), axis=1)
    smaller_demand_sums = sorted_demands.cumsum(axis=1) - sorted_demands
    # Column k is the cap if the k smallest demands are met in full. The actual cap is the maximum.
    caps = (totals[:, None] - smaller_demand_sums) / np.arange(demands.shape[1], 0, -1)
    shares: FloatArray = np.minimum(demands, caps.max(axis=1, initial=0).round(9)[:, None])
    return shares


def compute_scorecard(
    timeline: pd.DataFrame, usage: dict[str, FloatArray], available_cpu_ms: float
) -> dict[str, float]:
    """Return the value of each metric, from a timeline and its usage samples."""
    tasks = timeline[["cpus", "mem", "run_time_ms", "overhead"]].astype(float)
    groups = {
        "": tasks,
        "_success": tasks[timeline["status"] == STATUS_SUCCESS],
        "_preemption": tasks[timeline["reason"] == REASON_PREEMPTED],
    }
    groups_with_running = groups | {"_running": tasks[timeline["status"] == STATUS_RUNNING]}
    scores: dict[str, float] = {}
    for name, column, unit in (("cpu_hours", "cpus", 1), ("mem_tb_hours", "mem", 1024**2)):
        for suffix, rows in groups_with_running.items():
            scores[name + suffix] = (rows[column] * rows["run_time_ms"]).sum() / MS_PER_HOUR / unit
    for suffix, rows in groups.items():
        scores["scheduling_latency_mean" + suffix] = rows["overhead"].mean()
    for suffix, rows in groups.items():
        scores["scheduling_latency_p50" + suffix] = rows["overhead"].median()
    for suffix, rows in groups.items():
        scores["tasks_run" + suffix] = len(rows)

    ratios, starvation = usage["fair_ratio"], pd.DataFrame(usage["starved_mem_log10"])
    mean_starvation = starvation.mean(axis=1).to_numpy(float)
    used_cpu_ms = scores["cpu_hours"] * MS_PER_HOUR
    jobs = summarize_jobs(timeline)
    jobs = jobs[jobs["status"] != STATUS_RUNNING]
    return scores | {
        "total_sim_time": timeline["end_time_ms"].max() - timeline["start_time_ms"].min(),
        "mem_running_over_fair_alloc_median": _compute_median(ratios[(ratios > 0) & (ratios <= 1)]),
        "starvation_log10_median": _compute_median(starvation.to_numpy(float)),
        "starvation_log10_mean_cycle_median": _compute_median(mean_starvation),
        "utilisation": used_cpu_ms / available_cpu_ms if available_cpu_ms else np.nan,
        "flow_time_mean": jobs["submit_to_complete_ms"].mean(),
        "flow_time_max": jobs["submit_to_complete_ms"].max(),
        "bounded_slowdown_mean": jobs["bounded_slowdown"].mean(),
        "bounded_slowdown_max": jobs["bounded_slowdown"].max(),
    }


def _compute_median(values: FloatArray) -> float:
    """Return the median of the values that are not NaN, or NaN if there are none."""
    valid_values = values[~np.isnan(values)]
    return float(np.median(valid_values)) if len(valid_values) else np.nan
