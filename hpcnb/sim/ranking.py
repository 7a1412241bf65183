"""The fair-share queue: all users' jobs, merged by dominant resource usage (DRU)."""

from array import array
from bisect import insort
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcnb.sim.arrays import BoolArray, FloatArray, IntArray
from hpcnb.sim.capacity import FIXED_POINT_SCALE
from hpcnb.sim.engine import Engine


class Ranking:
    """Each user's running and waiting jobs. A user is an index into the sorted user names."""

    def __init__(self, engine: Engine) -> None:
        user_indices, user_names = engine.trace["user"].factorize(sort=True)
        self.job_users: list[int] = user_indices.tolist()
        # Interleaved for cache locality, since a long queue is scattered across the trace.
        self.requests = np.column_stack([engine.cpus, engine.mem])
        self.cpus, self.mem = self.requests.T
        get_share = engine.config.get_share
        self.cpu_shares, self.mem_shares = (
            np.array([get_share(name, resource) * FIXED_POINT_SCALE for name in user_names])
            for resource in ("cpus", "mem")
        )
        self.priorities = engine.trace["priority"].to_numpy()
        self.has_mixed_priorities = len(np.unique(self.priorities)) > 1
        priorities, submit_times = self.priorities.tolist(), engine.submit_times

        def get_sort_key(job: int) -> tuple[int, int, int]:
            return -priorities[job], submit_times[job], job

        self.get_sort_key = get_sort_key
        self.running_jobs: list[dict[int, None]] = [{} for _ in user_names]  # in order of start
        self.waiting_jobs: dict[int, array[int]] = {}  # sorted by key; no array is empty
        self.waiting_count = 0
        # How many of each user's waiting jobs are scored. Scoring all of them would make the cost
        # of a cycle proportional to the queue length.
        self._scan_depths = [16] * len(user_names)

    def add_waiting_job(self, job: int) -> None:
        jobs = self.waiting_jobs.setdefault(self.job_users[job], array("q"))
        if jobs and self.get_sort_key(job) < self.get_sort_key(jobs[-1]):
            insort(jobs, job, key=self.get_sort_key)
        else:
            jobs.append(job)
        self.waiting_count += 1

    def mark_running(self, job: int) -> None:
        user = self.job_users[job]
        jobs = self.waiting_jobs[user]
        jobs.remove(job)  # a short search, since only jobs near the front are considered
        if not jobs:
            del self.waiting_jobs[user]
        self.running_jobs[user][job] = None
        self.waiting_count -= 1

    def remove_running_job(self, job: int) -> None:
        del self.running_jobs[self.job_users[job]][job]

    def compute_dru(self, cpus: FloatArray, mem: FloatArray, users: int | IntArray) -> FloatArray:
        dru: FloatArray = np.maximum(cpus / self.cpu_shares[users], mem / self.mem_shares[users])
        return dru

    def select_top_jobs(self, count: int) -> IntArray:
        """Return the first `count` jobs of the queue, in order."""
        users = sorted(self.waiting_jobs)
        if len(users) < 2:
            return np.array(self.waiting_jobs[users[0]][:count] if users else [], int)
        while True:
            jobs, owners, is_waiting, dru = self._score_jobs(users)
            # Jobs whose DRU exceeds that of the last selected job cannot affect the order.
            max_dru = np.inf
            if is_waiting.sum() > count:
                max_dru = np.partition(dru[is_waiting], count - 1)[count - 1]
            is_relevant = dru <= max_dru
            selected_counts = np.bincount(owners[is_waiting & is_relevant], minlength=len(users))
            if self._adjust_scan_depths(users, selected_counts.tolist(), count):
                break
        relevant_indices = is_relevant.nonzero()[0]
        list_starts = np.flatnonzero(np.diff(owners[relevant_indices], prepend=-1))
        waiting_indices = is_waiting[relevant_indices].nonzero()[0]
        order = compute_merge_order(dru[relevant_indices], list_starts, waiting_indices)
        return jobs[relevant_indices[waiting_indices[order[:count]]]]

    def _adjust_scan_depths(self, users: list[int], selected_counts: list[int], count: int) -> bool:
        """Set the depths for the next scan. Return whether the last scan was deep enough."""
        is_sufficient = True
        depths = self._scan_depths
        for user, selected_count in zip(users, selected_counts, strict=True):
            if selected_count == depths[user] < min(len(self.waiting_jobs[user]), count):
                is_sufficient = False
                depths[user] *= 4
            else:
                depths[user] = min(selected_count + 7, count)
        return is_sufficient

    def _score_jobs(self, users: list[int]) -> tuple[IntArray, IntArray, BoolArray, FloatArray]:
        """Concatenate the job lists of `users`.

        Returns each job, its owner as an index into `users`, whether it is waiting, and its DRU.
        """
        job_buffer = array("q")
        group_lengths: list[int] = []
        for user in users:
            running_jobs = self.running_jobs[user]
            waiting_jobs = self.waiting_jobs[user][: self._scan_depths[user]]
            job_buffer.fromlist([*running_jobs])
            job_buffer += waiting_jobs
            group_lengths += len(running_jobs), len(waiting_jobs)
        jobs = np.asarray(job_buffer)
        # A job's group is 2 * owner if it is running, and 2 * owner + 1 if it is waiting.
        groups = np.repeat(np.arange(len(group_lengths)), group_lengths)
        if self.has_mixed_priorities:
            order = np.lexsort((-self.priorities[jobs], groups >> 1))
            jobs, groups = jobs[order], groups[order]
        owners, is_waiting = groups >> 1, (groups & 1).astype(bool)
        list_starts = owners.searchsorted(np.arange(len(users)))
        requests = self.requests.take(jobs, axis=0)
        # Subtracting the previous list's total restarts the cumulative sum for each user.
        requests[list_starts[1:]] -= np.add.reduceat(requests, list_starts)[:-1]
        cumulative_cpus, cumulative_mem = requests[:, 0].cumsum(), requests[:, 1].cumsum()
        dru = self.compute_dru(cumulative_cpus, cumulative_mem, np.array(users)[owners])
        return jobs, owners, is_waiting, dru


def compute_merge_order(dru: FloatArray, list_starts: IntArray, indices: IntArray) -> IntArray:
    """Return the order in which a merge of the users' lists by DRU reaches the items at `indices`.

    `dru` is the concatenation of the lists, which begin at `list_starts`. A tie goes to the list
    that was selected most recently, and otherwise to the first list. Tied items are therefore in
    the reverse order of their predecessors: an item's key is (its DRU, minus the previous DRU, the
    DRU before that, ...). These keys are ranked as in a suffix array, by prefix doubling.
    """
    values = dru[indices]
    order = values.argsort()
    if np.diff(values[order]).all():
        return order
    # Adjacent items of one list with equal DRU are selected consecutively, so they form one group.
    starts_group: BoolArray = np.ones(len(dru), bool)
    starts_group[1:] = dru[1:] != dru[:-1]
    starts_group[list_starts] = True
    groups = starts_group.cumsum() - 1
    # A unique sentinel before each list means "never selected", and terminates every comparison.
    sentinels = -1.0 - np.arange(len(list_starts))
    keys: NDArray[Any] = np.insert(dru[starts_group], groups[list_starts], sentinels)
    key_indices = groups[indices] + list_starts.searchsorted(indices, "right")
    group_count = 1 + np.count_nonzero(np.diff(key_indices))
    prefix_length = 1
    while True:
        unique_keys, ranks = np.unique(keys, return_inverse=True)
        if np.count_nonzero(np.bincount(ranks[key_indices])) == group_count:
            return np.argsort(ranks[key_indices] * len(key_indices) + np.arange(len(key_indices)))
        base, digit_count = len(unique_keys), 62 // len(unique_keys).bit_length()
        keys = ranks.copy()
        for offset in range(prefix_length, prefix_length * digit_count, prefix_length):
            keys *= base
            keys[offset:] += base - 1 - ranks[:-offset] if offset % 2 else ranks[:-offset]
        prefix_length *= digit_count
