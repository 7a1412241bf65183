"""Changing runs that were submitted: `cancel`, `accept` and `add_dependency`."""

import pandas as pd

from hpcnb.api import transport
from hpcnb.api.definitions import describe_rows
from hpcnb.api.selection import DestDir, Selection, Where, select_runs
from hpcnb.api.status_frame import build_status_frame
from hpcnb.service import requests


def cancel(where: Where, *, dest_dir: DestDir = None) -> pd.DataFrame:
    """Stop these runs and all that depend on them, and return their status.

    Runs that have ended are unaffected. Only `resubmit` starts a cancelled run again.
    """
    selections = select_runs(where, dest_dir)
    tables = [
        transport.send_request(requests.Cancel(selection.dest_dir, selection.find_submitted_runs()))
        for selection in selections
    ]
    return build_status_frame(selections, tables)


def accept(where: Where, *, dest_dir: DestDir = None) -> pd.DataFrame:
    """Record that these runs, which have ended, count as done. Their dependents then start.

    It is for a run whose results are valid although a step failed or a source has changed. A run
    that never started, or is still active, is unaffected.
    """
    selections, tables = select_runs(where, dest_dir), []
    for selection in selections:
        definitions = transport.send_request(requests.ReadDefinitions(selection.dest_dir))
        rows = describe_rows(selection, definitions, *selection.locate_runs(definitions))
        request = requests.Accept(selection.dest_dir, selection.find_submitted_runs(), rows)
        tables.append(transport.send_request(request))
    return build_status_frame(selections, tables)


def add_dependency(dest_dir: Where, parent: str, child: str) -> pd.DataFrame:
    """Make `child`, which must not have started, wait for `parent`. Return the child's status.

    Each is a run or a name. A run may call this, with `os.environ["HPCNB_DEST_DIR"]`.
    """
    [selection] = select_runs(dest_dir)
    reply = transport.send_request(requests.AddDependency(selection.dest_dir, parent, child))
    status = build_status_frame([Selection(selection.dest_dir)], [reply.table])
    return status.loc[reply.table.definitions.frame.index[reply.child_indexes]]
