"""Comparing a submitted run's parameters with its current ones."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from hpcnb.experiment.definitions import RunDefinition
from hpcnb.experiment.literals import JSON_LITERAL, format_literals, parse_literals
from hpcnb.experiment.setting_parsers import SETTING_COLUMNS
from hpcnb.experiment.settings import PATH_KEYS, RESOURCE_KEYS
from hpcnb.experiment.shell import find_variable_names
from hpcnb.experiment.values import format_value, shorten_label
from hpcnb.ledger.records import RunSpec, SettingsGroup

type Difference = tuple[str, Any, Any]  # a name, its submitted value and its current value


def _is_referenced(name: str, definition: RunDefinition) -> bool:
    if definition.function:
        return name in definition.function.parameter_names
    return name in find_variable_names(definition.command)


def _normalize_json(text: str) -> str:
    try:
        return json.dumps(json.loads(text), sort_keys=True)
    except ValueError:
        return text


def _is_unchanged(name: str, spec: RunSpec, definition: RunDefinition) -> bool:
    old, new = spec.parameters.get(name), definition.parameters.get(name)
    if old is None or new is None:
        return old is new
    if type(old) is str and type(new) is str and old != new:
        # Earlier releases stored the whole text of a function's large argument.
        if shorten_label(old) in (new, (definition.format1_labels or {}).get(name)):
            return True
        if parse_literals(definition.as_typed).get(name) == JSON_LITERAL:
            old, new = _normalize_json(old), _normalize_json(new)
        return old == new or spec.parameters[name] == (definition.format1_labels or {}).get(name)
    if type(old) is float and type(new) is float:  # pandas' CSV reader rounds the last bit
        return math.isclose(old, new, rel_tol=1e-15)
    if {type(old), type(new)} == {int, float}:
        # Format 1 has no literal for a float that pandas made of an integer.
        is_old_exact = type(old) is int or name in parse_literals(spec.as_typed)
        return bool(old == new) and (name in definition.inferred_names or not is_old_exact)
    return format_value(old) == format_value(new)


def iter_parameter_differences(
    spec: RunSpec, group: SettingsGroup, definition: RunDefinition, allow_labels: bool
) -> Iterator[Difference]:
    """With `allow_labels`, a new column that the command does not read is no difference."""
    if definition.parameters == spec.parameters and definition.as_typed == spec.as_typed:
        return
    for name in spec.parameters | definition.parameters:
        old, new = spec.parameters.get(name), definition.parameters.get(name)
        if new is None and (name in SETTING_COLUMNS or allow_labels):
            continue  # it was a keyword, or the frame has only some of the columns
        if name in SETTING_COLUMNS and new == getattr(group.stored_settings, name):
            continue  # a status frame has the value that a keyword or the profile gave
        if _is_unchanged(name, spec, definition):
            continue
        if old is not None or not allow_labels or _is_referenced(name, definition):
            yield name, old, new


def iter_keyword_differences(
    group: SettingsGroup, definition: RunDefinition, keywords: Mapping[str, Any]
) -> Iterator[Difference]:
    """Yield the settings among a request's `keywords` that the command reads, and that differ."""
    for name, new in keywords.items():
        is_variable = name in (RESOURCE_KEYS if definition.function else SETTING_COLUMNS)
        if is_variable and name not in PATH_KEYS:
            old = getattr(group.stored_settings, name)
            if old != new and _is_referenced(name, definition):
                yield name, old, new


def inherit_number_types(definition: RunDefinition, spec: RunSpec) -> RunDefinition:
    """Where a frame does not show whether a number is an integer, a rerun gets the earlier type."""
    parameters, literals = dict(definition.parameters), dict(parse_literals(definition.as_typed))
    for name in definition.inferred_names:
        if (old := spec.parameters.get(name)) == parameters[name] and type(old) is not bool:
            parameters[name] = old
            literals.pop(name, None)
            if literal := parse_literals(spec.as_typed).get(name):
                literals[name] = literal
    return replace(definition, parameters=parameters, as_typed=format_literals(literals))
