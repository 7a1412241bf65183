"""Background refresh of widgets, with one thread for each data source."""

import threading
import time
from typing import Any, NamedTuple, Protocol

from IPython.core.getipython import get_ipython

MAX_INTERVAL_FACTOR = 5  # the interval's factor is the minutes of user inactivity, up to this
MAX_VIEWS_PER_SOURCE = 4
MAX_STOPPED_POLLERS = 8  # retained so that they resume if their source becomes active again


class Subscriber(Protocol):
    """A view that a poller refreshes. It must not print: a thread's output goes to any cell."""

    def refresh(self) -> bool:
        """Display the current state, and return whether it can still change."""

    def show_stopped(self, reason: str, /) -> None:
        """Display that refreshing has stopped, with `reason`."""


class Subscription(NamedTuple):
    """A view, with the notebook cell and the execution request that created it."""

    view: Subscriber
    cell_id: str | None
    request_id: str | None


class Poller:
    """Refreshes the views of one data source until none of them can change."""

    def __init__(self, key: str, interval_seconds: float) -> None:
        self.key = key
        self.interval_seconds = interval_seconds
        self.subscriptions: list[Subscription] = []
        self.is_polling = False
        self._wake_requested = False

    def wake(self) -> None:
        """Reset the polling interval, and restart polling if it has stopped."""
        with _lock:
            self._wake_requested = True
            if not self.is_polling:
                self.is_polling = True
                name = f"hpcnb poller {self.key}"
                threading.Thread(target=self._run_polling_loop, name=name, daemon=True).start()

    def _run_polling_loop(self) -> None:
        refresh_cpu_seconds, last_wake_time = 0.0, time.monotonic()
        while True:
            inactive_minutes = (time.monotonic() - last_wake_time) / 60
            interval_factor = min(max(inactive_minutes, 1), MAX_INTERVAL_FACTOR)
            # Refreshing delays the user's cells, so it is limited to a quarter of the time.
            time.sleep(max(self.interval_seconds * interval_factor, 3 * refresh_cpu_seconds))
            with _lock:
                if self._wake_requested:
                    last_wake_time = time.monotonic()
                self._wake_requested = False
                subscriptions = list(self.subscriptions)
            start_cpu_time = time.thread_time()
            active_flags = [self._refresh_view(subscription) for subscription in subscriptions]
            refresh_cpu_seconds = time.thread_time() - start_cpu_time
            with _lock:
                if not any(active_flags) and not self._wake_requested:
                    self.is_polling = False
                    return

    def _refresh_view(self, subscription: Subscription) -> bool:
        try:
            return subscription.view.refresh()
        except Exception as error:
            with _lock:
                self.subscriptions = [
                    other for other in self.subscriptions if other is not subscription
                ]
            subscription.view.show_stopped(f"{type(error).__name__}: {error}")
            return False


_lock = threading.RLock()
_pollers: dict[str, Poller] = {}  # least recently subscribed first


def subscribe_view(
    key: str, view: Subscriber, interval_seconds: float, is_active: bool = True
) -> Poller:
    """Refresh `view` while it can change, and again after each later cell execution.

    `key` identifies the data source. Polling starts immediately if `is_active`. The view replaces
    those of `key` that an earlier execution of the same cell created.
    """
    shell: Any = get_ipython()
    message = getattr(shell, "parent_header", None) or {}
    cell_id = message.get("metadata", {}).get("cellId")
    subscription = Subscription(view, cell_id, message.get("msg_id"))
    with _lock:
        poller = _pollers.pop(key) if key in _pollers else Poller(key, interval_seconds)
        _pollers[key] = poller
        previous = poller.subscriptions
        retained = [other for other in previous if not _is_replaced_by(other, subscription)]
        poller.subscriptions = [*retained, subscription][-MAX_VIEWS_PER_SOURCE:]
        evicted = [other for other in previous if other not in poller.subscriptions]
        _evict_stopped_pollers()
    for other in evicted:
        other.view.show_stopped("replaced by a newer view")
    if shell and _wake_pollers not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _wake_pollers)
    if is_active:
        poller.wake()
    return poller


def _is_replaced_by(old: Subscription, new: Subscription) -> bool:
    return bool(new.cell_id) and old.cell_id == new.cell_id and old.request_id != new.request_id


def _evict_stopped_pollers() -> None:
    stopped_keys = [key for key, poller in _pollers.items() if not poller.is_polling]
    for key in stopped_keys[:-MAX_STOPPED_POLLERS]:
        del _pollers[key]


def _wake_pollers(_execution_result: object) -> None:
    """Resume polling after a cell, which may have resubmitted runs."""
    with _lock:
        for poller in _pollers.values():
            if poller.subscriptions:
                poller.wake()
