import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import hpcnb
from hpcnb.cli.main import COMMANDS, main
from programs import get_states, run_cli
from support import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")
WAIT_FOR_RELEASE = "until [ -e ../../release ]; do sleep 0.05; done"
HELP_SCRIPT = """
import contextlib, sys
from hpcnb.cli.main import main
for argv in (["--help"], *([command, "--help"] for command in sys.argv[1:])):
    with contextlib.suppress(SystemExit):
        main(argv)
    assert "pandas" not in sys.modules, argv
"""


@pytest.fixture
def run_command(capsys):
    """A function that runs the command line in this process, and returns its output."""

    def run_command(*argv, expected_status=0):
        capsys.readouterr()
        assert main(list(argv)) == expected_status
        captured = capsys.readouterr()
        return json.loads(captured.out) if "--json" in argv else captured.out + captured.err

    return run_command


def test_errors_name_flags_and_commands(run_command):
    Path("run_list").write_text("1 a echo on_change > out.txt")
    run_command("submit", "--wait")
    assert "--max-queue must be" in run_command("submit", "-m", "1", expected_status=1)
    assert "pass --sep" in run_command("collect", "out.txt", expected_status=1)
    Path("run_list").write_text("1 a ./update_runs.sh")
    message = run_command("submit", expected_status=1)
    assert "`hpcnb update-runs`, or --on-change rerun," in message
    assert "'echo on_change > out.txt'" in message and "'./update_runs.sh'" in message


def test_every_command_prints_its_help_without_importing_pandas():
    command = [sys.executable, "-c", HELP_SCRIPT, *COMMANDS]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [name for name in COMMANDS if f" {name} [-h]" not in result.stdout] == []


def test_a_run_list_is_submitted_monitored_and_collected(demo, run_command):
    assert "Checkpoints" not in run_command("submit", "-v", "-m", "10")
    assert "61 runs: 61 done" in run_command("wait")
    row = run_command("status", "--name", "mut_0.1_3", "--json")[0]
    assert (row["run"], row["rate"], row["exit_code"], row["after"]) == ("mut_0.1_3", 0.1, 0, None)
    assert row["ended"].endswith("Z")
    assert run_command("progress", "results", "--json")[0] == {"name": "mut_0.01", "done": 30}
    csv_text = run_command("collect", "fitness.csv", "--name", "mut_*", "--mean-by", "rate")
    csv_lines = csv_text.splitlines()
    assert csv_lines[0] == "rate,generation,fitness" and len(csv_lines) == 3


def test_wait_exits_non_zero_for_a_failure_or_a_timeout(run_command):
    Path("run_list").write_text(f"1 bad echo error; false\n1 slow {WAIT_FOR_RELEASE}")
    assert len(run_command("submit", "--json", "--set", "slots=2")) == 2
    assert "`false` exited with status 1" in run_command("wait", "--name", "bad", expected_status=1)
    run_command("wait", "--name", "slow", "--timeout", "0.2", expected_status=2)
    Path("release").touch()
    run_command("accept", "--state", "failed")
    assert [row["state"] for row in run_command("wait", "--json")] == ["done", "done"]


def test_an_invalid_line_prevents_submission_of_earlier_lines():
    Path("run_list").write_text("1..3 good true\n4..2 bad true")
    result = run_cli("submit")
    assert (result.returncode, result.stderr) == (
        1,
        "hpcnb: run_list: line 2: the seeds 4..2 run backwards; write 2..4\n",
    )
    assert os.listdir() == ["run_list"]


def test_print_only_renames_nothing_and_nocheckpoint_uses_scratch(run_command):
    Path("run_list").write_text("1 a pwd")
    Path("results/a_1").mkdir(parents=True)
    # In a subprocess, since -d configures logging for the rest of the process.
    result = run_cli("submit", "-p", "-d")
    assert result.returncode == 0 and "Would submit 1 run" in result.stdout
    assert os.listdir("results") == ["a_1"]
    run_command("submit", "--nocheckpoint", "--wait")
    assert "/hpcnb-" in run_command("logs")


def test_debug_logs_to_stderr_and_leaves_json_on_stdout():
    Path("run_list").write_text("1 a true")
    result = run_cli("submit", "--debug", "--wait", "--json")
    assert " DEBUG " in result.stderr
    assert [row["state"] for row in json.loads(result.stdout)] == ["done"]


def test_logs_cancel_and_status_filter_runs(run_command):
    Path("run_list").write_text(
        f"set slots 9\n1..2 rate_.01 printf 'a\\n\\033[2Jb\\n'; {WAIT_FOR_RELEASE}\n"
        f"1 rate_.001 echo c; {WAIT_FOR_RELEASE}\n1 failing false"
    )
    run_command("submit")
    expected_lines = ["\x1b[2Jb", "\x1b[2Jb", "c", ""]
    wait_until(lambda: [row["log"] for row in run_command("logs", "--json")] == expected_lines)
    assert "\x1b" not in run_command("logs") + run_command("logs", "-n", "0")
    one_hour_ago = time.time() - 3600
    os.utime("results/rate_.01_2/run.log", (one_hour_ago, one_hour_ago))
    stalled_rows = run_command("logs", "--stalled", "30", "--json")
    assert [row["run"] for row in stalled_rows] == ["rate_.01_2"]
    run_command("cancel", "--name", "rate_.00*")
    expected_states = ["running", "running", "cancelled", "failed"]
    assert list(get_states(hpcnb.status("results")).values()) == expected_states
    idle_rows = run_command("status", "--idle", "--json")
    assert [row["name"] for row in idle_rows] == ["rate_.001", "failing"]
    assert "no run matches typo" in run_command("cancel", "--name", "typo", expected_status=1)


def test_collect_escapes_spreadsheet_formulas_only_in_csv(run_command):
    hpcnb.wait(hpcnb.submit(hpcnb.sweep("r", "printf 'x,y\\n=1+1,-2\\n' > f.csv", 1)))
    assert run_command("collect", "f.csv").splitlines()[1] == "r_1,r,1,'=1+1,-2"
    assert run_command("collect", "f.csv", "--json")[0]["x"] == "=1+1"


def test_restore_backups_and_doctor_work_without_a_cluster(run_command):
    Path("a_1_bak").mkdir()
    assert "Restored 1" in run_command("restore-backups") and Path("a_1").exists()
    assert "FAIL" not in run_command("doctor")
