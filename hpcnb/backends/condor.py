"""The HTCondor backend."""

import os
import re
lazy import json
lazy import time
lazy from collections.abc import Sequence
lazy from typing import Any

lazy from msgspec.structs import replace

from hpcnb.backends.base import Backend, Rejected, raise_if_unreachable, refusal, user_name
lazy from hpcnb.backends import classads, platforms, staging
lazy from hpcnb.backends.classads import ClassAd, parse_job_status
lazy from hpcnb.backends.job import JobDescription, JobStatus
lazy from hpcnb.ledger.records import Site
lazy from hpcnb.system.files import read_bytes

_SUBMIT_HOST_UNIVERSES = ("local", "scheduler")
_SHELL_SCRIPT_UNIVERSES = ("vanilla", "container", "docker", *_SUBMIT_HOST_UNIVERSES)
_OUTPUT_OPTIONS = (
    "-json",
    "-attributes",
    "ClusterId,ProcId,JobBatchName,JobStatus,ExitCode,ExitBySignal,ExitSignal,HoldReason,"
    "RemoveReason,NumJobStarts,TotalSubmitProcs,JobMaterializeNextProcId,JobMaterializePaused,"
    "JobMaterializePauseReason,HpcnbCancelledProcs,LastHoldReason",
)
_MAX_ARRAY_SIZE = 1000  # a larger submission may exceed the command timeout
_MAX_HISTORY_IDS = 2000
_DEFAULT_MEGABYTES_PER_CORE = 2048
# HTCondor's own defaults for request_memory. Both give a new job a limit of 128 MiB.
_BUILT_IN_MEMORY_PATTERN = re.compile(r"(128|ifthenelse\(MemoryUsage.*ImageSize.*)?", re.IGNORECASE)
_QUEUE_FULL_PATTERN = re.compile(r"MAX_JOBS_(PER_OWNER|SUBMITTED|PER_SUBMISSION)|User is disabled")
_UNREACHABLE_PATTERN = re.compile(
    r"Failed to connect|Can't find address|CEDAR|SECMAN:2007|timed out|Failed to fetch"
    # A schedd that exits during a submission gives no reason, or the errno of the connection.
    r"|Failed to (create cluster|create proc|commit job submission into the queue\.)$"
    r"|for job \S+ \((32|104|110)\)",
    re.IGNORECASE,
)


class Condor(Backend):
    """Drives HTCondor through its command-line tools. A job id is CLUSTER.PROCESS."""

    template = "condor.sh"
    config_variable = "CONDOR_CONFIG"
    supports = Backend.supports | {
        "walltime", "mem_request", "ppn", "gpus", "queue", "account", "features", "email",
        "candidate_hosts", "architecture", "operating_system", "start_time", "delay", "directives",
        "shared_files", "once", "ends_at_memory_limit",
    }  # fmt: skip
    has_submit_host_jobs = True

    def is_present(self) -> bool:
        """Return whether `condor_submit` is installed."""
        return bool(self.find("condor_submit"))

    def site(self) -> Site:
        """Read the schedd's name and limits from the configuration."""
        output = self.ask("condor_config_val", "-dump", "-expand")
        entries = re.findall(r"^(\w+) = (.+)$", output, re.MULTILINE)
        config = {key.upper(): value for key, value in entries}

        def get_limit(key: str, default: int) -> int:
            return int(config[key]) if config.get(key, "").isdecimal() else default

        host = config.get("SCHEDD_HOST") or config.get("FULL_HOSTNAME", os.uname().nodename)
        name = "@".join(filter(None, (config.get("SCHEDD_NAME"), host)))
        max_array_size = min(get_limit("MAX_JOBS_PER_SUBMISSION", 20_000), _MAX_ARRAY_SIZE)
        return Site(name, max_array_size, max(get_limit("MAX_JOBS_PER_OWNER", 100_000), 4))

    def shares_files(self) -> bool:
        """Return whether a majority of the slots are in this host's file system domain."""
        submit_domain = self.ask("condor_config_val", "FILESYSTEM_DOMAIN").strip().lower()
        slot_domains = self.ask("condor_status", "-af", "FileSystemDomain").lower().split()
        return slot_domains.count(submit_domain) * 2 > len(slot_domains)

    def on_submit_host(self, job: JobDescription) -> JobDescription:
        """Return a copy of `job` for the local universe."""
        # A site may require accounting attributes on every job. Other directives are for nodes.
        accounting_directives = [
            directive
            for directive in job.directives
            if re.match(r"\s*(\+|my\.|accounting_)", directive, re.IGNORECASE)
        ]
        return replace(job, queue="local", directives=accounting_directives, walltime=None, delay=0)

    def check(self, job: JobDescription) -> None:
        """Also reject unsupported universes and malformed directives."""
        super().check(job)
        universe = _get_universe(job)
        if universe not in _SHELL_SCRIPT_UNIVERSES:
            valid_names = ", ".join(_SHELL_SCRIPT_UNIVERSES)
            raise Rejected(f"on HTCondor, queue is the universe ({valid_names}), not {job.queue!r}")
        if universe in _SUBMIT_HOST_UNIVERSES and not job.shared_files:
            raise Rejected(f"the {universe} universe runs on this host, so it needs shared_files")
        if universe == "scheduler" and job.seconds_to_start:
            raise Rejected("the scheduler universe does not support start_time or delay")
        for directive in job.directives:
            if not re.match(r"\s*[+\w.]+\s*=", directive) or directive.endswith("\\"):
                raise Rejected(f"on HTCondor a directive is NAME = VALUE, not {directive!r}")

    def variables(self, job: JobDescription) -> dict[str, Any]:
        """Return the universe, deferral time, resources and staged files for `condor.sh`."""
        # A job whose deferral_time is in the past stays idle, so 0 omits the attribute.
        delay_seconds = job.seconds_to_start
        return {
            "universe": _get_universe(job),
            "deferral_time": int(time.time()) + 1 + delay_seconds if delay_seconds else 0,
            "request_memory": job.megabytes or self._get_default_memory_request(job),
            "requirements": _build_requirements(job),
            "output_paths": staging.list_output_paths(job),
            "stages_executable": staging.should_stage_executable(job),
        }

    def _get_default_memory_request(self, job: JobDescription) -> str:
        """Return an expression for request_memory, or "" if the site has set its own default."""
        if _get_universe(job) in _SUBMIT_HOST_UNIVERSES:
            return ""
        if self.find("condor_config_val"):
            site_default = self.call("condor_config_val", "JOB_DEFAULT_REQUESTMEMORY").stdout
            if not _BUILT_IN_MEMORY_PATTERN.fullmatch(site_default.strip()):
                return ""
        megabytes = _DEFAULT_MEGABYTES_PER_CORE * job.ppn
        # A fixed request would never match in a pool whose slots are all smaller.
        return f"min({{{megabytes}, TARGET.TotalSlotMemory ?: {megabytes}}})"

    def submit(self, job: JobDescription, script: str) -> list[str]:
        """Pass the script's #CONDOR lines to `condor_submit`, in the script's directory.

        The submit description avoids paths, because its syntax cannot express all of them.
        """
        job_directory = os.path.dirname(script)
        if "$$(" in job_directory:
            raise Rejected(f"HTCondor would expand the $$( in {job_directory}")
        lines = re.findall(r"^#CONDOR (.*)$", os.fsdecode(read_bytes(script)), re.MULTILINE)
        if not job.shared_files:
            try:
                staging.stage_job_files(job, job_directory)
            except OSError as error:
                raise Rejected(f"cannot stage the job's files: {error}") from None
        if "$" in job_directory:  # a factory expands macros in the default directory
            lines.insert(0, f"initialdir = {job_directory.replace('$', '$(DOLLAR)')}")
        description = "".join(f"{line}\n" for line in lines)
        result = self.call("condor_submit", "-terse", "-", cwd=job_directory, text=description)
        cluster_match = re.search(r"^([0-9]+)\.0 - ", result.stdout, re.MULTILINE)
        if result.returncode or not cluster_match:
            raise refusal(result, _QUEUE_FULL_PATTERN, _UNREACHABLE_PATTERN)
        return [f"{cluster_match[1]}.{index}" for index in range(job.count)]

    def _query_ads(self, *options: str) -> list[ClassAd]:
        constraint = f"Owner == {json.dumps(user_name())}"
        output = self.ask("condor_q", *options, "-constraint", constraint, *_OUTPUT_OPTIONS)
        return classads.parse_ads(output)

    def _query_factories(self) -> dict[str, ClassAd]:
        """Return the ad of each cluster that has processes yet to be created, by cluster id."""
        ads = filter(classads.get_uncreated_indexes, self._query_ads("-factory"))
        return {str(ad["ClusterId"]): ad for ad in ads}

    def query(self, ids: Sequence[str]) -> list[JobStatus]:
        """List the user's jobs with `condor_q`, including those that a factory will create."""
        if ids:  # one call suffices if every job exists, and none belongs to a factory
            ads = self._query_ads()
            statuses = list(map(parse_job_status, ads))
            if not any(map(classads.get_uncreated_indexes, filter(_has_factory, ads))):
                if {status.id for status in statuses}.issuperset(ids):
                    return statuses
        # Factories are read first, so that a process created between the calls is in both lists.
        factories = self._query_factories().values()
        statuses = [status for ad in factories for status in classads.iter_uncreated_statuses(ad)]
        statuses += map(parse_job_status, self._query_ads())
        return list({status.id: status for status in statuses}.values())

    def _query_history_ads(self, constraint: str, *options: str) -> list[ClassAd]:
        result = self.call("condor_history", "-constraint", constraint, *options, *_OUTPUT_OPTIONS)
        raise_if_unreachable(result, _UNREACHABLE_PATTERN)
        return classads.parse_ads(result.stdout)

    def explain(self, ids: Sequence[str]) -> list[JobStatus]:
        """Look up jobs with `condor_history`. The result is empty if the history is disabled."""
        ids = list(ids)[:_MAX_HISTORY_IDS]
        constraint = f'stringListMember(strcat(ClusterId, ".", ProcId), "{",".join(ids)}")'
        # The history is read backwards, and -match stops the scan after the last match.
        ads = self._query_history_ads(constraint, "-match", str(len(ids)))
        statuses = list(map(parse_job_status, ads))
        if unexplained_ids := set(ids) - {status.id for status in statuses}:
            statuses += self._explain_uncreated_jobs(unexplained_ids)
        return statuses

    def _explain_uncreated_jobs(self, ids: set[str]) -> list[JobStatus]:
        """A removed factory has no history, but its last process records how far it had got."""
        cluster_ids = ",".join(sorted(set(map(_get_cluster_id, ids))))
        ads = self._query_history_ads(
            f'stringListMember(string(ClusterId), "{cluster_ids}")'
            " && JobMaterializeNextProcId isnt undefined"
        )
        ads.sort(key=lambda ad: ad.get("JobMaterializeNextProcId", 0))
        last_ads = {ad["ClusterId"]: ad for ad in ads if _has_factory(ad)}
        return [
            status
            for ad in last_ads.values()
            for status in classads.iter_uncreated_statuses(ad, is_removed=True)
            if status.id in ids
        ]

    def cancel(self, ids: Sequence[str]) -> None:
        """Remove jobs with `condor_rm`, which cannot address one that is yet to be created."""
        factories = self._query_factories() if ids else {}
        lazy_cluster_ids = factories.keys() & set(map(_get_cluster_id, ids))
        live_jobs = self.query(ids) if lazy_cluster_ids else []
        remaining_ids = {job.id for job in live_jobs if job.state != "ended"}.difference(ids)
        partial_cluster_ids = lazy_cluster_ids & set(map(_get_cluster_id, remaining_ids))
        for cluster_id in partial_cluster_ids:
            self._mark_uncreated_jobs_cancelled(factories[cluster_id], set(ids))
        targets = _replace_with_clusters(ids, lazy_cluster_ids - partial_cluster_ids)
        self.tell(["condor_rm"], targets, unreachable=_UNREACHABLE_PATTERN)

    def _mark_uncreated_jobs_cancelled(self, factory: ClassAd, ids: set[str]) -> None:
        """Edit the cluster's ad. New processes inherit it, and `condor.sh` has them removed."""
        cluster_id, uncreated = str(factory["ClusterId"]), classads.get_uncreated_indexes(factory)
        if indexes := {index for index in uncreated if f"{cluster_id}.{index}" in ids}:
            indexes |= classads.parse_cancelled_indexes(factory)
            edits = (
                f'HpcnbCancelledProcs="{",".join(map(str, sorted(indexes)))}"',
                "HpcnbIsCancelled=stringListMember(string(ProcId), HpcnbCancelledProcs)",
            )
            raise_if_unreachable(
                self.call("condor_qedit", cluster_id, *edits), _UNREACHABLE_PATTERN
            )

    def _control_jobs(self, command: str, jobs: Sequence[JobStatus]) -> None:
        """A cluster with a factory is held or released as a whole, which includes the factory."""
        ids = [job.id for job in jobs]
        self.tell([command], _replace_with_clusters(ids, set(self._query_factories())))

    def suspend(self, jobs: Sequence[JobStatus]) -> None:
        """Hold jobs. A running job is evicted, and restarts after `resume`."""
        self._control_jobs("condor_hold", jobs)

    def resume(self, jobs: Sequence[JobStatus]) -> None:
        """Release held jobs."""
        self._control_jobs("condor_release", jobs)


def _has_factory(ad: ClassAd) -> bool:
    return "JobMaterializeNextProcId" in ad


def _get_cluster_id(job_id: str) -> str:
    return job_id.partition(".")[0]


def _replace_with_clusters(ids: Sequence[str], cluster_ids: set[str]) -> list[str]:
    """Return the distinct ids, with each process of one of `cluster_ids` replaced by that id."""
    pairs = zip(ids, map(_get_cluster_id, ids), strict=True)
    targets = (cluster_id if cluster_id in cluster_ids else job_id for job_id, cluster_id in pairs)
    return list(dict.fromkeys(targets))


def _get_universe(job: JobDescription) -> str:
    return (job.queue or "vanilla").lower()


def _build_requirements(job: JobDescription) -> list[str]:
    conditions = []
    if job.count > 1:
        conditions.append("MY.HpcnbIsCancelled =!= true")
    if job.candidate_hosts:
        # An unqualified host name matches that host in any domain.
        hosts = "|".join(host.replace(".", "[.]") for host in job.candidate_hosts)
        conditions.append(f'regexp("^({hosts})[.]", strcat(TARGET.Machine, "."), "i")')
    for attribute, names in (
        ("Arch", platforms.machines(job.architecture)),
        ("OpSys", platforms.systems(job.operating_system)),
    ):
        if names:
            conditions.append(" || ".join(f'TARGET.{attribute} == "{name}"' for name in names))
    return [f"({condition})" for condition in (*conditions, *job.features)]
