"""Where a supervisor gets its segments from."""

from abc import ABC, abstractmethod

from hpcnb.engine.allocation import Allocation
from hpcnb.engine.segment import Segment
from hpcnb.ledger.records import RunRecord
from hpcnb.runs.states import DONE, RunState
from hpcnb.system.files import retry_transient_errors


class RunSource(ABC):
    is_step_needed = True  # when the engine exits

    @abstractmethod
    def claim_segment(self) -> Segment | None:
        """Return the next segment that may start now, if there is one."""

    def claim_similar_segments(self, segment: Segment, max_count: int) -> list[Segment]:
        """Return first segments that can follow `segment` in its worker, with its resources."""
        return []

    def release_segment(self, segment: Segment, outcome: RunRecord) -> None:
        return None

    def confirm_outcomes(self, outcomes: list[RunRecord]) -> bool:
        """They are verified and in the journal. Return whether more segments may be ready."""
        return False

    def poll_ledger(self, live_segments: list[Segment], immediately: bool) -> None:
        return None

    def is_waiting_for_cores(self) -> bool:
        """Return whether a ready run can start once another engine frees a core."""
        return False

    def pop_advance_request(self) -> bool:
        """Return whether runs have become ready that other jobs should be submitted for."""
        return False


class AssignedRun(RunSource):
    """The one run of an array element."""

    def __init__(self, allocation: Allocation, index: int) -> None:
        self._allocation = allocation
        self._assignments = [allocation.manifest.decode_assignment(index)]

    def confirm_outcomes(self, outcomes: list[RunRecord]) -> bool:
        self.is_step_needed = outcomes[-1].state != DONE
        return False

    def claim_segment(self) -> Segment | None:
        if self._assignments and not self._allocation.is_interrupted:
            assignment = self._assignments.pop()
            record = assignment.record
            if retry_transient_errors(self._allocation.claims.try_claim, record.claim_name):
                parents = self._allocation.manifest.decode_parents(assignment)
                return Segment(self._allocation, assignment, RunState.from_record(record), parents)
        return None
