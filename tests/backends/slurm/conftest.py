"""Fixtures for the tests on real Slurm clusters."""

import shutil

import pytest

from backends.slurm.helpers import uses_accounting
from clusters.slurm import SlurmCluster
from hpcnb.control import observations

SHORT_TIMEOUTS_PROFILE = "grace_seconds = 2\nwatchdog_seconds = 3\n"

ACCOUNTING_CONFIG = """
MaxArraySize=8
AccountingStorageEnforce=limits
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=9 State=UP
PartitionName=graceful Nodes=ALL GraceTime=60 State=UP
PartitionName=short Nodes=ALL MaxTime=2 State=UP
"""


@pytest.fixture(autouse=True)
def short_timeouts(working_directory, profile, monkeypatch):
    """The profile names no backend, so every test also checks that Slurm is detected."""
    profile(SHORT_TIMEOUTS_PROFILE)
    monkeypatch.setattr(observations, "SNAPSHOT_MAX_AGE_SECONDS", 0.5)


@pytest.fixture(scope="session")
def accounting_cluster():
    with SlurmCluster(accounting=True, extra_config=ACCOUNTING_CONFIG) as cluster:
        yield cluster


@pytest.fixture
def accounting_slurm(accounting_cluster, monkeypatch):
    """A cluster with accounting, limits, small arrays and preemption."""
    monkeypatch.setenv("SLURM_CONF", accounting_cluster.config_path)
    yield accounting_cluster
    accounting_cluster.cancel_all_jobs()


@pytest.fixture(params=["slurm", pytest.param("accounting_slurm", marks=uses_accounting)])
def any_slurm(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def wrap_command(working_directory, profile):
    """A function that wraps a Slurm command in a script, where $REAL is the original."""

    def write_wrapper(program, body):
        (working_directory / "bin").mkdir(exist_ok=True)
        script_path = working_directory / "bin" / program
        script_path.write_text(
            f"#!/bin/bash\ncd {working_directory}; REAL={shutil.which(program)}\n{body}\n"
        )
        script_path.chmod(0o755)
        profile(f'{SHORT_TIMEOUTS_PROFILE}scheduler_bin = "{working_directory}/bin"')

    return write_wrapper
