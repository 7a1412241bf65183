"""Large experiments, whose engines take their runs from work lists. Here a few runs are large."""

from pathlib import Path

import pytest

import hpcnb
from hpcnb.control import work_publication
from hpcnb.ledger import state
from programs import WAIT_FOR_GO_FILE, find_engine_processes, write_file
from support import wait_until

RECORD_COMMAND = "echo $HPCNB_RUN >> ../../executions"


@pytest.fixture(autouse=True)
def small_limits(working_directory, monkeypatch):
    """Engines and their steps get the same limits, through `sitecustomize`."""
    monkeypatch.setattr(state, "MAX_ENGINE_RUN_COUNT", 2)
    monkeypatch.setattr(work_publication, "MAX_LIST_LENGTH", 5)
    write_file(
        "site/sitecustomize.py",
        "from hpcnb.ledger import state, work_lists\n"
        "state.MAX_ENGINE_RUN_COUNT, work_lists.MAX_LIST_LENGTH = 2, 5",
    )
    monkeypatch.setenv("PYTHONPATH", str(working_directory / "site"))


def read_executions():
    return Path("executions").read_text().split()


def wait_for_running_run(run):
    wait_until(lambda: hpcnb.status("results")["state"][run] == "running")


@pytest.mark.parametrize("backend", ["local", "slurm"])
def test_each_run_executes_once_with_no_client(backend, request):
    if backend == "slurm":
        request.getfixturevalue("slurm")
    runs = hpcnb.parse_runlist(
        f"vary x 1 2\n1..20 a_$x {RECORD_COMMAND}; echo $x > out\n"
        f"1..3 long [ $HPCNB_SEGMENT = 3 ] || exit 85; {RECORD_COMMAND}\n"
        f'1 total cat $(sed "s|$|/out|" $HPCNB_PARENTS_FILE) > all; {RECORD_COMMAND}\n'
        "after total a_*"
    )
    hpcnb.submit(runs, backend, pack=2, slots=2)
    assert list(Path("results/.hpcnb/ready").iterdir())
    wait_until(lambda: set(hpcnb.status("results")["state"]) == {"done"}, 120, 0.5)

    assert sorted(read_executions()) == sorted(runs.index)
    assert Path("results/total_1/all").read_text().split() == ["1"] * 20 + ["2"] * 20
    assert set(hpcnb.status(runs)["state"]) == {"done"}


def test_cancelled_replaced_and_added_runs_reach_a_live_engine():
    command = f"{RECORD_COMMAND}; {WAIT_FOR_GO_FILE}"
    runs = hpcnb.sweep("a", command, range(12))
    hpcnb.submit(runs, slots=1)
    wait_for_running_run("a_0")
    hpcnb.cancel(runs.loc[["a_0", "a_2", "a_8"]])
    hpcnb.remove_runs(runs.loc[["a_9"]])
    hpcnb.update_runs(hpcnb.sweep("b", RECORD_COMMAND, 1))
    write_file("go", "")
    status = hpcnb.wait("results", 60)

    assert status.index[status["state"] != "done"].tolist() == ["a_0", "a_2", "a_8"]
    assert sorted(read_executions()) == sorted(set(status.index) - {"a_2", "a_8"})


def test_run_that_is_listed_again_is_not_repeated():
    hpcnb.submit(hpcnb.sweep("a", f"{RECORD_COMMAND}; {WAIT_FOR_GO_FILE}", range(5)), slots=1)
    wait_for_running_run("a_0")
    for path in Path("results/.hpcnb/ready").glob("[0-9]*"):
        path.copy(f"{path}0")
    write_file("go", "")
    wait_until(lambda: not find_engine_processes())

    assert sorted(read_executions()) == [f"a_{seed}" for seed in range(5)]


def test_killed_engine_is_replaced():
    hpcnb.submit(hpcnb.sweep("a", WAIT_FOR_GO_FILE, range(12)), slots=2)
    wait_for_running_run("a_1")
    find_engine_processes()[0].kill()
    write_file("go", "")

    wait_until(lambda: set(hpcnb.status("results")["state"]) == {"done"})


def test_max_failures_holds_the_runs_of_later_lists():
    hpcnb.submit(hpcnb.parse_runlist("1..30 a false\n1..9 b true"), max_failures=2, slots=1)
    counts = hpcnb.wait("results", 60)["state"].value_counts().to_dict()

    assert counts == {"held": 28, "done": 9, "failed": 2}
