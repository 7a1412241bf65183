"""The engine's bookkeeping, done on the submit host for runs whose files are staged."""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Iterable

import msgspec

from hpcnb.backends.job import JobStatus
from hpcnb.control.stage_in import find_linked_inputs, get_baseline_path
from hpcnb.control.view import BackendView
from hpcnb.control.watchdog import notify_watchdog
from hpcnb.ledger.claims import ClaimHolder, Claims
from hpcnb.ledger.manifest import RunAssignment
from hpcnb.ledger.paths import RETURNS_DIRECTORY, get_job_file_path
from hpcnb.ledger.records import AnyRecord, JobEnded, JobMissing, RunRecord, Submission
from hpcnb.ledger.store import Ledger
from hpcnb.runs.completion import apply_completion_settings
from hpcnb.runs.directory import copy_to_backup, create_run_directory
from hpcnb.runs.inspection import (
    SegmentBaseline,
    inspect_checkpoint,
    inspect_steps,
    restore_script,
)
from hpcnb.runs.outcome import SegmentResult, conclude_segment, describe_background_process
from hpcnb.runs.recovery import recover_from_ended_job
from hpcnb.runs.script import render_run_script
from hpcnb.runs.states import FAILED, QUEUED, RUNNING, Phase, RunState
from hpcnb.system import files
from hpcnb.system.durability import sync_tree
from hpcnb.system.log import log_os_errors
lazy from hpcnb.runs.trial_results import conclude_trial


class _WrapperReport(msgspec.Struct):
    """The fields of `.hpcnb-ending`, which the wrapper adds to the archive last."""

    exit_status: int
    timed_out: int
    interrupted: int
    had_background_process: int
    start_time: int
    end_time: int
    host: str


def _find_staged_runs(view: BackendView) -> list[RunRecord]:
    state = view.state
    return [
        state.records[index]
        for index in view.find_runs(QUEUED, RUNNING)
        if state.get_settings(index).allocation.requires_file_staging
        and not state.has_job_ended(state.records[index].job)
    ]


def _has_run_started(status: JobStatus | None) -> bool:
    if status is None or status.state != "ended":
        return status is not None and status.state == "running"
    # Any other exit is the wrapper's own failure to start, which the job's log explains.
    return status.cause != "cancelled" and not 0 < (status.exit_code or 0) < 128


def record_starts(ledger: Ledger, view: BackendView, statuses: dict[str, JobStatus]) -> None:
    """Claim the directory of each run that has started, as its engine would."""
    records = []
    for record in _find_staged_runs(view):
        status = statuses.get(record.job)
        if record.phase < Phase.STARTED and (
            _has_run_started(status)
            or os.path.exists(ledger.get_path(RETURNS_DIRECTORY, record.job))
        ):
            job_id = status.id if status else view.state.job_ids.get(record.job, "")
            if started_run := _start_run(ledger, record, job_id):
                records.append(started_run.to_record())
    ledger.commit_entry(records)


def _start_run(ledger: Ledger, record: RunRecord, job_id: str) -> RunState | None:
    with contextlib.closing(Claims(ledger.dest_dir, ClaimHolder(record.job, job_id))) as claims:
        claim_names = (record.job, record.claim_name)
        if any(claims.fence_claim(name).job != record.job for name in claim_names):
            return None
    run_directory, backup_name = f"{ledger.dest_dir}/{record.run}", record.backup_name
    if record.segment == 1:
        backup_name = create_run_directory(ledger.dest_dir, record)
    elif record.adopts_directory and os.path.isdir(run_directory):
        backup_name = copy_to_backup(ledger.dest_dir, record)
    run = RunState.from_record(record).update_execution(job_id=job_id)
    return run.start_segment(time.time(), backup_name)


def receive_archives(ledger: Ledger, view: BackendView, statuses: dict[str, JobStatus]) -> None:
    """Unpack the returned archives, and record the outcomes. `statuses` must be fresh.

    An archive is deleted only after its outcome is recorded, so a kill at any point is safe.
    """
    record_starts(ledger, view, statuses)
    records: list[AnyRecord] = []
    for record in _find_staged_runs(view):
        status = statuses.get(record.job)
        has_ended = status is None or status.state == "ended"
        archive_path = ledger.get_path(RETURNS_DIRECTORY, record.job)
        if has_ended and record.phase == Phase.STARTED and os.path.exists(archive_path):
            records += [_finish_run(ledger, record, archive_path).to_record(), JobEnded(record.job)]
    if records:
        files.sync_directory(ledger.dest_dir)
        ledger.commit_entry(records)
        if not view.caller.job:  # `status` submits nothing, so the watchdog has to
            notify_watchdog(ledger.dest_dir)


def remove_archives(ledger: Ledger, submissions: Iterable[Submission]) -> None:
    """Delete the input and output archives of the jobs that have ended."""
    state = ledger.state
    with contextlib.suppress(FileNotFoundError):
        for job in filter(state.has_job_ended, os.listdir(ledger.get_path(RETURNS_DIRECTORY))):
            files.remove_if_exists(ledger.get_path(RETURNS_DIRECTORY, job))
    for submission in submissions:
        directory = ledger.get_path("jobs", submission.tag)
        if all(map(state.has_job_ended, submission.list_jobs())) and os.path.isdir(directory):
            for entry in os.scandir(directory):
                if entry.is_dir(follow_symlinks=False):
                    shutil.rmtree(entry.path, ignore_errors=True)
                elif entry.is_symlink() or not entry.stat().st_size:
                    files.remove_if_exists(entry.path)


def _finish_run(ledger: Ledger, record: RunRecord, archive_path: str) -> RunState:
    state, run = ledger.state, RunState.from_record(record)
    index = state.run_indexes[record.run]
    unpack_directory = get_job_file_path(ledger.dest_dir, record.job, "draft")
    unpacked_run, run_directory = (
        f"{parent}/{record.run}" for parent in (unpack_directory, ledger.dest_dir)
    )
    shutil.rmtree(unpack_directory, ignore_errors=True)
    os.mkdir(unpack_directory)
    try:
        report = _unpack_archive(archive_path, unpack_directory)
        if os.path.islink(unpacked_run) or not os.path.isdir(unpacked_run):
            raise OSError("the run removed its own directory")
    except (OSError, ValueError) as error:
        kept_path = get_job_file_path(ledger.dest_dir, record.job, "tar")
        os.rename(archive_path, kept_path)
        reason = f"its files were returned as {kept_path}, but cannot be unpacked: {error}"
        return run.record_outcome(FAILED, reason)
    for path, target in find_linked_inputs(
        ledger, state.get_group(state.specs[index]).snapshot
    ).items():
        # The run may have replaced the input, or removed its parent directory.
        with log_os_errors(f"link {path}", FileExistsError, FileNotFoundError, NotADirectoryError):
            os.symlink(target, f"{unpacked_run}/{path}")
    assignment = state.build_assignment(index, record)
    result = _inspect_segment(ledger, assignment, report, unpacked_run)
    if assignment.search:
        conclude_trial(result, unpacked_run, assignment)
    sync_tree(unpacked_run)
    with contextlib.suppress(FileNotFoundError):
        os.rename(run_directory, f"{unpack_directory}/.old")
    os.rename(unpacked_run, run_directory)
    shutil.rmtree(unpack_directory, ignore_errors=True)
    run = run.update_execution(
        host=report.host.partition(".")[0],
        started=report.start_time if record.segment == 1 else record.started,
        ended=report.end_time,
        seconds=record.seconds + report.end_time - report.start_time,
    )
    apply_completion_settings(result, ledger.dest_dir, assignment)
    run = conclude_segment(run, result, state.get_settings(index))
    if run.turn.phase == Phase.INTERRUPTED:  # a cancelled job returns no archive
        preemption = JobMissing(record.job, 0, "preempted")
        cancel_reason = state.cancel_reasons.get(index, "")
        return recover_from_ended_job(
            run, preemption, cancel_reason, result.has_checkpoint, False, state.get_settings(index)
        )
    return run


def _inspect_segment(
    ledger: Ledger, assignment: RunAssignment, report: _WrapperReport, run_directory: str
) -> SegmentResult:
    record = assignment.record
    result = SegmentResult(
        report.exit_status,
        timed_out=bool(report.timed_out),
        interrupted=bool(report.interrupted and not report.timed_out),
    )
    was_stopped = report.timed_out or report.interrupted or result.requests_continuation
    if report.had_background_process and not was_stopped:
        result.error_message = describe_background_process("a process")
    baseline = SegmentBaseline()
    if record.segment > 1:
        data = files.read_bytes(get_baseline_path(ledger.dest_dir, record.job))
        baseline = msgspec.json.decode(data, type=SegmentBaseline)
    inspect_steps(result, run_directory, assignment, baseline, None)
    inspect_checkpoint(result, run_directory, baseline)
    restore_script(result, run_directory, render_run_script(assignment))
    return result


def _unpack_archive(archive_path: str, directory: str) -> _WrapperReport:
    # tar confines members to `directory`. tarfile's filters also change modes or reject links.
    with open(archive_path, "rb") as file:
        process = subprocess.run(
            ["tar", "-xof", "-", "-C", directory],
            stdin=file,
            capture_output=True,
            text=True,
            errors="replace",
        )
    if process.returncode:
        raise OSError(process.stderr.strip().partition("\n")[0])
    fields = files.read_bytes(f"{directory}/.hpcnb-ending").decode().split()
    exit_status, timed_out, interrupted, had_background_process, start, end = map(int, fields[:6])
    return _WrapperReport(
        exit_status, timed_out, interrupted, had_background_process, start, end, fields[-1]
    )
