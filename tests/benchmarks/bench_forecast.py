"""The error of `sim.forecast` against the wall-clock duration of a real local experiment.

Two seeds run first. The remaining seeds are forecast from those durations alone, and then run.
"""

import tempfile
import time

import pandas as pd

import hpcnb
from hpcnb import sim

SLOT_COUNT = 4
CONDITIONS = (("short", 0.6, ""), ("long", 2, ""), ("fit", 1, "long[seed]"))


def run_benchmark(dest_dir):
    # The seed varies each run's duration by up to 25 % around the mean of its name.
    rows = [
        (name, seed, f"sleep {mean_seconds * (0.75 + seed * 7 % 11 / 20):.2f}", after)
        for name, mean_seconds, after in CONDITIONS
        for seed in range(1, 25)
    ]
    runs = pd.DataFrame(rows, columns=["name", "seed", "command", "after"]).assign(
        dest_dir=dest_dir
    )
    hpcnb.submit(runs[runs.seed <= 2], backend="local", slots=SLOT_COUNT)
    hpcnb.wait(dest_dir)

    forecast = sim.forecast(runs, slots=SLOT_COUNT)
    start_time = time.monotonic()
    hpcnb.submit(runs, backend="local", slots=SLOT_COUNT)
    status = hpcnb.wait(dest_dir)
    actual_seconds = time.monotonic() - start_time
    assert (status.state == "done").sum() == len(runs)
    relative_error = forecast.seconds / actual_seconds - 1
    print(
        f"{len(forecast.runs)} runs in {SLOT_COUNT} slots: forecast {forecast.seconds:.1f} s, "
        f"actual {actual_seconds:.1f} s, error {relative_error:+.1%}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(f"{temporary_directory}/results")
