"""The digest of functions and parameter objects in ledger format 1.

Format 1 stored these digests, and run names contain them, so no hashed byte may change.
"""

import dis
import functools
import hashlib
import pickle
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from hpcnb.experiment.pickling import get_stored_module

_HASHED_MEMBER_TYPES = (
    types.FunctionType, property, staticmethod, classmethod, str, int, float, tuple,
)  # fmt: skip
_IGNORED_CLASS_MEMBERS = ("__firstlineno__", "__doc__")


def compute_format1_digest(value: Any) -> str:
    """Return a digest of a value, or of a function's code and the notebook objects that it uses.

    A pickle is unsuitable, because it depends on cell numbers, line numbers and set order.
    """
    digest = hashlib.sha256()
    for chunk in _serialize_value(value, {}):
        digest.update(len(chunk).to_bytes(8))
        digest.update(chunk)
    return digest.hexdigest()[:16]


def _is_importable(value: types.FunctionType | type) -> bool:
    module = sys.modules.get(value.__module__)
    return value.__module__ != "__main__" and getattr(module, value.__name__, None) is value


def _iter_global_names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iter_global_names(constant)


def _serialize_value(value: Any, ancestor_depths: dict[int, int]) -> Iterator[bytes]:
    """Yield the bytes to hash. `ancestor_depths` has the ids of the enclosing objects."""
    if type(value) is bytes:
        yield b"b"
        yield value
        return
    if value is None or isinstance(value, str | bytes | int | float | complex):
        yield repr(value).encode()
        return
    if id(value) in ancestor_depths:  # a reference cycle
        yield b"again %d" % ancestor_depths[id(value)]
        return
    ancestor_depths[id(value)] = len(ancestor_depths)
    yield type(value).__qualname__.encode()
    if isinstance(value, set | frozenset):
        yield from sorted(b"".join(_serialize_value(item, ancestor_depths)) for item in value)
    elif type(value).__module__.startswith("pandas") and hasattr(value, "to_csv"):
        yield value.to_csv().encode()  # its pickle depends on its memory layout
    else:
        for component in _get_components(value, is_root=len(ancestor_depths) == 1):
            yield from _serialize_value(component, ancestor_depths)
        yield b"end"
    del ancestor_depths[id(value)]


def _get_components(value: Any, is_root: bool) -> Iterable[Any]:
    """Return the objects that determine the digest of `value`."""
    if type(value) is list or type(value) is tuple:
        return value
    if type(value) is dict:
        return value.items()
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, types.FunctionType | type) and _is_importable(value):
        code = getattr(value, "__code__", None) if is_root else False
        return [get_stored_module(value.__module__, value.__name__), value.__name__, code]
    if isinstance(value, types.FunctionType):
        return _get_function_components(value)
    if isinstance(value, type):
        members = {
            name: member
            for name, member in vars(value).items()
            if isinstance(member, _HASHED_MEMBER_TYPES) and name not in _IGNORED_CLASS_MEMBERS
        }
        return [value.__bases__, members]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if wrapped := getattr(value, "__wrapped__", None):
        return [wrapped]
    return _get_pickle_components(value)


def _get_function_components(function: types.FunctionType) -> list[Any]:
    code, namespace = function.__code__, function.__globals__
    used_globals = {name: namespace[name] for name in _iter_global_names(code) if name in namespace}
    closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
    return [code, function.__defaults__, function.__kwdefaults__, used_globals, closure_values]


def _get_pickle_components(value: Any) -> list[Any]:
    try:
        reduction = value.__reduce_ex__(4)
    except TypeError, pickle.PicklingError:
        return []  # either cloudpickle supports the type, or `pickle_for_job` rejects it
    if isinstance(reduction, str):
        return [reduction]
    return [list(item) if isinstance(item, Iterator) else item for item in reduction]
