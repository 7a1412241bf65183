"""The names of hpcnb's files in and beside a run's directory."""

import contextlib
import os
import re

from hpcnb.system.client_cache import refresh_parent

CONTINUE_STATUS = 85  # the exit status of a program that has saved, and is to be continued

LOG_FILE = "run.log"
SCRIPT_FILE = "command.sh"
DISPLACED_LOG_FILE = "run.hpcnb.log"  # the names of those two, if a program takes theirs
DISPLACED_SCRIPT_FILE = "command.hpcnb.sh"
RESULT_FILE = "result.pkl"  # a function's return value
ALTERNATE_RESULT_FILE = ".hpcnb-result.pkl"  # holds it if the run has its own RESULT_FILE
# Exists from a function's start, and is renamed to RESULT_FILE or names ALTERNATE_RESULT_FILE.
RESULT_NAME_FILE = ".hpcnb-result-name"
TELEMETRY_DIRECTORY = "telemetry"
BACKUP_DIRECTORY = ".backups"  # in dest_dir, and hidden so that no glob of runs matches it
CALL_VARIABLE = "HPCNB_CALL"  # describes a function's call, unless that is too long for a variable
CALL_FILE = ".hpcnb-call"
FAILED_STEPS_FILE = ".hpcnb-steps"
READS_FILE = ".hpcnb-reads"
STOP_FILE = ".hpcnb-stop"
CHECKPOINT_DIRECTORY = ".hpcnb-checkpoint"
RESTORE_FAILED_FILE = f"{CHECKPOINT_DIRECTORY}/restore-failed"
DISCARDED_CHECKPOINT_DIRECTORY = f"{CHECKPOINT_DIRECTORY}-discarded"
EXTERNAL_CHECKPOINT_FILE = f"{CHECKPOINT_DIRECTORY}/continued"  # the program keeps its own


def find_result_path(run_directory: str) -> str:
    """Return the path of a function's return value, or "" if it has stored none."""
    name = RESULT_FILE
    if os.access(name_path := f"{run_directory}/{RESULT_NAME_FILE}", os.F_OK):
        with contextlib.suppress(FileNotFoundError), open(name_path, errors="replace") as file:
            name = file.read(len(ALTERNATE_RESULT_FILE) + 1)
    path = f"{run_directory}/{name}"
    return path if name in (RESULT_FILE, ALTERNATE_RESULT_FILE) and os.path.isfile(path) else ""


def list_checkpoints(run_directory: str, kind: str) -> list[tuple[int, str]]:
    """Return the number and path of each complete checkpoint `KIND.N`, newest first."""
    directory = os.path.join(run_directory, CHECKPOINT_DIRECTORY)
    checkpoints = []
    for name in os.listdir(directory) if os.path.isdir(directory) else ():
        prefix, _, number = name.partition(".")
        if prefix == kind and number.isdecimal():
            checkpoints.append((int(number), os.path.join(directory, name)))
    return sorted(checkpoints, reverse=True)


def get_next_checkpoint_path(run_directory: str, kind: str) -> str:
    checkpoints = list_checkpoints(run_directory, kind)
    number = checkpoints[0][0] + 1 if checkpoints else 1
    return os.path.join(run_directory, CHECKPOINT_DIRECTORY, f"{kind}.{number}")


def find_newest_checkpoint(run_directory: str) -> str:
    """Return the path of the last checkpoint that hpcnb wrote for a run, or ""."""
    checkpoints = list_checkpoints(run_directory, "dmtcp")
    checkpoints = checkpoints or list_checkpoints(run_directory, "state")
    return checkpoints[0][1] if checkpoints else ""


def has_checkpoint(run_directory: str) -> bool:
    refresh_parent(run_directory)
    refresh_parent(f"{run_directory}/{CHECKPOINT_DIRECTORY}")
    refresh_parent(marker_path := os.path.join(run_directory, EXTERNAL_CHECKPOINT_FILE))
    return os.path.exists(marker_path) or bool(find_newest_checkpoint(run_directory))


def format_backup_name(run: str, number: int) -> str:
    return f"{run}_bak{number if number > 1 else ''}"


def parse_backup_name(name: str) -> tuple[str, int]:
    """Return a backup's run and number, or ("", 0) for any other name."""
    match = re.fullmatch(r"(.+_[0-9]+)_bak([2-9]|[1-9][0-9]+)?", name)
    return (match[1], int(match[2] or 1)) if match else ("", 0)
