"""Where a run's output is, given that its program may have a `run.log` of its own."""

import os

from hpcnb.runs.layout import DISPLACED_LOG_FILE, LOG_FILE
from hpcnb.system.files import read_tail


def find_output_path(run_directory: str) -> str:
    """Return the file that holds the run's stdout and stderr."""
    displaced_path = f"{run_directory}/{DISPLACED_LOG_FILE}"
    return displaced_path if os.path.exists(displaced_path) else f"{run_directory}/{LOG_FILE}"


def read_log_tail(run_directory: str, byte_count: int | None) -> str:
    """Return the end of `run.log` and, if that is the program's own, the end of the output."""
    text = read_tail(f"{run_directory}/{LOG_FILE}", byte_count)
    output = read_tail(f"{run_directory}/{DISPLACED_LOG_FILE}", byte_count)
    return f"{text}\n{output}" if output and text[-1:] not in "\n" else text + output
