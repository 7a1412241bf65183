"""The peak memory of a local engine in a large experiment.

usage: bench_engine_memory.py [RUNS] [SECONDS]
"""

import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import hpcnb
from programs import find_engine_processes


def main():
    run_count, seconds = map(int, [*sys.argv[1:], *("1000000", "60")[len(sys.argv) - 1 :]])
    with tempfile.TemporaryDirectory() as dest_dir:
        runs = hpcnb.sweep("r", "echo $seed $x", range(run_count // 100), x=range(100))
        start_time = time.monotonic()
        hpcnb.submit(runs, "local", dest_dir=dest_dir, quiet=True)
        print(f"submit of {len(runs):,} runs: {time.monotonic() - start_time:.1f} s")
        try:
            time.sleep(seconds)
            [engine] = find_engine_processes(dest_dir)
            text = Path(f"/proc/{engine.pid}/status").read_text()
            peak_megabytes = int(re.search(r"VmHWM:\s*(\d+)", text)[1]) / 1024
            done_count = (hpcnb.status(dest_dir)["state"] == "done").sum()
            print(f"the engine's peak memory, after {done_count:,} runs: {peak_megabytes:.0f} MB")
        finally:
            hpcnb.cancel(dest_dir)
            hpcnb.wait(dest_dir)


if __name__ == "__main__":
    main()
