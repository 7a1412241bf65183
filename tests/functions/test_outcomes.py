"""A function's arguments, its stored return value, and the reason if it has none."""

import functools
import os
import pickle
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hpcnb
from programs import write_config_file

pytestmark = pytest.mark.usefixtures("working_directory")


def run_functions(*functions, **settings):
    sweeps = [hpcnb.sweep(f"f{index}", function, 1) for index, function in enumerate(functions)]
    return hpcnb.wait(hpcnb.submit(pd.concat(sweeps), **settings))


@pytest.mark.parametrize("scratch", [False, True])
def test_own_result_file_is_neither_overwritten_nor_collected(scratch):
    def save_metrics(seed):
        Path("result.pkl").write_bytes(pickle.dumps("own"))
        return 1 / seed

    child = hpcnb.sweep("b", lambda parent_runs: parent_runs["value"].item(), 1, after="a_2")
    runs = pd.concat([hpcnb.sweep("a", save_metrics, [0, 2]), child])
    hpcnb.wait(hpcnb.submit(runs, scratch=scratch))
    with pytest.warns(UserWarning, match="a_0"):
        assert hpcnb.collect(runs, states=["done", "failed"])["value"].tolist() == [0.5, 0.5]
    assert pickle.loads(Path("results/a_2/result.pkl").read_bytes()) == "own"
    assert pickle.loads(Path("results/b_1/result.pkl").read_bytes()) == 0.5


def test_result_file_in_config_dir_is_not_a_return_value():
    write_config_file("result.pkl", "input")
    status = run_functions(lambda: 1, lambda: os._exit(0))
    assert list(status["state"]) == ["done", "failed"]
    assert hpcnb.collect(status.iloc[:1])["value"].item() == 1
    assert Path("results/f0_1/result.pkl").read_text().strip() == "input"


def test_missing_return_value_has_a_reason():
    expected_reasons = {
        lambda: os._exit(0): "exited without returning a value",
        lambda: sys.exit("no data"): "exited without returning a value: SystemExit('no data')",
        lambda: sys.exit(3): "exited without returning a value: SystemExit(3)",
        lambda: pickle.loads(b"c__main__\nRecord\n."): "'Record'; a run has only the notebook's",
        lambda: threading.Lock(): "return value, of type lock, cannot be pickled",
        lambda: (item for item in [1]): "return value, of type generator, cannot be pickled",
    }
    status = run_functions(*expected_reasons)
    assert set(status["state"]) == {"failed"} and status["exit_code"].iloc[2] == 3
    for reason, expected_reason in zip(status["reason"], expected_reasons.values(), strict=True):
        assert expected_reason in reason


def test_generator_function_is_rejected():
    def yield_rows():
        yield 1

    with pytest.raises(hpcnb.Error, match="yield_rows is a generator function"):
        run_functions(yield_rows)


def test_argument_that_partial_binds_is_not_overridden():
    def echo_arguments(seed, name, size=0, **options):
        return seed, name

    functions = (
        functools.partial(echo_arguments, name="large"),
        functools.partial(echo_arguments, 7),
    )
    status = run_functions(*functions, functools.partial(echo_arguments, seed=8))
    assert hpcnb.collect(status)["value"].tolist() == [(1, "large"), (7, "f1"), (8, "f2")]
    with pytest.raises(hpcnb.Error, match=r"size is .* bound by functools\.partial"):
        hpcnb.submit(hpcnb.sweep("g", functools.partial(echo_arguments, size=1), 1, size=[2]))


def test_output_before_a_timeout_is_in_the_log(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    status = run_functions(lambda: print("epoch 1") or time.sleep(60), walltime=4 / 3600)
    assert status["state"].item() == "timeout" and "epoch 1" in hpcnb.logs(status)["log"].item()


def test_reason_names_config_dir_for_a_file_beside_the_notebook():
    Path("data.csv").write_text("1")
    *reasons, unrelated_reason = run_functions(
        lambda: pd.read_csv("data.csv"),
        lambda: np.loadtxt("data.csv"),
        lambda: Path("data.csv").resolve().read_text(),
        lambda: Path("absent.csv").read_text(),
    )["reason"]
    assert all("; data.csv is in" in reason and "config_dir" in reason for reason in reasons)
    assert "absent.csv" in unrelated_reason and "config_dir" not in unrelated_reason
