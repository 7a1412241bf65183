"""The task server's Python client."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

lazy import pandas as pd

from hpcnb.tasks import tasks_pb2 as pb
from hpcnb.tasks.errors import TaskError
from hpcnb.tasks.table import MAX_BUNDLE_BYTES, STATES
from hpcnb.tasks.transport import (
    Transport,
    generate_client_id,
    make_absolute_path,
    resolve_directory,
)
lazy from hpcnb.tasks.status_frame import build_status_frame

MAX_BATCH_COMMANDS = 1000
MAX_BATCH_CHARACTERS = 8 * MAX_BUNDLE_BYTES


class Task(NamedTuple):
    """A task that `Client.receive` started. `attempt` counts from 1."""

    id: int
    bundle: str
    attempt: int


class Client:
    """A connection to a task server, from `connect` or `Server.client`.

    A command that the server rejects raises `TaskError`. If the connection is lost, the client
    reconnects, and the command takes effect exactly once. Threads may share a client.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._reset_session()

    def assign(self, count: int = 1) -> list[int]:
        """Return the ids of `count` new tasks, which do not run until they are queued."""
        first_id = self._execute_command(assign={"count": count}).first_id
        return list(range(first_id, first_id + count))

    def queue(
        self, id: int, bundle: str | os.PathLike[str], queued_from: int | None = None
    ) -> None:
        """Let task `id` run once its parents have finished.

        `bundle` is one line of text that the engine interprets. `queued_from` records the task
        that created this one, and is not a dependency.
        """
        text = os.fspath(bundle) if isinstance(bundle, os.PathLike) else bundle
        character_count = len(text) if isinstance(text, str) else 0
        self._buffer_command(
            character_count, queue={"id": id, "bundle": text, "queued_from": queued_from}
        )

    def receive(self, instance: str | None = None, lease: float | None = None) -> Task | None:
        """Start the ready task with the lowest id, or return None immediately if there is none.

        `instance` names the engine. With a `lease`, the task is requeued if that many seconds
        pass without `renew`. Without one, it has no timeout.
        """
        task = self._execute_command(receive={"instance": instance, "lease": lease}).task
        return Task(task.id, task.bundle, task.attempt) if task.id else None

    def renew(self, id: int, lease: float, attempt: int | None = None) -> None:
        """Extend the lease of running task `id` to `lease` seconds from now.

        Raise `TaskError` if the task is no longer running, or is past `attempt`.
        """
        self._execute_command(renew={"id": id, "lease": lease, "attempt": attempt})

    def finish(self, id: int, attempt: int | None = None) -> None:
        """Mark running task `id` finished. With `attempt`, raise if a later attempt has started."""
        self._buffer_command(0, finish={"id": id, "attempt": attempt})

    def cancel(self, id: int, reason: str = "") -> None:
        """Cancel task `id` and all its descendants. `reason` appears in `status`."""
        self._buffer_command(len(reason), cancel={"id": id, "reason": reason})

    def requeue(self, id: int, attempt: int | None = None, reason: str = "") -> bool:
        """Record a failure of running task `id`, queue it again, and return True.

        At its fifth failure the task is cancelled instead, and the result is False. With
        `attempt`, raise if a later attempt has started. `reason` appears in `status`.
        """
        result = self._execute_command(requeue={"id": id, "attempt": attempt, "reason": reason})
        return not result.gave_up

    def add_dependency(self, parent: int, child: int) -> None:
        """Make `child`, which must not have started, wait until `parent` has finished."""
        self._buffer_command(0, add_dependency={"parent": parent, "child": child})

    def remove_dependency(self, parent: int, child: int) -> None:
        """Remove the dependency of `child`, which must not have started, on `parent`."""
        self._buffer_command(0, remove_dependency={"parent": parent, "child": child})

    def counts(self) -> dict[str, int]:
        """Return the number of tasks in each state, in constant time."""
        state_counts = self._execute_command(count={}).counts
        return {state: getattr(state_counts, state) for state in STATES}

    def status(self) -> pd.DataFrame:
        """Return one row for each task, indexed by `id`.

        `state` is assigned, queued, running, finished or cancelled, and `ready` marks the queued
        tasks with no unfinished parent. The other columns are `bundle`, `parents` (a tuple of ids),
        `queued_from`, `instance`, `attempt`, `reason`, `queued_at`, `started_at` and `ended_at`.
        """
        return build_status_frame(
            lambda after_id: self._execute_command(status={"after": after_id}).page
        )

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Send commands in batches, which is much faster than one request for each.

        Commands that return nothing are buffered until the next one that returns a value, or the
        end of the block. An error is raised then, and the commands after the failed one are
        discarded.
        """
        with self._get_process_lock():
            self._batch_depth += 1
            try:
                yield
                if self._batch_depth == 1 and self._request.commands:
                    self._flush_commands()
            finally:
                self._batch_depth -= 1
                if not self._batch_depth:
                    self._request.Clear()

    def close(self) -> None:
        """Close the connection. A later command reconnects."""
        with self._get_process_lock():
            self._transport.close_connection()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._transport.close_connection()

    def _reset_session(self) -> None:
        self._pid = os.getpid()
        self._client_id = generate_client_id()
        self._lock = threading.RLock()
        self._request: pb.Request = pb.Request()
        self._batch_depth: int = 0
        self._sequence_number = self._buffered_characters = 0

    def _get_process_lock(self) -> threading.RLock:
        if self._pid != os.getpid():  # a forked child must not share its parent's socket or id
            self._transport.close_connection()
            self._reset_session()
        return self._lock

    def _execute_command(self, **command: Any) -> pb.Result:
        with self._get_process_lock():
            self._append_command(command)
            return self._flush_commands()

    def _buffer_command(self, character_count: int, **command: Any) -> None:
        with self._get_process_lock():
            self._append_command(command)
            self._buffered_characters += character_count
            if (
                not self._batch_depth
                or len(self._request.commands) >= MAX_BATCH_COMMANDS
                or self._buffered_characters > MAX_BATCH_CHARACTERS
            ):
                self._flush_commands()

    def _append_command(self, command: dict[str, Any]) -> None:
        commands = self._request.commands
        previous_count = len(commands)
        try:
            commands.add(**command)
        except (TypeError, ValueError) as error:
            del commands[previous_count:]
            [(name, fields)] = command.items()
            arguments = ", ".join(f"{key}={value!r:.60}" for key, value in fields.items())
            raise TaskError(f"invalid argument in {name}({arguments}): {error}") from None

    def _flush_commands(self) -> pb.Result:
        """Send the buffered commands, and return the result of the last."""
        request, self._request = self._request, pb.Request()
        self._buffered_characters = 0
        self._sequence_number += 1
        request.client, request.sequence = self._client_id, self._sequence_number
        reply = pb.Reply.FromString(self._transport.send_request(request.SerializeToString()))
        if reply.error:
            raise TaskError(reply.error)
        return reply.results[-1]


def create_client(directory: str, retry_timeout: float | None) -> Client:
    """Return a client of the server in `directory`. It connects at its first command."""
    return Client(Transport(partial(resolve_directory, directory), retry_timeout))


def connect(
    directory: str | os.PathLike[str] | None = None, patience: float | None = None
) -> Client:
    """Return a client of the server that runs in `directory`.

    Inside a task that `hpcnb task engine` runs, no arguments are needed. While the server is
    unreachable, this call and each later command retry for up to `patience` seconds (by default
    `HPCNB_TASK_PATIENCE`, or 0), and then raise `Unreachable`.
    """
    if directory is None and not (directory := os.environ.get("HPCNB_TASK_DIR")):
        raise TaskError("`directory` is required, except inside a task that an engine runs")
    client = create_client(make_absolute_path(directory), patience)
    client.counts()  # raises if the server is unreachable
    return client
