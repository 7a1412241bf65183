"""Making written files durable, and finding those whose data the file system has lost.

NFS and Lustre accept a write into the client's cache, and report a full disk only when they flush
it. A program that does not check `close` never sees that error.
"""

import errno
import functools
import os
import stat
import sys
lazy import ctypes
lazy import re

from hpcnb.system import files

_PROBE_BYTES = 2**16
_MIN_REPORTING_KERNEL = (5, 8)  # before it, syncfs always succeeds


@functools.cache
def _does_sync_report_errors() -> bool:
    version = tuple(map(int, re.findall(r"[0-9]+", os.uname().release)[:2]))
    return version >= _MIN_REPORTING_KERNEL


def sync_file_system(descriptor: int) -> bool:
    """Block until this host's writes to the file system of `descriptor` are durable.

    Return False if any may have failed since the last call with that descriptor. That covers every
    process of the host, so only `sync_files` shows whose file it was.
    """
    if sys.platform != "linux":
        os.sync()
        return False
    return ctypes.CDLL(None).syncfs(descriptor) == 0 and _does_sync_report_errors()


def is_disk_full(directory: str) -> bool:
    """Return whether a new file cannot be stored. Unlike `statvfs`, this detects a quota."""
    path = files.make_temporary_path(f"{directory}/probe")
    try:
        files.write_atomically(path, bytes(_PROBE_BYTES))
    except OSError as error:
        return error.errno in files.FULL_DISK_ERRORS
    files.remove_if_exists(path)
    return False


def sync_files(directory: str) -> None:
    """Sync each file of a tree. Raise `OSError`, with its path, for one that has lost data."""
    for parent, _, names in os.walk(directory):
        for path in (f"{parent}/{name}" for name in names):
            try:
                if stat.S_ISREG(os.lstat(path).st_mode):
                    with open(path, "rb", buffering=0) as file:
                        os.fsync(file.fileno())
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EACCES, errno.EINVAL):
                    raise OSError(error.errno, error.strerror, path) from None


def sync_tree(directory: str) -> None:
    """Make a tree durable, with one call unless an error may have occurred."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        if not sync_file_system(descriptor):
            sync_files(directory)
    finally:
        os.close(descriptor)
