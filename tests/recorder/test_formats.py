import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcnb.cli.telemetry import parse_walltime
from hpcnb.recorder import allocation, formats


@given(st.integers(0, 10**8), st.integers(0, 2**45))
def test_walltimes_and_sizes_round_trip(seconds, byte_count):
    assert parse_walltime(formats.format_walltime(seconds)) == seconds
    assert formats.parse_size(formats.format_size(byte_count).swapcase()) == byte_count


@pytest.mark.parametrize(
    ("text", "expected_seconds"),
    [("90", 5400), ("10:00", 600), ("1-2", 93600), ("1-00:30", 88200), ("UNLIMITED", 0)],
)
def test_slurm_time_limit_formats_are_parsed(text, expected_seconds):
    environment = {"SLURM_JOB_ID": "7", "SLURM_TIMELIMIT": text}
    assert allocation.query_job_limits(environment) == (expected_seconds, 0)
