"""What is rejected in rows that are about to be submitted, but not in those that are only read."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from hpcnb.errors import Error, format_suggestion
from hpcnb.experiment.frame import Row, find_referenced_names
from hpcnb.experiment.labels import has_command_text
from hpcnb.experiment.setting_names import check_unread_parameter
from hpcnb.experiment.setting_parsers import SETTING_COLUMNS
from hpcnb.experiment.values import MAX_VARIABLE_BYTES, PARENTS_ARGUMENT

_MAX_TOTAL_BYTES = 800_000  # macOS limits the environment and the arguments to 1 MB
_MAX_UNCOUNTED_LENGTH = 50


def check_distinct_runs(rows: list[Row]) -> None:
    """Raise `Error` if two rows would use the same run directory."""
    directory_names = set()
    for row in rows:
        directory_name = row.run.casefold() if sys.platform == "darwin" else row.run
        if directory_name in directory_names:
            raise Error(f"the run {row.run} occurs twice; each row needs a distinct name or seed")
        directory_names.add(directory_name)


def check_submitted_rows(rows: list[Row]) -> None:
    check_distinct_runs(rows)
    checked_keys: set[object] = set()
    for row in rows:
        try:
            if (key := (row.command, *row.parameters)) not in checked_keys:
                checked_keys.add(key)
                unread_names = row.parameters.keys() - SETTING_COLUMNS.keys()
                for name in unread_names - find_referenced_names(row.function or row.command):
                    check_unread_parameter(name, may_be_label=True)
            if row.function is None:
                _check_variables(row)
        except Error as error:
            raise Error(f"{row.run}: {error}") from None
    _check_distinct_calls([row for row in rows if row.function is not None])


def _check_variables(row: Row) -> None:
    total_size = 0
    for name, value in row.parameters.items():
        if type(value) is str and len(value) > _MAX_UNCOUNTED_LENGTH:
            total_size += (size := len(value.encode()))
            if size > MAX_VARIABLE_BYTES or total_size > _MAX_TOTAL_BYTES:
                raise Error(
                    f"the value of {name} has {size:,} bytes, but a command's variables are "
                    f"limited to {MAX_VARIABLE_BYTES:,} each and {_MAX_TOTAL_BYTES:,} in all; "
                    "put it in a file, and pass the path"
                )
    for name, value in (row.objects or {}).items():
        if name in find_referenced_names(row.command) and not has_command_text(value):
            kind = type(value).__name__
            raise Error(f"the value of {name} is a {kind}, which only a function can receive")


def describe_untaken_parameter(
    function: Callable[..., Any], name: str, unfilled_names: list[str]
) -> str:
    function_name = getattr(function, "__name__", "the function")
    parameters = ", ".join(inspect.signature(function).parameters) or "no arguments"
    return (
        f"{function_name} does not take {name}, so its values would have no effect; "
        f"it takes {parameters}{format_suggestion(name, unfilled_names)}"
    )


def accepts_any_keyword(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _check_distinct_calls(rows: list[Row]) -> None:
    """Reject conditions that make the same call, with a default where they were meant to differ."""
    taken_names_by_command: dict[str, set[str]] = {}
    examples: dict[object, Row] = {}
    for row in {row.name: row for row in rows}.values():
        assert row.function is not None
        if row.command not in taken_names_by_command:
            names = find_referenced_names(row.function)
            has_other_input = names & {"name", PARENTS_ARGUMENT} or accepts_any_keyword(
                row.function
            )
            taken_names_by_command[row.command] = set() if has_other_input else names
        taken_names = taken_names_by_command[row.command]
        if unfilled_names := sorted(taken_names - row.parameters.keys() - {"seed"}):
            arguments = frozenset(item for item in row.parameters.items() if item[0] in taken_names)
            other = examples.setdefault(
                (row.command, row.seed, arguments, row.after, row.settings), row
            )
            for name, value in row.parameters.items():
                if other.parameters.get(name, value) != value:
                    message = describe_untaken_parameter(row.function, name, unfilled_names)
                    raise Error(f"{other.run} and {row.run} would make the same call: {message}")
