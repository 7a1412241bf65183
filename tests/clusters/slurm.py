"""A temporary Slurm cluster on loopback, with a private directory and private ports."""

import errno
import os
import random
import shutil
import socket
import subprocess
from pathlib import Path

from clusters.base import TemporaryCluster
from support import require_dependency, wait_until

SCRIPT_PATH = Path(__file__).with_name("slurm-up.sh")


def find_free_ports(port_count):
    """Return the first of `port_count` consecutive unused ports below the ephemeral range."""
    while True:
        first_port = random.SystemRandom().randrange(17000, 30000, 10)
        if all(map(_is_port_unused, range(first_port, first_port + port_count))):
            return first_port


def _is_port_unused(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


class SlurmCluster(TemporaryCluster):
    """Two nodes. `accounting` adds slurmdbd, and `extra_config` is appended to slurm.conf."""

    def __init__(self, accounting=False, extra_config=""):
        daemon_path = shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin")
        can_start = daemon_path and os.geteuid() == 0
        require_dependency(can_start, "Slurm's daemons, and root to start them")
        super().__init__(SCRIPT_PATH, "hpcnb-slurm-")
        cluster_directory = self.directory / "c"  # short, because it contains Unix sockets
        self.config_path = str(cluster_directory / "slurm.conf")
        self.script_variables = {
            "CLUSTER_DIR": str(cluster_directory),
            "BASE_PORT": str(find_free_ports(4)),
            "ACCOUNTING": "1" if accounting else "0",
            "GPUS": "2",
            "EXTRA_CONF": extra_config,
        }

    def run_command(self, *command):
        """Run a Slurm command against this cluster, and return its output."""
        environment = os.environ | {"SLURM_CONF": self.config_path}
        return subprocess.check_output(command, env=environment, text=True)

    def list_jobs(self, output_format="%i"):
        """Return one line of `squeue` for each job or array element."""
        return self.run_command("squeue", "-h", "-r", "-o", output_format).splitlines()

    def cancel_all_jobs(self):
        """Cancel jobs until the queue is empty."""

        def cancel_and_check():
            self.run_command("scancel", "--user=root")
            return not self.list_jobs()

        wait_until(cancel_and_check, interval=0.2)
