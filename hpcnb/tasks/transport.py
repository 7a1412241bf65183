"""A client's connection: address resolution, the handshake, and reconnection."""

import os
import socket
import time
lazy from collections.abc import Callable

from hpcnb.tasks import wire
from hpcnb.tasks.contact import (
    Contact,
    find_registered_contact,
    get_registry_directory,
    read_contact,
)
from hpcnb.tasks.errors import JobEndedError, TaskError, Unreachable

type Endpoint = tuple[str, int, Contact]  # host, port and the server's tokens
# Called for every connection, since a restarted server has new tokens and may have a new address.
type Resolver = Callable[[], Endpoint]

SOCKET_TIMEOUT_SECONDS = 60.0
RETRY_TIMEOUT_VARIABLE = "HPCNB_TASK_PATIENCE"
_MAX_RESET_RETRIES = 3
_MAX_REPLY_BYTES = 1 << 32
# Field numbers in tasks.proto.
_HELLO_VERSION, _HELLO_SECRET = 1, 2
_WELCOME_PROOF, _WELCOME_ERROR = 1, 2


def make_absolute_path(directory: str | os.PathLike[str]) -> str:
    """Expand `~` and make `directory` absolute, without resolving symbolic links."""
    return os.path.abspath(os.path.expanduser(directory))


def generate_client_id() -> str:
    """Return a random id, by which the server recognizes a client's retransmitted request."""
    return os.urandom(8).hex()


def resolve_directory(directory: str) -> Endpoint:
    """Locate the server of the job in `directory`."""
    contact = read_contact(directory)
    return *contact.select_address(), contact


def resolve_address(host: str, port: int) -> Endpoint:
    """Look up the tokens of this user's server at `host` and `port`."""
    try:  # `host` is passed as bytes, because a str would import the IDNA codec
        address_infos = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise Unreachable(f"cannot resolve host {host!r}: {error.strerror}") from None
    addresses = [str(socket_address[0]) for *_, socket_address in address_infos]
    registration = find_registered_contact(addresses, port)
    if registration is None:
        raise Unreachable(
            f"no task server of this user is registered at {host}:{port}: "
            f"{get_registry_directory()} holds no secret for that address"
        )
    address, contact = registration
    return address, port, contact


class Transport:
    """Exchanges messages with a server, retrying an unreachable one for `retry_timeout` seconds."""

    def __init__(self, resolve_endpoint: Resolver, retry_timeout: float | None = None) -> None:
        self.retry_timeout = _read_default_timeout() if retry_timeout is None else retry_timeout
        self.server_address: tuple[str, int] | None = None  # of the latest connection attempt
        self._resolve_endpoint = resolve_endpoint
        self._socket: socket.socket | None = None

    def send_request(self, request: bytes) -> bytes:
        """Send `request`, which must be idempotent, and return the reply."""
        if len(request) > wire.MAX_REQUEST_BYTES:
            raise TaskError(
                f"a request may hold {wire.MAX_REQUEST_BYTES} bytes, not {len(request)}"
            )
        deadline = time.monotonic() + self.retry_timeout
        failure_count = 0
        while True:
            try:
                connection = self._socket or self._open_connection()
                return _exchange_messages(connection, request, _MAX_REPLY_BYTES)
            except BaseException as error:
                # Also after an interrupt: the next reply would belong to this request.
                self.close_connection()
                if isinstance(error, JobEndedError) or not isinstance(error, OSError | Unreachable):
                    raise
                failure_count += 1
                # A running server closes idle connections, and others at its connection limit.
                was_reset = isinstance(error, ConnectionResetError | BrokenPipeError)
                should_reconnect = was_reset and failure_count <= _MAX_RESET_RETRIES
                if not should_reconnect and time.monotonic() >= deadline:
                    if isinstance(error, Unreachable):
                        raise
                    cause = error.strerror or error
                    raise Unreachable(
                        f"cannot reach the task server{self._format_address()}: {cause}"
                    ) from None
                time.sleep(min(0.01 * failure_count**2, 1))

    def close_connection(self) -> None:
        """Close the socket. The next request opens a new one."""
        if self._socket:
            self._socket.close()
            self._socket = None

    def _open_connection(self) -> socket.socket:
        host, port, contact = self._resolve_endpoint()
        self.server_address = host, port
        family, socket_type, _, _, socket_address = socket.getaddrinfo(
            host.encode(), port, type=socket.SOCK_STREAM
        )[0]
        connection = self._socket = socket.socket(family, socket_type)
        connection.settimeout(SOCKET_TIMEOUT_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.connect(socket_address)
        self._perform_handshake(connection, contact)
        return connection

    def _perform_handshake(self, connection: socket.socket, contact: Contact) -> None:
        hello = wire.encode_strings(
            (_HELLO_VERSION, wire.PROTOCOL_VERSION), (_HELLO_SECRET, contact.secret)
        )
        try:
            welcome = wire.decode_strings(
                _exchange_messages(connection, hello, wire.MAX_HANDSHAKE_BYTES)
            )
        except ValueError:
            welcome = {}
        if welcome.get(_WELCOME_PROOF) != contact.proof:
            message = f"the program{self._format_address()} is not your task server"
            if _WELCOME_ERROR in welcome:
                message += f": it replied {welcome[_WELCOME_ERROR]!r}"
            raise Unreachable(message)

    def _format_address(self) -> str:
        if self.server_address is None:
            return ""
        host, port = self.server_address
        return f" at {host}:{port}"


def _read_default_timeout() -> float:
    text = os.environ.get(RETRY_TIMEOUT_VARIABLE) or "0"
    try:
        return float(text)
    except ValueError:
        raise TaskError(
            f"{RETRY_TIMEOUT_VARIABLE} must be a number of seconds, not {text!r}"
        ) from None


def _exchange_messages(connection: socket.socket, message: bytes, max_reply_bytes: int) -> bytes:
    connection.sendall(wire.frame_message(message))
    data = bytearray()
    reply_size = 0
    while len(data) < wire.HEADER_BYTES + reply_size:
        chunk = connection.recv(1 << 16)
        if not chunk:
            raise ConnectionResetError(
                "the peer closed the connection before the message was complete"
            )
        data += chunk
        reply_size = int.from_bytes(data[: wire.HEADER_BYTES], "big")
        if reply_size > max_reply_bytes:
            raise ValueError(f"the reply has {reply_size} bytes; the limit is {max_reply_bytes}")
    return bytes(data[wire.HEADER_BYTES :])
