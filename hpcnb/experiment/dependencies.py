"""Resolving the terms of the `after` column to runs, and building the dependency graph."""

import re
lazy import fnmatch
lazy from bisect import bisect_left
lazy from collections.abc import Iterable, Iterator, Sequence

from hpcnb.errors import Error, format_suggestion
lazy from hpcnb.experiment.values import format_run_id
lazy from hpcnb.graph import CycleError, Graph

SAME_SEED_SUFFIX = "[seed]"
MAX_SUGGESTION_CANDIDATES = 2000  # fuzzy matching is slow
is_glob = re.compile(r"[*?\[]").search

# A child's index; its terms, or its parents' indexes; and how many runs the terms can match.
type Dependency = tuple[int, str | tuple[int, ...], int]


class DependencyError(Error):
    """An unknown term or a cycle. `run_index` identifies a run whose `after` is invalid."""

    def __init__(self, message: str, run_index: int) -> None:
        super().__init__(message)
        self.run_index = run_index


class TermResolver:
    """Resolves a term to run indexes. A term is a run id, a name, a glob of names, or NAME[seed].

    A term matches only the first `run_count` runs: those that existed when it was submitted. A
    later run of a name can therefore depend on a run that depends on an earlier run of that name.
    """

    def __init__(self, runs: Sequence[str], names: Sequence[str], seeds: Sequence[int]) -> None:
        self.runs, self.names, self.seeds = runs, names, seeds
        self.index_by_run = dict(zip(runs, range(len(runs)), strict=True))
        self.indexes_by_name: dict[str, list[int]] = {}
        for run_index, name in enumerate(names):
            self.indexes_by_name.setdefault(name, []).append(run_index)
        self._glob_cache: dict[str, list[str]] = {}
        self._member_cache: dict[tuple[str, int, str], tuple[int, ...]] = {}

    def _match_names(self, pattern: str, excluded_name: str) -> list[str]:
        """Return the names that match `pattern`. Only a glob omits `excluded_name`."""
        if not is_glob(pattern):
            return [pattern] if pattern in self.indexes_by_name else []
        if pattern not in self._glob_cache:
            self._glob_cache[pattern] = fnmatch.filter(self.indexes_by_name, pattern)
        return [name for name in self._glob_cache[pattern] if name != excluded_name]

    def find_parents(self, child_index: int, term: str, run_count: int) -> tuple[int, ...]:
        """Return the runs that `term` selects for one child.

        Children with the same parents get the same tuple object, if it has more than one.
        """
        child_name, pattern = self.names[child_index], term.removesuffix(SAME_SEED_SUFFIX)
        matches_child = is_glob(pattern) and fnmatch.fnmatchcase(child_name, pattern)
        excluded_name = child_name if matches_child else ""
        if pattern == term:
            return self.find_matching_runs(term, run_count, excluded_name)
        seed = self.seeds[child_index]
        cache_key = f"{term}{seed}", run_count, excluded_name
        if (parents := self._member_cache.get(cache_key)) is None:
            run_ids = (
                format_run_id(name, seed) for name in self._match_names(pattern, excluded_name)
            )
            indexes = (self.index_by_run.get(run_id, run_count) for run_id in run_ids)
            if len(parents := tuple(index for index in indexes if index < run_count)) > 1:
                self._member_cache[cache_key] = parents
        return parents

    def find_matching_runs(
        self, term: str, run_count: int, excluded_name: str = ""
    ) -> tuple[int, ...]:
        """Return the runs that a run id, a name or a glob selects. A glob omits `excluded_name`."""
        cache_key = term, run_count, excluded_name
        if cache_key not in self._member_cache:
            groups = [self.indexes_by_name[name] for name in self._match_names(term, excluded_name)]
            groups.append([self.index_by_run.get(term, run_count)])
            self._member_cache[cache_key] = tuple(
                index for group in groups for index in group[: bisect_left(group, run_count)]
            )
        return self._member_cache[cache_key]

    def find_last_match(self, term: str) -> int:
        """Return the highest index that `term` can select for any child, or -1."""
        names = self._match_names(term.removesuffix(SAME_SEED_SUFFIX), "")
        last_indexes = [self.indexes_by_name[name][-1] for name in names]
        return max([*last_indexes, self.index_by_run.get(term, -1)])

    def iter_parent_groups(self, dependency: Dependency) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield each term with the runs that it selects. Listed parents have the term ""."""
        child_index, terms, run_count = dependency
        if isinstance(terms, str):
            for term in terms.split():
                yield term, self.find_parents(child_index, term, run_count)
        else:
            yield "", terms

    def build_graph(self, dependencies: Iterable[Dependency]) -> Graph:
        """Build the graph of `dependencies`. Raises `DependencyError`.

        The first nodes are the runs. Each additional node is a barrier for all runs of one term,
        so that n runs that depend on m others need n + m edges.
        """
        graph = Graph()
        graph.add_nodes(len(self.runs))
        edges: list[tuple[int, int]] = []
        barrier_by_tuple_id: dict[int, int] = {}
        # The list keeps tuples of listed parents alive, and `_member_cache` keeps the others.
        for dependency in list(dependencies):
            child_index = dependency[0]
            for term, parents in self.iter_parent_groups(dependency):
                if not parents:
                    raise self.create_term_error(child_index, term)
                if len(parents) == 1:
                    edges.append((parents[0], child_index))
                    continue
                if id(parents) not in barrier_by_tuple_id:
                    barrier = barrier_by_tuple_id[id(parents)] = graph.add_nodes()[0]
                    edges += [(parent, barrier) for parent in parents]
                edges.append((barrier_by_tuple_id[id(parents)], child_index))
        try:
            graph.add_edges(edges)
        except CycleError as error:
            raise self._create_cycle_error(error.cycle) from None
        return graph

    def _create_cycle_error(self, nodes: Sequence[int]) -> DependencyError:
        run_indexes = [node for node in reversed(nodes) if node < len(self.runs)]
        run_ids = [self.runs[index] for index in [*run_indexes, run_indexes[0]]]
        if len(run_ids) > 8:
            run_ids = [*run_ids[:6], "…", run_ids[-1]]
        return DependencyError(f"dependency cycle: {' after '.join(run_ids)}", run_indexes[0])

    def create_term_error(self, child_index: int, term: str) -> DependencyError:
        return DependencyError(self._format_unknown_term(child_index, term), child_index)

    def _format_unknown_term(self, child_index: int, term: str) -> str:
        run_id, pattern = self.runs[child_index], term.removesuffix(SAME_SEED_SUFFIX)
        if pattern != term and self._match_names(pattern, self.names[child_index]):
            return f"{run_id} is after {term}, but {pattern} has no seed {self.seeds[child_index]}"
        candidates = list(self.indexes_by_name)[:MAX_SUGGESTION_CANDIDATES]
        suggestion = format_suggestion(pattern, candidates)
        return f"{run_id} is after {term!r}, but no run has that name{suggestion}"


def build_graph(
    runs: Sequence[str], names: Sequence[str], seeds: Sequence[int], after_terms: Sequence[str]
) -> Graph:
    """Build the dependency graph from an experiment's columns; see `TermResolver.build_graph`."""
    dependencies = ((index, terms, len(runs)) for index, terms in enumerate(after_terms) if terms)
    return TermResolver(runs, names, seeds).build_graph(dependencies)
