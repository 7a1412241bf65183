"""A job's status, from its server or from its journals."""

import os
from pathlib import Path

lazy import pandas as pd

from hpcnb.tasks.client import connect
from hpcnb.tasks.errors import TaskError, Unreachable
from hpcnb.tasks.journal import JournalStore
from hpcnb.tasks.pagination import build_page
from hpcnb.tasks.status_frame import build_status_frame
from hpcnb.tasks.table import TaskTable


def status(directory: str | os.PathLike[str]) -> pd.DataFrame:
    """Return the tasks of the job in `directory`, whether or not its server is running.

    The columns are those of `Client.status`.
    """
    try:
        with connect(directory) as client:
            return client.status()
    except Unreachable:
        store = JournalStore(Path(directory).expanduser())
    if not store.headers:
        raise TaskError(f"no task server has run in {directory}")
    table = TaskTable()
    for _ in store.replay_records(table):
        pass
    return build_status_frame(lambda after_id: build_page(table, after_id))
