"""Starting and stopping the loggers of a whole job, from its head node."""

import os
import signal
from pathlib import Path

import msgspec

from hpcnb.recorder.diagnostics import print_warning, warn_on_error
from hpcnb.recorder.paths import expand_template, get_exit_status_path, shorten_hostname
from hpcnb.system.files import write_atomically
from hpcnb.system.polling import wait_until
from hpcnb.system.process_procfs import read_process
from hpcnb.system.processes import is_process_running, signal_process
from hpcnb.system.supervision import ChildProcess, Termination
lazy from hpcnb.recorder import allocation, launch
lazy from hpcnb.recorder.allocation import Environment, Node
lazy from hpcnb.recorder.merging import write_merged_summary
lazy from hpcnb.recorder.options import LoggerOptions
lazy from hpcnb.recorder.planning import prepare_recording

START_TIMEOUT_SECONDS = 5.0
STOP_TIMEOUT_SECONDS = 30.0
# A job that received SIGKILL or SIGTERM has little time before the scheduler kills the rest.
_SIGNALLED_STATUSES = (137, 143)
_SIGNALLED_STOP_TIMEOUT_SECONDS = 4
_TERMINATION_GRACE_SECONDS = 2


class LoggerProcess(msgspec.Struct, frozen=True):
    """A logger or its launcher, identified so that a process other than its parent can stop it."""

    hostname: str
    pid: int
    start_time: int = msgspec.field(name="born")
    is_remote: bool = msgspec.field(name="remote")

    def is_running(self) -> bool:
        """Return whether the process has not yet exited."""
        return is_process_running(self.pid, self.start_time)

    def send_signal(self, number: int) -> None:
        """Send signal `number`, if the process is still running."""
        signal_process(self.pid, self.start_time, number)


class RecordingHandle(msgspec.Struct):
    """The location of a recording's files, and its logger processes."""

    directory: str
    job_id: str
    loggers: list[LoggerProcess] = []


class RecordingSession:
    """The loggers of one recording, in the process that starts them.

    The constructor writes the manifest. `program` is the `hpcnb` executable, or None for this
    interpreter. The first of `nodes` is the head node.
    """

    def __init__(
        self,
        options: LoggerOptions,
        environment: Environment,
        nodes: list[Node],
        program: str | None,
    ) -> None:
        self._environment, self._nodes = environment, nodes
        self._hostnames = [shorten_hostname(node.name) for node in nodes]
        self._hpcnb_command = launch.resolve_hpcnb_command(program, environment)
        directory, self.node_options = prepare_recording(options, nodes)
        self.handle = RecordingHandle(str(directory), self.node_options[0].job_id)
        self._children_by_rank: dict[int, ChildProcess] = {}

    def _spawn_logger(self, rank: int, command: list[str]) -> None:
        hostname, is_remote = self._hostnames[rank], rank > 0
        with warn_on_error(f"cannot start the logger for {hostname}"):
            child = launch.spawn_logger(command, self._environment, is_remote)
            self._children_by_rank[rank] = child
            if process := read_process(child.pid):
                logger = LoggerProcess(hostname, child.pid, process.start_time, is_remote)
                self.handle.loggers.append(logger)

    def start_head_logger(self) -> None:
        """Start this node's logger as a child process."""
        command = launch.build_logger_command(self._hpcnb_command, self.node_options[0])
        self._spawn_logger(0, command)

    def start_remote_loggers(self) -> None:
        """Start a logger on each of the other nodes, through the scheduler's launcher."""
        if len(self._nodes) == 1:
            return
        if not (launcher := launch.find_launcher(self._environment)):
            print_warning("found no pbs_tmrsh, pbsdsh or srun, so only the head node is measured")
            return
        launch.warn_if_node_local(self._hpcnb_command[0], self._environment)
        for rank, node in enumerate(self._nodes[1:], start=1):
            command = launch.build_remote_command(
                launcher, node, self._hpcnb_command, self.node_options[rank], self._environment
            )
            self._spawn_logger(rank, command)

    def wait_for_startup(self) -> None:
        """Wait until each logger has created its stream. Warn of any that fails or times out."""
        pending_children = dict(self._children_by_rank)

        def check_pending_loggers() -> bool:
            # Read the exit codes first: a logger may create its stream and then exit.
            exit_codes = {rank: child.reap_if_exited() for rank, child in pending_children.items()}
            file_names = set(os.listdir(self.handle.directory))
            for rank, exit_code in exit_codes.items():
                if self._get_stream_name(rank) in file_names:
                    del pending_children[rank]
                elif exit_code is not None:
                    self._report_start_failure(rank, exit_code)
                    del pending_children[rank]
            return not pending_children

        with warn_on_error("cannot determine whether the loggers started"):
            wait_until(check_pending_loggers, START_TIMEOUT_SECONDS)
        if pending_children:
            hostnames = ", ".join(self._hostnames[rank] for rank in pending_children)
            print_warning(
                f"no logger has started on {hostnames} after {START_TIMEOUT_SECONDS:g} s; "
                "the job continues"
            )

    def _get_stream_name(self, rank: int) -> str:
        options = self.node_options[rank]
        return expand_template(os.path.basename(options.output), self._hostnames[rank], options)

    def _report_start_failure(self, rank: int, exit_code: int) -> None:
        hostname = self._hostnames[rank]
        message = f"the logger for {hostname} failed to start (exit status {exit_code})."
        if rank > 0:
            program, directory = self._hpcnb_command[0], self.handle.directory
            message += f" Check that the node can access {program} and {directory}."
        print_warning(message)

    def stop_loggers(self, exit_status: int | None, should_merge: bool = True) -> None:
        """Call `stop_recording`, and reap the child processes."""
        stop_recording(self.handle, exit_status, should_merge)
        for child in self._children_by_rank.values():
            if child.reap_if_exited() is None:
                child.poll_exit_code(timeout_seconds=1)


def start_recording(
    options: LoggerOptions, single_node: bool, program: str | None = None
) -> RecordingSession:
    """Start a logger on each node of the current job, or with `single_node` on this node only."""
    options.validate_intervals()
    environment = dict(os.environ)
    nodes = allocation.list_nodes(environment)
    if single_node:
        options = msgspec.structs.replace(options, booked_mem=options.booked_mem // len(nodes))
        nodes = nodes[:1]
    program = program or environment.get("TELEMETRY_BIN")
    session = RecordingSession(options, environment, nodes, program)
    session.start_head_logger()
    session.start_remote_loggers()
    session.wait_for_startup()
    return session


def stop_recording(
    handle: RecordingHandle, exit_status: int | None, should_merge: bool = True
) -> None:
    """Pass the job's exit status to every logger, stop them, and merge their summaries."""
    directory = Path(handle.directory)
    exit_status_path = get_exit_status_path(directory, handle.job_id)

    def have_loggers_exited() -> bool:
        return not any(logger.is_running() for logger in handle.loggers)

    def signal_loggers(number: int) -> None:
        for logger in handle.loggers:
            logger.send_signal(number)

    with warn_on_error("cannot request the loggers to stop"):
        # Launchers do not reliably forward signals, so remote loggers poll for this file.
        status_text = "unknown" if exit_status is None else exit_status
        write_atomically(exit_status_path, f"{status_text}\n".encode())
        for logger in handle.loggers:
            if not logger.is_remote:
                logger.send_signal(signal.SIGTERM)
        if exit_status in _SIGNALLED_STATUSES:
            wait_until(have_loggers_exited, _SIGNALLED_STOP_TIMEOUT_SECONDS)
        else:
            wait_until(have_loggers_exited, STOP_TIMEOUT_SECONDS)
    Termination(signal_loggers, _TERMINATION_GRACE_SECONDS).wait_for_exit(have_loggers_exited)
    with warn_on_error("the summaries were not merged"):
        exit_status_path.unlink(missing_ok=True)
        if should_merge:
            write_merged_summary(directory, handle.job_id, None, print_warning)
