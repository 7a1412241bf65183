"""Executing a segment's script in its prepared directory, and inspecting what it has left."""

import contextlib
import math
import os
import time

from hpcnb.engine.allocation import DETACHED_REASON, Allocation
from hpcnb.engine.grant import ResourceGrant
from hpcnb.engine.launchers import Launcher, ShellLauncher
from hpcnb.engine.log_file import LogFile
from hpcnb.engine.shell_process import ShellProcess
from hpcnb.ledger.manifest import RunAssignment
from hpcnb.runs import layout
from hpcnb.runs.inspection import (
    SegmentBaseline,
    inspect_checkpoint,
    inspect_steps,
    read_baseline,
    restore_script,
)
from hpcnb.runs.outcome import SegmentResult
from hpcnb.runs.parents import PARENTS_VARIABLE
from hpcnb.runs.script import has_single_step
from hpcnb.runs.script_functions import FAILURES_VARIABLE
from hpcnb.system import files, process_tags
lazy from hpcnb.engine.dmtcp import DmtcpSession
lazy from hpcnb.engine.fork_launcher import build_call_variables, create_fork_launcher
lazy from hpcnb.engine.scratch import ScratchDirectory

_SCRIPT_VARIABLE = "HPCNB_SCRIPT"
_MAX_INLINE_SCRIPT_LENGTH = 8192


def _read_file_version(path: str) -> tuple[int, int] | None:
    try:
        metadata = os.stat(path)
    except FileNotFoundError:
        return None
    return metadata.st_ctime_ns, metadata.st_size


class ScriptExecution:
    """What it observes goes into `result`."""

    def __init__(
        self,
        allocation: Allocation,
        assignment: RunAssignment,
        shell: ShellProcess,
        result: SegmentResult,
        script: str,
        call_text: str,
        parents_file: str,
    ) -> None:
        self._allocation, self._assignment = allocation, assignment
        self._shell, self._result, self._settings = shell, result, assignment.group.settings
        self._script, self._call_text, self._parents_file = script, call_text, parents_file
        self._run_directory = shell.working_directory
        self._failures_path: str | None = None  # as `inspect_steps` takes it
        if self._settings.execution.checkpoint != "dmtcp":  # it restores an old environment
            has_checks = not has_single_step(assignment)
            self._failures_path = allocation.allocate_job_file("steps") if has_checks else ""
        self._scratch: ScratchDirectory | None = None
        self._script_path = ""
        self._script_version: tuple[int, int] | None = None

    def prepare_process(self) -> None:
        """Set the working directory and the deadlines."""
        allocation, shell = self._allocation, self._shell
        if self._settings.execution.scratch:
            environment, _ = allocation.get_run_environment(self._assignment.environment)
            self._scratch = ScratchDirectory(self._run_directory, environment.get("TMPDIR"))
            shell.working_directory = self._scratch.path
        shell.stop_time, shell.kill_time = allocation.strategy.compute_run_deadlines(
            self._settings, time.monotonic(), allocation.start_time, allocation.time_limit
        )
        self._script_path = f"{shell.working_directory}/{layout.SCRIPT_FILE}"
        self._script_version = _read_file_version(self._script_path)

    def _build_run_variables(self) -> dict[str, str]:
        execution, shell, record = self._settings.execution, self._shell, self._assignment.record
        variables = {
            "HPCNB_OWNER": shell.owner,
            "HPCNB_RUN": record.run,
            "HPCNB_RUN_DIR": shell.working_directory,
            "HPCNB_DEST_DIR": self._allocation.dest_dir,
            "HPCNB_ATTEMPT": str(record.attempt),
            "HPCNB_SEGMENT": str(record.segment),
            PARENTS_VARIABLE: self._parents_file,
        }
        if self._failures_path:
            variables[FAILURES_VARIABLE] = self._failures_path
        if process_tags.IS_SUPPORTED:
            variables[process_tags.TAG_VARIABLE] = str(shell.tag)
        if execution.checkpoint != "dmtcp":  # a restored program keeps its first environment
            variables["HPCNB_STOP_FILE"] = f"{shell.working_directory}/{layout.STOP_FILE}"
            if shell.stop_time < math.inf:
                deadline = time.time() + shell.stop_time - time.monotonic()
                variables["HPCNB_DEADLINE"] = str(int(deadline))
        if execution.checkpoint == "signal":
            variables["HPCNB_SIGNAL"] = execution.checkpoint_signal
        return variables

    def build_worker_variables(self) -> dict[str, str] | None:
        """Return the variables for a function's forked worker, or None if they are too long."""
        return build_call_variables(self._assignment, self._build_run_variables(), self._call_text)

    def create_launcher(self, grant: ResourceGrant) -> Launcher | None:
        """Return None if the checkpoint cannot be restored."""
        allocation, assignment, shell = self._allocation, self._assignment, self._shell
        if assignment.program.function and allocation.manifest.submission.kind == "pool":
            if variables := self.build_worker_variables():
                if launcher := create_fork_launcher(allocation, assignment, grant, variables):
                    return launcher
        environment, bash = allocation.get_run_environment(assignment.environment)
        environment = {**environment, **grant.variables, **self._build_run_variables()}
        if grant.cpu_ids:  # this binds only the worker thread, from which the shell inherits
            os.sched_setaffinity(0, grant.cpu_ids)
        command = [bash, self._script_path]
        if self._failures_path == "" and len(self._script) < _MAX_INLINE_SCRIPT_LENGTH:
            # On NFS, reading the file back would cost four requests.
            command = [bash, "-c", f'eval "${_SCRIPT_VARIABLE}"', self._script_path]
            environment[_SCRIPT_VARIABLE] = f"unset {_SCRIPT_VARIABLE} {self._script}"
        if self._settings.execution.checkpoint == "dmtcp":
            shell.dmtcp = DmtcpSession(shell.working_directory, environment)
            command = shell.dmtcp.build_command(command)
        return ShellLauncher(command, environment) if command else None

    def run_script(self, launcher: Launcher) -> None:
        allocation, shell, result = self._allocation, self._shell, self._result
        is_continued = self._assignment.record.segment > 1
        baseline = read_baseline(shell.working_directory) if is_continued else SegmentBaseline()
        log = LogFile(self._run_directory, is_continued, allocation.check_detachment)
        try:
            shell.run_process(launcher, log)
            if allocation.check_detachment():  # the paths may now be another experiment's
                result.cancel_reason = DETACHED_REASON
                return
            try:
                self._inspect_directory(baseline)
                if _read_file_version(self._script_path) != self._script_version:
                    restore_script(result, shell.working_directory, self._script)
            finally:
                self._copy_back_scratch()
        finally:
            with contextlib.suppress(FileNotFoundError):  # the run removed its own directory
                log.close_file()
        result.error_message = result.error_message or log.error_message

    def _inspect_directory(self, baseline: SegmentBaseline) -> None:
        shell, result = self._shell, self._result
        directory = shell.working_directory
        if shell.has_stop_file:
            files.remove_if_exists(f"{directory}/{layout.STOP_FILE}")
        inspect_steps(result, directory, self._assignment, baseline, self._failures_path)
        if shell.dmtcp:
            shell.dmtcp.correct_result(result)
        inspect_checkpoint(result, directory, baseline)

    def _copy_back_scratch(self) -> None:
        try:
            if self._scratch:
                self._scratch.copy_back()
        except OSError as error:
            source = f"{self._allocation.host}:{self._shell.working_directory}"
            message = f"its files could not be copied back from {source}: {error}"
            self._result.error_message, self._result.failed_steps = message, []
