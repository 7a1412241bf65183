"""The parts of a search that need no engine: metrics, reports and the release of trials."""

import random

import msgspec
import pytest
lazy import optuna

import hpcnb
from hpcnb.ledger.compaction import compact_ledger
from hpcnb.ledger.records import CancelRequested
from hpcnb.ledger.store import CommitConflictError, Ledger
from hpcnb.runs.dependencies import find_ready_runs
from hpcnb.runs.states import DONE, FAILED, LOST, RunState
from hpcnb.runs.trial_metrics import read_command_metric
from hpcnb.runs.trial_reports import REPORTS_FILE, Reports
from hpcnb.runs.trial_results import TrialResult, write_result
from hpcnb.search.history import list_trials
from hpcnb.search.release import release_trials


@pytest.mark.parametrize(
    ("file_name", "text", "metric", "expected"),
    [
        ("run.log", "epoch 3\n-1.5e-3\n\n", "", -1.5e-3),
        ("run.log", "loss=9\nloss: 2. val_loss=7 val-loss=8\nloss=1st", "loss", 2),
        ("run.log", '{"loss": 0.25, "step": 3}', "loss", 0.25),
        ("a.csv", "step, loss\n1, 3\n2, 4\n3,\n", "a.csv:loss", 4),
        ("a.tsv", "step\tloss\n1\t3\n", "a.tsv:loss", 3),
        ("a.json", '{"loss": 5}', "a.json:loss", 5),
        ("a.jsonl", '{"loss": 5}\n{"loss": 6}\n{"end": 1}\n', "a.jsonl:loss", 6),
        ("run.log", "3\nfinished", "", "'finished', is not a number"),
        ("run.log", "val_loss=3", "loss", "has no 'loss=NUMBER'"),
        ("run.log", "", "a.json:loss", "did not write a.json"),
        ("a.json", "{", "a.json:loss", "cannot be read from a.json"),
        ("a.csv", "step\n1\n", "a.csv:loss", "has no value for the metric loss"),
    ],
)
def test_a_command_gives_its_metric(tmp_path, file_name, text, metric, expected):
    (tmp_path / file_name).write_text(text)
    if isinstance(expected, str):
        with pytest.raises(hpcnb.Error, match=expected):
            read_command_metric(str(tmp_path), metric, None)
    else:
        assert read_command_metric(str(tmp_path), metric, None) == expected


def test_a_later_segment_replaces_the_reports_after_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("HPCNB_RUN_DIR", str(tmp_path))
    for segment, steps in (("1", range(4)), ("2", [2])):
        monkeypatch.setenv("HPCNB_SEGMENT", segment)
        for step in steps:
            hpcnb.report_metric(step, int(segment))
        with open(tmp_path / REPORTS_FILE, "a") as file:
            file.write('{"step": 9, "val')
    assert Reports().read_new_reports(str(tmp_path)).intermediate_values == {0: 1, 1: 1, 2: 2}


@pytest.mark.parametrize("seed", range(5))
def test_releases_survive_conflicts_and_compaction(working_directory, monkeypatch, seed):
    """Two processes, one with an outdated state, release trials that end in a random order."""
    monkeypatch.setattr("hpcnb.control.advance.find_backends", lambda state: {})  # no engine
    sampler, generator = optuna.samplers.RandomSampler(seed), random.Random(seed)
    hpcnb.submit_search("s", "echo $x", {"x": (0.0, 1.0)}, 20, 3, sampler=sampler)
    ledger, outdated_ledger = (Ledger(str(working_directory / "results")) for _ in range(2))
    values, expected_statuses = {}, {}
    while ready_indexes := find_ready_runs(state := ledger.refresh_state()):
        assert len(ready_indexes) == min(3, 20 - len(expected_statuses))
        for spec in (state.specs[index] for index in ready_indexes):
            assert values.setdefault(spec.run, spec.parameters["x"]) == spec.parameters["x"]
        record = state.records[generator.choice(ready_indexes)]
        status = generator.choice([DONE, DONE, FAILED, LOST, None])
        (directory := working_directory / "results" / record.run).mkdir()
        write_result(str(directory), TrialResult(values[record.run]))
        run = RunState.from_record(record).start_segment(1, "")
        outcome = run.record_outcome(status).to_record() if status else None
        ledger.commit_entry([outcome or CancelRequested([record.run], "cancelled")])
        expected_statuses[record.run] = "COMPLETE" if status == DONE else "FAIL"
        outdated_ledger.refresh_state()
        if release_trials(ledger):
            with pytest.raises(CommitConflictError):
                release_trials(outdated_ledger)
        if generator.random() < 0.2:
            compact_ledger(ledger)
    replayed_state = Ledger(ledger.dest_dir).refresh_state()
    assert msgspec.to_builtins(replayed_state.trials) == msgspec.to_builtins(state.trials)
    trials = list_trials(ledger.dest_dir, replayed_state, "s")
    assert {trial.run: trial.status for trial in trials} == expected_statuses
    expected = optuna.create_study(sampler=sampler)
    expected_values = [expected.ask().suggest_float("x", 0, 1) for _ in range(20)]
    assert [trial.parameters["x"] for trial in trials] == expected_values
