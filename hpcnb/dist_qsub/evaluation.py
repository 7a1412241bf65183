"""Determining the status of runs that no ledger describes."""

import os
import re
import time
from collections.abc import Iterable, Sequence

lazy import psutil

from hpcnb.backends import load_backend
from hpcnb.backends.base import Unreachable
from hpcnb.errors import Error
from hpcnb.experiment import avida
from hpcnb.experiment.definitions import RunDefinition
from hpcnb.experiment.settings import AllocationSettings
from hpcnb.runs.completion import CompletionTest, Verdict, read_log_end
from hpcnb.runs.layout import LOG_FILE
from hpcnb.runs.states import FAILED, NEW, RUNNING
from hpcnb.system.log import log_os_errors

DEFAULT_UPDATES = 100_000
INCOMPLETE_STATUSES = (FAILED, NEW)
_RECENT_LOG_SECONDS = 3600
_LOG_GROWTH_SECONDS = 1.5


def get_default_test(run_directories: Iterable[str]) -> CompletionTest:
    """Return dist_qsub's own test if these are Avida's directories, and else an empty test."""
    is_avida = any(avida.parse_last_progress(read_log_end(path)) for path in run_directories)
    return CompletionTest(updates=DEFAULT_UPDATES if is_avida else None)


def evaluate_foreign_runs(
    dest_dir: str,
    runs: Sequence[RunDefinition],
    test: CompletionTest,
    allocation: AllocationSettings,
) -> dict[str, Verdict]:
    """Return `new`, `running`, `done`, `extinct` or `failed` for each run, with the reason."""
    directories = {run.run: path for run in runs if os.path.isdir(path := f"{dest_dir}/{run.run}")}
    if directories and not (test := test or get_default_test(directories.values())):
        raise Error(
            f"{next(iter(directories.values()))} was not made by hpcnb, and nothing shows whether "
            "it finished; give a completion test: updates, generations, expect_file or expect_log"
        )
    verdicts: dict[str, Verdict] = dict.fromkeys((run.run for run in runs), (NEW, ""))
    for run in runs:
        if run.run in directories:
            verdicts[run.run] = test.evaluate_run(directories[run.run], run)
    if incomplete_runs := [run for run in runs if verdicts[run.run][0] in INCOMPLETE_STATUSES]:
        for run_id in _find_running_runs(dest_dir, incomplete_runs, allocation):
            verdicts[run_id] = RUNNING, "it is still running, outside hpcnb"
    return verdicts


def _read_recent_log_sizes(dest_dir: str, runs: Sequence[RunDefinition]) -> dict[str, int]:
    sizes = {}
    for run in runs:
        path = f"{dest_dir}/{run.run}/{LOG_FILE}"
        with log_os_errors(f"stat {path}", FileNotFoundError):
            metadata = os.stat(path)
            if time.time() - metadata.st_mtime < _RECENT_LOG_SECONDS:
                sizes[run.run] = metadata.st_size
    return sizes


def _find_running_runs(
    dest_dir: str, runs: Sequence[RunDefinition], allocation: AllocationSettings
) -> list[str]:
    """Return those with a job of their name, a process in their directory, or a growing log."""
    initial_sizes, start_time = _read_recent_log_sizes(dest_dir, runs), time.monotonic()
    backend = load_backend(allocation.backend, os.environ, allocation.scheduler_bin)
    try:
        job_names = {status.name for status in backend.query([]) if status.state != "ended"}
    except Unreachable as error:
        raise Error(f"cannot determine which runs are still running: {error}") from None
    job_names |= {re.sub(r"-[0-9]+$", "", name) for name in job_names}  # TORQUE appends the index
    own_pids = {os.getpid(), *(process.pid for process in psutil.Process().parents())}
    working_directories = {
        process.info["cwd"]
        for process in psutil.process_iter(["cwd"])
        if process.pid not in own_pids
    }
    if initial_sizes:
        time.sleep(max(_LOG_GROWTH_SECONDS - (time.monotonic() - start_time), 0))
    final_sizes = _read_recent_log_sizes(dest_dir, runs)
    return [
        run.run
        for run in runs
        if run.name in job_names
        or f"{dest_dir}/{run.run}" in working_directories
        or initial_sizes.get(run.run) != final_sizes.get(run.run)
    ]
