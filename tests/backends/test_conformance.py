"""One suite for every backend. HPCNB_TEST_BACKENDS=NAME,… adds a site's own backends."""

import contextlib
import functools
import os

import pytest

from backends.conformance import (
    condor_cases,
    dependency_cases,
    experiment_cases,
    job_cases,
    search_cases,
)
from backends.conformance.runner import STAGING_SITE_NAME
from backends.conformance.sites import open_site

BUILT_IN_SITE_NAMES = ("local", "slurm", "condor", STAGING_SITE_NAME, "pbs", "gridengine")
SCHEDULER_ONLY_CASE = experiment_cases.check_no_run_is_resubmitted_after_a_scheduler_cancel


def list_site_names():
    extra_names = filter(None, os.environ.get("HPCNB_TEST_BACKENDS", "").split(","))
    return list(dict.fromkeys((*BUILT_IN_SITE_NAMES, *extra_names)))


def list_cases(site_name):
    modules = [experiment_cases, job_cases, search_cases]
    if site_name.startswith("condor"):
        modules.append(condor_cases)
    if site_name in ("pbs", "gridengine"):
        modules.append(dependency_cases)
    cases = [
        function
        for module in modules
        for name, function in vars(module).items()
        if name.startswith("check_")
    ]
    if site_name == "local":
        cases.remove(SCHEDULER_ONLY_CASE)
    return cases


def build_parameters():
    parameters = []
    for site_name in list_site_names():
        # A case uses the user's whole queue, and only Slurm has a cluster for each xdist worker.
        marks = [] if site_name in ("local", "slurm") else [pytest.mark.xdist_group(site_name)]
        for case in list_cases(site_name):
            case_id = f"{site_name}-{case.__name__.removeprefix('check_')}"
            parameters.append(pytest.param(site_name, case, id=case_id, marks=marks))
    return parameters


@pytest.fixture(scope="module")
def get_site(request):
    """A function that starts a site on first use, and reuses it for the other cases."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(open_site(name, request)))


@pytest.mark.parametrize(("site_name", "case"), build_parameters())
def test_conformance(get_site, site_name, case):
    get_site(site_name).run_case(case)
