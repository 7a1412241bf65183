"""Seconds for each verb, through each interface, on real local runs. Prints a Markdown table.

usage: bench_verbs.py [SIZE ...]
"""

import contextlib
import functools
import io
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from peers import measure_seconds

import hpcnb
from hpcnb import accept, advance, cancel, cleanup, collect, logs, resubmit, status, submit, wait

HPCNB_PATH = Path(sys.executable).with_name("hpcnb")


class Timings:
    """The duration of each call, by verb and interface."""

    def __init__(self):
        self.seconds = {}

    def time_call(self, verb, interface, function, *arguments, **keywords):
        start_time = time.perf_counter()
        result = function(*arguments, **keywords)
        self.seconds[verb, interface] = time.perf_counter() - start_time
        return result

    def time_command(self, verb, *arguments):
        command = [HPCNB_PATH, *arguments]
        result = self.time_call(verb, "command line", subprocess.run, command, capture_output=True)
        error_prefixes = (b"hpcnb: error", b"Traceback", b"usage")
        assert not result.stderr.startswith(error_prefixes), result.stderr


def build_runlist(run_count, dest_dir, is_blocked):
    """One run in ten fails. If `is_blocked`, all runs depend on one that does not finish."""
    command = "printf 'step,x\\n1,%s\\n2,3\\n' $rate >out.csv; echo ran $seed; [ $rate != 0.9 ]"
    rates = " ".join(f"0.{digit}" for digit in range(10))
    runlist = (
        f"set backend local\nset dest_dir {dest_dir}\n"
        f"vary rate {rates}\n1..{run_count // 10} r_$rate {command}\n"
    )
    if is_blocked:
        runlist += "0 blocker sleep 9999\nafter r_* blocker\n"
    return runlist


def wait_for_blocker(dest_dir):
    while not Path(dest_dir, "blocker_0").exists():
        time.sleep(0.05)


def click_and_wait(widget, button):
    button.click()
    assert widget.actions.is_busy
    while widget.actions.is_busy:
        time.sleep(0.002)


def time_submit_and_cancel(timings, run_count, shell):
    """The runs are blocked, so that they do not compete with the timed calls for cores."""
    time_call = timings.time_call
    runlists = {name: build_runlist(run_count, name, True) for name in ("magic", "python", "cli")}
    Path("blocked").write_text(runlists["cli"])
    time_call("read a run list", "magic", shell.run_cell_magic, "runlist", "df", runlists["magic"])
    runs = time_call("read a run list", "Python", hpcnb.parse_runlist, runlists["python"])
    time_call("write a run list", "Python", hpcnb.write_runlist, runs, "written")
    time_call("sweep", "Python", hpcnb.sweep, "r", "x", range(run_count // 10), rate=range(10))
    for verb in ("submit", "submit again"):
        time_call(verb, "magic", shell.run_cell_magic, "runlist", "df --submit", runlists["magic"])
        wait_for_blocker("magic")
        time_call(verb, "Python", submit, runs)
        wait_for_blocker("python")
        timings.time_command(verb, "submit", "blocked")
        wait_for_blocker("cli")
    time_call("cancel", "Python", cancel, runs)
    timings.time_command("cancel", "cancel", "cli")
    widget = hpcnb.progress("magic")
    time_call("status", "widget", widget.refresh)
    widget.actions.cancel_button.click()
    time_call("cancel", "widget", click_and_wait, widget, widget.actions.dialog_buttons.children[0])
    widget.close()
    assert set(status("magic")["state"]) == {"cancelled"}


def time_finished_experiment(timings, run_count):
    time_call, time_command = timings.time_call, timings.time_command
    runs = hpcnb.parse_runlist(build_runlist(run_count, "results", False))
    final_status = time_call("run it all (submit, wait)", "Python", lambda: wait(submit(runs)))
    assert (final_status["state"] == "failed").sum() == run_count // 10
    for verb, function in {
        "status": status,
        "wait": wait,
        "advance": advance,
        "logs": logs,
    }.items():
        time_call(verb, "Python", function, runs)
        time_command(verb, verb)
    time_call("collect", "Python", collect, runs, "out.csv")
    time_command("collect", "collect", "out.csv")
    time_command("progress", "progress")
    widget = time_call("progress", "widget", hpcnb.progress, runs)
    time_call("resubmit", "widget", click_and_wait, widget, widget.actions.resubmit_button)
    widget.close()
    wait(runs)
    time_call("resubmit", "Python", resubmit, runs)
    wait(runs)
    time_command("resubmit", "resubmit", "--submit")
    wait(runs)
    time_call("accept", "Python", lambda: accept(runs.iloc[::2]))
    time_command("accept", "accept")
    assert set(status(runs)["state"]) == {"done"}
    time_call("cleanup", "Python", cleanup, "results")
    time_command("cleanup", "cleanup")
    time_call("restore backups", "Python", hpcnb.restore_backups, "results")
    time_command("restore backups", "restore-backups")


def measure_verbs(run_count, shell):
    timings = Timings()
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        try:
            time_submit_and_cancel(timings, run_count, shell)
            time_finished_experiment(timings, run_count)
        except BaseException:
            for ledger_directory in Path().glob("*/.hpcnb"):  # local engines outlive this process
                cancel(ledger_directory.parent)
            raise
    return timings.seconds


def measure_start_up(*command):
    run_command = functools.partial(subprocess.run, command, stdout=subprocess.DEVNULL, check=True)
    return statistics.median(measure_seconds(run_command) for _ in range(21))


def print_table(run_counts, columns):
    print("| verb | interface |", " | ".join(f"{run_count:,}" for run_count in run_counts), "|")
    print("|---|---|" + "--:|" * len(run_counts))
    verbs = list(dict.fromkeys(verb for verb, _ in columns[0]))
    for verb, interface in sorted(columns[0], key=lambda row_key: verbs.index(row_key[0])):
        cells = [f"{column[verb, interface]:.3f}" for column in columns]
        print("|", " | ".join([verb, interface, *cells]), "|")


def main(run_counts):
    warnings.simplefilter("ignore")
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "hpcnb")
    measure_verbs(10, shell)  # a warm-up, which imports the modules that a notebook has loaded
    print_table(run_counts, [measure_verbs(run_count, shell) for run_count in run_counts])
    interpreter_seconds = measure_start_up(sys.executable, "-c", "pass")
    help_seconds = measure_start_up(HPCNB_PATH, "--help")
    ratio = help_seconds / interpreter_seconds
    print(f"hpcnb --help: {help_seconds * 1000:.0f} ms, {ratio:.1f}x a bare interpreter")


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [10, 1000, 100_000])
