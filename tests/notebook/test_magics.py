import shutil
from pathlib import Path

import pytest
from jupyter_client import KernelManager


@pytest.fixture
def run_cell(working_directory):
    """A function that runs a cell in a real kernel, and returns all of its output as text."""
    manager = KernelManager(transport="ipc")
    manager.start_kernel(cwd=working_directory)
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(120)

    def run_cell(cell):
        output_parts = []

        def record_output(message):
            content = message["content"]
            output_parts.append(
                content.get("text") or content.get("data", {}).get("text/plain", "")
            )
            output_parts.extend(content.get("traceback", []))

        client.execute_interactive(cell, output_hook=record_output, timeout=90)
        return "".join(output_parts)

    run_cell("%load_ext hpcnb")
    yield run_cell
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_cell_binds_and_displays_its_frame_and_submits_only_with_the_flag(run_cell):
    assert "a_2" in run_cell("%%runlist df\n1..2 a echo $seed")
    assert run_cell("len(df)") == "2" and not Path("results").exists()
    assert "Submitted 2 runs" in run_cell("%%runlist df --submit\n1..2 a echo $seed")
    assert run_cell("set(hpcnb.wait(df).state)") == "{'done'}"
    Path("my list").write_text("7 b true")
    assert "b_7" in run_cell("%runlist 'my list'")
    assert run_cell("other = %runlist 'my list'\nother.seed.item()") == "7"

    # Errors have no traceback, and use the editor's line numbers.
    error_text = run_cell("%%runlist df\n1 a true\n3..1 b true")
    assert error_text.strip() == "UsageError: line 3: the seeds 3..1 run backwards; write 1..3"
    assert run_cell("hpcnb.parse_runlist('set x')").startswith("RunlistError: line 1")
    assert "line 2: {{ nothing }} failed: NameError" in run_cell(
        "%%runlist df\n1 a x {{ nothing }}"
    )
    assert "Warning: line 2: unknown setting" in run_cell("%%runlist df\nset colour red")
    shutil.rmtree("results")

    # Values from the notebook are passed literally, in every shell quoting context.
    run_cell("""n, rates, text = 2, [0.5, 1.5], "$(touch x) 'a' \\"b\\" # c\\n1 evil true" """)
    run_cell(
        "%%runlist df --submit\nset walltime {{ n * 2 }}\nvary rate {{ rates }}  # {{ unknown }}\n"
        """1..{{ n }} r_$rate printf '%s|' {{ text }} "{{ text }}" '{{ text }}' "$(echo {{n}})" """
    )
    assert run_cell("set(hpcnb.logs(hpcnb.wait(df)).log) == {3 * (text + '|') + '2|'}") == "True"
    assert run_cell("df.walltime.tolist(), df.rate.sum().item()") == "([4.0, 4.0, 4.0, 4.0], 4.0)"
    assert not list(Path().rglob("x"))


def test_a_functions_digest_is_unchanged_when_its_cell_is_executed_again(run_cell):
    definition_cell = "import math\nK = {'a', 'b'}\nclass P:\n    def f(self): return len(K)\n"
    definition_cell += "def f(seed, x): return math.pi * x + P().f()"
    submit_cell = "df = hpcnb.sweep('f', f, range(2), x=[0, 1]); hpcnb.wait(hpcnb.submit(df));"
    run_cell(definition_cell)
    assert "Submitted 4 runs" in run_cell(submit_cell)
    assert run_cell("hpcnb.collect(df).value.round(2).tolist()") == "[2.0, 2.0, 5.14, 5.14]"
    run_cell("\n\n" + definition_cell)
    assert "4 runs had been submitted before" in run_cell(submit_cell)


def test_update_reruns_only_the_rows_that_the_cell_changed(run_cell):
    cell = "%%runlist df --update{}\n1 a echo {}\n1 b true"
    assert "Submitted 2 new runs" in run_cell(cell.format("", "old"))
    run_cell("hpcnb.wait(df)")
    assert "Would rerun 1 run" in run_cell(cell.format(" --dry-run", "new"))
    assert "--update submits and reruns" in run_cell(cell.format(" --submit", "new"))
    run_cell(cell.format("", "new"))
    assert run_cell("hpcnb.wait(df).attempt.tolist()") == "[2, 1]"
