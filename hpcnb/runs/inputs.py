"""The files that a snapshot's `inputs` link to, which all of its runs share."""

import msgspec

from hpcnb.experiment.file_versions import METADATA_SCHEME, VersionReader
from hpcnb.ledger.paths import get_ledger_path
from hpcnb.system import files

# By absolute path: the version by size and mtime, and the one that decides if that differs.
type InputVersions = dict[str, tuple[str, str]]


def get_input_versions_path(dest_dir: str, snapshot_name: str) -> str:
    return get_ledger_path(dest_dir, "snapshots", f"{snapshot_name}.inputs")


def read_input_versions(dest_dir: str, snapshot_name: str) -> InputVersions:
    """A snapshot of format 1 has none."""
    try:
        data = files.read_bytes(get_input_versions_path(dest_dir, snapshot_name))
    except FileNotFoundError:
        return {}
    versions: InputVersions = msgspec.json.decode(data, type=InputVersions)
    return versions


def find_modified_input(versions: InputVersions, reader: VersionReader) -> str:
    for path, (metadata_version, version) in versions.items():
        if reader.read_version(path, METADATA_SCHEME) != metadata_version:
            if reader.read_version(path, version) != version:
                return path
    return ""
