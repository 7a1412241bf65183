"""Conversion of Cook's EDN configuration, and of the other accepted forms, to a `Config`."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any
lazy import difflib

lazy import edn_format

from hpcnb.sim.config import SETTING_RANGES, Config, require_mapping
from hpcnb.sim.errors import SimulationError
from hpcnb.sim.input_files import is_path, open_input_text
lazy from hpcnb.system.files import PathArgument

type ConfigSource = Config | Mapping[str, Any] | PathArgument | None

# Each of Cook's keys maps to a field of `Config`, to nested keys, or to None if it is ignored.
FENZO_KEYS = {
    "fenzo-max-jobs-considered": "max_jobs_considered",
    "fenzo-scaleback": "scaleback",
    "good-enough-fitness": "good_enough_fitness",
    # With one job considered, a cycle starts the head or nothing, and either resets the limit.
    "fenzo-floor-iterations-before-reset": None,
    "fenzo-floor-iterations-before-warn": None,
    "fenzo-fitness-calculator": None,
}
COOK_KEYS = {
    "cycle-step-ms": "cycle_step_ms",
    "shares": "shares",
    "time-ms-between-rebalancing": "time_ms_between_rebalancing",
    "scheduler-config": {
        "rebalancer-config": {
            "safe-dru-threshold": "safe_dru_threshold",
            "min-dru-diff": "min_dru_diff",
            "max-preemption": "max_preemption",
            **dict.fromkeys(("interval-seconds", "dru-scale", "pool-regex")),
        },
        "fenzo-config": FENZO_KEYS,
        "task-constraints": {
            "cpus": "max_cpus",
            "memory-gb": "max_memory_gb",
            "timeout-hours": "timeout_hours",
            **dict.fromkeys(("timeout-interval-minutes", "retry-limit")),
        },
        "mea-culpa-failure-limit": "mea_culpa_failure_limit",
        "offer-incubate-time-ms": None,
    },
    **dict.fromkeys(("time-ms-between-optimizer-calls", "time-ms-between-incremental-output")),
    **dict.fromkeys(("datomic-url", "settings")),
}


def read_config(path: PathArgument) -> Config:
    """Read Cook's EDN configuration as a `Config`. An unknown key causes a warning."""
    with open_input_text(path) as text:
        values = _parse_edn(text)
        if len(values) != 1:
            raise SimulationError(f"must contain one EDN map, not {len(values)} values")
        return _convert_cook_config(values[0])


def load_config(source: ConfigSource) -> Config:
    """Return a `Config` from an instance, a mapping of its fields or Cook's keys, or a path."""
    if isinstance(source, Config):
        return source
    if is_path(source):
        return read_config(source)
    settings = require_mapping("config", {} if source is None else source)
    if any("-" in str(key) for key in settings) or isinstance(settings.get("shares"), list):
        overrides = {key: value for key, value in settings.items() if key in SETTING_RANGES}
        cook_settings = {key: value for key, value in settings.items() if key not in overrides}
        return _convert_cook_config(cook_settings).replace_settings(**overrides)
    return Config().replace_settings(**settings)


def _parse_edn(text: str) -> Any:
    try:
        return _convert_edn_value(edn_format.loads_all(text, write_ply_tables=False))
    except (ValueError, ArithmeticError, TypeError, RuntimeError) as error:
        # edn_format reports an unexpected token and its offset only as the token's repr.
        if match := re.fullmatch(r"LexToken\(\w+,(.*),\d+,(\d+)\)", str(error)):
            line_number = text.count("\n", 0, int(match.group(2))) + 1
            cause = f"line {line_number}: unexpected {match.group(1)}"
        else:
            cause = f"{error!s:.200}"
        raise SimulationError(f"not EDN: {cause}") from None


def _convert_edn_value(value: Any) -> Any:
    """Convert EDN collections to lists and to dicts with string keys, recursively."""
    if isinstance(value, Mapping):
        return {
            str(key).lstrip(":").lower(): _convert_edn_value(item) for key, item in value.items()
        }
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_convert_edn_value(item) for item in value]
    return value


def _convert_cook_config(cook_config: Any) -> Config:
    settings = _collect_settings(cook_config, COOK_KEYS, "the configuration")
    cook_settings = require_mapping("settings", cook_config.get("settings", {}))
    pools = require_mapping("pools", cook_settings.get("pools", {}))
    if schedulers := _require_mapping_list("schedulers", pools.get("schedulers", [])):
        scheduler_config = schedulers[0].get("scheduler-config", {})
        settings |= _collect_settings(scheduler_config, FENZO_KEYS, "scheduler-config")
    if "shares" in settings:
        entries = _require_mapping_list("shares", settings["shares"])
        if not all("user" in entry for entry in entries):
            raise SimulationError("each entry of shares requires a user")
        settings["shares"] = {
            str(entry["user"]): {key: value for key, value in entry.items() if key != "user"}
            for entry in entries
        }
    return Config(**settings)


def _require_mapping_list(name: str, value: Any) -> list[Mapping[Any, Any]]:
    if not isinstance(value, list):
        raise SimulationError(f"{name} must be a vector of maps, not {value!r:.60}")
    return [require_mapping(f"each entry of {name}", entry) for entry in value]


def _collect_settings(section: Any, schema: Mapping[str, Any], section_name: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in require_mapping(section_name, section).items():
        if key not in schema:
            message = f":{key} in {section_name} is unknown and has no effect"
            if matches := difflib.get_close_matches(key, schema, 1):
                message += f"; did you mean :{matches[0]}?"
            warnings.warn(message, stacklevel=4)
        elif isinstance(schema[key], dict):
            settings |= _collect_settings(value, schema[key], key)
        elif schema[key] and value is not None:
            settings[schema[key]] = value
    return settings
