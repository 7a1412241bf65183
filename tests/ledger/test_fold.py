"""The fold, the journals and compaction, compared with an in-memory model."""

import os
import random
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcnb
from hpcnb.ledger import compaction, journal, store
from hpcnb.ledger.records import (
    CancelRequested,
    JobEnded,
    Plan,
    Program,
    RunRecord,
    RunSpec,
    SettingsGroup,
    SettingsRecord,
    Submission,
)
from hpcnb.ledger.state import LedgerState
from hpcnb.ledger.store import CommitConflictError, Ledger
from hpcnb.runs.states import Phase, RunStatus
from hpcnb.system import files

RUN_NAMES = ["a_1", "a_2", "a_3"]


def build_plan(number, runs=RUN_NAMES):
    specs = [RunSpec(run, number, "a", int(run[2:]), 0, 0, {"x": number}) for run in runs]
    groups = [SettingsGroup(SettingsRecord("local"))]
    return Plan(number, 0, "python", "", "", 3, groups, [Program("true")], specs)


RUN_RECORD_STRATEGY = st.builds(
    RunRecord,
    run=st.sampled_from(RUN_NAMES),
    plan=st.integers(1, 2),
    turn=st.integers(0, 2),
    phase=st.integers(1, Phase.ENDED),
    state=st.sampled_from([status.value for status in RunStatus]),
    ended=st.floats(0, 2e9),
    reason=st.text(max_size=4),
)


@given(st.lists(RUN_RECORD_STRATEGY, max_size=14), st.randoms())
def test_fold_keeps_the_highest_version_despite_reordering_and_duplicates(written_records, rng):
    ordered_state, shuffled_state = LedgerState(), LedgerState()
    ordered_state.apply_records([build_plan(1), build_plan(2), *written_records])
    records = written_records + rng.sample(written_records, len(written_records) // 2)
    rng.shuffle(records)
    first_split, second_split = sorted(rng.randint(0, len(records)) for _ in range(2))
    shuffled_state.apply_records(
        [
            *records[:first_split],
            build_plan(1),
            *records[first_split:second_split],
            build_plan(2),
            *records[second_split:],
        ]
    )
    assert (
        shuffled_state.records == ordered_state.records and not shuffled_state.records_without_plan
    )
    for run, record in zip(RUN_NAMES, ordered_state.records, strict=True):
        versions = [
            (other.plan, other.turn, other.phase) for other in written_records if other.run == run
        ]
        # The `ended` timestamp has no effect on the order.
        assert (record.plan, record.turn, record.phase) == max([(2, 0, 0), *versions])


@given(st.lists(RUN_RECORD_STRATEGY, min_size=1, max_size=5), st.data())
def test_truncated_line_loses_only_that_record(written_records, data):
    encoded = journal.encode_records(written_records)
    truncated_size = data.draw(st.integers(0, len(encoded) - 1))
    intact_records = written_records[: encoded[:truncated_size].count(b"\n")]
    assert journal.decode_records(encoded[:truncated_size]) == (
        intact_records,
        encoded[:truncated_size].rfind(b"\n") + 1,
    )
    decoded_records = journal.decode_records(
        encoded[:truncated_size] + b"\n" + journal.encode_records([JobEnded("j")])
    )[0]
    assert decoded_records in (
        [*intact_records, JobEnded("j")],
        [*written_records[: len(intact_records) + 1], JobEnded("j")],
    )


def test_nul_filled_page_is_read_again():
    first_line, last_line = (
        journal.encode_records([JobEnded("a")]),
        journal.encode_records([JobEnded("c")]),
    )
    assert journal.decode_records(first_line + b"\0\0\0\n" + last_line) == (
        [JobEnded("a"), JobEnded("c")],
        len(first_line),
    )


def create_ledger(directory):
    ledger = Ledger(str(directory))
    ledger.create_directories()
    ledger.refresh_state()
    ledger.commit_entry([build_plan(1)])
    return ledger


class SimulatedCrashError(Exception):
    pass


@pytest.mark.parametrize("seed", range(6))
def test_readers_agree_despite_interrupted_compactions(tmp_path, seed, monkeypatch):
    rng, model = random.Random(seed), LedgerState()
    model.apply_records([build_plan(1)])
    readers = [create_ledger(tmp_path), Ledger(str(tmp_path)), Ledger(str(tmp_path))]
    monkeypatch.setattr(compaction, "MAX_UNCOMPACTED_FILES", 3)
    live_jobs = []

    def crash_after_countdown(countdown, operation):
        def call_or_crash(*arguments):
            if not next(countdown):
                raise SimulatedCrashError
            return operation(*arguments)

        return call_or_crash

    for _ in range(80):
        ledger, action_sample = rng.choice(readers), rng.random()
        ledger.refresh_state()
        if action_sample < 0.25 or not live_jobs:
            submission = Submission(files.generate_token(), "runs", 1, 0, 2)
            cancel_request = CancelRequested([rng.choice(RUN_NAMES)], f"reason {action_sample}")
            ledger.commit_entry([submission, cancel_request])
            model.apply_records([cancel_request])
            live_jobs += submission.list_jobs()
        elif action_sample < 0.8:
            job = live_jobs.pop(rng.randrange(len(live_jobs)))
            record = RunRecord(
                rng.choice(RUN_NAMES), 1, rng.randrange(99), Phase.ENDED, "done", job=job
            )
            ends_job = rng.random() < 0.6
            records = [record, JobEnded(job)] if ends_job else [record]
            with open(ledger.get_path("journals", job), "ab") as file:
                file.write(journal.encode_records(records))
            model.apply_records([record])
            if not ends_job:
                live_jobs.append(job)
        else:
            with monkeypatch.context() as patch:
                countdown = iter(range(rng.randrange(12), -9999, -1))
                for name in ("write_atomically", "create_exclusively", "remove_if_exists"):
                    patch.setattr(
                        files, name, crash_after_countdown(countdown, getattr(files, name))
                    )
                try:
                    compaction.compact_ledger(ledger)
                except SimulatedCrashError:
                    readers[readers.index(ledger)] = Ledger(str(tmp_path))
        for reader in (rng.choice(readers), Ledger(str(tmp_path))):
            state = reader.refresh_state()
            assert (state.records, state.cancel_reasons) == (model.records, model.cancel_reasons)
    summary_paths = list(tmp_path.glob(".hpcnb/summary.*"))
    for summary_path in summary_paths:
        summary_path.write_bytes(b"damaged")
    state = Ledger(str(tmp_path)).refresh_state()
    assert summary_paths
    assert (state.records, state.cancel_reasons) == (model.records, model.cancel_reasons)


def test_commit_from_a_stale_state_changes_nothing(tmp_path):
    current_ledger, stale_ledger = create_ledger(tmp_path), Ledger(str(tmp_path))
    stale_ledger.refresh_state()
    current_ledger.commit_entry([CancelRequested(["a_1"], "first")])
    with pytest.raises(CommitConflictError):
        stale_ledger.commit_entry([CancelRequested(["a_2"], "second")])
    assert stale_ledger.refresh_state().cancel_reasons == {0: "first"}


def test_missing_summary_raises_an_error_instead_of_an_empty_state(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "MAX_UNCOMPACTED_FILES", 0)
    monkeypatch.setattr(store, "VISIBILITY_TIMEOUT_SECONDS", 0)
    ledger = create_ledger(tmp_path)
    for _ in range(3):
        ledger.commit_entry([CancelRequested(["a_1"], "")])
        compaction.compact_ledger(ledger)
    os.remove(ledger.get_path(ledger.summary_name))
    with pytest.raises(hpcnb.Error, match="incomplete"):
        Ledger(str(tmp_path)).refresh_state()


def test_status_does_not_access_a_file_per_run(working_directory, monkeypatch):
    hpcnb.wait(hpcnb.submit(hpcnb.sweep("r", "true", range(300))))
    os.rename("results", "cold")
    file_accesses = []

    def record_calls(operation):
        def call_operation(*arguments, **keywords):
            file_accesses.append(arguments)
            return operation(*arguments, **keywords)

        return call_operation

    for module, name in (
        (os, "stat"),
        (os, "lstat"),
        (os, "open"),
        (os, "listdir"),
        (files, "read_bytes"),
    ):
        monkeypatch.setattr(module, name, record_calls(getattr(module, name)))
    assert len(hpcnb.status("cold")) == 300 and 0 < len(file_accesses) < 40


def test_newer_format_is_rejected_with_its_number(tmp_path):
    create_ledger(tmp_path)
    Path(tmp_path, ".hpcnb/format").write_bytes(msgspec.json.encode({"format": 3}))
    with pytest.raises(hpcnb.Error, match="format 3; upgrade hpcnb"):
        hpcnb.status(tmp_path)
