"""The handler of `resubmit`: plan the runs that ended badly, and no others."""

import os
from collections.abc import Container
from typing import Any

from msgspec.structs import replace

from hpcnb.control.advance import run_step
from hpcnb.control.executor import StepReport
from hpcnb.errors import Error
from hpcnb.ledger.state import LedgerState
from hpcnb.ledger.store import open_ledger
from hpcnb.runs.completion import Verdict
from hpcnb.runs.dependencies import get_dependency_graph, get_status_overrides
from hpcnb.runs.states import DONE, EXTINCT, FAILED, HELD, RUNNING
from hpcnb.service.changes import ChangeFinder, ChangeReport
from hpcnb.service.frame_parents import FrameParents
from hpcnb.service.monitoring import update_ledger
from hpcnb.service.plan_commit import fence_inactive_runs, launch_plan
from hpcnb.service.plan_summary import summarize_plan
from hpcnb.service.planning import PlanDraft
from hpcnb.service.related_runs import RelatedRuns
from hpcnb.service.replies import PlanSummary
from hpcnb.service.requests import Resubmit
from hpcnb.service.resubmit_selection import (
    apply_completion_test,
    can_resume,
    find_unsuccessful_runs,
    is_unfinished,
)
from hpcnb.service.run_control import stop_runs
from hpcnb.service.run_table import build_run_table
from hpcnb.service.settings_resolution import ResolvedRun, SettingsResolver
from hpcnb.service.sources.project import CurrentSettings, Project
from hpcnb.service.staleness import add_stale_descendants
from hpcnb.service.stored_runs import define_stored_run
from hpcnb.system.files import compute_content_name
lazy from hpcnb.dist_qsub.evaluation import evaluate_foreign_runs
lazy from hpcnb.experiment.functions import pickle_for_job


def resubmit_runs(request: Resubmit) -> PlanSummary:
    ledger = open_ledger(request.dest_dir)
    report = update_ledger(ledger)
    planner = _ResubmitPlanner(request)
    with ledger.thread_lock:
        planner.evaluate_foreign_runs()
        run_ids = (definition.run for definition in request.batch.runs)
        test_results = apply_completion_test(ledger, run_ids, request.test)
        planner.exclude_runs(test_results.complete_runs)
        planner.passing_names = test_results.passing_names
        held_runs = planner.find_held_runs(report)
        # The first draft uses a preview, so that a refusal leaves even the verdicts unrecorded.
        state = (
            ledger.state.preview_records(test_results.records)
            if test_results.records
            else ledger.state
        )
        draft = planner.draft_plan(state, held_runs)
    if request.dry_run:
        return summarize_plan(ledger, draft, report, is_preview=True)
    if not (draft.runs or test_results.records):
        return summarize_plan(ledger, draft, update_ledger(ledger, may_submit=True))
    ledger.create_directories()
    if held_runs:
        held_indexes = [ledger.state.run_indexes[run] for run in held_runs]
        stop_runs(ledger, held_indexes, "resubmitted while held")
    with ledger.lock_for_update():
        run_step(ledger, may_submit=False)
        ledger.commit_entry(test_results.records)
        draft = planner.draft_plan(ledger.state)
        if planner.completion_pickle:
            ledger.store_private_file(planner.completion_pickle)
        if active_indexes := fence_inactive_runs(ledger, draft.find_replanned_indexes()):
            planner.exclude_runs({ledger.state.runs[index] for index in active_indexes})
            draft = planner.draft_plan(ledger.state)
        report = launch_plan(ledger, draft)
        return summarize_plan(ledger, draft, report, has_new_verdicts=bool(test_results.records))


class _ResubmitPlanner:
    def __init__(self, request: Resubmit) -> None:
        self._request, self._ledger = request, open_ledger(request.dest_dir)
        self._project, complete = Project(self._ledger), request.test.complete
        self.completion_pickle = pickle_for_job(complete, "`complete`") if complete else b""
        self._resolver, self._untested_resolver = (
            SettingsResolver(self._project, request.batch, overrides, request.dry_run)
            for overrides in (
                request.overrides | self._get_completion_settings(),
                request.overrides,
            )
        )
        self.passing_names: set[str] = set()
        self._definitions = request.batch.runs
        self._excluded_runs: set[str] = set()
        self._foreign_verdicts: dict[str, Verdict] = {}

    def _get_completion_settings(self) -> dict[str, Any]:
        """Return the request's test as settings, so that it applies to the attempts it starts."""
        test, data = self._request.test, self.completion_pickle
        settings = {
            "expect_file": test.expect_file,
            "expect_log": test.expect_log,
            "completion_function": data and compute_content_name(data),
        }
        settings = {key: value for key, value in settings.items() if value}
        if test.is_avida:
            return settings | {
                "expect_updates": test.updates,
                "expect_generations": test.generations,
            }
        return settings

    def exclude_runs(self, runs: set[str]) -> None:
        self._excluded_runs |= runs
        if runs:
            self._definitions = [run for run in self._definitions if run.run not in runs]

    def evaluate_foreign_runs(self) -> None:
        """Evaluate the rows that are not in the ledger, if another tool has run any of them."""
        ledger, run_indexes = self._ledger, self._ledger.state.run_indexes
        runs = [run for run in self._definitions if run.run not in run_indexes]
        if any(os.path.isdir(f"{ledger.dest_dir}/{run.run}") for run in runs):
            allocation = self._resolver.resolve_run(runs[0]).group.settings.allocation
            self._foreign_verdicts = evaluate_foreign_runs(
                ledger.dest_dir, runs, self._request.test, allocation
            )
        elif not ledger.is_created():
            raise Error(f"nothing has been run in {ledger.dest_dir}; use submit")

    def find_held_runs(self, report: StepReport) -> set[str]:
        """A scheduler would hold its runs again, unless their settings change."""
        state = self._ledger.state
        overrides = get_status_overrides(state).items()
        held_runs = [state.runs[index] for index, (status, _) in overrides if status == HELD]
        if self._request.overrides:
            table = build_run_table(self._ledger, report)
            held_runs = table.definitions.frame.index[table.columns["state"] == HELD.value].tolist()
        return set(held_runs).intersection(definition.run for definition in self._definitions)

    def draft_plan(self, state: LedgerState, held_runs: Container[str] = ()) -> PlanDraft:
        finder = ChangeFinder(self._project, state)
        draft = PlanDraft(finder, self._request.batch)
        report = ChangeReport(finder, self._request.on_change)
        selected_indexes = self._select_ledger_runs(finder, report)
        dependents = dict(get_dependency_graph(state).iter_descendants(selected_indexes))
        for definition in self._definitions:
            if (index := state.run_indexes.get(definition.run)) is not None:
                # A test of simulations says nothing of the report that runs again after them.
                is_tested = index not in dependents or definition.name in self.passing_names
                resolver = self._resolver if is_tested else self._untested_resolver
                if index in selected_indexes or definition.run in held_runs:
                    run = resolver.resolve_run(definition, state.get_group(state.specs[index]))
                    self._add_ledger_run(draft, report, index, run, resolver)
            elif verdict := self._foreign_verdicts.get(definition.run):
                run = self._resolver.resolve_run(definition)
                if verdict[0] in (DONE, EXTINCT):
                    draft.import_run(run, verdict)
                elif verdict[0] != RUNNING:
                    draft.add_run(
                        run, adopt=run.group.settings.planning.cpr and verdict[0] == FAILED
                    )
        related_runs = RelatedRuns(draft)
        for index in related_runs.iter_cancelled_dependents():
            if state.runs[index] not in self._excluded_runs:
                run = related_runs.resolve_run(index)
                self._add_ledger_run(draft, report, index, run, related_runs.resolver)
        draft.accepted_changes = report.build_records()
        draft.validate_plan()
        return draft

    def _select_ledger_runs(self, finder: ChangeFinder, report: ChangeReport) -> set[int]:
        """Return the unsuccessful and the stale rows, with their finished descendants."""
        request, state = self._request, finder.state
        unsuccessful_indexes = find_unsuccessful_runs(self._ledger, state)
        rows = {
            index: definition
            for definition in self._definitions
            if (index := state.find_index(definition.run)) is not None
        }
        reasons = dict.fromkeys(unsuccessful_indexes & rows.keys(), "")
        if request.compares_finished_runs:
            current_settings = CurrentSettings(self._project, request.batch, request.overrides)
            parents = FrameParents(state, [], list(rows), state.removed_indexes)
            for index, definition in rows.items():
                spec, record = state.specs[index], state.records[index]
                if record.state != DONE or index in reasons:
                    continue
                settings = current_settings.find_settings(state.get_group(spec), definition)
                changes = finder.find_definition_changes(spec, definition, allow_labels=True)
                changes += finder.find_term_changes(spec, definition) if definition.after else []
                changes += finder.find_file_changes(spec, record, settings, definition)
                if finder.drop_kept_changes(index, changes, definition, settings):
                    if request.on_change == "rerun":
                        reasons[index] = ""
                    else:
                        report.add_changes(index, changes, definition, settings)
                if definition.after and parents.find_missing_parent(index, definition.after):
                    reasons[index] = ""
        add_stale_descendants(state, reasons)
        return set(reasons)

    def _add_ledger_run(
        self,
        draft: PlanDraft,
        report: ChangeReport,
        index: int,
        run: ResolvedRun,
        resolver: SettingsResolver,
    ) -> None:
        state, dest_dir = draft.state, self._ledger.dest_dir
        spec, record, settings = state.specs[index], state.records[index], run.group.settings.files
        changes = draft.finder.find_changes(index, run.definition, settings)
        report.add_changes(index, changes, run.definition, settings, is_replanned=True)
        if changes and self._request.on_change == "rerun":
            draft.resubmit_run(run, resume=False)
            return
        if changes:
            definition = define_stored_run(state, spec)
            if run.definition.function and draft.finder.find_foreign_python(spec):
                # The stored pickle cannot run, and the user declares this function to be the same.
                definition = replace(
                    definition, command=run.definition.command, function=run.definition.function
                )
            run = replace(run, definition=definition)
        has_checkpoint = can_resume(dest_dir, record)
        # With cpr, the user states that the program keeps its own checkpoint in the directory.
        has_own_checkpoint = (
            run.group.settings.planning.cpr
            and record.started is not None
            and is_unfinished(record)
            and os.path.isdir(f"{dest_dir}/{record.run}")
        )
        resume = not self._request.fresh and (has_checkpoint or has_own_checkpoint)
        if changes or resume:  # its directory has the old files, and so must a later attempt
            sources = draft.finder.files.baseline.get_sources(spec)
            run = resolver.use_stored_files(run, state.get_group(spec), sources)
        draft.resubmit_run(run, resume, adopt=resume and not has_checkpoint)
