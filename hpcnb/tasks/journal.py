"""A job's journals, from which a restarted server rebuilds its task table.

Each server that runs in a directory writes one journal, `journal-N.jsonl`. Creating that file
claims the directory, which is atomic on NFS and Lustre, where locks may be unavailable.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import psutil

from hpcnb.system.files import create_exclusively, write_all
from hpcnb.tasks.contact import get_hostname
from hpcnb.tasks.errors import TaskError
from hpcnb.tasks.table import TaskTable

FORMAT_VERSION = 1
HEARTBEAT_TIMEOUT_SECONDS = 30  # after which a server on another machine is considered dead

type Event = tuple[Any, ...]  # a key of `EVENT_HANDLERS`, then the handler's arguments
type Outcome = tuple[int, ...] | None  # enough to repeat a reply; None if nothing changed


class JournalHeader(msgspec.Struct, frozen=True):
    """A journal's first line. The `name` arguments are the stored keys."""

    format_version: int = msgspec.field(name="format")
    hostname: str = msgspec.field(name="machine", default="")
    pid: int = 0
    # Distinguishes the server from a later process with the same pid.
    process_start_time: float = msgspec.field(name="born", default=0)
    ports: tuple[int, ...] = ()
    # The valid length of the previous journal. A superseded server wrote any later bytes.
    previous_journal_bytes: int = msgspec.field(name="inherited", default=0)


class JournalRecord(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The changes of one request, on one line so that they are atomic. Field order is stored."""

    timestamp: float
    client_id: str
    sequence_number: int
    events: list[Event]
    outcomes: list[Outcome]


# The keys, and the order of each handler's parameters, are stored in journals.
EVENT_HANDLERS: dict[str, Callable[..., None]] = {
    "assign": TaskTable.assign_ids,
    "queue": TaskTable.queue_task,
    "start": TaskTable.start_task,
    "renew": TaskTable.renew_lease,
    "finish": TaskTable.finish_task,
    "requeue": TaskTable.requeue_task,
    "expire": TaskTable.expire_lease,
    "recover": TaskTable.recover_task,
    "cancel": TaskTable.cancel_task,
    "add_dependency": TaskTable.add_dependency,
    "remove_dependency": TaskTable.remove_dependency,
}
_END_MARKER = b"null\n"
_encode_json = msgspec.json.Encoder().encode


def apply_event(table: TaskTable, event: Event) -> None:
    """Call the method of `table` that `event` names."""
    EVENT_HANDLERS[event[0]](table, *event[1:])


class JournalStore:
    """The journals of one directory. Reading needs no claim; writing follows `claim_directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.headers: list[JournalHeader] = []
        while (path := self._get_path(len(self.headers))).exists():
            self.headers.append(_read_header(path))
        journal_count = len(list(directory.glob("journal-*.jsonl")))
        if journal_count > len(self.headers) and not path.exists():
            raise TaskError(f"journal {path} is missing; later journals cannot be replayed")
        self._replayed_bytes = 0
        self._descriptor = -1
        self._has_unsynced_records = False
        self._last_claim_check = 0.0

    def replay_records(self, table: TaskTable) -> Iterator[JournalRecord]:
        """Apply each record to `table`, and yield it."""
        decode_record = msgspec.json.Decoder(JournalRecord).decode
        journal_count = len(self.headers)
        for index in range(journal_count):
            is_last = index == journal_count - 1
            valid_bytes = None if is_last else self.headers[index + 1].previous_journal_bytes
            path = self._get_path(index)
            with path.open("rb") as file:
                self._replayed_bytes = len(file.readline())
                for line_number, line in enumerate(file, start=2):
                    # A line without a newline was truncated by a kill, and never acknowledged.
                    if line == _END_MARKER or not line.endswith(b"\n"):
                        break
                    if valid_bytes is not None and self._replayed_bytes >= valid_bytes:
                        break
                    try:
                        record = decode_record(line)
                        table.current_time = record.timestamp
                        for event in record.events:
                            apply_event(table, event)
                    except (ValueError, LookupError, TypeError, TaskError) as error:
                        raise _create_corruption_error(path, line_number, error) from None
                    self._replayed_bytes += len(line)
                    yield record
            if valid_bytes is not None and self._replayed_bytes < valid_bytes:
                raise TaskError(f"journal {path} is truncated; later journals cannot be replayed")

    def check_claimable(self) -> None:
        """Raise `TaskError` if another user owns the journals, or another server is running."""
        for path in map(self._get_path, range(len(self.headers))):
            if path.stat().st_uid != os.geteuid():
                raise TaskError(f"{path} belongs to another user, whose tasks you would run")
        if not self.headers or self._has_end_marker():
            return
        header = self.headers[-1]
        message = f"{self.directory} is already served by process {header.pid} on {header.hostname}"
        if header.hostname == get_hostname():
            start_time = _get_process_start_time(header.pid)
            if start_time is not None and abs(start_time - header.process_start_time) < 2:
                raise TaskError(message)
            return
        # Only the file server's clock is comparable to the mtime. An anonymous file reads it
        # without adding an entry to a directory that another server may own.
        with tempfile.TemporaryFile(dir=self.directory) as probe_file:
            now = os.fstat(probe_file.fileno()).st_mtime
        if now - self._get_latest_path().stat().st_mtime < HEARTBEAT_TIMEOUT_SECONDS:
            raise TaskError(
                f"{message}; if that process has died, retry in {HEARTBEAT_TIMEOUT_SECONDS} s"
            )

    def claim_directory(self, ports: list[int]) -> None:
        """Create the next journal, after `replay_records`. Of concurrent callers, one succeeds."""
        pid = os.getpid()
        header = JournalHeader(
            format_version=FORMAT_VERSION,
            hostname=get_hostname(),
            pid=pid,
            process_start_time=_get_process_start_time(pid) or 0,
            ports=tuple(ports),
            previous_journal_bytes=self._replayed_bytes,
        )
        if self.headers:  # the previous journal must be durable before one that depends on it
            with self._get_latest_path().open("rb") as previous_journal:
                os.fsync(previous_journal.fileno())
        path = self._get_path(len(self.headers))
        if not create_exclusively(str(path), _encode_json(header) + b"\n", mode=0o600):
            raise TaskError(f"another server has just started in {self.directory}")
        self.headers.append(header)
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)

    def append_record(self, record: JournalRecord) -> None:
        """Write `record` without buffering, so that it survives a kill of this process."""
        # After a long suspension, another server may have claimed the directory.
        if time.monotonic() - self._last_claim_check > HEARTBEAT_TIMEOUT_SECONDS / 3:
            self._check_claim()
        write_all(self._descriptor, _encode_json(record) + b"\n")
        self._has_unsynced_records = True

    def sync_journal(self) -> None:
        """Make the records durable, and update the mtime, which is this server's heartbeat."""
        if self._has_unsynced_records:
            self._has_unsynced_records = False
            os.fsync(self._descriptor)
        os.utime(self._descriptor)
        self._check_claim()

    def is_superseded(self) -> bool:
        """Return whether a later server has claimed the directory."""
        return self._get_path(len(self.headers)).exists()

    def close_journal(self) -> None:
        """Write the end marker, which lets a server on any machine start immediately."""
        os.write(self._descriptor, _END_MARKER)
        os.fsync(self._descriptor)
        os.close(self._descriptor)

    def _check_claim(self) -> None:
        if self.is_superseded():
            raise OSError("another server has claimed the directory")
        self._last_claim_check = time.monotonic()

    def _get_path(self, index: int) -> Path:
        return self.directory / f"journal-{index + 1}.jsonl"

    def _get_latest_path(self) -> Path:
        return self._get_path(len(self.headers) - 1)

    def _has_end_marker(self) -> bool:
        with self._get_latest_path().open("rb") as file:
            file.seek(-len(_END_MARKER) - 1, os.SEEK_END)
            return file.read() == b"\n" + _END_MARKER


def _create_corruption_error(path: Path, line_number: int, cause: Exception) -> TaskError:
    return TaskError(f"{path}, line {line_number}, is corrupt: {cause}")


def _read_header(path: Path) -> JournalHeader:
    with path.open("rb") as file:
        try:
            header = msgspec.json.decode(file.readline(), type=JournalHeader)
        except ValueError as error:
            raise _create_corruption_error(path, 1, error) from None
    if header.format_version > FORMAT_VERSION:
        raise TaskError(f"{path} was written by a newer hpcnb (format {header.format_version})")
    return header


def _get_process_start_time(pid: int) -> float | None:
    """Return a live process's start in seconds since boot, which no clock adjustment changes."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round(process.create_time() - psutil.boot_time(), 2)
    except psutil.Error:
        return None
