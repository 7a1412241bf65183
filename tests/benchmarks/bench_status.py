"""`status` of a large experiment against reading each run.log, and the engine's start-up time.

A test cluster cannot hold this many jobs, so Slurm's commands are stubs. The real `submit` and
`advance` create the ledger, and each run is recorded in a separate journal.

usage: bench_status.py [RUNS]    (a multiple of 100, and at least 600)
"""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace
from peers import measure_seconds

import hpcnb
from hpcnb.ledger import journal
from hpcnb.ledger.paths import get_job_tag
from hpcnb.ledger.records import JobEnded
from hpcnb.ledger.store import open_ledger
from hpcnb.runs.states import Phase

RUNNING_COUNT = 500
UNCOMPACTED_COUNT = 100
COMPLETIONS_PER_REFRESH = 10
STUB_SCRIPTS = {
    "sbatch": "echo $$",
    "squeue": 'cat "${0%/*}/queue"',
    "scontrol": "echo 'MaxArraySize = 5000'; echo 'MaxJobCount = 9000000'",
    "scancel": "",
    "sacct": "",
}
COLD_STATUS_PROGRAM = """
import json, time
start_time = time.perf_counter()
from hpcnb import status
imported_time = time.perf_counter()
done_count = int((status("results")["state"] == "done").sum())
end_time = time.perf_counter()
peak_megabytes = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
print(json.dumps([end_time - imported_time, end_time - start_time, peak_megabytes, done_count]))
"""


def install_slurm_stubs():
    """Write the stub commands, and return the settings with which `submit` uses them."""
    os.mkdir("bin")
    for name, body in STUB_SCRIPTS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    Path("bin/queue").touch()
    os.environ["XDG_STATE_HOME"] = os.path.abspath("state")
    return {"backend": "slurm", "scheduler_bin": os.path.abspath("bin"), "quiet": True}


def write_squeue_output(state):
    lines = [
        f"{state.job_ids[job]}|RUNNING|None|x.{get_job_tag(job)}\n" for job in state.get_live_jobs()
    ]
    Path("bin/queue").write_text("".join(lines))


def write_journals(ledger, run_records, finish):
    """Write the log and the journal records of each run, as its engine would."""
    for run_record in run_records:
        run_directory = Path("results", run_record.run)
        run_directory.mkdir(exist_ok=True)
        (run_directory / "run.log").write_text("UD: 100 Gen: 8 Fit: 0.2 Orgs: 60\n" * 40)
        start_record = replace(
            run_record,
            phase=Phase.STARTED,
            state="running",
            started=time.time(),
            job_id=ledger.state.job_ids[run_record.job],
            host=f"node{hash(run_record.run) % 500}",
        )
        records = [start_record]
        if finish:
            outcome = {"state": "done", "exit_code": 0, "ended": time.time(), "seconds": 9.5}
            records.append(replace(start_record, phase=Phase.ENDED, **outcome))
            records.append(JobEnded(run_record.job))
        with open(ledger.get_path("journals", run_record.job), "ab") as file:
            file.write(journal.encode_records(records))


def read_last_log_lines():
    last_lines = {}
    for entry in os.scandir("results"):
        if entry.name[0] != ".":
            with open(f"{entry.path}/run.log", "rb") as log_file:
                log_file.seek(max(log_file.seek(0, os.SEEK_END) - 256, 0))
                last_lines[entry.name] = log_file.read().splitlines()[-1]
    return last_lines


def build_experiment(run_count):
    """Create a nearly finished experiment. Return its frame, ledger and running runs' records."""
    runs = hpcnb.sweep(
        "mut",
        "./evolve $seed $rate $size",
        range(run_count // 100),
        rate=[index / 10 for index in range(10)],
        size=range(10),
    )
    hpcnb.submit(runs, **install_slurm_stubs())
    ledger = open_ledger(os.path.realpath("results"))
    records = list(ledger.state.records)
    compacted_count = len(records) - RUNNING_COUNT - UNCOMPACTED_COUNT
    write_journals(ledger, records[:compacted_count], finish=True)
    write_journals(ledger, records[compacted_count:], finish=False)
    write_squeue_output(ledger.refresh_state())
    hpcnb.advance("results")
    write_journals(ledger, records[compacted_count:-RUNNING_COUNT], finish=True)
    os.sync()
    return runs, ledger, records[-RUNNING_COUNT:]


def report_status_times(run_count):
    runs, ledger, running_records = build_experiment(run_count)
    # The minimum is the time with every log in the page cache.
    scan_seconds = min(measure_seconds(read_last_log_lines) for _ in range(5))
    command = [sys.executable, "-c", COLD_STATUS_PROGRAM]
    cold_samples = sorted(json.loads(subprocess.check_output(command)) for _ in range(3))
    cold_seconds, seconds_with_imports, peak_megabytes, done_count = cold_samples[1]
    assert done_count == len(runs) - RUNNING_COUNT
    print(f"the last line of {len(runs):,} logs: {scan_seconds:.3f} s")
    for label, seconds in (("without", cold_seconds), ("with", seconds_with_imports)):
        print(f"cold status, {label} imports: {seconds:.3f} s, {scan_seconds / seconds:.1f}x")
    print(f"peak memory: {peak_megabytes:.0f} MB")
    for label, where in (("dest_dir", "results"), ("frame", runs)):
        hpcnb.status(where)
        durations = []
        for _ in range(7):
            completed_records = [running_records.pop() for _ in range(COMPLETIONS_PER_REFRESH)]
            write_journals(ledger, completed_records, finish=True)
            durations.append(measure_seconds(functools.partial(hpcnb.status, where)))
        assert (hpcnb.status(where)["state"] == "running").sum() == len(running_records)
        seconds = statistics.median(durations)
        print(f"refresh, by {label}: {seconds * 1000:.1f} ms, {scan_seconds / seconds:.1f}x")


def report_engine_start_time():
    """Measure from the start of the job's script until the engine starts the run."""
    hpcnb.submit(hpcnb.sweep("r", "true", range(21), walltime=1), **install_slurm_stubs())
    ledger = open_ledger(os.path.realpath("results"))
    write_squeue_output(ledger.state)
    interpreter_durations, launch_times = [], []
    for run_record in ledger.state.records.copy():
        interpreter_durations.append(
            measure_seconds(lambda: subprocess.run([sys.executable, "-c", "pass"]))
        )
        tag, index = run_record.job.split(".")
        launch_times.append(time.time())
        subprocess.run(
            ["sh", ledger.get_path("jobs", tag, "job.sh")],
            env=os.environ | {"SLURM_ARRAY_TASK_ID": index},
        )
    launches = zip(ledger.refresh_state().records, launch_times, strict=True)
    start_seconds = statistics.median(
        run_record.started - launch_time for run_record, launch_time in launches
    )
    ratio = start_seconds / statistics.median(interpreter_durations)
    print(f"engine start: {start_seconds * 1000:.0f} ms, {ratio:.1f}x a bare interpreter")


def main(run_count):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        report_engine_start_time()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        report_status_times(run_count)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
