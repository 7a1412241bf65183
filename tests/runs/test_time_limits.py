"""The interval between a run's stop request and its time limit."""

import pytest

from hpcnb.runs.time_limits import compute_stop_margin


@pytest.mark.parametrize(
    ("walltime_seconds", "expected_margin"), [(4, 1), (120, 6), (3600, 180), (14_400, 600)]
)
def test_stop_margin_scales_with_the_walltime(walltime_seconds, expected_margin):
    assert compute_stop_margin(walltime_seconds) == expected_margin
