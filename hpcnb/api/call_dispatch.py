"""The thread that submits an executor's calls in batches, and completes their futures."""

import contextlib
import io
import threading
import time
from collections.abc import Iterable
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from itertools import batched
from typing import Any

from msgspec.structs import replace

from hpcnb.api import transport
from hpcnb.api.polling import PROGRESSING_STATUSES, STEP_CPU_FRACTION, ChangeFeed, CpuBudget
from hpcnb.errors import Error
from hpcnb.experiment.call_batches import CallCollector
from hpcnb.experiment.exception_pickles import load_exception
from hpcnb.experiment.introspection.shared_pickles import Pickled
from hpcnb.experiment.pickling import load_data
from hpcnb.runs.states import CANCELLED, DONE, FAILED, LOST, REMOVED, RUNNING, TIMEOUT
from hpcnb.service import requests
from hpcnb.system.log import log_debug

# A batch is submitted once the calls pause, or once its first call has waited long enough.
_PAUSE_SECONDS = 0.02
_MAX_IDLE_DELAY_SECONDS = 0.25  # while no earlier call is active
_MAX_BATCH_DELAY_SECONDS = 2
# While earlier calls are active, these limit the rate of batches.
_MIN_SCHEDULER_BATCH_INTERVAL_SECONDS = 1
_BATCH_CPU_FRACTION = 0.1
_MIN_POLL_SECONDS = 0.01
_READ_RETRY_SECONDS = 120
_MAX_OUTCOMES_PER_REQUEST = 64


class RunFuture(futures.Future[Any]):
    """The future of one call. `run` is the id of its run."""

    def __init__(self, dispatcher: CallDispatcher, run: str) -> None:
        super().__init__()
        self._dispatcher, self.run = dispatcher, run

    def cancel(self) -> bool:
        """Return True only if the call will never start."""
        self._dispatcher.cancel_calls([self])
        return self.cancelled()

    def mark_running(self) -> None:
        with self._condition:
            if not (self.running() or self.done()):
                self.set_running_or_notify_cancel()

    def mark_cancelled(self, reason: str) -> None:
        if super().cancel():
            self.set_running_or_notify_cancel()  # it wakes `wait` and `as_completed`
        else:
            self.set_exception(futures.CancelledError(f"{self.run}: {reason}"))

    def set_outcome(self, status: str, reason: str, data: bytes) -> None:
        if status in (CANCELLED, REMOVED):
            self.mark_cancelled(reason or "it was removed")
            return
        try:
            value = load_data(io.BytesIO(data)) if status == DONE and data else None
            error = None if status == DONE and data else self._build_error(status, reason, data)
        except Exception as load_error:  # unpickling can raise any exception
            value, error = None, load_error
        if error is None:
            self.set_result(value)
        else:
            self.set_exception(error)

    def _build_error(self, status: str, reason: str, data: bytes) -> BaseException:
        if data:
            return load_exception(data)
        if status == DONE:
            return Error(f"{self.run} is done, but its return value is missing")
        message = f"{self.run} ended as {status}: {reason}"
        if status == TIMEOUT:
            return TimeoutError(message)
        return BrokenProcessPool(message) if status in (FAILED, LOST) else Error(message)


class CallDispatcher:
    """Its thread exists while a future is pending, so the interpreter's exit waits for them.

    Whoever removes a future from `_unsent` or `_submitted` completes it, while holding no lock.
    """

    def __init__(self, request: requests.SubmitCalls, collector: CallCollector) -> None:
        self._request, self._collector = request, collector
        self._feed = ChangeFeed(request.dest_dir)
        self._step_budget, self._batch_budget = CpuBudget(), CpuBudget()
        self._lock = threading.RLock()
        self._submission_lock = threading.Lock()  # held while calls are in neither dict
        self._wakeup = threading.Event()
        self._thread: threading.Thread | None = None
        self._unsent: dict[str, RunFuture] = {}
        self._submitted: dict[str, RunFuture] = {}
        self._first_call_time = self._last_call_time = 0.0
        self._last_change_time = self._last_read_time = self._next_poll_time = 0.0
        self._needs_step = self._has_live_jobs = self._is_closed = False
        self._ended_runs: list[str] = []  # whose outcomes have not been read yet

    def add_call(self, function_name: str, function: Pickled, arguments: Pickled) -> RunFuture:
        with self._lock:
            self.check_open()
            run = self._collector.add_call(function_name, function, arguments)
            self._last_call_time = time.monotonic()
            if not self._unsent:
                self._first_call_time = self._last_call_time
                self._wakeup.set()
            future = self._unsent[run] = RunFuture(self, run)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._dispatch_calls, name="hpcnb executor", daemon=False
                )
                self._thread.start()
            return future

    def list_submitted_runs(self) -> list[str]:
        with self._lock:
            return list(self._submitted)

    def check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def close_dispatcher(self, wait: bool, cancel_futures: bool) -> None:
        with self._submission_lock, self._lock:
            self._is_closed, thread = True, self._thread
            pending_futures = [*self._unsent.values(), *self._submitted.values()]
        if cancel_futures:
            self.cancel_calls(pending_futures)
        self._wakeup.set()
        if not wait or thread is threading.current_thread():
            return
        if thread:
            thread.join()
        # The caller may delete `dest_dir` next.
        if self._last_read_time and not self._feed.read_changes(True).has_running_runs:
            self._feed.await_job_exit()

    def cancel_calls(self, selected_futures: Iterable[RunFuture]) -> None:
        runs = [
            future.run for future in selected_futures if not (future.done() or future.running())
        ]
        if not runs:
            return
        with self._submission_lock:
            with self._lock:
                cancelled_futures = [self._unsent.pop(run) for run in runs if run in self._unsent]
                runs = [run for run in runs if run in self._submitted]
            if runs:
                request = requests.CancelUnstarted(self._request.dest_dir, runs)
                cancelled_futures += self._pop_submitted(transport.send_request(request).runs)
                self._needs_step, self._next_poll_time = True, time.monotonic() + _PAUSE_SECONDS
                self._wakeup.set()
                self._mark_running(runs)
        for future in cancelled_futures:
            future.mark_cancelled("")

    def _mark_running(self, runs: Iterable[str]) -> None:
        with self._lock:
            for future in filter(None, map(self._submitted.get, runs)):
                future.mark_running()

    def _pop_submitted(self, runs: Iterable[str]) -> list[RunFuture]:
        with self._lock:
            return [self._submitted.pop(run) for run in runs if run in self._submitted]

    def _dispatch_calls(self) -> None:
        while True:
            self._wakeup.clear()
            with self._lock:
                if not (self._unsent or self._submitted or self._needs_step):
                    self._thread = None
                    return
                batch_time = self._get_batch_time()
            is_polling = self._submitted or self._needs_step
            poll_time = self._next_poll_time if is_polling else float("inf")
            try:
                if batch_time <= time.monotonic():
                    self._submit_batch()
                elif poll_time <= time.monotonic():
                    self._poll_runs()
                else:
                    self._wakeup.wait(min(min(batch_time, poll_time) - time.monotonic(), 1))
            except BaseException as error:  # a callback's, which the future catches only in part
                log_debug("a callback of a future raised %r", error)

    def _get_batch_time(self) -> float:
        if not self._unsent:
            return float("inf")
        if self._is_closed:
            return 0
        pause_time = self._last_call_time + _PAUSE_SECONDS
        if not self._submitted:
            return min(pause_time, self._first_call_time + _MAX_IDLE_DELAY_SECONDS)
        return max(
            min(pause_time, self._first_call_time + _MAX_BATCH_DELAY_SECONDS),
            self._batch_budget.get_due_time(
                _BATCH_CPU_FRACTION,
                0 if self._feed.has_local_jobs else _MIN_SCHEDULER_BATCH_INTERVAL_SECONDS,
            ),
        )

    def _submit_batch(self) -> None:
        failure = None
        with self._submission_lock, self._batch_budget.measure_cost():
            try:
                with self._lock:
                    batch_futures, self._unsent = self._unsent, {}
                    batch = self._collector.pop_batch(batch_futures.__contains__)
                transport.send_request(replace(self._request, batch=batch))
                with self._lock:
                    self._submitted |= batch_futures
            except Exception as error:
                failure = error
        self._last_change_time = self._last_read_time = self._next_poll_time = time.monotonic()
        self._has_live_jobs = True
        for future in batch_futures.values() if failure else ():
            future.set_exception(failure)

    def _poll_runs(self) -> None:
        try:
            self._read_changes()
            self._complete_futures()
            self._last_read_time = time.monotonic()
        except Exception as error:  # a file server's failure may be temporary
            log_debug("could not poll %s: %r", self._request.dest_dir, error)
            if time.monotonic() > self._last_read_time + _READ_RETRY_SECONDS:
                self._needs_step = False
                for future in self._pop_submitted(list(self._submitted)):
                    future.set_exception(error)
        finally:
            now = time.monotonic()
            interval = _MIN_POLL_SECONDS + (now - self._last_change_time) / 20
            self._next_poll_time = now + min(interval, self._feed.max_poll_seconds)

    def _read_changes(self) -> None:
        # After a cancel, a step ends the jobs; the budget merges the steps of a series of cancels.
        may_submit = self._step_budget.is_due(0.2 if self._needs_step else STEP_CPU_FRACTION)
        self._needs_step &= not may_submit
        with self._step_budget.measure_cost() if may_submit else contextlib.nullcontext():
            changes = self._feed.read_changes(may_submit)
        running_runs = []
        for run, status in zip(changes.runs, changes.statuses, strict=True):
            if run in self._submitted:
                self._last_change_time = time.monotonic()
                if status == RUNNING:
                    running_runs.append(run)
                elif status not in PROGRESSING_STATUSES:
                    self._ended_runs.append(run)
        self._mark_running(running_runs)
        if self._has_live_jobs and not changes.has_live_jobs:
            self._needs_step |= len(self._submitted) > len(self._ended_runs)
        self._has_live_jobs = changes.has_live_jobs
        if changes.is_complete:
            for future in self._pop_submitted(self._submitted.keys() - set(changes.runs)):
                message = f"{future.run} is no longer in {self._request.dest_dir}; was it deleted?"
                future.set_exception(Error(message))

    def _complete_futures(self) -> None:

        runs = [run for run in dict.fromkeys(self._ended_runs) if run in self._submitted]
        for chunk in batched(runs, _MAX_OUTCOMES_PER_REQUEST, strict=False):
            request = requests.ReadCallOutcomes(self._request.dest_dir, list(chunk))
            for run, outcome in zip(chunk, transport.send_request(request).outcomes, strict=True):
                if outcome[0] not in PROGRESSING_STATUSES:  # it may have been resubmitted since
                    with self._submission_lock:  # a concurrent `cancel` must complete it itself
                        ended_futures = self._pop_submitted([run])
                    for future in ended_futures:
                        future.set_outcome(*outcome)
        self._ended_runs.clear()
