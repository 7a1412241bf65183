"""`hpcnb doctor` leaves neither files nor jobs, whatever its result."""

import os

import pytest

from hpcnb.api import doctor
from programs import run_cli

pytestmark = pytest.mark.usefixtures("working_directory")


def test_failed_job_is_reported_with_its_log_and_leaves_no_files():
    result = run_cli("doctor", "--set", "setup=echo no such module; exit 3")
    assert result.returncode == 1 and "no such module" in result.stdout
    assert os.listdir() == []


def test_job_that_exceeds_the_timeout_leaves_no_files():
    assert "FAIL" in set(doctor.check_site(".", 0.5, setup="sleep 60")["result"])
    assert os.listdir() == []


def test_missing_directory_is_a_finding():
    finding = doctor.check_site("absent", 5).iloc[-1]
    assert finding["result"] == "FAIL" and "absent" in finding["found"]
