"""Starting, awaiting and terminating child processes: runs, tasks and telemetry loggers."""

import errno
import os
import signal
import time
lazy import resource
lazy import threading
lazy from collections.abc import Callable, Mapping, Sequence

lazy from hpcnb.system.polling import wait_until

# Python ignores some of these, and a detached parent others. A child expects the defaults.
_RESET_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
_GUARD_SCRIPT = 'trap "" TERM HUP INT; read -r _ || exec "$@"'


def to_shell_status(exit_code: int) -> int:
    """Convert Python's exit code, which is -N for signal N, to the shell's 128 + N."""
    return exit_code if exit_code >= 0 else 128 - exit_code


def _list_inheritable_descriptors() -> list[int]:
    """Return the descriptors, other than the standard streams, that a child would inherit."""
    descriptors = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        try:
            if descriptor > 2 and os.get_inheritable(descriptor):
                descriptors.append(descriptor)
        except OSError as error:
            if error.errno != errno.EBADF:  # the listing includes its own, now closed, descriptor
                raise
    return descriptors


class ChildProcess:
    """A child in a separate process group, whose standard input is /dev/null.

    Both output streams are appended to `log_path`. With no `log_path`, standard output is
    discarded and standard error is inherited. `descriptors` maps the child's descriptors to the
    caller's, and takes precedence. `process_group` 0 creates a new group. With
    `close_descriptors`, the child inherits no other descriptor, such as a calling shell's pipe.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log_path: str | None = None,
        process_group: int = 0,
        *,
        descriptors: Mapping[int, int] = frozendict(),
        close_descriptors: bool = False,
    ) -> None:
        append_flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        file_actions: list[tuple[int | str, ...]] = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
        ]
        if 1 not in descriptors:
            output_path = log_path or os.devnull
            file_actions.append((os.POSIX_SPAWN_OPEN, 1, output_path, append_flags, 0o666))
        if log_path:
            file_actions.append((os.POSIX_SPAWN_DUP2, 1, 2))
        file_actions += ((os.POSIX_SPAWN_DUP2, own, child) for child, own in descriptors.items())
        if close_descriptors:
            # POSIX_SPAWN_CLOSEFROM requires glibc 2.34, which many clusters lack.
            for descriptor in _list_inheritable_descriptors():
                file_actions.append((os.POSIX_SPAWN_CLOSE, descriptor))
        self.pid = os.posix_spawnp(
            command[0],
            list(command),
            environment,
            file_actions=file_actions,
            setpgroup=process_group,
            setsigdef=_RESET_SIGNALS,
        )
        self.exit_code: int | None = None  # -N for signal N
        self.resource_usage: resource.struct_rusage | None = None
        self._waiter: threading.Thread | None = None

    def wait_for_exit(self) -> int:
        """Block until the process exits, and return its exit code."""
        if self._waiter:
            self._waiter.join()
        return self._reap_process() if self.exit_code is None else self.exit_code

    def poll_exit_code(self, timeout_seconds: float = 0) -> int | None:
        """Return the exit code, or None if the process outlives `timeout_seconds`."""
        if self._waiter is None and self.exit_code is None:
            # A thread detects the exit immediately, which a polling loop would not.
            self._waiter = threading.Thread(target=self._reap_process, daemon=True)
            self._waiter.start()
        if self._waiter:
            self._waiter.join(timeout_seconds)
        return self.exit_code

    def reap_if_exited(self) -> int | None:
        """Return the exit code, or None if the process is running. This starts no thread."""
        if self._waiter is None and self.exit_code is None:
            try:
                pid, wait_status, resource_usage = os.wait4(self.pid, os.WNOHANG)
            except ChildProcessError:
                # The application ignores SIGCHLD or reaped the child, so the status is lost.
                self.exit_code = 0
            else:
                if pid:
                    self.resource_usage = resource_usage
                    self.exit_code = os.waitstatus_to_exitcode(wait_status)
        return self.exit_code

    def _reap_process(self) -> int:
        _, wait_status, self.resource_usage = os.wait4(self.pid, 0)
        self.exit_code = os.waitstatus_to_exitcode(wait_status)
        return self.exit_code


class Termination:
    """Sends SIGTERM at once and SIGKILL after `grace_seconds`, both through `send_signal`."""

    def __init__(self, send_signal: Callable[[int], None], grace_seconds: float) -> None:
        self._send_signal = send_signal
        self._grace_seconds = grace_seconds
        self._kill_time = time.monotonic() + grace_seconds
        send_signal(signal.SIGTERM)

    def kill_if_overdue(self) -> None:
        """The non-blocking form, for a caller that has its own monitoring loop."""
        if time.monotonic() > self._kill_time:
            self._send_signal(signal.SIGKILL)

    def wait_for_exit(self, have_exited: Callable[[], bool]) -> bool:
        """Escalate until `have_exited`. Return False if a process survives SIGKILL too."""

        def escalate_and_check() -> bool:
            self.kill_if_overdue()
            return have_exited()

        return wait_until(escalate_and_check, 2 * self._grace_seconds)


class ExitGuard:
    """A shell that executes `cleanup_command` if this process dies before `disarm_guard`.

    It leads a new process group, `pid`, and ignores the signals that end a job.
    """

    def __init__(self, cleanup_command: Sequence[str]) -> None:
        read_end, self._write_end = os.pipe()
        try:
            self.pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", _GUARD_SCRIPT, "sh", *cleanup_command],
                os.environ,
                file_actions=[(os.POSIX_SPAWN_DUP2, read_end, 0)],
                setpgroup=0,
            )
        finally:
            os.close(read_end)

    def disarm_guard(self) -> None:
        try:
            os.write(self._write_end, b"\n")
        except BrokenPipeError:
            return  # the guard was killed
        finally:
            os.close(self._write_end)

    def wait_for_exit(self) -> None:
        """After `disarm_guard`, wait until it has closed the output that it shares."""
        os.waitpid(self.pid, 0)

    def kill_group(self) -> None:
        """Kill the guard and every process that joined its group."""
        os.killpg(self.pid, signal.SIGKILL)  # the unreaped guard keeps the group id valid
        os.close(self._write_end)
        os.waitpid(self.pid, 0)
