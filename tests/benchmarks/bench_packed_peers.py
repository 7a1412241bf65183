"""Short runs in one allocation of two cores on a real Slurm: hpcnb's pack, HyperQueue and Dask.

A peer's server and workers all run in the allocation, and their start is not timed. hpcnb's time
is from `submit` to the last result, so it includes the start of its job. Requires root.

usage: bench_packed_peers.py [RUNS]
"""

import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import function_peers
import peers
from drivers import measure_rate

import hpcnb
from clusters.slurm import SlurmCluster

SRUN_COMMAND = ["srun", "--quiet", "--ntasks=1", f"--cpus-per-task={peers.SLOT_COUNT}"]


def measure_hpcnb(run_count, command, **settings):
    settings.update(pack=1, slots=peers.SLOT_COUNT, quiet=True)
    os.sync()
    with tempfile.TemporaryDirectory() as output_directory:

        def execute_runs():
            runs = hpcnb.sweep("r", command, range(run_count))
            status = hpcnb.wait(hpcnb.submit(runs, "slurm", dest_dir=output_directory, **settings))
            assert set(status["state"]) == {"done"}
            if callable(command):
                values = hpcnb.collect(status)["value"].tolist()
                assert values == [seed**2 for seed in range(run_count)]

        rate = run_count / peers.measure_seconds(execute_runs)
        if not callable(command):
            peers.assert_logs_are_correct(output_directory, run_count)
    return rate


def print_comparison(label, own_rate, driver, peer_names, run_count):
    print(f"{label}: hpcnb {own_rate:.0f} runs/s", flush=True)
    for peer_name in peer_names:
        rate = measure_rate(driver.__file__, peer_name, run_count, SRUN_COMMAND)
        print(
            f"{label}: {peer_name} {rate:.0f} runs/s; hpcnb is {own_rate / rate:.2f}x", flush=True
        )


def main(run_count):
    with SlurmCluster(accounting=False) as cluster:
        os.environ["SLURM_CONF"] = cluster.config_path
        cluster.run_command("srun", "--quiet", "true")  # until the controller schedules jobs
        rate = measure_hpcnb(run_count, "echo $seed")
        print_comparison("commands", rate, peers, ("hyperqueue", "dask"), run_count)
        rate = measure_hpcnb(run_count, function_peers.compute_square, reuse_workers=True)
        print_comparison("functions", rate, function_peers, ("dask",), run_count)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
