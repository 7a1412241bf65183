"""Which runs need to run again: for `resubmit`, and for the command line's run list."""

import os
from collections.abc import Iterable

import msgspec
import pandas as pd

from hpcnb.errors import Error
from hpcnb.experiment.definitions import define_runs
from hpcnb.experiment.frame import read_rows
from hpcnb.ledger.records import RunRecord
from hpcnb.ledger.state import LedgerState
from hpcnb.ledger.store import Ledger, open_ledger
from hpcnb.runs.completion import CompletionTest
from hpcnb.runs.dependencies import get_status_overrides
from hpcnb.runs.layout import has_checkpoint
from hpcnb.runs.states import (
    DONE,
    EXTINCT,
    FAILED,
    FAILURE_STATUSES,
    HELD,
    RESUBMITTABLE_STATUSES,
    STALE,
    RunState,
)
from hpcnb.service.missing_directories import find_missing_directories
from hpcnb.service.monitoring import update_ledger
from hpcnb.service.replies import ResubmitCandidates
from hpcnb.service.requests import FindResubmitCandidates
from hpcnb.service.run_table import build_definitions
from hpcnb.service.settings_resolution import SettingsResolver
from hpcnb.service.sources.project import Project
lazy from hpcnb.dist_qsub import discovery, evaluation


def find_unsuccessful_runs(ledger: Ledger, state: LedgerState) -> set[int]:
    """Return the runs that need to run again. `state` may be a preview of the ledger's."""
    overrides = get_status_overrides(state)
    statuses = RESUBMITTABLE_STATUSES | {HELD}  # or they would start with their old sources
    indexes = set(state.find_runs(*RESUBMITTABLE_STATUSES)).union(
        index for index, (status, _) in overrides.items() if status in statuses
    )
    return indexes | find_missing_directories(ledger)


def is_unfinished(record: RunRecord) -> bool:
    return record.state not in (DONE, STALE)


def can_resume(dest_dir: str, record: RunRecord) -> bool:
    """Return whether the directory is this attempt's, is unfinished, and has a checkpoint."""
    owns_directory = record.started is not None or record.segment > 1
    return owns_directory and is_unfinished(record) and has_checkpoint(f"{dest_dir}/{record.run}")


class CompletionResults(msgspec.Struct):
    records: list[RunRecord] = []  # of the runs whose status the test changes
    complete_runs: set[str] = set()  # these failed, but only after reaching their target
    passing_names: set[str] = set()  # at least one run of each passes the test


def apply_completion_test(
    ledger: Ledger, runs: Iterable[str], test: CompletionTest
) -> CompletionResults:
    """Evaluate the ledger's runs among `runs`. Nothing is committed."""
    state, results = ledger.state, CompletionResults()
    for index in map(state.run_indexes.get, runs) if test else ():
        if index is None or not (record := state.records[index]).started:
            continue
        # An expected file may be partly written, so only Avida's progress can clear a failed run.
        if record.state == DONE or (record.state in FAILURE_STATUSES and test.is_avida):
            run_directory = f"{ledger.dest_dir}/{record.run}"
            status, reason = test.evaluate_run(run_directory, state.specs[index])
            if status == DONE:
                results.passing_names.add(state.specs[index].name)
            if status == EXTINCT or (status == FAILED and record.state == DONE):
                run = RunState.from_record(record).override_outcome(status, reason)
                results.records.append(run.to_record())
            elif status == DONE and record.state != DONE:
                results.complete_runs.add(record.run)
    return results


def find_candidates(request: FindResubmitCandidates) -> ResubmitCandidates:
    dest_dir = request.dest_dir
    if not os.path.isdir(dest_dir):
        raise Error(f"{dest_dir} is not a directory")
    ledger = open_ledger(dest_dir)
    foreign_runs = discovery.find_foreign_runs(
        dest_dir,
        set(ledger.refresh_state().runs),
        request.runlist,
        request.replicate_count,
        request.include_unstarted_names,
    )
    test = request.test or evaluation.get_default_test(
        f"{dest_dir}/{run}" for run in foreign_runs.index
    )
    if not ledger.is_created() and foreign_runs.empty:
        raise Error(
            f"{dest_dir} holds no runs; call this in dest_dir, name it, or give -l RUN_LIST"
        )
    if ledger.is_created() and not test:
        is_unstarted = [not os.path.isdir(f"{dest_dir}/{run}") for run in foreign_runs.index]
        foreign_runs = foreign_runs.loc[is_unstarted]
    foreign_runs, extinct_runs = _select_foreign_runs(ledger, foreign_runs, test)
    ledger_runs = foreign_runs.iloc[:0]
    if ledger.is_created():
        ledger_runs = _select_ledger_runs(ledger, test)
        extinct_runs += [ledger.state.runs[index] for index in ledger.state.find_runs(EXTINCT)]
    if (expected := request.has_checkpoint) is not None:
        directories = (f"{dest_dir}/{run}" for run in foreign_runs.index)
        is_match = [discovery.has_any_checkpoint(path) == expected for path in directories]
        foreign_runs = foreign_runs.loc[is_match].assign(cpr=expected)
        if len(ledger_runs):
            ledger_runs = ledger_runs[ledger_runs["cpr"] == expected]
    return ResubmitCandidates(ledger_runs, foreign_runs, extinct_runs)


def _select_foreign_runs(
    ledger: Ledger, runs: pd.DataFrame, test: CompletionTest
) -> tuple[pd.DataFrame, list[str]]:
    """Return the runs that are incomplete, and the ids of those that are extinct."""
    batch, verdicts = define_runs(read_rows(runs), include_pickles=False), {}
    if batch.runs:
        resolver = SettingsResolver(Project(ledger), batch, {}, dry_run=True)
        resolved_run = resolver.resolve_run(batch.runs[0])
        allocation = resolved_run.group.settings.allocation
        verdicts = evaluation.evaluate_foreign_runs(ledger.dest_dir, batch.runs, test, allocation)
    statuses = {run: status for run, (status, _) in verdicts.items()}
    incomplete_runs = [run for run in statuses if statuses[run] in evaluation.INCOMPLETE_STATUSES]
    return runs.loc[incomplete_runs], [run for run in statuses if statuses[run] == EXTINCT]


def _select_ledger_runs(ledger: Ledger, test: CompletionTest) -> pd.DataFrame:
    update_ledger(ledger)
    results = CompletionResults()
    if test:
        with ledger.lock_for_update() as state:
            results = apply_completion_test(ledger, state.runs, test)
            ledger.commit_entry(results.records)
    with ledger.thread_lock:
        state = ledger.state
        indexes = [
            index
            for index in sorted(find_unsuccessful_runs(ledger, state))
            if state.runs[index] not in results.complete_runs
        ]
        resumes = [can_resume(ledger.dest_dir, state.records[index]) for index in indexes]
        frame = build_definitions(ledger).frame.iloc[indexes]
        return frame.assign(cpr=resumes, resubmit=state.entry_count)
