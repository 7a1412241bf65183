import subprocess
import sys
from pathlib import Path

import pytest

import hpcnb

BIN_DIRECTORY = Path(sys.executable).parent


@pytest.fixture
def job_directory(tmp_path):
    return tmp_path / "job"


@pytest.fixture
def server(job_directory):
    with hpcnb.tasks.serve(job_directory) as running_server:
        yield running_server


@pytest.fixture
def client(server):
    with server.client() as connected_client:
        yield connected_client


@pytest.fixture
def run_hpcnb_task():
    """A function that runs the installed `hpcnb-task` program."""

    def run_program(*arguments):
        command = [BIN_DIRECTORY / "hpcnb-task", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True)

    return run_program


@pytest.fixture
def start_command(tmp_path):
    """A function that starts `hpcnb task ...` in the background. Teardown kills the processes."""
    processes = []

    def start_process(*arguments, **popen_options):
        command = [BIN_DIRECTORY / "hpcnb", "task", *map(str, arguments)]
        pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, cwd=tmp_path, **pipe_options, **popen_options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()
