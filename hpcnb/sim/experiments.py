"""Conversion of an hpcnb experiment to the simulator's input: its runs' sizes, and a trace."""

import getpass
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from hpcnb import api
from hpcnb.experiment.frame import read_rows
from hpcnb.experiment.settings import Settings
from hpcnb.sim.errors import SimulationError
from hpcnb.sim.trace import normalize_trace, report_excluded_jobs

STATUS_BY_RUN_STATE = {
    "done": "finished",
    "stale": "finished",
    "extinct": "finished",
    "failed": "failed",
    "timeout": "killed",
    "cancelled": "killed",
    "lost": "lost",
}


def load_status(runs: Any) -> pd.DataFrame:
    """Return the status of an experiment or a `dest_dir`. A status frame is returned unchanged."""
    if isinstance(runs, pd.DataFrame) and {"state", "reason", "attempt"} <= set(runs.columns):
        return runs
    return api.status(runs)


def build_run_table(status: pd.DataFrame, overrides: Mapping[str, Any]) -> pd.DataFrame:
    """Return each run's `name`, `seed`, `after`, `settings`, `cpus` and `mem` (MB), by run."""
    settings_cache: dict[Any, Settings] = {}
    rows = []
    for row in read_rows(status):
        if row.settings not in settings_cache:
            values = dict(row.settings) | dict(overrides)
            settings_cache[row.settings] = Settings.from_values(values)
        settings = settings_cache[row.settings]
        allocation = settings.allocation
        cpus = allocation.ppn * allocation.nodes
        mem = (allocation.mem_request or 0) * 1024 * allocation.nodes
        rows.append((row.run, row.name, row.seed, row.after, settings, cpus, mem))
    columns = ["run", "name", "seed", "after", "settings", "cpus", "mem"]
    return pd.DataFrame(rows, columns=columns).set_index("run")


def trace_of(where: Any, user: str | None = None) -> pd.DataFrame:
    """Return a trace of an experiment's ended runs, to replay or to use as a background.

    `where` is an experiment, its status or its `dest_dir`. Each run is one job, with the total run
    time of its segments. The jobs belong to `user`, by default the current user.
    """
    status = load_status(where)
    runs = build_run_table(status, {})
    has_ended = status["state"].isin(list(STATUS_BY_RUN_STATE)).to_numpy()
    has_run = has_ended & (status["started"].notna() & status["seconds"].notna()).to_numpy()
    if not has_run.any():
        raise SimulationError("no run of this experiment has ended, so it has no trace yet")
    status, runs = status[has_run], runs[has_run]
    submit_times = pd.to_datetime(status["submitted"].fillna(status["started"]), utc=True)
    submit_seconds = (submit_times - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
    run_ms = status["seconds"].to_numpy(float) * 1000
    walltimes = np.array([settings.allocation.walltime for settings in runs["settings"]], float)
    columns = {
        "job_id": runs.index,
        "user": user or getpass.getuser(),
        "submit_time_ms": submit_seconds * 1000,
        "run_time_ms": run_ms,
        "cpus": runs["cpus"].array,
        "mem": runs["mem"].array,
        # The total run time of a checkpointed run can exceed its walltime.
        "estimate_ms": np.maximum(walltimes * 3_600_000, run_ms),
        "status": status["state"].map(STATUS_BY_RUN_STATE).array,
        "name": runs["name"].array,
    }
    excluded_counts = {
        "that have not ended": int((~has_ended).sum()),
        "that never started": int((has_ended & ~has_run).sum()),
    }
    return report_excluded_jobs(normalize_trace(pd.DataFrame(columns)), excluded_counts)
