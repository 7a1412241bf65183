"""An engine's main thread: it starts workers, and monitors their segments."""

import functools
import math
import os
import sys
import threading
import time

from hpcnb.engine.allocation import DETACHED_REASON, Allocation
from hpcnb.engine.outcome_recorder import OutcomeRecorder
from hpcnb.engine.periodic_advance import PeriodicAdvance
from hpcnb.engine.run_source import RunSource
from hpcnb.engine.segment import Segment
from hpcnb.ledger.records import RunRecord
from hpcnb.runs.states import DONE
from hpcnb.system.suspension import SuspensionDetector
lazy from hpcnb.engine.chunks import choose_chunk_size, iter_chunk_outcomes

TICK_SECONDS = 0.1


class Supervisor:
    def __init__(self, allocation: Allocation, source: RunSource) -> None:
        threading.excepthook = _exit_on_thread_error
        self._allocation, self._source = allocation, source
        self._segment_by_worker: dict[threading.Thread, Segment] = {}
        self._recorder = OutcomeRecorder(allocation, self._handle_recorded)
        self._wakeup = threading.Event()
        self._suspension_detector, self._suspended_seconds = SuspensionDetector(), 0.0

    def supervise_runs(self) -> None:
        """Return when nothing is running, nothing can start, and every outcome is durable."""
        allocation = self._allocation
        last_heartbeat, periodic_advance = time.monotonic(), PeriodicAdvance(allocation)
        while True:
            if not (live_segments := list(self._segment_by_worker.values())):
                self._recorder.flush_outcomes()
            if allocation.check_detachment():
                for live_segment in live_segments:
                    live_segment.result.cancel_reason = DETACHED_REASON
            else:
                self._source.poll_ledger(live_segments, immediately=not live_segments)
            while segment := self._claim_segment():
                live_segments.append(segment)
                worker = threading.Thread(target=self._execute_segments, daemon=True)
                self._segment_by_worker[worker] = segment
                worker.start()
            if not (live_segments or self._source.is_waiting_for_cores()):
                return
            now = self._exclude_suspensions(live_segments)
            for segment in live_segments:
                segment.shell.enforce_deadlines(now)
            if not allocation.is_detached:
                is_requested = self._recorder.is_idle and self._source.pop_advance_request()
                periodic_advance.poll_timer(now, is_requested)
            if now > last_heartbeat + allocation.strategy.heartbeat_seconds:
                allocation.journal.record_heartbeat()
                last_heartbeat = now
            self._wakeup.wait(TICK_SECONDS)
            self._wakeup.clear()

    def _exclude_suspensions(self, live_segments: list[Segment]) -> float:
        """Move the deadlines past any new suspension, as schedulers do. Return the time."""
        now, total_seconds = self._suspension_detector.read_times()
        if seconds := total_seconds - self._suspended_seconds:
            self._suspended_seconds = total_seconds
            self._allocation.start_time += seconds
            for segment in live_segments:
                if segment.start_time < now - seconds / 2:
                    segment.exclude_suspension(seconds)
        return now

    def _claim_segment(self) -> Segment | None:
        return None if self._allocation.is_detached else self._source.claim_segment()

    def _execute_segments(self) -> None:
        worker = threading.current_thread()
        segment: Segment | None = self._segment_by_worker[worker]
        supervise_segment = functools.partial(self._segment_by_worker.__setitem__, worker)
        chunk_size, seconds_per_run = 1, math.inf
        while segment:
            supervise_segment(segment)
            segments = [segment]
            if segment.settings.execution.reuse_workers:
                chunk_size = choose_chunk_size(segment, chunk_size, seconds_per_run)
                segments += self._source.claim_similar_segments(segment, chunk_size - 1)
            outcomes = (
                iter_chunk_outcomes(self._allocation, segments, supervise_segment)
                if len(segments) > 1
                else [(segment, segment.execute_segment())]
            )
            total_seconds, has_only_successes = 0.0, True
            for ended_segment, run in outcomes:
                self._source.release_segment(ended_segment, outcome := run.to_record())
                self._recorder.add_outcome(ended_segment, outcome)
                total_seconds += outcome.seconds
                has_only_successes &= run.status == DONE
            # The last one shows whether the worker was kept.
            is_repeatable = has_only_successes and ended_segment.shell.was_process_retained
            seconds_per_run = total_seconds / len(segments) if is_repeatable else math.inf
            segment = self._claim_segment()
        self._allocation.bookkeeping_lock.release_if_held()
        self._recorder.request_flush()  # a child may be waiting for this outcome
        del self._segment_by_worker[worker]
        self._wakeup.set()

    def _handle_recorded(self, outcomes: list[RunRecord]) -> None:
        if self._source.confirm_outcomes(outcomes):
            self._wakeup.set()


def _exit_on_thread_error(failure: threading.ExceptHookArgs) -> None:
    """An engine that cannot keep its journal exits, and is then handled like any dead engine."""
    try:
        error = failure.exc_value or Exception()
        sys.__excepthook__(failure.exc_type, error, failure.exc_traceback)
    finally:
        os._exit(1)
