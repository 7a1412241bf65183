"""Taking runs out of the experiment, and giving runs the directories of finished attempts."""

import os
from collections.abc import Collection, Sequence

from hpcnb.ledger.records import AnyRecord
from hpcnb.ledger.store import Ledger
from hpcnb.runs.backups import locate_backup, move_to_backup
from hpcnb.runs.states import RunState, get_backup_count
from hpcnb.service.planning import DirectoryMove
from hpcnb.system import files


def commit_removals(
    ledger: Ledger, indexes: Collection[int], other_records: Sequence[AnyRecord] = ()
) -> dict[str, str]:
    """Return each directory's new path, by its old one. The caller has fenced the runs.

    The directories are moved first: after a crash a run is then `lost`, and is not read by mistake.
    """
    state, dest_dir = ledger.state, ledger.dest_dir
    records, backup_paths = list(other_records), {}
    try:
        for index in sorted(indexes):
            record = state.records[index]
            if backup_name := move_to_backup(dest_dir, record.run, get_backup_count(record)):
                backup_paths[f"{dest_dir}/{record.run}"] = locate_backup(dest_dir, backup_name)
            run = RunState.from_record(record).remove_run(state.entry_count + 1, backup_name)
            records.append(run.to_record())
    finally:
        ledger.commit_entry(records)
    return backup_paths


def move_directories(
    ledger: Ledger, removed_indexes: Collection[int], moves: Sequence[DirectoryMove]
) -> None:
    """Each target is out of the experiment while it is moved, so no status describes it wrongly."""
    backup_paths, state = commit_removals(ledger, removed_indexes), ledger.state
    for run, source_path in moves:
        index = state.run_indexes.get(run)
        backup_count = 0 if index is None else get_backup_count(state.records[index])
        move_to_backup(ledger.dest_dir, run, backup_count)  # one that the ledger does not describe
        os.rename(backup_paths.get(source_path, source_path), f"{ledger.dest_dir}/{run}")
    if moves:
        files.sync_directory(ledger.dest_dir)
