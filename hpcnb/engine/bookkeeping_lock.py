"""Letting one worker thread at a time do the bookkeeping between two short runs."""

import threading

_TIMEOUT_SECONDS_PER_RUN = 0.002


class BookkeepingLock:
    """Only an optimization: a thread that cannot get it in time continues without it.

    Each of a run's system calls would otherwise pass the GIL to another thread and wait for its
    return, which costs more than the call. On a slow file system the timeout restores concurrency.
    """

    def __init__(self) -> None:
        self._lock, self._holder_id = threading.Lock(), 0

    def try_acquire(self, run_count: int = 1) -> None:
        if self._lock.acquire(timeout=_TIMEOUT_SECONDS_PER_RUN * run_count):
            self._holder_id = threading.get_ident()

    def release_if_held(self) -> None:
        if self._holder_id == threading.get_ident():
            self._holder_id = 0
            self._lock.release()
