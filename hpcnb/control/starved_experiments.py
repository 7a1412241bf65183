"""A registry of the user's experiments that have ready runs, no job, and no free queue slot.

No job of theirs can call `advance`, so each job of any experiment does that as it exits.
"""

import contextlib
import os
import zlib

from hpcnb.control.view import BackendView
from hpcnb.system import files

_STOPPED_SUFFIX = ".stopped"


class StarvedExperiments:
    """The registry in `shared_directory`, as the experiment of `view` uses it."""

    def __init__(self, shared_directory: str, view: BackendView) -> None:
        self._directory = os.path.join(shared_directory, "starved")
        os.makedirs(self._directory, exist_ok=True)
        self._dest_dir = os.fsencode(view.dest_dir)
        self._own_path = f"{self._directory}/{zlib.crc32(self._dest_dir):08x}.{view.plan.time}"

    def set_starved(self, is_starved: bool) -> None:
        if not is_starved:
            files.remove_if_exists(self._own_path)
        elif not os.path.exists(self._own_path):
            files.write_atomically(self._own_path, self._dest_dir)

    def _list_other_entries(self) -> list[str]:
        paths = (f"{self._directory}/{name}" for name in files.list_visible_names(self._directory))
        return sorted(
            path for path in paths if path != self._own_path and not path.endswith(_STOPPED_SUFFIX)
        )

    def pop_other_experiments(self) -> list[str]:
        """Return their `dest_dir`s. One that is still starved after `advance` registers again."""
        dest_dirs = []
        for path in self._list_other_entries():
            with contextlib.suppress(FileNotFoundError):
                dest_dirs.append(os.fsdecode(files.read_bytes(path)))
                files.remove_if_exists(path)
        return dest_dirs

    def stop_other_experiments(self) -> None:
        for path in self._list_other_entries():
            with contextlib.suppress(FileNotFoundError):
                os.rename(path, path + _STOPPED_SUFFIX)

    def is_stop_requested(self) -> bool:
        return os.path.exists(self._own_path + _STOPPED_SUFFIX)

    def clear_stop_request(self) -> None:
        files.remove_if_exists(self._own_path + _STOPPED_SUFFIX)
