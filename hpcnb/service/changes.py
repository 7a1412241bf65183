"""How a run's current sources differ from those that it was submitted with."""

import fnmatch
import functools
import glob
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from hpcnb.errors import ChangedError
from hpcnb.experiment.definitions import RunDefinition
from hpcnb.experiment.dependencies import SAME_SEED_SUFFIX, is_glob
from hpcnb.experiment.pickling import PYTHON_VERSION, read_pickled_python_version
from hpcnb.experiment.settings import FileSettings
from hpcnb.ledger.records import ChangesAccepted, RunRecord, RunSpec, SettingsGroup
from hpcnb.ledger.state import LedgerState
from hpcnb.service.parameter_changes import (
    Difference,
    iter_keyword_differences,
    iter_parameter_differences,
)
from hpcnb.service.sources import format1
from hpcnb.service.sources.comparison import (
    CONFIG_SUBJECT_PREFIX,
    Change,
    FileComparer,
    create_change,
)
from hpcnb.service.sources.project import Project
from hpcnb.system.log import log_os_errors

_MAX_LISTED_CHANGES = 6
# Format 1 hashed the descriptions of a definition's changes, so their wording is fixed.
_FUNCTION_CHANGE = "the function, or something that it uses, changed"
_AFTER_CHANGE_PREFIX = "it is no longer after "


def _abbreviate_value(value: Any) -> str:
    text = "nothing" if value is None else repr(value)
    return text if len(text) <= 80 else f"{text[:38]}…{text[-38:]}"


def _describe_change(subject: str, old: Any, new: Any) -> str:
    return f"{subject} was {_abbreviate_value(old)}, and is {_abbreviate_value(new)}"


def _compare_command(old: str, new: str, definition: RunDefinition) -> dict[str, Any]:
    if old == new:
        return {}
    return {
        _FUNCTION_CHANGE if definition.function else _describe_change("the command", old, new): new
    }


def _describe_differences(differences: Iterable[Difference]) -> dict[str, Any]:
    return {_describe_change(name, old, new): new for name, old, new in differences}


@functools.lru_cache(maxsize=256)
def _find_dropped_terms(old_after: str, new_after: str) -> list[str]:
    """A run list gives many parents a glob, which covers the names that it gave fewer."""
    terms = set(old_after.split()) - set(new_terms := new_after.split())
    for term in filter(is_glob, new_terms):
        pattern = term.replace(SAME_SEED_SUFFIX, glob.escape(SAME_SEED_SUFFIX))
        terms -= {
            match
            for match in fnmatch.filter(terms, pattern)
            if match.endswith(SAME_SEED_SUFFIX) == term.endswith(SAME_SEED_SUFFIX)
        }
    return sorted(terms)


def _compare_terms(spec: RunSpec, definition: RunDefinition) -> dict[str, Any]:
    if definition.after == spec.after:
        return {}
    terms = _find_dropped_terms(spec.after, definition.after)
    return {_AFTER_CHANGE_PREFIX + term: term for term in terms}


def _to_changes(values_by_description: dict[str, Any]) -> list[Change]:
    return [create_change(text, text, value) for text, value in values_by_description.items()]


class ChangeFinder:
    """Compares submitted runs with their current definitions and files."""

    def __init__(
        self, project: Project, state: LedgerState, keywords: Mapping[str, Any] = frozendict()
    ) -> None:
        """`keywords` are the settings that the request gives all its runs."""
        self.project, self.state, self._keywords = project, state, keywords
        self.files = FileComparer(project, state)
        self._python_versions: dict[str, str] = {}

    def save_caches(self) -> None:
        self.files.baseline.save_baseline()
        self.project.save_digests()

    def find_foreign_python(self, spec: RunSpec) -> str:
        """Return the version of the Python that pickled a run's function, if it is not this one."""
        if not (file_name := self.state.get_program(spec).function):
            return ""
        if file_name not in self._python_versions:
            self._python_versions[file_name] = ""
            path = self.project.ledger.get_path("private", file_name)
            with log_os_errors(f"read {path}", FileNotFoundError, PermissionError):
                self._python_versions[file_name] = read_pickled_python_version(path)
        version = self._python_versions[file_name]
        return "" if version == PYTHON_VERSION else version

    def find_command_changes(self, spec: RunSpec, definition: RunDefinition) -> list[Change]:
        command, call = self.state.get_program(spec).command, definition.function
        if command == definition.command:
            return []
        if call and format1.is_format1_function(command):
            if function_text := self.files.baseline.get_sources(spec).function_text:
                command = function_text
            elif command == call.format1_text:
                self.files.baseline.adopt_function(spec, definition)
                return []
            elif version := self.find_foreign_python(spec):
                description = (
                    f"its function was hashed under Python {version} by an earlier hpcnb, and "
                    'cannot be compared; if it is unchanged, submit it with on_change="keep"'
                )
                return [create_change(description, _FUNCTION_CHANGE, definition.command)]
        return _to_changes(_compare_command(command, definition.command, definition))

    def find_definition_changes(
        self, spec: RunSpec, definition: RunDefinition, allow_labels: bool = False
    ) -> list[Change]:
        """Compare all but the files and the `after` terms."""
        changes = self.find_command_changes(spec, definition)
        if definition.parameters != spec.parameters or definition.as_typed != spec.as_typed:
            changes += _to_changes(self._compare_parameters(spec, definition, allow_labels))
        if self._keywords:
            group = self.state.get_group(spec)
            differences = iter_keyword_differences(group, definition, self._keywords)
            changes += _to_changes(_describe_differences(differences))
        return changes

    def _compare_parameters(
        self, spec: RunSpec, definition: RunDefinition, allow_labels: bool
    ) -> dict[str, Any]:
        group = self.state.get_group(spec)
        differences = iter_parameter_differences(spec, group, definition, allow_labels)
        return _describe_differences(differences)

    def find_term_changes(self, spec: RunSpec, definition: RunDefinition) -> list[Change]:
        return _to_changes(_compare_terms(spec, definition))

    def find_file_changes(
        self,
        spec: RunSpec,
        record: RunRecord,
        settings: FileSettings,
        definition: RunDefinition | None = None,
        inherited_group: SettingsGroup | None = None,
    ) -> list[Change]:
        """For a submission from inside a run, `inherited_group` has the current snapshot."""
        if inherited_group:
            return self.files.find_snapshot_changes(spec, inherited_group)
        return [
            *self.files.find_config_changes(spec, settings),
            *self.files.find_module_changes(spec, definition.function if definition else None),
            *self.files.find_named_file_changes(spec, record, settings),
        ]

    def find_changes(
        self,
        index: int,
        definition: RunDefinition,
        settings: FileSettings,
        inherited_group: SettingsGroup | None = None,
    ) -> list[Change]:
        """Return all changes of a submitted run, including those that the user has kept."""
        spec, record = self.state.specs[index], self.state.records[index]
        return [
            *self.find_definition_changes(spec, definition),
            *self.find_term_changes(spec, definition),
            *self.find_file_changes(spec, record, settings, definition, inherited_group),
        ]

    def drop_kept_changes(
        self,
        index: int,
        changes: list[Change],
        definition: RunDefinition | None,
        settings: FileSettings,
    ) -> list[Change]:
        if changes and (accepted := self.state.accepted_changes.get(index)):
            changes = [change for change in changes if change.key not in accepted]
        if changes and index in self.state.kept_digests:
            subjects = self._find_format1_kept_subjects(index, definition, settings)
            changes = [change for change in changes if change.subject not in subjects]
        return changes

    def _find_format1_kept_subjects(
        self, index: int, definition: RunDefinition | None, settings: FileSettings
    ) -> set[str]:
        """Its digest is VISIBLE.ALL: of the changes that `status` showed, and of all changes."""
        state, spec = self.state, self.state.specs[index]
        visible_digest, _, full_digest = state.kept_digests[index].partition(".")
        visible_changes, all_changes = {}, {}
        if definition:
            text = (definition.function and definition.function.format1_text) or definition.command
            command_changes = _compare_command(state.get_program(spec).command, text, definition)
            visible_changes = command_changes | self._compare_parameters(spec, definition, True)
            all_changes = command_changes | self._compare_parameters(spec, definition, False)
            all_changes |= _compare_terms(spec, definition)
        snapshot_name, config_dir = state.get_group(spec).snapshot, settings.config_dir or ""
        file_changes = format1.describe_config_changes(self.project, snapshot_name, config_dir)
        if format1.compute_kept_digest(all_changes | dict(file_changes.values())) == full_digest:
            return {*all_changes, *(CONFIG_SUBJECT_PREFIX + path for path in file_changes)}
        is_kept = format1.compute_kept_digest(visible_changes) == visible_digest
        return set(visible_changes) if is_kept else set()


class ChangeReport:
    """The changed runs of one submission, for a refusal or for the record that keeps them."""

    def __init__(self, finder: ChangeFinder, on_change: str) -> None:
        self._finder, self._on_change = finder, on_change
        self._changes_by_run: dict[str, list[Change]] = {}
        self._undecided_count = 0  # changed runs that the user has not chosen to keep
        self._change_counts: Counter[str] = Counter()
        self._example_runs: dict[str, str] = {}

    def add_changes(
        self,
        index: int,
        changes: list[Change],
        definition: RunDefinition | None,
        settings: FileSettings,
        is_replanned: bool = False,
    ) -> None:
        """A new plan drops the run's earlier decisions, so if `is_replanned` they are repeated."""
        run = self._finder.state.runs[index]
        undecided_changes = self._finder.drop_kept_changes(index, changes, definition, settings)
        if run in self._changes_by_run:
            return
        if undecided_changes or (changes and is_replanned):
            self._changes_by_run[run] = changes
        self._undecided_count += bool(undecided_changes)
        for change in undecided_changes[:20]:
            self._change_counts[change.long_description] += 1
            self._example_runs.setdefault(change.long_description, run)

    def build_records(self) -> list[ChangesAccepted]:
        """Return what to record of changed runs that stay as submitted, or raise `ChangedError`."""
        if self._undecided_count and self._on_change == "refuse":
            raise ChangedError(self._format_refusal())
        return [] if self._on_change == "rerun" else group_accepted_changes(self._changes_by_run)

    def _format_refusal(self) -> str:
        dest_dir = self._finder.project.dest_dir
        lines = [f"{self._undecided_count:,} submitted run(s) in {dest_dir} have changed:"]
        for description, count in self._change_counts.most_common(_MAX_LISTED_CHANGES):
            others = f" and {count - 1:,} more" if count > 1 else ""
            lines.append(f"  {self._example_runs[description]}{others}: {description}")
        if (unlisted_count := len(self._change_counts) - _MAX_LISTED_CHANGES) > 0:
            lines.append(f"  and {unlisted_count:,} other changes")
        lines.append(
            'Nothing was submitted. update_runs, or on_change="rerun", runs them as they are now, '
            'and keeps their directories as backups; on_change="keep" keeps them as submitted.'
        )
        return "\n".join(lines)


def group_accepted_changes(changes_by_run: dict[str, list[Change]]) -> list[ChangesAccepted]:
    runs_by_changes: dict[tuple[Change, ...], list[str]] = {}
    for run, changes in changes_by_run.items():
        runs_by_changes.setdefault(tuple(changes), []).append(run)
    return [
        ChangesAccepted(runs, {change.key: change.description for change in changes})
        for changes, runs in runs_by_changes.items()
    ]
