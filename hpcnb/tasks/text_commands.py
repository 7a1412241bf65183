"""The server's side of `hpcnb-task`: text to a command, and its result to text."""

from typing import Any

from hpcnb.tasks import tasks_pb2 as pb
from hpcnb.tasks.command_syntax import parse_command
from hpcnb.tasks.table import STATES, TaskTable


def build_command(command_line: list[str], table: TaskTable) -> pb.Command:
    """Return the command for the arguments that follow `hpcnb-task HOST PORT`."""
    name, fields = parse_command(command_line)
    if name == "assign":
        fields.setdefault("count", 1)
    if name == "status":
        if not fields:
            return pb.Command(count=pb.Count())
        task_id = int(fields["id"])
        table.get_state(task_id)  # raises for an unknown id
        fields = {"after": task_id - 1, "limit": 1}
    arguments: dict[str, Any] = {name: fields}
    return pb.Command(**arguments)


def format_result(command: pb.Command, result: pb.Result) -> str:
    """Return what `hpcnb-task` prints. Engines split it at the newline, so it has exactly one."""
    match command.WhichOneof("kind"):
        case "assign":
            task_ids = range(result.first_id, result.first_id + command.assign.count)
            header = "id" if len(task_ids) == 1 else "ids"
            return f"{header}\n{','.join(map(str, task_ids))}"
        case "receive":
            return f"input_bundle\n{result.task.bundle}"
        case "requeue":
            return f"requeue_failed\n{result.gave_up:d}"
        case "status":
            return f"state\n{STATES[result.page.state[0]]}"
        case "count":
            counts = (str(getattr(result.counts, state)) for state in STATES)
            return f"{','.join(STATES)}\n{','.join(counts)}"
    return "\n"
