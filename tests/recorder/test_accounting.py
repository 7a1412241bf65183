"""The usage of exited processes counts exactly once."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from hpcnb.recorder.accounting import ZERO_COUNTERS, ProcessCounters, UsageAccumulator

ACTIONS = st.sampled_from(["fork", "compute", "compute", "exit", "snapshot"])


@given(st.lists(st.tuples(ACTIONS, st.integers(0, 50)), max_size=80))
def test_the_total_is_exact_when_every_child_is_reaped(steps):
    """Processes fork, compute and exit at random, with snapshots at arbitrary times."""
    processes = {0: ProcessCounters(-1, 0, ZERO_COUNTERS)}
    accumulator, expected_ticks = UsageAccumulator(), 0
    for unused_pid, (action, number) in enumerate([*steps, ("snapshot", 0)], 1):
        pid = list(processes)[number % len(processes)]
        process = processes[pid]
        has_children = any(other.parent_pid == pid for other in processes.values())
        if action == "fork":
            processes[unused_pid] = ProcessCounters(pid, 0, ZERO_COUNTERS)
        elif action == "compute":
            processes[pid] = replace(process, cpu_ticks=process.cpu_ticks + number)
            expected_ticks += number
        elif action == "exit" and pid and not has_children:
            del processes[pid]
            parent = processes[process.parent_pid]
            children_ticks = parent.inclusive[0] + process.cpu_ticks + process.inclusive[0]
            inclusive = (children_ticks, *ZERO_COUNTERS[1:])
            processes[process.parent_pid] = replace(parent, inclusive=inclusive)
        elif action == "snapshot":
            accumulator.add_snapshot(dict(processes))
            assert accumulator.cpu_ticks == expected_ticks


def test_a_child_that_exits_just_after_its_parent_is_read_counts_once():
    accumulator, idle_parent = UsageAccumulator(), ProcessCounters(0, 0, ZERO_COUNTERS)
    accumulator.add_snapshot({1: idle_parent, 2: ProcessCounters(1, 40, ZERO_COUNTERS)})
    accumulator.add_snapshot({1: idle_parent})
    accumulator.add_snapshot({1: ProcessCounters(0, 0, (45, *ZERO_COUNTERS[1:]))})
    assert accumulator.cpu_ticks == 45
