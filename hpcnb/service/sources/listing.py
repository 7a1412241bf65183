"""Which files of `config_dir` a run receives."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterable

import msgspec

from hpcnb.errors import Error
from hpcnb.experiment.dependencies import is_glob
from hpcnb.ledger.paths import LEDGER_DIRECTORY
from hpcnb.runs.layout import LOG_FILE
from hpcnb.system.files import is_within
lazy from hpcnb.experiment.credentials import is_credential

MAX_FILE_COUNT = 100_000

type Matcher = Callable[[str], object]


def _compile_name_patterns(*patterns: str) -> Matcher:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match


_TEMPORARY_PATTERNS = (".ipynb_checkpoints", "__pycache__", ".DS_Store", ".nfs*", ".*.swp")
_EXCLUDED_PATTERNS = (
    *_TEMPORARY_PATTERNS, "*.ipynb", ".git", ".hg", ".svn", ".*_cache", ".cache", ".hpcnb*",
    ".virtual_documents", ".jupyter_ystore.db*",
)  # fmt: skip
_is_temporary = _compile_name_patterns(*_TEMPORARY_PATTERNS)
_is_excluded = _compile_name_patterns(*_EXCLUDED_PATTERNS)
_is_excluded_at_top = _compile_name_patterns(
    *_EXCLUDED_PATTERNS, LOG_FILE, "run_list*", "*.runlist"
)
# A directory that contains one of these is a results directory, an environment or a cache.
_EXCLUSION_MARKERS = (LEDGER_DIRECTORY, "pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


def split_patterns(text: str, config_dir: str) -> list[str]:
    """Split a setting's globs. Those within `config_dir` become relative to it."""
    items = filter(None, os.path.expandvars(text).split(","))
    patterns = (os.path.normpath(os.path.expanduser(item)) for item in items)
    return [
        os.path.relpath(pattern, config_dir)
        if config_dir and is_within(pattern, config_dir)
        else pattern
        for pattern in patterns
    ]


def compile_path_patterns(patterns: Iterable[str]) -> Matcher:
    """Return a test for the paths that shell globs match, and for all that is below a match."""
    expressions = [
        glob.translate(variant.removeprefix("./"), recursive=True, include_hidden=True)
        for pattern in patterns
        for variant in (pattern, f"{pattern}/**")
    ]
    return re.compile("|".join(expressions) or "(?!)").match


class ConfigListing(msgspec.Struct):
    """Paths are relative to `config_dir`."""

    directories: dict[str, None] = {}  # each after its parent
    files: dict[str, str] = {}  # the input that each one is or belongs to, or ""
    inputs: dict[str, bool] = {}  # for each input, whether all of its files are listed
    credential_directories: list[str] = []
    unmatched_patterns: list[str] = []  # of `source_files`, which may name files elsewhere


class ConfigLister:
    """Lists one `config_dir` for one value of `inputs`. Each directory is read once."""

    def __init__(self, config_dir: str, dest_dir: str, inputs: str) -> None:
        self._source, self._dest_dir = config_dir, dest_dir
        self.input_patterns = split_patterns(inputs, config_dir)
        self._is_input = _compile_name_patterns(*self.input_patterns)
        self._entries: dict[str, list[os.DirEntry[str]]] = {}
        self._listings: dict[str, ConfigListing] = {}

    def list_files(self, source_files: str) -> ConfigListing:
        if source_files not in self._listings:
            listing = ConfigListing()
            try:
                for pattern in split_patterns(source_files, self._source) or ["."]:
                    self._add_pattern(listing, pattern)
            except OSError as error:
                raise Error(f"config_dir {self._source} cannot be read: {error}") from None
            self._listings[source_files] = listing
        return self._listings[source_files]

    def _add_pattern(self, listing: ConfigListing, pattern: str) -> None:
        if pattern == ".":
            self._add_tree(listing, "", "")
            return
        if pattern.startswith(("/", "../")):
            paths = []
        elif os.path.exists(f"{self._source}/{pattern}"):
            paths = [pattern]
        elif "**" in pattern:  # `glob` would descend into dest_dir and into environments
            paths = list(filter(compile_path_patterns([pattern]), self.list_files("").files))
        elif is_glob(pattern):
            paths = sorted(glob.glob(pattern, root_dir=self._source, include_hidden=True))
            paths = [path for path in paths if self._is_eligible(path)]
        else:
            paths = []
        if not paths:
            listing.unmatched_patterns.append(pattern)
        for path in paths:
            self._add_selected_path(listing, path)

    def _is_eligible(self, path: str) -> bool:
        """Return whether a listing of the whole directory would reach `path`."""
        parts = path.split("/")
        for count, name in enumerate(parts, 1):
            if self._is_input(prefix := "/".join(parts[:count])):
                return True
            if (_is_excluded if count > 1 else _is_excluded_at_top)(name):
                return False
            if self._has_exclusion_marker(f"{self._source}/{prefix}"):
                return False
        return True

    def _add_selected_path(self, listing: ConfigListing, path: str) -> None:
        parts = path.split("/")
        prefixes = ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]
        if any(prefix in listing.inputs for prefix in prefixes):
            return
        listing.directories.update(dict.fromkeys(prefixes[:-1]))
        self._add_entry(listing, path, any(map(self._is_input, prefixes)))

    def _add_entry(self, listing: ConfigListing, path: str, is_input: bool) -> None:
        input_root = path if is_input else ""
        if is_input:
            listing.inputs[path] = True
            for directory in [name for name in listing.directories if is_within(name, path)]:
                del listing.directories[directory]  # an earlier pattern selected a part of it
            for name in [name for name in listing.inputs if name.startswith(f"{path}/")]:
                del listing.inputs[name]
        if os.path.isdir(f"{self._source}/{path}"):
            self._add_tree(listing, path, input_root)
        else:
            listing.files[path] = input_root

    def _has_exclusion_marker(self, directory: str) -> bool:
        return directory == self._dest_dir or any(
            os.path.lexists(os.path.join(directory, name)) for name in _EXCLUSION_MARKERS
        )

    def _read_directory(self, directory: str) -> list[os.DirEntry[str]]:
        if directory not in self._entries:
            entries = os.scandir(os.path.join(self._source, directory))
            self._entries[directory] = sorted(entries, key=lambda entry: entry.name)
        return self._entries[directory]

    def _add_tree(self, listing: ConfigListing, root: str, input_root: str) -> None:
        real_root, file_count = os.path.realpath(f"{self._source}/{root}"), 0
        pending: list[tuple[str, tuple[str, ...]]] = [(root, (real_root,))]
        for directory, ancestors in pending:
            if directory and not input_root:
                listing.directories[directory] = None
            is_excluded = _is_excluded if directory else _is_excluded_at_top
            for entry in self._read_directory(directory):
                path = f"{directory}/{entry.name}" if directory else entry.name
                if not input_root and self._is_input(path):
                    listing.inputs[path] = True
                    if entry.is_dir():
                        self._add_tree(listing, path, path)
                    else:
                        listing.files[path] = path
                elif (_is_temporary if input_root else is_excluded)(entry.name):
                    continue
                elif entry.is_file():
                    listing.files[path] = input_root
                    file_count += 1
                elif entry.is_dir():
                    real_path = os.path.realpath(entry.path)
                    if real_path in (self._dest_dir, *ancestors):
                        continue
                    if not input_root and is_credential(entry.name):
                        listing.credential_directories.append(path)
                    elif input_root or not self._has_exclusion_marker(real_path):
                        pending.append((path, (*ancestors, real_path)))
                if file_count > MAX_FILE_COUNT or len(pending) > MAX_FILE_COUNT:
                    if not input_root:
                        raise create_size_error(self._source, f"{MAX_FILE_COUNT:,} files")
                    listing.inputs[input_root] = False
                    return


def create_size_error(config_dir: str, limit: str) -> Error:
    return Error(
        f"config_dir {config_dir} holds over {limit}, to be copied for every run; name the large "
        "parts in `inputs` to link them, or what the runs need in `source_files`"
    )
