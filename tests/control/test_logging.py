"""HPCNB_LOG_LEVEL, against a real scheduler."""

import os
import subprocess
from pathlib import Path

import pytest

import hpcnb
from support import wait_until


@pytest.mark.parametrize("level", ["debug", None])
def test_debug_logs_each_scheduler_command_and_decision(working_directory, slurm, level):
    Path("run_list").write_text("1..2 r true\n")
    environment = os.environ | ({"HPCNB_LOG_LEVEL": level} if level else {})
    command = ["hpcnb", "submit", "--backend", "slurm"]
    log = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stderr
    assert set(hpcnb.wait("results")["state"]) == {"done"}
    # A job runs its step after it has recorded the outcome that `wait` returns on.
    wait_until(lambda: not slurm.list_jobs())
    job_logs = "".join(path.read_text() for path in Path("results").glob(".hpcnb/jobs/*/*.log"))
    if level:
        assert "squeue" in log and log.count("/sbatch ") == 2
        assert "SubmitJob(kind='watchdog'" in log and "SubmitJob(kind='runs', count=2" in log
        assert "FinishStep()" in job_logs
    else:
        assert log == job_logs == ""
