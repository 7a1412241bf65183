"""The words of a shell command that may name files."""

import enum
import functools
import os
import re
from typing import NamedTuple
lazy from collections.abc import Iterator

from hpcnb.experiment.shell import is_plain_command
lazy from hpcnb.experiment.shell_syntax import ShellSyntaxError, iter_commands, parse_lines

_OUTPUT_PROGRAMS = frozenset(("tee", "touch", "mkdir", "rm", "rmdir"))
_COPYING_PROGRAMS = frozenset(("cp", "mv", "ln", "rsync", "flock", "sqlite3"))
_WRAPPER_PROGRAMS = frozenset(("time", "exec", "env", "nice", "srun", "mpirun", "mpiexec"))
_ASSIGNMENT_PATTERN = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_QUOTING_PATTERN = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)""", re.DOTALL)
_FRAGMENT_SEPARATOR_PATTERN = re.compile(r"""[\s=,:;()'"]+""")
_SEPARATOR_PATTERN = re.compile(r"\s[()]\s|[;|\n]|(?<![<>])&(?!>)")
_FIELD_PATTERN = re.compile(r"([<>]?)[<>&]*\s*([^\s<>]+)")
_MAX_NESTING_DEPTH = 3

is_output_name = re.compile(r"(?i)-o$|.*(?:\b|_)(?:out|log|save|dest|result|checkpoint)").match


class WordRole(enum.Enum):
    INPUT = enum.auto()
    POSSIBLE_OUTPUT = enum.auto()  # an input, unless it changes while the run is running
    OUTPUT = enum.auto()
    PROGRAM = enum.auto()  # bash looks it up on PATH, unless it contains a slash
    DIRECTORY = enum.auto()  # the argument of `cd`
    ASSIGNMENT = enum.auto()


class Word(NamedTuple):
    """`text` has no quotes, and its variables are not yet substituted."""

    text: str
    role: WordRole
    variable: str = ""  # of an assignment


@functools.lru_cache(maxsize=1024)
def parse_words(command: str) -> tuple[Word, ...]:
    """Return the words in order, including those in substitutions and in quoted commands."""
    return tuple(_parse_level(command, 0))


def _remove_quotes(text: str) -> str:
    return _QUOTING_PATTERN.sub(lambda match: match[match.lastindex or 0], text)


def _split_text(text: str) -> Iterator[list[tuple[str, str]]]:
    """Like `_split_commands`, for a plain command or for quoted text that is not shell syntax."""
    kinds = {"": "argument", "<": "input", ">": "output"}
    for part in _SEPARATOR_PATTERN.split(text):
        yield [(kinds[operator], field) for operator, field in _FIELD_PATTERN.findall(part)]


def _split_commands(text: str) -> Iterator[list[tuple[str, str]]]:
    """Yield the kind and text of each word of each command."""
    try:
        lines = None if is_plain_command(text) else parse_lines(text)
    except ShellSyntaxError:
        lines = None
    if lines is None:
        yield from _split_text(text)
    for command in iter_commands(*line for line in lines or ()):
        # A compound command's words, such as those after `for x in`, are never programs.
        yield [
            (word.kind if command.kind == "simple" or word.kind == "output" else "input", word.text)
            for word in command.words
            if word.kind != "heredoc"
        ]


def _parse_level(command: str, depth: int) -> list[Word]:
    words = list[Word]()
    for fields in _split_commands(command):
        program = previous = ""
        for kind, field in fields:
            text = _remove_quotes(field)
            role = _choose_role(kind, program, previous)
            if assignment := _ASSIGNMENT_PATTERN.fullmatch(text):
                words.append(Word(assignment[2], WordRole.ASSIGNMENT, assignment[1]))
            elif role is WordRole.PROGRAM and text not in _WRAPPER_PROGRAMS:
                program = os.path.basename(text)
            words += _split_word(text, role, depth)
            previous = text
    return words


def _choose_role(kind: str, program: str, previous: str) -> WordRole:
    if kind in ("input", "process"):
        return WordRole.INPUT
    if kind == "output" or program in _OUTPUT_PROGRAMS:
        return WordRole.OUTPUT
    if not program:
        return WordRole.PROGRAM
    if program in ("cd", "pushd"):
        return WordRole.DIRECTORY
    if program in _COPYING_PROGRAMS or (previous[:1] == "-" and is_output_name(previous)):
        return WordRole.POSSIBLE_OUTPUT
    return WordRole.INPUT


def _split_word(text: str, role: WordRole, depth: int) -> list[Word]:
    """Return a word, and the paths that it may contain, as `--config=PATH` does."""
    words = [Word(text, role)]
    if role is WordRole.OUTPUT:
        return words
    if depth < _MAX_NESTING_DEPTH and re.search(r"\s|[$<]\(|`", text):
        return words + _parse_level(re.sub(r"[$<]\(|`", "\n( ", text), depth + 1)
    if len(fragments := _FRAGMENT_SEPARATOR_PATTERN.split(text)) > 1:
        is_input = "(" not in text and not is_output_name(fragments[0])
        fragment_role = WordRole.INPUT if is_input else WordRole.POSSIBLE_OUTPUT
        words += (Word(fragment, fragment_role) for fragment in fragments if fragment)
    return words
