"""Checking, before a segment starts, that the run will receive what it was submitted with."""

import os

import msgspec

from hpcnb.engine.allocation import Allocation
from hpcnb.ledger.manifest import RunAssignment
from hpcnb.runs.script import read_attempt_number
from hpcnb.runs.states import RunState
from hpcnb.system.client_cache import refresh_path
lazy from hpcnb.engine.source_checks import MissingParentError
lazy from hpcnb.runs.snapshots import IncompleteSnapshotError, StoredSnapshot


class Preconditions(msgspec.Struct):
    failure_reason: str = ""
    parents_file: str = os.devnull
    snapshot: StoredSnapshot | None = None


def restart_if_directory_is_lost(dest_dir: str, run: RunState) -> RunState | None:
    """A later segment needs its own attempt's directory, not one that has replaced it."""
    run_directory, attempt = f"{dest_dir}/{run.turn.run}", run.attempt
    refresh_path(dest_dir, f"{run.turn.run}/")
    if not os.path.isdir(run_directory):
        return run.restart_without_directory()
    if not (attempt.origin or attempt.adopts_directory):
        if (number := read_attempt_number(run_directory)) not in (None, attempt.number):
            return run.queue_next_attempt(f"its directory was replaced by that of attempt {number}")
    return None


def check_preconditions(
    allocation: Allocation, assignment: RunAssignment, parents: tuple[str, ...]
) -> Preconditions:
    preconditions = Preconditions()
    try:
        allocation.get_run_environment(assignment.environment)
    except FileNotFoundError as error:
        return Preconditions(
            f"{allocation.host} cannot find {error.filename}, the environment that was stored "
            "at submit; resubmit, with XDG_STATE_HOME on a file system that it shares"
        )
    if assignment.group.snapshot and assignment.record.segment == 1:
        try:
            preconditions.snapshot = allocation.get_snapshot(assignment.group.snapshot)
        except IncompleteSnapshotError as error:
            return Preconditions(str(error))
    if assignment.group.settings.files.inputs:
        if path := allocation.source_checker.find_modified_input(assignment):
            event = "modified" if os.path.exists(path) else "deleted"
            return Preconditions(f"its input {path} has been {event} since it was submitted")
    if parents:
        try:
            preconditions.parents_file = allocation.source_checker.write_parents_file(parents)
        except MissingParentError as error:
            advice = "resubmit runs both again"
            return Preconditions(f"the directory of its parent {error} is missing; {advice}")
    return preconditions
