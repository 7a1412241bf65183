"""The sources of runs that ledger format 1 planned.

It recorded no named files, no modules and no content of input directories, and its functions'
digests missed some edits. The versions that this release first sees become those runs' baseline.
"""

import contextlib
import hashlib
import os
import re
import weakref
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from hpcnb.errors import Error
from hpcnb.experiment.definitions import RunDefinition
from hpcnb.experiment.file_versions import METADATA_SCHEME
from hpcnb.ledger.records import NO_SOURCES, RunSources, RunSpec, SettingsGroup
from hpcnb.ledger.state import UNFINISHED_STATES, LedgerState
from hpcnb.ledger.store import Ledger
from hpcnb.service.sources.named_files import SourceFinder
from hpcnb.service.sources.project import Project
from hpcnb.service.sources.snapshot import (
    DIRECTORY_ENTRY,
    INPUT_DIRECTORY_ENTRY,
    Manifest,
    read_manifest,
    store_modules,
)
from hpcnb.service.stored_runs import define_stored_run
from hpcnb.system import files
from hpcnb.system.log import log_os_errors

_LINK_PREFIX = "link "  # of an input in a manifest: then a file's size and mtime, or nothing

is_format1_function = re.compile(r"<function .* [0-9a-f]{16}>").fullmatch


class _BaselineFile(msgspec.Struct):
    sources: list[RunSources] = []
    indexes: dict[int, dict[str, int]] = {}  # by plan and run; a run with no sources is omitted
    input_directories: dict[str, Manifest] = {}  # by snapshot


_cached_baselines: weakref.WeakKeyDictionary[Ledger, tuple[object, _BaselineFile]] = (
    weakref.WeakKeyDictionary()
)


def _read_baseline_file(ledger: Ledger, project: Project) -> _BaselineFile:
    path = ledger.get_path("baseline")
    key = ledger.ledger_id, project.reader.read_version(path, METADATA_SCHEME)
    if ledger not in _cached_baselines or _cached_baselines[ledger][0] != key:
        data = files.read_bytes(path) if key[1] else b""
        content = msgspec.msgpack.decode(data, type=_BaselineFile) if data else _BaselineFile()
        _cached_baselines[ledger] = key, content
    return _cached_baselines[ledger][1]


class Baseline:
    def __init__(self, project: Project, state: LedgerState) -> None:
        self._project, self._state = project, state
        self._finder = SourceFinder(project)
        self._source_indexes: dict[tuple[int, bool, str], int] = {}
        self._plan_numbers = {plan.number for plan in state.plans.values() if plan.format == 1}
        self._content = _BaselineFile()
        self._is_modified = False
        if self._plan_numbers:
            self._content = _read_baseline_file(project.ledger, project)
            if new_plans := self._plan_numbers - self._content.indexes.keys():
                self._adopt_plans(new_plans)

    def _adopt_plans(self, plan_numbers: set[int]) -> None:
        state = self._state
        self._content.indexes |= {number: {} for number in plan_numbers}
        self._is_modified = True
        for spec in state.specs:
            if spec.plan in plan_numbers:
                self._adopt_run(spec, define_stored_run(state, spec))

    def _adopt_run(self, spec: RunSpec, definition: RunDefinition) -> None:
        state, sources = self._state, NO_SOURCES
        with contextlib.suppress(Error):  # a source that is past a limit stays untracked
            sources = self._finder.find_sources(definition, state.get_group(spec))
        if not (sources.files or sources.globs or sources.config_patterns or definition.function):
            return
        is_active = state.records[state.run_indexes[spec.run]].state in UNFINISHED_STATES
        function_text = definition.command if definition.function else ""
        if (key := (id(sources), is_active, function_text)) not in self._source_indexes:
            self._source_indexes[key] = len(self._content.sources)
            if is_active:  # it may still be writing these
                outputs = dict.fromkeys(sources.possible_outputs, "")
                sources = replace(sources, files=sources.files | outputs)
            self._content.sources.append(replace(sources, function_text=function_text))
        self._content.indexes[spec.plan][spec.run] = self._source_indexes[key]

    def adopt_function(self, spec: RunSpec, definition: RunDefinition) -> None:
        """The function is unchanged by format 1's digest, so its full digest applies from now."""
        if spec.plan in self._plan_numbers:
            self._adopt_run(spec, definition)
            self._is_modified = True

    def save_baseline(self) -> None:
        ledger = self._project.ledger
        if self._is_modified and ledger.is_writable():
            with log_os_errors(f"write {ledger.get_path('baseline')}"), contextlib.suppress(Error):
                store_modules(ledger.dest_dir, self._content.sources)
                data = msgspec.msgpack.encode(self._content)
                files.write_atomically(ledger.get_path("baseline"), data)
            self._is_modified = False

    def list_adopted_runs(self) -> list[str]:
        return [*runs for runs in self._content.indexes.values()]

    def get_sources(self, spec: RunSpec) -> RunSources:
        """Return any run's sources."""
        if spec.plan not in self._plan_numbers:
            return self._state.get_sources(spec)
        index = self._content.indexes[spec.plan].get(spec.run)
        return NO_SOURCES if index is None else self._content.sources[index]

    def get_manifest(self, group: SettingsGroup) -> Manifest:
        """Return any group's manifest, with its inputs as the current format describes them."""
        manifest = read_manifest(self._project.dest_dir, group.snapshot)
        if not (self._plan_numbers and group.stored_settings.inputs):
            return manifest
        links = {path: entry for path, entry in manifest.items() if entry.startswith(_LINK_PREFIX)}
        versions = {
            path: METADATA_SCHEME + entry.removeprefix(_LINK_PREFIX)
            for path, entry in links.items()
        }
        if directories := [path for path, entry in links.items() if entry == _LINK_PREFIX]:
            if group.snapshot not in self._content.input_directories:
                self._adopt_input_directories(group, directories)
            versions |= self._content.input_directories[group.snapshot]
        return manifest | versions

    def _adopt_input_directories(self, group: SettingsGroup, directories: list[str]) -> None:
        settings = self._project.find_current_settings(group, {})
        versions = dict.fromkeys(directories, DIRECTORY_ENTRY)
        with contextlib.suppress(Error):
            config_dir = settings.config_dir or ""
            listing = self._project.get_lister(config_dir, settings.inputs).list_files("")
            versions = dict.fromkeys(directories, INPUT_DIRECTORY_ENTRY) | {
                path: self._project.reader.read_version(f"{config_dir}/{path}", METADATA_SCHEME)
                for path, input_root in listing.files.items()
                if input_root in directories
            }
        self._content.input_directories[group.snapshot] = versions
        self._is_modified = True


def compute_kept_digest(changes: Mapping[str, Any]) -> str:
    """Return what a `ChangesKept` record has for changes, given as values by description."""
    return hashlib.sha256(repr(sorted(changes.items())).encode()).hexdigest()[:12]


def describe_config_changes(
    project: Project, snapshot_name: str, config_dir: str
) -> dict[str, tuple[str, str]]:
    """Return each changed path's description and value, as format 1 hashed them."""
    changes = {}
    for path, entry in read_manifest(project.dest_dir, snapshot_name).items():
        full_path, is_link = os.path.join(config_dir, path), entry.startswith(_LINK_PREFIX)
        if project.reader.is_directory(full_path):
            current = _LINK_PREFIX if is_link else DIRECTORY_ENTRY
        else:
            current = project.reader.read_version(full_path, METADATA_SCHEME if is_link else "")
            current = current.replace(METADATA_SCHEME, _LINK_PREFIX)
        if current != entry:
            changes[path] = f"{path} in config_dir {'changed' if current else 'is gone'}", current
    return changes
