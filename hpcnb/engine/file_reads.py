"""Logging the files outside `dest_dir` that a function opens, whose paths it may have computed."""

import functools
import json
import os
import sys
from types import FrameType
lazy from typing import Any

from hpcnb.runs.layout import READS_FILE
from hpcnb.system import files
lazy from hpcnb.experiment.credentials import choose_version_scheme
lazy from hpcnb.experiment.file_versions import ABSENT, VersionReader, is_system_path
lazy from hpcnb.ledger.digest_cache import read_digest_cache

MAX_LOGGED_READS = 1000
PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))
_LIBRARY_PREFIXES = (
    f"{PACKAGE_DIRECTORY}/",
    *(
        f"{prefix}/{name}/"
        for prefix in {sys.prefix, sys.base_prefix}
        for name in ("lib", "lib64", "share/zoneinfo", "ssl", "fonts")
    ),
)
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR


def _is_incidental(frame: FrameType | None) -> bool:
    """Return whether an open is hpcnb's own, as in a `submit`, or only shows a line of source."""
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in ("hpcnb", "linecache"):
            return True
        if package not in sys.stdlib_module_names and not is_system_path(frame.f_code.co_filename):
            return False  # the user's code
        frame = frame.f_back
    return False


class ReadLogger:
    """An audit hook. Each line of its log is a path and its version, or ABSENT once it is written.

    Lines are appended at once, so that forked workers and a killed run are covered too. A later
    run in the same process may use what an earlier one read, so its log starts with those lines.
    """

    def __init__(self) -> None:
        self._log_path = self._dest_dir = ""
        self._ignored_prefixes: tuple[str, ...] = ()
        self._stored_paths: dict[str, str] = {}
        self._written_paths: set[str] = set()
        self._versions: dict[str, str] = {}  # by stored path
        self._has_new_reads = False
        self.reading_run_count = 0  # the runs that have read a file that no earlier one had

    @property
    def read_paths(self) -> list[str]:
        return list(self._versions)

    def install_hook(self, dest_dir: str) -> None:
        self._dest_dir = dest_dir
        self.start_run("")
        sys.addaudithook(self._observe_event)

    def start_run(self, run_directory: str) -> None:
        self._log_path = run_directory and f"{run_directory}/{READS_FILE}"
        directories = run_directory or self._dest_dir, self._dest_dir
        self._ignored_prefixes = (*_LIBRARY_PREFIXES, *(f"{path}/" for path in directories))
        self._stored_paths, self._written_paths, self._has_new_reads = {}, set(), False
        if self._versions:
            self._write_lines(self._versions)

    @functools.cached_property
    def _reader(self) -> VersionReader:
        return VersionReader(read_digest_cache(self._dest_dir))

    def _observe_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._log_access(arguments[0], bool(arguments[2] & _WRITE_FLAGS))
        elif event in ("os.rename", "os.remove"):
            for path in arguments[: 2 if event == "os.rename" else 1]:
                self._log_access(path, is_write=True)

    def _log_access(self, raw_path: object, is_write: bool) -> None:
        if not isinstance(raw_path, str | bytes | os.PathLike):
            return  # a file descriptor
        if type(raw_path) is str and raw_path.startswith(self._ignored_prefixes):
            if ".." not in raw_path:
                return
        path = os.path.abspath(given_path := os.fsdecode(raw_path))
        if path.startswith(self._ignored_prefixes) or path in self._written_paths:
            return
        # Hidden directories hold libraries' caches and settings.
        directories = os.path.relpath(path, self._dest_dir).split("/")[:-1]
        if any(name.startswith(".") and name != ".." for name in directories):
            return
        if path.endswith(".pyc") or _is_incidental(sys._getframe(2)):
            return
        if is_write:
            self._written_paths.add(path)
            if path in self._stored_paths:
                self._append_line(self._stored_paths[path], ABSENT)
        elif path not in self._stored_paths and len(self._stored_paths) < MAX_LOGGED_READS:
            if is_system_path(path) or files.is_within(os.path.realpath(path), self._dest_dir):
                return
            if version := self._reader.read_version(path, choose_version_scheme(path)):
                is_absolute = os.path.isabs(given_path)
                self._stored_paths[path] = (
                    path if is_absolute else os.path.relpath(path, self._dest_dir)
                )
                self._append_line(self._stored_paths[path], version)

    def _append_line(self, path: str, version: str) -> None:
        if not path.isprintable() or self._versions.get(path) == version:  # the ledger stores text
            return
        self._write_lines({path: version})
        if version == ABSENT:
            self._versions.pop(path, None)
        else:
            self._versions[path] = version
            self.reading_run_count += not self._has_new_reads
            self._has_new_reads = True

    def _write_lines(self, versions: dict[str, str]) -> None:
        if self._log_path:
            with open(self._log_path, "a") as log:
                log.writelines(json.dumps(item) + "\n" for item in versions.items())


READ_LOGGER = ReadLogger()


def pop_logged_reads(run_directory: str) -> dict[str, str]:
    """Return the version of each file that a segment read, and delete its log."""
    versions: dict[str, str] = {}
    if not os.access(path := f"{run_directory}/{READS_FILE}", os.F_OK):
        return versions
    for line in files.read_tail(path, None).splitlines(True):
        if line.endswith("\n"):
            read_path, version = json.loads(line)
            versions[read_path] = version and versions.get(read_path, version)
    files.remove_if_exists(path)
    return versions
