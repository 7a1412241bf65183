"""A large argument is stored once, and read a number of times that the runs do not multiply."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hpcnb
from hpcnb.engine.shared_objects import list_shared_objects, load_shared_object
from hpcnb.experiment import parameters
from hpcnb.experiment.introspection.format1_digest import compute_format1_digest
from hpcnb.experiment.labels import format_label
from hpcnb.ledger.store import open_ledger

pytestmark = pytest.mark.usefixtures("working_directory")
PRIVATE_DIRECTORY = Path("results/.hpcnb/private")


def list_large_files():
    return [path for path in PRIVATE_DIRECTORY.iterdir() if path.stat().st_size > 100_000]


def collect_values(runs):
    status = hpcnb.wait(hpcnb.submit(runs, quiet=True))
    assert set(status["state"]) == {"done"}, status["reason"].tolist()
    return hpcnb.collect(runs)["value"].tolist()


@pytest.mark.parametrize(
    "data", [np.arange(50_000.0), list(range(100_000)), "x" * 400_000], ids=["array", "list", "str"]
)
def test_passes_and_storage_do_not_grow_with_the_runs(data, monkeypatch):
    hashed_sizes, create_hash = [], hashlib.sha256

    class CountingHash:
        def __init__(self, data=b""):
            self._hash = create_hash()
            self.digest, self.hexdigest = self._hash.digest, self._hash.hexdigest
            self.update(data)

        def update(self, data):
            hashed_sizes.append(len(data))
            self._hash.update(data)

    def get_length(data, options):
        return len(data)

    monkeypatch.setattr(hashlib, "sha256", CountingHash)
    runs = hpcnb.sweep("fit", get_length, 0, data=[data], options=[{"i": i} for i in range(200)])
    hpcnb.submit(runs, quiet=True, slots=1, setup="sleep 300")
    hpcnb.status(runs)
    assert set(hpcnb.update_runs(runs, dry_run=True)["action"]) == {"none"}
    assert sum(size > 100_000 for size in hashed_sizes) < 50
    [path] = list_large_files()
    assert sum(item.stat().st_size for item in Path("results").rglob("*")) < 3_000_000
    for spec in open_ledger(os.path.abspath("results")).state.specs:
        assert list_shared_objects(f"{PRIVATE_DIRECTORY}/{spec.objects}") == [str(path)]
    loaded = load_shared_object(str(path.absolute()))
    assert np.array_equal(loaded, data) and load_shared_object(str(path.absolute())) is loaded


def test_nested_array_is_stored_once_and_each_run_gets_its_own_values():
    def increment_first(options):
        options["data"][0] += options["step"]
        return options["data"][0]

    data = np.zeros(50_000)
    runs = hpcnb.sweep("f", increment_first, 0, options=[{"data": data, "step": i} for i in (1, 2)])
    assert runs["options"].iloc[0]["data"] is runs["options"].iloc[1]["data"]
    assert collect_values(runs) == [1, 2] and len(list_large_files()) == 1
    assert [hpcnb.debug_run(runs[:1]) for _ in range(2)] == [1, 1]
    os.rename("results", "moved")
    assert list(hpcnb.wait(hpcnb.force_rerun("moved"))["state"]) == ["done", "done"]


def test_identity_between_arguments_is_preserved():
    array, rows = np.zeros(50_000), [[index] for index in range(50_000)]
    with hpcnb.Executor() as executor:
        same = executor.submit(lambda a, b: a is b[0], array, [array])
        equal = executor.submit(lambda a, b: a is b, array, array.copy())
        element = executor.submit(lambda rows, row: rows[5] is row, rows, rows[5])
    assert (same.result(), equal.result(), element.result()) == (True, False, True)


def test_run_with_the_whole_text_of_an_argument_stays_up_to_date(monkeypatch):
    def define_runs(last_item):
        return hpcnb.sweep("f", lambda data: len(data), 0, data=[[*range(30_000), last_item]])

    with monkeypatch.context() as patch:  # as earlier releases stored it
        patch.setattr(parameters, "shorten_label", str)
        assert collect_values(define_runs(0)) == [30_001]
    assert len(hpcnb.status("results")["data"].item()) > 100_000
    assert hpcnb.status(define_runs(0))["state"].item() == "done"
    changed = define_runs(1).assign(name=define_runs(0)["name"].item())
    assert hpcnb.status(changed)["state"].item() == "stale"


def test_cached_label_of_a_table_follows_its_content():
    table = pd.DataFrame({"x": np.arange(10_000)})
    for first_value in (0, 1, 0):
        table.loc[0, "x"] = first_value
        assert format_label(table) == f"DataFrame-{compute_format1_digest(table)}"


def test_edited_function_is_detected_in_a_large_frame():
    runs = hpcnb.sweep("f", lambda seed: 1, range(1000))
    collect_values(runs[:1])
    assert hpcnb.status(runs)["state"].iloc[0] == "done"
    assert hpcnb.status(hpcnb.sweep("f", lambda seed: 2, range(1000)))["state"].iloc[0] == "stale"
