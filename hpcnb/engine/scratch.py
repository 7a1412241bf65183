"""A copy of a run's directory on the node's own disk."""

import os
import shutil
import stat
import tempfile

from hpcnb.runs.directory import copy_entry, stat_tree
from hpcnb.runs.layout import CHECKPOINT_DIRECTORY
from hpcnb.runs.log_files import find_output_path
from hpcnb.system.files import make_temporary_path
from hpcnb.system.log import log_os_errors


class ScratchDirectory:
    """The log stays in `run_directory`, where it can be followed."""

    def __init__(self, run_directory: str, temporary_root: str | None) -> None:
        self._run_directory = run_directory
        self._parent = tempfile.mkdtemp(prefix="hpcnb-", dir=temporary_root)
        self.path = os.path.join(self._parent, os.path.basename(run_directory))
        os.mkdir(self.path)
        log_name = os.path.basename(find_output_path(run_directory))
        for name in set(os.listdir(run_directory)) - {log_name}:
            copy_entry(os.path.join(run_directory, name), os.path.join(self.path, name))
        os.symlink(os.path.join(run_directory, log_name), os.path.join(self.path, log_name))
        self._log_name = log_name
        self._initial_entries = stat_tree(self.path)

    def copy_back(self) -> None:
        """Replace each changed file atomically, and only then delete those that the run deleted."""
        entries = stat_tree(self.path)
        # The checkpoint is copied last, since it must never be newer than the other files.
        for name in sorted(entries, key=lambda name: name.startswith(CHECKPOINT_DIRECTORY)):
            current, initial = entries[name], self._initial_entries.get(name)
            target = os.path.join(self._run_directory, name)
            if stat.S_ISDIR(current.st_mode):
                os.makedirs(target, current.st_mode & 0o777 | 0o700, exist_ok=True)
            elif initial and _get_version(initial) == _get_version(current):
                continue
            elif stat.S_ISREG(current.st_mode) or stat.S_ISLNK(current.st_mode):
                temporary_path = make_temporary_path(target)
                copy_entry(os.path.join(self.path, name), temporary_path)
                os.replace(temporary_path, target)
        deleted_names = self._initial_entries.keys() - entries.keys() - {self._log_name}
        for name in sorted(deleted_names, reverse=True):
            is_directory = stat.S_ISDIR(self._initial_entries[name].st_mode)
            path = os.path.join(self._run_directory, name)
            with log_os_errors(f"delete {path}", FileNotFoundError):
                (os.rmdir if is_directory else os.unlink)(path)
        shutil.rmtree(self._parent, ignore_errors=True)


def _get_version(metadata: os.stat_result) -> tuple[int, int]:
    return metadata.st_ctime_ns, metadata.st_size
