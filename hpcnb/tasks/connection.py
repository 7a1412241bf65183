"""The server's side of connections, with the limits that protect it from unauthenticated peers."""

import asyncio
import hmac
import logging
from collections import Counter
from collections.abc import Callable
from typing import cast

from google.protobuf.message import DecodeError

from hpcnb.tasks import tasks_pb2 as pb
from hpcnb.tasks import wire
from hpcnb.tasks.contact import Contact
from hpcnb.tasks.service import TaskService

logger = logging.getLogger("hpcnb.tasks")

HANDSHAKE_TIMEOUT_SECONDS = 10
IDLE_TIMEOUT_SECONDS = 300


class ConnectionRegistry:
    """The open connections of a server, and the state that they share."""

    def __init__(
        self,
        service: TaskService,
        contact: Contact,
        max_connections: int,
        on_fatal_error: Callable[[Exception], None],
    ) -> None:
        self.service = service
        self.contact = contact
        self.max_connections = max_connections
        self.on_fatal_error = on_fatal_error
        # Both map a connection to the time of its last activity, least recent first.
        self.unauthenticated: dict[Connection, float] = {}
        self.authenticated: dict[Connection, float] = {}
        self.drop_counts: Counter[str] = Counter()
        # All reads share this buffer. A plain `asyncio.Protocol` allocates 256 kB for each read.
        self.read_buffer = memoryview(bytearray(1 << 16))

    def add_connection(self, connection: Connection) -> None:
        """Register `connection`. At the limit, evict the least recently active one."""
        if len(self.unauthenticated) + len(self.authenticated) >= self.max_connections:
            # Clients reconnect automatically, so an authenticated connection can be evicted too.
            candidates = self.unauthenticated or self.authenticated
            next(iter(candidates)).drop_connection("too many connections")
        self.unauthenticated[connection] = self.service.clock

    def drop_idle_connections(self) -> None:
        """Drop the connections whose handshake timeout or idle timeout has expired."""
        for connections, timeout in (
            (self.unauthenticated, HANDSHAKE_TIMEOUT_SECONDS),
            (self.authenticated, IDLE_TIMEOUT_SECONDS),
        ):
            while connections:
                connection, last_activity = next(iter(connections.items()))
                if self.service.clock - last_activity <= timeout:
                    break
                connection.drop_connection("idle")

    def log_drop_counts(self) -> None:
        """Log one summary line, so that unauthenticated peers cannot fill the disk."""
        if self.drop_counts:
            logger.info("connections dropped: %s", dict(self.drop_counts))
            self.drop_counts.clear()

    def abort_connections(self) -> None:
        """Close every connection, and discard unsent replies."""
        for connection in [*self.unauthenticated, *self.authenticated]:
            connection.transport.abort()


class Connection(asyncio.BufferedProtocol):
    """Splits a client's byte stream into messages, and replies to them in order."""

    def __init__(self, registry: ConnectionRegistry) -> None:
        self._registry = registry
        self._buffer = bytearray()
        self._is_authenticated = False
        self._is_paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._registry.add_connection(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._registry.unauthenticated.pop(self, None)
        self._registry.authenticated.pop(self, None)

    def drop_connection(self, reason: str) -> None:
        """Abort the connection, and count it under `reason` for the log."""
        self._registry.drop_counts[reason] += 1
        self.connection_lost(None)
        self.transport.abort()

    def pause_writing(self) -> None:
        # Backpressure: no request is processed while the client does not read its replies.
        self._is_paused = True
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        self._is_paused = False
        self.transport.resume_reading()
        self.buffer_updated(0)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._registry.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        buffer = self._buffer
        buffer += self._registry.read_buffer[:nbytes]
        while (
            len(buffer) >= wire.HEADER_BYTES
            and not self._is_paused
            and not self.transport.is_closing()
        ):
            size = int.from_bytes(buffer[: wire.HEADER_BYTES], "big")
            limit = wire.MAX_REQUEST_BYTES if self._is_authenticated else wire.MAX_HANDSHAKE_BYTES
            if size > limit:
                self.drop_connection("oversized")
                return
            end = wire.HEADER_BYTES + size
            if len(buffer) < end:
                return
            message = bytes(buffer[wire.HEADER_BYTES : end])
            del buffer[:end]
            try:
                if self._is_authenticated:
                    self._handle_request(message)
                else:
                    self._handle_handshake(message)
            except DecodeError:
                self.drop_connection("malformed")
            except Exception as error:
                # The table may now be ahead of the journal, so nothing more may be acknowledged.
                self._registry.on_fatal_error(error)
                self._registry.abort_connections()

    def _handle_handshake(self, message: bytes) -> None:
        registry = self._registry
        hello = pb.Hello.FromString(message)
        if not hmac.compare_digest(hello.secret.encode(), registry.contact.secret.encode()):
            self._send_message(pb.Welcome(error="wrong secret"))
            self.drop_connection("wrong secret")
        elif hello.version != wire.PROTOCOL_VERSION:
            error = f"this server requires protocol version {wire.PROTOCOL_VERSION}"
            self._send_message(pb.Welcome(error=error))
            self.drop_connection("wrong version")
        else:
            self._is_authenticated = True
            registry.authenticated[self] = registry.unauthenticated.pop(self)
            self._send_message(pb.Welcome(proof=registry.contact.proof))

    def _handle_request(self, message: bytes) -> None:
        registry = self._registry
        del registry.authenticated[self]  # reinsertion moves the entry to the end
        registry.authenticated[self] = registry.service.clock
        self._send_message(registry.service.handle_request(pb.Request.FromString(message)))

    def _send_message(self, message: pb.Welcome | pb.Reply) -> None:
        self.transport.write(wire.frame_message(message.SerializeToString()))
