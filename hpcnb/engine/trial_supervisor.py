"""An engine's part in a search: evaluating the pruner, concluding trials and releasing more."""

import contextlib
import os
import threading
import time
lazy from collections.abc import Iterator
lazy from typing import Any

from msgspec.structs import replace

from hpcnb.engine.allocation import Allocation
from hpcnb.engine.shell_process import ShellProcess
from hpcnb.errors import Error
from hpcnb.ledger.manifest import RunAssignment
from hpcnb.ledger.store import open_ledger
from hpcnb.runs.outcome import SegmentResult
from hpcnb.runs.trial_reports import REPORTS_FILE, VERDICT_FILE, Reports, write_verdict
from hpcnb.runs.trial_results import conclude_trial, read_stored_result, write_result
from hpcnb.search.history import TrialSummary, list_trials
from hpcnb.system import files
from hpcnb.system.log import log_debug, log_os_errors
lazy from hpcnb.search.pickles import load_search_object
lazy from hpcnb.search.release import release_trials
lazy from hpcnb.search.studies import evaluate_pruner

_POLL_SECONDS = 0.01
_HISTORY_MAX_AGE_SECONDS = 0.5
_PRUNED_EXIT_SECONDS = 2  # for a pruned command to exit by itself
_LOCK_TIMEOUT_SECONDS = 120
_STOP_REASON = "stopped, as it was pruned"


@contextlib.contextmanager
def supervise_trial(
    allocation: Allocation, assignment: RunAssignment, shell: ShellProcess, result: SegmentResult
) -> Iterator[None]:
    """Surround the execution of a trial's segment, whose directory is prepared."""
    assert assignment.search
    run_directory = f"{allocation.dest_dir}/{assignment.record.run}"
    if assignment.search.pruner_file:
        with _PrunerThread(allocation, assignment, shell, result):
            yield
    else:
        yield
    if not allocation.is_detached:
        files.remove_if_exists(f"{run_directory}/{VERDICT_FILE}")
        conclude_trial(result, run_directory, assignment)


def release_next_trials(allocation: Allocation) -> None:
    """Fill the slots that a pool's recorded outcomes have freed. After an error, a step does."""
    if allocation.is_interrupted or allocation.check_detachment():
        return
    ledger = open_ledger(allocation.dest_dir)
    try:
        with ledger.try_lock(_LOCK_TIMEOUT_SECONDS) as is_acquired:
            if is_acquired:
                release_trials(ledger)
    except (Error, OSError) as error:
        log_debug("could not release trials: %s", error)


class _PrunerThread:
    """Answers each report of one segment with a verdict."""

    def __init__(
        self,
        allocation: Allocation,
        assignment: RunAssignment,
        shell: ShellProcess,
        result: SegmentResult,
    ) -> None:
        assert assignment.search
        self._allocation, self._search, self._shell = allocation, assignment.search, shell
        self._run, self._is_function = assignment.record.run, bool(assignment.program.function)
        self._run_directory = f"{allocation.dest_dir}/{self._run}"
        self._segment_result, self._result = result, read_stored_result(self._run_directory)
        self._reports, self._error_message = Reports(), ""
        self._pruner: Any = None
        self._history: list[TrialSummary] = []
        self._history_expiry_time = 0.0
        self._has_ended, self._has_stopped_command = threading.Event(), False
        self._thread = threading.Thread(target=self._answer_reports, daemon=True)

    def __enter__(self) -> None:
        self._reports.read_new_reports(self._run_directory)
        write_verdict(self._run_directory, self._reports.offset, self._result.is_pruned)
        self._thread.start()

    def __exit__(self, *_exception: object) -> None:
        self._has_ended.set()
        self._thread.join()
        result = self._segment_result
        if self._has_stopped_command and result.cancel_reason is _STOP_REASON:
            result.cancel_reason = ""
        result.error_message = result.error_message or self._error_message
        if self._result.is_pruned and not self._allocation.is_detached:
            write_result(self._run_directory, self._result)  # a scratch copy may have replaced it

    def _answer_reports(self) -> None:
        try:  # this imports Optuna, while the trial starts
            ledger = open_ledger(self._allocation.dest_dir)
            self._pruner = load_search_object(ledger, self._search.pruner_file)
        except Exception as error:  # unpickling can raise any exception
            self._error_message = f"the pruner cannot be loaded: {type(error).__name__}: {error}"
        while not (self._result.is_pruned or self._has_ended.wait(_POLL_SECONDS)):
            directory = self._shell.working_directory
            with log_os_errors(f"answer the reports in {directory}", FileNotFoundError):
                if os.path.getsize(f"{directory}/{REPORTS_FILE}") > self._reports.offset:
                    self._answer_new_reports(directory)
        if not (self._is_function or self._has_ended.wait(_PRUNED_EXIT_SECONDS)):
            self._has_stopped_command = True
            self._segment_result.cancel_reason = self._segment_result.cancel_reason or _STOP_REASON

    def _answer_new_reports(self, directory: str) -> None:
        reports = self._reports
        previous_values = dict(reports.intermediate_values)
        reports.read_new_reports(directory)
        try:
            if reports.intermediate_values != previous_values and not self._error_message:
                self._evaluate_pruner()
        finally:
            write_verdict(directory, reports.offset, self._result.is_pruned)

    def _evaluate_pruner(self) -> None:
        result = replace(self._result, intermediate_values=dict(self._reports.intermediate_values))
        ledger = open_ledger(self._allocation.dest_dir)
        if time.monotonic() > self._history_expiry_time:
            try:
                with ledger.thread_lock:
                    state = ledger.refresh_state()
                    self._history = list_trials(ledger.dest_dir, state, self._search.name)
            except Error as error:  # the trial continues, and its next report tries again
                log_debug("could not read the ledger: %s", error)
                return
            self._history_expiry_time = time.monotonic() + _HISTORY_MAX_AGE_SECONDS
        try:
            result = evaluate_pruner(self._search, self._pruner, self._history, self._run, result)
        except Exception as error:  # a user's pruner can raise any exception
            self._error_message = f"the pruner failed: {type(error).__name__}: {error}"
            return
        has_new_attributes = result.attributes != self._result.attributes
        self._result = result
        if has_new_attributes or result.is_pruned:  # the pruners of other trials read them
            write_result(self._run_directory, result)
