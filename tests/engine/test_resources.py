"""The allocator, the choice of GPUs, and both on the local backend."""

import os
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcnb
from hpcnb.control.pack_sizes import compute_pack_size
from hpcnb.engine import gpu_devices
from hpcnb.engine.allocator import UNITS_PER_GPU, ResourceAllocator, ResourceRequest
from hpcnb.engine.gpu_devices import find_gpu_devices
from hpcnb.experiment.settings import AllocationSettings
from hpcnb.ledger.records import PackSize
from hpcnb.runs.environment import add_allocation_variables
from hpcnb.system.host_memory import read_memory_gigabytes
from programs import WAIT_FOR_GO_FILE, read_run_log, submit_and_wait, write_file
from resource_programs import (
    LOGGED_COMMAND,
    build_sized_runs,
    compile_mpi_program,
    read_run_files,
    read_usage_history,
)
from support import wait_until

CUDA, ROCR, HIP = (f"{prefix}_VISIBLE_DEVICES" for prefix in ("CUDA", "ROCR", "HIP"))
GPU_COMMAND = f"echo ${CUDA} > gpu.tmp; mv gpu.tmp gpu; {WAIT_FOR_GO_FILE}"
SIZES = st.tuples(
    st.integers(1, 6), st.integers(0, 8), st.sampled_from([0, 0.25, 1 / 3, 0.6, 1, 2])
)


@given(st.lists(SIZES | st.integers(0, 5), max_size=60))
def test_allocator_never_oversubscribes_and_recovers_everything(operations):
    """An operation is the size of a run that starts, or the index of one that ends."""
    allocator, devices = ResourceAllocator(range(10, 16)), find_gpu_devices({CUDA: "3,5,7"}, 0)
    running = []

    def try_start(core_count, megabytes, gpus):
        gpu_count, units = gpus and max(int(gpus), 1), int(min(gpus, 1) * UNITS_PER_GPU)
        request = ResourceRequest(core_count, 6, megabytes, 8, gpu_count, units, devices)
        if allocator.has_capacity(request):
            shares = allocator.acquire_gpus(request) if gpus else ()
            if shares or not gpus:
                reservation = allocator.reserve_resources(request, shares)
                assert len(reservation.grant.cpu_ids) == core_count
                assert len(set(list_visible_gpus(reservation))) == gpu_count
                running.append((reservation, gpus))

    def list_visible_gpus(reservation):
        return reservation.grant.variables.get(CUDA, "").replace(",", " ").split()

    for operation in operations:
        if isinstance(operation, tuple):
            try_start(*operation)
        elif running:
            allocator.release_resources(running.pop(operation % len(running))[0])
        cpu_ids = [*reservation.grant.cpu_ids for reservation, _ in running]
        assert len(cpu_ids) == len(set(cpu_ids)) and set(cpu_ids) <= set(range(10, 16))
        assert sum(reservation.request.megabytes for reservation, _ in running) <= 8
        loads = Counter()
        for reservation, gpus in running:
            loads.update(dict.fromkeys(list_visible_gpus(reservation), min(gpus, 1)))
        assert all(load <= 1.000001 for load in loads.values())
    while running:
        allocator.release_resources(running.pop()[0])
    try_start(6, 8, 3)
    assert running


@pytest.mark.parametrize(
    ("slots", "runs", "expected_size"),
    [
        (8, [({"ppn": 2, "mem_request": 1.5}, 3)], PackSize(16, 12, 0)),
        (8, [({"ppn": 16}, 1), ({"ppn": 1}, 1000)], PackSize(23, None, 0)),
        (4, [({"gpus": 0.25}, 9)], PackSize(4, None, 1)),
        (3, [({"gpus": 1 / 3}, 9)], PackSize(3, None, 1)),
        (3, [({"gpus": 0.6}, 9)], PackSize(3, None, 3)),
        (None, [({"gpus": 2}, 1), ({"gpus": 0.5, "ppn": 4}, 1)], PackSize(4, None, 2)),
    ],
)
def test_pack_is_sized_for_its_largest_runs(slots, runs, expected_size):
    counts = {AllocationSettings(slots=slots, **fields): count for fields, count in runs}
    assert compute_pack_size(counts) == expected_size


@pytest.mark.parametrize(
    ("amd_gpu_count", "environment", "expected_variables"),
    [
        (0, {CUDA: "2,3"}, {CUDA: "3"}),
        (0, {CUDA: "GPU-aa, GPU-bb"}, {CUDA: "GPU-bb"}),
        (0, {CUDA: "MIG-GPU-aa/1/0,MIG-bb"}, {CUDA: "MIG-bb"}),
        (0, {CUDA: "0,1", ROCR: "0,1"}, {CUDA: "1", ROCR: "1"}),
        (0, {}, {CUDA: "1"}),
        (4, {}, {ROCR: "1"}),
        (4, {CUDA: "2,3", ROCR: "2,3"}, {CUDA: "0", ROCR: "3"}),
        (4, {HIP: "2,0", ROCR: "1,2,3"}, {HIP: "0", ROCR: "1"}),
        (4, {HIP: "2,3"}, {HIP: "3"}),
    ],
)
def test_second_gpu_is_named_as_the_allocation_names_it(
    monkeypatch, amd_gpu_count, environment, expected_variables
):
    monkeypatch.setattr(gpu_devices, "_count_amd_gpus", lambda: amd_gpu_count)
    assert find_gpu_devices(environment, 2).build_variables([1]) == expected_variables


def test_workstation_gpus_and_mig_instances_are_listed_by_nvidia_smi(tmp_path):
    listing = (
        "GPU 0: NVIDIA A100 (UUID: GPU-aa)\n  MIG 3g.20gb Device 0: (UUID: MIG-a0)\n"
        "  MIG 3g.20gb Device 1: (UUID: MIG-a1)\nGPU 1: NVIDIA A100 (UUID: GPU-bb)"
    )
    write_file(tmp_path / "nvidia-smi", f"#!/bin/sh\necho '{listing}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert find_gpu_devices({"PATH": str(tmp_path)}, 0).ids == ("MIG-a0", "MIG-a1", "1")
    assert find_gpu_devices({"PATH": str(tmp_path), CUDA: "-1"}, 0).ids == ()


def test_thread_count_of_a_whole_job_is_not_passed_to_its_runs(monkeypatch):
    monkeypatch.setenv("PBS_JOBID", "1.server")
    monkeypatch.setenv("OMP_NUM_THREADS", "32")
    assert "OMP_NUM_THREADS" not in add_allocation_variables({})
    assert add_allocation_variables({"OMP_NUM_THREADS": "3"})["OMP_NUM_THREADS"] == "3"


@pytest.mark.usefixtures("working_directory")
class TestLocalBackend:
    def test_runs_wait_for_a_gpu_while_a_run_without_one_passes_them(self, monkeypatch):
        monkeypatch.setenv(CUDA, "GPU-aa,GPU-bb")
        hpcnb.submit(build_sized_runs(GPU_COMMAND, gpus=[0.5, 1, 0.5, 2, 0.25, 0]), slots=8)
        wait_until(lambda: len(read_run_files("gpu")) == 4)
        assert read_run_files("gpu") == ["GPU-aa", "GPU-bb", "GPU-aa", "GPU-aa,GPU-bb"]
        assert not Path("results/r_3").exists()
        Path("go").touch()
        assert set(hpcnb.wait("results", timeout=90)["state"]) == {"done"}
        assert read_run_files("gpu")[3] == "GPU-aa,GPU-bb"

    def test_experiments_share_the_gpus(self, monkeypatch):
        if os.process_cpu_count() < 2:
            pytest.skip("needs two cores")
        monkeypatch.setenv(CUDA, "0,1")
        for dest_dir, gpus in (("first", 0.6), ("second", 0.5)):
            hpcnb.submit(hpcnb.sweep("r", GPU_COMMAND, 0), gpus=gpus, dest_dir=dest_dir)
            wait_until(Path(dest_dir, "r_0/gpu").exists)
        assert read_run_files("gpu", "first") + read_run_files("gpu", "second") == ["0", "1"]

    def test_gpus_is_ignored_with_no_visible_device(self, monkeypatch):
        monkeypatch.setenv(CUDA, "")
        assert submit_and_wait(hpcnb.sweep("r", "true", 0), gpus=2)["state"].item() == "done"

    def test_large_run_is_not_starved_and_memory_is_not_oversubscribed(self):
        gigabytes = round(read_memory_gigabytes() * 0.6, 1)
        runs = build_sized_runs(
            LOGGED_COMMAND, ppn=[1, 3, 1, 1], mem_request=[0.1, 0.1, gigabytes, gigabytes]
        )
        submit_and_wait(runs, slots=3)
        assert [runs for runs, *_ in read_usage_history()] == [{"r_0"}, {"r_1"}, {"r_2"}, {"r_3"}]

    def test_mpiexec_starts_the_ranks(self, monkeypatch):
        program = compile_mpi_program(monkeypatch)
        command = f"mpiexec -launcher fork -hosts 127.0.0.1 -n $HPCNB_RANK_COUNT {program}"
        submit_and_wait(hpcnb.sweep("r", command, 0), ppn=6, ranks_per_node=2)
        assert read_run_log("r_0").splitlines() == ["local 2 1 3"] * 2

    @pytest.mark.parametrize(
        ("settings", "expected_message"),
        [
            ({"gpus": 1.5}, "gpus must be an integer .* or a fraction of one GPU"),
            ({"gpus": -1}, "gpus must be"),
            ({"ranks_per_node": 4}, "ppn=1 must be a multiple of ranks_per_node=4"),
        ],
    )
    def test_invalid_request_is_rejected(self, settings, expected_message):
        with pytest.raises(hpcnb.Error, match=expected_message):
            hpcnb.submit(hpcnb.sweep("r", "true", 0), **settings)
