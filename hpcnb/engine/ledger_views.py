"""What a pool engine knows of its experiment: the whole ledger, or one work list at a time."""

from abc import ABC, abstractmethod
lazy import random

from hpcnb.control.pack_sizes import PoolScope
from hpcnb.engine.allocation import Allocation
from hpcnb.ledger.records import RunRecord
from hpcnb.ledger.state import LedgerState
from hpcnb.runs.failure_limit import COUNTED_STATUSES
from hpcnb.runs.parents import describe_finished_parents
lazy from hpcnb.ledger.store import Ledger
lazy from hpcnb.ledger.work_lists import WorkList, WorkListDirectory


class LedgerView(ABC):
    state: LedgerState
    needs_advance = False  # only a step can make further runs known to this view

    @abstractmethod
    def refresh_state(self) -> None: ...

    @abstractmethod
    def find_cancel_reason(self, record: RunRecord) -> str:
        """Return why the run that this engine started from `record` must stop, or ""."""

    @abstractmethod
    def describe_parents(self, index: int) -> tuple[tuple[str, ...], str]: ...

    def apply_outcomes(self, outcomes: list[RunRecord]) -> None:
        self.state.apply_records(outcomes)

    def load_more_runs(self, is_exhausted: bool) -> bool:
        """Return whether `state` was replaced. If `is_exhausted`, all of its runs are claimed."""
        return False


class WholeLedgerView(LedgerView):
    def __init__(self, allocation: Allocation) -> None:
        self._ledger = Ledger(allocation.dest_dir)
        self.state = self._ledger.state

    def refresh_state(self) -> None:
        self.state = self._ledger.refresh_state()

    def find_cancel_reason(self, record: RunRecord) -> str:
        return self.state.cancel_reasons.get(self.state.run_indexes.get(record.run, -1), "")

    def describe_parents(self, index: int) -> tuple[tuple[str, ...], str]:
        return describe_finished_parents(self.state, index)


class WorkListView(LedgerView):
    """Engines choose lists at random, so that their claims seldom collide."""

    def __init__(self, allocation: Allocation, scope: PoolScope) -> None:
        self._directory, self._scope = WorkListDirectory(allocation.dest_dir), scope
        self._has_several_engines = allocation.settings.pack > 1
        self._unvisited_names: list[str] = []
        self._visited_names: set[str] = set()
        self._cancellations: dict[str, str] = {}
        self._has_new_outcomes = False
        self._adopt_list("", None)

    def _adopt_list(self, name: str, work_list: WorkList | None) -> None:
        self._name, self._work_list = name, work_list or WorkList(LedgerState(), [], [])
        self.state = self._work_list.state

    def refresh_state(self) -> None:
        names = self._directory.list_names()
        self._cancellations = self._directory.read_cancellations()
        self._unvisited_names = [name for name in names if name not in self._visited_names]
        if self._name and self._name not in names:
            # A run of the list may have been cancelled just as this engine started it.
            self._adopt_list("", None)
            self.needs_advance = True

    def find_cancel_reason(self, record: RunRecord) -> str:
        return self._cancellations.get(record.claim_name, "")

    def describe_parents(self, index: int) -> tuple[tuple[str, ...], str]:
        return self._work_list.parent_lists[self._work_list.parents_indexes[index]]

    def apply_outcomes(self, outcomes: list[RunRecord]) -> None:
        self.state.apply_records(outcomes)
        self._has_new_outcomes = True
        for outcome in outcomes:
            index = self.state.run_indexes.get(outcome.run)
            if outcome.state in COUNTED_STATUSES and index is not None:
                self.needs_advance |= bool(self.state.get_settings(index).execution.max_failures)

    def load_more_runs(self, is_exhausted: bool) -> bool:
        if self._name and is_exhausted:
            self._directory.remove_list(self._name)
            self._name = ""  # its runs' further turns may still become ready
        if self._has_several_engines:
            random.shuffle(self._unvisited_names)
        else:
            self._unvisited_names.sort(reverse=True)
        while self._unvisited_names:
            self._visited_names.add(name := self._unvisited_names.pop())
            header = self._directory.read_header(name)
            if header and self._scope.can_execute(header.pool_key):
                if work_list := self._directory.read_list(name):
                    self._adopt_list(name, work_list)
                    return True
        self.needs_advance |= self._has_new_outcomes
        self._has_new_outcomes = False
        return False
