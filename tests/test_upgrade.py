"""Work that the release of ledger format 1 did, or started, continues after an upgrade."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import hpcnb
from hpcnb import sim
from programs import read_reasons, read_run_log, run_cells, write_file
from support import wait_until

ROOT = Path(__file__).parent.parent
RELEASE_COMMIT = "f045fe2"

EXPERIMENT = """
import hpcnb
import pandas as pd
from hpcnb import checkpoint, status, submit, sweep

def grow(seed):
    # Its pickle refers to these functions by the modules that defined them.
    submit(sweep("child", "echo grown", 1), quiet=True)
    return seed + 40

def count(seed):
    if (segments := checkpoint.load(default=0)) < 1:
        checkpoint.stop(segments + 1)
    return segments

shell = hpcnb.parse_runlist(
    "1..3 fit cat input.txt\\n1 report cat ../fit_*/run.log\\nafter report fit"
)
runs = pd.concat([shell, sweep("grow", grow, 2), sweep("count", count, 1)])
changed = runs.assign(command=runs["command"].mask(runs["name"] == "report", "true"))
"""


@pytest.fixture
def installation(tmp_path_factory):
    """A directory for PYTHONPATH that holds the release."""
    archive = subprocess.run(
        ["git", "archive", RELEASE_COMMIT, "hpcnb"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE_COMMIT}")
    directory = tmp_path_factory.mktemp("installation")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory)
    return directory


def run_script(installation, statements):
    environment = os.environ | {"PYTHONPATH": str(installation)}
    check = f"assert hpcnb.__file__.startswith({str(installation)!r})\n"
    subprocess.run(
        [sys.executable, "-c", EXPERIMENT + check + statements], env=environment, check=True
    )


@pytest.mark.parametrize("pack", [0, 2])
def test_a_queued_array_runs_after_an_in_place_upgrade(
    working_directory, slurm, profile, installation, pack
):
    profile('backend = "slurm"\ndirectives = ["--hold"]')
    Path("config").mkdir()
    Path("config/input.txt").write_text("fitted\n")
    statements = f"submit(runs, pack={pack}, walltime=0.1)\nsubmit(changed, on_change='keep')"
    run_script(installation, statements)
    assert not list(Path("results").glob("*_*"))

    shutil.rmtree(installation / "hpcnb")
    Path(hpcnb.__file__).parent.copy_into(installation)

    def release_jobs():
        """No client calls hpcnb meanwhile. Return whether the queue is empty."""
        job_ids = subprocess.check_output(["squeue", "-h", "-o", "%F"], text=True).split()
        subprocess.run(["scontrol", "release", *set(job_ids)], capture_output=True)
        return not job_ids

    wait_until(release_jobs, 120, interval=0.5)
    status = hpcnb.status("results")
    assert len(status) == 7 and set(status["state"]) == {"done"}
    assert Path("results/report_1/run.log").read_text() == "fitted\n" * 3
    assert list(hpcnb.collect(status.loc[["grow_2", "count_1"]])["value"]) == [42, 1]
    # Neither the functions' digests nor the digest of the kept change differs.
    run_script(installation, "assert set(submit(changed)['state']) == {'done'}")


PROJECT = """
import hpcnb, helper, pandas as pd
class Model:
    sizes = [1, 2]
def compute_value(seed):
    return helper.SCALE * sum(Model.sizes)
shell = hpcnb.parse_runlist(
    "set inputs data\\n1..2 fit cat k data/table ../../outside\\n0 all cat ../fit_*/run.log\\n"
    "after all fit"
)
df = pd.concat([shell, hpcnb.sweep("f", compute_value, 1)])
"""


@pytest.fixture
def format1_project(working_directory, installation):
    """Results of three attempts, with a reused backup number and a kept change to `config/k`."""
    for path in ("config/k", "config/data/table", "config/.env", "outside"):
        write_file(path, "")
    write_file("helper.py", "SCALE = 1")
    statements = """
import shutil
from pathlib import Path
for version in "1234":
    Path("config/k").write_text(version)
    hpcnb.wait(submit(df, on_change="rerun"))
    hpcnb.wait(hpcnb.resubmit(df))
    if version == "3":
        shutil.rmtree("results/fit_1_bak")
Path("config/k").write_text("4\\n")
submit(df, on_change="keep")
"""
    run_script(installation, PROJECT + statements)


def check_stale_runs(expected_runs, cell=PROJECT):
    statements = "s = hpcnb.status(df); stale = sorted(s.index[s['state'] != 'done'])"
    run_cells(cell, f"{statements}; assert stale == {expected_runs}, s['reason']")


def test_upgrade_makes_nothing_stale_and_later_edits_are_detected(format1_project):
    check_stale_runs([])
    run_cells(PROJECT, "submit_and_wait(df); hpcnb.update_runs(df)")
    assert '"format":1' in Path("results/.hpcnb/format").read_text()
    check_stale_runs(["f_1"], PROJECT.replace("[1, 2]", "[1, 3]"))
    shell_runs = ["all_0", "fit_1", "fit_2"]
    for path, expected_runs in (
        ("helper.py", ["f_1"]),
        ("outside", shell_runs),
        ("config/.env", ["all_0", "f_1", "fit_1", "fit_2"]),
    ):
        text = Path(path).read_text()
        write_file(path, f"{text}\nEDITED = 1")
        check_stale_runs(expected_runs)
        write_file(path, text)
    check_stale_runs([])
    write_file("config/data/added", "")
    check_stale_runs(shell_runs)


VALUES = """
import hpcnb, numpy as np, pandas as pd
values = [{"depth": 2, "bias": True}, [64, 32], np.arange(3), {8, 1}, np.float32(0.1), 1.0, None]
sizes = " ".join(map(str, range(120)))
df = pd.concat([
    hpcnb.sweep("c", 'echo "$x"', 1, x=values),
    hpcnb.sweep("f", lambda x: 0, 1, x=values),
    hpcnb.sweep("i", "echo $x $ppn", 1, x=[1, 2]),
    hpcnb.sweep("all", "true", 1, after="c_*").assign(steps=100),
    hpcnb.parse_runlist(
        f"vary n {sizes}\\nvary y 1 0.50\\n1 a_$n true\\n1 b_$y echo $y\\nafter b_* a_*"
    ),
])
"""


def test_runs_of_format_1_keep_their_names_and_values(working_directory, installation):
    run_script(installation, VALUES + "hpcnb.wait(submit(df, ppn=2))")
    submitted_runs = hpcnb.status("results").index
    check_stale_runs([], VALUES)
    run_cells(VALUES, "submit_and_wait(df, ppn=2); hpcnb.wait(hpcnb.update_runs(df))")
    status = hpcnb.status("results")
    assert status.index.equals(submitted_runs) and set(status["attempt"]) == {1}
    hpcnb.wait(hpcnb.force_rerun(status.loc[["c_x-1_1", "b_1_1"]]))
    assert read_run_log("c_x-1_1") == read_run_log("b_1_1") == "1\n"


def test_backups_of_format_1_remain_the_right_attempts(format1_project, monkeypatch):
    def read_attempt_logs():
        return [hpcnb.logs("results", attempt=number)["log"]["fit_1"] for number in (1, 2, 3, 4)]

    assert read_attempt_logs() == ["", "2", "3", "4"]
    write_file("config/k", "5")
    run_cells(PROJECT, "hpcnb.wait(hpcnb.update_runs(df))")
    assert read_run_log("all_0") == "55" and not list(Path("results").glob("*_bak*"))
    assert read_attempt_logs() == ["", "2", "3", "4"]
    private_files = [
        path for path in Path("results/.hpcnb/private").iterdir() if not path.is_symlink()
    ]
    assert private_files and not any(
        b"XDG_STATE_HOME" in path.read_bytes() for path in private_files
    )
    for path in ("fit_1", ".backups/fit_1_bak3"):
        shutil.rmtree(f"results/{path}")
    hpcnb.restore_backups("results")
    assert read_run_log("fit_1") == "3"


def test_function_of_another_python_is_explained_and_never_executed(
    working_directory, installation
):
    """The release runs with the digest and the import path of another version."""
    statements = """
import sys
from hpcnb.experiment import functions
functions.describe = lambda function: "<function f 0123456789abcdef>"
sys.path[:] = [path.replace("python315.zip", "python311.zip") for path in sys.path]
hpcnb.wait(submit(df))
"""
    cell = """
import os, hpcnb
df = hpcnb.sweep("f", lambda seed: 1 / (seed + int(os.environ["HPCNB_ATTEMPT"]) - 3), [1, 2])
"""
    run_script(installation, cell + statements)
    with pytest.raises(hpcnb.Error, match=r"f_2: .* pickled by Python 3\.11.* submit it again"):
        hpcnb.resubmit("results")
    run_cells(
        cell,
        """
        run = hpcnb.status(df).iloc[0]
        assert run["state"] == "stale" and "hashed under Python 3.11" in run["reason"]
        assert list(submit_and_wait(df, on_change="keep")["state"]) == ["done", "failed"]
        assert list(hpcnb.wait(hpcnb.resubmit(df))["state"]) == ["done", "done"]
        assert list(hpcnb.update_runs(df)["attempt"]) == [1, 2]
        """,
    )


@pytest.mark.parametrize(("backend", "pack"), [("local", 0), ("slurm", 0), ("slurm", 1)])
@pytest.mark.parametrize("raises_format", [False, True])
def test_jobs_of_the_release_in_another_environment_lose_no_result(
    working_directory, slurm, installation, backend, pack, raises_format
):
    # The interpreter of the other environment imports the release, whoever starts it.
    interpreter = installation / "python"
    interpreter.write_text(f'#!/bin/sh\nPYTHONPATH={installation} exec {sys.executable} "$@"\n')
    interpreter.chmod(0o755)
    runlist = (
        "1..3 a until [ -e ../../go ]; do sleep 0.1; done; echo $seed\n"
        "1 b [ -e saved ] || { touch saved; until [ -e ../../go ]; do sleep 0.1; done; exit 85; }\n"
        "0 all cat ../a_*/run.log\nafter all a b"
    )
    statements = f"""
import os, sys
sys.executable = {str(interpreter)!r}
del os.environ["PYTHONPATH"]
submit(hpcnb.parse_runlist({runlist!r}), {backend!r}, pack={pack}, walltime=0.1)
"""
    run_script(installation, statements)
    wait_until(lambda: "running" in set(hpcnb.status("results")["state"]))
    if raises_format:
        hpcnb.submit(hpcnb.sweep("new", "true", 1), backend, pack=pack, walltime=0.1)
    Path("go").touch()
    status = hpcnb.wait("results", timeout=150)
    assert read_reasons(status) == {} and set(status["attempt"]) == {1}
    assert read_run_log("all_0") == "1\n2\n3\n"


SIMULATION = """
def simulate(seed):
    result = hpcnb.sim.simulate(hpcnb.sim.generate(50, seed=seed), hpcnb.sim.hosts(2, 8))
    result.scorecard()  # its cached samples are pickled too
    runs = sweep("a", "true", range(4))
    forecast = hpcnb.sim.forecast(runs, durations=60, slots=2, dest_dir="other")
    return result, result.at(), forecast

hpcnb.wait(submit(sweep("simulate", simulate, 1), backend="local"))
"""


def test_simulations_that_the_release_stored_as_values_open_whole(working_directory, installation):
    run_script(installation, SIMULATION)
    (result, snapshot, forecast) = hpcnb.collect("results")["value"].iloc[0]
    expected = sim.simulate(sim.generate(50, seed=1), sim.hosts(2, 8))
    assert result.scorecard().equals(expected.scorecard())
    assert result.placements.equals(expected.placements)
    assert snapshot.per_host.equals(expected.at().per_host)
    assert (forecast.finish - forecast.created_at).total_seconds() == 120
    assert list(forecast.vary(slots=[1, 4])["hours"] * 3600) == [240, 60]
