"""A temporary HTCondor pool on loopback, which runs as an unprivileged user."""

import os
import subprocess
from pathlib import Path

from clusters.base import TemporaryCluster
from support import require_dependency

SCRIPT_PATH = Path(__file__).with_name("condor-up.sh")
USER = "hpcnbtest"
INSTALL_ROOT = (
    os.environ.get("CONDOR_ROOT") or f"{os.environ.get('TMPDIR', '/tmp')}/hpcnb-test/condor-root"
)

BASE_CONFIG = "MAX_JOBS_PER_SUBMISSION = 8\n"
# The slots advertise another file system domain. For each job in the vanilla universe (5), a
# wrapper mounts an empty file system over the hidden directories.
NO_SHARED_FILES_CONFIG = """
STARTD.FILESYSTEM_DOMAIN = elsewhere
STARTER.FILESYSTEM_DOMAIN = elsewhere
USER_JOB_WRAPPER = {wrapper_path}
"""
WRAPPER_SCRIPT = """#!/bin/sh
grep -qx 'JobUniverse = 5' "$_CONDOR_JOB_AD" || exec "$@"
exec unshare -Urm /bin/sh -c '{mount_commands} && exec "$@"' sh "$@"
"""


def require_condor():
    is_installed = Path(INSTALL_ROOT, "opt/condor/.installed").exists()
    description = f"root, and HTCondor from `{SCRIPT_PATH.name} install`"
    require_dependency(is_installed and os.geteuid() == 0, description)
    # Tests look up the user before a pool starts.
    subprocess.run([SCRIPT_PATH, "add-user"], check=True)


class CondorPool(TemporaryCluster):
    """With `hidden_directories`, which jobs cannot access, the pool has no shared file system."""

    def __init__(self, hidden_directories=()):
        super().__init__(SCRIPT_PATH, "hpcnb-condor-")
        config = BASE_CONFIG
        if hidden_directories:
            wrapper_path = self._write_job_wrapper(hidden_directories)
            config += NO_SHARED_FILES_CONFIG.format(wrapper_path=wrapper_path)
        pool_directory = self.directory / "pool"
        self.script_variables = {
            "POOL_DIR": str(pool_directory),
            "POOL_USER": USER,
            "EXTRA_CONF": config,
        }
        self.bin_directory = f"{INSTALL_ROOT}/opt/condor/bin"
        self.environment = {"CONDOR_CONFIG": f"{pool_directory}/condor_config"}

    def _write_job_wrapper(self, hidden_directories):
        mount_commands = " && ".join(f'mount -t tmpfs none "{path}"' for path in hidden_directories)
        wrapper_path = self.directory / "wrapper"
        wrapper_path.write_text(WRAPPER_SCRIPT.format(mount_commands=mount_commands))
        wrapper_path.chmod(0o755)
        return wrapper_path
