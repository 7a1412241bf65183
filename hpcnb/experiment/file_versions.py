"""A source file's version: text that is equal for equal content, and that names its own scheme."""

import os
import stat
import time
lazy import glob
lazy import hashlib
lazy import re

lazy from hpcnb.experiment.introspection.code_summary import compute_module_digest

ABSENT = ""
METADATA_SCHEME = "stat "  # the size and the mtime, in place of a digest
SECRET_SCHEME = "secret "  # a digest that is too slow for guessing a password from it
CODE_SCHEME = "code "  # of a Python module, without its comments, docstrings and formatting
MAX_HASHED_BYTES = 256 * 2**20

type DigestCache = dict[str, tuple[int, int, int, str]]  # size, mtime, ctime and version, by path


def format_metadata_version(metadata: os.stat_result) -> str:
    return f"{METADATA_SCHEME}{metadata.st_size} {metadata.st_mtime_ns}"


def is_settled(metadata: os.stat_result) -> bool:
    """Return whether any later write changes the ctime, given the file system's resolution."""
    resolution_seconds = 0.1 if metadata.st_ctime_ns % 10**9 else 2
    return time.time() - metadata.st_ctime > resolution_seconds


def expand_glob(pattern: str, root_directory: str) -> list[str]:
    """Return the matches, of any type. They are relative to `root_directory` if `pattern` is."""
    prefix = ""
    while pattern.startswith("../"):  # `root_directory` may not exist yet
        prefix, pattern = f"{prefix}../", pattern.removeprefix("../")
        root_directory = os.path.dirname(root_directory)
    paths = glob.glob(pattern, root_dir=root_directory, recursive=True)
    return sorted(prefix + path for path in paths)


def is_system_path(path: str) -> bool:
    """Return whether an absolute path belongs to the system or to an installed package."""
    system_directories = r"proc|sys|dev|etc|s?bin|lib\w*|usr/(local/)?(s?bin|lib\w*|share)"
    return bool(re.match(rf"/({system_directories})/|.*/(site|dist)-packages/", path))


def _get_digest_scheme(version: str) -> str:
    return version[: version.find(" ") + 1]


def _hash_file(path: str, metadata: os.stat_result, scheme: str) -> str:
    with open(path, "rb") as file:
        if scheme == CODE_SCHEME:
            return CODE_SCHEME + compute_module_digest(file.read())[:32]
        digest = hashlib.file_digest(file, "sha256")
    if scheme == SECRET_SCHEME:
        slow_digest = hashlib.scrypt(digest.digest(), salt=b"hpcnb", n=2**14, r=8, p=1, dklen=16)
        return SECRET_SCHEME + slow_digest.hex()
    return digest.hexdigest()[:32] + ("x" if metadata.st_mode & 0o100 else "")


class VersionReader:
    """The files as of one moment: each path costs one `stat`, however often it is requested."""

    def __init__(self, cache: DigestCache) -> None:
        self.cache = cache
        self.newly_cached_bytes = 0  # what new entries save, with an allowance for each file
        self._metadata: dict[str, os.stat_result | None] = {}
        self._versions: dict[tuple[str, str], str] = {}

    def stat_path(self, path: str) -> os.stat_result | None:
        """Return None for a path that does not exist, or that cannot be reached."""
        if path not in self._metadata:
            try:
                self._metadata[path] = os.stat(path)
            except OSError, ValueError:  # a command's word is arbitrary text
                self._metadata[path] = None
        return self._metadata[path]

    def is_directory(self, path: str) -> bool:
        return (metadata := self.stat_path(path)) is not None and stat.S_ISDIR(metadata.st_mode)

    def read_version(self, path: str, scheme: str = "") -> str:
        """Return a regular file's version, or ABSENT. `scheme` may be any earlier version."""
        if (metadata := self.stat_path(path)) is None or not stat.S_ISREG(metadata.st_mode):
            return ABSENT
        if metadata.st_size > MAX_HASHED_BYTES or scheme.startswith(METADATA_SCHEME):
            return format_metadata_version(metadata)
        scheme = _get_digest_scheme(scheme)
        signature = metadata.st_size, metadata.st_mtime_ns, metadata.st_ctime_ns
        if (cached := self.cache.get(path)) and cached[:3] == signature:
            if _get_digest_scheme(cached[3]) == scheme:
                return cached[3]
        if (key := (path, scheme)) not in self._versions:
            is_cacheable = is_settled(metadata)
            try:
                self._versions[key] = _hash_file(path, metadata, scheme)
            except FileNotFoundError:
                return ABSENT
            except PermissionError:  # a program can be executable without being readable
                return format_metadata_version(metadata)
            if is_cacheable:
                self.cache[path] = *signature, self._versions[key]
                self.newly_cached_bytes += metadata.st_size + (
                    2**24 if scheme == SECRET_SCHEME else 2**14
                )
        return self._versions[key]
