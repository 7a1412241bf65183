"""`hpcnb doctor`: check a site with one minimal job."""

import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from hpcnb.api import transport
from hpcnb.api.monitoring import wait
from hpcnb.api.run_control import cancel
from hpcnb.api.submission import submit
from hpcnb.backends import load_backend
from hpcnb.engine import site_probe
from hpcnb.engine.site_probe import Finding
from hpcnb.errors import Error
from hpcnb.experiment.profile import get_profile_path
from hpcnb.experiment.sweep import sweep
from hpcnb.ledger.paths import LEDGER_DIRECTORY
from hpcnb.ledger.store import open_ledger
from hpcnb.runs.states import DONE
from hpcnb.service import requests
from hpcnb.system import files
from hpcnb.system.polling import wait_until

_EXIT_TIMEOUT_SECONDS = 60
_MAX_LOG_LENGTH = 500


def check_site(directory: str, timeout: float, **settings: Any) -> pd.DataFrame:
    """Check this machine and a compute node. `directory` should be where results will go.

    Each row has a `result` (ok, note or FAIL), the `check`, and what was `found`.
    """
    profile_path = get_profile_path()
    findings = [
        ("ok", "profile", f"{profile_path}{'' if profile_path.exists() else ' (none yet)'}")
    ]
    temporary_directory = ""
    try:
        temporary_directory = tempfile.mkdtemp(prefix="hpcnb-doctor-", dir=directory)
        for finding in _run_probe_job(os.path.realpath(temporary_directory), timeout, settings):
            findings.append(finding)
    except (Error, OSError) as error:
        findings.append(("FAIL", "submitting", str(error)))
    finally:
        if temporary_directory:
            findings += _remove_probe_directory(os.path.realpath(temporary_directory))
    return pd.DataFrame(findings, columns=["result", "check", "found"])


def _remove_probe_directory(directory: str) -> list[Finding]:
    findings: list[Finding] = []
    try:
        _end_probe_jobs(f"{directory}/results")
    except (Error, OSError) as error:
        findings.append(("note", "cleanup", f"a job may still be in the queue: {error}"))
    shutil.rmtree(directory, ignore_errors=True)
    if os.path.exists(directory):
        findings.append(("note", "cleanup", f"could not remove {directory}"))
    return findings


def _end_probe_jobs(dest_dir: str) -> None:
    """The exiting job and the watchdog still write to `dest_dir` after the run has ended."""
    if not (ledger := open_ledger(dest_dir)).is_created() or not ledger.refresh_state().runs:
        return
    cancel(dest_dir)
    allocation = ledger.state.get_settings(0).allocation
    backend = load_backend(allocation.backend, os.environ, allocation.scheduler_bin)

    def cancel_remaining_jobs() -> bool:
        job_ids = list(ledger.refresh_state().job_ids.values())
        statuses = backend.query(job_ids) if job_ids else []
        live_ids = [job.id for job in statuses if job.id in job_ids and job.state != "ended"]
        if live_ids:
            backend.cancel(live_ids)
        return not live_ids

    if not wait_until(cancel_remaining_jobs, _EXIT_TIMEOUT_SECONDS, interval_seconds=1):
        raise Error(f"it did not end within {_EXIT_TIMEOUT_SECONDS} s of its cancellation")


def _read_log_excerpts(dest_dir: str) -> list[str]:
    """Return the end of the run's log and of its jobs' logs, which are about to be deleted."""
    texts = (path.read_text(errors="replace") for path in sorted(Path(dest_dir).rglob("*.log")))
    return [" ".join(text.split())[-_MAX_LOG_LENGTH:] for text in texts if text.strip()]


def _run_probe_job(directory: str, timeout: float, settings: dict[str, Any]) -> Iterator[Finding]:
    dest_dir, config_dir = f"{directory}/results", f"{directory}/config"
    os.mkdir(config_dir)
    probe = f"{shlex.quote(sys.executable)} -P -m {site_probe.__name__}"
    # With no shared file system, the only check is that a run's files are sent and returned.
    command = f'if [ -d "$HPCNB_DEST_DIR/{LEDGER_DIRECTORY}" ]; then {probe}; fi'
    job = sweep("doctor", command, 1, dest_dir=dest_dir, config_dir=config_dir)
    start_time = time.monotonic()
    settings.setdefault("walltime", 2 / 60)
    submit(job, quiet=True, **settings)
    reply = transport.send_request(requests.DescribeSite(dest_dir))
    site = f" ({reply.site.name}, arrays of up to {reply.site.largest_array:,})"
    yield "ok", "backend", reply.backend + (site if reply.site.name else "")
    run = wait(job, timeout).iloc[0]
    if run["state"] != DONE:
        yield "FAIL", "a job", f"{run['state']}: {run['reason']}"
        yield from (("note", "its log", excerpt) for excerpt in _read_log_excerpts(dest_dir))
        return
    elapsed = time.monotonic() - start_time
    yield "ok", "a job", f"ran on {run['host']}, and was seen to end after {elapsed:.0f} s"
    if reply.requires_file_staging:
        yield "note", "files", "the nodes share none, so each run's directory is transferred"
        return
    findings_path = f"{run['path']}/{site_probe.FINDINGS_FILE}"
    yield from msgspec.json.decode(files.read_bytes(findings_path), type=list[Finding])
