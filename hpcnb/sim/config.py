"""The scheduler's settings, and their validation."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple
lazy import difflib

from hpcnb.sim.columns import MAX_NUMBER
from hpcnb.sim.errors import SimulationError


class NumberRange(NamedTuple):
    minimum: float
    maximum: float = math.inf
    is_integer: bool = False


SETTING_RANGES = {
    "cycle_step_ms": NumberRange(1, MAX_NUMBER, is_integer=True),
    "time_ms_between_rebalancing": NumberRange(0, MAX_NUMBER, is_integer=True),
    "safe_dru_threshold": NumberRange(0),
    "min_dru_diff": NumberRange(0),
    "max_preemption": NumberRange(0, MAX_NUMBER, is_integer=True),
    "max_jobs_considered": NumberRange(1, MAX_NUMBER, is_integer=True),
    "scaleback": NumberRange(0, 1),
    "good_enough_fitness": NumberRange(0),
    "mea_culpa_failure_limit": NumberRange(-1, MAX_NUMBER, is_integer=True),
    "max_cpus": NumberRange(0),
    "max_memory_gb": NumberRange(0),
    "timeout_hours": NumberRange(0),
}
SHARE_RANGE = NumberRange(0.001)


@dataclasses.dataclass(frozen=True)
class Config:
    """The scheduler's settings. The defaults are Cook's, except that no task constraint applies.

    cycle_step_ms: the interval between scheduling cycles; None schedules on every event.
    shares: each user's weight, as {"ann": {"cpus": 8, "mem": 8000}}. A missing value defaults to
        that of the user named "default", and otherwise is unlimited.
    time_ms_between_rebalancing: the interval at which the rebalancer runs.
    safe_dru_threshold, min_dru_diff: a task can be preempted only if its dominant resource usage
        (DRU) reaches the first, and exceeds the waiting job's by more than the second.
    max_preemption: how many waiting jobs the rebalancer considers; 0 disables it.
    max_jobs_considered, scaleback, good_enough_fitness: limits on the search during matching.
    mea_culpa_failure_limit: how many preemptions do not count as attempts; -1 for no limit.
    max_cpus, max_memory_gb, timeout_hours: limits on a task's size and run time.
    """

    cycle_step_ms: int | None = None
    shares: Mapping[str, Mapping[str, float]] = dataclasses.field(
        default_factory=lambda: {"default": {"cpus": 4.0, "mem": 4000.0}}
    )
    time_ms_between_rebalancing: int = 1_800_000
    safe_dru_threshold: float = 1.0
    min_dru_diff: float = 0.5
    max_preemption: int = 100
    max_jobs_considered: int = 2000
    scaleback: float = 0.95
    good_enough_fitness: float = 1.0
    mea_culpa_failure_limit: int = 5
    max_cpus: float = math.inf
    max_memory_gb: float = math.inf
    timeout_hours: float = math.inf

    def __post_init__(self) -> None:
        for name, valid_range in SETTING_RANGES.items():
            if name != "cycle_step_ms" or self.cycle_step_ms is not None:
                value = _validate_number(name, getattr(self, name), valid_range)
                object.__setattr__(self, name, value)
        shares = {
            str(user): _validate_share(user, share)
            for user, share in require_mapping("shares", self.shares).items()
        }
        object.__setattr__(self, "shares", shares)

    def replace_settings(self, **overrides: Any) -> Config:
        """Return a copy in which the settings named in `overrides` are replaced."""
        _reject_unknown_names(overrides, [*SETTING_RANGES, "shares"], "setting")
        return dataclasses.replace(self, **overrides)

    def get_share(self, user: str, resource: str) -> float:
        """Return the share of `user` for `resource`, which is "cpus" or "mem"."""
        default_share = self.shares.get("default", {}).get(resource, math.inf)
        return self.shares.get(user, {}).get(resource, default_share)


def require_mapping(name: str, value: Any) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise SimulationError(f"{name} must be a map, not {value!r:.60}")
    return value


def _validate_share(user: str, share: Any) -> dict[str, float]:
    share = require_mapping(f"the share of {user}", share)
    _reject_unknown_names(share, ("cpus", "mem", "gpus"), "share")
    return {
        resource: _validate_number(f"the {resource} share of {user}", share[resource], SHARE_RANGE)
        for resource in ("cpus", "mem")
        if resource in share
    }


def _validate_number(name: str, value: Any, valid_range: NumberRange) -> float:
    minimum, maximum, is_integer = valid_range
    is_real = isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool)
    if not is_real or not minimum <= value <= maximum or (is_integer and value % 1):
        type_name = "an integer" if is_integer else "a number"
        upper_bound = "up" if maximum >= MAX_NUMBER else f"to {maximum:g}"
        raise SimulationError(
            f"{name} must be {type_name} from {minimum:g} {upper_bound}, not {value!r:.60}"
        )
    if is_integer:
        return int(value)
    # The cap keeps a very large int or Decimal from overflowing the conversion.
    return float(min(value, 1e300) if value < math.inf else value)


def _reject_unknown_names(names: Iterable[str], valid_names: Sequence[str], category: str) -> None:
    for name in names:
        if name not in valid_names:
            if matches := difflib.get_close_matches(str(name), valid_names, 1):
                hint = f"did you mean {matches[0]}?"
            else:
                hint = "the valid names are " + ", ".join(valid_names)
            raise SimulationError(f"no {category} is named {name}; {hint}")
