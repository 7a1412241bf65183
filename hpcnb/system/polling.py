"""Polling loops."""

import time
lazy from collections.abc import Callable


def wait_until(
    condition: Callable[[], object], timeout_seconds: float, interval_seconds: float = 0.02
) -> bool:
    """Poll until `condition` returns a true value. Return False if the timeout expires first."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(interval_seconds)
    return True


class Backoff:
    """A polling interval that grows with the time already waited, under an optional timeout."""

    def __init__(self, timeout_seconds: float | None = None) -> None:
        self._start_time = time.monotonic()
        self._timeout_seconds = float("inf") if timeout_seconds is None else timeout_seconds

    def wait_for_next_poll(self, max_interval: float, min_interval: float = 0.02) -> bool:
        """Sleep for one interval. Return False, without sleeping, once the timeout has expired."""
        elapsed = time.monotonic() - self._start_time
        if elapsed >= self._timeout_seconds:
            return False
        time.sleep(min(min_interval + elapsed / 20, max_interval, self._timeout_seconds - elapsed))
        return True
