"""The file `digests`, with which a new process avoids hashing unchanged source files again."""

import contextlib

import msgspec

from hpcnb.experiment.file_versions import DigestCache
from hpcnb.ledger.paths import get_ledger_path
from hpcnb.system import files
from hpcnb.system.log import log_os_errors


def read_digest_cache(dest_dir: str) -> DigestCache:
    """Return the cache, which is empty if its file is absent or corrupt."""
    path = get_ledger_path(dest_dir, "digests")
    expected_errors = FileNotFoundError, NotADirectoryError
    with log_os_errors(f"read {path}", *expected_errors), contextlib.suppress(ValueError):
        cache: DigestCache = msgspec.msgpack.decode(files.read_bytes(path), type=DigestCache)
        return cache
    return {}


def write_digest_cache(dest_dir: str, cache: DigestCache) -> None:
    path = get_ledger_path(dest_dir, "digests")
    with log_os_errors(f"write {path}"):
        files.write_atomically(path, msgspec.msgpack.encode(cache))
