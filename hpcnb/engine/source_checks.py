"""What an engine verifies and records of the files that a run reads from outside its directory."""

import functools
import os
import time

from hpcnb.engine.file_reads import pop_logged_reads
from hpcnb.experiment.file_versions import ABSENT, DigestCache, VersionReader, expand_glob
from hpcnb.ledger.digest_cache import read_digest_cache
from hpcnb.ledger.manifest import RunAssignment
from hpcnb.ledger.paths import get_ledger_path
from hpcnb.runs.inputs import InputVersions, find_modified_input, read_input_versions
from hpcnb.runs.states import RunState
from hpcnb.system import files
from hpcnb.system.client_cache import refresh_directory

_MIXED_VERSIONS = "mixed"  # segments read different versions, so it equals no file's version
_PARENT_CHECK_SECONDS = 5  # for how long children with the same parents share one check


class SourceChecker:
    """One engine's checks, which share their caches."""

    def __init__(self, dest_dir: str) -> None:
        self._dest_dir = dest_dir
        self._input_versions: dict[str, InputVersions] = {}
        self._checked_parents: tuple[tuple[str, ...], float, str] = (), 0, os.devnull

    @functools.cached_property
    def _digest_cache(self) -> DigestCache:
        return read_digest_cache(self._dest_dir)

    def find_modified_input(self, assignment: RunAssignment) -> str:
        """Return the path of an input that no longer has its submitted version, or ""."""
        if (snapshot := assignment.group.snapshot) not in self._input_versions:
            self._input_versions[snapshot] = read_input_versions(self._dest_dir, snapshot)
        reader = VersionReader(self._digest_cache)
        return find_modified_input(self._input_versions[snapshot], reader)

    def write_parents_file(self, parents: tuple[str, ...]) -> str:
        """Return the file that lists the parents' directories, all of which must exist."""
        checked_parents, check_time, path = self._checked_parents
        if parents is checked_parents and time.monotonic() - check_time < _PARENT_CHECK_SECONDS:
            return path
        directories = [f"{self._dest_dir}/{run}" for run in parents]
        refresh_directory(self._dest_dir)  # a cached name may refer to what is now a backup
        for directory in directories:
            refresh_directory(directory)
            if not os.path.isdir(directory):
                raise MissingParentError(os.path.basename(directory))
        data = os.fsencode("".join(f"{directory}\n" for directory in directories))
        directory = get_ledger_path(self._dest_dir, "parents")
        name = files.retry_transient_errors(files.store_by_digest, directory, data, durable=False)
        self._checked_parents = parents, time.monotonic(), f"{directory}/{name}"
        return f"{directory}/{name}"

    def create_file_recorder(self, assignment: RunAssignment) -> NamedFileRecorder:
        return NamedFileRecorder(self._dest_dir, assignment, self._digest_cache)


class MissingParentError(Exception):
    """The argument is a parent whose directory does not exist."""


class NamedFileRecorder:
    """Records, for one segment, the version of each named file where the plan has another."""

    def __init__(self, dest_dir: str, assignment: RunAssignment, cache: DigestCache) -> None:
        self._dest_dir, self._sources = dest_dir, assignment.sources
        self._run_directory = f"{dest_dir}/{assignment.record.run}"
        self._is_function = bool(assignment.program.function)
        self._start_reader = VersionReader(cache)

    def record_start(self, run: RunState) -> RunState:
        planned_versions = self._sources.files
        if not (planned_versions or self._sources.globs or run.attempt.file_versions):
            return run
        versions = planned_versions | dict(run.attempt.file_versions)
        for pattern in self._sources.globs:
            versions = dict.fromkeys(expand_glob(pattern, self._dest_dir), ABSENT) | versions
        for path, version in versions.items():
            current = self._start_reader.read_version(os.path.join(self._dest_dir, path), version)
            if run.attempt.segment == 1:
                versions[path] = current
            elif version and current != version:
                versions[path] = _MIXED_VERSIONS
        return self._store_versions(run, versions)

    def record_end(self, run: RunState) -> RunState:
        """A possible output that has changed since the start was written by the run."""
        logged_reads = pop_logged_reads(self._run_directory) if self._is_function else {}
        if not (logged_reads or self._sources.possible_outputs):
            return run
        versions, end_reader = dict(run.attempt.file_versions), VersionReader({})
        for path in self._sources.possible_outputs:
            full_path = os.path.join(self._dest_dir, path)
            if start := self._start_reader.stat_path(full_path):
                end = end_reader.stat_path(full_path)
                if not end or (end.st_ctime_ns, end.st_size) != (start.st_ctime_ns, start.st_size):
                    versions[path] = ABSENT
        self._add_logged_reads(versions, logged_reads, end_reader)
        return self._store_versions(run, versions)

    def _add_logged_reads(
        self, versions: dict[str, str], logged_reads: dict[str, str], end_reader: VersionReader
    ) -> None:
        """The log shows which files a function read and which it wrote, so nothing is inferred."""
        module_paths = {path for path, _ in self._sources.modules.values()}
        for path, version in logged_reads.items():
            if not (version and end_reader.stat_path(os.path.join(self._dest_dir, path))):
                versions[path] = ABSENT  # an output, or a temporary file
            elif path not in module_paths:
                earlier_version = versions.get(path) or version
                versions[path] = version if earlier_version == version else _MIXED_VERSIONS

    def _store_versions(self, run: RunState, versions: dict[str, str]) -> RunState:
        planned_versions = self._sources.files
        differences = tuple(
            (path, version)
            for path, version in versions.items()
            if version != planned_versions.get(path, ABSENT)
        )
        return run.update_attempt(file_versions=differences)
