"""Resolving and checking the paths in a single job's description."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from hpcnb.backends.job import INDEX_PLACEHOLDER, JobDescription
from hpcnb.errors import Error


def _make_absolute(path: str, directory: str = "") -> str:
    return path and os.path.abspath(os.path.join(directory, os.path.expanduser(path)))


def resolve_paths(job: JobDescription, tag: str) -> JobDescription:
    """Return a description that no longer depends on the caller's working directory."""
    directory, executable = job.working_directory, job.executable
    if job.shared_files:
        directory = _make_absolute(directory or ("" if job.file_transfer else "."))
        if directory and not os.path.isdir(directory):
            raise Error(f"working_directory {directory} is not a directory")
    base = directory if job.shared_files else ""
    transferred_names = [transfer.remote.split("/")[0] for transfer in job.transfers(">")]
    if "/" in executable and os.path.normpath(executable).split("/")[0] not in transferred_names:
        if job.shared_files or not directory or executable.startswith("~"):
            executable = _make_absolute(executable, base)
    default_output = (
        f"{job.name}.{tag}.{INDEX_PLACEHOLDER}.log" if job.count > 1 else f"{job.name}.{tag}.log"
    )
    job = replace(
        job,
        name=f"{job.name[:80]}.{tag}",
        executable=executable,
        working_directory=directory,
        input=_make_absolute(job.input, base),
        output=_make_absolute(job.output or default_output, base),
        error=_make_absolute(job.error, base),
        file_transfer=tuple(
            replace(transfer, local=_make_absolute(transfer.local))
            for transfer in job.file_transfer
        ),
    )
    _check_paths(job)
    return job


def _expand_index(pattern: str, count: int) -> Iterator[str]:
    if pattern:
        for index in range(count if INDEX_PLACEHOLDER in pattern else 1):
            yield pattern.replace(INDEX_PLACEHOLDER, str(index))


def _check_paths(job: JobDescription) -> None:
    inputs = [("input", job.input)]
    inputs += (("file_transfer", transfer.local) for transfer in job.transfers(">"))
    for field, pattern in inputs:
        for path in _expand_index(pattern, job.count):
            if not os.path.exists(path):
                raise Error(f"{field}: there is no {path}")
    for field, pattern in (("output", job.output), ("error", job.error)):
        for directory in _expand_index(os.path.dirname(pattern), job.count):
            if not os.path.isdir(directory):
                raise Error(f"{field}: there is no directory {directory}")
    if job.input and job.input in (job.output, job.error) and job.input != os.devnull:
        raise Error(f"{job.input} is the input, and would be emptied for the output")
