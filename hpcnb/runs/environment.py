"""The environment that is captured at submit, and what an allocation adds to it."""

import os
import re
lazy from collections.abc import Mapping

lazy import platformdirs

from hpcnb.errors import Error
from hpcnb.ledger.paths import get_ledger_path
from hpcnb.runs.variables import THREAD_VARIABLES
from hpcnb.system import files
lazy from hpcnb.experiment.settings import AllocationSettings

# The prefixes and names that a scheduler sets inside a job, or hpcnb inside a run.
_JOB_VARIABLE = re.compile(
    r"(SLURM_(?!CONF$|CONF_SERVER$|JWT$|CLUSTERS$)|SLURMD_|SRUN_|PMIX?_|PBS_(?!CONF_FILE$|DEFAULT$"
    r"|SERVER$|EXEC$|HOME$)|_CONDOR_(?!(SCHEDD|COLLECTOR|CONDOR)_(HOST|NAME)$)|_CHIRP_"
    r"|SGE_(TASK|O|STD|JOB)_|HPCNB_(?!PROFILE$|LOG_LEVEL$|GRIDENGINE_)).*"
    r"|JOB_ID|JOB_NAME|NSLOTS|NHOSTS|PE_HOSTFILE|ENVIRONMENT|BATCH_SYSTEM"
)
# Among those, the input variables of srun and PMIx that describe no allocation.
_USER_SETTING = re.compile(
    r"SLURM_(MPI_TYPE|HINT|EXACT|OVERLAP|WHOLE|KILL_BAD_EXIT|DISABLE_STATUS|DEBUG_FLAGS|TIME_FORMAT"
    r"|EXIT_(ERROR|IMMEDIATE)|(TASK_)?(PRO|EPI)LOG|BCAST(_EXCLUDE)?|COMPRESS|SEND_LIBS|WAIT|TEST_EXEC"
    r"|SRUN_REDUCE_TASK_EXIT_MSG|PMI_KVS_NO_DUP_KEYS|PMIX_(?!MAPPING_).*|ACCOUNT|QOS|WCKEY)"
    r"|SRUN_EXPORT_ENV|PMI_(TIME|FANOUT.*)|PMIX_(MCA_.*|DEBUG|INSTALL_PREFIX)"
)
# Input variables that Slurm also sets inside a job, from that job's own options.
_USER_SETTING_OUTSIDE_JOB = re.compile(
    r"SLURM_(EXPORT_ENV|(CPU|MEM|GPU|TRES)_BIND|CPU_FREQ_REQ|GPU_FREQ|DISTRIBUTION|DIST_PLANESIZE"
    r"|OVERCOMMIT|THREADS_PER_CORE|NETWORK|PROFILE|ACCTG_FREQ|UMASK|OPEN_MODE|LABELIO|UNBUFFEREDIO"
    r"|OOM_?KILL_?STEP|GRES_FLAGS|RESV_PORTS|DEBUG)|SRUN_(CONTAINER|INPUT|OUTPUT|ERROR)"
)
# These name a socket, a terminal or a login session of the submitting host.
_HOST_VARIABLE = re.compile(
    r"SSH_(AUTH_SOCK|AGENT_PID|CLIENT|CONNECTION|TTY)|(WAYLAND_)?DISPLAY|XAUTHORITY|GPG_(TTY|AGENT_INFO)"
    r"|DBUS_SESSION_BUS_ADDRESS|XDG_(RUNTIME_DIR|SESSION_.*)|TMUX(_PANE)?|STY"
)
# Scheduler commands need these. They belong to one host if their value matches.
_HOST_VALUE_PATTERNS = {
    "KRB5CCNAME": re.compile(r"(KEYRING|KCM|API|MEMORY):|(\w+::?)?/(tmp|var|run|dev/shm)/"),
    "SLURM_CONF": re.compile(r".*/conf-cache/|(/var)?/run/slurm/conf/|/proc/"),  # configless
}
# A scheduler exports the environment of its submit command, so this marks an inherited value.
_CLIENT_CACHE_VARIABLE = "HPCNB_CLIENT_KRB5CCNAME"
# What a scheduler would set, if the user had called it instead of hpcnb.
_SUBMIT_VARIABLES = {
    "HPCNB_SUBMIT_DIR": ("SLURM_SUBMIT_DIR", "PBS_O_WORKDIR", "SGE_O_WORKDIR"),
    "HPCNB_SUBMIT_HOST": ("SLURM_SUBMIT_HOST", "PBS_O_HOST", "SGE_O_HOST"),
}
# Set by the allocation inside a job, and by the user outside one.
_NODE_VARIABLE = re.compile(
    r"TMPDIR|TMP|TEMP|(CUDA|ROCR|HIP|NVIDIA)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|NCPUS|XDG_RUNTIME_DIR"
)
_SESSION_VARIABLE = re.compile(
    r"HOSTNAME|PWD|OLDPWD|SHLVL|_|JPY_.*|JUPYTERHUB_API_TOKEN|PYTEST_CURR.*"
)
_JOB_ID_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "_CONDOR_JOB_AD", "SGE_TASK_ID")


def _is_inside_job() -> bool:
    return any(name in os.environ for name in _JOB_ID_VARIABLES)


def _is_job_variable(name: str, value: str) -> bool:
    if not _JOB_VARIABLE.fullmatch(name) or _USER_SETTING.fullmatch(name):
        return False
    if (name, value) == ("SLURM_EXPORT_ENV", "ALL"):  # sbatch never sets this value
        return False
    return _is_inside_job() or not _USER_SETTING_OUTSIDE_JOB.fullmatch(name)


def _is_host_variable(name: str, value: str) -> bool:
    pattern = _HOST_VALUE_PATTERNS.get(name)
    return bool(pattern.match(value) if pattern else _HOST_VARIABLE.fullmatch(name))


def capture_environment(for_other_nodes: bool) -> dict[str, str]:
    """Return this process's environment, without the variables of its own job or session.

    Runs on this node stay inside this process's job, so they keep its GPUs and its TMPDIR.
    """
    drops_node_variables = for_other_nodes and _is_inside_job()
    environment = {
        name: value
        for name, value in os.environ.items()
        if not (_is_job_variable(name, value) or _SESSION_VARIABLE.fullmatch(name))
        and not (drops_node_variables and _NODE_VARIABLE.fullmatch(name))
        and not (for_other_nodes and _is_host_variable(name, value))
    }
    if for_other_nodes:
        environment |= {"HPCNB_SUBMIT_DIR": os.getcwd(), "HPCNB_SUBMIT_HOST": os.uname().nodename}
    if "inline" in environment.get("MPLBACKEND", ""):  # it works only in the notebook's kernel
        del environment["MPLBACKEND"]
    return environment


def add_client_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` with what a scheduler command needs of the host that runs it."""
    variables = {
        name: os.environ[name]
        for name in _HOST_VALUE_PATTERNS
        if name not in environment and _is_host_variable(name, os.environ.get(name, ""))
    }
    if "KRB5CCNAME" in variables:
        variables[_CLIENT_CACHE_VARIABLE] = variables["KRB5CCNAME"]
    return {**environment, **variables}


def encode_environment(environment: Mapping[str, str]) -> bytes:
    return os.fsencode("\0".join(f"{name}={value}" for name, value in sorted(environment.items())))


def get_state_directory() -> str:
    return os.path.abspath(platformdirs.user_state_dir("hpcnb"))


def store_environment(state_directory: str, data: bytes) -> str:
    """Return the path of an encoded environment. It is outside dest_dir, as it holds secrets."""
    directory = os.path.join(state_directory, "environments")
    try:
        return os.path.join(directory, files.store_by_digest(directory, data, mode=0o600))
    except OSError as error:
        advice = "set XDG_STATE_HOME to a directory of yours that compute nodes can read"
        message = f"cannot store the environment in {directory}: {error.strerror}; {advice}"
        raise Error(message) from None


def read_control_environment(dest_dir: str, file_name: str) -> Mapping[str, str]:
    """Return the environment for scheduler commands: the stored one, if this host has it."""
    try:
        return read_stored_environment(dest_dir, file_name) if file_name else os.environ
    except FileNotFoundError, PermissionError:
        return os.environ


def read_stored_environment(dest_dir: str, file_name: str) -> dict[str, str]:
    """`file_name` is an absolute path, or in format 1 the name of a private file."""
    data = files.read_bytes(get_ledger_path(dest_dir, "private", file_name))
    assignments = (text.partition("=") for text in os.fsdecode(data).split("\0") if text)
    return {name: value for name, _, value in assignments}


def build_share_variables(
    environment: Mapping[str, str], allocation: AllocationSettings
) -> dict[str, str]:
    """Return the scheduler's variables that describe a pack's job, with one run's values."""
    ranks_per_node = allocation.ranks_per_node or 1
    if allocation.nodes > 1:
        ranks_per_node = allocation.ranks_per_node or allocation.ppn
    rank_count, cores_per_rank = ranks_per_node * allocation.nodes, allocation.ppn // ranks_per_node
    values: dict[str, object] = {
        **dict.fromkeys(("NCPUS", "NSLOTS", "SLURM_CPUS_ON_NODE"), allocation.ppn),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), rank_count),
        "SLURM_NTASKS_PER_NODE": ranks_per_node,
        "SLURM_CPUS_PER_TASK": cores_per_rank,
        # srun fails if this contradicts SLURM_CPUS_PER_TASK.
        "SLURM_TRES_PER_TASK": re.sub(
            r"(?<=\bcpu[=:])\d+", str(cores_per_rank), environment.get("SLURM_TRES_PER_TASK", "")
        ),
    }
    if allocation.mem_request:
        values["SLURM_MEM_PER_NODE"] = max(int(allocation.mem_request * 1024), 1)
    variables = {name: str(value) for name, value in values.items() if name in environment}
    if "SLURM_JOB_ID" in environment:  # by default, one step takes all of the job's resources
        variables |= {"SLURM_EXACT": "1", "SRUN_CPUS_PER_TASK": str(cores_per_rank)}
        if allocation.gpus:
            variables["SLURM_GRES"] = f"gpu:{max(int(allocation.gpus), 1)}"
    return variables


def add_allocation_variables(stored_environment: Mapping[str, str]) -> dict[str, str]:
    """Return the stored environment, with the variables of this engine's allocation."""
    is_inside_job = _is_inside_job()
    allocation_variables = {
        name: value
        for name, value in os.environ.items()
        if (_JOB_VARIABLE.fullmatch(name) and name not in stored_environment)
        or (is_inside_job and (name not in stored_environment or _NODE_VARIABLE.fullmatch(name)))
    }
    # PBS and HTCondor set these to all of the job's cores, which several runs or ranks may share.
    for name in ("OMP_NUM_THREADS", *THREAD_VARIABLES):
        allocation_variables.pop(name, None)
    environment = {**stored_environment, **allocation_variables}
    if environment.pop(_CLIENT_CACHE_VARIABLE, "") == environment.get("KRB5CCNAME"):
        del environment["KRB5CCNAME"]
    for source_name, names in _SUBMIT_VARIABLES.items():
        if value := environment.pop(source_name, ""):
            environment |= {name: value for name in names if name in environment}
    return environment
