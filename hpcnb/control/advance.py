"""The step that advances an experiment. Any process may call it, any number of times."""

import contextlib
import functools
import itertools
import time
lazy import textwrap
lazy from collections.abc import Callable

from msgspec.structs import replace

from hpcnb.backends import get_backend_class
from hpcnb.backends.base import Rejected, Unreachable
from hpcnb.control.actions import Action
from hpcnb.control.copies import disown_copied_jobs
from hpcnb.control.decisions import decide_actions, decide_successor
from hpcnb.control.executor import ActionExecutor, StepReport
from hpcnb.control.observations import Observations, SubmitOutcome
from hpcnb.control.strategies import get_strategy
from hpcnb.control.view import BackendView, Caller, find_backends
from hpcnb.errors import Error
from hpcnb.ledger.compaction import compact_if_due
from hpcnb.ledger.idle_marker import write_idle_marker
from hpcnb.ledger.lease import acquire_lease
from hpcnb.ledger.manifest import JobManifest
from hpcnb.ledger.records import COMPUTE_JOB_KINDS
from hpcnb.ledger.store import CommitConflictError, Ledger, open_ledger
from hpcnb.runs.states import WAITING
from hpcnb.system.log import is_debug_enabled, log_debug, log_os_errors
lazy from hpcnb.control.dependent_watchdog import find_awaiting_watchdogs
lazy from hpcnb.control.watchdog import notify_watchdog
lazy from hpcnb.control.watchdog_requeue import requeue_watchdog
lazy from hpcnb.control.watchdog_schedule import find_pending_watchdogs
lazy from hpcnb.control.work_publication import publish_ready_runs
lazy from hpcnb.search.release import release_trials

STEP_LOCK_TIMEOUT_SECONDS = 120
CLIENT = Caller()
_MAX_COMMIT_CONFLICTS = 3
_MIN_SUCCESSOR_RETRIES = 2
_PERIODIC_STEP_DELAYS_SECONDS = (0, 5, 20)


def run_step(ledger: Ledger, may_submit: bool = True, caller: Caller = CLIENT) -> StepReport:
    """Record what has happened and, if `may_submit`, submit what is ready. It needs the lock."""
    disown_copied_jobs(ledger)
    if has_waiting_trials := may_submit and bool(ledger.state.unreleased_trials):
        release_trials(ledger)
    report, is_idle = StepReport(), False
    for backend_name in find_backends(ledger.state):
        with ActionExecutor(ledger, backend_name, caller, report) as executor:
            decide = functools.partial(
                decide_actions, strategy=executor.strategy, may_submit=may_submit
            )
            _run_decision_loop(executor, decide)
            report.problem = executor.observations.problem or report.problem
            is_idle |= may_submit and _is_idle(executor)
    if has_waiting_trials and not report.rejected_runs and release_trials(ledger):
        return run_step(ledger, may_submit, caller)  # the step has found that a trial was lost
    if may_submit:
        write_idle_marker(ledger.dest_dir, is_idle)
        if ledger.state.is_large:
            publish_ready_runs(ledger, may_be_delayed=caller.is_poller)
    return report


def _is_idle(executor: ActionExecutor) -> bool:
    """Return whether no run waits, and a watchdog starts if an array's last job is killed."""
    view, observations = executor.create_view(), executor.observations
    has_dependency = observations.supports_dependency or find_awaiting_watchdogs(view)
    if observations.problem or not has_dependency or view.state.missing_jobs:
        return False
    return bool(find_pending_watchdogs(view)) and not view.state.find_runs(WAITING)


def _run_decision_loop(
    executor: ActionExecutor, decide: Callable[[BackendView, Observations], list[Action]]
) -> None:
    """After a scheduler's error, a strategy that has a watchdog decides how the step is retried."""
    observations = executor.observations
    while not observations.is_finished:
        view = executor.create_view()
        try:
            for action in decide(view, observations):
                if is_debug_enabled():
                    description = textwrap.shorten(repr(action), 2000)
                    log_debug("advance %s on %s: %s", view.dest_dir, view.backend_name, description)
                if not executor.execute_action(action):
                    break
        except (Unreachable, Rejected) as error:
            if observations.problem or not executor.strategy.has_watchdog:
                observations.is_finished = True
            observations.problem = observations.problem or str(error)


def try_step(
    ledger: Ledger, may_submit: bool, timeout_seconds: float = 0, caller: Caller = CLIENT
) -> StepReport:
    """Run a step, unless the ledger is another user's or stays locked for `timeout_seconds`."""
    caller = replace(caller, is_poller=not timeout_seconds)
    if ledger.is_created() and ledger.is_writable():
        # A poller has just read the journals, each of which is a request to a file server.
        with ledger.try_lock(timeout_seconds, reads_journals=not caller.is_poller) as is_acquired:
            for _ in range(_MAX_COMMIT_CONFLICTS if is_acquired else 0):
                try:
                    report = run_step(ledger, may_submit, caller)
                    compact_if_due(ledger)
                    return report
                except CommitConflictError:
                    time.sleep(0.1)
                    ledger.refresh_state()
    return StepReport()


def add_queue_statuses(ledger: Ledger, report: StepReport) -> StepReport:
    """Add to `report` what the most recent queue snapshot shows of the live jobs."""
    state = ledger.state
    live_submissions = set(state.get_live_jobs().values())
    backend_names = {
        state.get_group(submission).settings.allocation.backend for submission in live_submissions
    }
    for backend_name in sorted(backend_names):
        executor = ActionExecutor(ledger, backend_name, CLIENT, report)
        view = executor.create_view()
        if not report.problem and (snapshot := executor.queue.get_display_snapshot(view)):
            report.job_statuses |= view.index_by_job(snapshot.jobs)
            report.problem = snapshot.problem
    return report


def advance_from_job(dest_dir: str, job: str, manifest: JobManifest) -> None:
    """Run the step of an exiting job: first for starved experiments, then for its own."""
    ledger, backend_name, kind = (
        open_ledger(dest_dir),
        manifest.backend_name,
        manifest.submission.kind,
    )
    if not ledger.is_created():
        return
    on_compute_node = get_strategy(backend_name).uses_compute_nodes
    if get_backend_class(backend_name).has_submit_host_jobs:
        live_submissions = ledger.refresh_state().get_live_jobs().values()
        if kind not in COMPUTE_JOB_KINDS:
            on_compute_node = False
            # The shared snapshot may predate the notification that ended this job's delay.
            ActionExecutor(ledger, backend_name, CLIENT, StepReport()).queue.invalidate_cache()
        elif any(submission.kind == "watchdog" for submission in live_submissions):
            notify_watchdog(dest_dir)  # such nodes can seldom submit
            return
    is_exiting = kind != "pool" or job in ledger.refresh_state().ended_jobs
    caller = Caller(job if is_exiting else "", on_compute_node)
    if kind == "watchdog":
        _run_watchdog(ledger, backend_name, caller)
        return
    # When hundreds of jobs end together, only one waits for the lock, and its step covers all.
    with acquire_lease(ledger.get_path("next"), timeout_seconds=0) as is_next:
        if not is_next:
            return
        with acquire_lease(ledger.get_path("lock"), STEP_LOCK_TIMEOUT_SECONDS):
            pass  # any step that began before this job's final record was written has finished
    _advance_experiments(ledger, backend_name, caller)


def advance_periodically(dest_dir: str) -> None:
    """Run a step from an engine whose runs continue.

    A failure is retried at once, since the scheduler soon forgets why a job ended.
    """
    caller = Caller(on_compute_node=True, is_periodic=True)
    for delay_seconds in _PERIODIC_STEP_DELAYS_SECONDS:
        time.sleep(delay_seconds)
        if not try_step(open_ledger(dest_dir), True, STEP_LOCK_TIMEOUT_SECONDS, caller).problem:
            return


def _run_watchdog(ledger: Ledger, backend_name: str, caller: Caller) -> None:
    """Submit the successor, and then run the step. Exit only when retrying is of no use."""
    # On a compute node, the retries must fit in the job's walltime.
    max_backoff_seconds = 15 if caller.on_compute_node else 240
    for retry_count in itertools.count():
        outcome = _submit_successor(ledger, backend_name, caller)
        if outcome is SubmitOutcome.ACCEPTED:
            _advance_experiments(ledger, backend_name, caller)
            return
        with log_os_errors(f"advance {ledger.dest_dir}"):
            _advance_experiments(ledger, backend_name, caller)
        if retry_count >= _MIN_SUCCESSOR_RETRIES:
            if outcome is SubmitOutcome.REJECTED:
                return  # nodes may not submit, or not such a job; other callers try again
            requeue_watchdog(ledger, backend_name, caller)
        time.sleep(min(2**retry_count, max_backoff_seconds))


def _submit_successor(ledger: Ledger, backend_name: str, caller: Caller) -> SubmitOutcome:
    """Return ACCEPTED also if no successor is needed."""
    with (
        log_os_errors("submit the next watchdog"),
        contextlib.suppress(CommitConflictError),
        ledger.try_lock(STEP_LOCK_TIMEOUT_SECONDS) as is_acquired,
    ):
        if is_acquired and backend_name in find_backends(ledger.state):
            with ActionExecutor(ledger, backend_name, caller, StepReport()) as executor:
                _run_decision_loop(executor, decide_successor)
            results = executor.observations.submit_results
            return results[-1].outcome if results else SubmitOutcome.ACCEPTED
    is_needed = backend_name in find_backends(ledger.refresh_state())
    return SubmitOutcome.UNAVAILABLE if is_needed else SubmitOutcome.ACCEPTED


def _advance_experiments(ledger: Ledger, backend_name: str, caller: Caller) -> None:
    if backend_name in find_backends(ledger.refresh_state()):
        _advance_starved_experiments(ledger, backend_name, caller)
    try_step(ledger, True, STEP_LOCK_TIMEOUT_SECONDS, caller)


def _advance_starved_experiments(ledger: Ledger, backend_name: str, caller: Caller) -> None:
    registry = ActionExecutor(ledger, backend_name, CLIENT, StepReport()).queue.starved_experiments
    for dest_dir in registry.pop_other_experiments() if registry else ():
        try:
            try_step(open_ledger(dest_dir), True, STEP_LOCK_TIMEOUT_SECONDS, caller)
        except (Error, OSError) as error:  # another experiment's failure must not stop this one
            log_debug("could not advance %s: %s", dest_dir, error)
