"""The Slurm backend."""

import math
import os
import re
lazy from collections.abc import Iterator, Mapping, Sequence
lazy from typing import Any

from hpcnb.backends.base import Backend, Rejected, Unavailable, Unreachable, refusal
from hpcnb.backends.slurm_output import (
    format_cluster_suffix,
    get_array_id,
    group_ids_by_cluster,
    parse_statuses,
    split_rows,
)
lazy from hpcnb.backends import platforms
lazy from hpcnb.backends.job import JobDependency, JobDescription, JobStatus
lazy from hpcnb.ledger.records import Site
lazy from hpcnb.system.units import parse_duration

# A user's defaults for these commands could filter out jobs, or prompt for confirmation.
_IGNORED_VARIABLE_PREFIXES = ("SQUEUE_", "SCANCEL_", "SACCT_")
# The SBATCH_* variables that would override an option, other than the one that has its name.
_VARIABLES_BY_OPTION = {
    option: variables.split()
    for options, variables in {
        "time t": "TIMELIMIT",
        "mem mem-per-cpu mem-per-gpu": "MEM_PER_NODE MEM_PER_CPU MEM_PER_GPU",
        "gres gpus gpus-per-node G": "GRES GPUS GPUS_PER_NODE GPUS_PER_SOCKET GPUS_PER_TASK",
        "cpus-per-task c": "CPUS_PER_GPU",
        "output": "ERROR WAIT",  # every script has this one, and sbatch must return at once
        "p": "PARTITION",
        "A": "ACCOUNT",
        "C": "CONSTRAINT",
        "q": "QOS",
        "M": "CLUSTERS",
    }.items()
    for option in options.split()
}
_SUBMITTED_PATTERN = re.compile(
    r"^(?:Submitted batch job )?([0-9]+)(?:(?:;| on cluster )(\S+))?\s*$", re.MULTILINE
)
_QUEUE_FULL_PATTERN = re.compile(
    r"(?:Max|Grp)SubmitJob|temporarily unable to accept|Resource temporarily unavailable",
    re.IGNORECASE,
)
_UNREACHABLE_PATTERN = re.compile(
    r"Unable to contact|timed out|Zero Bytes|Connection re|Transport endpoint|standby mode"
    r"|Communication connection failure|Unexpected message|I/O error writing",
    re.IGNORECASE,
)
# The request is valid, and is refused because of the cluster's present state.
_UNAVAILABLE_PATTERN = re.compile(
    r"Required (partition|node) not available|Partition in DOWN state|submissions disabled"
    r"|nodes are busy|reservation (is in use|not usable now)|maintenance reservation"
    r"|connect to database|persistent connection|Problem talking to the database"
    r"|Munge (en|de)code failed|Protocol authentication error",
    re.IGNORECASE,
)
_CLUSTERS_OPTION_PATTERN = re.compile(r"(?:^|\s)(?:--clusters?[= ]|-M)\s*[\"']?([^\s\"']+)")
_UNUSABLE_NODE_PATTERN = re.compile(r"drain|down|fail")


class Slurm(Backend):
    """Drives Slurm. A job id is JOB_INDEX, followed by ;CLUSTER if sbatch named a cluster."""

    template = "slurm.sh"
    config_variable = "SLURM_CONF"
    supports = Backend.supports | {
        "walltime", "mem_request", "ppn", "nodes", "gpus", "queue", "account", "features", "email",
        "candidate_hosts", "architecture", "operating_system", "start_time", "delay", "directives",
        "dependency", "ranks_per_node",
    }  # fmt: skip

    def __init__(self, environment: Mapping[str, str], scheduler_bin: str | None = None) -> None:
        filtered_environment = {
            name: value
            for name, value in environment.items()
            if not name.startswith(_IGNORED_VARIABLE_PREFIXES)
        }
        super().__init__(filtered_environment, scheduler_bin)

    def is_present(self) -> bool:
        """Return whether `sbatch` is installed."""
        return bool(self.find("sbatch"))

    def site(self) -> Site:
        """Read the cluster's name and limits from `scontrol show config`."""
        output = self.ask("scontrol", "show", "config")
        config = dict(re.findall(r"^(\w+) += (.*)$", output, re.MULTILINE))
        max_array_size = int(config.get("MaxArraySize", 1001))
        if match := re.search(r"max_array_tasks=([0-9]+)", config.get("SchedulerParameters", "")):
            max_array_size = min(max_array_size, int(match[1]))
        if not max_array_size:
            raise Rejected("array jobs are disabled on this Slurm cluster (MaxArraySize=0)")
        # At MaxJobCount, which includes recently ended jobs, sbatch blocks for all users.
        max_queue = max(int(config.get("MaxJobCount", 10_000)) // 2, 4)
        return Site(config.get("ClusterName", ""), max_array_size, max_queue)

    def _find_requested_clusters(self, directives: Sequence[str]) -> str:
        """Return the value of `--clusters` for a job with `directives`, or ""."""
        values: list[str] = _CLUSTERS_OPTION_PATTERN.findall(" ".join(directives))
        default = self.environment.get("SBATCH_CLUSTERS") or self.environment.get("SLURM_CLUSTERS")
        return values[-1] if values else default or ""

    def list_cluster_selectors(self, directives: Sequence[str]) -> list[str]:
        """Return `;CLUSTER` for each cluster that `--clusters` or its variables name."""
        return list(
            map(format_cluster_suffix, self._find_requested_clusters(directives).split(","))
        )

    def variables(self, job: JobDescription) -> dict[str, Any]:
        """Return the dependency's expression, and whether the job's id must name its cluster."""
        return {
            "dependency": _format_dependency(job.dependency),
            "selects_cluster": bool(self._find_requested_clusters(job.directives)),
        }

    def submit(self, job: JobDescription, script: str) -> list[str]:
        """Submit an array with `sbatch`."""
        options = [f"--job-name={job.name}", f"--array=0-{job.count - 1}", "--no-requeue"]
        if excluded_nodes := self._find_excluded_nodes(job):
            options.append(f"--exclude={','.join(excluded_nodes)}")
        variables = dict.fromkeys(_list_overriding_variables(self.script(job)))
        result = self.call("sbatch", "--parsable", *options, script, variables=variables)
        id_matches = list(dict.fromkeys(_SUBMITTED_PATTERN.findall(result.stdout)))
        if len(id_matches) > 1 and not result.returncode:  # a wrapper's banner has a bare number
            clusters = [format_cluster_suffix(cluster) for _, cluster in id_matches]
            queued_ids = {status.id for status in self.query(clusters) if status.name == job.name}
            id_matches = [
                (array_id, cluster)
                for array_id, cluster in id_matches
                if f"{array_id}_0{format_cluster_suffix(cluster)}" in queued_ids
            ]
        if result.returncode or not id_matches:
            error = refusal(result, _QUEUE_FULL_PATTERN, _UNREACHABLE_PATTERN)
            if isinstance(error, Rejected) and _UNAVAILABLE_PATTERN.search(result.stderr):
                raise Unavailable(str(error))
            raise error
        array_id, cluster = id_matches[-1]
        suffix = format_cluster_suffix(cluster)
        return [f"{array_id}_{index}{suffix}" for index in range(job.count)]

    def _find_excluded_nodes(self, job: JobDescription) -> list[str]:
        """--nodelist requires all of its hosts, so a choice of hosts must exclude the others."""
        if not (job.candidate_hosts or job.architecture or job.operating_system):
            return []
        machines = platforms.machines(job.architecture)
        systems = platforms.systems(job.operating_system)
        lines = self.ask("scontrol", "--oneliner", "show", "nodes").splitlines()
        nodes = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if "NodeName=" in line]
        excluded_nodes = [
            node["NodeName"]
            for node in nodes
            if not platforms.is_name_allowed(node["NodeName"], job.candidate_hosts)
            or not platforms.is_name_allowed(node.get("Arch", ""), machines)
            or not platforms.is_name_allowed(node.get("OS", ""), systems)
        ]
        if len(excluded_nodes) == len(nodes):
            raise Rejected("no node matches candidate_hosts, architecture and operating_system")
        return excluded_nodes

    def query(self, ids: Sequence[str]) -> list[JobStatus]:
        """List the user's jobs with one `squeue` for each cluster in `ids`."""
        statuses: list[JobStatus] = []
        clusters = group_ids_by_cluster(ids or self.list_cluster_selectors(()))
        if "all" in clusters:  # a listing does not say which cluster each job is on
            output = self.ask("sacctmgr", "-nP", "list", "clusters", "format=Cluster,ControlPort")
            clusters = {name: [] for name, port in split_rows(output, 2) if port != "0"}
        for cluster in clusters:
            statuses += parse_statuses(self._list_jobs(cluster, "%i|%T|%r|%j"), cluster)
        return statuses

    def _list_jobs(self, cluster: str, fields: str) -> str:
        options = [f"--user={os.getuid()}", "--all", "--states=all", "--array", "--noheader"]
        return self.ask("squeue", *_select_cluster(cluster), *options, f"--format={fields}")

    def explain(self, ids: Sequence[str]) -> list[JobStatus]:
        """Look up jobs with `sacct`. The result is empty on a cluster without accounting."""
        statuses: list[JobStatus] = []
        for cluster, cluster_ids in group_ids_by_cluster(ids).items():
            output = self._query_accounting(cluster, cluster_ids, "JobID,State,ExitCode,JobName")
            statuses += parse_statuses(output, cluster)
        return [status for status in statuses if status.state == "ended"]

    def _query_accounting(self, cluster: str, ids: Sequence[str], fields: str) -> str:
        if not self.find("sacct"):
            return ""
        array_ids = ",".join(sorted(set(map(get_array_id, ids))))
        options = ["--allocations", "--noheader", "--parsable2", f"--jobs={array_ids}"]
        try:
            return self.ask("sacct", *_select_cluster(cluster), *options, f"--format={fields}")
        except Unreachable as error:
            if "storage is disabled" not in str(error):  # sacct's own message
                raise
            return ""

    def find_launch_failures(self, ids: Sequence[str]) -> list[str]:
        """Slurm cancels a job whose Prolog fails, and records that like any other cancel.

        Such a job was allocated nodes, and either ended at once, or has left one of them drained,
        or was cancelled by another user than its owner.
        """
        failed_ids = []
        for cluster, cluster_ids in group_ids_by_cluster(ids).items():
            allocations = self._list_allocations(cluster, cluster_ids)
            for job_id in filter(allocations.__contains__, cluster_ids):
                state, elapsed, nodes = allocations[job_id]
                if (
                    elapsed.lstrip("0:") in ("", "1")  # it is a difference of whole seconds
                    or state not in ("CANCELLED", f"CANCELLED by {os.getuid()}")
                    or self._has_unusable_node(cluster, nodes)
                ):
                    failed_ids.append(job_id + format_cluster_suffix(cluster))
        return failed_ids

    def _list_allocations(self, cluster: str, ids: Sequence[str]) -> dict[str, list[str]]:
        """Return the state, elapsed time and nodes of each job that was allocated nodes."""
        output = self._list_jobs(cluster, "%i|%T|%M|%N")
        history = self._query_accounting(cluster, ids, "JobID,State,Elapsed,NodeList")
        return {
            job_id: fields
            for job_id, *fields in split_rows(f"{output}\n{history}", 4)
            if fields[0].startswith("CANCELLED") and fields[2] not in ("", "None assigned")
        }

    def _has_unusable_node(self, cluster: str, nodes: str) -> bool:
        options = ["--all", "--noheader", f"--nodes={nodes}", "--format=%T|%N"]
        rows = split_rows(self.ask("sinfo", *_select_cluster(cluster), *options), 2)
        return any(_UNUSABLE_NODE_PATTERN.match(state) for state, _ in rows)

    def is_preempted(self, job_id: str) -> bool:
        """During a GraceTime, Slurm sends SIGTERM to the steps of `srun` but not to the script."""
        return bool(re.match("[0-9]", self._read_job_field(job_id, "--Format=PreemptTime")))

    def reschedule_job(
        self, job_id: str, delay_seconds: float, dependency: JobDependency | None
    ) -> None:
        """Update the job with `scontrol`."""
        start_time = f"StartTime=now+{math.ceil(delay_seconds)}"
        self._update_job(job_id, start_time, f"Dependency={_format_dependency(dependency)}")

    def requeue_job(self, job_id: str) -> None:
        """Requeue with `scontrol`, which a drained partition or a submit limit does not prevent."""
        self._update_job(job_id, "Requeue=1")
        local_id, _, cluster = job_id.partition(";")
        self.tell(["scontrol", *_select_cluster(cluster), "requeue"], [local_id])

    def _update_job(self, job_id: str, *assignments: str) -> None:
        local_id, _, cluster = job_id.partition(";")
        self.tell(
            ["scontrol", *_select_cluster(cluster), "update", f"JobId={local_id}"], assignments
        )

    def cancel(self, ids: Sequence[str]) -> None:
        """Cancel jobs with `scancel`."""
        for cluster, cluster_ids in group_ids_by_cluster(ids).items():
            command = ["scancel", "--quiet", *_select_cluster(cluster)]
            self.tell(command, cluster_ids, unreachable=_UNREACHABLE_PATTERN)

    def suspend(self, jobs: Sequence[JobStatus]) -> None:
        """Hold queued jobs, and send SIGSTOP to running ones: `scontrol suspend` is privileged."""
        self._control_jobs(jobs, "uhold", "STOP")

    def resume(self, jobs: Sequence[JobStatus]) -> None:
        """Release held jobs, and send SIGCONT to running ones."""
        self._control_jobs(jobs, "release", "CONT")

    def _control_jobs(self, jobs: Sequence[JobStatus], subcommand: str, signal_name: str) -> None:
        pending_ids = [job.id for job in jobs if job.state != "running"]
        running_ids = [job.id for job in jobs if job.state == "running"]
        for cluster, cluster_ids in group_ids_by_cluster(pending_ids).items():
            self.tell(["scontrol", *_select_cluster(cluster), subcommand], cluster_ids)
        for cluster, cluster_ids in group_ids_by_cluster(running_ids).items():
            command = ["scancel", *_select_cluster(cluster), "--full", f"--signal={signal_name}"]
            self.tell(command, cluster_ids)

    def time_left(self, job_id: str) -> float | None:
        """Return the remaining walltime that `squeue` reports."""
        try:
            return parse_duration(self._read_job_field(job_id, "--format=%L"))
        except ValueError:  # UNLIMITED, NOT_SET and INVALID are not durations
            return None

    def _read_job_field(self, job_id: str, format_option: str) -> str:
        """Return one field of a job from `squeue`, or "" if the query fails."""
        local_id, _, cluster = job_id.partition(";")
        options = [*_select_cluster(cluster), "--noheader", f"--jobs={local_id}", format_option]
        try:
            tokens = self.ask("squeue", *options).split()
        except Unreachable:
            return ""
        return tokens[-1] if tokens else ""  # a site's banner may precede it


def _list_overriding_variables(script: str) -> Iterator[str]:
    """sbatch prefers a user's SBATCH_* variables to the script's directives."""
    for line in re.findall(r"^#SBATCH(.*)", script, re.MULTILINE):
        for long_option, short_option in re.findall(r"\s(?:--([\w-]+)|-(\w))", line):
            names = _VARIABLES_BY_OPTION.get(long_option or short_option, [])
            for name in (*names, long_option.upper().replace("-", "_")):
                yield f"SBATCH_{name}"


def _format_dependency(dependency: JobDependency | None) -> str:
    """Join the conditions with `?`, so that any one of them suffices."""
    if not dependency:
        return ""
    array_ids = list(map(get_array_id, dependency.job_ids))
    conditions = [f"afterany:{array_id}" for array_id in array_ids]
    conditions.append(f"after:{array_ids[0]}+{math.ceil(dependency.timeout_seconds / 60)}")
    return "?".join(conditions)


def _select_cluster(cluster: str) -> list[str]:
    """Return the options that direct a command to `cluster`."""
    return [f"--clusters={cluster}"] if cluster else []
