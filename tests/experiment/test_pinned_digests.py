"""Stored digests are the same in every process, however the functions were defined."""

import json
import os
import subprocess
import sys

import pytest

from hpcnb.experiment.introspection.format1_digest import compute_format1_digest

SAMPLE = """
import abc, collections, contextlib, dataclasses, enum, functools, math, pathlib, pickle, typing
import copy, datetime, decimal, os.path, re
from random import gauss
import numpy as np, pandas as pd
lazy import colorsys
lazy import xml.dom.minidom
lazy import email.mime.text as mime_text
lazy from wave import Error as WaveError, WAVE_FORMAT_PCM

def plain(seed, scale=2.5, *arguments, flag: bool = False, **options) -> float:
    "A docstring."
    try:
        with open(os.devnull) as file:
            values = {name: len(name) for name in {"a", "bb", "ccc"} if name != file.name}
    except (OSError, ValueError) as error:
        raise RuntimeError(f"{seed!r:>{scale}} failed") from error
    match values:
        case {"a": 1, **others} if all(others):
            return math.sqrt(seed) + gauss(0, 1) + sum([1, 2][0:1])

def imports(seed):
    modules = colorsys.rgb_to_hsv, xml.dom.minidom.Node, mime_text.MIMEText
    return modules, WaveError, WAVE_FORMAT_PCM

@dataclasses.dataclass(frozen=True, order=True, slots=True)
class Point:
    x: int = 1
    tags: frozenset[str] = dataclasses.field(default_factory=frozenset)

class Pair(typing.NamedTuple):
    left: int | None
    right: str = "r"

class Options(typing.TypedDict):
    size: int

class Mode(enum.Flag):
    READ = enum.auto()
    WRITE = enum.auto()

class Color(enum.StrEnum):
    RED = "red"

class Sized[T](typing.Protocol):
    def get_size(self) -> T: ...

class Base(abc.ABC):
    limit: int = 3
    @abc.abstractmethod
    def step(self): ...

class Model(Base, Sized[int]):
    names = {"a", "b", "c", Point(1), Point(2), ("d", Color.RED)}
    def step(self): return super().step()
    @functools.cached_property
    def size(self): return 1
    @functools.cache
    def get_size(self): return 2
    @functools.singledispatchmethod
    def convert(self, value): return value

def classes(seed):
    model = copy.copy(Model())
    isinstance(seed, Base), Model.__annotations__, Pair.__annotations__, Options.__annotations__
    return model.size, model.get_size(), model.convert(1), ~Mode.READ, Mode(3), repr(Point())

@functools.singledispatch
def dispatch(value): return 0
dispatch.register(int, lambda value: 1)

@contextlib.contextmanager
def manage(): yield 1

@functools.lru_cache(maxsize=8)
def decorated(seed):
    with manage():
        return dispatch(seed) + (seed and decorated(seed - 1))

class Agent: pass
AGENTS = [Agent() for _ in range(5)]
VALUES = [
    set(AGENTS[1:]), AGENTS, pathlib.Path("a/b"), re.compile("a"), datetime.date(2020, 1, 2),
    decimal.Decimal("1.5"), collections.deque([1]), collections.Counter("aab"), range(3),
]
def values(seed): return VALUES

TABLE = pd.DataFrame({
    "a": [1.5, 2], "b": ["x", None], "c": pd.Categorical(["u", "v"]),
    "d": pd.array([1, None], "Int64"), "e": pd.to_datetime(["2020", "2021"], utc=True),
}).set_index("e")
ARRAY = np.ma.array([1.0, 2.0], mask=[0, 1])
def tables(seed):
    return TABLE.describe(), TABLE.index.is_unique, TABLE.groupby("c").size(), ARRAY.filled()
"""
REPORT = """
import json
from hpcnb.experiment.introspection.fingerprint import compute_fingerprint
def compute_digests():
    functions = plain, imports, classes, decorated, values, tables
    digests = {function.__name__: compute_fingerprint(function).digest for function in functions}
    for function in functions:
        function(1)
    return digests
print(json.dumps([compute_digests(), compute_digests()]))
"""
IPYTHON_PROGRAM = """
import sys
from IPython.core.interactiveshell import InteractiveShell
for cell in sys.argv[1:]:
    InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
"""
# A change to these digests makes users' finished runs stale.
PINNED_DIGESTS = {
    "plain": "79a70c9c23656a9ab082",
    "imports": "9988d1448983274cd21f",
    "classes": "58690d279f62eceea12d",
    "decorated": "a32ae25d6c53a13ed73f",
    "values": "b64d63bccf8c681c0f1a",
    "tables": "426d47e4797862290ec3",
}


@pytest.mark.parametrize(
    ("hash_seed", "arguments"),
    [
        (1, ["script.py"]),
        (2, ["-c", SAMPLE + REPORT]),
        (3, ["-c", IPYTHON_PROGRAM, SAMPLE, REPORT]),
        (4, ["-c", IPYTHON_PROGRAM, *SAMPLE.split("\n\n"), REPORT]),
    ],
    ids=["script", "command", "one cell", "many cells"],
)
def test_digests_are_pinned_before_and_after_a_call(tmp_path, hash_seed, arguments):
    (tmp_path / "script.py").write_text(SAMPLE + REPORT)
    environment = os.environ | {"PYTHONHASHSEED": str(hash_seed), "IPYTHONDIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment)
    assert json.loads(output.splitlines()[-1]) == [PINNED_DIGESTS] * 2


def test_format1_digest_is_pinned():
    assert compute_format1_digest([1, "a", {"b": 2.5}, {3}]) == "5d79b42e3c1ced19"
