"""Recommending the next resource request from the previous request and the measured usage."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from hpcnb.recorder.diagnostics import TelemetryError
from hpcnb.telemetry.job_data import JobData
from hpcnb.telemetry.usage import ResourceUsage, measure_usage, round_cpu_count

# Each setting, and the field of `ResourceUsage` that has its requested value.
BOOKED_FIELDS = {"ppn": "ppn_booked", "mem_request": "mem_booked", "walltime": "walltime_booked"}
_COLUMNS = (
    *BOOKED_FIELDS, "ppn_booked", "cpus_mean", "cpus_busy", "mem_booked", "mem_peak",
    "walltime_booked", "walltime_used", "complete", "note",
)  # fmt: skip
_HEADROOM_FACTOR = 1.25
_OVERHEAD_GB = 0.1  # for the shell, the logger and the engine
_OVERHEAD_HOURS = 2 / 60  # for start-up, and for the margin of a checkpoint
_NEAR_LIMIT_RATIO = 0.9


def _round_up(value: float, min_step: float) -> float:
    """Round up to two significant digits, in steps of at least `min_step`."""
    step = max(10.0 ** (math.floor(math.log10(value)) - 1), min_step)
    return round(math.ceil(round(value / step, 9)) * step, 6)


def _estimate_settings(usage: ResourceUsage) -> dict[str, float]:
    """Return the measured usage plus headroom, or the request if nothing was measured."""
    if math.isnan(usage.walltime_used):
        return {setting: getattr(usage, field) for setting, field in BOOKED_FIELDS.items()}
    hours = usage.walltime_used + usage.extra_hours
    return {
        "ppn": round_cpu_count(usage.cpus_busy),
        "mem_request": _round_up(usage.mem_peak * _HEADROOM_FACTOR + _OVERHEAD_GB, 0.1),
        "walltime": _round_up(hours * _HEADROOM_FACTOR + _OVERHEAD_HOURS, 0.05),
    }


def _is_near_memory_limit(usage: ResourceUsage) -> bool:
    return usage.mem_peak >= _NEAR_LIMIT_RATIO * usage.mem_booked


def _adjust_incomplete_run(usage: ResourceUsage, settings: dict[str, float]) -> list[str]:
    """Raise `settings` to the previous request, doubling an exceeded limit. Return the notes."""
    notes = [f"{usage.incomplete_reason}, so nothing is lowered"]
    for setting, field in BOOKED_FIELDS.items():
        # np.maximum propagates NaN: with an unknown request, any value might be a reduction.
        settings[setting] = float(np.maximum(settings[setting], getattr(usage, field)))
    segment_hours = usage.walltime_used / usage.segment_count
    is_near_time_limit = segment_hours >= _NEAR_LIMIT_RATIO * usage.walltime_booked
    if usage.timed_out or (usage.was_killed and is_near_time_limit):
        settings["walltime"] = max(2 * usage.walltime_booked, settings["walltime"])
        notes.append("it ran out of time")
    if usage.was_killed and _is_near_memory_limit(usage):
        settings["mem_request"] = max(2 * usage.mem_booked, settings["mem_request"])
        notes.append("it may have run out of memory")
    return notes


def build_advice_row(usage: ResourceUsage) -> dict[str, Any]:
    """Return the fields of `usage`, the recommended settings, `complete` and `note`."""
    settings, notes = _estimate_settings(usage), []
    if usage.incomplete_reason:
        notes += _adjust_incomplete_run(usage, settings)
    elif settings["ppn"] < usage.ppn_booked:
        if usage.busy_process_count > _NEAR_LIMIT_RATIO * usage.ppn_booked:
            settings["ppn"] = usage.ppn_booked
            notes.append("every core is partly busy: look for what the processes wait on")
        else:
            idle_count = usage.ppn_booked - settings["ppn"]
            notes.append(f"{idle_count:g} of {usage.ppn_booked:g} cores are idle")
    if settings["ppn"] > usage.ppn_booked:
        notes.append("it used more cores than it booked")
    if _is_near_memory_limit(usage) and not usage.was_killed:
        notes.append("memory is close to the request, or over it")
    if usage.segment_count > 1 and not usage.timed_out:
        # The total time of such a run may exceed the limit of every queue.
        settings["walltime"] = usage.walltime_booked
        notes.append(f"it took {usage.segment_count} segments, whose length is kept")
    assessment = {"complete": not usage.incomplete_reason, "note": "; ".join(notes)}
    return msgspec.structs.asdict(usage) | settings | assessment


def build_advice_frame(rows: Mapping[Hashable, Mapping[str, Any]], index_name: str) -> pd.DataFrame:
    """Return rows from `build_advice_row` as a frame, indexed by their keys."""
    index = pd.Index(list(rows), name=index_name)
    frame = pd.DataFrame(list(rows.values()), index, list(_COLUMNS))
    integer_columns = [name for name in ("ppn", "ppn_booked") if frame[name].notna().all()]
    return frame.astype(dict.fromkeys(integer_columns, int))


def advise_job(job: JobData) -> pd.DataFrame:
    """Return the advice for `job`, as a frame of one row."""
    with job.lock:
        return build_advice_frame({job.name: build_advice_row(measure_usage(job))}, "job_id")


def request(advice: pd.DataFrame) -> dict[str, Any]:
    """Return the `ppn`, `mem_request` and `walltime` that suffice for every row of `advice`.

    They are keyword arguments for `submit` or `resubmit`. A setting that is unknown for any row
    is omitted.
    """
    if not isinstance(advice, pd.DataFrame) or not set(BOOKED_FIELDS) <= set(advice.columns):
        raise TelemetryError("request() takes the frame from job.advice() or advise()")
    settings: dict[str, Any] = {}
    for name in BOOKED_FIELDS:
        if pd.notna(maximum := advice[name].max(skipna=False)):
            settings[name] = int(maximum) if name == "ppn" else float(maximum)
    return settings


def format_next_request(job: JobData) -> str:
    """Return the recommended settings for `job`, followed by the note in parentheses."""
    advice = advise_job(job)
    text = ", ".join(f"{name}={value:g}" for name, value in request(advice).items()) or "unchanged"
    note = advice["note"].iloc[0]
    return f"{text} ({note})" if note else text
