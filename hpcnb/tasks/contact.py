"""Contact files, from which clients read a server's address and secret.

A server writes the same owner-only file to its job directory, for clients that have that path,
and to a registry in the user's state directory, for clients that have only a host and a port.
"""

import json
import os
lazy from hashlib import sha256

from hpcnb.tasks.errors import JobEndedError, TaskError, Unreachable
lazy from hpcnb.system.files import remove_if_exists, write_atomically
lazy from hpcnb.system.log import log_debug

CONTACT_FILE_NAME = "server.json"
FORMAT_VERSION = 1


class Contact:
    """A server's addresses, and the tokens with which it and its clients authenticate each other.

    The tokens are regenerated at each start, so a program that binds a dead server's port receives
    no valid secret and cannot impersonate the server. The attribute names are the file's JSON
    keys. This is a plain class because `dataclasses` is slow to import.
    """

    def __init__(
        self,
        machine: str,
        host: str,
        addresses: list[str],
        ports: list[int],
        secret: str,
        proof: str,
    ) -> None:
        self.machine = machine
        self.host = host
        self.addresses = addresses
        self.ports = ports
        self.secret = secret
        self.proof = proof

    def select_address(self) -> tuple[str, int]:
        """Return the host and port to connect to from this machine."""
        if self.machine == get_hostname():
            return next(filter(_is_loopback, self.addresses), self.addresses[0]), self.ports[0]
        if all(map(_is_loopback, self.addresses)):
            raise Unreachable(
                f"the task server listens only on the loopback interface of {self.machine}; "
                "to reach it from other machines, start it with --host"
            )
        return self.host, self.ports[0]

    def is_listening_on(self, address: str, port: int) -> bool:
        """Return whether a connection from this machine to `address` reaches this server."""
        is_routable = self.machine == get_hostname() or not _is_loopback(address)
        return is_routable and port in self.ports and address in self.addresses


def get_hostname() -> str:
    """Return this machine's name."""
    return os.uname().nodename


def get_registry_directory() -> str:
    """Return the directory that has a contact file for each of this user's servers."""
    # Importing platformdirs would nearly double the duration of an hpcnb-task call.
    state_directory = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state_directory, "hpcnb", "tasks")


def read_contact(directory: str) -> Contact:
    """Return the contact of the server that runs, or was killed, in `directory`."""
    try:
        return _read_contact_file(os.path.join(directory, CONTACT_FILE_NAME))
    except FileNotFoundError, NotADirectoryError:
        raise Unreachable(f"no task server is running in {directory}") from None


def find_registered_contact(addresses: list[str], port: int) -> tuple[str, Contact] | None:
    """Return the first of `addresses` that has this user's newest matching server, with it."""
    for contact in _read_registry():
        for address in addresses:
            if contact.is_listening_on(address, port):
                return address, contact
    return None


def publish_contact(directory: str, contact: Contact) -> None:
    """Write the contact files of the server in `directory`."""
    os.makedirs(get_registry_directory(), mode=0o700, exist_ok=True)
    for path in _get_registry_path(directory), os.path.join(directory, CONTACT_FILE_NAME):
        _write_contact_file(path, vars(contact))


def remove_contact(directory: str, end_reason: str | None) -> None:
    """Delete the secret. An `end_reason` remains, so that clients do not wait for a restart."""
    remove_if_exists(_get_registry_path(directory))
    path = os.path.join(directory, CONTACT_FILE_NAME)
    if end_reason:
        _write_contact_file(path, {"ended": end_reason})
    else:
        remove_if_exists(path)


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _get_registry_path(directory: str) -> str:
    digest = sha256(os.fsencode(os.path.realpath(directory))).hexdigest()[:16]
    return os.path.join(get_registry_directory(), f"{digest}.json")


def _read_registry() -> list[Contact]:
    """Return the registered contacts, newest first."""
    registry_directory = get_registry_directory()
    if not os.path.isdir(registry_directory):
        return []
    entries = []
    for name in os.listdir(registry_directory):
        path = os.path.join(registry_directory, name)
        try:
            entries.append((os.stat(path).st_mtime_ns, _read_contact_file(path)))
        except (OSError, TaskError) as error:  # one invalid file must not hide the other servers
            log_debug("skipping contact file %s: %s", path, error)
    entries.sort(key=lambda entry: entry[0], reverse=True)
    return [contact for _, contact in entries]


def _write_contact_file(path: str, fields: dict[str, object]) -> None:
    write_atomically(path, json.dumps({"format": FORMAT_VERSION, **fields}).encode(), mode=0o600)


def _read_contact_file(path: str) -> Contact:
    with open(path, "rb") as file:
        file_status = os.fstat(file.fileno())
        if file_status.st_uid != os.geteuid() or file_status.st_mode & 0o077:
            raise TaskError(f"{path} is not private to you, so its secret cannot be trusted")
        try:
            fields = json.load(file)
            if fields.pop("format") != FORMAT_VERSION:
                raise TaskError(f"{path} was written by a newer hpcnb")
            if "ended" in fields:
                raise JobEndedError(
                    f"the task server in {os.path.dirname(path)} has stopped: {fields['ended']}"
                )
            return Contact(**fields)
        except ValueError, TypeError, KeyError, AttributeError:
            raise TaskError(f"{path} is corrupt; restart the server to rewrite it") from None
