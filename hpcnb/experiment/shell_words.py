"""The names that shell words read and define, and the guards for those that they require."""

import itertools
import re
lazy from collections.abc import Callable, Iterable

import brush_parser as brush
from brush_parser import ParameterExpr, WordPiece

from hpcnb.experiment.shell_hooks import format_empty_guard, format_guard
from hpcnb.experiment.shell_syntax import Command, ShellSyntaxError, mask_unsupported_syntax

_NAME = r"[A-Za-z_]\w*"
_ARITHMETIC_ASSIGNMENT_PATTERN = re.compile(
    rf"\b({_NAME})\s*(?:\[[^][]*\]\s*)?(?:\+\+|--|(?:[-+*/%&|^]|<<|>>)?=(?!=))|(?:\+\+|--)({_NAME})"
)
_ARGUMENT_NAME_PATTERN = re.compile(rf"""["']?({_NAME})(?:[\["']|\+?=|\Z)""")
_DECLARING_PROGRAMS = frozenset(("declare", "typeset", "local", "export", "readonly"))
_READING_PROGRAMS = frozenset(("read", "readarray", "mapfile", "getopts"))
_TESTING_EXPANSIONS = (
    ParameterExpr.UseDefaultValues,
    ParameterExpr.UseAlternativeValue,
    ParameterExpr.IndicateErrorIfNullOrUnset,
)


class ShellNames:
    """What the commands of one shell have been found to do with names."""

    def __init__(self) -> None:
        self.read: dict[str, None] = {}  # ordered, so that an error names the first
        self.assigned: set[str] = set()
        self.tested: set[str] = set()
        self.functions: set[str] = set()
        self.programs: set[str] = set()

    def copy_definitions(self) -> ShellNames:
        names = ShellNames()
        names.assigned, names.tested = set(self.assigned), set(self.tested)
        names.functions, names.programs = set(self.functions), set(self.programs)
        return names

    def affects_checks(self) -> bool:
        return bool(self.functions) or not self.assigned.isdisjoint(self.read)

    def list_required(self) -> list[str]:
        optional_names = self.assigned | self.tested
        return [name for name in self.read if name not in optional_names]

    def add_arithmetic(self, text: str) -> None:
        for first, second in _ARITHMETIC_ASSIGNMENT_PATTERN.findall(text):
            self.assigned.add(first or second)

    def add_command(self, command: Command, program: str, arguments: list[str]) -> None:
        """Record the names that `command` defines, other than in its expansions."""
        if command.kind == "function":
            self.functions.add(command.name)
        elif command.name:
            self.assigned |= {command.name, f"{command.name}_PID"}
        self.programs.add(program)
        targets = [word.text for word in command.words if word.kind == "assignment"]
        if program in _DECLARING_PROGRAMS or program in _READING_PROGRAMS:
            targets += arguments
            if program in _DECLARING_PROGRAMS and any(map(_has_dynamic_name, arguments)):
                self.programs.add("eval")
        elif program in ("printf", "wait"):
            options = itertools.pairwise(arguments)
            targets += (name for option, name in options if option in ("-v", "-p"))
        elif program in ("let", "trap"):
            self.add_arithmetic(" ".join(arguments))
        elif program in ("test", "[") or command.kind == "test":
            self.tested.update(arguments)  # as in `-v name`
        self.assigned.update(m[1] for m in map(_ARGUMENT_NAME_PATTERN.match, targets) if m)
        if command.has_redirection:  # `{name}>file` assigns a descriptor
            self.assigned.update(text[1:-1] for text in arguments if text.startswith("{"))


def _has_dynamic_name(argument: str) -> bool:
    """Return whether a declaration has a form such as `export $(cat .env)` or `declare -n`."""
    return argument == "-n" or re.match(r"[^=]*[$`]", argument) is not None


class WordRewriter:
    """Guards a word's variables, and passes its command substitutions to `rewrite_command`."""

    def __init__(
        self, names: ShellNames, rewrite_command: Callable[[str], str], is_test: bool
    ) -> None:
        self._names, self._rewrite_command, self._is_test = names, rewrite_command, is_test

    def rewrite_word(self, text: str, is_heredoc: bool = False) -> str:
        if "$" not in text and "`" not in text:
            return text
        parse = brush.parse_heredoc if is_heredoc else brush.parse_word
        try:
            pieces = parse(mask_unsupported_syntax(text))
        except ValueError as error:
            raise ShellSyntaxError(str(error)) from None
        return self._rewrite_pieces(text, pieces, 0, len(text), False)

    def _rewrite_pieces(
        self,
        text: str,
        pieces: Iterable[brush.WordPieceWithSource],
        offset: int,
        end: int,
        is_quoted: bool,
    ) -> str:
        fragments = []
        for entry in pieces:
            source = text[entry.start : entry.end]
            match entry.piece:
                case WordPiece.DoubleQuotedSequence(inner) | WordPiece.GettextDoubleQuotedSequence(
                    inner
                ):
                    source = self._rewrite_pieces(text, inner, entry.start, entry.end, True)
                case WordPiece.ParameterExpansion(expansion):
                    # `$a{x,y}` reads `$ax` and `$ay`.
                    if is_quoted or source[1] == "{" or not text.startswith("{", entry.end):
                        source = self._rewrite_expansion(source, expansion)
                case WordPiece.CommandSubstitution():
                    source = f"$({self._rewrite_command(source[2:-1])})"
                case WordPiece.BackquotedCommandSubstitution():
                    source = self._rewrite_backquotes(source, is_quoted)
                case WordPiece.ArithmeticExpression():
                    self._names.add_arithmetic(source)
                    source = "$" + self.rewrite_word(source[1:], is_heredoc=True)
                case WordPiece.Text() if "$(" in source:
                    raise ShellSyntaxError(f"the end of the substitution in {source!r} is unclear")
            fragments += [text[offset : entry.start], source]
            offset = entry.end
        return "".join([*fragments, text[offset:end]])

    def _rewrite_backquotes(self, source: str, is_quoted: bool) -> str:
        escaped = r'[\\`$"]' if is_quoted else r"[\\`$]"
        command = self._rewrite_command(re.sub(rf"\\({escaped})", r"\1", source[1:-1]))
        return "`" + re.sub(r"[\\`]", r"\\\g<0>", command) + "`"

    def _rewrite_expansion(self, source: str, expansion: ParameterExpr) -> str:
        if source.endswith("}"):  # an operand or a subscript can have expansions of its own
            source = f"${{{self.rewrite_word(source[2:-1])}}}"
        parameter, names = getattr(expansion, "parameter", None), self._names
        if not (name := getattr(parameter, "name", "")):
            return source
        if isinstance(expansion, ParameterExpr.AssignDefaultValues):
            names.assigned.add(name)
        elif self._is_test or isinstance(expansion, _TESTING_EXPANSIONS):
            names.tested.add(name)
        else:
            names.read[name] = None
            # To bash, an empty array is unset.
            if name not in names.assigned and isinstance(parameter, brush.Parameter.Named):
                if source.strip("${}") == name:
                    return format_guard(name) or source
                return format_empty_guard(name) + source
        return source
