"""The same programs observe the same with ProcessPoolExecutor and with hpcnb's executor."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


def read_observations(directory, executor_kind):
    (directory := directory / executor_kind).mkdir()
    command = [sys.executable, Path(__file__).with_name("pool_programs.py"), executor_kind]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stderr[-4000:]
    observations, value_at_exit = process.stdout.splitlines()
    return json.loads(observations) | {"value_at_exit": value_at_exit}


@pytest.mark.parametrize("executor_kind", ["fresh", "reuse"])
def test_programs_behave_as_with_a_process_pool(working_directory, executor_kind):
    expected = read_observations(working_directory, "process")
    assert read_observations(working_directory, executor_kind) == expected
