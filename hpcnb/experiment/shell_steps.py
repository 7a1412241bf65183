"""Inserting a check after each step of a command, without changing what the command does."""

import itertools
import re
import shlex

from hpcnb.experiment.shell_hooks import format_call, format_label
from hpcnb.experiment.shell_syntax import Body, Command, Pipeline, Statement, Word, parse_lines
from hpcnb.experiment.shell_words import ShellNames, WordRewriter

_MAX_LIST_LABEL_LENGTH = 100  # of `a && b`; a longer list is named by the part that failed
_TEST_PROGRAMS = frozenset(("test", "["))
_NONRETURNING_PROGRAMS = frozenset(("exit", "return", "break", "continue"))
_EXITING_HANDLER_PATTERN = re.compile(r"(?:\{[^|&]{0,200}(?:>&2[^|&]{0,200})?)?\bexit\b(?! 0)")
_TEST_PATTERN = re.compile(r"(?:\[\[?|test|grep -q\w*)\s")
_JUMP_PATTERN = re.compile(r"(?:exit|return|break|continue)(?![^\s;)])")
_LET_PATTERN = re.compile(r"let\s")
_BACKGROUND_PATTERN = re.compile(r"(?<![&<>|])&(?![&>])")
_TRACE_PATTERN = re.compile(r"\bset\s+(?:-\w+\s+){0,9}-\w*x|\bxtrace\b")
_PRINTED_FUNCTION_PATTERN = re.compile(r"\b(?:declare|typeset) -p?f\b")


class StepRewriter:
    """Rewrites the texts of one shell. `shell_text` is all of them, and `names` is updated."""

    def __init__(self, names: ShellNames, shell_text: str) -> None:
        self._names = names
        self._has_jobs = bool(_BACKGROUND_PATTERN.search(shell_text))
        self._is_traced = bool(_TRACE_PATTERN.search(shell_text))
        self._reads_pipe_status = "PIPESTATUS" in shell_text
        # The output of `declare -f` may run in a shell that lacks hpcnb's functions.
        self._checks_functions = not _PRINTED_FUNCTION_PATTERN.search(shell_text)
        self._text = ""
        self._edits: list[tuple[int, int, str]] = []  # start, end and replacement
        self._exempt_count = 0  # of the statements whose nonzero status is no failure

    def rewrite_text(self, text: str, is_condition: bool = False, is_nested: bool = False) -> str:
        outer_state = self._text, self._edits
        self._text, self._edits = text, []
        lines = parse_lines(text)
        if is_nested:
            body = Body("subshell", [*line for line in lines])
            # `$(<file)` reads the file only if nothing else is in the substitution.
            self._visit_body(body, is_condition, text.lstrip().startswith("<"))
        elif lines:
            self._visit_lines(lines)
        fragments, offset = [], 0
        for start, end, replacement in sorted(self._edits, key=lambda edit: edit[:2]):
            fragments += [text[offset:start], replacement]
            offset = end
        self._text, self._edits = outer_state
        return "".join([*fragments, text[offset:]])

    def _rewrite_substitution(self, text: str, is_condition: bool) -> str:
        checked_text = self.rewrite_text(text, is_condition, is_nested=True)
        # bash 5.2 stores a substitution as reprinted text, which loses a `;` after a heredoc.
        has_heredoc = re.search(r"(?<!<)<<(?!<).*\n", text)
        return f"eval {shlex.quote(checked_text)}" if has_heredoc else checked_text

    def _insert_text(self, offset: int, text: str) -> None:
        self._edits.append((offset, offset, text))

    def _format_call(self, call: str) -> str:
        text = format_call(call)
        return f"{{ {text}; }} 2>/dev/null" if self._is_traced else text

    def _format_label(self, start: int, end: int) -> str:
        return format_label(self._text[start:end])

    def _visit_lines(self, lines: list[list[Statement]]) -> None:
        for line, next_line in itertools.zip_longest(lines, lines[1:]):
            exempt_count = self._exempt_count
            for statement in line:
                self._visit_statement(statement, False)
            # An error in an expansion, such as `$((1 / 0))`, skips the rest of the line.
            start, end = line[0].pipelines[0].start, line[-1].pipelines[-1].end
            if next_line and exempt_count == self._exempt_count and not self._reads_pipe_status:
                if re.search(r"\(\(|\$\{|\$\[", self._text[start:end]):
                    call = self._format_call(f"hpcnb_check {self._format_label(start, end)}")
                    self._insert_text(next_line[0].pipelines[0].start, f"{call}; ")
        self._reap_jobs_after(lines[-1][-1])

    def _visit_body(self, body: Body, is_condition: bool, is_status_checked: bool) -> None:
        if body.role == "function" and not self._checks_functions:
            edit_count = len(self._edits)
            self._visit_body(Body("steps", body.statements), False, False)
            del self._edits[edit_count:]
            return
        is_condition = body.role == "condition" or (is_condition and body.role != "function")
        for statement in body.statements:
            # With no check after it, a subshell's last program replaces it, and `kill` reaches it.
            is_tail = is_status_checked and statement is body.statements[-1]
            self._visit_statement(statement, is_condition, is_tail)
        if body.role == "subshell" and body.statements and self._has_jobs:
            start, last = body.statements[0].pipelines[0].start, body.statements[-1]
            if _BACKGROUND_PATTERN.search(self._text, start, last.pipelines[-1].end):
                self._reap_jobs_after(last)

    def _reap_jobs_after(self, statement: Statement) -> None:
        if self._has_jobs:
            call = self._format_call("hpcnb_reap_jobs")
            if statement.ampersand_end:
                self._insert_text(statement.ampersand_end, f" {call};")
            else:
                self._insert_text(statement.pipelines[-1].end, f"; {call}")

    def _visit_statement(
        self, statement: Statement, is_condition: bool, is_tail: bool = False
    ) -> None:
        pipelines = statement.pipelines
        last_or_index = max(
            (index for index, entry in enumerate(pipelines) if entry.operator == "||"), default=0
        )
        for index, pipeline in enumerate(pipelines):
            is_last = index == len(pipelines) - 1
            is_exempt = is_condition or pipeline.is_negated or index < last_or_index
            if self._is_control_flow(pipeline, pipelines[-1]):
                is_exempt = True
                self._exempt_count += 1
            if statement.ampersand_end and len(pipelines) == 1:
                self._visit_background_pipeline(pipeline, is_exempt)
                continue
            opening_index, exempt_count = len(self._edits), self._exempt_count
            self._insert_text(pipeline.start, "")
            programs = [self._visit_command(command, is_exempt) for command in pipeline.commands]
            if len(programs) > 1:
                # bash skips `|| exit` if only an earlier stage failed, but the intent is clear.
                if not (is_last or is_condition or pipeline.is_negated):
                    if (handler := pipelines[index + 1]).operator == "||":
                        is_exempt = not _EXITING_HANDLER_PATTERN.match(self._text, handler.start)
            elif (is_last and (is_tail or statement.ampersand_end)) or not self._needs_check(
                pipeline, programs[0], exempt_count
            ):
                continue
            is_short = pipelines[-1].end - pipelines[0].start < _MAX_LIST_LABEL_LENGTH
            first, last = (pipelines[0], pipelines[-1]) if is_short else (pipeline, pipeline)
            check = self._format_check(
                pipeline, self._format_label(first.start, last.end), is_exempt
            )
            if len(pipelines) > 1:
                self._edits[opening_index] = (pipeline.start, pipeline.start, "{ ")
                check += "; }"
            self._insert_text(pipeline.end, check)
        if statement.ampersand_end and not is_condition:
            label = self._format_label(pipelines[0].start, pipelines[-1].end)
            call = self._format_call(f"hpcnb_add_job {label}")
            self._insert_text(statement.ampersand_end, f" {call};")

    def _is_control_flow(self, pipeline: Pipeline, last: Pipeline) -> bool:
        """Return whether it is `let`, or the test of a list such as `[ -f x ] && continue`."""
        if len(pipeline.commands) > 1:
            return False
        is_jump = last.operator == "&&" and _JUMP_PATTERN.match(self._text, last.start)
        is_test = is_jump and _TEST_PATTERN.match(self._text, pipeline.start)
        return bool(is_test or _LET_PATTERN.match(self._text, pipeline.start))

    def _needs_check(self, pipeline: Pipeline, program: str, exempt_count: int) -> bool:
        """Return whether the status of a pipeline of one command has to be examined."""
        command = pipeline.commands[0]
        if pipeline.is_negated or command.kind == "arithmetic":
            self._exempt_count += 1
            return False
        if command.kind == "block":  # its steps have checks, but its redirection may fail
            return command.has_redirection and exempt_count == self._exempt_count
        return command.kind != "function" and program not in _NONRETURNING_PROGRAMS

    def _format_check(self, pipeline: Pipeline, label: str, is_exempt: bool) -> str:
        stage_count = len(pipeline.commands)
        call = f"{'hpcnb_check_condition' if is_exempt else 'hpcnb_check'} {label}"
        if stage_count == 1:
            return f"; {self._format_call(call)}"
        check = "; " + self._format_call(f'{call} "${{PIPESTATUS[@]}}"')
        if self._reads_pipe_status:  # an empty `case` changes neither PIPESTATUS nor `$_`
            stages = (f'(exit "${{hpcnb_statuses[{index}]}}")' for index in range(stage_count))
            replay = f"{'! ' if pipeline.is_negated else ''}{' | '.join(stages)}"
            check += f"; {{ {replay} && case x in esac; }} 2>/dev/null"
        return check

    def _visit_background_pipeline(self, pipeline: Pipeline, is_exempt: bool) -> None:
        """A job's status is its last stage's, so each earlier stage checks itself."""
        for command in pipeline.commands:
            is_wrapped = not is_exempt and command is not pipeline.commands[-1]
            if is_wrapped:
                self._insert_text(command.start, f"{{ {self._format_call('hpcnb_start_stage')}; ")
            self._visit_command(command, is_exempt)
            if is_wrapped:
                call = f"hpcnb_wait_for_stage {self._format_label(command.start, command.end)}"
                self._insert_text(command.end, f" <&0 & {self._format_call(call)}; }}")

    def _visit_command(self, command: Command, is_condition: bool) -> str:
        """Return the name of the command's program, or ""."""
        words = [word for word in command.words if word.kind == "argument"]
        program = ""
        if command.kind == "simple" and words:
            if len(words) > 1 and words[0].text in ("builtin", "command", "time"):
                if (prefix := words.pop(0)).text != "time" and words[0].text == "wait":
                    self._edits.append((prefix.start, prefix.end, ""))  # for hpcnb's `wait`
            program = words.pop(0).text
        self._names.add_command(command, program, [word.text for word in words])
        closing = self._prepare_program(command, program, words, is_condition)
        is_case = self._text.startswith("case", command.start) and command.kind == "block"
        is_test = is_case or command.kind == "test" or program in _TEST_PROGRAMS
        rewriter = WordRewriter(
            self._names, lambda text: self._rewrite_substitution(text, is_condition), is_test
        )
        for word in command.words:
            if word.kind == "arithmetic":
                self._names.add_arithmetic(word.text)
            if word.kind == "process":
                text = f"({self._rewrite_substitution(word.text[1:-1], is_condition)})"
            else:
                text = rewriter.rewrite_word(word.text, word.kind in ("heredoc", "arithmetic"))
            if text != word.text:
                self._edits.append((word.start, word.end, text))
        for body in command.bodies:
            self._visit_body(body, is_condition, command.kind == "subshell")
        if closing:
            self._insert_text(command.end, closing)
        return program

    def _prepare_program(
        self, command: Command, program: str, arguments: list[Word], is_condition: bool
    ) -> str:
        """Insert what precedes particular programs, and return the text that follows them."""
        functions = self._names.functions
        if is_condition and functions and (program in functions or program == "eval"):
            self._insert_text(command.start, "hpcnb_in_condition=1 ")
        elif is_condition and functions and re.fullmatch(r'"?\$\{?[\w@]+\}?"?', program):
            # If the variable is empty, there is no command, and the assignment persists.
            self._insert_text(command.start, f"hpcnb_in_condition={program} ")
        elif self._has_jobs and (program == "exit" or (program == "exec" and arguments)):
            self._insert_text(command.start, f"{{ {self._format_call('hpcnb_reap_jobs')}; ")
            return "; }"
        elif program == "trap" and "ERR" in (word.text.upper() for word in arguments[1:]):
            # The handler may exit before the step's check, so it records the failure first.
            handler = arguments[arguments[0].text == "--"]
            if not re.match(r"""-|''$|""$""", handler.text):
                call = self._format_call('hpcnb_handle_error "$BASH_COMMAND"')
                self._insert_text(handler.start, f"'{call}; '")
        return ""
