"""Pickling return values and checkpoints, so that a process without the notebook can load them."""

import contextlib
import pickle
lazy from typing import Any

lazy from hpcnb.experiment.introspection.value_pickler import pickle_by_value


def pickle_data(value: Any) -> bytes:
    # Most values contain no definition, and need not wait for the import of the other pickler.
    with contextlib.suppress(Exception):
        if b"__main__" not in (data := pickle.dumps(value)):
            return data
    return pickle_by_value(value)
