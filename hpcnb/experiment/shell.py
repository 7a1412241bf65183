"""The variables that shell text names, and the text with checks for its steps and variables."""

import functools
import re
from typing import NamedTuple
lazy from collections.abc import Mapping, Set

from hpcnb.errors import Error
from hpcnb.experiment.shell_hooks import format_check, format_guard
lazy from hpcnb.experiment.shell_steps import StepRewriter
lazy from hpcnb.experiment.shell_words import ShellNames

VARIABLE_PATTERN = re.compile(r"\$(?:\{([A-Za-z_]\w*)\}|([A-Za-z_]\w*))", re.ASCII)
_REFERENCE_PATTERN = re.compile(r"\\.|\$\{?[#!]?([A-Za-z_]\w*)|\(\(([^;]{0,400}?)\)\)", re.ASCII)
# One program with unquoted arguments. Most commands have this form, and need no parser.
_PLAIN_COMMAND_PATTERN = re.compile(
    r"(?!(?:if|then|elif|else|fi|case|esac|for|select|while|until|do|done|in|function|coproc|time"
    r"|builtin|command|declare|typeset|local|export|readonly|read|readarray|mapfile|getopts|let"
    r"|printf|test|trap|wait|exit|exec|source|\.|eval)(?: |\Z))"
    r"[\w./-]+(?: +(?:>>? ?|< ?)?(?:[\w./=,:+@%*~-]|\$[A-Za-z_]\w*+|\$\{[A-Za-z_]\w*\})++)*+",
    re.ASCII,
)


class CheckedText(NamedTuple):
    """Shell text with the calls of `shell_hooks`, and what was found while adding them."""

    text: str
    required_names: list[str]  # variables that it reads, and neither assigns nor tests
    assigned_names: Set[str]
    program_names: Set[str]


def find_variable_names(command: str) -> set[str]:
    """Return the variables that shell text may read, as `$x`, as `${x}` or in `((x + 1))`.

    Quotes are ignored, since a nested shell, as in `bash -c 'echo $x'`, reads them too.
    """
    names = set()
    for name, arithmetic in _REFERENCE_PATTERN.findall(command):
        names.update([name] if name else re.findall(r"[A-Za-z_]\w*", arithmetic))
    return names


def substitute_variables(text: str, variables: Mapping[str, str]) -> str:
    """Replace `$x` and `${x}` with the value of each variable that is in `variables`."""
    return VARIABLE_PATTERN.sub(lambda match: variables.get(match[1] or match[2], match[0]), text)


def is_plain_command(command: str) -> bool:
    return _PLAIN_COMMAND_PATTERN.fullmatch(command) is not None


def add_checks(text: str, context: str = "") -> CheckedText:
    """Add a check after each step, and a guard to each variable that `text` requires.

    `context` runs in the same shell: a command's `setup`, or the reverse. Text that cannot be
    parsed raises `Error`.
    """
    if is_plain_command(text) and (not context or is_plain_command(context)):
        names = [first or second for first, second in VARIABLE_PATTERN.findall(text)]
        guarded = VARIABLE_PATTERN.sub(lambda m: format_guard(m[1] or m[2]) or m[0], text)
        programs = {text.partition(" ")[0], context.partition(" ")[0]}
        # Alone, it needs no check: its status is the script's.
        check = format_check(text) if context else ""
        return CheckedText(guarded + check, names, set(), programs)
    try:
        known = _find_names(context).copy_definitions()
        rewriter = StepRewriter(known, f"{context}\n{text}")
        checked_text = rewriter.rewrite_text(text)
        if known.affects_checks():  # a definition may follow its use
            checked_text = rewriter.rewrite_text(text)
    except RecursionError:
        raise Error("it has too many levels of nesting") from None
    return CheckedText(checked_text, known.list_required(), known.assigned, known.programs)


def add_step_checks(command: str, setup: str = "") -> str:
    """Return the text of `add_checks`. A run's `command.sh` defines the functions that it calls."""
    return add_checks(command, setup).text


@functools.lru_cache(maxsize=64)
def _find_names(text: str) -> ShellNames:
    StepRewriter(names := ShellNames(), text).rewrite_text(text)
    return names
