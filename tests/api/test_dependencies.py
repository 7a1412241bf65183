"""Dependencies between runs, declared at submission or added later."""

from pathlib import Path

import pandas as pd
import pytest

import hpcnb
from programs import WAIT_FOR_GO_FILE, get_states, read_run_log, run_experiment, write_config_file
from support import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")


def build_chain_runlist(root_command):
    """Return the chain a, b, c, where `a` runs `root_command`, and an independent run."""
    return f"1 a {root_command}\n1 b true\n1 c true\n1 free true\nafter b a\nafter c b"


def test_child_waits_for_all_matching_runs_or_only_its_own_seed():
    runs = hpcnb.parse_runlist(
        f"1 sim true\n2 sim {WAIT_FOR_GO_FILE}\n1..2 plot true\n"
        "0 all true\nafter plot sim[seed]\nafter all s*"
    )
    hpcnb.submit(runs, slots=4)
    hpcnb.wait(runs.loc[["plot_1"]])
    status = hpcnb.status(runs)
    assert list(status["state"][2:]) == ["done", "waiting", "waiting"]
    assert status["reason"]["all_0"] == "after sim_2"
    Path("go").touch()
    assert set(hpcnb.wait(runs)["state"]) == {"done"}


def test_failure_blocks_all_descendants_until_the_parent_succeeds():
    status = run_experiment(build_chain_runlist("test -e ../../go"))
    assert list(status["state"]) == ["failed", "blocked", "blocked", "done"]
    assert status["reason"]["c_1"] == "depends on a_1 (failed)"
    Path("go").touch()
    hpcnb.resubmit(status.iloc[:1])
    assert set(hpcnb.wait(status)["state"]) == {"done"}


def test_accept_marks_a_failed_run_done_but_not_an_unstarted_one():
    status = run_experiment(build_chain_runlist("true; false") + "\n1 d false\nafter d a")
    accepted_status = hpcnb.accept(status)
    assert "accepted, although failed" in accepted_status["reason"]["a_1"]
    assert list(hpcnb.wait(status)["state"]) == ["done"] * 4 + ["failed"]


def test_cancel_propagates_to_all_descendants():
    runs = hpcnb.submit(hpcnb.parse_runlist(build_chain_runlist(WAIT_FOR_GO_FILE)), slots=2)
    hpcnb.cancel(runs.iloc[:1])
    status = hpcnb.wait(runs)
    assert list(status["state"]) == ["cancelled"] * 3 + ["done"]
    assert status["reason"]["c_1"] == "depends on a_1 (cancelled)"


def test_rerunning_a_parent_makes_its_descendants_stale_until_resubmitted():
    run_experiment(build_chain_runlist("true"))
    status = run_experiment(build_chain_runlist("echo new"), on_change="rerun")
    assert list(status["state"]) == ["done", "stale", "stale", "done"]
    status = hpcnb.wait(hpcnb.resubmit(status))
    assert set(status["state"]) == {"done"} and list(status["attempt"]) == [2, 2, 2, 1]
    assert status["started"]["c_1"] > status["ended"]["b_1"]


def test_added_seeds_delay_a_waiting_child_and_make_a_finished_child_stale():
    runlist = (
        f"1..N r {WAIT_FOR_GO_FILE}; sleep 0.$seed; touch end\n"
        "0 sum ls ../*/end | wc -l\nafter sum r"
    )
    for last_seed in "12":
        hpcnb.submit(hpcnb.parse_runlist(runlist.replace("N", last_seed)), slots=3)
    Path("go").touch()
    assert set(hpcnb.wait("results")["state"]) == {"done"} and read_run_log("sum_0") == "2\n"
    assert run_experiment(runlist.replace("N", "3"))["state"]["sum_0"] == "stale"
    hpcnb.wait(hpcnb.resubmit("results"))
    assert read_run_log("sum_0") == "3\n"


SELF_EXTENDING_PROGRAM = """
import os, sys, hpcnb
step = int(sys.argv[1])
if step < 4:
    child = hpcnb.sweep("step", "python grow.py $seed", step + 1).assign(after=f"step_{step}")
    hpcnb.submit(child)
    hpcnb.add_dependency(os.environ["HPCNB_DEST_DIR"], f"step_{step + 1}", "last")
"""


def test_runs_submitted_by_a_run_inherit_its_settings_and_files():
    write_config_file("grow.py", SELF_EXTENDING_PROGRAM)
    initial_runs = hpcnb.parse_runlist(
        "1 step python grow.py $seed\n0 last ls -d ../step_*\nafter last step"
    )
    hpcnb.submit(initial_runs, walltime=3, dest_dir="out")
    status = hpcnb.wait("out")
    assert set(status["state"]) == {"done"} and set(status["walltime"]) == {3}
    assert len(read_run_log("last_0", "out").split()) == 4


def test_add_dependency_rejects_invalid_edges_and_is_idempotent():
    runs = pd.concat([hpcnb.sweep("a", WAIT_FOR_GO_FILE, 1), hpcnb.sweep("b", "true", [1, 2])])
    hpcnb.submit(runs, slots=1)
    wait_until(Path("results/a_1").exists)
    assert get_states(hpcnb.add_dependency("results", "b_2", "b_1")) == {"b_1": "waiting"}
    for parent, child, expected_message in [
        ("b_1", "b_2", "cycle"),
        ("nobody", "b_2", "no run has that name"),
        ("b_2", "nobody", "no run .* is named"),
        ("b_2", "a_1", "already started"),
    ]:
        with pytest.raises(hpcnb.Error, match=expected_message):
            hpcnb.add_dependency("results", parent, child)
    Path("go").touch()
    status = hpcnb.wait(runs)
    assert status["started"]["b_1"] > status["ended"]["b_2"]
    assert get_states(hpcnb.add_dependency("results", "b_2", "b_1")) == {"b_1": "done"}
