"""Raising a ledger of format 1 to the current format, before the first record that needs it."""

import os
import sys

from hpcnb.ledger.records import FORMAT, FormatUpgraded
from hpcnb.ledger.store import Ledger
from hpcnb.runs.backups import allocate_backup_path
from hpcnb.runs.environment import get_state_directory, store_environment
from hpcnb.runs.layout import BACKUP_DIRECTORY, parse_backup_name
from hpcnb.system import files


def upgrade_ledger(ledger: Ledger) -> None:
    """The caller holds the lock. Each step can be repeated after a crash."""
    if ledger.format < FORMAT:
        ledger.raise_format()
    plans = [plan for plan in ledger.state.plans.values() if plan.format == 1]
    if plans and not ledger.state.upgraded_python:
        for file_name in {plan.environment for plan in plans}:
            _move_environment(ledger.get_path("private", file_name))
        ledger.commit_entry([FormatUpgraded(sys.executable)])
    if plans:  # a job that was queued before the upgrade may still create such a backup
        _move_backups(ledger)


def _move_environment(path: str) -> None:
    """Leave a link, which the jobs that are already queued follow."""
    if os.path.isfile(path) and not os.path.islink(path):
        temporary_path = files.make_temporary_path(path)
        os.symlink(store_environment(get_state_directory(), files.read_bytes(path)), temporary_path)
        os.replace(temporary_path, path)


def _move_backups(ledger: Ledger) -> None:
    dest_dir = ledger.dest_dir
    for name in [name for name in os.listdir(dest_dir) if "_bak" in name]:
        run, number = parse_backup_name(name)
        if run in ledger.state.run_indexes:
            os.makedirs(f"{dest_dir}/{BACKUP_DIRECTORY}", exist_ok=True)
            if os.path.lexists(target := f"{dest_dir}/{BACKUP_DIRECTORY}/{name}"):
                target = allocate_backup_path(dest_dir, run, number)
            os.rename(f"{dest_dir}/{name}", target)
