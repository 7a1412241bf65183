"""Calls a second of a short function that imports pandas, on 2 workers, in separate processes.

usage: bench_functions.py [CALLS]

One process for each call is compared with a bare fork loop, over a quarter as many calls.
`reuse_workers` is compared with the peers that reuse their processes.
"""

import sys
from pathlib import Path

from drivers import measure_rate

DRIVER_PATH = Path(__file__).with_name("function_peers.py")


def main(call_count):
    rates = {}
    for tool_name in ("hpcnb", "fork", "hpcnb_reuse", "parsl", "executorlib", "dask"):
        count = call_count // 4 if tool_name in ("hpcnb", "fork") else call_count
        rates[tool_name] = measure_rate(DRIVER_PATH, tool_name, count)
        print(f"{tool_name:14}{rates[tool_name]:8.0f} calls/s", flush=True)
    print(f"one process for each call: {rates['hpcnb'] / rates['fork']:.2f}x the fork loop")
    for peer_name in ("parsl", "executorlib", "dask"):
        print(f"reuse_workers: {rates['hpcnb_reuse'] / rates[peer_name]:.2f}x {peer_name}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20_000)
