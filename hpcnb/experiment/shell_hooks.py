"""The calls that are inserted into a command. `runs/script_functions.py` defines the functions.

None of them changes `$?`, `$_` or `$!`. Each is followed by `&&`, so that its status triggers
neither `set -e` nor an ERR trap.
"""

import shlex

_MAX_LABEL_LENGTH = 200
_ALWAYS_SET_VARIABLES = ("seed", "_")


def format_label(step: str) -> str:
    """Return a step's text as one word on one line, since a heredoc may begin on the next."""
    return shlex.quote(" ".join(step[:_MAX_LABEL_LENGTH].split()))


def format_call(call: str) -> str:
    return f'{call} "$_" && : "$_"'


def format_check(step: str) -> str:
    """Return the text that follows a step of one command."""
    return f"; {format_call(f'hpcnb_check {format_label(step)}')}"


def format_guard(name: str) -> str:
    """Return an expansion of `name` that fails the run if it is unset, or "" if none is needed."""
    return "" if name in _ALWAYS_SET_VARIABLES else f"${{{name}?$(hpcnb_unset {name})}}"


def remove_guards(text: str, name: str) -> str:
    """Return checked text in which `name` may be unset."""
    if not (guard := format_guard(name)):
        return text
    return text.replace(format_empty_guard(name), "").replace(guard, f"${{{name}}}")


def format_empty_guard(name: str) -> str:
    """Like `format_guard`, but the expansion is empty, so it can precede one such as `${x%.*}`."""
    guard = format_guard(name)
    return guard and f"${{hpcnb_empty[1]=}}${{hpcnb_empty[0${{{name}+1}}]-{guard}}}"
