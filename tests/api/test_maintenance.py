"""`cleanup` and `restore_backups`."""

import os
from pathlib import Path

import pytest

import hpcnb
from programs import WAIT_FOR_GO_FILE, get_states, read_run_log, run_cli, run_experiment

pytestmark = pytest.mark.usefixtures("working_directory")


def test_cleanup_keeps_waiting_runs_and_ignores_a_commented_dest_dir():
    Path("list").write_text(
        f"# set dest_dir other\nset dest_dir results\nset slots 1\n1..3 r {WAIT_FOR_GO_FILE}"
    )
    file_names = ["r_message.log-1", "qsub_files/a.qsub_done", "qsub_files/b.qsub", "notes.txt"]
    for path in (
        Path(directory, name) for directory in ("results", "other") for name in file_names
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    hpcnb.submit(hpcnb.read_runlist("list"))
    assert run_cli("cleanup", "-l", "list").returncode == 0
    assert [name for name in file_names if Path("results", name).exists()] == file_names[2:]
    assert all(Path("other", name).exists() for name in file_names)
    Path("go").touch()
    assert set(hpcnb.wait("results")["state"]) == {"done"}
    assert set(hpcnb.cleanup("results")["state"]) == {"done"}
    assert os.listdir("results/.hpcnb/jobs") == os.listdir("results/.hpcnb/claims") == []


def test_restore_backups_overwrites_nothing_and_marks_restored_runs_stale():
    for version in range(3):
        run_experiment(f"1..2 r echo {version}", on_change="rerun")
    Path("results/r_1").rename("discarded")
    assert get_states(hpcnb.restore_backups("results")) == {"r_1": "stale", "r_2": "done"}
    assert (read_run_log("r_1"), read_run_log(".backups/r_1_bak"), read_run_log("r_2")) == (
        "1\n",
        "0\n",
        "2\n",
    )
    assert set(hpcnb.accept("results")["state"]) == {"done"}
