"""`max_walltime` and `max_mem_request`: a run that exceeds a limit is retried with double."""

lazy import datetime
lazy from collections.abc import Set

from hpcnb.errors import Error
lazy from hpcnb.experiment.settings import Settings
lazy from hpcnb.runs.states import RunState


def check_limit_settings(settings: Settings, explicit_keys: Set[str]) -> None:
    """A maximum from the site profile is ignored where it cannot apply."""
    for key in ("walltime", "mem_request"):
        limit, maximum = (
            getattr(settings.allocation, key),
            getattr(settings.execution, f"max_{key}"),
        )
        if maximum and f"max_{key}" in explicit_keys:
            if not limit:
                raise Error(f"max_{key} needs {key}, the request of the first attempt")
            if limit > maximum:
                raise Error(f"max_{key} is {maximum:g}, which is less than {key}, {limit:g}")


def _format_hours(hours: float) -> str:
    return str(datetime.timedelta(seconds=round(hours * 3600)))


def describe_reached_limit(settings: Settings, key: str) -> str:
    """Return a prefix for the reason of a run whose `key` could not be raised any further."""
    limit, maximum = getattr(settings.allocation, key), getattr(settings.execution, f"max_{key}")
    if not (limit and maximum):
        return ""
    return f"at max_{key} ({_format_hours(limit) if key == 'walltime' else f'{limit:g} GB'}): "


def _double_limit(limit: float | None, maximum: float | None) -> float | None:
    return min(2 * limit, maximum) if limit and maximum and limit < maximum else None


def retry_with_more_time(run: RunState, settings: Settings) -> RunState | None:
    """Return None if the walltime cannot be raised. `settings` are those of the failed turn."""
    allocation = settings.allocation
    if not (walltime := _double_limit(allocation.walltime, settings.execution.max_walltime)):
        return None
    run = run.update_recovery(raised_limits=(walltime, allocation.mem_request))
    return run.queue_next_attempt(f"reached its walltime; retrying with {_format_hours(walltime)}")


def retry_with_more_memory(
    run: RunState, settings: Settings, has_checkpoint: bool
) -> RunState | None:
    """Return None if `mem_request` cannot be raised."""
    allocation = settings.allocation
    if not (memory := _double_limit(allocation.mem_request, settings.execution.max_mem_request)):
        return None
    run = run.update_recovery(raised_limits=(allocation.walltime, memory))
    return run.queue_restart(f"out of memory; retrying with {memory:g} GB", has_checkpoint)
