"""The pipe between a run and its log. With a pipe, reopening /dev/stdout truncates nothing."""

import os
import select
import time
lazy import socket
lazy from collections.abc import Callable

from hpcnb.engine.log_file import LogFile
from hpcnb.runs.layout import LOG_FILE

_CHUNK_BYTES = 2**16
_MAX_UNBATCHED_READS = 100
_SHORT_RUN_SECONDS = 0.02
_MAX_BUFFERING_SECONDS = 0.5
_MAX_EXIT_CHECKS = 5
_BATCH_SECONDS = 0.002
_EXIT_POLL_SECONDS = 0.05
_DRAIN_SECONDS = 10  # in case a process that cannot be killed keeps writing


def _poll_descriptor(descriptor: int, event: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, event)
    return bool(poller.poll(_SHORT_RUN_SECONDS * 1000))


class OutputRelay:
    """With `is_synced`, the script can wait on `sync_descriptor` until its output is in the log."""

    def __init__(self, log: LogFile, is_synced: bool, read_end: int | None = None) -> None:
        """`read_end` is that of a pipe to which the run is already writing."""
        self._log, self._read_count, self._has_writers = log, 0, True
        self._read_end, self.write_end = os.pipe() if read_end is None else (read_end, -1)
        self._poller = select.poll()
        self._poller.register(self._read_end, select.POLLIN)
        self._sync_sockets = list(socket.socketpair()) if is_synced else []
        self.sync_descriptor = self._sync_sockets[1].fileno() if is_synced else None
        if is_synced:
            self._poller.register(self._sync_sockets[0], select.POLLIN)

    def close_write_end(self) -> None:
        if self.write_end >= 0:
            os.close(self.write_end)

    def relay_until(self, has_exited: Callable[[], bool], event_descriptor: int | None) -> None:
        """Return when the process has exited, or when nothing can need the relay before it does.

        `event_descriptor`, if there is one, becomes readable when `has_exited` may be true.
        """
        # A short run's output waits in the pipe or in a buffer, and is written once, at its end.
        if event_descriptor is not None:
            if _poll_descriptor(event_descriptor, select.POLLIN) and has_exited():
                return
        elif not self._sync_sockets and _poll_descriptor(self._read_end, select.POLLHUP):
            for _ in range(_MAX_EXIT_CHECKS):  # a process closes its files just before it exits
                if has_exited():
                    return
                os.sched_yield()
        deadline, open_time = 0.0, time.monotonic() + _MAX_BUFFERING_SECONDS
        while self._has_writers or self._sync_sockets or time.monotonic() < open_time:
            if time.monotonic() > open_time:
                self._write_log(self._log.open_file)
            self._handle_event(_EXIT_POLL_SECONDS if self._has_writers else _BATCH_SECONDS)
            # A process that the shell left may hold the pipe open.
            if time.monotonic() > deadline or not self._has_writers:
                if has_exited():
                    return
                deadline = time.monotonic() + _EXIT_POLL_SECONDS
        self._write_log(self._log.open_file)

    def relay_for(self, seconds: float) -> None:
        self._write_log(self._log.open_file)
        deadline = time.monotonic() + seconds
        while (timeout_seconds := deadline - time.monotonic()) > 0:
            self._handle_event(timeout_seconds)

    def drain_pipe(self) -> bool:
        """Copy what the pipe holds, and return whether any process can still write to it."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._has_writers and self._handle_event(0) and time.monotonic() < deadline:
            pass
        return self._has_writers

    def close_pipe(self) -> None:
        self.drain_pipe()
        os.close(self._read_end)
        for sync_socket in self._sync_sockets:
            sync_socket.close()

    def append_output(self, data: bytes) -> None:
        self._write_log(self._log.append_data, data)

    def _write_log[*Ts](self, operation: Callable[[*Ts], None], *arguments: *Ts) -> None:
        try:
            operation(*arguments)
        except OSError as error:  # the program continues, and then its run fails
            self._log.error_message = f"its output could not be written to {LOG_FILE}: {error}"

    def _handle_event(self, timeout_seconds: float) -> bool:
        """Return False if there was none within the timeout."""
        events = dict(self._poller.poll(timeout_seconds * 1000))
        if self._read_end in events:
            data = os.read(self._read_end, _CHUNK_BYTES)
            self.append_output(data)
            self._read_count += 1
            if len(data) < _CHUNK_BYTES and (not data or events[self._read_end] & select.POLLHUP):
                self._poller.unregister(self._read_end)
                self._has_writers = False
            elif self._read_count > _MAX_UNBATCHED_READS and len(data) < select.PIPE_BUF:
                if not self._sync_sockets:  # otherwise each line that it prints wakes the engine
                    time.sleep(_BATCH_SECONDS)
        elif events:  # the pipe is empty, which the script is waiting for
            self._sync_sockets[0].send(self._sync_sockets[0].recv(_CHUNK_BYTES))
        return bool(events)
