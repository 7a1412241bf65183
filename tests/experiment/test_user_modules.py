"""The user modules that a fingerprint lists."""

import json
import subprocess
import sys

import pytest

from hpcnb.experiment.introspection.user_modules import UserModuleFinder

FILES = {
    "leaf.py": "import json, numpy\nSCALE = 2\ndef get_value(): return 1\nclass Model: pass",
    "config.py": "OPTIONS = {'sizes': [1, 2]}",
    "facade.py": "from leaf import get_value",
    "deferred.py": "def load():\n    import leaf\n    import missing_module",
    "broken.py": "def (",
    "pkg/__init__.py": "__all__ = ['exported']",
    "pkg/exported.py": "",
    "pkg/plot.py": "",
    "pkg/star.py": "from pkg import *",
    "pkg/core.py": "from . import helper\ndef run(): pass",
    "pkg/helper.py": "lazy from .inner.deep import VALUE",
    "pkg/inner/__init__.py": "",
    "pkg/inner/deep.py": "from .. import core\nVALUE = 1",
    "space/nested/tool.py": "",
    "site-packages/installed.py": "import leaf",
}
CORE = "pkg pkg.core pkg.helper pkg.inner pkg.inner.deep"
PROGRAM = """
import importlib, json, sys
sys.path.append("site-packages")
{}
from hpcnb.experiment.introspection.fingerprint import compute_fingerprint
imported_names = set(sys.modules)
fingerprint = compute_fingerprint(f)
assert not fingerprint.modules.keys() & (sys.modules.keys() - imported_names)
f()
assert compute_fingerprint(f) == fingerprint
print(json.dumps(fingerprint.modules))
"""


@pytest.mark.parametrize(
    ("source", "expected_names"),
    [
        ("import leaf\ndef f(): return leaf.get_value()", "leaf"),
        ("from leaf import get_value as f", "leaf"),
        ("import leaf\nmodel = leaf.Model()\ndef f(): return model", "leaf"),
        ("import leaf, installed, hpcnb, __main__\ndef f(): installed, hpcnb, __main__, json", ""),
        ("lazy import facade\ndef f(): return facade.get_value()", "facade leaf"),
        ("lazy from facade import get_value\ndef f(): return get_value()", "facade leaf"),
        ("lazy from leaf import SCALE\ndef f(): return SCALE", "leaf"),
        ("lazy from config import OPTIONS\ndef f(): return OPTIONS", "config"),
        ("lazy from datetime import UTC\ndef f(): return UTC", ""),
        ("lazy import leaf\ndef f(a: leaf.Model = None): return f.__annotations__", "leaf"),
        ("lazy from pkg import core\ndef f(): return core.run()", CORE),
        ("lazy import pkg.core as core\ndef f(): return core.run()", CORE),
        ("lazy import pkg.core\nlazy import pkg.plot\ndef f(): return pkg.core.run()", CORE),
        ("import pkg.core, pkg.plot\ndef f(a=None): return pkg.core.run(), a and a.plot", CORE),
        ("import pkg.core, pkg.plot\ndef f(package=pkg): return package.core.run()", CORE),
        ("def f(): import deferred", "deferred leaf"),
        ("def f(): from pkg import core", CORE),
        ("def f(): import pkg.star", "pkg pkg.exported pkg.star"),
        ("def f(): import space.nested.tool", "space.nested.tool"),
        ("def f(a=0):\n    if a: import broken", "broken"),
        ("def f(): importlib.import_module('facade')", "facade leaf"),
        ("def f(): importlib.import_module('.plot', package='pkg')", "pkg pkg.plot"),
        ("def f():\n    from importlib import import_module\n    import_module('leaf')", "leaf"),
    ],
)
def test_modules_are_found_without_importing_them(tmp_path, source, expected_names):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    output = subprocess.check_output([sys.executable, "-c", PROGRAM.format(source)], cwd=tmp_path)
    paths = {
        name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): str(tmp_path / name)
        for name in FILES
    }
    assert json.loads(output) == {name: paths[name] for name in expected_names.split()}


def test_modified_lazy_import_is_hashed_by_value(tmp_path):
    (tmp_path / "config.py").write_text(FILES["config.py"])
    source = """
lazy from config import OPTIONS
from hpcnb.experiment.introspection.fingerprint import compute_fingerprint
def f(): return OPTIONS
for size in (3, 4, 5):
    print(compute_fingerprint(f).digest)
    OPTIONS["sizes"].append(size)
"""
    output = subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path)
    assert len(set(output.split())) == 3


def test_edited_module_is_scanned_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "scanned_module.py").write_text("")
    (tmp_path / "compiled_module.so").write_bytes(b"\0")
    assert list(UserModuleFinder().find_modules(["scanned_module"])) == ["scanned_module"]
    (tmp_path / "scanned_module.py").write_text("import compiled_module")
    modules = UserModuleFinder().find_modules(["scanned_module"])
    assert modules["compiled_module"] == str(tmp_path / "compiled_module.so")
