"""Mistakes in a run list's line that would otherwise parse, or give an error with no hint."""

import re
import shutil

from hpcnb.errors import Error
from hpcnb.experiment.values import parse_number

_SEED = "([0-9]{1,19})"
_RANGE_TYPO_PATTERN = re.compile(
    rf"{_SEED}(?:\s+(?:\.\.+|-|to|:)\s+|\s+\.\.+|\.\.+\s+|\.{{3,}}|[-:\u2013\u2026]){_SEED}(?!\S)"
)
_NUMBER_PAIR_PATTERN = re.compile(rf"{_SEED}\s+{_SEED}(?!\S)")
_SHELL_WORDS = frozenset((
    "cd", "source", "module", "ml", "export", "exec", "eval", "set", "ulimit", "time", "for",
    "while", "until", "if", "case", "conda",
))  # fmt: skip
_INTERPRETER_PATTERN = re.compile(r"python[0-9.]*|Rscript|julia|bash|sh|perl|node")
_SCRIPT_PATTERN = re.compile(r"(?:[\w-]+\.(?:py|[Rr]|jl|sh|pl|js)|-\w+)(?!\S)")
_EXPRESSION_PATTERN = re.compile(
    r"\{-?[0-9]+\.\.|\$\(|`|(?:np\.|numpy\.)?(?:a?range|linspace|logspace|seq)\("
)
_UNPAIRED_QUOTE_PATTERN = re.compile(r"""(?:\w+=)?(?:(["'])(?!.*\1)|([\u201c\u2018]))""")


def check_seed_field(line: str) -> None:
    """Reject a run line that starts with `1 .. 3`, `1-3` or `1 30`."""
    match, alternative = _RANGE_TYPO_PATTERN.match(line := line.strip()), ""
    if not match and (pair := _NUMBER_PAIR_PATTERN.match(line)):
        if int(pair[1]) < int(pair[2]) and not _is_command(line[pair.end() :].split(None, 2)):
            match, alternative = (
                pair,
                f" If {pair[2]} is a name, write {pair[1]}..{pair[1]} {pair[2]}",
            )
    if match:
        intended = f"{match[1]}..{match[2]}"
        raise Error(
            f"expected seeds such as 1..30, not {match[0]!r}; did you mean {intended}?{alternative}"
        )


def _is_command(words: list[str]) -> bool:
    """Return whether the words after a numeric name are a command, and not a name and a command."""
    if len(words) < 2:
        return bool(words)
    if words[0] == "test":
        return words[1].startswith(("-", "$", '"'))
    is_possible_name = re.fullmatch(r"\w[\w.+${}-]*", words[0])
    return not is_possible_name or words[0] in _SHELL_WORDS or bool(shutil.which(words[0]))


def check_equals_sign(keyword: str, fields: list[str]) -> None:
    """Reject `set walltime = 4` and `vary rate=1 2`."""
    if fields and ("=" in fields[0] or "".join(fields[1:2]).startswith("=")):
        intended = " ".join(" ".join([keyword, *fields]).replace("=", " ", 1).split())
        intended = " ".join(intended.replace(",", " ").split()) if keyword == "vary" else intended
        raise Error(f"{keyword} takes no =; did you mean `{intended:.80}`?")


def check_quotes(fields: list[str]) -> None:
    for field in fields:
        if match := _UNPAIRED_QUOTE_PATTERN.match(field):
            if match[2]:
                raise Error(f"{field:.40} starts with a typographic quote; use \" or '")
            raise Error(f"{field:.40} opens {match[1]} and never closes it")


def check_run_name(name: str, command: str) -> None:
    """Reject `1..3 python sim.py`, whose name was omitted."""
    if _INTERPRETER_PATTERN.fullmatch(name) and _SCRIPT_PATTERN.match(command):
        if not shutil.which(command.split()[0]):
            raise Error(
                f"a run needs seeds, a name and a command, and {name} would be the name; "
                f"did you mean `NAME {name} {command:.60}`?"
            )


def check_axis_fields(name: str, fields: list[str]) -> None:
    """Reject values that are separated by commas, or written as Python or shell expressions."""
    if _EXPRESSION_PATTERN.match(fields[0]):
        raise Error(
            f"{' '.join(fields):.40} is not evaluated; list the values, or use {{{{ range(…) }}}} "
            "in a cell. Quote a value that has this form"
        )
    if fields[0] == "in" and fields[1:] and None not in map(parse_number, fields[1:]):
        raise Error(f"vary takes no `in`; did you mean `vary {name} {' '.join(fields[1:]):.80}`?")
    unquoted_fields = [field for field in fields if field[0] not in "\"'"]
    comma_count = sum("," in field for field in unquoted_fields)
    has_numbers = any(parse_number(field) is not None for field in unquoted_fields)
    # `vary layers 64,32 128,64` has two values.
    if (comma_count and (len(fields) == 1 or has_numbers)) or any(
        field.endswith(",") or field.startswith(",") for field in unquoted_fields
    ):
        problem = "values are separated by spaces, not commas"
    elif re.fullmatch(r"\[[^]]*|\([^)]*", fields[0]) and fields[-1].endswith(("]", ")")):
        problem = "values have no brackets around them"
    elif any(re.fullmatch(r"(?:[0-9]+)?\.\.[0-9]*", field) for field in unquoted_fields) and (
        re.search(r"[0-9] ?\.\. ?[0-9]", " ".join(fields))
    ):
        raise Error("only seeds can be a range; list the values, or use {{ range(…) }} in a cell")
    else:
        return
    intended = " ".join(" ".join(fields).strip("[]()").replace(",", " ").split())
    raise Error(
        f"{problem}; did you mean `vary {name} {intended:.80}`? Quote a value that has them"
    )
