"""The parser of Slurm's accounting records, as `sacct --parsable2` prints them."""

import re
from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np
import pandas as pd

from hpcnb.sim.arrays import FloatArray
from hpcnb.sim.columns import ColumnReader, create_line_labeler
from hpcnb.sim.errors import SimulationError
from hpcnb.sim.input_files import parse_table
from hpcnb.sim.trace import normalize_trace, report_excluded_jobs
from hpcnb.system.units import parse_duration

SACCT_FORMAT = "JobID,User,JobName,Submit,Start,End,Elapsed,Timelimit,AllocCPUS,NNodes,ReqMem,State"
MISSING_VALUES = {"", "unknown", "none", "unlimited", "partition_limit", "invalid", "0?"}
ACTIVE_STATES = ("PENDING", "RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING")
STATUS_BY_STATE = {
    "COMPLETED": "finished",
    "CANCELLED": "killed",
    "TIMEOUT": "killed",
    "PREEMPTED": "killed",
    "DEADLINE": "killed",
    "NODE_FAIL": "lost",
    "BOOT_FAIL": "lost",
}
MEGABYTES_BY_SUFFIX = {"k": 2**-10, "": 1, "m": 1, "g": 2**10, "t": 2**20, "p": 2**30}


def parse_sacct(text: str) -> pd.DataFrame:
    """Return the trace of the jobs that started and ended. Job steps are skipped."""
    cells = parse_table(text, "|", quoted=False)
    id_column = _find_column(cells, "JobID", "JobIDRaw")
    cells = cells[np.array(["." not in job_id for job_id in cells[id_column]], bool)]
    reader = _SacctReader(cells, create_line_labeler(cells))

    submit_ms = reader.read_timestamps_ms(_find_column(cells, "Submit"))
    start_ms = reader.read_timestamps_ms("start")
    if _find_column(cells, "Elapsed", "ElapsedRaw", "End") == "end":
        end_ms = reader.read_timestamps_ms("end")
        run_ms = end_ms - reader.read_timestamps_ms(_find_column(cells, "Start"))
    else:
        run_ms = reader.read_durations_ms("elapsed", raw_unit_ms=1000)
    cpus = reader.read_counts(_find_column(cells, "AllocCPUS", "NCPUS", "ReqCPUS"))
    mem = reader.read_total_megabytes(cpus)

    states = [state.upper().split(" ")[0] for state in reader.read_strings("state", "COMPLETED")]
    is_active = np.array([state in ACTIVE_STATES for state in states], bool)
    has_started = ~np.isnan(start_ms) if "start" in cells else run_ms > 0
    never_started = ~is_active & ~(has_started & (cpus > 0) & ~np.isnan(run_ms))
    # A requeued job has one record for each time that it ran.
    requeue_counts = cells.groupby(id_column).cumcount()
    columns = {
        "job_id": [
            f"{job_id}#{requeue_count + 1}" if requeue_count else job_id
            for job_id, requeue_count in zip(cells[id_column], requeue_counts, strict=True)
        ],
        "user": cells[_find_column(cells, "User", "UID", "Account")],
        "submit_time_ms": submit_ms,
        "run_time_ms": run_ms,
        "cpus": cpus,
        "mem": mem,
        "estimate_ms": reader.read_durations_ms("timelimit", raw_unit_ms=60_000),
        "status": [STATUS_BY_STATE.get(state, "failed") for state in states],
        "name": reader.read_strings("jobname", ""),
    }
    frame = pd.DataFrame(columns, index=cells.index)[~is_active & ~never_started]
    trace = normalize_trace(frame, create_line_labeler(frame))
    counts = {"that have not ended": is_active.sum(), "that never started": never_started.sum()}
    return report_excluded_jobs(trace, counts)


def _find_column(cells: pd.DataFrame, *names: str) -> str:
    """Return the first of `names` that is a column, in lower case."""
    for name in names:
        if name.lower() in cells:
            return name.lower()
    raise SimulationError(f"no {names[0]} column; run sacct --parsable2 --format={SACCT_FORMAT}")


class _SacctReader(ColumnReader):
    """Reads columns in sacct's notations. A missing column or value is NaN."""

    def read_timestamps_ms(self, name: str) -> FloatArray:
        return self._parse_column(name, _parse_timestamp_ms, "a time such as 2024-05-31T13:00:00")

    def read_durations_ms(self, name: str, raw_unit_ms: int) -> FloatArray:
        if name + "raw" in self.frame:
            return self._parse_column(name + "raw", float, "a number") * raw_unit_ms
        return self._parse_column(name, parse_duration, "a duration such as 1-02:30:00") * 1000

    def read_counts(self, name: str) -> FloatArray:
        return self._parse_column(name, _parse_count, "a number")

    def read_total_megabytes(self, cpus: FloatArray) -> FloatArray:
        node_counts = np.nan_to_num(self.read_counts("nnodes"), nan=1)
        # Before Slurm 21.08, a request has the suffix c (per CPU) or n (per node).
        suffixes = np.array([text[-1:].lower() for text in self.read_strings("reqmem", "")], object)
        megabytes = self._parse_column("reqmem", _parse_megabytes, "an amount such as 4G")
        multipliers = np.where(suffixes == "c", cpus, np.where(suffixes == "n", node_counts, 1))
        total: FloatArray = megabytes * multipliers
        return total

    def _parse_column(
        self, name: str, parse_value: Callable[[str], float], expected_format: str
    ) -> FloatArray:
        if name not in self.frame:
            return np.full(len(self.frame), np.nan)
        codes, unique_texts = pd.factorize(self.frame[name])
        values = np.full(len(unique_texts), np.nan)
        for code, text in enumerate(unique_texts):
            try:
                values[code] = np.nan if text.lower() in MISSING_VALUES else parse_value(text)
            except ValueError, OverflowError:
                self.reject_rows(codes == code, name, f"must be {expected_format}")
        return values[codes]


def _parse_timestamp_ms(text: str) -> float:
    if text.isdigit():  # SLURM_TIME_FORMAT=%s
        return int(text) * 1000.0
    timestamp = datetime.fromisoformat(text)
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp() * 1000


def _parse_count(text: str) -> float:
    return float(text[:-1]) * 1024 if text[-1] in "Kk" else float(text)


def _parse_megabytes(text: str) -> float:
    match = re.fullmatch(r"([\d.]+)([kmgtp]?)[cn]?", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not an amount of memory")
    return float(match.group(1)) * MEGABYTES_BY_SUFFIX[match.group(2)]
