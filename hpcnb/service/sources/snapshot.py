"""The copies that are taken at submit, so that later edits reach no waiting run."""

import contextlib
import fnmatch
import functools
import os
import shutil
from pathlib import Path

import msgspec

from hpcnb.errors import Error
from hpcnb.experiment.credentials import choose_version_scheme, is_credential
from hpcnb.experiment.dependencies import is_glob
from hpcnb.experiment.file_versions import METADATA_SCHEME, VersionReader
from hpcnb.ledger.paths import get_ledger_path, get_module_snapshot_path
from hpcnb.ledger.records import RunSources
from hpcnb.runs.inputs import InputVersions, get_input_versions_path
from hpcnb.runs.layout import SCRIPT_FILE
from hpcnb.service.sources.listing import (
    ConfigLister,
    ConfigListing,
    create_size_error,
)
from hpcnb.system import files
from hpcnb.system.durability import sync_tree

MAX_TOTAL_BYTES = 20 * 2**30
MAX_COPIED_INPUT_BYTES = 2**30
# Stored in manifests in place of a version.
DIRECTORY_ENTRY, INPUT_DIRECTORY_ENTRY = "folder", "input directory"

type Manifest = dict[str, str]  # a version for each relative path, parent directories first


def _compute_name(content: object) -> str:
    return files.compute_content_name(msgspec.json.encode(content))


class Snapshot(msgspec.Struct, frozen=True, dict=True):
    source: str
    listing: ConfigListing
    manifest: Manifest
    links: dict[str, str]  # the target of each input and credential
    byte_count: int  # of the files that are copied for each attempt

    @functools.cached_property
    def name(self) -> str:
        return _compute_name([self.manifest, self.links])


def group_input_files(listing: ConfigListing) -> dict[str, list[str]]:
    paths_by_input: dict[str, list[str]] = {root: [] for root in listing.inputs}
    for path, input_root in listing.files.items():
        if input_root:
            paths_by_input[input_root].append(path)
    return paths_by_input


def _check_config_dir(source: str, dest_dir: str) -> None:
    if not os.path.isdir(source):
        raise Error(f"config_dir {source} is not a directory")
    if source == dest_dir:
        raise Error(f"config_dir and dest_dir are both {source}; give dest_dir its own directory")


def _check_listing(source: str, lister: ConfigLister, source_files: str) -> ConfigListing:
    listing = lister.list_files(source_files)
    if SCRIPT_FILE in listing.files or SCRIPT_FILE in listing.directories:
        raise Error(f"{source}/{SCRIPT_FILE}: each run's own script has that name; rename this one")
    unmatched_patterns = [
        pattern
        for pattern in lister.input_patterns
        if not os.path.exists(os.path.join(source, pattern)) or pattern.startswith(("/", "../"))
        if not (is_glob(pattern) and (source_files or fnmatch.filter(listing.inputs, pattern)))
    ]
    if unmatched_patterns:
        raise Error(f"inputs: nothing in {source} matches {', '.join(unmatched_patterns)}")
    return listing


def scan_config_dir(
    source: str, dest_dir: str, lister: ConfigLister, source_files: str, reader: VersionReader
) -> Snapshot:
    """Describe a snapshot without storing it."""
    _check_config_dir(source, dest_dir)
    listing = _check_listing(source, lister, source_files)

    def sum_sizes(paths: list[str]) -> int:
        return sum(item.st_size for path in paths if (item := reader.stat_path(f"{source}/{path}")))

    def read_versions(paths: list[str], default_scheme: str = "") -> Manifest:
        return {
            path: reader.read_version(
                f"{source}/{path}", choose_version_scheme(path, default_scheme)
            )
            for path in paths
        }

    copied_paths = [path for path, input_root in listing.files.items() if not input_root]
    if (byte_count := sum_sizes(copied_paths)) > MAX_TOTAL_BYTES:
        raise create_size_error(source, f"{MAX_TOTAL_BYTES >> 30} GB")
    linked_paths = [*listing.credential_directories, *filter(is_credential, copied_paths)]
    links = {path: f"{source}/{path}" for path in linked_paths}
    try:
        manifest = dict.fromkeys(listing.directories, DIRECTORY_ENTRY) | read_versions(copied_paths)
        for root, paths in group_input_files(listing).items():
            is_large = not listing.inputs[root] or sum_sizes(paths) > MAX_COPIED_INPUT_BYTES
            versions = read_versions(paths, METADATA_SCHEME if is_large else "")
            manifest |= {root: INPUT_DIRECTORY_ENTRY} | versions
            if is_large or is_credential(root):
                links[root] = f"{source}/{root}"
            else:
                copy_name = _compute_name([root, versions])
                links[root] = get_ledger_path(dest_dir, "inputs", copy_name, os.path.basename(root))
        snapshot = Snapshot(source, listing, manifest, links, byte_count)
        assert snapshot.name  # its computation rejects file names that are not text
    except (OSError, UnicodeError) as error:
        raise Error(f"config_dir {source} cannot be read: {error}") from None
    return snapshot


def _copy_version(source: str, target: str, version: str, is_read_only: bool = False) -> None:
    """Copy a file atomically, as a reflink where possible, provided that it has `version`."""
    temporary_path = files.make_temporary_path(target)
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        Path(source).copy(temporary_path)
        shutil.copymode(source, temporary_path)  # with an old mtime, a purge would delete it
        checked_path = source if version.startswith(METADATA_SCHEME) else temporary_path
        if VersionReader({}).read_version(checked_path, version) != version:
            raise Error(f"{source} changed while it was being copied; submit again")
        if is_read_only:
            os.chmod(temporary_path, os.stat(temporary_path).st_mode & 0o555)
        os.replace(temporary_path, target)
    except OSError as error:
        raise Error(f"{source} cannot be copied to {target}: {error.strerror}") from None
    finally:
        files.remove_if_exists(temporary_path)


def _store_input(
    source: str, target: str, version: str, inputs_directory: str, reader: VersionReader
) -> tuple[str, str]:
    """Return the copy's entry of `InputVersions`."""
    is_hashed, expected_version = not version.startswith(METADATA_SCHEME), version
    # A file that is too large to hash is known by its mtime, so that of the copy is stored.

    name = files.compute_content_name(os.fsencode(target.removeprefix(inputs_directory)))
    version_path = f"{inputs_directory}/{name}.version"
    if not is_hashed:
        expected_version = files.read_tail(version_path, None) or version
    if is_outdated := VersionReader(reader.cache).read_version(target, version) != expected_version:
        _copy_version(source, target, version, is_read_only=True)
    elif is_hashed:
        files.renew_mtime(target)
    metadata_version = VersionReader({}).read_version(target, METADATA_SCHEME)
    if is_outdated and not is_hashed:
        files.write_atomically(version_path, metadata_version.encode())
    return metadata_version, version if is_hashed else metadata_version


def _store_inputs(
    snapshot: Snapshot, inputs_directory: str, reader: VersionReader
) -> InputVersions:
    """Create the shared copies, or repair those that a run has modified."""
    versions: InputVersions = {}
    for root, paths in group_input_files(snapshot.listing).items():
        is_copied = snapshot.links[root] != f"{snapshot.source}/{root}"
        if is_copied and snapshot.manifest[root] == INPUT_DIRECTORY_ENTRY:
            _create_directory_like(f"{snapshot.source}/{root}", snapshot.links[root])
        for path in paths:
            source, version = f"{snapshot.source}/{path}", snapshot.manifest[path]
            target = snapshot.links[root] + path.removeprefix(root)
            if is_copied and is_credential(path):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                files.remove_if_exists(target)
                os.symlink(source, target)
            elif not is_copied:
                versions[target] = reader.read_version(target, METADATA_SCHEME), version
            else:
                versions[target] = _store_input(source, target, version, inputs_directory, reader)
    return versions


def _create_directory_like(source: str, target: str) -> None:
    os.makedirs(target, os.stat(source).st_mode & 0o777 | 0o700, exist_ok=True)


def _fill_snapshot(directory: str, snapshot: Snapshot, reader: VersionReader) -> bool:
    """Create what `directory` lacks, and renew old mtimes. Return whether a file was copied."""
    for path in ("", *snapshot.listing.directories):
        _create_directory_like(f"{snapshot.source}/{path}", f"{directory}/{path}")
    for path, target in snapshot.links.items():
        with contextlib.suppress(FileExistsError):
            os.symlink(target, f"{directory}/{path}")
    source_mtimes, missing_paths, copies = {}, [], VersionReader({})
    for path, input_root in snapshot.listing.files.items():
        if not input_root and path not in snapshot.links:
            metadata = reader.stat_path(f"{snapshot.source}/{path}")
            source_mtimes[path] = metadata.st_mtime_ns if metadata else 0
            if not copies.stat_path(f"{directory}/{path}"):
                missing_paths.append(path)
    for path in missing_paths:
        _copy_version(f"{snapshot.source}/{path}", f"{directory}/{path}", snapshot.manifest[path])
    stored_metadata = (copies.stat_path(f"{directory}/{path}") for path in source_mtimes)
    if missing_paths or any(map(files.has_old_mtime, filter(None, stored_metadata))):
        for path, mtime in files.compute_recent_mtimes(source_mtimes).items():
            os.utime(f"{directory}/{path}", (mtime, mtime))
    return bool(missing_paths)


def store_snapshot(dest_dir: str, snapshot: Snapshot, reader: VersionReader) -> None:
    """Store a new snapshot, or restore what a purge has deleted of an existing one."""
    inputs_directory = get_ledger_path(dest_dir, "inputs")
    if input_versions := _store_inputs(snapshot, inputs_directory, reader):
        if os.path.isdir(inputs_directory):
            sync_tree(inputs_directory)
        data = msgspec.json.encode(input_versions)
        files.write_atomically(get_input_versions_path(dest_dir, snapshot.name), data)
    final_path = get_ledger_path(dest_dir, "snapshots", snapshot.name)
    if os.path.exists(manifest_path := f"{final_path}.json"):
        files.renew_mtime(manifest_path)
    else:
        files.write_atomically(manifest_path, msgspec.json.encode(snapshot.manifest))
    if os.path.exists(final_path):
        if _fill_snapshot(final_path, snapshot, reader):
            sync_tree(final_path)
        return
    temporary_path = files.make_temporary_path(final_path)
    try:
        _fill_snapshot(temporary_path, snapshot, reader)
        sync_tree(temporary_path)
        os.rename(temporary_path, final_path)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def store_modules(dest_dir: str, all_sources: list[RunSources]) -> None:
    modules = {*sources.modules.values() for sources in all_sources}
    targets = {module: get_module_snapshot_path(dest_dir, *module) for module in modules}
    if new_modules := [module for module in modules if not os.path.exists(targets[module])]:
        for path, version in new_modules:
            _copy_version(path, targets[path, version], version)
        sync_tree(get_ledger_path(dest_dir, "modules"))
    for path in targets.values():
        files.renew_mtime(path)


@functools.lru_cache(maxsize=2048)
def read_manifest(dest_dir: str, snapshot_name: str) -> Manifest:
    """The result is shared, and must not be modified. A name always has the same content."""
    if not snapshot_name:
        return {}
    data = files.read_bytes(get_ledger_path(dest_dir, "snapshots", f"{snapshot_name}.json"))
    manifest: Manifest = msgspec.json.decode(data, type=Manifest)
    return manifest
