"""A `container_image`: its version as a source, and the settings that it excludes."""

import hashlib
import os
import shutil
import stat
import sys

from hpcnb.errors import Error
from hpcnb.experiment.file_versions import METADATA_SCHEME, VersionReader
from hpcnb.experiment.settings import Settings
from hpcnb.runs.container import RUNTIME_PROGRAMS, can_mount_directory
from hpcnb.system.log import log_os_errors


def read_image_version(reader: VersionReader, path: str) -> str:
    """A sandbox has too many files to hash, so its version covers their metadata."""
    if not reader.is_directory(path):
        return reader.read_version(path)
    digest = hashlib.sha256()
    for directory, directory_names, file_names in os.walk(path):
        directory_names.sort()
        for name in sorted(directory_names + file_names):
            with log_os_errors(f"stat {directory}/{name}", FileNotFoundError, PermissionError):
                metadata = os.lstat(f"{directory}/{name}")
                entry: list[object] = [directory.removeprefix(path), name, metadata.st_mode]
                if not stat.S_ISDIR(metadata.st_mode):
                    entry += metadata.st_size, metadata.st_mtime_ns
                digest.update(ascii(entry).encode())
    return METADATA_SCHEME + digest.hexdigest()[:32]


def check_container_settings(settings: Settings, runs_on_this_host: bool) -> None:
    if not (image := settings.files.container_image):
        return
    if not os.path.exists(image):
        raise Error(f"container_image {image} does not exist")
    if settings.execution.checkpoint == "dmtcp":
        raise Error("checkpoint dmtcp cannot be used with container_image")
    if settings.allocation.nodes > 1:
        raise Error(
            f"container_image works on one node, but nodes={settings.allocation.nodes}. Start a "
            f"container for each rank instead, as in `srun apptainer exec {image} PROGRAM`"
        )
    if runs_on_this_host and not settings.execution.setup:
        if not any(map(shutil.which, RUNTIME_PROGRAMS)):
            raise Error("container_image needs apptainer on PATH, or a `setup` that loads it")


def check_interpreter_is_mountable() -> None:
    if not can_mount_directory(sys.base_prefix):
        raise Error(
            "a function with container_image runs in this Python, which is mounted in the "
            f"container, but {sys.base_prefix} would hide the image's own. Use a Python from "
            "conda or uv, or a command that calls the image's Python"
        )
