"""Parsing each setting from a run list, a column or a keyword argument.

A parser raises `ValueError` with a description of the valid values, for `parse_setting`'s message.
"""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any
lazy import signal

from hpcnb.errors import Error, format_suggestion
from hpcnb.experiment.settings import DEFAULT_PACK, MIN_QUEUE_LIMIT
lazy from hpcnb.system.files import expand_path
lazy from hpcnb.system.units import parse_typed_duration, parse_typed_size

type Parser[T] = Callable[[Any], T]

_BOOLEAN_LITERALS = {
    "1": True, "true": True, "yes": True, "on": True,
    "0": False, "false": False, "no": False, "off": False,
}  # fmt: skip


def _parse_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # a CSV round trip turns 200 into 200.0
        value = int(value)
    if not isinstance(value, str | int | float | os.PathLike):
        raise ValueError("text")
    return str(value)


def _parse_keyword(value: Any) -> str:
    return _parse_text(value).strip().lower()


def _parse_line(value: Any) -> str:
    text = _parse_text(value)
    if not text.strip() or not text.isprintable():
        raise ValueError("one line of text")
    return text


def _parse_word(value: Any) -> str:
    text = _parse_text(value).strip()
    if not re.fullmatch(r"[\w@+.:,/=&|*()\[\]-]+", text):
        raise ValueError("one word, without spaces or quotes")
    return text


def _parse_regular_expression(value: Any) -> str:
    try:
        return re.compile(_parse_text(value)).pattern
    except re.error as error:
        raise ValueError(f"a regular expression ({error})") from None


def _get_items(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _parse_shell_text(value: Any) -> str:
    text = "\n".join(map(_parse_text, _get_items(value)))
    if "\0" in text:
        raise ValueError("shell text")
    return text


def _create_list_parser(parse_item: Parser[str]) -> Parser[str]:
    def parse_list(value: Any) -> str:
        parts = (part for item in _get_items(value) for part in _parse_line(item).split(","))
        return ",".join(parse_item(part.strip()) for part in parts if part.strip())

    return parse_list


def _create_float_parser(unit: str, maximum: float, allow_zero: bool = False) -> Parser[float]:
    def parse_float(value: Any) -> float:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except TypeError, ValueError, OverflowError:
            number = math.nan
        if not (0 < number <= maximum or (allow_zero and number == 0)):
            lower_bound = "from 0" if allow_zero else "above 0"
            raise ValueError(f"a number of {unit}, {lower_bound} to {maximum:,}")
        return number

    return parse_float


def _create_duration_parser(unit: str, maximum: float, allow_zero: bool = False) -> Parser[float]:
    parse_number = _create_float_parser(unit, maximum, allow_zero)
    unit_seconds = 3600 if unit == "hours" else 1

    def parse_duration(value: Any) -> float:
        if isinstance(value, str) and re.fullmatch(r"[0-9]+:[0-9]+", text := value.strip()):
            raise ValueError(
                f"{text}:00 for hours and minutes, or 0:{text} for minutes and seconds"
            )
        with contextlib.suppress(ValueError):
            if isinstance(value, str):
                value = parse_typed_duration(value) / unit_seconds
            elif hasattr(value, "total_seconds"):
                value = value.total_seconds() / unit_seconds
        try:
            return parse_number(value)
        except ValueError as expected_form:
            raise ValueError(f"{expected_form}, or a duration such as 4:30:00 or 90min") from None

    return parse_duration


def _parse_memory_size(value: Any) -> float:
    with contextlib.suppress(ValueError):
        value = parse_typed_size(value) / 2**30 if isinstance(value, str) else value
    try:
        return _create_float_parser("GB", 100_000)(value)
    except ValueError as expected_form:
        raise ValueError(f"{expected_form}, or a size such as 4G or 512MB") from None


def _create_integer_parser(minimum: int, maximum: int = 1_000_000) -> Parser[int]:
    def parse_integer(value: Any) -> int:
        text = _parse_text(value).strip()
        if not re.fullmatch(r"[0-9]{1,9}", text) or not minimum <= int(text) <= maximum:
            raise ValueError(f"an integer from {minimum} to {maximum:,}")
        return int(text)

    return parse_integer


def _parse_boolean(value: Any) -> bool:
    keyword = _parse_keyword(value)
    if keyword not in _BOOLEAN_LITERALS:
        raise ValueError("true or false")
    return _BOOLEAN_LITERALS[keyword]


def _parse_core_count(value: Any) -> int:
    return math.ceil(_create_float_parser("cores", 100_000)(value))


def _parse_gpu_count(value: Any) -> int | float:
    with contextlib.suppress(ValueError):
        number = _create_float_parser("GPUs", 1_000_000, allow_zero=True)(value)
        if number.is_integer():
            return int(number)
        if 0.01 <= number < 1:
            return number
    raise ValueError("an integer from 0 to 1,000,000, or a fraction of one GPU from 0.01 to 1")


def _parse_image_path(value: Any) -> str:
    if re.match(r"[\w-]+://", text := _parse_line(value)):
        raise ValueError("the path of a SIF file or a sandbox (`apptainer pull` downloads a URI)")
    return text


def _parse_email_condition(value: Any) -> str:
    return "always" if _parse_line(value).strip().lower() == "always" else "final"


def _parse_pack_size(value: Any) -> int:
    keyword = _parse_keyword(value)
    if keyword in _BOOLEAN_LITERALS and keyword != "1":
        return DEFAULT_PACK if _BOOLEAN_LITERALS[keyword] else 0
    return _create_integer_parser(0)(value)


def _parse_checkpoint_mode(value: Any) -> str:
    keyword = _parse_keyword(value)
    if keyword not in ("cooperative", "signal", "dmtcp"):
        raise ValueError("cooperative, signal or dmtcp")
    return keyword


def _parse_signal_name(value: Any) -> str:
    text = value.name if isinstance(value, signal.Signals) else _parse_text(value).strip().upper()
    for candidate in signal.Signals:
        spellings = candidate.name, candidate.name.removeprefix("SIG"), str(candidate.value)
        if text in spellings and candidate not in (signal.SIGKILL, signal.SIGSTOP):
            return candidate.name
    raise ValueError("a signal that a program can catch, such as SIGUSR1")


# The settings that can be columns of a frame, and so can differ between runs.
SETTING_COLUMNS: dict[str, Parser[Any]] = {
    "backend": lambda value: _parse_word(value).lower(),
    "dest_dir": _parse_line,
    "config_dir": _parse_line,
    "inputs": _create_list_parser(_parse_line),
    "source_files": _create_list_parser(_parse_line),
    "expect_file": _parse_line,
    "expect_log": _parse_regular_expression,
    "walltime": _create_duration_parser("hours", 100_000),
    "mem_request": _parse_memory_size,
    "ppn": _parse_core_count,
    "nodes": _create_integer_parser(1),
    "gpus": _parse_gpu_count,
    "ranks_per_node": _create_integer_parser(1, 100_000),
    "container_image": _parse_image_path,
    "queue": _parse_word,
    "account": _parse_word,
    "feature": _create_list_parser(_parse_word),
    "class_pref": _parse_word,
    "setup": _parse_shell_text,
    "email": _create_list_parser(_parse_word),
    "email_when": _parse_email_condition,
    "max_queue": _create_integer_parser(MIN_QUEUE_LIMIT),
    "pack": _parse_pack_size,
    "slots": _create_integer_parser(1, 4096),
    "checkpoint": _parse_checkpoint_mode,
    "checkpoint_signal": _parse_signal_name,
    "cpr": _parse_boolean,
    "scratch": _parse_boolean,
    "reuse_workers": _parse_boolean,
    "telemetry": _parse_boolean,
    "retries": _create_integer_parser(0, 1000),
    "max_walltime": _create_duration_parser("hours", 100_000),
    "max_mem_request": _parse_memory_size,
    "max_failures": _create_integer_parser(1),
    "resubmit": _create_integer_parser(0, 999_999_999),
}
SITE_SETTINGS: dict[str, Parser[Any]] = {
    "directives": lambda value: tuple(map(_parse_line, _get_items(value))),
    "scheduler_bin": lambda value: expand_path(_parse_line(value)),
    "grace_seconds": _create_duration_parser("seconds", 86_400, allow_zero=True),
    "watchdog_seconds": _create_duration_parser("seconds", 86_400),
    "watchdog_queue": _parse_word,
    "shared_files": _parse_boolean,
}
_SETTING_PARSERS = SETTING_COLUMNS | SITE_SETTINGS
# What schedulers and other tools call hpcnb's settings.
FOREIGN_SETTING_NAMES = {
    name: key
    for key, names in {
        "queue": "partition slurm_partition",
        "walltime": "time time_limit timeout_min h_rt",
        "mem_request": "mem memory mem_gb mem_mb request_memory",
        "ppn": "cpus cpu ncpus cores cpus_per_task request_cpus",
        "gpus": "gres gpus_per_node ngpus request_gpus",
        "ranks_per_node": "ntasks_per_node tasks_per_node mpiprocs",
        "container_image": "singularity_image apptainer_image",
        "feature": "constraint",
        "email": "mail_user",
        "directives": "qos",
    }.items()
    for name in names.split()
}


def parse_setting(key: str, value: Any) -> Any:
    """Convert text or a Python value to the type of the setting `key`, or raise `Error`."""
    if key not in _SETTING_PARSERS:
        suggestion = format_suggestion(FOREIGN_SETTING_NAMES.get(key, key), _SETTING_PARSERS)
        raise Error(f"unknown setting {key!r}{suggestion}")
    if getattr(getattr(value, "dtype", None), "kind", "") == "m":  # or `item` returns nanoseconds
        value = value.astype("m8[us]")
    try:
        return _SETTING_PARSERS[key](value.item() if hasattr(value, "item") else value)
    except ValueError as expected_form:
        raise Error(f"{key} must be {expected_form}, not {value!r}") from None


def parse_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `parse_setting` to each entry of `values`, omitting those that are None."""
    return {key: parse_setting(key, value) for key, value in values.items() if value is not None}
