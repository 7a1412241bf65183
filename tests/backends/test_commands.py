"""The execution and logging of scheduler commands, and Slurm's remaining walltime."""

import logging
import subprocess
import sys

import pytest

from backends.fake_commands import FakeCommands
from hpcnb import Job, JobDescription
from hpcnb.backends import base
from hpcnb.backends.base import Backend, Rejected, Unreachable
from hpcnb.backends.slurm import Slurm


@pytest.fixture
def commands(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "hpcnb")
    return FakeCommands(tmp_path / "bin")


def test_command_is_logged_with_exit_status_and_output(commands, caplog):
    commands.set_output("fake_submit", "job 7", "quota is low", exit_status=3)
    commands.create_backend(Backend).call("fake_submit", "a b")
    assert "fake_submit 'a b': exit status 3\nstdout: job 7\nstderr: quota is low" in caplog.text


def test_timeout_is_logged_with_partial_output(commands, caplog, monkeypatch):
    monkeypatch.setattr(base, "COMMAND_TIMEOUT_SECONDS", 2)
    commands.write_script("fake_submit", "echo connecting; exec sleep 60")
    with pytest.raises(Unreachable, match="timed out"):
        commands.create_backend(Backend).call("fake_submit")
    assert "fake_submit: timed out after 2 s\nstdout: connecting" in caplog.text


def test_absent_or_invalid_executable_is_logged(commands, caplog):
    backend = commands.create_backend(Backend)
    with pytest.raises(Rejected, match="not on PATH"):
        backend.call("fake_submit")
    commands.set_output("fake_submit")
    (commands.directory / "fake_submit").write_text("#!/absent/interpreter\n")
    with pytest.raises(Rejected, match="cannot be executed"):
        backend.call("fake_submit")
    assert "fake_submit: not on PATH" in caplog.text
    assert "fake_submit: cannot be executed" in caplog.text


@pytest.mark.usefixtures("working_directory")
def test_local_backend_logs_starts_and_signals(caplog):
    caplog.set_level(logging.DEBUG, "hpcnb")
    Job(JobDescription(executable="sleep", arguments=[60])).run().cancel()
    assert "with index 0 as local job" in caplog.text
    assert "sent SIGTERM to process" in caplog.text


@pytest.mark.parametrize(
    ("output", "expected_seconds"),
    [("1:05\n", 65), ("Banner\n2-03:00:01\n", 183_601), ("UNLIMITED\n", None), ("", None)],
)
def test_slurm_time_left_is_parsed(commands, output, expected_seconds):
    commands.set_output("squeue", output)
    assert commands.create_backend(Slurm).time_left("1_0") == expected_seconds


@pytest.mark.parametrize(
    ("reason", "expected_state"),
    [("QOSMinGRES", "held"), ("QOSMaxMemoryPerNode", "held"), ("QOSMaxNodePerUserLimit", "queued")],
)
def test_slurm_job_that_its_qos_never_admits_is_held(commands, reason, expected_state):
    commands.set_output("squeue", f"7_0|PENDING|{reason}|name")
    assert [job.state for job in commands.create_backend(Slurm).query([])] == [expected_state]


def test_slurm_without_sacct_has_no_history(tmp_path):
    assert Slurm({"PATH": str(tmp_path)}).explain(["1_0"]) == []


def test_reading_class_attributes_imports_no_large_module():
    program = """
import sys
import hpcnb.experiment.dependencies, hpcnb.experiment.shell, hpcnb.experiment.values
from hpcnb.backends import get_backend_class
for name in ("local", "slurm", "pbs", "condor"):
    get_backend_class(name).has_submit_host_jobs
print(*sys.modules)
"""
    imported_modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    large_modules = {
        "subprocess", "shutil", "jinja2", "psutil", "json", "tarfile", "importlib.metadata",
        "logging", "msgspec", "pandas", "numpy",
    }  # fmt: skip
    assert not large_modules.intersection(imported_modules)
