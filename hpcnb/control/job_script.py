"""Writing and submitting a job's script, for experiments and for single jobs."""

import os
import shutil
lazy from collections.abc import Callable

from hpcnb.backends.base import Backend, Full, Rejected
from hpcnb.backends.job import JobDescription
from hpcnb.system import files


def submit_job_script(
    backend: Backend,
    description: JobDescription,
    job_directory: str,
    mode: int = 0o777,
    prepare_submission: Callable[[], None] | None = None,
) -> list[str]:
    """Create `job_directory` with the script in it, submit that, and return each element's id.

    After `Rejected` or `Full` the directory is removed, so that a job that was accepted all the
    same finds nothing to run. After `Unreachable` the job may exist, and its name identifies it.
    """
    script_path, script = f"{job_directory}/job.sh", backend.script(description)
    os.makedirs(job_directory, mode)
    try:
        files.write_atomically(script_path, os.fsencode(script), mode)
        if prepare_submission:
            prepare_submission()
        return backend.submit(description, script_path)
    except Rejected, Full:
        shutil.rmtree(job_directory, ignore_errors=True)
        raise
