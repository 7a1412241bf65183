"""Slurm on the NFS guests: the controller on the server, and one node on each client."""

import subprocess

from support import wait_until

_CONFIG = """ClusterName=nfs
SlurmctldHost=server(192.0.2.1)
SlurmUser=root
AuthInfo=socket=/run/munge/socket
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdPidFile=/run/slurm/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=5
NodeName=client1 NodeAddr=192.0.2.2 CPUs=2 RealMemory=400
NodeName=client2 NodeAddr=192.0.2.3 CPUs=2 RealMemory=400
PartitionName=debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""
_START_SCRIPT = """set -e
printf '192.0.2.%s\\n' '1 server' '2 client1' '3 client2' >/run/hosts
mount --bind /run/hosts /etc/hosts

mkdir -p /run/munge /run/slurm/state /run/slurm/spool
install -m 600 "$1/munge.key" /run/munge/key
munged --force --socket=/run/munge/socket --key-file=/run/munge/key --pid-file=/run/munge/pid \
    --seed-file=/run/munge/seed --log-file=/run/munge/log
SLURM_CONF=$1/slurm.conf "$2" -L "$1/$(uname -n).slurm.log"
"""


class GuestSlurm:
    """Its daemons end with the guests."""

    def __init__(self, nfs_cluster):
        self._cluster, directory = nfs_cluster, nfs_cluster.host_directory
        self.config_path = directory / "slurm.conf"
        self.config_path.write_text(_CONFIG)
        # Otherwise slurmd looks for a mounted hierarchy, although no plugin uses one.
        (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        key_option = f"--keyfile={directory}/munge.key"
        subprocess.run(["/usr/sbin/mungekey", "--create", key_option], check=True)
        for guest in ("server", "client1", "client2"):
            daemon = "slurmctld" if guest == "server" else "slurmd"
            nfs_cluster.run_command(guest, "sh", "-c", _START_SCRIPT, "sh", directory, daemon)
        wait_until(lambda: self.run_command("sinfo", "-hNo%T") == ["idle", "idle"], interval=1)

    def run_command(self, *command):
        variable = f"SLURM_CONF={self.config_path}"
        return self._cluster.run_command("server", "env", variable, *command).splitlines()
