"""Checkpointing unmodified programs with DMTCP."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import hpcnb
from backends.fake_commands import FakeCommands
from hpcnb.engine.dmtcp import DmtcpSession
from programs import (
    CHECKPOINT_DIRECTORY,
    get_states,
    read_run_log,
    run_experiment,
    write_config_file,
)
from support import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")

requires_dmtcp = pytest.mark.skipif(
    not shutil.which("dmtcp_launch"), reason="DMTCP is not installed"
)

UNMODIFIED_PROGRAM = """
import random, time
rng = random.Random(5)
with open("out.txt", "w") as out:
    for step in range(70):
        print(step, rng.random(), flush=True)
        print(step, rng.random(), file=out, flush=True)
        time.sleep(0.1)
"""


@requires_dmtcp
@pytest.mark.parametrize("backend", ["local", "slurm"])
def test_unmodified_program_resumes_across_segments(backend, request):
    if backend == "slurm":
        cluster = request.getfixturevalue("slurm")
        cluster.run_command(
            "scontrol", "update", "nodename=n2", "availablefeatures=new", "activefeatures=new"
        )
    write_config_file("p.py", UNMODIFIED_PROGRAM)
    command = "python p.py; echo end"
    runlist = f"1 a {command}\n1 b {command}\nwith a checkpoint=dmtcp walltime=0.001 feature=new"
    status = run_experiment(runlist, backend=backend)
    assert set(status["state"]) == {"done"} and status["segment"]["a_1"] >= 3
    # DMTCP prints a warning when it runs as root.
    assert re.sub(r"WARNING: .*\n(  .*\n)*", "", read_run_log("a_1")) == read_run_log("b_1")
    assert Path("results/a_1/out.txt").read_text() == Path("results/b_1/out.txt").read_text()
    if backend == "slurm":
        assert set(hpcnb.attempts("results", "a_1")["host"]) == {"n2"}


@requires_dmtcp
def test_restore_skips_a_corrupt_image_and_fails_if_all_are_corrupt():
    write_config_file("p.py", UNMODIFIED_PROGRAM.replace("70", "100"))
    runs = hpcnb.parse_runlist("set checkpoint dmtcp\nset walltime 0.001\n1..2 a python p.py")
    hpcnb.submit(runs)
    wait_until(
        lambda: all(
            Path(f"results/a_{seed}/{CHECKPOINT_DIRECTORY}/dmtcp.2").exists() for seed in (1, 2)
        )
    )
    hpcnb.cancel(runs)
    for pattern in (
        f"a_1/{CHECKPOINT_DIRECTORY}/dmtcp.2.images/*.dmtcp",
        f"a_2/{CHECKPOINT_DIRECTORY}/dmtcp.*/*.dmtcp",
    ):
        for image_path in Path("results").glob(pattern):
            os.truncate(image_path, 1000)
    status = hpcnb.wait(hpcnb.resubmit(runs))
    assert get_states(status) == {"a_1": "done", "a_2": "failed"}
    assert "did not restore" in status["reason"]["a_2"]
    assert list(map(int, Path("results/a_1/out.txt").read_text().split()[::2])) == list(range(100))


@requires_dmtcp
def test_program_terminated_by_dmtcp_fails_despite_exit_0():
    hpcnb.submit(hpcnb.parse_runlist("set checkpoint dmtcp\n1 a touch up; sleep 60"))
    wait_until(Path("results/a_1/up").exists)
    port = ("results/a_1" / CHECKPOINT_DIRECTORY / "port").read_text().strip()
    subprocess.run(["dmtcp_command", "-p", port, "--quit"], check=True)
    assert get_states(hpcnb.wait("results")) == {"a_1": "failed"}


@pytest.mark.parametrize("option", ["--xcheckpoint", "--kcheckpoint"])
def test_checkpoint_option_is_the_one_that_this_version_has(tmp_path, option):
    commands = FakeCommands(tmp_path / "bin")
    commands.set_output("dmtcp_command", f"RUNNING=yes\n  {option}\n  -k, --kill")
    CHECKPOINT_DIRECTORY.mkdir(parents=True)
    (CHECKPOINT_DIRECTORY / "port").write_text("7779")
    session = DmtcpSession(str(tmp_path), {"PATH": str(commands.directory)})
    session.poll_coordinator(should_stop=False)
    session.poll_coordinator(should_stop=True)
    wait_until(lambda: commands.read_calls()[-1].endswith(option))
