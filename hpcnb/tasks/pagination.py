"""Pages of the task table, which bound the time for which a status query blocks the server."""

from itertools import chain

from hpcnb.tasks import tasks_pb2 as pb
from hpcnb.tasks.table import TaskTable

MAX_PAGE_TASKS = 10_000
MAX_PAGE_CHARACTERS = 1 << 20


def build_page(table: TaskTable, after_id: int, limit: int = 0) -> pb.Page:
    """Return up to `limit` tasks whose ids follow `after_id`. A `limit` of 0 is the maximum."""
    first_id = end_id = max(after_id, 0) + 1
    max_tasks = limit if 0 < limit < MAX_PAGE_TASKS else MAX_PAGE_TASKS
    character_count = 0
    for bundle in table.bundle[first_id : first_id + max_tasks]:
        end_id += 1
        character_count += len(bundle)
        if character_count > MAX_PAGE_CHARACTERS:
            break
    task_ids, rows = range(first_id, end_id), slice(first_id, end_id)
    parents = list(map(table.graph.get_parents, task_ids))
    return pb.Page(
        state=list(table.state[rows]),  # type: ignore[arg-type]
        bundle=table.bundle[rows],
        queued_from=table.queued_from[rows],
        instance=table.instance[rows],
        attempt=table.attempt[rows],
        reason=[table.reason.get(task_id, "") for task_id in task_ids],
        queued_at=table.queued_at[rows],
        started_at=table.started_at[rows],
        ended_at=table.ended_at[rows],
        unmet=map(table.graph.count_unfinished_parents, task_ids),
        parent_count=map(len, parents),
        parents=chain.from_iterable(parents),
    )
