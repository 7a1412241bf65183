"""Finished runs that may have read another run's directory, although it is not their parent.

A run that is dropped from a frame stops being a parent, but a glob finds its files until it is
removed.
"""

import fnmatch
import functools
import os

from hpcnb.experiment.dependencies import is_glob
from hpcnb.experiment.literals import format_run_variables
from hpcnb.experiment.path_words import parse_words
from hpcnb.experiment.shell import substitute_variables
from hpcnb.experiment.values import PARENTS_ARGUMENT
from hpcnb.ledger.records import RunSpec
from hpcnb.ledger.store import Ledger
from hpcnb.results.history import RunHistory, read_histories
from hpcnb.runs.dependencies import get_term_resolver
from hpcnb.runs.parents import PARENTS_VARIABLE, find_parent_indexes
from hpcnb.runs.states import DONE
from hpcnb.service.sources.text_search import has_matching_line


class ReadDetector:
    """Finds which of the runs in `indexes` an attempt may have read."""

    def __init__(self, ledger: Ledger, indexes: set[int]) -> None:
        self._ledger, self._indexes = ledger, indexes
        runs = sorted(ledger.state.runs[index] for index in indexes)
        self._match_pattern = functools.cache(lambda pattern: fnmatch.filter(runs, pattern)[:1])
        self._matches_by_group: dict[int, tuple[tuple[int, ...], set[int]]] = {}

    def select_matches(self, group: tuple[int, ...]) -> set[int]:
        """Many children share one tuple, which the cache keeps alive."""
        if id(group) not in self._matches_by_group:
            self._matches_by_group[id(group)] = group, self._indexes.intersection(group)
        return self._matches_by_group[id(group)][1]

    def find_read_run(self, spec: RunSpec, history: RunHistory) -> str:
        """Return a run that its command's globs match, or that it ever had as a parent, or ""."""
        state, index = self._ledger.state, self._ledger.state.run_indexes[spec.run]
        for pattern in _find_run_patterns(self._ledger, spec):
            if matches := self._match_pattern(pattern):
                return matches[0]
        former_parents = {
            *self.select_matches(group)
            for old in history.specs.values()
            for _, group in get_term_resolver(state).iter_parent_groups(
                (index, old.after, state.plans[old.plan].run_count)
            )
        }
        if former_parents and not _reads_parent_list(self._ledger, spec):
            return state.runs[min(former_parents)]
        return ""


def find_indirect_readers(ledger: Ledger, indexes: set[int]) -> dict[int, str]:
    """Return each such reader's index, with one of the runs in `indexes` that it may have read."""
    state, detector = ledger.state, ReadDetector(ledger, indexes)
    children = [
        index
        for index in state.find_runs(DONE)
        if state.specs[index].after and index not in indexes
        if not detector.select_matches(find_parent_indexes(state, index))  # these are stale anyway
    ]
    histories = read_histories(ledger.dest_dir, [state.runs[index] for index in children])
    return {
        index: run
        for index in children
        if (run := detector.find_read_run(state.specs[index], histories[state.runs[index]]))
    }


def _list_words(ledger: Ledger, spec: RunSpec) -> list[str]:
    variables = format_run_variables(spec) | {"HPCNB_DEST_DIR": ".."}
    words = parse_words(ledger.state.get_program(spec).command)
    return [substitute_variables(word.text, variables) for word in words]


def _find_run_patterns(ledger: Ledger, spec: RunSpec) -> list[str]:
    """Return the globs of runs in a command, such as `fit_*` for `../fit_*/out.csv`."""
    words = (word.replace(f"{ledger.dest_dir}/", "../") for word in _list_words(ledger, spec))
    parts = (word.split("/") for word in words if word.startswith("../"))
    return [part[1] for part in parts if is_glob(part[1])]


def _reads_parent_list(ledger: Ledger, spec: RunSpec) -> bool:
    """Return whether the function, the command, or a script that it names asks for its parents."""
    state, program = ledger.state, ledger.state.get_program(spec)
    if PARENTS_VARIABLE in program.command or PARENTS_ARGUMENT in program.arguments:
        return True
    paths = [os.path.join(ledger.dest_dir, path) for path in state.get_sources(spec).files]
    if snapshot := state.get_group(spec).snapshot:
        paths += (
            ledger.get_path("snapshots", snapshot, word) for word in _list_words(ledger, spec)
        )
    if program.function:
        paths.append(ledger.get_path("private", program.function))
    return any(has_matching_line(path, PARENTS_VARIABLE.encode()) for path in paths)
