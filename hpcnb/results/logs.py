"""Reading runs' logs."""

import os
import time
lazy from collections.abc import Sequence

from hpcnb.runs.layout import LOG_FILE
from hpcnb.runs.log_files import read_log_tail
from hpcnb.system.client_cache import refresh_directory, refresh_parents
from hpcnb.system.log import log_debug


def _read_last_lines(run_directory: str, line_count: int | None) -> str:
    if line_count is None:
        return read_log_tail(run_directory, None)
    for byte_count in (256 * line_count + 1024, 2**16 * line_count):
        text = read_log_tail(run_directory, byte_count)
        lines = text.rstrip("\r\n").split("\n")
        if len(lines) > line_count or len(text) < byte_count // 4:
            break
    return "\n".join(lines[-line_count:]).replace("\r\n", "\n")


def read_logs(
    run_directories: Sequence[str], line_count: int | None
) -> tuple[list[str], list[float | None]]:
    """Return the end of each log, and the seconds since it was written. "" has no log."""
    texts, ages, now = [], list[float | None](), time.time()
    refresh_parents(run_directories)
    for directory in run_directories:
        path, age = f"{directory}/{LOG_FILE}", None
        try:
            if directory:
                if not os.path.exists(path):
                    refresh_directory(directory)
                age = max(now - os.path.getmtime(path), 0)
        except OSError as error:  # one inaccessible log must not hide the others
            log_debug("could not read %s: %s", path, error)
        ages.append(age)
        texts.append("" if age is None else _read_last_lines(directory, line_count))
    return texts, ages
