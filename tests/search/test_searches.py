"""Searches on the local backend, through the public functions."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
lazy import optuna

import hpcnb
from hpcnb.cli.main import main
from hpcnb.errors import ChangedError
from support import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")

UNIT_RANGE = {"x": (0.0, 1.0)}


def run_search(*arguments, **options):
    return hpcnb.wait(hpcnb.submit_search(*arguments, quiet=True, **options), 120)


def get_trial_states(runs):
    return [trial.state.name for trial in hpcnb.load_study(runs).trials]


def count_peak_concurrency(runs):
    return max(((runs.started <= start) & (start < runs.ended)).sum() for start in runs.started)


@pytest.mark.parametrize(
    "create_sampler",
    [
        lambda: optuna.samplers.TPESampler(seed=1, n_startup_trials=3),
        lambda: optuna.samplers.NSGAIISampler(seed=1, population_size=3),
    ],
    ids=["tpe", "nsga"],
)
def test_a_continued_sequential_search_repeats_plain_optuna_exactly(create_sampler):
    def evaluate_trial(trial):
        trial.suggest_int("n", 1, 9)
        trial.suggest_categorical("kind", ["a", "b"])
        return trial.suggest_float("x", 0, 1)

    expected = optuna.create_study(sampler=create_sampler(), direction="maximize")
    expected.optimize(evaluate_trial, 10)
    arguments = "s", "echo $n $kind; echo $x", {"n": (1, 9), "kind": ["a", "b"], **UNIT_RANGE}
    for trial_count in (6, 6, 10):
        runs = run_search(*arguments, trial_count, 1, None, "maximize", create_sampler())
    study = hpcnb.load_study("results")
    assert [trial.params for trial in study.trials] == [trial.params for trial in expected.trials]
    assert study.best_value == expected.best_value == hpcnb.collect(runs).value.max()
    assert (runs.attempt == 1).all() and runs.x.tolist() == hpcnb.collect(runs).value.tolist()
    assert hpcnb.get_provenance(runs).parameters.iloc[7] == expected.trials[7].params


def test_a_search_continues_after_its_submitter_exits():
    program = "import hpcnb; hpcnb.submit_search('s', 'echo $x', {'x': (0., 1.)}, 6, 2)"
    subprocess.run([sys.executable, "-c", program], check=True)
    wait_until(lambda: len(list(Path("results").glob("s_*/.hpcnb-trial"))) == 6)


def test_a_slow_trial_takes_only_its_own_slot():
    command = "if [ $seed = 0 ]; then until [ -e ../s_6 ]; do sleep 0.02; done; fi; echo $x"
    runs = run_search("s", f"sleep 0.1; {command}", UNIT_RANGE, 7, 2, slots=8)
    assert (runs.state == "done").all() and count_peak_concurrency(runs) == 2


def test_resubmitted_and_retried_trials_keep_their_parameters_and_the_limit():
    command = "echo $x >> ../x.$seed; sleep 0.05; [ $seed = 0 -o -e ../fixed ] && echo $x"
    submitted = hpcnb.submit_search("s", command, UNIT_RANGE, 4, 1, retries=1, slots=4)
    first_runs = hpcnb.wait(submitted, 60)
    assert get_trial_states(submitted) == ["COMPLETE", "FAIL", "FAIL", "FAIL"]
    Path("results/fixed").touch()
    runs = hpcnb.wait(hpcnb.resubmit(submitted), 60)
    assert get_trial_states(runs) == ["COMPLETE"] * 4 and count_peak_concurrency(runs) == 1
    assert runs.x.tolist() == first_runs.x.tolist()
    assert Path("results/x.3").read_text().split() == [repr(float(runs.x["s_3"]))] * 3
    assert hpcnb.wait(hpcnb.force_rerun(submitted.tail(1)), 60).x.tolist() == [runs.x["s_3"]]
    with pytest.raises(hpcnb.Error, match="s_0 is a trial, whose search chose"):
        hpcnb.force_rerun(runs.assign(x=7.0))
    with pytest.raises(hpcnb.Error, match="s_9 has the name of a search"):
        hpcnb.submit(hpcnb.sweep("s", "true", 9))


def test_cancelled_trials_free_their_slots_and_resubmit_resumes_the_search():
    def compute_loss(x, seed):
        while seed < 2 and not os.path.exists("../resume"):
            time.sleep(0.02)
        return x

    runs = hpcnb.submit_search("s", compute_loss, UNIT_RANGE, 3, 1)
    hpcnb.cancel(runs.head(1))
    wait_until(lambda: hpcnb.status(runs).state["s_1"] == "running")
    assert get_trial_states(runs) == ["FAIL", "RUNNING"]
    assert (hpcnb.cancel(runs).state == "cancelled").all()
    assert get_trial_states(runs) == ["FAIL", "FAIL"]
    Path("results/resume").touch()
    results = hpcnb.collect(hpcnb.wait(hpcnb.resubmit(runs), 60))
    assert len(results) == 3 and results.x.tolist() == results.value.tolist()


def test_a_search_survives_the_death_of_its_engine():
    command = "[ $seed != 1 -o -e ../pid ] || { echo $PPID $x > ../pid; sleep 60; }; echo $x"
    runs = hpcnb.submit_search("s", command, UNIT_RANGE, 4, 1)
    pid_path = Path("results/pid")
    pid, value = wait_until(lambda: pid_path.exists() and pid_path.read_text().split())
    assert "hpcnb.engine" in psutil.Process(int(pid)).cmdline()
    os.kill(int(pid), signal.SIGKILL)
    runs = hpcnb.wait(runs, 60)
    assert runs.x["s_1"] == float(value) and runs.state.iloc[-1] == "done"
    assert len(states := get_trial_states(runs)) == 4 and "RUNNING" not in states


@pytest.mark.parametrize("scratch", [False, True])
def test_a_function_is_pruned_and_continues_from_checkpoints(scratch):
    def train_model(x, layers, seed):
        assert layers in ((8, 8), None)
        for step in range(hpcnb.checkpoint.load(default=0), 4):
            hpcnb.report_metric(step, seed if step > 2 else 9)
            if step == 1:
                hpcnb.checkpoint.stop(2)
        return {"loss": x, "size": 1}

    space, pruner = {**UNIT_RANGE, "layers": [(8, 8), None]}, optuna.pruners.MedianPruner(1)
    options = {"pruner": pruner, "scratch": scratch, "expect_file": "result.pkl"}
    runs = run_search("s", train_model, space, 2, 1, "loss", **options)
    assert runs.reason.tolist() == ["", "pruned at step 3"]
    assert (runs.state == "done").all() and (runs.segment == 2).all()
    complete, pruned = hpcnb.load_study(runs).trials
    assert complete.value == runs.x["s_0"] and pruned.state.name == "PRUNED"
    assert pruned.intermediate_values == {0: 9, 1: 9, 2: 9, 3: 1}
    assert hpcnb.collect(runs).pruned.tolist() == [False, True]
    assert hpcnb.resubmit(runs, quiet=True).attempt.tolist() == [1, 1]


def test_a_pruned_command_is_stopped_and_releases_its_children():
    command = "hpcnb report-metric 1 $seed; hpcnb report-metric 2 -1e-3; sleep $((seed * 99)) # $x"
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2)
    hpcnb.submit(hpcnb.sweep("prepare", "sleep 0.2", 0))
    hpcnb.submit_search("s", command, UNIT_RANGE, 2, 1, pruner=pruner, after="prepare")
    hpcnb.submit(hpcnb.sweep("report", "true", 0, after="s"))
    runs = hpcnb.wait("results", 60)
    assert (runs.state == "done").all() and count_peak_concurrency(runs) == 1
    assert get_trial_states("results") == ["COMPLETE", "PRUNED"]
    assert hpcnb.load_study("results").best_value == -1e-3


def test_a_trial_without_a_valid_metric_fails_with_the_cause():
    def compute_loss(x, seed):
        if seed == 4:
            import optuna

            raise optuna.TrialPruned
        return [{"cost": x}, {"loss": float("nan")}, {"loss": "low"}, None][seed]

    assert run_search("s", compute_loss, UNIT_RANGE, 5, 2, "loss").reason.tolist() == [
        "compute_loss returned a dict without the metric 'loss'; its keys are: cost",
        "its loss is nan",
        "the metric 'loss' is a str, which is not a number",
        "the function returned None and reported no value; return the metric",
        "pruned",
    ]
    assert get_trial_states("results") == ["FAIL"] * 4 + ["PRUNED"]


def test_a_changed_search_is_refused_or_starts_again():
    first_runs = run_search("s", "echo $x", UNIT_RANGE, 3, 3)
    for command, space, options, cause in [
        ("echo $x # 2", UNIT_RANGE, {}, "command"),
        ("echo $x", {"x": (0.0, 2.0)}, {"on_change": "keep"}, "another range"),
        ("echo $x", UNIT_RANGE, {"direction": "maximize"}, "direction was 'minimize'"),
    ]:
        with pytest.raises(ChangedError, match=cause):
            hpcnb.submit_search("s", command, space, 4, 3, **options)
    assert hpcnb.status("results").x.tolist() == first_runs.x.tolist()
    runs = run_search("s", "echo $y", {"y": (5, 6)}, 2, 2, on_change="rerun")
    assert [set(trial.params) for trial in hpcnb.load_study(runs).trials] == [{"y"}] * 2
    assert len(hpcnb.status("results")) == 2 and len(os.listdir("results/.backups")) == 3
    run_search("s", "echo 1$y", {"y": (5, 6)}, 3, 2, on_change="keep")
    with pytest.warns(UserWarning, match="had different sources"):
        assert [trial.value > 10 for trial in hpcnb.load_study("results").trials] == [0, 0, 1]


def test_run_all_detects_a_changed_function_or_file_and_nothing_else():
    paths = [str(Path(name).absolute()) for name in ("a.txt", "b.txt")]
    for path in paths:
        Path(path).write_text("1")

    def create_function(factor):
        return lambda data: float(Path(data).read_text()) * factor

    for _ in range(2):
        runs = run_search("s", create_function(2), {"data": paths}, 1, 1)
    assert hpcnb.load_study(runs).best_value == 2
    with pytest.raises(ChangedError, match="the function"):
        run_search("s", create_function(3), {"data": paths}, 2, 1)
    Path(paths[1]).write_text("22")
    with pytest.raises(ChangedError, match=r"b\.txt"):
        run_search("s", create_function(2), {"data": paths}, 2, 1)


def test_new_settings_apply_to_the_trials_that_have_not_been_sampled():
    arguments = "s", "until [ -e ../start ]; do sleep 0.02; done; echo $x", UNIT_RANGE, 3, 1
    hpcnb.submit_search(*arguments, walltime=1)
    runs = hpcnb.submit_search(*arguments, walltime=2)
    Path("results/start").touch()
    assert hpcnb.wait(runs, 60).walltime.tolist() == [1, 2, 2]
    assert get_trial_states(runs) == ["COMPLETE"] * 3


def test_a_sampler_that_stops_or_raises_ends_the_search_with_the_cause():
    class BrokenSampler(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, *arguments):
            return 1 / 0 if trial.number else super().sample_independent(study, trial, *arguments)

    grid = optuna.samplers.GridSampler({"n": [1, 2]})
    runs = run_search("grid", "echo $n", {"n": [1, 2]}, 4, 1, sampler=grid)
    assert sorted(runs.n.dropna()) == [1, 2] and "exhausted" in runs.reason.iloc[-1]
    runs = run_search("s", "echo $x", UNIT_RANGE, 3, 1, sampler=BrokenSampler())
    assert runs.reason.iloc[-1].startswith("the sampler failed: ZeroDivisionError")
    runs = hpcnb.resubmit(run_search("s", "echo $x", UNIT_RANGE, 3, 1))
    assert get_trial_states(hpcnb.wait(runs, 60)) == ["COMPLETE"] * 3
    with pytest.raises(hpcnb.Error, match="searches grid, s; select one"):
        hpcnb.load_study("results")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search_space": {}}, "at least one name"),
        ({"search_space": {"x": (2, 1)}}, r"search_space\['x'\]: the range"),
        ({"search_space": {"x": ("a", "b")}}, "write choices as a list"),
        ({"search_space": {"x": []}}, "is empty"),
        ({"search_space": {"x": [1, 1]}}, "are equal"),
        ({"search_space": {"x": 3}}, "expected"),
        ({"search_space": {"x": [1], "ppn": [1, 2]}}, "is a setting"),
        ({"search_space": {"x": [1], "seed": [1, 2]}}, "reserved"),
        ({"search_space": {"y": [1]}}, r"\$x"),
        ({"command": lambda y: y}, "does not take x"),
        ({"command": lambda x, y: y}, "can't be called"),
        ({"trial_count": 0}, "trial_count must be"),
        ({"max_parallel": 1.5}, "max_parallel must be"),
        ({"direction": "up"}, "direction must be"),
        ({"metric": "out.csv"}, "add the key"),
        ({"sampler": "tpe"}, "sampler must be"),
        ({"pruner": "median"}, "pruner must be"),
        ({"waltime": 1}, "walltime"),
    ],
)
def test_invalid_arguments_submit_nothing(options, message):
    defaults = {"command": "echo $x", "search_space": UNIT_RANGE, "trial_count": 2}
    with pytest.raises(hpcnb.Error, match=message):
        hpcnb.submit_search("s", **defaults | {"max_parallel": 1} | options)
    assert not Path("results").exists()


def test_a_dry_run_prints_the_script_and_changes_nothing(capsys):
    hpcnb.submit_search("s", "echo $x", UNIT_RANGE, 2, 1, dry_run=True)
    assert "echo $x" in capsys.readouterr().out and not Path("results").exists()


def test_the_command_line_and_the_dashboard_show_the_best_trial(capsys):
    options = "--range x=1e-3:1:log --choices kind=<b>,007 --trial-count 3 --max-parallel 2"
    options += " --metric loss --sampler random:seed=1 --pruner median:n_warmup_steps=2 --wait"
    assert main(["submit-search", "s", 'echo "$kind loss=$x"', *options.split()]) == 0
    capsys.readouterr()
    assert main(["load-study", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["value"] for row in rows] == [row["x"] for row in rows] and len(rows) == 3
    best = min(rows, key=lambda row: row["value"])
    assert main(["load-study"]) == 0
    assert f"best: {best['value']} in {best['run']}" in capsys.readouterr().out
    html = (dashboard := hpcnb.progress("results")).render_static_html()
    dashboard.close()
    assert f">{best['value']:.6g}<" in html and f"{best['run']}: x=" in html
    assert "kind=<b>" not in html


def test_reporting_imports_neither_optuna_nor_pandas():
    program = (
        "import sys, hpcnb.engine.__main__, hpcnb.engine.pool, hpcnb.control.advance\n"
        "from hpcnb.cli.main import main\n"
        "assert main(['report-metric', '0', '1']) == 0\n"
        "assert not {'optuna', 'pandas', 'numpy'} & sys.modules.keys()"
    )
    environment = os.environ | {"HPCNB_RUN_DIR": "."}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)
