"""Parsers for Avida's progress lines and table headers."""

import re
from typing import NamedTuple

_PROGRESS_LINE_PATTERN = re.compile(r"^UD:[ \t]*[0-9].*", re.MULTILINE)
_PROGRESS_FIELD_PATTERN = re.compile(r"(\w+):[ \t]*([0-9]+(?:\.[0-9]*)?(?:e[+-]?[0-9]+)?)")
_COLUMN_LABEL_PATTERN = re.compile(r"#\s*([0-9]+):\s*(.*?)\s*")


class Progress(NamedTuple):
    """The values in one progress line. `extinct` is true if the organism count is 0."""

    update: float
    generation: float
    extinct: bool


def parse_last_progress(log_text: str) -> Progress | None:
    """Return the values in the last complete progress line of a log, or None if it has none."""
    for line in reversed(_PROGRESS_LINE_PATTERN.findall(log_text)):
        fields = {label: float(number) for label, number in _PROGRESS_FIELD_PATTERN.findall(line)}
        if {"UD", "Gen", "Orgs"} <= fields.keys():
            return Progress(fields["UD"], fields["Gen"], fields["Orgs"] == 0)
    return None


def parse_column_labels(text: str) -> list[str]:
    """Return the labels in a `.dat` header. A duplicate gets its column number as a suffix."""
    labels: list[str] = []
    for line in map(str.strip, text.splitlines()):
        if line and not line.startswith("#"):
            break
        if match := _COLUMN_LABEL_PATTERN.fullmatch(line):
            column_number, label = match.groups()
            if int(column_number) == len(labels) + 1:
                labels.append(f"{label}.{column_number}" if label in labels else label)
    return labels
