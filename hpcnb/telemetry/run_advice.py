"""Advice for every run of an experiment."""

import math
import os
from collections.abc import Hashable, Mapping
from typing import Any

import pandas as pd
from msgspec.structs import replace

from hpcnb import api
from hpcnb.telemetry.advice import BOOKED_FIELDS, build_advice_frame, build_advice_row
from hpcnb.telemetry.job import load_run
from hpcnb.telemetry.usage import ResourceUsage, measure_usage


def _measure_run_usage(run: Mapping[Hashable, Any]) -> ResourceUsage:
    """Return the usage of a row of `status`, completed with that row's settings and state."""
    job = load_run(run["path"]) if pd.notna(run["path"]) else None
    usage = measure_usage(job) if job else ResourceUsage(incomplete_reason="no telemetry")
    for setting, field in BOOKED_FIELDS.items():
        if math.isnan(getattr(usage, field)) and pd.notna(run.get(setting)):
            usage = replace(usage, **{field: float(run[setting])})
    state = run["state"]
    if state not in ("done", "stale") and not math.isnan(usage.walltime_used):
        usage = replace(
            usage,
            incomplete_reason=f"its state is {state}",
            was_killed=usage.was_killed and state != "cancelled",
        )
    return replace(usage, timed_out=state == "timeout")


def advise(where: pd.DataFrame | str | os.PathLike[str]) -> pd.DataFrame:
    """Return each run's request and usage, with the recommended `ppn`, `mem_request`, `walltime`.

    `where` is an experiment that ran with `telemetry=True`, or its `dest_dir`. Nothing is lowered
    for a run that was killed, failed, is unfinished or has no telemetry; `note` gives the reasons.

        advice = hpcnb.telemetry.advise(df)
        hpcnb.resubmit(df.assign(**advice[["ppn", "mem_request", "walltime"]]))  # per run
        hpcnb.submit(bigger, **hpcnb.telemetry.request(advice))  # the maximum over the runs
    """
    runs = api.status(where)
    rows = {
        name: build_advice_row(_measure_run_usage(run))
        for name, run in zip(runs.index, runs.to_dict("records"), strict=True)
    }
    return build_advice_frame(rows, "run")
