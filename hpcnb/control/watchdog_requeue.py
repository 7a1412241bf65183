"""A watchdog whose successor is not accepted returns to the queue, and becomes its own."""

import signal
import time

from msgspec.structs import replace

from hpcnb.backends.base import Rejected, Unreachable
from hpcnb.control.executor import ActionExecutor, StepReport
from hpcnb.control.view import Caller
from hpcnb.control.watchdog_schedule import compute_retry_delay
from hpcnb.ledger.paths import get_job_tag
from hpcnb.ledger.records import WatchdogSchedule
from hpcnb.ledger.store import Ledger
from hpcnb.system import files
from hpcnb.system.log import log_debug, log_os_errors

_LOCK_TIMEOUT_SECONDS = 5


def requeue_watchdog(ledger: Ledger, backend_name: str, caller: Caller) -> None:
    """Exit this process if the scheduler requeues its job, and otherwise return."""
    executor = ActionExecutor(ledger, backend_name, caller, StepReport())
    view, backend = executor.create_view(), executor.queue.backend
    submission = view.state.submissions.get(get_job_tag(caller.job))
    if not (submission and (job_id := view.state.job_ids.get(caller.job))):
        return
    retry_count = (submission.schedule or WatchdogSchedule()).retry_count + 1
    schedule = WatchdogSchedule(compute_retry_delay(view, retry_count), (), retry_count)
    # The scheduler sends SIGTERM at once, and the start time can be set only after that.
    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        backend.requeue_job(job_id)
    except (Rejected, Unreachable) as error:
        log_debug("could not requeue the watchdog %s: %s", job_id, error)
        signal.signal(signal.SIGTERM, previous_handler)
        return
    files.remove_if_exists(f"{ledger.claims.directory}/{caller.job}")  # it starts a second time
    try:
        backend.reschedule_job(job_id, schedule.delay_seconds, None)
    except (Rejected, Unreachable) as error:  # the scheduler's own delay applies
        log_debug("could not delay the watchdog %s: %s", job_id, error)
    with log_os_errors("record a requeue"), ledger.try_lock(_LOCK_TIMEOUT_SECONDS) as is_acquired:
        if is_acquired:
            ledger.commit_entry([replace(submission, time=time.time(), schedule=schedule)])
    raise SystemExit(0)
