"""The handlers that take runs out of an experiment, or give their results to other runs."""

import os

from msgspec.structs import replace

from hpcnb.control.advance import run_step
from hpcnb.errors import Error
from hpcnb.ledger.records import RunRecord
from hpcnb.ledger.store import Ledger
from hpcnb.runs.dependencies import get_effective_status, get_status_overrides
from hpcnb.runs.script import read_claim_name
from hpcnb.runs.states import DONE, STALE, RunState
from hpcnb.service.changes import ChangeFinder
from hpcnb.service.directory_moves import commit_removals
from hpcnb.service.indirect_readers import find_indirect_readers
from hpcnb.service.monitoring import require_ledger
from hpcnb.service.plan_commit import launch_plan, replace_runs
from hpcnb.service.planning import PlanDraft, StoredResult
from hpcnb.service.replies import MaintenanceResult, RunTable
from hpcnb.service.requests import Rename
from hpcnb.service.run_control import find_indexes
from hpcnb.service.run_table import build_run_table
from hpcnb.service.settings_resolution import SettingsResolver
from hpcnb.service.sources.project import Project
from hpcnb.service.upgrade import upgrade_ledger


def remove_runs(dest_dir: str, runs: list[str] | None) -> MaintenanceResult:
    ledger = require_ledger(dest_dir)

    def commit_removal() -> MaintenanceResult:
        if indexes := set(find_indexes(ledger.state, runs)):
            upgrade_ledger(ledger)
            commit_removals(ledger, indexes, _invalidate_readers(ledger, indexes))
        return MaintenanceResult(build_run_table(ledger, run_step(ledger)), len(indexes))

    return replace_runs(
        ledger, lambda: find_indexes(ledger.state, runs), "it is being removed", commit_removal
    )


def _invalidate_readers(ledger: Ledger, removed_indexes: set[int]) -> list[RunRecord]:
    return [
        RunState.from_record(ledger.state.records[index])
        .override_outcome(STALE, f"{run}, which it may have read, was removed")
        .to_record()
        for index, run in find_indirect_readers(ledger, removed_indexes).items()
    ]


def rename_runs(request: Rename) -> RunTable:
    ledger = require_ledger(request.dest_dir)
    project = Project(ledger)
    resolver = SettingsResolver(project, request.batch, {}, dry_run=True)
    with ledger.lock_for_update() as state:
        run_step(ledger, may_submit=False)
        old_indexes = [_find_finished_run(ledger, run) for run in request.old_runs]
        draft, old_runs = (
            PlanDraft(ChangeFinder(project, ledger.state), request.batch),
            set(request.old_runs),
        )
        state = ledger.state
        for index, definition in zip(old_indexes, request.batch.runs, strict=True):
            spec, record = state.specs[index], state.records[index]
            if state.find_index(definition.run) is not None and definition.run not in old_runs:
                advice = "remove it first, with remove_runs"
                raise Error(f"{spec.run} cannot become {definition.run}, which exists; {advice}")
            run = resolver.resolve_run(definition, state.get_group(spec))
            if definition.run != spec.run:
                draft.removed_indexes.add(index)
            elif not (
                spec.after or draft.finder.find_changes(index, definition, run.group.settings.files)
            ):
                continue
            path = f"{ledger.dest_dir}/{spec.run}"
            origin = read_claim_name(path) or record.origin or record.claim_name
            versions = tuple(
                (
                    file,
                    version and project.reader.read_version(project.get_full_path(file), version),
                )
                for file, version in record.file_versions
            )
            record = replace(record, origin=origin, file_versions=versions)
            draft.adopt_result(run, StoredResult(spec, record, path))
        draft.validate_plan(frame_only=False)
        return build_run_table(ledger, launch_plan(ledger, draft))


def _find_finished_run(ledger: Ledger, run: str) -> int:
    state = ledger.state
    if (index := state.find_index(run)) is None:
        raise Error(f"{ledger.dest_dir} has no run {run!r}")
    if (status := get_effective_status(state, get_status_overrides(state), index)) != DONE:
        advice = "; rename children in the same call as their parents" if status == STALE else ""
        raise Error(f"only a run that is done can be renamed, but {run} is {status}{advice}")
    if not os.path.isdir(f"{ledger.dest_dir}/{run}"):
        raise Error(f"{run} cannot be renamed, as its directory is missing")
    return index
