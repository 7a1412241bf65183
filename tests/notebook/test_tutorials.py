"""Properties of the tutorials that nbval does not check."""

import re
from pathlib import Path

import nbformat
import pytest

NOTEBOOK_DIRECTORY = Path(__file__).parents[2] / "notebooks"


@pytest.mark.parametrize(
    "path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem
)
def test_a_tutorial_is_saved_with_outputs_that_need_no_kernel(path):
    notebook, text = nbformat.read(path, 4), path.read_text()
    nbformat.validate(notebook)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code_cells] == list(range(1, len(code_cells) + 1))
    assert "widget-view+json" not in text and str(NOTEBOOK_DIRECTORY.parent) not in text
    assert all(
        (NOTEBOOK_DIRECTORY / link).exists() for link in re.findall(r"\]\((\S+?\.ipynb)\)", text)
    )
    assert path.name in (NOTEBOOK_DIRECTORY.parent / "docs" / "notebook.md").read_text()


def test_the_first_tutorial_runs_the_demo():
    cells = nbformat.read(NOTEBOOK_DIRECTORY / "1-first-sweep.ipynb", 4).cells
    (runlist,) = (cell.source for cell in cells if cell.source.startswith("%%runlist"))
    demo_lines = (NOTEBOOK_DIRECTORY / "demo" / "run_list").read_text().splitlines()
    assert {line for line in demo_lines if not line.startswith("#")} <= set(runlist.splitlines())
