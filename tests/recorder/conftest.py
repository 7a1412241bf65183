import os
import subprocess
import sys

import pytest

from recorder.fixtures import isolated_environment, job_files  # noqa: F401


@pytest.fixture
def write_job_script(tmp_path):
    """Writes a strict bash script with the telemetry functions, `$PY` and `consume_cpu SECONDS`."""

    def write_script(body):
        path = tmp_path / "job.sh"
        path.write_text(
            f"#!/bin/bash\nset -euo pipefail\nexport PY={sys.executable}\n"
            'eval "$($PY -m hpcnb telemetry shell)"\n'
            'consume_cpu() { $PY -Sc "import time\nwhile time.process_time() < $1: pass"; }\n'
            f"export -f consume_cpu\n{body}\n"
        )
        return path

    return write_script


@pytest.fixture
def run_job_script(write_job_script):
    def run_script(body):
        command = ["bash", write_job_script(body)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    return run_script


@pytest.fixture
def install_stub(tmp_path, monkeypatch):
    """Puts a shell script on PATH, as a stub for a program that this machine lacks."""
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    monkeypatch.setenv("PATH", f"{bin_directory}:{os.environ['PATH']}")

    def write_stub(name, body):
        (bin_directory / name).write_text(f"#!/bin/bash\n{body}\n")
        (bin_directory / name).chmod(0o755)

    return write_stub
