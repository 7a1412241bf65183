"""The text formats of stored values, which are those of logger-rs."""

import re
import time

import msgspec

GB = 2**30
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%z"
_SIZE_SHIFTS = {"": 0, "k": 10, "m": 20, "g": 30, "t": 40}
_EXIT_REASONS = {
    0: "completed",
    130: "terminated: SIGINT",
    137: "killed: SIGKILL (out of memory, or past a limit)",
    143: "terminated: SIGTERM (out of time, or cancelled)",
}


def encode_indented_json(record: object) -> bytes:
    """Return `record` as the content of a JSON file."""
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def describe_exit_status(exit_status: int | None) -> str:
    """Return the `exit_reason` of a shell exit status."""
    if exit_status is None:
        return "unknown: no exit status was recorded"
    if exit_status in _EXIT_REASONS:
        return _EXIT_REASONS[exit_status]
    if exit_status > 128:
        return f"terminated by signal {exit_status - 128}"
    return f"failed with exit status {exit_status}"


def compute_percentage(value: float, total: float) -> float:
    """Return `value` as a percentage of `total`, or 0 if `total` is 0."""
    return 100 * value / total if total else 0.0


def format_timestamp(timestamp: float) -> str:
    """Return a Unix time in ISO 8601 format, in the local time zone."""
    return time.strftime(_TIME_FORMAT, time.localtime(timestamp))


def format_walltime(seconds: int) -> str:
    """Return `seconds` as `HH:MM:SS`."""
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def format_size(byte_count: int) -> str:
    """Return `byte_count` in the largest unit that represents it exactly."""
    for shift, unit in ((30, "GB"), (20, "MB"), (10, "KB")):
        if byte_count and byte_count % 2**shift == 0:
            return f"{byte_count >> shift}{unit}"
    return f"{byte_count}b"


def parse_size(text: str) -> int:
    """Return the number of bytes in a size such as `16gb`. Raise `ValueError` if it is invalid."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 16GB")
    return int(float(match[1]) * (1 << _SIZE_SHIFTS[match[2]]))
