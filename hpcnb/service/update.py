"""The handler of `update_runs` and `force_rerun`."""

import statistics
from collections.abc import Mapping
from typing import Any

from hpcnb.control.executor import StepReport
from hpcnb.experiment.definitions import FUNCTION_PREFIX, RunDefinition
from hpcnb.ledger.records import SettingsGroup
from hpcnb.ledger.state import LedgerState
from hpcnb.ledger.store import open_ledger
from hpcnb.runs.states import DONE, STALE
from hpcnb.service.changes import ChangeFinder
from hpcnb.service.monitoring import update_ledger
from hpcnb.service.plan_commit import launch_plan, replace_runs
from hpcnb.service.plan_summary import summarize_plan
from hpcnb.service.planning import PlanDraft
from hpcnb.service.related_runs import RelatedRuns
from hpcnb.service.replies import PlanSummary, UpdatePlan
from hpcnb.service.requests import Update
from hpcnb.service.settings_resolution import ResolvedRun, SettingsResolver
from hpcnb.service.sources.project import Project
from hpcnb.service.update_decisions import Action, Decision, UpdateDecider


def update_runs(request: Update) -> UpdatePlan:
    ledger = open_ledger(request.dest_dir)
    report = StepReport() if request.dry_run else update_ledger(ledger)
    planner = _UpdatePlanner(Project(ledger), request)
    with ledger.thread_lock:
        ledger.refresh_state()
        planner.draft_plan()
        if request.dry_run:
            return planner.build_reply(summarize_plan(ledger, planner.draft, report))
    if not planner.draft.runs:
        planner.draft.finder.save_caches()
        report = update_ledger(ledger, may_submit=True)
        return planner.build_reply(summarize_plan(ledger, planner.draft, report))
    ledger.create_directories()
    return replace_runs(
        ledger,
        planner.draft_plan,
        "it is being run again",
        lambda: planner.build_reply(
            summarize_plan(ledger, planner.draft, launch_plan(ledger, planner.draft))
        ),
    )


class _UpdatePlanner:
    draft: PlanDraft

    def __init__(self, project: Project, request: Update) -> None:
        self._project, self._request = project, request
        self._resolver = SettingsResolver(
            project, request.batch, request.overrides, request.dry_run
        )
        self._defaults: dict[tuple[int, bool], Mapping[str, Any]] = {}
        self._decisions: list[Decision] = []
        self._core_hours: list[float | None] = []

    def draft_plan(self) -> list[int]:
        """Draft the plan for the ledger's current state, and return the runs that it replaces."""
        request, state = self._request, self._project.ledger.state
        finder = ChangeFinder(self._project, state, request.overrides)
        self.draft = draft = PlanDraft(finder, request.batch)
        if request.force:
            self._decisions = [Decision(Action.RERUN, "forced")] * len(request.batch.runs)
        else:
            self._decisions = UpdateDecider(finder, request).decide_actions()
        if all(decision.action is Action.NONE for decision in self._decisions):
            self._core_hours = [0] * len(self._decisions)
            return []
        self._index_runs(state)
        for definition, decision in zip(request.batch.runs, self._decisions, strict=True):
            if decision.action is not Action.NONE:
                self._add_run(definition, decision)
        related_runs = RelatedRuns(draft)
        for index in related_runs.iter_cancelled_dependents():
            draft.resubmit_run(related_runs.resolve_run(index), resume=False)
        draft.validate_plan(frame_only=not request.force)
        self._core_hours = _estimate_core_hours(state, request.batch.runs, self._decisions)
        return draft.find_replanned_indexes()

    def _index_runs(self, state: LedgerState) -> None:
        """Find the runs from which new ones inherit settings."""
        specs = sorted(state.specs, key=lambda spec: spec.plan)
        self._group_by_name = {spec.name: state.get_group(spec) for spec in specs}
        self._group_by_command = {
            state.get_program(spec).command: state.get_group(spec) for spec in specs
        }
        self._last_group = state.get_group(specs[-1]) if specs else None

    def _find_defaults(self, group: SettingsGroup, has_same_command: bool) -> Mapping[str, Any]:
        """Return the settings that earlier runs got from keywords, for a new run."""
        if (key := (id(group), has_same_command)) not in self._defaults:
            defaults = dict(group.keywords) if has_same_command else {}
            defaults["backend"] = group.stored_settings.backend
            defaults["config_dir"] = self._project.find_current_settings(group, {}).config_dir
            self._defaults[key] = {
                name: value
                for name, value in defaults.items()
                if value is not None and name not in group.columns
            }
        return self._defaults[key]

    def _resolve_run(self, definition: RunDefinition) -> ResolvedRun:
        state = self.draft.state
        if (index := state.run_indexes.get(definition.run)) is not None:
            return self._resolver.resolve_run(definition, state.get_group(state.specs[index]))
        if group := self._group_by_name.get(definition.name):
            return self._resolver.resolve_run(definition, group)
        if group := self._group_by_command.get(definition.command, self._last_group):
            defaults = self._find_defaults(group, definition.command in self._group_by_command)
            return self._resolver.resolve_run(definition, defaults=defaults)
        return self._resolver.resolve_run(definition)

    def _add_run(self, definition: RunDefinition, decision: Decision) -> None:
        draft, run = self.draft, self._resolve_run(definition)
        if result := decision.result:
            group = draft.state.get_group(result.spec)
            sources = draft.finder.files.baseline.get_sources(result.spec)
            run = self._resolver.use_stored_files(run, group, sources)
            draft.adopt_result(run, result)
        else:
            draft.add_run(run)
        draft.carry_dependencies(definition, only_explicit=not self._request.force)

    def build_reply(self, summary: PlanSummary) -> UpdatePlan:
        state, frame_runs = self.draft.state, {run.run for run in self._request.batch.runs}
        return UpdatePlan(
            summary,
            [decision.action.value for decision in self._decisions],
            [decision.reason for decision in self._decisions],
            self._core_hours,
            [
                run
                for run in state.runs
                if run not in frame_runs and state.find_index(run) is not None
            ],
        )


def _estimate_core_hours(
    state: LedgerState, definitions: list[RunDefinition], decisions: list[Decision]
) -> list[float | None]:
    """Use a run's own finished attempt, or else the mean of its name, or else of its command."""
    samples: dict[tuple[str, str], list[float]] = {}
    for index in state.find_runs(DONE, STALE):
        spec, allocation = state.specs[index], state.get_settings(index).allocation
        hours = state.records[index].seconds / 3600 * allocation.ppn * allocation.nodes
        for key in _list_sample_keys(spec.run, spec.name, state.get_program(spec).command):
            samples.setdefault(key, []).append(hours)
    means = {key: statistics.fmean(values) for key, values in samples.items()}
    estimates: list[float | None] = []
    for run, decision in zip(definitions, decisions, strict=True):
        keys = _list_sample_keys(run.run, run.name, run.command)
        estimate = next((means[key] for key in keys if key in means), None)
        estimates.append(estimate if decision.action in (Action.SUBMIT, Action.RERUN) else 0)
    return estimates


def _list_sample_keys(run: str, name: str, command: str) -> list[tuple[str, str]]:
    # A function's text ends with its digest, which an edit changes.
    program = command.rpartition(" ")[0] if command.startswith(FUNCTION_PREFIX) else command
    return [("run", run), ("name", name), ("program", program)]
