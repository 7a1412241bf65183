"""Calling `advance` from a running engine, so that a dead job is noticed while runs are active."""

import math
import os
lazy import subprocess
lazy import threading

from hpcnb.engine.allocation import Allocation
from hpcnb.ledger.paths import get_ledger_path
from hpcnb.system import files
from hpcnb.system.log import log_os_errors
lazy from hpcnb.backends import get_backend_class

# If the engine that runs the steps dies, another takes over within two intervals.
_INTERVALS_PER_WATCHDOG_PERIOD = 3


class StepElection:
    """Selects one of an experiment's engines for each periodic step, with no shared clock.

    Steps are numbered files. An engine that sees the same number twice in a row, one interval
    apart, tries to create the next, which only one engine can.
    """

    def __init__(self, dest_dir: str) -> None:
        self._directory = get_ledger_path(dest_dir, "periodic")
        self._last_number: int | None = None

    def try_election(self) -> bool:
        """Return whether the caller runs this interval's step."""
        try:
            numbers = [int(name) for name in os.listdir(self._directory) if name.isdecimal()]
        except FileNotFoundError:
            numbers = []
            with log_os_errors(f"create {self._directory}", FileExistsError):
                os.mkdir(self._directory)
        previous_number, self._last_number = self._last_number, max(numbers, default=0)
        if self._last_number != previous_number:
            return False
        self._last_number += 1
        if not files.create_exclusively(f"{self._directory}/{self._last_number}", b""):
            return False
        for number in numbers:
            files.remove_if_exists(f"{self._directory}/{number}")
        return True


class PeriodicAdvance:
    def __init__(self, allocation: Allocation) -> None:
        self._allocation, self._election = allocation, StepElection(allocation.dest_dir)
        period = allocation.manifest.stored_settings.watchdog_seconds  # 0 disables the steps
        self._has_memory_for_step = bool(period)
        is_enabled = period and allocation.strategy.has_watchdog
        self._interval = period / _INTERVALS_PER_WATCHDOG_PERIOD if is_enabled else math.inf
        self._next_time = allocation.start_time + self._interval
        self._thread: threading.Thread | None = None

    def poll_timer(self, now: float, is_requested: bool) -> None:
        """The supervisor calls this at each tick, with `time.monotonic()`."""
        if is_requested and self._has_memory_for_step:
            threading.Thread(target=self._run_handler, args=("advance",), daemon=True).start()
        if now >= self._next_time and not self._allocation.is_interrupted:
            self._next_time = now + self._interval
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._advance_if_elected, daemon=True)
                self._thread.start()

    def _advance_if_elected(self) -> None:
        if get_backend_class(self._allocation.settings.backend).has_submit_host_jobs:
            return  # its watchdog is running, and polls the queue itself
        if self._allocation.check_detachment():
            return
        with log_os_errors("elect an engine for the periodic step"):
            if self._election.try_election():
                self._run_handler("periodic")

    def _run_handler(self, event: str) -> None:
        with log_os_errors(f"start the handler of the event {event}"):
            subprocess.run(self._allocation.build_handler_command(event))
