"""Short commands on 2 local slots, through hpcnb and through each peer, in separate processes.

usage: bench_short_runs.py [RUNS]"""

import sys
from pathlib import Path

from drivers import measure_rate

DRIVER_PATH = Path(__file__).with_name("peers.py")
PEER_NAMES = ("dask", "hyperqueue", "parsl", "gnu_parallel")


def main(run_count):
    rates = {}
    for tool_name in ("hpcnb", *PEER_NAMES, "floor"):
        rates[tool_name] = measure_rate(DRIVER_PATH, tool_name, run_count)
        print(f"{tool_name:14}{rates[tool_name]:8.0f} runs/s", flush=True)
    fastest_peer = max(PEER_NAMES, key=rates.get)
    print(f"{rates['hpcnb'] / rates[fastest_peer]:.2f}x the fastest peer, {fastest_peer}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
