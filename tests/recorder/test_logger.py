"""The logger's measurements, compared with those of the kernel."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hpcnb import telemetry
from hpcnb.recorder.devices import parse_gpu_report
from hpcnb.recorder.run_recording import start_run_recording
from support import wait_until

CPU_LOAD_CODE = "import time\nwhile time.process_time() < {}: pass"
RUN_SETTINGS = {"walltime": 2, "mem_request": 4, "ppn": 3, "nodes": 1, "alone": False}
GPU_REPORT = "0, GPU-aa11, 97, 1024, 81559, 61, 412.50\n1, GPU-bb22, 3, 0, 81559, 30, [N/A]\n"


def read_node_summary(directory):
    return json.loads(next(directory.glob("*.log.summary.json")).read_text())


def read_events(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_exited_children_and_orphans_count_but_earlier_and_unrelated_usage_do_not(
    run_job_script, tmp_path
):
    unrelated_process = subprocess.Popen([sys.executable, "-Sc", CPU_LOAD_CODE.format(1)])
    run_job_script("""
        consume_cpu 0.4
        telemetry_start --interval 0.1
        for i in 1 2 3 4 5 6 7 8 9 10; do consume_cpu 0.05; done
        (setsid bash -c 'consume_cpu 0.7; sleep 0.3; touch done' &)
        dd if=/dev/zero of=written bs=1M count=8 status=none
        until [[ -e done ]]; do sleep 0.2; done""")
    unrelated_process.wait()
    summary = read_node_summary(tmp_path)
    assert 1.15 < summary["cpu_core_seconds"] < 1.55
    assert summary["io_write_ops_total"] >= 8
    assert summary["minor_faults_total"] > 5000
    assert (summary["cgroup_version"], summary["partial"]) == ("none", False)
    start_event, *samples, end_event = read_events(next(tmp_path.glob("*.log")))
    event_types = [event["event"] for event in (start_event, samples[0], end_event)]
    assert event_types == ["job_start", "job_log", "job_end"]
    duration = end_event["t"] - start_event["t"]
    assert sum(sample["dt_sec"] for sample in samples) == pytest.approx(duration, abs=0.002)


def test_the_stream_has_every_field_of_the_published_sample(shared_data, tmp_path):
    with telemetry.record():
        pass
    events_by_type = {event["event"]: event for event in read_events(next(tmp_path.glob("*.log")))}
    for reference_event in read_events(shared_data / "telemetry" / "test_sample.ndjson"):
        for name, value in reference_event.items():
            if name == "cgroup_version" or not name.startswith("cgroup_"):
                assert type(events_by_type[reference_event["event"]][name]) is type(value), name


def test_a_block_records_its_exit_status_and_a_peak_between_samples(tmp_path):
    with pytest.raises(SystemExit), telemetry.record(tmp_path / "usage", interval=60) as recording:
        process_status = Path("/proc/self/status").read_text()
        previous_peak_bytes = int(process_status.split("VmHWM:")[1].split()[0]) << 10
        assert len(b"x" * (previous_peak_bytes + (50 << 20)))
        raise SystemExit(4)
    summary = recording.load().summary
    assert summary["exit_status"] == 4
    assert summary["mem_peak_bytes_max_node"] > previous_peak_bytes + (50 << 20)
    assert not [name for name in os.environ if "TELEMETRY" in name]


def test_a_block_runs_when_the_output_is_not_writable(tmp_path, capsys):
    (tmp_path / "file").touch()
    with telemetry.record(tmp_path / "file" / "usage"):
        print("ran")
    stdout_text, stderr_text = capsys.readouterr()
    assert stdout_text == "ran\n" and "nothing is being recorded" in stderr_text
    with pytest.raises(telemetry.TelemetryError, match="interval"), telemetry.record(interval=0):
        pass


def test_a_run_shorter_than_the_interval_is_counted_in_full(tmp_path):
    command = [sys.executable, "-Sc", CPU_LOAD_CODE.format(0.2)]
    process = subprocess.Popen(command, start_new_session=True)
    recording = start_run_recording(
        f"{tmp_path}/telemetry", "a.b_1.1.1", process.pid, dict(os.environ), **RUN_SETTINGS
    )
    usage = os.wait4(process.pid, 0)[2]
    process.returncode = 0
    recording.stop(-15, usage)
    recording.stop(0)
    job = telemetry.load_run(tmp_path)
    assert job.name == "a.b_1"
    assert job.summary["cpu_core_seconds"] == pytest.approx(usage.ru_utime + usage.ru_stime, 0.03)
    assert (job.summary["exit_status"], job.summary["total_cpus"]) == (143, 3)


def test_an_idle_fork_does_not_double_the_memory(run_job_script, tmp_path):
    code = "import os, time; data = b'x' * (200 << 20); os.fork(); time.sleep(0.5); os._exit(0)"
    run_job_script(f'telemetry_start --interval 0.1; $PY -Sc "{code}"')
    assert 200 < read_node_summary(tmp_path)["rss_bytes_peak"] >> 20 < 300


def test_recording_a_run_neither_raises_nor_imports_pandas(tmp_path):
    (tmp_path / "file").touch()
    code = f"""
import sys
from hpcnb.recorder.run_recording import start_run_recording
start_run_recording("file/telemetry", "r.1.1", 1, {{}}, **{RUN_SETTINGS}).stop(None)
assert not {{"pandas", "numpy"}} & set(sys.modules)"""
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "r.1.1 is not being recorded" in result.stderr


def test_the_recording_commands_import_neither_numpy_nor_psutil(run_job_script):
    result = run_job_script("""
        export PYTHONPROFILEIMPORTTIME=1
        _hpcnb telemetry shell
        telemetry_start
        telemetry_stop
        _hpcnb telemetry merge .
        $PY -c 'import hpcnb\nwith hpcnb.telemetry.record("block"): pass'""")
    assert result.returncode == 0
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert {"hpcnb.recorder.sampler", "hpcnb.recorder.discovery"} <= modules
    assert not {"numpy", "pandas", "psutil"} & {name.partition(".")[0] for name in modules}


def test_a_killed_logger_leaves_a_partial_summary(tmp_path):
    command = [sys.executable, "-m", "hpcnb", "telemetry", "log", "--summary-every=0.2"]
    with subprocess.Popen([*command, "--interval=0.1", "--job-id=9"]) as logger:
        wait_until(lambda: list(tmp_path.glob("*.json")) and read_node_summary(tmp_path)["samples"])
        logger.kill()
    with pytest.warns(telemetry.TelemetryWarning, match="partial"):
        merged = telemetry.merge(tmp_path, 9)
    assert merged["exit_status"] is None and merged["duration_sec"] > 0


@pytest.mark.parametrize(
    ("visible_devices", "expected_indices", "is_node_scoped"),
    [
        (None, [0, 1], True),
        ("all", [0, 1], True),
        ("MIG-cc33", [0, 1], True),
        ("1", [1], False),
        ("GPU-aa", [0], False),
        ("", [], False),
        ("none", [], False),
    ],
)
def test_only_selected_gpus_are_attributed_to_the_job(
    visible_devices, expected_indices, is_node_scoped
):
    fields = parse_gpu_report(GPU_REPORT, visible_devices)
    assert fields["gpu_indices"] == expected_indices
    assert fields["gpu_is_node_scoped"] == is_node_scoped


def test_gpus_are_recorded_from_a_stub_of_nvidia_smi(install_stub, monkeypatch, tmp_path):
    body = f"[[ $2 == --format=csv,noheader,nounits ]] && printf '{GPU_REPORT}'"
    install_stub("nvidia-smi", body)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with telemetry.record(interval=0.1) as recording:
        wait_until(lambda: "412.5" in next(tmp_path.glob("*.log")).read_text())
        time.sleep(0.1)
    summary = read_node_summary(tmp_path)
    assert summary["gpu_power_peak"] == [412.5, None]
    assert summary["gpu_memory_used_peak"] == [2**30, 0]
    assert recording.load().series().gpu_pct_sum.iloc[-1] == pytest.approx(100)
