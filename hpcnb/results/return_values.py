"""The values that function runs returned, as one table."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hpcnb.errors import Error
from hpcnb.experiment.pickling import load_data


def load_return_value(path: str) -> Any:
    if os.stat(path).st_uid != os.geteuid():
        raise Error(
            f"{path} is another user's pickle, which could run any code; copy it to trust it"
        )
    try:
        with open(path, "rb") as file:
            return load_data(file)
    except Exception as error:  # unpickling can raise anything
        raise Error(f"{path} cannot be read: {error!r}") from None


def read_return_values(paths: Sequence[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """Return all rows, and the index in `paths` that each came from.

    A frame gives its rows, a dict or a Series one row, and anything else one `value`.
    """
    rows: list[Mapping[Any, Any]] = []
    frames, row_origins, frame_origins = [], [], []
    for index, path in enumerate(paths):
        value = load_return_value(path)
        if isinstance(value, pd.DataFrame):
            frames.append(value.reset_index(drop=not any(value.index.names)))
            frame_origins += [index] * len(value)
        else:
            value = value.to_dict() if isinstance(value, pd.Series) else value
            value = value._asdict() if hasattr(value, "_asdict") else value
            rows.append(value if isinstance(value, Mapping) else {"value": value})
            row_origins.append(index)
    if rows or not frames:
        frames.insert(0, pd.DataFrame(rows))
    origins = np.array(row_origins + frame_origins, dtype=int)
    order = np.argsort(origins, kind="stable")
    return pd.concat(frames, ignore_index=True).iloc[order].reset_index(drop=True), origins[order]
