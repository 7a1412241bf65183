"""What the notebook changes in a user's module reaches the run, and is part of its digest."""

import pytest

MODULE = """
import dataclasses, functools, logging, threading, time
import numpy as np
from settings import CONFIG
print("imported")
logging.getLogger("model").addHandler(logging.FileHandler("model.log", "w"))
SCALE, UNUSED, WEIGHT = 1, 1, None
GRID, START_TIME, LOCK = np.zeros(2), time.time(), threading.Lock()
STATISTICS = {"calls": 0}
_table, _squares = None, {}

@dataclasses.dataclass(frozen=True)
class Options:
    depth: int = 1
OPTIONS = Options()

class Model:
    rate = 1
    _instances = []
    def __init__(self): self.rate, self._memo = self.rate, {}
    def predict(self): return self._memo.setdefault(0, 1) * self.rate
    def get_bias(self): return 0
    @functools.cached_property
    def size(self): return 1
    @classmethod
    def create(cls):
        cls._instances.append(1)
        return cls()
MODEL = Model()

def memoize(function):
    results = {}
    def wrapper(value):
        if value not in results:
            results[value] = function(value)
        return results[value]
    return wrapper
@memoize
def double(value): return 2 * value
@functools.cache
def triple(value, memo={}): return memo.setdefault(value, 3 * value)
def get_offset(offset=0): return offset
def set_weight(weight):
    global WEIGHT
    WEIGHT = weight

def compute():
    global _table
    with LOCK:
        if _table is None:
            _table = threading.Lock()
    squares = _squares
    squares[2] = 4
    STATISTICS["calls"] += 1
    return (
        SCALE, WEIGHT, CONFIG["rate"], GRID.sum(), OPTIONS.depth, Model.create().predict(),
        MODEL.predict(), MODEL.size, MODEL.get_bias(), double(1), triple(1), get_offset(),
        START_TIME > 0,
    )
"""
SWEEP_CELL = """
import functools, importlib, threading, model, settings
df = hpcnb.sweep("f", lambda: model.compute(), 1)
"""


@pytest.fixture(autouse=True)
def module_path(working_directory):
    (working_directory / "settings.py").write_text("CONFIG = dict(rate=1)")
    (working_directory / "model.py").write_text(MODULE)
    return working_directory / "model.py"


def test_each_modification_reaches_the_run_and_makes_it_stale(run_cells):
    statements = [
        "model.SCALE = 5",
        "settings.CONFIG.update(rate=2)",
        "model.GRID[0] = 3",
        "model.set_weight(4)",
        "model.OPTIONS = model.Options(6)",
        "model.Model.rate = 7",
        "model.MODEL.rate = 8",
        "model.get_offset.__defaults__ = (9,)",
        "old = model.get_offset\nmodel.get_offset = functools.wraps(old)(lambda: old() + 1)",
        "model.Model.get_bias = lambda self: 11",
        "model.double = model.triple",
    ]
    check_cell = """
        assert get_state(df) == "stale"
        values.append(collect_values(df, on_change="rerun")[0])
        assert values[-1] == model.compute() != values[-2], values
    """
    cells = [cell for statement in statements for cell in (statement, check_cell)]
    run_cells(SWEEP_CELL, "values = collect_values(df)", *cells)
    run_cells(SWEEP_CELL, *statements, "assert get_state(df) == 'done'")


def test_caches_and_unused_variables_are_not_modifications(run_cells):
    run_cells(SWEEP_CELL, "collect_values(df)")
    run_cells(SWEEP_CELL, """
        expected = model.compute()
        model.UNUSED = threading.Lock()
        model.logging.getLogger("model").warning("kept")
        assert get_state(df) == "done"
        assert open("model.log").read() == "kept\\n"
        assert collect_values(df, dest_dir="other") == [expected]
    """)  # fmt: skip


def test_second_import_deletes_none_of_the_notebooks_files(run_cells):
    with open("cleaner.py", "w") as file:
        file.write("import os, shutil\nSCALE = 1\nshutil.rmtree('plots', ignore_errors=True)")
    run_cells("""
        import os, cleaner
        os.makedirs("plots/kept")
        cleaner.SCALE = 2
        assert collect_values(hpcnb.sweep("f", lambda: cleaner.SCALE, 1)) == [2]
        assert os.path.isdir("plots/kept")
    """)


def test_order_of_a_set_is_the_notebooks_and_makes_no_run_stale(run_cells, monkeypatch):
    with open("labels.py", "w") as file:
        file.write("NAMES = list(set('abcdefgh'))")
    sweep_cell = """
        import os, labels
        os.environ["PYTHONHASHSEED"] = "3"  # for the child processes
        df = hpcnb.sweep("f", lambda: labels.NAMES, 1)
    """
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    run_cells(sweep_cell, "assert collect_values(df) == [labels.NAMES]")
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    run_cells(sweep_cell, "assert get_state(df) == 'done'")


def test_modification_reaches_a_parameter_and_a_nested_run(run_cells):
    run_cells(SWEEP_CELL, """
        model.SCALE = model.Model.rate = 5
        def submit_child(estimator):
            hpcnb.submit(hpcnb.sweep("child", lambda: model.SCALE, 1))
            return type(estimator).rate
        submit_and_wait(hpcnb.sweep("parent", submit_child, 1, estimator=[model.MODEL]))
        assert hpcnb.collect(hpcnb.wait("results"))["value"].tolist() == [5, 5]
    """)  # fmt: skip


def test_unpicklable_modification_is_rejected_by_name(run_cells):
    run_cells(SWEEP_CELL, """
        model.SCALE = threading.Lock()
        with pytest.raises(hpcnb.Error, match="model.SCALE"):
            hpcnb.submit(df)
    """)  # fmt: skip


def test_function_that_was_edited_after_import_is_rejected_until_it_is_reloaded(run_cells):
    run_cells(SWEEP_CELL, """
        source = open("model.py").read()
        open("model.py", "w").write("# a comment\\n" + source.replace("WEIGHT = weight", "pass"))
        collect_values(df)
        open("model.py", "w").write(source.replace("3 * value", "30 * value"))
        assert get_state(df) == "stale"
        with pytest.raises(hpcnb.Error, match=r"model.triple, .*importlib.reload\\(model\\)"):
            hpcnb.update_runs(df)
        importlib.reload(model)
        assert collect_values(df, on_change="rerun") == [model.compute()]
    """)  # fmt: skip
