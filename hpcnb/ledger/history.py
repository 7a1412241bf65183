"""History files, which hold the entries and journals that a summary replaced."""

import contextlib
lazy from collections.abc import Iterable, Iterator

from hpcnb.ledger import journal
from hpcnb.ledger.paths import get_ledger_path
from hpcnb.ledger.state import LedgerState
from hpcnb.system import files
lazy from hpcnb.ledger.records import AnyRecord

_ENTRY_SEPARATOR = b"\n\n"
_SECTION_SEPARATOR = b"\n\n\n"


def encode_history(entries: Iterable[bytes], journals: Iterable[bytes]) -> bytes:
    entry_section = _ENTRY_SEPARATOR.join(entry.rstrip() for entry in entries)
    return entry_section + _SECTION_SEPARATOR + b"\n".join(journals)


def _parse_entry_range(file_name: str) -> tuple[int, int]:
    first_entry, last_entry = file_name.split(".")[0].split("-")
    return int(first_entry), int(last_entry)


def replay_history(dest_dir: str) -> LedgerState:
    """Rebuild the state of the last compaction without its summary."""
    state = LedgerState()
    file_names = files.list_visible_names(get_ledger_path(dest_dir, "history"))
    for file_name in sorted(file_names, key=lambda name: _parse_entry_range(name)[1]):
        data = files.read_bytes(get_ledger_path(dest_dir, "history", file_name))
        entries, _, journals = data.partition(_SECTION_SEPARATOR)
        first_entry, last_entry = _parse_entry_range(file_name)
        if (applied_count := state.entry_count + 1 - first_entry) >= 0:
            for entry in entries.split(_ENTRY_SEPARATOR)[applied_count:]:
                state.apply_records(journal.decode_records(entry + b"\n")[0])
            state.entry_count = max(state.entry_count, last_entry)
        state.apply_records(journal.decode_records(journals)[0])
    return state


def iter_all_records(dest_dir: str, substring: bytes = b"") -> Iterator[AnyRecord]:
    """Yield each record whose line contains `substring`, unordered and possibly repeated."""
    # Compaction moves records in this direction, so a concurrent one hides none of them.
    for directory in ("journals", "entries", "history"):
        for name in files.list_visible_names(get_ledger_path(dest_dir, directory)):
            with contextlib.suppress(FileNotFoundError):
                lines = files.read_bytes(get_ledger_path(dest_dir, directory, name)).split(b"\n")
                matching_lines = b"\n".join(line for line in lines if substring in line)
                yield from journal.decode_records(matching_lines + b"\n")[0]
