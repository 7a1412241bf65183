"""The file names of a recording, which are those of logger-rs."""

import os
import re
from pathlib import Path

from hpcnb.recorder.records import JobIdentity

DEFAULT_TEMPLATE = "psutil_{jobid}_{host}.log"
SUMMARY_SUFFIX = ".summary.json"


def sanitize_name(value: str) -> str:
    """Return `value` as it appears in a file name."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", value) or "unknown"


def shorten_hostname(hostname: str) -> str:
    """Return `hostname` without its domain."""
    return hostname.strip().partition(".")[0]


def expand_template(template: str, hostname: str, job: JobIdentity) -> str:
    """Substitute `{host}`, `{jobid}` and `{user}` in `template`."""
    values = {"host": shorten_hostname(hostname), "jobid": job.job_id, "user": job.user_id}
    return re.sub(r"\{(host|jobid|user)\}", lambda match: sanitize_name(values[match[1]]), template)


def resolve_output_template(output: str | None, default_directory: str) -> str:
    """Return the absolute path template of the streams. `output` is a directory or a file name."""
    path = os.path.expanduser(output or os.path.join(default_directory, ""))
    name = os.path.basename(path)
    is_file_name = bool(os.path.splitext(name)[1]) or "{host}" in name
    if os.path.isdir(path) or not is_file_name:
        path = os.path.join(path, DEFAULT_TEMPLATE)
    return os.path.abspath(path)


def get_manifest_path(directory: Path, job_id: str) -> Path:
    """Return the path of the job's manifest."""
    return directory / f"psutil_{sanitize_name(job_id)}.manifest.json"


def get_merged_summary_path(directory: Path, job_id: str) -> Path:
    """Return the path of the job's merged summary."""
    return directory / f"psutil_{sanitize_name(job_id)}{SUMMARY_SUFFIX}"


def get_exit_status_path(directory: Path, job_id: str) -> Path:
    """Return the path of the file whose creation stops the job's loggers."""
    return directory / f".logger-rs-exit_{sanitize_name(job_id)}"
