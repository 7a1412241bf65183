"""Short runs on a real two-node Slurm: hpcnb with and without `pack`, a plain array and submitit.

The job counts include array elements and hpcnb's control jobs. Requires root.

usage: bench_pack.py [RUNS]
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import submitit
from peers import assert_logs_are_correct, execute_run, measure_seconds

from clusters.slurm import SlurmCluster
from hpcnb import submit, sweep, wait


def run_hpcnb(output_directory, run_count, **settings):
    runs = sweep("r", "echo $seed", range(run_count))
    status = submit(runs, "slurm", dest_dir=output_directory, quiet=True, **settings)
    assert set(wait(status)["state"]) == {"done"}


def run_plain_array(output_directory, run_count):
    script = "i=$SLURM_ARRAY_TASK_ID; mkdir r_$i; cd r_$i; echo $i >run.log"
    command = ["sbatch", "-Q", f"--array=0-{run_count - 1}", "-o", "/dev/null", f"--wrap={script}"]
    subprocess.run(command, cwd=output_directory, check=True)
    while subprocess.check_output(["squeue", "-h"]):
        time.sleep(0.25)


def run_submitit(output_directory, run_count):
    executor = submitit.SlurmExecutor(f"{output_directory}/logs")
    executor.update_parameters(array_parallelism=run_count, time=5)
    jobs = executor.map_array(execute_run, [output_directory] * run_count, range(run_count))
    for job in jobs:
        while not job.paths.result_pickle.exists():  # polls more often than submitit does
            time.sleep(0.05)


METHODS = {
    "hpcnb, pack=2": functools.partial(run_hpcnb, pack=2),
    "hpcnb, array": run_hpcnb,
    "plain array": run_plain_array,
    "submitit": run_submitit,
}


def run_probe_job(cluster):
    """Return a new job's ID. Slurm assigns consecutive IDs to all jobs and array elements."""
    return int(cluster.run_command("srun", "--quiet", "printenv", "SLURM_JOB_ID"))


def measure_method(cluster, run_method, run_count):
    """Return the runs per second, and the number of jobs."""
    first_probe_id = run_probe_job(cluster)  # also waits until the controller schedules jobs
    with tempfile.TemporaryDirectory() as output_directory:
        elapsed_seconds = measure_seconds(lambda: run_method(output_directory, run_count))
        cluster.cancel_all_jobs()
        assert_logs_are_correct(output_directory, run_count)
    return run_count / elapsed_seconds, run_probe_job(cluster) - first_probe_id - 1


def main(run_count):
    rates = {}
    with SlurmCluster() as cluster:
        os.environ["SLURM_CONF"] = cluster.config_path
        os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent)
        for label, run_method in METHODS.items():
            rates[label], job_count = measure_method(cluster, run_method, run_count)
            print(f"{label:16}{rates[label]:8.1f} runs/s{job_count:8,} jobs", flush=True)
    for label in ("hpcnb, pack=2", "hpcnb, array"):
        print(
            f"{label}: {rates[label] / rates['submitit']:.2f}x submitit, "
            f"{rates[label] / rates['plain array']:.2f}x a plain array"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
