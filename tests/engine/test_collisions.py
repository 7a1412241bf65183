"""Programs that use the names of hpcnb's files, or leave processes behind."""

import os
from pathlib import Path

import pandas as pd
import psutil
import pytest

import hpcnb
from programs import COLLISION_CASES, DETACHING_COMMANDS
from support import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")


def execute_commands(commands, **settings):
    runs = pd.DataFrame({"name": "a", "seed": range(len(commands)), "command": commands})
    return hpcnb.wait(hpcnb.submit(runs, slots=4, **settings), 60)


@pytest.mark.parametrize("scratch", [False, True])
def test_files_of_the_program_and_of_hpcnb_both_survive(scratch):
    status = execute_commands(list(COLLISION_CASES), scratch=scratch)
    for (command, expected_files), row in zip(
        COLLISION_CASES.items(), status.itertuples(), strict=True
    ):
        assert row.state == "done", (command, row.reason)
        assert {name: Path(row.path, name).read_text() for name in expected_files} == expected_files
        assert "# hpcnb claim" in "".join(map(Path.read_text, Path(row.path).glob("command*.sh")))


def test_logs_and_expect_log_read_both_files():
    status = execute_commands(["echo own >run.log; echo finished"], expect_log="finished")
    assert hpcnb.logs(status)[["state", "log"]].to_numpy().tolist() == [["done", "own\nfinished"]]


def test_own_log_survives_a_continuation():
    command = "echo $HPCNB_SEGMENT; [ -e run.hpcnb.log ] || { echo own >run.log; exit 85; }"
    assert execute_commands([command])["state"].item() == "done"
    assert Path("results/a_0/run.log").read_text() == "own\n"
    assert Path("results/a_0/run.hpcnb.log").read_text() == "1\n2\n"


@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        ("seq 400000; echo own >run.log", "run.log"),
        ("echo own >command.sh; exit 85", "command.sh"),
        ("until [ -d telemetry ]; do sleep 0.1; done; sleep 0.5; rm -r telemetry", "telemetry"),
    ],
)
def test_collision_that_loses_data_fails_the_run_by_name(command, file_name):
    status = execute_commands([command], telemetry=file_name == "telemetry")
    assert status["state"].item() == "failed"
    assert file_name in status["reason"].item()


def test_log_can_be_followed_during_the_run():
    command = "echo a; until [ -e go ]; do sleep 0.05; done; echo b >/dev/stderr"
    runs, log_path = hpcnb.submit(hpcnb.sweep("a", command, 1)), Path("results/a_1/run.log")
    wait_until(log_path.exists)
    with log_path.open() as log:
        assert wait_until(log.read) == "a\n"
        log_path.with_name("go").touch()
        hpcnb.wait(runs)
        assert log.read() == "b\n"


@pytest.mark.skipif(not os.path.exists("/proc"), reason="needs Linux")
def test_detached_processes_end_with_their_own_run():
    sibling = "setsid -f env -i sh -c 'sleep 1.5; echo kept >out' >&- 2>&-; sleep 2.5"
    status = execute_commands([sibling, *DETACHING_COMMANDS])
    assert set(status["state"]) == {"done"}
    assert Path("results/a_0/out").read_text() == "kept\n"
    assert not [p for p in psutil.process_iter(["cmdline"]) if "61.25" in (p.info["cmdline"] or ())]


def test_detached_process_cannot_overwrite_the_result():
    command = "setsid -f sh -c 'sleep 2; echo late > out'; sleep 0.5; echo mine > out"
    execute_commands([command, "sleep 3"])
    assert Path("results/a_0/out").read_text() == "mine\n"


def test_background_process_in_its_own_group_fails_the_run():
    status = execute_commands(["timeout 60 sleep 60 >/dev/null 2>&1 & sleep 0.1"])
    assert "left `timeout` running" in status["reason"].item()


def test_experiment_that_a_run_submits_outlives_the_run():
    code = "import hpcnb; hpcnb.submit(hpcnb.sweep('b', 'sleep 1', 1), dest_dir='../../inner')"
    assert execute_commands([f'python -c "{code}"'])["state"].item() == "done"
    wait_until(lambda: hpcnb.status("inner")["state"].item() == "done", 20)
