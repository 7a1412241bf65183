"""Several runs in each allocation."""

import hpcnb
from backends.slurm.helpers import wait_for_empty_queue
from programs import read_run_log, run_experiment, submit_from_subprocess


def test_packed_runs_share_allocations_and_respect_dependencies(slurm):
    submit_from_subprocess("set pack 3\n1..150 r sleep 0.05\n0 last ls .. | wc -l\nafter last r")
    wait_for_empty_queue(slurm)
    status = hpcnb.status("results")
    assert set(status["state"]) == {"done"} and int(read_run_log("last_0")) == 151
    assert 2 <= status["job_id"].nunique() <= 4


def test_pack_starts_no_run_that_is_unlikely_to_fit(slurm):
    status = run_experiment("set pack 1\nset walltime 0.002\n1..4 r sleep 2")  # two fit in 7.2 s
    assert set(status["state"]) == {"done"} and set(status["attempt"]) == {1}
    assert status["job_id"].nunique() >= 2


def test_run_interrupted_by_its_packs_time_limit_gets_a_full_allocation(slurm):
    status = run_experiment("set pack 1\nset walltime 0.002\n1..3 r sleep $((seed == 3 ? 5 : 1)).4")
    assert set(status["state"]) == {"done"}
    assert list(status["attempt"]) == [1, 1, 2]
