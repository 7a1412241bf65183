"""The column `as_typed`: `NAME=LITERAL` pairs for what a column's dtype can lose.

A literal applies only while the parameter still has its value, so `assign` overrides it.
"""

import functools
from typing import Any, Protocol
lazy import struct
lazy from collections.abc import Mapping

from hpcnb.experiment.values import format_value, parse_number

NULL_LITERALS = {"None": None, "nan": float("nan")}  # a frame shows both as missing
UNSET_LITERAL = "unset"  # a command's row lacks the parameter, but no axis had it as None
JSON_LITERAL = "json"  # the parameter's text encodes a list, a dict or an array
_STRUCT_FORMATS = {"float32": "f", "float16": "e"}  # suffixes, as in 0.1/float32


class RunValues(Protocol):
    """A row, a definition or a stored run."""

    @property
    def name(self) -> str: ...
    @property
    def seed(self) -> int: ...
    @property
    def parameters(self) -> Mapping[str, Any]: ...
    @property
    def as_typed(self) -> str: ...


@functools.lru_cache(maxsize=1024)
def parse_literals(as_typed: str) -> Mapping[str, str]:
    return dict(pair.partition("=")[::2] for pair in as_typed.split())


def list_missing_names(as_typed: str) -> list[str]:
    literals = parse_literals(as_typed).items()
    return [name for name, text in literals if text in NULL_LITERALS or text == UNSET_LITERAL]


def format_literals(literals: Mapping[str, str]) -> str:
    return " ".join(map("=".join, literals.items()))


@functools.lru_cache(maxsize=4096)
def parse_literal_number(literal: str) -> int | float | None:
    text, _, dtype = literal.partition("/")
    if (number := parse_number(text)) is None or dtype not in _STRUCT_FORMATS:
        return number
    try:
        return float(*struct.unpack(code := _STRUCT_FORMATS[dtype], struct.pack(code, number)))
    except OverflowError:
        return None


def format_variables(parameters: Mapping[str, Any], as_typed: str) -> dict[str, str]:
    """Return the text of each parameter's shell variable."""
    variables = {name: format_value(value) for name, value in parameters.items()}
    for name, literal in parse_literals(as_typed).items():
        if name in parameters and parse_literal_number(literal) == parameters[name] is not None:
            variables[name] = literal.partition("/")[0]
    return variables


def format_run_variables(run: RunValues) -> dict[str, str]:
    """Return the text of `$seed`, `$name` and each parameter."""
    return format_variables({"seed": run.seed, "name": run.name, **run.parameters}, run.as_typed)
