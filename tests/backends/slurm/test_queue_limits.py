"""Experiments that share a limit on the number of queued jobs."""

import threading
from pathlib import Path

import hpcnb
from backends.slurm.helpers import uses_accounting, wait_for_empty_queue
from programs import submit_from_subprocess


def measure_peak_job_count(cluster, submit_runs):
    job_counts, stop_event = [], threading.Event()

    def sample_job_counts():
        while not stop_event.wait(0.1):
            job_counts.append(len(cluster.list_jobs()))

    sampler_thread = threading.Thread(target=sample_job_counts)
    sampler_thread.start()
    try:
        submit_runs()
        wait_for_empty_queue(cluster, 280)
    finally:
        stop_event.set()
        sampler_thread.join()
    return max(job_counts)


def submit_two_experiments(*flags):
    for dest_dir in ("one", "two"):
        submit_from_subprocess(
            f"set dest_dir {dest_dir}\n1..100 r echo $seed >> ../../{dest_dir}.txt", *flags
        )


def assert_each_run_executed_once():
    for dest_dir in ("one", "two"):
        assert set(hpcnb.status(dest_dir)["state"]) == {"done"}
        assert sorted(map(int, Path(f"{dest_dir}.txt").read_text().split())) == list(range(1, 101))


def test_two_experiments_finish_within_a_shared_max_queue(slurm):
    # A job that is not hpcnb's also counts towards max_queue.
    slurm.run_command("sbatch", "--hold", "--output=/dev/null", "--wrap=true")
    cancel_timer = threading.Timer(8, lambda: slurm.run_command("scancel", "--name=wrap"))
    cancel_timer.start()
    assert 15 <= measure_peak_job_count(slurm, lambda: submit_two_experiments("-m", "20")) <= 20
    assert_each_run_executed_once()


@uses_accounting
def test_two_experiments_finish_within_max_submit_jobs(accounting_slurm):
    def set_submit_limit(job_count):
        accounting_slurm.run_command(
            "sacctmgr", "-i", "modify", "user", "root", "set", f"MaxSubmitJobs={job_count}"
        )

    set_submit_limit(20)
    try:
        assert measure_peak_job_count(accounting_slurm, submit_two_experiments) <= 20
    finally:
        set_submit_limit(-1)
    assert_each_run_executed_once()


def test_three_experiments_share_the_minimum_max_queue(slurm):
    def submit_experiments():
        for dest_dir in "abc":
            submit_from_subprocess(f"set dest_dir {dest_dir}\nset max_queue 4\n1..2 r true")

    assert measure_peak_job_count(slurm, submit_experiments) <= 4
    assert [set(hpcnb.status(dest_dir)["state"]) for dest_dir in "abc"] == [{"done"}] * 3


def test_submit_does_not_trust_an_outdated_snapshot_of_a_full_queue(slurm):
    slurm.run_command("sbatch", "--hold", "--array=1-4", "--output=/dev/null", "--wrap=true")
    submit_from_subprocess("set dest_dir first\nset max_queue 4\n1 r true")
    slurm.cancel_all_jobs()
    submit_from_subprocess("set dest_dir second\nset max_queue 4\n1 r true")
    wait_for_empty_queue(slurm)
    assert set(hpcnb.status("second")["state"]) == {"done"}
