"""The Python side of the shell functions `telemetry_start` and `telemetry_stop`."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from hpcnb.recorder.diagnostics import TelemetryError
from hpcnb.recorder.session import RecordingHandle, start_recording, stop_recording
lazy from hpcnb.recorder.launch import resolve_hpcnb_command
lazy from hpcnb.recorder.planning import build_job_options


class _ShellState(msgspec.Struct):
    """The JSON value that the shell stores between `telemetry_start` and `telemetry_stop`."""

    handle: RecordingHandle = msgspec.field(name="recording")
    should_merge: bool = msgspec.field(name="merge")


def render_shell_functions() -> str:
    """Return the bash source of `telemetry_start` and `telemetry_stop`, for this interpreter."""
    source = Path(__file__).with_name("telemetry.sh").read_text()
    hpcnb_command = shlex.join(resolve_hpcnb_command(None, os.environ))
    return f'{source}\n_hpcnb() {{ {hpcnb_command} "$@"; }}'


def start_shell_recording(
    overrides: Mapping[str, Any], *, single_node: bool, should_merge: bool, program: str | None
) -> str:
    """Start the loggers of the calling script, and return the state for `stop_shell_recording`.

    `overrides` are fields of `LoggerOptions`, and `program` is the `hpcnb` executable.
    """
    fields = dict(overrides)
    script_pid = fields.get("tree_pid") or os.getppid()
    options = build_job_options(os.environ, script_pid, fields.pop("output", None))
    session = start_recording(msgspec.structs.replace(options, **fields), single_node, program)
    return msgspec.json.encode(_ShellState(session.handle, should_merge)).decode()


def stop_shell_recording(encoded_state: str, exit_status: int | None) -> None:
    """Stop the recording for which `start_shell_recording` returned `encoded_state`."""
    try:
        state = msgspec.json.decode(encoded_state, type=_ShellState)
    except ValueError as error:
        raise TelemetryError(f"the argument is not the output of `start`: {error}") from None
    stop_recording(state.handle, exit_status, state.should_merge)
