"""One segment of one run: prepare its directory, run its script, and determine the outcome."""

import os
import time

from hpcnb.engine.allocation import DETACHED_REASON, Allocation
from hpcnb.engine.grant import NO_GRANT
from hpcnb.engine.launchers import Launcher
from hpcnb.engine.preconditions import check_preconditions, restart_if_directory_is_lost
from hpcnb.engine.preparation import describe_call, prepare_run_directory
from hpcnb.engine.script_execution import ScriptExecution
from hpcnb.engine.shell_process import ShellProcess
from hpcnb.experiment.settings import CompletionSettings
from hpcnb.ledger.manifest import RunAssignment
from hpcnb.runs import layout
from hpcnb.runs.outcome import SegmentResult, conclude_segment
from hpcnb.runs.script import render_run_script
from hpcnb.runs.states import FAILED, RunState
from hpcnb.system import files
from hpcnb.system.durability import sync_files
from hpcnb.system.log import log_os_errors
lazy from hpcnb.engine.source_checks import NamedFileRecorder
lazy from hpcnb.engine.trial_supervisor import supervise_trial
lazy from hpcnb.runs.completion import apply_completion_settings
lazy from hpcnb.runs.directory import remove_unused_directory
lazy from hpcnb.runs.recovery import recover_from_engine_error
lazy from hpcnb.system.oom_kills import count_oom_kills

_NO_COMPLETION_TESTS = CompletionSettings()


class Segment:
    """`execute_segment` blocks a worker thread until the run has no process left."""

    def __init__(
        self,
        allocation: Allocation,
        assignment: RunAssignment,
        run: RunState,
        parents: tuple[str, ...],
        starts_allocation: bool = True,
    ) -> None:
        self.assignment, self.settings = assignment, assignment.group.settings
        # With no limit on the job, each run's walltime counts from its own start.
        self.result = SegmentResult(
            had_full_walltime=starts_allocation or not allocation.time_limit
        )
        self.grant = NO_GRANT  # a pool replaces it before the segment is executed
        self.run = run  # as claimed, and then as started
        self._allocation, self._claimed_run, self._parents = allocation, run, parents
        self._run_directory = f"{allocation.dest_dir}/{run.turn.run}"
        self.shell = ShellProcess(allocation, assignment, self.result)
        self.execution: ScriptExecution  # once it is prepared
        self.start_time, self._excluded_seconds = time.monotonic(), 0.0
        self._file_recorder: NamedFileRecorder | None = None
        self._ended_run: RunState | None = None  # before its outcome was concluded

    def execute_segment(self) -> RunState:
        """Execute the segment, which must be claimed, and return the run's next state."""
        return self.prepare_segment() or self.finish_segment(None)

    def prepare_segment(self) -> RunState | None:
        """Return the run's next state if it cannot start. Otherwise `run` is a running one."""
        allocation, assignment, sources = self._allocation, self.assignment, self.assignment.sources
        run = self.run = self.run.update_execution(
            job=allocation.job, job_id=allocation.job_id, host=allocation.host
        )
        try:
            if run.attempt.segment > 1:
                if restarted_run := restart_if_directory_is_lost(allocation.dest_dir, run):
                    return restarted_run
            preconditions = check_preconditions(allocation, assignment, self._parents)
            if preconditions.failure_reason:
                return run.record_outcome(FAILED, preconditions.failure_reason)
            if sources.files or sources.globs or assignment.program.function:
                self._file_recorder = allocation.source_checker.create_file_recorder(assignment)
                run = self._file_recorder.record_start(run)
            call_text, call_data = describe_call(allocation.dest_dir, assignment)
            script = render_run_script(assignment, call_text)
            backup_name = prepare_run_directory(
                allocation.dest_dir, assignment, script, call_data, preconditions.snapshot
            )
        except OSError as error:
            return self._handle_error(error)
        self.run = run.start_segment(time.time(), backup_name)
        self.execution = ScriptExecution(
            allocation, assignment, self.shell, self.result, script, call_text,
            preconditions.parents_file,
        )  # fmt: skip
        return None

    def withdraw_segment(self) -> RunState:
        """Undo `prepare_segment`, for a first segment whose process has not started."""
        if not self._allocation.check_detachment():
            with log_os_errors(f"remove {self._run_directory}"):
                arguments = self.run.turn.run, self.run.attempt.backup_name
                remove_unused_directory(self._allocation.dest_dir, *arguments)
        return self._claimed_run.requeue_segment(self._claimed_run.reason)

    def finish_segment(self, launcher: Launcher | None) -> RunState:
        """Return the run's next state. With a `launcher`, the caller has recorded its start."""
        allocation = self._allocation
        try:
            if launcher:
                self._excluded_seconds += launcher.start_time - self.start_time
                self.execution.run_script(launcher)
            else:
                records = [self.run.to_record()]
                files.retry_transient_errors(allocation.journal.append_records, records)
                self._start_and_run_script()
            if not allocation.is_detached:
                if self._file_recorder:
                    self.run = self._file_recorder.record_end(self.run)
                self._check_postconditions()
        except OSError as error:
            if recovered_run := self._handle_error(error):
                return recovered_run
        end_time = (launcher and launcher.end_time) or time.monotonic()
        seconds = max(end_time - self.start_time - self._excluded_seconds, 0)
        seconds = round(self.run.execution.seconds + seconds, 4)
        self._ended_run = self.run.update_execution(ended=time.time(), seconds=seconds)
        return conclude_segment(self._ended_run, self.result, self.settings)

    def _start_and_run_script(self) -> None:
        counts_oom_kills = bool(self.settings.execution.max_mem_request)
        oom_kill_count = count_oom_kills() if counts_oom_kills else 0
        if self.assignment.search:
            with supervise_trial(self._allocation, self.assignment, self.shell, self.result):
                self._launch_script()
        else:
            self._launch_script()
        self.result.had_oom_kill = counts_oom_kills and count_oom_kills() > oom_kill_count

    def _launch_script(self) -> None:
        self.execution.prepare_process()
        if launcher := self.execution.create_launcher(self.grant):
            self.execution.run_script(launcher)
        else:
            self.result.restore_failed = True

    def _handle_error(self, error: OSError) -> RunState | None:
        """Return the run's next state, or None if `result` now has its failure."""
        if self._allocation.check_detachment():
            return self.run.record_outcome(FAILED, DETACHED_REASON)
        if not (self.shell.has_exited and error.errno in files.FULL_DISK_ERRORS):
            return self._recover_from_error(error)
        # The program may be what filled the disk, so it is not restarted.
        self.result.error_message = f"its files could not be stored: {error.strerror}"
        return None

    def _recover_from_error(self, error: OSError) -> RunState:
        self._allocation.discard_snapshots()
        reason = f"hpcnb could not run it on {self._allocation.host}: {error}"
        time.sleep(1)  # otherwise a faulty node would exhaust every run's restarts at once
        has_checkpoint = layout.has_checkpoint(self._run_directory)
        return recover_from_engine_error(self.run, reason, has_checkpoint)

    def revise_if_data_is_lost(self) -> RunState | None:
        """Sync each file of an ended segment. If one has lost data, return the run's true state."""
        if not self._ended_run or self._allocation.is_detached:
            return None
        try:
            sync_files(self._run_directory)
        except OSError as error:
            name, result = os.path.relpath(error.filename, self._run_directory), self.result
            result.error_message = f"its file {name} could not be stored: {error.strerror}"
            result.interrupted = result.has_checkpoint = result.is_extinct = False
            result.failed_steps, result.exit_status = [], 0
        else:
            return None
        # A continuation would build on the incomplete file.
        with log_os_errors(f"discard the checkpoint in {self._run_directory}", FileNotFoundError):
            os.rename(
                f"{self._run_directory}/{layout.CHECKPOINT_DIRECTORY}",
                f"{self._run_directory}/{layout.DISCARDED_CHECKPOINT_DIRECTORY}",
            )
        return conclude_segment(self._ended_run, result, self.settings)

    def exclude_suspension(self, seconds: float) -> None:
        self._excluded_seconds += seconds
        self.shell.stop_time += seconds
        self.shell.kill_time += seconds

    def _check_postconditions(self) -> None:
        allocation, result = self._allocation, self.result
        if self.settings.files.inputs:
            if path := allocation.source_checker.find_modified_input(self.assignment):
                result.error_message = f"its input {path} was modified, but inputs are read-only"
        if self.assignment.program.function and result.is_successful:
            if not layout.find_result_path(self._run_directory):
                result.error_message = "the function's process exited without returning a value"
        if self.settings.completion != _NO_COMPLETION_TESTS:
            apply_completion_settings(result, allocation.dest_dir, self.assignment)
