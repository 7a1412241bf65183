"""`debug_run` executes one row as a job would, and leaves the experiment unchanged."""

import os
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest

import hpcnb
from hpcnb import debug_run, sweep
from programs import run_cells, run_cli, write_file


@pytest.fixture(autouse=True)
def temporary_directory(working_directory, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("debug")))
    monkeypatch.setattr(tempfile, "tempdir", None)


def read_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_command_gets_its_files_values_and_setup_and_nothing_is_submitted(capsys):
    write_file("config/k", "configured")
    write_file("outside", " outside")
    frame = sweep("a", "cat k ../../outside; echo $x $ppn $READY | tee out", [3, 4], x=[1.0])
    files = read_tree()
    directory = debug_run(frame.assign(setup="READY=yes"), ppn=2)
    assert capsys.readouterr().out == "configured outside1.0 2 yes\n"
    assert directory.name == "a_x-1_3" and (directory / "out").read_text() == "1.0 2 yes\n"
    assert read_tree() == files and not Path("results").exists()


def test_failed_command_raises_its_reason():
    with pytest.raises(hpcnb.Error, match="a_1 ended as failed: `false` exited with status 1"):
        debug_run(sweep("a", "false; true", 1).iloc[0])


def test_child_reads_its_parents_and_cannot_change_the_experiment(capsys):
    command = "cat $(sed 's|$|/out|' $HPCNB_PARENTS_FILE) | tee ../summary; rm ../sim_*/out"
    frame = pd.concat(
        [sweep("sim", "echo $seed > out", [1, 2]), sweep("all", command, 0, after="sim")]
    )
    with pytest.raises(hpcnb.Error, match="all_0 is after sim, which has not been submitted"):
        debug_run(frame.iloc[2:])
    hpcnb.wait(hpcnb.submit(frame.iloc[:2], quiet=True))
    write_file("results/summary", "earlier")
    debug_run(frame.iloc[2:])
    assert capsys.readouterr().out == "1\n2\n"
    assert Path("results/summary").read_text() == "earlier" and Path("results/sim_1/out").exists()
    assert len(hpcnb.status("results")) == 2


def test_function_returns_what_its_run_does_and_leaves_this_process_unchanged():
    write_file("config/k", "configured")
    calls = []

    def draw_sample(seed, sizes, ppn):
        calls.append(sizes.pop())
        return random.random(), calls, ppn, Path("k").read_text(), os.environ["HPCNB_RUN"]

    frame = sweep("f", draw_sample, 7, sizes=[[1, 2]])
    before = os.getcwd(), dict(os.environ), random.getstate(), list(sys.path)
    value = debug_run(frame)
    assert (os.getcwd(), dict(os.environ), random.getstate(), sys.path) == before
    assert calls == [] and frame["sizes"].item() == [1, 2]
    assert hpcnb.collect(hpcnb.wait(hpcnb.submit(frame)))["value"].item() == value
    child = sweep("g", lambda parent_runs: parent_runs["value"].item(), 0, after="f_*")
    assert debug_run(child) == value


def test_function_changes_none_of_the_notebooks_definitions():
    write_file("model.py", "SCALE, CALLS = 1, []")
    write_file("data.csv", "")
    run_cells("""
        import concurrent.futures, model, pytest
        model.SCALE, OFFSET = 5, 1
        class Result:
            def get_offset(self): return OFFSET
        def add_offset(value): return value + OFFSET
        async def compute():
            model.CALLS.append(1)
            with concurrent.futures.ProcessPoolExecutor(1) as executor:
                return Result(), executor.submit(add_offset, model.SCALE).result()
        for OFFSET in (1, 2):
            result, value = hpcnb.debug_run(hpcnb.sweep("f", compute, 1))
            assert type(result) is Result and value == 5 + OFFSET and model.CALLS == []
        OFFSET = 3
        assert result.get_offset() == 3
        with pytest.raises(FileNotFoundError, match="put the file in config_dir"):
            hpcnb.debug_run(hpcnb.sweep("f", lambda: open("data.csv"), 1))
    """)


def test_stored_function_raises_into_the_debugger_of_a_new_kernel():
    run_cells("""
        def divide_by_seed(seed):
            numerator = 42
            return numerator / seed
        submit_and_wait(hpcnb.sweep("f", divide_by_seed, [1, 0]))
    """)
    code = """hpcnb.debug_run(hpcnb.status("results").query("state == 'failed'"))"""
    process = subprocess.run(
        [sys.executable, "-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor"],
        input=f"import hpcnb\n{code}\n%debug\np numerator + 1\nq\n",
        env=os.environ | {"IPYTHONDIR": os.environ["TMPDIR"]},
        capture_output=True,
        text=True,
    )
    assert "ZeroDivisionError" in process.stdout and "ipdb> 43" in process.stdout
    assert "return numerator / seed" in process.stdout
    assert run_cli("debug-run", "results", "--name", "f_1").stdout == "42.0\n"


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_command_line_streams_the_log_and_an_interrupt_stops_the_run(signal_number):
    write_file("run_list", "1 a false\n1 b echo $$; sleep 300")
    assert run_cli("debug-run").returncode == 1
    command = [sys.executable, "-m", "hpcnb", "debug-run", "--name", "b"]
    command = ["env", "--default-signal=INT", *command]  # a background test run ignores it
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        shell_pid = int(process.stdout.readline())
        process.send_signal(signal_number)
        assert process.wait(60) == 130
    assert not Path(f"/proc/{shell_pid}").exists() and not Path("results").exists()
