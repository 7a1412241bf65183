"""Validating names and parameters, and converting their values to and from text."""

import re
from typing import Any
lazy import hashlib

from hpcnb.errors import Error

MAX_RUN_COUNT = 2_000_000
MAX_SEED = 2**63 - 1
MAX_NAME_BYTES = 200
MAX_EXACT_INTEGER = 2**53  # of a float
MIN_SHARED_BYTES = 2**16  # a function's argument of this size is stored in a file of its own
MAX_VARIABLE_BYTES = 130_000  # Linux executes no program whose environment has a longer entry

STATUS_COLUMNS = (
    "state", "reason", "exit_code", "attempt", "segment", "job_id", "host",
    "submitted", "started", "ended", "seconds", "path",
)  # fmt: skip
DEFINITION_COLUMNS = ("run", "name", "seed", "command", "after", "as_typed")
PARENTS_ARGUMENT = "parent_runs"  # a function with this parameter receives their status rows
_RESERVED_VARIABLE_PATTERN = re.compile(
    r"PATH|HOME|IFS|PWD|OLDPWD|E?UID|PPID|RANDOM|SECONDS|LINENO|GROUPS|SHELLOPTS|PIPESTATUS|_"
    r"|BASH.*|HPCNB_.*|hpcnb_.*"
)
_INVALID_NAME_CHARACTER_PATTERN = re.compile(r"[\s/*?\[\]]")
_NUMBER_PATTERN = re.compile(
    r"[+-]?(?:(?:0|[1-9][0-9]{0,17})(\.[0-9]*)?|(\.[0-9]+))([eE][+-]?[0-9]{1,3})?"
)


def format_run_id(name: str, seed: int) -> str:
    """Return a run's id, which is also the name of its directory."""
    return f"{name}_{seed}"


def check_name(name: str) -> None:
    """Raise `Error` unless `name` is valid in a directory name and in an `after` term."""
    if "/" in name:
        raise Error(f"the name {name!r} contains /, but a run's directory is directly in dest_dir")
    if not name or not name.isprintable() or _INVALID_NAME_CHARACTER_PATTERN.search(name):
        raise Error(f"the name {name!r} must be one word, without any of * ? [ ]")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise Error(f"the name {name[:40]}… is too long: the limit is {MAX_NAME_BYTES} bytes")


def check_parameter(name: str) -> None:
    """Raise `Error` if `name` is reserved, as a column of hpcnb or as a shell variable."""
    if name in DEFINITION_COLUMNS or name in STATUS_COLUMNS:
        raise Error(f"{name!r} can't be a parameter: it is a reserved column name; rename it")
    if _RESERVED_VARIABLE_PATTERN.fullmatch(name):
        raise Error(f"{name!r} can't be a parameter: it is a reserved shell variable; rename it")


def check_run_count(run_count: int) -> None:
    """Raise `Error` if `run_count` exceeds the limit for one experiment."""
    if run_count > MAX_RUN_COUNT:
        run_count = min(run_count, 10**18)  # Python does not format integers of any length
        raise Error(
            f"the experiment would have at least {run_count:,} runs; the limit is {MAX_RUN_COUNT:,}"
        )


def is_integral_float(value: Any) -> bool:
    """Return whether `value` may be an integer that pandas has converted to a float."""
    return isinstance(value, float) and value.is_integer() and abs(value) < MAX_EXACT_INTEGER


def format_value(value: Any) -> str:
    """Return a value's text in names and comparisons, where 1 and 1.0 are the same."""
    return str(int(value)) if is_integral_float(value) else str(value)


def parse_number(text: str) -> int | float | None:
    """Return the finite number in `text`, or None. Leading zeros, as in `007`, denote a label."""
    if not (match := _NUMBER_PATTERN.fullmatch(text)):
        return None
    number = float(text) if any(match.groups()) else int(text)
    return number if abs(number) != float("inf") else None


def shorten_name(name: str) -> str:
    """Return `name`, with a digest in place of its end if it exceeds the limit."""
    if len(encoded_name := name.encode(errors="replace")) <= MAX_NAME_BYTES:
        return name
    prefix = encoded_name[: MAX_NAME_BYTES - 17].decode(errors="ignore")
    return f"{prefix}-{hashlib.sha256(encoded_name).hexdigest()[:16]}"


def is_immutable(value: Any) -> bool:
    """An array is if neither it nor the owner of its memory is writable."""
    while type(value).__name__ == "ndarray" and type(value).__module__ == "numpy":
        if value.flags.writeable or value.dtype.hasobject:
            return False
        if (value := value.base) is None:
            return True
    return type(value) is bytes or type(value) is str


def shorten_label(label: str) -> str:
    """Return the text that the ledger stores for a function's argument, once for each run."""
    if len(label) < MIN_SHARED_BYTES:
        return label
    return f"{label[:40]}… {hashlib.sha256(label.encode(errors='replace')).hexdigest()[:24]}"


def format_path_component(text: str) -> str:
    """Return `text` in a form for directory names. A digest keeps sanitized values distinct."""
    sanitized_text = re.sub(r"[^\w.+-]+", "-", text)
    if sanitized_text == text and 0 < len(text) <= 40:
        return text
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
    return f"{sanitized_text.strip('-.')[:24]}-{digest[:8]}"
