"""Starting a task server as a subprocess."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self

from hpcnb.tasks.client import Client, create_client
from hpcnb.tasks.contact import read_contact
from hpcnb.tasks.errors import TaskError
from hpcnb.tasks.transport import make_absolute_path


class Server:
    """A running task server, from `serve`. It has a `directory`, `host`, `port`, `ports` and `pid`.

    It stops at the end of a `with` block, on `stop()`, or when this Python process exits.
    """

    def __init__(self, directory: Path, process: subprocess.Popen[bytes]) -> None:
        contact = read_contact(str(directory))
        self.directory = directory
        self.host = contact.host
        self.ports = contact.ports
        self.port = contact.ports[0]
        self.pid = process.pid
        self._process = process
        _running_servers.add(self)

    def client(self, patience: float | None = None) -> Client:
        """Return a new `Client`. `patience` is its retry timeout in seconds, as for `connect`."""
        return create_client(str(self.directory), patience)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` seconds for the server to exit, and return whether it has."""
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return False
        return True

    def stop(self) -> None:
        """Stop the server. Its tasks remain in the directory, for the next `serve`."""
        if self in _running_servers:
            _running_servers.remove(self)
            # Closing stdin is not sufficient: a forked child may hold the pipe open.
            self._process.communicate(b"\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        state = f"at {self.host}:{self.port}" if self._process.poll() is None else "stopped"
        return f"<task server of {self.directory}, {state}>"


# Garbage collection of a `Server` would close its stdin, and so stop it.
_running_servers: set[Server] = set()


def serve(
    directory: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int | range | None = None,
    until_done: bool = False,
    idle: float | None = None,
    keep_running: bool = False,
) -> Server:
    """Start a task server, in a separate process, for the job that `directory` stores.

    By default `host` is the loopback address, and `port` is that of the previous start or any
    free one. `until_done` stops the server when every task has ended, and `idle` when nothing has
    run or changed for that many seconds. Tasks without a lease that were running when the previous
    server stopped are queued again, unless `keep_running` is set.

        with hpcnb.tasks.serve("job") as server:
            client = server.client()
    """
    job_directory = Path(make_absolute_path(directory))
    options = ["--attached", f"--host={host}"]
    if port is not None:
        options.append(f"--port={_format_ports(port)}")
    if until_done:
        options.append("--until-done")
    if keep_running:
        options.append("--keep-running")
    if idle is not None:
        options.append(f"--idle={idle}")
    return _start_server(job_directory, options)


def _start_server(directory: Path, options: list[str]) -> Server:
    with tempfile.TemporaryFile() as stderr_file:
        # A new session keeps the SIGINT of an interrupted notebook cell from reaching the server.
        process = subprocess.Popen(
            [sys.executable, "-m", "hpcnb", "task", "serve", str(directory), *options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr_file,
            start_new_session=True,
        )
        assert process.stdout
        try:
            if process.stdout.readline():  # the server prints one line once it is listening
                return Server(directory, process)
        except BaseException:
            process.terminate()
            process.communicate()
            raise
        process.communicate()
        stderr_file.seek(0)
        stderr_lines = stderr_file.read().decode(errors="replace").splitlines()
    if not stderr_lines:
        raise TaskError(f"the task server exited during start-up with code {process.returncode}")
    raise TaskError(stderr_lines[-1].removeprefix("hpcnb: "))


def _format_ports(port: int | range) -> str:
    if not isinstance(port, range):
        return str(port)
    if port.step != 1 or not port:
        raise TaskError(f"`port` must be a non-empty range of consecutive ports, not {port}")
    return f"{port[0]}-{port[-1]}"
