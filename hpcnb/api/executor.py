"""A `concurrent.futures.Executor` whose calls are runs."""

import collections
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from types import TracebackType
from typing import Any, Literal

from hpcnb.api import transport
from hpcnb.api.call_dispatch import CallDispatcher, RunFuture
from hpcnb.api.monitoring import status
from hpcnb.api.run_control import cancel
from hpcnb.engine.executor_call import CallRunner, CallTable, call_for_each
from hpcnb.errors import Error
from hpcnb.experiment.call_batches import CallCollector, CallFormat, get_callable_name
from hpcnb.experiment.definitions import DefinitionBatch
from hpcnb.experiment.introspection.call_pickles import CallPickler
from hpcnb.experiment.introspection.shared_pickles import Pickled, SharingPickler
from hpcnb.experiment.setting_parsers import parse_settings
from hpcnb.experiment.settings import get_default_dest_dir
from hpcnb.service import requests
from hpcnb.system.files import resolve_path

# Iterating over one of these runs none of the user's code, which could modify an argument.
_PASSIVE_ITERABLE_TYPES = (list, tuple, range, set, frozenset, dict, str, itertools.repeat)


def _check_count(name: str, count: int | None) -> None:
    if count is not None and not hasattr(count, "__index__"):
        raise TypeError(f"{name} must be an integer or None, not {count!r}")
    if count is not None and count < 1:
        raise ValueError(f"{name} must be greater than 0, not {count}")


class Executor(futures.Executor):
    """A replacement for `ProcessPoolExecutor`. Each call is a run in `dest_dir`.

        with hpcnb.Executor(max_workers=50, walltime=2) as executor:
            scores = list(executor.map(fit_model, rates))

    max_workers: the limit of simultaneous calls; on a cluster, the number of allocations.
    mp_context: ignored.
    initializer: called with `initargs` in each process, before its first call.
    max_tasks_per_child: any value turns `reuse_workers` off.
    settings: those of `submit`, such as `backend`, `dest_dir` or `reuse_workers`.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        **settings: Any,
    ) -> None:
        _check_count("max_workers", max_workers)
        _check_count("max_tasks_per_child", max_tasks_per_child)
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a callable, not {initializer!r}")
        overrides = parse_settings(settings)
        if max_workers and not overrides.keys().isdisjoint(("pack", "slots")):
            raise Error("max_workers sets pack and slots; pass either it or those")
        if max_tasks_per_child:
            overrides["reuse_workers"] = False
        if overrides.get("config_dir"):
            overrides["config_dir"] = resolve_path(overrides["config_dir"])
        self.dest_dir = resolve_path(overrides.get("dest_dir") or get_default_dest_dir())
        request = requests.SubmitCalls(
            self.dest_dir,
            DefinitionBatch(column_settings=[{}]),
            overrides,
            max_workers and int(max_workers),
        )
        transport.send_request(request)
        self._pickler = CallPickler()
        initializer_pickle = None
        if initializer is not None:
            initializer_pickle = SharingPickler().pickle_value((initializer, tuple(initargs)))
        collector = CallCollector(
            CallFormat(CallRunner, CallTable), initializer_pickle, bool(overrides.get("config_dir"))
        )
        self._dispatcher = CallDispatcher(request, collector)

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        """Return the future of `fn(*args, **kwargs)`. All three are captured as they are now."""
        return self._submit_call(get_callable_name(fn), fn, args, kwargs)

    def _submit_call(
        self, function_name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> RunFuture:
        """`function` may be `Pickled` already, if no argument can have been modified since."""
        self._dispatcher.check_open()
        try:
            if type(function) is not Pickled:
                function = self._pickler.pickle_function(function)
            arguments = self._pickler.pickle_arguments(args, kwargs)
            return self._dispatcher.add_call(function_name, function, arguments)
        except Exception as error:  # as in a process pool, the future gets the pickler's exception
            self._dispatcher.check_open()
            (future := RunFuture(self._dispatcher, "")).set_exception(error)
            return future

    def map[T](
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Return an iterator of the values of `fn` for the items of `iterables`, in order.

        Each run makes `chunksize` calls. With `buffersize`, only that many runs are submitted
        ahead of the iterator. If it ends early, the runs that have not started are cancelled.
        """
        _check_count("chunksize", chunksize)
        _check_count("buffersize", buffersize)
        self._dispatcher.check_open()
        deadline = None if timeout is None else time.monotonic() + timeout
        is_passive = all(type(item) in _PASSIVE_ITERABLE_TYPES for item in iterables)
        new_futures = self._iter_map_futures(
            fn, zip(*iterables, strict=False), chunksize, is_passive and not buffersize
        )
        pending_futures = collections.deque(itertools.islice(new_futures, buffersize))
        values = self._iter_values(pending_futures, new_futures, deadline)
        return values if chunksize == 1 else (item for chunk in values for item in chunk)

    def _iter_map_futures(
        self, fn: Callable[..., Any], items: Iterator[Any], chunksize: int, is_passive: bool
    ) -> Iterator[RunFuture]:
        function: Any = fn
        name = get_callable_name(fn)
        if chunksize > 1:
            function = functools.partial(call_for_each, fn)
            items = zip(itertools.batched(items, chunksize, strict=False))
        if is_passive:
            with contextlib.suppress(Exception):  # each future then gets it
                function = self._pickler.pickle_function(function)
        for args in items:
            yield self._submit_call(name, function, args, {})

    def _iter_values(
        self,
        pending_futures: collections.deque[RunFuture],
        new_futures: Iterator[RunFuture],
        deadline: float | None,
    ) -> Iterator[Any]:
        try:
            while pending_futures:
                pending_futures.extend(itertools.islice(new_futures, 1))
                pending_futures[0].result(None if deadline is None else deadline - time.monotonic())
                yield pending_futures.popleft().result()
        finally:
            self._dispatcher.cancel_calls(pending_futures)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accept no further calls. `cancel_futures` cancels those that have not started."""
        self._dispatcher.close_dispatcher(wait, cancel_futures)

    def terminate_workers(self) -> None:
        """Shut down, and cancel every call, including those that are running."""
        self.shutdown(wait=False, cancel_futures=True)
        if runs := self._dispatcher.list_submitted_runs():
            cancel(status(self.dest_dir).loc[runs])

    kill_workers = terminate_workers

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> Literal[False]:
        # An interrupt would also stop a process pool's workers, but it does not reach the engines.
        is_interrupted = isinstance(exc_val, KeyboardInterrupt)
        self.shutdown(wait=not is_interrupted, cancel_futures=is_interrupted)
        return False
