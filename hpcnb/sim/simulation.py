"""The entry points that run one simulation, or one for each combination of settings."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd

from hpcnb.sim.backfill import BatchScheduler
from hpcnb.sim.cook_config import ConfigSource, load_config
from hpcnb.sim.custom_policy import CustomScheduler
from hpcnb.sim.engine import Engine, Scheduler
from hpcnb.sim.errors import SimulationError
from hpcnb.sim.fairshare import FairShareScheduler
from hpcnb.sim.host_table import load_hosts
from hpcnb.sim.output import build_result
from hpcnb.sim.readers import load_trace
from hpcnb.sim.result import Result
lazy from hpcnb.system.files import PathArgument

POLICIES: dict[str, Callable[[Engine], Scheduler]] = {
    "fairshare": FairShareScheduler,
    "fifo": partial(BatchScheduler, backfill=False),
    "easy": partial(BatchScheduler, backfill=True),
    "easy-sjbf": partial(BatchScheduler, backfill=True, shortest_first=True),
}
NON_CONFIG_AXES = ("trace", "hosts", "policy", "drain")


def simulate(
    trace: pd.DataFrame | PathArgument,
    hosts: pd.DataFrame | PathArgument,
    config: ConfigSource = None,
    policy: Any = "fairshare",
    drain: bool = True,
    **settings: Any,
) -> Result:
    """Replay a trace of jobs on a set of hosts. The result is deterministic.

    trace: a frame with job_id, user, submit_time_ms, run_time_ms and cpus, or a trace file.
    hosts: a frame from `sim.hosts` or `sim.read_hosts`, or a host file.
    config: a `sim.Config`, a dict of its fields, or an EDN file.
    policy: "fairshare" (Cook's), "fifo", "easy", "easy-sjbf" (shortest job backfilled first),
        or a user-defined policy: see `sim.Cluster`.
    drain: run until the queue is empty. False stops just after the last submission, as Cook does.
    settings: overrides of `config`, such as `cycle_step_ms=30_000`. Without a cycle step, the
        policy schedules on every event.
    """
    engine = Engine(
        load_trace(trace), load_hosts(hosts), load_config(config).replace_settings(**settings)
    )
    engine.run_simulation(create_scheduler(policy, engine), drain)
    return build_result(engine, policy, drain)


def create_scheduler(policy: Any, engine: Engine) -> Scheduler:
    """Return the scheduler for a policy's name, function, class or instance."""
    if isinstance(policy, str) and policy.lower() in POLICIES:
        return POLICIES[policy.lower()](engine)
    if isinstance(policy, type):
        policy = policy()
    if not callable(policy_function := getattr(policy, "schedule", policy)):
        raise SimulationError(
            f"policy must be one of {', '.join(POLICIES)}, or a function of the cluster, "
            f"or an object with such a schedule method, not {policy!r:.60}"
        )
    return CustomScheduler(engine, policy_function)


def iter_combinations(axes: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield the labels and the values of each combination of `axes`, both keyed by axis name."""
    labelled_axes = [_label_axis_values(name, axis) for name, axis in axes.items()]
    for combination in itertools.product(*labelled_axes):
        labels = {name: label for name, (label, _) in zip(axes, combination, strict=True)}
        values = {name: value for name, (_, value) in zip(axes, combination, strict=True)}
        yield labels, values


def _label_axis_values(name: str, axis: Any) -> list[tuple[Any, Any]]:
    """Return (label, value) pairs. A frame's label is its index, and a function's is its name."""
    if isinstance(axis, Mapping):
        return list(axis.items())
    is_scalar = isinstance(axis, str | pd.DataFrame) or not isinstance(axis, Iterable)
    pairs = [
        (index if isinstance(value, pd.DataFrame) else getattr(value, "__name__", value), value)
        for index, value in enumerate([axis] if is_scalar else axis)
    ]
    if not pairs:
        raise SimulationError(f"{name} has no values")
    return pairs


def sweep(trace: Any, hosts: Any, config: ConfigSource = None, **axes: Any) -> pd.DataFrame:
    """Simulate every combination of `axes`. Return one row each, with its values and score card.

    An axis is `policy`, `drain` or any field of `sim.Config`, with a list of values or a dict
    from labels to values. `trace` and `hosts` become axes when they are such dicts:

        sim.sweep(trace, {n: sim.hosts(n, 16) for n in (4, 8)}, policy=["fifo", "easy"])
    """
    constants: dict[str, Any] = {"config": load_config(config)}
    for name, source, load_input in (("hosts", hosts, load_hosts), ("trace", trace, load_trace)):
        if isinstance(source, Mapping):
            axes = {name: {label: load_input(value) for label, value in source.items()}, **axes}
        else:
            constants[name] = load_input(source)
    combinations = list(iter_combinations(axes))
    # Validate all combinations first, so that an invalid one does not waste earlier simulations.
    for _, values in combinations:
        settings = {name: value for name, value in values.items() if name not in NON_CONFIG_AXES}
        constants["config"].replace_settings(**settings)
    rows = [
        labels | simulate(**constants, **values).scorecard().to_dict()
        for labels, values in combinations
    ]
    return pd.DataFrame(rows)
