"""Keeping a large experiment's work lists equal to its pools' ready runs."""

import array
import itertools
import time
import weakref
lazy from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from hpcnb.control.strategies import get_strategy
from hpcnb.experiment.settings import AllocationSettings
from hpcnb.ledger.records import Plan
from hpcnb.ledger.state import LedgerState
from hpcnb.ledger.store import Ledger
from hpcnb.ledger.work_lists import MAX_LIST_LENGTH, WorkList, WorkListDirectory, WorkListHeader
from hpcnb.runs.dependencies import find_ready_runs
from hpcnb.runs.parents import describe_finished_parents
from hpcnb.runs.states import RUNNING, Phase

_MIN_POLLER_INTERVAL_SECONDS = 2
# The entry count and the time of this process's last publication.
_last_publications: weakref.WeakKeyDictionary[Ledger, tuple[int, float]] = (
    weakref.WeakKeyDictionary()
)


def _has_pools(state: LedgerState) -> bool:
    allocations = (
        group.settings.allocation for plan in state.plans.values() for group in plan.groups
    )
    return any(get_strategy(allocation.backend).uses_pool(allocation) for allocation in allocations)


def publish_ready_runs(ledger: Ledger, may_be_delayed: bool = False) -> None:
    """The caller holds the lock. A decision, such as a cancel, is never delayed."""
    state = ledger.state
    if not state.get_graph_cached("has_pools", _has_pools):
        return
    entry_count, last_time = _last_publications.get(ledger, (-1, 0))
    if may_be_delayed and entry_count == state.entry_count:
        if time.monotonic() - last_time < _MIN_POLLER_INTERVAL_SECONDS:
            return
    _update_lists(state, WorkListDirectory(ledger.dest_dir))
    _last_publications[ledger] = state.entry_count, time.monotonic()


def _update_lists(state: LedgerState, directory: WorkListDirectory) -> None:
    directory.write_cancellations(
        {
            state.records[index].claim_name: state.cancel_reasons[index]
            for index in state.find_runs(RUNNING)
            if index in state.cancel_reasons
        }
    )
    ready_indexes = state.get_cached("ready_runs", find_ready_runs)
    is_ready, is_listed = bytearray(len(state.runs)), bytearray(len(state.runs))
    for index in ready_indexes:
        is_ready[index] = True
    for name in directory.list_names():
        if header := directory.read_header(name):
            if not (indexes := _find_startable_runs(state, header, is_ready)):
                directory.remove_list(name)
            for index in indexes:
                is_listed[index] = True
    unlisted_indexes = [index for index in ready_indexes if not is_listed[index]]
    for pool_key, indexes in _group_by_pool(state, unlisted_indexes).items():
        for batch in itertools.batched(indexes, MAX_LIST_LENGTH, strict=False):
            records = ((index, state.records[index]) for index in batch)
            turns = [*(index, record.plan, record.turn) for index, record in records]
            header = WorkListHeader(pool_key, array.array("q", turns).tobytes())
            directory.write_list(header, _build_work_list(state, batch))


def _find_startable_runs(
    state: LedgerState, header: WorkListHeader, is_ready: bytearray
) -> list[int]:
    """Return a list's ready runs, or none if it has a run that an engine must no longer start."""
    indexes = []
    for index, plan, turn in header.list_turns():
        record = state.records[index]
        if record.plan != plan or record.turn != turn or record.phase == Phase.RECONCILED:
            return []  # that turn may never have been claimed
        if record.phase == Phase.READY:
            if not is_ready[index]:
                return []
            indexes.append(index)
    return indexes


def _group_by_pool(state: LedgerState, indexes: list[int]) -> dict[AllocationSettings, list[int]]:
    indexes_by_pool: dict[AllocationSettings, list[int]] = {}
    indexes_by_key: dict[Hashable, list[int]] = {}  # the same lists, with a cheaper key
    for index in indexes:
        if (key := state.get_settings_key(index)) not in indexes_by_key:
            settings, indexes_by_key[key] = state.get_settings(index), []
            if (strategy := get_strategy(settings.allocation.backend)).uses_pool(
                settings.allocation
            ):
                pool_key = strategy.get_job_allocation(settings)
                indexes_by_key[key] = indexes_by_pool.setdefault(pool_key, [])
        indexes_by_key[key].append(index)
    return indexes_by_pool


class _PlanExcerpt:
    """The programs and sources of a plan that some of its runs use, with new indexes."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._program_indexes: dict[int, int] = {}
        self._sources_indexes: dict[int, int] = {}

    def map_indexes(self, program_index: int, sources_index: int) -> tuple[int, int]:
        programs, sources = self._program_indexes, self._sources_indexes
        return (
            programs.setdefault(program_index, len(programs)),
            sources.setdefault(sources_index, len(sources)) if sources_index >= 0 else -1,
        )

    def build_plan(self) -> Plan:
        programs = [self._plan.programs[index] for index in self._program_indexes]
        sources = [self._plan.sources[index] for index in self._sources_indexes]
        return replace(self._plan, programs=programs, sources=sources, parent_lists=[])


def _build_work_list(state: LedgerState, indexes: Sequence[int]) -> WorkList:
    excerpts: dict[int, _PlanExcerpt] = {}
    specs, parents_indexes = [], []
    parent_lists: list[tuple[tuple[str, ...], str]] = []
    index_by_digest: dict[tuple[int, str], int] = {}
    for index in indexes:
        if (spec := state.specs[index]).plan not in excerpts:
            excerpts[spec.plan] = _PlanExcerpt(state.plans[spec.plan])
        program, sources = excerpts[spec.plan].map_indexes(spec.program_index, spec.sources_index)
        specs.append(replace(spec, program_index=program, sources_index=sources, after=""))
        parents, digest = description = describe_finished_parents(state, index)
        parents_index = index_by_digest.setdefault((id(parents), digest), len(parent_lists))
        if parents_index == len(parent_lists):
            parent_lists.append(description)
        parents_indexes.append(parents_index)
    excerpt = LedgerState(
        entry_count=state.entry_count,
        plans={number: excerpt.build_plan() for number, excerpt in excerpts.items()},
        specs=specs,
        records=[state.records[index] for index in indexes],
        searches=state.searches,
        trials={spec.run: state.trials[spec.run] for spec in specs if spec.run in state.trials},
    )
    return WorkList(excerpt, parent_lists, parents_indexes)
