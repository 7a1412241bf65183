"""Detecting a preemption that signals a run's job steps, but not its engine."""

import re
import signal

from hpcnb.engine.allocation import Allocation
from hpcnb.runs.environment import add_allocation_variables, read_control_environment
lazy from hpcnb.backends import load_backend

_LAUNCHER_PATTERN = r"\b(srun|mpirun|mpiexec)\b"
KILLED_STATUSES = (128 + signal.SIGTERM, 128 + signal.SIGKILL)


def detect_preemption(allocation: Allocation, exit_status: int, command: str) -> None:
    """Treat the engine as interrupted if the run that has just exited was preempted.

    That costs a query, which most runs do not need. A step may exit with any status after
    SIGTERM, including 0, and a script may hide the launcher that started it.
    """
    if allocation.is_interrupted or not allocation.strategy.uses_compute_nodes:
        return
    settings = allocation.settings
    is_suspect_status = exit_status in KILLED_STATUSES or (exit_status and not settings.pack)
    if is_suspect_status or re.search(_LAUNCHER_PATTERN, command):
        stored_environment = read_control_environment(
            allocation.dest_dir, allocation.manifest.environment
        )
        environment = add_allocation_variables(stored_environment)
        backend = load_backend(settings.backend, environment, settings.scheduler_bin)
        if backend.is_preempted(allocation.job_id):
            allocation.is_interrupted = True
