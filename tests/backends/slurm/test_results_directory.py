"""Queued and running Slurm jobs whose `dest_dir` is deleted, moved or copied; and limits."""

import os
import shutil
from pathlib import Path

import hpcnb
from backends.slurm.helpers import wait_for_empty_queue, wait_for_started_runs
from programs import WAIT_FOR_GO_FILE, write_file
from support import wait_until


def list_run_jobs(slurm):
    return [line.split()[0] for line in slurm.list_jobs("%i %j") if "watchdog" not in line]


def submit_queued_runs(slurm, command):
    """Submit two runs, which stay queued until the partition is up again."""
    slurm.run_command("scontrol", "update", "PartitionName=debug", "State=DOWN")
    hpcnb.submit(hpcnb.sweep("a", command, [1, 2]))


def resume_partition(slurm):
    slurm.run_command("scontrol", "update", "PartitionName=debug", "State=UP")


def test_queued_jobs_of_a_deleted_experiment_leave_its_successor_alone(slurm):
    try:
        submit_queued_runs(slurm, "echo old >> ../../outputs")
        shutil.rmtree("results")
        submit_queued_runs(slurm, "echo new >> ../../outputs")
    finally:
        resume_partition(slurm)
    wait_for_empty_queue(slurm)

    assert hpcnb.status("results")["state"].tolist() == ["done", "done"]
    assert Path("outputs").read_text().split() == ["new", "new"]


def test_moved_experiment_replaces_its_queued_jobs(slurm):
    try:
        submit_queued_runs(slurm, "true")
        old_jobs = list_run_jobs(slurm)
        os.rename("results", "moved")
        assert "dest_dir has been moved" in hpcnb.status("moved")["reason"].iloc[0]
        hpcnb.advance("moved")
        assert set(old_jobs).isdisjoint(list_run_jobs(slurm))
    finally:
        resume_partition(slurm)
    wait_for_empty_queue(slurm)

    assert hpcnb.status("moved")["state"].tolist() == ["done", "done"]
    assert not Path("results").exists()


def test_cancel_on_a_copy_leaves_the_original_running(slurm):
    hpcnb.submit(hpcnb.parse_runlist(f"1..2 a {WAIT_FOR_GO_FILE}\n1 b true\nafter b a"))
    wait_for_started_runs(2)
    shutil.copytree("results", "copy")
    status = hpcnb.cancel("copy")
    write_file("go", "")
    wait_for_empty_queue(slurm)

    assert set(status["state"]) == {"cancelled"}
    assert "dest_dir is a copy of" in status["reason"].iloc[0]
    assert set(hpcnb.status("results")["state"]) == {"done"}


def test_max_failures_withdraws_queued_jobs(slurm):
    hpcnb.submit(hpcnb.sweep("a", "false", range(20)), max_failures=2, ppn=8)
    wait_for_empty_queue(slurm)
    counts = hpcnb.status("results")["state"].value_counts().to_dict()

    assert counts.keys() == {"failed", "held"} and 2 <= counts["failed"] <= 8


def test_raised_limits_reach_the_scheduler(slurm):
    command = (
        "echo $SLURM_MEM_PER_NODE >> ../../$name; (( SLURM_MEM_PER_NODE > 300 )) || kill -9 $$"
    )
    runs = hpcnb.parse_runlist(f"1 array {command}\n1 packed {command}\nwith packed pack=1")
    hpcnb.submit(runs, mem_request="128M", max_mem_request=1)
    wait_for_empty_queue(slurm)

    assert set(hpcnb.status("results")["state"]) == {"done"}
    for name in ("array", "packed"):
        assert Path(name).read_text().split() == ["128", "256", "512"]


def test_array_elements_skip_the_step_and_leave_three_inodes(slurm, profile):
    profile("")
    hpcnb.submit(hpcnb.sweep("a", "true", range(30)), ppn=8, walltime=1)
    wait_until(lambda: not slurm.list_jobs(), 100, 0.3)
    ledger = Path("results/.hpcnb")
    step_count = max(map(int, os.listdir(ledger / "next")))  # each takes this lease once

    assert step_count < 10
    assert len([*ledger.glob("journals/*"), *ledger.glob("claims/*")]) < 10
    assert set(hpcnb.status("results")["state"]) == {"done"}
