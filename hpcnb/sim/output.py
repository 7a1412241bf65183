"""Conversion of the engine's attempt log to a `Result` with Cook's columns."""

from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from hpcnb.sim import metrics
from hpcnb.sim.arrays import IntArray
from hpcnb.sim.capacity import Placement
from hpcnb.sim.engine import Engine
from hpcnb.sim.result import Result

# Indexed by the engine's outcome: SUCCESS, FAILED, EXPIRED, PREEMPTED, RUNNING.
OUTCOME_STATUSES = (
    metrics.STATUS_SUCCESS,
    metrics.STATUS_FAILED,
    metrics.STATUS_FAILED,
    metrics.STATUS_FAILED,
    metrics.STATUS_RUNNING,
)
OUTCOME_REASONS = ("", metrics.REASON_FAILED, metrics.REASON_EXPIRED, metrics.REASON_PREEMPTED, "")


def build_result(engine: Engine, policy: Any, drained: bool) -> Result:
    """Return the result of an engine that has run, with its tasks in order of start."""
    trace, log = engine.trace, engine.attempt_log
    fields = np.fromiter(chain.from_iterable(map(itemgetter(0, 1, 2, 3), log)), int, 4 * len(log))
    jobs, start_times, end_times, outcomes = fields.reshape(-1, 4).T
    order = np.lexsort((jobs, start_times))
    jobs, outcomes = jobs[order], outcomes[order]
    start_times, end_times = start_times[order], end_times[order]
    placements = np.fromiter(map(itemgetter(4), log), object, len(log))[order].tolist()
    submit_times = np.array(engine.submit_times, int)

    hostnames, agent_ids = engine.hosts["hostname"].tolist(), engine.hosts["slave_id"].tolist()
    task_hostnames = _format_placements(placements, hostnames)
    if agent_ids == hostnames:
        task_agent_ids = task_hostnames.copy()
    else:
        task_agent_ids = _format_placements(placements, agent_ids)

    def take_job_column(name: str) -> Any:
        return trace[name].array.take(jobs)

    columns = {
        "job_id": take_job_column("job_id"),
        "instance_id": _generate_instance_ids(len(jobs)),
        "group_id": take_job_column("group"),
        "submit_time_ms": submit_times[jobs],
        "mesos_start_time_ms": start_times.copy(),
        "start_time_ms": start_times,
        "end_time_ms": end_times,
        "hostname": task_hostnames,
        "slave_id": task_agent_ids,
        "status": pd.Series(OUTCOME_STATUSES).array.take(outcomes),
        "reason": pd.Series(OUTCOME_REASONS).array.take(outcomes),
        "user": take_job_column("user"),
        "mem": take_job_column("mem"),
        "cpus": take_job_column("cpus"),
        "job_name": take_job_column("name"),
        "requested_run_time": take_job_column("run_time_ms"),
        "expected_run_time": take_job_column("estimate_ms").astype("Int64"),
        "requested_status": take_job_column("status"),
    }
    return Result(
        tasks=pd.DataFrame(columns, copy=False),
        unfinished=_build_unfinished_jobs(engine, jobs, submit_times, drained),
        trace=trace,
        hosts=engine.hosts,
        config=engine.config,
        policy=_get_policy_name(policy),
        _task_placements=placements,
    )


def _build_unfinished_jobs(
    engine: Engine, task_jobs: IntArray, submit_times: IntArray, drained: bool
) -> pd.DataFrame:
    default_reason = "behind jobs that can never start" if drained else "waiting at the end"
    reasons = {
        job: reason or default_reason for job, reason in engine.scheduler.iter_waiting_jobs()
    }
    reasons |= engine.rejection_reasons
    jobs = sorted(reasons)
    unfinished = engine.trace[["job_id", "user", "cpus", "mem"]].take(jobs)
    return unfinished.assign(
        submit_time_ms=submit_times[jobs],
        attempts=np.bincount(task_jobs, minlength=len(engine.trace))[jobs],
        reason=[reasons[job] for job in jobs],
    ).reset_index(drop=True)


def _get_policy_name(policy: Any) -> str:
    return policy if isinstance(policy, str) else getattr(policy, "__name__", type(policy).__name__)


def _format_placements(placements: list[Placement], host_labels: list[str]) -> Any:
    """Return the comma-separated labels of each placement's hosts."""
    if len(host_labels) == 1:
        return pd.Series(host_labels).array.take(np.zeros(len(placements), int))
    labels = [
        host_labels[placement]
        if isinstance(placement, int)
        else ",".join([host_labels[host] for host in placement])
        for placement in placements
    ]
    return pd.Series(labels, dtype=str).array


def _generate_instance_ids(count: int) -> Any:
    """Return sequential UUIDs, so that a simulation's output is deterministic."""
    template = np.frombuffer(b"00000000-0000-4000-8000-000000000000 ", np.uint8)
    characters = np.tile(template, (count, 1))
    hex_digits = np.arange(count, dtype=">u4").tobytes().hex().encode()
    characters[:, 28:36] = np.frombuffer(hex_digits, np.uint8).reshape(count, 8)
    return pd.Series(characters.tobytes().decode().split(), dtype=str).array
