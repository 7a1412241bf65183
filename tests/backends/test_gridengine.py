"""The Grid Engine extension, as an example of a third-party backend."""

import importlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from backends.fake_commands import FakeCommands
from hpcnb import JobDescription
from hpcnb.backends.base import Full, Unreachable

EXTENSION_DIRECTORY = Path(__file__).parents[2] / "extensions" / "hpcnb-gridengine"


@pytest.fixture
def commands(tmp_path):
    return FakeCommands(tmp_path / "bin")


@pytest.fixture
def backend(commands, monkeypatch):
    monkeypatch.syspath_prepend(EXTENSION_DIRECTORY)
    return commands.create_backend(importlib.import_module("hpcnb_gridengine").GridEngine)


def test_entry_point_enables_detection_and_dry_run(commands, tmp_path):
    project = tomllib.loads((EXTENSION_DIRECTORY / "pyproject.toml").read_text())["project"]
    [(name, target)] = project["entry-points"]["hpcnb.backends"].items()
    (metadata_directory := tmp_path / "hpcnb_gridengine-0.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
    (metadata_directory / "entry_points.txt").write_text(f"[hpcnb.backends]\n{name} = {target}\n")
    commands.set_output("qsub")
    commands.set_output("qconf", "max_aj_tasks   2\n")
    program = (
        "import hpcnb; hpcnb.submit(hpcnb.sweep('r', 'true', range(3)), "
        f"scheduler_bin={str(commands.directory)!r}, dry_run=True)"
    )
    environment = {
        "PATH": f"{commands.directory}:/bin",
        "PYTHONPATH": f"{EXTENSION_DIRECTORY}:{tmp_path}",
    }
    stdout = subprocess.check_output(
        [sys.executable, "-c", program], env=environment, cwd=tmp_path, text=True
    )
    assert "#$ -t 1-2\n" in stdout and "#$ -t 1-1\n" in stdout and "to gridengine" in stdout


def test_job_is_translated_and_arguments_cannot_inject_directives(backend, commands, tmp_path):
    fields = {"arguments": ["\n#$ -q other"], "count": 2, "ppn": 2, "mem_request": 1}
    job = JobDescription(executable="echo", **fields)
    directives = [line for line in backend.script(job).splitlines() if line.startswith("#$")]
    assert directives[-2:] == ["#$ -l h_vmem=512M", "#$ -pe smp 2"]
    commands.set_output("qsub", "31.1-2:1\n")
    assert backend.submit(job, f"{tmp_path}/job.sh") == ["31.1", "31.2"]
    commands.set_output(
        "qsub", stderr="job rejected: only 5 jobs are allowed per user", exit_status=25
    )
    with pytest.raises(Full):
        backend.submit(job, f"{tmp_path}/job.sh")


def test_query_reports_the_state_of_each_task(backend, commands):
    states = {"r": "running", "qw": "queued", "hqw": "held", "Eqw": "held", "dr": "ending"}
    job_elements = (
        f"<job_list><JB_job_number>3</JB_job_number><JB_name>r.tag</JB_name><state>{state_code}</state>"
        f"<tasks>{task}</tasks></job_list>"
        for task, state_code in enumerate(states, 1)
    )
    commands.set_output(
        "qstat", f"<?xml version='1.0'?><job_info>{''.join(job_elements)}</job_info>"
    )
    assert [(status.index, status.state) for status in backend.query([])] == list(
        enumerate(states.values())
    )
    commands.set_output("qstat", "<?xml version='1.0'?><comunication_error/>")
    with pytest.raises(Unreachable):
        backend.query([])
