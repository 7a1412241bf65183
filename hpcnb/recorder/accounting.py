"""Accumulating the usage of a changing set of processes, including those that have exited."""

from collections.abc import Mapping, Sequence

import msgspec

from hpcnb.recorder.membership import STEP_DAEMON_NAME, ProcessFinder
from hpcnb.system.process_procfs import (
    TICKS_PER_SECOND,
    count_open_files,
    read_io_counters,
    read_memory_usage,
    read_process,
)
from hpcnb.system.process_record import ProcessRecord

# The order of `ProcessCounters.inclusive`, after its first element.
COUNTER_NAMES = (
    "minor_faults", "major_faults",
    "io_read_bytes", "io_write_bytes", "io_read_ops", "io_write_ops",
)  # fmt: skip
ZERO_COUNTERS = (0,) * (1 + len(COUNTER_NAMES))


class ProcessCounters(msgspec.Struct, frozen=True, gc=False):
    """The cumulative counters of one process."""

    parent_pid: int
    cpu_ticks: int
    # The counters that include reaped children: their CPU ticks, and then `COUNTER_NAMES`.
    inclusive: tuple[int, ...]


_NEW_PROCESS_COUNTERS = ProcessCounters(0, 0, ZERO_COUNTERS)


def _add_counters(left: Sequence[int], right: Sequence[int]) -> tuple[int, ...]:
    return tuple(a + b for a, b in zip(left, right, strict=True))


def _subtract_counters(left: Sequence[int], right: Sequence[int]) -> tuple[int, ...]:
    return tuple(max(a - b, 0) for a, b in zip(left, right, strict=True))


class UsageAccumulator:
    """Totals over successive snapshots, in each of which parents were read before children.

    The counters of an exited process reappear in the ancestor that reaps it, and must not count
    twice. If they have not reappeared by the next snapshot, no member reaped the process.
    """

    def __init__(self) -> None:
        self.previous_snapshot: Mapping[int, ProcessCounters] = {}
        self.inclusive_totals: tuple[int, ...] = ZERO_COUNTERS
        self._own_cpu_ticks = 0
        # By ancestor: usage that is already counted, and may reappear in the next snapshot.
        self._pending_usage: dict[int, tuple[int, ...]] = {}

    @property
    def cpu_ticks(self) -> int:
        """The total CPU time of running and exited processes."""
        return self._own_cpu_ticks + self.inclusive_totals[0]

    def add_snapshot(self, snapshot: Mapping[int, ProcessCounters]) -> None:
        """Add the usage since the previous snapshot to the totals."""
        exited_usage = self._sum_exited_usage(snapshot)
        pending_usage = {}
        for pid, counters in snapshot.items():
            previous = self.previous_snapshot.get(pid, _NEW_PROCESS_COUNTERS)
            self._own_cpu_ticks += max(counters.cpu_ticks - previous.cpu_ticks, 0)
            if counters.inclusive == previous.inclusive and pid not in exited_usage:
                continue
            increase = _subtract_counters(counters.inclusive, previous.inclusive)
            if pid in self._pending_usage:
                increase = _subtract_counters(increase, self._pending_usage[pid])
            if pid in exited_usage:
                pending_usage[pid] = _subtract_counters(exited_usage[pid], increase)
                increase = _subtract_counters(increase, exited_usage[pid])
            self.inclusive_totals = _add_counters(self.inclusive_totals, increase)
        self.previous_snapshot, self._pending_usage = snapshot, pending_usage

    def _sum_exited_usage(
        self, snapshot: Mapping[int, ProcessCounters]
    ) -> dict[int, tuple[int, ...]]:
        """Return the counted usage of the exited processes, by nearest surviving ancestor."""
        previous_snapshot = self.previous_snapshot
        usage_by_ancestor: dict[int, tuple[int, ...]] = {}
        for pid in previous_snapshot.keys() - snapshot.keys():
            exited = previous_snapshot[pid]
            ancestor_pid = exited.parent_pid
            for _ in previous_snapshot:  # bounded, because reused pids can form a cycle
                if ancestor_pid in snapshot or ancestor_pid not in previous_snapshot:
                    break
                ancestor_pid = previous_snapshot[ancestor_pid].parent_pid
            usage = (exited.cpu_ticks + exited.inclusive[0], *exited.inclusive[1:])
            usage = _add_counters(usage, self._pending_usage.get(pid, ZERO_COUNTERS))
            ancestor_usage = usage_by_ancestor.get(ancestor_pid, ZERO_COUNTERS)
            usage_by_ancestor[ancestor_pid] = _add_counters(ancestor_usage, usage)
        return usage_by_ancestor


class ProcessTreeMonitor:
    """The usage of the job's processes on this node.

    Usage from before this object was created counts only with `include_past_usage`.
    """

    def __init__(self, finder: ProcessFinder, include_past_usage: bool = False) -> None:
        self.min_totals: dict[str, float] = {}  # lower bounds for `get_totals`
        self.peak_rss_bytes = 0  # of any one process, even between samples
        self._finder = finder
        self._members: dict[int, ProcessRecord] = {}
        self._accumulator = UsageAccumulator()
        self._initial_peak_bytes: dict[int, int] = {}
        self._sampled_cpu_ticks: dict[int, int] = {}
        if include_past_usage:
            self.update_counters()
            return
        self._accumulator.previous_snapshot = self._take_snapshot()
        for pid, process in self._members.items():
            self._initial_peak_bytes[pid] = read_memory_usage(pid)[0]
            self._sampled_cpu_ticks[pid] = process.cpu_ticks

    def _take_snapshot(self) -> dict[int, ProcessCounters]:
        new_members = self._finder.find_new_members(self._members)
        members, snapshot = {}, {}
        for member in (*self._members.values(), *new_members):
            pid = member.pid
            process = read_process(pid)
            if process is None or process.start_time != member.start_time:
                continue
            if not (io_counters := read_io_counters(pid)):
                previous = self._accumulator.previous_snapshot.get(pid, _NEW_PROCESS_COUNTERS)
                io_counters = previous.inclusive[3:]
            inclusive = (
                process.children_cpu_ticks,
                process.minor_faults,
                process.major_faults,
                *io_counters,
            )
            members[pid] = process
            snapshot[pid] = ProcessCounters(process.parent_pid, process.cpu_ticks, inclusive)
        self._members = members
        return snapshot

    def update_counters(self) -> None:
        """Read every process of the job, and add its new usage to the totals."""
        self._accumulator.add_snapshot(self._take_snapshot())

    def find_root_pids(self) -> set[int]:
        """Return the processes whose final counters no longer-lived member will include."""
        members = self._members
        return {
            pid
            for pid, process in members.items()
            if not process.is_zombie
            and (
                process.parent_pid not in members
                or members[process.parent_pid].name == STEP_DAEMON_NAME
            )
        }

    def get_totals(self) -> dict[str, float]:
        """Return the `COUNTER_NAMES` and the CPU seconds (`cpu`), as of the last update."""
        accumulator = self._accumulator
        totals: dict[str, float] = dict(
            zip(COUNTER_NAMES, accumulator.inclusive_totals[1:], strict=True)
        )
        totals["cpu"] = accumulator.cpu_ticks / TICKS_PER_SECOND
        return {name: max(value, self.min_totals.get(name, 0)) for name, value in totals.items()}

    def read_gauges(self, interval_seconds: float) -> dict[str, int]:
        """Return the current usage, and how many processes were busy since the previous call."""
        running = [process for process in self._members.values() if not process.is_zombie]
        rss_bytes = swap_bytes = 0
        for process in running:
            if process.is_fork_without_exec and not process.cpu_ticks:
                continue  # an idle fork has only the pages of its parent
            peak_bytes, swapped_bytes = read_memory_usage(process.pid)
            rss_bytes += process.rss_bytes
            swap_bytes += swapped_bytes
            if peak_bytes > self._initial_peak_bytes.get(process.pid, 0):
                self.peak_rss_bytes = max(self.peak_rss_bytes, peak_bytes)
        previous_ticks = self._sampled_cpu_ticks
        self._sampled_cpu_ticks = {process.pid: process.cpu_ticks for process in running}
        min_busy_ticks = interval_seconds * TICKS_PER_SECOND / 10
        return {
            "rss_bytes_sum": rss_bytes,
            "swap_bytes": swap_bytes,
            "n_procs": len(running),
            "n_threads": sum(process.thread_count for process in running),
            "n_open_fds": sum(count_open_files(process.pid) for process in running),
            "busy_procs": sum(
                process.cpu_ticks - previous_ticks.get(process.pid, 0) >= min_busy_ticks
                for process in running
            ),
        }
