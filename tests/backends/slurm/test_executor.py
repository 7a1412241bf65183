"""An executor's calls as Slurm jobs."""

import time

import pytest

import hpcnb


def test_calls_share_one_array_and_max_workers_limits_the_allocations(slurm):
    with hpcnb.Executor() as executor:
        failing = executor.submit(int, "x")
        assert list(executor.map(pow, range(3), [2] * 3)) == [0, 1, 4]
        with pytest.raises(ValueError, match="invalid literal"):
            failing.result()
    assert hpcnb.status("results")["job_id"].str.partition("_")[0].nunique() <= 2
    with hpcnb.Executor(max_workers=1, dest_dir="limited") as executor:
        list(executor.map(time.sleep, [0.3] * 4))
    runs = hpcnb.status("limited").sort_values("started")
    assert (runs["started"].to_numpy()[1:] >= runs["ended"].to_numpy()[:-1]).all()
    # A pause between two calls starts a second batch, before which the allocation may end.
    assert runs["job_id"].nunique() <= 2 and runs["job_id"].str.contains("_").all()
