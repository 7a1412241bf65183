"""The program of `hpcnb doctor`'s job, which checks a compute node."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator

from hpcnb.backends import load_backend
from hpcnb.backends.job import JobDescription
from hpcnb.control.job_description import build_control_job_settings
from hpcnb.control.job_script import submit_job_script
from hpcnb.control.strategies import get_strategy
from hpcnb.errors import Error
from hpcnb.experiment.settings import Settings
from hpcnb.ledger.store import open_ledger
from hpcnb.system import files

type Finding = tuple[str, str, str]  # ok, note or FAIL; the check; its result

FINDINGS_FILE = "findings.json"
_MAX_CLOCK_SKEW_SECONDS = 5


def check_node() -> Iterator[Finding]:
    ledger = open_ledger(os.environ["HPCNB_DEST_DIR"])
    settings = ledger.refresh_state().get_settings(0)
    yield "ok", "files and Python", f"the node sees dest_dir and runs {sys.executable}"
    skew = abs(files.read_server_time(ledger.root) - time.time())
    level = "ok" if skew < _MAX_CLOCK_SKEW_SECONDS else "note"
    yield level, "clocks", f"the node and the file server differ by {skew:.1f} s"
    if dmtcp_path := shutil.which("dmtcp_launch"):
        yield "ok", "DMTCP", dmtcp_path
    else:
        yield "note", "DMTCP", "not on PATH, so checkpoints are cooperative only"
    yield from _check_submission(settings)


def _check_submission(settings: Settings) -> Iterator[Finding]:
    allocation = build_control_job_settings(settings, run_count=1)
    backend = load_backend(allocation.backend, os.environ, allocation.scheduler_bin)
    if backend.has_submit_host_jobs or not get_strategy(allocation.backend).uses_compute_nodes:
        return
    description = JobDescription(
        name="hpcnb-doctor",
        executable="true",
        working_directory=os.getcwd(),
        walltime=allocation.walltime,
        queue=allocation.queue,
        account=allocation.account,
        directives=allocation.directives,
        delay=120,
    )
    try:
        backend.cancel(submit_job_script(backend, description, os.path.abspath("probe-job")))
        yield "ok", "submitting from a node", "works, so experiments carry on by themselves"
    except Error as error:
        yield "note", "submitting from a node", f"refused ({error}); run `hpcnb advance` from cron"


if __name__ == "__main__":
    files.write_atomically(FINDINGS_FILE, json.dumps(list(check_node())).encode())
