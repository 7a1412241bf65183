"""The status of all runs at one time, as arrays."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hpcnb.api import SearchProgress
from hpcnb.notebook.dashboard.dependency_graph import Edge
from hpcnb.notebook.dashboard.states import (
    ACTIVE_STATES,
    STATE_NAMES,
    BoolArray,
    FloatArray,
    IntArray,
    build_state_mask,
)

_EPOCH = pd.Timestamp(0, tz="UTC")


@dataclass(frozen=True)
class Snapshot:
    """One read of a data source. A run's row number is the same in all of its snapshots."""

    frame: pd.DataFrame  # with the columns of `hpcnb.status`
    edges: frozenset[Edge] = frozenset()
    stale_reason: str = ""
    read_time: float = 0
    searches: tuple[SearchProgress, ...] = ()

    @cached_property
    def state_codes(self) -> IntArray:
        """Each run's index in `STATE_NAMES`."""
        states = pd.Index(self.frame["state"], dtype=object)
        return pd.Index(STATE_NAMES, dtype=object).get_indexer(states)

    @cached_property
    def _factorized_names(self) -> tuple[IntArray, list[str]]:
        codes, names = self.frame["name"].factorize()
        return codes, [str(name) for name in names.tolist()]

    @property
    def condition_codes(self) -> IntArray:
        """Each run's index in `condition_names`."""
        return self._factorized_names[0]

    @property
    def condition_names(self) -> list[str]:
        """The distinct values of the `name` column, in order of first occurrence."""
        return self._factorized_names[1]

    @cached_property
    def counts(self) -> IntArray:
        """The number of runs, indexed by condition code and state code."""
        shape = len(self.condition_names), len(STATE_NAMES)
        flat_indexes = self.condition_codes * len(STATE_NAMES) + self.state_codes
        return np.bincount(flat_indexes, minlength=shape[0] * shape[1]).reshape(shape)

    @cached_property
    def state_totals(self) -> IntArray:
        """The number of runs with each state code."""
        return np.asarray(self.counts.sum(axis=0))

    @property
    def is_active(self) -> bool:
        """Whether any run has not ended."""
        return self.count_runs(ACTIVE_STATES) > 0

    def match_states(self, states: Iterable[str]) -> BoolArray:
        """Return, for each run, whether its state is in `states`."""
        return build_state_mask(states)[self.state_codes]

    def count_runs(self, states: Iterable[str]) -> int:
        """Return the number of runs whose state is in `states`."""
        return int(self.state_totals[build_state_mask(states)].sum())

    def get_timestamps(self, column: str) -> FloatArray:
        """Return a datetime column in seconds since the epoch, with NaN for missing values."""
        return np.asarray((self.frame[column] - _EPOCH).dt.total_seconds(), np.float64)

    def get_value(self, row: int, column: str) -> Any:
        """Return one cell of the frame."""
        return self.frame[column].iat[row]
