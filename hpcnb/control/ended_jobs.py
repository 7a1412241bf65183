"""Deciding which jobs have ended for certain. Nothing here does I/O."""

import msgspec
from msgspec.structs import replace

from hpcnb.backends.job import JobStatus
from hpcnb.control.actions import Action, FenceClaims, KillOrphanProcesses
from hpcnb.control.observations import Observations
from hpcnb.control.view import BackendView
from hpcnb.ledger.claims import CONTROLLER
from hpcnb.ledger.records import AnyRecord, JobMissing, SubmissionAccepted
from hpcnb.runs.recovery import LAUNCH_FAILED, NEVER_SUBMITTED

_LAUNCH_FAILURE_DETAIL = "the scheduler could not start it on its node, as after a failed Prolog"


class JobFindings(msgspec.Struct):
    ended_jobs: dict[str, JobMissing] = {}
    records: list[AnyRecord] = []  # about the other jobs
    prerequisite: Action | None = None  # while this is set, the findings are incomplete


def _is_absent(status: JobStatus | None) -> bool:
    return status is None or status.state == "ended"


def is_survey_needed(view: BackendView, observations: Observations, grace_seconds: float) -> bool:
    """Return whether the queue snapshot, which may be outdated, disagrees with the ledger."""
    state = view.state
    for job in view.get_live_jobs():
        missing = state.missing_jobs.get(job)
        if _is_absent(observations.job_statuses.get(job)) != bool(missing):
            return True
        if missing:
            if abs(observations.server_time - (missing.since or 0)) >= grace_seconds:
                return True
        elif job not in state.job_ids:
            return True
    return False


def find_ended_jobs(
    view: BackendView, observations: Observations, grace_seconds: float
) -> JobFindings:
    """Classify each live job by the latest survey."""
    state, survey = view.state, observations.surveys[-1]
    findings = JobFindings()
    discovered_ids: dict[str, str] = {}
    unfenced_jobs, unkilled_jobs = [], []
    for job in view.get_live_jobs():
        if job in survey.in_queue and job not in state.job_ids:
            discovered_ids[job] = survey.in_queue[job].id
        status = survey.in_queue.get(job) or survey.from_history.get(job)
        previous = state.missing_jobs.get(job)
        if not _is_absent(status):
            if previous:
                findings.records.append(JobMissing(job, None))
            continue
        missing = previous or JobMissing(job, survey.server_time)
        if status:
            missing = replace(missing, cause=status.cause or "exited", detail=status.detail)
        is_grace_over = abs(survey.server_time - (missing.since or 0)) >= grace_seconds
        has_id = job in state.job_ids or job in discovered_ids
        holder = None
        # With no id, its submitter died, and the scheduler may still be processing the request.
        if has_id or is_grace_over:
            if (holder := observations.claim_holders.get(job)) is None:
                unfenced_jobs.append(job)
                continue
            if not has_id and holder != CONTROLLER:  # its engine's claim supplies the id
                discovered_ids[job] = holder.job_id
                continue
            if not has_id:
                missing = replace(missing, cause=NEVER_SUBMITTED)
            elif holder == CONTROLLER and job in survey.launch_failures:
                missing = replace(missing, cause=LAUNCH_FAILED, detail=_LAUNCH_FAILURE_DETAIL)
        # A job that never started wrote nothing, and an interrupted one wrote its final record.
        is_journal_final = holder == CONTROLLER or (job in state.interrupted_jobs and missing.cause)
        if is_grace_over or is_journal_final or missing.cause == "cancelled":
            if job not in observations.has_orphans_by_job:
                unkilled_jobs.append(job)
            elif not observations.has_orphans_by_job[job]:
                findings.ended_jobs[job] = missing
                continue
        if missing != previous:
            findings.records.append(missing)
    if discovered_ids:
        findings.records.append(SubmissionAccepted(discovered_ids))
    if unfenced_jobs:
        findings.prerequisite = FenceClaims(unfenced_jobs)
    elif unkilled_jobs:
        findings.prerequisite = KillOrphanProcesses(unkilled_jobs)
    return findings
