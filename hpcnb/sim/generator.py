"""Synthetic traces, which are deterministic for a seed."""

from typing import Any

import numpy as np
import pandas as pd

from hpcnb.sim.errors import SimulationError
from hpcnb.sim.host_table import load_hosts
from hpcnb.sim.trace import normalize_trace

MAX_JOBS = 20_000_000

type ValueOrRange = float | tuple[float, float]


def generate(
    jobs: int,
    hosts: Any = None,
    *,
    load: float = 0.9,
    users: int = 10,
    cpus: ValueOrRange = (1, 8),
    minutes: ValueOrRange = (1, 60),
    mem_per_cpu: ValueOrRange = (500, 2000),
    overestimate: ValueOrRange = (1, 3),
    seed: int = 0,
) -> pd.DataFrame:
    """Return a trace of `jobs` random arrivals that request `load` times the CPUs of `hosts`.

    Without `hosts`, all jobs arrive at time 0. `cpus`, `minutes`, `mem_per_cpu` (MB) and
    `overestimate` (the estimate divided by the actual run time) are each a constant, or a
    `(minimum, maximum)` range that is sampled uniformly. The same `seed` gives the same trace.
    """
    for name, value in (("jobs", jobs), ("users", users)):
        if not isinstance(value, int | np.integer) or not 1 <= value <= MAX_JOBS:
            raise SimulationError(f"{name} must be an integer from 1 to {MAX_JOBS:,}")
    if not load > 0:
        raise SimulationError(f"load must be greater than 0, not {load}")
    random = np.random.default_rng(seed)

    def draw_samples(name: str, bounds: ValueOrRange, is_integer: bool = False) -> Any:
        low, high = (bounds, bounds) if isinstance(bounds, int | float | np.number) else bounds
        if not 0 <= low <= high:
            raise SimulationError(
                f"{name} must be a non-negative number or (minimum, maximum), not {bounds}"
            )
        if is_integer and low < high:
            return random.integers(int(low), int(high), jobs, endpoint=True)
        return random.uniform(low, high, jobs)

    job_cpus = draw_samples("cpus", cpus, is_integer=True)
    run_ms = (draw_samples("minutes", minutes) * 60_000).round()
    mean_interval_ms = 0
    if hosts is not None:
        mean_interval_ms = (job_cpus * run_ms).mean() / (load * load_hosts(hosts)["cpus"].sum())
    intervals_ms = random.exponential(mean_interval_ms, jobs)
    digit_count = len(str(users))
    user_names = np.array(
        [f"user{number:0{digit_count}}" for number in range(1, users + 1)], object
    )
    columns = {
        "job_id": np.arange(1, jobs + 1),
        "user": user_names[random.integers(users, size=jobs)],
        "submit_time_ms": intervals_ms.cumsum() - intervals_ms[0],
        "run_time_ms": run_ms,
        "cpus": job_cpus,
        "mem": job_cpus * draw_samples("mem_per_cpu", mem_per_cpu).round(),
        "estimate_ms": run_ms * draw_samples("overestimate", overestimate),
    }
    return normalize_trace(pd.DataFrame(columns))
