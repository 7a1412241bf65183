"""Diagnostic logging, to standard error at the level that HPCNB_LOG_LEVEL names."""

import os
import sys
lazy import functools
lazy import logging

LEVEL_VARIABLE = "HPCNB_LOG_LEVEL"
_FORMAT = "%(asctime)s hpcnb[%(process)d] %(levelname)s %(message)s"


def set_log_level(level_name: str) -> None:
    """Print hpcnb's log records at `level_name` or above to standard error."""
    logger = logging.getLogger("hpcnb")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(_FORMAT))
        logger.addHandler(handler)
    level = logging.getLevelNamesMapping().get(level_name.strip().upper())
    logger.setLevel(logging.WARNING if level is None else level)
    if level is None:
        logger.warning("%s=%r is not debug, info, warning or error", LEVEL_VARIABLE, level_name)


@functools.cache
def _get_logger() -> logging.Logger:
    if level_name := os.environ.get(LEVEL_VARIABLE):
        set_log_level(level_name)
    return logging.getLogger("hpcnb")


def is_debug_enabled() -> bool:
    # Importing `logging` is a measurable part of an engine's start-up, so it is avoided
    # unless the environment or the application has asked for logging.
    if "logging" not in sys.modules and not os.environ.get(LEVEL_VARIABLE):
        return False
    return _get_logger().isEnabledFor(logging.DEBUG)


def log_debug(message: str, *arguments: object) -> None:
    if is_debug_enabled():
        _get_logger().debug(message, *arguments)


def log_warning(message: str, *arguments: object) -> None:
    _get_logger().warning(message, *arguments)


class log_os_errors:
    """Context manager for a best-effort operation, whose `OSError` is logged and not raised.

    Errors of the `expected` types are part of normal operation, and are not logged.
    """

    def __init__(self, operation: str, *expected: type[OSError]) -> None:
        self._operation = operation
        self._expected = expected

    def __enter__(self) -> None:
        return None

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, OSError):
            return False
        if not isinstance(error, self._expected):
            _get_logger().info("could not %s: %s", self._operation, error)
        return True
