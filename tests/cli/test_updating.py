"""The commands that keep results up to date."""

import json
from pathlib import Path

import pytest

from programs import read_run_log, read_states, run_cli, write_file

pytestmark = pytest.mark.usefixtures("working_directory")


def write_run_list(samples, name="fit", command="cat k"):
    Path("run_list").write_text(
        f"vary sample {samples}\n1 {name}_$sample {command}\n0 all ls -d ../{name}_*\n"
        f"after all {name}_*\n"
    )


def run_successfully(*arguments):
    result = run_cli(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_project_is_kept_up_to_date_from_the_command_line():
    write_file("config/k", "1")
    write_run_list("a b")
    assert "Submitted 3 new runs" in run_successfully("update-runs", "--wait")
    write_file("config/k", "2")
    assert "fit_a_1  rerun" in run_successfully("update-runs", "--dry-run")
    plan = json.loads(run_successfully("update-runs", "--dry-run", "--json"))
    assert {row["reason"] for row in plan} == {"k changed"}
    run_successfully("update-runs", "--wait")

    write_run_list("a")
    assert "select runs" in run_cli("remove-runs").stderr
    assert "Removed 1 run" in run_successfully("remove-runs", "--name", "fit_b")
    write_run_list("a", "model")
    assert "fit_a_1 -> model_a_1" in run_successfully("rename-runs", "fit_*", "model_*")
    run_successfully("update-runs", "--wait")
    assert read_run_log("all_0") == "../model_a_1\n"
    assert "renamed from fit_a_1  k@d4735e3a265e" in run_successfully("get-provenance")
    rows = json.loads(run_successfully("get-provenance", "results", "--name", "all", "--json"))
    assert rows[0]["parents"] == ["model_a_1"] and "pandas" in rows[0]["packages"]

    write_run_list("a", "model", "echo forced")
    run_successfully("force-rerun", "--name", "model_a", "--wait")
    assert read_run_log("model_a_1") == "forced\n" and read_states("results")["all_0"] == "stale"


def test_rename_pairs_runs_by_their_parameters_and_not_by_their_order():
    for samples in ("a c", "a b c"):
        write_run_list(samples, command="echo $sample")
        run_successfully("update-runs", "--wait")
    write_run_list("x y z", "model", "echo $sample")
    assert "cannot be paired" in run_cli("rename-runs", "fit_*", "model_*").stderr
    write_run_list("a b c", "model", "echo $sample")
    run_successfully("rename-runs", "fit_*", "model_*", "all", "all")
    assert [read_run_log(f"model_{sample}_1") for sample in "abc"] == ["a\n", "b\n", "c\n"]
    assert "Nothing has changed" in run_successfully("update-runs")


def test_resubmit_applies_the_edits_of_the_run_list_and_its_completion_test():
    write_run_list("a b", command="echo old")
    run_successfully("submit", "--wait")
    write_run_list("a b", command="echo new")
    assert "the command was" in run_cli("resubmit", "--submit").stderr
    run_successfully("resubmit", "--submit", "--on-change", "rerun")
    run_successfully("wait")
    assert read_run_log("fit_a_1") == "new\n"
    run_successfully("resubmit", "--submit", "--expect-file", "out")
    assert run_cli("wait").returncode == 1 and read_states("results")["fit_a_1"] == "failed"
