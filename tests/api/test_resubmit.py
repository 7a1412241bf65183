"""Resubmitting the unsuccessful runs of an experiment."""

from pathlib import Path

import pytest

import hpcnb
from programs import (
    WAIT_FOR_GO_FILE,
    get_states,
    read_run_log,
    run_cli,
    run_experiment,
    write_config_file,
)

pytestmark = pytest.mark.usefixtures("working_directory")


def test_only_failed_runs_restart_in_a_new_directory_with_new_settings():
    runs = hpcnb.parse_runlist(
        f"set mem_request 1\n1 ok true\n1 bad ls; touch junk; [ -e ../../go ]\n"
        f"1 busy {WAIT_FOR_GO_FILE}"
    )
    hpcnb.submit(runs, walltime=2, slots=3)
    hpcnb.wait(runs.iloc[:2])
    hpcnb.resubmit(runs, mem_request=8)
    hpcnb.wait(runs.iloc[:2])
    Path("go").touch()
    hpcnb.resubmit(runs)  # the earlier keyword overrides the frame's column and the default
    status = hpcnb.wait(runs)
    assert set(status["state"]) == {"done"} and list(status["attempt"]) == [1, 3, 1]
    assert list(status["mem_request"]) == [1, 8, 1] and set(status["walltime"]) == {2}
    assert "junk" not in read_run_log("bad_1") and Path("results/.backups/bad_1_bak2/junk").exists()


def test_resubmit_resumes_from_a_checkpoint_unless_fresh():
    status = run_experiment("1..2 r [ -e saved ] || { touch saved; exit 85; }; [ -e ../../go ]")
    Path("go").touch()
    hpcnb.resubmit(status.iloc[:1])
    hpcnb.resubmit(status.iloc[1:], fresh=True)
    assert hpcnb.wait(status)[["attempt", "segment"]].to_numpy().tolist() == [[1, 3], [2, 2]]


@pytest.mark.parametrize(("on_change", "expected_log"), [("rerun", "new"), ("keep", "old")])
def test_changed_config_file_requires_on_change(on_change, expected_log):
    write_config_file("f", "old")
    status = run_experiment("1 r cat f; [ -e ../../go ]")
    write_config_file("f", "new")
    Path("go").touch()
    with pytest.raises(hpcnb.Error, match="f in config_dir changed"):
        hpcnb.resubmit(status)
    assert get_states(hpcnb.wait(hpcnb.resubmit(status, on_change=on_change))) == {"r_1": "done"}
    assert read_run_log("r_1") == expected_log


def test_missing_config_file_can_be_added_before_resubmit():
    write_config_file("other", "")
    status = run_experiment("1 r cat f")
    write_config_file("f", "x")
    assert get_states(hpcnb.wait(hpcnb.resubmit(status))) == {"r_1": "done"}


@pytest.mark.parametrize(
    "completion_test",
    [
        {"updates": 100},
        {"generations": 7.5},
        {"expect_file": "data/out_$seed.*"},
        {"expect_log": r"^UD: 1\d\d "},
        {"complete": lambda directory: (directory / "data").exists()},
    ],
)
def test_completion_test_detects_a_premature_exit_0(completion_test):
    complete_command = "echo UD: 100 Gen: 8 Fit: 1 Orgs: 5; mkdir data; touch data/out_$seed.csv"
    premature_command = "echo UD: 40 Gen: 3 Fit: 1 Orgs: 5"
    runs = run_experiment(
        f"1..2 r if [ $seed$HPCNB_ATTEMPT = 21 ]; then {premature_command}; "
        f"else {complete_command}; fi\n"
        "0 z true\nafter z r"
    )
    initial_status = hpcnb.status(runs)
    assert hpcnb.resubmit(runs, dry_run=True, **completion_test).equals(initial_status)
    status = hpcnb.wait(hpcnb.resubmit(runs, **completion_test))
    assert set(status["state"]) == {"done"} and list(status["attempt"]) == [1, 2, 2]


def test_extinct_run_is_detected_and_not_resubmitted():
    runs = run_experiment("1 r echo UD: 40 Gen: 3 Fit: 0 Orgs: 0")
    for _ in range(2):
        status = hpcnb.resubmit(runs, updates=100).iloc[0]
        assert (status["state"], status["attempt"]) == ("extinct", 1)


def test_generated_resubmit_list_restarts_each_failed_run_once():
    run_experiment("vary x 0.10 2\n1..3 r_$x echo $x; [ $seed = 2 -o -e ../../go ]")
    assert run_cli("resubmit").returncode == 0
    assert list(hpcnb.read_runlist("run_list_resubmit")["seed"]) == [1, 3, 1, 3]
    for _ in range(2):
        assert run_cli("submit", "run_list_resubmit", "--wait").returncode == 1
    assert list(hpcnb.status("results")["attempt"]) == [2, 1, 2] * 2
    Path("go").touch()
    assert run_cli("resubmit", "--submit", "--set", "mem_request=8").returncode == 0
    assert set(hpcnb.wait("results")["state"]) == {"done"} and read_run_log("r_0.10_3") == "0.10\n"


def test_directory_without_a_ledger_requires_a_completion_test():
    Path("results/r_1").mkdir(parents=True)
    with pytest.raises(hpcnb.Error, match="completion test"):
        hpcnb.resubmit(hpcnb.sweep("r", "true", 1))
