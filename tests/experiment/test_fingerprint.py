"""Which edits change a function's digest, and which do not."""

import functools
import itertools
import linecache
import pickle
import threading

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcnb.experiment.introspection.fingerprint import Fingerprinter, compute_fingerprint

IMPORTS = """
import abc, collections, contextlib, dataclasses, enum, functools, pathlib, random, re, typing
import numpy as np, pandas as pd
"""
CELL_NUMBERS = itertools.count()


def execute_cell(source, has_source=True):
    file_name = f"<cell {next(CELL_NUMBERS)}>"
    source = IMPORTS + source + "\n"
    if has_source:
        linecache.cache[file_name] = (len(source), None, source.splitlines(True), file_name)
    namespace = {"__name__": "__main__"}
    exec(compile(source, file_name, "exec"), namespace)
    return namespace


def compute_digest(value):
    return compute_fingerprint(value).digest


def compute_edited_digests(template, old_text, new_text, has_source):
    """Return the digests of `f`, with each text in place of the `$` in `template`."""
    sources = [template.replace("$", text) for text in (old_text, new_text)]
    return [compute_digest(execute_cell(source, has_source)["f"]) for source in sources]


VALUE = "x = $\ndef f(): return x"
CLASS = "def f(): return C\n"
DECORATOR = """
def scale(function):
    @functools.wraps(function)
    def wrapper(): return function() * $
    return wrapper
@scale
def f(): return 1
"""
SIGNIFICANT_EDITS = [
    ("def f(a): return a $ 2", "+", "-"),
    ("def f(): return $", "1", "1.0"),
    ("def f(): return $", "1", "True"),
    ("def f($): return a", "a, b", "b, a"),
    ("def f($): return a", "a", "*a"),
    ("def f(a=$): return a", "1", "2"),
    ("def f(*, a=$): return a", "1", "2"),
    ("def f(a):\n    if a:\n        a()\n$a()", "    ", "        "),
    ("def f(a): return f'{a:$}'", ".1f", ".2f"),
    ("f = [lambda: 1, lambda: 2][$]", "0", "1"),
    ("g = lambda: lambda: 1\nf = $", "g", "g()"),
    ("def make(k): return lambda: k\nf = make($)", "1", "2"),
    ("x = $\ndef f(): return [(lambda: x)() for _ in 'a']", "1", "2"),
    ("x = $\ndef f():\n    class C: y = x\n    return C", "1", "2"),
    ("def f(): return f.k\nf.k = $", "1", "2"),
    ("def g(): return f() + $\ndef f(): return g()", "1", "2"),
    ("import $ as m\ndef f(): return m", "math", "cmath"),
    ("lazy from colorsys import $ as g\ndef f(): return g", "rgb_to_hsv", "rgb_to_hls"),
    ("T = $\ndef f(a: T): pass", "int", "float"),
    (DECORATOR, "1", "2"),
    ("@functools.cache\ndef f(): return $", "1", "2"),
    ("@functools.lru_cache(typed=$)\ndef f(a): return a", "True", "False"),
    ("@contextlib.contextmanager\ndef f(): yield $", "1", "2"),
    ("@np.errstate(all=$)\ndef f(): pass", "'raise'", "'ignore'"),
    ("@functools.singledispatch\ndef f(a): pass\nf.register(int, lambda a: $)", "1", "2"),
    ("f = functools.partial(max, $)", "1", "2"),
    ("f = functools.partial(max, key=$)", "abs", "len"),
    ("class C:\n    def m(self): pass\nc = C()\nc.k = $\nf = c.m", "1", "2"),
    (CLASS + "class C: k = [$]", "1", "2"),
    (CLASS + "class C: k = {'a': $}", "1", "2"),
    (CLASS + "class C: _k = $", "np.mean", "np.median"),
    (CLASS + "class C:\n    class D: k = $", "1", "2"),
    (CLASS + "class B: k = $\nclass C(B): pass", "1", "2"),
    (CLASS + "class M(type): k = $\nclass C(metaclass=M): pass", "1", "2"),
    (CLASS + "class D:\n    def __get__(*_): return $\nclass C: k = D()", "1", "2"),
    (CLASS + "class C: k = property(None, lambda self, value: $)", "1", "2"),
    (CLASS + "class C:\n    @$\n    def m(a): pass", "staticmethod", "classmethod"),
    (CLASS + "class C:\n    @functools.cached_property\n    def m(self): return $", "1", "2"),
    (CLASS + "class C:\n    @functools.cache\n    def m(self): return $", "1", "2"),
    (CLASS + "class C:\n    m = functools.singledispatchmethod(lambda s, a: $)", "1", "2"),
    (CLASS + "class C(abc.ABC): pass\nC.register($)", "int", "str"),
    (CLASS + "@dataclasses.dataclass\nclass C: $", "a: int; b: int", "b: int; a: int"),
    (CLASS + "@dataclasses.dataclass(slots=True)\nclass C: a: int = $", "1", "2"),
    (CLASS + "@dataclasses.dataclass(order=$)\nclass C: a: int", "True", "False"),
    (CLASS + "@dataclasses.dataclass\nclass C:\n    def __repr__(self): return '$'", "a", "b"),
    (
        CLASS + "@dataclasses.dataclass\nclass C: a: int = dataclasses.field(default_factory=$)",
        "list",
        "lambda: [1]",
    ),
    (CLASS + "class C(typing.NamedTuple): a: int = $", "1", "2"),
    (CLASS + "C = collections.namedtuple('C', '$')", "a b", "b a"),
    (CLASS + "class C(typing.TypedDict): a: $", "int", "str"),
    (CLASS + "class C(enum.Enum): A = $", "1", "2"),
    (CLASS + "class C(enum.Enum): $", "A = 1; B = 2", "B = 2; A = 1"),
    (CLASS + "class C(enum.Enum):\n    A = 1\n    _missing_ = classmethod(lambda *_: $)", "1", "2"),
    ("class C: __slots__ = ('a',)\nx = C()\nx.a = $\ndef f(): return x", "1", "2"),
    ("class S(str): pass\n" + VALUE, "'a'", "S('a')"),
    ("class S(int): pass\n" + VALUE, "S(1)", "S(2)"),
    ("class S(set): pass\n" + VALUE, "S('a')", "S('b')"),
    ("class S(list): pass\n" + VALUE, "S('a')", "S('b')"),
    *[
        (VALUE, *pair)
        for pair in [
            ("[1]", "[1.0]"),
            ("[1]", "[True]"),
            ("[1]", "(1,)"),
            ("0.0", "-0.0"),
            ("'a'", "b'a'"),
            ("...", "NotImplemented"),
            ("'a' * 5000", "'a' * 5001"),
            ("10**5000", "10**5000 + 1"),
            ("[[0]] * 2", "[[0], [0]]"),
            ("dict(a=1, b=2)", "dict(b=2, a=1)"),
            ("{(1, 2), (3, 4)}", "{(1, 4), (3, 2)}"),
            ("frozendict(a=1)", "frozendict(a=2)"),
            ("collections.defaultdict(int)", "collections.defaultdict(list)"),
            ("collections.OrderedDict(a=1)", "collections.OrderedDict(a=2)"),
            ("re.compile('a')", "re.compile('a', re.I)"),
            ("pathlib.Path('a')", "pathlib.Path('b')"),
            ("random.Random(1).random", "random.Random(2).random"),
            ("np.random.default_rng(1)", "np.random.default_rng(2)"),
            ("np.sin", "np.cos"),
            ("np.power", "np.random.power"),
            ("np.dot", "np.ma.dot"),
            ("np.float32(1)", "np.float64(1)"),
            ("np.zeros(2, 'i8')", "np.zeros(2, 'f8')"),
            ("np.zeros((2, 3))", "np.zeros((3, 2))"),
            ("np.array(1.0)", "np.array(2.0)"),
            ("np.eye(3)[::2]", "np.eye(3)[::-2]"),
            ("np.array([1], 'g')", "np.array([2], 'g')"),
            ("np.array([1], 'M8[s]')", "np.array([1], 'M8[D]')"),
            ("np.array([{1}])", "np.array([{2}])"),
            ("np.array(['a' * 50], 'T')", "np.array(['b' * 50], 'T')"),
            ("np.array([(1, 2)], 'i1,f8')", "np.array([(1, 3)], 'i1,f8')"),
            ("np.ma.array([1, 2], mask=[0, 1])", "np.ma.array([1, 2], mask=[1, 0])"),
            ("pd.Series([0.1 + 0.2])", "pd.Series([0.3])"),
            ("pd.Series([1], dtype='i4')", "pd.Series([1], dtype='i8')"),
            ("pd.Series([1], name='a')", "pd.Series([1], name='b')"),
            ("pd.Series([1], index=[1])", "pd.Series([1], index=[2])"),
            ("pd.Series(['a'])", "pd.Series(['b'])"),
            ("pd.Series([1], dtype=object)", "pd.Series(['1'], dtype=object)"),
            ("pd.Series([0], dtype='Int64')", "pd.Series([None], dtype='Int64')"),
            ("pd.Categorical(['a'], ['a', 'b'])", "pd.Categorical(['a'], ['b', 'a'])"),
            ("pd.Categorical(['a'])", "pd.Categorical(['a'], ordered=True)"),
            ("pd.cut(pd.Series([1, 5]), 2)", "pd.cut(pd.Series([1, 6]), 2)"),
            ("pd.DatetimeIndex([0], tz='UTC')", "pd.DatetimeIndex([0], tz='Asia/Tokyo')"),
            ("pd.MultiIndex.from_tuples([(1, 2)])", "pd.MultiIndex.from_tuples([(1, 3)])"),
            ("pd.DataFrame({'a': [1]})", "pd.DataFrame({'b': [1]})"),
            ("pd.DataFrame({'a': [1]})", "pd.DataFrame({'a': [1]}).rename_axis('i')"),
        ]
    ],
    ("x = pd.DataFrame()\nx.attrs['k'] = $\ndef f(): return x", "1", "2"),
]
INSIGNIFICANT_EDITS = [
    ("$def f(): return 1", "", "\n\n# a comment\n"),
    ("def f(a): return $", "[a,1,'b']", '[\n    a,  # a comment\n    (0x1),\n    "b",\n]'),
    ("def f():\n    $\n    return 1", "", "'A docstring.'"),
    ("def f():\n    $", "pass", "'A docstring.'"),
    ("def f():\n    def g():\n        $\n        return 1\n    return g", "", "'A docstring.'"),
    ("$\ndef f():\n    class C:\n        $\n        k = 1\n    return C", "", "'A docstring.'"),
    (CLASS + "class C:\n    $\n    k = 1", "", "'A docstring.'"),
    (CLASS + "@dataclasses.dataclass\nclass C:\n    $\n    k: int", "", "'A docstring.'"),
    (CLASS + "class C:\n    @property\n    def k(self): '$'", "a", "b"),
    (CLASS + "class C:\n    @functools.cached_property\n    def k(self): '$'", "a", "b"),
    (CLASS + "class C: $", "a = 1; b = 2", "b = 2; a = 1"),
    ("@functools.cache\ndef f(): '$'", "a", "b"),
    ("@np.vectorize\ndef f(a): '$'", "a", "b"),
    ("unused = $\ndef f(a): return a.unused", "1", "2"),
    ("x = $\ndef f():\n    global x\n    x = 0", "1", "2"),
    ("$import colorsys\ndef f(): return colorsys", "", "lazy "),
    ("from random import gauss\nrandom.seed($)\ndef f(): return gauss", "1", "2"),
    ("from numpy.random import rand\nnp.random.seed($)\ndef f(): return rand", "1", "2"),
    (VALUE, "{0, 8, 16}", "set([16, 8, 0])"),
    (VALUE, "[(1, 2)] * 2", "[tuple([1, 2]), tuple([1, 2])]"),
    (VALUE, "np.arange(6).reshape(2, 3)", "np.asfortranarray(np.arange(6).reshape(2, 3))"),
    (VALUE, "np.arange(6)[::2]", "np.array([0, 2, 4])"),
    (VALUE, "pd.DataFrame([[1, 2]], columns=['a', 'b'])", "pd.DataFrame({'a': [1]}).assign(b=2)"),
]


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize(("template", "old_text", "new_text"), SIGNIFICANT_EDITS)
def test_edit_changes_digest(template, old_text, new_text, has_source):
    old_digest, new_digest = compute_edited_digests(template, old_text, new_text, has_source)
    assert old_digest != new_digest
    assert compute_edited_digests(template, old_text, old_text, has_source) == [old_digest] * 2


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize(("template", "old_text", "new_text"), INSIGNIFICANT_EDITS)
def test_edit_does_not_change_digest(template, old_text, new_text, has_source):
    old_digest, new_digest = compute_edited_digests(template, old_text, new_text, has_source)
    assert old_digest == new_digest


def test_source_that_was_edited_after_loading_is_not_used(tmp_path):
    def load_function(name, source, current_source):
        (tmp_path / name).write_text(current_source)
        namespace = {"__name__": "__main__"}
        exec(compile(source, tmp_path / name, "exec"), namespace)
        return namespace["f"]

    old_source, new_source = "def f(): return 1\n", "def f(): return 2\n"
    edited_digest = compute_digest(load_function("a.py", old_source, new_source))
    assert edited_digest != compute_digest(load_function("b.py", new_source, new_source))
    shifted_digest = compute_digest(load_function("c.py", old_source, "# comment\n" + old_source))
    assert shifted_digest == compute_digest(load_function("d.py", old_source, old_source))


def test_unpicklable_value_has_a_digest_of_its_other_state():
    class Connection:
        def __init__(self, port):
            self.port, self.lock, self.rows = port, threading.Lock(), (row for row in ())

        def __reduce__(self):
            raise RuntimeError

    assert compute_digest(Connection(1)) == compute_digest(Connection(1))
    assert compute_digest(Connection(1)) != compute_digest(Connection(2))


def test_cycle_through_hashable_objects_has_a_digest():
    source = "class C:\n    def __hash__(self): return 0\nf = C()\nf.other = (f, $)"
    assert len(set(compute_edited_digests(source, "1", "2", True))) == 2


SCALARS = (
    st.none() | st.booleans() | st.integers(-2, 2) | st.floats(-1, 1) | st.text("ab", max_size=2)
)
VALUES = st.recursive(
    SCALARS,
    lambda children: (
        st.lists(children, max_size=3)
        | st.tuples(children, children)
        | st.dictionaries(SCALARS, children, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=100)
@given(st.lists(VALUES, min_size=2, max_size=6))
def test_digests_are_equal_exactly_if_literals_are(values):
    literals = list(map(repr, values))
    digests = [compute_digest(eval(literal)) for literal in literals]
    assert len(set(literals)) == len(set(digests))
    assert digests == [compute_digest(pickle.loads(pickle.dumps(eval(text)))) for text in literals]


def build_nested_value(wrap, leaf, depth):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), leaf)


@pytest.mark.parametrize(
    ("wrap", "depth"),
    [
        (lambda inner: (inner, inner), 200),
        (lambda inner: [inner], 20_000),
        (lambda inner: frozenset({frozenset({inner, 1}), frozenset({inner, 2})}), 200),
        (lambda inner: lambda left=inner, right=inner: 0, 2000),
    ],
)
def test_shared_and_deep_graphs_are_hashed_to_their_leaves(wrap, depth):
    digests = {compute_digest(build_nested_value(wrap, leaf, depth)) for leaf in (8, 8, 9)}
    assert len(digests) == 2


def test_many_partials_share_the_work_on_their_function():
    class CountedValue:
        def __reduce__(self):
            reductions.append(self)
            return int, ()

    namespace, reductions = execute_cell("def f(a): return x[a]"), []
    function, namespace["x"] = namespace["f"], CountedValue()
    partials = (functools.partial(function, index) for index in range(2000))
    fingerprints = list(map(Fingerprinter().compute_fingerprint, partials))
    assert len(reductions) == 1
    assert len({fingerprint.digest for fingerprint in fingerprints}) == 2000
    assert fingerprints[7] == compute_fingerprint(functools.partial(function, 7))


@pytest.mark.parametrize("has_source", [True, False])
def test_strings_are_those_that_can_be_paths(has_source):
    source = """
paths = {"key": [pathlib.Path("/data/global.csv")]}
table = pd.DataFrame({"column": ["cell", ["nested cell"]]}), np.array(["element"], object)
invalid = "a\\nb", "a\\0b", "a" * 4097, ""
def make(directory):
    def load(first, second="default.csv"):
        "docstring"
        return paths, table, invalid, directory, lambda: open("*.txt")
    return load
f = functools.partial(make("closure"), "argument.csv")
"""
    assert compute_fingerprint(execute_cell(source, has_source)["f"]).strings == {
        "key", "/data/global.csv", "default.csv", "*.txt", "closure", "argument.csv",
    }  # fmt: skip
    assert compute_fingerprint(pd.Series(np.array(["cell"]))).strings == set()


def test_absolute_paths_are_kept_when_strings_are_capped():
    strings = compute_fingerprint([*(f"-{index}" for index in range(11_000)), "/z"]).strings
    assert len(strings) == 10_000
    assert "/z" in strings
