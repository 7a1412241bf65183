"""The backend interface, its errors, and the execution of scheduler commands.

Engines import this module to read class attributes, so its imports are lazy.
"""

import os
import sys
from typing import Any, ClassVar
lazy import itertools
lazy import pwd
lazy import re
lazy import shlex
lazy import shutil
lazy import subprocess
lazy from collections.abc import Mapping, Sequence

from hpcnb.errors import Error
lazy from hpcnb.backends.job import JobDependency, JobDescription, JobStatus
lazy from hpcnb.backends.rendering import DirectiveValueError, render_template
lazy from hpcnb.ledger.records import Site
lazy from hpcnb.runs.environment import add_client_variables
lazy from hpcnb.system.log import is_debug_enabled, log_debug

COMMAND_TIMEOUT_SECONDS = 60
_MAX_IDS_PER_COMMAND = 500
_MAX_LOGGED_STDOUT_LENGTH = 2000  # a queue listing can have megabytes
_MAX_FAILURE_MESSAGE_LENGTH = 10_000


class Rejected(Error):
    """The request is invalid or unsupported, so a retry would fail too."""


class Full(Error):
    """A limit on queued jobs has been reached. A later or smaller submission may succeed."""


class Unavailable(Full):
    """The scheduler accepts no such job at present, for example while its partition is drained."""


class Unreachable(Error):
    """The scheduler gave no valid reply. A submission in progress may have been accepted."""


class Backend:
    """Submits job descriptions to one scheduler, queries their states, and cancels them.

    Scheduler commands run in `environment`. They are looked up in the directory `scheduler_bin`
    first, and then on that environment's PATH.
    """

    template: ClassVar[str]
    """The job script's template, in the `templates` directory of the subclass's package."""

    supports: ClassVar[frozenset[str]] = frozenset((
        "executable", "arguments", "environment", "name", "working_directory", "input", "output",
        "error", "file_transfer", "count", "exit_records",
    ))  # fmt: skip
    """The supported fields of `JobDescription`. The default is those that `body.sh` implements."""

    remembers: ClassVar[bool] = True
    """Whether the scheduler reports why a job ended. If not, the job script records its exit."""

    config_variable: ClassVar[str] = ""
    """The environment variable that selects one of several clusters that have the same name."""

    has_simple_dependencies: ClassVar[bool] = False
    """Whether `dependency` is limited to one array and no timeout, and cannot be rescheduled."""

    has_submit_host_jobs: ClassVar[bool] = False
    """Whether `on_submit_host` is implemented. If so, the watchdog runs and submits there."""

    def __init__(self, environment: Mapping[str, str], scheduler_bin: str | None = None) -> None:
        self.environment = dict(environment)
        directories = os.get_exec_path(self.environment)
        if scheduler_bin:
            directories.insert(0, os.path.expanduser(scheduler_bin))
        self._search_path = os.pathsep.join(directories)

    def is_present(self) -> bool:
        """Return whether this host can submit to the scheduler."""
        return False

    def site(self) -> Site:
        """Return the cluster's limits, and a name that is unique among those sharing its files."""
        return Site()

    def shares_files(self) -> bool:
        """Return whether nodes mount this host's files. The setting `shared_files` overrides it."""
        return True

    def on_submit_host(self, job: JobDescription) -> JobDescription:
        """Return a copy of `job` that runs on the submit host instead of a compute node."""
        raise NotImplementedError

    def check(self, job: JobDescription) -> None:
        """Raise `Rejected` if `job` sets a field that this backend does not support."""
        defaults = JobDescription(executable=job.executable)
        unsupported = [
            f"{field}={getattr(job, field)!r}"
            for field in job.__struct_fields__
            if field not in self.supports and getattr(job, field) != getattr(defaults, field)
        ]
        if unsupported:
            raise self._create_unsupported_error(", ".join(unsupported))

    def variables(self, job: JobDescription) -> dict[str, Any]:
        """Return the variables that the template needs in addition to `job`."""
        return {}

    def script(self, job: JobDescription) -> str:
        """Check `job` and render its script, which exports HPCNB_INDEX and HPCNB_JOB_ID."""
        self.check(job)
        # A subclass that inherits its template needs no `templates` directory.
        defining_class = next(cls for cls in type(self).__mro__ if "template" in vars(cls))
        module_spec = sys.modules[defining_class.__module__].__spec__
        package_name = (module_spec and module_spec.parent) or ""
        try:
            return render_template(package_name, self.template, {"job": job, **self.variables(job)})
        except DirectiveValueError as error:
            raise Rejected(str(error)) from None

    def submit(self, job: JobDescription, script: str) -> list[str]:
        """Submit `job`, and return the id of every array element.

        `script` is the path of its job.sh, in a directory that no other job uses.
        Raises `Rejected`, `Full` or `Unreachable`.
        """
        raise NotImplementedError

    def query(self, ids: Sequence[str]) -> list[JobStatus]:
        """Return all of the user's jobs, in `ids` or not, from one call. Raises `Unreachable`."""
        raise NotImplementedError

    def list_cluster_selectors(self, directives: Sequence[str]) -> list[str]:
        """Return an id for each cluster that may receive a job with `directives`.

        Such an id names no job, but makes `query` list that cluster. "" is the default cluster.
        """
        return [""]

    def explain(self, ids: Sequence[str]) -> list[JobStatus]:
        """Look up jobs that `query` no longer returns in the scheduler's history."""
        return []

    def find_launch_failures(self, ids: Sequence[str]) -> list[str]:
        """Of cancelled jobs whose script never ran, return those that the scheduler cancelled."""
        return []

    def is_preempted(self, job_id: str) -> bool:
        """Return whether a running job is being preempted, although its script got no signal."""
        return False

    def reschedule_job(
        self, job_id: str, delay_seconds: float, dependency: JobDependency | None
    ) -> None:
        """Replace a queued job's `delay` and `dependency`. Raises `Rejected` if that fails."""
        raise self._create_unsupported_error("rescheduling a job")

    def requeue_job(self, job_id: str) -> None:
        """Terminate a running job and queue it again. Raises `Rejected` if that fails."""
        raise self._create_unsupported_error("requeueing a job")

    def cancel(self, ids: Sequence[str]) -> None:
        """Cancel jobs. A job that has already ended is not an error."""
        raise NotImplementedError

    def suspend(self, jobs: Sequence[JobStatus]) -> None:
        """Hold the queued jobs and stop the running ones."""
        raise self._create_unsupported_error("suspend")

    def resume(self, jobs: Sequence[JobStatus]) -> None:
        """Release or continue jobs after `suspend`."""
        raise self._create_unsupported_error("resume")

    def time_left(self, job_id: str) -> float | None:
        """Return a running job's remaining walltime in seconds, or None if unlimited or unknown."""
        return None

    def find(self, program: str) -> str | None:
        """Return the path of a scheduler command, or None if it is not installed."""
        return shutil.which(program, path=self._search_path)

    def call(
        self,
        program: str,
        *arguments: str,
        cwd: str = "/",
        text: str = "",
        variables: Mapping[str, str | None] | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Run and log a scheduler command, and return its result whatever the exit status.

        `text` is its standard input. `variables` are set in its environment, or unset if None.
        Raises `Rejected` if it cannot be executed, and `Unreachable` if it times out.
        """
        path = self.find(program)
        command = [path or program, *arguments]
        if not path:
            _log_command(command, "not on PATH")
            raise Rejected(f"{program} is not on PATH on {os.uname().nodename}; see scheduler_bin")
        environment = {**add_client_variables(self.environment), **(variables or {})}
        try:
            result = subprocess.run(
                command,
                env={name: value for name, value in environment.items() if value is not None},
                cwd=cwd,
                input=text,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=COMMAND_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            outcome = f"timed out after {COMMAND_TIMEOUT_SECONDS} s"
            # Partial output is bytes, even in text mode.
            _log_command(
                command, outcome, os.fsdecode(error.stdout or b""), os.fsdecode(error.stderr or b"")
            )
            raise Unreachable(f"{program} {outcome}") from None
        except OSError as error:
            outcome = f"cannot be executed: {error}"
            _log_command(command, outcome)
            raise Rejected(f"{program} {outcome}") from None
        _log_command(command, f"exit status {result.returncode}", result.stdout, result.stderr)
        return result

    def ask(self, program: str, *arguments: str) -> str:
        """Return the output of a read-only command. Raises `Unreachable` on any failure."""
        try:
            result = self.call(program, *arguments)
        except Rejected as error:
            raise Unreachable(str(error)) from None
        if result.returncode:
            raise Unreachable(format_failure_message(result))
        return result.stdout

    def tell(
        self, command: Sequence[str], ids: Sequence[str], unreachable: re.Pattern[str] | None = None
    ) -> None:
        """Run `command` with the job `ids` appended, in batches.

        A failure raises `Rejected`. With the pattern `unreachable`, a failure whose message
        matches it raises `Unreachable`, and any other failure is ignored.
        """
        for id_batch in itertools.batched(ids, _MAX_IDS_PER_COMMAND, strict=False):
            result = self.call(*command, *id_batch)
            if unreachable:
                raise_if_unreachable(result, unreachable)
            elif result.returncode:
                raise Rejected(format_failure_message(result))

    def _create_unsupported_error(self, feature: str) -> Rejected:
        return Rejected(f"the {type(self).__name__.lower()} backend does not support {feature}")


def refusal(
    reply: subprocess.CompletedProcess[str], full: re.Pattern[str], unreachable: re.Pattern[str]
) -> Error:
    """Return the error to raise for a submit command whose `reply` contains no job id.

    It is `Full` if the message matches `full`. It is `Unreachable` if the message matches
    `unreachable` or the exit status is 0. Otherwise it is `Rejected`.
    """
    message = format_failure_message(reply)
    if full.search(message):
        return Full(message)
    if reply.returncode == 0 or unreachable.search(message):
        return Unreachable(message)
    return Rejected(message)


def raise_if_unreachable(
    result: subprocess.CompletedProcess[str], pattern: re.Pattern[str]
) -> None:
    """Raise `Unreachable` if a command failed with a message that matches `pattern`."""
    if result.returncode and pattern.search(message := format_failure_message(result)):
        raise Unreachable(message)


def format_failure_message(result: subprocess.CompletedProcess[str]) -> str:
    """Return a failed command's stderr, else its stdout, else its exit status, as one line."""
    message = " ".join((result.stderr.strip() or result.stdout).split())
    if not message:
        return f"{os.path.basename(result.args[0])} exited with status {result.returncode}"
    return shorten_message(message, _MAX_FAILURE_MESSAGE_LENGTH)


def shorten_message(message: str, max_length: int) -> str:
    """Keep both ends: a site's filter prints the cause first, and the scheduler prints it last."""
    if len(message) <= max_length:
        return message
    return f"{message[: max_length // 2]} … {message[-max_length // 2 :]}"


def user_name() -> str:
    """Return the login name of the effective user."""
    return pwd.getpwuid(os.geteuid()).pw_name


def _log_command(command: Sequence[str], outcome: str, stdout: str = "", stderr: str = "") -> None:
    if not is_debug_enabled():
        return
    if (omitted_length := len(stdout) - _MAX_LOGGED_STDOUT_LENGTH) > 0:
        stdout = f"{stdout[:_MAX_LOGGED_STDOUT_LENGTH]}... ({omitted_length} more characters)"
    lines = [f"$ {shlex.join(command)}: {outcome}"]
    for stream_name, output in (("stdout", stdout), ("stderr", stderr)):
        if output:
            lines.append(f"{stream_name}: {output.rstrip()}")
    log_debug("%s", "\n".join(lines))
