"""The handler of `submit_search`: plan the trials that are new, with no parameters yet."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from hpcnb.control.executor import StepReport
from hpcnb.errors import ChangedError, Error
from hpcnb.experiment.values import format_run_id
from hpcnb.ledger.records import AnyRecord, RunSources
from hpcnb.ledger.search_records import SamplerSaved, Search, SearchDefined
from hpcnb.ledger.store import open_ledger
from hpcnb.runs.states import NEW, WAITING
from hpcnb.search.history import list_trial_indexes
from hpcnb.search.pickles import store_search_file
from hpcnb.service.changes import ChangeFinder, ChangeReport
from hpcnb.service.monitoring import update_ledger
from hpcnb.service.plan_commit import launch_plan
from hpcnb.service.plan_summary import summarize_plan
from hpcnb.service.planning import PlanDraft
from hpcnb.service.removal import remove_runs
from hpcnb.service.replies import PlanSummary
from hpcnb.service.requests import SubmitSearch
from hpcnb.service.settings_resolution import ResolvedRun, SettingsResolver
from hpcnb.service.sources.named_files import SourceFinder
from hpcnb.service.sources.project import Project
from hpcnb.service.trials import assign_stored_parameters

_MAX_LISTED_CHANGES = 6


def submit_search(request: SubmitSearch) -> PlanSummary:
    ledger = open_ledger(request.dest_dir)
    update_ledger(ledger)
    planner = _SearchPlanner(request)
    with ledger.thread_lock:
        ledger.refresh_state()
        obsolete_runs = planner.find_obsolete_runs()
        draft = planner.draft_plan(restarts=bool(obsolete_runs))
    if request.dry_run:
        return summarize_plan(ledger, draft, StepReport(), True)
    if obsolete_runs:  # after a crash here, the same call submits the new search
        remove_runs(request.dest_dir, obsolete_runs)
    ledger.create_directories()
    with ledger.lock_for_update():
        if planner.find_obsolete_runs():
            raise Error(f"another process changed the search {request.search.name}; try again")
        draft = planner.draft_plan()
        planner.add_search_records(draft)
        return summarize_plan(ledger, draft, launch_plan(ledger, draft))


class _SearchPlanner:
    def __init__(self, request: SubmitSearch) -> None:
        self._request, self._search = request, request.search
        self._ledger = open_ledger(request.dest_dir)
        self._project = Project(self._ledger)
        resolver = SettingsResolver(
            self._project, request.examples, request.overrides, request.dry_run
        )
        self._template = resolver.resolve_run(request.examples.runs[0])
        if request.pruner and self._template.group.settings.allocation.requires_file_staging:
            raise Error(
                "a pruner needs hpcnb and dest_dir on the nodes, but this pool has no shared file "
                "system; if it does have one, pass shared_files=True"
            )
        self._source_finder = SourceFinder(self._project)
        self._merged_sources: dict[tuple[int, ...], RunSources] = {}
        self._report = ChangeReport(ChangeFinder(self._project, self._ledger.state), "rerun")

    def find_obsolete_runs(self) -> list[str]:
        """Return the submitted trials if the search must start again, or raise `ChangedError`."""
        request, state, name = self._request, self._ledger.state, self._search.name
        indexes = list_trial_indexes(state, name)
        for spec in state.specs:
            if spec.name == name and spec.run not in state.trials:
                if state.find_index(spec.run) is not None:
                    raise Error(
                        f"{request.dest_dir} has the run {spec.run}, which is not a trial; give "
                        "the search another name"
                    )
        finder = ChangeFinder(self._project, state, request.overrides)
        self._report = ChangeReport(finder, "keep")
        changes = list(_describe_changes(state.searches[name], self._search)) if indexes else []
        can_keep, settings = not changes, self._template.group.settings.files
        for index in indexes if can_keep else ():
            spec = state.specs[index]
            definition = replace(self._template.definition, run=spec.run, seed=spec.seed)
            definition = assign_stored_parameters(state, definition)
            if run_changes := finder.find_changes(index, definition, settings):
                self._report.add_changes(index, run_changes, definition, settings)
                run_changes = finder.drop_kept_changes(index, run_changes, definition, settings)
                changes += (change.long_description for change in run_changes)
        if not changes or (can_keep and request.on_change == "keep"):
            return []
        if request.on_change == "rerun":
            return [state.runs[index] for index in indexes]
        lines = [f"the search {name} in {request.dest_dir} has changed:"]
        lines += (f"  {text}" for text in list(dict.fromkeys(changes))[:_MAX_LISTED_CHANGES])
        lines.append(
            'Nothing was submitted. Give it another name, or pass on_change="rerun" to start it '
            "again and keep its trials as backups"
            + ('; on_change="keep" continues with the old trials.' if can_keep else ".")
        )
        raise ChangedError("\n".join(lines))

    def _define_run(self, seed: int) -> ResolvedRun:
        """A trial depends on the files that any of its possible parameters names."""
        run_id, group = format_run_id(self._search.name, seed), self._template.group
        definitions = [replace(run, run=run_id, seed=seed) for run in self._request.examples.runs]
        all_sources = [self._source_finder.find_sources(run, group) for run in definitions]
        if (key := tuple(map(id, all_sources))) not in self._merged_sources:
            self._merged_sources[key] = _merge_sources(all_sources)
        return replace(self._template, definition=definitions[0], sources=self._merged_sources[key])

    def draft_plan(self, restarts: bool = False) -> PlanDraft:
        """The trials have the first example's parameters, with which the command is checked."""
        request, state = self._request, self._ledger.state
        runs = list(map(self._define_run, range(request.trial_count)))
        batch = replace(request.examples, runs=[run.definition for run in runs])
        draft = PlanDraft(ChangeFinder(self._project, state, request.overrides), batch)
        unchanged_runs = []
        for run in runs:
            index = state.find_index(run.definition.run)
            if restarts or index is None or state.records[index].state == NEW:
                draft.add_run(run)
            elif self._needs_new_settings(index):
                draft.resubmit_run(run, resume=False)
            else:
                unchanged_runs.append((index, run.definition.after))
        draft.accepted_changes = self._report.build_records()
        draft.validate_plan(unchanged_runs)
        return draft

    def _needs_new_settings(self, index: int) -> bool:
        """No engine can claim a trial that has not been sampled, so it needs no fencing."""
        state = self._ledger.state
        return (
            state.get_group(state.specs[index]).stored_settings
            != self._template.group.stored_settings
            and state.trials[state.runs[index]].parameters is None
            and state.records[index].state == WAITING
            and index not in state.cancel_reasons
        )

    def add_search_records(self, draft: PlanDraft) -> None:
        request, ledger, state = self._request, self._ledger, self._ledger.state
        search, name = self._search, self._search.name
        empty_parameters = dict.fromkeys(dimension.name for dimension in search.dimensions)
        for position, run in enumerate(draft.runs):
            parameters = run.definition.parameters | empty_parameters
            definition = replace(run.definition, parameters=parameters, as_typed="")
            draft.runs[position] = replace(run, definition=definition)
        stored = state.searches[name] if list_trial_indexes(state, name) else None

        def is_stored(file_name: str) -> bool:
            return bool(file_name) and os.path.exists(ledger.get_path("private", file_name))

        if (
            stored
            and stored.pruner_digest == search.pruner_digest
            and is_stored(stored.pruner_file)
        ):
            search = replace(search, pruner_file=stored.pruner_file)
        elif request.pruner:
            search = replace(search, pruner_file=store_search_file(ledger, request.pruner))
        records: list[AnyRecord] = []
        new_runs = [run.definition.run for run in draft.runs]
        new_runs = [run for run in new_runs if run not in state.trials]
        if new_runs or search != stored:
            records.append(SearchDefined(search, new_runs))
        if not stored:
            records.append(SamplerSaved(name, store_search_file(ledger, request.sampler)))
        elif stored.sampler_digest != search.sampler_digest or not is_stored(
            state.sampler_files[name]
        ):
            records.append(SamplerSaved(name, store_search_file(ledger, request.reseeded_sampler)))
        draft.additional_records = records


def _merge_sources(all_sources: list[RunSources]) -> RunSources:
    first = all_sources[0]
    if all(sources is first for sources in all_sources):
        return first
    merged_tuples = {
        field: tuple(dict.fromkeys([*getattr(sources, field) for sources in all_sources]))
        for field in ("possible_outputs", "globs", "config_patterns")
    }
    return replace(first, files={**sources.files for sources in all_sources}, **merged_tuples)


def _describe_changes(old: Search, new: Search) -> Iterator[str]:
    """Yield the differences that make the old trials' values incomparable with new ones."""
    for field in ("metric", "direction"):
        if (old_value := getattr(old, field)) != (new_value := getattr(new, field)):
            yield f"{field} was {old_value or None!r}, and is {new_value or None!r}"
    old_dimensions, new_dimensions = (
        {dimension.name: dimension for dimension in search.dimensions} for search in (old, new)
    )
    for name in old_dimensions | new_dimensions:
        if name not in new_dimensions:
            yield f"search_space no longer has {name}"
        elif name not in old_dimensions:
            yield f"search_space has the new parameter {name}"
        elif old_dimensions[name] != new_dimensions[name]:
            yield f"search_space has another range or other choices for {name}"
