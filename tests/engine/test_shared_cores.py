"""Local experiments share this host's cores."""

import itertools
import shutil
import time
from pathlib import Path

import pytest

import hpcnb
from programs import find_engine_processes, read_states, write_config_file
from support import wait_until

# Every run appends the change in the number of cores in use.
TRACED_COMMAND = "echo $name $ppn >> ../../trace; sleep 0.3; echo $name -$ppn >> ../../trace"
NESTED_PROGRAM = """
import hpcnb
runs = hpcnb.submit(hpcnb.sweep("inner", "true", range(3), dest_dir="inner"), ppn=2)
assert set(hpcnb.wait(runs, timeout=60)["state"]) == {"done"}
"""


@pytest.fixture(autouse=True)
def two_cores(working_directory, monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "2")


def submit_runs(name, command, count, **settings):
    runs = hpcnb.sweep(name, command.replace("$name", name), range(count), dest_dir=name)
    return hpcnb.submit(runs, quiet=True, **settings)


def assert_all_done(*experiments):
    for runs in experiments:
        assert set(hpcnb.wait(runs, timeout=60)["state"]) == {"done"}


def occupy_all_cores():
    submit_runs("busy", "sleep 300", 2)
    wait_until(lambda: set(read_states("busy").values()) == {"running"})


def test_experiments_never_exceed_the_cores_and_none_starves():
    experiments = [
        submit_runs("long", TRACED_COMMAND, 60, ppn=1),
        submit_runs("wide", TRACED_COMMAND, 2, ppn=2),
        submit_runs("narrow", TRACED_COMMAND, 3, ppn=1),
    ]
    assert_all_done(*experiments)
    events = [line.split() for line in Path("trace").read_text().splitlines()]
    assert max(itertools.accumulate(int(change) for _, change in events)) == 2
    assert events[-1][0] == "long"


def test_killed_engine_frees_its_cores():
    occupy_all_cores()
    runs = submit_runs("second", "true", 1)
    time.sleep(1.5)
    assert read_states(runs) == {"second_0": "queued"}
    (engine,) = find_engine_processes("busy")
    engine.kill()
    assert_all_done(runs)


@pytest.mark.parametrize("end_experiment", [hpcnb.cancel, shutil.rmtree])
def test_engine_stops_waiting_for_cores_when_its_experiment_ends(end_experiment):
    occupy_all_cores()
    submit_runs("second", "true", 1)
    wait_until(lambda: find_engine_processes("second"))
    time.sleep(0.5)
    end_experiment("second")
    wait_until(lambda: not find_engine_processes("second"))


def test_explicit_slots_do_not_wait_for_other_experiments():
    occupy_all_cores()
    runs = submit_runs("explicit", "sleep 300", 4, slots=3)
    wait_until(lambda: sorted(read_states(runs).values()) == ["queued"] + ["running"] * 3)


def test_run_that_waits_for_its_own_experiment_does_not_deadlock():
    write_config_file("nested.py", NESTED_PROGRAM)
    assert_all_done(submit_runs("outer", "python nested.py", 2))
