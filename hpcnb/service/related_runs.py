"""Submitted runs that a request affects, although they are not among its rows."""

import functools
from collections.abc import Iterator

from msgspec.structs import replace

from hpcnb.experiment.definitions import DefinitionBatch, RunDefinition
from hpcnb.runs.dependencies import (
    get_dependency_graph,
    get_dependent_nodes,
    get_effective_status,
    get_status_overrides,
    get_term_resolver,
)
from hpcnb.runs.states import CANCELLED, DONE, QUEUED, RUNNING, WAITING
from hpcnb.service.changes import ChangeReport
from hpcnb.service.planning import PlanDraft
from hpcnb.service.settings_resolution import ResolvedRun, SettingsResolver
from hpcnb.service.stored_runs import define_stored_run


class RelatedRuns:
    """They keep their stored settings: a request's keywords apply only to its own rows."""

    def __init__(self, draft: PlanDraft) -> None:
        self._draft, self._state, self._finder = draft, draft.state, draft.finder

    @functools.cached_property
    def resolver(self) -> SettingsResolver:
        batch = DefinitionBatch(column_settings=[{}])
        return SettingsResolver(self._finder.project, batch, {}, dry_run=True)

    def resolve_run(self, index: int, definition: RunDefinition | None = None) -> ResolvedRun:
        spec = self._state.specs[index]
        definition = definition or define_stored_run(self._state, spec)
        return self.resolver.resolve_run(definition, self._state.get_group(spec))

    def iter_cancelled_dependents(self) -> Iterator[int]:
        """Yield the runs that are cancelled only because runs which are now planned were."""
        state = self._state
        if not state.cascaded_cancels:
            return
        graph, overrides = get_dependency_graph(state), get_status_overrides(state)
        planned = set(self._draft.find_replanned_indexes())
        revived, cancelled_barriers = set(planned), set[int]()

        def stays_cancelled(node: int) -> bool:
            if node >= len(state.runs):
                return node in cancelled_barriers
            return node not in revived and get_effective_status(state, overrides, node) == CANCELLED

        for node in get_dependent_nodes(state):
            parents = graph.get_parents(node)
            if any(map(stays_cancelled, parents)):
                cancelled_barriers.add(node)
            elif node not in planned and not revived.isdisjoint(parents):
                if node >= len(state.runs):
                    revived.add(node)
                elif node in state.cascaded_cancels and stays_cancelled(node):
                    revived.add(node)
                    yield node

    def add_outdated_siblings(self, report: ChangeReport, rerun: bool) -> None:
        """Report, or plan again, the outdated runs of each name to which the draft adds seeds."""
        state, frame_runs = self._state, {run.run for run in self._draft.batch.runs}
        new_runs: dict[str, list[RunDefinition]] = {}
        for run in self._draft.runs if state.runs else ():
            if state.find_index(run.definition.run) is None:
                new_runs.setdefault(run.definition.name, []).append(run.definition)
        find_settings = functools.cache(
            lambda plan, group_index: self._finder.project.find_current_settings(
                state.plans[plan].groups[group_index], {}
            )
        )
        for name, definitions in new_runs.items():
            indexes = [
                index
                for index in get_term_resolver(state).indexes_by_name.get(name, ())
                if state.records[index].state in (DONE, WAITING, QUEUED, RUNNING)
            ]
            siblings = [index for index in indexes if state.runs[index] not in frame_runs]
            # A name whose seeds have different commands by design has no one command to compare.
            has_one_command = siblings == indexes and (
                len({state.get_program(state.specs[index]).command for index in siblings})
                == len({definition.command for definition in definitions})
                == 1
            )
            for index in siblings:
                spec, record = state.specs[index], state.records[index]
                definition = define_stored_run(state, spec)
                if has_one_command and spec.parameters == definitions[0].parameters:
                    new = definitions[0]
                    definition = replace(definition, command=new.command, function=new.function)
                settings = find_settings(spec.plan, spec.group_index)
                changes = self._finder.find_command_changes(spec, definition)
                changes += self._finder.find_file_changes(spec, record, settings, definition)
                report.add_changes(index, changes, definition, settings)
                if changes and rerun:
                    self._draft.resubmit_run(self.resolve_run(index, definition), resume=False)
