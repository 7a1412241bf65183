"""What `update_runs` does with each row: nothing, a new attempt, or a restored one."""

import enum
import functools
import os
from typing import NamedTuple

from msgspec.structs import replace

from hpcnb.experiment.definitions import RunDefinition
from hpcnb.experiment.settings import FileSettings
from hpcnb.ledger.records import RunRecord, RunSpec
from hpcnb.results.history import RunHistory, read_histories
from hpcnb.runs.backups import list_backups
from hpcnb.runs.dependencies import get_dependencies, get_effective_status, get_status_overrides
from hpcnb.runs.parents import compute_parents_digest, expand_barriers
from hpcnb.runs.script import read_claim_name
from hpcnb.runs.states import ACTIVE_STATUSES, DONE, LOST, NEW, RESUBMITTABLE_STATUSES, STALE
from hpcnb.service.changes import ChangeFinder
from hpcnb.service.frame_parents import FrameParents
from hpcnb.service.missing_directories import find_missing_directories
from hpcnb.service.planning import StoredResult
from hpcnb.service.requests import Update
from hpcnb.service.sources.project import CurrentSettings
lazy from hpcnb.service.indirect_readers import ReadDetector


class Action(enum.StrEnum):
    NONE = "none"
    SUBMIT = "submit"
    RERUN = "rerun"
    RESTORE = "restore"


class Decision(NamedTuple):
    action: Action
    reason: str = ""
    result: StoredResult | None = None  # the one that is restored


class _Ancestry(NamedTuple):
    """What happens to some nodes, for a child of them all. Each field is one example's id."""

    computed_run: str = ""
    restored_run: str = ""
    unsuccessful_run: str = ""  # it is not done, and nothing here changes that
    active_run: str = ""


class UpdateDecider:
    """Decides in topological order, since a parent's action determines its children's."""

    def __init__(self, finder: ChangeFinder, request: Update) -> None:
        self._finder, self._state = finder, (state := finder.state)
        self._dest_dir = request.dest_dir
        self._current_settings = CurrentSettings(finder.project, request.batch, request.overrides)
        new_runs = [run for run in request.batch.runs if run.run not in state.run_indexes]
        indexes = state.run_indexes | {
            run.run: index for index, run in enumerate(new_runs, len(state.runs))
        }
        self._definitions = {indexes[run.run]: run for run in request.batch.runs}
        self._removed_indexes = state.removed_indexes - self._definitions.keys()
        self._parents = FrameParents(
            state,
            [(run.name, run.seed) for run in new_runs],
            list(self._definitions),
            self._removed_indexes,
        )
        self._runs = self._parents.resolver.runs
        self._build_graph()
        self._missing_indexes = find_missing_directories(finder.project.ledger)
        self._overrides = get_status_overrides(state)
        self._decisions: dict[int, Decision] = {}
        self._read_detectors: dict[int, ReadDetector] = {}
        self._parent_digests: dict[tuple[int, ...], str] = {}

    def _build_graph(self) -> None:
        """Build the graph that the frame requires. Other runs keep their dependencies."""
        state = self._state
        dependencies = [
            entry for entry in get_dependencies(state) if entry[0] not in self._definitions
        ]
        for index, definition in self._definitions.items():
            dependencies += self._parents.list_dependencies(index, definition.after, True)
            for addition in state.added_dependencies.get(index, ()):
                if not (addition.is_from_frame or index in state.removed_indexes):
                    dependencies.append((index, addition.terms, addition.run_count))
        self._graph = self._parents.resolver.build_graph(dependencies)

    def decide_actions(self) -> list[Decision]:
        """Return a decision for each row of the request."""
        reasons = {
            index: reason
            for index, definition in self._definitions.items()
            if (reason := self._find_own_reason(index, definition))
        }
        nodes = dict.fromkeys(self._graph.sort_topologically()) | dict.fromkeys(self._definitions)
        while True:
            self._decisions, self._parent_digests, ancestries = {}, {}, dict[int, _Ancestry]()
            for node in nodes:
                parents = [ancestries[parent] for parent in self._graph.get_parents(node)]
                fields = zip(*parents, strict=True)
                ancestry = _Ancestry(*(next(filter(None, values), "") for values in fields))
                if node in self._definitions:
                    self._decisions[node] = self._decide_run(node, reasons.get(node, ""), ancestry)
                ancestries[node] = ancestry if node >= len(self._runs) else self._describe_run(node)
            if not (needed_parents := self._find_needed_parents(reasons)):
                return [self._decisions[index] for index in self._definitions]
            reasons |= needed_parents

    def _get_status(self, index: int) -> str:
        if index >= len(self._state.runs) or index in self._state.removed_indexes:
            return NEW
        return get_effective_status(self._state, self._overrides, index)

    def _find_settings(self, spec: RunSpec, definition: RunDefinition) -> FileSettings:
        return self._current_settings.find_settings(self._state.get_group(spec), definition)

    def _find_own_reason(self, index: int, definition: RunDefinition) -> str:
        """Return why a row must run, whatever happens to its parents, or ""."""
        state, finder = self._state, self._finder
        if self._get_status(index) == NEW:
            return "new"
        settings = self._find_settings(state.specs[index], definition)
        changes = finder.find_changes(index, definition, settings)
        if changes := finder.drop_kept_changes(index, changes, definition, settings):
            others = f", and {len(changes) - 1:,} more" if len(changes) > 1 else ""
            return changes[0].description + others
        if definition.after:
            added, dropped = self._parents.compare_parents(index, definition.after, True)
            if added:
                return f"new parent {self._runs[next(iter(added.values()))[0]]}"
            if dropped:
                return f"parent {self._runs[dropped[0]]} is not in the frame"
        for addition in state.added_dependencies.get(index, ()):
            if addition.is_from_frame and state.specs[index].parents_index < 0:
                if terms := set(addition.terms.split()) - set(definition.after.split()):
                    return f"it is no longer after {min(terms)}"
        return ""

    def _decide_run(self, index: int, reason: str, parents: _Ancestry) -> Decision:
        status = self._get_status(index)
        if not reason and parents.computed_run:
            reason = f"parent {parents.computed_run} reruns"
        elif not reason and parents.restored_run:
            reason = f"parent {parents.restored_run} is restored"
        elif not reason and status == STALE and not parents.unsuccessful_run:
            reason = self._overrides.get(index, ("", self._state.records[index].reason))[1]
        if not reason:
            status = LOST if index in self._missing_indexes else status
            if status == STALE:
                return Decision(Action.NONE, f"stale until {parents.unsuccessful_run} is done")
            is_unsuccessful = status in RESUBMITTABLE_STATUSES
            return Decision(Action.NONE, f"{status}, and unchanged" if is_unsuccessful else "")
        if not (parents.computed_run or parents.unsuccessful_run or parents.active_run):
            if result := self._find_matching_result(index):
                reason = f"{reason}; attempt {result.record.attempt} has these sources"
                return Decision(Action.RESTORE, reason, result)
        return Decision(Action.SUBMIT if status == NEW else Action.RERUN, reason)

    def _describe_run(self, index: int) -> _Ancestry:
        run, decision = self._runs[index], self._decisions.get(index)
        if decision and decision.action is Action.RESTORE:
            return _Ancestry(restored_run=run)
        if decision and decision.action is not Action.NONE:
            return _Ancestry(computed_run=run)
        if index in self._removed_indexes or (status := self._get_status(index)) == DONE:
            return _Ancestry()
        if status in ACTIVE_STATUSES:
            return _Ancestry(active_run=run)
        return _Ancestry(unsuccessful_run=run)

    def _find_needed_parents(self, reasons: dict[int, str]) -> dict[int, str]:
        """Return the rows with no directory that a run which is about to start would read."""
        candidates = (self._missing_indexes & self._definitions.keys()) - reasons.keys()
        computed_actions = Action.SUBMIT, Action.RERUN
        nodes = [
            index
            for index, decision in (self._decisions.items() if candidates else ())
            if decision.action in computed_actions
        ]
        visited, needed_parents = set(nodes), {}
        for node in nodes:
            for parent in set(self._graph.get_parents(node)) - visited:
                visited.add(parent)
                if parent in candidates:
                    needed_parents[parent] = "its directory is missing, and a child needs it"
                if parent in candidates or parent >= len(self._runs):
                    nodes.append(parent)
        return needed_parents

    @functools.cached_property
    def _backup_paths(self) -> dict[str, list[str]]:
        return list_backups(self._dest_dir)

    @functools.cached_property
    def _histories(self) -> dict[str, RunHistory]:
        rows = self._definitions.items()
        return read_histories(
            self._dest_dir, [run.run for i, run in rows if i < len(self._state.runs)]
        )

    def _compute_parents_digest(self, index: int) -> str:
        if (nodes := tuple(self._graph.get_parents(index))) not in self._parent_digests:
            records = []
            for parent in expand_barriers(self._graph, nodes, len(self._runs)):
                if parent not in self._removed_indexes:
                    result = parent in self._decisions and self._decisions[parent].result
                    records.append(result.record if result else self._state.records[parent])
            self._parent_digests[nodes] = compute_parents_digest(records)
        return self._parent_digests[nodes]

    def _has_read_removed_run(self, spec: RunSpec, record: RunRecord, history: RunHistory) -> bool:
        if not (spec.after and self._removed_indexes):
            return False
        if (basis_entry := record.basis_entry) not in self._read_detectors:
            records = self._state.records
            indexes = {i for i in self._removed_indexes if records[i].basis_entry > basis_entry}
            self._read_detectors[basis_entry] = ReadDetector(self._finder.project.ledger, indexes)
        return bool(self._read_detectors[basis_entry].find_read_run(spec, history))

    def _find_matching_result(self, index: int) -> StoredResult | None:
        """Return the newest finished attempt with the row's sources and its parents' results."""
        if index >= len(self._state.runs):
            return None
        definition, finder = self._definitions[index], self._finder
        paths = self._backup_paths.get(definition.run, [])
        # Its own directory can match if its parents are restored, or a later attempt never started.
        if self._graph.get_parents(index) or self._state.records[index].state != DONE:
            paths = [*paths, f"{self._dest_dir}/{definition.run}"]
        for path in filter(os.path.isdir, reversed(paths)):
            history, claim_name = self._histories[definition.run], read_claim_name(path)
            if (record := history.outcomes.get(claim_name)) and record.state == DONE:
                spec = history.specs[record.plan]
                settings = self._find_settings(spec, definition)
                if not (
                    record.parents_digest != self._compute_parents_digest(index)
                    or finder.find_definition_changes(spec, definition)
                    or finder.find_file_changes(spec, record, settings, definition)
                    or self._has_read_removed_run(spec, record, history)
                ):
                    return StoredResult(spec, replace(record, origin=claim_name), path)
        return None
