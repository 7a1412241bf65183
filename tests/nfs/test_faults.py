"""Experiments on real Slurm whose nodes are NFS clients, under seeded fault injection.

The settings are the defaults, and no client outlives the last submission.

FAULT_RUNS=2000 FAULT_COUNT=150 pytest tests/nfs/test_faults.py -s    # the long form
"""

import itertools
import os
import random
import time
from collections import Counter, defaultdict

import pytest

import hpcnb
from clusters.nfs import NfsCluster
from clusters.nfs_slurm import GuestSlurm
from support import wait_until

RUN_COUNT = int(os.environ.get("FAULT_RUNS", 60))
FAULT_COUNT = int(os.environ.get("FAULT_COUNT", 10))
SEED = int(os.environ.get("FAULT_SEED", 1))
EXPERIMENTS = {"packed": (0.9, "set pack 2"), "array": (0.1, "")}
CLIENTS = ("client1", "client2")
OUTPUT_BYTES = 20_000

# dd's status is ignored, as that of close() is by many programs. Every 7th seed checkpoints once.
RUN_SCRIPT = f"""
audit_path=$1/${{HPCNB_DEST_DIR##*/}}/$HPCNB_RUN.$HPCNB_ATTEMPT.$(date +%s%N)
: >"$audit_path"
trap 'date +%s%N >"$audit_path"' EXIT
if [ $((seed % 7)) = 0 ] && [ ! -e saved ]; then touch saved || exit; exit 85; fi
case $HPCNB_RUN in
  child*) [ "$(wc -c <"../r_$seed/out")" = {OUTPUT_BYTES} ] || : >"$1/violation-$HPCNB_RUN" ;;
esac
sleep 0.2
exec 3>out || exit
head -c {OUTPUT_BYTES} /dev/zero | tr '\\0' x | dd bs={OUTPUT_BYTES} iflag=fullblock >&3 2>/dev/null
true
"""
# The operation's process is killed after `delay_seconds`, unless that is None.
OPERATION_CELL = """
    import signal
    if not (pid := os.fork()):
        try:
            {operation}
        except hpcnb.Error:
            os._exit(2)
        except BaseException:
            import traceback; traceback.print_exc(); os.sys.stdout.flush()
            os._exit(3)
        os._exit(0)
    if {delay_seconds}:
        time.sleep({delay_seconds})
        os.kill(pid, signal.SIGKILL)
    result = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""
KILL_ENGINE_CELL = """
    from programs import find_engine_processes
    engines = [*find_engine_processes("packed"), *find_engine_processes("array")]
    for engine in engines[:1]:
        os.system(f"kill -KILL {engine.pid}")
    result = bool(engines)
"""
FILL_DISK_CELL = """
    os.system("fallocate -l 1G filler 2>/dev/null; cat /dev/zero >> filler 2>/dev/null")
    time.sleep({seconds})
    os.remove("filler")
"""
STATUS_CELL = """
    status = hpcnb.status({name!r})[["state", "reason", "attempt"]]
    result = status.to_dict("index")
"""
# The server's own view shows what is really stored.
SIZES_CELL = """
    from pathlib import Path
    paths = Path({name!r}).glob("*_*/out")
    result = {{path.parent.name: path.read_bytes().count(b"x") for path in paths}}
"""


class FaultInjector:
    """Each `inject_` method returns whether its fault took effect."""

    def __init__(self, cluster, slurm, runlists):
        self._cluster, self._slurm, self.runlists = cluster, slurm, runlists
        self._rng = random.Random(SEED)

    def run_cells(self, guest, *cells):
        setup_cell = f"os.environ['SLURM_CONF'] = '{self._slurm.config_path}'"
        return self._cluster.run_cells(guest, ".", setup_cell, *cells)

    def _call_client(self, operation, delay_seconds=None):
        cell = OPERATION_CELL.format(operation=operation, delay_seconds=delay_seconds)
        exit_code = self.run_cells(self._rng.choice(CLIENTS), cell)
        assert exit_code in (0, 2, -9)
        return exit_code

    def submit_next_runlist(self, delay_seconds=None):
        operation = f"hpcnb.submit(hpcnb.parse_runlist({self.runlists[0]!r}), 'slurm')"
        if not (exit_code := self._call_client(operation, delay_seconds)):
            self.runlists.pop(0)
        return exit_code

    def inject_killed_submitter(self):
        return bool(self.runlists) and self.submit_next_runlist(self._rng.uniform(0.3, 3)) == -9

    def inject_killed_advance(self):
        operation = f"hpcnb.advance({self._rng.choice(list(EXPERIMENTS))!r})"
        return self._call_client(operation, self._rng.uniform(0.05, 1)) == -9

    def inject_killed_engine(self):
        return self.run_cells(self._rng.choice(CLIENTS), KILL_ENGINE_CELL)

    def inject_full_disk(self):
        self.run_cells("server", FILL_DISK_CELL.format(seconds=self._rng.uniform(0.5, 3)))
        return True

    def inject_network_outage(self):
        script = f"ip link set vec0 down; sleep {self._rng.uniform(1, 4):.1f}; ip link set vec0 up"
        self._cluster.run_command(self._rng.choice(CLIENTS), "sh", "-c", script)
        return True

    def run_fault_sequence(self):
        names = [name for name in dir(self) if name.startswith("inject_")]
        fault_counts, runlist_count = Counter(), len(self.runlists)
        for _ in range(20 * FAULT_COUNT):
            if (progress := fault_counts.total() / FAULT_COUNT) >= 1:
                break
            if len(self.runlists) > max(runlist_count * (1 - progress) - 2, 0):
                self.submit_next_runlist()
            name = self._rng.choice([name for name in names if not fault_counts[name]] or names)
            fault_counts[name] += getattr(self, name)()
            time.sleep(self._rng.uniform(0, 2))
        assert len(+fault_counts) == len(names), fault_counts
        return fault_counts


def build_runlists(command):
    batch_count = max(FAULT_COUNT // 4, 2)
    for batch_index, (name, (fraction, settings)) in itertools.product(
        range(batch_count), EXPERIMENTS.items()
    ):
        batch_size = max(round(RUN_COUNT * fraction / batch_count), 3)
        first_seed, child_count = batch_index * batch_size + 1, max(batch_size // 10, 1)
        yield (
            f"set dest_dir {name}\n{settings}\nafter child r[seed]\n"
            f"{first_seed}..{first_seed + batch_size - child_count - 1} r {command}\n"
            f"{first_seed}..{first_seed + child_count - 1} child {command}"
        )


def assert_executions_are_distinct(audit_directory, status):
    """No two executions of a run overlap, and none is later than its recorded attempt."""
    executions = defaultdict(list)
    for path in audit_directory.iterdir():
        run, attempt, start_time = path.name.split(".")
        executions[run].append((int(start_time), int(path.read_text() or start_time)))
        assert int(attempt) <= status[run]["attempt"], path.name
    for run, intervals in executions.items():
        for earlier, later in itertools.pairwise(sorted(intervals)):
            assert earlier[1] <= later[0], run


@pytest.mark.timeout(900 + 2 * RUN_COUNT)
def test_no_run_on_nfs_is_lost_duplicated_or_falsely_done():
    with NfsCluster(export_megabytes=48 + RUN_COUNT // 10) as cluster:
        slurm, audit_directory = GuestSlurm(cluster), cluster.host_directory / "audit"
        for name in EXPERIMENTS:
            (audit_directory / name).mkdir(parents=True)
        (program_path := cluster.host_directory / "program").write_text(RUN_SCRIPT)
        runlists = list(build_runlists(f"sh {program_path} {audit_directory}"))
        frames = list(map(hpcnb.parse_runlist, runlists))
        injector, start_time = FaultInjector(cluster, slurm, runlists), time.monotonic()
        fault_counts = injector.run_fault_sequence()
        while runlists:
            injector.submit_next_runlist()
        wait_until(lambda: not slurm.run_command("squeue", "-h"), 600 + RUN_COUNT, interval=3)

        print(f"\n{dict(fault_counts)}, {time.monotonic() - start_time:.0f} s")
        assert list(audit_directory.glob("violation-*")) == []
        for name in EXPERIMENTS:
            status = injector.run_cells("client1", STATUS_CELL.format(name=name))
            sizes = injector.run_cells("server", SIZES_CELL.format(name=name))
            print(name, Counter((row["state"], row["reason"][:80]) for row in status.values()))
            print(sum(row["attempt"] > 1 for row in status.values()), "restarted")
            expected_runs = {*frame.index for frame in frames if frame["dest_dir"].iloc[0] == name}
            assert status.keys() == expected_runs
            assert_executions_are_distinct(audit_directory / name, status)
            for run, row in status.items():
                if row["state"] == "blocked":
                    assert status[run.replace("child", "r")]["state"] == "failed"
                elif row["state"] != "failed":
                    assert (row["state"], sizes.get(run)) == ("done", OUTPUT_BYTES), (run, row)
