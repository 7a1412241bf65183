"""The widgets and the syntax highlighting, end to end in JupyterLab."""

import re
from pathlib import Path

import pytest
from jupyter_core.paths import jupyter_data_dir, jupyter_path
from playwright.sync_api import expect

from support import require_dependency

pytestmark = pytest.mark.xdist_group("browser")  # so that they share a server
PROGRAM = """
until [ -e ../../release-$1 ]; do sleep 0.1; done
if [ $1 = 2 ] && [ ! -e ../../fixed ]; then
    echo '<script>window.ran = 1</script><img src=x onerror="window.ran = 1"> $a$ crashed'
    exit 1
fi
"""
SWEEP_CELL = """%%runlist df
set backend local  # no cluster
set slots 4
vary rate 0.1
1..4 mut_$rate sh program $seed "at $rate"
0 report true
after report mut_*"""
COMPARISON_CELL = """from hpcnb import sim
hosts = sim.hosts(2, cpus=16)
trace = sim.generate(60, hosts, load=1.2, users=3, seed=1)
sim.compare({policy: sim.simulate(trace, hosts, policy=policy) for policy in ("fifo", "easy")})"""
TELEMETRY_CELL = """import os, time, hpcnb
with hpcnb.telemetry.record("use", interval=0.1) as recording:
    sum(range(10**7))
    time.sleep(0.5)
recording.load()"""


def test_a_sweep_is_submitted_controlled_and_saved_as_a_static_copy(lab):
    page = lab.page
    (lab.directory / "config").mkdir()
    (lab.directory / "config" / "program").write_text(PROGRAM)
    blocking_cell = "import os, time\nwhile not os.path.exists('unblock'): time.sleep(0.1)"
    lab.create_notebook(
        "%load_ext hpcnb", SWEEP_CELL, "hpcnb.submit(df)\nhpcnb.progress(df)", blocking_cell
    )
    lab.start_cells(0, 1, 2, 3)
    view, static_copy = page.locator(".hpcnb-live"), page.locator(".hpcnb-static")
    expect(view).to_contain_text("4 running")
    expect(static_copy).to_be_hidden()

    for seed, expected_text in ((1, "1 of 5 done"), (2, "1 failed"), (3, "2 of 5 done")):
        (lab.directory / f"release-{seed}").touch()
        expect(view).to_contain_text(expected_text)
    expect(lab.get_cell(3).locator(".jp-InputPrompt")).to_have_text("[*]:")
    (lab.directory / "unblock").touch()

    map_bounds = view.locator("[data-pick='square 0']").bounding_box()
    page.mouse.click(
        map_bounds["x"] + map_bounds["width"] * 7 / 8, map_bounds["y"] + map_bounds["height"] / 2
    )
    view.get_by_role("button", name="Cancel 1 run").click()
    expect(view).to_contain_text("Cancel 1 run?")
    lab.save_screenshots(view, "cancel")
    view.get_by_role("button", name="Yes, cancel 1 run").click()
    expect(view).to_contain_text("2 cancelled")

    view.locator("[data-pick^=cause]", has_text="crashed").click()
    expect(view.locator(".hpcnb-log")).to_contain_text("<script>window.ran = 1</script><img")
    expect(view.get_by_role("button", name="Resubmit 1 run")).to_be_enabled()
    expect(static_copy).to_contain_text('"window.ran = 1"> $a$ crashed')
    assert page.evaluate("window.ran") is None

    for name in ("fixed", "release-4"):
        (lab.directory / name).touch()
    view.get_by_role("combobox").select_option(label="all runs")
    view.get_by_role("button", name="Resubmit 3 runs").click()
    expect(view).to_contain_text("5 of 5 done")
    view.get_by_placeholder("names").fill("*_2")
    page.keyboard.press("Enter")
    view.get_by_role("tab", name="Attempts").click()
    expect(view.locator("table")).to_contain_text("mut_0.1_2_bak")
    lab.save_screenshots(view, "attempts")

    expect(static_copy).to_contain_text("5 of 5 done")
    reopen_notebook(lab)
    expect(static_copy).to_contain_text(re.compile(r"5 of 5 done.*As of 20\d\d-", re.DOTALL))
    lab.save_screenshots(lab.get_cell(2), "static-dashboard")


def reopen_notebook(lab):
    """Save the notebook, and open it again without its kernel."""
    lab.execute_command("docmanager:save")
    lab.stop_kernel()
    lab.open_file("test.ipynb")
    disconnected_widgets = lab.page.get_by_text("model not found")
    disconnected_widgets.first.wait_for(state="attached")
    expect(disconnected_widgets.locator("visible=true")).to_have_count(0)
    expect(lab.page.locator(".hpcnb-live")).to_have_count(0)
    for static_copy in lab.page.locator(".hpcnb-static").all():
        expect(static_copy).to_be_visible()


def expect_image_change(image, action):
    previous_source = image.get_attribute("src")
    action()
    expect(image).not_to_have_attribute("src", previous_source)


def test_comparison_and_telemetry_views_are_interactive_and_have_static_copies(lab):
    page = lab.page
    lab.create_notebook(COMPARISON_CELL, TELEMETRY_CELL)
    lab.start_cells(0, 1)
    compare, telemetry = (lab.get_cell(number).locator(".hpcnb-live") for number in (0, 1))
    expect(compare.locator("tr", has_text="tasks_run").first).to_contain_text("60")
    expect(telemetry).to_contain_text("Next request")
    lab.save_screenshots(compare, "compare")
    compare.get_by_role("combobox").select_option(label="user2")
    expect(compare).to_contain_text("the jobs of user2")
    expect(compare.locator("tr", has_text="tasks_run").first).not_to_contain_text("60")
    compare.get_by_role("tab", name="Hosts and queue").click()
    expect_image_change(compare.locator("img:visible"), compare.locator(".noUi-base").click)
    lab.save_screenshots(compare, "compare-hosts")

    lab.save_screenshots(telemetry, "telemetry")
    telemetry.get_by_role("tab", name="By node").click()
    expect_image_change(
        telemetry.locator("img:visible"),
        lambda: telemetry.get_by_role("combobox").select_option(label="Memory (GB)"),
    )

    reopen_notebook(lab)
    expect(page.locator(".hpcnb-static")).to_contain_text(["the jobs of user2", "Next request"])
    lab.save_screenshots(lab.get_cell(1), "static-telemetry")


def test_an_untrusted_tutorial_shows_its_dashboard(lab):
    name = "2-checkpoints-and-resubmit.ipynb"
    (lab.directory / name).write_bytes(
        (Path(__file__).parents[2] / "notebooks" / name).read_bytes()
    )
    lab.open_file(name)
    static_copy = lab.page.locator(".hpcnb-static")
    expect(static_copy).to_contain_text("no space left on device")
    assert static_copy.locator("style").count() == 0
    assert static_copy.locator("[title='5 done']").first.bounding_box()["width"] > 300
    assert static_copy.get_by_alt_text("Run map").bounding_box()["width"] > 50
    lab.save_screenshots(static_copy, "untrusted")


def get_token_colours(editor):
    """Return the colour of each highlighted token."""
    return dict(
        editor.locator(".cm-line span").evaluate_all(
            "spans => spans.map(span => [span.textContent, getComputedStyle(span).color])"
        )
    )


def test_run_lists_are_highlighted_in_cells_and_files(lab):
    # The server does not use the user's data directory, since JUPYTER_DATA_DIR is overridden.
    extension_paths = map(Path, jupyter_path("labextensions", "jupyterlab-runlist"))
    is_installed = any(
        path.exists() and not path.is_relative_to(Path(jupyter_data_dir(), "labextensions"))
        for path in extension_paths
    )
    require_dependency(is_installed, "`pip install ./extensions/jupyterlab-runlist`")
    lab.create_notebook(SWEEP_CELL, "import os\nafter = 1")
    expect(lab.get_cell(0).locator(".cm-line span", has_text="1..4")).to_have_text("1..4")
    runlist_colours, python_colours = (
        get_token_colours(lab.get_cell(0)),
        get_token_colours(lab.get_cell(1)),
    )
    assert (
        runlist_colours["set"]
        == runlist_colours["vary"]
        == runlist_colours["after"]
        == python_colours["import"]
    )
    assert (
        runlist_colours["1..4"] == python_colours["1"]
        and python_colours.get("after") != python_colours["import"]
    )
    assert (
        len({runlist_colours[text] for text in ("set", "1..4", "$seed", "mut_", "# no cluster")})
        == 5
    )
    lab.save_screenshots(lab.get_cell(0), "highlighting")

    lab.get_cell(1).locator(".cm-line").first.click()
    lab.page.keyboard.press("Home")
    lab.page.keyboard.insert_text("%%runlist\n")
    keyword = lab.get_cell(1).locator(".cm-line span", has_text="after")
    expect(keyword).to_have_css("color", python_colours["import"])

    (lab.directory / "run_list").write_text(SWEEP_CELL.partition("\n")[2])
    lab.page.evaluate(
        "path => jupyterapp.commands.execute('docmanager:open', {path}).then(() => null)",
        f"{lab.directory.name}/run_list",
    )
    keyword = lab.page.locator(".jp-FileEditor .cm-line span", has_text="vary")
    expect(keyword).to_have_css("color", python_colours["import"])
