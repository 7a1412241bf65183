"""Programs that show which resources a run was given."""

import os
import shutil
import subprocess
from pathlib import Path

import pandas as pd

import hpcnb
from support import require_dependency

# Appends the start and the end of a run to one file, whose order is that of the events.
LOGGED_COMMAND = (
    'echo "+ $HPCNB_RUN $ppn ${mem_request:-0}" >> ../../events; sleep 0.3; '
    'echo "- $HPCNB_RUN $ppn ${mem_request:-0}" >> ../../events'
)
MPI_SOURCE = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(int argc, char **argv) {
    int rank, size, sum;
    const char *node = getenv("SLURMD_NODENAME");
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%s %d %d %s\n", node ? node : "local", size, sum, getenv("OMP_NUM_THREADS"));
    return MPI_Finalize();
}
"""
# Shared memory, and TCP on loopback only.
MPI_VARIABLES = {"UCX_TLS": "self,sm,tcp", "UCX_NET_DEVICES": "lo", "HWLOC_COMPONENTS": "-gl"}


def build_barrier_command(run_count):
    """Return a command that blocks until `run_count` runs have reached it."""
    return (
        "echo >> ../../barrier; "
        f'until [ "$(wc -l < ../../barrier)" -ge {run_count} ]; do sleep 0.05; done'
    )


def build_sized_runs(command, **columns):
    """Return the runs r_0, r_1, ..., with one value of each column."""
    seeds = range(len(pd.DataFrame(columns)))
    return hpcnb.sweep("r", command, seeds).assign(**columns)


def read_usage_history():
    """Return the runs, cores and gigabytes that were in use after each start of LOGGED_COMMAND."""
    running, history = {}, []
    for sign, run, cores, gigabytes in map(str.split, Path("events").read_text().splitlines()):
        if sign == "+":
            running[run] = int(cores), float(gigabytes)
            history.append((set(running), *map(sum, zip(*running.values(), strict=True))))
        else:
            del running[run]
    return history


def read_run_files(file_name, dest_dir="results"):
    return [path.read_text().strip() for path in sorted(Path(dest_dir).glob(f"*/{file_name}"))]


def prepend_conda_program(monkeypatch, program, prefix):
    """Put `program` on PATH, from the prefix that .ci/run installs if it is not there already."""
    path = shutil.which(program, path=f"{prefix}/bin:{os.environ['PATH']}")
    require_dependency(path, program)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{os.path.dirname(path)}")
    return path


def compile_mpi_program(monkeypatch):
    """Return the path of a program whose ranks print their node, size, rank sum and threads."""
    compiler = prepend_conda_program(monkeypatch, "mpicc", "/opt/hpcnb-mpich")
    require_dependency(shutil.which("gcc"), "gcc")
    for name, value in MPI_VARIABLES.items():
        monkeypatch.setenv(name, value)
    Path("ranks.c").write_text(MPI_SOURCE)
    library_option = f"-Wl,-rpath,{Path(compiler).parent.parent}/lib"
    subprocess.run([compiler, "-cc=gcc", library_option, "ranks.c", "-o", "ranks"], check=True)
    return Path("ranks").resolve()
