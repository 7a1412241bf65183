"""Writing an experiment's DataFrame as a run list."""

import json
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from hpcnb.errors import Error
from hpcnb.experiment.frame import Row, read_rows
from hpcnb.experiment.literals import JSON_LITERAL, format_literals, parse_literals
from hpcnb.experiment.row_checks import check_distinct_runs
from hpcnb.experiment.setting_names import check_unread_parameter, find_intended_setting
from hpcnb.experiment.setting_parsers import SETTING_COLUMNS
from hpcnb.experiment.shell import VARIABLE_PATTERN, find_variable_names
from hpcnb.experiment.shell_lexer import strip_comment
from hpcnb.experiment.values import format_value, parse_number


@dataclass(slots=True)
class _RowGroup:
    """Adjacent rows with consecutive seeds and otherwise equal values: one run line."""

    first_row: Row
    last_seed: int
    pairs: dict[str, str]  # of its `with` line


def write_runlist(experiment: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `experiment` to `path` as a run list, from which `read_runlist` returns the same runs.

    A value that a run list cannot represent, such as a Python function, raises `hpcnb.Error`
    before anything is written.
    """
    Path(path).expanduser().write_text(format_runlist(experiment), encoding="utf-8")


def format_runlist(experiment: pd.DataFrame) -> str:
    """Return the text that `write_runlist` writes."""
    rows = read_rows(experiment)
    check_distinct_runs(rows)
    common_settings = _find_common_settings(rows)
    groups = _group_rows(rows, common_settings)
    lines = [f"set {key} {_format_setting(value)}" for key, value in common_settings]
    lines.append("")
    group_counts = Counter(group.first_row.name for group in groups)
    for group in groups:
        row = group.first_row
        is_range = group.last_seed > row.seed or row.name.isdecimal()  # `1 30` resembles a range
        seeds = f"{row.seed}..{group.last_seed}" if is_range else str(row.seed)
        lines.append(f"{seeds} {row.name} {row.command}")
        if group.pairs:
            target = row.name if group_counts[row.name] == 1 else f"{row.name}[{seeds}]"
            lines.append(f"with {target} {format_literals(group.pairs)}")
    return "\n".join(lines) + "\n"


def _find_common_settings(rows: list[Row]) -> list[tuple[str, Any]]:
    if not rows:
        return []
    distinct_settings = {row.settings for row in rows}
    return [
        pair for pair in rows[0].settings if all(pair in settings for settings in distinct_settings)
    ]


def _group_rows(rows: list[Row], common_settings: list[tuple[str, Any]]) -> list[_RowGroup]:
    groups: list[_RowGroup] = []
    for row in rows:
        pairs = _format_pairs(row, common_settings)
        if groups and _continues_group(groups[-1], row, pairs):
            groups[-1].last_seed = row.seed
        else:
            _check_representable(row)
            groups.append(_RowGroup(row, row.seed, pairs))
    return groups


def _format_pairs(row: Row, common_settings: list[tuple[str, Any]]) -> dict[str, str]:
    values, other_literals = row.parameters | dict(row.settings), {}
    pairs = {
        pair[0]: _format_literal(pair[1]) for pair in values.items() if pair not in common_settings
    }
    for key, literal in parse_literals(row.as_typed).items():
        if key in pairs and parse_number(literal) is not None:
            pairs[key] = literal
        else:
            other_literals[key] = literal
    texts = {"as_typed": format_literals(other_literals), "after": row.after}
    return pairs | {key: _format_literal(text) for key, text in texts.items() if text}


def _continues_group(group: _RowGroup, row: Row, pairs: dict[str, str]) -> bool:
    return (
        row.seed == group.last_seed + 1
        and row.name == group.first_row.name
        and row.command == group.first_row.command
        and pairs == group.pairs
    )


def _check_representable(row: Row) -> None:
    literals = parse_literals(row.as_typed)
    if row.function or any(literals.get(key) != JSON_LITERAL for key in row.objects or ()):
        unsupported = "a Python function or object"
    elif not row.command.replace("\t", " ").isprintable():
        unsupported = "a multi-line command"
    elif strip_comment(row.command).strip() != row.command.strip():
        unsupported = "a command that contains a comment"
    elif VARIABLE_PATTERN.search(row.name) or row.name[0] == "#" or re.search("['\"]", row.name):
        unsupported = "a name that contains $, # or quotes"
    elif not all(re.fullmatch(r"[\w.-]+", key) for key in row.parameters):
        unsupported = "a parameter whose name is not one word"
    else:
        for key in row.parameters.keys() - SETTING_COLUMNS.keys():
            if find_intended_setting(key) and key not in find_variable_names(row.command):
                check_unread_parameter(key)  # as reading its `with` line would
        return
    raise Error(f"{row.run}: a run list cannot represent {unsupported}")


def _format_setting(value: Any) -> str:
    text = str(int(value)) if isinstance(value, bool) else format_value(value)
    return text if re.fullmatch(r"[\w@+.:,/=~-]+", text) else _format_literal(text)


def _format_literal(value: Any) -> str:
    if type(value) is str:
        return json.dumps(value, ensure_ascii=not value.isprintable())
    return str(value)
