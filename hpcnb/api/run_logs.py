"""Runs' logs, attempts and checkpoints."""

import os

import msgspec
import pandas as pd

from hpcnb.api import transport
from hpcnb.api.monitoring import status
from hpcnb.api.selection import DestDir, Where, select_runs
from hpcnb.errors import Error
from hpcnb.results.history import SegmentHistory
from hpcnb.service import requests
from hpcnb.service.replies import Checkpoints


def attempts(dest_dir: str | os.PathLike[str], run: str) -> pd.DataFrame:
    """Return each segment that `run` has started: its attempt, its end, and its files' path."""
    request = requests.ReadHistories(select_runs(dest_dir)[0].dest_dir, [run])
    rows = list(map(msgspec.structs.astuple, transport.send_request(request).by_run[run]))
    return pd.DataFrame(rows, columns=list(SegmentHistory.__struct_fields__))


def _find_attempt_directories(frame: pd.DataFrame, attempt: int) -> list[str]:
    directories = {}
    for dest_dir, rows in frame[frame["attempt"] > 0].groupby("dest_dir"):
        histories = transport.send_request(requests.ReadHistories(str(dest_dir), list(rows.index)))
        for run, segments in histories.by_run.items():
            for segment in segments:
                if segment.attempt == attempt:
                    directories[dest_dir, run] = segment.path
    return [directories.get(key, "") for key in zip(frame["dest_dir"], frame.index, strict=True)]


def logs(
    where: Where, lines: int | None = 20, *, attempt: int | None = None, dest_dir: DestDir = None
) -> pd.DataFrame:
    """Return the status, with the last `lines` of each run's log (None for all) in `log`.

    `silent_seconds` is the time since the log was last written. `attempt` selects an earlier one.
    """
    if lines is not None and lines < 1:
        raise Error(f"lines must be 1 or more, or None, not {lines!r}")
    frame = status(where, dest_dir=dest_dir)
    if attempt is None:
        # Until a run starts, its directory may hold the log of an earlier attempt or another tool.
        directories = frame["path"].where(frame["started"].notna(), "").tolist()
    else:
        directories = _find_attempt_directories(frame, attempt)
    reply = transport.send_request(requests.ReadLogs(directories, lines))
    return frame.assign(log=reply.texts, silent_seconds=pd.array(reply.silent_seconds, dtype=float))


def read_log_tail(path: str, byte_count: int) -> str:
    """Return the last `byte_count` bytes of a log as text, or "" if it does not exist."""
    return transport.send_request(requests.ReadLogTail(path, byte_count)).text


def list_checkpoints(run_directory: str) -> Checkpoints:
    """Return the checkpoints in a run's directory, and whether the run could resume."""
    return transport.send_request(requests.ListCheckpoints(run_directory))
