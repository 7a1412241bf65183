"""What the scheduler reports about the job: its identity, nodes and requested resources."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
lazy import subprocess

import msgspec

from hpcnb.recorder.diagnostics import print_warning
from hpcnb.recorder.formats import parse_size
from hpcnb.recorder.paths import shorten_hostname
from hpcnb.recorder.records import JobIdentity
lazy from hpcnb.system.log import log_os_errors
lazy from hpcnb.system.units import parse_duration

type Environment = Mapping[str, str]

_PROJECT_VARIABLES = ("PBS_PROJECT", "PBS_O_PROJECT", "PROJECT", "PBS_ACCOUNT", "SLURM_JOB_ACCOUNT")


class Node(msgspec.Struct, frozen=True):
    """One node of the job."""

    name: str  # as the scheduler reports it
    cpu_count: int = 0  # 0 if unknown
    node_file_index: int = 0  # of its first line in PBS_NODEFILE, which `pbsdsh -n` takes


def _get_first_variable(environment: Environment, *names: str) -> str:
    return next((environment[name] for name in names if environment.get(name)), "")


def parse_or_zero(text: str, parse: Callable[[str], float] = int) -> int:
    """Return `parse(text)` as an integer, or 0 for an invalid value such as "" or `UNLIMITED`."""
    try:
        return int(parse(text))
    except ValueError:
        return 0


def get_hostname(environment: Environment) -> str:
    """Return the short name of this node."""
    # Slurm's name for a node can differ from its host name.
    return shorten_hostname(environment.get("SLURMD_NODENAME") or os.uname().nodename)


def get_scheduler_job_id(environment: Environment) -> str:
    """Return the PBS or Slurm job id, or "" outside a job."""
    return _get_first_variable(environment, "PBS_JOBID", "SLURM_JOB_ID")


def get_job_identity(environment: Environment, pid: int) -> JobIdentity:
    """Return the job's identity. Outside a scheduler's job, the id is derived from `pid`."""
    fields = {
        "user_id": _get_first_variable(environment, "USER", "LOGNAME"),
        "job_id": get_scheduler_job_id(environment) or f"local_{pid}",
        "queue": _get_first_variable(environment, "PBS_QUEUE", "SLURM_JOB_PARTITION"),
        "job_name": _get_first_variable(environment, "PBS_JOBNAME", "SLURM_JOB_NAME"),
        "project": _get_first_variable(environment, *_PROJECT_VARIABLES),
    }
    return JobIdentity(**{name: value for name, value in fields.items() if value})


def get_scheduler_markers(environment: Environment) -> list[str]:
    """Return the `NAME=VALUE` entries that every process of this job on this node has."""
    names = ["PBS_JOBID"]
    if "PBS_JOBID" not in environment and "SLURM_JOB_ID" in environment:
        # One host may serve several Slurm nodes, and even several clusters.
        names = ["SLURM_JOB_ID", "SLURMD_NODENAME", "SLURM_CONF"]
    return [f"{name}={environment[name]}" for name in names if name in environment]


def read_command_output(environment: Environment, *command: str, timeout_seconds: float = 2) -> str:
    """Return the standard output of `command`, or "" if it is absent, fails or times out."""
    with log_os_errors(f"run {command[0]}", FileNotFoundError):
        try:
            return subprocess.check_output(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=timeout_seconds,
                errors="replace",
            )
        except subprocess.SubprocessError:
            return ""
    return ""


def _get_slurm_cpu_counts(environment: Environment) -> list[int]:
    """Return the CPU count of each node, from a list such as `8(x2),4`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return [int(cpu_count) for cpu_count, repeats in groups for _ in range(int(repeats or 1))]


def _read_pbs_nodes(environment: Environment, node_file: str) -> dict[str, Node]:
    try:
        lines = Path(node_file).read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        print_warning(f"cannot read PBS_NODEFILE ({error}), so only this node is measured")
        return {}
    names = [fields[0] for fields in map(str.split, lines) if fields]
    indices_by_host: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        indices_by_host.setdefault(shorten_hostname(name), []).append(index)
    min_cpu_count = parse_or_zero(_get_first_variable(environment, "PBS_NUM_PPN", "NCPUS"))
    return {
        hostname: Node(names[indices[0]], max(len(indices), min_cpu_count), indices[0])
        for hostname, indices in indices_by_host.items()
    }


def _query_slurm_nodes(environment: Environment, node_list: str) -> dict[str, Node]:
    names = node_list.split(",")
    if "[" in node_list:
        command = ("scontrol", "show", "hostnames", node_list)
        names = read_command_output(environment, *command, timeout_seconds=10).split()
        if not names:
            print_warning(f"scontrol cannot expand {node_list}, so only this node is measured")
    cpu_counts = iter(_get_slurm_cpu_counts(environment))
    return {shorten_hostname(name): Node(name, next(cpu_counts, 0)) for name in names}


def list_nodes(environment: Environment) -> list[Node]:
    """Return the job's distinct nodes: this node, and then the others in order of name."""
    local_hostname = get_hostname(environment)
    nodes: dict[str, Node] = {}
    if node_file := environment.get("PBS_NODEFILE"):
        nodes = _read_pbs_nodes(environment, node_file)
        if nodes and local_hostname not in nodes:
            # This node is listed under another name. PBS runs the script on the first node.
            local_hostname = next(iter(nodes))
    elif node_list := environment.get("SLURM_JOB_NODELIST"):
        nodes = _query_slurm_nodes(environment, node_list)
    local_node = nodes.pop(local_hostname, Node(local_hostname))
    return [local_node, *(nodes[hostname] for hostname in sorted(nodes))]


def _parse_walltime(text: str, bare_unit_seconds: int) -> int:
    return parse_or_zero(text, lambda value: parse_duration(value, bare_unit_seconds))


def _query_pbs_limits(environment: Environment, job_id: str) -> tuple[int, int]:
    output = read_command_output(environment, "qstat", "-f", job_id)
    resources = dict(re.findall(r"Resource_List\.(\w+) = (\S+)", output))
    walltime = resources.get("walltime") or _get_first_variable(
        environment, "PBS_RESOURCE_LIST_walltime", "PBS_WALLTIME", "PBS_RESOURCE_walltime"
    )
    memory = resources.get("mem") or _get_first_variable(
        environment, "PBS_RESOURCE_LIST_mem", "PBS_RESOURCE_mem"
    )
    return _parse_walltime(walltime, bare_unit_seconds=1), parse_or_zero(memory, parse_size)


def _query_slurm_limits(environment: Environment, job_id: str) -> tuple[int, int]:
    walltime = environment.get("SLURM_TIMELIMIT")
    if not walltime:
        # An array's last element has the id of the array, so squeue lists every element.
        output = read_command_output(environment, "squeue", "-h", "-j", job_id, "-o", "%A %l")
        job_rows = [row for row in output.splitlines() if row.startswith(f"{job_id} ")]
        walltime = job_rows[0].split()[-1] if job_rows else ""
    cpu_counts = _get_slurm_cpu_counts(environment)
    if megabytes_per_node := parse_or_zero(environment.get("SLURM_MEM_PER_NODE", "")):
        megabytes = megabytes_per_node * max(len(cpu_counts), 1)
    else:
        megabytes = parse_or_zero(environment.get("SLURM_MEM_PER_CPU", "")) * sum(cpu_counts)
    return _parse_walltime(walltime, bare_unit_seconds=60), megabytes << 20


def query_job_limits(environment: Environment) -> tuple[int, int]:
    """Return the job's walltime in seconds, and its memory in bytes on all nodes; 0 if unknown."""
    job_id = get_scheduler_job_id(environment)
    if "PBS_JOBID" in environment:
        return _query_pbs_limits(environment, job_id)
    return _query_slurm_limits(environment, job_id) if job_id else (0, 0)
