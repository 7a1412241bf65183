"""Telemetry's errors and warnings."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from hpcnb.errors import Error
lazy from hpcnb.system.log import log_os_errors

type WarningHandler = Callable[[str], object]


class TelemetryError(Error):
    """Telemetry cannot be recorded or read."""


class TelemetryWarning(UserWarning):
    """The reported values omit a part of the job."""


def print_warning(message: str) -> None:
    """Print `message` to standard error, if that stream is still writable."""
    # Writing to a closed stream raises ValueError.
    with log_os_errors("print a warning", BrokenPipeError), suppress(ValueError):
        print(f"hpcnb telemetry: {message}", file=sys.stderr, flush=True)


@contextmanager
def warn_on_error(consequence: str) -> Iterator[None]:
    """Turn any exception into a warning, because telemetry must never fail the job."""
    try:
        yield
    except Exception as error:
        print_warning(f"{consequence}: {error}")
