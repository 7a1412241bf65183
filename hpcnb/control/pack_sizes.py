"""Which runs share a pack's allocations, and what such an allocation requests. No I/O."""

import math
lazy from collections.abc import Mapping

from msgspec.structs import replace

from hpcnb.experiment.settings import AllocationSettings
from hpcnb.ledger.records import PackSize, Submission


def get_pack_key(allocation: AllocationSettings) -> AllocationSettings:
    """Return a value that is equal for runs that differ only in size.

    A run without GPUs would keep an allocation's GPUs idle, and one without `mem_request` cannot
    be counted against its memory. So whether each resource is requested remains in the key.
    """
    if not allocation.pack or allocation.nodes > 1:
        return allocation
    return replace(
        allocation,
        ppn=1,
        mem_request=allocation.mem_request and 1,
        gpus=allocation.gpus and 1,
        ranks_per_node=allocation.ranks_per_node and 1,
    )


def _round_up_gpus(gpus: float) -> float:
    """Two runs with gpus=0.4 fill a device, so each counts as 0.5."""
    return 1 / math.floor(round(1 / gpus, 6)) if 0 < gpus < 1 else gpus


def compute_pack_size(run_counts: Mapping[AllocationSettings, int]) -> PackSize:
    """Return the sum of the `slots` largest requests for each resource.

    If there are fewer runs than that, the smallest request fills the remaining slots.
    """
    slot_count = next(iter(run_counts)).slots or 1

    def sum_largest(requests: list[float]) -> float:
        total, remaining_count = 0.0, slot_count
        for request, count in sorted(zip(requests, run_counts.values(), strict=True), reverse=True):
            total += request * min(count, remaining_count)
            remaining_count -= min(count, remaining_count)
        return total + remaining_count * min(requests)

    return PackSize(
        round(sum_largest([allocation.ppn for allocation in run_counts])),
        sum_largest([allocation.mem_request or 0 for allocation in run_counts]) or None,
        math.ceil(round(sum_largest([_round_up_gpus(item.gpus) for item in run_counts]), 6)),
    )


class PoolScope:
    """The runs that a pool job can execute. Allocations are as `get_job_allocation` has them."""

    def __init__(self, submission: Submission, allocation: AllocationSettings) -> None:
        self.key = get_pack_key(allocation)
        self.size = submission.pack_size or compute_pack_size({allocation: 1})

    def can_execute(self, allocation: AllocationSettings) -> bool:
        return (
            get_pack_key(allocation) == self.key
            and allocation.ppn <= self.size.core_count
            and (allocation.mem_request or 0) <= (self.size.gigabytes or 0)
            and allocation.gpus <= self.size.gpu_count
        )
