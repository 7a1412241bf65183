"""`max_failures`: a name's unstarted runs are held while that many of its runs have failed."""

lazy from collections.abc import Iterable

from hpcnb.runs.states import FAILED, TIMEOUT
lazy from hpcnb.ledger.state import LedgerState

COUNTED_STATUSES = frozenset((FAILED, TIMEOUT))


class _FailureIndex:
    """The failed runs by name, updated at a cost proportional to the new records."""

    def __init__(self, state: LedgerState) -> None:
        self._state, self._change_offset = state, len(state.change_log)
        self._indexes_by_name: dict[str, set[int]] = {}
        self._update_runs(state.find_runs(*COUNTED_STATUSES))

    def _update_runs(self, indexes: Iterable[int]) -> None:
        for index in indexes:
            failed_indexes = self._indexes_by_name.setdefault(self._state.specs[index].name, set())
            if self._state.records[index].state in COUNTED_STATUSES:
                failed_indexes.add(index)
            else:
                failed_indexes.discard(index)

    def count_failures(self, name: str) -> int:
        self._update_runs(self._state.change_log[self._change_offset :])
        self._change_offset = len(self._state.change_log)
        return len(self._indexes_by_name.get(name, ()))


def has_failure_limit(state: LedgerState) -> bool:
    return state.get_graph_cached("has_failure_limit", _find_failure_limit)


def _find_failure_limit(state: LedgerState) -> bool:
    groups = (*plan.groups for plan in state.plans.values())
    return any(group.stored_settings.max_failures for group in groups)


def explain_hold(state: LedgerState, index: int) -> str:
    """Return why a run must not start, or ""."""
    if not (max_failures := state.get_settings(index).execution.max_failures):
        return ""
    name = state.specs[index].name
    failure_count = state.get_graph_cached("failure_index", _FailureIndex).count_failures(name)
    if failure_count < max_failures:
        return ""
    return (
        f"max_failures is {max_failures}, and {failure_count} of the runs of {name} failed; "
        "it starts once they are updated, resubmitted, accepted or removed"
    )
