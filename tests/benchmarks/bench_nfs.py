"""The load that hpcnb puts on a real NFS server, and the inodes that it leaves. Requires root.

One client submits and queries, and the other executes the jobs. Slurm's commands are stubs, since
the guests cannot reach a controller.

usage: bench_nfs.py [ARRAY_RUNS]
"""

import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from clusters.nfs import NfsCluster

ARRAY_RUN_COUNT, PACKED_RUN_COUNT, ACTIVE_RUN_COUNTS = (
    int(sys.argv[1]) if sys.argv[1:] else 100,
    500,
    (2, 12),
)
# The queue is a directory, whose file names are the lines that squeue prints.
STUBS = {
    "sbatch": """for argument; do case $argument in
            --job-name=*) name=${argument#*=} ;; --array=*) last=${argument#*=0-} ;;
        esac; done
        id=$(date +%s%N)
        for index in $(seq 0 "$last"); do : >"$QUEUE/${id}_$index|PENDING|None|$name"; done
        echo "$id" """,
    "squeue": 'case "$*" in *%L*) ;; *) ls "$QUEUE" ;; esac',
    "scancel": 'for id; do rm -f "$QUEUE/$id|"*; done',
    "scontrol": "echo 'ClusterName = stub'",
    "sacct": "true",
}
COMMON_CELL = """
import re, subprocess
from collections import Counter

def count_calls(operation):
    def read_call_counts():
        text = open("/proc/self/mountstats").read()
        pairs = re.findall("([A-Z_]+): ([0-9]+) ", text)
        return Counter({name: int(count) for name, count in pairs})

    start_counts = read_call_counts()
    operation()
    return read_call_counts() - start_counts

def list_jobs():
    def get_start_order(line):  # Slurm starts an array's elements in order
        return "watchdog" in line, *map(int, line.partition("|")[0].split("_"))

    return sorted(os.listdir(QUEUE), key=get_start_order)

def start_job(line):
    job_id, *_, name = line.split("|")
    array_id, index = job_id.split("_")
    script_path = f"{os.getcwd()}/results/.hpcnb/jobs/{name.rpartition('.')[2]}/job.sh"
    variables = {"SLURM_ARRAY_JOB_ID": array_id, "SLURM_ARRAY_TASK_ID": index}
    # Slurm gives a node its own copy of the script.
    script = SCRIPTS.get(script_path) or SCRIPTS.setdefault(script_path, open(script_path).read())
    return subprocess.Popen(["sh", "-c", script], env=os.environ | variables, cwd="/")

def run_all_jobs():
    while lines := list_jobs():
        start_job(lines[0]).wait()
        subprocess.run(["rm", "-f", f"{QUEUE}/{lines[0]}"])

def submit_runs(command, run_count, **settings):
    runs = hpcnb.sweep("r", command, range(run_count))
    hpcnb.submit(runs, "slurm", scheduler_bin=STUB_DIRECTORY, walltime=1, **settings)

def count_inodes():
    paths = subprocess.check_output(["find", "results", "-printf", "%i\\n"]).split()
    return len(set(paths))

SCRIPTS = {}
"""


class Site:
    """An experiment's directory on the export, with an empty queue."""

    def __init__(self, cluster, name):
        self._cluster, self._name = cluster, name
        queue_directory = cluster.host_directory / f"{name}.queue"
        stub_directory = cluster.host_directory / f"{name}.bin"
        queue_directory.mkdir()
        stub_directory.mkdir()
        for program, body in STUBS.items():
            (stub_directory / program).write_text(f"#!/bin/sh\nQUEUE={queue_directory}\n{body}\n")
            (stub_directory / program).chmod(0o755)
        self._setup_cell = f"QUEUE, STUB_DIRECTORY = '{queue_directory}', '{stub_directory}'"
        cluster.run_command("server", "mkdir", name)

    def run_cells(self, guest, *cells):
        cells = self._setup_cell, COMMON_CELL, *cells
        return self._cluster.run_cells(guest, self._name, *cells, timeout_seconds=900)


def print_calls(label, call_counts, run_count):
    details = ", ".join(
        f"{name} {count / run_count:.1f}"
        for name, count in call_counts.most_common()
        if count / run_count >= 0.05
    )
    print(f"{label}: {call_counts.total() / run_count:.1f} calls for each run ({details})")


def measure_runs(cluster, name, run_count, pack):
    """The calls are those of the submit and of all jobs, the watchdog included."""
    site, submit_call = Site(cluster, name), f"submit_runs('echo $seed', {run_count}, pack={pack})"
    call_counts = Counter(site.run_cells("client1", f"result = count_calls(lambda: {submit_call})"))
    call_counts.update(site.run_cells("client2", "result = count_calls(run_all_jobs)"))
    print_calls(name, call_counts, run_count)
    inode_count = site.run_cells("client2", "result = count_inodes()")
    print(f"{name}: {inode_count / run_count:.2f} inodes for each run")
    assert site.run_cells("client1", "result = set(hpcnb.status('results')['state']) == {'done'}")


def measure_status(cluster, active_count):
    """Return the calls of a first and of a repeated `status`, while that many runs are running."""
    site = Site(cluster, f"status{active_count}")
    site.run_cells("client1", f"submit_runs('exec sleep 1000', {active_count})")
    start_cell = f"""
        result = [start_job(line).pid for line in list_jobs()[:{active_count}]]
        while len(os.listdir("results")) <= {active_count}:
            time.sleep(1)
        time.sleep(3)
    """
    engine_pids = site.run_cells("client2", start_cell)
    status_cell = """
        result = [count_calls(lambda: hpcnb.status("results")) for _ in range(3)]
        assert set(hpcnb.status("results")["state"]) == {"running"}
    """
    first_counts, _, repeated_counts = site.run_cells("client1", status_cell)
    site.run_cells("client2", f"for pid in {engine_pids}: os.kill(pid, 9)")
    return Counter(first_counts), Counter(repeated_counts)


def main():
    with NfsCluster(export_megabytes=256) as cluster:
        measure_runs(cluster, "array", ARRAY_RUN_COUNT, pack=0)
        measure_runs(cluster, "packed", PACKED_RUN_COUNT, pack=1)
        few, many = (measure_status(cluster, count) for count in ACTIVE_RUN_COUNTS)
        added_count = ACTIVE_RUN_COUNTS[1] - ACTIVE_RUN_COUNTS[0]
        for index, label in enumerate(("first status", "repeated status")):
            print_calls(label, many[index] - few[index], added_count)
            print(f"{label}: {few[index].total()} calls in all for {ACTIVE_RUN_COUNTS[0]} runs")


if __name__ == "__main__":
    main()
