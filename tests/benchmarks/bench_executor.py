"""Calls a second through `submit` and `map`, beside ProcessPoolExecutor, on 2 workers.

usage: bench_executor.py [CALL_COUNT]

Each time includes the executor's start and shutdown. The last column is this process's CPU time.
"""

import contextlib
import functools
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import hpcnb

WORKER_COUNT = 2
EXECUTOR_CLASSES = {
    "ProcessPoolExecutor": ProcessPoolExecutor,
    "hpcnb": functools.partial(hpcnb.Executor, backend="local"),
    "hpcnb, reuse_workers": functools.partial(hpcnb.Executor, backend="local", reuse_workers=True),
}


def compute_square(value):
    return value * value


def submit_each(executor, values):
    pending = [executor.submit(compute_square, value) for value in values]
    return [future.result() for future in pending]


METHODS = {
    "submit": submit_each,
    "map": lambda executor, values: list(executor.map(compute_square, values)),
    "map, chunksize=100": lambda executor, values: list(
        executor.map(compute_square, values, chunksize=100)
    ),
}


def measure_method(executor_class, method, call_count):
    """Return the elapsed seconds and this process's CPU seconds."""
    with tempfile.TemporaryDirectory() as directory:
        # A fork server keeps the directory in which it started.
        is_pool = executor_class is ProcessPoolExecutor
        with contextlib.nullcontext() if is_pool else contextlib.chdir(directory):
            start_time, start_cpu_seconds = time.perf_counter(), time.process_time()
            with executor_class(WORKER_COUNT) as executor:
                values = method(executor, range(call_count))
            seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_seconds
    assert values == list(map(compute_square, range(call_count)))
    return seconds


if __name__ == "__main__":
    call_count = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
    print("| executor | method | calls a second | client CPU for each call |\n|---|---|--:|--:|")
    for executor_name, executor_class in EXECUTOR_CLASSES.items():
        for method_name, method in METHODS.items():
            seconds, cpu_seconds = measure_method(executor_class, method, call_count)
            print(
                f"| {executor_name} | {method_name} | {call_count / seconds:,.0f} "
                f"| {cpu_seconds / call_count * 1e6:,.0f} µs |"
            )
