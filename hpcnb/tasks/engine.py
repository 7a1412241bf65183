"""An engine that receives tasks and runs their bundles, one at a time."""

import os
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hpcnb.system.log import log_debug
from hpcnb.system.supervision import ChildProcess, ExitGuard
from hpcnb.tasks.client import Client, Task
from hpcnb.tasks.contact import get_hostname
from hpcnb.tasks.errors import JobEndedError, TaskError, Unreachable
from hpcnb.tasks.table import JOB_COMPLETE_MESSAGE, is_job_complete
from hpcnb.tasks.transport import RETRY_TIMEOUT_VARIABLE, Transport, resolve_directory

MAX_POLL_INTERVAL_SECONDS = 1.0
MAX_RENEWAL_INTERVAL_SECONDS = 10.0  # also the longest delay before a cancellation is detected
_KILL_GROUP_COMMAND = "/bin/sh", "-c", "kill -s KILL 0"


@dataclass(frozen=True)
class EngineOptions:
    """The options of `hpcnb task engine`, whose `--help` describes each."""

    command: str | None = None
    name: str | None = None
    lease_seconds: float = 60
    idle_timeout: float = 300
    retry_timeout: float = 600


class TaskEngine:
    """Runs the tasks of the job in `directory`."""

    def __init__(self, directory: Path, options: EngineOptions) -> None:
        self._directory = directory
        self._options = options
        self._name = options.name or f"{get_hostname()}:{os.getpid()}"
        resolver = partial(resolve_directory, str(directory))
        self._transport = Transport(resolver, options.retry_timeout)
        self._client = Client(self._transport)
        # A batch job may not have this environment's hpcnb-task on its PATH.
        search_path = [*os.get_exec_path(), os.path.dirname(sys.executable)]
        self._environment = {**os.environ, "PATH": os.pathsep.join(search_path)}

    def run_tasks(self) -> str:
        """Run tasks until the job ends or the idle timeout expires, and return the reason."""
        last_activity = time.monotonic()
        poll_interval = 0.0
        try:
            while True:
                if task := self._client.receive(self._name, self._options.lease_seconds):
                    self._run_and_report_task(task)
                    last_activity, poll_interval = time.monotonic(), 0.0
                    continue
                state_counts = self._client.counts()
                if is_job_complete(list(state_counts.values())):
                    return JOB_COMPLETE_MESSAGE
                if state_counts["running"]:  # it may create more tasks, or its lease may expire
                    last_activity = time.monotonic()
                elif time.monotonic() - last_activity > self._options.idle_timeout:
                    return f"no task has run for {self._options.idle_timeout:g} s"
                poll_interval = min(poll_interval * 1.5 + 0.005, MAX_POLL_INTERVAL_SECONDS)
                time.sleep(poll_interval)
        except JobEndedError as error:
            return str(error)

    def _run_and_report_task(self, task: Task) -> None:
        try:
            try:
                exit_code = self._run_task(task)
            except KeyboardInterrupt, SystemExit, OSError:
                self._release_task(task)
                raise
            self._report_exit_code(task, exit_code)
        except Unreachable:
            raise
        except TaskError as error:  # the task was cancelled, or reassigned to another engine
            print(f"task {task.id} was revoked: {error}", file=sys.stderr)

    def _release_task(self, task: Task) -> None:
        """Requeue `task` during shutdown. If that fails, the expiry of its lease requeues it."""
        self._transport.retry_timeout = 0
        try:
            self._client.requeue(task.id, task.attempt, f"engine {self._name} stopped")
        except TaskError as error:
            log_debug("could not requeue task %d: %s", task.id, error)

    def _report_exit_code(self, task: Task, exit_code: int) -> None:
        if exit_code == 0:
            self._client.finish(task.id, task.attempt)
            return
        reason = f"exit status {exit_code}" if exit_code > 0 else f"killed by signal {-exit_code}"
        was_requeued = self._client.requeue(task.id, task.attempt, reason)
        outcome = "queued again" if was_requeued else "cancelled"
        log_path = self._get_log_path(task)
        print(f"task {task.id}: {reason}; {outcome}; see {log_path}", file=sys.stderr)

    def _run_task(self, task: Task) -> int:
        """Run the bundle while renewing its lease, and return its exit code."""
        lease_seconds = self._options.lease_seconds
        renewal_interval = min(lease_seconds / 4, MAX_RENEWAL_INTERVAL_SECONDS)
        log_path = self._get_log_path(task)
        log_path.parent.mkdir(mode=0o700, exist_ok=True)
        log_path.open("ab").close()  # an error from the spawn would name bash, not this file
        # Without the guard, a killed engine's task would run concurrently with its next attempt.
        guard = ExitGuard(_KILL_GROUP_COMMAND)
        try:
            process = ChildProcess(
                self._build_command(task),
                self._build_environment(task),
                str(log_path),
                guard.pid,
                close_descriptors=True,
            )
            while (exit_code := process.poll_exit_code(renewal_interval)) is None:
                self._client.renew(task.id, lease_seconds, task.attempt)
            return exit_code
        finally:
            guard.kill_group()

    def _get_log_path(self, task: Task) -> Path:
        return self._directory / "logs" / f"{task.id}.log"

    def _build_command(self, task: Task) -> list[str]:
        if self._options.command:
            return ["bash", "-c", "--", f'{self._options.command} "$1"', "bash", task.bundle]
        return ["bash", "-c", "--", task.bundle]

    def _build_environment(self, task: Task) -> dict[str, str]:
        assert self._transport.server_address  # set by the connection that received the task
        host, port = self._transport.server_address
        return self._environment | {
            "HPCNB_TASK_ID": str(task.id),
            "HPCNB_TASK_ATTEMPT": str(task.attempt),
            "HPCNB_TASK_DIR": str(self._directory),
            "HPCNB_TASK_HOST": host,
            "HPCNB_TASK_PORT": str(port),
            RETRY_TIMEOUT_VARIABLE: str(self._options.retry_timeout),
        }
