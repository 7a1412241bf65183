"""Each packed run's cores, memory and GPUs, and MPI ranks, on a real Slurm with mock GPUs."""

import os
from collections import Counter
from pathlib import Path

import pytest

import hpcnb
from programs import WAIT_FOR_GO_FILE, read_run_log, submit_and_wait
from resource_programs import (
    LOGGED_COMMAND,
    build_barrier_command,
    build_sized_runs,
    compile_mpi_program,
    read_run_files,
    read_usage_history,
)
from support import wait_until

pytestmark = pytest.mark.usefixtures("slurm")


def assert_all_done(status):
    assert set(status["state"]) == {"done"}, list(status["reason"])


@pytest.mark.parametrize(
    ("gpus", "expected_devices"), [([1, 1], "0 1"), ([0.25, 0.25, 0.25, 0.25, 1], "0 0 0 0 1")]
)
def test_packed_runs_are_assigned_distinct_gpus(gpus, expected_devices):
    command = f"echo $CUDA_VISIBLE_DEVICES > gpu; {build_barrier_command(len(gpus))}"
    status = submit_and_wait(build_sized_runs(command, gpus=gpus), pack=1, slots=len(gpus))
    assert_all_done(status)
    assert read_run_files("gpu") == expected_devices.split()
    assert status["job_id"].nunique() == 1


def test_fraction_outside_a_pack_requests_one_gpu():
    assert_all_done(
        submit_and_wait(hpcnb.sweep("r", "echo $CUDA_VISIBLE_DEVICES $gpus", 0, gpus=0.5))
    )
    assert read_run_log("r_0").split() == ["0", "0.5"]


def test_runs_of_different_sizes_share_one_allocation():
    runs = build_sized_runs(
        LOGGED_COMMAND, ppn=[1, 1, 1, 1, 4, 1, 1, 1], mem_request=[1, 1, 1, 1, 1, 3, 3, 3]
    )
    status = submit_and_wait(runs, pack=1, slots=2)  # 5 cores and 6 GB
    assert_all_done(status)
    assert status["job_id"].nunique() == 1
    history = read_usage_history()
    assert max(cores for _, cores, _ in history) <= 5
    assert max(gigabytes for *_, gigabytes in history) <= 6


def test_run_that_exceeds_every_live_allocation_gets_its_own():
    hpcnb.submit(hpcnb.sweep("small", f"touch started; {WAIT_FOR_GO_FILE}", 0), pack=1)
    wait_until(Path("results/small_0/started").exists)
    large_run = hpcnb.sweep("large", "echo $SLURM_JOB_CPUS_PER_NODE; touch ../../go", 0, ppn=3)
    assert_all_done(submit_and_wait(large_run, pack=1))
    assert read_run_log("large_0").strip() == "3"


def test_rejected_size_does_not_affect_the_other_runs_of_a_pack():
    runs = build_sized_runs(
        "true", name=["parent", "r", "r"], mem_request=[1, 2, 64], after=["", "parent", "parent"]
    )
    hpcnb.submit(runs, pack=1)
    wait_until(lambda: hpcnb.advance("results")["state"].iloc[1] == "done", interval=0.5)
    assert "Memory specification" in hpcnb.status("results")["reason"].iloc[2]


@pytest.mark.parametrize(("is_cancelled", "expected_count"), [(True, "3"), (False, "6")])
def test_queued_allocation_shrinks_with_its_runs(slurm, is_cancelled, expected_count):
    runs = build_sized_runs("true", ppn=[1, 1, 3, 4])
    hpcnb.submit(runs, pack=1, slots=3, directives=["--hold"])  # 8 cores
    if is_cancelled:
        hpcnb.cancel(runs.iloc[2:])
    else:
        hpcnb.force_rerun(runs.iloc[3:], ppn=2)
    hpcnb.advance("results")

    def list_core_counts():
        return [line.split()[0] for line in slurm.list_jobs("%C %j") if " r." in line]

    wait_until(lambda: list_core_counts() == [expected_count])


def test_packed_runs_are_bound_to_distinct_cpus():
    """The mock nodes confine no job, so the pack requests all of this host's CPUs."""
    cpu_ids = os.sched_getaffinity(0)
    if len(cpu_ids) > 8:
        pytest.skip("needs a host with at most the 8 CPUs of a mock node")
    command = (
        f"awk '/Cpus_allowed_list/ {{print $2}}' /proc/self/status > cpus; "
        f"{build_barrier_command(len(cpu_ids))}"
    )
    runs = hpcnb.sweep("r", command, range(len(cpu_ids)))
    assert_all_done(submit_and_wait(runs, pack=1, slots=len(cpu_ids)))
    assert sorted(map(int, read_run_files("cpus"))) == sorted(cpu_ids)


@pytest.mark.parametrize("node_count", [1, 2])
def test_ranks_per_node_sets_task_count_on_each_node(node_count):
    # The virtual nodes share one host name, so SLURMD_NODENAME identifies them.
    runs = hpcnb.sweep("mpi", "srun printenv SLURMD_NODENAME > hosts", 1)
    assert_all_done(submit_and_wait(runs, nodes=node_count, ppn=4, ranks_per_node=4))
    task_counts = Counter(Path("results/mpi_1/hosts").read_text().split())
    assert list(task_counts.values()) == [4] * node_count


def test_mpi_program_runs_on_one_node_and_on_two(monkeypatch):
    command = f"srun --mpi=pmi2 {compile_mpi_program(monkeypatch)} > ranks"
    runs = build_sized_runs(command, nodes=[1, 2])
    assert_all_done(submit_and_wait(runs, ppn=4, ranks_per_node=2))
    one_node, two_nodes = (sorted(text.splitlines()) for text in read_run_files("ranks"))
    assert one_node in (["n1 2 1 2"] * 2, ["n2 2 1 2"] * 2)
    assert two_nodes == ["n1 4 6 2"] * 2 + ["n2 4 6 2"] * 2


def test_job_steps_of_packed_runs_have_their_own_ranks_and_run_concurrently():
    rank_script = f"echo $SLURM_CPUS_PER_TASK $CUDA_VISIBLE_DEVICES; {build_barrier_command(5)}"
    command = f"srun bash -c '{rank_script}' > ranks"
    runs = build_sized_runs(command, ppn=[4, 3], ranks_per_node=[2, 3])
    status = submit_and_wait(runs, pack=1, slots=2, mem_request=1, gpus=1)
    assert_all_done(status)
    assert status["job_id"].nunique() == 1
    assert read_run_files("ranks") in (["2 0\n2 0", "1 1\n1 1\n1 1"], ["2 1\n2 1", "1 0\n1 0\n1 0"])
