"""The dashboard of a large experiment: its first paint against a cold `status`, and its bytes.

Each is timed in a new, real kernel, from the request until the cell's last message has arrived.
The experiment is bench_status's, with a random fifth of its runs marked as unsuccessful.

usage: bench_dashboard.py [RUNS]
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench_status import build_experiment, write_journals
from msgspec.structs import replace

from hpcnb.ledger import journal
from hpcnb.runs.states import Phase

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from browser.kernels import count_message_bytes, start_kernel

# Refreshes are called explicitly, to measure each separately. Each also sends the static copy.
DISABLE_POLLING_CELL = """
import hpcnb.notebook.progress, hpcnb.display.view
hpcnb.notebook.progress.REFRESH_SECONDS = 1e6
hpcnb.display.view.COPY_SECONDS = 0
"""


def record_random_failures(ledger, failure_count):
    """Interleave the states, which maximizes the size of the run map."""
    rng = random.Random(1)
    done_records = [run for run in ledger.refresh_state().records if run.state == "done"]
    failure_records = []
    for run in rng.sample(done_records, failure_count):
        state = rng.choice(["failed", "timeout", "lost"])
        failure_records.append(
            replace(run, turn=run.turn + 1, phase=Phase.ENDED, state=state, reason=f"mock {state}")
        )
    journal_path = Path(ledger.get_path("journals", "failures.0"))
    journal_path.write_bytes(journal.encode_records(failure_records))


def time_cold_cell(code, setup_code):
    with start_kernel(".", stderr=subprocess.DEVNULL) as kernel:
        kernel.run_cell(f"import hpcnb\n{setup_code}")
        start_time = time.monotonic()
        return kernel.run_cell(code)[-1]["arrival_time"] - start_time


def measure_refreshes(ledger, active_records):
    """Return the first paint's bytes, and the maximum bytes and median seconds of a refresh."""
    with start_kernel(".", stderr=subprocess.DEVNULL) as kernel:
        kernel.run_cell(DISABLE_POLLING_CELL)
        messages = kernel.run_cell("(view := hpcnb.progress('results'))")
        first_paint_bytes = sum(map(count_message_bytes, messages))
        byte_counts, durations = [], []
        for _ in range(8):
            write_journals(ledger, [active_records.pop() for _ in range(50)], finish=True)
            start_time = time.monotonic()
            messages = kernel.run_cell("view.refresh();")
            durations.append(messages[-1]["arrival_time"] - start_time)
            byte_counts.append(sum(map(count_message_bytes, messages)))
    return first_paint_bytes, max(byte_counts), statistics.median(durations)


def run_benchmark(run_count):
    runs, ledger, active_records = build_experiment(run_count)
    record_random_failures(ledger, run_count // 5)
    print(f"{len(runs):,} runs, a fifth of which are unsuccessful")
    for label, setup_code in (("a new kernel", ""), ("pandas already imported", "import pandas")):
        status_durations, paint_durations = [], []
        for _ in range(3):
            status_durations.append(time_cold_cell("hpcnb.status('results');", setup_code))
            paint_durations.append(time_cold_cell("hpcnb.progress('results')", setup_code))
        status_seconds = statistics.median(status_durations)
        paint_seconds = statistics.median(paint_durations)
        print(
            f"{label}: cold status {status_seconds:.2f} s, first paint {paint_seconds:.2f} s, "
            f"{paint_seconds / status_seconds:.2f}x"
        )
    paint_bytes, refresh_bytes, refresh_seconds = measure_refreshes(ledger, active_records)
    print(
        f"the first paint sends {paint_bytes / 1000:.0f} kB; a refresh takes "
        f"{refresh_seconds * 1000:.0f} ms and sends at most {refresh_bytes / 1000:.0f} kB"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        run_benchmark(int(sys.argv[1]) if sys.argv[1:] else 100_000)
