"""Small programs for runs to execute, and helpers that call hpcnb and inspect its results."""

import contextlib
import importlib
import os
import pkgutil
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

import hpcnb

CHECKPOINT_DIRECTORY = Path(".hpcnb-checkpoint")
# A command that blocks its run until the test creates `go` in the working directory.
WAIT_FOR_GO_FILE = "until [ -e ../../go ]; do sleep 0.05; done"

SETUP_CELL = """
import pandas as pd, hpcnb
def submit_and_wait(df, **settings):
    return hpcnb.wait(hpcnb.submit(df, quiet=True, **settings), timeout=90)
"""

# Takes 30 steps in `segment_count` segments. Each but the last waits for a stop request.
RANDOM_WALK_PROGRAM = """
import os, random, sys, time
from hpcnb import checkpoint
seed, segment_count = map(int, sys.argv[1:])
state = checkpoint.load({"step": 0, "rng": random.Random(seed), "x": 0})
for step in range(state["step"], 30):
    if segment_count > 1 and step == 30 // segment_count * int(os.environ["HPCNB_SEGMENT"]):
        open("waiting", "w").close()
        while not checkpoint.should_stop():
            time.sleep(0.02)
        checkpoint.stop(state)
    state["x"] += state["rng"].random()
    state["step"] = step + 1
    print(step, state["x"])
"""


def write_config_file(file_name, text):
    Path("config").mkdir(exist_ok=True)
    Path("config", file_name).write_text(text)


def run_experiment(runlist, **settings):
    """Submit a run list, and return its status once it has ended."""
    return hpcnb.wait(hpcnb.submit(hpcnb.parse_runlist(runlist), **settings), timeout=90)


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def submit_and_wait(runs, **settings):
    return hpcnb.wait(hpcnb.submit(runs, quiet=True, **settings), timeout=90)


def collect_values(function, run_count=4, slots=1, **settings):
    status = submit_and_wait(hpcnb.sweep("r", function, range(run_count)), slots=slots, **settings)
    assert status.loc[status["state"] != "done", "reason"].to_dict() == {}
    return hpcnb.collect(status)["value"].tolist()


def update_and_wait(runs, **settings):
    return hpcnb.wait(hpcnb.update_runs(runs, quiet=True, **settings), timeout=90)


def run_cells(*cells):
    """Execute `cells` in a new interpreter, so that their functions are defined in `__main__`."""
    source = SETUP_CELL + "\n".join(map(textwrap.dedent, cells))
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # it ignores an edit within 1 s
    command = [sys.executable, "-c", source]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-1500:]


def read_states(where):
    return get_states(hpcnb.status(where))


def read_reasons(where):
    """Return the reason of each run that is not done."""
    status = hpcnb.status(where)
    return status["reason"][status["state"] != "done"].to_dict()


def get_states(status):
    return status["state"].to_dict()


def read_run_log(run_name, dest_dir="results"):
    return Path(dest_dir, run_name, "run.log").read_text()


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "hpcnb", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def submit_from_subprocess(runlist, *flags):
    """Submit from a process that has exited when this returns."""
    result = run_cli("submit", "-", *flags, input=runlist)
    assert result.returncode == 0, result.stderr


def find_engine_processes(dest_dir="results"):
    """Return the engine processes of the experiment in `dest_dir`."""
    expected_arguments = ["hpcnb.engine", str(Path(dest_dir).resolve())]
    engine_processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            if process.cmdline()[3:5] == expected_arguments:
                engine_processes.append(process)
    return engine_processes


def is_process_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


# Commands that use the names of hpcnb's files, and the expected content of files afterwards.
COLLISION_CASES = {
    "echo a; echo own >run.log; echo b": {"run.log": "own\n", "run.hpcnb.log": "a\nb\n"},
    "sh -c 'echo a >&2; sleep 0.2; echo own' >run.log": {
        "run.log": "own\n",
        "run.hpcnb.log": "a\n",
    },
    "echo a; sleep 0.2; n=run; echo own >$n.log": {"run.log": "own\n", "run.hpcnb.log": "a\n"},
    "echo a; echo own >x; mv x ./run.l''og; echo b": {
        "run.log": "own\n",
        "run.hpcnb.log": "a\nb\n",
    },
    "echo a; rm -f *; echo b": {"run.log": "a\nb\n"},
    "echo a; sh -c 'echo b >/dev/stderr; echo c | tee /dev/stdout'": {"run.log": "a\nb\nc\nc\n"},
    "echo a; sleep 0.1; echo b >>run.log; echo c; sleep 0.1; cp run.log x": {"x": "a\nb\nc\n"},
    "yes 'echo own' | head -2000 >command.sh; echo a": {"run.log": "a\n"},
    "echo own | tee command.sh\necho a": {"run.log": "own\na\n", "command.sh": "own\n"},
    "mkdir telemetry; echo own >telemetry/x": {"telemetry/x": "own\n"},
}
DETACHING_COMMANDS = [
    "setsid -f sleep 61.25",
    "setsid -f env -i sleep 61.25 >/dev/null 2>&1",
    "(cd /; nohup setsid env -i sh -c 'sleep 61.25 &' >/dev/null 2>&1 &); sleep 1.2",
]


def preload_modules():
    """Import what hpcnb's operations need, for a process that forks."""
    for package_name in ("api", "service", "control", "backends", "runs", "ledger", "experiment"):
        package = importlib.import_module(f"hpcnb.{package_name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    importlib.import_module("pandas")
