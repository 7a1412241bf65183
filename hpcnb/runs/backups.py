"""Runs' earlier directories.

They are in `dest_dir/.backups`. Those of ledger format 1 and of dist_qsub are beside the runs.
"""

import itertools
import os

from hpcnb.runs.layout import BACKUP_DIRECTORY, format_backup_name, parse_backup_name
from hpcnb.system.client_cache import refresh_directory


def locate_backup(dest_dir: str, backup_name: str) -> str:
    """Return the path of a backup, or "" if it does not exist."""
    paths = f"{dest_dir}/{BACKUP_DIRECTORY}/{backup_name}", f"{dest_dir}/{backup_name}"
    return next(filter(os.path.lexists, paths), "")


def allocate_backup_path(dest_dir: str, run: str, backup_count: int) -> str:
    """Return an unused path, whose number is above the `backup_count` that the run has used."""
    os.makedirs(directory := f"{dest_dir}/{BACKUP_DIRECTORY}", exist_ok=True)
    refresh_directory(directory)
    names = (format_backup_name(run, number) for number in itertools.count(backup_count + 1))
    return f"{directory}/{next(name for name in names if not locate_backup(dest_dir, name))}"


def move_to_backup(dest_dir: str, run: str, backup_count: int) -> str:
    """Return the backup's name, or "" if the run has no directory."""
    if not os.path.lexists(run_directory := f"{dest_dir}/{run}"):
        return ""
    os.rename(run_directory, backup_path := allocate_backup_path(dest_dir, run, backup_count))
    return os.path.basename(backup_path)


def list_backups(dest_dir: str, include_beside_runs: bool = False) -> dict[str, list[str]]:
    """Return the paths of each run's backups, in order of their numbers."""
    directories = [f"{dest_dir}/{BACKUP_DIRECTORY}", *([dest_dir] if include_beside_runs else [])]
    backups = sorted(
        (*parse_backup_name(name), f"{directory}/{name}")
        for directory in filter(os.path.isdir, directories)
        for name in os.listdir(directory)
        if "_bak" in name
    )
    paths_by_run: dict[str, list[str]] = {}
    for run, _, path in backups:
        if run:
            paths_by_run.setdefault(run, []).append(path)
    return paths_by_run
