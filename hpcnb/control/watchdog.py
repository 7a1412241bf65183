"""The delay of a watchdog that runs on the submit host, which a notification ends early."""

import os
import time

from hpcnb.errors import Error
from hpcnb.ledger.paths import RETURNS_DIRECTORY, get_ledger_path
from hpcnb.system import files
from hpcnb.system.log import log_debug, log_os_errors
from hpcnb.system.polling import wait_until
lazy from hpcnb.backends import get_backend_class, load_backend
lazy from hpcnb.control.batches import get_batches
lazy from hpcnb.control.scheduler_queue import SchedulerQueue
lazy from hpcnb.control.view import BackendView, Caller, find_backends
lazy from hpcnb.ledger.records import COMPUTE_JOB_KINDS
lazy from hpcnb.ledger.store import Ledger, open_ledger
lazy from hpcnb.runs.environment import read_control_environment

_NOTIFICATION_FILE = "news"


def notify_watchdog(dest_dir: str) -> None:
    path = get_ledger_path(dest_dir, _NOTIFICATION_FILE)
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))


def _has_notification(dest_dir: str, min_archive_time: float) -> bool:
    if os.path.exists(get_ledger_path(dest_dir, _NOTIFICATION_FILE)):
        return True
    # An older archive belongs to a held job; otherwise the last step would have unpacked it.
    directory = get_ledger_path(dest_dir, RETURNS_DIRECTORY)
    with log_os_errors(f"list {directory}", FileNotFoundError), os.scandir(directory) as entries:
        return any(entry.stat().st_ctime > min_archive_time for entry in entries)
    return False


def _create_view(ledger: Ledger) -> BackendView | None:
    """Return the view of the backend that has such a watchdog, unless the ledger was deleted."""
    state = ledger.refresh_state()
    for name in find_backends(state):
        if get_backend_class(name).has_submit_host_jobs:
            return BackendView(state, name, ledger.dest_dir, Caller())
    return None


def _has_absent_job(view: BackendView) -> bool:
    environment = read_control_environment(view.dest_dir, view.plan.environment)
    backend = load_backend(view.backend_name, environment, view.settings.allocation.scheduler_bin)
    snapshot = SchedulerQueue(backend, view).get_snapshot(view)
    statuses = view.index_by_job(snapshot.jobs)
    return not snapshot.problem and any(
        job not in statuses or statuses[job].state == "ended"
        for job in view.get_live_jobs(*COMPUTE_JOB_KINDS)
    )


def wait_for_notification(dest_dir: str, timeout_seconds: float) -> None:
    """Return when a step has work to do, or after the timeout. Each return costs a successor."""
    try:
        _poll_experiment(dest_dir, timeout_seconds)
    except (Error, OSError) as error:  # the step that follows retries, or reports it
        log_debug("could not poll %s: %s", dest_dir, error)


def _poll_experiment(dest_dir: str, timeout_seconds: float) -> None:
    """Examine the experiment after each notification, and otherwise every `watchdog_seconds`."""
    deadline, min_archive_time = time.monotonic() + timeout_seconds, time.time() - 60
    ledger = open_ledger(dest_dir)
    view = _create_view(ledger)
    while view and (remaining_seconds := deadline - time.monotonic()) > 0:
        interval, entry_count = view.settings.dispatch.watchdog_seconds, view.state.entry_count
        interval = min(interval, remaining_seconds)
        time.sleep(0.1 * interval)
        is_notified = wait_until(
            lambda: _has_notification(dest_dir, min_archive_time),
            0.9 * interval,
            min(interval / 20, 2),
        )
        if is_notified:  # before the ledger is read, so that no later notification is lost
            files.remove_if_exists(get_ledger_path(dest_dir, _NOTIFICATION_FILE))
        ledger_id, view = ledger.ledger_id, _create_view(ledger)
        if not view or ledger.ledger_id != ledger_id or not view.get_active_runs():
            return
        if get_batches(view) and (is_notified or view.state.entry_count != entry_count):
            return
        if (is_notified and view.find_staged_submissions()) or _has_absent_job(view):
            return
