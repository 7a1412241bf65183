"""The handler of `submit`: plan the rows that are new or changed, and launch the plan."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from hpcnb.control.executor import StepReport
from hpcnb.ledger.store import open_ledger
from hpcnb.runs.states import NEW
from hpcnb.service.changes import ChangeFinder, ChangeReport
from hpcnb.service.plan_commit import launch_plan, replace_runs
from hpcnb.service.plan_summary import summarize_plan
from hpcnb.service.planning import PlanDraft
from hpcnb.service.related_runs import RelatedRuns
from hpcnb.service.replies import PlanSummary
from hpcnb.service.requests import Submit
from hpcnb.service.settings_resolution import ResolvedRun, SettingsResolver, find_enclosing_run
from hpcnb.service.sources.project import Project
lazy from hpcnb.service.resubmit_selection import can_resume, find_unsuccessful_runs


def submit_runs(request: Submit) -> PlanSummary:
    ledger, is_preview = open_ledger(request.dest_dir), request.mode == "preview"
    return plan_and_launch(
        request, lambda draft, report: summarize_plan(ledger, draft, report, is_preview)
    )


def plan_and_launch[T](
    request: Submit,
    build_reply: Callable[[PlanDraft, StepReport], T],
    compares_siblings: bool = True,
) -> T:
    """`compares_siblings` requires that the new seeds of a name match its submitted ones."""
    ledger, is_preview = open_ledger(request.dest_dir), request.mode == "preview"
    project = Project(ledger)
    resolver = SettingsResolver(project, request.batch, request.overrides, dry_run=is_preview)
    with ledger.thread_lock:
        state, base_group = ledger.refresh_state(), None
        if (parent := find_enclosing_run(ledger)) is not None:
            base_group = replace(state.get_group(state.specs[parent]), columns={})
        runs = [resolver.resolve_run(run, base_group, rescan=False) for run in request.batch.runs]
        draft = _draft_plan(project, runs, request, compares_siblings)
    if request.mode != "submit":
        return build_reply(draft, StepReport())

    def find_replanned_indexes() -> list[int]:
        nonlocal draft
        # Creating the ledger replaces its empty state with another empty one.
        is_same_state = draft.state is ledger.state or not ledger.state.entry_count
        if not (is_same_state and draft.is_current(ledger.state.entry_count)):
            draft = _draft_plan(project, runs, request, compares_siblings)
        return draft.find_replanned_indexes()

    ledger.create_directories()
    return replace_runs(
        ledger,
        find_replanned_indexes,
        "it was changed, and submitted again",
        lambda: build_reply(draft, launch_plan(ledger, draft)),
    )


def _draft_plan(
    project: Project, runs: list[ResolvedRun], request: Submit, compares_siblings: bool
) -> PlanDraft:
    ledger, state = project.ledger, project.ledger.state
    finder = ChangeFinder(project, state, request.overrides)
    is_nested = find_enclosing_run(ledger) is not None
    draft, report = PlanDraft(finder, request.batch), ChangeReport(finder, request.on_change)
    has_resubmit_setting = any(run.group.stored_settings.resubmit for run in runs)
    unsuccessful_indexes = find_unsuccessful_runs(ledger, state) if has_resubmit_setting else set()
    unchanged_runs = []
    for run in runs:
        definition, settings = run.definition, run.group.settings
        if (index := state.find_index(definition.run)) is None:
            run_directory = f"{ledger.dest_dir}/{definition.run}"
            draft.add_run(run, adopt=settings.planning.cpr and os.path.isdir(run_directory))
            continue
        if (record := state.records[index]).state == NEW:
            draft.add_run(run)
            continue
        inherited_group = run.group if is_nested and not run.snapshot else None
        if changes := finder.find_changes(index, definition, settings.files, inherited_group):
            report.add_changes(index, changes, definition, settings.files)
        if changes and request.on_change == "rerun":
            draft.add_run(run)
        elif (
            not changes
            and record.plan <= settings.planning.resubmit
            and (index in unsuccessful_indexes)
        ):
            resume = settings.planning.cpr and can_resume(ledger.dest_dir, record)
            draft.resubmit_run(run, resume)
        else:
            unchanged_runs.append((index, definition.after))
    if compares_siblings and not is_nested:
        RelatedRuns(draft).add_outdated_siblings(report, request.on_change == "rerun")
    draft.accepted_changes = report.build_records()
    draft.validate_plan(unchanged_runs)
    return draft
