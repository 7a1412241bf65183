"""Conversion of status pages to a DataFrame."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import pandas as pd

from hpcnb.tasks import tasks_pb2 as pb
from hpcnb.tasks.table import STATES


def build_status_frame(fetch_page: Callable[[int], pb.Page]) -> pd.DataFrame:
    """Concatenate all pages. `fetch_page` receives the last id of the previous page, or 0."""
    columns: dict[str, list[Any]] = {field.name: [] for field in pb.Page.DESCRIPTOR.fields}
    while (page := fetch_page(len(columns["state"]))).state:
        for name, values in columns.items():
            values.extend(getattr(page, name))
    index = pd.RangeIndex(1, len(columns["state"]) + 1, name="id")

    def build_series(values: list[Any], dtype: Any) -> pd.Series[Any]:
        return pd.Series(values, index=index, dtype=dtype)

    def build_timestamps(name: str) -> pd.Series[Any]:
        milliseconds = (build_series(columns[name], float) * 1000).astype("int64")
        return pd.to_datetime(milliseconds, unit="ms", utc=True).where(milliseconds > 0)

    parent_ids = iter(columns["parents"])
    parents = [tuple(islice(parent_ids, count)) for count in columns["parent_count"]]
    state = build_series([STATES[code] for code in columns["state"]], str)
    queued_from = build_series(columns["queued_from"], "Int64")
    return pd.DataFrame(
        {
            "state": state,
            "ready": (state == "queued") & (build_series(columns["unmet"], int) == 0),
            "bundle": build_series(columns["bundle"], str),
            "parents": build_series(parents, object),
            "queued_from": queued_from.where(queued_from > 0),
            "instance": build_series(columns["instance"], str),
            "attempt": build_series(columns["attempt"], int),
            "reason": build_series(columns["reason"], str),
            **{name: build_timestamps(name) for name in ("queued_at", "started_at", "ended_at")},
        }
    )
