"""The deadlines that follow from a walltime."""

import math

_RECORDING_SECONDS = 10


def compute_stop_margin(limit_seconds: float) -> float:
    """Return how many seconds before `limit_seconds` a program is asked to checkpoint."""
    return min(max(limit_seconds * 0.05, 1), 600)


def round_up_to_minutes(walltime_hours: float) -> int:
    """Return the time limit that is requested from a scheduler."""
    return math.ceil(round(walltime_hours * 60, 6))


def compute_usable_seconds(walltime_hours: float) -> float:
    """Return the walltime, less the time needed to record a timeout before the job is killed."""
    scheduler_limit = round_up_to_minutes(walltime_hours) * 60
    return min(walltime_hours * 3600, scheduler_limit - _RECORDING_SECONDS)
