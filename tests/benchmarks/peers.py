"""Runs per second of each peer on one workload: N shell commands, 2 at a time, each
in its own directory with its output in run.log.

usage: peers.py PEER N     (prints runs/s; start-up of the peer is not timed)
requires: the `benchmark` extra, and GNU parallel

The Parsl driver runs under Python 3.14, so this file cannot use `lazy import`.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SLOT_COUNT = 2


def execute_run(output_directory, run_index):
    # Parsl serializes a function without its globals, so the imports are local.
    import subprocess
    from pathlib import Path

    run_directory = Path(output_directory, f"r_{run_index}")
    run_directory.mkdir()
    command = ["bash", "-c", f"echo {run_index}"]
    with open(run_directory / "run.log", "w") as log_file:
        subprocess.run(command, cwd=run_directory, stdout=log_file, stderr=log_file, check=True)


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_thread_pool(output_directory, run_count):
    """Baseline: threads that only create the directory and spawn the command."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(SLOT_COUNT) as pool:
        return measure_seconds(
            lambda: list(pool.map(execute_run, [output_directory] * run_count, range(run_count)))
        )


def measure_gnu_parallel(output_directory, run_count):
    def execute_runs():
        for run_index in range(run_count):
            Path(output_directory, f"r_{run_index}").mkdir()
        command = (
            f"seq 0 {run_count - 1} | parallel --will-cite -j{SLOT_COUNT} --joblog log "
            "'cd r_{}; echo {} >run.log'"
        )
        subprocess.run(command, shell=True, cwd=output_directory, check=True)

    return measure_seconds(execute_runs)


def measure_hyperqueue(output_directory, run_count):
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with LocalCluster(worker_config=WorkerConfig(cores=SLOT_COUNT)) as cluster:
        client = cluster.client()
        time.sleep(1)

        def execute_runs():
            job = Job()
            for run_index in range(run_count):
                run_directory = f"{output_directory}/r_{run_index}"
                job.program(
                    ["bash", "-c", f"echo {run_index}"],
                    cwd=run_directory,
                    stdout=f"{run_directory}/run.log",
                    stderr=None,
                )
            client.wait_for_jobs([client.submit(job)])

        return measure_seconds(execute_runs)


def measure_dask(output_directory, run_count):
    from distributed import Client

    with Client(
        n_workers=SLOT_COUNT, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
    ) as client:

        def execute_runs():
            client.gather(client.map(execute_run, [output_directory] * run_count, range(run_count)))

        return measure_seconds(execute_runs)


def measure_parsl(output_directory, run_count):
    import parsl
    from parsl.executors import HighThroughputExecutor

    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=SLOT_COUNT)
    config = parsl.Config(
        executors=[executor], run_dir=f"{output_directory}/runinfo", initialize_logging=False
    )
    with parsl.load(config):
        app = parsl.python_app(execute_run)  # a bash_app would spawn `mkdir` in every run
        app(output_directory, "warmup").result()

        def execute_runs():
            futures = [app(output_directory, run_index) for run_index in range(run_count)]
            for future in futures:
                future.result()

        return measure_seconds(execute_runs)


def measure_submitit(output_directory, run_count):
    import submitit

    executor = submitit.LocalExecutor(f"{output_directory}/logs")

    def execute_runs():
        for batch_start in range(0, run_count, SLOT_COUNT):
            run_indices = range(batch_start, min(run_count, batch_start + SLOT_COUNT))
            jobs = [executor.submit(execute_run, output_directory, index) for index in run_indices]
            while not all(job.done() for job in jobs):
                time.sleep(0.01)

    return measure_seconds(execute_runs)


def measure_hpcnb(output_directory, run_count):
    """Unlike the peers' start-up, that of hpcnb's engine is timed."""
    from hpcnb import submit, sweep, wait

    def execute_runs():
        runs = sweep("r", "echo $seed", range(run_count))
        status = submit(runs, "local", dest_dir=output_directory, slots=SLOT_COUNT, quiet=True)
        assert set(wait(status)["state"]) == {"done"}

    return measure_seconds(execute_runs)


def assert_logs_are_correct(output_directory, run_count):
    for run_index in range(run_count):
        log_path = Path(output_directory, f"r_{run_index}/run.log")
        assert log_path.read_text() == f"{run_index}\n", f"{log_path} has the wrong content"


BENCHMARKS = {
    "hpcnb": measure_hpcnb,
    "floor": measure_thread_pool,
    "gnu_parallel": measure_gnu_parallel,
    "hyperqueue": measure_hyperqueue,
    "dask": measure_dask,
    "parsl": measure_parsl,
    "submitit": measure_submitit,
}

if __name__ == "__main__":
    peer_name, run_count = sys.argv[1], int(sys.argv[2])
    with tempfile.TemporaryDirectory() as output_directory:
        elapsed_seconds = BENCHMARKS[peer_name](output_directory, run_count)
        assert_logs_are_correct(output_directory, run_count)
    print(f"{peer_name} {run_count / elapsed_seconds:.1f}")
