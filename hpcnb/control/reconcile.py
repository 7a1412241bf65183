"""The first half of `advance`: decide what to record about jobs that have left the queue."""

import functools

from msgspec.structs import replace

from hpcnb.control import actions
from hpcnb.control.actions import Action
from hpcnb.control.ended_jobs import JobFindings, find_ended_jobs, is_survey_needed
from hpcnb.control.observations import Observations
from hpcnb.control.pack_sizes import PoolScope
from hpcnb.control.strategies.base import DispatchStrategy
from hpcnb.control.view import BackendView
from hpcnb.experiment.settings import AllocationSettings
from hpcnb.ledger.claims import CONTROLLER
from hpcnb.ledger.records import (
    AnyRecord,
    CancelRequested,
    EngineStartFailures,
    FinalEmailHandled,
    JobEnded,
    JobMissing,
    Submission,
)
from hpcnb.runs.recovery import EXTERNAL_CANCEL_REASON, LAUNCH_FAILED, recover_from_ended_job
from hpcnb.runs.states import LOST, QUEUED, RUNNING, WAITING, Phase, RunState

MAX_ENGINE_START_FAILURES = 6
STOPPED_REASON = "the experiment's jobs were cancelled outside hpcnb; resubmit continues it"
_POSSIBLE_CANCEL_CAUSES = ("cancelled", "")  # a scheduler with no history reports no cause
_CRASH_CAUSES = ("exited", "memory", LAUNCH_FAILED)
_LIVE_JOB_STATES = ("queued", "held", "running", "remote")


def decide_reconciliation(
    view: BackendView, observations: Observations, strategy: DispatchStrategy
) -> list[Action]:
    if observations.is_stop_requested:
        return [actions.CommitRecords(_build_stop_records(view)), actions.ClearStopRequest()]
    findings = _survey_jobs(view, observations, strategy)
    if findings.prerequisite:
        return [findings.prerequisite]
    reconciliation = _Reconciliation(view, observations, strategy, findings.ended_jobs)
    if prerequisite := reconciliation.find_prerequisite():
        return [prerequisite]
    decided_actions: list[Action] = []
    records = findings.records
    if is_stopped := reconciliation.were_all_jobs_cancelled():
        records += _build_stop_records(view)
        # Experiments that have no job cannot notice that the user cancelled every job.
        if observations.queue and not any(
            status.state in _LIVE_JOB_STATES for status in observations.queue.jobs
        ):
            decided_actions.append(actions.StopStarvedExperiments())
    else:
        records += reconciliation.resolve_waiting_pool_runs()
    records += reconciliation.resolve_stranded_runs(is_stopped)
    records += map(JobEnded, findings.ended_jobs)
    if records:
        decided_actions.append(actions.CommitRecords(records))
    if observations.staged_submissions:
        decided_actions.append(actions.RemoveStagedArchives(observations.staged_submissions))
    return [*decided_actions, actions.FinishReconciliation()]


def _survey_jobs(
    view: BackendView, observations: Observations, strategy: DispatchStrategy
) -> JobFindings:
    """Find the ended jobs. Absence is acted on only after a fresh query."""
    grace_seconds = strategy.get_grace_seconds(view.settings.dispatch)
    if not observations.surveys:
        if not view.get_live_jobs():
            return JobFindings()
        if observations.queue is None:
            return JobFindings(prerequisite=actions.QueryQueue())
        if observations.queue.problem:
            return JobFindings(prerequisite=actions.ReportUnreachable(observations.queue.problem))
        if observations.staged_submissions is None and (staged := view.find_staged_submissions()):
            return JobFindings(prerequisite=actions.RecordStagedStarts(staged))
        if is_survey_needed(view, observations, grace_seconds):
            return JobFindings(prerequisite=actions.SurveyJobs())
        return JobFindings()
    findings = find_ended_jobs(view, observations, grace_seconds)
    if not findings.prerequisite and strategy.mass_cancel_seconds and findings.ended_jobs:
        own_cancels = {view.state.records[index].job for index in view.state.cancel_reasons}
        has_external_cancel = any(
            missing.cause in _POSSIBLE_CANCEL_CAUSES and job not in own_cancels
            for job, missing in findings.ended_jobs.items()
        )
        # `scancel -u` proceeds job by job, and must not be evaluated while it is half done.
        if has_external_cancel and len(observations.surveys) == 1:
            findings.prerequisite = actions.SurveyJobs(strategy.mass_cancel_seconds)
    return findings


def _build_stop_records(view: BackendView) -> list[AnyRecord]:
    state = view.state
    indexes = view.find_runs(WAITING, QUEUED, RUNNING)
    runs = [state.runs[index] for index in indexes if index not in state.cancel_reasons]
    return [CancelRequested(runs, STOPPED_REASON), FinalEmailHandled(max(state.plans))]


class _Reconciliation:
    """The consequences for the runs of a set of jobs that have ended."""

    def __init__(
        self,
        view: BackendView,
        observations: Observations,
        strategy: DispatchStrategy,
        ended_jobs: dict[str, JobMissing],
    ) -> None:
        self._view, self._state, self._observations = view, view.state, observations
        self._strategy, self._ended_jobs = strategy, ended_jobs
        self._submissions = view.get_live_jobs()
        self._stranded_indexes = [
            index
            for index in view.find_runs(QUEUED, RUNNING)
            if self._has_job_ended(view.state.records[index].job)
        ]

    def _has_job_ended(self, job: str) -> bool:
        return job in self._ended_jobs or self._state.has_job_ended(job)

    def _find_jobs_by_cause(self, kind: str | None, causes: tuple[str, ...]) -> list[str]:
        """A scheduler may cancel a dependent watchdog by itself, so its end shows nothing."""
        return [
            job
            for job, missing in self._ended_jobs.items()
            if missing.cause in causes
            and kind in (None, self._submissions[job].kind)
            and self._submissions[job].kind != "dependent"
        ]

    def find_prerequisite(self) -> Action | None:
        observations = self._observations
        records = [self._state.records[index] for index in self._stranded_indexes]
        unstarted = [record for record in records if record.phase < Phase.STARTED]
        claim_names = [record.claim_name for record in unstarted]
        if claim_names := [name for name in claim_names if name not in observations.claim_holders]:
            return actions.FenceClaims(claim_names)
        runs = {record.run for record in records} - observations.has_checkpoint_by_run.keys()
        jobs = {record.job for record in unstarted}
        jobs.update(self._find_jobs_by_cause("pool", _CRASH_CAUSES))
        jobs -= observations.last_log_line_by_job.keys()
        return actions.InspectFiles(sorted(runs), sorted(jobs)) if runs or jobs else None

    def _describe_job_log(self, job: str) -> str:
        last_line = self._observations.last_log_line_by_job[job]
        return "it wrote nothing: can the node see dest_dir?" if last_line is None else last_line

    def resolve_stranded_runs(self, is_stopped: bool) -> list[AnyRecord]:
        """Return the next state of each run whose job ended without recording its outcome."""
        state, observations = self._state, self._observations
        records: list[AnyRecord] = []
        for index in self._stranded_indexes:
            record = state.records[index]
            missing = self._ended_jobs.get(record.job)
            missing = missing or JobMissing(record.job, 0, "exited", "its record is incomplete")
            if record.phase < Phase.STARTED:
                holder = observations.claim_holders[record.claim_name]
                if holder != CONTROLLER and not self._has_job_ended(holder.job):
                    continue
                if missing.cause == "exited":
                    detail = self._describe_job_log(record.job) or missing.detail
                    missing = replace(missing, detail=detail)
            # Slurm keeps no record of an element that was cancelled before it started.
            default_reason = STOPPED_REASON if is_stopped and not missing.cause else ""
            next_state = recover_from_ended_job(
                RunState.from_record(record),
                missing,
                state.cancel_reasons.get(index, default_reason),
                observations.has_checkpoint_by_run[record.run],
                self._strategy.uses_pool(state.get_settings(index).allocation),
                state.get_settings(index),
            )
            records.append(next_state.to_record())
        return records

    def _find_surviving_submissions(self) -> list[Submission]:
        statuses = self._observations.surveys[-1].in_queue
        return [
            submission
            for job, submission in self._submissions.items()
            if job not in self._ended_jobs
            and submission.kind != "dependent"
            and job in statuses
            and statuses[job].state in _LIVE_JOB_STATES
        ]

    def were_all_jobs_cancelled(self) -> bool:
        """Detect `scancel -u`: the watchdog was cancelled with other jobs, or none is left."""
        if not self._find_jobs_by_cause("watchdog", _POSSIBLE_CANCEL_CAUSES):
            # The cancel of its array can start the watchdog, just before its own cancel arrives.
            return bool(
                self._find_jobs_by_cause("watchdog", (LAUNCH_FAILED,))
                and self._find_jobs_by_cause(None, ("cancelled",))
                and not self._find_surviving_submissions()
            )
        if len(self._find_jobs_by_cause(None, _POSSIBLE_CANCEL_CAUSES)) > 1:
            return True
        caller_status = self._observations.surveys[-1].in_queue.get(self._view.caller.job)
        is_caller_running = bool(
            self._view.caller.job and caller_status and caller_status.state == "running"
        )
        return not (is_caller_running or self._find_surviving_submissions())

    def _get_pool_scope(self, submission: Submission) -> PoolScope:
        settings = self._state.get_group(submission).settings
        return PoolScope(submission, self._strategy.get_job_allocation(settings))

    def _find_runs_without_pool(self, ended_pool_jobs: list[str]) -> list[int]:
        """Return the waiting runs of these jobs' pools, where the pool has no job left."""
        if not ended_pool_jobs:
            return []
        ended_scopes = [self._get_pool_scope(self._submissions[job]) for job in ended_pool_jobs]
        live_scopes = [
            self._get_pool_scope(submission)
            for submission in self._find_surviving_submissions()
            if submission.kind == "pool"
        ]

        @functools.cache
        def has_lost_pool(allocation: AllocationSettings) -> bool:
            had_job = any(scope.can_execute(allocation) for scope in ended_scopes)
            return had_job and not any(scope.can_execute(allocation) for scope in live_scopes)

        state = self._state
        return [
            index
            for index in self._view.find_runs(WAITING)
            if has_lost_pool(self._strategy.get_job_allocation(state.get_settings(index)))
            and index not in state.cancel_reasons
        ]

    def resolve_waiting_pool_runs(self) -> list[AnyRecord]:
        """Cancel the runs of a cancelled pool, and bound the resubmissions of a crashing one."""
        state, backend_name = self._state, self._view.backend_name
        cancelled_jobs = self._find_jobs_by_cause("pool", _POSSIBLE_CANCEL_CAUSES)
        if indexes := self._find_runs_without_pool(cancelled_jobs):
            runs = [state.runs[index] for index in indexes]
            return [CancelRequested(runs, EXTERNAL_CANCEL_REASON)]
        if not (crashed_jobs := self._find_jobs_by_cause("pool", _CRASH_CAUSES)):
            return []
        progress = sum(record.turn + record.phase for record in state.records)
        previous = state.start_failures.get(backend_name)
        failure_count = previous.count + 1 if previous and previous.progress == progress else 1
        records: list[AnyRecord] = [EngineStartFailures(backend_name, failure_count, progress)]
        if failure_count >= MAX_ENGINE_START_FAILURES:
            detail = self._describe_job_log(crashed_jobs[0]) or "with no message"
            reason = f"its engine died {failure_count} times ({detail})"
            for index in self._find_runs_without_pool(crashed_jobs):
                run = RunState.from_record(state.records[index])
                records.append(run.infer_outcome(LOST, reason).to_record())
        return records
