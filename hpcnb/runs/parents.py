"""A run's parents, in the order in which it receives them."""

lazy import hashlib
lazy from collections.abc import Iterable

from hpcnb.runs.dependencies import get_dependency_graph
lazy from hpcnb.graph import Graph
lazy from hpcnb.ledger.records import RunRecord
lazy from hpcnb.ledger.state import LedgerState

PARENTS_VARIABLE = "HPCNB_PARENTS_FILE"


def expand_barriers(graph: Graph, nodes: Iterable[int], run_count: int) -> list[int]:
    """Return the distinct runs among `nodes`, with each barrier replaced by its parents."""
    runs = [*(graph.get_parents(node) if node >= run_count else [node]) for node in nodes]
    return list(dict.fromkeys(runs))


def find_parent_indexes(state: LedgerState, index: int) -> tuple[int, ...]:
    """Children with the same parents get the same tuple object."""
    graph = get_dependency_graph(state)
    nodes, is_listed = tuple(graph.get_parents(index)), state.specs[index].parents_index >= 0

    def list_parents(_state: object) -> tuple[int, ...]:
        indexes = expand_barriers(graph, nodes, len(state.runs))
        indexes = [parent for parent in indexes if parent not in state.removed_indexes]
        return tuple(indexes if is_listed else sorted(indexes))

    return state.get_graph_cached(("parents", nodes, is_listed), list_parents)


def compute_parents_digest(records: Iterable[RunRecord]) -> str:
    """Identify the results of finished runs, in any order."""
    versions = sorted(f"{record.run} {record.attempt} {record.segment}" for record in records)
    return hashlib.sha256("\n".join(versions).encode()).hexdigest()[:12] if versions else ""


def describe_finished_parents(state: LedgerState, index: int) -> tuple[tuple[str, ...], str]:
    """Return the ids of a ready run's parents, and the digest of their results."""
    if not get_dependency_graph(state).get_parents(index):
        return (), ""
    indexes = find_parent_indexes(state, index)

    def describe_parents(_state: object) -> tuple[tuple[str, ...], str]:
        records = [state.records[parent] for parent in indexes]
        return tuple(record.run for record in records), compute_parents_digest(records)

    # Any change to a finished run clears this cache, which also keeps `indexes` alive.
    return state.get_graph_cached(("finished_parents", id(indexes)), describe_parents)
