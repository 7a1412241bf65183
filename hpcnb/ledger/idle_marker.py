"""The file `idle`, which shows that a recent step left nothing for an array element's exit to do.

A step costs a file server about 80 requests, which is several times as many as a run.
"""

import os

from hpcnb.ledger.paths import get_ledger_path
from hpcnb.system import files
from hpcnb.system.client_cache import refresh_directory

_MARKER_FILE = "idle"


def write_idle_marker(dest_dir: str, is_idle: bool) -> None:
    path = get_ledger_path(dest_dir, _MARKER_FILE)
    if not is_idle:
        files.remove_if_exists(path)
        return
    try:
        os.utime(path)
    except FileNotFoundError:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))


def read_idle_time(dest_dir: str) -> float:
    """Return the file server's time of that step, or an earlier one. It is 0 if there is none."""
    refresh_directory(get_ledger_path(dest_dir))
    try:
        return os.stat(get_ledger_path(dest_dir, _MARKER_FILE)).st_mtime
    except FileNotFoundError:
        return 0
