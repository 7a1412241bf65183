"""What tracking sources costs `status`, and an `update_runs` with nothing to do against Snakemake.

usage: bench_sources.py status [RUNS]   (against the first release, which compared no files)
       bench_sources.py update [RUNS]
requires: the `benchmark` extra, and a checkout with the first release's commit
"""

import contextlib
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from bench_status import install_slurm_stubs
from peers import measure_seconds

import hpcnb

ROOT = Path(__file__).resolve().parents[2]
RELEASE_COMMIT = "f045fe2"
SOURCE_FILE_COUNT = 1000
ROUND_COUNT = 7
SEEDS_PER_SAMPLE = 99

# Executed by both releases. The runs' records are written as an engine would, since each real run
# would copy the 1,000 files.
STATUS_PROGRAM = """
import json, os, statistics, sys, time
import hpcnb
run_count, mode = int(sys.argv[1]), sys.argv[2]
runs = hpcnb.sweep("mut", "./evolve $seed $rate $size", range(run_count // 100),
                   rate=[index / 10 for index in range(10)], size=range(10))
if mode == "create":
    hpcnb.submit(runs, "slurm", scheduler_bin=os.path.abspath("bin"), quiet=True)
    from hpcnb.ledger.store import open_ledger
    state = open_ledger(os.path.realpath("results")).state
    records = state.records if hasattr(state, "records") else state.marks
    with open(f"results/.hpcnb/journals/{records[0].job}", "w") as journal:
        for record in records:
            os.mkdir(f"results/{record.run}")
            fields = ["mark", record.run, record.plan, record.turn, 5, "done", 1, 1, record.job,
                      "1", "node", time.time(), time.time(), 9.5, 0, record.plan]
            print(json.dumps(fields), file=journal)
        for tag, submission in state.submissions.items():
            for index in range(submission.count):
                print(json.dumps(["left", f"{tag}.{index}"]), file=journal)
    hpcnb.cleanup("results")
else:
    durations = []
    for _ in range(8):
        start_time = time.perf_counter()
        status = hpcnb.status(runs)
        durations.append(time.perf_counter() - start_time)
    assert set(status["state"]) == {"done"}
    print(json.dumps([durations[0], statistics.median(durations[1:])]))
"""

SNAKEFILE = """
SAMPLES, SEEDS = range({sample_count}), range({seed_count})
rule all:
    input: expand("out/summary_{{sample}}.txt", sample=SAMPLES)
rule fit:
    input: "config/fit.sh", "config/data/{{sample}}.csv"
    output: "out/fit_{{sample}}_{{seed}}.txt"
    shell: "bash {{input}} > {{output}}"
rule summary:
    input: "config/summary.sh", expand("out/fit_{{{{sample}}}}_{{seed}}.txt", seed=SEEDS)
    output: "out/summary_{{sample}}.txt"
    shell: "bash {{input}} > {{output}}"
"""
RUN_LIST = """
vary sample {samples}
0..{last_seed} fit_$sample bash fit.sh data/$sample.csv
0 summary_$sample bash summary.sh
after summary_$sample fit_$sample
with fit_* source_files=fit.sh,data/$sample.csv
with summary_* source_files=summary.sh
"""


def write_files(paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {path}\n" * 100)


def run_status_program(directory, python_path, run_count, mode):
    environment = os.environ | {"PYTHONPATH": str(python_path), "XDG_STATE_HOME": directory}
    command = [sys.executable, "-c", STATUS_PROGRAM, str(run_count), mode]
    return subprocess.check_output(command, cwd=directory, env=environment)


def report_status_times(run_count):
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT, "hpcnb"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall("release")
    python_paths = {"before": Path("release").absolute(), "now": ROOT}
    for label, python_path in python_paths.items():
        os.mkdir(label)
        with contextlib.chdir(label):
            write_files(f"config/{index // 100}/{index}.py" for index in range(SOURCE_FILE_COUNT))
            install_slurm_stubs()
        run_status_program(os.path.abspath(label), python_path, run_count, "create")
    os.sync()
    samples = {label: [] for label in python_paths}
    for _ in range(ROUND_COUNT):  # interleaved, since the machine's speed drifts
        for label, python_path in python_paths.items():
            output = run_status_program(os.path.abspath(label), python_path, run_count, "measure")
            samples[label].append(json.loads(output))
    for column, measure in enumerate(("first call", "later calls")):
        before, now = (statistics.median(row[column] for row in samples[key]) for key in samples)
        print(f"status(df), {measure}: {now:.3f} s against {before:.3f} s, {now / before:.2f}x")


def measure_command(*command):
    def run_command():
        output = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "Nothing" in output.stdout + output.stderr, output

    return min(measure_seconds(run_command) for _ in range(3))


def report_update_times(run_count):
    sample_count = run_count // (SEEDS_PER_SAMPLE + 1)
    data_paths = [f"config/data/{sample}.csv" for sample in range(sample_count)]
    write_files(["config/fit.sh", "config/summary.sh", *data_paths])
    samples = " ".join(map(str, range(sample_count)))
    Path("run_list").write_text(RUN_LIST.format(samples=samples, last_seed=SEEDS_PER_SAMPLE - 1))
    runs = hpcnb.read_runlist("run_list")
    assert set(hpcnb.wait(hpcnb.update_runs(runs, backend="local"))["state"]) == {"done"}

    # Snakemake's outputs are written directly. With no metadata to read, its dry run is faster.
    Path("Snakefile").write_text(
        SNAKEFILE.format(sample_count=sample_count, seed_count=SEEDS_PER_SAMPLE)
    )
    is_fit = runs["name"].str.startswith("fit")
    write_files(f"out/{run}.txt" for run in runs.index[is_fit])
    time.sleep(0.1)
    write_files(f"out/{name}.txt" for name in runs["name"][~is_fit])
    os.sync()
    snakemake = shutil.which("snakemake") or sys.exit("snakemake is not on PATH")
    peer_seconds = {
        "default triggers": measure_command(snakemake, "--dry-run"),
        "mtime only": measure_command(snakemake, "--dry-run", "--rerun-triggers", "mtime"),
    }
    for label, seconds in peer_seconds.items():
        print(f"Snakemake, {label}: {seconds:.2f} s")
    own_seconds = {
        "update_runs(df)": min(
            measure_seconds(lambda: hpcnb.update_runs(runs, quiet=True)) for _ in range(3)
        ),
        "hpcnb update-runs": measure_command(sys.executable, "-m", "hpcnb", "update-runs"),
    }
    for label, seconds in own_seconds.items():
        print(f"{label}: {seconds:.3f} s, {min(peer_seconds.values()) / seconds:.1f}x")


def main(measure, run_count=None):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ["XDG_STATE_HOME"] = os.path.abspath("state")
        if measure == "status":
            report_status_times(int(run_count or 100_000))
        else:
            report_update_times(int(run_count or 10_000))


if __name__ == "__main__":
    main(*sys.argv[1:])
