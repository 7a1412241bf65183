"""The event loop, and a job's lifecycle: submission, start, end and retry.

A job is a row index of the trace, and job attributes are parallel lists, because these loops run
millions of times. A `Scheduler` decides only which jobs start, and on which hosts.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from heapq import heapify, heappop, heappush

import numpy as np
import pandas as pd

from hpcnb.sim.capacity import HostCapacity, Placement, to_fixed_point
from hpcnb.sim.config import Config

NEVER = 2**62
SUCCESS, FAILED, EXPIRED, PREEMPTED, RUNNING = range(5)
# Applies even with "no limit", since two jobs could otherwise preempt each other indefinitely.
MAX_UNCOUNTED_PREEMPTIONS = 1000


class Scheduler:
    """The interface between the engine and a policy."""

    # The time at which to call `schedule_jobs` even if no job has arrived or ended.
    wake_time = NEVER

    def enqueue_job(self, job: int) -> None:
        """Queue a job that is new or is being retried."""
        raise NotImplementedError

    def release_job(self, job: int, outcome: int) -> None:
        """Release the resources of a task that has ended."""
        raise NotImplementedError

    def schedule_jobs(self, now: int, cycle_start: int) -> None:
        """Start jobs at `now`, in the cycle that began at `cycle_start`."""
        raise NotImplementedError

    def iter_waiting_jobs(self) -> Iterable[tuple[int, str | None]]:
        """Yield each queued job, with the reason if it can never start."""
        raise NotImplementedError


class Engine:
    """One simulation. Only `on_job_end` submits the last `deferred_count` jobs of the trace."""

    def __init__(
        self, trace: pd.DataFrame, hosts: pd.DataFrame, config: Config, deferred_count: int = 0
    ) -> None:
        self.trace, self.hosts, self.config = trace, hosts, config
        self.capacity = HostCapacity(hosts)
        self.cpus: list[float] = to_fixed_point(trace["cpus"]).tolist()
        self.mem: list[float] = to_fixed_point(trace["mem"]).tolist()
        self.submit_times: list[int] = trace["submit_time_ms"].tolist()
        self.arrival_times = [*self.submit_times[: len(trace) - deferred_count], NEVER]
        self.initial_time = self.arrival_times[0]
        # Receives a job that has ended and whether it succeeded. Returns the jobs to submit.
        self.on_job_end: Callable[[int, bool], Iterable[int]] | None = None

        run_ms = trace["run_time_ms"].to_numpy()
        limit_ms = np.fmin(trace["max_runtime_ms"].to_numpy(), config.timeout_hours * 3_600_000)
        succeeds = np.asarray(trace["status"]) == "finished"
        self.durations: list[int] = np.minimum(run_ms, limit_ms).astype(int).tolist()
        # The outcome of any attempt that is not preempted.
        self.outcomes: list[int] = np.select(
            [run_ms > limit_ms, succeeds], [EXPIRED, SUCCESS], FAILED
        ).tolist()
        self.remaining_attempts: list[int] = trace["max_retries"].tolist()
        self.mea_culpa_disabled = trace["disable_mea_culpa"].to_numpy()
        self.preemption_counts: Counter[int] = Counter()

        self.rejection_reasons: dict[int, str] = {}
        self.reject_jobs(trace["mem"] > config.max_memory_gb * 1024, "above the memory constraint")
        self.reject_jobs(trace["cpus"] > config.max_cpus, "above the CPU constraint")

        self.start_times = [0] * len(trace)
        self.placements: list[Placement] = [0] * len(trace)
        self.end_events = [(NEVER, -1)]  # a heap of (time, job), with a sentinel
        # One record per attempt: job, start time, end time, outcome and placement.
        self.attempt_log: list[tuple[int, int, int, int, Placement]] = []
        self.scheduler = Scheduler()

    def reject_jobs(self, mask: pd.Series[bool] | np.ndarray, reason: str) -> None:
        """Exclude the jobs that `mask` selects. A job keeps its first `reason`."""
        for job in np.flatnonzero(mask).tolist():
            self.rejection_reasons.setdefault(job, reason)

    def compute_estimates(self) -> list[int]:
        """Return each job's estimated run time, which defaults to its actual duration."""
        estimates = self.trace["estimate_ms"].to_numpy()
        estimates = np.where(np.isnan(estimates), self.durations, estimates)
        estimates_ms: list[int] = estimates.astype(int).tolist()
        return estimates_ms

    def start_job(self, job: int, now: int, placement: Placement) -> None:
        self.start_times[job] = now
        self.placements[job] = placement
        heappush(self.end_events, (now + self.durations[job], job))

    def preempt_jobs(self, jobs: list[int], now: int) -> None:
        preempted_jobs = set(jobs)
        self.end_events[:] = [event for event in self.end_events if event[1] not in preempted_jobs]
        heapify(self.end_events)
        limit = self.config.mea_culpa_failure_limit
        if not 0 <= limit <= MAX_UNCOUNTED_PREEMPTIONS:
            limit = MAX_UNCOUNTED_PREEMPTIONS
        for job in jobs:
            self.preemption_counts[job] += 1
            if not self.mea_culpa_disabled[job] and self.preemption_counts[job] <= limit:
                self.remaining_attempts[job] += 1
            self._end_attempt(job, now, PREEMPTED)

    def run_simulation(
        self, scheduler: Scheduler, drain: bool, skip_idle_cycles: bool = True
    ) -> None:
        """Simulate until no event remains or, without `drain`, until the last submission."""
        self.scheduler = scheduler
        if step := self.config.cycle_step_ms:
            clock = self._run_cycle_loop(step, drain, skip_idle_cycles)
        else:
            clock = self._run_event_loop(drain)
        for _, job in sorted(self.end_events)[:-1]:
            record = (job, self.start_times[job], clock, RUNNING, self.placements[job])
            self.attempt_log.append(record)

    def _end_attempt(self, job: int, now: int, outcome: int) -> None:
        self.attempt_log.append((job, self.start_times[job], now, outcome, self.placements[job]))
        self.scheduler.release_job(job, outcome)
        if outcome != SUCCESS:
            self.remaining_attempts[job] -= 1
            if self.remaining_attempts[job]:
                self.scheduler.enqueue_job(job)
                return
        if self.on_job_end:
            self._submit_successors(job, now, outcome == SUCCESS)

    def _submit_successors(self, job: int, now: int, succeeded: bool) -> None:
        ended_jobs = [(job, succeeded)]
        while ended_jobs and self.on_job_end:
            for successor in self.on_job_end(*ended_jobs.pop()):
                self.submit_times[successor] = now
                if successor in self.rejection_reasons:
                    ended_jobs.append((successor, False))
                else:
                    self.scheduler.enqueue_job(successor)

    def _run_event_loop(self, drain: bool) -> int:
        # Local aliases avoid attribute lookups in the loop.
        scheduler, arrival_times, end_events = self.scheduler, self.arrival_times, self.end_events
        schedule_jobs, enqueue_job = scheduler.schedule_jobs, scheduler.enqueue_job
        end_attempt, outcomes, rejected = self._end_attempt, self.outcomes, self.rejection_reasons
        next_job = 0
        clock = next_arrival = self.initial_time
        while drain or next_arrival < NEVER:
            now = end_events[0][0]
            if next_arrival < now:
                now = next_arrival
            if scheduler.wake_time < now:
                now = scheduler.wake_time
            if now == NEVER:
                break
            while end_events[0][0] == now:
                ended_job = heappop(end_events)[1]
                end_attempt(ended_job, now, outcomes[ended_job])
            while next_arrival == now:
                if next_job in rejected:
                    self._submit_successors(next_job, now, False)
                else:
                    enqueue_job(next_job)
                next_job += 1
                next_arrival = arrival_times[next_job]
            schedule_jobs(now, now)
            clock = now
        return clock

    def _run_cycle_loop(self, step: int, drain: bool, skip_idle_cycles: bool) -> int:
        scheduler, arrival_times = self.scheduler, self.arrival_times
        end_events, attempt_log = self.end_events, self.attempt_log
        next_job = 0
        cycle_start = clock = busy_until = self.initial_time
        while cycle_start < NEVER:
            is_last_cycle = not drain and arrival_times[next_job] == NEVER
            counts_before = next_job, len(end_events), len(attempt_log)
            # Each action takes 1 ms. The clock stays monotonic after a cycle longer than `step`.
            clock = max(cycle_start, busy_until)
            while arrival_times[next_job] <= cycle_start:
                clock += 1
                self.submit_times[next_job] = clock
                if next_job in self.rejection_reasons:
                    self._submit_successors(next_job, clock, False)
                else:
                    scheduler.enqueue_job(next_job)
                next_job += 1
            while end_events[0][0] <= clock:
                ended_job = heappop(end_events)[1]
                self._end_attempt(ended_job, clock + 1, self.outcomes[ended_job])
            clock += 3  # completion, ranking and matching
            scheduler.schedule_jobs(clock, cycle_start)
            if counts_before != (next_job, len(end_events), len(attempt_log)):
                busy_until = clock + 1
            if is_last_cycle:
                return max(clock, attempt_log[-1][2]) if attempt_log else clock

            next_event_time = min(arrival_times[next_job], end_events[0][0], scheduler.wake_time)
            is_next_cycle_last = not drain and arrival_times[next_job] == NEVER
            if next_event_time == NEVER and not is_next_cycle_last:
                break
            if skip_idle_cycles and not is_next_cycle_last and next_event_time > busy_until:
                # Advance to the first cycle at or after the next event (ceiling division).
                cycle_start += step * max(1, -((cycle_start - next_event_time) // step))
            else:
                cycle_start += step
        return clock
