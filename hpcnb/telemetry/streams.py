"""Reading a node's NDJSON stream into arrays, incrementally as it grows."""

import itertools
import math
import os
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from hpcnb.recorder.formats import format_timestamp
from hpcnb.recorder.paths import shorten_hostname
from hpcnb.recorder.records import LOGGER_VERSION, UTF8_BOM, JobIdentity, NodeSummary

type FloatArray = NDArray[np.float64]

_BLOCK_BYTES = 1 << 20  # also the maximum length of a line
_MAX_TIMESTAMP = 9e9  # near the limit of pandas's nanosecond timestamps


class _Sample(msgspec.Struct, gc=False):
    """The fields of a sample that series need. The decoder skips the others without parsing."""

    t: float = math.nan
    dt_sec: float = math.nan
    cpu_pct_sum: float = math.nan
    rss_bytes_sum: float = 0
    n_procs: float = 0
    major_faults: float = 0
    minor_faults: float = 0
    io_read_bytes: float = 0
    io_write_bytes: float = 0
    cgroup_mem_bytes: float | None = 0
    cgroup_mem_peak_bytes: float | None = 0
    cgroup_io_read_bytes: float | None = 0
    cgroup_io_write_bytes: float | None = 0
    net_recv_bytes: float = 0
    net_sent_bytes: float = 0
    # `_build_columns` requires that these two are last.
    gpu_utilization: tuple[float | None, ...] = ()
    gpu_memory_used: tuple[float | None, ...] = ()


class EventMetadata(JobIdentity, frozen=True, kw_only=True):
    """The fields of any event that describe the job and the node."""

    event: str
    hostname: str = ""
    node_rank: int | None = None
    num_nodes: int = 1
    allowed_cpus: tuple[int, ...] = ()
    booked_cpus: int = 0
    booked_walltime_sec: int = 0
    booked_mem_bytes: int = 0
    booked_mem_is_per_node: bool = False
    logger_version: str = ""
    gpu_is_node_scoped: bool = True
    exit_status: int | None = None


_SCALAR_FIELDS = _Sample.__struct_fields__[:-2]
_GAUGE_COLUMNS = (
    "cpu_pct_sum", "mem_bytes", "n_procs", "gpu_pct_sum", "gpu_mem_bytes", "gpu_count",
)  # fmt: skip
_IO_COLUMNS = ("io_read_bytes", "io_write_bytes")  # cumulative in the file
BYTE_COUNT_COLUMNS = (*_IO_COLUMNS, "net_recv_bytes", "net_sent_bytes")
_FAULT_COLUMNS = ("major_faults", "minor_faults")
_CGROUP_PEAK_COLUMN = "cgroup_mem_peak_bytes"
_RETAINED_COLUMNS = ("t", "dt_sec", *_GAUGE_COLUMNS, *BYTE_COUNT_COLUMNS)
_SAMPLE_DECODER = msgspec.json.Decoder(_Sample, strict=False)


def _decode_line(line: bytes) -> _Sample | None:
    try:
        return _SAMPLE_DECODER.decode(line.removeprefix(UTF8_BOM))
    except ValueError, RecursionError:
        return None


def _sum_gpu_values(values: tuple[float | None, ...]) -> float:
    """Return the sum over the GPUs that report a value, or NaN if there are GPUs and none does."""
    return math.nan if values and values.count(None) == len(values) else sum(filter(None, values))


def _build_columns(records: list[_Sample]) -> dict[str, FloatArray]:
    """Return the columns of those `records` that are valid samples."""
    cells = list(itertools.chain.from_iterable(map(msgspec.structs.astuple, records)))
    width = len(_Sample.__struct_fields__)
    columns = {
        name: np.array(cells[index::width], float) for index, name in enumerate(_SCALAR_FIELDS)
    }
    gpu_utilization, gpu_memory = cells[width - 2 :: width], cells[width - 1 :: width]
    has_gpus = any(gpu_utilization)
    for name, values in (
        ("gpu_count", map(len, gpu_utilization)),
        ("gpu_pct_sum", map(_sum_gpu_values, gpu_utilization)),
        ("gpu_mem_bytes", map(_sum_gpu_values, gpu_memory)),
    ):
        columns[name] = np.fromiter(values, float) if has_gpus else np.zeros(len(records))
    timestamps, durations = columns["t"], columns["dt_sec"]
    is_valid = np.isfinite(timestamps + columns["cpu_pct_sum"]) & (durations > 0)
    is_valid &= (durations <= timestamps) & (timestamps < _MAX_TIMESTAMP)
    indices = np.flatnonzero(is_valid)
    indices = indices[np.diff(timestamps[indices], prepend=0) != 0]  # drop duplicated lines
    columns["mem_bytes"] = np.where(
        columns["cgroup_mem_bytes"] > 0, columns["cgroup_mem_bytes"], columns["rss_bytes_sum"]
    )
    for name in _IO_COLUMNS:
        columns[name] = np.fmax(columns[name], columns[f"cgroup_{name}"])
    names = (*_RETAINED_COLUMNS, *_FAULT_COLUMNS, _CGROUP_PEAK_COLUMN)
    return {name: columns[name][indices] for name in names}


class Stream:
    """The samples read so far from one node's stream. `stream[name]` is a column."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reset_state()

    def _reset_state(self) -> None:
        self.offset = 0
        self.corrupt_line_count = 0
        self.modification_time = 0.0
        self.start_event: EventMetadata | None = None
        self.latest_event: EventMetadata | None = None
        self.end_event: EventMetadata | None = None
        self._chunks: dict[str, list[FloatArray]] = {
            name: [np.empty(0)] for name in _RETAINED_COLUMNS
        }
        self._baselines: dict[str, float] = {}
        self._fault_totals = dict.fromkeys(_FAULT_COLUMNS, 0)
        self._cgroup_peak_bytes = 0

    def __getitem__(self, name: str) -> FloatArray:
        return self._chunks[name][0]

    @property
    def sample_count(self) -> int:
        """The number of valid samples."""
        return len(self["t"])

    @property
    def hostname(self) -> str:
        """The node's short name, or else the stem of the file name."""
        if self.start_event and self.start_event.hostname:
            return shorten_hostname(self.start_event.hostname)
        return self.path.stem

    def read_new_lines(self) -> bool:
        """Read the lines appended since the previous call, and return whether there were any."""
        previous_offset = self.offset
        with suppress(FileNotFoundError), self.path.open("rb", buffering=0) as file:
            file_status = os.fstat(file.fileno())
            if file_status.st_size < self.offset:
                self._reset_state()
            self.modification_time = file_status.st_mtime
            while self.offset < file_status.st_size:
                block = os.pread(file.fileno(), _BLOCK_BYTES, self.offset)
                end = block.rfind(b"\n") + 1
                if not end:
                    # Leave an incomplete line for the next call. A complete one may lack "\n".
                    if len(block) < _BLOCK_BYTES and not _decode_line(block):
                        break
                    end = len(block)
                self._parse_block(block, len(UTF8_BOM) if block.startswith(UTF8_BOM) else 0, end)
                self.offset += end
        if len(self._chunks["t"]) > 1:
            self._concatenate_chunks()
        return self.offset != previous_offset

    def _concatenate_chunks(self) -> None:
        for name, chunks in self._chunks.items():
            column = np.concatenate(chunks)
            # A column of zeros, such as a GPU column of a node without GPUs, needs no memory.
            self._chunks[name] = [column if column.any() else np.broadcast_to(0.0, len(column))]

    def _parse_block(self, block: bytes, start: int, end: int) -> None:
        try:
            records = _SAMPLE_DECODER.decode_lines(memoryview(block)[start:end])
        except ValueError, RecursionError:
            results = [_decode_line(line) for line in block[start:end].splitlines() if line.strip()]
            records = [record for record in results if record]
            self.corrupt_line_count += len(results) - len(records)
        columns = _build_columns(records)
        if len(columns["t"]) < len(records) or not self.start_event:
            lines = block[start:end].splitlines()
            self._parse_metadata(
                [line for line in lines if b"job_start" in line or b"job_end" in line]
            )
            if not self.start_event:  # the file is an excerpt of a longer stream
                self._parse_metadata(lines[:20])
        if len(columns["t"]):
            if columns["gpu_count"].any():
                last_gpu_field = block.rfind(b"gpu_utilization", 0, end)
                line_start = block.rfind(b"\n", 0, last_gpu_field) + 1
                self._parse_metadata(block[line_start:end].splitlines()[:1])
            self._append_samples(columns)

    def _parse_metadata(self, lines: list[bytes]) -> None:
        for line in lines:
            try:
                metadata = msgspec.json.decode(line, type=EventMetadata, strict=False)
            except ValueError, RecursionError:
                continue
            if metadata.event == "job_end":
                self.end_event = metadata
            elif metadata.event == "job_start":
                self.start_event, self.end_event = metadata, None
            elif metadata.event == "job_log":
                self.start_event = self.start_event or metadata
                self.latest_event = metadata

    def _append_samples(self, columns: dict[str, FloatArray]) -> None:
        # The counters of logger-rs include earlier usage, and decrease when processes exit.
        starts_at_zero = self.start_event and self.start_event.logger_version == LOGGER_VERSION
        for name in _IO_COLUMNS:
            counters = columns[name]
            baseline = self._baselines.get(name, 0 if starts_at_zero else counters[0])
            columns[name] = np.diff(counters, prepend=baseline).clip(0)
            self._baselines[name] = counters[-1]
        peaks = np.nan_to_num(columns[_CGROUP_PEAK_COLUMN])
        self._baselines.setdefault(_CGROUP_PEAK_COLUMN, 0 if starts_at_zero else peaks[0])
        if peaks.max() > self._baselines[_CGROUP_PEAK_COLUMN]:
            self._cgroup_peak_bytes = max(self._cgroup_peak_bytes, int(peaks.max()))
        for name in _FAULT_COLUMNS:
            self._fault_totals[name] = max(self._fault_totals[name], int(columns[name].max()))
        for name in _RETAINED_COLUMNS:
            self._chunks[name].append(columns[name])

    def build_summary(self) -> NodeSummary | None:
        """Return the node's summary as derived from the samples, or None if there are none."""
        if not self.start_event or not self.sample_count:
            return None
        shared_names = set(EventMetadata.__struct_fields__) & set(NodeSummary.__struct_fields__)
        fields = {name: getattr(self.start_event, name) for name in shared_names}
        fields |= {f"{name}_total": int(self[name].sum()) for name in BYTE_COUNT_COLUMNS}
        fields |= {f"{name}_total": total for name, total in self._fault_totals.items()}
        fields["hostname"] = self.hostname
        fields["exit_status"] = self.end_event.exit_status if self.end_event else None
        return NodeSummary(
            **fields,
            num_nodes_allocated=self.start_event.num_nodes,
            t_start=format_timestamp(self["t"][0] - self["dt_sec"][0]),
            t_end=format_timestamp(self["t"][-1]),
            duration_sec=float(self["dt_sec"].sum()),
            samples=self.sample_count,
            partial=self.end_event is None,
            cpu_core_seconds=float((self["cpu_pct_sum"] * self["dt_sec"]).sum() / 100),
            cpu_pct_sum_peak=float(self["cpu_pct_sum"].max()),
            rss_bytes_peak=max(int(self["mem_bytes"].max()), self._cgroup_peak_bytes),
            n_procs_peak=int(self["n_procs"].max()),
        )
