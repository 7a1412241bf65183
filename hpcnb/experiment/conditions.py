"""Expanding axes into named conditions, and conditions into a frame: for sweeps and run lists."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hpcnb.errors import Error, format_suggestion
from hpcnb.experiment.frame import convert_numpy_scalars
from hpcnb.experiment.labels import format_label
from hpcnb.experiment.literals import NULL_LITERALS, format_literals, format_variables
from hpcnb.experiment.shell import VARIABLE_PATTERN, substitute_variables
from hpcnb.experiment.values import (
    MAX_EXACT_INTEGER,
    MAX_RUN_COUNT,
    MIN_SHARED_BYTES,
    check_name,
    check_run_count,
    format_path_component,
    format_run_id,
    is_integral_float,
    parse_number,
    shorten_name,
)


class AxisValue(NamedTuple):
    label: str  # its text in names
    value: Any
    literal: str = ""  # for `as_typed`, if a column could lose its type or its spelling

    @property
    def text(self) -> str:
        """What a command receives."""
        return self.literal.partition("/")[0] or self.label


type Axis = Sequence[AxisValue]


class Condition(NamedTuple):
    """Runs that differ only in their seed."""

    name: str
    seeds: Sequence[int]
    columns: dict[str, Any]
    literals: dict[str, str]
    labels: dict[str, str]  # of its axes

    def set_value(self, key: str, item: AxisValue) -> None:
        self.columns[key] = item.value
        if item.literal:
            self.literals[key] = item.literal
        else:
            self.literals.pop(key, None)


def create_axis_value(item: Any) -> AxisValue:
    """Return a Python or NumPy value as a built-in one, with its literal."""
    if type(item) is int and abs(item) < MAX_EXACT_INTEGER:
        return AxisValue(text := str(item), item, text)
    [value], literal = convert_numpy_scalars([item]), ""
    label = format_label(value)
    if label in NULL_LITERALS and type(value) in (NoneType, float):
        literal = label
    elif isinstance(item, np.float32 | np.float16) and float(str(item)) != value:
        literal = f"{item!s}/{item.dtype}"
    elif is_integral_float(value) or (type(value) is int and abs(value) < MAX_EXACT_INTEGER):
        literal = repr(value)
    return AxisValue(label, value, literal)


def parse_axis_value(text: str) -> AxisValue:
    """Return a run list's unquoted text as a number with its spelling, or else as a string."""
    if (number := parse_number(text)) is None:
        return AxisValue(text, text)
    return AxisValue(
        text, number, create_axis_value(number).literal if text == str(number) else text
    )


def is_sequence(value: Any) -> bool:
    is_scalar = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_scalar


def iter_items(values: Any) -> Iterator[Any]:
    """Return the items of a sequence, or a single value as the only item."""
    if isinstance(values, pd.Series | pd.Index) and values.dtype.kind == "f":
        values = values.to_numpy()  # its own iterator widens float32
    if not is_sequence(values):
        return iter([values[()] if isinstance(values, np.ndarray) else values])
    if isinstance(values, range):  # `len` raises for a very long one
        check_run_count((values[-1] - values[0]) // values.step + 1 if values else 0)
    elif isinstance(values, Sized):
        check_run_count(len(values))
    # An iterator can be infinite. One excess item makes the caller's run count check fail.
    return itertools.islice(values, MAX_RUN_COUNT + 1)


def expand_name(template: str, labels: Mapping[str, str]) -> str:
    """Substitute each `$axis` in a name template. Other variables are left unchanged."""

    def substitute_axis(match: re.Match[str]) -> str:
        variable = match[1] or match[2]
        # In `$rate_$size` the axis is `rate`, although bash would read `rate_`.
        axis = variable if variable in labels else variable.rstrip("_")
        if axis not in labels:
            return match[0]
        return format_path_component(labels[axis]) + variable[len(axis) :]

    return VARIABLE_PATTERN.sub(substitute_axis, template)


def find_axes_in_name(
    template: str, axes: Mapping[str, Axis], subject: str = "the name"
) -> set[str]:
    """Return the axes that a name template references. Any other variable raises `Error`."""
    referenced_axes = set()
    for braced_name, bare_name in VARIABLE_PATTERN.findall(template):
        variable = braced_name or bare_name
        axis = variable if variable in axes else variable.rstrip("_")
        if axis not in axes:
            hint = "it is not an axis"
            if axis == "seed":
                hint = "the seed is appended to every name, and NAME[seed] selects it in `after`"
            elif variable.startswith(tuple(axes)):
                prefix = max(filter(variable.startswith, axes), key=len)
                braced = f"${{{prefix}}}{variable.removeprefix(prefix)}"
                hint += f"; delimit a variable's name with braces, as in {braced}"
            else:
                hint += format_suggestion(axis, axes)
            raise Error(f"{subject} {template!r} references ${variable}, but {hint}")
        referenced_axes.add(axis)
    return referenced_axes


def iter_conditions(
    template: str, seeds: Sequence[int], command: Any, axes: Mapping[str, Axis]
) -> Iterator[Condition]:
    """Yield a condition for each combination in the product of `axes`."""

    def add_braces(match: re.Match[str]) -> str:
        return f"${{{match[2]}}}" if match[2] in axes else match[0]

    referenced_axes = find_axes_in_name(template, axes)
    check_name(VARIABLE_PATTERN.sub("x", template))
    # A suffix must not extend the name of the last variable.
    template = VARIABLE_PATTERN.sub(add_braces, template) + "".join(
        f"_{format_path_component(axis)}-${{{axis}}}"
        for axis in axes
        if axis not in referenced_axes
    )
    for combination in itertools.product(*axes.values()):
        items = list(zip(axes, combination, strict=True))
        labels = {axis: item.label for axis, item in items}
        check_name(name := shorten_name(expand_name(template, labels)))
        columns = {"command": command, **{axis: item.value for axis, item in items}}
        literals = {axis: item.literal for axis, item in items if item.literal}
        yield Condition(name, seeds, columns, literals, labels)


def count_conditions(axes: Iterable[Axis]) -> int:
    """Return the size of the axes' product, or a lower bound of it that exceeds the run limit."""
    condition_count = 1
    for size in sorted(map(len, axes)):
        if (condition_count := condition_count * size) > MAX_RUN_COUNT:
            break
    return condition_count


def build_frame(conditions: Sequence[Condition]) -> pd.DataFrame:
    """Return a frame with one row for each seed of each condition, indexed by run id."""
    values_by_key: dict[str, dict[int, Any]] = {"command": {}}
    for index, condition in enumerate(conditions):
        for key, value in _complete_columns(condition).items():
            values_by_key.setdefault(key, {})[index] = value
    if "as_typed" in values_by_key:
        values_by_key["as_typed"] = values_by_key.pop("as_typed")  # the last column
    indexes = np.arange(len(conditions)).repeat([len(item.seeds) for item in conditions])
    seeds = itertools.chain.from_iterable(condition.seeds for condition in conditions)
    run_ids = [format_run_id(item.name, seed) for item in conditions for seed in item.seeds]
    names = pd.array([condition.name for condition in conditions], dtype=str)
    columns: dict[str, Any] = {"name": names.take(indexes), "seed": np.fromiter(seeds, "int64")}
    for key, values in values_by_key.items():
        column = _build_column(values, len(conditions))
        columns[key] = pd.Series(column.array.take(indexes), dtype=column.dtype, copy=False)
    return pd.DataFrame(columns).set_axis(pd.Index(run_ids, name="run", dtype=str))


def _complete_columns(condition: Condition) -> dict[str, Any]:
    """Add `as_typed`, and substitute parameters so that `data/$sample.csv` names its own file."""
    columns, as_typed = condition.columns, format_literals(condition.literals)
    if as_typed:
        columns["as_typed"] = as_typed
    if "$" in columns.get("source_files", ""):
        texts = format_variables(columns, as_typed)
        columns["source_files"] = substitute_variables(columns["source_files"], texts)
    return columns


def _build_column(value_by_index: dict[int, Any], length: int) -> pd.Series[Any]:
    values = np.full(length, None, dtype=object)
    for index, value in value_by_index.items():
        values[index] = value
    value_types = set(map(type, value_by_index.values()))
    if len(value_by_index) < length:
        value_types.add(NoneType)
    # `concat` never converts an object column to floats.
    has_large_integers = int in value_types and any(
        type(value) is int and abs(value) >= MAX_EXACT_INTEGER for value in value_by_index.values()
    )
    # With pyarrow, a string column would hold a copy for each row.
    has_long_texts = str in value_types and any(
        type(value) is str and len(value) >= MIN_SHARED_BYTES for value in value_by_index.values()
    )
    if has_large_integers or has_long_texts or not value_types <= {int, float, str, bool, NoneType}:
        return pd.Series(values, dtype=object)
    if value_types in ({int, NoneType}, {NoneType}):
        return pd.Series(values, dtype="Int64")
    return pd.Series(values.tolist(), dtype=None if length else object)
