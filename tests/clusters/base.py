"""The lifecycle that the temporary Slurm and HTCondor clusters share."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path


class TemporaryCluster:
    """A context manager that runs `script_path start` on entry and `script_path stop` on exit."""

    def __init__(self, script_path, directory_prefix):
        self._script_path = script_path
        self.directory = Path(tempfile.mkdtemp(prefix=directory_prefix))
        self.directory.chmod(0o755)  # munged and the unprivileged pool user require this
        self.script_variables = {}  # added to the script's environment

    def __enter__(self):
        self._run_script("start")
        return self

    def __exit__(self, *_):
        self._run_script("stop")
        shutil.rmtree(self.directory, ignore_errors=True)

    def _run_script(self, action):
        command, environment = [self._script_path, action], os.environ | self.script_variables
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
