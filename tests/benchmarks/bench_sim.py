"""The simulator's speed, relative to AccaSim's in the same run. Times are CPU seconds.

usage: bench_sim.py [KTH-SP2.swf]
"""

import resource
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from hpcnb.sim import generate, hosts, simulate

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
KTH_LOG_PATH = BENCHMARK_DIRECTORY.parents[2] / "shared" / "data" / "swf" / "KTH-SP2.swf"


def measure_accasim(log_path):
    command = [sys.executable, BENCHMARK_DIRECTORY / "accasim_easy.py", log_path, "100"]
    output = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    job_count, _, seconds = output.split()[-3:]
    return float(seconds), int(job_count)


def measure_easy(log_path, cluster_hosts):
    start_time = time.process_time()
    tasks = simulate(log_path, cluster_hosts, policy="easy").tasks
    return time.process_time() - start_time, len(tasks)


def measure_fair_share(job_count):
    cluster_hosts = hosts(1000, 16, 64_000)
    trace = generate(job_count, cluster_hosts, load=1.1, users=100, cpus=(1, 8), minutes=(1, 60))
    start_time = time.process_time()
    tasks = simulate(trace, cluster_hosts, cycle_step_ms=30_000).tasks
    seconds = time.process_time() - start_time
    assert tasks.job_id.nunique() == job_count
    peak_memory_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return seconds, peak_memory_gb, tasks.reason.str.startswith("Preempted").sum()


def print_measurement(label, value):
    print(f"{label}: {value}", flush=True)


def run_benchmark(log_path):
    warnings.filterwarnings("ignore", "left out")
    accasim_seconds, job_count = min(measure_accasim(log_path) for _ in range(3))
    accasim_rate = job_count / accasim_seconds
    print_measurement(
        "AccaSim, KTH under EASY",
        f"{accasim_seconds:.2f} s, {accasim_rate:,.0f} jobs/s (best of 3)",
    )
    for host_count, cpus in ((1, 100), (100, 1)):
        seconds, task_count = min(measure_easy(log_path, hosts(host_count, cpus)) for _ in range(3))
        assert task_count == job_count
        label = f"KTH under EASY on {host_count} x {cpus} CPUs, file to frame, {seconds:.3f} s"
        print_measurement(label, f"{accasim_seconds / seconds:.1f}x")

    # A new process for each measurement isolates its peak memory.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        first_small, large, second_small = pool.map(
            measure_fair_share, (100_000, 1_000_000, 100_000)
        )
    large_seconds, peak_memory_gb, _ = large
    small_seconds, preemption_count = (first_small[0] + second_small[0]) / 2, first_small[2]
    print_measurement(
        f"Fair share, 100,000 jobs, {preemption_count:,} preemptions, {small_seconds:.2f} s",
        f"{100_000 / small_seconds / accasim_rate:.1f}x AccaSim's jobs/s",
    )
    print_measurement(
        f"1,000,000 jobs, {large_seconds:.1f} s", f"{large_seconds / small_seconds:.1f}x"
    )
    print_measurement("1,000,000 jobs, peak memory", f"{peak_memory_gb:.2f} GB")


if __name__ == "__main__":
    run_benchmark(Path(sys.argv[1]).resolve() if sys.argv[1:] else KTH_LOG_PATH)
