import contextlib
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import hpcnb
from clusters.slurm import SlurmCluster
from hpcnb.system.log import log_os_errors

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

REPOSITORY_ROOT = Path(__file__).parent.parent
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="session")
def shared_data():
    """The directory of third-party data, which is not part of the repository."""
    data_directory = REPOSITORY_ROOT.parent / "shared" / "data"
    if not data_directory.is_dir():
        pytest.skip("the third-party data directory is not beside this checkout")
    return data_directory


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Isolate tests from the user's site profile and state."""
    home = tmp_path_factory.mktemp("home")
    for kind in ("CONFIG", "STATE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(home / kind.lower()))
    monkeypatch.delenv("HPCNB_PROFILE", raising=False)
    return home


@pytest.fixture
def profile(private_home, monkeypatch):
    """A function that writes the site profile."""

    def write_profile(text):
        (private_home / "profile.toml").write_text(text)
        monkeypatch.setenv("HPCNB_PROFILE", str(private_home / "profile.toml"))

    return write_profile


@pytest.fixture
def working_directory(tmp_path, monkeypatch, profile):
    """An empty working directory, with the local backend. Teardown cancels its experiments."""
    monkeypatch.chdir(tmp_path)
    profile('backend = "local"')
    yield tmp_path
    for ledger_directory in tmp_path.glob("*/.hpcnb"):
        with contextlib.suppress(hpcnb.Error), log_os_errors("cancel a test's experiment"):
            hpcnb.cancel(ledger_directory.parent)


@pytest.fixture
def demo(working_directory):
    """The README's demo, in the working directory."""
    demo_directory = REPOSITORY_ROOT / "notebooks" / "demo"
    shutil.copytree(demo_directory / "config", working_directory / "config")
    shutil.copy(demo_directory / "run_list", working_directory)
    return working_directory


@pytest.fixture(scope="session")
def slurm_cluster():
    with SlurmCluster(accounting=False) as cluster:
        yield cluster


@pytest.fixture
def slurm(slurm_cluster, monkeypatch):
    """A real two-node Slurm cluster without accounting, whose queue is emptied afterwards."""
    monkeypatch.setenv("SLURM_CONF", slurm_cluster.config_path)
    yield slurm_cluster
    slurm_cluster.cancel_all_jobs()
