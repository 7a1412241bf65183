"""Ledgers of earlier releases remain usable. Never edit the directories under `stored`."""

import shutil
from pathlib import Path

import pytest

import hpcnb


def copy_sample(ledger_format, summary_condition):
    shutil.copytree(Path(__file__).with_name("stored") / ledger_format, ".", dirs_exist_ok=True)
    Path("experiment").rename("results")
    if summary_condition == "damaged":
        next(Path("results/.hpcnb").glob("summary.*")).write_bytes(b"")


@pytest.mark.parametrize("summary_condition", ["intact", "damaged"])
def test_format_2_ledger_can_be_read_and_extended(working_directory, summary_condition):
    copy_sample("2", summary_condition)
    runs = hpcnb.read_runlist("run_list")
    status = hpcnb.status(runs)
    assert status.index.equals(hpcnb.status("results").index.sort_values()[[2, 1, 0, 3]])
    assert set(status["state"]) == {"done"} and list(status["attempt"]) == [2, 2, 1, 2]
    provenance = hpcnb.get_provenance(runs)
    assert provenance["parents"]["total_0"] == ["sim_b_1", "sim_a_1"]
    assert list(provenance["decisions"]) == [
        "", "", "renamed from old_1; kept, although note.txt changed", "",
    ]  # fmt: skip
    assert hpcnb.logs(runs, attempt=1)["log"]["sim_a_1"] == "first a"

    Path("config/sim.sh").write_text("echo first $sample\n")
    plan = hpcnb.update_runs(runs, dry_run=True)
    assert list(plan["action"]) == ["restore", "restore", "none", "rerun"]
    assert hpcnb.logs(hpcnb.wait(hpcnb.update_runs(runs)))["log"]["total_0"] == "first b\nfirst a"


@pytest.mark.parametrize("summary_condition", ["intact", "damaged"])
def test_format_1_ledger_can_be_read_and_extended(working_directory, summary_condition):
    copy_sample("1", summary_condition)
    for run in ("long_1", "report_1"):  # the sample has only the directories with a table
        Path("results", run).mkdir()
    status = hpcnb.status("results")
    assert status[["state", "attempt", "segment"]][4:].to_numpy().tolist() == [
        ["done", 1, 2], ["failed", 2, 1], ["cancelled", 1, 1], ["blocked", 1, 1], ["done", 1, 1],
    ]  # fmt: skip
    assert status["mem_request"]["bad_1"] == 8 and set(status["walltime"]) == {2}
    table = hpcnb.collect(status[:4], "out.csv")
    assert table[["rate", "x"]].to_numpy().tolist() == [[0.1, 1], [0.1, 2], [2, 1], [2, 2]]
    assert list(hpcnb.attempts("results", "bad_1")["attempt"]) == [1, 2]

    runs = hpcnb.parse_runlist(Path("run_list").read_text() + "1 more cat input.txt")
    assert list(hpcnb.wait(hpcnb.submit(runs))["state"]) == [*status["state"], "done"]
