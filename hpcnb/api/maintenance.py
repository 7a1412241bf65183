"""Maintaining a results directory: `cleanup` and `restore_backups`."""

import os

import pandas as pd

from hpcnb.api import transport
from hpcnb.api.selection import Selection
from hpcnb.api.status_frame import build_status_frame
from hpcnb.service import requests
from hpcnb.service.replies import RunTable
from hpcnb.system.files import resolve_path


def _build_status(table: RunTable) -> pd.DataFrame:
    if not table.definitions.has_ledger:
        return pd.DataFrame(columns=["state"])
    return build_status_frame([Selection(table.definitions.dest_dir)], [table])


def restore_backups(dest_dir: str | os.PathLike[str]) -> pd.DataFrame:
    """Give each run's newest backup its original name, where that is unused. Return the status.

    Nothing is overwritten: delete an unwanted newer directory first. The ledger describes the
    later attempt, so a restored run is `stale` until you `accept` it. Removed runs stay removed.
    """
    result = transport.send_request(requests.RestoreBackups(resolve_path(dest_dir)))
    print(
        f"Restored {result.changed_count:,} backup(s); "
        f"left {result.skipped_count:,} whose name is in use."
    )
    return _build_status(result.table)


def cleanup(dest_dir: str | os.PathLike[str]) -> pd.DataFrame:
    """Delete the scripts and scheduler logs of jobs that have ended, and return the status.

    Results, backups, checkpoints and the backlog all remain, so it is safe at any time.
    """
    result = transport.send_request(requests.CleanUp(resolve_path(dest_dir)))
    print(f"Removed the scripts or logs of {result.changed_count:,} job(s).")
    return _build_status(result.table)
