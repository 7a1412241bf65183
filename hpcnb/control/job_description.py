"""The description of a job that runs hpcnb's engine."""

import math
import re
lazy from collections.abc import Mapping

from hpcnb.backends import get_backend_class
from hpcnb.backends.job import JobDependency, JobDescription
from hpcnb.control.pack_sizes import PoolScope
from hpcnb.experiment.settings import AllocationSettings, Settings
from hpcnb.ledger.paths import get_ledger_path
from hpcnb.ledger.records import PackSize, Submission
from hpcnb.runs.time_limits import round_up_to_minutes
lazy from hpcnb.control.stage_in import describe_wrapper_job

# What the interpreter may need before the engine can read the stored environment.
_STARTUP_VARIABLES = (
    "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "HOME", "HPCNB_LOG_LEVEL",
)  # fmt: skip
# No other job may be left to replace a watchdog, so if SIGKILL ends its engine, a second process
# runs the step. $0 is the interpreter, $1 the dest_dir and $2 the tag.
_WATCHDOG_SCRIPT = (
    "trap 'kill $! 2>/dev/null; wait; exit 143' TERM; "
    '"$0" -P -m hpcnb.engine "$1" "$2" & wait $!; status=$?; '
    '[ "$status" = 137 ] || exit "$status"; trap - TERM; '
    'exec "$0" -P -m hpcnb.engine.exit_handler "$1" "$2.0" advance'
)


def describe_engine_job(
    dest_dir: str,
    submission: Submission,
    label: str,
    allocation: AllocationSettings,
    python: str,
    environment: Mapping[str, str],
    delay_seconds: float = 0,
    dependency: JobDependency | None = None,
) -> JobDescription:
    backend_class, rank_count = get_backend_class(allocation.backend), allocation.ranks_per_node
    if submission.kind == "pool":
        size = PoolScope(submission, allocation).size
        rank_count = rank_count and size.core_count  # each run divides its own cores into ranks
    else:
        size = PackSize(allocation.ppn, allocation.mem_request, math.ceil(allocation.gpus))
    if allocation.nodes == 1 and "ranks_per_node" not in backend_class.supports:
        rank_count = None  # on one node, mpiexec needs only the cores
    sends_email = submission.kind == "mail" or allocation.email_when == "always"
    job_directory = get_ledger_path(dest_dir, "jobs", submission.tag)
    if submission.kind == "watchdog":
        command = ["/bin/sh", "-c", _WATCHDOG_SCRIPT, python]
    else:
        command = [python, "-P", "-m", "hpcnb.engine"]
    description = JobDescription(
        name=f"{re.sub(r'[^A-Za-z0-9_.+-]', '_', label)[:60]}.{submission.tag}",
        executable=command[0],
        arguments=(*command[1:], dest_dir, submission.tag),
        environment={name: environment[name] for name in _STARTUP_VARIABLES if name in environment},
        working_directory=job_directory,
        count=submission.count,
        walltime=allocation.walltime and round_up_to_minutes(allocation.walltime) / 60,
        mem_request=size.gigabytes,
        ppn=size.core_count,
        nodes=allocation.nodes,
        gpus=size.gpu_count,
        ranks_per_node=rank_count,
        queue=allocation.queue,
        account=allocation.account,
        features=tuple(filter(None, allocation.feature.split(","))),
        email=allocation.email if sends_email else None,
        delay=delay_seconds,
        dependency=dependency,
        directives=allocation.directives,
        exit_records="" if backend_class.remembers else job_directory,
    )
    if allocation.requires_file_staging:
        return describe_wrapper_job(description, dest_dir, submission.tag)
    return description


def build_control_job_settings(settings: Settings, run_count: int) -> AllocationSettings:
    """Return the request of a job that only calls `advance`."""
    allocation = settings.allocation
    requests_memory = allocation.mem_request or run_count > 20_000
    return AllocationSettings(
        allocation.backend,
        walltime=min(5 / 60, max(allocation.walltime or 1, 1 / 60)),
        mem_request=round(0.5 + run_count / 400_000, 1) if requests_memory else None,
        queue=settings.dispatch.watchdog_queue or allocation.queue,
        account=allocation.account,
        email=allocation.email,
        directives=allocation.directives,
        scheduler_bin=allocation.scheduler_bin,
    )
