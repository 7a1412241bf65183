"""Running a peer's driver in a process of its own.

Parsl and executorlib do not support Python 3.15, so uv runs them under Python 3.14. To use an
existing environment instead, set HPCNB_PEER_PYTHON to an interpreter that has them and pandas.
"""

import os
import subprocess
import sys


def get_python_command(tool_name):
    if tool_name not in ("parsl", "executorlib"):
        return [sys.executable]
    if peer_python := os.environ.get("HPCNB_PEER_PYTHON"):
        return [peer_python]
    uv_options = ["--no-project", "--isolated", "--python", "3.14", "--with", f"{tool_name},pandas"]
    return [sys.executable, "-m", "uv", "run", *uv_options, "python"]


def measure_rate(driver_path, tool_name, run_count, launcher=()):
    os.sync()  # so that the previous tool's writeback does not slow this one
    command = [*launcher, *get_python_command(tool_name), driver_path, tool_name, str(run_count)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"the {tool_name} driver failed:\n{result.stderr}")
    return float(result.stdout.split()[-1])
