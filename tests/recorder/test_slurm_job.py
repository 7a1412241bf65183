"""Real two-node jobs, whose loggers srun starts."""

import json
import os
import re
import signal

import pytest

from hpcnb import telemetry
from support import wait_until

# Allocates 200 MB and keeps one core busy, either itself or through children that run for 20 ms.
# It then writes the CPU time that the kernel reports.
LOAD_SCRIPT = """
import os, sys, time
data = b"x" * (200 << 20)
while sum(os.times()[:4]) < 3:
    if sys.argv[1] == "children":
        os.system("i=0; while [ $i -lt 10000 ]; do i=$((i+1)); done")
import resource
usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
with open(os.environ["SLURMD_NODENAME"] + ".kernel", "w") as file:
    print(sum(usage.ru_utime + usage.ru_stime for usage in usages), file=file)
os._exit(0)
"""


def read_shell_cpu_seconds(path):
    """Return the CPU time of the script and its children, such as srun, from bash's `times`."""
    durations = re.findall(r"(\d+)m([\d.]+)s", path.read_text())
    return sum(60 * int(minutes) + float(seconds) for minutes, seconds in durations)


def submit_two_node_job(slurm, path):
    resource_flags = (
        "--nodes=2",
        "--ntasks-per-node=1",
        "--cpus-per-task=2",
        "--time=10",
        "--mem=1G",
    )
    return slurm.run_command(
        "sbatch", "--parsable", *resource_flags, "--output=job.out", path
    ).strip()


def test_two_nodes_that_peak_at_different_times(slurm, write_job_script, tmp_path):
    (tmp_path / "load.py").write_text(LOAD_SCRIPT)
    job_id = submit_two_node_job(
        slurm,
        write_job_script("""
        telemetry_start --output out
        until [[ -e out/psutil_${SLURM_JOB_ID}_n2.log ]]; do sleep 0.2; done
        times > before
        srun -N1 -n1 -w n1 $PY -S load.py itself
        sleep 1
        srun -N1 -n1 -w n2 $PY -S load.py children
        times > after
        """),
    )
    wait_until(lambda: not slurm.list_jobs(), 200, interval=0.3)
    merged = json.loads((tmp_path / "out" / f"psutil_{job_id}.summary.json").read_text())
    assert (merged["exit_status"], merged["nodes_missing"], merged["nodes_partial"]) == (0, [], [])
    assert (merged["total_cpus"], merged["booked_walltime_sec"]) == (4, 600)
    kernel_seconds = {
        host: float((tmp_path / f"{host}.kernel").read_text()) for host in ("n1", "n2")
    }
    kernel_seconds["n1"] += read_shell_cpu_seconds(tmp_path / "after") - read_shell_cpu_seconds(
        tmp_path / "before"
    )
    recorded_seconds = {node["hostname"]: node["cpu_core_seconds"] for node in merged["per_node"]}
    print(kernel_seconds, recorded_seconds)
    assert merged["cpu_core_seconds"] == pytest.approx(sum(kernel_seconds.values()), rel=0.03)
    assert recorded_seconds["n2"] == pytest.approx(kernel_seconds["n2"], rel=0.03)

    job = telemetry.load(tmp_path / "out", job_id)
    peak = job.peaks()["peak"]
    for measure, name in (("cpu_pct_sum", "cpu_pct_sum_peak"), ("mem_bytes", "mem_peak_bytes")):
        print(measure, peak[measure], merged[f"{name}_max_node"], merged[f"{name}_sum_of_nodes"])
        assert peak[measure] == pytest.approx(merged[f"{name}_max_node"], rel=0.2, abs=25)
        assert peak[measure] < 0.9 * merged[f"{name}_sum_of_nodes"]
    assert job.series().cpu_core_seconds.sum() == pytest.approx(merged["cpu_core_seconds"])
    assert job.advice().loc[job_id, ["ppn_booked", "mem_booked"]].tolist() == [2, 1]


def test_a_killed_logger_is_reported_and_does_not_fail_the_job(slurm, write_job_script, tmp_path):
    job_id = submit_two_node_job(
        slurm, write_job_script("telemetry_start\nuntil [[ -e release ]]; do sleep 0.1; done")
    )
    summary = tmp_path / f"psutil_{job_id}_n2.log.summary.json"
    wait_until(lambda: summary.exists() and json.loads(summary.read_text())["samples"])
    os.kill(json.loads(summary.read_text())["logger_pid"], signal.SIGKILL)
    (tmp_path / "release").touch()
    wait_until(lambda: not slurm.list_jobs(), interval=0.3)
    assert "partial, as the logger did not finish: n2" in (tmp_path / "job.out").read_text()
    assert "ExitCode=0:0" in slurm.run_command("scontrol", "show", "job", job_id)
    with pytest.warns(telemetry.TelemetryWarning, match="n2"):
        job = telemetry.load(tmp_path, job_id)
    assert job.summary["nodes_partial"] == ["n2"]
    assert telemetry.request(job.advice()) == {"ppn": 2, "mem_request": 1, "walltime": 10 / 60}


def test_a_cancelled_job_is_merged_as_terminated(slurm, write_job_script, tmp_path):
    # The step creates `ready`: if cancelled before its launch, srun fails with another status.
    body = "telemetry_start; srun sh -c 'touch ready; exec sleep 600'"
    job_id = submit_two_node_job(slurm, write_job_script(body))
    wait_until(lambda: (tmp_path / "ready").exists() and len(list(tmp_path.glob("*.log"))) == 2)
    slurm.run_command("scancel", job_id)
    wait_until(lambda: not slurm.list_jobs(), interval=0.3)
    merged = json.loads((tmp_path / f"psutil_{job_id}.summary.json").read_text())
    assert (merged["exit_status"], merged["num_nodes_reporting"]) == (143, 2)
