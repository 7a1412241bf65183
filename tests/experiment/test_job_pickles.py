"""The pickles that carry a function to a job."""

import io
import os
import pickle
import subprocess
import sys

import pytest

from hpcnb.experiment.functions import pickle_for_job
from hpcnb.experiment.pickling import read_pickled_python_version

WRITER = """
import functools, sys
from hpcnb.experiment.functions import pickle_for_job
{}
sys.stdout.buffer.write(pickle_for_job(f, "f"))
"""
READER = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
print(pickle.load(sys.stdin.buffer)())
"""


@pytest.mark.parametrize(
    "source",
    [
        "lazy import colorsys\ndef f(): return int(colorsys.ONE_THIRD * 24)",
        "lazy from calendar import AUGUST as month\ndef f(): return int(month)",
        "lazy import xml.dom.minidom as dom\ndef f(): return dom.Node.COMMENT_NODE",
        "lazy import xml.dom.minidom, xml.sax\ndef f(): return xml.dom.minidom.Node.COMMENT_NODE",
        "lazy import xml.dom.minidom\nxml\ndef f(): return xml.dom.minidom.Node.COMMENT_NODE",
        "lazy import os.path, json.tool\ndef f(): return json.tool.main and len(os.path.sep) * 8",
        "lazy from calendar import isleap\nisleap\ndef f(): return isleap(4) * 8",
        "lazy import missing_module\ndef f(a=8): return a or missing_module.value",
        "@functools.cache\ndef f(n=6): return n if n < 2 else f(n - 1) + f(n - 2)",
        "@functools.lru_cache(8)\ndef g(): pass\ndef f(): return g.cache_info().maxsize",
        "class C:\n    @functools.cache\n    def m(self, a: int): return a\nf = lambda: C().m(8)",
        "class C:\n    @functools.cached_property\n    def k(self): return 8\nf = lambda: C().k",
        "@functools.singledispatch\ndef f(a=''): return f(4)\nf.register(int, lambda a: a * 2)\n"
        "f = functools.partial(lambda g: g(4), f)",
        "steps = len, getattr, [].append, dict.fromkeys\ndef f(): return steps[0](steps) * 2",
        "x = 8\ndef f():\n    class C: k = x\n    return C.k",
        "import random\nfrom random import random as draw\n"
        "def f(): return (random.seed(1) or draw() == random.Random(1).random()) * 8",
    ],
)
def test_function_runs_in_another_process(source):
    data = subprocess.check_output([sys.executable, "-c", WRITER.format(source)])
    assert subprocess.check_output([sys.executable, "-c", READER], input=data) == b"8\n"


def test_version_does_not_depend_on_import_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", ["/usr/lib/python311.zip", *sys.path])
    data = pickle_for_job(1, "value")
    (tmp_path / "file").write_bytes(data)
    assert read_pickled_python_version(tmp_path / "file") == "{}.{}".format(*sys.version_info)
    file = io.BytesIO(data)
    assert [pickle.load(file), pickle.load(file)] == [list(map(os.path.abspath, sys.path)), 1]


@pytest.mark.parametrize(
    ("data", "expected_version"),
    [
        (pickle.dumps(["/a/lib/python3.9/site-packages", "/usr/lib/python311.zip"]), "3.11"),
        (pickle.dumps(["/a/lib/python3.9/site-packages", "/usr/lib64/python3.12"]), "3.12"),
        (pickle.dumps(["/a/lib/python3.13t/site-packages"]), "3.13"),
        (pickle.dumps(["/home/user"]), ""),
        (pickle.dumps(os.getcwd), ""),
        (b"", ""),
    ],
)
def test_format1_version_is_inferred_from_import_path(tmp_path, data, expected_version):
    (tmp_path / "file").write_bytes(data + b"not a pickle")
    assert read_pickled_python_version(tmp_path / "file") == expected_version
