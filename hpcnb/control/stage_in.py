"""The files that are sent to a node that has neither hpcnb nor this host's file system.

Each run gets three archives: its own files, its config, and the directories of its parents.
`wrapper.sh` unpacks them in the layout of `dest_dir`.
"""

import io
import math
import os
import re
import shlex
import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from hpcnb.backends.base import Rejected
from hpcnb.backends.job import INDEX_PLACEHOLDER, JobDescription, Transfer
from hpcnb.errors import Error
from hpcnb.experiment.settings import Settings
from hpcnb.ledger.manifest import RunAssignment
from hpcnb.ledger.paths import RETURNS_DIRECTORY, get_ledger_path
from hpcnb.ledger.store import Ledger
from hpcnb.runs import layout
from hpcnb.runs.inspection import read_baseline
from hpcnb.runs.parents import describe_finished_parents
from hpcnb.runs.script import render_run_script
from hpcnb.runs.snapshots import IncompleteSnapshotError, StoredSnapshot
from hpcnb.runs.time_limits import compute_stop_margin, compute_usable_seconds
from hpcnb.runs.variables import THREAD_VARIABLES
from hpcnb.system import files
from hpcnb.system.process_tags import compute_tags

_WRAPPER = "wrapper.sh"
_ARCHIVE_NAMES = ("run.tar", "config.tar", "parents.tar")
_LOG_READER_PATTERN = re.compile(
    r"(?:>>|<|\b(?:cat|grep|tail|head|wc|awk|sed|sort|cp|mv|tar|gzip)\b[^;|&>]{0,200}?)"
    rf"\s*[^\s>]{{0,200}}?{re.escape(layout.LOG_FILE)}"
)


def _get_staging_directory(dest_dir: str, tag: str) -> str:
    return get_ledger_path(dest_dir, "jobs", tag, "parcels")  # queued jobs depend on this name


def get_baseline_path(dest_dir: str, job: str) -> str:
    tag, _, index = job.partition(".")
    return f"{_get_staging_directory(dest_dir, tag)}/{index}.before"


def check_staging_support(settings: Settings, is_function: bool) -> None:
    """Reject the features that need an engine on the node."""
    features = {
        "a Python function as the command": is_function,
        "pack": settings.allocation.pack,
        "container_image": settings.files.container_image,
        "telemetry": settings.execution.telemetry,
        "checkpoint dmtcp": settings.execution.checkpoint == "dmtcp",
    }
    if unsupported := [feature for feature, is_requested in features.items() if is_requested]:
        raise Error(
            f"{unsupported[0]} needs hpcnb and dest_dir on the nodes, but this pool has no shared "
            "file system; if it does have one, pass shared_files=True"
        )


def describe_wrapper_job(engine_job: JobDescription, dest_dir: str, tag: str) -> JobDescription:
    """Return the same request, with the wrapper instead of the engine."""
    directory = _get_staging_directory(dest_dir, tag)
    transfers = [
        Transfer(f"{directory}/{_WRAPPER}", ">", _WRAPPER),
        *(
            Transfer(f"{directory}/{INDEX_PLACEHOLDER}.{name}", ">", name)
            for name in _ARCHIVE_NAMES
        ),
        Transfer(
            get_ledger_path(dest_dir, RETURNS_DIRECTORY, f"{tag}.{INDEX_PLACEHOLDER}"),
            "<",
            "back.tar",
        ),
    ]
    return msgspec.structs.replace(
        engine_job,
        executable="bash",
        arguments=(_WRAPPER,),
        environment={},
        working_directory="",
        output=f"{engine_job.working_directory}/{INDEX_PLACEHOLDER}.log",
        file_transfer=transfers,
        shared_files=False,
        once=True,
    )


def find_linked_inputs(ledger: Ledger, snapshot_name: str) -> dict[str, str]:
    """Return the link target of each of a snapshot's `inputs`, by relative path."""
    root, targets = ledger.get_path("snapshots", snapshot_name), {}
    for parent, directory_names, file_names in os.walk(root) if snapshot_name else ():
        for path in (f"{parent}/{name}" for name in (*directory_names, *file_names)):
            if os.path.islink(path):
                targets[os.path.relpath(path, root)] = os.readlink(path)
    return targets


def write_input_archives(ledger: Ledger, tag: str, assignments: Sequence[RunAssignment]) -> None:
    try:
        writer = _ArchiveWriter(ledger, _get_staging_directory(ledger.dest_dir, tag))
        for index, assignment in enumerate(assignments):
            writer.write_element(index, assignment)
    except OSError as error:
        raise Rejected(f"the runs' files cannot be packed: {error}") from None


class _ArchiveWriter:
    """Writes the archives of one array's elements. Equal archives are written once, and linked."""

    def __init__(self, ledger: Ledger, directory: str) -> None:
        self._ledger, self._directory = ledger, directory
        self._archive_names: dict[tuple[str, tuple[str, ...]], str] = {}
        self._inputs_by_snapshot: dict[str, dict[str, str]] = {}
        os.mkdir(directory, 0o700)  # the archives contain the credential files that are linked
        Path(__file__).with_name(_WRAPPER).copy_into(directory)

    def write_element(self, index: int, assignment: RunAssignment) -> None:
        ledger, record, snapshot_name = self._ledger, assignment.record, assignment.group.snapshot
        run_path, config_path, parents_path = (
            f"{self._directory}/{index}.{name}" for name in _ARCHIVE_NAMES
        )
        if snapshot_name not in self._inputs_by_snapshot:
            if snapshot_name and record.segment == 1:
                try:
                    StoredSnapshot(ledger.dest_dir, snapshot_name)
                except IncompleteSnapshotError as error:
                    raise Rejected(str(error)) from None
            self._inputs_by_snapshot[snapshot_name] = find_linked_inputs(ledger, snapshot_name)
        snapshot_directory = ledger.get_path("snapshots", snapshot_name)
        run_directory = f"{ledger.dest_dir}/{record.run}"
        needs_snapshot = bool(snapshot_name) and record.segment == 1
        # An input that an earlier segment modified was returned, and is now the run's own file.
        inputs = [
            path
            for path in self._inputs_by_snapshot[snapshot_name]
            if needs_snapshot or os.path.islink(f"{run_directory}/{path}")
        ]
        parents, _ = describe_finished_parents(ledger.state, ledger.state.run_indexes[record.run])
        _write_run_archive(run_path, run_directory, assignment, inputs, parents)
        config_members = sorted(os.listdir(snapshot_directory)) if needs_snapshot else inputs
        self._write_shared_archive(config_path, snapshot_directory, config_members, True)
        self._write_shared_archive(parents_path, ledger.dest_dir, parents, False)
        if record.segment > 1:
            baseline = msgspec.json.encode(read_baseline(run_directory))
            files.write_atomically(get_baseline_path(ledger.dest_dir, record.job), baseline)

    def _write_shared_archive(
        self, path: str, source_directory: str, members: Iterable[str], follow_links: bool
    ) -> None:
        if (key := (source_directory, tuple(members))) in self._archive_names:
            os.symlink(self._archive_names[key], path)
            return
        with tarfile.open(path, "w", dereference=follow_links) as archive:
            for member in key[1]:
                archive.add(f"{source_directory}/{member}", member)
        self._archive_names[key] = os.path.basename(path)


def _write_run_archive(
    path: str,
    run_directory: str,
    assignment: RunAssignment,
    inputs: list[str],
    parents: Sequence[str],
) -> None:
    record = assignment.record
    generated_files = {
        f"{record.run}/{layout.SCRIPT_FILE}": render_run_script(assignment),
        ".hpcnb-variables": _render_variables(assignment, inputs),
        ".hpcnb-parent-runs": "".join(f"{run}\n" for run in parents),
    }
    excluded_names = {
        f"{record.run}/{name}"
        for name in (*inputs, layout.SCRIPT_FILE, layout.STOP_FILE, layout.RESTORE_FAILED_FILE)
    }
    with tarfile.open(path, "w") as archive:
        if record.segment > 1:
            archive.add(
                run_directory,
                record.run,
                filter=lambda member: None if member.name in excluded_names else member,
            )
        for name, text in generated_files.items():
            member, data = tarfile.TarInfo(name), text.encode()
            member.size, member.mode, member.mtime = len(data), 0o755, int(os.path.getmtime(path))
            archive.addfile(member, io.BytesIO(data))


def _render_variables(assignment: RunAssignment, inputs: list[str]) -> str:
    record, settings = assignment.record, assignment.group.settings
    stop_seconds = kill_seconds = 0
    if settings.allocation.walltime:
        # One margin is for saving a checkpoint, and one for packing the directory.
        limit = compute_usable_seconds(settings.allocation.walltime)
        stop_seconds = max(math.floor(limit - 2 * compute_stop_margin(limit)), 1)
        kill_seconds = max(math.ceil(limit - compute_stop_margin(limit)), stop_seconds + 2)
    exports = (
        f"HPCNB_RUN={shlex.quote(record.run)} HPCNB_ATTEMPT={record.attempt} "
        f"HPCNB_SEGMENT={record.segment}"
    )
    if settings.execution.checkpoint == "signal":
        exports += f" HPCNB_SIGNAL={settings.execution.checkpoint_signal}"
    text = f"{settings.execution.setup}\n{assignment.program.command}"
    tag = compute_tags(f"{record.job}/{record.run}/").start
    # HTCondor sets the thread counts to all of the job's cores, which the ranks share.
    resets = f"unset OMP_NUM_THREADS {' '.join(THREAD_VARIABLES)}\n"
    return (
        f"{resets if settings.allocation.ranks_per_node else ''}export {exports}\n"
        f"tag={tag} reads_log={int(bool(_LOG_READER_PATTERN.search(text)))}\n"
        f"displaced_log={layout.DISPLACED_LOG_FILE}\n"
        f"script={layout.SCRIPT_FILE} log={layout.LOG_FILE} stop_file={layout.STOP_FILE}\n"
        f"stop_at={stop_seconds} kill_at={kill_seconds} inputs=({shlex.join(inputs)})\n"
    )
