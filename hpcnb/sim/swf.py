"""The parser of the Standard Workload Format of the Parallel Workloads Archive."""

import re
import warnings

import numpy as np
import pandas as pd

from hpcnb.sim.arrays import FloatArray
from hpcnb.sim.columns import MAX_NUMBER
from hpcnb.sim.errors import SimulationError
from hpcnb.sim.trace import normalize_trace, report_excluded_jobs

FIELD_COUNT = 18
STATUS_FAILED, STATUS_CANCELLED = 0, 5


def parse_swf(text: str) -> pd.DataFrame:
    """Return the trace of an SWF log, filtered as in published studies."""
    lines = text.split("\n")
    fields = _parse_fields(lines).T
    job_number, submit_seconds, _, run_seconds, allocated_cpus, _, used_kb = fields[:7]
    requested_cpus, requested_seconds, requested_kb, status_code, user_id = fields[7:12]
    cpus = np.where(requested_cpus > 0, requested_cpus, allocated_cpus)
    header = re.search(r";[ \t]*MaxProcs:[ \t]*([1-9]\d{0,9})", text[:100_000], re.IGNORECASE)
    machine_cpus = int(header.group(1)) if header else np.inf
    exclusion_masks = {
        "that are parts of other jobs": (status_code >= 2) & (status_code <= 4),
        "with no submit time": submit_seconds < 0,
        "with no processors": cpus <= 0,
        "larger than the machine": np.maximum(requested_cpus, allocated_cpus) > machine_cpus,
        "with no run time": run_seconds <= 0,
        # A log in which no job has a requested time can still be replayed.
        "with no requested time": (requested_seconds <= 0) & (requested_seconds > 0).any(),
    }
    is_included = np.ones(len(job_number), bool)
    excluded_counts = {}
    for reason, is_excluded in exclusion_masks.items():
        excluded_counts[reason] = int((is_included & is_excluded).sum())
        is_included &= ~is_excluded

    estimate_seconds = np.where(requested_seconds > 0, requested_seconds, np.nan)
    status_index = np.select(
        [status_code == STATUS_FAILED, status_code == STATUS_CANCELLED], [1, 2]
    )
    columns = {
        "job_id": job_number.astype(int),
        "user": user_id.astype(int),
        "submit_time_ms": submit_seconds * 1000,
        "run_time_ms": np.fmin(run_seconds, estimate_seconds) * 1000,
        "cpus": cpus,
        "mem": np.where(requested_kb > 0, requested_kb, used_kb).clip(0) * cpus / 1024,
        "estimate_ms": estimate_seconds * 1000,
        "status": np.array(["finished", "failed", "killed"], object)[status_index],
    }

    def label_row(row: int) -> str:
        line_number, _ = _split_records(lines)[np.flatnonzero(is_included)[row]]
        return f"line {line_number}"

    frame = pd.DataFrame({name: values[is_included] for name, values in columns.items()})
    return report_excluded_jobs(normalize_trace(frame, label_row), excluded_counts)


def _parse_fields(lines: list[str]) -> FloatArray:
    # Most logs contain only integers, which parse much faster than floats.
    for dtype in (np.int64, np.float64):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # numpy only warns about a file without records
                fields = np.loadtxt(lines, dtype, comments=";", ndmin=2).astype(float)
        except ValueError, OverflowError, Warning:
            continue
        if fields.shape[1] == FIELD_COUNT and (np.abs(fields) <= MAX_NUMBER).all():
            return fields
    for line_number, tokens in _split_records(lines):
        if len(tokens) != FIELD_COUNT:
            raise SimulationError(
                f"line {line_number}: {len(tokens)} fields, but SWF has {FIELD_COUNT}"
            )
        for field_number, token in enumerate(tokens, 1):
            if not re.fullmatch(r"[-+]?([0-9]{1,15}(\.[0-9]*)?|\.[0-9]+)", token):
                raise SimulationError(
                    f"line {line_number}: field {field_number} is not a number: {token[:40]!r}"
                )
    raise SimulationError("the log contains no jobs")


def _split_records(lines: list[str]) -> list[tuple[int, list[str]]]:
    """Return the line number and tokens of each line that is not blank or a comment."""
    numbered_tokens = enumerate((line.partition(";")[0].split() for line in lines), 1)
    return [(line_number, tokens) for line_number, tokens in numbered_tokens if tokens]
