"""Grid Engine as a backend of hpcnb. A job id is JOB.TASK, where TASK starts at 1."""

import re
import time
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

from hpcnb.backends import platforms
from hpcnb.backends.base import Backend, Unreachable, refusal, user_name
from hpcnb.backends.job import JobDescription, JobStatus
from hpcnb.ledger.records import Site

_QUEUE_FULL_PATTERN = re.compile(r"jobs are allowed per (user|cluster)")
_UNREACHABLE_PATTERN = re.compile(
    r"commlib error|unable to (contact|send message to) qmaster|failed receiving gdi"
)
_ARCH_NAMES = {"x86_64": "amd64", "i686": "x86", "aarch64": "arm64", "Linux": "lx", "SunOS": "sol"}


def parse_statuses(text: str) -> Iterator[JobStatus]:
    """Parse the output of `qstat -xml -g d`, which has an element for each task."""
    try:
        jobs = ElementTree.fromstring(text[text.find("<") :]).iter("job_list")
    except ElementTree.ParseError as error:
        raise Unreachable(f"qstat's output is not valid XML: {error}") from None
    for job in jobs:
        task, state_flags = job.findtext("tasks") or "1", job.findtext("state", "")
        identity = (
            f"{job.findtext('JB_job_number')}.{task}",
            job.findtext("JB_name", ""),
            int(task) - 1,
        )
        if "d" in state_flags:
            yield JobStatus(*identity, "ending")
        elif "E" in state_flags:
            yield JobStatus(
                *identity, "held", detail="in an error state; `qstat -j` shows the cause"
            )
        elif "q" not in state_flags:
            yield JobStatus(*identity, "running")
        elif "h" in state_flags:
            yield JobStatus(*identity, "held", detail="it is held")
        else:
            yield JobStatus(*identity, "queued")


def _convert_to_arch_names(uname_values: Sequence[str]) -> list[str]:
    return [_ARCH_NAMES.get(name, name.lower()) for name in uname_values] or ["*"]


class GridEngine(Backend):
    template = "gridengine.sh"
    supports = Backend.supports | {
        "walltime", "mem_request", "ppn", "queue", "account", "features", "email", "directives",
        "candidate_hosts", "architecture", "operating_system", "start_time", "delay", "dependency",
    }  # fmt: skip
    has_simple_dependencies = True
    remembers = False  # qacct lags, reads the whole accounting file, and is often not allowed

    def is_present(self) -> bool:
        return bool(self.find("qsub") and self.find("qconf"))

    def site(self) -> Site:
        config = dict(re.findall(r"^(\w+) +([0-9]+)$", self.ask("qconf", "-sconf"), re.MULTILINE))
        cell = self.environment.get("SGE_CLUSTER_NAME") or self.environment.get("SGE_CELL")
        return Site(cell or "default", min(int(config.get("max_aj_tasks", 0)) or 10_000, 10_000))

    def variables(self, job: JobDescription) -> dict[str, Any]:
        resources = list(job.features)
        if job.candidate_hosts:
            resources.append(f"hostname={'|'.join(job.candidate_hosts)}")
        machines = platforms.machines(job.architecture)
        systems = platforms.systems(job.operating_system)
        if machines or systems:
            patterns = [
                f"{system}*-{machine}"
                for system in _convert_to_arch_names(systems)
                for machine in _convert_to_arch_names(machines)
            ]
            resources.append(f"arch={'|'.join(patterns)}")
        name = self.environment.get("HPCNB_GRIDENGINE_PE", "smp")
        return {"resources": resources, "parallel_environment": name}

    def submit(self, job: JobDescription, script: str) -> list[str]:
        options = []
        if delay_seconds := job.seconds_to_start:  # qsub parses the time in the zone of its TZ
            start_time = time.gmtime(time.time() + 1 + delay_seconds)
            options = ["-a", time.strftime("%Y%m%d%H%M.%S", start_time)]
        if job.dependency:
            options += ["-hold_jid", job.dependency.job_ids[0].partition(".")[0]]
        reply = self.call("qsub", "-terse", *options, script, variables={"TZ": "UTC"})
        if not reply.returncode and (match := re.search(r"^([0-9]+)\.1", reply.stdout, re.M)):
            return [f"{match[1]}.{index + 1}" for index in range(job.count)]
        raise refusal(reply, _QUEUE_FULL_PATTERN, _UNREACHABLE_PATTERN)

    def query(self, ids: Sequence[str]) -> list[JobStatus]:
        text = self.ask("qstat", "-xml", "-g", "d", "-s", "prs", "-u", user_name())
        if "<job_info" not in text:
            raise Unreachable(" ".join(text.split())[-300:])
        return list(parse_statuses(text))

    def cancel(self, ids: Sequence[str]) -> None:
        self.tell(["qdel"], ids, unreachable=_UNREACHABLE_PATTERN)

    def suspend(self, jobs: Sequence[JobStatus]) -> None:
        self.tell(["qhold"], [job.id for job in jobs if job.state != "running"])
        self.tell(["qmod", "-sj"], [job.id for job in jobs if job.state == "running"])

    def resume(self, jobs: Sequence[JobStatus]) -> None:
        self.tell(["qrls"], [job.id for job in jobs if job.state != "running"])
        self.tell(["qmod", "-usj"], [job.id for job in jobs if job.state == "running"])
