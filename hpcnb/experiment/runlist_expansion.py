"""The semantics of a run list: expanding its statements into one row for each run."""

import os
import re

import pandas as pd

from hpcnb.errors import Error, RunlistError, find_similar_name
from hpcnb.experiment.conditions import (
    Axis,
    Condition,
    build_frame,
    count_conditions,
    expand_name,
    find_axes_in_name,
    iter_conditions,
)
from hpcnb.experiment.dependencies import DependencyError, build_graph
from hpcnb.experiment.literals import parse_literals
from hpcnb.experiment.runlist_dependencies import NameIndex, TermBuilder
from hpcnb.experiment.runlist_parser import (
    SEED_RANGE_PATTERN,
    RunStatement,
    Statements,
    WithStatement,
    report_errors_at,
    warn_at_line,
)
from hpcnb.experiment.setting_names import check_read_setting, check_unread_parameter
from hpcnb.experiment.setting_parsers import SETTING_COLUMNS
from hpcnb.experiment.settings import get_default_dest_dir
from hpcnb.experiment.shell import find_variable_names, is_plain_command
from hpcnb.experiment.values import DEFINITION_COLUMNS, check_run_count, format_run_id

COMMAND_LINES_ATTRIBUTE = "line_by_command"
_MAX_LOCATED_COMMANDS = 200  # pandas copies `attrs` in every operation


def expand_statements(statements: Statements) -> pd.DataFrame:
    """Build the experiment that `statements` describe. Raises `RunlistError`."""
    conditions: list[Condition] = []
    origins: list[RunStatement] = []
    for statement, axes in zip(statements.run_statements, _select_axes(statements), strict=True):
        with report_errors_at(statement.line_number):
            conditions += iter_conditions(statement.name, statement.seeds, statement.command, axes)
        origins += [statement] * (len(conditions) - len(origins))
    name_index = NameIndex(conditions, [statement.name for statement in origins])
    term_builder = TermBuilder(name_index)
    for after_statement in statements.after_statements:
        with report_errors_at(after_statement.line_number):
            term_builder.add_statement(after_statement)
    term_builder.fill_columns()
    setup_names = find_variable_names(statements.settings.get("setup", ""))
    for with_statement in statements.with_statements:
        with report_errors_at(with_statement.line_number):
            for condition in _apply_with_statement(with_statement, name_index, setup_names):
                if "after" in with_statement.values and term_builder.line_numbers:
                    term_builder.line_numbers[condition.name] = with_statement.line_number
    settings = {"dest_dir": get_default_dest_dir(), **statements.settings}
    for condition in conditions:
        for key, value in settings.items():
            condition.columns.setdefault(key, value)
    frame = build_frame(conditions)
    if frame.index.has_duplicates:
        _reject_duplicate_run(conditions, origins)
    if term_builder.line_numbers:
        _check_dependencies(frame, term_builder.line_numbers)
    if line_numbers := _locate_unchecked_commands(statements):
        frame.attrs[COMMAND_LINES_ATTRIBUTE] = line_numbers
    return frame


def _list_known_names(statements: Statements) -> set[str]:
    known_names = {"seed", "name", *statements.axes, *SETTING_COLUMNS, *os.environ}
    return known_names.union(*(statement.values for statement in statements.with_statements))


def _locate_unchecked_commands(statements: Statements) -> dict[str, int]:
    """Only `submit` can reject these, since it has their final columns and `setup`."""
    known_names = _list_known_names(statements)
    line_numbers: dict[str, int] = {}
    for line_number, _, _, command in statements.run_statements:
        if len(line_numbers) < _MAX_LOCATED_COMMANDS:
            if not is_plain_command(command) or find_variable_names(command) - known_names:
                line_numbers.setdefault(command, line_number)
    return line_numbers


def _check_unused_axes(statements: Statements, unused_names: list[str]) -> None:
    """Reject a variable that is a misspelling of an axis that no run references."""
    known_names, setup = _list_known_names(statements), statements.settings.get("setup", "")
    for line_number, _, _, command in statements.run_statements:
        for name in sorted(find_variable_names(command) - known_names):
            if re.search(rf"(?<![\w${{]){name}\b", f"{setup}\n{command}"):
                continue  # it may be assigned
            if name.rstrip("_") in unused_names:
                intended = f"${{{name.rstrip('_')}}}_"
            elif axis := find_similar_name(name, unused_names, cutoff=0.7):
                intended = f"${axis}"
            else:
                continue
            raise RunlistError(f"${name} is not an axis; did you mean {intended}?", line_number)
    for name in unused_names:
        message = f"no run references ${name}, so it is not varied"
        warn_at_line(statements.axis_line_numbers[name], message)


def _select_axes(statements: Statements) -> list[dict[str, Axis]]:
    """Return the axes that each run statement references, and check the total run count."""
    run_count = 0
    selections = []
    used_names = set()
    for statement in statements.run_statements:
        with report_errors_at(statement.line_number):
            referenced_names = find_axes_in_name(statement.name, statements.axes)
            read_names = find_variable_names(statement.command) if statements.axes else set()
            referenced_names |= read_names & statements.axes.keys()
            ordered_names = sorted(referenced_names, key=statements.axis_line_numbers.__getitem__)
            axes = {name: statements.axes[name] for name in ordered_names}
            run_count += len(statement.seeds) * count_conditions(axes.values())
            check_run_count(run_count)
        for name in ordered_names:
            with report_errors_at(statements.axis_line_numbers[name]):
                if name in read_names:
                    check_read_setting(name, statement.command)
                elif name not in SETTING_COLUMNS and name not in used_names:
                    check_unread_parameter(name, may_be_label=True)
        selections.append(axes)
        used_names |= referenced_names
    unused_names = [name for name in statements.axes if name not in used_names]
    if unused_names and statements.run_statements:
        _check_unused_axes(statements, unused_names)
    return selections


def _apply_with_statement(
    statement: WithStatement, name_index: NameIndex, setup_names: set[str]
) -> list[Condition]:
    name, seeds = _parse_target(statement.target)
    conditions = [name_index.conditions[index] for index in name_index.find_indexes(name)]
    if seeds is not None:
        conditions = [condition for condition in conditions if condition.seeds == seeds]
    if not conditions:
        raise Error(f"no run line of {name} has exactly the seeds in {statement.target}")
    commands = {condition.columns["command"] for condition in conditions}
    read_names = setup_names.union(*map(find_variable_names, commands))
    for key, item in statement.values.items():
        if not (key in read_names or key in SETTING_COLUMNS or key in DEFINITION_COLUMNS):
            check_unread_parameter(key)
        for condition in conditions:
            if key == "as_typed":
                condition.literals.update(parse_literals(item.value))
            elif key == "after":
                condition.columns[key] = expand_name(item.value, condition.labels)
            else:
                condition.set_value(key, item)
    return conditions


def _parse_target(target: str) -> tuple[str, range | None]:
    """Split `NAME` or `NAME[SEEDS]` into the name and the seeds."""
    if match := re.fullmatch(rf"(.+)\[{SEED_RANGE_PATTERN.pattern}\]", target):
        name, first_seed, last_seed = match.groups()
        return name, range(int(first_seed), int(last_seed or first_seed) + 1)
    return target, None


def _reject_duplicate_run(conditions: list[Condition], origins: list[RunStatement]) -> None:
    line_numbers: dict[str, int] = {}
    for condition, statement in zip(conditions, origins, strict=True):
        for seed in condition.seeds:
            run_id = format_run_id(condition.name, seed)
            if run_id in line_numbers:
                raise RunlistError(
                    f"the run {run_id} is already on line {line_numbers[run_id]}; "
                    "change its name or seed",
                    statement.line_number,
                )
            line_numbers[run_id] = statement.line_number


def _check_dependencies(frame: pd.DataFrame, after_line_numbers: dict[str, int]) -> None:
    names = frame["name"].tolist()
    after_terms = frame["after"].fillna("").tolist()
    try:
        build_graph(frame.index.tolist(), names, frame["seed"].tolist(), after_terms)
    except DependencyError as error:
        raise RunlistError(str(error), after_line_numbers[names[error.run_index]]) from None
