"""The syntax of a run list: parsing its lines into statements."""

import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hpcnb.errors import Error, RunlistError, find_similar_name, format_suggestion
from hpcnb.experiment import runlist_typos
from hpcnb.experiment.conditions import Axis, AxisValue, parse_axis_value
from hpcnb.experiment.placeholders import Evaluator, TemplateLine
from hpcnb.experiment.setting_names import describe_site_setting, find_intended_setting
from hpcnb.experiment.setting_parsers import SETTING_COLUMNS, SITE_SETTINGS, parse_setting
from hpcnb.experiment.settings import RESOURCE_KEYS
from hpcnb.experiment.shell_lexer import strip_comment
from hpcnb.experiment.values import (
    MAX_SEED,
    check_parameter,
    check_run_count,
)

IGNORED_KEYS = ("description", "freq_email", "priority", "beacon_priority", "max_cpus")
SEED_RANGE_PATTERN = re.compile(r"([0-9]{1,19})(?:\.\.([0-9]{1,19}))?")
_EXPECTED_ARGUMENTS = {
    "set": "a key and a value",
    "vary": "a name and its values",
    "after": "a name and its dependencies",
    "with": "a name and KEY=VALUE pairs",
}
_QUOTED_STRING_PATTERN = re.compile(r""""(?:[^"\\]|\\.)*+"|'[^']*+'""")
_FIELD_PATTERN = re.compile(rf"(?:{_QUOTED_STRING_PATTERN.pattern}|\S)++")
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


class RunStatement(NamedTuple):
    """A `SEEDS NAME COMMAND` line. `name` can reference axes."""

    line_number: int
    seeds: range
    name: str
    command: str


class AfterStatement(NamedTuple):
    """An `after TARGET DEPENDENCY...` line."""

    line_number: int
    target: str
    dependencies: list[str]


class WithStatement(NamedTuple):
    """A `with TARGET KEY=VALUE...` line."""

    line_number: int
    target: str
    values: dict[str, AxisValue]


@dataclass
class Statements:
    """All statements of one run list."""

    settings: dict[str, Any] = field(default_factory=dict)
    axes: dict[str, Axis] = field(default_factory=dict)
    axis_line_numbers: dict[str, int] = field(default_factory=dict)
    run_statements: list[RunStatement] = field(default_factory=list)
    after_statements: list[AfterStatement] = field(default_factory=list)
    with_statements: list[WithStatement] = field(default_factory=list)


@contextmanager
def report_errors_at(line_number: int) -> Iterator[None]:
    """Convert any `Error` in the block to a `RunlistError` for `line_number`."""
    try:
        yield
    except Error as error:
        raise RunlistError(str(error), line_number) from None


def warn_at_line(line_number: int, message: str) -> None:
    """Issue a warning about a run list, attributed to the caller of this package."""
    package_prefix = os.path.dirname(__file__) + os.sep
    warnings.warn(f"line {line_number}: {message}", skip_file_prefixes=(package_prefix,))


def parse_statements(text: str, evaluate: Evaluator | None, first_line_number: int) -> Statements:
    """Parse each line of a run list. References between lines are not resolved."""
    statements = Statements()
    lines = re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))
    for line_number, line in enumerate(lines, first_line_number):
        if re.match(r"#(?:SBATCH|PBS) +-", line):
            advice = "use a setting, such as `set walltime 4`, or `directives`"
            warn_at_line(line_number, f"{line.split()[0]} is a comment in a run list; {advice}")
        elif line.strip() and not line.lstrip().startswith("#"):
            with report_errors_at(line_number):
                _add_statement(statements, line_number, TemplateLine(line, evaluate))
    return statements


def _add_statement(statements: Statements, line_number: int, line: TemplateLine) -> None:
    first_field, *remainder = line.text.split(None, 1)
    keyword = first_field.lower()
    if keyword not in _EXPECTED_ARGUMENTS:
        statements.run_statements.append(_parse_run_statement(line_number, line))
        return
    argument_text = "".join(remainder)
    field_matches = _find_fields(argument_text)
    fields = [match[0] for match in field_matches]
    _reject_control_characters(" ".join(fields))
    if keyword in ("set", "vary") and "".join(fields[:1]).lower() not in IGNORED_KEYS:
        runlist_typos.check_equals_sign(keyword, fields)
    if keyword != "set" or "".join(fields[:1]).lower() in SETTING_COLUMNS.keys() - {"setup"}:
        runlist_typos.check_quotes(fields)
    if len(fields) < 2:
        statement, expected = " ".join([keyword, *fields]), _EXPECTED_ARGUMENTS[keyword]
        raise Error(f"`{statement}` has no value: {keyword} takes {expected}")
    name, *arguments = fields
    if keyword == "set":
        value = argument_text[field_matches[1].start() : field_matches[-1].end()]
        _add_setting(statements, line_number, name.lower(), line.expand_field(_strip_quotes(value)))
    elif keyword == "vary":
        _check_axis_name(statements, name)
        statements.axes[name] = _parse_axis(name, arguments, line)
        statements.axis_line_numbers[name] = line_number
    elif keyword == "after":
        target, *dependencies = map(line.expand_field, fields)
        statements.after_statements.append(AfterStatement(line_number, target, dependencies))
    else:
        values = dict(_parse_assignment(argument, line) for argument in arguments)
        target = line.expand_field(name)
        statements.with_statements.append(WithStatement(line_number, target, values))


def _find_fields(text: str) -> list[re.Match[str]]:
    """Match the fields before a comment. An unpaired quote is an ordinary character."""
    matches = []
    for match in _FIELD_PATTERN.finditer(text):
        if match[0].startswith("#"):
            break
        matches.append(match)
    return matches


def _strip_quotes(text: str) -> str:
    """Unquote a field. In double quotes, JSON escapes are decoded if all of them are valid."""
    if not _QUOTED_STRING_PATTERN.fullmatch(text):
        return text
    try:
        return str(json.loads(text, strict=False)) if text[0] == '"' else text[1:-1]
    except ValueError:
        return text[1:-1]


def _reject_control_characters(text: str) -> None:
    if match := _CONTROL_CHARACTER_PATTERN.search(text):
        raise Error(f"unexpected control character {match[0]!r}; delete it")


def _add_setting(statements: Statements, line_number: int, key: str, value: str) -> None:
    if key in SETTING_COLUMNS:
        statements.settings[key] = parse_setting(key, value)
    elif key in SITE_SETTINGS:
        raise Error(describe_site_setting(key))
    elif key not in IGNORED_KEYS:
        if intended_key := find_intended_setting(key, cutoff=0.75):
            raise Error(f"unknown setting {key!r}; did you mean {intended_key!r}?")
        intended_key = find_similar_name(key, [*SETTING_COLUMNS, *IGNORED_KEYS], cutoff=0.7)
        advice = f"did you mean {intended_key!r}?" if intended_key else "a parameter needs `vary`"
        warn_at_line(line_number, f"unknown setting {key!r} is ignored; {advice}")


def _check_axis_name(statements: Statements, name: str) -> None:
    if not (name.isidentifier() and name.isascii()):
        raise Error(f"{name!r} can't be varied: it is not a valid shell variable name")
    check_parameter(name)
    if name in statements.axes:
        raise Error(f"{name} is already varied on line {statements.axis_line_numbers[name]}")


def _parse_axis(name: str, arguments: list[str], line: TemplateLine) -> Axis:
    if name not in SETTING_COLUMNS or name in RESOURCE_KEYS:
        runlist_typos.check_axis_fields(name, arguments)
    items: list[AxisValue] = []
    has_text = False  # a field that is quoted or is not a number
    for argument in arguments:
        if (sequence := line.expand_sequence(argument)) is not None:
            items += sequence
        else:
            text = line.expand_field(_strip_quotes(argument))
            items.append(parse_axis_value(text) if text == argument else AxisValue(text, text))
            has_text |= type(items[-1].value) is str
    if len({item.label for item in items}) < len(items):
        raise Error(f"a value of {name} occurs twice")
    if name in SETTING_COLUMNS:
        return [AxisValue(item.label, parse_setting(name, item.label)) for item in items]
    if has_text or len({item.value for item in items}) < len(items):
        return [AxisValue(item.label, item.label) for item in items]  # 3.1 and 3.10 are versions
    return items


def _parse_assignment(argument: str, line: TemplateLine) -> tuple[str, AxisValue]:
    key, _, literal = argument.partition("=")
    if not (key and literal):
        raise Error(f"with takes pairs such as rate=0.1, with no spaces around =, not {argument!r}")
    placeholder = line.expand_value(literal)
    text = placeholder.label if placeholder else line.expand_field(_strip_quotes(literal))
    if key in SETTING_COLUMNS:
        return key, AxisValue(text, parse_setting(key, text))
    if key in ("after", "as_typed"):
        return key, AxisValue(text, text)
    check_parameter(key)
    if literal in ("True", "False"):
        return key, AxisValue(text, literal == "True")
    return key, placeholder or (
        parse_axis_value(text) if text == literal else AxisValue(text, text)
    )


def _parse_run_statement(line_number: int, line: TemplateLine) -> RunStatement:
    seed_field, *remainder = line.text.split(None, 2)
    _reject_control_characters(seed_field)
    runlist_typos.check_seed_field(line.text)
    seeds = _parse_seed_range(line.expand_field(seed_field))
    has_command = len(remainder) == 2 and not remainder[0].startswith("#")
    command = strip_comment(remainder[1]) if has_command else ""
    if not command.strip():
        raise Error("a run needs seeds, a name and a command; this one has no command")
    _reject_control_characters(command)
    name = line.expand_field(remainder[0])
    runlist_typos.check_run_name(name, command)
    return RunStatement(line_number, seeds, name, line.expand_command(command))


def _parse_seed_range(text: str) -> range:
    match = SEED_RANGE_PATTERN.fullmatch(text)
    if not match:
        expected = "set, vary, after, with, or seeds such as 1..30"
        suggestion = format_suggestion(text.lower(), _EXPECTED_ARGUMENTS)
        raise Error(f"expected {expected}, not {text[:40]!r}{suggestion}")
    first_seed, last_seed = int(match[1]), int(match[2] or match[1])
    if last_seed < first_seed:
        raise Error(f"the seeds {text} run backwards; write {last_seed}..{first_seed}")
    check_run_count(last_seed - first_seed + 1)
    if last_seed > MAX_SEED:
        raise Error(f"the seed {last_seed} exceeds the maximum, 2**63 - 1")
    return range(first_seed, last_seed + 1)
