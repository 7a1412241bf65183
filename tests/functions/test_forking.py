"""Function runs that are forked from a template, and those that reuse a worker."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy
import psutil
import pytest

import hpcnb
from programs import collect_values, is_process_alive, read_run_log, submit_and_wait, write_file
from support import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")
for_both_modes = pytest.mark.parametrize("reuse_workers", [False, True])


@for_both_modes
def test_each_run_has_its_own_directory_log_variables_and_random_state(reuse_workers):
    def describe_run(seed):
        import ctypes
        import random

        import numpy

        print("python", seed)
        ctypes.CDLL(None).printf(b"c %d\n", seed)
        Path("own").write_text(str(seed))
        variables = subprocess.check_output(["sh", "-c", "echo $seed $HPCNB_RUN"], text=True)
        return [os.getcwd(), variables, random.random(), numpy.random.random()]

    values = collect_values(describe_run, 6, slots=2, reuse_workers=reuse_workers)
    for seed, (directory, variables, *_) in enumerate(values):
        assert (directory, variables) == (
            str(Path(f"results/r_{seed}").resolve()),
            f"{seed} r_{seed}\n",
        )
        assert read_run_log(f"r_{seed}") == f"python {seed}\nc {seed}\n"
        assert sorted(os.listdir(directory)) == ["command.sh", "own", "result.pkl", "run.log"]
    # A `setup` with a side effect makes each run start a new interpreter.
    expected_values = collect_values(describe_run, 6, slots=2, setup="true", dest_dir="fresh")
    assert [value[2:] for value in values] == [value[2:] for value in expected_values]


@for_both_modes
def test_output_that_only_an_exit_would_write_is_in_its_own_run(reuse_workers):
    def write_lazily(seed):
        import logging
        import threading

        if seed % 3 == 0:
            sys.modules["__main__"].file = open("out", "w")  # noqa: SIM115
            sys.modules["__main__"].file.write(f"{seed}\n")
        elif seed % 3 == 1:
            logging.basicConfig(filename="out", format="%(message)s")
            logging.warning(seed)
        else:
            threading.Timer(0.1, Path("out").write_text, [f"{seed}\n"]).start()

    collect_values(write_lazily, 6, reuse_workers=reuse_workers)
    assert [Path(f"results/r_{seed}/out").read_text() for seed in range(6)] == [
        f"{seed}\n" for seed in range(6)
    ]


def test_workers_are_reused():
    assert len(set(collect_values(lambda: os.getpid(), 20, slots=2, reuse_workers=True))) <= 2


@for_both_modes
def test_a_crash_a_timeout_or_a_cancel_affects_only_its_own_run(reuse_workers):
    def fail_for_odd_seeds(seed):
        match seed:
            case 1:
                os.abort()
            case 3 | 5:
                Path("started").touch()
                time.sleep(60)
            case 7:
                subprocess.Popen(["sleep", "60"])
            case 9:
                os.kill(os.getppid(), 9)
                os._exit(1)
        return seed

    runs = hpcnb.sweep("r", fail_for_odd_seeds, range(11))
    runs["walltime"] = [2 / 3600 if seed == 3 else 1 for seed in range(11)]
    hpcnb.submit(runs, slots=2, reuse_workers=reuse_workers)
    wait_until(Path("results/r_5/started").exists, 60)
    hpcnb.cancel(runs.iloc[[5]])
    status = hpcnb.wait(runs, timeout=60)
    assert list(status["state"][1::2]) == ["failed", "timeout", "cancelled", "failed", "failed"]
    assert "SIGABRT" in status["reason"]["r_1"] and "`sleep`" in status["reason"]["r_7"]
    assert hpcnb.collect(status.iloc[::2])["value"].tolist() == [0, 2, 4, 6, 8, 10]
    assert set(status["attempt"]) == {1}


def test_a_file_that_a_worker_has_cached_is_a_source_of_its_later_runs(working_directory):
    write_file("data/factor", "2")
    directory = str(working_directory / "data")

    def scale_seed(seed):
        if not hasattr(sys, "factor"):
            sys.factor = int(Path(directory, "".join(["fac", "tor"])).read_text())
        return seed * sys.factor

    runs = hpcnb.sweep("r", scale_seed, range(3))
    submit_and_wait(runs, slots=1, reuse_workers=True)
    write_file("data/factor", "30")
    assert set(hpcnb.status(runs)["state"]) == {"stale"}


def test_a_failed_setup_fails_each_run_with_its_step():
    runs = hpcnb.sweep("r", lambda: 1, 2)
    status = submit_and_wait(runs, setup="source /absent/bin/activate")
    assert all("`source /absent/bin/activate` exited" in reason for reason in status["reason"])


def test_command_script_repeats_a_forked_run():
    collect_values(lambda seed: seed + 5, 2)
    directory = Path("results/r_1")
    stored_data = (directory / "result.pkl").read_bytes()
    (directory / "result.pkl").unlink()
    subprocess.run([directory / "command.sh"], check=True)
    assert (directory / "result.pkl").read_bytes() == stored_data


def test_long_arguments_reach_the_function():
    texts = ["a" * 9000, "é" * 200_000]
    runs = hpcnb.sweep("r", lambda text: len(text), 1, text=texts)
    assert hpcnb.collect(submit_and_wait(runs))["value"].tolist() == [9000, 200_000]


@for_both_modes
@pytest.mark.parametrize("kills_engine", [False, True])
def test_no_process_outlives_the_engine(reuse_workers, kills_engine):
    def record_ancestors(seed):
        process = psutil.Process()
        pids = [process.pid, *(parent.pid for parent in process.parents()[:3])]
        if kills_engine and os.environ["HPCNB_ATTEMPT"] == "1":
            Path("../../pids").write_text(" ".join(map(str, pids)))
            os.kill(pids[-1], 9)
            time.sleep(60)
        return pids

    [pids] = collect_values(record_ancestors, 1, reuse_workers=reuse_workers)
    pids += map(int, Path("pids").read_text().split()) if kills_engine else []
    wait_until(lambda: not any(map(is_process_alive, pids)), 20)


def test_a_shared_argument_is_loaded_once_for_each_engine(run_cells):
    run_cells(
        textwrap.dedent("""
        import os, numpy
        class Table:
            def __init__(self):
                self.data = numpy.ones(2**20)
            def __setstate__(self, state):
                vars(self).update(state, pid=os.getpid())
        def sum_table(table, seed):
            table.data[seed] += 1
            return [table.pid, table.data.sum()]
        runs = hpcnb.sweep("r", sum_table, range(6), table=[Table()])
        pids, sums = zip(*collect_values(runs, slots=2))
        assert len(set(pids)) == 1 and set(sums) == {2**20 + 1}, (pids, sums)
        """)
    )


def test_short_runs_keep_their_own_output_and_outcome_in_a_chunk():
    def print_seed(seed):
        print(seed, "x" * (100_000 if seed == 150 else 0), end="")
        if seed % 97 == 96:
            os.abort()
        if seed % 89 == 88:
            raise ValueError(seed)
        return seed

    status = submit_and_wait(hpcnb.sweep("r", print_seed, range(600)), reuse_workers=True)
    failed_seeds = {*range(96, 600, 97), *range(88, 600, 89)}
    assert set(status["seed"][status["state"] != "done"]) == failed_seeds
    assert set(status["attempt"]) == {1} and not Path("results/.backups").exists()
    for seed in set(range(600)) - set(range(96, 600, 97)):  # an abort discards buffered output
        log = read_run_log(f"r_{seed}")
        if seed in failed_seeds:
            assert f"{seed} " in log and f"ValueError: {seed}" in log
        else:
            assert log == f"{seed} {'x' * (100_000 if seed == 150 else 0)}"
    values = hpcnb.collect(status[status["state"] == "done"])
    assert values["value"].tolist() == values["seed"].tolist()


def test_no_run_waits_behind_a_long_one_of_its_chunk(working_directory):
    counts_path = working_directory / "counts"

    def count_call(seed):
        descriptor = os.open(counts_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.write(descriptor, b"%d\n" % seed)
        os.close(descriptor)
        if seed == 300 and os.environ["HPCNB_ATTEMPT"] == "2":
            time.sleep(600)

    runs = hpcnb.sweep("r", count_call, range(500))
    submit_and_wait(runs, slots=2, reuse_workers=True)
    hpcnb.force_rerun(runs)
    other_runs = runs[runs["seed"] != 300]
    assert set(hpcnb.wait(other_runs, timeout=60)["state"]) == {"done"}
    hpcnb.cancel(runs)
    assert hpcnb.wait(runs, timeout=60)["state"]["r_300"] == "cancelled"
    assert sorted(map(int, counts_path.read_text().split())) == sorted([*range(500)] * 2)
    assert sorted(os.listdir("results/.backups")) == sorted(f"{run}_bak" for run in runs.index)
    assert all(Path(f"results/.backups/{run}_bak/result.pkl").exists() for run in runs.index)


@pytest.mark.parametrize("length", [10**5, 2 * 10**6])
@pytest.mark.parametrize("is_writable", [False, True])
def test_a_reused_worker_passes_on_no_change_to_a_large_argument(length, is_writable):
    def shift_data(data):
        if data.flags.writeable:
            data += 1
        return [data[0], os.getpid()]

    data = numpy.zeros(length)
    data.flags.writeable = is_writable
    runs = hpcnb.sweep("r", shift_data, range(5), data=[data])
    status = submit_and_wait(runs, slots=1, reuse_workers=True)
    first_items, pids = zip(*hpcnb.collect(status)["value"], strict=True)
    assert set(first_items) == {is_writable}
    assert len(set(pids)) == (5 if is_writable and length > 10**6 else 1)


def test_a_reused_worker_closes_figures_and_repeats_warnings():
    def plot_line(seed):
        import warnings

        import matplotlib.pyplot as plt

        plt.plot([0, seed])
        warnings.warn("diverged", stacklevel=1)
        return len(plt.gca().lines)

    assert collect_values(plot_line, 3, reuse_workers=True) == [1, 1, 1]
    assert all("diverged" in read_run_log(f"r_{seed}") for seed in range(3))
