"""Which finished runs are outdated, given a frame and the current files. Nothing is recorded."""

import numpy as np
import pandas as pd

from hpcnb.experiment.definitions import RunDefinition
from hpcnb.experiment.settings import FileSettings
from hpcnb.ledger.state import LedgerState
from hpcnb.ledger.store import Ledger, open_ledger
from hpcnb.runs.dependencies import get_dependencies, get_dependency_graph, get_term_resolver
from hpcnb.runs.states import DONE
from hpcnb.service.changes import ChangeFinder
from hpcnb.service.frame_parents import FrameParents
from hpcnb.service.missing_directories import find_missing_directories
from hpcnb.service.replies import OutdatedRuns
from hpcnb.service.requests import FrameRows
from hpcnb.service.run_table import get_cached_table
from hpcnb.service.sources.comparison import Change
from hpcnb.service.sources.project import Project


def find_outdated_runs(dest_dir: str, rows: FrameRows | None) -> OutdatedRuns:
    ledger = open_ledger(dest_dir)
    with ledger.thread_lock:
        missing_indexes = sorted(find_missing_directories(ledger, may_be_delayed=True))
        if rows is None:
            return OutdatedRuns(missing_indexes)
        comparison = FrameComparison(ledger, rows)
        reasons = {
            index: comparison.describe_changes(index) for index in comparison.changes_by_index
        }
        reasons = _find_missing_parents(ledger.state, rows, comparison.definitions) | reasons
        add_stale_descendants(ledger.state, reasons)
        return OutdatedRuns(missing_indexes, sorted(comparison.redefined_indexes), reasons)


def add_stale_descendants(state: LedgerState, reasons: dict[int, str]) -> None:
    """Add to `reasons` each finished run that descends from one of its runs."""
    if not (reasons and get_dependencies(state)):
        return
    run_count, parent_by_barrier = len(state.runs), dict[int, int]()
    for node, parent in get_dependency_graph(state).iter_descendants(list(reasons)):
        parent = parent_by_barrier.get(parent, parent)
        if node >= run_count:
            parent_by_barrier[node] = parent
        elif state.records[node].state == DONE:
            reasons.setdefault(node, f"its parent {state.runs[parent]} is stale")


class FrameComparison:
    """The changes that the user has not kept, of a frame's finished runs and of their ancestors."""

    def __init__(self, ledger: Ledger, rows: FrameRows) -> None:
        self._state, self._rows = ledger.state, rows
        self._table = get_cached_table(ledger)
        self._finder = ChangeFinder(Project(ledger), ledger.state)
        self._settings: dict[tuple[int, int, int], FileSettings] = {}
        self._column_codes = np.full(len(self._state.runs), len(rows.file_columns))
        self._column_codes[rows.indexes[rows.indexes >= 0]] = rows.file_codes[rows.indexes >= 0]
        self.definitions: dict[int, RunDefinition] = {
            index: definition
            for definition in rows.batch.runs
            if (index := self._state.find_index(definition.run)) is not None
        }
        self.redefined_indexes: set[int] = set()  # their commands or parameters differ
        self.changes_by_index: dict[int, list[Change]] = {}
        for index in sorted({*self.definitions, *self._find_candidates()}):
            self._compare_run(index)
        self._finder.save_caches()

    def describe_changes(self, index: int) -> str:
        first_change, *other_changes = self.changes_by_index[index]
        description = first_change.description
        if index in self.redefined_indexes:
            description = f"changed since it ran: {description}"
        return description + (f", and {len(other_changes):,} more" if other_changes else "")

    def _get_settings(self, index: int) -> FileSettings:
        spec, code = self._state.specs[index], int(self._column_codes[index])
        if (key := (spec.plan, spec.group_index, code)) not in self._settings:
            columns = self._rows.file_columns[code] if code < len(self._rows.file_columns) else {}
            group = self._state.get_group(spec)
            self._settings[key] = self._finder.project.find_current_settings(group, columns)
        return self._settings[key]

    def _select_relevant_runs(self) -> np.ndarray:
        state, is_selected = self._state, self._column_codes < len(self._rows.file_columns)
        if not is_selected.all() and get_dependencies(state):
            graph = get_dependency_graph(state)
            nodes = np.flatnonzero(is_selected).tolist()
            visited = set(nodes)
            for node in nodes:
                nodes += (parents := set(graph.get_parents(node)) - visited)
                visited |= parents
            is_selected[[node for node in nodes if node < len(state.runs)]] = True
        return np.asarray(is_selected & self._table.is_done)

    def _find_candidates(self) -> list[int]:
        """Return the runs whose files may have changed. Of equal runs, only one is compared."""
        state, is_relevant = self._state, self._select_relevant_runs()
        is_individual = self._table.has_file_versions.copy()
        adopted_runs = self._finder.files.baseline.list_adopted_runs()
        is_individual[list(map(state.run_indexes.__getitem__, adopted_runs))] = True
        indexes = np.flatnonzero(is_relevant & ~is_individual)
        keys = self._table.source_keys[indexes] * (len(self._rows.file_columns) + 1)
        codes, unique_keys = pd.factorize(keys + self._column_codes[indexes])
        examples = np.empty(len(unique_keys), dtype=np.intp)
        examples[codes] = indexes
        has_changes = np.array(
            [
                bool(
                    self._finder.find_file_changes(
                        state.specs[index], state.records[index], self._get_settings(index)
                    )
                )
                for index in examples.tolist()
            ],
            dtype=bool,
        )
        individual_indexes = np.flatnonzero(is_relevant & is_individual)
        return [*indexes[has_changes[codes]].tolist(), *individual_indexes.tolist()]

    def _compare_run(self, index: int) -> None:
        finder, definition = self._finder, self.definitions.get(index)
        spec, record = self._state.specs[index], self._state.records[index]
        changes = []
        if definition:
            changes = finder.find_definition_changes(spec, definition, allow_labels=True)
            if self._rows.has_after_column:
                changes += finder.find_term_changes(spec, definition)
            if changes:
                self.redefined_indexes.add(index)
        if record.state == DONE:
            settings = self._get_settings(index)
            changes += finder.find_file_changes(spec, record, settings, definition)
            if changes := finder.drop_kept_changes(index, changes, definition, settings):
                self.changes_by_index[index] = changes


def _group_children(state: LedgerState) -> dict[tuple[int, str, bool], list[int]]:
    children: dict[tuple[int, str, bool], list[int]] = {}
    for index in dict.fromkeys(dependency[0] for dependency in get_dependencies(state)):
        spec = state.specs[index]
        run_count = state.plans[spec.plan].run_count
        children.setdefault((run_count, spec.after, spec.parents_index >= 0), []).append(index)
    return children


def _find_late_children(state: LedgerState) -> list[int]:
    """Return the runs with a term that matches a run which is possibly not their parent."""
    resolver = get_term_resolver(state)
    return [
        *indexes
        for (run_count, after, is_listed), indexes in _group_children(state).items()
        if is_listed or any(resolver.find_last_match(term) >= run_count for term in after.split())
    ]


def _find_missing_parents(
    state: LedgerState, rows: FrameRows, definitions: dict[int, RunDefinition]
) -> dict[int, str]:
    """Return a reason for each finished row that did not wait for all the rows it now matches."""
    children = {
        index
        for index, definition in definitions.items()
        if rows.has_after_column and definition.after != state.specs[index].after
    }
    if rows.new_runs:
        children.update(dependency[0] for dependency in get_dependencies(state))
    elif get_dependencies(state):
        children.update(state.get_graph_cached("late_children", _find_late_children))
    if not (children := {index for index in children if state.records[index].state == DONE}):
        return {}
    # A row of a removed run is new, but keeps the index that it had.
    new_runs = [run for run in rows.new_runs if run[0] not in state.run_indexes]
    frame_indexes = {
        *rows.indexes.tolist(),
        *range(len(state.runs), len(state.runs) + len(new_runs)),
    }
    frame_indexes.update(state.run_indexes.get(run[0], -1) for run in rows.new_runs)
    parents = FrameParents(
        state,
        [(name, seed) for _, name, seed in new_runs],
        list(frame_indexes),
        state.removed_indexes - frame_indexes,
    )
    reasons = {}
    for index in children & frame_indexes:
        definition = definitions.get(index) if rows.has_after_column else None
        if parent := parents.find_missing_parent(index, (definition or state.specs[index]).after):
            reasons[index] = f"it ran without its new parent {parent}"
    return reasons
