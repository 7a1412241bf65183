"""The server's listening sockets, and the contact that describes them."""

import resource
import secrets
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import psutil

from hpcnb.system.log import log_debug, log_os_errors
from hpcnb.tasks.contact import Contact, get_hostname
from hpcnb.tasks.errors import TaskError

MAX_OPEN_FILES = 16_384


def open_listeners(
    host: str, requested_ports: Sequence[int], previous_ports: Sequence[int]
) -> list[socket.socket]:
    """Listen on `requested_ports`; with none, on `previous_ports` or else on any free port."""
    if previous_ports and not requested_ports:
        with suppress(TaskError):  # engines that have only the port can then reconnect
            return _bind_ports(host, previous_ports)
    return _bind_ports(host, requested_ports or [0])


def create_contact(host: str, listeners: list[socket.socket]) -> Contact:
    """Return the addresses of `listeners`, with new tokens."""
    addresses = [listeners[0].getsockname()[0]]
    if addresses[0] in ("0.0.0.0", "::"):
        host = get_hostname()
        addresses = [
            entry.address
            for interface_entries in psutil.net_if_addrs().values()
            for entry in interface_entries
            if entry.family == listeners[0].family
        ]
        # Debian maps the machine's name to 127.0.1.1, which no interface lists.
        with log_os_errors(f"resolve {host}", socket.gaierror):
            addresses.append(socket.gethostbyname(host))
    ports = [listener.getsockname()[1] for listener in listeners]
    secret, proof = secrets.token_hex(32), secrets.token_hex(32)
    return Contact(get_hostname(), host, addresses, ports, secret, proof)


def increase_open_file_limit() -> int:
    """Set this process's limit as close to `MAX_OPEN_FILES` as permitted, and return it."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_unlimited = hard_limit == resource.RLIM_INFINITY
    new_limit = MAX_OPEN_FILES if is_unlimited else min(hard_limit, MAX_OPEN_FILES)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
    except (ValueError, OSError) as error:
        log_debug("could not set the limit on open files to %d: %s", new_limit, error)
        return soft_limit
    return new_limit


def _bind_ports(host: str, ports: Sequence[int]) -> list[socket.socket]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listeners = []
    with ExitStack() as close_on_error:
        for port in ports:
            try:
                listener = socket.create_server((host, port), family=family)
            except OSError as error:
                raise TaskError(f"cannot listen on {host}:{port}: {error}") from None
            listeners.append(close_on_error.enter_context(listener))
        close_on_error.pop_all()
    return listeners
