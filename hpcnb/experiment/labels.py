"""The text that stands for a parameter which is not a number, a string or a bool."""

import math
from typing import Any
lazy import json

import numpy as np
import pandas as pd

from hpcnb.errors import Error
from hpcnb.experiment.values import format_value
lazy from hpcnb.experiment.introspection.format1_digest import compute_format1_digest
lazy from hpcnb.experiment.introspection.object_graph import ObjectGraph

_SEQUENCE_TYPES = (list, tuple, range, np.ndarray, pd.Index, pd.Series)
STRUCTURED_TYPES = (dict, frozendict, set, frozenset, *_SEQUENCE_TYPES)
CONTAINER_TYPES = frozenset((dict, frozendict, set, frozenset, list, tuple))


# A table's label is a digest of its CSV text, which takes far longer than one of its arrays.
_MIN_CACHED_TABLE_SIZE = 10_000
_table_labels: dict[str, str] = {}


class _SortedSet(frozenset[Any]):
    template = "{}"

    def __repr__(self) -> str:
        return self.template.format("{" + ", ".join(map(repr, _sort_items(self))) + "}")


class _SortedFrozenSet(_SortedSet):
    template = "frozenset({})"


def is_primitive(value: Any) -> bool:
    """Return whether the ledger can store `value` without conversion."""
    value_type = type(value)
    if value_type is int:
        return bool(abs(value) < 2**63)
    return value_type is str or value_type is bool or (value_type is float and math.isfinite(value))


def _sort_items(items: Any) -> list[Any]:
    if all(isinstance(item, int | float) for item in items):
        return sorted(items)
    return sorted(items, key=repr)


def sort_containers(value: Any, sorts_sets: bool = True) -> Any:
    """Return an equal value whose `repr` does not depend on the order of its dicts and sets."""
    ancestor_ids: set[int] = set()

    def sort_value(value: Any) -> Any:
        value_type = type(value)
        if value_type not in CONTAINER_TYPES or not value or id(value) in ancestor_ids:
            return value
        if value_type in (set, frozenset):
            if not sorts_sets:
                return value
            value_type = _SortedSet if value_type is set else _SortedFrozenSet
        ancestor_ids.add(id(value))
        if value_type in (dict, frozendict):
            sorted_value = value_type((key, sort_value(value[key])) for key in _sort_items(value))
        elif CONTAINER_TYPES.isdisjoint(map(type, value)):
            sorted_value = value_type(value)
        else:
            sorted_value = value_type(map(sort_value, value))
        ancestor_ids.remove(id(value))
        return sorted_value

    return sort_value(value)


def has_exact_text(value: Any) -> bool:
    """An address varies between processes, and the text of an array may be abbreviated."""
    if is_primitive(value):
        return True
    return not (hasattr(value, "shape") or " at 0x" in (text := str(value)) or "..." in text)


def format_unsorted_label(value: Any) -> str:
    """Return the label of ledger format 1, which depends on the order of dicts and sets."""
    if has_exact_text(value):
        return format_value(value)
    if type(value) in (pd.DataFrame, pd.Series) and value.size >= _MIN_CACHED_TABLE_SIZE:
        graph = ObjectGraph()
        if (digest := graph.compute_digest(graph.add_value(value))) not in _table_labels:
            _table_labels[digest] = _format_digest_label(value)
        return _table_labels[digest]
    return _format_digest_label(value)


def _format_digest_label(value: Any) -> str:
    # Runs' names contain labels, so they keep the digest with which they were first stored.
    return f"{getattr(value, '__name__', type(value).__name__)}-{compute_format1_digest(value)}"


def format_label(value: Any) -> str:
    """Return text that identifies `value`, and that is the same in every process."""
    return format_unsorted_label(sort_containers(value))


def _convert_for_json(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return _sort_items(value)
    if isinstance(value, pd.Series) and not isinstance(value.index, pd.RangeIndex):
        return value.to_dict()
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return value[()]
    if isinstance(value, _SEQUENCE_TYPES):
        return list(value.to_numpy() if isinstance(value, pd.Series | pd.Index) else value)
    if isinstance(value, frozendict):
        return dict(value)
    if isinstance(value, np.floating):
        return float(str(value))
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if has_command_text(value):
        return str(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def has_command_text(value: Any) -> bool:
    return isinstance(value, (np.generic, *STRUCTURED_TYPES)) or has_exact_text(value)


def format_for_command(value: Any) -> str:
    """Return a list, a dict or an array as JSON, and another object as it prints."""
    if not isinstance(value, STRUCTURED_TYPES):
        return str(value) if has_command_text(value) else format_label(value)
    try:
        return json.dumps(value, ensure_ascii=False, default=_convert_for_json)
    except (TypeError, ValueError) as error:
        raise Error(f"can't be passed to a command as JSON: {error}") from None
