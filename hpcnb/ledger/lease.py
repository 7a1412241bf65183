"""File-based lease that expires 30 s after its last renewal."""

import contextlib
import os
import threading
import time
lazy from collections.abc import Iterator

from hpcnb.system import files
from hpcnb.system.log import log_os_errors, log_warning
from hpcnb.system.polling import Backoff

EXPIRY_SECONDS = 30
_SILENT_WAIT_SECONDS = 3


@contextlib.contextmanager
def acquire_lease(directory: str, timeout_seconds: float) -> Iterator[bool]:
    """Hold the lease of `directory`, and yield whether it was acquired within the timeout.

    The lease is the file with the highest number. It is acquired by creating the next number, which
    only one caller can do, so no caller deletes a file whose owner may have changed.
    """
    with contextlib.suppress(FileExistsError):
        os.mkdir(directory)
    backoff, released = Backoff(timeout_seconds), threading.Event()
    created_paths: list[str] = []  # an interrupt may arrive before `_try_acquire` returns

    def renew_lease(path: str) -> None:
        while not released.wait(EXPIRY_SECONDS / 6):
            with log_os_errors(f"renew the lease {path}"):
                os.utime(path)
            if released.is_set():  # the release may have preceded this renewal
                _release_lease(path)

    notice_time: float | None = time.monotonic() + _SILENT_WAIT_SECONDS
    try:
        while not (path := _try_acquire(directory, created_paths)):
            if notice_time and time.monotonic() > notice_time:
                log_warning(
                    "Waiting for %s, which %s holds.", directory, describe_holder(directory)
                )
                notice_time = None
            if not backoff.wait_for_next_poll(max_interval=0.25, min_interval=0.005):
                break
        else:
            threading.Thread(target=renew_lease, args=(path,), daemon=True).start()
        yield bool(path)
    finally:
        released.set()
        for created_path in created_paths:
            _release_lease(created_path)


def describe_holder(directory: str) -> str:
    """Return the process that holds the lease, or that held it last."""
    with log_os_errors(f"read the lease in {directory}", FileNotFoundError):
        for number in _list_numbers(directory)[-1:]:
            host, _, pid = files.read_bytes(f"{directory}/{number}").decode().partition(" ")
            if pid:
                return f"process {pid} on {host}"
    return "another process"


def _release_lease(path: str) -> None:
    with log_os_errors(f"release the lease {path}", FileNotFoundError):
        os.utime(path, (0, 0))


def _list_numbers(directory: str) -> list[int]:
    return sorted(int(name) for name in os.listdir(directory) if name.isdecimal())


def _try_acquire(directory: str, created_paths: list[str]) -> str | None:
    last_number = max(_list_numbers(directory), default=0)
    if last_number and _is_held(directory, last_number):
        return None
    path = os.path.join(directory, str(last_number + 1))
    try:
        with open(path, "x") as file:
            created_paths[:] = [path]
            file.write(f"{os.uname().nodename} {os.getpid()}")
    except FileExistsError:
        return None
    *older_numbers, newest_number = _list_numbers(directory)
    if newest_number != last_number + 1:  # an outdated listing led to reusing a deleted number
        created_paths.clear()
        return None
    for number in older_numbers:
        files.remove_if_exists(os.path.join(directory, str(number)))
    return path


def _is_held(directory: str, number: int) -> bool:
    try:
        with open(os.path.join(directory, str(number))) as file:
            renewal_time = os.fstat(file.fileno()).st_mtime
            host, _, pid = file.read().partition(" ")
        if host == os.uname().nodename and pid.isdecimal():
            os.kill(int(pid), 0)
    except FileNotFoundError:
        return True  # by the process that deleted the file
    except ProcessLookupError, PermissionError:
        return False
    return renewal_time > 0 and files.read_server_time(directory) - renewal_time < EXPIRY_SECONDS
