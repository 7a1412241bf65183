"""Files of records, one on each line."""

import functools
import os
import threading
lazy from collections.abc import Iterable

import msgspec

from hpcnb.ledger.records import AnyRecord
from hpcnb.system import files
from hpcnb.system.durability import sync_file_system
from hpcnb.system.log import log_os_errors

_ENCODER = msgspec.json.Encoder()


def encode_records(records: Iterable[AnyRecord]) -> bytes:
    return _ENCODER.encode_lines(records)


@functools.cache
def get_decoder() -> msgspec.json.Decoder[AnyRecord]:
    return msgspec.json.Decoder(AnyRecord)


def decode_records(data: bytes) -> tuple[list[AnyRecord], int]:
    """Return the records in a journal's bytes, and the count of bytes that need no second read.

    A corrupt line is skipped. An incomplete last line is left for the next read, and so is all
    that follows a NUL, which is how NFS presents a page that has not arrived.
    """
    data = data[: data.rfind(b"\n") + 1]
    try:
        return get_decoder().decode_lines(data), len(data)
    except ValueError:
        records = []
    for line in data.split(b"\n"):
        try:
            records.append(get_decoder().decode(line))
        except ValueError:
            continue
    nul_offset = data.find(b"\0")
    return records, len(data) if nul_offset < 0 else data.rfind(b"\n", 0, nul_offset) + 1


class Journal:
    """An append-only file that exactly one engine writes."""

    def __init__(self, path: str) -> None:
        # With O_APPEND, an NFS client would flush the file and query its size at each write.
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        os.lseek(self._descriptor, os.fstat(self._descriptor).st_size, os.SEEK_SET)
        self._lock = threading.Lock()
        self._has_partial_line = False

    def append_records(self, records: Iterable[AnyRecord]) -> None:
        """NFS sends them at any `close` of the descriptor, such as that by a new child's `exec`."""
        data = encode_records(records)
        with self._lock:
            if self._has_partial_line:
                data = b"\n" + data
                os.lseek(self._descriptor, 0, os.SEEK_END)
            self._has_partial_line = True
            files.write_all(self._descriptor, data)
            self._has_partial_line = False

    def append_durably(self, records: Iterable[AnyRecord]) -> None:
        self.append_records(records)
        try:
            os.fsync(self._descriptor)
        except OSError:
            self._has_partial_line = True  # any part of the data may be lost
            raise

    def sync_file_system(self) -> bool:
        """Make the runs' files durable. Return False if a write by this host may have failed."""
        return sync_file_system(self._descriptor)

    def read_write_time(self) -> float:
        """Return the file server's time of the last durable record."""
        return os.fstat(self._descriptor).st_mtime

    def record_heartbeat(self) -> None:
        """Update the file's mtime, from which other hosts infer that the engine is alive."""
        with log_os_errors("update the journal's mtime"):
            os.utime(self._descriptor)
