"""Preventing engines from starting runs whose plan or dependencies are about to change."""

from collections.abc import Iterable, Mapping

from hpcnb.control.strategies import get_strategy
from hpcnb.ledger.claims import CONTROLLER
from hpcnb.ledger.records import DependencyAdded, RunRecord
from hpcnb.ledger.store import Ledger
from hpcnb.runs.states import RUNNING, Phase, RunState


def fence_runs(ledger: Ledger, indexes: Iterable[int]) -> set[int]:
    """Ensure that no engine starts these runs' current turns. Return those that may be running."""
    state, running_indexes = ledger.state, set()
    has_pools = any(submission.kind == "pool" for submission in state.get_live_jobs().values())

    def is_claimable(index: int) -> bool:
        if not has_pools:
            return False
        allocation = state.get_settings(index).allocation
        return get_strategy(allocation.backend).uses_pool(allocation)

    for index in indexes:
        record = state.records[index]
        if record.state == RUNNING:
            running_indexes.add(index)
        elif record.phase < Phase.STARTED and (record.job or is_claimable(index)):
            holder = ledger.claims.fence_claim(record.claim_name)
            if holder != CONTROLLER and not state.has_job_ended(holder.job):
                running_indexes.add(index)
    return running_indexes


def build_dependency_records(
    ledger: Ledger, terms_by_child: Mapping[int, str], run_count: int, is_from_frame: bool = False
) -> tuple[list[DependencyAdded], list[RunRecord]]:
    """Return the records that add `after` terms. A child that has started gets `since_entry`.

    The run records must be committed even if the others are not, since their turns are fenced.
    """
    state = ledger.state
    unstarted = {
        child
        for child in terms_by_child
        if state.records[child].started is None and state.records[child].segment == 1
    }
    fenced = unstarted - fence_runs(ledger, unstarted)
    additions = [
        DependencyAdded(
            state.runs[child],
            terms,
            run_count,
            0 if child in fenced else state.entry_count + 1,
            is_from_frame,
        )
        for child, terms in terms_by_child.items()
    ]
    requeued_records = [
        RunState.from_record(state.records[child]).requeue_segment("").to_record()
        for child in sorted(fenced)
        if state.records[child].phase < Phase.STARTED
    ]
    return additions, requeued_records
