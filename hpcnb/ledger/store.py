"""One experiment's ledger on disk: incremental reads, and commits of new entries."""

import contextlib
import functools
import os
import threading
lazy from collections.abc import Iterator, Sequence

import msgspec

from hpcnb.errors import Error
from hpcnb.ledger import journal
from hpcnb.ledger.claims import CONTROLLER, Claims
from hpcnb.ledger.paths import get_ledger_path
from hpcnb.ledger.records import FORMAT, AnyRecord, Compacted, JobEnded
from hpcnb.ledger.state import LedgerState
from hpcnb.system import files
from hpcnb.system.client_cache import read_current_size, refresh_directory
from hpcnb.system.polling import wait_until
lazy from hpcnb.ledger.history import replay_history
lazy from hpcnb.ledger.lease import acquire_lease, describe_holder

LOCK_TIMEOUT_SECONDS = 600
VISIBILITY_TIMEOUT_SECONDS = 5  # for a file that another host wrote to become visible
SUMMARY_PREFIX = "summary."
_MAX_CACHED_LEDGERS = 16


class CommitConflictError(Error):
    """Another process committed an entry first, so the decision may be outdated."""


class _FormatFile(msgspec.Struct):
    format: int
    id: str = ""


def get_summary_entry_count(summary_name: str) -> int:
    return int(summary_name.split(".")[1]) if summary_name else 0


class Ledger:
    def __init__(self, dest_dir: str) -> None:
        self.dest_dir = dest_dir
        self.root = get_ledger_path(dest_dir)
        self.state = LedgerState()
        self.claims = Claims(dest_dir, CONTROLLER)
        self.thread_lock = threading.RLock()  # widgets read from their own threads
        self.summary_name = ""
        self.uncompacted_bytes = 0
        self.format = FORMAT
        self._format_data = b""
        self._closed_journals: set[str] = set()
        self._has_read_entries = False

    def get_path(self, *parts: str) -> str:
        return os.path.join(self.root, *parts)

    def is_created(self) -> bool:
        return os.path.exists(self.get_path("format")) or self._find_last_entry() > 0

    def _find_last_entry(self) -> int:
        try:
            names = files.list_visible_names(self.get_path("entries"))
        except NotADirectoryError:
            return 0
        return max(map(int, filter(str.isdecimal, names)), default=0)

    def is_writable(self) -> bool:
        """Only the owner's calls change an experiment. Other users only read it."""
        return os.stat(self.root).st_uid == os.geteuid() and os.access(self.root, os.W_OK)

    def create_directories(self) -> None:
        """Create the ledger, or the empty directories that a copy omitted, as git does."""
        try:
            for directory in ("entries", "journals", "claims", "jobs", "snapshots", "history"):
                os.makedirs(self.get_path(directory), exist_ok=True)
            os.makedirs(self.get_path("private"), mode=0o700, exist_ok=True)
            if not self.is_created():
                files.create_exclusively(self.get_path("entries", "0"), b"")
                format_data = msgspec.json.encode(_FormatFile(FORMAT, files.generate_token()))
                files.create_exclusively(self.get_path("format"), format_data + b"\n")
        except OSError as error:
            hint = " (its file system must support hard links)" if error.filename2 else ""
            message = f"cannot store results in {self.dest_dir}: {error.strerror}{hint}"
            raise Error(message) from None

    @property
    def ledger_id(self) -> str:
        """The random id of the ledger that was last read. A deleted one's successor has another."""
        return msgspec.json.decode(self._format_data, type=_FormatFile).id

    def raise_format(self) -> None:
        """Mark the ledger as having the current format, which earlier releases then reject."""
        format_data = msgspec.json.encode(_FormatFile(FORMAT, self.ledger_id)) + b"\n"
        files.write_atomically(self.get_path("format"), format_data)
        files.sync_directory(self.root)
        self.format, self._format_data = FORMAT, format_data

    def store_private_file(self, data: bytes) -> str:
        """Store data that may contain secrets, readable only by the owner. Return its name."""
        return files.store_by_digest(self.get_path("private"), data, mode=0o600)

    def list_summaries(self) -> list[str]:
        return [name for name in os.listdir(self.root) if name.startswith(SUMMARY_PREFIX)]

    def refresh_state(self, reads_journals: bool = True) -> LedgerState:
        """Apply the records that were written since the last call."""
        with self.thread_lock:
            self._check_format()
            if self._format_data:
                read_records = functools.partial(self._read_new_records, reads_journals)
                if not wait_until(read_records, VISIBILITY_TIMEOUT_SECONDS, 0.2):
                    raise Error(
                        f"{self.root} is incomplete as this host sees it. Try again later; if this "
                        "persists, files were deleted from it, as by a purge of old files"
                    )
            return self.state

    def _read_new_records(self, reads_journals: bool) -> bool:
        """Return False if the summary that replaced deleted files is not visible yet."""
        last_entry = 0 if self._has_read_entries else self._find_last_entry()
        summary_name = max(self.list_summaries(), key=get_summary_entry_count, default="")
        if get_summary_entry_count(summary_name) <= self.state.entry_count:
            summary_name = ""
        while not summary_name or self._load_summary(summary_name):
            # Journals come first: if compaction deleted one, an entry then names its summary.
            if reads_journals or summary_name or not self._has_read_entries:
                self._read_journals()
            if not (summary_name := self._read_entries()):
                # Entries are deleted oldest first, so this one proves that the next never existed.
                entry_count = self.state.entry_count
                self._has_read_entries = entry_count >= last_entry  # or else one is missing
                return self._has_read_entries and os.path.exists(
                    self.get_path("entries", str(entry_count))
                )
        return False

    def _check_format(self) -> None:
        try:
            format_data = files.read_bytes(self.get_path("format"))
        except FileNotFoundError, NotADirectoryError:
            # It is the oldest file, so a purge by age deletes it first.
            format_data = msgspec.json.encode(_FormatFile(FORMAT)) if self.is_created() else b""
        if format_data == self._format_data:
            return
        # This is the first read, or the ledger was upgraded, deleted or created again.
        stored_format = FORMAT
        if format_data:
            try:
                stored_format = msgspec.json.decode(format_data, type=_FormatFile).format
            except ValueError:
                raise Error(f"{self.get_path('format')} is corrupt") from None
            if stored_format > FORMAT:
                message = f"has ledger format {stored_format}; upgrade hpcnb to read it"
                raise Error(f"{self.dest_dir} {message}")
        self.format, self._format_data = stored_format, format_data
        self.adopt_summary("", LedgerState())
        self._has_read_entries = False

    def adopt_summary(self, summary_name: str, state: LedgerState) -> None:
        """Continue from `state`, which is the content of the file `summary_name`."""
        self.state, self.summary_name = state, summary_name
        self.uncompacted_bytes, self._closed_journals = 0, set()

    def _load_summary(self, summary_name: str) -> bool:
        try:
            data = files.read_bytes(self.get_path(summary_name))
            state = msgspec.msgpack.decode(data, type=LedgerState)
        except FileNotFoundError, ValueError:  # it is already replaced, or corrupt
            state = replay_history(self.dest_dir)
            if state.entry_count < get_summary_entry_count(summary_name):
                return False
        self.adopt_summary(summary_name, state)
        return True

    def _read_journals(self) -> None:
        state, directory = self.state, self.get_path("journals")
        for job in files.list_visible_names(directory):
            if job in self._closed_journals:
                continue
            offset = state.journal_offsets.get(job, 0)
            if offset and read_current_size(f"{directory}/{job}") == offset:
                continue
            try:
                with open(f"{directory}/{job}", "rb", buffering=0) as file:
                    file.seek(offset)
                    records, byte_count = journal.decode_records(file.read())
            except FileNotFoundError:
                continue
            state.apply_records(records)
            state.journal_offsets[job] = offset + byte_count
            self.uncompacted_bytes += byte_count
            if records and isinstance(records[-1], JobEnded):
                self._closed_journals.add(job)

    def _read_entries(self) -> str:
        """Apply new entries. Stop at one that names an unloaded summary, and return that name."""
        refresh_directory(self.get_path("entries"))
        while True:
            path = self.get_path("entries", str(self.state.entry_count + 1))
            try:
                data = files.read_bytes(path)
                records = journal.get_decoder().decode_lines(data)
            except FileNotFoundError:
                return ""
            except ValueError as error:
                raise Error(f"{path} is corrupt: {error}") from None
            if isinstance(records[0], Compacted) and records[0].summary != self.summary_name:
                return records[0].summary
            self._apply_entry(records, len(data))

    def _apply_entry(self, records: Sequence[AnyRecord], byte_count: int) -> None:
        self.state.apply_records(records)
        self.state.entry_count += 1
        self.uncompacted_bytes += byte_count

    def commit_entry(self, records: Sequence[AnyRecord]) -> None:
        """Add one entry atomically, provided that none was added since `refresh_state`.

        No decision is therefore based on an outdated state, even if the lease has expired or a
        file is not visible yet.
        """
        if not records:
            return
        data = journal.encode_records(records)
        path = self.get_path("entries", str(self.state.entry_count + 1))
        if not files.create_exclusively(path, data):
            raise CommitConflictError(f"another process changed {self.dest_dir}; try again")
        files.sync_directory(self.get_path("entries"))
        self._apply_entry(records, len(data))

    @contextlib.contextmanager
    def try_lock(
        self, timeout_seconds: float = LOCK_TIMEOUT_SECONDS, reads_journals: bool = True
    ) -> Iterator[bool]:
        """Exclude other writers of entries, and yield whether that succeeded within the timeout."""
        if not os.path.isdir(self.claims.directory) and self.is_created():
            self.create_directories()
        with acquire_lease(self.get_path("lock"), timeout_seconds) as is_acquired:
            if not is_acquired:
                yield False
                return
            with self.thread_lock:
                try:
                    self.refresh_state(reads_journals)
                    yield True
                finally:
                    self.claims.close()

    @contextlib.contextmanager
    def lock_for_update(self) -> Iterator[LedgerState]:
        """Hold the lock or raise, for an operation that must not be skipped."""
        if not self.is_writable():
            is_owner = os.stat(self.root).st_uid == os.geteuid()
            cause = "is read-only" if is_owner else "belongs to another user"
            raise Error(f"{self.dest_dir} {cause}, so you can only read it")
        with self.try_lock() as is_acquired:
            if not is_acquired:
                holder = describe_holder(self.get_path("lock"))
                raise Error(
                    f"{self.dest_dir} is still locked after {LOCK_TIMEOUT_SECONDS} s, by {holder}"
                )
            refresh_directory(self.dest_dir)  # engines may have renamed runs' directories
            yield self.state


_cached_ledgers: dict[str, Ledger] = {}
_cache_lock = threading.Lock()


def open_ledger(dest_dir: str) -> Ledger:
    """Return the ledger of a resolved path. It is cached, so each call reads only new records."""
    with _cache_lock:
        ledger = _cached_ledgers.pop(dest_dir, None) or Ledger(dest_dir)
        _cached_ledgers[dest_dir] = ledger
        if len(_cached_ledgers) > _MAX_CACHED_LEDGERS:
            del _cached_ledgers[next(iter(_cached_ledgers))]
        return ledger
