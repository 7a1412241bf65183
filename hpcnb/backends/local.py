"""The local backend, on which each job is a detached process on this host."""

import os
lazy import contextlib
lazy import signal
lazy import subprocess
lazy from collections.abc import Iterator, Sequence

lazy import psutil

from hpcnb.backends.base import Backend, Full, Rejected
lazy from hpcnb.backends import platforms
lazy from hpcnb.backends.job import JobDescription, JobStatus
lazy from hpcnb.system.files import generate_token
lazy from hpcnb.system.host_memory import read_memory_gigabytes
lazy from hpcnb.system.log import log_debug
lazy from hpcnb.system.processes import LOCAL_JOB_VARIABLE

# The outer shell exits at once, so that the job is not a child of a kernel that may be shut down.
_DETACH_SCRIPT = '/bin/sh "$0" "$1" </dev/null >/dev/null 2>&1 & echo $!'


class Local(Backend):
    """Runs jobs on this host.

    A job id is PID.TOKEN@HOST. The token is also in the process's environment, which detects a
    reused pid.
    """

    template = "local.sh"
    supports = Backend.supports | {
        "walltime", "mem_request", "ppn", "candidate_hosts", "architecture", "operating_system",
        "start_time", "delay",
    }  # fmt: skip

    def check(self, job: JobDescription) -> None:
        """Also reject resources and platforms that this host does not have."""
        super().check(job)
        for field, host_property in _find_unmet_requirements(job):
            value = getattr(job, field)
            raise Rejected(f"{field}={value!r} cannot be satisfied: this host {host_property}")

    def submit(self, job: JobDescription, script: str) -> list[str]:
        """Start one detached process for each array element."""
        return [self._start_process(script, index) for index in range(job.count)]

    def _start_process(self, script: str, index: int) -> str:
        marker = f"{generate_token()}@{os.uname().nodename}"
        try:
            pid_text = subprocess.check_output(
                ["/bin/sh", "-c", _DETACH_SCRIPT, script, str(index)],
                env={**self.environment, LOCAL_JOB_VARIABLE: marker},
                stdin=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        except (OSError, subprocess.CalledProcessError) as error:
            log_debug("could not start %s with index %d: %s", script, index, error)
            raise Full(f"cannot start a process: {error}") from None
        job_id = f"{int(pid_text)}.{marker}"
        log_debug("started %s with index %d as local job %s", script, index, job_id)
        return job_id

    def query(self, ids: Sequence[str]) -> list[JobStatus]:
        """Return the status of each job in `ids`. There is no queue that lists other jobs."""
        return [_get_job_status(job_id) for job_id in ids]

    def cancel(self, ids: Sequence[str]) -> None:
        """Send SIGTERM to each job, and SIGCONT in case it is suspended."""
        for pid in self._find_running_pids(ids):
            _send_signal(pid, signal.SIGTERM)
            _send_signal(pid, signal.SIGCONT)

    def suspend(self, jobs: Sequence[JobStatus]) -> None:
        """Send SIGSTOP to each job's process group."""
        for pid in self._find_running_pids([job.id for job in jobs]):
            _send_signal(pid, signal.SIGSTOP, entire_group=True)

    def resume(self, jobs: Sequence[JobStatus]) -> None:
        """Send SIGCONT to each job's process group."""
        for pid in self._find_running_pids([job.id for job in jobs]):
            _send_signal(pid, signal.SIGCONT, entire_group=True)

    def _find_running_pids(self, ids: Sequence[str]) -> list[int]:
        running_ids = (status.id for status in self.query(ids) if status.state == "running")
        return [int(job_id.partition(".")[0]) for job_id in running_ids]


def _find_unmet_requirements(job: JobDescription) -> Iterator[tuple[str, str]]:
    """Yield each field that this host does not satisfy, with the relevant property of the host."""
    host = os.uname()
    cpu_count = os.cpu_count() or 1
    memory_gigabytes = read_memory_gigabytes()
    host_names = {host.nodename, host.nodename.partition(".")[0], "localhost"}
    if job.ppn > cpu_count:
        yield "ppn", f"has {cpu_count} CPUs"
    if (job.mem_request or 0) > memory_gigabytes:
        yield "mem_request", f"has {memory_gigabytes:.1f} GB"
    if job.candidate_hosts and host_names.isdisjoint(job.candidate_hosts):
        yield "candidate_hosts", f"is {host.nodename}"
    if not platforms.is_name_allowed(host.machine, platforms.machines(job.architecture)):
        yield "architecture", f"is {host.machine}"
    if not platforms.is_name_allowed(host.sysname, platforms.systems(job.operating_system)):
        yield "operating_system", f"runs {host.sysname}"


def _get_job_status(job_id: str) -> JobStatus:
    pid_text, _, marker = job_id.partition(".")
    if (host := marker.partition("@")[2]) != os.uname().nodename:
        return JobStatus(job_id, "", 0, "remote", detail=f"on {host}")
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(int(pid_text))
        if process.status() != psutil.STATUS_ZOMBIE:
            environment = process.environ()  # empty while the process is in exec
            if not environment or environment.get(LOCAL_JOB_VARIABLE) == marker:
                return JobStatus(job_id, "", 0, "running")
    return JobStatus(job_id, "", 0, "ended", "exited", "its engine died")


def _send_signal(pid: int, signal_number: signal.Signals, entire_group: bool = False) -> None:
    target = f"the process group of {pid}" if entire_group else f"process {pid}"
    try:
        if entire_group:
            os.killpg(os.getpgid(pid), signal_number)
        else:
            os.kill(pid, signal_number)
    except ProcessLookupError:
        log_debug("did not send %s to %s, which has exited", signal_number.name, target)
    else:
        log_debug("sent %s to %s", signal_number.name, target)
