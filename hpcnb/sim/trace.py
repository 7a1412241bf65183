"""The normalized form of a trace, which every trace source produces."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from hpcnb.sim.columns import MAX_NUMBER, ColumnReader, RowLabeler

REQUIRED_COLUMNS = ("job_id", "user", "submit_time_ms", "run_time_ms", "cpus")
JOB_STATUSES = ("finished", "failed", "killed", "lost", "error")
MAX_ATTEMPTS = 10_000
BOOLEAN_VALUES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def normalize_trace(frame: pd.DataFrame, label_row: RowLabeler | None = None) -> pd.DataFrame:
    """Validate a frame of jobs, add the optional columns, and sort it by submit time.

    `label_row` identifies a record in error messages. Additional columns are preserved.
    """
    if "job_id" not in frame and frame.index.name == "job_id":
        frame = frame.reset_index()

    def label_job(row: int) -> str:
        location = label_row(row) if label_row else f"row {frame.index[row]}"
        return f"{location} (job {frame['job_id'].iloc[row]!s:.60})"

    reader = ColumnReader(frame, label_job)
    reader.require_columns(REQUIRED_COLUMNS, "a trace")
    job_ids = frame["job_id"]
    is_blank = job_ids.isna()
    if job_ids.dtype.kind not in "iu":
        is_blank = is_blank | (job_ids == "")
    reader.reject_rows(is_blank, "job_id", "must be non-empty")
    if not job_ids.is_unique:
        reader.reject_rows(job_ids.duplicated(), "job_id", "must be unique")
    max_attempts = reader.read_numbers("max_retries", 1, 1)
    reader.reject_rows(
        max_attempts > MAX_ATTEMPTS, "max_retries", f"must be at most {MAX_ATTEMPTS:,}"
    )

    status_description = "one of " + ", ".join(JOB_STATUSES)
    columns = {
        "job_id": job_ids.array,
        "user": reader.read_strings("user"),
        "submit_time_ms": reader.read_numbers("submit_time_ms", -MAX_NUMBER).round().astype(int),
        "run_time_ms": reader.read_numbers("run_time_ms", 0).round().astype(int),
        "cpus": reader.read_numbers("cpus", 0.001),
        "mem": reader.read_numbers("mem", 0, 0),
        "estimate_ms": reader.read_numbers("estimate_ms", 0, np.nan).round(),
        "max_runtime_ms": reader.read_numbers("max_runtime_ms", 0, np.nan).round(),
        "priority": reader.read_numbers("priority", -MAX_NUMBER, 50).round().astype(int),
        "max_retries": max_attempts.astype(int),
        "disable_mea_culpa": _read_booleans(reader, "disable_mea_culpa"),
        "status": reader.read_choices("status", "finished", JOB_STATUSES, status_description),
        "name": reader.read_strings("name", ""),
        "group": reader.read_strings("group", ""),
    }
    trace = pd.DataFrame(columns, index=pd.RangeIndex(len(frame)))
    for name in frame.columns.difference(trace.columns, sort=False):
        trace[name] = frame[name].array
    if not trace["submit_time_ms"].is_monotonic_increasing:
        trace = trace.sort_values("submit_time_ms", kind="stable", ignore_index=True)
    return trace


def _read_booleans(reader: ColumnReader, name: str) -> Any:
    if name not in reader.frame:
        return False
    if reader.frame[name].dtype == bool:
        return reader.frame[name].to_numpy()
    values = reader.read_choices(name, "false", BOOLEAN_VALUES, "true or false")
    return [BOOLEAN_VALUES[value] for value in values]


def report_excluded_jobs(trace: pd.DataFrame, counts_by_reason: Mapping[str, int]) -> pd.DataFrame:
    """Record in `trace.attrs` how many jobs of a log were excluded, and warn if any were."""
    counts = {reason: int(count) for reason, count in counts_by_reason.items() if count}
    trace.attrs["left_out"] = counts
    if counts:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
        total = sum(counts.values())
        warnings.warn(f"left out {total:,} of {len(trace) + total:,} jobs: {reasons}", stacklevel=4)
    return trace
