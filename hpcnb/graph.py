"""The dependency graph that runs, the task server and the simulator share. It does no I/O."""

from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence

from hpcnb.errors import Error


class CycleError(Error):
    """A dependency would make a node wait for itself. Each node of `cycle` precedes the next."""

    def __init__(self, cycle: list[int]) -> None:
        super().__init__("dependency cycle: " + " -> ".join(map(str, [*cycle, cycle[0]])))
        self.cycle = cycle


class Graph:
    """An acyclic graph of nodes 0, 1, 2, ... in which a child waits for its parents to finish."""

    def __init__(self) -> None:
        self._is_finished = bytearray()
        self._unfinished_parent_counts = array("i")
        self._children: dict[int, list[int]] = {}
        self._parents: dict[int, list[int]] = {}
        # Two common invariants, each of which shortens the cycle search while it holds.
        self._edges_ascend = True  # every parent has a lower index than its children
        self._finished_in_order = True  # every finished node has only finished parents

    def __len__(self) -> int:
        return len(self._is_finished)

    def add_nodes(self, count: int = 1) -> range:
        """Add `count` nodes, and return their indices."""
        first_node = len(self)
        self._is_finished.extend(bytes(count))
        self._unfinished_parent_counts.frombytes(
            bytes(count * self._unfinished_parent_counts.itemsize)
        )
        return range(first_node, first_node + count)

    def get_parents(self, node: int) -> Sequence[int]:
        """Return the nodes that `node` depends on directly."""
        return self._parents.get(node, ())

    def get_children(self, node: int) -> Sequence[int]:
        """Return the nodes that depend directly on `node`."""
        return self._children.get(node, ())

    def count_unfinished_parents(self, node: int) -> int:
        """Return the number of parents of `node` that have not finished."""
        return self._unfinished_parent_counts[node]

    def add_edge(self, parent: int, child: int) -> None:
        """Make `child` depend on `parent`. Raise `CycleError` if that would create a cycle."""
        if parent == child or self._has_path(child, parent):
            predecessors = dict(self.iter_descendants([child]))
            cycle = [parent]
            while cycle[-1] != child:
                cycle.append(predecessors[cycle[-1]])
            raise CycleError(cycle[::-1])
        self._insert_edge(parent, child)

    def add_edges(self, edges: Iterable[tuple[int, int]]) -> list[int]:
        """Add `(parent, child)` pairs with one cycle check, and return `sort_topologically()`.

        After a `CycleError` the graph contains the cycle, and must be discarded.
        """
        for parent, child in edges:
            self._insert_edge(parent, child)
        return self.sort_topologically()

    def remove_edge(self, parent: int, child: int) -> bool:
        """Remove a dependency. Return whether there was one."""
        if not self._has_edge(parent, child):
            return False
        self._children[parent].remove(child)
        self._parents[child].remove(parent)
        if not self._is_finished[parent]:
            self._unfinished_parent_counts[child] -= 1
        return True

    def mark_finished(self, node: int) -> list[int]:
        """Mark `node` finished, and return the children that now have no unfinished parent."""
        if self._is_finished[node]:
            return []
        self._is_finished[node] = True
        if self._unfinished_parent_counts[node]:
            self._finished_in_order = False
        ready_children = []
        for child in self.get_children(node):
            self._unfinished_parent_counts[child] -= 1
            if not self._unfinished_parent_counts[child]:
                ready_children.append(child)
        return ready_children

    def iter_descendants(self, nodes: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Yield each descendant of `nodes` once, with the parent through which it was reached."""
        visited = set()
        stack = list(nodes)
        while stack:
            parent = stack.pop()
            for child in self.get_children(parent):
                if child not in visited:
                    visited.add(child)
                    stack.append(child)
                    yield child, parent

    def sort_topologically(self) -> list[int]:
        """Return the nodes that have an edge, each after its parents, or raise `CycleError`."""
        in_degrees = {node: len(parents) for node, parents in self._parents.items() if parents}
        sorted_nodes = [node for node in self._children if node not in in_degrees]
        for parent in sorted_nodes:
            for child in self.get_children(parent):
                in_degrees[child] -= 1
                if not in_degrees[child]:
                    del in_degrees[child]
                    sorted_nodes.append(child)
        if in_degrees:
            raise CycleError(self._find_cycle(in_degrees))
        return sorted_nodes

    def _find_cycle(self, unsorted_nodes: Collection[int]) -> list[int]:
        """Return a cycle within `unsorted_nodes`, each of which has a parent among them."""
        path_indices: dict[int, int] = {}
        node = next(iter(unsorted_nodes))
        while node not in path_indices:
            path_indices[node] = len(path_indices)
            node = next(parent for parent in self._parents[node] if parent in unsorted_nodes)
        cycle = list(path_indices)[path_indices[node] :]
        return cycle[::-1]

    def _has_path(self, source: int, target: int) -> bool:
        """Return whether `target` is a descendant of `source`.

        The search is bidirectional, so its cost is that of the smaller side.
        """
        if source not in self._children or target not in self._parents:
            return False
        if self._edges_ascend and source > target:
            return False
        skip_finished = self._finished_in_order and not self._is_finished[source]
        descendants = self._iter_reachable(source, self._children, skip_finished=False)
        ancestors = self._iter_reachable(target, self._parents, skip_finished)
        return any(
            descendant == target or ancestor == source
            for descendant, ancestor in zip(descendants, ancestors, strict=False)
        )

    def _iter_reachable(
        self, start_node: int, edges: dict[int, list[int]], skip_finished: bool
    ) -> Iterator[int]:
        """Yield the head of every edge that is reachable from `start_node`."""
        visited = set()
        stack = [start_node]
        while stack:
            for node in edges.get(stack.pop(), ()):
                yield node
                if node not in visited and not (skip_finished and self._is_finished[node]):
                    visited.add(node)
                    stack.append(node)

    def _has_edge(self, parent: int, child: int) -> bool:
        children, parents = self.get_children(parent), self.get_parents(child)
        return child in children if len(children) < len(parents) else parent in parents

    def _insert_edge(self, parent: int, child: int) -> None:
        if not self._has_edge(parent, child):
            self._children.setdefault(parent, []).append(child)
            self._parents.setdefault(child, []).append(parent)
            if parent >= child:
                self._edges_ascend = False
            if not self._is_finished[parent]:
                self._unfinished_parent_counts[child] += 1
                if self._is_finished[child]:
                    self._finished_in_order = False
