"""Bypassing an NFS client's cache of names and attributes, which can be a minute out of date."""

import contextlib
import functools
import os
lazy import ctypes
lazy import struct
lazy from collections.abc import Callable, Iterable

_AT_FDCWD, _AT_STATX_FORCE_SYNC, _STATX_SIZE = -100, 0x2000, 0x200
_STATX_BYTES, _STATX_SIZE_OFFSET = 256, 40


def refresh_directory(directory: str) -> None:
    """Make the entries that other hosts have created or renamed in `directory` visible.

    Opening a directory revalidates it, and a change discards all of its cached names.
    """
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))


def refresh_path(root: str, relative_path: str) -> None:
    """Refresh `root`, and each directory between it and `relative_path`."""
    for name in relative_path.split("/"):
        refresh_directory(root)
        root = f"{root}/{name}"


def refresh_parent(path: str) -> None:
    """Like `refresh_directory`, for a parent that the user may only be allowed to traverse."""
    with contextlib.suppress(PermissionError):
        refresh_directory(os.path.dirname(path))


@functools.cache
def _load_statx() -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), "statx", None)  # `os.statx` depends on how Python was built


def read_current_size(path: str) -> int | None:
    """Return a file's size on the server, in one request. None means that it must be opened."""
    if not (statx := _load_statx()):
        return None
    buffer = ctypes.create_string_buffer(_STATX_BYTES)
    if statx(_AT_FDCWD, os.fsencode(path), _AT_STATX_FORCE_SYNC, _STATX_SIZE, buffer):
        return None
    size: int = struct.unpack_from("Q", buffer, _STATX_SIZE_OFFSET)[0]
    return size


def refresh_parents(paths: Iterable[str]) -> None:
    """Refresh each distinct parent of `paths` once. A cached name may now refer to a backup."""
    for directory in {path.rpartition("/")[0] for path in paths}:
        refresh_directory(directory)
