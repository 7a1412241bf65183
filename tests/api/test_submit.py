"""`submit` is idempotent, and never overwrites results."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import hpcnb
from programs import WAIT_FOR_GO_FILE, get_states, read_run_log, run_experiment, write_config_file
from support import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")

COUNTING_RUNLIST = "vary k 1 2\n1..2 r_$k cat f; echo $HPCNB_RUN >> ../../ran"


def read_executed_runs():
    return sorted(Path("ran").read_text().split())


def read_directory_tree(directory="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


def test_submitting_the_same_frame_runs_nothing_even_after_a_csv_round_trip():
    write_config_file("f", "x")
    runs = hpcnb.parse_runlist(COUNTING_RUNLIST + "\n0 z true\nafter z r_*")
    original_runs = runs.copy()
    hpcnb.wait(hpcnb.submit(runs))
    runs.to_csv("runs.csv")
    write_config_file("added", "does not count")
    for equivalent_runs in (
        runs,
        pd.read_csv("runs.csv"),
        pd.read_csv("runs.csv", index_col=0),
        hpcnb.status("results"),
    ):
        assert set(hpcnb.submit(equivalent_runs, walltime=9)["state"]) == {"done"}
    assert len(read_executed_runs()) == 4
    pd.testing.assert_frame_equal(runs, original_runs)


def test_concurrent_submitters_run_nothing_twice():
    code = (
        "import hpcnb, sys; runs = hpcnb.sweep('r', 'echo $seed >> ../../ran', range(40));"
        "hpcnb.submit; print(flush=True); sys.stdin.read(); hpcnb.submit(runs)"
    )
    submitters = [
        subprocess.Popen(
            [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        for _ in range(4)
    ]
    for submitter in submitters:
        submitter.stdout.readline()
    for submitter in submitters:
        submitter.stdin.close()
    assert [submitter.wait() for submitter in submitters] == [0] * 4
    assert set(hpcnb.wait("results")["state"]) == {"done"}
    assert sorted(map(int, read_executed_runs())) == list(range(40))


def apply_change(change, runs):
    if change == "command":
        return runs.assign(command=runs["command"] + "; true")
    if change == "k was 1, and is 10":
        return runs.assign(k=runs["k"] * 10)
    if change == "f in config_dir changed":
        Path("config/f").write_text("y")
    else:
        Path("config/f").rename("config/g")
    return runs


@pytest.mark.parametrize(
    "change_description",
    ["command", "k was 1, and is 10", "f in config_dir changed", "f in config_dir is gone"],
)
def test_change_is_rejected_by_name_and_can_be_kept_or_rerun(change_description):
    write_config_file("f", "x")
    runs = hpcnb.parse_runlist(COUNTING_RUNLIST)
    hpcnb.wait(hpcnb.submit(runs))
    changed_runs, initial_tree = apply_change(change_description, runs), read_directory_tree()
    with pytest.raises(hpcnb.Error, match=f"(?s)r_1_1.*{change_description}.*rerun.*keep"):
        hpcnb.submit(pd.concat([changed_runs, hpcnb.sweep("extra", "true", 1)]))
    assert read_directory_tree() == initial_tree
    assert set(hpcnb.status(changed_runs)["state"]) == {"stale"}
    kept_status = hpcnb.submit(changed_runs, on_change="keep")
    assert set(kept_status["state"]) == {"done"} and list(kept_status["k"]) == [1, 1, 2, 2]
    assert set(hpcnb.submit(changed_runs)["state"]) == {"done"} and len(read_executed_runs()) == 4
    rerun_status = hpcnb.wait(hpcnb.submit(changed_runs, on_change="rerun"))
    assert set(rerun_status["attempt"]) == {2} and list(rerun_status["k"]) == list(
        changed_runs["k"]
    )
    assert read_run_log(".backups/r_1_1_bak") == "x" and len(read_executed_runs()) == 8


def test_rerun_terminates_the_running_attempt_first():
    hpcnb.submit(hpcnb.sweep("r", "echo $$ > ../../old; sleep 60", 1))
    wait_until(Path("old").exists)
    changed_runs = hpcnb.sweep("r", "! kill -0 $(cat ../../old) 2>/dev/null", 1)
    assert get_states(hpcnb.wait(hpcnb.submit(changed_runs, on_change="rerun"))) == {"r_1": "done"}


def test_conflicting_directory_is_backed_up_and_other_directories_are_unchanged():
    for name in ("r_1", "r_1_bak", "r_1_bak2", "r_2"):
        Path("results", name).mkdir(parents=True)
        Path("results", name, "data").write_text(name)
    run_experiment("1 r true")
    data_by_directory = {
        path.parent.name: path.read_text() for path in Path("results").rglob("data")
    }
    assert data_by_directory == {
        "r_1_bak": "r_1_bak",
        "r_1_bak2": "r_1_bak2",
        "r_1_bak3": "r_1",
        "r_2": "r_2",
    }


def test_dry_run_prints_the_scripts_and_changes_nothing(capsys):
    Path("results/r_1").mkdir(parents=True)
    initial_tree = read_directory_tree()
    runs = hpcnb.sweep("r", "./go --seed $seed", range(1, 1003), walltime=0.5, mem_request=0.5)
    status = hpcnb.submit(runs, "slurm", dry_run=True, scheduler_bin="/nowhere", queue="q")
    output = capsys.readouterr().out
    for directive in ("--array=0-999", "--array=0-1", "--time=30", "--mem=512M", "--partition=q"):
        assert f"#SBATCH {directive}\n" in output
    assert (
        "./go --seed $seed" in output
        and set(status["state"]) == {"new"}
        and read_directory_tree() == initial_tree
    )


@pytest.mark.parametrize(
    "setting_name", ["queue", "account", "feature", "email", "directives", "dest_dir", "ppn"]
)
def test_no_setting_can_add_a_script_header_line(setting_name):
    with pytest.raises(hpcnb.Error, match=f"{setting_name} must be"):
        hpcnb.submit(
            hpcnb.sweep("r", "true", 1), "slurm", dry_run=True, **{setting_name: "1\n#SBATCH -x"}
        )


def test_keywords_override_columns_and_columns_override_the_profile(profile, capsys):
    profile(
        'backend = "slurm"\nqueue = "p"\naccount = "p"\nppn = 2\n[class_pref]\n200 = "intel16"\n'
        '[slurm]\nsetup = ["module load x", "true"]\ndirectives = ["--qos=long"]\n'
    )
    runs = hpcnb.parse_runlist(
        "set account c\nset ppn 3\nset class_pref 200\nset feature ib\n1 r x"
    )
    hpcnb.submit(runs, dry_run=True, ppn=4)
    output = capsys.readouterr().out
    for expected_text in (
        "partition=p",
        "account=c",
        "per-task=4",
        "constraint=ib&intel16",
        "--qos=long",
        "module load x",
    ):
        assert expected_text in output
    hpcnb.submit(runs.assign(class_pref="95", feature=None), dry_run=True)
    assert "constraint" not in capsys.readouterr().out
    profile("waltime = 4")
    with pytest.raises(hpcnb.Error, match=r"profile.toml: .*did you mean 'walltime'"):
        hpcnb.submit(runs)


@pytest.mark.parametrize(
    ("after", "expected_message"),
    [(["b", "a"], "cycle: . *_1 after"), ([None, "c"], "no run has that name")],
)
def test_cycle_or_unknown_parent_submits_nothing(after, expected_message):
    with pytest.raises(hpcnb.Error, match=expected_message):
        hpcnb.submit(
            pd.DataFrame({"name": ["a", "b"], "seed": 1, "command": "true", "after": after})
        )
    assert os.listdir() == []


def test_new_process_reattaches_from_a_copied_dest_dir():
    hpcnb.wait(hpcnb.submit(hpcnb.sweep("r", "true", 3, x=[0.5], n=[2], s=["a b"], walltime=2)))
    shutil.copytree("results", "elsewhere")
    code = "import hpcnb; print(hpcnb.status('elsewhere').iloc[0].to_json(date_format='iso'))"
    row = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    values = [row[column] for column in ("seed", "x", "n", "s", "walltime", "state")]
    assert values == [3, 0.5, 2, "a b", 2, "done"]
    assert Path(row["path"]).parent.name == "elsewhere"


def test_each_waiting_run_receives_a_private_copy_of_the_config_snapshot():
    write_config_file("f", "old")
    hpcnb.submit(hpcnb.sweep("r", f"{WAIT_FOR_GO_FILE}; cat f; echo ruined > f", range(3)), slots=1)
    write_config_file("f", "new")
    Path("go").touch()
    assert list(hpcnb.logs(hpcnb.wait("results"))["log"]) == ["old"] * 3


def test_working_directory_can_be_the_config_dir(capsys):
    for name in (
        "keep",
        "sub/keep",
        "big/data",
        "a.ipynb",
        ".git/x",
        "__pycache__/x",
        "out/old_1/x",
        "run_list",
    ):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("x" * 1024)
    os.symlink("..", "sub/loop")
    run_experiment("set config_dir .\nset dest_dir out/\nset inputs big\n1..4 r cat big/data")
    assert sorted(os.listdir("out/r_1")) == ["big", "command.sh", "keep", "run.log", "sub"]
    assert os.path.islink("out/r_1/big") and "8 kB to copy" in capsys.readouterr().out


def test_config_dir_can_be_inside_a_dest_dir_with_special_characters(
    monkeypatch, working_directory
):
    monkeypatch.setenv("HOME", str(working_directory))
    Path("it's $a %j, é/config").mkdir(parents=True)
    Path("it's $a %j, é/config/f").write_text("x")
    status = run_experiment(
        "set dest_dir ~/it's $a %j, é\nset config_dir ~/it's $a %j, é/config/\n1 r cat f"
    )
    assert hpcnb.logs(status)["log"].item() == "x"


def test_one_frame_can_span_several_dest_dirs():
    sweeps = [hpcnb.sweep("r", "true", [1, 2], dest_dir=name) for name in "ab"]
    runs = pd.concat(sweeps).iloc[[0, 2, 1]]
    status = hpcnb.wait(hpcnb.submit(runs))
    assert [Path(path).parent.name for path in status["path"]] == ["a", "b", "a"]
    assert set(status["state"]) == {"done"}


def test_deleted_and_recreated_dest_dir_starts_empty():
    run_experiment("1..2 r true")
    shutil.rmtree("results")
    assert (
        get_states(run_experiment("1 r false"))
        == get_states(hpcnb.status("results"))
        == {"r_1": "failed"}
    )


def test_dest_dir_creation_error_names_the_path():
    Path("file").touch()
    with pytest.raises(hpcnb.Error, match=r"cannot store results in .*file/x: Not a directory"):
        hpcnb.submit(hpcnb.sweep("r", "true", 1), dest_dir="file/x")


def test_another_user_has_read_only_access(monkeypatch):
    hpcnb.wait(hpcnb.submit(hpcnb.sweep("r", "false", 1)))
    initial_tree = read_directory_tree()
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    assert get_states(hpcnb.advance("results")) == {"r_1": "failed"}
    with pytest.raises(hpcnb.Error, match="another user"):
        hpcnb.resubmit("results")
    assert read_directory_tree() == initial_tree
