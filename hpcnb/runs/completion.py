"""Completion tests, for programs that can exit 0 before they have finished."""

import glob
import re
lazy import subprocess
lazy from collections.abc import Callable
lazy from pathlib import Path

import msgspec

from hpcnb.errors import Error
from hpcnb.experiment import avida
from hpcnb.experiment.literals import RunValues, format_run_variables
from hpcnb.experiment.shell import substitute_variables
from hpcnb.ledger.paths import get_ledger_path
from hpcnb.runs.log_files import read_log_tail
from hpcnb.runs.states import DONE, EXTINCT, FAILED, RunStatus
lazy from hpcnb.ledger.manifest import RunAssignment
lazy from hpcnb.runs.outcome import SegmentResult

_SEARCHED_LOG_BYTES = 2**20
INCOMPLETE_REASON = "incomplete: the function `complete` returned false"

type Verdict = tuple[RunStatus, str]


def read_log_end(run_directory: str) -> str:
    """Return the part of a run's log that completion tests search."""
    return read_log_tail(run_directory, _SEARCHED_LOG_BYTES)


class CompletionTest(msgspec.Struct, frozen=True):
    """The conditions that a complete run meets. With none set, the test is false."""

    updates: float | None = None
    generations: float | None = None
    expect_file: str | None = None
    expect_log: str | None = None
    complete: Callable[[Path], object] | None = None

    def __post_init__(self) -> None:
        try:
            re.compile(self.expect_log or "")
        except re.error as error:
            raise Error(f"expect_log is not a regular expression: {error}") from None
        for target in (self.updates, self.generations):
            if target is not None and not (isinstance(target, int | float) and target >= 0):
                raise Error(f"updates and generations must be non-negative numbers, not {target!r}")

    @property
    def is_avida(self) -> bool:
        return self.updates is not None or self.generations is not None

    def __bool__(self) -> bool:
        return self.is_avida or bool(self.expect_file or self.expect_log or self.complete)

    def evaluate_run(self, run_directory: str, run: RunValues) -> Verdict:
        """Return `done`, `extinct` or `failed`, with the reason."""
        log = read_log_end(run_directory) if self.is_avida or self.expect_log else ""
        if self.is_avida and (verdict := self._check_avida_progress(log)):
            return verdict
        if self.expect_file:
            texts = format_run_variables(run)
            escaped_texts = {name: glob.escape(text) for name, text in texts.items()}
            pattern = substitute_variables(self.expect_file, escaped_texts)
            if not glob.glob(pattern, root_dir=run_directory, include_hidden=True):
                return FAILED, f"incomplete: it has no {pattern}"
        if self.expect_log and not re.search(self.expect_log, log, re.MULTILINE):
            return FAILED, f"incomplete: the end of its log does not match {self.expect_log}"
        if self.complete:
            try:
                is_complete = self.complete(Path(run_directory))
            except Exception as error:
                raise Error(f"the completion test failed on {run_directory}: {error!r}") from error
            if not is_complete:
                return FAILED, INCOMPLETE_REASON
        return DONE, ""

    def _check_avida_progress(self, log: str) -> Verdict | None:
        if not (progress := avida.parse_last_progress(log)):
            return FAILED, "incomplete: its log has no Avida progress line"
        if self.generations is not None:
            unit, reached, target = "generation", progress.generation, self.generations
        else:
            unit, reached, target = "update", progress.update, self.updates or 0
        if reached >= target:
            return None
        if progress.extinct:
            return EXTINCT, f"its population died out at {unit} {reached:.10g}"
        return FAILED, f"incomplete: it stopped at {unit} {reached:.10g} of {target:.10g}"


def apply_completion_settings(
    result: SegmentResult, dest_dir: str, assignment: RunAssignment
) -> None:
    """Test a run that would otherwise be done, and add a negative verdict to `result`."""
    if not result.is_successful:
        return
    settings = assignment.group.settings.completion
    run_directory = f"{dest_dir}/{assignment.record.run}"
    test = CompletionTest(
        settings.expect_updates,
        settings.expect_generations,
        settings.expect_file,
        settings.expect_log,
    )
    status, reason = test.evaluate_run(run_directory, assignment.spec)
    if status == DONE and settings.completion_function:
        # The user's function may import anything, or crash, so it gets a process of its own.
        function_path = get_ledger_path(dest_dir, "private", settings.completion_function)
        command = [assignment.python, "-P", "-m", "hpcnb.engine.completion", function_path]
        process = subprocess.run(command, cwd=run_directory, capture_output=True)
        if process.returncode:
            reason = process.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
            status, reason = FAILED, reason or "the completion test was killed"
    if status != DONE:
        result.error_message, result.is_extinct = reason, status == EXTINCT
