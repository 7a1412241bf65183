"""Loading the large objects that the pickles of many runs refer to."""

import functools
import os
lazy from typing import IO, Any

from hpcnb.experiment.pickling import load_pickle, read_shared_names
from hpcnb.experiment.values import is_immutable

_MAX_CACHED_BYTES = 2**29
_MIN_CACHED_COUNT = 4
_MAX_RELOADED_BYTES = 2**23  # forking a new worker costs about as much as reading these

# Each object and the size of its file, by path, with the least recently used first.
_cache: dict[str, tuple[Any, int]] = {}
_used_paths: set[str] = set()


def list_shared_objects(objects_path: str) -> list[str]:
    """Return the paths of the large objects that a function's or an objects file refers to.

    Only the file's header is read. `objects_path` may be "", as it is for a run with no objects.
    """
    if not objects_path:
        return []
    with open(objects_path, "rb") as file:
        names = dict.fromkeys(read_shared_names(file))
    return [f"{os.path.dirname(objects_path)}/{name}" for name in names]


def _read_object(path: str) -> tuple[Any, int]:
    with open(path, "rb") as file:
        return load_pickle(file), file.tell()


def load_shared_object(path: str) -> Any:
    _used_paths.add(path)
    return preload_shared_object(path)


def discard_used_objects() -> bool:
    """Remove those that a run may have modified. Return False if one is too large to reload."""
    entries = (_cache.pop(path) for path in _used_paths if not _is_reusable(path))
    byte_count = sum(byte_count for _, byte_count in entries)
    _used_paths.clear()
    return byte_count <= _MAX_RELOADED_BYTES


def _is_reusable(path: str) -> bool:
    return path not in _cache or is_immutable(_cache[path][0])


def preload_shared_object(path: str) -> Any:
    """Return the object in a file, from this process's cache if it has been loaded.

    This imports the object's modules, so `sys.path` and the module snapshots must be set up.
    """
    entry = _cache[path] = _cache.pop(path) if path in _cache else _read_object(path)
    while len(_cache) > _MIN_CACHED_COUNT:
        if sum(byte_count for _, byte_count in _cache.values()) <= _MAX_CACHED_BYTES:
            break
        del _cache[next(iter(_cache))]
    return entry[0]


def clear_shared_objects() -> None:
    """Empty the cache, whose objects a function may have modified."""
    _cache.clear()


def load_with_shared_objects(file: IO[bytes], directory: str) -> Any:
    """Load the next pickle of `file`. Its large objects are files of `directory`."""

    @functools.cache
    def load_reference(reference: tuple[str, int] | str) -> Any:
        if isinstance(reference, str):  # for pickles that are nested in this one as bytes
            return directory
        name, copy_index = reference
        path = f"{directory}/{name}"
        # Equal objects have one file, but must remain distinct within a call.
        return _read_object(path)[0] if copy_index else load_shared_object(path)

    return load_pickle(file, load_reference)
