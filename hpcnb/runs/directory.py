"""Creating, copying and backing up a run's directory."""

import contextlib
import os
lazy import shutil

from hpcnb.runs.states import get_backup_count
from hpcnb.system.client_cache import refresh_directory
from hpcnb.system.files import retry_transient_errors
lazy from hpcnb.ledger.records import RunRecord
lazy from hpcnb.runs.backups import allocate_backup_path, locate_backup, move_to_backup


def create_run_directory(dest_dir: str, record: RunRecord) -> str:
    """Create the directory. Return an old one's backup name, or ""."""
    run_directory, backup_name = f"{dest_dir}/{record.run}", ""
    try:
        retry_transient_errors(os.mkdir, run_directory)
    except FileExistsError:
        refresh_directory(dest_dir)
        backup_count = get_backup_count(record)
        backup_name = retry_transient_errors(move_to_backup, dest_dir, record.run, backup_count)
        retry_transient_errors(os.mkdir, run_directory)
    return backup_name


def remove_unused_directory(dest_dir: str, run: str, backup_name: str) -> None:
    """Undo `create_run_directory`, which returned `backup_name`."""
    shutil.rmtree(run_directory := f"{dest_dir}/{run}")
    if backup_name:
        os.rename(locate_backup(dest_dir, backup_name), run_directory)


def copy_to_backup(dest_dir: str, record: RunRecord) -> str:
    backup_path = allocate_backup_path(dest_dir, record.run, get_backup_count(record))
    copy_entry(f"{dest_dir}/{record.run}", backup_path)
    return os.path.basename(backup_path)


def copy_entry(source: str, target: str) -> None:
    """Copy a file, a link or a tree. Unlike `Path.copy`, this retries each file on a full disk."""
    if os.path.isdir(source) and not os.path.islink(source):
        shutil.copytree(source, target, symlinks=True, copy_function=_copy_file)
    else:
        _copy_file(source, target)


def _copy_file(source: str, target: str) -> None:
    retry_transient_errors(shutil.copy2, source, target, follow_symlinks=False)


def stat_tree(directory: str) -> dict[str, os.stat_result]:
    """Return the status of each entry by relative path, each directory before its content."""
    entries = {}
    for parent, directory_names, file_names in os.walk(directory):
        for name in (*directory_names, *file_names):
            path = os.path.join(parent, name)
            with contextlib.suppress(FileNotFoundError):
                entries[os.path.relpath(path, directory)] = os.lstat(path)
    return entries
