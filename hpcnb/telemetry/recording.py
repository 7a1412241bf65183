"""Recording a block of Python code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from hpcnb.recorder.diagnostics import warn_on_error
from hpcnb.recorder.planning import build_job_options
from hpcnb.recorder.session import RecordingHandle, start_recording
lazy from hpcnb.telemetry.job import Job, load

# Every process that the block starts inherits the marker, which identifies orphans.
_MARKER_PREFIX = "HPCNB_TELEMETRY_MARK"


class Recording(RecordingHandle):
    """The value of `record`. `directory` and `job_id` are the arguments of `load` and `merge`."""

    def load(self) -> Job:
        """Load the data recorded so far, for its summary, series, charts and advice."""
        return load(self.directory, self.job_id)


def _get_exit_status(error: BaseException) -> int:
    """Return the status with which Python exits if `error` is not caught."""
    if isinstance(error, SystemExit):
        if error.code is None:
            return 0
        return error.code if isinstance(error.code, int) else 1
    return 130 if isinstance(error, KeyboardInterrupt) else 1


@contextmanager
def record(
    output: str | os.PathLike[str] | None = None,
    *,
    interval: float = 0.5,
    gpu_interval: float = 5.0,
    summary_every: float = 30.0,
    single_node: bool = False,
    merge: bool = True,
) -> Iterator[Recording]:
    """Record this job's resource usage on each of its nodes, during a `with` block.

    `output` is a directory, or a file name with an extension, in which `{host}`, `{jobid}` and
    `{user}` are substituted. The default is $HPC_DASHBOARD_DIR, or else the working directory.
    `interval`, `gpu_interval` and `summary_every` are in seconds. `single_node` measures only this
    node, and `merge=False` leaves the nodes' summaries unmerged. Outside a scheduler's job, this
    process and its descendants are measured.

    The value has `.directory`, `.job_id` and `.load()`. An interval that is out of range raises
    `TelemetryError`. Any other failure only prints a warning, and the block still runs.
    """
    marker_name = f"{_MARKER_PREFIX}_{os.urandom(6).hex()}"  # unique, so that recordings can nest
    options = msgspec.structs.replace(
        build_job_options(os.environ, os.getpid(), None if output is None else os.fspath(output)),
        interval=interval,
        gpu_interval=gpu_interval,
        summary_every=summary_every,
        mark=f"{marker_name}=1",
    )
    options.validate_intervals()
    session, recording = None, Recording(os.path.dirname(options.output), job_id="")
    with warn_on_error("nothing is being recorded"):
        session = start_recording(options, single_node)
        recording = Recording(**msgspec.structs.asdict(session.handle))
    os.environ[marker_name] = "1"
    exit_status = 0
    try:
        yield recording
    except BaseException as error:
        exit_status = _get_exit_status(error)
        raise
    finally:
        os.environ.pop(marker_name, None)
        if session:
            session.stop_loggers(exit_status, merge)
