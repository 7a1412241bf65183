"""The modules that are loaded on compute nodes."""

import subprocess
import sys

# An engine imports lazily, so each module is imported explicitly.
PROGRAM = """
import importlib, pkgutil, sys
import hpcnb.checkpoint, hpcnb.control, hpcnb.engine
for package in (hpcnb.control, hpcnb.engine):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
assert "hpcnb.engine.supervisor" in sys.modules
print({"pandas", "numpy", "matplotlib", "IPython"} & set(sys.modules))
"""


def test_engine_and_checkpoint_do_not_import_data_or_notebook_libraries():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "set()\n"
