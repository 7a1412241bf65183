"""Loaded by every Python process of the fault test, to skew its clock and delay file visibility.

Each fault is active while a file with its name exists in $FAULT_FLAGS_DIR.
"""

import builtins
import os
import random
import re
import time

FLAGS_DIRECTORY = os.environ["FAULT_FLAGS_DIR"]
VISIBILITY_DELAY_SECONDS = 1
# The local experiment is excluded: it runs on one host, which always reads its own writes.
_LEDGER_PATH_PATTERN = re.compile(r"(?<!/local/)\.hpcnb/(entries/|journals/|history/|summary\.)")
_original_time, _original_open = time.time, builtins.open
_original_listdir, _original_link = os.listdir, os.link
_paths_linked_by_this_process = set()


def _is_fault_active(name):
    return os.path.exists(f"{FLAGS_DIRECTORY}/{name}")


def _is_invisible(path):
    """As on NFS, a file that another host has just created or modified may not be visible."""
    if not isinstance(path, str) or path in _paths_linked_by_this_process:
        return False
    if not _LEDGER_PATH_PATTERN.search(path) or not _is_fault_active("visibility_delay"):
        return False
    try:
        return _original_time() - os.stat(path).st_mtime < VISIBILITY_DELAY_SECONDS
    except FileNotFoundError:
        return False


def _open_if_visible(path, mode="r", *arguments, **options):
    if mode == "rb" and _is_invisible(path):
        raise FileNotFoundError(2, "No such file or directory", path)
    return _original_open(path, mode, *arguments, **options)


def _list_visible_files(path="."):
    return [name for name in _original_listdir(path) if not _is_invisible(f"{path}/{name}")]


def _link_and_record(source, path):
    _original_link(source, path)
    _paths_linked_by_this_process.add(path)


def apply_clock_skew():
    if _is_fault_active("clock_skew"):
        offset_seconds = random.Random(os.getpid()).uniform(-86_400, 86_400)
        time.time = lambda: _original_time() + offset_seconds


builtins.open, os.listdir, os.link = _open_if_visible, _list_visible_files, _link_and_record
apply_clock_skew()
