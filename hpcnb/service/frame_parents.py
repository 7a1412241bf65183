"""The parents that a frame requires for its runs, compared with those that the ledger has."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from hpcnb.experiment.dependencies import Dependency, TermResolver
from hpcnb.experiment.values import format_run_id
from hpcnb.ledger.state import LedgerState
from hpcnb.runs.dependencies import get_dependency_graph, get_term_resolver
from hpcnb.runs.parents import find_parent_indexes


class ParentChanges(NamedTuple):
    added: dict[str, list[int]]  # by term, the matches that are not yet parents
    dropped: list[int]  # the parents that the frame lacks, although it has others of their term


class FrameParents:
    """A run that is not in the ledger has the index that it would get, or else -1."""

    def __init__(
        self,
        state: LedgerState,
        new_runs: Sequence[tuple[str, int]],
        frame_indexes: Sequence[int],
        removed_indexes: Container[int],
    ) -> None:
        """`new_runs` has names and seeds. `removed_indexes` are the runs that no term matches."""
        self._state, self._removed_indexes = state, removed_indexes
        self.resolver = resolver = get_term_resolver(state)
        if new_runs:
            names, seeds = zip(*new_runs, strict=True)
            self.resolver = TermResolver(
                [*resolver.runs, *map(format_run_id, names, seeds, strict=True)],
                [*resolver.names, *names],
                [*resolver.seeds, *seeds],
            )
        self.run_count = len(self.resolver.runs)
        self._positions = dict(zip(frame_indexes, range(len(frame_indexes)), strict=True))
        self._selections: dict[tuple[object, ...], tuple[int, ...] | None] = {}
        self._comparisons: dict[tuple[object, ...], ParentChanges] = {}

    def _find_matches(self, child: int, after: str) -> tuple[dict[str, tuple[int, ...]], object]:
        """Return each term's matches, and a key that is equal for children with equal ones."""
        matches = dict(self.resolver.iter_parent_groups((child, after, self.run_count)))
        key = tuple(
            (term, id(parents) if len(parents) > 1 else parents)
            for term, parents in matches.items()
        )
        return matches, key

    def _get_current_parents(self, child: int) -> tuple[tuple[int, ...], object]:
        """Return a run's parents in the ledger, and a key for them and for `_is_excluded`."""
        if child >= len(self._state.runs):
            return (), None
        spec, parents = self._state.specs[child], find_parent_indexes(self._state, child)
        return parents, (id(parents), spec.parents_index >= 0 and (spec.plan, spec.after))

    def _is_excluded(self, child: int, term: str, candidate: int, parents: Container[int]) -> bool:
        """Return whether `update_runs` has left a match out, since its frame lacked that run."""
        state = self._state
        if child >= len(state.runs) or (spec := state.specs[child]).parents_index < 0:
            return False
        is_earlier = candidate < state.plans[spec.plan].run_count
        return is_earlier and candidate not in parents and term in spec.after.split()

    def select_parents(self, child: int, after: str, frame_only: bool) -> tuple[int, ...] | None:
        """Return the parents in the frame's order, or None if `after` gives the same.

        With `frame_only`, a term that matches any row of the frame matches no other run.
        """
        matches, matches_key = self._find_matches(child, after)
        current_parents, current_key = self._get_current_parents(child)
        if (key := (matches_key, current_key, frame_only)) in self._selections:
            return self._selections[key]
        previous_positions = {parent: rank for rank, parent in enumerate(current_parents)}
        all_matches, selected = set[int](), set[int]()
        for term, term_matches in matches.items():
            remaining = [index for index in term_matches if index not in self._removed_indexes]
            if not remaining:
                raise self.resolver.create_term_error(child, term)
            all_matches.update(remaining)
            parents = [index for index in remaining if index in self._positions]
            if not (frame_only and parents):
                parents += (
                    index
                    for index in remaining
                    if not self._is_excluded(child, term, index, previous_positions)
                )
            selected.update(parents or remaining)
        positions = self._positions if selected <= self._positions.keys() else previous_positions
        ordered = sorted(selected, key=lambda index: (positions.get(index, self.run_count), index))
        self._selections[key] = None if ordered == sorted(all_matches) else tuple(ordered)
        return self._selections[key]

    def compare_parents(self, child: int, after: str, uses_ledger: bool) -> ParentChanges:
        """With `uses_ledger`, a term that matches no row of the frame is resolved in the ledger."""
        matches, matches_key = self._find_matches(child, after)
        current_parents, current_key = self._get_current_parents(child)
        stored_terms = self._state.specs[child].after
        if (key := (matches_key, current_key, uses_ledger, stored_terms)) in self._comparisons:
            return self._comparisons[key]
        current, changes, required = set(current_parents), ParentChanges({}, []), set[int]()
        for term, term_matches in matches.items():
            remaining = [index for index in term_matches if index not in self._removed_indexes]
            if parents := [index for index in remaining if index in self._positions]:
                changes.dropped.extend(current.intersection(remaining).difference(parents))
            elif uses_ledger or term not in stored_terms.split():
                parents = [i for i in remaining if not self._is_excluded(child, term, i, current)]
            required.update(parents)
            if added := [index for index in parents if index not in current]:
                changes.added[term] = added
            elif not term_matches:
                changes.added[term] = []  # building the graph reports the unknown term
        changes.dropped[:] = sorted(set(changes.dropped) - required)
        self._comparisons[key] = changes
        return changes

    def list_dependencies(self, child: int, after: str, frame_only: bool) -> Iterable[Dependency]:
        if after:
            yield child, self.select_parents(child, after, frame_only) or after, self.run_count

    def find_missing_parent(self, child: int, after: str) -> str:
        """Return a run of the frame that `after` matches, and that the child did not wait for."""
        added = self.compare_parents(child, after, uses_ledger=False).added
        graph, descendants = get_dependency_graph(self._state), None
        for term, indexes in added.items():
            for index in indexes:
                # A run that was submitted later may itself come after the child.
                if index < len(self._state.runs) and graph.get_parents(index):
                    if descendants is None:
                        descendants = {child, *dict(graph.iter_descendants([child]))}
                    if index in descendants:
                        continue
                return self.resolver.runs[index]
            if not indexes:
                return term
        return ""
