"""The ready runs of one pool, updated at a cost proportional to the new records."""

from collections import deque
lazy from collections.abc import Hashable

from hpcnb.control.pack_sizes import PoolScope
from hpcnb.control.strategies import get_strategy
from hpcnb.graph import Graph
from hpcnb.ledger.state import LedgerState
from hpcnb.runs.dependencies import find_ready_runs, get_dependency_graph, get_status_overrides
from hpcnb.runs.states import DONE, WAITING


class ReadyQueue:
    """Engines start at different fractions of the queue, so that their claims seldom collide."""

    def __init__(self, scope: PoolScope, start_fraction: float) -> None:
        self.run_indexes: deque[int] = deque()
        self.gpu_run_indexes: deque[int] = deque()  # moved from the front of `run_indexes`
        self.needs_more_jobs = False  # a run became ready that another job could start
        self._scope, self._start_fraction = scope, start_fraction
        self._max_seconds_by_name: dict[str, float] = {}
        self._max_seconds: float | None = None
        self._state: LedgerState | None = None
        self._graph_version = self._change_offset = 0
        self._graph = Graph()
        self._membership_by_group: dict[Hashable, bool] = {}

    @property
    def has_runs(self) -> bool:
        return bool(self.run_indexes or self.gpu_run_indexes)

    def estimate_seconds(self, name: str) -> float | None:
        """Return the longest duration among the finished runs of `name`, or else of any name."""
        return self._max_seconds_by_name.get(name, self._max_seconds)

    def has_children(self, run: str) -> bool:
        index = self._state.run_indexes.get(run) if self._state else None
        return index is None or bool(self._graph.get_children(index))

    def _is_in_pool(self, state: LedgerState, index: int) -> bool:
        if (group := state.get_settings_key(index)) not in self._membership_by_group:
            settings = state.get_settings(index)
            allocation = get_strategy(settings.allocation.backend).get_job_allocation(settings)
            self._membership_by_group[group] = self._scope.can_execute(allocation)
        return self._membership_by_group[group]

    def apply_changes(self, state: LedgerState) -> None:
        if state is not self._state or state.graph_version != self._graph_version:
            self._rebuild_queue(state)
        else:
            for index in state.change_log[self._change_offset :]:
                status = state.records[index].state
                if status == DONE:
                    self._enqueue_children(state, index)
                elif status == WAITING and not self._graph.count_unfinished_parents(index):
                    if self._is_in_pool(state, index):
                        self.run_indexes.appendleft(index)
                    elif state.records[index].raised_limits:
                        self.needs_more_jobs = True
        self._change_offset = len(state.change_log)

    def _rebuild_queue(self, state: LedgerState) -> None:
        self._state, self._graph_version = state, state.graph_version
        self._graph = get_dependency_graph(state)
        overrides = get_status_overrides(state)
        for index in state.find_runs(DONE):
            if index not in overrides:
                self._mark_finished(state, index)
        for index in state.removed_indexes:
            self._mark_finished(state, index)
        ready_runs = find_ready_runs(state)
        self.gpu_run_indexes.clear()
        self.run_indexes = deque(index for index in ready_runs if self._is_in_pool(state, index))
        self.run_indexes.rotate(-int(len(self.run_indexes) * self._start_fraction))

    def _enqueue_children(self, state: LedgerState, parent: int) -> None:
        children = self._mark_finished(state, parent)
        own_children = [child for child in children if self._is_in_pool(state, child)]
        self.run_indexes.extend(own_children)
        can_spread = len(own_children) > 1 and self._scope.key.pack > 1
        self.needs_more_jobs |= can_spread or len(own_children) < len(children)

    def _mark_finished(self, state: LedgerState, index: int) -> list[int]:
        """Return the runs whose last unfinished parent this was."""
        name, seconds = state.specs[index].name, state.records[index].seconds
        self._max_seconds_by_name[name] = max(self._max_seconds_by_name.get(name, 0), seconds)
        self._max_seconds = max(self._max_seconds or 0, seconds)
        nodes = self._graph.mark_finished(index)
        for node in nodes:
            if node >= len(state.runs):  # a barrier finishes with its last parent
                nodes += self._graph.mark_finished(node)
        return [node for node in nodes if node < len(state.runs)]
