"""Replacing closed journals and old entries with one summary, which bounds the cost of a read."""

import contextlib
import os

import msgspec

from hpcnb.ledger import journal
from hpcnb.ledger.manifest import read_manifest
from hpcnb.ledger.paths import get_manifest_path
from hpcnb.ledger.records import Compacted
from hpcnb.ledger.store import SUMMARY_PREFIX, Ledger, get_summary_entry_count
from hpcnb.system import files
lazy from hpcnb.ledger.history import encode_history

MAX_UNCOMPACTED_FILES = 128
MAX_UNCOMPACTED_BYTES = 2**20
# A summary is as large as the experiment, so writing one for each megabyte would be quadratic.
_UNCOMPACTED_BYTES_PER_RUN = 40
_MAX_FINAL_JOURNALS = 8  # once the experiment has ended, since sites have quotas of inodes


def compact_if_due(ledger: Ledger) -> None:
    state = ledger.state
    file_count = sum(map(state.has_job_ended, state.journal_offsets))
    has_ended = file_count > _MAX_FINAL_JOURNALS and not state.get_live_jobs()
    file_count += state.entry_count - get_summary_entry_count(ledger.summary_name)
    max_bytes = max(MAX_UNCOMPACTED_BYTES, _UNCOMPACTED_BYTES_PER_RUN * len(state.runs))
    is_due = file_count > MAX_UNCOMPACTED_FILES or ledger.uncompacted_bytes > max_bytes
    if is_due or has_ended:
        compact_ledger(ledger)


def compact_ledger(ledger: Ledger) -> None:
    """Write a summary. The caller holds the lock. A kill at any point loses no record."""
    state = ledger.state
    first_entry = get_summary_entry_count(ledger.summary_name) + 1
    if state.records_without_plan or state.entry_count < first_entry:
        return
    journals = _read_closed_journals(ledger)
    entries = (
        files.read_bytes(ledger.get_path("entries", str(number)))
        for number in range(first_entry, state.entry_count + 1)
    )
    suffix = f"{state.entry_count}.{files.generate_token()}"
    history_path = ledger.get_path("history", f"{first_entry}-{suffix}")
    files.write_atomically(history_path, encode_history(entries, journals.values()))
    files.sync_directory(ledger.get_path("history"))
    ended_tags = state.drop_ended_submissions()
    summary_name = SUMMARY_PREFIX + suffix
    files.write_atomically(ledger.get_path(summary_name), msgspec.msgpack.encode(state))
    ledger.commit_entry([Compacted(summary_name)])
    ledger.adopt_summary(summary_name, ledger.state)

    for job in journals:
        files.remove_if_exists(ledger.get_path("journals", job))
    for name in ledger.list_summaries():
        if get_summary_entry_count(name) < get_summary_entry_count(summary_name):
            files.remove_if_exists(ledger.get_path(name))
    # Recent entries remain, so that a writer with an outdated state finds its number in use.
    for number in sorted(map(int, filter(str.isdecimal, os.listdir(ledger.get_path("entries"))))):
        if number < first_entry - MAX_UNCOMPACTED_FILES:
            files.remove_if_exists(ledger.get_path("entries", str(number)))
    for tag in ended_tags:
        _remove_submission_files(ledger, tag)


def _remove_submission_files(ledger: Ledger, tag: str) -> None:
    """Only an array's own jobs take its runs' claims, and without the manifest none can start."""
    manifest = read_manifest(ledger.dest_dir, tag)
    files.remove_if_exists(get_manifest_path(ledger.dest_dir, tag))
    if manifest and manifest.submission.kind == "runs" and manifest.submission.dest_dir:
        for index, job in enumerate(manifest.submission.list_jobs()):
            for name in (job, manifest.decode_assignment(index).record.claim_name):
                files.remove_if_exists(f"{ledger.claims.directory}/{name}")


def _read_closed_journals(ledger: Ledger) -> dict[str, bytes]:
    """Read the journals of ended jobs, apply their unread records, and stop tracking them."""
    state, journals = ledger.state, {}
    for job in list(filter(state.has_job_ended, state.journal_offsets)):
        with contextlib.suppress(FileNotFoundError):
            journals[job] = files.read_bytes(ledger.get_path("journals", job))
            if len(journals[job]) > state.journal_offsets[job]:
                state.apply_records(journal.decode_records(journals[job])[0])
        del state.journal_offsets[job]
    return journals
