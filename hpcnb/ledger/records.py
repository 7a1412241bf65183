"""The stored records of ledger formats 1 and 2. Each record of format 1 is valid in format 2.

Tags, the field order of array-like records and the field names of all others are stored, so
changing one requires a new FORMAT. A record may gain fields at its end, with defaults.
"""

import functools
from typing import Any, Literal, Self

import msgspec
from msgspec.structs import replace

from hpcnb.experiment.settings import Settings
from hpcnb.ledger.search_records import SearchRecord

FORMAT = 2

type JobKind = Literal["runs", "pool", "watchdog", "dependent", "mail"]
COMPUTE_JOB_KINDS: tuple[JobKind, ...] = ("runs", "pool")
WATCHDOG_JOB_KINDS: tuple[JobKind, ...] = ("watchdog", "dependent")
# The walltime and mem_request that replace a group's, after a run has exceeded one of them.
type RaisedLimits = tuple[float | None, float | None] | None


class Record(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """One line of a journal or an entry: a JSON array of its tag, then its fields."""


class RunRecord(Record, tag="mark", frozen=True, gc=False):
    """The stored form of `runs.states.RunState`, which documents the fields."""

    run: str
    plan: int
    turn: int = 0
    phase: int = 0
    state: str = "waiting"
    attempt: int = 1
    segment: int = 1
    job: str = ""
    job_id: str = ""
    host: str = ""
    started: float | None = None
    ended: float | None = None
    seconds: float = 0
    exit_code: int | None = None
    basis_entry: int = 0
    reason: str = ""
    restart_count: int = 0
    retry_count: int = 0
    restore_failure_count: int = 0
    stall_score: int = 0
    saved_checkpoint: bool = False
    needs_full_allocation: bool = False
    adopts_directory: bool = False
    progress_digest: str = ""
    backup_name: str = ""
    parents_digest: str = ""
    backup_count: int = 0
    file_versions: tuple[tuple[str, str], ...] = ()
    highest_attempt: int = 0
    origin: str = ""
    raised_limits: RaisedLimits = None

    def supersedes_record(self, other: RunRecord) -> bool:
        """Compare by a total order, so that the fold is independent of the order of reading."""
        version = self.plan, self.turn, self.phase
        other_version = other.plan, other.turn, other.phase
        if version != other_version:
            return version > other_version
        return self != other and msgspec.json.encode(self) > msgspec.json.encode(other)

    @property
    def claim_name(self) -> str:
        return f"{self.plan}.{self.turn}.{self.run}"


class SettingsRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """The stored form of `Settings`. Its defaults are part of the format, and never change."""

    backend: str | None = None
    dest_dir: str = "results"
    config_dir: str | None = None
    inputs: str = ""
    walltime: float | None = None
    mem_request: float | None = None
    ppn: int = 1
    nodes: int = 1
    gpus: int | float = 0
    queue: str | None = None
    account: str | None = None
    feature: str = ""
    class_pref: str | None = None
    setup: str = ""
    email: str | None = None
    email_when: str = "final"
    max_queue: int | None = None
    pack: int = 0
    slots: int | None = None
    checkpoint: str = "cooperative"
    checkpoint_signal: str = "SIGUSR1"
    cpr: bool = False
    scratch: bool = False
    telemetry: bool = False
    retries: int = 0
    resubmit: int = 0
    directives: tuple[str, ...] = ()
    scheduler_bin: str | None = None
    grace_seconds: float | None = None
    watchdog_seconds: float = 240
    watchdog_queue: str | None = None
    shared_files: bool | None = None
    source_files: str = ""
    expect_file: str | None = None
    expect_log: str | None = None
    expect_updates: float | None = None
    expect_generations: float | None = None
    completion_function: str | None = None
    max_walltime: float | None = None
    max_mem_request: float | None = None
    max_failures: int | None = None
    reuse_workers: bool = False
    ranks_per_node: int | None = None
    container_image: str | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(**settings.to_values())

    def to_settings(self) -> Settings:
        return Settings.from_values(msgspec.structs.asdict(self))


class Program(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a run executes: a shell command or a pickled function."""

    command: str
    script: str = ""  # the command with its step checks, if that differs
    function: str = ""  # the name of a private file
    arguments: tuple[str, ...] = ()


class RunSources(msgspec.Struct, frozen=True, omit_defaults=True):
    """A run's sources, other than its program, its plain parameters and its snapshot.

    A path is absolute, or relative to `dest_dir`.
    """

    files: dict[str, str] = {}  # the version of each named file, or "" if it did not exist
    possible_outputs: tuple[str, ...] = ()  # those that are no source if they change while it runs
    globs: tuple[str, ...] = ()  # any further match is a source too
    config_patterns: tuple[str, ...] = ()  # the globs, directories and figures named in config_dir
    modules: dict[str, tuple[str, str]] = {}  # the path and version of each imported user module
    object_digests: dict[str, str] = {}  # of the arguments that are not plain values
    function_text: str = ""  # replaces a `Program.command` that has a digest of format 1
    image_version: str = ""  # of its group's `container_image`


NO_SOURCES = RunSources()


class Site(msgspec.Struct, frozen=True, omit_defaults=True):
    """A scheduler's identity and limits, as it reports them."""

    name: str = ""
    largest_array: int = 1000
    max_queue: int | None = None  # a default that leaves capacity for other users


class SettingsGroup(
    msgspec.Struct,
    frozen=True,
    omit_defaults=True,
    dict=True,
    rename={"stored_settings": "settings"},
):
    """What the runs of a plan that have equal settings share."""

    stored_settings: SettingsRecord
    snapshot: str = ""
    site: Site = Site()
    columns: dict[str, Any] = {}  # the frame's own settings, so that `resubmit` detects an edit
    project_directory: str = ""  # the submitter's working directory
    keywords: dict[str, Any] = {}  # of the first submission, which `update_runs` gives new runs

    @functools.cached_property
    def settings(self) -> Settings:
        return self.stored_settings.to_settings()

    def apply_limits(self, limits: RaisedLimits) -> SettingsGroup:
        if not limits:
            return self
        groups: dict[RaisedLimits, SettingsGroup] = vars(self).setdefault("raised_groups", {})
        if limits not in groups:
            settings = replace(self.stored_settings, walltime=limits[0], mem_request=limits[1])
            groups[limits] = replace(self, stored_settings=settings)
        return groups[limits]


class RunSpec(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One run as it was submitted. The indexes refer to the lists of its plan; -1 is none."""

    run: str
    plan: int
    name: str
    seed: int
    group_index: int
    program_index: int
    parameters: dict[str, Any]
    after: str = ""
    as_typed: str = ""
    objects: str = ""  # a private file of the parameters that are not plain values
    sources_index: int = -1
    parents_index: int = -1  # only if `after` alone would give other parents, or another order


class Plan(Record, tag="plan", frozen=True):
    """One `submit` or `resubmit`. It supersedes earlier plans for its runs."""

    number: int
    time: float
    python: str
    environment: str  # a path in the state directory; in format 1, the name of a private file
    state_directory: str  # where this user's experiments share their queue snapshot
    run_count: int  # of the whole experiment, these runs included
    groups: list[SettingsGroup]
    programs: list[Program]
    specs: list[RunSpec]
    format: int = 1
    sources: list[RunSources] = []
    parent_lists: list[list[str]] = []
    software: str = ""  # the name of a file with the package versions and the git commit


class FormatUpgraded(Record, tag="upgraded", frozen=True):
    """From here on, jobs use this interpreter. An earlier plan's may not read the new format."""

    python: str


class DependencyAdded(Record, tag="after", frozen=True):
    """More `after` terms for a run. A result from before `since_entry` is stale."""

    run: str
    terms: str
    run_count: int  # the terms match only runs with a lower index
    since_entry: int = 0
    is_from_frame: bool = False  # as opposed to a call of `add_dependency`


class CancelRequested(Record, tag="cancel", frozen=True):
    runs: list[str]
    reason: str
    is_cascaded: bool = False  # they are cancelled only because an ancestor is


class ChangesKept(Record, tag="keep", frozen=True):
    """Format 1's `ChangesAccepted`, with one digest for all changes of each run."""

    digests: dict[str, str]


class ChangesAccepted(Record, tag="equivalent", frozen=True):
    """The user keeps these runs as submitted, despite exactly these changes."""

    runs: list[str]
    descriptions: dict[str, str]  # by the change's key


class WatchdogSchedule(msgspec.Struct, frozen=True, array_like=True):
    """A watchdog starts after `delay_seconds` and, if there are any, after one awaited array."""

    delay_seconds: float = 0
    awaited_tags: tuple[str, ...] = ()
    retry_count: int = 0  # consecutive watchdogs, up to this one, that had something to retry


class PackSize(msgspec.Struct, frozen=True, array_like=True):
    """What one allocation of a pack requests on each node."""

    core_count: int
    gigabytes: float | None
    gpu_count: int


class Submission(Record, tag="submission", frozen=True):
    """The intent to submit an array job, recorded before the scheduler is called."""

    tag: str
    kind: JobKind  # "runs" has one run for each element
    plan: int
    group_index: int
    count: int
    ledger_format: int = 1  # the format that its engines are known to read
    raised_limits: RaisedLimits = None
    time: float = 0
    schedule: WatchdogSchedule | None = None  # from `time`; a later record of this tag changes both
    dest_dir: str = ""  # the only path at which its jobs act. Format 1 has it only in the plan
    pack_size: PackSize | None = None  # by default, `slots` runs of its group

    def is_for_other_path(self, dest_dir: str) -> bool:
        """Return whether the ledger has been moved to `dest_dir` since this submission."""
        return self.dest_dir not in ("", dest_dir)

    def list_jobs(self) -> list[str]:
        """Return hpcnb's name for each array element: TAG.INDEX."""
        return [f"{self.tag}.{index}" for index in range(self.count)]


class SubmissionAccepted(Record, tag="accepted", frozen=True):
    job_ids: dict[str, str]


class JobMissing(Record, tag="missing", frozen=True):
    """A job left the queue at `since`, in the file server's time. With None, it is back."""

    job: str
    since: float | None
    cause: str = ""
    detail: str = ""


class JobInterrupted(Record, tag="interrupted", frozen=True):
    """Final journal record of an engine that received SIGTERM. Only the scheduler has the cause."""

    job: str


class JobEnded(Record, tag="left", frozen=True):
    """A job has ended, and the outcomes of all its runs are recorded."""

    job: str


class DispatchNotice(Record, tag="notice", frozen=True):
    """Why ready runs, or a watchdog, are not being submitted. An empty `text` clears the notice."""

    subject: str  # a backend's name, followed by " watchdog" for its watchdog
    text: str
    failure_count: int = 0  # consecutive failed submissions, which determine the backoff
    time: float = 0  # of the last one


class QueueLimit(Record, tag="limit", frozen=True):
    """The scheduler refused further jobs when the user had `job_count`."""

    backend: str
    job_count: int
    time: float


class EngineStartFailures(Record, tag="misfires", frozen=True):
    """How many pool jobs of a backend have died with no change in the experiment's `progress`."""

    backend: str
    count: int
    progress: int


class FinalEmailHandled(Record, tag="ended", frozen=True):
    """No final email is due any more for the plans up to this one."""

    plan: int


class Compacted(Record, tag="compacted", frozen=True):
    summary: str


type AnyRecord = (
    RunRecord
    | Plan
    | DependencyAdded
    | CancelRequested
    | ChangesKept
    | ChangesAccepted
    | FormatUpgraded
    | Submission
    | SubmissionAccepted
    | JobMissing
    | JobInterrupted
    | JobEnded
    | DispatchNotice
    | QueueLimit
    | EngineStartFailures
    | FinalEmailHandled
    | SearchRecord
    | Compacted
)
