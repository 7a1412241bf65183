"""Starting a logger on a node of the job."""

import os
import shutil
import sys

import msgspec

from hpcnb.recorder.allocation import Environment, Node
from hpcnb.recorder.diagnostics import TelemetryError, print_warning
from hpcnb.recorder.membership import LOGGER_VARIABLE
from hpcnb.recorder.options import LoggerOptions
from hpcnb.recorder.paths import shorten_hostname
from hpcnb.system.supervision import ChildProcess

_NODE_LOCAL_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm", "/local")
# The job's task layout, which srun would otherwise apply to the logger's step.
_TASK_LAYOUT_VARIABLES = (
    "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS_PER_NODE",
    "SLURM_DISTRIBUTION", "SLURM_HOSTFILE", "SLURM_CPU_BIND", "SLURM_CPU_BIND_LIST",
    "SLURM_CPU_BIND_TYPE",
)  # fmt: skip
# PBS starts tasks without the script's environment, and the interpreter may need these.
_PBS_FORWARDED_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME")


def find_launcher(environment: Environment) -> str | None:
    """Return the absolute path of the program that starts tasks on the job's other nodes."""
    # Slurm ships its own `pbsdsh`, and a launcher works only in the jobs of its scheduler.
    for name in ("pbs_tmrsh", "pbsdsh") if "PBS_NODEFILE" in environment else ("srun",):
        if path := shutil.which(name, path=environment.get("PATH")):
            return os.path.abspath(path)
    return None


def resolve_hpcnb_command(program: str | None, environment: Environment) -> list[str]:
    """Return the `hpcnb` command with an absolute path, because launchers do not search PATH."""
    if not program:
        return [sys.executable, "-P", "-m", "hpcnb"]
    if not (path := shutil.which(program, path=environment.get("PATH"))):
        raise TelemetryError(f"{program} is not an executable program")
    return [os.path.abspath(path)]


def warn_if_node_local(path: str, environment: Environment) -> None:
    """Print a warning if `path` is in a directory that nodes usually do not share."""
    for directory in (*_NODE_LOCAL_DIRECTORIES, environment.get("PBS_JOBFS")):
        if directory and path.startswith(f"{directory}/"):
            print_warning(f"{path} is under {directory}, which other nodes probably cannot access")


def build_logger_command(hpcnb_command: list[str], options: LoggerOptions) -> list[str]:
    """Return the command that runs a logger on the current node."""
    flags = [
        f"--{name.replace('_', '-')}={value}"
        for name, value in msgspec.structs.asdict(options).items()
        if value is not None
    ]
    return [*hpcnb_command, "telemetry", "log", *flags]


def build_remote_command(
    launcher: str,
    node: Node,
    hpcnb_command: list[str],
    options: LoggerOptions,
    environment: Environment,
) -> list[str]:
    """Return the command that runs a logger on `node` through `launcher`."""
    launcher_name = os.path.basename(launcher)
    if launcher_name != "pbsdsh":
        # pbsdsh selects a node by index, which does not guarantee the node's name.
        options = msgspec.structs.replace(options, hostname=shorten_hostname(node.name))
    command = build_logger_command(hpcnb_command, options)
    if launcher_name == "srun":
        layout_flags = ["--nodes=1", "--ntasks=1", "--cpus-per-task=1", f"--nodelist={node.name}"]
        step_flags = ["--overlap", "--export=ALL", "--mpi=none", "--job-name=telemetry"]
        return [launcher, *layout_flags, *step_flags, *command]
    assignments = [
        f"{name}={environment[name]}" for name in _PBS_FORWARDED_VARIABLES if name in environment
    ]
    if launcher_name == "pbs_tmrsh":
        target = [node.name]
    else:
        target = ["-n", str(node.node_file_index), "--"]
    return [launcher, *target, "/usr/bin/env", f"{LOGGER_VARIABLE}=1", *assignments, *command]


def spawn_logger(command: list[str], environment: Environment, is_remote: bool) -> ChildProcess:
    """Start a logger or its launcher.

    Its separate process group does not receive Ctrl-C, so it can record the interruption.
    """
    child_environment = {**environment, LOGGER_VARIABLE: "1"}
    if is_remote:
        for name in _TASK_LAYOUT_VARIABLES:
            child_environment.pop(name, None)
    # A logger that inherited a pipe of the job script would keep its reader from seeing EOF.
    return ChildProcess(command, child_environment, close_descriptors=True)
