"""`update_runs`, `force_rerun`, `remove_runs`, `rename_runs` and `get_provenance`."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

import hpcnb
from programs import (
    WAIT_FOR_GO_FILE,
    get_states,
    read_reasons,
    read_run_log,
    read_states,
    submit_and_wait,
    update_and_wait,
    write_file,
)
from support import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")
LIST_PARENTS = 'while read -r parent; do cat "$parent/run.log"; done < "$HPCNB_PARENTS_FILE"'


def build_experiment(samples="ab", seeds=(1,), summary_command=LIST_PARENTS):
    fit_command = "echo $HPCNB_RUN >> ../../executed; bash fit.sh $sample"
    fits = hpcnb.sweep(
        "fit_$sample", fit_command, seeds, sample=list(samples), source_files="fit.sh"
    )
    summary_command = f"echo $HPCNB_RUN >> ../../executed; {summary_command}"
    summary = hpcnb.sweep("all", summary_command, 0, after="fit_*", source_files="all.txt")
    return pd.concat([fits, summary])


@pytest.fixture(autouse=True)
def config_files(working_directory):
    write_file("config/fit.sh", "echo $1$seed")
    write_file("config/all.txt", "")


def pop_executed_runs():
    path = Path("executed")
    runs = sorted(path.read_text().split()) if path.exists() else []
    path.unlink(missing_ok=True)
    return runs


def list_tree(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).rglob("*")}


def test_dry_run_gives_each_action_reason_and_cost_and_changes_nothing(capsys):
    write_file("config/fit.sh", "sleep 0.2")
    status = update_and_wait(build_experiment("abc"), ppn=2)
    write_file("config/fit.sh", "true")
    runs = pd.concat([build_experiment("ab", [1, 2]), hpcnb.sweep("other", "true", 1)])
    hpcnb.wait("results")
    tree = list_tree("results")
    plan = hpcnb.update_runs(runs, dry_run=True)
    assert list_tree("results") == tree
    assert plan[["action", "reason"]].T.to_dict("list") == {
        "fit_a_1": ["rerun", "fit.sh changed"],
        "fit_a_2": ["submit", "new"],
        "fit_b_1": ["rerun", "fit.sh changed"],
        "fit_b_2": ["submit", "new"],
        "all_0": ["rerun", "new parent fit_a_2"],
        "other_1": ["submit", "new"],
        "fit_c_1": ["extra", "it is in dest_dir, but not in the frame"],
    }
    expected_hours = status["seconds"]["fit_a_1"] * 2 / 3600
    assert list(plan["core_hours"][:2]) == pytest.approx([expected_hours] * 2)
    assert pd.isna(plan["core_hours"]["other_1"]) and "lacks: fit_c_1" in capsys.readouterr().out


def test_undone_edit_restores_the_backups_without_computing():
    runs = build_experiment()
    update_and_wait(runs)
    write_file("config/fit.sh", "echo wrong")
    assert read_reasons(runs)["all_0"].startswith("its parent fit_")
    update_and_wait(runs)
    pop_executed_runs()
    for script, attempt, log in (("echo $1$seed", 1, "a1\nb1\n"), ("echo wrong", 2, "wrong\n" * 2)):
        write_file("config/fit.sh", script)
        assert set(hpcnb.update_runs(runs, dry_run=True)["action"]) == {"restore"}
        status = hpcnb.update_runs(runs)
        assert set(status["state"]) == {"done"} and set(status["attempt"]) == {attempt}
        assert read_run_log("all_0") == log and pop_executed_runs() == []
    write_file("config/fit.sh", "echo third")
    assert set(update_and_wait(runs)["attempt"]) == {3}
    logs = [hpcnb.logs(runs, attempt=number)["log"]["fit_a_1"] for number in (1, 2, 3)]
    assert logs == ["a1", "wrong", "third"]


@pytest.mark.parametrize("damage", ["failed", "deleted", "replaced"])
def test_backup_that_is_not_a_finished_result_is_not_restored(damage):
    runs = hpcnb.sweep("a", "cat fit.sh; test ! -e ../../broken", 1)
    if damage == "failed":
        Path("broken").touch()
    update_and_wait(runs)
    Path("broken").unlink(missing_ok=True)
    write_file("config/fit.sh", "edited")
    update_and_wait(runs)
    if damage != "failed":
        shutil.rmtree("results/.backups/a_1_bak")
    if damage == "replaced":
        shutil.copytree("results/a_1", "results/.backups/a_1_bak")
    write_file("config/fit.sh", "echo $1$seed")
    assert list(update_and_wait(runs)["attempt"]) == [3] and read_run_log("a_1") == "echo $1$seed"


def test_child_is_not_restored_once_its_parent_has_run_again():
    runs = build_experiment()
    update_and_wait(runs)
    write_file("config/all.txt", "edited")
    hpcnb.wait(hpcnb.force_rerun(runs.loc[["fit_a_1"]]))
    assert read_states(runs)["all_0"] == "stale"
    update_and_wait(runs)
    write_file("config/all.txt", "")
    assert hpcnb.update_runs(runs, dry_run=True)["action"]["all_0"] == "rerun"


def test_unchanged_failure_is_left_and_changed_failure_runs_again():
    write_file("config/fit.sh", "test $1 = a")
    runs = build_experiment()
    update_and_wait(runs)
    pop_executed_runs()
    assert list(update_and_wait(runs)["state"]) == ["done", "failed", "blocked"]
    assert pop_executed_runs() == []
    write_file("config/fit.sh", "true")
    assert set(update_and_wait(runs)["state"]) == {"done"}


def test_changed_active_run_is_stopped_and_run_again():
    write_file("config/fit.sh", "sleep 300")
    runs = build_experiment("a")
    hpcnb.update_runs(runs)
    wait_until(lambda: read_states(runs)["fit_a_1"] == "running")
    write_file("config/fit.sh", "echo quick")
    assert set(update_and_wait(runs)["state"]) == {"done"} and read_run_log("all_0") == "quick\n"


def test_earlier_keywords_stay_in_force_for_old_and_new_rows():
    write_file("other/k", "kept")
    hpcnb.submit(hpcnb.sweep("a", "cat k", 1, rate=[1]), config_dir="other", walltime=3)
    runs = pd.concat(
        [hpcnb.sweep("a", "cat k", [1, 2], rate=[1, 2]), hpcnb.sweep("b", "cat ./k", 1)]
    )
    status = hpcnb.logs(update_and_wait(runs))
    assert set(status["log"]) == {"kept"} and list(status["walltime"].fillna(0)) == [3, 3, 3, 3, 0]


def test_parents_are_listed_in_the_order_of_the_frame():
    update_and_wait(build_experiment("ca"))
    assert read_run_log("all_0").split() == ["c1", "a1"]
    update_and_wait(build_experiment("bca", [2, 1]))
    assert read_run_log("all_0").split() == ["b2", "b1", "c2", "c1", "a2", "a1"]
    hpcnb.wait(hpcnb.force_rerun(hpcnb.status("results").loc[["all_0"]]))
    assert read_run_log("all_0").split() == ["b2", "b1", "c2", "c1", "a2", "a1"]
    assert set(submit_and_wait(hpcnb.sweep("root", LIST_PARENTS, 0))["state"]) == {"done"}


def test_subset_of_rows_is_not_stale_but_a_new_parent_is_a_change():
    runs = build_experiment("ab")
    update_and_wait(runs)
    assert set(read_states(runs.loc[["fit_a_1", "all_0"]]).values()) == {"done"}
    expected_reason = "it ran without its new parent fit_c_1"
    assert read_reasons(build_experiment("abc"))["all_0"] == expected_reason
    submit_and_wait(build_experiment("c").loc[["fit_c_1"]])
    assert read_reasons(build_experiment("abc")) == {"all_0": expected_reason}
    assert read_reasons(runs) == {}
    hpcnb.wait(hpcnb.resubmit(build_experiment("abc")))
    assert read_run_log("all_0").split() == ["a1", "b1", "c1"]
    write_file("config/fit.sh", "true")
    assert read_states(runs.loc[["all_0"]]) == {"all_0": "stale"}


@pytest.mark.parametrize("summary_command", [LIST_PARENTS, "cat ../fit_*/run.log"])
def test_dropped_sample_leaves_the_summary_and_can_return(summary_command):
    all_runs, kept_runs = (build_experiment(text, [1], summary_command) for text in ("abc", "ac"))
    update_and_wait(all_runs)
    assert hpcnb.update_runs(kept_runs).attrs["extra_runs"] == ("fit_b_1",)
    hpcnb.wait(kept_runs)
    pop_executed_runs()
    assert set(submit_and_wait(kept_runs)["state"]) == {"done"}
    assert "fit_b_1" not in hpcnb.remove_runs(all_runs.loc[["fit_b_1"]]).index
    assert set(update_and_wait(kept_runs)["state"]) == {"done"}
    assert read_run_log("all_0").split() == ["a1", "c1"]
    assert pop_executed_runs() == ([] if summary_command == LIST_PARENTS else ["all_0"])
    assert read_states(all_runs)["fit_b_1"] == "new"
    assert "fit_b_1" not in hpcnb.restore_backups("results").index
    assert set(hpcnb.update_runs(all_runs)["state"]) == {"done"} and pop_executed_runs() == []
    assert read_run_log("all_0").split() == ["a1", "b1", "c1"]


@pytest.mark.parametrize(
    ("name", "command", "expected_state"),
    [
        ("all", "cat ../fit_*/run.log", "stale"),
        ("all", "bash glob.sh", "stale"),
        ("all", "bash list.sh", "done"),
        ("new", "cat $HPCNB_DEST_DIR/fit_*/run.log", "stale"),
    ],
)
def test_removal_after_the_update_invalidates_a_summary_that_may_glob(
    name, command, expected_state
):
    """A run list expands `fit_*`, so the summary's terms no longer name the dropped sample."""
    write_file("config/glob.sh", "cat ../fit_*/run.log")
    write_file("config/list.sh", LIST_PARENTS)
    text = "vary sample {0}\n1 fit_$sample echo $sample\n0 {1} {2}\nafter {1} fit_*"
    update_and_wait(hpcnb.parse_runlist(text.format("a b", "all", command)))
    runs = hpcnb.parse_runlist(text.format("a", name, command))
    update_and_wait(runs)
    hpcnb.remove_runs(hpcnb.status("results").loc[["fit_b_1"]])
    assert read_states(runs)[f"{name}_0"] == expected_state
    update_and_wait(runs)
    assert read_run_log(f"{name}_0") == "a\n"


def test_backup_that_may_have_read_a_removed_run_is_not_restored():
    write_file("config/all.txt", "cat ../fit_*/run.log")
    all_runs, runs = (build_experiment(text, [1], "bash all.txt") for text in ("ab", "a"))
    update_and_wait(all_runs)
    update_and_wait(runs)
    write_file("config/all.txt", "true")
    update_and_wait(runs)
    hpcnb.remove_runs(all_runs.loc[["fit_b_1"]])
    write_file("config/all.txt", "cat ../fit_*/run.log")
    update_and_wait(runs)
    assert read_run_log("all_0") == "a1\n"


def test_removing_a_failed_or_running_parent_lets_its_child_start():
    write_file("config/fit.sh", "case $1 in a) echo a;; b) false;; c) sleep 300;; esac")
    runs = build_experiment("abc")
    hpcnb.submit(runs, slots=3)
    wait_until(lambda: list(read_states(runs).values()) == ["done", "failed", "running", "blocked"])
    hpcnb.remove_runs(runs.loc[["fit_b_1", "fit_c_1"]])
    assert get_states(hpcnb.wait("results")) == {"fit_a_1": "done", "all_0": "done"}
    assert read_run_log("all_0") == "a\n" and not list(Path("results").glob("fit_[bc]*"))


def test_child_whose_parents_are_all_removed_does_not_run():
    write_file("config/fit.sh", "false")
    runs = build_experiment("ab")
    submit_and_wait(runs)
    hpcnb.remove_runs(runs[:2])
    assert get_states(hpcnb.wait("results")) == {"all_0": "blocked"}
    with pytest.raises(hpcnb.Error, match=r"all_0 is after 'fit_\*', but no run has that name"):
        hpcnb.force_rerun("results")


def test_deleted_directory_is_lost_and_its_child_is_unchanged_until_resubmit():
    runs = build_experiment()
    update_and_wait(runs)
    pop_executed_runs()
    os.rename("results/fit_a_1", "elsewhere")
    expected_states = {"fit_a_1": "lost", "fit_b_1": "done", "all_0": "done"}
    assert read_states(runs) == read_states("results") == expected_states
    os.rename("elsewhere", "results/fit_a_1")
    assert set(read_states(runs).values()) == {"done"}
    shutil.rmtree("results/fit_a_1")
    assert get_states(update_and_wait(runs)) == expected_states
    assert set(hpcnb.wait(hpcnb.resubmit("results"))["state"]) == {"done"}
    assert pop_executed_runs() == ["all_0", "fit_a_1"]


def test_child_never_runs_without_the_directory_of_a_parent():
    runs = build_experiment(summary_command="cat ../fit_*/run.log")
    update_and_wait(runs)
    shutil.rmtree("results/fit_a_1")
    run = hpcnb.wait(hpcnb.force_rerun(runs.loc[["all_0"]])).iloc[0]
    assert run["state"] == "failed" and "parent fit_a_1 is missing" in run["reason"]
    write_file("config/all.txt", "edited")
    assert set(update_and_wait(runs)["state"]) == {"done"} and read_run_log("all_0") == "a1\nb1\n"


def test_kept_change_covers_only_that_change():
    runs = build_experiment()
    update_and_wait(runs)
    write_file("config/fit.sh", "echo $1$seed  # a comment")
    assert set(hpcnb.accept(runs)["state"]) == {"done"}
    assert set(hpcnb.update_runs(runs, dry_run=True)["action"]) == {"none"}
    assert hpcnb.get_provenance(runs)["decisions"]["fit_a_1"] == "kept, although fit.sh changed"
    write_file("config/fit.sh", "echo other")
    assert set(read_states(runs).values()) == {"stale"}


@pytest.mark.parametrize("resubmitted_runs", [["a_1"], ["a_1", "b_1"]])
def test_dependent_returns_only_if_all_its_causes_do(resubmitted_runs):
    runs = hpcnb.parse_runlist(
        f"1 a {WAIT_FOR_GO_FILE}\n1 b {WAIT_FOR_GO_FILE}\n1 both true\n1 next true\n1 own true\n"
        "after both a b\nafter next both\nafter own a"
    )
    hpcnb.submit(runs)
    hpcnb.cancel(runs.loc[["a_1", "b_1"]])
    hpcnb.cancel(runs.loc[["own_1"]])
    Path("go").touch()
    hpcnb.resubmit(runs.loc[resubmitted_runs])
    expected_state = "done" if len(resubmitted_runs) == 2 else "cancelled"
    assert list(hpcnb.wait(runs)["state"]) == ["done", *[expected_state] * 3, "cancelled"]


def test_rename_keeps_results_for_new_names_and_a_new_axis():
    old_runs = build_experiment("ab")
    update_and_wait(old_runs)
    pop_executed_runs()
    new_runs = old_runs.assign(name=["fit_b", "fit_x", "all"], depth=[3, 3, None])
    assert set(hpcnb.rename_runs(old_runs, new_runs)["state"]) == {"done"}
    assert set(update_and_wait(new_runs)["state"]) == {"done"} and pop_executed_runs() == []
    logs = hpcnb.logs("results")["log"].to_dict()
    assert logs == {"fit_b_1": "a1", "fit_x_1": "b1", "all_0": "a1\nb1"}
    assert hpcnb.get_provenance(new_runs)["decisions"]["fit_x_1"] == "renamed from fit_b_1"
    assert hpcnb.attempts("results", "fit_x_1")["path"].item().endswith("results/fit_x_1")
    write_file("config/fit.sh", "echo edited")
    update_and_wait(new_runs)
    write_file("config/fit.sh", "echo $1$seed")
    assert hpcnb.logs(hpcnb.update_runs(new_runs))["log"]["fit_x_1"] == "b1"


def test_invalid_rename_changes_nothing():
    runs = hpcnb.parse_runlist("1..2 a true\n1 bad false")
    submit_and_wait(runs)
    for old_runs, new_runs, message in (
        (runs[:2], hpcnb.sweep("b", "true", 1), "old_runs has 2 row"),
        (runs[2:], hpcnb.sweep("b", "true", 1), "bad_1 is failed"),
        (runs[:1], runs[1:2], "a_1 cannot become a_2, which exists"),
        (runs[:1], hpcnb.sweep("b", "true", 1, after="a_1"), "no run has that name"),
        (hpcnb.sweep("c", "true", 1), hpcnb.sweep("b", "true", 1), "has no run 'c_1'"),
    ):
        with pytest.raises(hpcnb.Error, match=message):
            hpcnb.rename_runs(old_runs, new_runs)
    assert sorted(os.listdir("results")) == [".hpcnb", "a_1", "a_2", "bad_1"]


def test_function_receives_the_rows_and_values_of_its_parents():
    def combine_values(parent_runs):
        return [(run, row["size"], row["value"].shape) for run, row in parent_runs.iterrows()]

    parents = hpcnb.sweep("p", lambda size: pd.DataFrame({"x": range(size)}), 1, size=[3, 2])
    status = submit_and_wait(pd.concat([parents, hpcnb.sweep("c", combine_values, 0, after="p_*")]))
    expected = [("p_size-3_1", 3, (3, 1)), ("p_size-2_1", 2, (2, 1))]
    assert hpcnb.collect(status[2:])["value"].item() == expected


def test_provenance_has_sources_commit_packages_and_host():
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "config"], ["commit", "-m", "Add the scripts"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    runs = build_experiment()
    status = update_and_wait(runs)
    write_file("config/all.txt", "edited")
    update_and_wait(runs)
    provenance = hpcnb.get_provenance(runs)
    digest = hashlib.sha256(b"echo $1$seed").hexdigest()[:32]
    assert provenance["sources"]["fit_a_1"] == {"fit.sh": digest}
    assert provenance["parents"]["all_0"] == ["fit_a_1", "fit_b_1"]
    assert set(provenance["git_commit"]) == {commit}
    assert list(provenance["git_dirty"]) == [False, False, True]
    assert provenance["packages"]["all_0"]["pandas"] == pd.__version__
    assert provenance["host"].equals(status["host"])


@pytest.mark.parametrize(
    ("setting", "incomplete_reason"),
    [({"expect_file": "out_$rate"}, "no out_2"), ({"expect_log": "^finished"}, "does not match")],
)
def test_completion_settings_apply_whenever_a_run_ends(setting, incomplete_reason):
    command = "if [ $rate = 1 ]; then touch out_1; echo finished; fi"
    status = submit_and_wait(hpcnb.sweep("a", command, 1, rate=[1, 2], retries=1, **setting))
    assert status[["state", "attempt"]].to_numpy().tolist() == [["done", 1], ["failed", 2]]
    assert incomplete_reason in status["reason"].iloc[1]


@pytest.mark.parametrize(
    ("test", "expected_state"),
    [
        ({"updates": 100}, "extinct"),
        ({"expect_log": "^finished"}, "failed"),
        ({"complete": lambda directory: (directory / "out").exists()}, "failed"),
    ],
)
def test_completion_test_of_resubmit_applies_to_the_attempts_that_it_starts(test, expected_state):
    runs = hpcnb.sweep("a", "echo UD: 40 Gen: 3 Fit: 1 Orgs: $((2 - HPCNB_ATTEMPT))", 1)
    submit_and_wait(runs)
    run = hpcnb.wait(hpcnb.resubmit(runs, **test)).iloc[0]
    assert (run["state"], run["attempt"]) == (expected_state, 2)
