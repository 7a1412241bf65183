"""A segment's shell: starting it, enforcing its deadlines, and ending all of its processes."""

import math
import os
import signal
import threading
import time

from hpcnb.engine.allocation import Allocation
from hpcnb.engine.launchers import Launcher, RunProcess
from hpcnb.engine.log_file import LogFile
from hpcnb.engine.output_relay import OutputRelay
from hpcnb.engine.preemption import KILLED_STATUSES, detect_preemption
from hpcnb.ledger.manifest import RunAssignment
from hpcnb.runs import layout
from hpcnb.runs.outcome import SegmentResult, describe_background_process
from hpcnb.system import process_tags
from hpcnb.system.log import log_os_errors
from hpcnb.system.polling import wait_until
from hpcnb.system.supervision import Termination, to_shell_status
lazy from hpcnb.engine.dmtcp import DmtcpSession
lazy from hpcnb.recorder.run_recording import RunRecording, start_run_recording
lazy from hpcnb.runs.container import RUNTIME_PROCESS_NAMES
lazy from hpcnb.system import processes
lazy from hpcnb.system.process_record import ProcessRecord

TERMINATION_GRACE_SECONDS = 3  # between SIGTERM and SIGKILL
_RELAY_POLL_SECONDS = 0.05


class ShellProcess:
    """`run_process` blocks a worker thread, while the main thread calls `enforce_deadlines`.

    What it observes goes into `result`.
    """

    def __init__(
        self, allocation: Allocation, assignment: RunAssignment, result: SegmentResult
    ) -> None:
        self._allocation, self._assignment, self._result = allocation, assignment, result
        self._settings = assignment.group.settings
        self.working_directory = f"{allocation.dest_dir}/{assignment.record.run}"
        self.owner = f"{allocation.job}/{assignment.record.run}/"
        self.tag = process_tags.compute_tags(self.owner).start
        self.stop_time = self.kill_time = math.inf
        self.dmtcp: DmtcpSession | None = None
        self.has_exited = self.was_process_retained = False
        self.has_stop_file = self._has_sent_signal = self._is_terminating = False
        self._pid = 0  # set while the shell is running
        self._termination: Termination | None = None
        self._signal_lock = threading.Lock()
        # Recorded at SIGTERM, after which a process may lose every link to the run.
        self._terminated_processes: list[ProcessRecord] = []

    def run_process(self, launcher: Launcher, log: LogFile) -> None:
        """Return when no process of the run is left, and all its output is in the log."""
        if launcher.end_time:
            self.has_exited = self.was_process_retained = True
            if launcher.initial_output:
                log.append_data(launcher.initial_output)
            return
        execution, start_time = self._settings.execution, launcher.start_time or time.monotonic()
        names_log = layout.LOG_FILE in execution.setup + self._assignment.program.command
        # DMTCP cannot restore a socket to a process outside the checkpoint.
        relay = launcher.create_relay(log, is_synced=names_log and not self.dmtcp)
        try:
            try:
                if names_log:
                    log.open_file()
                self._allocation.bookkeeping_lock.release_if_held()
                child = launcher.start_process(relay)
            finally:
                relay.close_write_end()
            self._pid = child.pid
            recording = (
                self._start_telemetry(launcher.get_environment()) if execution.telemetry else None
            )
            relay.relay_until(lambda: child.reap_if_exited() is not None, launcher.event_descriptor)
            self._result.exit_status = to_shell_status(child.wait_for_exit())
            with self._signal_lock:  # no signal for this run may reach its worker's next one
                self._pid, self.has_exited = 0, True
            self._allocation.bookkeeping_lock.try_acquire()
            if recording:
                self._stop_telemetry(recording, child)
            self.was_process_retained = launcher.is_process_retained() and not self._was_signalled()
            if self.was_process_retained:
                self._result.interrupted = self._allocation.is_interrupted
            else:
                seconds = time.monotonic() - start_time
                self._kill_remaining_processes(child.pid, launcher.first_pid, seconds, relay)
        finally:
            relay.close_pipe()
            launcher.release_process(self._was_signalled())

    def _was_signalled(self) -> bool:
        return self._is_terminating or self._has_sent_signal

    def _stop_telemetry(self, recording: RunRecording, child: RunProcess) -> None:
        if recording.has_lost_files():
            self._result.error_message = (
                f"it deleted or replaced {layout.TELEMETRY_DIRECTORY}/, where its resource usage "
                "was being recorded; give the program's directory another name"
            )
        recording.stop(self._result.exit_status, child.resource_usage)

    def _start_telemetry(self, environment: dict[str, str]) -> RunRecording:
        request, record = self._settings.allocation, self._assignment.record
        return start_run_recording(
            f"{self._allocation.dest_dir}/{record.run}/{layout.TELEMETRY_DIRECTORY}",
            f"{record.run}.{record.attempt}.{record.segment}",
            self._pid,
            environment,
            walltime=request.walltime,
            mem_request=request.mem_request,
            ppn=request.ppn,
            nodes=request.nodes,
            alone=not self._allocation.strategy.uses_pool(request),
        )

    def _kill_remaining_processes(
        self, group: int, first_pid: int, seconds: float, relay: OutputRelay
    ) -> None:
        """Ensure that no process of the run writes after its outcome is recorded."""
        result, allocation = self._result, self._allocation
        was_killed = result.exit_status in KILLED_STATUSES
        if was_killed and not self._is_terminating:
            # A scheduler signals processes one by one, so the engine's SIGTERM may follow.
            wait_until(lambda: allocation.is_interrupted, 1)
        if not self._is_terminating:
            detect_preemption(allocation, result.exit_status, self._assignment.program.command)
        result.interrupted = allocation.is_interrupted and not result.timed_out
        was_stopped = (
            self._is_terminating
            or self.dmtcp
            or result.interrupted
            or result.exit_status == layout.CONTINUE_STATUS
        )
        if not (was_stopped or self._has_processes(group, first_pid, seconds, relay)):
            return
        deadline, remaining = time.monotonic() + TERMINATION_GRACE_SECONDS, []
        # A daemon is killed at once. Any other process, such as `tee`, may be about to exit.
        while owned := processes.find_owned_processes(self.owner, group):
            daemons = [] if was_stopped else list(filter(processes.is_detached, owned))
            processes.send_signal(daemons, signal.SIGKILL)
            remaining = [process for process in owned if process not in daemons]
            if not remaining or time.monotonic() > deadline:
                break
            relay.relay_for(_RELAY_POLL_SECONDS)
        if owned and remaining and not was_stopped:
            name = processes.read_program_name(remaining[0])
            result.error_message = describe_background_process(f"`{name}`")
        processes.send_signal(self._terminated_processes, signal.SIGKILL)
        processes.kill_owned_processes(self.owner, group)

    def _has_processes(
        self, group: int, first_pid: int, seconds: float, relay: OutputRelay
    ) -> bool:
        """Return whether any may remain, without reading every process of the host."""
        if process_tags.IS_SUPPORTED:
            return process_tags.has_tagged_process(self.tag, first_pid, seconds)
        try:
            os.killpg(group, 0)
        except ProcessLookupError, PermissionError:
            return relay.drain_pipe()
        return True

    def enforce_deadlines(self, now: float) -> None:
        """Ask the program to stop, or terminate it, when the time for that has come."""
        with self._signal_lock:
            if self._pid:
                self._enforce_deadlines(self._pid, now)

    def _enforce_deadlines(self, pid: int, now: float) -> None:
        is_interrupted = self._allocation.is_interrupted
        should_stop = now >= self.stop_time or is_interrupted
        if self.dmtcp:
            self.dmtcp.poll_coordinator(should_stop)
        elif should_stop:
            self._request_stop(pid)
        if now >= self.kill_time and not is_interrupted:
            self._result.timed_out = True
        if self._result.timed_out or self._result.cancel_reason:
            self._terminate_processes(pid)
        elif is_interrupted:
            # An infinite timeout leaves the termination to the scheduler.
            if (timeout := self._allocation.strategy.interrupt_timeout_seconds) < math.inf:
                self.kill_time = min(self.kill_time, now + timeout)
                if now >= self.kill_time:
                    self._terminate_processes(pid)

    def _request_stop(self, pid: int) -> None:
        if not self.has_stop_file:
            stop_path = f"{self.working_directory}/{layout.STOP_FILE}"
            with log_os_errors(f"create {stop_path}"), open(stop_path, "w"):
                self.has_stop_file = True
        if self._settings.execution.checkpoint == "signal" and not self._has_sent_signal:
            signal_number = signal.Signals[self._settings.execution.checkpoint_signal]
            candidates = processes.find_owned_processes(self.owner, pid)
            if self._settings.files.container_image:
                candidates = [
                    process
                    for process in candidates
                    if processes.read_program_name(process) not in RUNTIME_PROCESS_NAMES
                ]
            receivers = processes.select_signal_handlers(candidates, signal_number)
            self._has_sent_signal = bool(receivers)
            processes.send_signal(receivers, signal_number)

    def _terminate_processes(self, pid: int) -> None:
        def signal_run(signal_number: int) -> None:
            current_processes = processes.find_owned_processes(self.owner, pid)
            targets = self._terminated_processes + current_processes
            self._terminated_processes = self._terminated_processes or current_processes
            processes.send_signal(targets, signal_number)

        if self._termination:
            self._termination.kill_if_overdue()
        else:
            self._is_terminating = True  # before SIGTERM, since the worker reads it on exit
            self._termination = Termination(signal_run, TERMINATION_GRACE_SECONDS)
