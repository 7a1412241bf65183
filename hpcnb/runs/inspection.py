"""Reading, from a run's directory, how the segment that has just ended there went."""

import os
import stat
lazy import hashlib

import msgspec

from hpcnb.experiment.shell import is_plain_command
from hpcnb.runs import layout
from hpcnb.runs.directory import stat_tree
from hpcnb.runs.log_files import find_output_path
from hpcnb.runs.outcome import PROVISIONAL_PREFIX, SegmentResult
from hpcnb.runs.script import has_single_step, read_claim_name
from hpcnb.system import files
from hpcnb.system.log import log_os_errors
lazy from hpcnb.ledger.manifest import RunAssignment

_MAX_HASHED_BYTES = 2**20
_OWN_ENTRIES = (
    layout.SCRIPT_FILE,
    layout.DISPLACED_LOG_FILE,
    layout.FAILED_STEPS_FILE,
    layout.READS_FILE,
    layout.STOP_FILE,
    layout.CHECKPOINT_DIRECTORY,
    ".hpcnb-reports",
    ".hpcnb-verdict",
    ".hpcnb-trial",
)
_TELEMETRY_PREFIXES = tuple(
    f"{layout.TELEMETRY_DIRECTORY}/{prefix}" for prefix in ("psutil_", ".logger-rs")
)


class SegmentBaseline(msgspec.Struct, frozen=True):
    """The directory before a segment. It is stored for a run whose files are staged."""

    checkpoint: str = ""  # the file name of the newest one
    log_size: int = 0
    failed_steps: list[tuple[int, str]] = []  # in earlier segments


def read_baseline(run_directory: str) -> SegmentBaseline:
    log_path = find_output_path(run_directory)
    log_size = os.path.getsize(log_path) if os.path.exists(log_path) else 0
    checkpoint = os.path.basename(layout.find_newest_checkpoint(run_directory))
    return SegmentBaseline(checkpoint, log_size, read_failed_steps(run_directory))


def read_failed_steps(run_directory: str) -> list[tuple[int, str]]:
    """Return the exit status and text of each step that the run's script recorded as failed."""
    return _read_steps_file(f"{run_directory}/{layout.FAILED_STEPS_FILE}")


def _read_steps_file(path: str) -> list[tuple[int, str]]:
    if not os.access(path, os.F_OK):
        return []
    steps: list[tuple[int, str]] = []
    lines = list(filter(None, files.read_bytes(path).decode(errors="replace").split("\0")))
    for line in lines:
        status, _, text = line.partition(" ")
        exit_status = int(status) if status.isdecimal() else 1
        if steps and steps[-1][1].startswith(PROVISIONAL_PREFIX):
            if exit_status in (0, steps[-1][0]):  # the step's own check retracts or repeats it
                steps.pop()
        if exit_status:
            steps.append((exit_status, text))
    if not lines:  # a full disk can leave the file empty
        return [(1, "")]
    return [(status, text.removeprefix(PROVISIONAL_PREFIX)) for status, text in steps]


def inspect_steps(
    result: SegmentResult,
    run_directory: str,
    assignment: RunAssignment,
    baseline: SegmentBaseline,
    copy_path: str | None,
) -> None:
    """`copy_path` has a copy of the script's records. It is "" if the script makes none."""
    copied_steps = _read_steps_file(copy_path) if copy_path else []
    if copy_path is None or copied_steps or result.exit_status:
        result.failed_steps = read_failed_steps(run_directory)
    if copy_path and copied_steps:
        files.remove_if_exists(copy_path)
    if expected_steps := [*baseline.failed_steps, *copied_steps]:
        present_steps = set(result.failed_steps)
        result.failed_steps[:0] = (step for step in expected_steps if step not in present_steps)
    result.is_single_step = has_single_step(assignment)
    if result.exit_status and is_plain_command(command := assignment.program.command):
        result.only_step = command


def restore_script(result: SegmentResult, run_directory: str, script_text: str) -> None:
    """Write the script again if the program deleted it, or beside the program's own file."""
    path, script = f"{run_directory}/{layout.SCRIPT_FILE}", script_text.encode()
    if os.path.lexists(path):
        if os.path.isfile(path) and files.read_bytes(path) == script:
            return
        path = f"{run_directory}/{layout.DISPLACED_SCRIPT_FILE}"
    with log_os_errors(f"restore {path}", FileNotFoundError):
        files.write_atomically(path, script)
        os.chmod(path, os.stat(path).st_mode | stat.S_IXUSR)
    may_continue = result.requests_continuation or result.has_new_checkpoint
    if may_continue and not read_claim_name(run_directory, (layout.SCRIPT_FILE,)):
        result.error_message = (
            f"it wrote its own {layout.SCRIPT_FILE}, which its next segment would overwrite; "
            "give that file another name"
        )


def inspect_checkpoint(
    result: SegmentResult, run_directory: str, baseline: SegmentBaseline
) -> None:
    """Add the checkpoint fields to `result`, and prepare the directory for a next segment."""
    if not (result.has_failure or result.interrupted):
        return
    newest_path = layout.find_newest_checkpoint(run_directory)
    result.has_new_checkpoint = os.path.basename(newest_path) not in ("", baseline.checkpoint)
    result.restore_failed |= os.path.exists(f"{run_directory}/{layout.RESTORE_FAILED_FILE}")
    steps_path = f"{run_directory}/{layout.FAILED_STEPS_FILE}"
    files.remove_if_exists(steps_path)
    if result.requests_continuation:
        # A step that failed in this segment still fails the run when its last segment ends.
        if lines := dict.fromkeys(f"{status} {text}\0" for status, text in result.step_errors):
            data = "".join(lines).encode()
            files.retry_transient_errors(files.write_atomically, steps_path, data)
        if not newest_path:
            marker_path = f"{run_directory}/{layout.EXTERNAL_CHECKPOINT_FILE}"
            os.makedirs(os.path.dirname(marker_path), exist_ok=True)
            files.retry_transient_errors(files.write_atomically, marker_path, b"")
    result.has_checkpoint = layout.has_checkpoint(run_directory)
    if result.requests_continuation or result.has_new_checkpoint:
        result.progress_digest = _compute_progress_digest(run_directory, baseline.log_size)


def _compute_progress_digest(run_directory: str, log_offset: int) -> str:
    """Return CHECKPOINT_DIGEST.OUTPUT_DIGEST, the latter of what the segment printed.

    A program's own checkpoint could be any of its files, so in that case all of them are hashed.
    """
    checkpoint_digest, output_digest = hashlib.sha256(), hashlib.sha256()
    if newest_path := layout.find_newest_checkpoint(run_directory):
        with open(newest_path, "rb") as file:
            checkpoint_digest.update(file.read(_MAX_HASHED_BYTES))  # it starts with a digest
    else:
        log_path = find_output_path(run_directory)
        for name, metadata in sorted(stat_tree(run_directory).items()):
            is_own = name.split("/")[0] in _OWN_ENTRIES or name.startswith(_TELEMETRY_PREFIXES)
            if is_own or name == os.path.basename(log_path) or not stat.S_ISREG(metadata.st_mode):
                continue
            checkpoint_digest.update(os.fsencode(name))
            if metadata.st_size > _MAX_HASHED_BYTES:
                checkpoint_digest.update(b"%d %d" % (metadata.st_size, metadata.st_mtime_ns))
            else:
                with log_os_errors(f"hash {name} in {run_directory}", FileNotFoundError):
                    checkpoint_digest.update(files.read_bytes(os.path.join(run_directory, name)))
        with log_os_errors(f"hash {log_path}", FileNotFoundError), open(log_path, "rb") as log:
            log.seek(log_offset)
            output_digest.update(log.read(_MAX_HASHED_BYTES))
    return f"{checkpoint_digest.hexdigest()[:12]}.{output_digest.hexdigest()[:12]}"
