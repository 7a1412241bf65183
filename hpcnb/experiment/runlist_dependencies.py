"""A run list's `after` lines: finding the conditions that they name, and building their terms."""

import fnmatch
import re

from hpcnb.errors import Error, format_suggestion
from hpcnb.experiment.conditions import Condition, expand_name
from hpcnb.experiment.dependencies import MAX_SUGGESTION_CANDIDATES, SAME_SEED_SUFFIX, is_glob
from hpcnb.experiment.runlist_parser import AfterStatement
from hpcnb.experiment.shell import VARIABLE_PATTERN

# Above this, several children get one glob, since a list would grow with both counts' product.
_MAX_LISTED_PARENTS = 100


class NameIndex:
    """Finds conditions by their name, or by the unexpanded name in their run statement."""

    def __init__(self, conditions: list[Condition], templates: list[str]) -> None:
        self.conditions = conditions
        self._indexes_by_name: dict[str, list[int]] = {}
        for index, condition in enumerate(conditions):
            for name in dict.fromkeys((condition.name, templates[index])):
                self._indexes_by_name.setdefault(name, []).append(index)
        self._matches: dict[str, list[int]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._indexes_by_name

    def find_indexes(self, pattern: str) -> list[int]:
        """Return the matches of a name or a glob in file order. Raise `Error` if there are none."""
        if pattern not in self._matches:
            names = [pattern]
            if is_glob(pattern):
                names = fnmatch.filter(self._indexes_by_name, pattern)
            indexes = {index for name in names for index in self._indexes_by_name.get(name, ())}
            if not indexes:
                candidates = list(self._indexes_by_name)[:MAX_SUGGESTION_CANDIDATES]
                raise Error(f"no run is named {pattern!r}{format_suggestion(pattern, candidates)}")
            self._matches[pattern] = sorted(indexes)
        return self._matches[pattern]


class TermBuilder:
    """Collects the `after` terms of each condition, with axes and globs expanded."""

    def __init__(self, name_index: NameIndex) -> None:
        self._name_index, self._conditions = name_index, name_index.conditions
        self._terms_by_index: dict[int, dict[str, None]] = {}
        self._names: dict[str, list[str]] = {}
        self._globs: dict[str, str] = {}
        self.line_numbers: dict[str, int] = {}  # of the last statement for each name

    def add_statement(self, statement: AfterStatement) -> None:
        indexes = self._name_index.find_indexes(statement.target)
        for index in indexes:
            child, terms = self._conditions[index], self._terms_by_index.setdefault(index, {})
            self.line_numbers[child.name] = statement.line_number
            for dependency in statement.dependencies:
                suffix = SAME_SEED_SUFFIX if dependency.endswith(SAME_SEED_SUFFIX) else ""
                pattern = expand_name(dependency.removesuffix(suffix), child.labels)
                parents = self._resolve_pattern(pattern, child.name, is_shared=len(indexes) > 1)
                terms |= dict.fromkeys(parent + suffix for parent in parents)

    def fill_columns(self) -> None:
        for index, terms in self._terms_by_index.items():
            self._conditions[index].columns["after"] = " ".join(terms)

    def _resolve_pattern(self, pattern: str, child_name: str, is_shared: bool) -> list[str]:
        is_name = pattern in self._name_index or is_glob(pattern)
        if not is_name and re.search(r"_[0-9]+$", pattern):
            return [pattern]  # a run id, which building the graph validates
        if pattern not in self._names:
            indexes = self._name_index.find_indexes(pattern)
            self._names[pattern] = list({self._conditions[index].name: None for index in indexes})
        names = self._names[pattern]
        if is_shared and len(names) > _MAX_LISTED_PARENTS and (glob := self._find_glob(pattern)):
            return [glob]
        if is_glob(pattern):
            # A glob excludes the child, unless that is its only match: the cycle is then reported.
            return [name for name in names if name != child_name] or names
        return names

    def _find_glob(self, pattern: str) -> str:
        """Return a glob that matches exactly the conditions of `pattern`, or ""."""
        if pattern not in self._globs:
            names = self._names[pattern]
            all_names = list({condition.name: None for condition in self._conditions})
            glob = VARIABLE_PATTERN.sub("*", pattern)
            candidates = glob, f"{glob}_*"  # axes that a name does not reference are appended
            exact_globs = (glob for glob in candidates if fnmatch.filter(all_names, glob) == names)
            self._globs[pattern] = next(exact_globs, "")
        return self._globs[pattern]
