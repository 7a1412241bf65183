"""The requests of all operations on experiments. Paths are absolute, on the service's host."""

lazy from typing import Any, Literal

import msgspec
lazy import numpy as np
lazy import pandas as pd

from hpcnb.results.collection import CollectedTable
from hpcnb.service import replies
lazy from hpcnb.experiment.definitions import DefinitionBatch
lazy from hpcnb.ledger.search_records import Search
lazy from hpcnb.runs.completion import CompletionTest


class Request[ReplyType](msgspec.Struct, frozen=True):
    pass


class ReadDefinitions(Request[replies.RunDefinitions], frozen=True):
    """With `discover`, a directory with no ledger is read as one of dist_qsub's."""

    dest_dir: str
    discover: bool = False


class ReadStatus(Request[replies.RunTable], frozen=True):
    """Record what has happened and, if `may_submit`, submit what is ready."""

    dest_dir: str
    may_submit: bool = False
    waits_for_lock: bool = False


class ReadRecordedStatus(Request[replies.RunTable], frozen=True):
    """Unlike `ReadStatus`, this asks no scheduler and writes nothing."""

    dest_dir: str


class ReadFormat(Request[replies.LedgerFormat], frozen=True):
    dest_dir: str


class PollRuns(Request[replies.PollResult], frozen=True):
    dest_dir: str


class PollChanges(Request[replies.RunChanges], frozen=True):
    """`cursor` is from the previous reply, or None for all runs. `may_submit` runs a step."""

    dest_dir: str
    cursor: replies.ChangeCursor | None
    may_submit: bool = False


class SubmitCalls(Request[replies.Reply], frozen=True):
    """An executor's batch. With no runs, only the settings are checked."""

    dest_dir: str
    batch: DefinitionBatch
    overrides: dict[str, Any]
    max_workers: int | None


class CancelUnstarted(Request[replies.CancelledRuns], frozen=True):
    dest_dir: str
    runs: list[str]


class ReadCallOutcomes(Request[replies.CallOutcomes], frozen=True):
    dest_dir: str
    runs: list[str]


class AwaitJobExit(Request[replies.Reply], frozen=True):
    job_ids_by_backend: dict[str, list[str]]


class FrameRows(msgspec.Struct, frozen=True):
    """A frame, reduced to what may differ from the ledger."""

    indexes: np.ndarray  # of each row in the ledger, or -1
    batch: DefinitionBatch  # only the rows whose definition may have changed
    new_runs: list[tuple[str, str, int]]  # the id, name and seed of each that could be a parent
    has_after_column: bool
    file_columns: list[dict[str, Any]]  # the distinct values of the settings that name files
    file_codes: np.ndarray  # for each row, an index in `file_columns`


class FindOutdatedRuns(Request[replies.OutdatedRuns], frozen=True):
    """With no `rows`, no source is compared."""

    dest_dir: str
    rows: FrameRows | None


class StartDebugRun(Request[replies.DebugRun], frozen=True):
    """The batch has one run. Nothing in `dest_dir` changes."""

    dest_dir: str
    batch: DefinitionBatch
    overrides: dict[str, Any]


class Submit(Request[replies.PlanSummary], frozen=True):
    """Mode "validate" only raises the errors that "submit" would raise before any change."""

    dest_dir: str
    batch: DefinitionBatch
    overrides: dict[str, Any]
    on_change: str
    mode: Literal["submit", "preview", "validate"]


class SubmitSearch(Request[replies.PlanSummary], frozen=True):
    dest_dir: str
    search: Search
    examples: DefinitionBatch  # trials that, between them, have every categorical choice
    trial_count: int
    sampler: bytes  # as `pickle_search_object` returns it
    reseeded_sampler: bytes  # replaces another sampler, whose draws the same seed would repeat
    pruner: bytes
    overrides: dict[str, Any]
    on_change: str
    dry_run: bool


class ReadSearches(Request[replies.Searches], frozen=True):
    """The runs have the states of the last `ReadStatus`, or later ones."""

    dest_dir: str


class Resubmit(Request[replies.PlanSummary], frozen=True):
    dest_dir: str
    batch: DefinitionBatch
    overrides: dict[str, Any]
    on_change: str
    test: CompletionTest
    fresh: bool
    dry_run: bool
    compares_finished_runs: bool  # the rows are a frame's, and not the ledger's own


class Update(Request[replies.UpdatePlan], frozen=True):
    dest_dir: str
    batch: DefinitionBatch
    overrides: dict[str, Any]
    force: bool  # every row runs again
    dry_run: bool


class Remove(Request[replies.MaintenanceResult], frozen=True):
    dest_dir: str
    runs: list[str] | None  # None for all


class Rename(Request[replies.RunTable], frozen=True):
    dest_dir: str
    old_runs: list[str]
    batch: DefinitionBatch  # the new rows, in the same order


class ReadProvenance(Request[replies.Provenance], frozen=True):
    dest_dir: str
    runs: list[str]


class ReadRunVersions(Request[replies.RunVersions], frozen=True):
    dest_dir: str
    runs: list[str]


class FindResubmitCandidates(Request[replies.ResubmitCandidates], frozen=True):
    """The verdicts of `test` on the ledger's runs are recorded. Nothing else changes."""

    dest_dir: str
    test: CompletionTest
    runlist: pd.DataFrame | None
    has_checkpoint: bool | None
    replicate_count: int | None
    include_unstarted_names: bool


class Cancel(Request[replies.RunTable], frozen=True):
    dest_dir: str
    runs: list[str] | None  # None for all


class Accept(Request[replies.RunTable], frozen=True):
    dest_dir: str
    runs: list[str] | None  # None for all
    rows: FrameRows | None  # the changes that these show are accepted too


class AddDependency(Request[replies.AddedDependency], frozen=True):
    dest_dir: str
    parent: str
    child: str


class CleanUp(Request[replies.MaintenanceResult], frozen=True):
    dest_dir: str


class RestoreBackups(Request[replies.MaintenanceResult], frozen=True):
    dest_dir: str


class ReadLogs(Request[replies.Logs], frozen=True):
    run_directories: list[str]
    line_count: int | None


class ReadLogTail(Request[replies.LogTail], frozen=True):
    path: str
    byte_count: int


class ReadHistories(Request[replies.Histories], frozen=True):
    dest_dir: str
    runs: list[str]


class ListCheckpoints(Request[replies.Checkpoints], frozen=True):
    run_directory: str


class Collect(Request[CollectedTable], frozen=True):
    run_directories: list[str]
    file_pattern: str | None
    substituted_patterns: list[str] | None
    reader_options: dict[str, Any]


class ReadVersion(Request[replies.LedgerVersion], frozen=True):
    dest_dir: str


class ReadNameGraph(Request[replies.NameGraph], frozen=True):
    dest_dir: str


class DescribeSite(Request[replies.SiteDescription], frozen=True):
    dest_dir: str
