"""Measuring how long this process has been suspended, which `time.monotonic` may include."""

import threading
import time

_INTERVAL_SECONDS = 0.25
_MIN_SUSPENSION_SECONDS = 1.5


class SuspensionDetector:
    """A thread that only sleeps. No I/O can delay it, so a long gap is a suspension."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_time, self._seconds = time.monotonic(), 0.0
        threading.Thread(target=self._measure_gaps, daemon=True).start()

    def _measure_gaps(self) -> None:
        while True:
            time.sleep(_INTERVAL_SECONDS)
            self.read_times()

    def read_times(self) -> tuple[float, float]:
        """Return `time.monotonic()`, and the seconds of all suspensions before that time."""
        with self._lock:
            now = time.monotonic()
            if (gap_seconds := now - self._last_time) > _MIN_SUSPENSION_SECONDS:
                self._seconds += gap_seconds
            self._last_time = now
            return now, self._seconds
