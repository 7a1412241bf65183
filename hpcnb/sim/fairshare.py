"""Cook's policy: rank jobs by DRU, pack each onto one host, and preempt periodically."""

from collections import Counter
from collections.abc import Iterator

from hpcnb.sim.arrays import IntArray
from hpcnb.sim.engine import EXPIRED, FAILED, NEVER, Engine, Scheduler
from hpcnb.sim.ranking import Ranking
from hpcnb.sim.rebalancer import PreemptionPlanner


class FairShareScheduler(Scheduler):
    """Runs Cook's ranking, matching and rebalancing in each cycle."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.config, self.capacity = engine, engine.config, engine.capacity
        self.ranking = Ranking(engine)
        self.window_size = self.config.max_jobs_considered
        self.waiting_counts_by_cpus: Counter[float] = Counter()
        self.failed_hosts: dict[int, set[int]] = {}  # by job
        self.reserved_hosts: dict[int, int] = {}  # by job
        self.is_balanced = False  # whether another rebalancing would change nothing
        step, interval = self.config.cycle_step_ms, self.config.time_ms_between_rebalancing
        # Cook's counter must exceed the interval, and the cycle that resets it does not add to it.
        self.rebalance_period = (interval // step + 2) * step if step else max(interval, 1)
        self.next_rebalance_time = engine.initial_time + self.rebalance_period - (step or 0)

    def enqueue_job(self, job: int) -> None:
        self.ranking.add_waiting_job(job)
        self.waiting_counts_by_cpus[self.engine.cpus[job]] += 1
        self.is_balanced = False

    def release_job(self, job: int, outcome: int) -> None:
        engine = self.engine
        host = engine.placements[job]
        assert isinstance(host, int)
        self.capacity.release_resources(host, engine.cpus[job], engine.mem[job])
        self.ranking.remove_running_job(job)
        if outcome in (FAILED, EXPIRED) and engine.remaining_attempts[job] > 1:
            self.failed_hosts.setdefault(job, set()).add(host)
        self.is_balanced = False

    def schedule_jobs(self, now: int, cycle_start: int) -> None:
        config, ranking, window_size = self.config, self.ranking, self.window_size
        if self.next_rebalance_time < cycle_start:
            delay = (self.next_rebalance_time - cycle_start) % self.rebalance_period
            self.next_rebalance_time = cycle_start + delay
        rebalance_count = config.max_preemption if self.next_rebalance_time == cycle_start else 0
        reservation_count = len(self.reserved_hosts)
        has_jobs_beyond_window = ranking.waiting_count > window_size

        started_jobs: set[int] = set()
        self.window_size = config.max_jobs_considered
        cpu_requests = self.waiting_counts_by_cpus
        if rebalance_count or (cpu_requests and min(cpu_requests) <= self.capacity.free_cpus.max()):
            queue = ranking.select_top_jobs(window_size + rebalance_count)
            started_jobs = self._match_jobs(queue[:window_size], now)
            if started_jobs and queue[0] not in started_jobs:
                self.window_size = max(1, int(config.scaleback * window_size))
        # Whether the next cycle can change the state even if no job arrives or ends.
        needs_next_cycle = (
            min(window_size, self.window_size) < config.max_jobs_considered
            or (has_jobs_beyond_window and started_jobs)
            or reservation_count > len(self.reserved_hosts)
        )
        if rebalance_count:
            self.next_rebalance_time += self.rebalance_period
            unmatched_jobs = [job for job in queue.tolist() if job not in started_jobs]
            rebalance_time = now + 1 if config.cycle_step_ms else now
            has_changed = self._run_rebalancer(unmatched_jobs[:rebalance_count], rebalance_time)
            self.is_balanced = not has_changed and not started_jobs
            needs_next_cycle = needs_next_cycle or has_changed
        elif started_jobs:
            self.is_balanced = False

        if needs_next_cycle:
            self.wake_time = cycle_start
        elif ranking.waiting_count and config.max_preemption and not self.is_balanced:
            self.wake_time = self.next_rebalance_time
        else:
            self.wake_time = NEVER

    def iter_waiting_jobs(self) -> Iterator[tuple[int, str | None]]:
        engine, capacity = self.engine, self.capacity
        for jobs in self.ranking.waiting_jobs.values():
            for job in jobs:
                fits = (capacity.cpus >= engine.cpus[job]) & (capacity.mem >= engine.mem[job])
                if not fits.any():
                    yield job, "larger than every host"
                elif fits.sum() == len(self.failed_hosts.get(job, ())):
                    yield job, "has failed on every host that could run it"
                else:
                    yield job, None

    def _match_jobs(self, queue: IntArray, now: int) -> set[int]:
        """Start the jobs of `queue` that fit, in order, and return them."""
        engine, capacity, ranking = self.engine, self.capacity, self.ranking
        fitness_threshold = self.config.good_enough_fitness
        started_jobs = set()
        all_reserved_hosts = set(self.reserved_hosts.values())
        while len(queue):
            for position, job in enumerate(queue.data):  # noqa: B007
                cpus, mem = engine.cpus[job], engine.mem[job]
                excluded_hosts = all_reserved_hosts
                if job in self.failed_hosts or job in self.reserved_hosts:
                    excluded_hosts = all_reserved_hosts - {self.reserved_hosts.get(job)}
                    excluded_hosts.update(self.failed_hosts.get(job, ()))
                host = capacity.find_best_host(cpus, mem, excluded_hosts, fitness_threshold)
                if host is not None:
                    capacity.allocate_resources(host, cpus, mem)
                    ranking.mark_running(job)
                    engine.start_job(job, now, host)
                    started_jobs.add(job)
                    self.waiting_counts_by_cpus[cpus] -= 1
                    if not self.waiting_counts_by_cpus[cpus]:
                        del self.waiting_counts_by_cpus[cpus]
                elif job not in self.failed_hosts:
                    break
            else:
                break
            queue = self._filter_candidates(queue[position + 1 :], cpus, mem)
        # A host stays reserved until the end of the cycle in which its job starts.
        self.reserved_hosts = {
            job: host for job, host in self.reserved_hosts.items() if job not in started_jobs
        }
        return started_jobs

    def _filter_candidates(self, queue: IntArray, cpus: float, mem: float) -> IntArray:
        """Drop the jobs that cannot fit, given that a request for `cpus` and `mem` did not."""
        job_cpus = self.ranking.cpus[queue]
        may_fit = job_cpus <= self.capacity.free_cpus.max()
        may_fit &= (job_cpus < cpus) | (self.ranking.mem[queue] < mem)
        for job in self.reserved_hosts:
            may_fit |= queue == job
        return queue.compress(may_fit)

    def _run_rebalancer(self, queue: list[int], now: int) -> bool:
        """Preempt tasks for the jobs of `queue`. Return whether the state changed."""
        decisions = []
        if queue:
            planner = PreemptionPlanner(self.engine, self.ranking, queue, self.failed_hosts)
            decisions = planner.plan_preemptions()
        victims = [victim for decision in decisions for victim in decision.victims]
        has_changed = bool(victims or self.reserved_hosts)
        self.reserved_hosts = {
            decision.job: decision.host for decision in decisions if len(decision.victims) > 1
        }
        if victims:
            self.engine.preempt_jobs(victims, now)
        return has_changed
