"""The server's rules, without sockets, against a reference model and across restarts."""

import os
import random

import pytest

from hpcnb.tasks import TaskError
from hpcnb.tasks import tasks_pb2 as pb
from hpcnb.tasks.journal import JournalStore
from hpcnb.tasks.service import TaskService
from hpcnb.tasks.table import STATES


class InProcessJob:
    """A service whose restart simulates a kill: its journal gets no end marker."""

    def __init__(self, directory):
        self.directory = directory
        self.service = None
        self.restart_service()

    def restart_service(self, keep_running=False):
        if self.service:
            os.close(self.service.store._descriptor)
        self.service = TaskService(JournalStore(self.directory))
        self.service.store.claim_directory([])
        self.service.recover_running_tasks(keep_running)

    def send_command(self, *arguments, client=""):
        return self.service.handle_request(pb.Request(words=map(str, arguments), client=client))

    def execute_command(self, *arguments, client=""):
        reply = self.send_command(*arguments, client=client)
        assert not reply.error
        return reply.output.partition("\n")[2]

    def get_states(self):
        return [STATES[state] for state in self.service.table.state[1:]]

    def advance_time(self, seconds):
        for _ in range(seconds + 1):
            self.service.advance_clock(1)


@pytest.fixture
def job(tmp_path):
    return InProcessJob(tmp_path)


class ReferenceModel:
    """Each method is named for a command. It returns the output's value, or None for an error."""

    def __init__(self):
        self.state, self.edges, self.failure_counts = {}, set(), {}

    def find_subgraph(self, task_id):
        return {task_id}.union(
            *(self.find_subgraph(child) for parent, child in self.edges if parent == task_id)
        )

    def change_state(self, task_id, expected_state, new_state):
        if self.state.get(task_id) != expected_state:
            return None
        self.state[task_id] = new_state
        return ""

    def assign(self):
        self.state[len(self.state) + 1] = "assigned"
        return str(len(self.state))

    def queue(self, task_id, *_):
        return self.change_state(task_id, "assigned", "queued")

    def finish(self, task_id):
        return self.change_state(task_id, "running", "finished")

    def receive(self):
        for task_id, state in self.state.items():
            parents = {self.state[parent] for parent, child in self.edges if child == task_id}
            if state == "queued" and parents <= {"finished"}:
                self.state[task_id] = "running"
                return f"b{task_id}"
        return ""

    def cancel(self, task_id):
        if self.state.get(task_id, "finished") == "finished":
            return None
        self.state |= dict.fromkeys(self.find_subgraph(task_id), "cancelled")
        return ""

    def requeue(self, task_id):
        if self.change_state(task_id, "running", "queued") is None:
            return None
        self.failure_counts[task_id] = self.failure_counts.get(task_id, 0) + 1
        return "0" if self.failure_counts[task_id] < 5 else self.cancel(task_id) + "1"

    def add_dependency(self, parent, child):
        is_child_unstarted = self.state.get(child) in ("assigned", "queued")
        is_parent_valid = self.state.get(parent, "cancelled") != "cancelled"
        if not is_child_unstarted or not is_parent_valid or parent in self.find_subgraph(child):
            return None
        self.edges.add((parent, child))
        return ""

    def remove_dependency(self, parent, child):
        if (parent, child) not in self.edges or self.state[child] not in ("assigned", "queued"):
            return None
        self.edges.remove((parent, child))
        return ""


@pytest.mark.parametrize("seed", range(20))
def test_random_commands_match_the_model_even_if_retransmitted_after_a_kill(job, seed):
    rng, model = random.Random(seed), ReferenceModel()
    command_weights = {
        "assign": 3,
        "queue": 10,
        "receive": 8,
        "finish": 3,
        "requeue": 12,
        "cancel": 0.3,
    }
    command_weights |= {"add_dependency": 12, "remove_dependency": 8}
    for step in range(600):
        [command_name] = rng.choices(list(command_weights), list(command_weights.values()))
        first_id, second_id = (len(model.state) + 1 - rng.randrange(9) for _ in range(2))
        special_arguments = {"assign": (), "receive": (), "queue": (first_id, f"b{first_id}", -1)}
        arguments = special_arguments.get(
            command_name, (first_id, second_id) if "dependency" in command_name else (first_id,)
        )
        expected = getattr(model, command_name)(*arguments)
        reply = job.send_command(command_name, *arguments, client=str(step))
        assert (None if reply.error else reply.output.partition("\n")[2]) == expected
        if rng.random() < 0.01:
            job.restart_service(keep_running=True)
        assert job.send_command(command_name, *arguments, client=str(step)) == reply
        assert job.get_states() == list(model.state.values())
        assert job.service.table.state_counts == list(map(job.get_states().count, STATES))


def queue_tasks(job, count):
    for task_id in job.execute_command("assign", count).split(","):
        job.execute_command("queue", task_id, f"b{task_id}", -1)


def test_only_a_lease_that_is_not_renewed_expires(job):
    queue_tasks(job, 3)
    (
        job.execute_command("receive", "plain"),
        job.execute_command("receive", "alive", 10),
        job.execute_command("receive", "dead", 10),
    )
    for _ in range(100):
        job.advance_time(8)
        job.execute_command("renew", 2, 10)
    assert job.get_states() == ["running", "running", "queued"]
    assert job.service.table.reason[3] == "the lease of dead ran out"


def test_a_task_that_kills_five_engines_is_cancelled(job):
    queue_tasks(job, 1)
    for _ in range(5):
        assert job.execute_command("receive", "doomed", 1) == "b1"
        job.advance_time(2)
    assert job.get_states() == ["cancelled"]


def test_a_restart_requeues_unleased_tasks_and_gives_leases_their_full_time(job):
    queue_tasks(job, 2)
    job.execute_command("receive"), job.execute_command("receive", "leased", 10)
    job.advance_time(8)
    for _ in range(7):  # none of these counts as a failure
        job.restart_service()
        assert job.execute_command("receive") == "b1"
    job.advance_time(8)
    assert job.get_states() == ["running", "running"]
    job.advance_time(3)
    assert job.get_states() == ["running", "queued"]


def test_an_engine_that_outlived_the_server_may_still_finish_its_task(job):
    queue_tasks(job, 2)
    job.execute_command("receive"), job.execute_command("receive")
    job.restart_service()
    assert job.execute_command("receive") == "b1"
    (
        job.execute_command("finish", 1),
        job.execute_command("finish", 1),
        job.execute_command("finish", 2),
    )
    assert job.get_states() == ["finished", "finished"]
    assert "already finished" in job.send_command("finish", 1).error


def test_an_earlier_attempt_cannot_modify_a_later_one(job):
    queue_tasks(job, 1)
    job.execute_command("receive", "slow", 1)
    job.advance_time(2)
    job.execute_command("receive", "next", 60)
    for command_name in "finish", "requeue", "renew":
        request = pb.Request(commands=[{command_name: {"id": 1, "attempt": 1}}])
        assert "it is at attempt 2" in job.service.handle_request(request).error
    assert job.get_states() == ["running"]


def test_a_truncated_journal_replays_to_its_last_complete_line(job, tmp_path_factory):
    history = [[]]
    for arguments in (
        ("assign", 2),
        ("queue", 1, "é", -1),
        ("receive",),
        ("finish", 1),
        ("cancel", 2),
    ):
        job.execute_command(*arguments)
        history.append(job.get_states())
    journal_bytes = (job.directory / "journal-1.jsonl").read_bytes()
    for end in range(journal_bytes.index(b"\n") + 1, len(journal_bytes) + 1, 7):
        directory = tmp_path_factory.mktemp("truncated")
        (directory / "journal-1.jsonl").write_bytes(journal_bytes[:end])
        InProcessJob(directory).service.store.close_journal()
        states = [STATES[state] for state in TaskService(JournalStore(directory)).table.state[1:]]
        expected = history[journal_bytes[:end].count(b"\n") - 1]
        assert states == ["queued" if state == "running" else state for state in expected]


@pytest.mark.parametrize(
    ("old_bytes", "new_bytes", "message"),
    [
        (b'"queue"', b'"queue', "journal-1.jsonl, line 3, is corrupt"),
        (b'"queue",1', b'"queue",9', "line 3, is corrupt: unknown task 9"),
        (b'"format":1', b'"format":2', "newer hpcnb"),
    ],
)
def test_a_corrupt_journal_is_reported_and_not_skipped(job, old_bytes, new_bytes, message):
    queue_tasks(job, 1)
    path = job.directory / "journal-1.jsonl"
    path.write_bytes(path.read_bytes().replace(old_bytes, new_bytes))
    with pytest.raises(TaskError, match=message):
        job.restart_service()


def test_a_journal_of_the_first_format_opens(tmp_path):
    (tmp_path / "journal-1.jsonl").write_text(
        '{"format":1,"machine":"n1","pid":7,"born":9.5,"ports":[4000],"inherited":0}\n'
        '[1.5,"c",1,[["assign",4],["queue",1,"a",0],["queue",2,"b",1],["queue",3,"c",0]],[[1]]]\n'
        '[2.5,"",0,[["add_dependency",1,2],["remove_dependency",1,2],["cancel",4,"no"]],[]]\n'
        '[3.5,"",0,[["start",1,"e",9.0],["renew",1,1,5.0],["expire",1],["start",1,"e",0.0]],[]]\n'
        '[4.5,"",0,[["finish",1,2],["start",2,"",0.0],["recover",2],["start",3,"",0.0]],[]]\n'
        '[5.5,"",0,[["requeue",3,0,"why"]],[]]\nnull\n'
    )
    assert InProcessJob(tmp_path).get_states() == ["finished", "queued", "queued", "cancelled"]


def test_a_remote_server_holds_its_directory_until_its_heartbeat_times_out(tmp_path):
    path = tmp_path / "journal-1.jsonl"
    path.write_text('{"format":1,"machine":"elsewhere","pid":7}\n')
    with pytest.raises(TaskError, match="already served by process 7 on elsewhere"):
        JournalStore(tmp_path).check_claimable()
    os.utime(path, (0, 0))
    JournalStore(tmp_path).check_claimable()


def test_only_one_concurrent_server_claims_the_directory(tmp_path):
    first_store, second_store = JournalStore(tmp_path), JournalStore(tmp_path)
    first_store.claim_directory([])
    with pytest.raises(TaskError, match="another server"):
        second_store.claim_directory([])
    first_store.close_journal()


def test_a_superseded_server_stops_and_its_late_records_are_ignored(job):
    queue_tasks(job, 1)
    successor = InProcessJob(job.directory)
    job.execute_command("cancel", 1)
    with pytest.raises(OSError, match="has claimed the directory"):
        job.service.store.sync_journal()
    assert successor.execute_command("receive") == "b1"
    successor.restart_service()
    assert successor.get_states() == ["queued"]
