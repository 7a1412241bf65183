"""Real conda, Lmod and venv, in `setup` and in a command."""

import subprocess
import sys
from pathlib import Path

import pandas as pd

import hpcnb
from support import require_dependency

CONDA_ROOT = Path("/opt/hpcnb-conda")
LMOD_INIT = Path("/usr/share/lmod/lmod/init/bash")


def assert_activation_works(activation, variable, expected_value, failing_activation):
    command = f"echo ${variable}"
    runs = pd.DataFrame(
        [
            {"setup": activation, "command": command},
            {"command": f"{activation}; {command}"},
            {"command": f"set -e -o pipefail; {activation} && {command}"},
            {"setup": failing_activation, "command": "true"},
            {"command": f"{failing_activation}; true"},
        ]
    ).assign(name="a", seed=range(5))
    status = hpcnb.logs(hpcnb.wait(hpcnb.submit(runs)))
    assert status["state"].tolist() == ["done"] * 3 + ["failed"] * 2, status["reason"].tolist()
    assert status["log"].tolist()[:3] == [expected_value] * 3
    assert all("absent" in reason for reason in status["reason"].iloc[3:])


def test_conda_activate(working_directory):
    require_dependency((CONDA_ROOT / "bin/conda").exists(), f"conda in {CONDA_ROOT}")
    prefix = working_directory / "environment"
    (prefix / "conda-meta").mkdir(parents=True)
    (prefix / "conda-meta/history").touch()
    for hook in (
        f"source {CONDA_ROOT}/etc/profile.d/conda.sh",
        f'eval "$({CONDA_ROOT}/bin/conda shell.bash hook)"',
    ):
        activation, failing_activation = (f"{hook}; conda activate {x}" for x in (prefix, "absent"))
        assert_activation_works(activation, "CONDA_PREFIX", str(prefix), failing_activation)
        Path("results").rename(f"results-{hook[:4]}")


def test_module_load(working_directory):
    require_dependency(LMOD_INIT.exists(), "Lmod")
    Path("modules/sim").mkdir(parents=True)
    Path("modules/sim/1.0.lua").write_text('setenv("SIM_ROOT", "/opt/sim")\n')
    prefix = f"module use {working_directory}/modules; module load"
    assert_activation_works(f"{prefix} sim", "SIM_ROOT", "/opt/sim", f"{prefix} absent")


def test_venv(working_directory):
    prefix = working_directory / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    activation = f"source {prefix}/bin/activate; deactivate; . {prefix}/bin/activate"
    assert_activation_works(activation, "VIRTUAL_ENV", str(prefix), "source absent/bin/activate")
