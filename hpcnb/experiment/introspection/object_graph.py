"""The graph of the objects that are pickled with a value.

The ledger stores digests, so any change to the hashed bytes makes existing runs stale.
"""

import hashlib
from collections.abc import Collection, Iterator
from typing import Any

from hpcnb.experiment.introspection.bytecode import encode_plain_data
from hpcnb.experiment.introspection.components import Components
from hpcnb.experiment.introspection.graph_digest import Node, compute_graph_digest
from hpcnb.experiment.introspection.object_components import decompose_object
from hpcnb.experiment.random_generators import find_global_generator

DIGEST_LENGTH = 20
MAX_PATH_LENGTH = 4096
_NUMBER_TYPES = frozenset({type(None), bool, int, float, complex})


class ObjectGraph:
    """Reads each object once, so it is valid only while the objects are unchanged."""

    def __init__(self) -> None:
        self._nodes: dict[int, Node] = {}
        self._objects: list[Any] = []  # prevents the reuse of the ids in `_nodes`
        self._components: dict[Node, Components] = {}  # with the inline strings in `strings`

    def compute_digest(self, root: Node) -> str:
        return compute_graph_digest(root).hex()[:DIGEST_LENGTH]

    def _decompose_object(self, value: Any) -> Components:
        # A run seeds a global generator, so its state in the notebook is irrelevant.
        if location := find_global_generator(value):
            return Components(("global generator", location[0]))
        return decompose_object(value)

    def add_value(self, *root_values: Any) -> Node:
        root = Node()
        pending: list[tuple[Node, Any]] = [(root, root_values)]
        while pending:
            node, value = pending.pop()
            components = self._decompose_object(value)
            inline_values, objects = _separate_objects(components.values)
            if not components.is_unordered:
                content = encode_plain_data((components.label, inline_values))
            else:
                elements = sorted(map(encode_plain_data, inline_values))
                content = encode_plain_data((components.label, elements))
            node.label = hashlib.sha256(content).digest()
            node.is_unordered = components.is_unordered and bool(objects)
            node.has_identity = components.has_identity or node.is_unordered
            for child_value in objects:
                if (child := self._nodes.get(id(child_value))) is None:
                    child = self._nodes[id(child_value)] = Node()
                    self._objects.append(child_value)
                    pending.append((child, child_value))
                node.children.append(child)
            strings = [item for item in inline_values if type(item) is str]
            if strings and components.has_paths:
                components.strings = [*components.strings, *strings]
            components.values = ()
            self._components[node] = components
        return root

    def iter_components(self, root: Node, paths_only: bool = False) -> Iterator[Components]:
        visited_nodes, pending = {root}, [root]
        while pending:
            node = pending.pop()
            yield (components := self._components[node])
            if components.has_paths or not paths_only:
                for child in node.children:
                    if child not in visited_nodes:
                        visited_nodes.add(child)
                        pending.append(child)


def _separate_objects(values: Collection[Any]) -> tuple[list[Any], list[Any]]:
    """Return `values` with `...` for each object that needs a node, and those objects."""
    if all(map(_NUMBER_TYPES.__contains__, map(type, values))):
        return list(values), []
    inline_values, objects = [], []
    for value in values:
        value_type = type(value)
        # A long string has a node, so that it is hashed once however often it occurs.
        is_text = value_type is str or value_type is bytes
        if len(value) <= MAX_PATH_LENGTH if is_text else value_type in _NUMBER_TYPES:
            inline_values.append(value)
        else:
            inline_values.append(...)
            objects.append(value)
    return inline_values, objects
