"""Detecting a condition that repeats another but for a rounding error, as 0.1 * 3 does 0.3."""

from collections.abc import Iterable
from typing import Any

from hpcnb.errors import Error
from hpcnb.experiment.literals import RunValues, format_variables
from hpcnb.experiment.values import MAX_NAME_BYTES, format_path_component, format_value

_MAX_ZERO_ERROR = 1e-14
_MIN_INEXACT_LENGTH = 15  # of the text of a float that has a rounding error


def _round_value(value: Any, text: str) -> Any:
    """Remove what looks like the accumulated error of arithmetic on short decimals."""
    if type(value) is not float:
        return value
    if len(text) >= _MIN_INEXACT_LENGTH:
        if abs(value) < _MAX_ZERO_ERROR:
            return 0
        if f"{value:.10g}" == f"{value:.13g}":
            return float(f"{value:.10g}")
    return float(text)  # a float32's text is shorter than its value's


def _build_condition_key(run: RunValues) -> object:
    """Return the run's name and parameters as they would be with rounded values."""
    texts, name, rounded_values = format_variables(run.parameters, run.as_typed), run.name, {}
    for key, value in run.parameters.items():
        rounded_values[key] = rounded_value = _round_value(value, texts[key])
        if rounded_value != value:
            name = name.replace(format_path_component(str(value)), format_value(rounded_value))
    if len(run.name.encode()) > MAX_NAME_BYTES - 50:  # it, or the other, may end in a digest
        name = name[:40]
    return name, frozenset(rounded_values.items())


def _has_long_float(run: RunValues) -> bool:
    return any(
        type(value) is float and len(str(value)) >= _MIN_INEXACT_LENGTH
        for value in run.parameters.values()
    )


def check_rounding_errors(new_runs: Iterable[RunValues], stored_runs: Iterable[RunValues]) -> None:
    """Raise `Error` if a new name differs from another only in the last digits of a parameter."""
    new_by_name = {run.name: run for run in new_runs if run.parameters}
    stored_by_name = {run.name: run for run in stored_runs} if new_by_name else {}
    runs = (stored_by_name | new_by_name).values()
    if new_by_name.keys() <= stored_by_name.keys() or not any(map(_has_long_float, runs)):
        return
    examples: dict[object, RunValues] = {}
    for run in runs:
        other = examples.setdefault(_build_condition_key(run), run)
        for name, value in () if run.name in stored_by_name else run.parameters.items():
            if value != (other_value := other.parameters[name]):
                advice = "round the values, as in np.round(values, 12)"
                if other.name in stored_by_name and len(str(value)) < len(str(other_value)):
                    advice = f"use rename_runs to give {other.name} the rounded value"
                raise Error(
                    f"{run.name} would repeat {other.name}, as {name} is {value!r} in one and "
                    f"{other_value!r} in the other; {advice}"
                )
