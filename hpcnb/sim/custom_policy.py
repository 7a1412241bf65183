"""User-defined policies: the interface that they receive, and the scheduler that calls them."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pandas as pd

from hpcnb.sim.capacity import FIXED_POINT_SCALE, HostCapacity, Placement
from hpcnb.sim.engine import NEVER, Engine, Scheduler
from hpcnb.sim.errors import SimulationError

# Without this limit, a policy that only calls `wake_at` would never terminate.
MAX_IDLE_WAKEUPS = 100_000


class Job(NamedTuple):
    """A job as a policy receives it. `row` is its index in the trace, and `mem` is in MB."""

    row: int
    job_id: Any
    user: str
    name: str
    cpus: float
    mem: float
    priority: int
    submit_time_ms: int
    estimate_ms: int


class Task(NamedTuple):
    """A running job and its start time."""

    job: Job
    start_time_ms: int


class Cluster:
    """The argument of a user-defined policy, which is called when a job arrives, starts or ends.

    `now` is the simulated time in milliseconds. A policy is a function of a `Cluster`, or an
    object with such a `schedule` method:

        def shortest_first(cluster):
            for job in sorted(cluster.waiting, key=lambda job: job.estimate_ms):
                if cluster.fits(job):
                    cluster.start(job)
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._host_indices = {name: index for index, name in enumerate(engine.hosts["hostname"])}
        self._waiting_jobs: dict[int, Job] = {}
        self._running_tasks: dict[int, Task] = {}
        self._wake_time = NEVER
        self.now: int = engine.initial_time

    @property
    def waiting(self) -> list[Job]:
        """The waiting jobs, oldest first."""
        return sorted(self._waiting_jobs.values(), key=lambda job: (job.submit_time_ms, job.row))

    @property
    def running(self) -> list[Task]:
        """The running tasks, each with `job` and `start_time_ms`."""
        return list(self._running_tasks.values())

    @property
    def free(self) -> pd.DataFrame:
        """The free `cpus` and `mem` (MB) of each host, indexed by host name."""
        capacity, hosts = self._engine.capacity, self._engine.hosts
        cpus = capacity.free_cpus / FIXED_POINT_SCALE
        mem = pd.Series(capacity.free_mem / FIXED_POINT_SCALE).where(hosts["mem"].notna(), math.inf)
        return pd.DataFrame({"cpus": cpus, "mem": mem}).set_index(hosts["hostname"])

    def fits(self, job: Job, host: str | None = None, span: bool = False) -> bool:
        """Return whether `job` fits now: on `host`, on any one host or, with `span`, on several."""
        return self._find_placement(job, host, span) is not None

    def start(self, job: Job, host: str | None = None, span: bool = False) -> None:
        """Start a waiting job on `host`, by default the one that it leaves most utilised.

        With `span`, the job may use several hosts. Raises `SimulationError` if it does not fit.
        """
        engine = self._engine
        if job.row not in self._waiting_jobs:
            raise SimulationError(f"the policy started job {job.job_id}, which is not waiting")
        if (placement := self._find_placement(job, host, span)) is None:
            raise SimulationError(
                f"the policy started job {job.job_id} at {self.now} ms, when it did not fit; "
                "check cluster.fits(job) first"
            )
        engine.capacity.allocate_resources(placement, engine.cpus[job.row], engine.mem[job.row])
        engine.start_job(job.row, self.now, placement)
        self._running_tasks[job.row] = Task(self._waiting_jobs.pop(job.row), self.now)

    def wake_at(self, time_ms: float) -> None:
        """Request another call of the policy at `time_ms`, even if no event occurs before it."""
        if not time_ms > self.now:
            raise SimulationError(
                f"wake_at: time_ms must be later than the current time {self.now}, not {time_ms}"
            )
        self._wake_time = min(self._wake_time, math.ceil(min(time_ms, NEVER)))

    def _find_placement(self, job: Job, host: str | None, span: bool) -> Placement | None:
        capacity = self._engine.capacity
        cpus, mem = self._engine.cpus[job.row], self._engine.mem[job.row]
        if host is None:
            return (
                capacity.find_placement(cpus, mem) if span else capacity.find_best_host(cpus, mem)
            )
        if (index := self._host_indices.get(str(host))) is None:
            raise SimulationError(f"the policy chose host {host!r}, which does not exist")
        if capacity.free_cpus[index] >= cpus and capacity.free_mem[index] >= mem:
            return index
        return None


class CustomScheduler(Scheduler):
    """Adapts a user-defined policy to the `Scheduler` interface."""

    def __init__(self, engine: Engine, policy: Callable[[Cluster], object]) -> None:
        self.engine, self.policy, self.cluster = engine, policy, Cluster(engine)
        column_names = ("job_id", "user", "name", "cpus", "mem", "priority")
        self.columns = [engine.trace[name].tolist() for name in column_names]
        self.estimates = engine.compute_estimates()
        self.idle_wakeup_count = 0

    def enqueue_job(self, job: int) -> None:
        values = [column[job] for column in self.columns]
        self.cluster._waiting_jobs[job] = Job._make(
            (job, *values, self.engine.submit_times[job], self.estimates[job])
        )
        self.idle_wakeup_count = 0

    def release_job(self, job: int, outcome: int) -> None:
        engine = self.engine
        engine.capacity.release_resources(engine.placements[job], engine.cpus[job], engine.mem[job])
        del self.cluster._running_tasks[job]

    def schedule_jobs(self, now: int, cycle_start: int) -> None:
        cluster = self.cluster
        cluster.now = now
        if cluster._wake_time <= now:
            cluster._wake_time = NEVER
        waiting_count = len(cluster._waiting_jobs)
        if waiting_count:
            self.policy(cluster)
        self.idle_wakeup_count = 0 if cluster._running_tasks else self.idle_wakeup_count + 1
        if self.idle_wakeup_count > MAX_IDLE_WAKEUPS:
            raise SimulationError(
                f"the policy was called {MAX_IDLE_WAKEUPS:,} times with all hosts idle, "
                "and started nothing"
            )
        has_started_jobs = len(cluster._waiting_jobs) < waiting_count
        self.wake_time = cycle_start if has_started_jobs else cluster._wake_time

    def iter_waiting_jobs(self) -> Iterator[tuple[int, str | None]]:
        engine, total_capacity = self.engine, HostCapacity(self.engine.hosts)
        for job in self.cluster._waiting_jobs:
            fits = total_capacity.can_fit(engine.cpus[job], engine.mem[job])
            yield job, "the policy did not start it" if fits else "larger than the cluster"
