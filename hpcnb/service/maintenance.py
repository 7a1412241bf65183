"""The handlers that delete obsolete job files, and restore backups."""

import contextlib
import errno
import os
import shutil
import time

from hpcnb.control.advance import run_step
from hpcnb.dist_qsub.discovery import find_obsolete_files
from hpcnb.errors import Error
from hpcnb.ledger.compaction import compact_ledger
from hpcnb.ledger.store import Ledger, open_ledger
from hpcnb.results.history import RunHistory, read_histories
from hpcnb.runs.backups import list_backups
from hpcnb.runs.dependencies import get_effective_status, get_status_overrides
from hpcnb.runs.script import read_claim_name
from hpcnb.runs.states import ACTIVE_STATUSES, STALE, RunState
from hpcnb.service.fencing import fence_runs
from hpcnb.service.monitoring import read_status
from hpcnb.service.replies import MaintenanceResult
from hpcnb.system import files
from hpcnb.system.log import log_debug

_RESTORED_REASON = "restored from a backup; accept it to count it as done"


def _open_directory(dest_dir: str) -> Ledger:
    if not os.path.isdir(dest_dir):
        raise Error(f"{dest_dir} is not a directory")
    ledger = open_ledger(dest_dir)
    ledger.refresh_state()
    return ledger


def _find_newest_backup(paths: list[str], history: RunHistory) -> tuple[str, str]:
    """Return its path and its claim. `paths` is in order of number, which format 1 reused."""
    path = paths[-1]
    if os.path.basename(path) in history.backup_claims:
        ranks = {name: rank for rank, name in enumerate(history.backup_claims)}
        path = max(paths, key=lambda candidate: ranks.get(os.path.basename(candidate), -1))
    return path, read_claim_name(path) or history.backup_claims.get(os.path.basename(path), "")


def restore_backups(dest_dir: str) -> MaintenanceResult:
    ledger = _open_directory(dest_dir)
    with ledger.lock_for_update() if ledger.is_created() else contextlib.nullcontext():
        state, names = ledger.state, set(os.listdir(dest_dir))
        backups = list_backups(dest_dir, include_beside_runs=True)
        for index in state.removed_indexes:
            backups.pop(state.runs[index], None)
        runs = [run for run in backups if run not in names]
        indexes = {state.run_indexes[run] for run in runs if run in state.run_indexes}
        active_indexes = {
            index
            for index in indexes
            if get_effective_status(state, get_status_overrides(state), index) in ACTIVE_STATUSES
        }
        active_indexes |= fence_runs(ledger, indexes - active_indexes)
        runs = [run for run in runs if state.run_indexes.get(run) not in active_indexes]
        histories, records = read_histories(dest_dir, runs), []
        newest_backups = {run: _find_newest_backup(backups[run], histories[run]) for run in runs}
        for index in sorted(indexes - active_indexes):
            run = RunState.from_record(state.records[index])
            run = run.update_attempt(origin=newest_backups[state.runs[index]][1])
            run = run.update_execution(started=run.execution.started or time.time())
            records.append(run.override_outcome(STALE, _RESTORED_REASON).to_record())
        # Committed before the rename, so that the later attempt's status never describes a backup.
        ledger.commit_entry(records)
        for run_id in runs:
            os.rename(newest_backups[run_id][0], os.path.join(dest_dir, run_id))
    return MaintenanceResult(
        read_status(dest_dir, False, False), len(runs), len(backups) - len(runs)
    )


def remove_job_files(dest_dir: str) -> MaintenanceResult:
    ledger = _open_directory(dest_dir)
    removed_count = _remove_job_directories(ledger) if ledger.is_created() else 0
    for path in find_obsolete_files(dest_dir):
        files.remove_if_exists(path)
        removed_count += 1
    try:
        os.rmdir(os.path.join(dest_dir, "qsub_files"))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
            log_debug("could not remove qsub_files: %s", error)
    return MaintenanceResult(read_status(dest_dir, False, False), removed_count)


def _remove_job_directories(ledger: Ledger) -> int:
    with ledger.lock_for_update():
        run_step(ledger, may_submit=False)
        compact_ledger(ledger)
        ended_tags = set(os.listdir(ledger.get_path("jobs"))) - ledger.state.submissions.keys()
        for tag in ended_tags:
            shutil.rmtree(ledger.get_path("jobs", tag), ignore_errors=True)
        if not ledger.state.submissions:  # with no job and no manifest, no engine can claim
            for name in os.listdir(ledger.claims.directory):
                files.remove_if_exists(f"{ledger.claims.directory}/{name}")
            shutil.rmtree(ledger.get_path("parents"), ignore_errors=True)
    return len(ended_tags)
