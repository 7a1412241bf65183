"""The scheduler-independent description of a job, and its status."""

import datetime
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec.structs import force_setattr

from hpcnb.errors import Error
lazy from hpcnb.backends import platforms
lazy from hpcnb.experiment.setting_parsers import parse_setting
lazy from hpcnb.system.log import log_os_errors

INDEX_PLACEHOLDER = "{index}"  # in a path, the placeholder for the process's array index
MAX_PROCESS_COUNT = 100_000
WALLTIME_DETAIL = "the job reached its walltime"
_STRING_FIELDS = ("executable", "name", "working_directory", "input", "output", "error")
_SETTING_FIELDS = (
    "walltime", "mem_request", "ppn", "nodes", "gpus", "queue", "account", "email", "directives",
    "ranks_per_node",
)  # fmt: skip


class Transfer(msgspec.Struct, frozen=True):
    """A file or directory that is copied to the job before it starts (`>`), or back after (`<`)."""

    local: str
    direction: Literal[">", "<"]
    remote: str


class JobDependency(msgspec.Struct, frozen=True):
    """A job may start once any array in `job_ids` has ended, whatever its outcome."""

    job_ids: tuple[str, ...]  # one element of each array
    timeout_seconds: float  # or this long after the first of these arrays has started


class JobDescription(msgspec.Struct, frozen=True, kw_only=True):
    """A program and its resource requirements, for any scheduler. `hpcnb.Job` runs one.

        JobDescription(executable="sort", arguments=["-n"], input="in.txt", output="out.txt")

    It describes `count` processes, each of which has its zero-based index in $HPCNB_INDEX.
    `{index}` is replaced with that index in `input`, `output`, `error` and `file_transfer`; all
    other text is literal. An invalid value raises `hpcnb.Error`, and a backend rejects any field
    that it does not support.
    """

    executable: str
    arguments: Sequence[str] = ()
    environment: Mapping[str, str] = {}
    name: str = "job"
    working_directory: str = ""
    input: str = ""
    output: str = ""  # a backend's default is {index}.log
    error: str = ""  # by default, merged into `output`
    file_transfer: Sequence[Any] = ()  # "LOCAL > REMOTE" or "LOCAL < REMOTE", parsed to `Transfer`
    count: int = 1
    walltime: float | None = None  # hours
    mem_request: float | None = None  # GB per node
    ppn: int = 1  # CPUs per node
    nodes: int = 1
    gpus: int = 0  # per node. A fraction is rounded up
    ranks_per_node: int | None = None  # MPI ranks, which share `ppn`
    queue: str | None = None  # on HTCondor, the universe
    account: str | None = None
    features: Sequence[str] = ()
    candidate_hosts: Sequence[str] = ()
    architecture: str | None = None  # a JSDL name
    operating_system: str | None = None  # a JSDL name
    email: str | None = None  # notified when each process ends
    start_time: datetime.datetime | None = None
    delay: float = 0  # minimum seconds between submission and start
    directives: Sequence[str] = ()
    # SAGA attributes that no built-in backend supports, but that an extension may.
    interactive: bool = False
    processes_per_host: int | None = None
    threads_per_process: int | None = None
    spmd_variation: str | None = None
    total_cpu_time: float | None = None
    cleanup: bool | None = None
    # hpcnb sets the remaining fields.
    shared_files: bool = True  # whether the node mounts this host's files
    exit_records: str = ""  # the directory in which each process writes {index}.exit
    once: bool = False  # whether the output at eviction is final, so that a restart only returns it
    dependency: JobDependency | None = None  # applies in addition to `delay`
    ends_at_memory_limit: bool = False  # on a scheduler that would otherwise hold the job

    def __post_init__(self) -> None:
        self._normalize_command_fields()
        self._normalize_resource_fields()
        self._validate_fields()

    def _normalize_command_fields(self) -> None:
        for field in _STRING_FIELDS:
            force_setattr(self, field, _convert_to_string(field, getattr(self, field) or ""))
        if not self.executable:
            raise Error("executable must name a program")
        if not re.fullmatch(r"[A-Za-z0-9_.+-]{1,100}", self.name):
            raise Error(f"name must be up to 100 letters, digits and _.+-, not {self.name!r}")
        if isinstance(self.arguments, str):
            raise Error(f"arguments must be a list, such as {self.arguments.split()!r}")
        force_setattr(self, "arguments", _convert_to_strings("an argument", self.arguments))
        force_setattr(self, "environment", _parse_environment(self.environment))
        transfers = tuple(map(_parse_transfer, _convert_to_list(self.file_transfer)))
        force_setattr(self, "file_transfer", transfers)

    def _normalize_resource_fields(self) -> None:
        if self.email:
            addresses = [str(item).removeprefix("mailto:") for item in _convert_to_list(self.email)]
            force_setattr(self, "email", addresses)
        for field in _SETTING_FIELDS:
            if (value := getattr(self, field)) is not None:
                force_setattr(self, field, parse_setting(field, value))
        force_setattr(self, "gpus", math.ceil(self.gpus or 0))
        for field in ("features", "candidate_hosts"):
            force_setattr(self, field, _convert_to_strings(field, getattr(self, field)))

    def _validate_fields(self) -> None:
        check_rank_count(self.ranks_per_node, self.ppn)
        for feature in self.features:
            parse_setting("feature", feature)
        for host in self.candidate_hosts:
            if not re.fullmatch(r"[A-Za-z0-9_.-]+", host):
                raise Error(f"candidate_hosts: {host!r} is not a valid host name")
        platforms.machines(self.architecture)
        platforms.systems(self.operating_system)
        if not (isinstance(self.count, int) and 1 <= self.count <= MAX_PROCESS_COUNT):
            raise Error(f"count must be from 1 to {MAX_PROCESS_COUNT:,}, not {self.count!r}")
        if not isinstance(self.start_time, datetime.datetime | None):
            raise Error(f"start_time must be a datetime, not {self.start_time!r}")
        if not (isinstance(self.delay, int | float) and 0 <= self.delay < 1e9):
            raise Error(f"delay must be a non-negative number of seconds, not {self.delay!r}")
        output_paths = [("output", self.output), ("error", self.error)]
        output_paths += [("file_transfer", transfer.local) for transfer in self.transfers("<")]
        for field, path in output_paths:
            if self.count > 1 and path not in ("", os.devnull) and INDEX_PLACEHOLDER not in path:
                raise Error(
                    f"{field}: {self.count} processes would write {path}; add {INDEX_PLACEHOLDER}"
                )

    def transfers(self, direction: str) -> list[Transfer]:
        """Return the entries of `file_transfer` with one `direction`, `>` or `<`."""
        return [transfer for transfer in self.file_transfer if transfer.direction == direction]

    @property
    def seconds(self) -> int:
        """`walltime` in seconds, rounded up, or 0 if it is unset."""
        return math.ceil(round((self.walltime or 0) * 3600, 3))

    @property
    def megabytes(self) -> int:
        """`mem_request` in megabytes, rounded up, or 0 if it is unset."""
        return math.ceil((self.mem_request or 0) * 1024)

    @property
    def seconds_to_start(self) -> int:
        """The seconds from now until both `start_time` and `delay` allow the job to start."""
        remaining_seconds = self.start_time.timestamp() - time.time() if self.start_time else 0
        return math.ceil(max(remaining_seconds, self.delay, 0))


def check_rank_count(ranks_per_node: int | None, ppn: int) -> None:
    if ranks_per_node and ppn % ranks_per_node:
        raise Error(
            f"ppn={ppn} must be a multiple of ranks_per_node={ranks_per_node}, "
            "since a node's ranks share its cores equally"
        )


def _convert_to_string(field: str, value: Any) -> str:
    if not isinstance(value, str | int | float | os.PathLike) or "\0" in str(value):
        raise Error(f"{field} must be text, not {value!r}")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _convert_to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [value]


def _convert_to_strings(field: str, value: Any) -> tuple[str, ...]:
    return tuple(_convert_to_string(field, item) for item in _convert_to_list(value))


def _parse_transfer(value: Any) -> Transfer:
    if isinstance(value, Transfer):
        return value
    text = _convert_to_string("file_transfer", value)
    # An operator with whitespace around it takes precedence, so that a path can contain < or >.
    parts = re.split(r"\s+(<<?|>>?)\s+", text.strip())
    if len(parts) == 1:
        parts = [part.strip() for part in re.split(r"(<<?|>>?)", text)]
    if len(parts) != 3 or not all(parts):
        raise Error(f"file_transfer {text!r} must be 'LOCAL > REMOTE' or 'LOCAL < REMOTE'")
    local_path, operator, remote_path = parts
    if operator in (">>", "<<"):
        raise Error(f"file_transfer {text!r}: appending with {operator} is not supported")
    if any(re.match(r"\w+://", path) for path in (local_path, remote_path)):
        raise Error(f"file_transfer {text!r}: URLs are not supported; use paths")
    normalized_path = os.path.normpath(remote_path)
    if os.path.isabs(normalized_path) or normalized_path.split("/")[0] in (".", ".."):
        raise Error(
            f"file_transfer {text!r}: {remote_path} must be inside the job's working directory"
        )
    return Transfer(local_path, ">" if operator == ">" else "<", normalized_path)


def _parse_environment(environment: Any) -> dict[str, str]:
    """Accept a mapping or, as in SAGA, a list of NAME=VALUE strings."""
    is_mapping = isinstance(environment, Mapping)
    variables = {}
    for item in environment.items() if is_mapping else _convert_to_list(environment):
        pair = item.split("=", 1) if isinstance(item, str) else item
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise Error(f"environment: {item!r} is not NAME=VALUE")
        name, value = pair
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
            raise Error(f"environment: {name!r} is not a valid variable name")
        variables[name] = _convert_to_string(f"environment {name}", value)
    return variables


# Why a job ended. The empty string means that the cause is unknown.
Cause = Literal["", "exited", "cancelled", "timeout", "preempted", "node", "memory"]


class JobStatus(msgspec.Struct, frozen=True, array_like=True):
    """The status of one array element.

    In the state `ending` it is terminating, and in `remote` this host cannot determine its state.
    """

    id: str
    name: str
    index: int
    state: Literal["queued", "held", "running", "ending", "ended", "remote"]
    cause: Cause = ""
    detail: str = ""  # the scheduler's explanation, for display only
    exit_code: int | None = None


def read_exit_record(directory: str, index: int) -> JobStatus | None:
    """Return the status that process `index` wrote to its `exit_records` directory, or None.

    A process that was cancelled or killed writes no record.
    """
    path = f"{directory}/{index}.exit"
    record = ""
    with log_os_errors(f"read {path}", FileNotFoundError), open(path) as file:
        record = file.read().strip()
    if record == "timeout":
        return JobStatus("", "", index, "ended", "timeout", WALLTIME_DETAIL)
    if not record.isdecimal():
        return None
    return JobStatus("", "", index, "ended", "exited", f"exit status {record}", int(record))
