import os
import shutil
import subprocess
from typing import NamedTuple

import pytest

from hpcnb.experiment.shell import add_step_checks
from hpcnb.ledger.records import RunSpec, SettingsGroup, SettingsRecord
from hpcnb.runs.inspection import read_failed_steps
from hpcnb.runs.script import render_script
from hpcnb.runs.variables import RunVariables

BASH_PATHS = ["bash", *filter(None, os.environ.get("HPCNB_TEST_BASH", "").split(os.pathsep))]


class ScriptResult(NamedTuple):
    output: str
    files: dict[str, str]
    exit_status: int
    failed_steps: list[tuple[int, str]]

    @property
    def is_failed(self):
        return bool(self.exit_status or self.failed_steps)


@pytest.fixture(params=BASH_PATHS)
def run_script(request, tmp_path):
    """A function that runs a command as its `command.sh` does, or else in plain bash."""

    def execute_command(command, is_checked=True, setup="", files=frozendict()):
        directory = tmp_path / "run"
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        script = f"seed=1\n{command}\n"
        if is_checked:
            spec = RunSpec("a_1", 1, "a", 1, 0, 0, {})
            variables = RunVariables(spec, SettingsGroup(SettingsRecord(setup=setup)), command)
            script = render_script(add_step_checks(command, setup), setup, variables)
        for name, text in {**files, "command.sh": script}.items():
            (directory / name).write_text(text)
        with (tmp_path / "output").open("w") as output:
            process = subprocess.run(
                [request.param, directory / "command.sh"],
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
                timeout=30,
            )
        return ScriptResult(
            (tmp_path / "output").read_text(),
            {path.name: path.read_text() for path in directory.glob("*.txt")},
            process.returncode,
            read_failed_steps(str(directory)),
        )

    return execute_command
