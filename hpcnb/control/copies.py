"""A copy of an active experiment's `dest_dir`, which must not act on the original's jobs."""

import os

from hpcnb.ledger.paths import get_ledger_path
from hpcnb.ledger.records import AnyRecord, CancelRequested, FinalEmailHandled, JobEnded, Submission
from hpcnb.ledger.state import UNFINISHED_STATES, LedgerState
from hpcnb.ledger.store import Ledger
from hpcnb.system import files
from hpcnb.system.client_cache import refresh_parent


def _get_submit_path(state: LedgerState, submission: Submission) -> str:
    return submission.dest_dir or state.get_group(submission).stored_settings.dest_dir


def _is_original(ledger: Ledger, dest_dir: str, tag: str) -> bool:
    """Return whether `dest_dir` has that submission too, and is not another path of the ledger."""
    if not os.path.isdir(get_ledger_path(dest_dir, "jobs", tag)):
        return False
    probe_path = files.make_temporary_path(ledger.get_path("probe"))
    os.close(os.open(probe_path, os.O_WRONLY | os.O_CREAT))
    try:
        refresh_parent(other_path := get_ledger_path(dest_dir, os.path.basename(probe_path)))
        return not os.path.exists(other_path)
    finally:
        files.remove_if_exists(probe_path)


def disown_copied_jobs(ledger: Ledger) -> None:
    """In a copy, record the original's jobs as ended. The caller holds the lock.

    Its runs are cancelled, or else viewing a backup would compute them all a second time.
    """
    state = ledger.state
    live_jobs = state.get_live_jobs()
    path_by_tag = {
        submission.tag: path
        for submission in {job.tag: job for job in live_jobs.values()}.values()
        if (path := _get_submit_path(state, submission)) != ledger.dest_dir
    }
    copied_tags = [tag for tag, path in path_by_tag.items() if _is_original(ledger, path, tag)]
    if copied_tags:
        reason = f"dest_dir is a copy of {path_by_tag[copied_tags[0]]}; resubmit runs it here too"
        runs = [state.runs[index] for index in state.find_runs(*UNFINISHED_STATES)]
        records: list[AnyRecord] = [
            CancelRequested(runs, reason),
            FinalEmailHandled(max(state.plans)),
        ]
        records += (JobEnded(job) for job in live_jobs if live_jobs[job].tag in copied_tags)
        ledger.commit_entry(records)
