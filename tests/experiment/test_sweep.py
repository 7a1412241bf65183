import itertools

import numpy as np
import pandas as pd
import pytest

import hpcnb
from hpcnb import sweep
from hpcnb.experiment.frame import read_rows
from hpcnb.experiment.introspection.fingerprint import compute_fingerprint


def test_sweep_is_the_product_of_its_axes():
    frame = sweep("m_$rate", "x", range(1, 3), rate=np.array([0.1, 0.2]), size=[5], walltime=4)
    assert list(frame.index) == [
        f"m_{rate}_size-5_{seed}" for rate in (0.1, 0.2) for seed in (1, 2)
    ]
    assert frame.iloc[-1].tolist() == ["m_0.2_size-5", 2, "x", 0.2, 5, 4, "size=5"]


def test_names_do_not_change_when_an_axis_grows():
    small_sweep = sweep("m", "x", 1, k=1, file=["a/b"])
    large_sweep = sweep(
        "m", "x", 1, k=np.linspace(1, 2, 3), file=["a b", "a/b", "../a-b", "x" * 300]
    )
    assert small_sweep.index[0] in large_sweep.index and large_sweep.index.is_unique
    assert not any("/" in run or " " in run or len(run) > 80 for run in large_sweep.index)


@pytest.mark.parametrize(
    ("seeds", "axes", "expected_cause"),
    [
        (range(10**11), {}, "2,000,000"),
        (range(2000), {"x": range(2000)}, "2,000,000"),
        (itertools.count(), {}, "2,000,000"),
        ([1, 1], {}, "twice"),
        ([1.5], {}, "must be an integer"),
        (1, {"state": [1]}, "can't be a parameter"),
        (1, {"walltime": [1, "x"]}, "number of hours"),
    ],
)
def test_invalid_sweep_is_rejected(seeds, axes, expected_cause):
    with pytest.raises(hpcnb.Error, match=expected_cause):
        sweep("m", "x", seeds, **axes)


@pytest.mark.parametrize(
    ("columns", "expected_cause"),
    [
        ({"seed": [1, None]}, "row 1: a seed"),
        ({"name": ["a", "../b"]}, "row 1: .*dest_dir"),
        ({"command": ["x", None]}, "b_1: command"),
        ({"queue": ["q", "q\n#SBATCH --exclusive"]}, "b_1: queue"),
        ({"x": ["a", "\udc80"]}, "b_1: the value of x"),
        ({"host": [1, 2]}, "'host' can't be a parameter"),
    ],
)
def test_manually_built_frame_is_validated_per_row(columns, expected_cause):
    with pytest.raises(hpcnb.Error, match=expected_cause):
        read_rows(pd.DataFrame({"name": ["a", "b"], "seed": 1, "command": "x"} | columns))


def compute_source_digest(source, file_name="<cell>"):
    namespace = {"__name__": "__main__"}
    exec(compile(source, file_name, "exec"), namespace)
    return compute_fingerprint(namespace["f"]).digest


SOURCE = """
import numpy as np
SIZE, results = np.arange(3), 1
class Model:
    def step(self): return {"a", "b", "c"}
def helper(n): return n and helper(n - 1)
def f(seed, k=2): return helper(seed) + SIZE + Model().results
"""


def test_digest_ignores_source_location_and_unused_globals():
    shifted_source = "\n# a comment\n" + SOURCE.replace("np.arange(3), 1", "np.arange(3), 99")
    assert compute_source_digest(SOURCE) == compute_source_digest(shifted_source, "<another cell>")


@pytest.mark.parametrize(
    "replacement", [("(3)", "(4)"), ("n - 1", "n - 2"), ('"c"', '"d"'), ("k=2", "k=3")]
)
def test_digest_changes_with_any_referenced_object(replacement):
    assert compute_source_digest(SOURCE) != compute_source_digest(SOURCE.replace(*replacement))
