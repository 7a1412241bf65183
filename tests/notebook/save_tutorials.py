"""Execute the tutorials and save their outputs, with this machine's paths anonymized.

usage: python tests/notebook/save_tutorials.py [NOTEBOOK ...]
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from nbformat.v4 import output_from_msg

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from browser.kernels import filter_messages, start_kernel  # noqa: E402

LIVE_VIEW_TAG = "nbval-ignore-output"
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


def anonymize_text(text, temporary_directory):
    replacements = {
        rf"{re.escape(temporary_directory)}/\w+": "/scratch/you",
        re.escape(sys.prefix): "/home/you/venv",
        re.escape(str(ROOT)): "/home/you/hpcnb",
        rf"(?<![\w/+]){re.escape(str(Path.home()))}\b": "/home/you",
        rf"(?<![\w/+]){re.escape(socket.gethostname())}(?![\w/+])": "laptop",
    }
    for pattern, replacement in replacements.items():
        text = re.sub(pattern, replacement, text)
    return text


def build_outputs(messages, data_by_display_id):
    """Convert a cell's messages to outputs, merging consecutive text of the same stream."""
    outputs = []
    for message in filter_messages(messages, "stream", "display_data", "execute_result"):
        output = output_from_msg(message)
        if output.output_type != "stream":
            output.data = data_by_display_id.get(get_display_id(message), output.data)
            output.data.pop(WIDGET_MIME_TYPE, None)  # a saved notebook has no kernel
        elif outputs and outputs[-1].get("name") == output.name:
            output.text = outputs.pop().text + output.text
        outputs.append(output)
    return outputs


def get_display_id(message):
    return message["content"].get("transient", {}).get("display_id")


def save_tutorial(path, temporary_directory):
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    environment = os.environ | {
        "TMPDIR": temporary_directory,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with start_kernel(path.parent, env=environment, stderr=subprocess.DEVNULL) as kernel:
        replies = [kernel.run_cell(cell.source) for cell in cells]
        kernel.receive_messages(3)  # a live view is saved in its final state
    final_data = {
        get_display_id(message): message["content"]["data"]
        for message in filter_messages(kernel.messages, "update_display_data")
    }
    for execution_count, (cell, messages) in enumerate(zip(cells, replies, strict=True), 1):
        is_live_view = LIVE_VIEW_TAG in cell.metadata.get("tags", ())
        cell.outputs = build_outputs(messages, final_data if is_live_view else {})
        cell.execution_count = execution_count
    notebook_text = nbformat.writes(nbformat.from_dict(notebook))
    path.write_text(anonymize_text(notebook_text, temporary_directory) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(ROOT.glob("notebooks/*.ipynb")):
        with tempfile.TemporaryDirectory() as temporary_directory:
            save_tutorial(Path(name).resolve(), os.path.realpath(temporary_directory))
