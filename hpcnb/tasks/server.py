"""The task server's lifecycle: claiming a directory, the event loop, and shutdown."""

import asyncio
import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hpcnb.tasks.connection import Connection, ConnectionRegistry
from hpcnb.tasks.contact import Contact, publish_contact, remove_contact
from hpcnb.tasks.errors import TaskError
from hpcnb.tasks.journal import JournalStore
from hpcnb.tasks.listeners import create_contact, increase_open_file_limit, open_listeners
from hpcnb.tasks.service import TaskService
from hpcnb.tasks.table import JOB_COMPLETE_MESSAGE, STATES, TaskTable, is_job_complete

logger = logging.getLogger("hpcnb.tasks")

TICK_SECONDS = 0.1
SYNC_INTERVAL_SECONDS = 1
DROP_LOG_INTERVAL_SECONDS = 60
COMPLETION_GRACE_SECONDS = 3  # the owner of a complete job may be about to add tasks
MAX_PORTS = 256


@dataclass(frozen=True)
class ServerOptions:
    """The options of `hpcnb task serve`, whose `--help` describes each."""

    host: str = "127.0.0.1"
    ports: Sequence[int] = ()
    until_done: bool = False
    idle_timeout: float | None = None
    keep_running: bool = False
    attached: bool = False
    verbose: bool = False


class _StopReason(NamedTuple):
    message: str
    is_idle_timeout: bool = False


def run_server(
    directory: Path, options: ServerOptions, on_listening: Callable[[str, list[int]], None]
) -> str:
    """Serve the job in `directory` until a stop condition holds, and return that condition.

    `on_listening` receives the host and the ports. This function changes process-wide state:
    signal handlers, logging, resource limits and the garbage collector's thresholds.
    """
    if len(options.ports) > MAX_PORTS:
        raise TaskError(f"at most {MAX_PORTS} ports; one is enough for any number of engines")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The table is millions of objects without cycles, so full collections would free nothing.
    gc.set_threshold(50_000, 10, 1000)
    store = JournalStore(directory)
    store.check_claimable()
    service = TaskService(store)
    max_connections = increase_open_file_limit() // 2
    previous_ports = store.headers[-1].ports if store.headers else ()
    with ExitStack() as stack:
        listeners = open_listeners(options.host, options.ports, previous_ports)
        for listener in listeners:
            stack.enter_context(listener)
        contact = create_contact(options.host, listeners)
        store.claim_directory(contact.ports)
        _configure_logging(directory / "server.log", options.verbose)
        state_counts = _format_state_counts(service.table)
        logger.info("serving on %s, ports %s; %s", contact.host, contact.ports, state_counts)

        async def serve_clients() -> _StopReason:
            server_loop = _ServerLoop(service, options, contact, max_connections)
            service.recover_running_tasks(options.keep_running)
            await server_loop.start_listening(listeners)
            publish_contact(str(directory), contact)
            on_listening(contact.host, contact.ports)
            return await server_loop.run_until_stopped()

        reason = None
        try:
            reason = asyncio.run(serve_clients())
        except OSError as error:
            logger.error("stopping: %s", error)
            raise TaskError(f"the server in {directory} has stopped: {error}") from None
        finally:
            if not store.is_superseded():
                remove_contact(str(directory), _get_job_end_reason(service.table, reason))
        store.close_journal()
        logger.info("stopped: %s; %s", reason.message, _format_state_counts(service.table))
        return reason.message


class _ServerLoop:
    """The listeners, timers and stop conditions of a running server."""

    def __init__(
        self, service: TaskService, options: ServerOptions, contact: Contact, max_connections: int
    ) -> None:
        self._service = service
        self._options = options
        self._loop = asyncio.get_running_loop()
        self._stop_future: asyncio.Future[_StopReason] = self._loop.create_future()
        self._registry = ConnectionRegistry(service, contact, max_connections, self._abort_server)
        self._servers: list[asyncio.Server] = []

    async def start_listening(self, listeners: list[socket.socket]) -> None:
        for stop_signal in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
            if signal.getsignal(stop_signal) is not signal.SIG_IGN:  # nohup ignores SIGHUP
                reason = _StopReason(stop_signal.name)
                self._loop.add_signal_handler(stop_signal, self._request_stop, reason)
        if self._options.attached:
            self._loop.add_reader(sys.stdin.fileno(), self._handle_stdin_event)
        for listener in listeners:
            self._servers.append(
                await self._loop.create_server(lambda: Connection(self._registry), sock=listener)
            )
            # asyncio's `backlog` argument would also raise the number of accepts per iteration.
            listener.listen(socket.SOMAXCONN)

    async def run_until_stopped(self) -> _StopReason:
        futures: list[asyncio.Future[Any]] = [
            self._stop_future,
            asyncio.create_task(self._tick_periodically()),
            asyncio.create_task(self._sync_periodically()),
        ]
        try:
            completed, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            for future in completed:
                future.result()  # propagates the exception of a periodic task
            return self._stop_future.result()
        finally:
            for server in self._servers:
                server.close()
            self._registry.abort_connections()
            self._registry.log_drop_counts()

    def _request_stop(self, reason: _StopReason) -> None:
        if not self._stop_future.done():
            self._stop_future.set_result(reason)

    def _abort_server(self, error: Exception) -> None:
        if not self._stop_future.done():
            self._stop_future.set_exception(error)

    def _handle_stdin_event(self) -> None:
        self._loop.remove_reader(sys.stdin.fileno())
        self._request_stop(_StopReason("stdin was closed or received input"))

    async def _tick_periodically(self) -> None:
        service = self._service
        previous_time, last_log_time = time.monotonic(), 0.0
        while True:
            await asyncio.sleep(TICK_SECONDS)
            now = time.monotonic()
            service.advance_clock(min(now - previous_time, 5 * TICK_SECONDS))
            previous_time = now
            self._registry.drop_idle_connections()
            if service.clock - last_log_time > DROP_LOG_INTERVAL_SECONDS:
                last_log_time = service.clock
                self._registry.log_drop_counts()
            self._check_stop_conditions()

    def _check_stop_conditions(self) -> None:
        table, idle_timeout = self._service.table, self._options.idle_timeout
        unchanged_seconds = self._service.clock - self._service.last_change_time
        if self._options.until_done and unchanged_seconds > COMPLETION_GRACE_SECONDS:
            if is_job_complete(table.state_counts):
                self._request_stop(_StopReason(JOB_COMPLETE_MESSAGE))
        if idle_timeout is not None and unchanged_seconds > idle_timeout:
            if not table.running_leases:
                message = f"idle for {idle_timeout:g} s"
                self._request_stop(_StopReason(message, is_idle_timeout=True))

    async def _sync_periodically(self) -> None:
        while True:
            await asyncio.sleep(SYNC_INTERVAL_SECONDS)
            await asyncio.to_thread(self._service.store.sync_journal)


def _configure_logging(path: Path, verbose: bool) -> None:
    path.touch(mode=0o600)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logging.getLogger().addHandler(handler)
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)


def _get_job_end_reason(table: TaskTable, reason: _StopReason | None) -> str | None:
    """Return the message that makes engines exit, or None if they should wait for a restart."""
    if reason is None:
        return None
    if is_job_complete(table.state_counts):
        return JOB_COMPLETE_MESSAGE
    if reason.is_idle_timeout and table.find_ready_task() is None:
        return reason.message
    return None


def _format_state_counts(table: TaskTable) -> str:
    pairs = zip(table.state_counts, STATES, strict=True)
    return ", ".join(f"{count} {state}" for count, state in pairs)
