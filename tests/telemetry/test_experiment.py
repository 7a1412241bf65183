"""`telemetry=True` on real experiments, and the resulting advice."""

import sys

import pytest

import hpcnb
from hpcnb import telemetry

SETTINGS = ["ppn", "mem_request", "walltime"]
CPU_LOAD_CODE = "import sys, time\nwhile time.process_time() < float(sys.argv[1]): pass"
CPU_LOAD_COMMAND = f"{sys.executable} -Sc '{CPU_LOAD_CODE}' $cpu"


def test_runs_that_share_a_machine_are_measured_and_advised_separately(tmp_path):
    df = hpcnb.sweep(
        "r", f"{CPU_LOAD_COMMAND}; sleep 0.7; exit $code", [1], cpu=[0.2, 0.9], code=[0, 1]
    )
    df = df.assign(dest_dir=str(tmp_path / "results"), ppn=2, mem_request=8, walltime=3)
    hpcnb.submit(df, backend="local", telemetry=True, slots=8)
    runs = hpcnb.wait(df, timeout=120)
    for run in runs.itertuples():
        summary = telemetry.load_run(run.path).summary
        assert summary["cpu_core_seconds"] == pytest.approx(run.cpu, abs=0.12)
        assert summary["exit_status"] == run.code

    advice = telemetry.advise(df)
    assert advice.equals(telemetry.advise(tmp_path / "results").loc[advice.index])
    assert advice.loc[df.code == 0, SETTINGS].to_numpy().tolist() == [[1, 0.2, 0.05]] * 2
    assert advice.loc[df.code == 1, SETTINGS].to_numpy().tolist() == [[2, 8, 3]] * 2
    assert telemetry.request(advice) == {"ppn": 2, "mem_request": 8, "walltime": 3}

    hpcnb.resubmit(df.assign(**advice[SETTINGS]), slots=8)
    assert hpcnb.wait(df, timeout=120).attempt.tolist() == (1 + df.code).tolist()


def test_runs_without_telemetry_keep_their_request(tmp_path):
    df = hpcnb.sweep("r", "true", [1]).assign(dest_dir=str(tmp_path / "results"), walltime=3)
    hpcnb.submit(df, backend="local")
    hpcnb.wait(df, timeout=120)
    advice = telemetry.advise(df)
    assert telemetry.request(advice)["walltime"] == 3
    assert "mem_request" not in telemetry.request(advice)
    assert advice.note.item() == "no telemetry, so nothing is lowered"
    hpcnb.resubmit(df.assign(**advice[SETTINGS]))


def test_a_two_node_run_on_slurm_is_recorded_on_both(slurm, tmp_path):
    launch_prefix = "until ls telemetry/*_n2.log; do sleep 0.2; done; srun -N2 -n2 "
    df = hpcnb.sweep("r", launch_prefix + CPU_LOAD_COMMAND, [1], cpu=[1.0]).assign(
        dest_dir=str(tmp_path / "results")
    )
    hpcnb.submit(df, backend="slurm", telemetry=True, nodes=2, mem_request=1, walltime=1)
    (path,) = hpcnb.wait(df, timeout=200).path
    job = telemetry.load_run(path)
    assert (job.hosts, job.warnings) == (["n1", "n2"], [])
    for node in job.summary["per_node"]:
        assert 0.9 < node["cpu_core_seconds"] < 1.4
    assert telemetry.advise(df).mem_booked.item() == 1
