import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcnb.graph import CycleError, Graph

NODES = range(7)
NODE_STRATEGY = st.sampled_from(NODES)


def find_descendants(edges, source):
    descendants = {child for parent, child in edges if parent == source}
    while frontier := {child for parent, child in edges if parent in descendants} - descendants:
        descendants |= frontier
    return descendants


def is_cycle(cycle, edges):
    return all(pair in edges for pair in zip(cycle, cycle[1:] + cycle[:1], strict=True))


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["add_edge"] * 4 + ["remove_edge", "finish"]),
            NODE_STRATEGY,
            NODE_STRATEGY,
        ),
        min_size=15,
        max_size=40,
    )
)
def test_the_graph_agrees_with_a_set_of_edges(steps):
    graph, edges, finished = Graph(), set(), set()
    graph.add_nodes(len(NODES))

    def count_unfinished_parents(node):
        return sum(child == node and parent not in finished for parent, child in edges)

    for operation, source, target in steps:
        if operation == "add_edge" and (
            source == target or source in find_descendants(edges, target)
        ):
            with pytest.raises(CycleError) as raised:
                graph.add_edge(source, target)
            assert is_cycle(raised.value.cycle, edges | {(source, target)})
        elif operation == "add_edge":
            graph.add_edge(source, target)
            edges.add((source, target))
        elif operation == "remove_edge":
            assert graph.remove_edge(source, target) == ((source, target) in edges)
            edges.discard((source, target))
        else:
            blocked_nodes = [node for node in NODES if count_unfinished_parents(node)]
            finished.add(source)
            assert sorted(graph.mark_finished(source)) == [
                node for node in blocked_nodes if not count_unfinished_parents(node)
            ]
        assert [graph.count_unfinished_parents(node) for node in NODES] == list(
            map(count_unfinished_parents, NODES)
        )
        assert sorted(
            (parent, node) for node in NODES for parent in graph.get_parents(node)
        ) == sorted(edges)
        assert sorted(child for child, _ in graph.iter_descendants([source])) == sorted(
            find_descendants(edges, source)
        )


@given(st.lists(st.tuples(NODE_STRATEGY, NODE_STRATEGY), max_size=8))
def test_add_edges_returns_a_topological_order_or_raises_a_real_cycle(edges):
    graph = Graph()
    graph.add_nodes(len(NODES))
    if any(node in find_descendants(edges, node) for node in NODES):
        with pytest.raises(CycleError) as raised:
            graph.add_edges(edges)
        assert is_cycle(raised.value.cycle, edges)
    else:
        order = graph.add_edges(edges)
        assert all(order.index(parent) < order.index(child) for parent, child in edges)


def test_a_cycle_through_a_node_that_finished_before_its_parent_is_detected():
    graph = Graph()
    graph.add_nodes(9)
    graph.add_edges([(0, 4), (0, 5), (0, 6), (0, 1), (1, 2), (2, 3)])
    graph.mark_finished(2)
    with pytest.raises(CycleError):
        graph.add_edge(3, 0)


@pytest.mark.timeout(60)  # a search of either whole chain at each step would take minutes
def test_extending_a_chain_that_precedes_a_long_chain_takes_constant_time():
    graph = Graph()
    long_chain = graph.add_nodes(50_000)
    for node in long_chain[1:]:
        graph.add_edge(node - 1, node)
    [last_node] = graph.add_nodes()
    for _ in long_chain:
        [new_node] = graph.add_nodes()
        graph.add_edge(last_node, new_node)
        graph.add_edge(new_node, long_chain[0])
        graph.mark_finished(last_node)
        last_node = new_node
    assert graph.mark_finished(last_node) == [long_chain[0]]


@pytest.mark.parametrize("module", ["hpcnb.graph", "hpcnb.cli.task_client"])
def test_the_graph_and_hpcnb_task_import_no_slow_modules(module):
    code = f"import sys, {module}; print(*sys.modules)"
    imported_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"google.protobuf", "asyncio", "pandas", "msgspec", "dataclasses"} & set(
        imported_modules
    )
