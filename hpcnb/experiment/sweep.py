"""Experiments as Cartesian products of axes."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from hpcnb.errors import Error
from hpcnb.experiment.conditions import (
    Axis,
    AxisValue,
    build_frame,
    count_conditions,
    create_axis_value,
    expand_name,
    find_axes_in_name,
    is_sequence,
    iter_conditions,
    iter_items,
)
from hpcnb.experiment.frame import find_referenced_names, parse_seed
from hpcnb.experiment.labels import format_label, is_primitive
from hpcnb.experiment.row_checks import accepts_any_keyword, describe_untaken_parameter
from hpcnb.experiment.setting_names import (
    check_function_setting,
    check_read_setting,
    check_unread_parameter,
)
from hpcnb.experiment.setting_parsers import SETTING_COLUMNS, parse_setting
from hpcnb.experiment.shell import find_variable_names
from hpcnb.experiment.values import (
    MIN_SHARED_BYTES,
    check_parameter,
    check_run_count,
    format_path_component,
    is_immutable,
)
lazy from hpcnb.experiment.introspection.object_parts import split_value

type Command = str | Callable[..., Any]

# A sequence is one value of these, not an axis.
_LIST_VALUED_SETTINGS = ("setup", "inputs", "source_files")


def sweep(name: str, command: Command, seeds: int | Iterable[int], **axes: Any) -> pd.DataFrame:
    """Return an experiment with one run for each seed and each combination of the axes' values.

    `command` is shell text, which reads `$seed` and each axis as variables, or a Python function,
    which takes them as arguments. `seeds` is a sequence such as `range(1, 31)`, or one seed.
    An axis that `name` does not reference as `$axis` is appended to it. A setting with a single
    value, such as `walltime=4`, applies to every run. `after` can reference axes too.

        sweep("mut_$rate", "./evolve --seed $seed --rate $rate", range(1, 31), rate=[0.01, 0.1])
    """
    if not callable(command) and not (isinstance(command, str) and command.strip()):
        raise Error(f"command must be shell text or a function, not {command!r}")
    for key in axes.keys() & SETTING_COLUMNS.keys():
        if callable(command):
            is_varied = is_sequence(axes[key]) and key not in _LIST_VALUED_SETTINGS
            check_function_setting(key, command, is_varied)
    constants, varied_axes = _split_arguments(axes)
    _check_arguments(command, constants, varied_axes)
    seed_values = [parse_seed(seed) for seed in iter_items(seeds)]
    check_run_count(len(seed_values) * count_conditions(varied_axes.values()))
    conditions = list(
        iter_conditions(name, seed_values, command, varied_axes) if seed_values else ()
    )
    for condition in conditions:
        condition.columns.update(constants)
        if "after" in constants:
            condition.columns["after"] = expand_name(constants["after"], condition.labels)
    frame = build_frame(conditions)
    if frame.index.has_duplicates:
        run_id = frame.index[frame.index.duplicated()][0]
        repeated_keys = (
            key
            for key, axis in varied_axes.items()
            if len({item.label for item in axis}) < len(axis)
        )
        repeated = next((f"a value of {key}" for key in repeated_keys), "a seed or a name")
        raise Error(f"the run {run_id} occurs twice: {repeated} is repeated")
    return frame


def _split_arguments(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Axis]]:
    """Split the keyword arguments of `sweep` into constant columns and axes."""
    constants: dict[str, Any] = {}
    axes: dict[str, Axis] = {}
    copies: dict[int, Any] = {}
    for key, value in arguments.items():
        if key == "after":
            constants[key] = " ".join(str(term) for term in iter_items(value) if term is not None)
        elif key in _LIST_VALUED_SETTINGS or (key in SETTING_COLUMNS and not is_sequence(value)):
            constants[key] = parse_setting(key, value)
        elif key in SETTING_COLUMNS:
            items = (parse_setting(key, item) for item in iter_items(value))
            axes[key] = [AxisValue(format_label(item), item) for item in items]
        else:
            check_parameter(key)
            if not key.isidentifier() or not key.isascii():
                raise Error(f"the axis name {key!r} is not a valid shell variable name")
            axes[key] = [_copy_value(create_axis_value(item), copies) for item in iter_items(value)]
    return constants, axes


def _copy_value(item: AxisValue, copies: dict[int, Any]) -> AxisValue:
    """A later mutation of the user's object must not change the runs.

    `copies` has the large objects that were copied for earlier values, by the original's id.
    """
    if len(item.label) >= MIN_SHARED_BYTES:  # each condition's name would hash it again
        item = item._replace(label=format_path_component(item.label))
    if isinstance(item.value, pd.DataFrame | pd.Series):
        return item._replace(value=item.value.copy(deep=False))  # pandas copies on write
    if not is_primitive(item.value):
        with contextlib.suppress(Exception):  # it can't be pickled either, which `submit` reports
            return item._replace(value=_copy_sharing_large_parts(item.value, copies))
    return item


def _copy_sharing_large_parts(value: Any, copies: dict[int, Any]) -> Any:
    """Values such as dicts of options may all hold one array, which is then copied once."""
    memo: dict[int, Any] = {}
    large_parts = [part for part in split_value(value)[0] if _is_large_array(part)]
    for part in large_parts:
        # A generator may refill one array between its items.
        if id(part) in copies and _have_equal_bytes(part, copies[id(part)]):
            memo[id(part)] = copies[id(part)]
    value_copy = copy.deepcopy(value, memo)
    for part in filter(is_immutable, large_parts):  # reused workers then need not reload it
        if id(part) in memo:
            memo[id(part)].flags.writeable = False
    copies |= {id(part): memo[id(part)] for part in large_parts if id(part) in memo}
    return value_copy


def _is_large_array(value: Any) -> bool:
    is_array = type(value) is np.ndarray and value.dtype.kind in "biufc"
    return is_array and value.nbytes >= MIN_SHARED_BYTES and value.flags.c_contiguous


def _have_equal_bytes(array: np.ndarray, other: np.ndarray) -> bool:
    has_equal_layout = (array.dtype, array.shape) == (other.dtype, other.shape)
    return has_equal_layout and np.array_equal(array.view(np.uint8), other.view(np.uint8))


def _check_arguments(command: Command, constants: dict[str, Any], axes: dict[str, Axis]) -> None:
    """Reject a parameter that was meant as a setting or is unused, and the converse."""
    referenced_names = find_referenced_names(command)
    for key in [*axes, *(constants if callable(command) else ())]:
        if key in referenced_names:
            check_read_setting(key, command)
    used_names = find_axes_in_name(constants.get("after", ""), axes, "after")
    for key in ("setup", "source_files", "expect_file"):
        used_names |= find_variable_names(constants.get(key, ""))
    is_permissive = callable(command) and accepts_any_keyword(command)
    for key in axes.keys() - referenced_names - used_names - SETTING_COLUMNS.keys():
        check_unread_parameter(key, may_be_label=is_permissive)
        if callable(command) and not is_permissive:
            unfilled_names = sorted(referenced_names - {*axes, "seed", "name"})
            raise Error(describe_untaken_parameter(command, key, unfilled_names))
