"""The `advance` of a job whose runs have ended, where one is needed."""

import os
lazy import subprocess

from hpcnb.engine.allocation import Allocation
from hpcnb.ledger.idle_marker import read_idle_time
from hpcnb.ledger.paths import get_job_file_path
from hpcnb.system import files
from hpcnb.system.client_cache import refresh_directory
lazy from hpcnb.control.advance import advance_from_job

# Steps must stay frequent enough to find out why another job died, before the scheduler forgets.
_STEPS_PER_WATCHDOG_PERIOD = 4


def _has_later_sibling(allocation: Allocation) -> bool:
    """Return whether another element of the array is yet to start, or to end."""
    submission = allocation.manifest.submission
    if (last_job := f"{submission.tag}.{submission.count - 1}") != allocation.job:
        refresh_directory(allocation.claims.directory)
        if not os.path.exists(f"{allocation.claims.directory}/{last_job}"):
            return True
    log_directory = os.path.dirname(get_job_file_path(allocation.dest_dir, allocation.job, "log"))
    with os.scandir(log_directory) as entries:
        for entry in entries:
            if entry.name.endswith(".log") and _is_empty(entry.path):
                return True
    return False


def _is_empty(path: str) -> bool:
    try:
        return not os.path.getsize(path)
    except FileNotFoundError:
        return False


def remove_empty_log(dest_dir: str, job: str) -> None:
    """An empty log therefore belongs to a job that is still running, or that was killed."""
    if _is_empty(path := get_job_file_path(dest_dir, job, "log")):
        # NFS would rename a file that is still open, and delete it later.
        with open(os.devnull, "wb") as null_file:
            for descriptor in (1, 2):
                os.dup2(null_file.fileno(), descriptor)
        files.remove_if_exists(path)


def may_skip_step(allocation: Allocation) -> bool:
    """For an array element whose run is done. If its sibling is killed, the watchdog starts."""
    period = allocation.manifest.stored_settings.watchdog_seconds
    idle_seconds = allocation.journal.read_write_time() - read_idle_time(allocation.dest_dir)
    if idle_seconds >= period / _STEPS_PER_WATCHDOG_PERIOD:
        return False
    remove_empty_log(allocation.dest_dir, allocation.job)  # or two last jobs could each skip
    return _has_later_sibling(allocation)


def run_exit_step(allocation: Allocation) -> None:
    if allocation.manifest.is_large:  # if it exceeds the job's memory, the watchdog repeats it
        subprocess.run(allocation.build_handler_command("advance"))
    else:
        arguments = allocation.dest_dir, allocation.job, allocation.manifest
        files.retry_transient_errors(advance_from_job, *arguments)
