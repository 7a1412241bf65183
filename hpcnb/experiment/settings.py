"""A run's settings, grouped by the component that uses them. None is itself a source."""

import os
lazy from collections.abc import Mapping
lazy from typing import Any, Self

import msgspec

DEFAULT_DEST_DIR = "results"
MIN_QUEUE_LIMIT = 4  # a run, its successor, the watchdog, and the watchdog's successor
QUEUE_HEADROOM = 2  # queue slots under max_queue that are reserved for those two successors
DEFAULT_PACK = 8
RESOURCE_KEYS = ("ppn", "gpus", "mem_request", "walltime")  # a function can take these
PATH_KEYS = ("dest_dir", "config_dir")  # these are made absolute at submit
# These select a run's source files.
FILE_SETTING_KEYS = ("config_dir", "inputs", "source_files", "container_image")


class AllocationSettings(msgspec.Struct, frozen=True, cache_hash=True):
    """What is requested from a backend. Runs with equal values can share an array or a pool."""

    backend: str = ""  # empty until it is resolved at submit
    walltime: float | None = None
    mem_request: float | None = None
    ppn: int = 1
    nodes: int = 1
    gpus: int | float = 0  # a float is a fraction of one device
    queue: str | None = None
    account: str | None = None
    feature: str = ""
    email: str | None = None
    email_when: str = "final"
    pack: int = 0
    slots: int | None = None
    directives: tuple[str, ...] = ()
    scheduler_bin: str | None = None
    shared_files: bool | None = None  # None lets the backend detect it
    ranks_per_node: int | None = None

    @property
    def requires_file_staging(self) -> bool:
        """Whether the nodes lack this host's file system, so run directories are transferred."""
        return self.shared_files is False


class FileSettings(msgspec.Struct, frozen=True):
    """Where a run's directory is created, and what is copied or linked into it."""

    dest_dir: str = DEFAULT_DEST_DIR
    config_dir: str | None = None
    inputs: str = ""
    source_files: str = ""
    container_image: str | None = None


class ExecutionSettings(msgspec.Struct, frozen=True):
    """How the engine executes a run."""

    setup: str = ""
    checkpoint: str = "cooperative"
    checkpoint_signal: str = "SIGUSR1"
    scratch: bool = False
    telemetry: bool = False
    retries: int = 0
    max_walltime: float | None = None
    max_mem_request: float | None = None
    max_failures: int | None = None
    reuse_workers: bool = False


class CompletionSettings(msgspec.Struct, frozen=True):
    """The tests that a run must pass when it ends. Only `resubmit` sets the last three."""

    expect_file: str | None = None
    expect_log: str | None = None
    expect_updates: float | None = None
    expect_generations: float | None = None
    completion_function: str | None = None  # the name of a private file


class DispatchSettings(msgspec.Struct, frozen=True):
    """How `advance` uses a scheduler's queue."""

    max_queue: int | None = None
    grace_seconds: float | None = None
    watchdog_seconds: float = 240
    watchdog_queue: str | None = None


class PlanningSettings(msgspec.Struct, frozen=True):
    """Values that only `submit` and `resubmit` read."""

    class_pref: str | None = None
    cpr: bool = False
    resubmit: int = 0  # `submit` reruns the failures of plans up to this number


class Settings(msgspec.Struct, frozen=True):
    allocation: AllocationSettings = AllocationSettings()
    files: FileSettings = FileSettings()
    execution: ExecutionSettings = ExecutionSettings()
    dispatch: DispatchSettings = DispatchSettings()
    planning: PlanningSettings = PlanningSettings()
    completion: CompletionSettings = CompletionSettings()

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Group parsed values, keyed by their user-facing names. None selects the default."""
        groups = []
        for default_group in msgspec.structs.astuple(cls()):
            names = default_group.__struct_fields__
            overrides = {name: values[name] for name in names if values.get(name) is not None}
            groups.append(msgspec.structs.replace(default_group, **overrides))
        return cls(*groups)

    def to_values(self) -> dict[str, Any]:
        return {**msgspec.structs.asdict(group) for group in msgspec.structs.astuple(self)}


def get_default_dest_dir() -> str:
    """Return the enclosing run's `dest_dir` or, outside a run, `results`."""
    return os.environ.get("HPCNB_DEST_DIR", DEFAULT_DEST_DIR)
