"""The task server's throughput, scaling and client start-up time.

usage: bench_task_server.py [dask] [million] [call]    (all by default; needs dask[distributed])

The graph is a binary tree of empty tasks, reduced from its leaves by two worker processes.
Building the graph is timed, and starting servers and workers is not.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
lazy from distributed import Client

import hpcnb

WORKER_COUNT = 2


def get_parent_ids(task_id, task_count):
    """Task 1 is the root of the tree, and runs last."""
    return range(2 * task_id, min(2 * task_id + 2, task_count + 1))


def do_nothing(*_):
    pass


def run_worker(directory, barrier, batched):
    client = hpcnb.tasks.connect(directory)
    barrier.wait()
    barrier.wait()
    with client.batch() if batched else nullcontext():  # `finish` is sent with `receive`
        while True:
            if task := client.receive("worker", lease=600):
                do_nothing(task.bundle)
                client.finish(task.id)
            elif not client.counts()["queued"]:
                return


def measure_task_server(task_count, batched=True):
    """Return tasks per second, and the server's CPU seconds and peak resident bytes."""
    with tempfile.TemporaryDirectory() as directory, hpcnb.tasks.serve(directory) as server:
        spawn_context = multiprocessing.get_context("spawn")
        barrier = spawn_context.Barrier(WORKER_COUNT + 1)
        workers = [
            spawn_context.Process(target=run_worker, args=(directory, barrier, batched))
            for _ in range(WORKER_COUNT)
        ]
        for worker in workers:
            worker.start()
        client, process = server.client(), psutil.Process(server.pid)
        barrier.wait()
        start_time, initial_cpu_seconds = time.perf_counter(), sum(process.cpu_times()[:2])
        with client.batch() if batched else nullcontext():
            for task_id in client.assign(task_count):
                for parent in get_parent_ids(task_id, task_count):
                    client.add_dependency(parent, task_id)
                client.queue(task_id, f"input/{task_id}.json")
        barrier.wait()
        for worker in workers:
            worker.join()
        rate = task_count / (time.perf_counter() - start_time)
        assert client.counts()["finished"] == task_count
        return (
            rate,
            sum(process.cpu_times()[:2]) - initial_cpu_seconds,
            read_peak_memory(server.pid),
        )


def read_peak_memory(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def measure_dask(task_count):
    options = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with Client(n_workers=WORKER_COUNT, silence_logs=50, **options) as client:
        start_time = time.perf_counter()
        task_ids = range(1, task_count + 1)
        graph = {}
        for task_id in task_ids:
            parent_keys = (f"t-{parent_id}" for parent_id in get_parent_ids(task_id, task_count))
            graph[f"t-{task_id}"] = (do_nothing, *parent_keys)
        client.get(graph, "t-1")
        return task_count / (time.perf_counter() - start_time)


def compare_with_dask():
    dask_rate = measure_dask(100_000)
    for label, batched in ("in batches", True), ("a command at a time", False):
        rate, _, _ = measure_task_server(100_000, batched)
        print(
            f"100,000 tasks, {label}: {rate:,.0f} a second, Dask {dask_rate:,.0f}: "
            f"{rate / dask_rate:.1f}x"
        )


def measure_scaling():
    small_rate, small_cpu, _ = measure_task_server(100_000)
    rate, cpu, memory = measure_task_server(1_000_000)
    print(f"1,000,000 tasks: {memory / 1e6:.0f} MB at the peak")
    print(
        f"cost a task against 100,000: {small_rate / rate:.2f}x in time ({rate:,.0f} a second), "
        f"{cpu / 10 / small_cpu:.2f}x in the server's CPU"
    )


def measure_client_call():
    with tempfile.TemporaryDirectory() as directory, hpcnb.tasks.serve(directory) as server:
        # With bytecode cached, as it is after an ordinary install.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": f"{directory}/bytecode"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        program = Path(sys.executable).with_name("hpcnb-task")
        commands = [sys.executable, "-c", ""], [program, server.host, str(server.port), "assign"]

        def time_command(command):
            start_time = time.perf_counter()
            subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - start_time

        rounds = [list(map(time_command, commands)) for _ in range(100)]
    interpreter_seconds, call_seconds = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"one hpcnb-task call: {call_seconds * 1e3:.1f} ms, "
        f"a bare interpreter {interpreter_seconds * 1e3:.1f} ms: "
        f"{call_seconds / interpreter_seconds:.1f}x"
    )


if __name__ == "__main__":
    benchmarks = {
        "dask": compare_with_dask,
        "million": measure_scaling,
        "call": measure_client_call,
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
