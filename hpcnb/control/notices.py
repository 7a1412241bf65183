"""Why submissions fail, as `status` shows it, and when to retry them. Nothing here does I/O."""

from hpcnb.backends.base import shorten_message
from hpcnb.ledger.records import AnyRecord, DispatchNotice
from hpcnb.ledger.state import LedgerState

MAX_REASON_LENGTH = 1000  # the ledger stores a copy for each run, or for each retry


def format_cron_advice(dest_dir: str, problem: str) -> str:
    return f"{problem}; run `hpcnb advance {dest_dir}` on a login node, from cron"


def count_failures(state: LedgerState, subject: str) -> int:
    failure = state.submit_failures.get(subject)
    return failure.failure_count if failure else 0


def update_notice(
    state: LedgerState, subject: str, text: str, failure_time: float | None = None
) -> list[AnyRecord]:
    """Return the record that sets a notice, if one is needed. A failure doubles the backoff."""
    text = shorten_message(text, MAX_REASON_LENGTH)
    if failure_time is None:
        return [] if text == state.notices.get(subject, "") else [DispatchNotice(subject, text)]
    return [DispatchNotice(subject, text, count_failures(state, subject) + 1, failure_time)]


def is_retry_due(
    state: LedgerState, subject: str, now: float, min_seconds: float, max_seconds: float
) -> bool:
    if not count_failures(state, subject):
        return True
    failure = state.submit_failures[subject]
    backoff_seconds = min(min_seconds * 2.0 ** min(failure.failure_count - 1, 30), max_seconds)
    return abs(now - failure.time) >= backoff_seconds  # hosts' clocks may differ
