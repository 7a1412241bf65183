"""The free capacity of each host, and the selection of hosts for a job."""

import copy
import math
from collections.abc import Collection

import numpy as np
import pandas as pd

from hpcnb.sim.arrays import FloatArray

# Amounts are integer thousandths, as in Mesos, so that allocation accumulates no rounding error.
FIXED_POINT_SCALE = 1000.0
UNLIMITED = 2.0**52
HOST_BATCH_SIZE = 10  # Fenzo evaluates hosts in batches of this size

# One host's index or, for a job that spans hosts, its slice count by host or each slice's host.
type Placement = int | dict[int, int] | list[int]


def to_fixed_point(amounts: pd.Series[float]) -> FloatArray:
    """Convert CPUs or MB to thousandths. NaN becomes `UNLIMITED`."""
    scaled: FloatArray = np.fmin((amounts.to_numpy(float) * FIXED_POINT_SCALE).round(), UNLIMITED)
    return scaled


def split_into_slices(cpus: float, mem: float) -> tuple[int, float, float]:
    """Divide a job into one slice per CPU. Return the count, and a slice's CPUs and memory."""
    slice_count = math.ceil(cpus / FIXED_POINT_SCALE)
    return slice_count, cpus // slice_count, mem // slice_count


class HostCapacity:
    """Each host's total and free CPUs and memory, in thousandths."""

    def __init__(self, hosts: pd.DataFrame) -> None:
        self.cpus, self.mem = to_fixed_point(hosts["cpus"]), to_fixed_point(hosts["mem"])
        self.free_cpus, self.free_mem = self.cpus.copy(), self.mem.copy()

    def create_copy(self) -> HostCapacity:
        duplicate = copy.copy(self)
        duplicate.free_cpus, duplicate.free_mem = self.free_cpus.copy(), self.free_mem.copy()
        return duplicate

    def compute_intersection(self, other: HostCapacity) -> HostCapacity:
        """Return the capacity that is free in both `self` and `other`."""
        intersection = copy.copy(self)
        intersection.free_cpus = np.minimum(self.free_cpus, other.free_cpus)
        intersection.free_mem = np.minimum(self.free_mem, other.free_mem)
        return intersection

    def find_best_host(
        self,
        cpus: float,
        mem: float,
        excluded_hosts: Collection[int] = (),
        fitness_threshold: float = 1.0,
    ) -> int | None:
        """Return the host with the highest utilisation after placement. Ties go to the last."""
        fits = self.free_cpus >= cpus
        fits &= self.free_mem >= mem
        if excluded_hosts:
            fits[list(excluded_hosts)] = False
        hosts = fits.nonzero()[0]
        if len(hosts) < 2:
            return int(hosts[0]) if len(hosts) else None
        total_cpus, total_mem = self.cpus[hosts], self.mem[hosts]
        # Fitness is the mean of the CPU and memory utilisations; the sum has the same order.
        fitness_sum = (total_cpus - self.free_cpus[hosts] + cpus) / total_cpus
        fitness_sum += (total_mem - self.free_mem[hosts] + mem) / total_mem
        if fitness_threshold < 1:
            acceptable_hosts = hosts[fitness_sum > 2 * fitness_threshold]
            if len(acceptable_hosts):
                # The search stops after the first batch that contains an acceptable host.
                last_batch = acceptable_hosts[0] // HOST_BATCH_SIZE
                fitness_sum[hosts // HOST_BATCH_SIZE > last_batch] = -1
        return int(hosts[-1 - fitness_sum[::-1].argmax()])

    def can_fit(self, cpus: float, mem: float) -> bool:
        """Return whether a job fits, if it may span hosts."""
        return bool(self._count_free_slices(cpus, mem).sum() >= split_into_slices(cpus, mem)[0])

    def find_placement(self, cpus: float, mem: float) -> Placement | None:
        """Return the best single host or, if there is none, the fewest hosts that fit the job."""
        if (host := self.find_best_host(cpus, mem)) is not None:
            return host
        free_slices = self._count_free_slices(cpus, mem)
        remaining_slices = split_into_slices(cpus, mem)[0]
        if free_slices.sum() < remaining_slices:
            return None
        hosts = free_slices.nonzero()[0]
        placement = {}
        for host in hosts[np.argsort(-free_slices[hosts], kind="stable")].tolist():
            placement[host] = min(int(free_slices[host]), remaining_slices)
            remaining_slices -= placement[host]
            if not remaining_slices:
                break
        return placement

    def compute_slice_memory_limits(self, max_slices: int) -> list[float]:
        """For jobs of 1 to `max_slices` CPUs, return the most memory per slice that fits, or -1."""
        counts = np.minimum(self.free_cpus / FIXED_POINT_SCALE, max_slices).astype(int)
        # 1, 2, ..., count for each host: the number of slices that share its free memory.
        divisors = np.arange(1, counts.sum() + 1) - (counts.cumsum() - counts).repeat(counts)
        limits = np.floor(self.free_mem.repeat(counts) / divisors)
        limits.sort()
        largest_limits: list[float] = limits[: -max_slices - 1 : -1].tolist()
        return largest_limits + [-1.0] * (max_slices - len(largest_limits))

    def allocate_resources(self, placement: Placement, cpus: float, mem: float) -> None:
        if isinstance(placement, int):
            self.free_cpus[placement] -= cpus
            self.free_mem[placement] -= mem
        else:
            self._adjust_slices(placement, cpus, mem, sign=-1)

    def release_resources(self, placement: Placement, cpus: float, mem: float) -> None:
        if isinstance(placement, int):
            self.free_cpus[placement] += cpus
            self.free_mem[placement] += mem
        else:
            self._adjust_slices(placement, cpus, mem, sign=1)

    def _adjust_slices(self, placement: Placement, cpus: float, mem: float, sign: int) -> None:
        assert isinstance(placement, dict)
        _, slice_cpus, slice_mem = split_into_slices(cpus, mem)
        for host, slice_count in placement.items():
            self.free_cpus[host] += sign * slice_count * slice_cpus
            self.free_mem[host] += sign * slice_count * slice_mem

    def _count_free_slices(self, cpus: float, mem: float) -> FloatArray:
        _, slice_cpus, slice_mem = split_into_slices(cpus, mem)
        counts = np.floor(self.free_cpus / slice_cpus)
        return np.minimum(counts, np.floor(self.free_mem / slice_mem)) if slice_mem else counts
