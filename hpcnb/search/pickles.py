"""The private files that hold a search's sampler and pruner."""

import functools
import io
import pickle
import sys
import threading
lazy from typing import Any

import cloudpickle

from hpcnb.errors import Error
from hpcnb.experiment.pickling import load_data, pickle_import_path
from hpcnb.ledger.store import Ledger
from hpcnb.system import files
from hpcnb.system.client_cache import refresh_parent

_LOCK_FACTORIES = {threading.Lock: threading.Lock, type(threading.RLock()): threading.RLock}


class _SamplerPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Optuna's genetic samplers hold a lock, which is free between calls."""

    def reducer_override(self, value: Any) -> Any:
        if factory := _LOCK_FACTORIES.get(type(value)):
            return factory, ()
        return super().reducer_override(value)


def pickle_search_object(value: object) -> bytes:
    _SamplerPickler(stream := io.BytesIO()).dump(value)
    return pickle_import_path() + stream.getvalue()


def unpickle_search_object(data: bytes) -> Any:
    import_path, offset = pickle.load(stream := io.BytesIO(data)), stream.tell()
    try:
        return load_data(stream)
    except ModuleNotFoundError:  # its class is in a module of the user's
        sys.path += [entry for entry in import_path if entry not in sys.path]
        return load_data(io.BytesIO(data[offset:]))


def store_search_file(ledger: Ledger, data: bytes) -> str:
    """Return the file's name. It is unique, so that deleting it affects no other search."""
    file_name = f"search.{files.generate_token()}"
    files.write_atomically(ledger.get_path("private", file_name), data, mode=0o600)
    files.sync_directory(ledger.get_path("private"))
    return file_name


@functools.lru_cache(maxsize=8)
def _read_search_file(path: str) -> bytes:
    refresh_parent(path)
    try:
        return files.retry_transient_errors(files.read_bytes, path)
    except FileNotFoundError:
        raise Error(f"{path} has been deleted; submit_search stores it again") from None


def load_search_object(ledger: Ledger, file_name: str) -> Any:
    return unpickle_search_object(_read_search_file(ledger.get_path("private", file_name)))
