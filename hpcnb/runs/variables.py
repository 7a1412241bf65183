"""The shell variables that a run's script sets before its command."""

import contextlib
import re
import shlex
lazy import json
lazy from typing import Any

import msgspec

from hpcnb.experiment.literals import (
    JSON_LITERAL,
    NULL_LITERALS,
    format_run_variables,
    list_missing_names,
    parse_literals,
)
from hpcnb.experiment.settings import PATH_KEYS, RESOURCE_KEYS
from hpcnb.experiment.values import MAX_VARIABLE_BYTES, format_value
from hpcnb.ledger.records import SettingsGroup, SettingsRecord
lazy from hpcnb.experiment.literals import RunValues
lazy from hpcnb.ledger.manifest import RunAssignment

PARAMETERS_VARIABLE = "HPCNB_PARAMS"
RANK_COUNT_VARIABLE = "HPCNB_RANK_COUNT"
# The first three libraries read OMP_NUM_THREADS too, but only if their own variable is unset.
THREAD_VARIABLES = (
    "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS",
)  # fmt: skip
_THREAD_DEFAULTS = " ".join(
    f'{name}="${{{name}:-${{OMP_NUM_THREADS%%,*}}}}"' for name in THREAD_VARIABLES
)
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_DEFAULT_SETTINGS = SettingsRecord()
_SETTING_KEYS = frozenset(SettingsRecord.__struct_fields__)
_ALWAYS_DEFINED_KEYS = ("ppn", "nodes", "gpus", "dest_dir")


class RunVariables(msgspec.Struct, frozen=True):
    run: RunValues
    group: SettingsGroup
    command: str
    is_function: bool = False  # its parameters are arguments


def build_assignment_variables(assignment: RunAssignment) -> RunVariables:
    program = assignment.program
    return RunVariables(assignment.spec, assignment.group, program.command, bool(program.function))


def get_setting_value(group: SettingsGroup, key: str) -> Any:
    """Return a setting as a run reads it, or None. A default would hide the user's own variable."""
    value = getattr(group.stored_settings, key)
    is_explicit = key in group.columns or key in group.keywords or key in _ALWAYS_DEFINED_KEYS
    return value if is_explicit or value != getattr(_DEFAULT_SETTINGS, key) else None


def select_argument_values(
    run: RunValues, group: SettingsGroup, names: tuple[str, ...]
) -> dict[str, Any]:
    """Return a function's arguments, with a label for each object."""
    values = {"seed": run.seed, "name": run.name, **run.parameters}
    for key in RESOURCE_KEYS:
        is_explicit = key in group.columns or key in group.keywords
        if (value := getattr(group.stored_settings, key)) or is_explicit:
            values[key] = value
    return {name: values[name] for name in names if name in values}


def format_parameters_json(run: RunValues) -> str:
    values = {name: value for name, value in run.parameters.items() if name not in _SETTING_KEYS}
    for name, literal in parse_literals(run.as_typed).items():
        if literal in NULL_LITERALS:
            values[name] = None
        elif literal == JSON_LITERAL:
            with contextlib.suppress(ValueError):  # the user has assigned other text since
                values[name] = json.loads(values[name])
        elif "/" in literal:
            values[name] = float(literal.partition("/")[0])
    return msgspec.json.encode(values).decode()


def _build_texts(variables: RunVariables, referenced_names: frozenset[str]) -> dict[str, str]:
    run = variables.run
    texts = format_run_variables(run)
    if variables.is_function:
        texts = {"seed": texts["seed"], "name": run.name}
    if "name" not in referenced_names:
        del texts["name"]
    for key in sorted(referenced_names & _SETTING_KEYS):
        value = get_setting_value(variables.group, key)
        if value is not None and not (key in PATH_KEYS and key in texts):
            texts[key] = format_value(value)
    return texts


def render_exports(
    variables: RunVariables, referenced_names: frozenset[str], is_preview: bool = False
) -> str:
    """Return the line that sets the run's values. A preview omits their JSON unless it is read."""
    texts = _build_texts(variables, referenced_names)
    if not is_preview or PARAMETERS_VARIABLE in referenced_names:
        if len((text := format_parameters_json(variables.run)).encode()) <= MAX_VARIABLE_BYTES:
            texts[PARAMETERS_VARIABLE] = text
    assignments = " ".join(
        f"{key}={shlex.quote(text)}" for key, text in texts.items() if _IDENTIFIER.fullmatch(key)
    )
    return f"export {assignments}\n"


def render_variables(variables: RunVariables, referenced_names: frozenset[str]) -> str:
    """Return the lines that set them. The command or its `setup` reads `referenced_names`."""
    settings = variables.group.stored_settings
    lines = []
    missing_names = filter(_IDENTIFIER.fullmatch, list_missing_names(variables.run.as_typed))
    if not variables.is_function and (unset_arguments := " ".join(missing_names)):
        lines.append(f"unset -v {unset_arguments}")
    ranks_per_node = settings.ranks_per_node or (1 if settings.nodes == 1 else settings.ppn)
    if settings.ranks_per_node or RANK_COUNT_VARIABLE in referenced_names or settings.nodes > 1:
        lines.append(f"export {RANK_COUNT_VARIABLE}={ranks_per_node * settings.nodes}")
    thread_count = settings.ppn // ranks_per_node
    lines.append(f'export OMP_NUM_THREADS="${{OMP_NUM_THREADS:-{thread_count}}}"')
    if "OMP_NUM_THREADS=" not in variables.command + settings.setup:
        lines.append(f"export {_THREAD_DEFAULTS}")
    return render_exports(variables, referenced_names) + "\n".join(lines) + "\n"
