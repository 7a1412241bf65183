"""The digest of a directed graph of labelled nodes, in linear time and without deep recursion."""

import hashlib
from collections import deque
from dataclasses import dataclass, field

# Set elements that are indistinguishable to this depth are hashed in iteration order.
_COMPARISON_DEPTHS = (1, 2, 4, 8, 16, 32)


@dataclass(slots=True, eq=False)
class Node:
    """If a node `has_identity`, two references to it differ from references to two copies."""

    label: bytes = b""
    children: list[Node] = field(default_factory=list)
    has_identity: bool = False
    is_unordered: bool = False  # requires `has_identity`


def compute_graph_digest(root: Node) -> bytes:
    return _GraphHasher().hash_graph(root)


def _hash_tokens(label: bytes, tokens: list[bytes]) -> bytes:
    return hashlib.sha256(b"".join([label, *tokens])).digest()


class _GraphHasher:
    """Represents a node with identity by its index in traversal order, and others by content."""

    def __init__(self) -> None:
        self._tokens: dict[Node, bytes] = {}
        self._index_count = 0
        self._ordered_queue: deque[Node] = deque()
        self._unordered_queue: deque[Node] = deque()
        self._sort_keys: dict[tuple[Node, int], bytes] = {}

    def hash_graph(self, root: Node) -> bytes:
        digest = hashlib.sha256(self._compute_token(root))
        # Sets come last, so that elements that are also reachable otherwise have an index.
        while queue := self._ordered_queue or self._unordered_queue:
            node = queue.popleft()
            children = self._sort_nodes(node.children) if node.is_unordered else node.children
            tokens = [self._tokens[node], *map(self._compute_token, children)]
            digest.update(_hash_tokens(node.label, tokens))
        return digest.digest()

    def _assign_index(self, node: Node) -> None:
        self._index_count += 1
        self._tokens[node] = self._index_count.to_bytes(32)
        (self._unordered_queue if node.is_unordered else self._ordered_queue).append(node)

    def _compute_token(self, root: Node) -> bytes:
        tokens = self._tokens
        ancestors: set[Node] = set()
        stack = [(root, False)]
        while stack:
            node, has_child_tokens = stack.pop()
            if node in tokens:
                continue
            if has_child_tokens:
                tokens[node] = _hash_tokens(node.label, [tokens[child] for child in node.children])
            elif node.has_identity or node in ancestors:  # an index also terminates a cycle
                self._assign_index(node)
            else:
                ancestors.add(node)
                stack.append((node, True))
                stack.extend([(child, False) for child in node.children])
        return tokens[root]

    def _sort_nodes(self, nodes: list[Node]) -> list[Node]:
        keys: dict[Node, bytes] = {}
        for depth in _COMPARISON_DEPTHS:
            keys = {node: self._compute_sort_key(node, depth) for node in nodes}
            if len(set(keys.values())) == len(keys):
                break
        return sorted(nodes, key=keys.__getitem__)

    def _compute_sort_key(self, node: Node, depth: int) -> bytes:
        if node.has_identity and node in self._tokens:
            return self._tokens[node]
        if depth == 0:
            return node.label
        if (node, depth) not in self._sort_keys:
            keys = [self._compute_sort_key(child, depth - 1) for child in node.children]
            if node.is_unordered:
                keys.sort()
            self._sort_keys[node, depth] = _hash_tokens(node.label, keys)
        return self._sort_keys[node, depth]
