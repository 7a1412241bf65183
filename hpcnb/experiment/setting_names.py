"""Telling settings from parameters, where a user may have meant the other."""

import functools
import re
lazy import inspect
lazy from collections.abc import Callable
lazy from difflib import get_close_matches
lazy from typing import Any

from hpcnb.errors import Error
from hpcnb.experiment.setting_parsers import (
    FOREIGN_SETTING_NAMES,
    SETTING_COLUMNS,
    SITE_SETTINGS,
)
from hpcnb.experiment.settings import PATH_KEYS, RESOURCE_KEYS

# Plausible names of parameters, whose values these settings would accept without an error.
_AMBIGUOUS_SETTINGS = ("nodes", "feature", "queue", "account", "inputs", "setup", "slots")
_LAUNCHER_PATTERN = re.compile(
    r"\b(?:srun|mpirun|mpiexec|aprun|ibrun|jsrun|pbsdsh|torchrun|horovodrun|charmrun|deepspeed)\b"
)
_MIN_DISTINCTIVE_LENGTH = 8  # of a setting's name that no ordinary word resembles


@functools.lru_cache(maxsize=1024)
def find_intended_setting(name: str, cutoff: float = 0.8) -> str:
    """Return the setting of which `name` is a misspelling or another tool's name, or ""."""
    key = name.lower().replace("-", "_")
    if key in FOREIGN_SETTING_NAMES:
        return FOREIGN_SETTING_NAMES[key]
    return "".join(get_close_matches(key, [*SETTING_COLUMNS, *SITE_SETTINGS], 1, cutoff))


def describe_site_setting(key: str) -> str:
    return (
        f"{key} describes the site, so it can't be a column or be set in a run list; "
        "pass it when you submit, or put it in the site profile"
    )


def check_unread_parameter(name: str, may_be_label: bool = False) -> None:
    """Raise `Error` if a parameter that no command reads was probably meant as a setting."""
    if name in SITE_SETTINGS:
        raise Error(describe_site_setting(name))
    setting = find_intended_setting(name)
    if may_be_label and (len(setting) < _MIN_DISTINCTIVE_LENGTH or name in FOREIGN_SETTING_NAMES):
        return
    if setting and not name.isupper():  # a program may read an upper-case name from its environment
        raise Error(
            f"{name} is not a setting, and the command does not read it; did you mean {setting!r}?"
        )


def check_read_setting(key: str, command: str | Callable[..., Any]) -> None:
    """Raise `Error` if a setting that the command reads was probably meant as a parameter."""
    if key not in _AMBIGUOUS_SETTINGS:
        return
    if key == "nodes" and isinstance(command, str) and _LAUNCHER_PATTERN.search(command):
        return
    effect = "a request for that many nodes" if key == "nodes" else "a setting of each job"
    raise Error(
        f"{key} is {effect}, but the command also reads it. If it is a parameter, rename it, as in "
        f"my_{key}; if it is both, set it from that parameter, with assign or a `with` line"
    )


def check_function_setting(key: str, function: Callable[..., Any], is_varied: bool) -> None:
    """Raise `Error` if a setting that the function will not receive was probably meant for it."""
    parameters = inspect.signature(function).parameters
    if key in parameters:
        # A single backend is where the function runs, whatever its own argument means.
        is_intended = is_varied or key != "backend"
        is_intended &= key not in select_function_settings(function)
    else:
        kinds = {parameter.kind for parameter in parameters.values()}
        is_intended = inspect.Parameter.VAR_KEYWORD in kinds and is_varied
        is_intended &= key in _AMBIGUOUS_SETTINGS
    if is_intended:
        raise Error(
            f"{key} is a setting of each job, so the function would not receive it. If it is a "
            f"parameter, rename it, as in my_{key}; if it is the setting, pass it to submit"
        )


def select_function_settings(function: Callable[..., Any]) -> set[str]:
    """Return the setting columns that it receives. `backend="numpy"` keeps its own default."""
    parameters = inspect.signature(function).parameters
    receivable_keys = (*RESOURCE_KEYS, *PATH_KEYS)
    return {
        key
        for key in parameters.keys() & SETTING_COLUMNS.keys()
        if key in receivable_keys or parameters[key].default is inspect.Parameter.empty
    }
