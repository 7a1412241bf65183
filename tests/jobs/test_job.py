"""Single jobs, on the local backend."""

import os
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcnb import Error, Job, JobDescription, backends
from hpcnb.backends.base import Backend, Unreachable
from hpcnb.backends.job import JobStatus
from programs import is_process_alive
from support import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")

TEXT_STRATEGY = st.text(
    st.characters(exclude_characters="\0", exclude_categories=["Cs"]), max_size=20
)


def create_shell_job(script, **fields):
    return Job(JobDescription(executable="sh", arguments=["-c", script], **fields))


@pytest.mark.parametrize("backend", ["local", "slurm", "pbs", "condor"])
@pytest.mark.parametrize(
    "field", ["interactive", "processes_per_host", "threads_per_process", "spmd_variation"]
)
def test_unsupported_saga_field_is_rejected(backend, field):
    with pytest.raises(Error, match=f"{backend} backend does not support {field}"):
        Job(JobDescription(executable="true", **{field: 1}), backend, shared_files=True).run()


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"input": "absent"}, "input: there is no"),
        ({"file_transfer": ["absent > a"]}, "file_transfer: there is no"),
        ({"output": "absent/out"}, "output: there is no directory"),
        ({"working_directory": "absent"}, "working_directory"),
        ({"input": "data", "output": "data"}, "would be emptied"),
        ({"queue": "short"}, "does not support queue"),
        ({"candidate_hosts": ["elsewhere"]}, "candidate_hosts"),
        ({"ppn": 99_999}, "ppn"),
    ],
)
def test_invalid_job_is_rejected_before_submission(fields, expected_message, private_home):
    Path("data").touch()
    job = create_shell_job("true", **fields)
    with pytest.raises(Error, match=expected_message):
        job.run()
    assert job.state == "New" and os.listdir() == ["data"]
    assert not (private_home / "state").exists()


@settings(max_examples=15)
@given(st.lists(TEXT_STRATEGY, max_size=3), TEXT_STRATEGY)
def test_arguments_and_environment_reach_the_job_unchanged(arguments, value):
    with tempfile.TemporaryDirectory() as directory:
        shell_arguments = ["-c", 'printf "%s\\0" "$X" "$@"', "sh", *arguments]
        fields = {"environment": {"X": value}, "working_directory": directory, "output": "out"}
        assert (
            Job(JobDescription(executable="sh", arguments=shell_arguments, **fields)).run().wait()
            == "Done"
        )
        assert Path(directory, "out").read_bytes().decode().split("\0")[:-1] == [value, *arguments]


def test_environment_does_not_overwrite_script_variables():
    Path("data").mkdir()
    environment = {"scratch": os.path.abspath("data"), "stopped": "1", "status": "7", "child": "8"}
    job = create_shell_job('test "$status $child" = "7 8"', environment=environment).run()
    assert job.wait() == "Done"
    assert Path("data").is_dir()


def test_method_called_in_wrong_state_raises_error():
    job = create_shell_job("exit 4")
    for method in (job.wait, job.cancel, job.suspend, job.resume):
        with pytest.raises(Error, match="before it is run"):
            method()
    assert (job.run().wait(), job.exit_code, job.reason) == ("Failed", 4, "exit status 4")
    job.cancel()
    assert job.state == "Failed"
    for method, expected_message in ((job.run, "has been run"), (job.suspend, "is Failed")):
        with pytest.raises(Error, match=expected_message):
            method()
    for job_id in ("12", "local:12", "nowhere:12"):
        with pytest.raises(Error):
            Job.attach(job_id)


@pytest.mark.parametrize("is_suspended", [False, True])
def test_cancel_kills_all_descendant_processes(is_suspended):
    job = create_shell_job("trap '' TERM; sleep 300 & echo $! > pid; wait").run()
    pid = int(wait_until(lambda: Path("pid").exists() and Path("pid").read_text()))
    assert job.wait(0.05) == "Running"
    if is_suspended:
        job.suspend()
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    job.cancel()
    assert job.wait() == "Canceled"
    wait_until(lambda: not is_process_alive(pid))


class TimingOutBackend(Backend):
    """A backend whose submit command times out after the job is queued, and that has no history."""

    template = "body.sh"
    queued_statuses = ()

    def script(self, job):
        return ""

    def submit(self, job, script):
        TimingOutBackend.queued_statuses = [JobStatus("7", job.name, 0, "queued")]
        raise Unreachable("timed out")

    def query(self, ids):
        return self.queued_statuses


def test_job_is_recovered_after_submit_timeout_and_fails_after_leaving_the_queue(
    monkeypatch, profile
):
    monkeypatch.setattr(backends, "get_backend_class", lambda name: TimingOutBackend)
    profile('backend = "slurm"\ngrace_seconds = 0.5')
    job = create_shell_job("true").run()
    assert (job.id, job.state) == ("slurm:7", "Running")
    TimingOutBackend.queued_statuses = []
    assert job.state == "Unknown"
    assert job.wait() == "Failed" and "left no status" in job.reason
