"""Staging a job's files under plain names beside its script, for HTCondor's file transfer.

HTCondor's file lists cannot contain a comma or a quote, rename an input, or follow a symbolic link
to a directory. Therefore input K of process N is the link `in.N/K`, or `in.N/K.tar` for a
directory, and output K is transferred into `to.K`, a link to its destination directory.
"""

import os
lazy import tarfile

from hpcnb.backends.base import Rejected
from hpcnb.backends.job import INDEX_PLACEHOLDER, JobDescription


def list_output_paths(job: JobDescription) -> list[str]:
    """Return the local paths of the `<` transfers, then of stdout, then of stderr."""
    transfer_paths = [transfer.local for transfer in job.transfers("<")]
    return [*transfer_paths, job.output or f"{INDEX_PLACEHOLDER}.log", job.error]


def should_stage_executable(job: JobDescription) -> bool:
    """Return whether the executable is a file on this host, which the node may not have."""
    return os.path.isabs(job.executable) and os.path.isfile(job.executable)


def stage_job_files(job: JobDescription, job_directory: str) -> None:
    """Create the `in.N` directories and the `to.K` links in `job_directory`."""
    _stage_inputs(job, job_directory)
    _link_output_directories(job, job_directory)


def _stage_inputs(job: JobDescription, job_directory: str) -> None:
    path_templates = [transfer.local for transfer in job.transfers(">")]
    if job.input:
        path_templates.append(job.input)
    archive_paths: dict[str, str] = {}
    for process_index in range(job.count):
        input_directory = f"{job_directory}/in.{process_index}"
        os.mkdir(input_directory)
        for input_index, path_template in enumerate(path_templates):
            path = path_template.replace(INDEX_PLACEHOLDER, str(process_index))
            if not os.path.isdir(path):
                os.symlink(path, f"{input_directory}/{input_index}")
                continue
            if path not in archive_paths:
                archive_paths[path] = f"{job_directory}/{len(archive_paths)}.tar"
                _create_archive(path, archive_paths[path])
            os.symlink(archive_paths[path], f"{input_directory}/{input_index}.tar")
        if should_stage_executable(job):
            program_directory = f"{input_directory}/program"
            os.mkdir(program_directory)
            os.symlink(job.executable, f"{program_directory}/{os.path.basename(job.executable)}")


def _link_output_directories(job: JobDescription, job_directory: str) -> None:
    directories = [os.path.dirname(path) for path in list_output_paths(job)]
    if not job.file_transfer and not job.working_directory:
        directories.append(os.getcwd())  # receives every file that the job creates
    for output_index, directory in enumerate(directories):
        if INDEX_PLACEHOLDER in directory:
            raise Rejected(
                f"{directory}: without shared_files, "
                f"a directory name cannot contain {INDEX_PLACEHOLDER}"
            )
        if directory and directory != "/dev":
            os.makedirs(directory, exist_ok=True)
            os.symlink(directory, f"{job_directory}/to.{output_index}")


def _create_archive(directory: str, archive_path: str) -> None:
    with tarfile.open(archive_path, "w", dereference=True) as archive:
        for name in sorted(os.listdir(directory)):
            archive.add(f"{directory}/{name}", name)
