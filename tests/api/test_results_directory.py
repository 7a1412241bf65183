"""Purging, deleting, moving or copying `dest_dir` never yields a wrong result."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import hpcnb
from hpcnb.experiment import file_versions
from hpcnb.ledger import lease
from programs import (
    WAIT_FOR_GO_FILE,
    find_engine_processes,
    run_experiment,
    submit_and_wait,
    write_file,
)
from support import require_dependency, wait_until

pytestmark = pytest.mark.usefixtures("working_directory")
BLOCKED_RUNLIST = f"0 gate {WAIT_FOR_GO_FILE}\n1 a cat ?.txt > seen\nafter a gate"


def submit_until_running(runlist, run, **settings):
    hpcnb.submit(hpcnb.parse_runlist(runlist), **settings)
    wait_until(lambda: hpcnb.status("results")["state"][run] == "running")
    wait_until(Path(f"results/{run}/run.log").exists)


def purge_old_files():
    subprocess.run(["find", "results", "-type", "f", "-mtime", "+30", "-delete"], check=True)


def age_files(*paths):
    for path in paths:
        os.utime(path, (1e9, 1e9))


@pytest.mark.parametrize("settings", [{}, {"inputs": "1.txt"}])
def test_purge_by_mtime_does_not_change_the_result(settings):
    write_file("config/1.txt", "old ")
    write_file("config/2.txt", "new")
    age_files("config/1.txt")
    submit_until_running(BLOCKED_RUNLIST, "gate_0", **settings)
    purge_old_files()
    write_file("go", "")
    hpcnb.wait("results", timeout=30)
    purge_old_files()

    assert Path("results/a_1/seen").read_text() == "old new"
    assert Path("results/a_1/1.txt").read_text() == "old "


def test_input_that_is_too_large_to_hash_is_copied_once_with_a_recent_mtime(monkeypatch):
    monkeypatch.setattr(file_versions, "MAX_HASHED_BYTES", 2)
    write_file("config/data", "large")
    age_files("config/data")
    change_times = []
    for seed in (1, 2):
        assert run_experiment(f"{seed} a cat data", inputs="data")["state"].item() == "done"
        purge_old_files()
        change_times.append(os.stat(f"results/a_{seed}/data").st_ctime_ns)
    assert change_times[0] == change_times[1]


def test_reused_snapshot_gets_recent_mtimes_in_the_original_order():
    for name, mtime in (("source", 1e9), ("binary", 1e9 + 0.001), ("header", 1e9 - 500)):
        write_file(f"config/{name}", name)
        os.utime(f"config/{name}", (mtime, mtime))
    run_experiment("1 a true")
    age_files(*Path("results/.hpcnb/snapshots").rglob("*"))
    status = run_experiment("1 b [ binary -nt source ] && [ source -nt header ]")
    purge_old_files()

    assert status["state"].item() == "done"
    assert len(list(Path("results/.hpcnb/snapshots").glob("*/*"))) == 3


@pytest.mark.parametrize("settings", [{}, {"inputs": "1.txt"}])
def test_run_does_not_start_from_an_incomplete_snapshot(settings):
    write_file("config/1.txt", "first ")
    write_file("config/2.txt", "second")
    submit_until_running(BLOCKED_RUNLIST, "gate_0", **settings)
    for path in Path("results/.hpcnb").rglob("1.txt"):
        if not path.is_symlink():
            path.unlink()
    write_file("go", "")
    status = hpcnb.wait("results", timeout=30)

    # A shared input is checked when `gate` ends, too.
    assert status["state"].tolist() == (["failed", "blocked"] if settings else ["done", "failed"])
    assert "1.txt" in status.query("state == 'failed'")["reason"].item()
    assert hpcnb.wait(hpcnb.resubmit("results"), timeout=30)["state"]["a_1"] == "done"
    assert Path("results/a_1/seen").read_text() == "first second"


def test_ledger_opens_without_its_format_file_but_not_with_a_gap():
    run_experiment("1 a true")
    Path("results/.hpcnb/format").unlink()
    assert run_experiment("1 b true")["state"].item() == "done"
    assert hpcnb.status("results")["state"].tolist() == ["done", "done"]

    shutil.copytree("results", "purged")
    Path("purged/.hpcnb/entries/1").unlink()
    with pytest.raises(hpcnb.Error, match=r"incomplete.*purge"):
        hpcnb.status("purged")


@pytest.mark.parametrize(
    "command",
    [
        "false; find . -type f ! -name run.log -delete",
        "(false; true); rm -rf .[!.]*; true",
        "if [ $HPCNB_SEGMENT = 1 ]; then false; exit 85; fi; rm -rf .[!.]*",
    ],
)
def test_failure_is_detected_when_a_run_deletes_its_files(command):
    status = submit_and_wait(hpcnb.sweep("a", command, 1)).iloc[0]
    assert (status["state"], status["reason"]) == ("failed", "`false` exited with status 1")


def test_later_segment_does_not_continue_in_another_attempts_directory():
    command = (
        "echo $HPCNB_ATTEMPT >> attempts; [ $HPCNB_SEGMENT != 1 ] || exit 85; test -e ../../go"
    )
    submit_and_wait(hpcnb.sweep("a", command, 1))
    hpcnb.wait(hpcnb.resubmit("results", fresh=True))
    os.rename("results/a_1", "second_attempt")
    os.rename("results/.backups/a_1_bak", "results/a_1")
    write_file("go", "")

    assert hpcnb.wait(hpcnb.resubmit("results"))["state"].item() == "done"
    assert Path("results/a_1/attempts").read_text().split() == ["3", "3"]


def test_engine_of_a_deleted_experiment_leaves_its_successor_alone():
    submit_until_running("1..4 a false; sleep 60", "a_1", slots=1)
    [old_engine] = find_engine_processes(Path("results").resolve())
    old_engine.suspend()
    shutil.rmtree("results")
    submit_until_running(f"1..4 a echo new; {WAIT_FOR_GO_FILE}", "a_1", slots=1)
    old_engine.resume()
    wait_until(lambda: not old_engine.is_running() or old_engine.status() == "zombie", 20)
    write_file("go", "")
    status = hpcnb.wait("results", timeout=30)

    assert status[["state", "attempt"]].to_numpy().tolist() == [["done", 1]] * 4
    assert sorted(os.listdir("results/a_1")) == ["command.sh", "run.log"]
    assert Path("results/a_1/run.log").read_text() == "new\n"


def test_moved_experiment_gives_true_reasons_and_continues():
    submit_until_running(f"1..2 a {WAIT_FOR_GO_FILE}", "a_1", slots=1)
    os.rename("results", "moved")
    wait_until(lambda: not find_engine_processes(Path("results").resolve()))
    status = hpcnb.status("moved")

    assert status["state"].tolist() == ["cancelled", "waiting"]
    assert "dest_dir was moved" in status["reason"]["a_1"] and not Path("results").exists()
    write_file("go", "")
    hpcnb.resubmit("moved")
    assert set(hpcnb.wait("moved", timeout=30)["state"]) == {"done"}


def test_suspension_does_not_count_against_the_walltime():
    submit_until_running(f"1 a {WAIT_FOR_GO_FILE}", "a_1", walltime="6s")
    [engine] = find_engine_processes(Path("results").resolve())
    processes = [engine, *engine.children()]
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    time.sleep(7)
    for process in processes:
        process.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    write_file("go", "")
    status = hpcnb.wait("results", timeout=30).iloc[0]

    assert status["state"] == "done" and status["seconds"] < 6


def test_waiting_for_a_lock_names_its_holder(monkeypatch, caplog):
    monkeypatch.setattr(lease, "_SILENT_WAIT_SECONDS", 0.05)
    with lease.acquire_lease("lock", 0), lease.acquire_lease("lock", 0.3) as is_acquired:
        assert not is_acquired
    assert caplog.text.count(f"process {os.getpid()} on {os.uname().nodename} holds") == 1


@pytest.fixture
def small_disk(working_directory):
    disk = working_directory / "disk"
    disk.mkdir()
    result = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "small", disk])
    require_dependency(result.returncode == 0, "permission to mount a small tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_run_that_only_prints_the_error_of_a_full_disk_is_not_done(small_disk):
    program = "open('out', 'w').write('x' * 5000)"
    command = f'cp /dev/zero big 2>/dev/null || true; python -c "{program}"; sleep 0.3; rm big'
    runs = hpcnb.parse_runlist(f"1 a {command}\n1 b echo No space left on device")
    status = submit_and_wait(runs, dest_dir=small_disk / "results", slots=1)

    assert status["state"].tolist() == ["failed", "done"]
    assert status["reason"]["a_1"] == "it could not write a file: No space left on device"


def test_cancel_stops_a_run_that_has_filled_the_disk(small_disk):
    dest_dir = small_disk / "results"
    command = (
        "sleep 1; cp /dev/zero big || true; "
        "until [ -e $HPCNB_STOP_FILE ]; do sleep 0.1; done; touch ../../../stopped; exit 85"
    )
    hpcnb.submit(hpcnb.sweep("a", command, 1), dest_dir=dest_dir)
    wait_until(lambda: not shutil.disk_usage(small_disk).free)

    assert "cannot write to" in hpcnb.advance(dest_dir)["reason"].item()
    with pytest.raises(hpcnb.Error, match="the jobs were cancelled, but that cannot be recorded"):
        hpcnb.cancel(dest_dir)
    wait_until(Path("stopped").exists)
    (dest_dir / "a_1/big").unlink()
    assert hpcnb.wait(dest_dir, 60)["state"].item() == "cancelled"


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_unwritable_directory_gives_an_error_with_its_path(small_disk, fault):
    dest_dir = str(small_disk / "results")
    runs = hpcnb.sweep("a", "false", 1, dest_dir=dest_dir)
    submit_and_wait(runs)
    if fault == "full":
        subprocess.run(["cp", "/dev/zero", small_disk / "filler"], stderr=subprocess.DEVNULL)
    else:
        subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)

    assert hpcnb.status(runs)["state"].item() == "failed"
    operations = hpcnb.resubmit, hpcnb.accept, hpcnb.force_rerun, hpcnb.remove_runs, hpcnb.cleanup
    for operation in (*operations, lambda _: hpcnb.submit(runs.assign(seed=2))):
        with pytest.raises(hpcnb.Error, match=dest_dir):
            operation(dest_dir)
    with pytest.raises(hpcnb.Error, match=str(small_disk)):
        hpcnb.submit(runs, dest_dir=small_disk / "other")


@pytest.mark.parametrize(
    "path", ["results", "results/.hpcnb", "results/.hpcnb/entries", "results/a_1"]
)
def test_unreadable_directory_gives_an_error_with_its_path(path):
    run_experiment("1 a echo x > out.csv")
    # Without these capabilities, modes apply to root too.
    prefix = (
        ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if not os.geteuid() else []
    )
    os.chmod(path, 0)
    try:
        command = [*prefix, sys.executable, "-m", "hpcnb", "collect", "out.csv", "results"]
        process = subprocess.run(command, capture_output=True, text=True)
    finally:
        os.chmod(path, 0o755)

    assert (
        process.stderr
        == f"hpcnb: cannot read or write {os.path.abspath(path)}: Permission denied\n"
    )
