"""Which variables of the submitting process reach a run."""

import os

import pytest

from hpcnb.runs.environment import (
    add_allocation_variables,
    add_client_variables,
    capture_environment,
)


@pytest.mark.parametrize(
    ("assignment", "is_kept_outside_job", "is_kept_inside_job"),
    [
        ("SLURM_MPI_TYPE=pmix", True, True),
        ("SLURM_PMIX_DIRECT_CONN=false", True, True),
        ("PMIX_MCA_psec=native", True, True),
        ("SRUN_EXPORT_ENV=ALL", True, True),
        ("SLURM_EXPORT_ENV=ALL", True, True),
        ("SLURM_EXPORT_ENV=NONE", True, False),
        ("SLURM_CPU_BIND=cores", True, False),
        ("SLURM_CONF=/etc/slurm/slurm.conf", True, True),
        ("KRB5CCNAME=FILE:/home/me/ticket", True, True),
        ("SLURM_NTASKS=4", False, False),
        ("SLURM_PMIX_MAPPING_SERV=(vector)", False, False),
        ("PMIX_RANK=0", False, False),
        ("SLURM_CONF=/var/spool/slurmd/conf-cache/slurm.conf", False, False),
        ("SLURM_CONF=/run/slurm/conf/slurm.conf", False, False),
        ("KRB5CCNAME=FILE:/tmp/krb5cc_1000_x", False, False),
        ("KRB5CCNAME=KEYRING:persistent:1000", False, False),
        ("DISPLAY=localhost:10.0", False, False),
    ],
)
def test_captured_variables(monkeypatch, assignment, is_kept_outside_job, is_kept_inside_job):
    name, _, value = assignment.partition("=")
    monkeypatch.setattr(os, "environ", {name: value})
    assert (name in capture_environment(for_other_nodes=True)) == is_kept_outside_job
    os.environ["SLURM_JOB_ID"] = "7"
    assert (name in capture_environment(for_other_nodes=True)) == is_kept_inside_job


def test_ticket_cache_reaches_scheduler_commands_and_local_runs_only(monkeypatch):
    monkeypatch.setattr(os, "environ", {"KRB5CCNAME": "/tmp/login"})
    assert capture_environment(for_other_nodes=False) == {"KRB5CCNAME": "/tmp/login"}
    stored_environment = capture_environment(for_other_nodes=True)
    command_environment = add_client_variables(stored_environment)
    assert command_environment["KRB5CCNAME"] == "/tmp/login"
    monkeypatch.setattr(os, "environ", command_environment | {"SLURM_JOB_ID": "7"})
    assert add_allocation_variables(stored_environment) == {"SLURM_JOB_ID": "7"}
    os.environ["KRB5CCNAME"] = "/tmp/job7"  # as a site's plugin sets it
    assert add_allocation_variables(stored_environment)["KRB5CCNAME"] == "/tmp/job7"
