"""The variables and attributes that code modifies, by name, from its syntax tree."""

import ast
from collections.abc import Iterator

_MUTATING_METHODS = frozenset({
    "add", "append", "appendleft", "clear", "discard", "extend", "insert", "move_to_end", "pop",
    "popitem", "popleft", "remove", "setdefault", "update",
    "seed", "manual_seed", "setstate", "set_state",
})  # fmt: skip
_CONSTRUCTORS = ("__init__", "__post_init__")


def _iter_names(node: ast.AST) -> Iterator[str]:
    """Yield `c`, `b` and `a` for an expression such as `a.b[0].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute):
            yield node.attr
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id


def _iter_target_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        yield from _iter_names(node)


def find_assigned_names(function: ast.AST) -> frozenset[str]:
    """Return the names whose values a call of `function` may change for other code."""
    names: set[str] = set()
    global_names, stored_names, aliases = set[str](), set[str](), []
    is_constructor = getattr(function, "name", "") in _CONSTRUCTORS
    for node in ast.walk(function):
        match node:
            case ast.Global(declared_names) | ast.Nonlocal(declared_names):
                global_names.update(declared_names)
            case ast.Name(name, ast.Store()):
                stored_names.add(name)
            case ast.Attribute(ast.Name("self")) if is_constructor:
                pass  # the instance is new
            case ast.Call(ast.Attribute(owner, method)) if method in _MUTATING_METHODS:
                names.update(_iter_names(owner))
            case ast.Assign([ast.Name(alias)], value):
                aliases.append((alias, value))
            case _:
                names.update(_iter_target_names(node))
    for alias, value in aliases:
        if alias in names:
            names.update(_iter_names(value))
    return frozenset(names | (global_names & stored_names))


def find_top_level_assignments(tree: ast.AST) -> list[tuple[str, ...]]:
    """Return the names in each attribute or item assignment that is outside any function."""
    targets, pending = [], [tree]
    while pending:
        node = pending.pop()
        if names := tuple(_iter_target_names(node)):
            targets.append(names)
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            pending.extend(ast.iter_child_nodes(node))
    return targets
