"""How the files that a run was submitted with, or has read, differ from the current ones."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Hashable, Iterator

import msgspec
from msgspec.structs import replace

from hpcnb.errors import Error
from hpcnb.experiment.function_calls import FunctionCall
from hpcnb.experiment.settings import FileSettings
from hpcnb.ledger.paths import get_ledger_path, get_module_snapshot_path
from hpcnb.ledger.records import NO_SOURCES, RunRecord, RunSources, RunSpec, SettingsGroup
from hpcnb.ledger.state import LedgerState
from hpcnb.service.sources.figures import is_figure, is_figure_referenced
from hpcnb.service.sources.format1 import Baseline
from hpcnb.service.sources.listing import compile_path_patterns, split_patterns
from hpcnb.service.sources.named_files import SourceFinder, find_outside_patterns
from hpcnb.service.sources.project import Project, has_project_as_config_dir
from hpcnb.service.sources.snapshot import DIRECTORY_ENTRY, INPUT_DIRECTORY_ENTRY, Manifest
from hpcnb.system.files import is_within

DIRECTORY_ENTRIES = (DIRECTORY_ENTRY, INPUT_DIRECTORY_ENTRY)
CONFIG_SUBJECT_PREFIX = "config_dir/"


class Change(msgspec.Struct, frozen=True):
    """`key` is stored when the user keeps the change. It is equal only for the same new version."""

    description: str
    key: str
    subject: str

    @property
    def long_description(self) -> str:
        path = self.subject.removeprefix(CONFIG_SUBJECT_PREFIX)
        if path == self.subject:
            return self.description
        return f"{path} in config_dir{self.description.removeprefix(path)}"


def create_change(description: str, subject: str, new_version: object) -> Change:
    key = hashlib.sha256(repr((subject, new_version)).encode()).hexdigest()[:16]
    return Change(description, key, subject)


def _describe_config_file(path: str, old_version: str, new_version: str) -> Change:
    return _describe_file(path, CONFIG_SUBJECT_PREFIX + path, old_version, new_version)


def _describe_file(name: str, subject: str, old_version: str, new_version: str) -> Change:
    event = "changed" if old_version and new_version else "was added" if new_version else "is gone"
    return create_change(f"{name} {event}", subject, new_version)


class FileComparer:
    """Each distinct snapshot and each distinct set of sources is compared once."""

    def __init__(self, project: Project, state: LedgerState) -> None:
        self.project, self._state = project, state
        self.baseline = Baseline(project, state)
        self._list_matching_files = SourceFinder(project).list_matching_files
        self._results: dict[Hashable, list[Change]] = {}
        self._keyed_objects: list[object] = []  # keeps the ids in the keys unique

    def _memoize(self, key: Hashable, find_changes: Callable[[], Iterator[Change]]) -> list[Change]:
        if key not in self._results:
            self._results[key] = list(find_changes())
        return self._results[key]

    def find_config_changes(self, spec: RunSpec, settings: FileSettings) -> list[Change]:
        group, sources = self._state.get_group(spec), self.baseline.get_sources(spec)
        key = spec.plan, spec.group_index, settings, sources.config_patterns, *sources.modules
        changes = self._memoize(key, lambda: self._compare_config(spec, group, sources, settings))
        if image := settings.container_image:
            return changes + self._compare_image(group, image, sources.image_version)
        return changes

    def _compare_image(self, group: SettingsGroup, image: str, old_version: str) -> list[Change]:
        new_version = self.project.read_image_version(image)
        if new_version == old_version or (not new_version and self.project.has_moved(group)):
            return []
        name = f"container_image {self.project.format_path(image)}"
        return [_describe_file(name, "container_image", old_version, new_version)]

    def _compare_config(
        self, spec: RunSpec, group: SettingsGroup, sources: RunSources, settings: FileSettings
    ) -> Iterator[Change]:
        project, manifest = self.project, self.baseline.get_manifest(group)
        if not project.reader.is_directory(config_dir := settings.config_dir or ""):
            # Results that were moved away from their project have nothing to be compared with.
            if manifest and not (config_dir and project.has_moved(group)):
                description = f"its config_dir {group.settings.files.config_dir} is gone"
                yield create_change(description, "config_dir", "")
            return
        is_named = compile_path_patterns(sources.config_patterns)
        for path, old, new in self._find_modified_files(group, manifest, settings):
            if not is_figure(path) or is_named(path) or self._is_read(path, spec, settings):
                yield _describe_config_file(path, old, new)
        patterns = [item for item in sources.config_patterns if "*" in item or not is_figure(item)]
        if self._state.plans[spec.plan].format == 1:  # no added file counted in that format
            patterns = []
        if patterns or settings.inputs or settings.source_files:
            with contextlib.suppress(Error):  # `submit` reports a config_dir that cannot be listed
                yield from self._find_added_files(manifest, settings, patterns)

    def _find_added_files(
        self, manifest: Manifest, settings: FileSettings, patterns: list[str]
    ) -> Iterator[Change]:
        """A new file is a source if it is in `source_files`, in an input, or matches `patterns`."""
        config_dir, is_named = settings.config_dir or "", compile_path_patterns(patterns)
        lister = self.project.get_lister(config_dir, settings.inputs)
        input_by_path = lister.list_files(settings.source_files).files
        for path in sorted(input_by_path.keys() - manifest.keys()):
            is_in_input = manifest.get(input_by_path[path]) == INPUT_DIRECTORY_ENTRY
            if settings.source_files or is_in_input or is_named(path):
                version = self.project.reader.read_version(f"{config_dir}/{path}")
                yield _describe_config_file(path, "", version)

    def _find_modified_files(
        self, group: SettingsGroup, manifest: Manifest, settings: FileSettings
    ) -> list[tuple[str, str, str]]:
        """Return the path, the stored version and the current version of each."""
        config_dir, read_version = settings.config_dir or "", self.project.reader.read_version
        modified_files = [
            (path, old, new)
            for path, old in manifest.items()
            if old not in DIRECTORY_ENTRIES
            and (new := read_version(f"{config_dir}/{path}", old)) != old
        ]
        patterns = split_patterns(settings.source_files, config_dir) if modified_files else []
        if patterns and "." not in patterns:
            is_selected = compile_path_patterns(patterns)
            return [item for item in modified_files if item[0] in patterns or is_selected(item[0])]
        return modified_files

    def _is_read(self, figure_path: str, spec: RunSpec, settings: FileSettings) -> bool:
        project, group = self.project, self._state.get_group(spec)
        snapshot_directory = get_ledger_path(project.dest_dir, "snapshots", group.snapshot)
        real_path = os.path.realpath(f"{snapshot_directory}/{figure_path}")
        is_input = not is_within(real_path, snapshot_directory)
        if settings.source_files or is_input or not has_project_as_config_dir(group):
            return True
        paths = [f"{snapshot_directory}/{path}" for path in self.baseline.get_manifest(group)]
        for path, version in self.baseline.get_sources(spec).modules.values():
            paths.append(get_module_snapshot_path(project.dest_dir, path, version))
        return is_figure_referenced(figure_path, paths)

    def find_snapshot_changes(self, spec: RunSpec, new_group: SettingsGroup) -> list[Change]:
        """Compare with another stored snapshot, which a run passes on to those that it submits."""

        def compare_manifests() -> Iterator[Change]:
            new_manifest = self.baseline.get_manifest(new_group)
            for path, old in self.baseline.get_manifest(group).items():
                if old not in DIRECTORY_ENTRIES and (new := new_manifest.get(path, "")) != old:
                    yield _describe_config_file(path, old, new)

        group = self._state.get_group(spec)
        return self._memoize((group.snapshot, new_group.snapshot), compare_manifests)

    def find_named_file_changes(
        self, spec: RunSpec, record: RunRecord, settings: FileSettings
    ) -> list[Change]:
        """A run that has not started is going to read the files themselves, so none has changed."""
        sources, group = self.baseline.get_sources(spec), self._state.get_group(spec)
        has_new_patterns = settings.source_files != group.stored_settings.source_files
        has_files = sources is not NO_SOURCES or record.file_versions or has_new_patterns
        if record.started is None or not has_files:
            return []

        def compare_files() -> Iterator[Change]:
            project, versions = self.project, sources.files | dict(record.file_versions)
            patterns = list(sources.globs)
            with contextlib.suppress(Error):  # `submit` reports these
                if has_new_patterns:
                    patterns += find_outside_patterns(
                        project, self._apply_settings(group, settings)
                    )
                for pattern in patterns:
                    for path, version in self._list_matching_files(pattern).items():
                        if path not in versions:
                            yield _describe_file(project.format_path(path), path, "", version)
            for path, old in versions.items():
                full_path = project.get_full_path(path)
                if old and (new := project.reader.read_version(full_path, old)) != old:
                    yield _describe_file(project.format_path(path), path, old, new)

        new_patterns_key = (spec.plan, spec.group_index, settings) if has_new_patterns else None
        return self._memoize((id(sources), record.file_versions, new_patterns_key), compare_files)

    def _apply_settings(self, group: SettingsGroup, settings: FileSettings) -> SettingsGroup:
        stored_settings = replace(group.stored_settings, **msgspec.structs.asdict(settings))
        directory = self.project.locate_project_directory(group)
        return replace(group, stored_settings=stored_settings, project_directory=directory)

    def find_module_changes(self, spec: RunSpec, call: FunctionCall | None) -> list[Change]:
        """`call` has the modules' current paths, if the frame holds the function itself."""
        sources = self.baseline.get_sources(spec)
        if not (sources.modules or call):
            return []

        def compare_modules() -> Iterator[Change]:
            self._keyed_objects.append(call)
            project, group = self.project, self._state.get_group(spec)
            current_paths = call.modules if call else {}
            for name, (path, old) in sources.modules.items():
                path = current_paths.get(name) or project.locate_path(group, path)
                if (new := project.reader.read_version(path, old)) != old:
                    if new or call or not project.has_moved(group):
                        yield _describe_file(project.format_path(path), f"module {name}", old, new)
            for name, digest in call.object_digests.items() if call else ():
                if sources.object_digests.get(name, digest) != digest:
                    yield create_change(f"the value of {name} changed", f"object {name}", digest)

        return self._memoize((id(sources), id(call), spec.plan), compare_modules)
