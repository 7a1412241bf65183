"""The record into which a fingerprint decomposes each object."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec

# Attributes that document a definition, or in which the interpreter keeps its own records.
_METADATA_ATTRIBUTES = frozenset({
    "__doc__", "__module__", "__qualname__", "__firstlineno__", "__static_attributes__",
    "__annotate__", "__annotate_func__", "__annotations__", "__annotations_cache__",
    "__type_params__", "__classdictcell__", "__slotnames__", "__dict__", "__weakref__",
})  # fmt: skip


class Components(msgspec.Struct):
    """What determines one object's behavior."""

    label: tuple[Any, ...]  # plain data: the object's kind, and the names of its `values`
    values: Collection[Any] = ()  # objects, or `Components` for a part that is not an object
    has_identity: bool = False  # whether sharing the object differs from copying it
    is_unordered: bool = False
    has_paths: bool = True  # whether strings in `values` can be the paths of input files
    strings: Collection[str] = ()  # further strings that can be such paths
    imports: Collection[str] = ()  # dotted names that start with a required module
    packages: Collection[str] = ()  # modules of which any code may read an attribute
    attribute_names: Collection[str] = ()  # the attributes that the object's code reads
    assigned_names: Collection[str] = ()  # the variables and attributes that it modifies


def decompose_variables(variables: Mapping[str, Any]) -> Components:
    return Components(("variables", list(map(str, variables))), list(variables.values()))


def remove_metadata(
    attributes: Mapping[str, Any], ignored_names: Collection[str] = ()
) -> dict[str, Any]:
    return {
        name: value
        for name, value in attributes.items()
        if name not in _METADATA_ATTRIBUTES and name not in ignored_names
    }


def decompose_attributes(
    attributes: Mapping[str, Any], ignored_names: Collection[str] = ()
) -> Components:
    """Like `decompose_variables`, but without metadata and `ignored_names`."""
    return decompose_variables(remove_metadata(attributes, ignored_names))
