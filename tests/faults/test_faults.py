"""Experiments on real Slurm and on the local backend, under seeded fault injection.

FAULT_RUNS=10000 FAULT_COUNT=500 pytest tests/faults -s    # the long form
"""

import math
import os
import shutil
import subprocess
import time
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import hpcnb
from clusters.slurm import SlurmCluster
from faults.injector import FaultInjector
from support import require_dependency, wait_until

RUN_COUNT = int(os.environ.get("FAULT_RUNS", 400))
FAULT_COUNT = int(os.environ.get("FAULT_COUNT", 32))
SEED = int(os.environ.get("FAULT_SEED", 1))
RUN_FRACTIONS = {"packed": 0.7, "local": 0.25, "array": 0.05}
EXPERIMENT_SETTINGS = {
    "packed": "set pack 3\nset slots 3",
    "local": "set backend local\nset slots 3",
    "array": "",
}
RETRY_SETTINGS = "set max_queue 20\nset retries 50"

# $AUDIT_DIR is outside the disk that is filled. A lock there detects concurrent executions of a
# run. Every 7th seed checkpoints once.
RUN_SCRIPT = """
exec 9>>"$AUDIT_DIR/${HPCNB_DEST_DIR##*/}.$HPCNB_RUN"
flock -n 9 || echo "$HPCNB_RUN" >>"$AUDIT_DIR/violation-concurrent"
echo started >out || exit
sleep 0.2
if [ $((seed % 7)) = 0 ] && [ ! -e saved ]; then touch saved || exit; exit 85; fi
case $HPCNB_RUN in
  bad*) exit 1 ;;
  child*)
    grep -qx "complete $seed" "../r_$seed/out" ||
      echo "$HPCNB_RUN" >>"$AUDIT_DIR/violation-before-parent" ;;
esac
echo "complete $seed" >out
"""


def write_runlists(directory, disk, names=tuple(RUN_FRACTIONS), settings=RETRY_SETTINGS):
    """Write each experiment as several run lists, so that submissions continue during faults."""
    (directory / "program").write_text(RUN_SCRIPT)
    command = f"sh {directory}/program"
    batch_count, runlist_paths = max(FAULT_COUNT // 8, 1), []
    for batch_index in range(batch_count):
        for name in names:
            batch_size = max(math.ceil(RUN_COUNT * RUN_FRACTIONS[name] / batch_count), 4)
            first_seed, child_count = batch_index * batch_size + 1, max(batch_size // 10, 1)
            runlist_path = directory / f"{name}{batch_index}.runlist"
            runlist_path.write_text(
                f"set dest_dir {disk / name}\n{settings}\n{EXPERIMENT_SETTINGS[name]}\n"
                f"{first_seed}..{first_seed + batch_size - child_count - 2} r {command}\n"
                f"{first_seed}..{first_seed + child_count - 1} child {command}\n"
                "after child r[seed]\n"
                f"{first_seed} bad {command}\nwith bad retries=0\n"
            )
            runlist_paths.append(runlist_path)
    return runlist_paths


def read_expected_runs(runlist_paths):
    expected_runs = defaultdict(set)
    for runs in map(hpcnb.read_runlist, runlist_paths):
        expected_runs[Path(runs["dest_dir"].iloc[0]).name].update(runs.index)
    return expected_runs


def create_preexisting_files(disk, expected_runs):
    """Write a unique file in every 20th run's directory, and return the files' contents."""
    run_paths = {
        f"{name}/{run}" for name, runs in expected_runs.items() for run in sorted(runs)[::20]
    }
    for run_path in run_paths:
        (disk / run_path).mkdir(parents=True)
        (disk / run_path / "preexisting").write_text(run_path)
    return run_paths


def print_summary(statuses, fault_counts, elapsed_seconds):
    state_counts = Counter(state for status in statuses for state in status["state"])
    restarted_count = sum((status["attempt"] > 1).sum() for status in statuses)
    print(f"\n{state_counts.total()} runs {dict(state_counts)}, {restarted_count} restarted")
    print(f"{fault_counts.total()} faults {dict(fault_counts)}, {elapsed_seconds:.0f} s")


def assert_outcomes_are_correct(status, allows_failures=False):
    """With `allows_failures`, a run may have failed because of a fault, and block its child."""
    must_fail = status["name"] == "bad"
    assert set(status["state"][must_fail]) == {"failed"}
    is_done = status["state"] == "done"
    is_expected = must_fail | is_done
    if allows_failures:
        has_failed = status["state"] == "failed"
        failed_seeds = status["seed"][has_failed & (status["name"] == "r")]
        is_expected |= has_failed | (status["state"] == "blocked") & status["seed"].isin(
            failed_seeds
        )
    assert status.loc[~is_expected, ["state", "reason"]].to_dict("index") == {}
    for path, seed in status.loc[is_done, ["path", "seed"]].itertuples(index=False):
        assert Path(path, "out").read_text() == f"complete {seed}\n"


@pytest.fixture
def small_disk(working_directory):
    disk = working_directory / "disk"
    disk.mkdir()
    options = f"size={20 + RUN_COUNT // 30}m,nr_inodes=0"
    command = ["mount", "-t", "tmpfs", "-o", options, "faults", disk]
    result = subprocess.run(command, capture_output=True)
    require_dependency(result.returncode == 0, "permission to mount a small tmpfs")
    yield disk
    for ledger_directory in disk.glob("*/.hpcnb"):
        hpcnb.cancel(ledger_directory.parent)
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.timeout(900 + RUN_COUNT // 4)
@pytest.mark.parametrize("uses_defaults", [False, True], ids=["short_timeouts", "defaults"])
def test_no_run_is_lost_duplicated_or_falsely_done(
    working_directory, small_disk, profile, monkeypatch, uses_defaults
):
    """With `uses_defaults`, no run has `retries`, and no client outlives the last submission."""
    profile("" if uses_defaults else "grace_seconds = 3\nwatchdog_seconds = 3")
    names, settings = (
        (("packed", "array"), "") if uses_defaults else (RUN_FRACTIONS, RETRY_SETTINGS)
    )
    audit_directory, flags_directory = working_directory / "audit", working_directory / "flags"
    audit_directory.mkdir()
    flags_directory.mkdir()
    dest_dirs = [small_disk / name for name in names]
    runlist_paths = write_runlists(working_directory, small_disk, names, settings)
    expected_runs = read_expected_runs(runlist_paths)
    preexisting_contents = create_preexisting_files(small_disk, expected_runs)

    with SlurmCluster(extra_config="MessageTimeout=2") as cluster:
        monkeypatch.setenv("SLURM_CONF", cluster.config_path)
        monkeypatch.setenv("AUDIT_DIR", str(audit_directory))
        monkeypatch.setenv("FAULT_FLAGS_DIR", str(flags_directory))
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("site")))
        injector = FaultInjector(cluster, dest_dirs, runlist_paths, flags_directory, SEED)
        start_time = time.monotonic()
        fault_counts = injector.inject_faults(FAULT_COUNT)
        injector.finish_submissions()
        if "local" in names:  # only this experiment has a client, because it has no watchdog
            hpcnb.wait(small_disk / "local", 600)
        timeout_seconds = (500 if uses_defaults else 200) + RUN_COUNT / 10
        wait_until(lambda: not cluster.list_jobs(), timeout_seconds, interval=1)
        for dest_dir in dest_dirs:  # copied for debugging, since teardown unmounts the disk
            copy_path = working_directory / "ledgers" / dest_dir.name / ".hpcnb"
            shutil.copytree(dest_dir / ".hpcnb", copy_path)
        statuses = {dest_dir.name: hpcnb.status(dest_dir) for dest_dir in dest_dirs}

    print_summary(statuses.values(), fault_counts, time.monotonic() - start_time)
    assert {path.name: path.read_text() for path in audit_directory.glob("violation-*")} == {}
    for name, status in statuses.items():
        assert set(status.index) == expected_runs[name]
        assert_outcomes_are_correct(status, allows_failures=uses_defaults)
    backed_up_files = small_disk.glob("*/.backups/*/preexisting")
    assert {path.read_text() for path in backed_up_files} == preexisting_contents
