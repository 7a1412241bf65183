"""The thread that writes outcomes to the journal, once the runs' files are known to be stored."""

import math
import queue
import threading
import time
lazy from collections.abc import Callable

from hpcnb.engine.allocation import Allocation
from hpcnb.engine.segment import Segment
from hpcnb.ledger.records import RunRecord


class OutcomeRecorder:
    """Writes in batches, since each write waits for a sync of the file system."""

    def __init__(
        self, allocation: Allocation, handle_recorded: Callable[[list[RunRecord]], None]
    ) -> None:
        self._allocation, self._handle_recorded = allocation, handle_recorded
        self._outcomes: queue.Queue[tuple[Segment, RunRecord]] = queue.Queue()
        self._flush_requested = threading.Event()
        self._last_error_time = -math.inf
        threading.Thread(target=self._record_batches, daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return not self._outcomes.unfinished_tasks

    def add_outcome(self, segment: Segment, outcome: RunRecord) -> None:
        self._outcomes.put((segment, outcome))

    def request_flush(self) -> None:
        self._flush_requested.set()

    def flush_outcomes(self) -> None:
        self.request_flush()
        self._outcomes.join()

    def _record_batches(self) -> None:
        while True:
            batch = [self._outcomes.get()]
            self._flush_requested.wait(self._allocation.strategy.ledger_poll_seconds / 2)
            self._flush_requested.clear()
            while not self._outcomes.empty():
                batch.append(self._outcomes.get())
            if not self._allocation.journal.sync_file_system():
                self._last_error_time = time.monotonic()
            records = [self._verify_outcome(*item) for item in batch]
            self._allocation.append_durably(records)
            self._handle_recorded(records)
            for _ in batch:
                self._outcomes.task_done()

    def _verify_outcome(self, segment: Segment, outcome: RunRecord) -> RunRecord:
        """An error is reported once, and may belong to any segment that had started by then."""
        if segment.start_time <= self._last_error_time:
            if revised_run := segment.revise_if_data_is_lost():
                return revised_run.to_record()
        return outcome
