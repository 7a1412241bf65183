"""Comparison of results: the change in each metric, and the differences between their inputs."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from hpcnb.sim.metrics import get_metric_direction
from hpcnb.sim.result_data import ResultData

# Smaller relative changes come from the 1 ms actions of a cycle, not from the policy.
CHANGE_TOLERANCE = 1e-4


def build_scorecards(results: Mapping[str, ResultData], user: str | None = None) -> pd.DataFrame:
    """Return one row per metric and one column per result."""
    return pd.DataFrame({label: result.scorecard(user=user) for label, result in results.items()})


def compute_changes(scorecards: pd.DataFrame) -> pd.DataFrame:
    """Return each later column's difference from the first, as a fraction of the first."""
    baseline = scorecards.iloc[:, 0]
    differences = scorecards.iloc[:, 1:].sub(baseline, axis=0)
    return differences.div(baseline.abs(), axis=0).mask(differences == 0, 0.0)


def compute_improvements(scorecards: pd.DataFrame) -> pd.DataFrame:
    """Return the changes, negated if lower is better, and NaN if neither direction is."""
    net_scores = scorecards.copy()
    for metric in ("cpu_hours", "mem_tb_hours", "tasks_run"):  # preempted work is discarded
        net_scores.loc[metric] = scorecards.loc[metric] - scorecards.loc[metric + "_preemption"]
    directions = [get_metric_direction(metric) or np.nan for metric in scorecards.index]
    return compute_changes(net_scores).mul(directions, axis=0) + 0.0  # converts -0.0 to 0.0


def describe_input_differences(results: Mapping[str, ResultData]) -> list[str]:
    """Return a message for each trace or host table that differs from the first result's."""
    (baseline_label, baseline), *other_results = results.items()
    messages = []
    for label, result in other_results:
        if not _have_same_jobs(baseline, result):
            messages.append(f"“{baseline_label}” and “{label}” ran different traces.")
        has_sizes = baseline.hosts["cpus"].notna().all() and result.hosts["cpus"].notna().all()
        columns = ["hostname", "cpus", "mem"] if has_sizes else ["hostname"]
        if not _have_same_rows(baseline.hosts[columns], result.hosts[columns]):
            messages.append(f"“{baseline_label}” and “{label}” ran on different hosts.")
    return messages


def _have_same_jobs(first: ResultData, second: ResultData) -> bool:
    if first.trace is None or second.trace is None:
        # An output trace contains only the jobs that ran, so only the common jobs are compared.
        first_jobs, second_jobs = _list_started_jobs(first), _list_started_jobs(second)
        common_count = first_jobs["job_id"].isin(second_jobs["job_id"]).sum()
        return bool(common_count and common_count == len(first_jobs.merge(second_jobs)))
    columns = first.trace.columns.intersection(second.trace.columns)
    return _have_same_rows(
        _select_scheduling_inputs(first.trace[columns]),
        _select_scheduling_inputs(second.trace[columns]),
    )


def _list_started_jobs(result: ResultData) -> pd.DataFrame:
    jobs = result.tasks[["job_id", "user", "cpus", "mem"]]
    return jobs.astype({"job_id": str}).drop_duplicates()


def _select_scheduling_inputs(trace: pd.DataFrame) -> pd.DataFrame:
    """Return the columns that affect scheduling, with times relative to the first submission."""
    submit_times = trace["submit_time_ms"]
    return trace.assign(submit_time_ms=submit_times - submit_times.min()).loc[:, :"status"]


def _have_same_rows(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    first_hashes, second_hashes = (
        np.sort(pd.util.hash_pandas_object(frame, index=False).to_numpy())
        for frame in (first, second)
    )
    return np.array_equal(first_hashes, second_hashes)
