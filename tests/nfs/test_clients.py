"""Experiments on a real NFS export, accessed from two clients with independent caches."""

import sys
import textwrap

import pytest

pytestmark = pytest.mark.xdist_group("nfs")

# As in many C programs, write() succeeds in the page cache and close() is not checked.
WRITE_COMMAND = (
    f'{sys.executable} -c "import os; '
    "os.write(os.open('out', os.O_WRONLY | os.O_CREAT), b'x' * 8 * 2**20)\""
)
FILL_DISK_CELL = """
    disk = os.statvfs(".")
    descriptor = os.open("reserved_space", os.O_WRONLY | os.O_CREAT)
    os.posix_fallocate(descriptor, 0, disk.f_bavail * disk.f_frsize - 2 * 2**20)
"""


def test_only_the_run_that_a_full_disk_truncated_fails(run_on_guest):
    # The space is free again before either run ends, and `small` outlives the report of the error.
    runlist = (
        f"1 big {WRITE_COMMAND}; rm ../../reserved_space\n"
        "1 small echo complete > out; while [ -e ../../reserved_space ]; do sleep 0.2; done; "
        "sleep 2\n"
        "1 child touch ../../child_ran\nafter child big"
    )
    run_on_guest("server", FILL_DISK_CELL)
    states, reason, has_child_run = run_on_guest(
        "client1",
        f"hpcnb.submit(hpcnb.parse_runlist({runlist!r}), slots=2)",
        "status = hpcnb.wait('results', 100)",
        "result = status['state'].tolist(), status['reason'].iloc[0], os.path.exists('child_ran')",
    )

    assert (states, has_child_run) == (["failed", "done", "blocked"], False)
    assert reason == "its file out could not be stored: No space left on device"


def test_run_does_not_continue_from_a_truncated_file(run_on_guest):
    command = (
        "if [ ! -e ../../reserved_space ]; then ls > files; exit; fi; "
        f"{WRITE_COMMAND}; rm ../../reserved_space; exit 85"
    )
    run_on_guest("server", FILL_DISK_CELL)
    outcomes = run_on_guest(
        "client1",
        f"hpcnb.submit(hpcnb.sweep('a', {command!r}, 1))",
        "statuses = [hpcnb.wait('results', 100)]",
        "hpcnb.resubmit('results')",
        "statuses.append(hpcnb.wait('results', 100))",
        "result = [(item['state'].item(), int(item['attempt'].item())) for item in statuses]",
        "result.append(os.path.exists('results/a_1/out'))",
    )

    assert outcomes == [["failed", 1], ["done", 2], False]


def test_run_that_fills_the_disk_is_not_restarted(run_on_guest):
    run_on_guest("server", FILL_DISK_CELL)
    run_cell = """
        hpcnb.submit(hpcnb.sweep("a", "dd if=/dev/zero of=big bs=1M count=8", 1))
        while not os.path.exists("results/a_1/run.log"):
            os.listdir("results")
            time.sleep(0.2)
        time.sleep(3)
        os.remove("reserved_space")
        status = hpcnb.wait("results", 100).iloc[0]
        result = status["state"], int(status["attempt"])
    """
    assert run_on_guest("client1", run_cell) == ["failed", 1]


def test_collect_reads_rerun_from_other_client_immediately(run_on_guest):
    submit_cell = """
        df = hpcnb.sweep("walk", "printf 'x\\\\n%d\\\\n' > out.csv", 1)
        hpcnb.wait(hpcnb.submit(df, "local", on_change="rerun"))
    """
    collect_cell = """
        state, attempt = hpcnb.status("results")[["state", "attempt"]].iloc[0]
        result = [state, int(attempt), hpcnb.collect("results", "out.csv")["x"].tolist()]
    """
    assert run_on_guest("client1", submit_cell % 1, collect_cell) == ["done", 1, [1]]
    assert run_on_guest("client2", submit_cell % 2, collect_cell) == ["done", 2, [2]]
    assert run_on_guest("client1", collect_cell) == ["done", 2, [2]]


def test_later_segment_does_not_write_to_backup(run_on_guest):
    # Without a checkpoint, the program saves one and fails; with a checkpoint, it succeeds.
    program = """
        import os, sys
        from hpcnb import checkpoint
        with open("out", "a") as output_file:
            print(os.uname().nodename, file=output_file)
        if not checkpoint.load(default=False):
            checkpoint.save(True)
            sys.exit(1)
    """
    command = f"{sys.executable} ../../program.py"
    run_on_guest("server", f"open('program.py', 'w').write({textwrap.dedent(program)!r})")
    format_wait_cell = "result = hpcnb.wait({})['state'].item()".format
    submit_cell = format_wait_cell(f"hpcnb.submit(hpcnb.sweep('walk', {command!r}, 1), 'local')")
    restart_cell = format_wait_cell("hpcnb.resubmit('results', fresh=True)")
    resume_cell = format_wait_cell("hpcnb.resubmit('results')")
    assert run_on_guest("client1", submit_cell) == "failed"
    assert run_on_guest("client2", restart_cell) == "failed"
    assert run_on_guest("client1", resume_cell) == "done"
    read_hosts_cell = """
        from pathlib import Path
        directories = [*Path("results").rglob("walk_1_bak"), Path("results/walk_1")]
        result = [(directory / "out").read_text().split() for directory in directories]
    """
    backup_hosts, current_hosts = run_on_guest("server", read_hosts_cell)
    assert (backup_hosts, current_hosts) == (["client1"], ["client2", "client1"])


def test_status_lists_runs_from_other_client_immediately(run_on_guest):
    submit_cell = "hpcnb.wait(hpcnb.submit(hpcnb.sweep('%s', 'true', 1), 'local'))"
    status_cell = "result = hpcnb.status('results')['state'].to_dict()"
    assert run_on_guest("client1", submit_cell % "a", status_cell) == {"a_1": "done"}
    run_on_guest("client2", submit_cell % "b")
    assert run_on_guest("client1", status_cell) == {"a_1": "done", "b_1": "done"}


def test_accept_succeeds_immediately_after_submit_on_other_client(run_on_guest):
    submit_cell = "hpcnb.wait(hpcnb.submit(hpcnb.sweep('%s', 'false', 1), 'local'))"
    accept_cell = """
        try:
            result = hpcnb.accept("results")["state"].to_dict()
        except (hpcnb.Error, OSError) as error:
            result = repr(error)
    """
    run_on_guest("client1", submit_cell % "a", "hpcnb.status('results')")
    run_on_guest("client2", submit_cell % "b")
    assert run_on_guest("client1", accept_cell) == {"a_1": "done", "b_1": "done"}


def test_cancel_on_other_client_stops_the_run(run_on_guest):
    submit_cell = """
        hpcnb.submit(hpcnb.sweep("long", "sleep 100", 1), "local")
        while hpcnb.status("results")["state"].item() != "running":
            time.sleep(0.2)
    """
    run_on_guest("client1", submit_cell)
    cancel_cell = """
        # The first status call writes to the ledger, which invalidates client1's cache.
        hpcnb.status("results")
        time.sleep(2)
        start_time = time.monotonic()
        hpcnb.cancel("results")
        result = hpcnb.wait("results", 90)["state"].item(), time.monotonic() - start_time
    """
    state, elapsed_seconds = run_on_guest("client2", cancel_cell)
    assert state == "cancelled" and elapsed_seconds < 10, (
        f"state is {state!r} {elapsed_seconds:.0f} s after cancel"
    )


def test_child_reads_the_rerun_of_its_parent(run_on_guest):
    update_cell = """
        import pandas as pd
        parent = hpcnb.sweep("parent", "echo %d > out", 1)
        child = hpcnb.sweep("child", "cat ../parent_1/out > copy", 1, after="parent")
        df = pd.concat([parent, child])
        hpcnb.update_runs(df.iloc[:%d])
        hpcnb.wait(df.iloc[:%d])
    """
    run_on_guest("client1", update_cell % (1, 2, 2))
    run_on_guest("client2", update_cell % (2, 1, 1))
    read_cell = "result = open('results/child_1/copy').read()"
    assert run_on_guest("client1", update_cell % (2, 2, 2), read_cell) == "2\n"


def test_collect_finds_a_file_whose_absence_was_cached(run_on_guest):
    command = "until ls ../.. | grep -q go; do sleep 0.2; done; printf 'x\\n1\\n' > out.csv"
    run_on_guest("client2", f"hpcnb.submit(hpcnb.sweep('a', {command!r}, 1))")
    collect_cell = """
        while hpcnb.status("results")["state"].item() != "running":
            time.sleep(0.2)
        assert not os.path.exists("results/a_1/out.csv")
        open("go", "w").close()
        hpcnb.wait("results", 20)
        result = hpcnb.collect("results", "out.csv")["x"].tolist()
    """
    assert run_on_guest("client1", collect_cell) == [1]
