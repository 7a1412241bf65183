"""The syntax tree of shell text: brush-parser's, reduced to uniform nodes with exact offsets."""

import re
from typing import Literal, NamedTuple
lazy from collections.abc import Iterable, Iterator

import brush_parser as brush
from brush_parser import CompoundCommand, IoFileRedirectKind, IoFileRedirectTarget, IoRedirect

from hpcnb.errors import Error

_MAX_NESTING_DEPTH = 100  # the library has no limit, and overflows the stack
_NESTING_PATTERN = re.compile(r"([({]|\b(?:if|case|do)\s)|[)}]|\b(?:fi|esac|done)\b")
_SEPARATOR_PATTERN = re.compile(r"(?:[ \t;&]|\\\n|#.*)*")
_PREFIX_WINDOW = 200  # characters before a word that are searched for its operator or keyword
# Valid bash that the library misreads, and text of equal length that it reads correctly. Words
# are sliced from the original, so a replacement within quotes has no effect.
_SUBSTITUTIONS = [
    (re.compile(r"\bselect(?= +\w+( in\b|;))"), "for   "),
    (re.compile(r"\bfor( ?)\(\(( ?);;( ?)\)\)"), r"for \1\2\3xxxxx"),
    (re.compile(r"(?<=! )time(?= [^-])"), "    "),
    (re.compile(r"((?:\bcase \S+ in|;;|;&)\s*)\s(?!esac\b)(?=[^\s()]+( \| [^\s()]+)*\))"), r"\1("),
]
_OPENING_DELIMITERS = {
    "single quote": "'",
    "double quote": '"',
    "ANSI C quote": "$'",
    "backquote": "`",
    "variable expression": "${",
    "expansion": "$(",
    "escape sequence": "\\",
}
_READ_KINDS = (IoFileRedirectKind.Read, IoFileRedirectKind.DuplicateInput)

type WordKind = Literal[
    "argument", "assignment", "input", "output", "heredoc", "arithmetic", "process"
]
type CommandKind = Literal["simple", "test", "arithmetic", "subshell", "function", "block"]


class ShellSyntaxError(Error):
    """Text that the library cannot parse. `open_delimiter` is the innermost unclosed one."""

    def __init__(self, message: str, open_delimiter: str = "") -> None:
        super().__init__(message)
        self.open_delimiter = open_delimiter


class Word(NamedTuple):
    """`input` and `output` are the targets of redirections, and `process` follows `<` or `>`."""

    kind: WordKind
    start: int
    end: int
    text: str


class Body(NamedTuple):
    role: Literal["condition", "steps", "subshell", "function"]
    statements: list[Statement]


class Command:
    def __init__(self) -> None:
        self.kind: CommandKind = "block"
        self.start, self.end = -1, -1
        self.name = ""  # of a function, a loop's variable or a coprocess
        self.words: list[Word] = []
        self.bodies: list[Body] = []
        self.has_redirection = False

    def include_span(self, start: int, end: int) -> None:
        self.start, self.end = start if self.start < 0 else self.start, max(self.end, end)


class Pipeline(NamedTuple):
    operator: Literal["", "&&", "||"]  # the one before it
    start: int
    end: int
    is_negated: bool
    commands: list[Command]


class Statement(NamedTuple):
    """A list such as `a && b || c`."""

    pipelines: list[Pipeline]
    ampersand_end: int = 0  # the offset after its `&`, or 0 if it runs in the foreground


def mask_unsupported_syntax(text: str) -> str:
    if re.search("select|case|time|;;", text):
        for pattern, replacement in _SUBSTITUTIONS:
            text = pattern.sub(replacement, text)
    return text


def parse_program(text: str) -> brush.Program:
    if len(text) > _MAX_NESTING_DEPTH:
        depth = 0
        for opening in _NESTING_PATTERN.findall(text):
            if (depth := depth + 1 if opening else max(depth - 1, 0)) > _MAX_NESTING_DEPTH:
                raise ShellSyntaxError(f"it has more than {_MAX_NESTING_DEPTH} levels of nesting")
    try:
        return brush.parse_program(mask_unsupported_syntax(text))
    except ValueError as error:
        construct = re.match(r"unterminated (.+?) (?:at|near|\()", str(error))
        delimiter = _OPENING_DELIMITERS.get(construct[1], "") if construct else ""
        raise ShellSyntaxError(str(error), delimiter) from None


def parse_lines(text: str) -> list[list[Statement]]:
    """Return the statements of each top-level line, which is the unit that bash reads."""
    return _TreeBuilder(text, 0).build_lines(text)


def iter_commands(statements: Iterable[Statement]) -> Iterator[Command]:
    """Yield each command before those in its bodies. Words are not searched for substitutions."""
    for statement in statements:
        for pipeline in statement.pipelines:
            for command in pipeline.commands:
                yield command
                for body in command.bodies:
                    yield from iter_commands(body.statements)


class _TreeBuilder:
    """Converts the tree of a part of `source` that begins at `offset`."""

    def __init__(self, source: str, offset: int) -> None:
        self._source, self._offset = source, offset
        self._heredoc_ends: dict[int, int] = {}  # by the offset of the body

    def build_lines(self, text: str) -> list[list[Statement]]:
        program = parse_program(f"{text}\n" if text.endswith("\\") else text)
        return [self._build_statements(line) for line in program.complete_commands]

    def _get_span(self, location: brush.SourceSpan | None) -> tuple[int, int]:
        if location is None:
            raise ShellSyntaxError("a word has no location")
        start, end = location.start.index + self._offset, location.end.index + self._offset
        return start, min(end, len(self._source))

    def _find_prefix(self, pattern: str, offset: int) -> int:
        """Return the start of the token before `offset`, for which the library has no location."""
        match = re.compile(rf"(?:{pattern})(?:[ \t]|\\\n)*\Z").search(
            self._source, max(offset - _PREFIX_WINDOW, 0), offset
        )
        return match.start() if match else offset

    def _skip_separators(self, offset: int) -> int:
        while match := _SEPARATOR_PATTERN.match(self._source, offset):
            if not self._source.startswith("\n", offset := match.end()):
                break
            offset += 1
            while offset in self._heredoc_ends:
                offset = self._heredoc_ends[offset]
        return offset

    def _build_statements(self, node: brush.CompoundList | None) -> list[Statement]:
        statements = []
        for item in node.items if node else ():
            pipelines = [self._build_pipeline("", item.list.first)]
            for entry in item.list.additional:
                is_and = isinstance(entry, brush.AndOr.And)
                pipeline = entry.pipeline  # type: ignore[attr-defined]
                pipelines.append(self._build_pipeline("&&" if is_and else "||", pipeline))
            is_async = item.separator == brush.SeparatorOperator.Async
            ampersand_end = self._source.index("&", pipelines[-1].end) + 1 if is_async else 0
            statements.append(Statement(pipelines, ampersand_end))
        return statements

    def _build_pipeline(self, operator: Literal["", "&&", "||"], node: brush.Pipeline) -> Pipeline:
        commands = [self._build_command(Command(), command) for command in node.seq]
        if not commands:
            raise ShellSyntaxError("`time` or `!` has no command")
        start = commands[0].start
        if node.bang or node.timed:
            start = self._find_prefix(r"(?:(?:!|\btime(?:\s+-p)?)[ \t]*)+", start)
        return Pipeline(operator, start, commands[-1].end, node.bang, commands)

    def _build_command(self, command: Command, node: brush.Command) -> Command:
        redirections: brush.RedirectList | None = None
        match node:
            case brush.Command.Simple(simple):
                self._add_simple_command(command, simple)
            case brush.Command.Compound(compound, redirections):
                self._add_compound_command(command, compound)
            case brush.Command.ExtendedTest(test, redirections):
                command.kind = "test"
                command.include_span(*self._get_span(test.loc))
                self._add_test_words(command, test.expr)
            case brush.Command.Function(definition):
                start, end = self._get_span(definition.fname.loc)
                command.include_span(self._find_prefix(r"\bfunction", start), end)
                self._add_compound_command(body := Command(), definition.body.command)
                self._add_redirections(body, definition.body.redirects)
                command.kind, command.name = "function", definition.fname.value
                pipeline = Pipeline("", body.start, body.end, False, [body])
                command.bodies.append(Body("function", [Statement([pipeline])]))
                command.end = body.end
        self._add_redirections(command, redirections)
        return command

    def _add_word(
        self, command: Command, kind: WordKind, node: brush.Word | brush.SubshellCommand
    ) -> None:
        start, end = self._get_span(node.loc)
        text = self._source[start:end].lstrip(" \t")  # a span after `<<` can begin with a blank
        command.words.append(Word(kind, end - len(text), end, text))
        command.include_span(end - len(text), end)

    def _add_simple_command(self, command: Command, node: brush.SimpleCommand) -> None:
        command.kind, item_type = "simple", brush.CommandPrefixOrSuffixItem
        prefix = node.prefix.items if node.prefix else ()
        suffix = node.suffix.items if node.suffix else ()
        for index, item in enumerate((*prefix, node.word_or_name, *suffix)):
            match item:
                case item_type.Word(word) | (brush.Word() as word):
                    self._add_word(command, "argument", word)
                case item_type.AssignmentWord(_, word):
                    kind: WordKind = "assignment" if index < len(prefix) else "argument"
                    self._add_word(command, kind, word)
                case item_type.IoRedirect(redirection):
                    self._add_redirection(command, redirection)
                case item_type.ProcessSubstitution(_, subshell):
                    self._add_word(command, "process", subshell)

    def _add_redirections(self, command: Command, node: brush.RedirectList | None) -> None:
        for redirection in node.items if node else ():
            self._add_redirection(command, redirection)

    def _add_redirection(self, command: Command, node: IoRedirect) -> None:
        is_first, operator = command.start < 0, r"\d*(?:[<>]+[&|-]?)(?:\s+[<>])?"
        match node:
            case IoRedirect.File(_, kind, target):
                if isinstance(target, IoFileRedirectTarget.ProcessSubstitution):
                    self._add_word(command, "process", target.command)
                elif word := getattr(target, "word", None):  # the redirection of `|&` has none
                    self._add_word(command, "input" if kind in _READ_KINDS else "output", word)
            case IoRedirect.HereString(_, word):
                self._add_word(command, "input", word)
            case IoRedirect.OutputAndError(word, _):
                self._add_word(command, "output", word)
                operator = "&>>?"
            case IoRedirect.HereDocument(_, document):
                self._add_word(command, "input", document.here_end)
                start, end = self._get_span(document.doc.loc)
                self._heredoc_ends[start] = end
                if document.requires_expansion:
                    command.words.append(Word("heredoc", start, end, self._source[start:end]))
        command.has_redirection = True
        if is_first:
            command.start = self._find_prefix(operator, command.start)

    def _add_test_words(self, command: Command, node: object) -> None:
        if isinstance(node, brush.Word) and node.loc:
            self._add_word(command, "argument", node)
        elif isinstance(node, brush.Word):  # the operand of `=~` has no location
            start = self._source.find(node.value, command.words[-1].end, command.end)
            if start >= 0:
                command.words.append(Word("argument", start, start + len(node.value), node.value))
        for field in ("left", "right", "expr", "operand"):
            if (child := getattr(node, field, None)) is not None:
                self._add_test_words(command, child)

    def _add_compound_command(self, command: Command, compound: CompoundCommand) -> None:
        node = compound.command  # type: ignore[attr-defined]
        start, end = self._get_span(node.loc)
        command.include_span(start, end)

        def add_body(role: Literal["condition", "steps"], body: brush.CompoundList | None) -> None:
            command.bodies.append(Body(role, self._build_statements(body)))

        match node:
            case brush.SubshellCommand():
                command.kind = "subshell"
                command.bodies.append(Body("subshell", self._build_statements(node.list)))
            case brush.ArithmeticCommand():
                text = self._source[start:end]
                if text.startswith("((") and text.endswith("))"):
                    command.kind = "arithmetic"
                    command.words.append(Word("arithmetic", start, end, text))
                else:  # the library reads `( (a) )` as arithmetic
                    lines = _TreeBuilder(self._source, start + 1).build_lines(text[1:-1])
                    command.kind = "subshell"
                    command.bodies.append(Body("subshell", [*line for line in lines]))
            case brush.BraceGroupCommand():
                add_body("steps", node.list)
            case brush.ForClauseCommand():
                command.name = node.variable_name
                for word in node.values or ():
                    self._add_word(command, "argument", word)
                add_body("steps", node.body.list)
            case brush.ArithmeticForClauseCommand():
                end = self._get_span(node.body.loc)[0]
                command.words.append(Word("arithmetic", start, end, self._source[start:end]))
                add_body("steps", node.body.list)
            case brush.WhileOrUntilClauseCommand():
                add_body("condition", node.condition)
                add_body("steps", node.body.list)
            case brush.CaseClauseCommand():
                self._add_word(command, "argument", node.value)
                for item in node.cases:
                    for word in item.patterns:
                        self._add_word(command, "argument", word)
                    add_body("steps", item.cmd)
            case brush.IfClauseCommand():
                add_body("condition", node.condition)
                add_body("steps", node.then)
                for clause in node.elses or ():
                    add_body("condition", clause.condition)
                    add_body("steps", clause.body)
                # The library's location covers only `if`.
                last_pipeline = command.bodies[-1].statements[-1].pipelines[-1]
                command.end = self._skip_separators(last_pipeline.end) + len("fi")
            case brush.CoprocessCommand():
                self._build_command(command, node.body)
                command.kind, command.name = "block", node.name.value if node.name else "COPROC"
