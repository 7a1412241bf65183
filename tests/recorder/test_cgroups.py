import json
import os
import subprocess
from pathlib import Path

import pytest

from hpcnb.recorder import block_devices, cgroup
from hpcnb.telemetry import TelemetryError
from support import wait_until

MOUNTINFO = """\
30 24 0:26 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
31 24 0:27 / /cg/memory rw shared:9 - cgroup cgroup rw,memory
32 24 0:28 / /cg/unified rw - cgroup2 cgroup2 rw,nsdelegate
"""


@pytest.mark.parametrize(
    ("path", "job_id", "expected_path"),
    [
        ("/slurmstepd.scope/job_12/step_0/user/task_0", "12", "slurmstepd.scope/job_12"),
        ("/pbs_jobs.service/jobid/12[3].pbs", "12[3].pbs", "pbs_jobs.service/jobid/12[3].pbs"),
        (r"/pbspro-12.a\x2db.slice", "12.a-b", r"pbspro-12.a\x2db.slice"),
        ("/slurmstepd.scope/sEKNKTV3WPV500/step_0/user", "12", "slurmstepd.scope/sEKNKTV3WPV500"),
        ("/system.slice/sEKNKTV3WPV500", "12", None),
        ("/slurm/uid_12/job_123/step_12", "12", None),
        ("/user.slice/user-12.slice/session-12.scope", "12", None),
        ("/system.slice/slurmd.service", "12", None),
        ("/", "12", None),
    ],
)
def test_only_a_cgroup_named_for_the_job_is_selected(path, job_id, expected_path):
    expected = {"": Path("/cg/unified", expected_path)} if expected_path else {}
    assert cgroup.find_job_directories(f"0::{path}", MOUNTINFO, job_id) == expected


def test_the_sluid_of_another_job_is_not_selected(monkeypatch):
    membership = "0::/slurmstepd.scope/sEKNKTV3WPV500/step_extern"
    monkeypatch.setenv("SLURM_JOB_SLUID", "sEKNKTV3WPV600")
    assert not cgroup.find_job_directories(membership, MOUNTINFO, "12")
    monkeypatch.setenv("SLURM_JOB_SLUID", "sEKNKTV3WPV500")
    assert cgroup.find_job_directories(membership, MOUNTINFO, "12")


@pytest.mark.parametrize(
    ("bytes_by_device", "expected_bytes"),
    [
        ({"253:0": 100, "9:0": 100, "8:0": 100, "8:16": 100}, 100),  # mirrored
        ({"253:0": 100, "8:0": 50, "8:16": 50}, 100),  # striped
        ({"253:0": 100, "8:0": 130}, 130),  # another partition is used directly
        ({"8:0": 10, "8:16": 20}, 30),
    ],
)
@pytest.mark.parametrize("controller", ["", "blkio"])
def test_io_on_stacked_devices_is_counted_once(
    tmp_path, monkeypatch, controller, bytes_by_device, expected_bytes
):
    devices = {"sda": "8:0", "sda/sda2": "8:2", "sdb": "8:16", "md0": "9:0", "dm-0": "253:0"}
    for name, number in devices.items():
        (tmp_path / name / "slaves").mkdir(parents=True)
        (tmp_path / name / "dev").write_text(f"{number}\n")
        (tmp_path / number).symlink_to(name)
    (tmp_path / "sda/sda2/partition").touch()
    for upper, lower in (("dm-0", "md0"), ("md0", "sda/sda2"), ("md0", "sdb")):
        (tmp_path / upper / "slaves" / Path(lower).name).symlink_to(tmp_path / lower)
    monkeypatch.setattr(block_devices, "DEVICE_DIRECTORY", tmp_path)
    job_cgroup = cgroup.Cgroup({controller: tmp_path})
    file_name = "blkio.throttle.io_service_bytes_recursive" if controller else "io.stat"
    key = "Write " if controller else "rbytes=0 wbytes="
    lines = (f"{device} {key}{count}\n" for device, count in bytes_by_device.items())
    (tmp_path / file_name).write_text("".join(lines))
    assert job_cgroup.read_totals()["cgroup_io_write_bytes"] == expected_bytes


def test_a_controller_that_contains_more_than_the_job_is_not_used():
    membership = "3:cpu,cpuacct:/\n2:memory:/slurm/job_5/step_batch\n0::/slurmd.service"
    assert cgroup.find_job_directories(membership, MOUNTINFO, "5") == {
        "memory": Path("/cg/memory/slurm/job_5")
    }


def test_the_root_cgroup_is_rejected_even_when_explicit(tmp_path):
    (tmp_path / "cgroup.procs").touch()
    with pytest.raises(TelemetryError, match="whole node"):
        cgroup.find_controller_directories(
            tmp_path, f"1 1 0:1 / {tmp_path} rw - cgroup2 cgroup2 rw"
        )


def test_version_2_counts_from_the_start_of_the_recording(tmp_path):
    def write_files(**contents):
        for name, text in contents.items():
            (tmp_path / name.replace("_", ".")).write_text(f"{text}\n")

    write_files(
        cpu_stat="usage_usec 5000000", memory_peak=900, memory_max="max", cpuset_cpus="0-2,8"
    )
    write_files(io_stat="8:0 rbytes=100 wbytes=10 rios=1 wios=1 dbytes=0", memory_current=50)
    job_cgroup = cgroup.Cgroup({"": tmp_path})
    write_files(cpu_stat="usage_usec 7500000", memory_current=400, memory_swap_current=7)
    write_files(
        io_stat="8:0 rbytes=150 wbytes=10 rios=2 wios=1\n8:16 rbytes=5 wbytes=0 rios=1 wios=0"
    )
    write_files(memory_stat="anon 90\ninactive_file 200\nactive_file 100")
    assert list(job_cgroup.read_totals().values()) == [2.5, 55, 0, 2, 0]
    assert list(job_cgroup.read_gauges().values()) == [400, 400, 100, 7, 7]
    assert (job_cgroup.read_cpu_ids(), job_cgroup.read_memory_limit()) == ([0, 1, 2, 8], None)
    write_files(memory_peak=1000, io_stat="")
    assert job_cgroup.read_gauges()["cgroup_mem_peak_bytes"] == 1000
    assert list(job_cgroup.read_totals()) == ["cpu"]


@pytest.fixture(params=[("cpuacct", "memory"), ("",)], ids=["cgroup-v1", "cgroup-v2"])
def real_cgroups(request, monkeypatch):
    """New children of this process's cgroups, with the name that Slurm gives a job's cgroup."""
    job_id = str(os.getpid())
    mounts = cgroup.parse_mounts(Path("/proc/self/mountinfo").read_text())
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    current_cgroups = {name: path for _, names, path in rows for name in names.split(",")}
    created_directories = []
    try:
        for name in request.param:
            try:
                directory = Path(mounts[name][1] + current_cgroups[name], f"job_{job_id}")
                directory.mkdir()
            except KeyError, OSError:
                pytest.skip(f"cannot create a {name or 'version 2'} cgroup")
            created_directories.append(directory)
        monkeypatch.setenv("SLURM_JOB_ID", job_id)
        yield created_directories
    finally:
        for directory in created_directories:
            wait_until(lambda directory=directory: not (directory / "cgroup.procs").read_text())
            directory.rmdir()


def test_a_real_cgroup_counts_processes_outside_the_process_tree(
    real_cgroups, write_job_script, install_stub, tmp_path
):
    install_stub("squeue", "exit 1")
    join_commands = "".join(f"echo $$ > {directory}/cgroup.procs\n" for directory in real_cgroups)
    body = f"""{join_commands}
        $PY -Sc 'b"x" * (200 << 20)'; consume_cpu 0.4
        telemetry_start --interval 60
        (setsid bash -c 'consume_cpu 0.6; touch done' &)
        until [[ -e done ]]; do sleep 0.2; done"""
    subprocess.run(["bash", write_job_script(body)], check=True)
    summary = json.loads(next(tmp_path.glob("*.log.summary.json")).read_text())
    assert summary["cpuacct_path"] == str(real_cgroups[0])
    assert 0.6 <= summary["cpu_core_seconds"] < 1
    if len(real_cgroups) == 2:
        assert summary["cgroup_version"] == "cgroup-v1"
        assert 0 < summary["cgroup_mem_peak_bytes"] < 150 << 20
        per_cpu_total = sum(summary["cpu_core_seconds_by_cpu"])
        assert per_cpu_total == pytest.approx(summary["cpu_core_seconds"], rel=0.05)
    else:
        assert summary["cgroup_version"] == "cgroup-v2"
