"""The versions of the code that surrounds a plan. They are recorded, and make nothing stale."""

import contextlib
import os
import platform
import subprocess
import sys
from pathlib import Path

import msgspec

from hpcnb.ledger.store import Ledger
from hpcnb.system import files
from hpcnb.system.log import log_os_errors

_GIT_TIMEOUT_SECONDS = 5


class Software(msgspec.Struct, frozen=True):
    python: str = ""
    packages: dict[str, str] = {}
    git_commit: str = ""
    git_dirty: bool | None = None  # whether a tracked file differed from that commit


def _list_packages() -> dict[str, str]:
    """Directory names suffice, whereas importlib.metadata would parse a file for each package."""
    packages: dict[str, str] = {}
    for directory in filter(os.path.isdir, sys.path):
        with log_os_errors(f"list {directory}"):
            for stem, suffix in map(os.path.splitext, os.listdir(directory)):
                if suffix in (".dist-info", ".egg-info") and "-" in stem:
                    name, version = stem.split("-")[:2]
                    packages.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(packages.items()))


def _read_git_status(directory: str) -> tuple[str, bool | None]:
    if any((path / ".git").exists() for path in (Path(directory), *Path(directory).parents)):
        command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
        with (
            log_os_errors("run git", FileNotFoundError),
            contextlib.suppress(subprocess.SubprocessError),
        ):
            output = subprocess.run(
                command,
                cwd=directory,
                capture_output=True,
                check=True,
                timeout=_GIT_TIMEOUT_SECONDS,
            ).stdout
            lines = output.decode(errors="replace").splitlines()
            if (commit := lines[0].removeprefix("# branch.oid ")).isalnum():
                return commit, any(not line.startswith("#") for line in lines)
    return "", None


def store_software(ledger: Ledger, project_directory: str) -> str:
    """Return the name of the stored description of this process's software."""
    git_status = _read_git_status(project_directory)
    data = msgspec.json.encode(Software(platform.python_version(), _list_packages(), *git_status))
    return files.store_by_digest(ledger.get_path("software"), data)


def read_software(ledger: Ledger, name: str) -> Software:
    if not name:
        return Software()
    return msgspec.json.decode(files.read_bytes(ledger.get_path("software", name)), type=Software)
