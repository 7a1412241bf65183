"""Runs whose command is a Python function."""

import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hpcnb
from hpcnb import checkpoint
from programs import get_states, write_config_file

pytestmark = pytest.mark.usefixtures("working_directory")


def test_function_returns_a_scalar_row_or_table():
    offset = 10

    def run_model(seed, shape, n):
        assert type(n) is int and type(shape) is tuple
        return [seed + offset, {"a": n}, pd.DataFrame({"a": np.ones(shape)})][seed]

    runs = pd.concat(
        [hpcnb.sweep("f", run_model, range(3), shape=[(2,)], n=[4]), hpcnb.sweep("g", lambda: 1, 0)]
    )
    hpcnb.wait(hpcnb.submit(runs))
    table = hpcnb.collect(runs)
    assert table["value"].dropna().tolist() == [10, 1] and table["a"].dropna().tolist() == [4, 1, 1]
    assert table["shape"][0] == (2,) and len(hpcnb.collect("results")) == 5
    assert set(hpcnb.submit(runs)["state"]) == {"done"}
    offset = 11
    with pytest.raises(hpcnb.Error, match="the function, or something that it uses, changed"):
        hpcnb.submit(runs)


def test_function_failure_logs_a_traceback_and_resubmit_resumes_its_checkpoint():
    def run_model(seed):
        import helper

        if not (step_count := checkpoint.load(0)):
            checkpoint.stop(7)
        if not Path("../../go").exists():
            raise ValueError(f"not yet {seed}")
        return step_count + helper.X

    write_config_file("helper.py", "X = 1")
    failed_run = hpcnb.logs(hpcnb.wait(hpcnb.submit(hpcnb.sweep("f", run_model, 3)))).iloc[0]
    assert (failed_run["state"], failed_run["reason"]) == ("failed", "ValueError: not yet 3")
    assert "Traceback" in failed_run["log"] and "in run_model" in failed_run["log"]
    Path("go").touch()
    # The stored function is used, since `resubmit` receives only the dest_dir.
    assert get_states(hpcnb.wait(hpcnb.resubmit("results"))) == {"f_3": "done"}
    assert hpcnb.collect("results")["value"].item() == 8


def test_none_is_passed_but_a_missing_parameter_is_omitted():
    def format_depth(depth=5):
        return repr(depth)

    runs_with_depth = hpcnb.sweep("f", format_depth, 1, depth=[None, float("nan"), "None!", 3])
    runs = pd.concat([runs_with_depth, hpcnb.sweep("g", format_depth, 1)])
    hpcnb.wait(hpcnb.submit(runs))
    assert list(hpcnb.collect(runs)["value"]) == ["None", "nan", "'None!'", "3", "5"]


def test_function_that_exits_without_returning_fails():
    runs = hpcnb.sweep("f", lambda: exit(0), 1)
    assert get_states(hpcnb.wait(hpcnb.submit(runs))) == {"f_1": "failed"}


def test_uncallable_or_unpicklable_function_is_rejected_at_submit():
    lock = threading.Lock()
    for function, expected_message in [
        (lambda size: 1, "can't be called with"),
        (lambda: lock, "can't be sent"),
    ]:
        with pytest.raises(hpcnb.Error, match=expected_message):
            hpcnb.submit(hpcnb.sweep("f", function, 1))
    assert not Path("results").exists()
