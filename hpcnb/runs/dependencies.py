"""Each run's effective status: its stored one, adjusted for dependencies and cancellations."""

from operator import attrgetter
lazy from collections.abc import Sequence

import msgspec

from hpcnb.graph import Graph
from hpcnb.runs.failure_limit import explain_hold, has_failure_limit
from hpcnb.runs.states import (
    BLOCKED,
    CANCELLED,
    DONE,
    HELD,
    QUEUED,
    REMOVED,
    RUNNING,
    STALE,
    WAITING,
    RunStatus,
)
lazy from hpcnb.experiment.dependencies import Dependency, TermResolver
lazy from hpcnb.ledger.state import LedgerState

# The status and reason, by run index, wherever they differ from the stored record's.
type StatusOverrides = dict[int, tuple[RunStatus, str]]
_PROGRESSING_STATUSES = frozenset((WAITING, QUEUED, RUNNING))


def get_dependencies(state: LedgerState) -> list[Dependency]:
    """Return the dependencies of every run in the experiment. A removed run remains a parent."""
    return state.get_graph_cached("dependencies", _list_dependencies)


def _list_dependencies(state: LedgerState) -> list[Dependency]:
    dependencies: list[Dependency] = []
    listed_parents: dict[tuple[int, int], tuple[int, ...]] = {}
    for index, spec in enumerate(state.specs):
        if not spec.after:
            continue
        plan = state.plans[spec.plan]
        if spec.parents_index < 0:
            dependencies.append((index, spec.after, plan.run_count))
            continue
        if (key := (spec.plan, spec.parents_index)) not in listed_parents:
            parent_runs = plan.parent_lists[spec.parents_index]
            listed_parents[key] = tuple(map(state.run_indexes.__getitem__, parent_runs))
        dependencies.append((index, listed_parents[key], plan.run_count))
    for index, additions in state.added_dependencies.items():
        dependencies += ((index, addition.terms, addition.run_count) for addition in additions)
    return [entry for entry in dependencies if entry[0] not in state.removed_indexes]


def get_term_resolver(state: LedgerState) -> TermResolver:
    return state.get_graph_cached("term_resolver", _create_term_resolver)


def _create_term_resolver(state: LedgerState) -> TermResolver:
    names, seeds = (list(map(attrgetter(field), state.specs)) for field in ("name", "seed"))
    return TermResolver(list(state.runs), names, seeds)


def get_dependency_graph(state: LedgerState) -> Graph:
    """Return the graph whose first nodes are the runs. Further nodes are barriers."""
    return state.get_graph_cached("graph", _build_graph)


def _build_graph(state: LedgerState) -> Graph:
    if dependencies := get_dependencies(state):
        return get_term_resolver(state).build_graph(dependencies)
    graph = Graph()
    graph.add_nodes(len(state.runs))
    return graph


def get_dependent_nodes(state: LedgerState) -> list[int]:
    """Return the nodes that have parents, in topological order."""
    return state.get_graph_cached("dependent_nodes", _sort_dependent_nodes)


def _sort_dependent_nodes(state: LedgerState) -> list[int]:
    graph = get_dependency_graph(state)
    return list(filter(graph.get_parents, graph.sort_topologically()))


class _ParentSummary(msgspec.Struct, gc=False):
    """The combined status of some nodes, for a child of them all."""

    failure: str = ""  # the run that is the root cause, and its status
    pending_run: str = ""
    newest_plan: int = 0
    newest_run: str = ""
    removal_entry: int = 0  # of the parent that was removed last
    removed_run: str = ""
    has_remaining_parent: bool = False


def get_status_overrides(state: LedgerState) -> StatusOverrides:
    """A run is ready exactly when its stored status is `waiting` and it has no override."""
    if state.unreleased_trials:
        return state.get_cached("search_overrides", _add_search_overrides)
    return _get_run_overrides(state)


def _get_run_overrides(state: LedgerState) -> StatusOverrides:
    return state.get_cached("status_overrides", _compute_status_overrides)


def find_releasable_trials(state: LedgerState) -> list[int]:
    """Return the trials that wait only for a slot of their search, in order."""
    overrides = _get_run_overrides(state)
    return [
        index
        for index in sorted(state.unreleased_trials)
        if state.records[index].state == WAITING and index not in overrides
    ]


def _add_search_overrides(state: LedgerState) -> StatusOverrides:
    override_by_name = {
        name: (WAITING, f"waits for a slot of its search (max_parallel is {search.max_parallel})")
        for name, search in state.searches.items()
    }
    return _get_run_overrides(state) | {
        index: override_by_name[state.specs[index].name] for index in find_releasable_trials(state)
    }


def _compute_status_overrides(state: LedgerState) -> StatusOverrides:
    records, run_count = state.records, len(state.runs)
    overrides: StatusOverrides = {}
    for index, reason in state.cancel_reasons.items():
        if records[index].state in (WAITING, QUEUED):
            overrides[index] = CANCELLED, reason
        elif records[index].state == RUNNING:
            overrides[index] = RUNNING, "being cancelled"
    for index in state.find_runs(WAITING) if has_failure_limit(state) else ():
        if index not in overrides and (reason := explain_hold(state, index)):
            overrides[index] = HELD, reason
    graph = get_dependency_graph(state)
    barrier_summaries: dict[int, _ParentSummary] = {}
    root_causes: dict[int, str] = {}

    def summarize_parents(nodes: Sequence[int]) -> _ParentSummary:
        failure, pending_run, newest_plan, newest_run = "", "", 0, ""
        removal, has_remaining_parent = (0, ""), False
        for node in nodes:
            if node >= run_count:
                barrier = barrier_summaries[node]
                failure = failure or barrier.failure
                pending_run = pending_run or barrier.pending_run
                if (barrier.newest_plan, barrier.newest_run) > (newest_plan, newest_run):
                    newest_plan, newest_run = barrier.newest_plan, barrier.newest_run
                removal = max(removal, (barrier.removal_entry, barrier.removed_run))
                has_remaining_parent |= barrier.has_remaining_parent
                continue
            if (record := records[node]).state == REMOVED:
                removal = max(removal, (record.basis_entry, record.run))
                continue
            has_remaining_parent = True
            status = overrides[node][0] if node in overrides else record.state
            if status == DONE:
                if record.plan > newest_plan:
                    newest_plan, newest_run = record.plan, record.run
            elif status in _PROGRESSING_STATUSES:
                pending_run = pending_run or record.run
            elif not failure:
                failure = root_causes.get(node) or f"{record.run} ({status})"
        return _ParentSummary(
            failure, pending_run, newest_plan, newest_run, *removal, has_remaining_parent
        )

    single_parent_summaries: dict[int, _ParentSummary] = {}  # many children share one parent
    for node in get_dependent_nodes(state):
        if len(parent_nodes := graph.get_parents(node)) > 1:
            parents = summarize_parents(parent_nodes)
        elif (parent := parent_nodes[0]) in single_parent_summaries:
            parents = single_parent_summaries[parent]
        else:
            parents = single_parent_summaries[parent] = summarize_parents(parent_nodes)
        if node >= run_count:
            barrier_summaries[node] = parents
        elif (record := records[node]).state == WAITING and node not in overrides:
            if parents.failure or not parents.has_remaining_parent:
                root_causes[node] = parents.failure or f"{parents.removed_run} ({REMOVED})"
                overrides[node] = BLOCKED, f"depends on {root_causes[node]}"
            elif parents.pending_run:
                overrides[node] = WAITING, f"after {parents.pending_run}"
        elif record.state == DONE and (reason := _explain_staleness(state, node, parents)):
            overrides[node] = STALE, reason
    return overrides


def _explain_staleness(state: LedgerState, index: int, parents: _ParentSummary) -> str:
    basis_entry = state.records[index].basis_entry
    if parents.failure:
        return f"depends on {parents.failure}"
    if parents.pending_run or parents.newest_plan > basis_entry:
        return f"it ran before {parents.pending_run or parents.newest_run}"
    if parents.removal_entry > basis_entry:
        return f"its parent {parents.removed_run} was removed"
    for addition in state.added_dependencies.get(index, ()):
        if addition.since_entry > basis_entry:
            return "it ran before more dependencies were added"
    return ""


def get_effective_status(state: LedgerState, overrides: StatusOverrides, index: int) -> str:
    return overrides[index][0] if index in overrides else state.records[index].state


def find_ready_runs(state: LedgerState) -> list[int]:
    """Return the runs that can start now, those that continue from a checkpoint first."""
    overrides, records = get_status_overrides(state), state.records
    indexes = [index for index in state.find_runs(WAITING) if index not in overrides]
    return sorted(indexes, key=lambda index: records[index].segment == 1)


def find_active_runs(state: LedgerState) -> list[int]:
    """Return the unfinished runs that are not cancelled, blocked or held by `max_failures`."""
    overrides = get_status_overrides(state)
    return [
        index
        for index in state.find_runs(WAITING, QUEUED, RUNNING)
        if index not in overrides or overrides[index][0] in _PROGRESSING_STATUSES
    ]
