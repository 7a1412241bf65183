"""Request handling: each command changes the table, and is journalled before the reply."""

import logging
import sys
import time
from collections import OrderedDict
from typing import Any

from hpcnb.tasks import tasks_pb2 as pb
from hpcnb.tasks.errors import TaskError
from hpcnb.tasks.journal import Event, JournalRecord, JournalStore, Outcome, apply_event
from hpcnb.tasks.pagination import build_page
from hpcnb.tasks.table import CANCELLED, STATES, TaskTable, validate_receiver
from hpcnb.tasks.text_commands import build_command, format_result

logger = logging.getLogger("hpcnb.tasks")

MAX_REQUEST_COMMANDS = 10_000
MAX_CLIENT_ID_LENGTH = 64
MAX_CACHED_OUTCOMES = 100_000


class TaskService:
    """One job's task table, kept consistent with its journals."""

    def __init__(self, store: JournalStore) -> None:
        self.table = TaskTable()
        self.store = store
        # Seconds of service. It does not advance while the server is stalled or suspended, so
        # such a pause expires no lease.
        self.clock = 0.0
        self.last_change_time = 0.0
        self._renewal_times: dict[int, float] = {}
        # The sequence number and outcomes of the latest request, by client id.
        self._outcome_cache: OrderedDict[str, tuple[int, list[Outcome]]] = OrderedDict()
        self._cached_outcome_count = 0
        for record in store.replay_records(self.table):
            self._cache_outcomes(record)

    def recover_running_tasks(self, keep_running: bool) -> None:
        """Requeue the tasks without a lease that were running when the previous server stopped.

        A task with a lease stays with its engine, which renews the lease if it is alive.
        """
        leases = self.table.running_leases
        self._renewal_times = {task_id: self.clock for task_id, lease in leases.items() if lease}
        if not keep_running:
            unleased_ids = [task_id for task_id, lease in leases.items() if not lease]
            self._reclaim_tasks("recover", unleased_ids)

    def advance_clock(self, seconds: float) -> None:
        """Add `seconds` to the clock, and requeue the tasks whose leases have expired."""
        leases = self.table.running_leases
        self._renewal_times = {
            task_id: renewal_time
            for task_id, renewal_time in self._renewal_times.items()
            if leases.get(task_id)
        }
        # This precedes the increment, so that a renewal late in a tick lasts its full duration.
        expired_ids = [
            task_id
            for task_id, renewal_time in self._renewal_times.items()
            if self.clock - renewal_time > leases[task_id]
        ]
        self.clock += seconds
        self._reclaim_tasks("expire", expired_ids)

    def handle_request(self, request: pb.Request) -> pb.Reply:
        """Execute the commands of `request` in order, up to the first that fails."""
        reply = pb.Reply()
        try:
            if (
                len(request.commands) > MAX_REQUEST_COMMANDS
                or len(request.client) > MAX_CLIENT_ID_LENGTH
            ):
                raise TaskError(
                    f"a request may hold {MAX_REQUEST_COMMANDS} commands, "
                    f"and its `client` {MAX_CLIENT_ID_LENGTH} characters"
                )
            if not request.words:
                self._execute_commands(request, reply)
                return reply
            command = build_command(list(request.words), self.table)
            del request.commands[:]
            request.commands.append(command)
            self._execute_commands(request, reply)
            return pb.Reply(output=format_result(command, reply.results[0]))
        except TaskError as error:
            logger.info("rejected: %.300s", error)
            reply.error = str(error)
            return reply

    def _execute_commands(self, request: pb.Request, reply: pb.Reply) -> None:
        now = self.table.current_time = time.time()
        cached_sequence, cached_outcomes = self._outcome_cache.get(request.client, (0, []))
        previous_outcomes = iter(cached_outcomes if cached_sequence == request.sequence else ())
        events: list[Event] = []
        outcomes: list[Outcome] = []
        has_page = False
        try:
            for command in request.commands:
                name = command.WhichOneof("kind")
                if name is None:
                    raise TaskError("the server does not support this command")
                arguments = getattr(command, name)
                outcome = next(previous_outcomes, None)
                if outcome is None or not self._is_outcome_valid(name, outcome):
                    outcome = self._apply_command(name, arguments, events)
                outcomes.append(outcome)
                if name == "status":
                    if has_page:
                        raise TaskError("a request may hold only one status command")
                    has_page = True
                    reply.results.add(page=build_page(self.table, arguments.after, arguments.limit))
                else:
                    self._append_result(name, outcome, reply)
        finally:
            if events:
                record = JournalRecord(now, request.client, request.sequence, events, outcomes)
                self._commit_record(record)

    def _is_outcome_valid(self, name: str, outcome: tuple[int, ...]) -> bool:
        """Return whether a cached outcome is still the correct reply to a retransmitted command."""
        if name == "receive":
            return len(outcome) == 2 and self.table.is_attempt_running(*outcome)
        expected_length = 1 if name in ("assign", "requeue") else 0
        return len(outcome) == expected_length

    def _apply_command(self, name: str, arguments: Any, events: list[Event]) -> Outcome:
        """Change the table, and append the change to `events`."""
        table = self.table
        outcome: Outcome = ()
        event: Event
        match name:
            case "receive":
                task_id = table.find_ready_task()
                if task_id is None:
                    validate_receiver(arguments.instance, arguments.lease)
                    return None
                event = "start", task_id, sys.intern(arguments.instance), arguments.lease
                outcome = task_id, table.attempt[task_id] + 1
                if arguments.lease:
                    self._renewal_times[task_id] = self.clock
            case "finish":
                event = name, arguments.id, arguments.attempt
            case "queue":
                event = name, arguments.id, arguments.bundle, arguments.queued_from
            case "add_dependency" | "remove_dependency":
                event = name, arguments.parent, arguments.child
            case "assign":
                event = name, arguments.count
                outcome = (len(table) + 1,)
            case "cancel":
                event = name, arguments.id, arguments.reason
            case "requeue":
                event = name, arguments.id, arguments.attempt, arguments.reason
            case "renew":
                self._renew_lease(arguments, events)
                return None
            case _:
                return None
        apply_event(table, event)
        events.append(event)
        if name == "requeue":
            outcome = (int(table.state[arguments.id] == CANCELLED),)
        if name in ("requeue", "cancel"):
            self._log_task_state(arguments.id)
        return outcome

    def _renew_lease(self, renewal: pb.Renew, events: list[Event]) -> None:
        previous_lease = self.table.running_leases.get(renewal.id)
        self.table.renew_lease(renewal.id, renewal.attempt, renewal.lease)
        self._renewal_times[renewal.id] = self.clock
        # A restart renews every lease, so the journal needs only changes of duration.
        if renewal.lease != previous_lease:
            events.append(("renew", renewal.id, renewal.attempt, renewal.lease))

    def _append_result(self, name: str, outcome: Outcome, reply: pb.Reply) -> None:
        result = reply.results.add()
        if name == "count":
            state_counts = dict(zip(STATES, self.table.state_counts, strict=True))
            result.counts.CopyFrom(pb.Counts(**state_counts))
        elif not outcome:
            return
        elif name == "receive":
            task = result.task
            task.id, task.attempt = outcome
            task.bundle = self.table.bundle[outcome[0]]
        elif name == "assign":
            result.first_id = outcome[0]
        else:
            result.gave_up = bool(outcome[0])

    def _reclaim_tasks(self, event_name: str, task_ids: list[int]) -> None:
        if not task_ids:
            return
        now = self.table.current_time = time.time()
        events: list[Event] = [(event_name, task_id) for task_id in task_ids]
        for event in events:
            apply_event(self.table, event)
            self._log_task_state(event[1])
        self._commit_record(JournalRecord(now, "", 0, events, []))

    def _log_task_state(self, task_id: int) -> None:
        state = STATES[self.table.state[task_id]]
        logger.info("task %d is %s: %s", task_id, state, self.table.reason.get(task_id))

    def _commit_record(self, record: JournalRecord) -> None:
        self.store.append_record(record)
        self.last_change_time = self.clock
        self._cache_outcomes(record)
        logger.debug("%s", record.events)

    def _cache_outcomes(self, record: JournalRecord) -> None:
        """Keep each client's latest outcomes, for a retransmission after a lost reply."""
        if not record.client_id:
            return
        _, replaced_outcomes = self._outcome_cache.pop(record.client_id, (0, []))
        self._outcome_cache[record.client_id] = record.sequence_number, record.outcomes
        self._cached_outcome_count += len(record.outcomes) - len(replaced_outcomes)
        while self._cached_outcome_count > MAX_CACHED_OUTCOMES:
            _, (_, evicted_outcomes) = self._outcome_cache.popitem(last=False)
            self._cached_outcome_count -= len(evicted_outcomes)
