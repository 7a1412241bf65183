"""The logger's overhead, and the time to read streams compared with pandas.

usage: bench_telemetry.py [logger] [read] [scale]     (default: all three)

`read` writes 0.5 GB of streams to a temporary directory.
`scale` reads ten times as much: 5 GB. hpcnb's times are the minimum of two runs, so that both
sizes, and pandas after them, read from the page cache.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

NODE_COUNT, SAMPLE_COUNT = 16, 4 * 3600 * 2
LOGGER_COMMAND = [sys.executable, "-m", "hpcnb", "telemetry", "log"]
TIMING_TEMPLATE = """
import sys, time, glob, pandas as pd, hpcnb.telemetry.job
directory = sys.argv[1]
wall_start, cpu_start = time.perf_counter(), time.process_time()
{}
print(time.perf_counter() - wall_start, time.process_time() - cpu_start, series.cpu_pct_sum.mean())
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
HPCNB_CODE = "series = hpcnb.telemetry.load(directory, '7').series('1s')"
PANDAS_CODE = """
columns = ["t", "hostname", "cpu_pct_sum", "rss_bytes_sum"]
frames = [pd.read_json(path, lines=True)[columns] for path in glob.glob(directory + "/*.log")]
lines = pd.concat(frames).dropna()
series = lines.groupby([lines.pop("t") // 1, "hostname"]).mean().groupby("t").sum()
"""


def measure_logger(directory, duration_seconds=15):
    # Each process wakes periodically, so that its counters change as in a real job.
    code = "import time\nwhile True: time.sleep(0.2); open('/dev/zero', 'rb').read(9999)"
    script = 'for i in $(seq 32); do "$0" -S -c "$1" & done; trap \'kill $(jobs -p)\' EXIT; read'
    job = subprocess.Popen(["bash", "-c", script, sys.executable, code], stdin=subprocess.PIPE)
    logger = psutil.Popen([*LOGGER_COMMAND, f"--output={directory}/cost", f"--tree-pid={job.pid}"])
    try:
        time.sleep(3)
        initial_cpu_seconds = sum(logger.cpu_times()[:2])
        time.sleep(duration_seconds)
        cpu_percent = 100 * (sum(logger.cpu_times()[:2]) - initial_cpu_seconds) / duration_seconds
        process_status = Path(f"/proc/{logger.pid}/status").read_text()
        peak_megabytes = int(process_status.split("VmHWM:")[1].split()[0]) / 1024
    finally:
        logger.terminate()
        logger.wait()
        job.communicate(b"\n")
    summary = json.loads(next(Path(directory, "cost").glob("*.summary.json")).read_text())
    print(f"logger, {summary['n_procs_peak']} processes at {summary['interval_sec']} s:")
    print(f"  {cpu_percent:.2f} % of a core")
    print(f"  {peak_megabytes:.0f} MB")


def record_example_events():
    """Return the start event, one sample and the end event of a real logger."""
    with tempfile.TemporaryDirectory() as directory:
        stream_path = Path(directory, "x.log")
        with subprocess.Popen(["sleep", "1.2"]) as job:
            options = [f"--output={stream_path}", f"--tree-pid={job.pid}", "--job-id=7"]
            subprocess.run([*LOGGER_COMMAND, *options])
        start_event, sample, *_, end_event = map(json.loads, stream_path.read_text().splitlines())
    return start_event, sample, end_event


def write_streams(directory, sample_count):
    """Write streams that have the real logger's fields, with random values."""
    Path(directory).mkdir()
    start_event, sample, end_event = record_example_events()
    job_fields = {"allowed_cpus": list(range(48)), "booked_cpus": 48, "num_nodes": NODE_COUNT}
    variable_names = ("t", "cpu_pct_sum", "rss_bytes_sum", "io_read_bytes", "net_recv_bytes")
    generator = random.Random(1)
    for node_index in range(NODE_COUNT):
        hostname = f"cluster-cpu-{node_index:04}"
        node_fields = job_fields | {"hostname": hostname}
        fields = sample | node_fields
        fields |= {"dt_sec": 0.5, "queue": "normal", "job_name": "climate_model"}
        constants = {name: value for name, value in fields.items() if name not in variable_names}
        line_template = json.dumps(constants, separators=(",", ":"))[:-1]
        line_template += "".join(f',"{name}":%s' for name in variable_names) + "}\n"
        start_timestamp = 1.8e9 + generator.random()
        with open(f"{directory}/psutil_7_{hostname}.log", "w") as stream:
            print(json.dumps(start_event | node_fields), file=stream)
            for index in range(sample_count):
                values = (
                    round(start_timestamp + index / 2, 3),
                    generator.randrange(480000) / 100,
                    generator.getrandbits(36),
                    index * 99991,
                    generator.getrandbits(28),
                )
                stream.write(line_template % values)
            print(json.dumps(end_event), file=stream)
    byte_count = sum(path.stat().st_size for path in Path(directory).iterdir())
    print(f"{NODE_COUNT * sample_count:,} lines, {byte_count / 1e6:,.0f} MB:")


def time_reader(name, code, directory, repeat_count=1):
    """Print the measurements of the fastest run of `code`, and return its duration in seconds."""
    command = [sys.executable, "-c", TIMING_TEMPLATE.format(code), directory]
    runs = [list(map(float, subprocess.check_output(command).split())) for _ in range(repeat_count)]
    seconds, cpu_seconds, mean_cpu_percent, peak_kilobytes = min(runs)
    print(
        f"  {name}: {seconds:.2f} s ({cpu_seconds:.2f} of CPU), {peak_kilobytes / 1024:.0f} MB, "
        f"mean {mean_cpu_percent:.0f}"
    )
    return seconds


def run_benchmarks(names):
    with tempfile.TemporaryDirectory() as directory:
        if "logger" in names:
            measure_logger(directory)
        if names == ["logger"]:
            return
        small_directory, large_directory = f"{directory}/small", f"{directory}/large"
        write_streams(small_directory, SAMPLE_COUNT)
        hpcnb_seconds = time_reader("hpcnb", HPCNB_CODE, small_directory, repeat_count=2)
        if "read" in names:
            pandas_seconds = time_reader("pandas.read_json", PANDAS_CODE, small_directory)
            print(f"  {pandas_seconds / hpcnb_seconds:.1f}x faster")
        if "scale" in names:
            write_streams(large_directory, 10 * SAMPLE_COUNT)
            large_seconds = time_reader("hpcnb", HPCNB_CODE, large_directory, repeat_count=2)
            print(f"  {large_seconds / hpcnb_seconds:.1f}x the time")


if __name__ == "__main__":
    run_benchmarks(sys.argv[1:] or ["logger", "read", "scale"])
