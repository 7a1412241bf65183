import subprocess
import sys
import textwrap

import pytest

SETUP_CELL = """
import hpcnb, pandas as pd, pytest
def submit_and_wait(df, **settings):
    return hpcnb.wait(hpcnb.submit(df, quiet=True, **settings), timeout=120)
def collect_values(df, **settings):
    status = hpcnb.logs(submit_and_wait(df, **settings))
    failed_runs = status[status["state"] != "done"]
    assert failed_runs.empty, "\\n".join([*failed_runs["reason"], *failed_runs["log"]])
    return hpcnb.collect(df)["value"].tolist()
def get_state(df):
    return hpcnb.status(df)["state"].item()
"""


@pytest.fixture
def setup_cell():
    return SETUP_CELL


@pytest.fixture
def run_cells(working_directory, monkeypatch):
    """A function that executes cells in a new interpreter's `__main__`, as a new kernel would."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)

    def execute_cells(*cells):
        source = SETUP_CELL + "\n".join(map(textwrap.dedent, cells))
        process = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[-4000:]

    return execute_cells
