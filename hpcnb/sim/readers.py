"""Trace files: format detection, and the parser of Cook's JSON."""

import re
from typing import Any

import msgspec
import pandas as pd
from msgspec import field

from hpcnb.sim.columns import MAX_NUMBER, create_line_labeler
from hpcnb.sim.errors import SimulationError
from hpcnb.sim.input_files import decode_json_records, is_path, open_input_text, parse_table
from hpcnb.sim.sacct import parse_sacct
from hpcnb.sim.swf import parse_swf
from hpcnb.sim.trace import normalize_trace
lazy from hpcnb.system.files import PathArgument

WEEK_MS = 604_800_000


class _CookResource(msgspec.Struct):
    resource_type: str = field(name="resource/type")
    amount: float = field(name="resource/amount", default=0)


class _CookJob(msgspec.Struct):
    job_id: str = field(name="job/uuid")
    user: str = field(name="job/user")
    submit_time_ms: float = field(name="submit-time-ms")
    run_time_ms: float = field(name="run-time-ms")
    resources: list[_CookResource] = field(name="job/resource")
    max_retries: float = field(name="job/max-retries")
    status: str | None = None
    priority: float | None = field(name="job/priority", default=None)
    max_runtime_ms: float | None = field(name="job/max-runtime", default=WEEK_MS)
    estimate_ms: float | None = field(name="job/expected-runtime", default=None)
    name: str | None = field(name="job/name", default=None)
    group: str | None = field(name="job/group", default=None)
    disable_mea_culpa: bool | None = field(name="job/disable-mea-culpa-retries", default=False)


def read_trace(path: PathArgument) -> pd.DataFrame:
    """Read a trace: Cook's JSON, SWF, `sacct --parsable2` output, or a trace saved as CSV.

    The format is detected from the content, and the file may be gzipped. Returns one row per job,
    sorted by submit time. Jobs that cannot be replayed, such as those with no run time, are
    excluded with a warning, and counted by reason in the frame's `attrs["left_out"]`.
    """
    with open_input_text(path) as text:
        match = re.search(r"[^\s,].{0,4000}", text)
        if not match:
            raise SimulationError("the file is empty")
        first_line = match.group()
        if first_line[0] in "[{":
            return _parse_cook_trace(text)
        if first_line[0] in ";0123456789":
            return parse_swf(text)
        if "|" in first_line:
            return parse_sacct(text)
        if "job_id" not in first_line.lower():
            raise SimulationError(
                "not Cook's JSON, SWF, `sacct --parsable2` output or CSV with a job_id column "
                f"in its first line; it begins with {first_line[:60]!r}"
            )
        cells = parse_table(text, delimiter=max(",;\t", key=first_line.count))
        return normalize_trace(cells, create_line_labeler(cells))


def load_trace(trace: Any) -> pd.DataFrame:
    """Return the normalized trace from a frame or a path."""
    if isinstance(trace, pd.DataFrame):
        return normalize_trace(trace)
    if is_path(trace):
        return read_trace(trace)
    raise SimulationError(f"a trace must be a frame or a path, not {trace!r:.60}")


def _parse_cook_trace(text: str) -> pd.DataFrame:
    jobs = decode_json_records(text, _CookJob, "job")
    names = [name for name in _CookJob.__struct_fields__ if name != "resources"]
    frame = pd.DataFrame({name: [getattr(job, name) for job in jobs] for name in names})
    requests = [
        {resource.resource_type.lstrip(":"): resource.amount for resource in job.resources}
        for job in jobs
    ]
    for name in ("cpus", "mem"):
        frame[name] = [request.get(f"resource.type/{name}") for request in requests]
    # Cook writes "no limit" as the largest 64-bit integer.
    max_runtime_ms = frame["max_runtime_ms"].astype(float)
    frame["max_runtime_ms"] = max_runtime_ms.where(max_runtime_ms <= MAX_NUMBER)
    return normalize_trace(frame, lambda row: f"record {row + 1}")
