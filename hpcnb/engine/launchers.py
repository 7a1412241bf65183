"""What turns a prepared run into a process."""

from abc import ABC, abstractmethod
from typing import Protocol
lazy from resource import struct_rusage

from hpcnb.engine.log_file import LogFile
from hpcnb.engine.output_relay import OutputRelay
from hpcnb.runs.script_functions import LOG_SYNC_VARIABLE
from hpcnb.system import files
from hpcnb.system.supervision import ChildProcess

_LOG_SYNC_DESCRIPTOR = 199  # in the run's shell


class RunProcess(Protocol):
    pid: int  # it leads a process group
    resource_usage: struct_rusage | None

    def reap_if_exited(self) -> int | None: ...
    def wait_for_exit(self) -> int: ...


class Launcher(ABC):
    first_pid = 0  # the newest pid as the run started
    event_descriptor: int | None = None  # becomes readable when the process may have exited
    # For a run that began in a chunk: its output so far, and its monotonic times.
    initial_output, start_time, end_time = b"", 0.0, 0.0

    def get_environment(self) -> dict[str, str]:
        return {}

    def create_relay(self, log: LogFile, is_synced: bool) -> OutputRelay:
        return OutputRelay(log, is_synced)

    @abstractmethod
    def start_process(self, relay: OutputRelay) -> RunProcess: ...

    def is_process_retained(self) -> bool:
        """Return whether the run has ended and left no process, but its own awaits another run."""
        return False

    def release_process(self, was_signalled: bool) -> None:
        return None


class ShellLauncher(Launcher):
    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        self._command, self._environment = command, environment

    def get_environment(self) -> dict[str, str]:
        return self._environment

    def start_process(self, relay: OutputRelay) -> RunProcess:
        descriptors, environment = {1: relay.write_end, 2: relay.write_end}, self._environment
        if relay.sync_descriptor is not None:
            descriptors[_LOG_SYNC_DESCRIPTOR] = relay.sync_descriptor
            environment = environment | {LOG_SYNC_VARIABLE: str(_LOG_SYNC_DESCRIPTOR)}
        child = files.retry_transient_errors(
            ChildProcess, self._command, environment, descriptors=descriptors
        )
        self.first_pid = child.pid
        return child
