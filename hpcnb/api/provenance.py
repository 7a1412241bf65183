"""`get_provenance`: what each run was executed with."""

import pandas as pd

from hpcnb.api import transport
from hpcnb.api.monitoring import status
from hpcnb.api.selection import DestDir, Where
from hpcnb.service import requests

_STATUS_COLUMNS = ["name", "seed", "state", "attempt", "host", "started", "ended"]
_PROVENANCE_COLUMNS = [
    "command", "parameters", "sources", "parents", "git_commit", "git_dirty", "python", "packages",
    "decisions",
]  # fmt: skip


def get_provenance(runs: Where, *, dest_dir: DestDir = None) -> pd.DataFrame:
    """Return what each submitted run was executed with, one row for each run.

    `sources` maps each source file to its digest, and `packages` each installed package to its
    version. `git_dirty` tells whether a tracked file differed from `git_commit` at submit.
    `decisions` has any keep, accept, restore or rename.
    """
    frame = status(runs, dest_dir=dest_dir)
    frame = frame[frame["attempt"] > 0]
    rows: dict[object, dict[str, object]] = {}
    for path, group in frame.groupby("dest_dir"):
        reply = transport.send_request(requests.ReadProvenance(str(path), list(group.index)))
        rows |= {(path, run): row for run, row in zip(group.index, reply.rows, strict=True)}
    keys = zip(frame["dest_dir"], frame.index, strict=True) if len(frame) else ()
    table = pd.DataFrame([rows[key] for key in keys], frame.index, _PROVENANCE_COLUMNS)
    return pd.concat([frame[_STATUS_COLUMNS], table], axis=1)
