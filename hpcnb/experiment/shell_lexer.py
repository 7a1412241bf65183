"""Comments and quotes in a run list's commands."""

import re
import shlex

from hpcnb.errors import Error
lazy from hpcnb.experiment.shell_syntax import (
    ShellSyntaxError,
    iter_commands,
    parse_lines,
    parse_program,
)

# A line whose only special characters are closed quotes, which is the common case.
_COMMENTLESS_PATTERN = re.compile(
    r"""(?:[^#'"`\\$]++|\$(?:\w|\{\w+\})|'[^']*+'|"(?:[^"`\\$]|\$\w|\$\{\w+\})*+")*+"""
)


def strip_comment(line: str) -> str:
    """Return one line of shell text without its comment. An unclosed quote raises `Error`."""
    if _COMMENTLESS_PATTERN.fullmatch(line):
        return line.rstrip(" \t")
    try:
        statements = [*statements for statements in parse_lines(line)]
    except ShellSyntaxError as error:
        if error.open_delimiter:
            raise Error(f"the command opens {error.open_delimiter} and never closes it") from None
        return line  # `submit` reports the error, in bash's words
    code_end = max((command.end for command in iter_commands(statements)), default=0)
    return line[:code_end] + line[code_end:].partition("#")[0].rstrip(" \t")


def _find_open_delimiter(prefix: str) -> str:
    try:
        parse_program(prefix)
    except ShellSyntaxError as error:
        return error.open_delimiter
    return ""


def quote_in_context(prefix: str, value: str) -> str:
    """Quote `value` so that it is literal text when it follows the shell text `prefix`."""
    context = _find_open_delimiter(prefix)
    if context == "'":
        return value.replace("'", "'\\''")
    if context == '"' and not prefix.endswith("$"):
        return re.sub(r'([\\$"`])', r"\\\1", value)
    quoted_value = shlex.quote(value)
    if quoted_value != value and context not in ("", "$("):
        raise Error(f"{value!r} cannot be quoted at this position in the command; use vary")
    return quoted_value
