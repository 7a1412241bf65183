"""The dashboard widget, on real experiments and task servers."""

import re
import subprocess
import sys
import time

import pytest

import hpcnb
from programs import RANDOM_WALK_PROGRAM, get_states, run_experiment, write_config_file
from support import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")
WAIT_FOR_RELEASE = "until [ -e ../../release ]; do sleep 0.05; done"


@pytest.fixture
def open_dashboard(working_directory, monkeypatch):
    """`hpcnb.progress` with a short refresh interval. The views are closed after the test."""
    monkeypatch.setattr("hpcnb.notebook.progress.REFRESH_SECONDS", 0.05)
    views = []

    def open_dashboard(where, **options):
        views.append(hpcnb.progress(where, **options))
        return views[-1]

    yield open_dashboard
    for view in views:
        view.close()


def strip_tags(html):
    return " ".join(re.sub(r"<[^>]*>", " ", html).split())


def get_card_text(view, name):
    with view._lock:  # a refresh updates the widgets one by one, in the poller's thread
        return strip_tags(view.cards[name].value)


def click_target(view, target):
    view.click_input.value = f"{target} {time.monotonic()}"


def open_tab(view, title):
    """Select one of the inspector's tabs, and return its HTML."""
    tabs = view.inspector.tabs
    with view._lock:
        tabs.selected_index = tabs.titles.index(title)
        return tabs.children[tabs.selected_index].value


def click_dialog_button(view, label_prefix):
    buttons = wait_until(lambda: view.actions.dialog_buttons.children)
    next(button for button in buttons if button.description.startswith(label_prefix)).click()


def test_failures_are_grouped_by_their_last_log_line(open_dashboard):
    write_config_file("x", "echo step $1; echo $2 at $1.5; exit 1")
    run_experiment(
        "1..3 a sh x $seed NaN\n4..5 b sh x $seed Full\n6 b sh x 6 NaN\n"
        "1 c exit 3\n1 d true\nafter d c"
    )
    view = open_dashboard("results")
    assert re.fullmatch(
        "Failures by cause 4 failed in 2 conditions NaN at 1.5 2 failed in b Full at 4.5 "
        r"1 failed in c .*status 3 1 blocked in d depends on c_1 \(failed\)",
        get_card_text(view, "failures"),
    )
    click_target(view, "cause 1")
    assert view.selected.index.tolist() == ["b_4", "b_5"] and "step 4" in open_tab(view, "Log")
    assert not view.refresh()


def test_a_cause_shows_a_functions_exception_and_an_exit_status_other_than_1(open_dashboard):
    def raise_error(seed):
        raise ValueError("invalid rate")

    hpcnb.wait(hpcnb.submit(hpcnb.sweep("f", raise_error, [1])))
    run_experiment("1 a echo diverged; exit 3")
    card_text = get_card_text(open_dashboard("results"), "failures")
    assert card_text.count("ValueError: invalid rate") == 2  # the reason, and the last log line
    assert "1 failed in a the command exited with status 3 diverged" in card_text


def test_only_the_selection_is_resubmitted_and_with_the_new_settings(
    open_dashboard, working_directory
):
    df = run_experiment("1..3 a echo try; test -e ../../fixed")
    (working_directory / "fixed").touch()
    view = open_dashboard(df)
    actions = view.actions
    view.selector.pattern_input.value = "a_1, *3"
    assert actions.resubmit_button.description == "Resubmit 2 runs"
    actions.settings_input.value = "walltime=soon"
    actions.resubmit_button.click()
    wait_until(
        lambda: "walltime" in actions.dialog_message.value and not actions.resubmit_button.disabled
    )
    actions.settings_input.value = "walltime=8"
    actions.resubmit_button.click()
    wait_until(lambda: repr(view) == "results: 2 done, 1 failed")
    assert hpcnb.status(df)["walltime"].fillna(0).tolist() == [8, 0, 8]
    attempts_text = strip_tags(open_tab(view, "Attempts"))
    assert re.search("1 1 failed .* a_1_bak try 2 1 done .* a_1 try", attempts_text)


@pytest.mark.parametrize(
    ("button_label", "expected_state"),
    [("Run with the changes", "done"), ("Run as submitted", "failed")],
)
def test_resubmit_prompts_when_config_files_have_changed(
    open_dashboard, button_label, expected_state
):
    write_config_file("x", "exit 1")
    view = open_dashboard(run_experiment("1 a sh x"))
    actions = view.actions
    write_config_file("x", "exit 0")
    actions.resubmit_button.click()
    wait_until(lambda: "have changed" in actions.dialog_message.value and not actions.is_busy)
    click_dialog_button(view, button_label)
    wait_until(lambda: not actions.is_busy)
    assert hpcnb.wait("results").iloc[0][["state", "attempt"]].tolist() == [expected_state, 2]


def test_cancel_requires_confirmation_and_applies_to_the_confirmed_runs(open_dashboard):
    runlist = f"1..2 a {WAIT_FOR_RELEASE}\n1 b {WAIT_FOR_RELEASE}"
    df = hpcnb.submit(hpcnb.parse_runlist(runlist), slots=3)
    view = open_dashboard(df)
    wait_until(lambda: repr(view) == "results: 3 running")
    click_target(view, "condition 0")
    view.actions.cancel_button.click()
    click_dialog_button(view, "No")
    assert set(hpcnb.status(df)["state"]) == {"running"}
    view.actions.cancel_button.click()
    click_target(view, "condition 1")
    click_dialog_button(view, "Yes, cancel 2 runs")
    wait_until(lambda: repr(view) == "results: 2 cancelled, 1 running")
    assert get_states(hpcnb.status(df))["b_1"] == "running"


def test_progress_and_remaining_time_are_read_from_a_running_log(open_dashboard):
    runlist = f"1 a echo 'UD: 250 Gen: 9 Orgs: 60'; {WAIT_FOR_RELEASE}"
    view = open_dashboard(hpcnb.submit(hpcnb.parse_runlist(runlist)), updates=1000)
    wait_until(lambda: get_card_text(view, "running") == "Running a_1 25%")
    assert re.search(r"~\d+ s left", strip_tags(view.overview.value))
    assert "update 250 of 1,000" in open_tab(view, "Log")


@pytest.mark.parametrize(
    "options", [{"pattern": "("}, {"pattern": "step"}, {"total": 5}, {"updates": "many"}]
)
def test_the_error_names_the_invalid_option(options):
    with pytest.raises(hpcnb.Error, match=next(iter(options))):
        hpcnb.progress("results", **options)


def test_the_inspector_shows_checkpoints_and_telemetry(open_dashboard):
    write_config_file("walk.py", RANDOM_WALK_PROGRAM)
    run_experiment("set walltime 0.001\nset telemetry true\n7 a python walk.py 7 2")
    view = open_dashboard("results")
    assert "state.1" in open_tab(view, "Checkpoints")
    assert "segment 2" in view.inspector.heading.value
    assert "data:image/png" in open_tab(view, "Telemetry")


def test_user_text_is_escaped(open_dashboard):
    run_experiment("1 a echo '<script>x</script>\"><i>'; exit 1", dest_dir="<i>")
    view = open_dashboard("<i>")
    widgets = [view.header, *view.cards.values(), view.inspector.heading]
    html = "".join(widget.value for widget in widgets) + view.render_static_html()
    html += open_tab(view, "Log") + open_tab(view, "Attempts")
    assert "&lt;script&gt;" in html and "<script" not in html and "<i>" not in html


def test_an_unreachable_scheduler_and_a_moved_dest_dir_are_reported(
    open_dashboard, working_directory
):
    bin_directory = working_directory / "bin"
    bin_directory.mkdir()
    mock_commands = dict.fromkeys(("squeue", "scontrol", "scancel", "sacct"), "")
    mock_commands |= {"sbatch": "echo 7", "failing_squeue": "echo is down >&2; exit 1"}
    for name, body in mock_commands.items():
        (bin_directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (bin_directory / name).chmod(0o755)
    hpcnb.submit(hpcnb.parse_runlist("1 a true"), "slurm", scheduler_bin=str(bin_directory))
    (bin_directory / "failing_squeue").rename(bin_directory / "squeue")
    view = open_dashboard("results")
    wait_until(lambda: re.search("Stale.*is down", strip_tags(view.header.value)))
    assert "Stale" in view.render_static_html() and "live" not in strip_tags(view.header.value)
    (working_directory / "results").rename(working_directory / "moved")
    wait_until(lambda: "deleted or moved" in view.header.value)


def test_an_evicted_view_is_marked_stale(open_dashboard):
    run_experiment("1 a true")
    views = [open_dashboard("results") for _ in range(5)]
    assert ["Stale since" in view.header.value for view in views] == [True] + [False] * 4


def test_the_graph_merges_sibling_names_and_shows_new_edges(open_dashboard):
    runlist = (
        f"vary r 1 2 3 4\n1..2 m_$r {WAIT_FOR_RELEASE}\n1 fit true\n1 plot true\n"
        "after fit m_*\nafter plot m_1"
    )
    view = open_dashboard(hpcnb.submit(hpcnb.parse_runlist(runlist)))
    expected_text = "Dependencies m_1 0/2 m_2 0/2 m_3 0/2 m_4 0/2 fit 0/1 plot 0/1"
    assert get_card_text(view, "graph") == expected_text
    hpcnb.add_dependency("results", "m_*", "plot")
    wait_until(lambda: get_card_text(view, "graph") == "Dependencies m_* 0/8 fit 0/1 plot 0/1")
    click_target(view, "box 0")
    assert len(view.selected) == 8


def test_a_task_servers_job_is_monitored_across_a_restart(open_dashboard):
    with hpcnb.tasks.serve("job") as server, server.client() as client:
        view = open_dashboard(server)
        report_id, cancelled_id, *part_ids = client.assign(5)
        for part_id in part_ids:
            client.add_dependency(part_id, report_id)
            client.queue(part_id, f"echo part {part_id}")
        client.queue(report_id, "echo report")
        client.queue(cancelled_id, "false")
        wait_until(lambda: repr(view) == "job: 4 queued, 1 waiting")
        assert get_card_text(view, "graph") == "Dependencies echo part # 0/3 echo report 0/1"
        click_target(view, "run 1")
        view.actions.cancel_button.click()
        click_dialog_button(view, "Yes, cancel 1 task")
        wait_until(lambda: "1 cancelled" in repr(view))
    wait_until(lambda: "the task server is not running" in view.header.value)
    with hpcnb.tasks.serve("job"):
        subprocess.run([sys.executable, "-m", "hpcnb", "task", "engine", "job"], check=True)
    wait_until(lambda: repr(view) == "job: 4 finished, 1 cancelled")
    click_target(view, "run 3")
    assert "part 4" in open_tab(view, "Log")


def test_unsubmitted_rows_and_an_empty_frame_are_displayed(open_dashboard):
    df = hpcnb.parse_runlist("1..2 a true")
    with pytest.raises(hpcnb.Error, match="nothing has been submitted"):
        open_dashboard(df)
    hpcnb.wait(hpcnb.submit(df.iloc[:1]))
    assert repr(open_dashboard(df)) == "results: 1 done, 1 new"
    assert "0 runs" in open_dashboard(df.iloc[:0]).render_static_html()
