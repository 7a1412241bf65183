"""Grouping ready runs into the array jobs that a scheduler is asked for. No I/O."""

import math
lazy from collections.abc import Hashable

import msgspec

from hpcnb.control.actions import SubmitJob
from hpcnb.control.pack_sizes import PoolScope, compute_pack_size, get_pack_key
from hpcnb.control.queue_capacity import QueueCapacity
from hpcnb.control.view import BackendView
from hpcnb.experiment.settings import AllocationSettings
from hpcnb.ledger.records import JobKind, PackSize
from hpcnb.ledger.state import LedgerState

type BatchKey = tuple[AllocationSettings, str, str, PackSize | None]
type _RunsBySize = dict[AllocationSettings, list[int]]


class Batch(msgspec.Struct, frozen=True):
    """Ready runs that can share an array, and how many jobs they need."""

    key: BatchKey
    kind: JobKind
    job_count: int
    run_indexes: list[int]
    pack_size: PackSize | None = None
    fallbacks: list[Batch] = []  # one for each size of run, if the scheduler rejects `pack_size`


def get_batch_key(state: LedgerState, index: int, pack_size: PackSize | None = None) -> BatchKey:
    plan, allocation = state.plans[state.specs[index].plan], state.get_settings(index).allocation
    if allocation.pack:  # a pool takes runs of any plan
        return get_pack_key(allocation), "", "", pack_size
    return allocation, plan.python, plan.environment, None


def get_batches(view: BackendView) -> list[Batch]:
    key = "batches", view.backend_name, view.caller.job
    return view.state.get_cached(key, lambda _state: _build_batches(view))


def _build_batches(view: BackendView) -> list[Batch]:
    state = view.state
    runs_by_key: dict[BatchKey, _RunsBySize] = {}
    runs_by_group: dict[Hashable, list[int]] = {}  # the same lists, with a cheaper key
    for index in view.get_ready_runs():
        if (group := state.get_settings_key(index)) not in runs_by_group:
            runs_by_size = runs_by_key.setdefault(get_batch_key(state, index), {})
            runs_by_group[group] = runs_by_size.setdefault(state.get_settings(index).allocation, [])
        runs_by_group[group].append(index)
    batches = []
    for key, runs_by_size in runs_by_key.items():
        if key[0].pack:
            batches += _build_pack_batches(view, runs_by_size)
        else:
            [indexes] = runs_by_size.values()
            batches.append(Batch(key, "runs", len(indexes), indexes))
    return batches


def _build_pack_batches(view: BackendView, runs_by_size: _RunsBySize) -> list[Batch]:
    """Return one batch, or none if the pack has enough jobs."""
    state, jobs, scopes = view.state, [], []
    for job, submission in view.get_usable_jobs("pool").items():
        scope = PoolScope(submission, state.get_group(submission).settings.allocation)
        if any(map(scope.can_execute, runs_by_size)):
            jobs.append(job)
            scopes.append(scope)
    # A run that is too large for every live job does not wait for those jobs to end.
    if unserved_runs := {
        allocation: indexes
        for allocation, indexes in runs_by_size.items()
        if not any(scope.can_execute(allocation) for scope in scopes)
    }:
        runs_by_size, jobs = unserved_runs, []
    allocation, indexes = next(iter(runs_by_size)), [*runs for runs in runs_by_size.values()]
    unstarted_count = sum(job not in state.journal_offsets for job in jobs)
    useful_count = math.ceil(len(indexes) / (allocation.slots or 1)) - unstarted_count
    if (job_count := min(allocation.pack - len(jobs), useful_count)) <= 0:
        return []
    size = compute_pack_size({item: len(runs) for item, runs in runs_by_size.items()})
    batch = Batch(get_batch_key(state, indexes[0], size), "pool", job_count, indexes, size, [])
    if len(runs_by_size) > 1:
        for allocation, indexes in runs_by_size.items():
            batch.fallbacks.extend(_build_pack_batches(view, {allocation: indexes}))
    return [batch]


def split_into_arrays(
    state: LedgerState, batches: list[Batch], capacity: QueueCapacity, max_array_size: float
) -> list[SubmitJob]:
    """Return the submissions that fit, on the assumption that each is accepted."""
    submissions = []
    for batch in batches:
        site = state.get_group(state.specs[batch.run_indexes[0]]).site
        array_size = int(min(site.largest_array, max_array_size))
        offset = 0
        while (count := min(batch.job_count - offset, array_size, capacity.count_free_slots())) > 0:
            if batch.kind == "runs":
                run_indexes = batch.run_indexes[offset : offset + count]
            else:
                run_indexes = batch.run_indexes[:1]
            submissions.append(SubmitJob(batch.kind, count, run_indexes, pack_size=batch.pack_size))
            capacity = capacity.add_jobs(count)
            offset += count
    return submissions
