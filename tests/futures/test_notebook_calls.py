"""Calls of a notebook's functions, whose globals and modules change between the calls."""

import subprocess
import sys
from pathlib import Path

CELLS = """
import hpcnb, model
from pathlib import Path
offset, table = 1, [1]
def get_offset():
    return offset
def add_offset(value):
    return value + get_offset()
def read_table():
    return table[0]
def append_line():
    Path("log.txt").write_text(Path("log.txt").read_text() + "b")

Path("log.txt").write_text("a")
with hpcnb.Executor() as executor:
    pending = [executor.submit(add_offset, 10), executor.submit(read_table)]
    offset = table[0] = 2
    pending += [executor.submit(add_offset, 10), executor.submit(read_table)]
    model.SCALE = 3
    pending += [executor.submit(model.scale_value, 2), executor.submit(append_line)]
assert [future.result() for future in pending] == [11, 1, 12, 2, 6, None]
assert Path("log.txt").read_text() == "ab"
status = hpcnb.status("results").loc[[pending[4].run]]
assert "model" in hpcnb.get_provenance(status).to_csv()
"""


def test_each_call_has_the_notebooks_state_at_its_submission(working_directory):
    Path("model.py").write_text("SCALE = 1\ndef scale_value(value):\n    return SCALE * value\n")
    process = subprocess.run([sys.executable, "-c", CELLS], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
