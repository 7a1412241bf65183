"""Selection of the running tasks to preempt, so that users below their share can start jobs."""

from bisect import bisect_left
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from hpcnb.sim.arrays import IntArray
from hpcnb.sim.engine import NEVER, Engine
from hpcnb.sim.ranking import Ranking


class PreemptionDecision(NamedTuple):
    """The waiting `job` fits on `host` once the running jobs `victims` are preempted."""

    job: int
    host: int
    victims: list[int]


class PreemptionPlanner:
    """Plans one rebalancing for the jobs of `queue`, without modifying `engine` or `ranking`.

    A task is an index into `jobs`, which lists the running jobs and then those of `queue`.
    """

    def __init__(
        self,
        engine: Engine,
        ranking: Ranking,
        queue: list[int],
        excluded_hosts: Mapping[int, Collection[int]],
    ) -> None:
        self.engine, self.ranking, self.excluded_hosts = engine, ranking, excluded_hosts
        self.capacity = engine.capacity.create_copy()
        running_jobs = [job for jobs in ranking.running_jobs for job in jobs]
        self.running_count = len(running_jobs)
        self.jobs = running_jobs + queue
        self.job_array = np.array(self.jobs, int)
        running_hosts = [engine.placements[job] for job in running_jobs]
        self.hosts = np.array(running_hosts + [0] * len(queue), int)
        self.users = np.array([ranking.job_users[job] for job in self.jobs], int)
        self.hostname_ranks = np.argsort(np.argsort(engine.hosts["hostname"].to_numpy(object)))
        self.dru = np.full(len(self.jobs), -np.inf)
        self.tasks_by_user: dict[int, list[int]] = {user: [] for user in self.users.tolist()}
        for task in sorted(range(self.running_count), key=self._get_sort_key):
            self.tasks_by_user[ranking.job_users[running_jobs[task]]].append(task)
        for user in self.tasks_by_user:
            self._update_dru(user)

    def plan_preemptions(self) -> list[PreemptionDecision]:
        """Return a decision for each queued job for which capacity is free or can be freed."""
        config, ranking, dru, jobs = self.engine.config, self.ranking, self.dru, self.jobs
        decisions = []
        for task in range(self.running_count, len(jobs)):
            job = jobs[task]
            user = ranking.job_users[job]
            user_tasks = self.tasks_by_user[user]
            position = bisect_left(user_tasks, self._get_sort_key(task), key=self._get_sort_key)
            job_dru = dru[user_tasks[position - 1]] if position else 0.0
            job_dru += ranking.compute_dru(ranking.cpus[job], ranking.mem[job], user)
            is_eligible = (dru >= config.safe_dru_threshold) & (dru - job_dru > config.min_dru_diff)
            selection = self._select_victims(job, is_eligible.nonzero()[0])
            if selection is None:
                continue
            host, victims = selection
            user_tasks.insert(position, task)
            self._replace_victims(task, host, victims)
            running_victims = [jobs[victim] for victim in victims if victim < self.running_count]
            decisions.append(PreemptionDecision(job, host, running_victims))
        return decisions

    def _get_sort_key(self, task: int) -> tuple[int, ...]:
        job = self.jobs[task]
        negated_priority, submit_time, _ = self.ranking.get_sort_key(job)
        start_time = self.engine.start_times[job] if task < self.running_count else NEVER
        return negated_priority, start_time, submit_time, job

    def _update_dru(self, user: int) -> None:
        ranking, tasks = self.ranking, self.tasks_by_user[user]
        jobs = self.job_array[tasks]
        cumulative_cpus, cumulative_mem = ranking.cpus[jobs].cumsum(), ranking.mem[jobs].cumsum()
        self.dru[tasks] = ranking.compute_dru(cumulative_cpus, cumulative_mem, user)

    def _select_victims(self, job: int, candidates: IntArray) -> tuple[int, list[int]] | None:
        """Return a host for `job` and the tasks of `candidates` to preempt there, or None."""
        cpus, mem, capacity = self.engine.cpus, self.engine.mem, self.capacity
        jobs, hosts = self.jobs, self.hosts
        excluded_hosts = self.excluded_hosts.get(job, ())
        fits = (capacity.free_cpus >= cpus[job]) & (capacity.free_mem >= mem[job])
        fits[list(excluded_hosts)] = False
        if fits.any():
            return int(np.where(fits, self.hostname_ranks, -1).argmax()), []
        # In descending order of DRU, the first host to free enough has the highest score.
        order = np.lexsort(
            (self.users[candidates], -self.hostname_ranks[hosts[candidates]], -self.dru[candidates])
        )
        totals_by_host: dict[int, tuple[float, float, list[int]]] = {}
        for task in candidates[order].tolist():
            host = int(hosts[task])
            if host in excluded_hosts:
                continue
            if host in totals_by_host:
                free_cpus, free_mem, victims = totals_by_host[host]
            else:
                free_cpus, free_mem, victims = capacity.free_cpus[host], capacity.free_mem[host], []
            free_cpus += cpus[jobs[task]]
            free_mem += mem[jobs[task]]
            victims.append(task)
            if free_cpus >= cpus[job] and free_mem >= mem[job]:
                return host, victims
            totals_by_host[host] = free_cpus, free_mem, victims
        return None

    def _replace_victims(self, task: int, host: int, victims: list[int]) -> None:
        """Update the planned state: `task` runs on `host`, and `victims` do not."""
        cpus, mem, job_users = self.engine.cpus, self.engine.mem, self.ranking.job_users
        job = self.jobs[task]
        self.hosts[task] = host
        self.capacity.allocate_resources(host, cpus[job], mem[job])
        for victim in victims:
            victim_job = self.jobs[victim]
            self.tasks_by_user[job_users[victim_job]].remove(victim)
            self.dru[victim] = -np.inf
            self.capacity.release_resources(host, cpus[victim_job], mem[victim_job])
        for user in {job_users[job], *self.users[victims].tolist()}:
            self._update_dru(user)
