"""A stored snapshot of `config_dir`: checking it against its manifest, and copying it to a run."""

import os
import shutil
import stat

import msgspec

from hpcnb.errors import Error
from hpcnb.ledger.paths import get_ledger_path
from hpcnb.runs.directory import stat_tree
from hpcnb.system import files
from hpcnb.system.client_cache import refresh_path


class IncompleteSnapshotError(Error):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"the snapshot of config_dir has lost {path}, as after a purge of old files; "
            "resubmit stores it again"
        )


class StoredSnapshot:
    """Raises `IncompleteSnapshotError` unless each path of the manifest exists."""

    def __init__(self, dest_dir: str, name: str) -> None:
        self._directory = get_ledger_path(dest_dir, "snapshots", name)
        try:
            self._read_entries()
        except IncompleteSnapshotError:
            refresh_path(get_ledger_path(dest_dir), f"snapshots/{name}/")  # it may be restored
            self._read_entries()

    def _read_entries(self) -> None:
        try:
            manifest = msgspec.json.decode(files.read_bytes(f"{self._directory}.json"))
        except FileNotFoundError:
            raise IncompleteSnapshotError("its manifest") from None
        self._entries = stat_tree(self._directory)
        for path in manifest:
            metadata = self._entries.get(path)
            is_stored = metadata and not stat.S_ISLNK(metadata.st_mode)
            # Any other path is a link, or below one. A credential's target is the user's own.
            if not (is_stored or os.path.lexists(f"{self._directory}/{path}")):
                raise IncompleteSnapshotError(path)

    def copy_entries(self, run_directory: str) -> None:
        mtimes = files.compute_recent_mtimes(
            {path: metadata.st_mtime_ns for path, metadata in self._entries.items()}
        )
        for path, metadata in self._entries.items():
            source, target = f"{self._directory}/{path}", f"{run_directory}/{path}"
            if stat.S_ISDIR(metadata.st_mode):
                files.retry_transient_errors(os.mkdir, target, stat.S_IMODE(metadata.st_mode))
            elif stat.S_ISLNK(metadata.st_mode):
                files.retry_transient_errors(os.symlink, os.readlink(source), target)
            else:
                files.retry_transient_errors(shutil.copy, source, target)
                os.utime(target, (mtimes[path],) * 2)
