"""The user's files as one request sees them, also after the project has been moved."""

import functools
import os
import weakref
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from hpcnb.experiment.definitions import DefinitionBatch, RunDefinition
from hpcnb.experiment.file_versions import DigestCache, VersionReader
from hpcnb.experiment.settings import FILE_SETTING_KEYS, FileSettings
from hpcnb.ledger.digest_cache import read_digest_cache, write_digest_cache
from hpcnb.ledger.records import SettingsGroup
from hpcnb.ledger.store import Ledger
from hpcnb.service.sources.images import read_image_version
from hpcnb.service.sources.listing import ConfigLister
from hpcnb.system.files import expand_path, is_within, resolve_path

_MIN_SAVED_BYTES = 2**20
_digest_caches: weakref.WeakKeyDictionary[Ledger, DigestCache] = weakref.WeakKeyDictionary()


def find_edited_columns(group: SettingsGroup, columns: Mapping[str, Any]) -> dict[str, Any]:
    """A column counts only if it was edited; otherwise it would undo an earlier keyword."""
    stored_values = group.stored_settings
    return {
        key: value
        for key, value in columns.items()
        if value not in (group.columns.get(key), getattr(stored_values, key))
    }


class Project:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.dest_dir = ledger, ledger.dest_dir
        self.working_directory = os.getcwd()
        if ledger not in _digest_caches:
            _digest_caches[ledger] = read_digest_cache(ledger.dest_dir)
        self.reader = VersionReader(_digest_caches[ledger])
        self._listers: dict[tuple[str, str], ConfigLister] = {}
        self.read_image_version = functools.cache(
            functools.partial(read_image_version, self.reader)
        )

    def save_digests(self) -> None:
        """A few small files are hashed again sooner than the cache is written."""
        if self.reader.newly_cached_bytes >= _MIN_SAVED_BYTES:
            if self.ledger.is_created() and self.ledger.is_writable():
                write_digest_cache(self.dest_dir, dict(self.reader.cache))
                self.reader.newly_cached_bytes = 0

    def get_lister(self, config_dir: str, inputs: str) -> ConfigLister:
        if (key := (config_dir, inputs)) not in self._listers:
            self._listers[key] = ConfigLister(config_dir, self.dest_dir, inputs)
        return self._listers[key]

    def has_moved(self, group: SettingsGroup) -> bool:
        return group.stored_settings.dest_dir != self.dest_dir

    def locate_path(self, group: SettingsGroup, path: str, prefers_cwd: bool = False) -> str:
        """Return where a path that was stored with `group` is now.

        It may have moved with `dest_dir`, or with the working directory from which it was
        submitted. `prefers_cwd` selects the latter even if the stored path still exists.
        """
        stored_dest_dir = group.stored_settings.dest_dir
        candidates = [path]
        if is_within(path, project_directory := get_project_directory(group)):
            if not is_within(self.working_directory, self.dest_dir):
                relative_path = os.path.relpath(path, project_directory)
                rank = 0 if prefers_cwd and relative_path != "." else 1
                candidates.insert(rank, os.path.join(self.working_directory, relative_path))
        if stored_dest_dir != self.dest_dir:
            moved_path = os.path.normpath(
                f"{self.dest_dir}/{os.path.relpath(path, stored_dest_dir)}"
            )
            # An ancestor of dest_dir exists wherever that is moved, which proves nothing.
            is_likely = not is_within(stored_dest_dir, path) or moved_path == self.working_directory
            candidates.insert(0 if is_likely else len(candidates), moved_path)
        return next(filter(self.reader.stat_path, map(os.path.normpath, candidates)), path)

    def locate_project_directory(self, group: SettingsGroup) -> str:
        return self.locate_path(group, get_project_directory(group))

    def find_current_settings(
        self, group: SettingsGroup, columns: Mapping[str, Any]
    ) -> FileSettings:
        """Return the file settings of a submitted run whose row now has `columns`."""
        edits = find_edited_columns(group, columns)
        settings = replace(
            group.settings.files, **{key: edits[key] for key in FILE_SETTING_KEYS if key in edits}
        )
        if image := settings.container_image:
            if "container_image" in edits:
                image = os.path.abspath(expand_path(image))
            else:
                image = self._locate_setting_path(group, columns, "container_image", image)
            settings = replace(settings, container_image=image)
        if not (config_dir := settings.config_dir):
            return settings
        if "config_dir" in edits:
            return replace(settings, config_dir=resolve_path(config_dir))
        config_dir = self._locate_setting_path(group, columns, "config_dir", config_dir)
        return replace(settings, config_dir=config_dir)

    def _locate_setting_path(
        self, group: SettingsGroup, columns: Mapping[str, Any], key: str, stored_path: str
    ) -> str:
        is_pinned = group.columns.get(key, "").startswith(("/", "~", "$"))
        if is_pinned and self.reader.stat_path(stored_path):
            return stored_path
        # A status frame has the stored path. Any other frame belongs to the working directory.
        return self.locate_path(group, stored_path, columns.get(key) != stored_path)

    def get_full_path(self, stored_path: str) -> str:
        return os.path.normpath(os.path.join(self.dest_dir, stored_path))

    def format_path(self, path: str) -> str:
        """Return a stored path for a message: relative to the working directory if it is in it."""
        path = self.get_full_path(path)
        if is_within(path, self.working_directory):
            return os.path.relpath(path, self.working_directory)
        return path


class CurrentSettings:
    """The file settings that a request's rows now have. Each combination is resolved once."""

    def __init__(
        self, project: Project, batch: DefinitionBatch, overrides: Mapping[str, Any]
    ) -> None:
        self._project, self._batch, self._overrides = project, batch, dict(overrides)
        self._settings: dict[tuple[int, int], FileSettings] = {}

    def find_settings(self, group: SettingsGroup, definition: RunDefinition) -> FileSettings:
        """`group` is a stored one, which the ledger's state keeps alive."""
        if (key := (id(group), definition.settings_index)) not in self._settings:
            columns = self._batch.column_settings[definition.settings_index] | self._overrides
            self._settings[key] = self._project.find_current_settings(group, columns)
        return self._settings[key]


def get_project_directory(group: SettingsGroup) -> str:
    """Format 1 did not store it, but its default `dest_dir` is directly in it."""
    return group.project_directory or os.path.dirname(group.stored_settings.dest_dir)


def has_project_as_config_dir(group: SettingsGroup) -> bool:
    """Return whether config_dir holds the working directory or dest_dir, as `config_dir .` does."""
    directories = get_project_directory(group), group.stored_settings.dest_dir
    config_dir = group.stored_settings.config_dir
    return any(config_dir and is_within(directory, config_dir) for directory in directories)
