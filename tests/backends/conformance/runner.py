"""Runs one conformance case in the working directory, and then cancels its jobs.

usage: python -m backends.conformance.runner MODULE CASE SITE
"""

import importlib
import os
import sys
from pathlib import Path

import hpcnb
import support
from hpcnb import backends
from hpcnb.control import observations
from hpcnb.experiment.profile import read_profile
from programs import find_engine_processes

STAGING_SITE_NAME = "condor-staging"  # a pool without a shared file system
SPECIAL_TEXT = """a b 'c' "d" $HOME $(id) $$(e) `f` 100%j, é\\λ;#"""


def wait_until(condition, timeout_seconds=100, interval=0.2):
    """Poll with defaults that suit a real scheduler."""
    return support.wait_until(condition, timeout_seconds, interval)


def wait_for_experiment(where="results"):
    return hpcnb.wait(where, timeout=150)


def assert_equal(actual, expected):
    """Cases run outside pytest, where a plain assertion does not print its operands."""
    assert actual == expected, f"\n  actual {actual!r}\nexpected {expected!r}"


class SiteClient:
    """A case's access to its scheduler. Its queries do not advance any experiment."""

    def __init__(self, name):
        self.name = name
        self.is_scheduler = name != "local"
        self.stages_files = name == STAGING_SITE_NAME
        profile = read_profile(list(backends.list_installed_backends()))
        backend_class = backends.get_backend_class(name.partition("-")[0])
        self.backend = backend_class(os.environ, profile.settings.get("scheduler_bin"))
        self._preexisting_job_ids = {job.id for job in self.backend.query([])}

    def list_jobs(self):
        """Return the unfinished jobs that this case submitted."""
        return [
            job
            for job in self.backend.query([])
            if job.state != "ended" and job.id not in self._preexisting_job_ids
        ]

    def wait_until_idle(self):
        """Wait until no job remains, and return the peak number of jobs in the queue."""
        if not self.is_scheduler:
            wait_until(lambda: not find_engine_processes())
            return 0
        job_counts = []

        def is_queue_empty():
            job_counts.append(len(self.list_jobs()))
            return job_counts[-1] == 0

        wait_until(is_queue_empty, 200, interval=0.5)
        return max(job_counts)

    def cancel_all_jobs(self):
        """Cancel this case's jobs directly in the scheduler, until none remains."""

        def cancel_and_check():
            self.backend.cancel([job.id for job in self.list_jobs()])
            return not self.list_jobs()

        wait_until(cancel_and_check)


def print_diagnostics(site):
    print(site.list_jobs())
    for log_path in Path().rglob("*.log"):
        print(log_path, log_path.read_text()[-1500:])
    if Path("results/.hpcnb").exists():
        print(hpcnb.status("results")[["state", "attempt", "segment", "reason"]].to_csv())


def run_case(module_name, case_name, site_name):
    observations.SNAPSHOT_MAX_AGE_SECONDS = 0.5
    site = SiteClient(site_name)
    try:
        getattr(importlib.import_module(module_name), case_name)(site)
    except BaseException:
        print_diagnostics(site)
        raise
    finally:
        if Path("results/.hpcnb").exists():
            hpcnb.cancel("results")
        site.cancel_all_jobs()


if __name__ == "__main__":
    run_case(*sys.argv[1:])
