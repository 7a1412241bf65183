"""A temporary NFS server with two clients, each of which has a kernel and caches of its own."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from clusters.base import TemporaryCluster
from support import require_dependency, wait_until

SCRIPT_PATH = Path(__file__).with_name("nfs-up.sh")
REQUIRED_PROGRAMS = ("linux.uml", "rpc.nfsd", "mount.nfs", "modprobe", "ip", "mkfs.ext4")
# The guests see this host's scheduler commands, but must not use them.
_SETUP_CELL = """
import json, os, time
os.listdir()  # the cached root may predate the directory
os.chdir({directory!r})
os.environ["HPCNB_PROFILE"] = {profile_path!r}
os.environ["XDG_STATE_HOME"] = {state_directory!r}
result = None
"""


class NfsCluster(TemporaryCluster):
    """The guests are `server`, `client1` and `client2`. NFS_VERSION selects the protocol."""

    def __init__(self, export_megabytes=64):
        search_path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        is_installed = all(shutil.which(name, path=search_path) for name in REQUIRED_PROGRAMS)
        require_dependency(is_installed and not os.geteuid(), "root, and `nfs-up.sh install`")
        super().__init__(SCRIPT_PATH, "hpcnb-nfs-")
        self.host_directory = self.directory / "c"  # the guests can write to it too
        self.script_variables = {
            "CLUSTER_DIR": str(self.host_directory),
            "EXPORT_MB": str(export_megabytes),
        }
        self.profile_path = self.directory / "profile.toml"
        self.profile_path.write_text('backend = "local"\n')

    def __enter__(self):
        super().__enter__()
        self._request_numbers = itertools.count()
        variables = f"PYTHONPATH={SCRIPT_PATH.parents[1]}"
        for guest in ("client1", "client2"):
            (request_directory := self.host_directory / f"{guest}.requests").mkdir()
            server = variables, sys.executable, "-m", "clusters.nfs_fork_server", request_directory
            self.run_command(guest, "setsid", "--fork", "env", *server)
        return self

    def run_command(self, guest, *command, timeout_seconds=250):
        """Run a command in the export's root, and return its output."""
        return subprocess.check_output(
            [SCRIPT_PATH, "on", guest, *command],
            env=os.environ | self.script_variables,
            text=True,
            timeout=timeout_seconds,
        )

    def run_cells(self, guest, directory, *cells, timeout_seconds=250):
        """Execute Python in a directory of the export, and return its variable `result`."""
        setup_cell = _SETUP_CELL.format(
            directory=directory,
            profile_path=str(self.profile_path),
            state_directory=str(self.host_directory / "state"),
        )
        imports = "" if guest == "server" else "import hpcnb"
        lines = [setup_cell, imports, *map(textwrap.dedent, cells), "print(json.dumps(result))"]
        if guest == "server":
            output = self.run_command(guest, sys.executable, "-c", "\n".join(lines))
        else:
            path = self.host_directory / f"{guest}.requests" / str(next(self._request_numbers))
            path.write_text("\n".join(lines))
            path.rename(path.with_suffix(".py"))
            wait_until(path.with_suffix(".ended").exists, timeout_seconds)
            output = path.with_suffix(".out").read_text()
        assert "Traceback" not in output, output
        return json.loads(output.splitlines()[-1])
