"""Binder's installation steps, in new environments and a copy of the files that git tracks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from support import require_dependency

ROOT = Path(__file__).parent.parent
KERNEL_ASSERTIONS = """
import os, shutil, subprocess, sys
assert sys.version_info[:2] == (3, 15) and sys.prefix != os.environ["NB_PYTHON_PREFIX"]
assert shutil.which("python") == f"{sys.prefix}/bin/python"
assert subprocess.check_output(["node", "--version"]).startswith(b"v26.")
"""


def copy_tracked_files(output_directory):
    tracked_names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    for name in filter(None, tracked_names.split("\0")):
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, output_directory / name)


@pytest.mark.skipif(not os.environ.get("CI"), reason="it downloads packages; set CI=1 to run it")
@pytest.mark.timeout(900)
def test_binder_installs_all_dependencies_of_the_tutorials(tmp_path):
    require_dependency(shutil.which("micromamba"), "micromamba")
    checkout, conda_directory = tmp_path / "checkout", tmp_path / "conda"
    server_prefix = conda_directory / "envs" / "notebook"
    copy_tracked_files(checkout)
    test_bin_directory = str(Path(sys.executable).parent)
    search_path = [directory for directory in os.get_exec_path() if directory != test_bin_directory]
    environment = os.environ | {
        "PATH": os.pathsep.join([str(server_prefix / "bin"), *search_path]),
        "PIP_COMPILE": "false",
        "TMPDIR": str(tmp_path),
        # repo2docker sets these three.
        "CONDA_DIR": str(conda_directory),
        "MAMBA_ROOT_PREFIX": str(conda_directory),
        "NB_PYTHON_PREFIX": str(server_prefix),
    }
    environment.pop("PYTHONPATH", None)

    def run_command(*command):
        result = subprocess.run(
            command, cwd=checkout, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout + result.stderr

    server_version = (checkout / "binder/runtime.txt").read_text().strip().removeprefix("python-")
    create_options = "--yes", "--override-channels", "--channel=conda-forge", "--prefix"
    run_command(
        "micromamba", "create", *create_options, server_prefix, f"python={server_version}", "pip"
    )
    run_command("python", "-m", "pip", "install", "-r", "binder/requirements.txt")
    run_command("binder/postBuild")

    shutil.rmtree(checkout / "hpcnb")  # only the installed package may be imported
    extensions = run_command("jupyter", "labextension", "list")
    assert "jupyterlab-runlist" in extensions and "jupyterlab-manager" in extensions
    assert "usage: hpcnb" in run_command("hpcnb", "--help")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(KERNEL_ASSERTIONS)])
    nbformat.write(notebook, tmp_path / "kernel.ipynb")
    run_command("jupyter", "execute", "--kernel_name=python3", tmp_path / "kernel.ipynb")
    tutorials = sorted(checkout.glob("notebooks/*.ipynb"))
    assert len(tutorials) == 9
    run_command("jupyter", "execute", *tutorials)
