"""The state of every task, and the valid transitions. This module uses no clock and no I/O."""

from array import array
from collections.abc import Sequence
from heapq import heappop, heappush

from hpcnb.graph import CycleError, Graph
from hpcnb.tasks.errors import TaskError

STATES = ("assigned", "queued", "running", "finished", "cancelled")
ASSIGNED, QUEUED, RUNNING, FINISHED, CANCELLED = range(len(STATES))
JOB_COMPLETE_MESSAGE = "every task has ended"

MAX_FAILURES = 5
MAX_IDS_PER_ASSIGN = 1_000_000
MAX_TASKS = 20_000_000
MAX_BUNDLE_BYTES = 65_536
MAX_LABEL_BYTES = 1024
MAX_LEASE_SECONDS = 366 * 24 * 3600


class TaskTable:
    """Tasks by id, stored by column to limit the memory that a million of them need.

    Ids count from 1, and row 0 is unused. A method that raises leaves the table unchanged.
    Timestamps are `current_time`, which the caller sets. An `attempt` of 0 matches any attempt.
    Replaying a journal regenerates the `reason` texts, so rewording one changes stored jobs.
    """

    def __init__(self) -> None:
        self.current_time = 0.0
        self.graph = Graph()
        self.state = bytearray()
        self.bundle: list[str] = []
        self.instance: list[str] = []
        self.queued_from = array("i")
        self.attempt = array("i")
        self.queued_at, self.started_at, self.ended_at = array("d"), array("d"), array("d")
        self.reason: dict[int, str] = {}
        self.running_leases: dict[int, float] = {}  # seconds, or 0 for no lease
        self.state_counts = [0] * len(STATES)
        self._failure_counts: dict[int, int] = {}
        # For each task, the number of engines that lost it but may still report a result.
        self._pending_late_reports: dict[int, int] = {}
        self._ready_heap: list[int] = []  # stale entries are removed when they reach the top
        self._append_rows(1)

    def __len__(self) -> int:
        return len(self.state) - 1

    def get_state(self, task_id: int) -> int:
        """Return the task's index in `STATES`. Raise `TaskError` for an unknown id."""
        if not 0 < task_id < len(self.state):
            valid_ids = f"ids run from 1 to {len(self)}" if len(self) else "none has been assigned"
            raise TaskError(f"unknown task {task_id}: {valid_ids}")
        return self.state[task_id]

    def find_ready_task(self) -> int | None:
        """Return the lowest id that is queued and has no unfinished parent."""
        heap = self._ready_heap
        while heap and (
            self.state[heap[0]] != QUEUED or self.graph.count_unfinished_parents(heap[0])
        ):
            heappop(heap)
        return heap[0] if heap else None

    def is_attempt_running(self, task_id: int, attempt: int) -> bool:
        """Return whether the task is running, and at `attempt`."""
        return task_id in self.running_leases and self.attempt[task_id] == attempt

    def assign_ids(self, count: int) -> None:
        """Create `count` tasks with consecutive ids."""
        if not 1 <= count <= MAX_IDS_PER_ASSIGN:
            raise TaskError(f"the count must be from 1 to {MAX_IDS_PER_ASSIGN}, not {count}")
        if len(self) + count > MAX_TASKS:
            raise TaskError(f"one server holds at most {MAX_TASKS} tasks")
        self._append_rows(count)
        self.state_counts[ASSIGNED] += count

    def queue_task(self, task_id: int, bundle: str, queued_from: int) -> None:
        """Give an assigned task its bundle. `queued_from` is 0 or -1 for a root task."""
        self._require_state("queue", task_id, ASSIGNED)
        if not bundle:  # in the output of `receive`, an empty bundle means that no task is ready
            raise TaskError(f"the bundle of task {task_id} is empty")
        _validate_text(f"the bundle of task {task_id}", bundle, MAX_BUNDLE_BYTES)
        if queued_from not in (0, -1):
            self.get_state(queued_from)
            self.queued_from[task_id] = queued_from
        self.bundle[task_id] = bundle
        self.queued_at[task_id] = self.current_time
        self._set_state(task_id, QUEUED)

    def start_task(self, task_id: int, instance: str, lease: float) -> None:
        """Start the next attempt of a queued task, on the engine named `instance`."""
        self._require_state("start", task_id, QUEUED)
        validate_receiver(instance, lease)
        self.instance[task_id] = instance
        self.attempt[task_id] += 1
        self.started_at[task_id] = self.current_time
        self._set_state(task_id, RUNNING)
        self.running_leases[task_id] = lease

    def renew_lease(self, task_id: int, attempt: int, lease: float) -> None:
        """Set the lease duration of a running task."""
        self._require_state("renew", task_id, RUNNING, attempt)
        validate_receiver("", lease)
        self.running_leases[task_id] = lease

    def finish_task(self, task_id: int, attempt: int = 0) -> None:
        """Mark a task finished, which may make its children ready."""
        state = self.get_state(task_id)
        # An engine that lost the task may still have completed it.
        is_late_report = (
            state in (QUEUED, FINISHED)
            and self._pending_late_reports.get(task_id)
            and not self.graph.count_unfinished_parents(task_id)
        )
        self._require_state("finish", task_id, state if is_late_report else RUNNING, attempt)
        if is_late_report:
            self._pending_late_reports[task_id] -= 1
        if state != FINISHED:
            self._set_state(task_id, FINISHED)
            self.reason.pop(task_id, None)
            for child in self.graph.mark_finished(task_id):
                self._push_if_ready(child)

    def requeue_task(self, task_id: int, attempt: int = 0, reason: str = "") -> None:
        """Count a failure, and queue the task again or, at `MAX_FAILURES`, cancel it."""
        is_late_report = self.get_state(task_id) == QUEUED and self._pending_late_reports.get(
            task_id
        )
        self._require_state("requeue", task_id, QUEUED if is_late_report else RUNNING, attempt)
        _validate_text("the reason", reason, MAX_LABEL_BYTES)
        if is_late_report:
            self._pending_late_reports[task_id] -= 1
            return
        self._failure_counts[task_id] = self._failure_counts.get(task_id, 0) + 1
        self.reason[task_id] = reason = reason or "requeued"
        if self._failure_counts[task_id] < MAX_FAILURES:
            self._set_state(task_id, QUEUED)
        else:
            self._cancel_with_descendants(task_id, f"failed {MAX_FAILURES} times; last: {reason}")

    def expire_lease(self, task_id: int) -> None:
        """Requeue a task whose lease expired. Count a failure: it may have killed its engine."""
        self.requeue_task(
            task_id, reason=f"the lease of {self.instance[task_id][:200] or 'its engine'} ran out"
        )
        self._pending_late_reports[task_id] = self._pending_late_reports.get(task_id, 0) + 1

    def recover_task(self, task_id: int) -> None:
        """Requeue a task that was running when the server stopped, without counting a failure."""
        self._require_state("recover", task_id, RUNNING)
        self._set_state(task_id, QUEUED)
        self.reason[task_id] = "running when the server stopped"
        self._pending_late_reports[task_id] = self._pending_late_reports.get(task_id, 0) + 1

    def cancel_task(self, task_id: int, reason: str = "") -> None:
        """Cancel an unfinished task and its descendants."""
        if self.get_state(task_id) == FINISHED:
            raise TaskError(f"cannot cancel task {task_id}: it is finished")
        _validate_text("the reason", reason, MAX_LABEL_BYTES)
        if self.state[task_id] != CANCELLED:
            self._cancel_with_descendants(task_id, reason or "cancelled")

    def add_dependency(self, parent: int, child: int) -> None:
        """Make `child`, which must not have started, wait for `parent`."""
        if self.get_state(parent) == CANCELLED:
            raise TaskError(f"task {child} cannot wait for task {parent}, which is cancelled")
        self._require_unstarted("add a dependency to", child)
        try:
            self.graph.add_edge(parent, child)
        except CycleError as error:
            cycle_ids = [*map(str, error.cycle), str(child)]
            if len(cycle_ids) >= 20:
                cycle_ids[8:-8] = ["..."]
            cycle = " -> ".join(cycle_ids)
            raise TaskError(
                f"task {child} cannot wait for task {parent}: dependency cycle {cycle}"
            ) from None

    def remove_dependency(self, parent: int, child: int) -> None:
        """Remove the dependency of `child`, which must not have started, on `parent`."""
        self.get_state(parent)
        self._require_unstarted("remove a dependency from", child)
        if not self.graph.remove_edge(parent, child):
            raise TaskError(f"task {child} has no dependency on task {parent}")
        self._push_if_ready(child)

    def _append_rows(self, count: int) -> None:
        self.graph.add_nodes(count)
        self.state.extend(bytes(count))
        for text_column in self.bundle, self.instance:
            text_column.extend([""] * count)
        time_columns = self.queued_at, self.started_at, self.ended_at
        for numeric_column in self.queued_from, self.attempt, *time_columns:
            numeric_column.frombytes(bytes(count * numeric_column.itemsize))

    def _require_state(self, operation: str, task_id: int, state: int, attempt: int = 0) -> None:
        if self.get_state(task_id) != state:
            state_name = STATES[self.state[task_id]]
            if self.state[task_id] > state:
                raise TaskError(f"cannot {operation} task {task_id}: it is already {state_name}")
            raise TaskError(
                f"cannot {operation} task {task_id}: it is {state_name}, not {STATES[state]}"
            )
        if attempt and attempt != self.attempt[task_id]:
            raise TaskError(
                f"cannot {operation} attempt {attempt} of task {task_id}: "
                f"it is at attempt {self.attempt[task_id]}"
            )

    def _require_unstarted(self, operation: str, task_id: int) -> None:
        state = self.get_state(task_id)
        if state == CANCELLED:
            raise TaskError(f"cannot {operation} task {task_id}: it is already cancelled")
        if state > QUEUED:
            raise TaskError(
                f"cannot {operation} task {task_id}: it has started, and is {STATES[state]}"
            )

    def _set_state(self, task_id: int, state: int) -> None:
        previous_state = self.state[task_id]
        self.state_counts[previous_state] -= 1
        self.state_counts[state] += 1
        self.state[task_id] = state
        if previous_state == RUNNING:
            del self.running_leases[task_id]
        if state == QUEUED:
            self._push_if_ready(task_id)
        elif state > RUNNING:
            self.ended_at[task_id] = self.current_time

    def _push_if_ready(self, task_id: int) -> None:
        if self.state[task_id] == QUEUED and not self.graph.count_unfinished_parents(task_id):
            heappush(self._ready_heap, task_id)

    def _cancel_with_descendants(self, task_id: int, reason: str) -> None:
        self._set_state(task_id, CANCELLED)
        self.reason[task_id] = reason
        descendant_reason = f"task {task_id} was cancelled"
        # Unlike `Graph.iter_descendants`, this skips the subgraphs that are already cancelled.
        stack = [task_id]
        while stack:
            for child in self.graph.get_children(stack.pop()):
                if self.state[child] != CANCELLED:
                    self._set_state(child, CANCELLED)
                    self.reason[child] = descendant_reason
                    stack.append(child)


def is_job_complete(state_counts: Sequence[int]) -> bool:
    """Return whether a job has tasks, and all of them are finished or cancelled."""
    return any(state_counts) and not any(state_counts[:FINISHED])


def validate_receiver(instance: str, lease: float) -> None:
    """Raise `TaskError` unless `instance` and `lease` are valid arguments of `receive`."""
    _validate_text("the instance name", instance, MAX_LABEL_BYTES)
    if not 0 <= lease <= MAX_LEASE_SECONDS:
        raise TaskError(f"a lease must be from 0 to {MAX_LEASE_SECONDS} seconds, not {lease:g}")


def _validate_text(description: str, text: str, max_bytes: int) -> None:
    if (size := len(text.encode())) > max_bytes:
        raise TaskError(f"{description} has {size} bytes; the limit is {max_bytes}")
    if "\n" in text or "\0" in text:  # engines split the output of hpcnb-task at newlines
        raise TaskError(f"{description} must be one line, without NUL characters")
