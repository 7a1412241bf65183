"""Reading the metric of a trial that is a shell command, from its output or from a file."""

import re
lazy import csv
lazy import json
lazy from typing import Any

from hpcnb.errors import Error
from hpcnb.runs.log_files import read_log_tail

_TABLE_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FILE_SUFFIXES = (*_TABLE_DELIMITERS, ".json", ".jsonl")
_MAX_LOG_BYTES = 2**22
_NUMBER_PATTERN = r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|(?i:nan|inf(?:inity)?))(?!\.?\w)"


def check_command_metric(metric: str) -> None:
    """Raise `Error` unless `metric` is empty, a name, or `FILE:KEY`."""
    path, separator, key = metric.partition(":")
    if separator and not (key and path.endswith(_FILE_SUFFIXES) and not path.startswith("/")):
        raise Error(
            f"metric {metric!r} must have the form FILE:KEY, where FILE is in the run's directory "
            f"and ends in one of {', '.join(_FILE_SUFFIXES)}"
        )
    if not separator and metric.endswith(_FILE_SUFFIXES):
        raise Error(f"metric {metric!r} names a file; add the key or column, as in '{metric}:loss'")


def read_command_metric(run_directory: str, metric: str, reported_value: float | None) -> float:
    """Raise `Error`, with the reason for the run's failure, if there is no value."""
    if ":" in metric:
        return _read_file_metric(run_directory, *metric.split(":", 1))
    if not metric and reported_value is not None:
        return reported_value
    output = read_log_tail(run_directory, _MAX_LOG_BYTES)
    if not metric:
        last_line = output.strip().rpartition("\n")[2].strip()
        if not re.fullmatch(_NUMBER_PATTERN, last_line):
            raise Error(
                f"the last line of its output, {last_line[-80:]!r}, is not a number; print the "
                "objective's value last, or pass metric to submit_search"
            )
        return float(last_line)
    pattern = rf"""(?<![\w./])(?<!\w-){re.escape(metric)}["']?[ \t]*[=:][ \t]*({_NUMBER_PATTERN})"""
    if not (matches := re.findall(pattern, output)):
        raise Error(f"its output has no '{metric}=NUMBER' or '{metric}: NUMBER' for the metric")
    return float(matches[-1])


def _read_file_metric(run_directory: str, path: str, key: str) -> float:
    try:
        with open(f"{run_directory}/{path}", newline="", encoding="utf-8-sig") as file:
            rows: Any
            if delimiter := _TABLE_DELIMITERS.get(path[-4:]):
                rows = list(csv.DictReader(file, delimiter=delimiter, skipinitialspace=True))
            elif path.endswith(".jsonl"):
                rows = [json.loads(line) for line in file if line.strip()]
            else:
                rows = json.load(file)
        for row in reversed(rows if isinstance(rows, list) else [rows]):
            if isinstance(row, dict) and row.get(key) not in (None, ""):
                return float(row[key])
    except FileNotFoundError:
        raise Error(f"it did not write {path}, which holds the metric") from None
    except (ValueError, TypeError, OverflowError, IsADirectoryError, csv.Error) as error:
        raise Error(f"the metric {key} cannot be read from {path}: {error}") from None
    raise Error(f"{path} has no value for the metric {key}")
