import numpy as np
import pandas as pd
import pytest

from hpcnb import sim


@pytest.fixture
def make_trace():
    """Build a trace from rows of (id, user, submit seconds, run seconds, cpus) and more columns."""

    def build_trace(*rows, **columns):
        frame = pd.DataFrame(rows, columns=["job_id", "user", "submit", "run", "cpus"])
        submit_ms, run_ms = frame.pop("submit") * 1000, frame.pop("run") * 1000
        return frame.assign(submit_time_ms=submit_ms, run_time_ms=run_ms, **columns)

    return build_trace


@pytest.fixture
def get_attempts():
    """Return each job's attempts, as (start, end) in integer seconds followed by `columns`."""

    def group_attempts(result, *columns):
        tasks = result.tasks
        starts = np.floor(tasks.start_time_ms / 1000).astype(int)
        ends = np.floor(tasks.end_time_ms / 1000).astype(int)
        extra_columns = [tasks[name] for name in columns]
        attempts_by_job = {}
        for job_id, *attempt in zip(tasks.job_id, starts, ends, *extra_columns, strict=True):
            attempts_by_job.setdefault(job_id, []).append(tuple(attempt))
        return attempts_by_job

    return group_attempts


@pytest.fixture(scope="session")
def cook_paths(shared_data):
    """The paths of Cook's example trace, hosts and config."""
    names = ("trace.json", "hosts.json", "config.edn")
    return [shared_data / "cook" / f"example-{name}" for name in names]


@pytest.fixture(scope="session")
def results_by_policy():
    hosts = sim.hosts(3, 8, 16_000)
    trace = sim.generate(120, hosts, load=1.3, users=3, seed=1)
    return {policy: sim.simulate(trace, hosts, policy=policy) for policy in ("fifo", "easy")}
