"""The batch policies: first in, first out, with or without EASY backfilling."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import heappop, heappush
from operator import itemgetter

import numpy as np

from hpcnb.sim.capacity import FIXED_POINT_SCALE, HostCapacity, Placement
from hpcnb.sim.engine import NEVER, Engine, Scheduler

# A waiting job: (filter key, backfill rank, submit time, job). The filter key is the quantity
# that can prevent backfilling: memory with per-host checks, and otherwise the estimate.
type QueueEntry = tuple[float, int, int, int]

BACKFILL_ORDER = itemgetter(1, 2, 3)
MAX_FILTERED_CPUS = 4096  # larger jobs are too rare for the memory filter to save time


class BatchScheduler(Scheduler):
    """Starts jobs from the head of the queue. A job may span hosts.

    If all CPU amounts are integers and memory cannot be exhausted before CPUs, the total of free
    CPUs determines which jobs fit. Otherwise (`needs_host_check`) that total is only a necessary
    condition, and each host's capacity is checked.
    """

    def __init__(self, engine: Engine, backfill: bool, shortest_first: bool = False) -> None:
        self.engine, self.backfill, self.shortest_first = engine, backfill, shortest_first
        self.cpus, self.mem = engine.cpus, engine.mem
        self.capacity = capacity = engine.capacity
        cpus, mem = np.array(self.cpus), np.array(self.mem)
        self.free_cpus = float(capacity.cpus.sum())
        self.needs_host_check = bool(
            (cpus % FIXED_POINT_SCALE).any()
            or (capacity.cpus % FIXED_POINT_SCALE).any()
            or (mem / cpus > (capacity.mem / capacity.cpus).min()).any()
        )
        is_too_large = cpus > self.free_cpus
        if self.needs_host_check:
            requests = list(zip(self.cpus, self.mem, strict=True))
            fits = {request: capacity.can_fit(*request) for request in set(requests)}
            is_too_large |= [not fits[request] for request in requests]
        engine.reject_jobs(is_too_large, "larger than the cluster")

        # With one host, or with one CPU per host, host selection can be skipped.
        self.has_single_host = not self.needs_host_check and len(capacity.cpus) == 1
        self.idle_hosts: list[int] | None = None
        if not self.needs_host_check and (capacity.cpus == FIXED_POINT_SCALE).all():
            self.idle_hosts = list(reversed(range(len(capacity.cpus))))

        self.estimates = engine.compute_estimates()
        self.new_jobs: list[int] = []
        self.enqueue_job = self.new_jobs.append  # type: ignore[assignment]
        # A heap of (submit time, job). A backfilled job is removed only when it reaches the top.
        self.queue: list[tuple[int, int]] = []
        self.entries: dict[int, QueueEntry] = {}  # only the jobs that are still waiting
        # The same entries by CPU request, sorted so that the backfill candidates are a prefix.
        self.entries_by_cpus: dict[float, list[QueueEntry]] = {}
        self.filter_keys = self.mem if self.needs_host_check else self.estimates
        self.estimated_ends: list[tuple[int, int]] = []  # sorted (time, job) of running tasks

    def release_job(self, job: int, outcome: int) -> None:
        cpus, ends = self.cpus[job], self.estimated_ends
        self.free_cpus += cpus
        del ends[bisect_left(ends, (self.engine.start_times[job] + self.estimates[job], job))]
        if self.has_single_host:
            return
        if self.idle_hosts is not None:
            self.idle_hosts += self.engine.placements[job]  # type: ignore[arg-type]
        else:
            self.capacity.release_resources(self.engine.placements[job], cpus, self.mem[job])

    def schedule_jobs(self, now: int, cycle_start: int) -> None:
        new_jobs, queue, entries = self.new_jobs, self.queue, self.entries
        if new_jobs:
            if not entries and len(new_jobs) == 1 and self._try_start(new_jobs[0], now):
                new_jobs.clear()
                return
            for job in new_jobs:
                submit_time = self.engine.submit_times[job]
                heappush(queue, (submit_time, job))
                rank = self.estimates[job] if self.shortest_first else 0
                entries[job] = entry = (self.filter_keys[job], rank, submit_time, job)
                if self.backfill:
                    insort(self.entries_by_cpus.setdefault(self.cpus[job], []), entry)
            new_jobs.clear()
        self.wake_time = NEVER
        while queue:
            head = queue[0][1]
            if head in entries:
                if not self._try_start(head, now):
                    break
                self._remove_entry(head)
            heappop(queue)
        else:
            return
        if self.backfill and self.free_cpus and min(self.entries_by_cpus) <= self.free_cpus:
            if not self.needs_host_check:
                self._backfill_by_cpu_count(head, now)
            elif self._backfill_by_host(head, now):
                self.wake_time = cycle_start  # the head's reservation may move to other hosts

    def iter_waiting_jobs(self) -> Iterator[tuple[int, str | None]]:
        return ((job, None) for job in self.entries)

    def _remove_entry(self, job: int) -> None:
        entry = self.entries.pop(job)
        if self.backfill:
            entries = self.entries_by_cpus[self.cpus[job]]
            del entries[bisect_left(entries, entry)]
            if not entries:
                del self.entries_by_cpus[self.cpus[job]]

    def _try_start(self, job: int, now: int, placement: Placement | None = None) -> bool:
        """Start `job` if it fits, and return whether it did."""
        cpus = self.cpus[job]
        if cpus > self.free_cpus:
            return False
        if self.has_single_host:
            placement = 0
        elif self.idle_hosts is not None:
            host_count = int(cpus / FIXED_POINT_SCALE)
            placement = self.idle_hosts[: -host_count - 1 : -1]
            del self.idle_hosts[-host_count:]
        else:
            if placement is None:
                placement = self.capacity.find_placement(cpus, self.mem[job])
            if placement is None:
                return False
            self.capacity.allocate_resources(placement, cpus, self.mem[job])
        self.free_cpus -= cpus
        insort(self.estimated_ends, (now + self.estimates[job], job))
        self.engine.start_job(job, now, placement)
        return True

    def _backfill_by_cpu_count(self, head: int, now: int) -> None:
        """Start the jobs that, according to the estimates, do not delay `head`."""
        reservation_time, extra_cpus = self._compute_reservation(head)
        window = reservation_time - now
        candidates = []
        for cpus, entries in self.entries_by_cpus.items():
            if cpus > self.free_cpus:
                continue
            if cpus <= extra_cpus:
                candidates += entries
            elif entries[0][0] <= window:
                candidates += entries[: bisect_left(entries, (window, NEVER))]
        for estimate, _, _, job in sorted(candidates, key=BACKFILL_ORDER):
            cpus, exceeds_window = self.cpus[job], estimate > window
            if (cpus <= extra_cpus or not exceeds_window) and self._try_start(job, now):
                self._remove_entry(job)
                if exceeds_window:
                    extra_cpus -= cpus
                if not self.free_cpus:
                    return

    def _backfill_by_host(self, head: int, now: int) -> bool:
        """Backfill with a reservation of specific hosts. Return whether any job started."""
        candidate_counts = self._count_candidates(self.capacity)
        if not any(candidate_counts.values()):
            return False
        future_capacity = self.capacity.create_copy()
        window = self._compute_reservation(head, future_capacity)[0] - now
        head_placement = future_capacity.find_placement(self.cpus[head], self.mem[head])
        if head_placement is not None:
            future_capacity.allocate_resources(head_placement, self.cpus[head], self.mem[head])
        # A job that exceeds the window may use only what is free both now and at the reservation.
        unreserved_capacity = self.capacity.compute_intersection(future_capacity)
        candidates = []
        for cpus, unreserved_count in self._count_candidates(unreserved_capacity).items():
            entries = self.entries_by_cpus[cpus]
            candidates += entries[:unreserved_count]
            candidates += [
                entry
                for entry in entries[unreserved_count : candidate_counts[cpus]]
                if self.estimates[entry[3]] <= window
            ]

        has_started = False
        min_failed_mem: dict[tuple[float, bool], float] = {}
        for mem, _, _, job in sorted(candidates, key=BACKFILL_ORDER):
            cpus, exceeds_window = job_class = self.cpus[job], self.estimates[job] > window
            if cpus > self.free_cpus or mem >= min_failed_mem.get(job_class, np.inf):
                continue
            usable_capacity = unreserved_capacity if exceeds_window else self.capacity
            if (placement := usable_capacity.find_placement(cpus, mem)) is None:
                min_failed_mem[job_class] = mem
                continue
            has_started = self._try_start(job, now, placement)
            self._remove_entry(job)
            if exceeds_window:
                future_capacity.allocate_resources(placement, cpus, mem)
            unreserved_capacity = self.capacity.compute_intersection(future_capacity)
        return has_started

    def _count_candidates(self, capacity: HostCapacity) -> dict[float, int]:
        """For each CPU request that fits, count the entries whose memory may fit `capacity`."""
        cpu_requests = [cpus for cpus in self.entries_by_cpus if cpus <= self.free_cpus]
        max_slices = min(int(max(cpu_requests) / FIXED_POINT_SCALE), MAX_FILTERED_CPUS)
        slice_limits = capacity.compute_slice_memory_limits(max_slices)
        counts = {}
        for cpus in cpu_requests:
            slice_count = int(cpus / FIXED_POINT_SCALE)
            if cpus % FIXED_POINT_SCALE or slice_count > MAX_FILTERED_CPUS:
                mem_bound = np.inf
            else:
                mem_bound = (slice_limits[slice_count - 1] + 1) * slice_count
            counts[cpus] = bisect_left(self.entries_by_cpus[cpus], (mem_bound,))
        return counts

    def _compute_reservation(
        self, head: int, future_capacity: HostCapacity | None = None
    ) -> tuple[int, float]:
        """Return the earliest start of `head`, and the CPUs that it leaves free at that time.

        `future_capacity` is advanced to that time in place.
        """
        cpus = self.cpus
        extra_cpus, reservation_time = self.free_cpus - cpus[head], NEVER
        for end_time, job in self.estimated_ends:
            if end_time > reservation_time:
                break
            extra_cpus += cpus[job]
            if future_capacity is not None:
                placement = self.engine.placements[job]
                future_capacity.release_resources(placement, cpus[job], self.mem[job])
            if extra_cpus >= 0:
                if future_capacity is None or future_capacity.can_fit(cpus[head], self.mem[head]):
                    reservation_time = end_time
        return reservation_time, extra_cpus
