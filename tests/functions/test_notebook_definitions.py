"""Ordinary Python works in a run, with the definitions of a script or of a real kernel."""

import textwrap

import pytest

from browser.kernels import start_kernel

DEFINITIONS = """
import abc, argparse, asyncio, collections, concurrent.futures, dataclasses, decimal, enum
import functools, inspect, logging, multiprocessing, pickle, typing
import joblib
lazy import colorsys
lazy from calendar import isleap
OFFSET = 1
def square(value): return value * value + OFFSET * isleap(4)
@functools.cache
def get_cached(value): return value
@dataclasses.dataclass(slots=True)
class Record:
    value: int
    successor: Record | None = None
    def add_offset(self): return self.value + OFFSET
class Outer:
    size: int
    color: "Color"
    class Inner: pass
class Color(enum.Enum):
    RED = 1
    def describe(self): return self.name
class Planet(enum.Enum):
    EARTH = HOME = 1, 2
    def __init__(self, mass, radius): self.mass = mass
MISSING = sentinel("MISSING")
def apply[**P](function: typing.Callable[P, int] = MISSING): return function
class Access(enum.IntFlag):
    READ = 1
    WRITE = 2
class Pair(typing.NamedTuple):
    left: int
    right: "Point" = None
class Options(typing.TypedDict):
    size: int
class Box[T](abc.ABC):
    __slots__ = ("item", "__secret")
    def get_item(self) -> T: return super().__hash__ and 1
class ModelError(Exception): pass
Point = collections.namedtuple("Point", "x y")
UserId = typing.NewType("UserId", int)
type Tree = list[Tree] | int
def annotate(record: "Record", tree: Tree, user: UserId) -> "list[Color]": pass
def use_undefined_annotation(value: Undefined): return value
def copy_by_pickle(value): return pickle.loads(pickle.dumps(value))
def map_in_pool(method, function=square):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map(function, range(3)), pool.apply(Record, (1,))
def map_in_executor():
    with concurrent.futures.ProcessPoolExecutor(1) as executor:
        return list(executor.map(get_cached, [Color.RED, Point(1, 2)]))
def set_global_and_fork():
    global OFFSET
    OFFSET = 2
    return map_in_pool("fork")[0]
async def sleep_and_return():
    await asyncio.sleep(0)
    return 1
"""
EXPECTED_VALUES = {
    "map_in_pool('fork')": "[1, 2, 5], Record(1)",
    "map_in_pool('forkserver')": "[1, 2, 5], Record(1)",
    "map_in_pool('spawn')": "[1, 2, 5], Record(1)",
    "map_in_executor()": "[Color.RED, Point(1, 2)]",
    "set_global_and_fork()": "[2, 3, 6]",
    "joblib.Parallel(2)(joblib.delayed(square)(value) for value in range(3))": "[1, 2, 5]",
    "asyncio.run(sleep_and_return())": "1",
    "sleep_and_return()": "1",
    "vars(argparse.ArgumentParser().parse_args()) == {}": "True",
}
SAME_AS_NOTEBOOK = [
    "Planet.HOME.mass, Planet.EARTH, list(Planet.__members__), copy_by_pickle(apply())",
    "copy_by_pickle([Record(1), Color.RED, Access(3), Pair(1), Point(1, 2), Outer.Inner, Box])",
    "[copy_by_pickle(item) is item for item in (square, get_cached, Record.add_offset, UserId)]",
    "repr(copy_by_pickle(ModelError(1))), Box[int]().get_item(), Color(1).describe()",
    "[repr(typing.get_type_hints(item)) for item in (Record, Outer, Pair, Options, annotate)]",
    "use_undefined_annotation(1), repr(Tree.__value__), dataclasses.astuple(Record(1))",
    "colorsys.rgb_to_hsv(0, 1, 1), get_cached(3), hasattr(Record(1), '__dict__')",
]


@pytest.fixture(params=["script", "kernel"])
def run_in_notebook(request, run_cells, setup_cell, working_directory):
    def run_in_kernel(*cells):
        with start_kernel(working_directory) as kernel:
            for cell in (setup_cell, *cells):
                kernel.run_cell(textwrap.dedent(cell))

    return run_cells if request.param == "script" else run_in_kernel


def test_run_returns_the_expected_values(run_in_notebook):
    cases = EXPECTED_VALUES | {source: source for source in SAME_AS_NOTEBOOK}
    sweeps = [f"hpcnb.sweep('f{i}', lambda: ({source}), 1)" for i, source in enumerate(cases)]
    run_in_notebook(
        DEFINITIONS,
        f"values = collect_values(pd.concat([{',\n'.join(sweeps)}]))",
        *(
            f"assert values[{index}] == ({source}), ({index}, values[{index}])"
            for index, source in enumerate(cases.values())
        ),
    )


def test_function_parameter_shares_the_namespace(run_cells):
    run_cells(DEFINITIONS, """
        df = hpcnb.sweep("f", map_in_pool, 1, method=["spawn"], function=[square, get_cached])
        assert [value[0] for value in collect_values(df)] == [[1, 2, 5], [0, 1, 2]]
    """)  # fmt: skip


def test_returned_and_pickled_instances_have_the_notebooks_class(run_cells):
    sweep_cell = """
        def save_record():
            with open("record.pkl", "wb") as file:
                pickle.dump(Record(2), file)
            return Record(1), Color.RED, Outer.Inner()
        def check_parent(parent_runs):
            return isinstance(parent_runs["value"].item()[0], Record)
        df = hpcnb.sweep("a", save_record, 1)
        df = pd.concat([df, hpcnb.sweep("b", check_parent, 1, after="a")])
        method = Record.add_offset
        (record, color, inner), is_instance = collect_values(df)
        assert type(record) is Record and color is Color.RED and type(inner) is Outer.Inner
        assert is_instance and Record.add_offset is method
        assert pickle.load(open("results/a_1/record.pkl", "rb")) == Record(2)
        assert set(hpcnb.status(df)["state"]) == {"done"}
    """
    for _ in range(2):
        run_cells(DEFINITIONS, sweep_cell)
    run_cells("assert hpcnb.collect('results')['value'][0][0].add_offset() == 2")


def test_traceback_shows_the_source_but_the_rest_of_the_cell_is_not_stored(run_in_notebook):
    run_in_notebook("""
        import pathlib
        token = "not for the ledger"
        class Model:
            def fit(self):
                return 1 / 0  # the failing line
    """, """
        # Another cell has other text on the same line numbers.
        unused = 1
        unused = 2
        def train():
            return Model().fit()
        log = hpcnb.logs(submit_and_wait(hpcnb.sweep("f", train, 1)))["log"].item()
        assert "the failing line" in log and "return Model().fit()" in log, log
        assert "hpcnb/engine" not in log, log
        paths = list(pathlib.Path("results/.hpcnb/private").iterdir())
        assert paths and not any(token.encode() in path.read_bytes() for path in paths)
    """)  # fmt: skip


def test_library_settings_reach_the_run(run_in_notebook):
    run_in_notebook("""
        import decimal, logging, sys, matplotlib.pyplot as plt, numpy as np
        def read_settings():
            logging.getLogger("model").info("fitted")
            plt.plot([1])
            return (
                str(decimal.Decimal(1) / 3), np.geterr()["over"], str(np.array([1 / 3])),
                pd.get_option("display.max_rows"), plt.rcParams["font.size"],
                sys.getrecursionlimit(),
            )
        decimal.getcontext().prec, plt.rcParams["font.size"], pd.options.display.max_rows = 3, 4, 5
        np.seterr(over="raise"), np.set_printoptions(precision=2), sys.setrecursionlimit(5000)
        logging.basicConfig(level=logging.INFO, format="<%(message)s>")
        df = hpcnb.sweep("f", read_settings, 1)
        assert collect_values(df) == [("0.333", "raise", "[0.33]", 5, 4, 5000)]
        log = hpcnb.logs(df)["log"].item()
        assert "<fitted>" in log and "hpcnb:" not in log, log
    """)


def test_module_that_autoreload_has_updated_is_accepted(setup_cell, working_directory):
    module_path = working_directory / "model.py"
    template = "import math\nK = {0}\nclass C:\n    def f(self): return math.floor({0}) + K\n"
    template += "def compute(): return C().f() + math.floor({0})\n"
    module_path.write_text(template.format(1))
    with start_kernel(working_directory) as kernel:
        kernel.run_cell(f"{setup_cell}\n%load_ext autoreload\n%autoreload 2\nimport model")
        kernel.run_cell("df = hpcnb.sweep('f', lambda: model.compute(), 1)")
        for index, source in enumerate([template.format(2), template.format(2) + "# end"]):
            module_path.write_text(source.replace("floor(2)", f"floor({index + 3})"))
            kernel.run_cell("assert collect_values(df, on_change='rerun') == [model.compute()]")
            assert kernel.capture_output("print(model.compute())") == str(8 + 2 * index)
