"""The I/O of `advance`: executes decided actions, and stores their results as observations."""

import contextlib
import os
import time

import msgspec
from msgspec.structs import replace

from hpcnb.backends import load_backend
from hpcnb.backends.base import Full, Rejected, Unavailable, Unreachable
from hpcnb.backends.job import JobStatus
from hpcnb.control import actions
from hpcnb.control.actions import Action
from hpcnb.control.observations import JobSurvey, Observations, SubmitOutcome, SubmitResult
from hpcnb.control.strategies import get_strategy
from hpcnb.control.view import BackendView, Caller
from hpcnb.ledger.paths import get_job_file_path, get_job_tag
from hpcnb.ledger.records import WATCHDOG_JOB_KINDS
from hpcnb.ledger.store import Ledger
from hpcnb.runs.environment import read_control_environment
from hpcnb.runs.layout import has_checkpoint
from hpcnb.system import files
from hpcnb.system.log import log_debug, log_os_errors
lazy from hpcnb.control import stage_out
lazy from hpcnb.control.job_submission import submit_array_job
lazy from hpcnb.control.watchdog_schedule import build_dependency


class StepReport(msgspec.Struct):
    """What a step observed that the ledger does not store."""

    job_statuses: dict[str, JobStatus] = {}
    problem: str = ""  # why the scheduler's part of the status is outdated
    is_unwritable: bool = False  # the problem is `dest_dir`'s, and not the scheduler's
    rejection: str = ""  # the scheduler's message
    rejected_runs: set[str] = set()


class ActionExecutor(contextlib.ExitStack):
    """One step for one backend. A lock that an action acquires is held until the context exits."""

    def __init__(
        self, ledger: Ledger, backend_name: str, caller: Caller, report: StepReport
    ) -> None:
        super().__init__()
        self._ledger, self._report = ledger, report
        self._backend_name, self._caller = backend_name, caller
        self.strategy = get_strategy(backend_name)
        view = self.create_view()
        environment = read_control_environment(ledger.dest_dir, view.plan.environment)
        backend = load_backend(backend_name, environment, view.settings.allocation.scheduler_bin)
        self.queue = self.strategy.open_queue(backend, view)
        registry = self.queue.starved_experiments
        supports_dependency = self.queue.supports_dependency(view)
        self.observations = Observations(
            wall_time=time.time(),
            is_stop_requested=bool(registry and registry.is_stop_requested()),
            supports_dependency=supports_dependency and not backend.has_simple_dependencies,
            needs_dependent_watchdog=supports_dependency and backend.has_simple_dependencies,
        )

    def create_view(self) -> BackendView:
        """A refresh can replace the ledger's state object, so a view is never kept."""
        ledger = self._ledger
        return BackendView(ledger.state, self._backend_name, ledger.dest_dir, self._caller)

    def execute_action(self, action: Action) -> bool:
        """Return False if the action failed, so that those after it must be decided again."""
        ledger, observations = self._ledger, self.observations
        registry = self.queue.starved_experiments
        succeeded = True
        match action:
            case actions.QueryQueue(fresh):
                self._query_queue(fresh)
            case actions.SurveyJobs(delay_seconds):
                self._survey_jobs(delay_seconds)
            case actions.FenceClaims(claim_names):
                for name in claim_names:
                    observations.claim_holders[name] = ledger.claims.fence_claim(name)
            case actions.ReadRunClaims(run_indexes):
                self._read_run_claims(run_indexes)
            case actions.KillOrphanProcesses(jobs):
                for job in jobs:
                    observations.has_orphans_by_job[job] = not self.queue.kill_orphan_processes(job)
            case actions.InspectFiles(runs, jobs):
                self._inspect_files(runs, jobs)
            case actions.CommitRecords(records):
                ledger.commit_entry(records)
            case actions.RejectRuns(records, runs, message):
                ledger.commit_entry(records)
                self._report.rejection = self._report.rejection or message
                self._report.rejected_runs.update(runs)
            case actions.RecordStagedStarts(submissions):
                observations.staged_submissions = submissions
                stage_out.record_starts(ledger, self.create_view(), observations.job_statuses)
            case actions.RemoveStagedArchives(submissions):
                stage_out.remove_archives(ledger, submissions)
            case actions.ClearStopRequest() if registry:
                registry.clear_stop_request()
                observations.is_stop_requested = False
            case actions.StopStarvedExperiments() if registry:
                registry.stop_other_experiments()
            case actions.SetStarved(is_starved) if registry:
                registry.set_starved(is_starved)
            case actions.FinishReconciliation():
                observations.is_reconciled = True
            case actions.CancelJobs(jobs):
                self._cancel_jobs(jobs)
            case actions.AcquireSubmitLock():
                observations.has_submit_lock = self.enter_context(self.queue.lock_submissions())
                self.queue.invalidate_cache(shared=False)
                observations.queue = None
            case actions.SubmitJob():
                succeeded = self._submit_job(action)
            case actions.RescheduleWatchdog():
                observations.was_rescheduled = self._reschedule_watchdog(action)
            case actions.ReportUnreachable(problem):
                raise Unreachable(problem)
            case actions.FinishStep():
                observations.is_finished = True
            case _:
                raise TypeError(f"the {self._backend_name} backend cannot execute {action!r}")
        observations.wall_time = time.time()
        return succeeded

    def _query_queue(self, fresh: bool) -> None:
        view, observations = self.create_view(), self.observations
        observations.queue = self.queue.get_snapshot(view, fresh)
        observations.job_statuses = self.queue.get_job_statuses(view, observations.queue)
        if view.state.missing_jobs:
            observations.server_time = files.read_server_time(self._ledger.root)

    def _survey_jobs(self, delay_seconds: float) -> None:
        ledger, observations = self._ledger, self.observations
        if delay_seconds:
            time.sleep(delay_seconds)
            self.queue.invalidate_cache()
        while True:
            entry_count = ledger.state.entry_count
            snapshot = self.queue.get_snapshot(self.create_view(), fresh=True)
            if snapshot.problem:
                raise Unreachable(snapshot.problem)
            # The ledger is read after the query, so it includes what an ended job wrote.
            if ledger.refresh_state().entry_count == entry_count:
                break
            self.queue.invalidate_cache(shared=False)  # a late entry may name a job not queried
        view = self.create_view()
        in_queue = self.queue.get_job_statuses(view, snapshot)
        observations.queue, observations.job_statuses = snapshot, in_queue
        if uses_staging := bool(view.find_staged_submissions()):
            stage_out.receive_archives(ledger, view, in_queue)
        from_history = {}
        if absent_jobs := [job for job in view.get_live_jobs() if job not in in_queue]:
            from_history = self.queue.explain_absent_jobs(view, absent_jobs)
            if uses_staging:
                stage_out.record_starts(ledger, view, from_history | in_queue)
        cancelled_jobs = _find_unstarted_cancelled_jobs(view, from_history | in_queue)
        launch_failures = self.queue.find_launch_failures(view, cancelled_jobs)
        server_time = files.read_server_time(ledger.root)
        observations.surveys.append(JobSurvey(in_queue, from_history, server_time, launch_failures))

    def _read_run_claims(self, run_indexes: list[int]) -> None:
        claims, records = self._ledger.claims, self._ledger.state.records
        claim_names = set(os.listdir(claims.directory))
        claimed_runs = [index for index in run_indexes if records[index].claim_name in claim_names]
        self.observations.claimed_ready_runs = claimed_runs
        for name in (records[index].claim_name for index in claimed_runs):
            self.observations.claim_holders[name] = claims.read_holder(name)

    def _inspect_files(self, runs: list[str], jobs: list[str]) -> None:
        dest_dir, observations = self._ledger.dest_dir, self.observations
        for run in runs:
            observations.has_checkpoint_by_run[run] = has_checkpoint(os.path.join(dest_dir, run))
        for job in jobs:
            observations.last_log_line_by_job[job] = _read_last_log_line(dest_dir, job)

    def _cancel_jobs(self, jobs: list[str]) -> None:
        self.observations.has_cancelled_jobs = True
        if job_ids := self.create_view().get_job_ids(jobs):
            self.queue.backend.cancel(job_ids)
            self.queue.invalidate_cache()
            self.observations.queue = None

    def _submit_job(self, action: actions.SubmitJob) -> bool:
        result = SubmitResult(action, SubmitOutcome.ACCEPTED)
        try:
            submit_array_job(self._ledger, self.create_view(), self.strategy, action)
        except Unavailable as error:
            result = SubmitResult(action, SubmitOutcome.UNAVAILABLE, str(error))
        except Unreachable as error:
            if action.kind not in WATCHDOG_JOB_KINDS:
                raise
            result = SubmitResult(action, SubmitOutcome.UNCONFIRMED, str(error))
        except Full as error:
            result = SubmitResult(action, SubmitOutcome.QUEUE_FULL, str(error))
        except Rejected as error:
            result = SubmitResult(action, SubmitOutcome.REJECTED, str(error))
        finally:
            self.queue.invalidate_cache()
        self.observations.submit_results.append(result)
        return result.outcome is SubmitOutcome.ACCEPTED

    def _reschedule_watchdog(self, action: actions.RescheduleWatchdog) -> bool:
        view, schedule, now = self.create_view(), action.schedule, time.time()
        job_id, dependency = view.state.job_ids[action.job], build_dependency(view, schedule, now)
        try:
            self.queue.backend.reschedule_job(job_id, schedule.delay_seconds, dependency)
        except (Rejected, Unreachable) as error:
            log_debug("could not reschedule the watchdog %s: %s", job_id, error)
            return False
        submission = view.state.submissions[get_job_tag(action.job)]
        self._ledger.commit_entry([replace(submission, time=now, schedule=schedule)])
        return True


def _find_unstarted_cancelled_jobs(view: BackendView, statuses: dict[str, JobStatus]) -> list[str]:
    """Return the jobs that were cancelled outside hpcnb, and have no journal."""
    state = view.state
    own_cancels = {state.records[index].job for index in state.cancel_reasons}
    return [
        job
        for job in view.get_live_jobs()
        if job in statuses
        and statuses[job].cause == "cancelled"
        and job not in state.journal_offsets
        and job not in own_cancels
    ]


def _read_last_log_line(dest_dir: str, job: str) -> str | None:
    path = get_job_file_path(dest_dir, job, "log")
    with log_os_errors(f"read {path}", FileNotFoundError):
        return files.read_bytes(path).decode(errors="replace").strip().rpartition("\n")[2][:300]
    return None
