"""Finding a random generator that a function's pickle would copy into every run."""

import contextlib
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from hpcnb.experiment.introspection import references
from hpcnb.experiment.introspection.code_summary import summarize_code
from hpcnb.experiment.introspection.user_modules import is_library_module
from hpcnb.experiment.random_generators import find_global_generator, list_generator_classes

_LEAF_TYPES = frozenset({types.NoneType, bool, int, float, complex, str, bytes})
_CONTAINER_TYPES = (list, tuple, set, frozenset, deque)
_CONSTRUCTORS = {"random": "random.Random(seed)", "torch": "torch.Generator().manual_seed(seed)"}


def get_private_generator(value: Any) -> Any:
    """Return the generator that `value` is or is bound to, unless a run seeds it; else None."""
    if type(value) in (types.MethodType, types.BuiltinMethodType):
        value = value.__self__
    if issubclass(type(value), random.SystemRandom) or find_global_generator(value):
        return None
    return value if issubclass(type(value), list_generator_classes()) else None


def describe_generator(name: str, generator: Any) -> str:
    package = type(generator).__module__.partition(".")[0]
    constructor = _CONSTRUCTORS.get(package, "np.random.default_rng(seed)")
    return (
        f"uses the random generator `{name}`, from which every seed would draw the same numbers; "
        f"create it inside the function, as in `rng = {constructor}`, and pass it to the code "
        "that needs it"
    )


def _iter_attributes(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    with contextlib.suppress(TypeError):  # some built-in types have no such state
        state = vars(value) if isinstance(value, type) else object.__getstate__(value)
        for attributes in state if isinstance(state, tuple) else [state]:  # a pair if it has slots
            if isinstance(attributes, Mapping):
                yield from ((f"{path}.{name}", item) for name, item in attributes.items())


def _iter_function_values(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    if not is_library_module(str(function.__globals__.get("__name__"))):
        yield from references.get_used_globals(function).items()
    yield from references.get_closure_variables(function).items()
    yield from references.get_default_values(function).items()
    yield from ((f"{function.__name__}.{name}", item) for name, item in vars(function).items())


def _iter_children(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each value that is pickled with `value`, and an expression for it."""
    value_type = type(value)
    if issubclass(value_type, types.ModuleType) or references.is_sent_by_reference(value):
        return
    if value_type is types.FunctionType:
        yield from _iter_function_values(value)
    elif issubclass(value_type, type):
        yield from _iter_attributes(value.__name__, value)
        yield from ((path, base) for base in value.__bases__)
    elif issubclass(value_type, functools.partial):
        yield from [(path, value.func), (f"{path}.args", value.args), *value.keywords.items()]
    elif value_type in (types.MethodType, types.BuiltinMethodType):
        yield from [(path, value.__self__), (path, getattr(value, "__func__", None))]
    elif value_type in (staticmethod, classmethod, property):
        yield path, value.fget if value_type is property else value.__func__
    else:
        if issubclass(value_type, (dict, frozendict, *_CONTAINER_TYPES)):
            items = enumerate(value) if isinstance(value, _CONTAINER_TYPES) else value.items()
            for key, item in items:
                if type(item) not in _LEAF_TYPES:
                    yield f"{path}[{key!r}]", item
        # A generator inside an installed library's object, such as a fitted model, is its state.
        module_name = str(value_type.__module__)
        is_standard = module_name.partition(".")[0] in sys.stdlib_module_names
        if is_standard or not is_library_module(module_name):
            yield path, value_type
            yield from _iter_attributes(path, value)


def find_captured_generator(roots: Mapping[str, Any]) -> str:
    """Return the description of a generator in `roots` that their code does not reseed, or ""."""
    generator_classes, generators, assigned_names = list_generator_classes(), [], set[str]()
    visited_values: dict[int, Any] = {}
    pending = deque(roots.items())
    while pending:
        path, value = pending.popleft()
        if type(value) in _LEAF_TYPES or id(value) in visited_values:
            continue
        visited_values[id(value)] = value
        if issubclass(type(value), generator_classes):
            generators.append((path, value))
            continue
        if type(value) is types.FunctionType and not references.is_sent_by_reference(value):
            assigned_names |= summarize_code(value.__code__).assigned_names
        pending.extend(_iter_children(path, value))
    for path, generator in generators:
        if get_private_generator(generator) and path.rpartition(".")[2] not in assigned_names:
            return describe_generator(path, generator)
    return ""
