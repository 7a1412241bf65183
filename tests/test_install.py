"""The package, installed outside the checkout, runs the README's demo."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parent.parent


def run_uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_the_demo(source, demo):
    if source == "wheel":
        run_uv("build", "--out-dir", "dist", REPOSITORY_ROOT)  # builds the wheel from the sdist
        [package] = Path("dist").glob("*.whl")
    elif (REPOSITORY_ROOT / ".git").exists():
        package = f"git+{REPOSITORY_ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    run_uv("venv", "--python", sys.executable, "env")
    run_uv("pip", "install", "--python", "env", package)
    [commands] = re.findall(
        r"\(cd notebooks/demo && (.*)\)", (REPOSITORY_ROOT / "README.md").read_text()
    )
    environment = os.environ | {"PATH": f"{demo}/env/bin:/usr/bin:/bin"}
    result = subprocess.run(commands, shell=True, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "61/61" in result.stderr and re.search(r"mut_0.01: 0.9\d+ over 30 seeds", result.stdout)
    job_script = next(Path("results/.hpcnb/jobs").glob("*/job.sh")).read_text()
    assert f"{demo}/env/bin/python" in job_script
