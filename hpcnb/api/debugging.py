"""`debug_run`: one row in the foreground, outside its experiment."""

import codecs
import contextlib
import sys
from pathlib import Path
from typing import Any

import pandas as pd

from hpcnb.api import transport
from hpcnb.api.definitions import define_selection, select_rows
from hpcnb.api.monitoring import wait
from hpcnb.api.reporting import locate_command_error
from hpcnb.api.run_control import cancel
from hpcnb.api.selection import Selection, Where
from hpcnb.errors import Error
from hpcnb.experiment.frame import is_upcast_column
from hpcnb.experiment.setting_parsers import parse_settings
from hpcnb.runs.layout import LOG_FILE
from hpcnb.runs.states import ACTIVE_STATUSES, DONE
from hpcnb.service import requests
lazy from hpcnb.api.debug_call import call_in_process

_POLL_SECONDS = 0.1


def debug_run(runs: Where | pd.Series[Any], **settings: Any) -> Any:
    """Execute the first row on this machine, in a temporary directory, and show its output.

    The experiment does not change, and need not have been submitted. A function is called in this
    process: its value is returned, and its exception reaches `%debug`. For a command the result is
    the run's directory, and a failure raises `hpcnb.Error`. The directory is not deleted.
    """
    overrides = parse_settings(settings)
    selection = _select_first_row(runs, overrides.get("dest_dir"))
    batch = define_selection(selection)
    [definition] = batch.runs
    assert selection.frame is not None
    with locate_command_error(selection.frame):
        reply = transport.send_request(requests.StartDebugRun(selection.dest_dir, batch, overrides))
    directory = Path(reply.dest_dir, definition.run)
    try:
        print(f"Running {definition.run} in {directory}", file=sys.stderr)
        status = _stream_log(directory)
        if status["state"] != DONE:
            raise Error(f"{definition.run} ended as {status['state']}: {status['reason']}")
        if not (call := reply.call):
            return directory
        return call_in_process(call, directory, definition.seed, selection.dest_dir, reply.parents)
    finally:
        cancel(reply.dest_dir)  # after an interrupt, or if the run has submitted others


def _select_first_row(runs: Where | pd.Series[Any], dest_dir: str | None) -> Selection:
    if isinstance(runs, pd.Series):
        runs = pd.DataFrame([runs])
    path, frame, _ = select_rows(runs, dest_dir)[0]
    if frame is None or frame.empty:
        raise Error("there is no row to run")
    upcast_columns = [key for key in frame.columns if is_upcast_column(frame[key])]
    return Selection(path, frame.iloc[:1].astype(dict.fromkeys(upcast_columns, "Int64")))


def _stream_log(directory: Path) -> pd.Series[Any]:
    """Print the run's log as it grows, and return its status row once it has ended."""
    decoder, offset = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0
    while True:
        status = wait(directory.parent, _POLL_SECONDS).iloc[0]
        with contextlib.suppress(FileNotFoundError), open(directory / LOG_FILE, "rb") as log:
            log.seek(offset)
            while data := log.read(2**20):
                print(decoder.decode(data), end="", flush=True)
            offset = log.tell()
        if status["state"] not in ACTIVE_STATUSES:
            return status
