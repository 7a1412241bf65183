"""The frame of a simulated cluster's hosts: generated, or read from Cook's JSON."""

import numbers
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from hpcnb.sim.columns import ColumnReader
from hpcnb.sim.errors import SimulationError
from hpcnb.sim.input_files import decode_json_records, is_path, open_input_text
lazy from hpcnb.system.files import PathArgument

MAX_HOSTS = 1_000_000


class _CookResources(msgspec.Struct):
    cpus: dict[str, float]
    mem: dict[str, float]


class _CookHost(msgspec.Struct, rename="kebab"):
    hostname: str | int
    resources: _CookResources
    slave_id: str = ""


def hosts(count: int, cpus: float, mem: float | None = None) -> pd.DataFrame:
    """Return `count` identical hosts named 0, 1, 2, ..., with `cpus` CPUs and `mem` MB each.

    Without `mem`, memory is unlimited. For a heterogeneous cluster, `pandas.concat` several such
    frames and set `hostname`, or use any frame with `cpus` and, optionally, `mem` and `hostname`.
    """
    if not isinstance(count, numbers.Real) or not 1 <= count <= MAX_HOSTS or count % 1:
        raise SimulationError(f"count must be an integer from 1 to {MAX_HOSTS:,}, not {count!r}")
    return _normalize_hosts(pd.DataFrame({"cpus": cpus, "mem": mem}, index=range(int(count))))


def read_hosts(path: PathArgument) -> pd.DataFrame:
    """Read Cook's host file as a frame of `hostname`, `slave_id`, `cpus` and `mem` (MB)."""
    with open_input_text(path) as text:
        rows = [
            (
                host.hostname,
                host.slave_id,
                sum(host.resources.cpus.values()),
                sum(host.resources.mem.values()),
            )
            for host in decode_json_records(text, _CookHost, "host")
        ]
        return _normalize_hosts(pd.DataFrame(rows, columns=["hostname", "slave_id", "cpus", "mem"]))


def load_hosts(source: Any) -> pd.DataFrame:
    """Return the validated hosts from a frame or a path. Unlimited memory is NaN."""
    if isinstance(source, pd.DataFrame):
        return _normalize_hosts(source)
    if is_path(source):
        return read_hosts(source)
    raise SimulationError(
        f"hosts must be a frame, such as sim.hosts(4, cpus=16), or a path, not {source!r:.60}"
    )


def _normalize_hosts(frame: pd.DataFrame) -> pd.DataFrame:
    if not len(frame):
        raise SimulationError("there are no hosts")
    frame = frame.replace({"mem": {np.inf: np.nan}})
    if "hostname" not in frame:
        frame = frame.assign(hostname=range(len(frame)))
    reader = ColumnReader(frame, lambda row: f"host {row + 1}")
    reader.require_columns(["cpus"], "a frame of hosts")
    hostnames = reader.read_strings("hostname")
    reader.reject_rows(pd.Index(hostnames).duplicated(), "hostname", "must be unique")
    agent_ids = reader.read_strings("slave_id", "")
    return pd.DataFrame(
        {
            "hostname": hostnames,
            "slave_id": np.where(agent_ids == "", hostnames, agent_ids),
            "cpus": reader.read_numbers("cpus", 0.001),
            "mem": reader.read_numbers("mem", 0.001, np.nan),
        }
    )
