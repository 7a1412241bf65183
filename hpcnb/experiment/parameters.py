"""Reading one row's parameters: restoring their types, and replacing objects with text."""

import os
import re
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from hpcnb.errors import Error
from hpcnb.experiment.labels import (
    CONTAINER_TYPES,
    STRUCTURED_TYPES,
    format_for_command,
    format_label,
    format_unsorted_label,
    is_primitive,
)
from hpcnb.experiment.literals import (
    JSON_LITERAL,
    NULL_LITERALS,
    UNSET_LITERAL,
    format_literals,
    parse_literal_number,
    parse_literals,
)
from hpcnb.experiment.values import MIN_SHARED_BYTES, is_integral_float, shorten_label

INVALID_TEXT_PATTERN = re.compile("[\0\ud800-\udfff]")  # NUL, and surrogates for undecodable bytes


class RowParameters(msgspec.Struct, gc=False):
    values: dict[str, Any]  # as the ledger stores them: a primitive value, or an object's text
    as_typed: str = ""  # has a literal for each integral float
    objects: dict[str, Any] | None = None  # the originals of the values that are not primitive
    inferred_names: tuple[str, ...] = ()  # integral numbers that may have had the other type
    format1_labels: dict[str, str] | None = None  # where that format stored another text


class ParameterReader:
    """Reads the rows of one frame. An object that rows share is converted once."""

    def __init__(self, names: list[str], upcast_names: Collection[str]) -> None:
        """`upcast_names` are the integer columns that are floats because of a missing value."""
        self._names, self._name_set, self._upcast_names = names, set(names), upcast_names
        self._inherited_names = os.environ.keys() & names
        self._texts: dict[tuple[int, object], tuple[Any, str, str]] = {}

    def read_parameters(
        self, cells: list[Any], as_typed: str, is_function: bool, referenced_names: set[str]
    ) -> RowParameters:
        """`cells` has None for a missing value. The command reads `referenced_names`."""
        values = {
            name: cell for name, cell in zip(self._names, cells, strict=True) if cell is not None
        }
        row, listed_literals, literals = RowParameters(values), parse_literals(as_typed), {}
        for name, literal in listed_literals.items():
            if literal in NULL_LITERALS and name not in values:
                literals[name] = literal
                if is_function:
                    values[name] = NULL_LITERALS[literal]
            elif literal == UNSET_LITERAL and name not in values:
                literals[name] = literal
        if not is_function and len(values) < len(cells):
            # The script unsets these.
            for name in sorted((self._name_set & referenced_names) | self._inherited_names):
                if name not in values:
                    literals.setdefault(name, UNSET_LITERAL)
        for name, value in values.items():
            literal = listed_literals.get(name, "")
            if type(value) is str and not (is_function and len(value) >= MIN_SHARED_BYTES):
                if INVALID_TEXT_PATTERN.search(value):
                    raise Error(f"the value of {name} contains a NUL or undecodable bytes")
                if literal == JSON_LITERAL:
                    literals[name] = literal
            elif type(value) is str or not is_primitive(value):
                format_text = format_label if is_function else format_for_command
                values[name] = self._convert_object(row, name, value, format_text)
                if not is_function and isinstance(value, STRUCTURED_TYPES):
                    literals[name] = JSON_LITERAL
            elif literal and _is_literal_of(literal, value):
                literals[name], values[name] = literal, parse_literal_number(literal)
            elif is_integral_float(value):
                row.inferred_names += (name,)
                if name in self._upcast_names:
                    values[name] = int(value)
                else:
                    literals[name] = repr(value)
        row.as_typed = as_typed if literals == listed_literals else format_literals(literals)
        return row

    def _convert_object(
        self, row: RowParameters, name: str, value: Any, format_text: Callable[[Any], str]
    ) -> str:
        if (key := (id(value), format_text)) not in self._texts:
            try:
                text = format1_label = format_text(value)
                if format_text is not format_label or type(value) in CONTAINER_TYPES:
                    format1_label = format_unsorted_label(value)
            except Error as error:
                raise Error(f"the value of {name} {error}") from None
            if format_text is format_label:
                text, format1_label = shorten_label(text), shorten_label(format1_label)
            self._texts[key] = value, text, format1_label
        _, text, format1_label = self._texts[key]
        row.objects = (row.objects or {}) | {name: value}
        if format1_label != text:
            row.format1_labels = (row.format1_labels or {}) | {name: format1_label}
        return text


def _is_literal_of(literal: str, value: int | float) -> bool:
    """pandas converts integers to floats, but only the user converts floats to integers."""
    number = parse_literal_number(literal)
    return number == value and type(value) in (float, type(number))
