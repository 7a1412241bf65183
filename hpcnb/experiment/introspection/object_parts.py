"""The parts of a value that can be pickled separately, and the mutable objects within a part."""

import datetime
import enum
import functools
import gc
import logging
import pathlib
import re
import types
from typing import Any

from hpcnb.experiment.introspection import references

_MAX_SPLIT_LENGTH = 32
_MAX_PART_COUNT = 256
_SCALAR_TYPES = (types.NoneType, int, float, complex, str, bytes, range)
# A second copy of one of these is indistinguishable from the first, or is the same object.
_COPYABLE_TYPES = (
    *_SCALAR_TYPES, type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType,
    enum.Enum, datetime.tzinfo, logging.Logger, pathlib.PurePath, re.Pattern,
)  # fmt: skip
_ARRAY_PACKAGES = ("numpy", "pandas")


def _list_children(value: Any) -> list[Any] | None:
    """Return the items of a small container or of a callable, or None for any other object."""
    value_type = type(value)
    if value_type in (list, tuple, dict, frozendict) and len(value) <= _MAX_SPLIT_LENGTH:
        return list(value if value_type in (list, tuple) else value.values())
    if value_type is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if value_type is types.MethodType:
        return [value.__func__, value.__self__]
    if value_type is types.FunctionType and not references.is_sent_by_reference(value):
        return [
            *references.get_used_globals(value).values(),
            *references.get_closure_variables(value).values(),
            *references.get_default_values(value).values(),
        ]
    return [] if references.is_definition(value) or value_type is types.ModuleType else None


def split_value(value: Any) -> tuple[list[Any], set[int]]:
    """Return the distinct parts of `value`, and the ids of the mutable containers around them."""
    parts, container_ids, visited_ids, pending = [], set(), set(), [value]
    for item in pending:
        if id(item) in visited_ids:
            continue
        visited_ids.add(id(item))
        if len(pending) > _MAX_PART_COUNT or (children := _list_children(item)) is None:
            if not references.is_definition(item):
                parts.append(item)
        else:
            pending += children
            if type(item) in (list, dict):
                container_ids.add(id(item))
    return parts, container_ids


def find_mutable_objects(value: Any) -> dict[int, Any]:
    """Return `value` and the mutable objects that it contains, by id."""
    mutable_objects: dict[int, Any] = {}
    tuple_ids: set[int] = set()
    frontier = [value]
    while frontier:
        frontier_types = set(map(type, frontier))
        selected_types = {item for item in frontier_types if _may_be_mutable(item)}
        parents, elements = [], []
        for item in [item for item in frontier if type(item) in selected_types]:
            if type(item) is tuple or type(item) is frozenset:
                if id(item) not in tuple_ids:
                    tuple_ids.add(id(item))
                    parents.append(item)
            elif id(item) not in mutable_objects:
                mutable_objects[id(item)] = item
                if type(item).__module__.partition(".")[0] not in _ARRAY_PACKAGES:
                    parents.append(item)
                elif type(item).__name__ == "ndarray" and item.dtype.kind == "O":
                    elements += item.ravel().tolist()
        frontier = gc.get_referents(*parents) + elements
    return mutable_objects


def _may_be_mutable(value_type: type) -> bool:
    if any(base.__name__ in ("dtype", "generic", "Index") for base in value_type.__mro__):
        return value_type.__module__.partition(".")[0] not in _ARRAY_PACKAGES
    return not issubclass(value_type, _COPYABLE_TYPES)
