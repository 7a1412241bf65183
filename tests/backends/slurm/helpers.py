"""Helpers that observe Slurm without advancing an experiment."""

import contextlib
from pathlib import Path

import psutil
import pytest

from support import wait_until

uses_accounting = pytest.mark.xdist_group("accounting")
# A condition for a wrapper of sbatch.
IS_FIRST_ARRAY = '! grep -q name=hpcnb-watchdog "${@: -1}" && mkdir once 2>/dev/null'


def wait_for_empty_queue(cluster, timeout_seconds=200):
    wait_until(lambda: not cluster.list_jobs(), timeout_seconds, interval=0.3)


def wait_for_started_runs(run_count, dest_dir="results"):
    wait_until(lambda: len(list(Path(dest_dir).glob("*/run.log"))) >= run_count)


def wait_for_dependent_watchdog(cluster):
    """Return the id of the watchdog, once it depends on an array."""

    def find_dependent_jobs():
        return [line.split()[0] for line in cluster.list_jobs("%i %E") if "afterany" in line]

    return wait_until(find_dependent_jobs, interval=0.2)[0]


def is_watchdog(engine):
    with contextlib.suppress(psutil.NoSuchProcess):
        return engine.environ().get("SLURM_JOB_NAME", "").startswith("hpcnb-watchdog")
    return False


def kill_engines(engines):
    for engine in engines:
        with contextlib.suppress(psutil.NoSuchProcess):
            engine.kill()
