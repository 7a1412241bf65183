"""Validating an experiment's DataFrame, and converting it to rows."""

import functools
import numbers
from collections.abc import Callable
from typing import Any
lazy import inspect

import msgspec
import numpy as np
import pandas as pd

from hpcnb.errors import Error
from hpcnb.experiment.parameters import INVALID_TEXT_PATTERN, ParameterReader
from hpcnb.experiment.setting_names import select_function_settings
from hpcnb.experiment.setting_parsers import SETTING_COLUMNS, parse_setting
from hpcnb.experiment.shell import find_variable_names
from hpcnb.experiment.values import (
    DEFINITION_COLUMNS,
    MAX_SEED,
    STATUS_COLUMNS,
    check_name,
    check_parameter,
    check_run_count,
    format_run_id,
    format_value,
)
lazy from hpcnb.experiment.functions import describe_function
lazy from hpcnb.experiment.introspection.fingerprint import Fingerprint, Fingerprinter

_NUMPY_SCALAR_TYPES = (np.number, np.bool_, np.str_)

type SettingPairs = tuple[tuple[str, Any], ...]


class Row(msgspec.Struct, gc=False):
    """One validated run of an experiment."""

    run: str
    name: str
    seed: int
    command: str  # shell text, or the result of `describe_function`
    function: Callable[..., Any] | None
    parameters: dict[str, Any]  # as the ledger stores them: a primitive value, or a label
    objects: dict[str, Any] | None  # the original values of the parameters that have a label
    as_typed: str
    after: str
    settings: SettingPairs
    fingerprint: Fingerprint | None  # of `function`
    inferred_names: tuple[str, ...]  # see `RowParameters`
    format1_labels: dict[str, str] | None


def parse_seed(seed: Any) -> int:
    """Convert an integral number or a decimal string to a seed. Raise `Error` if it is invalid."""
    if type(seed) is not int:
        is_number = isinstance(seed, numbers.Real) and not isinstance(seed, bool)
        is_decimal = isinstance(seed, str) and seed.isdecimal() and len(seed) < 20
        if (is_number and seed % 1 == 0) or is_decimal:
            seed = int(seed)
    if type(seed) is not int or not 0 <= seed <= MAX_SEED:
        raise Error(f"a seed must be an integer from 0 to 2**63 - 1, not {seed!r}")
    return seed


def convert_numpy_scalars(values: list[Any]) -> list[Any]:
    """Return `values` with each NumPy scalar replaced by the equivalent built-in value."""
    return [value.item() if isinstance(value, _NUMPY_SCALAR_TYPES) else value for value in values]


def get_cell_values(column: pd.Series[Any]) -> list[Any]:
    """Return a column's values as built-in types, with None for each missing value."""
    values = column.tolist()
    if column.dtype == object:
        values = convert_numpy_scalars(values)
    elif column.dtype in (np.float32, np.float16):  # 0.1, not 0.10000000149011612
        values = [float(str(value)) for value in column.to_numpy()]
    for row_index in np.flatnonzero(column.isna().to_numpy()):
        values[row_index] = None
    return values


def strip_status_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Check the frame's columns, and drop those that `status` or a CSV round trip added."""
    if not isinstance(frame, pd.DataFrame):
        raise Error(f"an experiment is a DataFrame, not {type(frame).__name__}")
    for column in ("name", "seed", "command"):
        if column not in frame.columns:
            raise Error(f"an experiment needs name, seed and command; this one has no {column}")
    if frame.columns.has_duplicates:
        raise Error(f"the column {frame.columns[frame.columns.duplicated()][0]!r} occurs twice")
    check_run_count(len(frame))
    added_columns = ["run", "Unnamed: 0"]
    if {"state", "reason", "attempt"} <= set(frame.columns):
        added_columns += STATUS_COLUMNS
    if dropped_columns := [column for column in added_columns if column in frame.columns]:
        return frame.drop(columns=dropped_columns)
    return frame.copy(deep=False)  # far faster than an empty `drop`


def get_run_ids(frame: pd.DataFrame) -> list[str]:
    """Return each row's run id, computed from its name and seed. The index is ignored."""
    return list(map(format_run_id, *_read_names_and_seeds(frame), strict=True))


def read_rows(frame: pd.DataFrame) -> list[Row]:
    """Validate an experiment and return its rows. An `Error` names the first invalid row."""
    frame = strip_status_columns(frame)
    names, seeds = _read_names_and_seeds(frame)
    run_ids = list(map(format_run_id, names, seeds, strict=True))
    parameter_columns = [
        column
        for column in frame.columns
        if column not in SETTING_COLUMNS and column not in DEFINITION_COLUMNS
    ]
    parameter_names = list(map(str, parameter_columns))
    for parameter_name in parameter_names:
        check_parameter(parameter_name)

    columns = [frame[column] for column in parameter_columns]
    upcast_names = {str(column.name) for column in columns if is_upcast_column(column)}
    has_objects = any(column.dtype.kind == "O" and column.dtype != "str" for column in columns)
    rows, reader = [], ParameterReader(parameter_names, upcast_names)
    previous_condition: object = None
    get_fingerprinter = functools.cache(lambda: Fingerprinter())  # its import is slow
    command_cache: dict[str | int, tuple[str, set[str], set[str], Fingerprint | None]] = {}
    for run_id, name, seed, command, as_typed, after, settings, *cells in zip(
        run_ids,
        names,
        seeds,
        get_cell_values(frame["command"]),
        _read_optional_column(frame, "as_typed"),
        _read_optional_column(frame, "after"),
        _read_setting_columns(frame, run_ids),
        *map(get_cell_values, columns),
        strict=True,
    ):
        function = command if callable(command) else None
        cache_key = command if isinstance(command, str) else id(command)
        if cache_key not in command_cache:
            fingerprint = (
                None if function is None else get_fingerprinter().compute_fingerprint(function)
            )
            command_cache[cache_key] = *_read_command(run_id, command, fingerprint), fingerprint
        command_text, referenced_names, referenced_settings, fingerprint = command_cache[cache_key]
        condition = (name, cache_key, as_typed, settings, cells)
        if has_objects or condition != previous_condition:  # otherwise only the seed differs
            previous_condition = condition
            try:
                parameters = reader.read_parameters(
                    cells, as_typed or "", function is not None, referenced_names
                )
            except Error as error:
                raise Error(f"{run_id}: {error}") from None
            if referenced_settings:  # a setting that the command reads, such as $ppn, is an input
                parameters.values.update(
                    pair for pair in settings if pair[0] in referenced_settings
                )
        terms = "" if after is None else _format_after_terms(after)
        row = Row(
            run_id, name, seed, command_text, function, parameters.values, parameters.objects,
            parameters.as_typed, terms, settings, fingerprint, parameters.inferred_names,
            parameters.format1_labels,
        )  # fmt: skip
        rows.append(row)
    return rows


def is_upcast_column(column: pd.Series[Any]) -> bool:
    """Return whether it looks like integers that became floats because of a missing value."""
    if column.dtype != np.float64:
        return False
    values = column.to_numpy()
    is_missing = np.isnan(values)
    return bool(is_missing.any() and (is_missing | (values == np.trunc(values))).all())


def find_referenced_names(command: str | Callable[..., Any]) -> set[str]:
    """Return the variables that shell text reads, or the parameters that a function takes."""
    if isinstance(command, str):
        return find_variable_names(command)
    return set(inspect.signature(command).parameters)


def _read_names_and_seeds(frame: pd.DataFrame) -> tuple[list[str], list[int]]:
    names = [
        name if type(name) is str else _format_name(name) for name in get_cell_values(frame["name"])
    ]
    seeds = get_cell_values(frame["seed"])
    valid_names = set()
    for row_index, name in enumerate(names):
        try:
            if name not in valid_names:
                check_name(name)
                valid_names.add(name)
            seeds[row_index] = parse_seed(seeds[row_index])
        except Error as error:
            raise Error(f"row {frame.index[row_index]}: {error}") from None
    return names, seeds


def _format_name(value: Any) -> str:
    return "" if value is None else format_value(value)


def _read_optional_column(frame: pd.DataFrame, column: str) -> list[Any]:
    return get_cell_values(frame[column]) if column in frame.columns else [None] * len(frame)


def _read_setting_columns(frame: pd.DataFrame, run_ids: list[str]) -> list[SettingPairs]:
    """Return each row's settings. Each distinct combination of values is parsed once."""
    keys = [key for key in frame.columns if key in SETTING_COLUMNS]
    hashable_columns = [
        [tuple(value) if type(value) is list else value for value in get_cell_values(frame[key])]
        for key in keys
    ]
    cache: dict[tuple[Any, ...], SettingPairs] = {}
    row_settings = []
    for run_id, *values in zip(run_ids, *hashable_columns, strict=True):
        cache_key = tuple(values)
        try:
            if cache_key not in cache:
                cache[cache_key] = tuple(
                    (key, parse_setting(key, value))
                    for key, value in zip(keys, values, strict=True)
                    if value not in (None, "")
                )
        except (Error, TypeError) as error:
            raise Error(f"{run_id}: {error}") from None
        row_settings.append(cache[cache_key])
    return row_settings


def _read_command(
    run_id: str, command: Any, fingerprint: Fingerprint | None
) -> tuple[str, set[str], set[str]]:
    """Return the command as the ledger stores it, the names that it reads, and their settings."""
    if fingerprint:
        text = describe_function(command, fingerprint.digest)
        return text, find_referenced_names(command), select_function_settings(command)
    if not isinstance(command, str) or not command.strip() or INVALID_TEXT_PATTERN.search(command):
        raise Error(f"{run_id}: command must be shell text or a function, not {command!r}")
    referenced_names = find_referenced_names(command)
    return command, referenced_names, referenced_names & SETTING_COLUMNS.keys()


def _format_after_terms(after: Any) -> str:
    if isinstance(after, list | tuple | set | np.ndarray | pd.Index):
        return " ".join(sorted(map(str, after)))
    return " ".join(format_value(after).split())
