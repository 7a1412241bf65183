"""The digest of a code object, computed from the syntax tree of its source.

Bytecode differs between Python versions, so it is hashed only if no source compiles to the code.
"""

import __future__

import ast
import functools
import hashlib
import linecache
import types
import warnings
from collections.abc import Iterator
from typing import Any

import msgspec

from hpcnb.experiment.introspection import bytecode
from hpcnb.experiment.introspection.assignments import find_assigned_names

type _FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_FUNCTION_NODE_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_IGNORED_FIELDS = ("ctx", "kind", "type_comment", "is_lazy")
_TAG_PREFIX = "<node> "


class CodeSummary(msgspec.Struct, frozen=True):
    digest: bytes
    strings: frozenset[str]
    names: bytecode.CodeNames
    source: str  # of the entire file or cell, or "" if it is unavailable
    assigned_names: frozenset[str] = frozenset()  # what it modifies, if its source is available


def summarize_code(code: types.CodeType) -> CodeSummary:
    return _summarize_code(code, id(code))


@functools.lru_cache(maxsize=4096)
def _summarize_code(code: types.CodeType, code_id: int) -> CodeSummary:
    """`code_id` is in the cache key because equal code objects can have different files."""
    names = bytecode.find_code_names(code)
    bytecode_digest = bytecode.compute_bytecode_digest(code)
    source = ""
    for source in iter_candidate_sources(code):
        if node := _find_function_node(source, code, bytecode_digest):
            tokens, strings = _serialize_function(node)
            digest = hashlib.sha256(bytecode.encode_plain_data(tokens)).digest()
            return CodeSummary(digest, frozenset(strings), names, source, find_assigned_names(node))
    strings = bytecode.find_string_constants(code)
    return CodeSummary(bytecode_digest, frozenset(strings), names, source)


def iter_candidate_sources(code: types.CodeType) -> Iterator[str]:
    # `python -c` and the REPL register their source by code object, not by file name.
    if lines := linecache._getlines_from_code(code):  # type: ignore[attr-defined]
        yield "".join(lines)
    if lines := linecache.getlines(code.co_filename):
        yield "".join(lines)
    linecache.checkcache(code.co_filename)
    if (current_lines := linecache.getlines(code.co_filename)) != lines:
        yield "".join(current_lines)


def _find_function_node(
    source: str, code: types.CodeType, bytecode_digest: bytes
) -> _FunctionNode | None:
    """Return the definition in `source` that compiles to `code`, at any position."""
    future_flags = code.co_flags & __future__.annotations.compiler_flag
    # IPython compiles each statement separately, which changes the calls on imported modules.
    for is_split in (False, True):
        definitions = _compile_definitions(source, future_flags, is_split).get(code.co_name, [])
        for candidate, node in definitions:
            if candidate == code:
                return node
    for is_split in (False, True):
        definitions = _compile_definitions(source, future_flags, is_split).get(code.co_name, [])
        for candidate, node in definitions:
            if bytecode.compute_bytecode_digest(candidate) == bytecode_digest:
                return node
    return None


@functools.lru_cache(maxsize=64)
def _compile_definitions(
    source: str, future_flags: int, is_split: bool
) -> dict[str, list[tuple[types.CodeType, _FunctionNode]]]:
    """Return the code and the node of each function in `source`, by name."""
    definitions: dict[str, list[tuple[types.CodeType, _FunctionNode]]] = {}
    try:
        with warnings.catch_warnings(action="ignore"):
            tree, tagged_tree = ast.parse(source), ast.parse(source)
            # Positions do not identify a lambda reliably, so a copy of each function gets a
            # parameter whose name contains the index of its node.
            for index, node in enumerate(_list_function_nodes(tagged_tree)):
                tag = ast.copy_location(ast.arg(f"{_TAG_PREFIX}{index}"), node)
                node.args.kwonlyargs.append(tag)
                node.args.kw_defaults.append(None)
            nodes = _list_function_nodes(tree)
            for code, tagged_code in zip(
                _iter_compiled_code(tree, future_flags, is_split),
                _iter_compiled_code(tagged_tree, future_flags, is_split),
                strict=True,
            ):
                for name in tagged_code.co_varnames:
                    if name.startswith(_TAG_PREFIX):
                        node = nodes[int(name.removeprefix(_TAG_PREFIX))]
                        definitions.setdefault(code.co_name, []).append((code, node))
    except SyntaxError, ValueError, RecursionError:
        return {}
    return definitions


def _list_function_nodes(tree: ast.Module) -> list[_FunctionNode]:
    return [node for node in ast.walk(tree) if isinstance(node, _FUNCTION_NODE_TYPES)]


def _iter_compiled_code(
    tree: ast.Module, future_flags: int, is_split: bool
) -> Iterator[types.CodeType]:
    flags = future_flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    for module in [ast.Module([statement], []) for statement in tree.body] if is_split else [tree]:
        code = compile(module, "<source>", "exec", flags, dont_inherit=True)
        yield from bytecode.iter_code_objects(code)


def _has_no_effect(node: Any) -> bool:
    """Return whether `node` is `pass`, a docstring, or another constant used as a statement."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Pass)


def _serialize_function(function: _FunctionNode) -> tuple[list[Any], set[str]]:
    """Return the tokens of a function's parameters and body, and its string constants.

    Decorators, defaults and annotations are not part of the code object, so they are omitted.
    """
    arguments = function.args
    parameter_groups = (
        arguments.posonlyargs,
        arguments.args,
        [arguments.vararg],
        arguments.kwonlyargs,
        [arguments.kwarg],
    )
    tokens: list[Any] = [
        isinstance(function, ast.AsyncFunctionDef),
        [[parameter.arg for parameter in group if parameter] for group in parameter_groups],
    ]
    return _serialize_nodes(function.body, tokens)


def compute_module_digest(source: bytes) -> str:
    """Return a digest of a module's syntax tree, or of its bytes if they are not valid Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            source = bytecode.encode_plain_data(_serialize_nodes(ast.parse(source).body, [])[0])
    except SyntaxError, ValueError, RecursionError:
        pass
    return hashlib.sha256(source).hexdigest()


def _serialize_nodes(root: Any, tokens: list[Any]) -> tuple[list[Any], set[str]]:
    """Return `tokens` extended by those of `root`, and the string constants in it."""
    strings = set()
    pending: list[Any] = [root]
    while pending:
        item = pending.pop()
        if isinstance(item, ast.Constant):
            tokens.append(("Constant", item.value))
            if isinstance(item.value, str):
                strings.add(item.value)
        elif isinstance(item, ast.AST):
            # Empty fields are omitted, because a new Python version adds optional fields.
            fields = {
                name: value
                for name, value in sorted(ast.iter_fields(item))
                if name not in _IGNORED_FIELDS and value is not None and value != []
            }
            tokens.append((type(item).__name__, list(fields)))
            pending.extend(fields.values())
        elif isinstance(item, list):
            elements = [element for element in item if not _has_no_effect(element)]
            tokens.append([len(elements)])
            pending.extend(elements)
        else:
            tokens.append(item)
    return tokens, strings
