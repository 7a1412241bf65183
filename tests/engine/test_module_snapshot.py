"""Imports in a job execute the snapshots of the user's modules."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import require_dependency

PROGRAM = """
import json, sys
from hpcnb.engine.module_snapshot import install_snapshot_finder
install_snapshot_finder(json.loads(sys.argv[1]))
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "snapshots").mkdir()
    return tmp_path / "project"


def create_snapshots(project, contents):
    """Write each file, and a snapshot of it; return the argument of `install_snapshot_finder`."""
    modules = {}
    for index, (relative_path, content) in enumerate(contents.items()):
        paths = project.parent / "snapshots" / str(index), project / relative_path
        paths[1].parent.mkdir(parents=True, exist_ok=True)
        for path in paths:
            path.write_bytes(content)
        name = relative_path.partition(".")[0].removesuffix("/__init__").replace("/", ".")
        modules[name] = list(map(str, paths))
    return modules


def run_job(modules, source):
    command = [sys.executable, "-c", PROGRAM + source, json.dumps(modules)]
    return subprocess.run(
        command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ).stdout


def test_snapshot_is_executed_beside_the_original_files(project):
    modules = create_snapshots(project, {"pkg/__init__.py": b"", "pkg/core.py": b"VALUE = 1"})
    (project / "pkg/core.py").write_text("VALUE = 2")
    (project / "pkg/untracked.py").write_text("VALUE = 3")
    (project / "pkg/data.txt").write_text("4")
    source = """
import importlib.resources, pkg.core, pkg.untracked
data = importlib.resources.read_text(pkg, "data.txt")
print(pkg.core.VALUE, pkg.untracked.VALUE, data, pkg.core.__file__)
"""
    assert run_job(modules, source) == f"1 3 4 {project}/pkg/core.py\n"
    assert {path.name for path in (project.parent / "snapshots").iterdir()} == {"0", "1"}


@pytest.mark.parametrize("is_deleted", [False, True])
def test_module_in_namespace_package_is_imported(project, is_deleted):
    modules = create_snapshots(project, {"space/nested/tool.py": b"VALUE = 1"})
    if is_deleted:
        shutil.rmtree(project)
    source = f"""
sys.path.append({str(project)!r})
import space.nested.tool
print(space.nested.tool.VALUE, *space.nested.__path__)
"""
    assert run_job(modules, source) == f"1 {project}/space/nested\n"


def test_traceback_shows_the_lines_of_the_snapshot(project):
    modules = create_snapshots(project, {"failing.py": b"1 / 0  # submitted"})
    (project / "failing.py").write_text("pass  # edited")
    assert "1 / 0  # submitted" in run_job(modules, "import failing")


def test_extension_module_is_loaded_from_its_snapshot(project):
    spec = importlib.util.find_spec("_statistics")
    require_dependency(spec.has_location, "_statistics as a shared library")
    modules = create_snapshots(project, {"pkg/_statistics.so": Path(spec.origin).read_bytes()})
    shutil.rmtree(project)
    source = (
        "from pkg import _statistics as m\nprint(m._normal_dist_inv_cdf(0.5, 1, 1), m.__file__)"
    )
    assert run_job(modules, source) == f"1.0 {project}/pkg/_statistics.so\n"
