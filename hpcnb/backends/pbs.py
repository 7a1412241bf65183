"""The backend for PBS Pro, OpenPBS and TORQUE."""

import os
import re
lazy import itertools
lazy import time
lazy from collections.abc import Iterable, Sequence
lazy from typing import Any

from hpcnb.backends.base import (
    Backend,
    Rejected,
    Unreachable,
    format_failure_message,
    raise_if_unreachable,
    refusal,
    user_name,
)
lazy from hpcnb.backends import platforms, qstat
lazy from hpcnb.backends.job import JobDescription, JobStatus
lazy from hpcnb.ledger.records import Site
lazy from hpcnb.system.polling import wait_until
lazy from hpcnb.system.units import parse_duration

_QUEUE_FULL_PATTERN = re.compile(
    r"would exceed|Maximum number of jobs .*already in|total number of .* exceeds"
    r"|Queue is not enabled|queue had errors during its recovery",
    re.IGNORECASE,
)
_UNREACHABLE_PATTERN = re.compile(
    r"cannot connect|Connection (refused|reset|timed)|Communication failure|End of File|timed out"
    r"|Premature end of message|No route to host|Server shutting down|currently too busy"
    r"|No free connections|\bTime out\b|trqauthd|not (establish connection|connect to batch server)"
    r"|(to|from|on) socket|socket (select|close)|Batch protocol error|server internal error"
    r"|System error|Failed to save job|Error allocating memory",
    re.IGNORECASE,
)
# TORQUE expands an output path as shell words.
_PLAIN_PATH_PATTERN = re.compile(r"[\w./+=@-]+", re.ASCII)
_MAX_IDS_PER_QDEL = 500
_USAGE_LAG_SECONDS = 10  # the server updates resources_used only periodically
_is_torque_by_qstat_path: dict[str, bool] = {}


class Pbs(Backend):
    """Drives PBS Pro, OpenPBS or TORQUE. A job id is NUMBER.SERVER or NUMBER[INDEX].SERVER."""

    template = "pbs.sh"
    supports = Backend.supports | {
        "walltime", "mem_request", "ppn", "nodes", "gpus", "queue", "account", "features", "email",
        "candidate_hosts", "operating_system", "start_time", "delay", "directives",
        "ranks_per_node", "dependency",
    }  # fmt: skip
    has_simple_dependencies = True
    remembers = False

    def is_present(self) -> bool:
        """Return whether `qsub` and `pbsnodes` are installed. Grid Engine has only the first."""
        return bool(self.find("qsub") and self.find("pbsnodes"))

    @property
    def is_torque(self) -> bool:
        """Whether the dialect is TORQUE's. Without `qstat`, as in a dry run, it is PBS Pro's."""
        path = self.find("qstat")
        if not path:
            return False
        if path not in _is_torque_by_qstat_path:
            result = self.call("qstat", "--version")
            label = re.search(r"(?im)^(pbs_version|version:)", result.stdout + result.stderr)
            if not label:
                message = format_failure_message(result)
                raise Rejected(f"{path} belongs to neither PBS Pro nor TORQUE: {message}")
            _is_torque_by_qstat_path[path] = label[1] != "pbs_version"
        return _is_torque_by_qstat_path[path]

    def site(self) -> Site:
        """Read the server's name and maximum array size."""
        output = self.ask("qstat", "-B", "-f")
        name_match = re.search(r"^Server: *(\S+)", output, re.MULTILINE)
        size_match = re.search(r"^\s*max_(?:job_)?array_size = ([0-9]+)", output, re.MULTILINE)
        max_array_size = max(int(size_match[1]), 1) if size_match else 10_000
        return Site(name_match[1] if name_match else "", max_array_size)

    def check(self, job: JobDescription) -> None:
        """Also reject a choice of hosts, which PBS cannot express."""
        super().check(job)
        if len(job.candidate_hosts) > 1 or (job.candidate_hosts and job.nodes > 1):
            raise Rejected("PBS supports candidate_hosts only as one host, for a job of one node")

    def variables(self, job: JobDescription) -> dict[str, Any]:
        """Return the dialect and the operating system's names for `pbs.sh`."""
        return {"is_torque": self.is_torque, "systems": platforms.systems(job.operating_system)}

    def submit(self, job: JobDescription, script: str) -> list[str]:
        """Submit with `qsub`, as an array if `job.count` is above 1."""
        options = []
        variables = {"PBS_DPREFIX": "#PBS"}
        if delay_seconds := job.seconds_to_start:
            start_time = time.gmtime(time.time() + 1 + delay_seconds)
            options = ["-a", time.strftime("%Y%m%d%H%M.%S", start_time)]
            variables["TZ"] = "UTC"  # qsub interprets -a in its own time zone
        if job.dependency:
            [awaited_id] = _get_array_ids(job.dependency.job_ids)
            condition = "afteranyarray" if self.is_torque and "[" in awaited_id else "afterany"
            options += ["-W", f"depend={condition}:{awaited_id}"]
        directory = "/"
        if self.is_torque and job.count > 1:
            directory = os.path.dirname(os.path.abspath(script))  # for the template's relative -o
            variables["PWD"] = directory
            if not _PLAIN_PATH_PATTERN.fullmatch(directory):
                options += ["-o", os.devnull]
        result = self.call("qsub", *options, script, cwd=directory, variables=variables)
        id_matches = qstat.JOB_ID_PATTERN.findall(result.stdout)
        if result.returncode or not id_matches:
            raise refusal(result, _QUEUE_FULL_PATTERN, _UNREACHABLE_PATTERN)
        number, _, server = id_matches[-1]
        if job.count == 1:
            return [f"{number}{server}"]
        ids = [f"{number}[{index}]{server}" for index in range(job.count)]
        if self.is_torque:
            self._wait_for_array_elements(ids)
        return ids

    def _wait_for_array_elements(self, ids: Sequence[str]) -> None:
        """TORQUE creates elements after qsub returns, up to idle_slot_limit, then releases them."""

        def is_first_element_released() -> bool:
            return bool(re.search("<job_state>[^H]", self.call("qstat", "-x", ids[0]).stdout))

        wait_until(is_first_element_released, 5 + len(ids) / 50, interval_seconds=0.5)

    def query(self, ids: Sequence[str]) -> list[JobStatus]:
        """List the user's jobs with `qstat`."""
        user = user_name()
        if self.is_torque:
            return self._query_torque(ids, user)
        # JSON output cannot be limited to one user. -u keeps the full format if it precedes -f -w.
        output = self.ask("qstat", "-u", user, "-t", "-f", "-w")
        jobs = qstat.parse_text(output)
        if not jobs and output.strip():  # some releases print a table instead
            jobs = qstat.parse_json(self.ask("qstat", "-t", "-f", "-F", "json"))
        return list(qstat.iter_statuses(jobs, user))

    def _query_torque(self, ids: Sequence[str], user: str) -> list[JobStatus]:
        jobs = qstat.filter_by_owner(qstat.parse_xml(self.ask("qstat", "-t", "-x")), user)
        cancel_status = None
        if any(job.get("exit_status", "0") != "0" for job in jobs.values()):
            server = self.ask("qstat", "-B", "-f")
            if match := re.search(r"^\s*exit_code_canceled_job = (-?[1-9][0-9]*)", server, re.M):
                cancel_status = match[1]
        statuses = list(qstat.iter_statuses(jobs, user, True, cancel_status))
        if any("[" in job_id for job_id in (*ids, *jobs)):
            # Without -t, qstat lists each array as a whole, with its range of indexes.
            arrays = qstat.filter_by_owner(qstat.parse_xml(self.ask("qstat", "-x")), user)
            statuses += list(qstat.iter_uncreated_statuses(arrays, statuses))
        return statuses

    def explain(self, ids: Sequence[str]) -> list[JobStatus]:
        """Look up jobs in PBS Pro's history. TORQUE's `query` already includes completed jobs."""
        if self.is_torque:
            return []
        statuses: list[JobStatus] = []
        for array_id in _get_array_ids(ids):  # qstat reports only one of several ids
            result = self.call("qstat", "-x", "-t", "-f", "-F", "json", array_id)
            if "not configured" in result.stderr:
                break
            raise_if_unreachable(result, _UNREACHABLE_PATTERN)
            statuses += qstat.iter_statuses(qstat.parse_json(result.stdout), user_name())
        return [status for status in statuses if status.state == "ended"]

    def cancel(self, ids: Sequence[str]) -> None:
        """Delete jobs with `qdel`."""
        if self.is_torque:
            self._cancel_torque_jobs(ids)
            return
        # One qdel with several ids can crash the server of OpenPBS 23.06.
        for id_range in _merge_id_ranges(ids):
            self.tell(["qdel"], [id_range], unreachable=_UNREACHABLE_PATTERN)

    def _cancel_torque_jobs(self, ids: Sequence[str]) -> None:
        # Deleting an idle element creates the next one, so in index order each exists in time.
        ids = sorted(ids, key=lambda job_id: list(map(int, re.findall("[0-9]+", job_id))))
        for id_batch in itertools.batched(ids, _MAX_IDS_PER_QDEL, strict=False):
            # The exit status is an error code modulo 256, so only stderr is reliable.
            for line in self.call("qdel", *id_batch).stderr.splitlines():
                if _UNREACHABLE_PATTERN.search(line):
                    raise Unreachable(line)

    def suspend(self, jobs: Sequence[JobStatus]) -> None:
        """Hold queued jobs, and send SIGSTOP to running ones: `qsig -s suspend` is privileged."""
        self._control_jobs(jobs, "qhold", "SIGSTOP")

    def resume(self, jobs: Sequence[JobStatus]) -> None:
        """Release held jobs, and send SIGCONT to running ones."""
        self._control_jobs(jobs, "qrls", "SIGCONT")

    def _control_jobs(self, jobs: Sequence[JobStatus], hold_command: str, signal_name: str) -> None:
        pending_ids = [job.id for job in jobs if job.state in ("queued", "held")]
        # PBS Pro can hold only entire arrays, and TORQUE only the elements that it has created.
        self.tell([hold_command], _get_array_ids(pending_ids))
        self.tell(["qsig", "-s", signal_name], [job.id for job in jobs if job.state == "running"])

    def time_left(self, job_id: str) -> float | None:
        """Return the requested walltime minus the used walltime, with a safety margin."""
        try:
            output = self.ask("qstat", "-f", job_id)
        except Unreachable:
            return None
        limit_seconds = _parse_walltime(output, "Resource_List")
        if not limit_seconds:
            return None
        used_seconds = _parse_walltime(output, "resources_used")
        return max(limit_seconds - used_seconds - _USAGE_LAG_SECONDS, 1)


def _parse_walltime(output: str, attribute: str) -> float:
    """Return the seconds in `ATTRIBUTE.walltime` of `qstat -f` output, or 0 if it is absent."""
    match = re.search(rf"{attribute}\.walltime = ([0-9]+:[0-9]+:[0-9]+)", output)
    return parse_duration(match[1]) if match else 0


def _get_array_ids(ids: Iterable[str]) -> list[str]:
    """Return the distinct ids, with each array element replaced by its array."""
    return sorted({re.sub(r"\[[0-9]+\]", "[]", job_id) for job_id in ids})


def _merge_id_ranges(ids: Iterable[str]) -> list[str]:
    """Return the ids, with consecutive array elements merged into one, such as 7[2-5].host."""
    merged_ids = []
    elements = set()
    for job_id in ids:
        if (match := qstat.JOB_ID_PATTERN.match(job_id)) and match["index"]:
            elements.add((match["number"], match["server"] or "", int(match["index"])))
        else:
            merged_ids.append(job_id)
    first_index = 0
    for number, server, index in sorted(elements):
        if (number, server, index - 1) not in elements:
            first_index = index
        if (number, server, index + 1) not in elements:
            index_range = str(index) if index == first_index else f"{first_index}-{index}"
            merged_ids.append(f"{number}[{index_range}]{server}")
    return merged_ids
