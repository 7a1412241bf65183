"""The stored records of searches. Their tags and field orders are part of the ledger's format.

A field of JSON text may hold NaN or infinity, which the ledger's own encoding turns into null.
"""

from typing import Any

import msgspec


class Dimension(msgspec.Struct, frozen=True, omit_defaults=True):
    """One parameter of a search space."""

    name: str
    distribution: str  # in Optuna's JSON format
    literals: tuple[str, ...] = ()  # the `as_typed` literal of each categorical choice, or ""


class Search(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    dimensions: tuple[Dimension, ...]
    metric: str
    direction: str
    max_parallel: int
    sampler_digest: str = ""  # of the sampler as it was submitted
    pruner_digest: str = ""
    pruner_file: str = ""  # the name of a private file


class Trial(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the fold knows of a run that belongs to a search. It outlives the run's plans."""

    parameters: dict[str, Any] | None = None  # None until they are sampled
    as_typed: str = ""
    attributes: str = ""  # JSON: what the sampler stored with the trial
    outcome_key: str = ""  # identifies the outcome that `result` belongs to
    result: str = ""  # JSON: a `TrialResult`


class _SearchRecord(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    pass


class SearchDefined(_SearchRecord, tag="search", frozen=True):
    """It follows the plan of `new_runs`, in the same entry."""

    search: Search
    new_runs: list[str]


class TrialReleased(_SearchRecord, tag="trial", frozen=True):
    """A trial takes one of its search's `max_parallel` slots, until its run ends."""

    run: str
    sampled: Trial | None = None  # only in the run's first release


class TrialConcluded(_SearchRecord, tag="result", frozen=True):
    """The sampler has been told this outcome."""

    run: str
    outcome_key: str
    result: str


class SamplerSaved(_SearchRecord, tag="sampler", frozen=True):
    """The sampler's state after the other records of this entry."""

    search_name: str
    file_name: str  # of a private file


type SearchRecord = SearchDefined | TrialReleased | TrialConcluded | SamplerSaved
