"""An experiment's backlog in a simulation: which segments hpcnb would submit, and when."""

from collections import deque
from collections.abc import Sequence

from hpcnb.graph import Graph


class Backlog:
    """Submits a run's segments in sequence, once its parents are done and a queue slot is free.

    Segments are numbered consecutively across runs. `segment_ranges` has each run's range, which
    is empty for a run that is not simulated.
    """

    def __init__(
        self,
        graph: Graph,
        segment_ranges: Sequence[range],
        done_flags: Sequence[bool],
        max_active_segments: float,
    ) -> None:
        self.graph, self.segment_ranges = graph, segment_ranges
        self.free_slots = max_active_segments
        self.run_by_segment = [run for run, segments in enumerate(segment_ranges) for _ in segments]
        self.ready_segments = deque(
            segments[0]
            for run, segments in enumerate(segment_ranges)
            if segments and not graph.count_unfinished_parents(run)
        )
        for run, is_done in enumerate(done_flags):
            if is_done:
                self._finish_run(run)

    def pop_ready_segments(self) -> list[int]:
        """Return the segments to submit now, and count them as active."""
        count = int(min(self.free_slots, len(self.ready_segments)))
        self.free_slots -= count
        return [self.ready_segments.popleft() for _ in range(count)]

    def record_segment_end(self, segment: int, succeeded: bool) -> None:
        self.free_slots += 1
        run = self.run_by_segment[segment]
        if succeeded and segment + 1 in self.segment_ranges[run]:
            self.ready_segments.appendleft(segment + 1)  # started runs have priority
        elif succeeded:
            self._finish_run(run)

    def _finish_run(self, run: int) -> None:
        unblocked_nodes = self.graph.mark_finished(run)
        for node in unblocked_nodes:
            if node >= len(self.segment_ranges):  # a barrier node, which finishes immediately
                unblocked_nodes += self.graph.mark_finished(node)
            elif self.segment_ranges[node]:
                self.ready_segments.append(self.segment_ranges[node][0])
