"""Choosing and validating the content of a plan. Nothing here changes the ledger."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from hpcnb.errors import Error
from hpcnb.experiment.definitions import FUNCTION_PREFIX, DefinitionBatch, RunDefinition
from hpcnb.experiment.literals import RunValues
from hpcnb.experiment.values import check_run_count
from hpcnb.ledger.records import (
    NO_SOURCES,
    AnyRecord,
    ChangesAccepted,
    DependencyAdded,
    RunRecord,
    RunSpec,
)
from hpcnb.runs.completion import Verdict
from hpcnb.runs.dependencies import get_dependencies
from hpcnb.runs.states import RunState, Turn, create_adopted_state, create_imported_state
from hpcnb.service.changes import ChangeFinder
from hpcnb.service.frame_parents import FrameParents
from hpcnb.service.parameter_changes import inherit_number_types
from hpcnb.service.rounding_errors import check_rounding_errors
from hpcnb.service.settings_resolution import ResolvedRun
from hpcnb.service.sources.named_files import SourceFinder
from hpcnb.service.syntax_check import build_checked_scripts
from hpcnb.service.variable_check import VariableChecker

# Returns a run's first state in the plan of a number, given its latest state.
type InitialState = Callable[[RunState, int], RunState]


class StoredResult(NamedTuple):
    """A finished attempt, and the directory that holds its files."""

    spec: RunSpec
    record: RunRecord
    path: str


class DirectoryMove(NamedTuple):
    """A finished attempt's directory that becomes a planned run's."""

    run: str
    source_path: str


class PlanDraft:
    """The runs that one request is going to start, given the state of `finder`."""

    def __init__(self, finder: ChangeFinder, batch: DefinitionBatch) -> None:
        self.finder, self.state, self.batch = finder, finder.state, batch
        self.run_count = len(self.state.runs)
        self.runs: list[ResolvedRun] = []
        self.parent_lists: dict[str, tuple[int, ...]] = {}  # where `after` does not give them
        self.all_runs: list[str] = self.state.runs  # what those lists' indexes refer to
        self.carried_dependencies: list[DependencyAdded] = []
        self.added_terms: dict[int, str] = {}  # for runs that are not planned again
        self.finished_runs: set[str] = set()  # recorded as they were found, and not executed
        self.removed_indexes: set[int] = set()  # these become backups before the plan is stored
        self.directory_moves: list[DirectoryMove] = []  # which follow those removals
        self.accepted_changes: list[ChangesAccepted] = []
        self.additional_records: list[AnyRecord] = []  # they follow the plan, in its entry
        self.scripts: dict[str, str] = {}
        self._entry_count = self.state.entry_count
        self._initial_states: dict[str, InitialState] = {}
        self._adopted_specs: dict[str, RunSpec] = {}
        self._source_finder = SourceFinder(finder.project)
        self._last_new_run: ResolvedRun | None = None

    def find_replanned_indexes(self) -> list[int]:
        if not self.state.runs:
            return []
        indexes = map(self.state.run_indexes.get, (run.definition.run for run in self.runs))
        return [index for index in indexes if index is not None]

    def is_current(self, entry_count: int) -> bool:
        """Return whether it would be the same now. Engines' records affect only existing runs."""
        return self._entry_count == entry_count and not self.find_replanned_indexes()

    def _append_run(self, run: ResolvedRun, previous_index: int | None) -> None:
        if run.definition.inferred_names and previous_index is not None:
            definition = inherit_number_types(run.definition, self.state.specs[previous_index])
            run = replace(run, definition=definition)
        if run.sources is None and previous_index is None and self._repeats_last_call(run):
            run = ResolvedRun(run.definition, run.group, run.snapshot, self.runs[-1].sources)
        elif run.sources is None:
            baseline, previous = self.finder.files.baseline, NO_SOURCES
            if previous_index is not None:
                previous = baseline.get_sources(self.state.specs[previous_index])
            sources = self._source_finder.find_sources(run.definition, run.group, previous)
            run = replace(run, sources=sources)
            self._last_new_run = run if previous_index is None else None
        else:
            self._last_new_run = None
        self.runs.append(run)

    def _repeats_last_call(self, run: ResolvedRun) -> bool:
        """A function's sources do not depend on the seed."""
        last, definition = self._last_new_run, run.definition
        return bool(
            last
            and definition.function
            and definition.function is last.definition.function
            and definition.parameters is last.definition.parameters
            and run.group is last.group
        )

    def add_run(self, run: ResolvedRun, resume: bool = False, adopt: bool = False) -> None:
        """Plan a run: from the start, from its checkpoint, or in a directory that it `adopt`s."""
        run_id = run.definition.run
        if (index := self.state.run_indexes.get(run_id)) is not None:
            self._check_config_dir(run)
            self._initial_states[run_id] = lambda state, number: state.replan_run(
                number, resume
            ).update_attempt(adopts_directory=adopt)
        elif adopt:
            self._initial_states[run_id] = lambda _, number: create_adopted_state(run_id, number)
        self._append_run(run, index)

    def _check_config_dir(self, run: ResolvedRun) -> None:
        """A run that is to get the current files must not get an old snapshot instead."""
        if run.sources is None and run.snapshot is None and run.group.snapshot:
            project, config_dir = self.finder.project, run.group.settings.files.config_dir or ""
            stored_group = self.state.get_group(
                self.state.specs[self.state.run_indexes[run.definition.run]]
            )
            if not (project.reader.is_directory(config_dir) or project.has_moved(stored_group)):
                advice = "pass its new path as config_dir"
                raise Error(f"config_dir {config_dir} is not a directory; {advice}")

    def resubmit_run(self, run: ResolvedRun, resume: bool, adopt: bool = False) -> None:
        """Plan an existing run again, with the dependencies that were added to it."""
        self.add_run(run, resume, adopt)
        self.carry_dependencies(run.definition)

    def carry_dependencies(self, definition: RunDefinition, only_explicit: bool = False) -> None:
        if (index := self.state.find_index(definition.run)) is not None:
            self.carried_dependencies += (
                addition
                for addition in self.state.added_dependencies.get(index, ())
                if not (only_explicit and addition.is_from_frame)
            )

    def import_run(self, run: ResolvedRun, verdict: Verdict) -> None:
        """Record a run that ended before there was a ledger."""
        self.finished_runs.add(run_id := run.definition.run)
        end_time = os.path.getmtime(os.path.join(run.group.settings.files.dest_dir, run_id))
        self._initial_states[run_id] = lambda _, number: create_imported_state(
            run_id, number, *verdict, end_time
        )
        self._append_run(run, None)

    def adopt_result(self, run: ResolvedRun, stored_result: StoredResult) -> None:
        """Give a run a finished attempt, its own or another run's, instead of a new one."""
        spec, result, source_path = stored_result
        self.finished_runs.add(run_id := run.definition.run)
        self._adopted_specs[run_id] = spec
        self._initial_states[run_id] = lambda state, number: state.adopt_result(
            number, RunState.from_record(result)
        )
        if source_path != f"{self.finder.project.dest_dir}/{run_id}":
            self.directory_moves.append(DirectoryMove(run_id, source_path))
            if (index := self.state.find_index(run_id)) is not None:
                self.removed_indexes.add(index)
        self._append_run(run, self.state.run_indexes[result.run])

    def build_initial_records(self, plan_number: int) -> list[RunRecord]:
        """Return the runs' first records, where they differ from a new run's."""
        state, records = self.state, []
        for run_id, create_state in self._initial_states.items():
            previous = RunState(Turn(run_id, 0))
            if (index := state.run_indexes.get(run_id)) is not None:
                previous = RunState.from_record(state.records[index])
            records.append(create_state(previous, plan_number).to_record())
        return records

    def find_stored_function(self, definition: RunDefinition) -> RunSpec | None:
        """A row that came from the ledger only names its function, whose pickle is stored."""
        if definition.function or not definition.command.startswith(FUNCTION_PREFIX):
            return None
        state, run_id = self.state, definition.run
        spec = self._adopted_specs.get(run_id)
        if not spec and (index := state.run_indexes.get(run_id)) is not None:
            spec = state.specs[index]
            spec = spec if spec.parameters == definition.parameters else None
        if spec and state.get_program(spec).command == definition.command:
            return spec
        raise Error(f"{run_id}: its function is not in this frame; build it with sweep")

    def validate_plan(
        self, unchanged_runs: Iterable[tuple[int, str]] = (), frame_only: bool = False
    ) -> None:
        """Reject what cannot run. `unchanged_runs` are the frame's other runs and their `after`.

        With `frame_only`, a term that matches any row of the frame matches no other run.
        """
        state = self.state
        self._check_commands()
        new_runs = [
            run.definition for run in self.runs if run.definition.run not in state.run_indexes
        ]
        self.run_count = len(state.runs) + len(new_runs)
        check_run_count(self.run_count)
        removed_indexes = state.removed_indexes | self.removed_indexes
        check_rounding_errors(
            new_runs, (spec for i, spec in enumerate(state.specs) if i not in removed_indexes)
        )
        children = [(index, after) for index, after in unchanged_runs if after]
        if children or self.carried_dependencies or any(run.definition.after for run in self.runs):
            self._validate_graph(new_runs, children, frame_only)

    def _check_commands(self) -> None:
        locations: dict[tuple[str, str], str] = {}
        for run in self.runs:
            definition, setup = run.definition, run.group.stored_settings.setup
            is_finished = definition.run in self.finished_runs
            command = "" if definition.function else definition.command
            if command and (command, setup) not in locations:
                if spec := self.find_stored_function(definition):
                    command = ""
                    if not is_finished:
                        self._check_python_version(spec)
            if is_finished:  # it will not be executed
                self.scripts[command] = command
            else:
                locations.setdefault((command, setup), definition.run)
        self.scripts |= build_checked_scripts(locations, VariableChecker(self._iter_commands))

    def _iter_commands(self) -> Iterator[tuple[str, RunValues]]:
        for definition in (*self.batch.runs, *(run.definition for run in self.runs)):
            yield definition.command, definition
        for spec in self.state.specs:
            yield self.state.get_program(spec).command, spec

    def _check_python_version(self, spec: RunSpec) -> None:
        if version := self.finder.find_foreign_python(spec):
            raise Error(
                f"{spec.run}: its function was pickled by Python {version}, and cannot run under "
                'this one; submit it again from its frame, with on_change="rerun"'
            )

    def _validate_graph(
        self, new_runs: list[RunDefinition], children: list[tuple[int, str]], frame_only: bool
    ) -> None:
        state = self.state
        run_indexes = state.run_indexes | {
            run.run: index for index, run in enumerate(new_runs, len(state.runs))
        }
        planned_terms = {run_indexes[run.definition.run]: run.definition.after for run in self.runs}
        removed_indexes = (state.removed_indexes | self.removed_indexes) - planned_terms.keys()
        parents = FrameParents(
            state,
            [(run.name, run.seed) for run in new_runs],
            [run_indexes.get(run.run, -1) for run in self.batch.runs],
            removed_indexes,
        )
        self.all_runs = runs = list(parents.resolver.runs)
        # More seeds or conditions of a parent give a submitted child more to wait for.
        for child, after in children:
            if added := parents.compare_parents(child, after, uses_ledger=True).added:
                is_listed = state.specs[child].parents_index >= 0
                self.added_terms[child] = " ".join(
                    " ".join(runs[index] for index in indexes) if is_listed and indexes else term
                    for term, indexes in added.items()
                )
        if not (self.runs or self.added_terms):
            return
        dependencies = [
            entry
            for entry in get_dependencies(state)
            if entry[0] not in planned_terms and entry[0] not in removed_indexes
        ]
        for child, after in planned_terms.items():
            if selection := after and parents.select_parents(child, after, frame_only):
                self.parent_lists[runs[child]] = selection
            dependencies.append((child, selection or after, self.run_count))
        dependencies += (
            (child, terms, self.run_count) for child, terms in self.added_terms.items()
        )
        for addition in self.carried_dependencies:
            dependencies.append((run_indexes[addition.run], addition.terms, addition.run_count))
        parents.resolver.build_graph(dependencies)
