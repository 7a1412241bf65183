"""Executing a `SubmitJob` action: record the intent, call the backend, and record the reply."""

import os
import time
lazy from collections.abc import Sequence

from msgspec.structs import replace

from hpcnb.backends import load_backend
from hpcnb.backends.base import Full, Rejected
from hpcnb.control.actions import SubmitJob
from hpcnb.control.job_description import build_control_job_settings, describe_engine_job
from hpcnb.control.job_script import submit_job_script
from hpcnb.control.strategies.base import DispatchStrategy
from hpcnb.control.view import BackendView
from hpcnb.control.watchdog_schedule import build_dependency
from hpcnb.experiment.settings import AllocationSettings, DispatchSettings, Settings
from hpcnb.ledger.manifest import JobManifest, RunAssignment, encode_item, write_manifest
from hpcnb.ledger.paths import get_manifest_path
from hpcnb.ledger.records import (
    COMPUTE_JOB_KINDS,
    AnyRecord,
    JobEnded,
    SettingsRecord,
    Submission,
    SubmissionAccepted,
    WatchdogSchedule,
)
from hpcnb.ledger.store import CommitConflictError, Ledger
from hpcnb.runs.environment import read_control_environment
from hpcnb.runs.parents import describe_finished_parents
from hpcnb.runs.states import RunState
from hpcnb.system import files
lazy from hpcnb.control.stage_in import write_input_archives
lazy from hpcnb.control.work_publication import publish_ready_runs

_STEP_GIGABYTES_PER_RUN = 1e-6
_MAX_STEP_MEMORY_FRACTION = 0.1


def submit_array_job(
    ledger: Ledger, view: BackendView, strategy: DispatchStrategy, action: SubmitJob
) -> None:
    """After `Rejected` or `Full` the runs are waiting again.

    After `Unreachable` the job may exist, and reconciliation searches for it by its tag.
    """
    state = ledger.state
    if action.kind in COMPUTE_JOB_KINDS:
        spec = state.specs[action.run_indexes[0]]
        plan, group_index, label = state.plans[spec.plan], spec.group_index, spec.name
        allocation = strategy.get_job_allocation(state.get_settings(action.run_indexes[0]))
        limits = state.records[action.run_indexes[0]].raised_limits
    else:
        plan, group_index, label, limits = view.plan, view.group_index, action.label, None
        allocation = build_control_job_settings(view.settings, len(state.runs))
    if action.kind == "pool" and state.is_large:
        publish_ready_runs(ledger)
    tag = files.generate_token()
    submission = Submission(
        tag, action.kind, plan.number, group_index, action.count, ledger.format, limits,
        time.time(), action.schedule, ledger.dest_dir, action.pack_size,
    )  # fmt: skip
    schedule = action.schedule or WatchdogSchedule()
    jobs = submission.list_jobs()
    assignments, parent_lists = (
        _assign_runs(ledger, action.run_indexes, jobs) if action.kind == "runs" else ([], [])
    )
    environment = read_control_environment(ledger.dest_dir, plan.environment)
    backend = load_backend(allocation.backend, environment, allocation.scheduler_bin)
    description = describe_engine_job(
        ledger.dest_dir, submission, label, allocation, state.get_engine_python(plan), environment,
        schedule.delay_seconds, build_dependency(view, schedule, submission.time),
    )  # fmt: skip
    if action.kind in COMPUTE_JOB_KINDS and "ends_at_memory_limit" in backend.supports:
        may_raise = state.get_settings(action.run_indexes[0]).execution.max_mem_request
        description = replace(description, ends_at_memory_limit=bool(may_raise))
    engine_delay_seconds: float = 0
    if backend.has_submit_host_jobs and action.kind not in COMPUTE_JOB_KINDS:
        description = backend.on_submit_host(description)
        engine_delay_seconds = schedule.delay_seconds

    dispatch = _get_engine_dispatch_settings(view, allocation)

    def record_intent() -> None:
        if allocation.requires_file_staging:
            write_input_archives(ledger, tag, assignments)
        manifest = JobManifest(
            submission,
            SettingsRecord.from_settings(Settings(allocation, dispatch=dispatch)),
            list(map(encode_item, assignments)),
            engine_delay_seconds,
            plan.environment,
            list(map(encode_item, parent_lists)),
            state.is_large and action.kind in COMPUTE_JOB_KINDS,
        )
        write_manifest(ledger.dest_dir, manifest)
        ledger.commit_entry([submission, *(assignment.record for assignment in assignments)])

    job_directory = ledger.get_path("jobs", tag)
    try:
        job_ids = submit_job_script(
            backend, description, job_directory, prepare_submission=record_intent
        )
    except Rejected, Full:
        if tag in ledger.state.submissions:
            # If the refusal was misread, the job must find no manifest, or runs could run twice.
            files.remove_if_exists(get_manifest_path(ledger.dest_dir, tag))
            runs = (RunState.from_record(assignment.record) for assignment in assignments)
            requeued = (run.requeue_segment(run.reason).to_record() for run in runs)
            _commit_with_retry(ledger, [*requeued, *map(JobEnded, jobs)])
        raise
    _commit_with_retry(ledger, [SubmissionAccepted(dict(zip(jobs, job_ids, strict=True)))])


def _get_engine_dispatch_settings(
    view: BackendView, allocation: AllocationSettings
) -> DispatchSettings:
    """A step beside a run counts towards that job's memory, so a small job takes none."""
    step_gigabytes = len(view.state.runs) * _STEP_GIGABYTES_PER_RUN
    if (
        allocation.mem_request
        and step_gigabytes > _MAX_STEP_MEMORY_FRACTION * allocation.mem_request
    ):
        return DispatchSettings(watchdog_seconds=0)
    return DispatchSettings(watchdog_seconds=view.settings.dispatch.watchdog_seconds)


def _assign_runs(
    ledger: Ledger, run_indexes: list[int], jobs: list[str]
) -> tuple[list[RunAssignment], list[tuple[str, ...]]]:
    """Return the assignments, and the distinct lists of parents that they refer to."""
    state, assignments = ledger.state, []
    parent_lists: dict[tuple[str, ...], int] = {}
    for job, index in zip(jobs, run_indexes, strict=True):
        run = RunState.from_record(state.records[index])
        # With a shared file system, the engine makes this check.
        if run.attempt.segment > 1 and state.get_settings(index).allocation.requires_file_staging:
            if not os.path.isdir(f"{ledger.dest_dir}/{run.turn.run}"):
                run = run.restart_without_directory()
        parents, digest = describe_finished_parents(state, index)
        record = run.confirm_parents(state.entry_count, digest).assign_job(job).to_record()
        assignment = state.build_assignment(index, record)
        if parents:
            parents_index = parent_lists.setdefault(parents, len(parent_lists))
            assignment = replace(assignment, parents_index=parents_index)
        assignments.append(assignment)
    return assignments, list(parent_lists)


def _commit_with_retry(ledger: Ledger, records: Sequence[AnyRecord]) -> None:
    """Commit facts that remain true whatever another process has committed meanwhile."""
    try:
        ledger.commit_entry(records)
    except CommitConflictError:
        ledger.refresh_state()
        ledger.commit_entry(records)
