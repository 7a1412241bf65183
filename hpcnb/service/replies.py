"""The replies to requests. A caller must not modify one, since it may share cached data."""

lazy from typing import Any

import msgspec
lazy import numpy as np
lazy import pandas as pd

lazy from hpcnb.ledger.records import Site
lazy from hpcnb.ledger.search_records import Search
lazy from hpcnb.results.history import SegmentHistory
lazy from hpcnb.search.history import TrialSummary


class Reply(msgspec.Struct, frozen=True):
    pass


class RunDefinitions(Reply, frozen=True):
    """The runs of a `dest_dir` as they were submitted, indexed by run id."""

    dest_dir: str
    has_ledger: bool
    frame: pd.DataFrame
    defining_columns: list[str]  # the command and the parameters
    removed_indexes: list[int] = []  # rows that are no longer in the experiment
    trial_indexes: list[int] = []  # rows whose parameters a search chooses

    def get_remaining_rows(self) -> pd.DataFrame:
        if not self.removed_indexes:
            return self.frame
        return self.frame.drop(index=self.frame.index[self.removed_indexes])


class RunTable(Reply, frozen=True):
    """The definitions, and the status columns in the same order. The caller owns `columns`."""

    definitions: RunDefinitions
    columns: dict[str, np.ndarray]
    problem: str = ""  # why the scheduler's part is outdated


class PollResult(Reply, frozen=True):
    table: RunTable
    is_progressing: np.ndarray  # for each run, whether it will change without the user's action
    has_running_runs: bool
    awaitable_jobs: dict[str, list[str]]  # job ids by backend, for `AwaitJobExit`


type ChangeCursor = tuple[str, int, int]


class RunChanges(Reply, frozen=True):
    """The lists have an item for each run whose status may have changed since the last cursor."""

    cursor: ChangeCursor
    is_complete: bool  # they list every run
    indexes: list[int]
    runs: list[str]
    statuses: list[str]
    has_live_jobs: bool
    has_running_runs: bool
    awaitable_jobs: dict[str, list[str]]


class CancelledRuns(Reply, frozen=True):
    runs: list[str]


class CallOutcomes(Reply, frozen=True):
    """For each run: its status, its reason, and the pickle of its value or exception, or b""."""

    outcomes: list[tuple[str, str, bytes]]


class OutdatedRuns(Reply, frozen=True):
    """Runs are given by their indexes in the ledger."""

    missing_indexes: list[int]  # finished runs that have no directory
    redefined_indexes: list[int] = []  # the frame defines these differently, in any state
    stale_reasons: dict[int, str] = {}


class SearchProgress(msgspec.Struct, frozen=True):
    search: Search
    trial_count: int
    trials: list[TrialSummary]  # those that have parameters


class Searches(Reply, frozen=True):
    searches: list[SearchProgress]


class LedgerFormat(Reply, frozen=True):
    has_format1_digests: bool


class RunVersions(Reply, frozen=True):
    """For each run that shares its name with a run of other sources: its version, from 1."""

    by_run: dict[str, int]


class Provenance(Reply, frozen=True):
    rows: list[dict[str, Any]]


class ScriptPreview(msgspec.Struct, frozen=True):
    job_scripts: list[str]
    omitted_array_count: int
    run_script_by_run: dict[str, str]


class PlanSummary(Reply, frozen=True):
    """What a submission did or, with `preview`, would do."""

    table: RunTable
    submitted_count: int = 0
    imported_count: int = 0  # runs that had ended before there was a ledger
    has_new_verdicts: bool = False
    backends: list[str] = []
    config_bytes: int = 0
    checkpoint_modes: list[str] = []
    max_node_count: int = 1
    notices: list[str] = []
    preview: ScriptPreview | None = None


class UpdatePlan(Reply, frozen=True):
    """The lists have an item for each run of the request."""

    summary: PlanSummary
    actions: list[str]
    reasons: list[str]
    core_hours: list[float | None]
    extra_runs: list[str]  # in the experiment, but not in the request


class ResubmitCandidates(Reply, frozen=True):
    """Experiments that `submit` runs again."""

    ledger_runs: pd.DataFrame
    foreign_runs: pd.DataFrame  # created by dist_qsub, or never started
    extinct_runs: list[str]


class AddedDependency(Reply, frozen=True):
    table: RunTable
    child_indexes: list[int]


class MaintenanceResult(Reply, frozen=True):
    table: RunTable
    changed_count: int
    skipped_count: int = 0


class Logs(Reply, frozen=True):
    texts: list[str]
    silent_seconds: list[float | None]


class LogTail(Reply, frozen=True):
    text: str


class Histories(Reply, frozen=True):
    by_run: dict[str, list[SegmentHistory]]


class Checkpoint(msgspec.Struct, frozen=True):
    name: str
    byte_count: int
    modification_time: float


class Checkpoints(Reply, frozen=True):
    saved: list[Checkpoint]  # by hpcnb, newest first
    can_resume: bool  # also true if the program keeps its own checkpoint


class LedgerVersion(Reply, frozen=True):
    """Equal values mean that no record was added."""

    value: tuple[int, ...]


class NameGraph(Reply, frozen=True):
    edges: frozenset[tuple[str, str]]  # the parent's name, and the child's


class SiteDescription(Reply, frozen=True):
    backend: str
    site: Site
    requires_file_staging: bool


class DebugCall(msgspec.Struct, frozen=True):
    function_path: str
    objects_path: str  # of the arguments that are not plain values, or ""
    names: tuple[str, ...]  # of the arguments that the function takes
    values: dict[str, Any]
    module_names: list[str]  # of the user's modules that it imports
    environment_path: str  # its run writes the environment there


class DebugRun(Reply, frozen=True):
    dest_dir: str  # of the temporary experiment
    parents: list[str]
    call: DebugCall | None
