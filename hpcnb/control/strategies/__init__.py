"""The two dispatch strategies. No code outside this package distinguishes between them."""

import functools

from hpcnb.control.strategies.base import DispatchStrategy
lazy from hpcnb.control.strategies.local import LocalStrategy
lazy from hpcnb.control.strategies.scheduler import SchedulerStrategy


@functools.cache
def get_strategy(backend_name: str) -> DispatchStrategy:
    """Select by name, so that neither an engine nor a reader of a ledger imports the backend."""
    return LocalStrategy() if backend_name == "local" else SchedulerStrategy()
