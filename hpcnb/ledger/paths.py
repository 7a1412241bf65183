"""The paths of a ledger's files."""

import os

LEDGER_DIRECTORY = ".hpcnb"
RETURNS_DIRECTORY = "returns"  # archives from nodes that have no shared file system


def get_ledger_path(dest_dir: str, *parts: str) -> str:
    return os.path.join(dest_dir, LEDGER_DIRECTORY, *parts)


def get_job_tag(job: str) -> str:
    """Return the submission's tag from a job name, TAG.INDEX."""
    return job.partition(".")[0]


def get_job_file_path(dest_dir: str, job: str, extension: str) -> str:
    """Return `jobs/TAG/INDEX.EXTENSION`, a file that belongs to one array element."""
    tag, _, index = job.partition(".")
    return get_ledger_path(dest_dir, "jobs", tag, f"{index}.{extension}")


def get_module_snapshot_path(dest_dir: str, module_path: str, version: str) -> str:
    return get_ledger_path(dest_dir, "modules", version, os.path.basename(module_path))


def get_manifest_path(dest_dir: str, tag: str) -> str:
    return get_ledger_path(dest_dir, "jobs", tag, "work")
