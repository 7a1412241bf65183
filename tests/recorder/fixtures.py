"""Fixtures for the tests of both `recorder` and `telemetry`."""

import json
import os

import pytest

START_TIMESTAMP = 1_800_000_000
_JOB_VARIABLE_PREFIXES = ("PBS_", "SLURM_JOB", "SLURMD_", "HPC_DASH", "CUDA_", "NVIDIA_")


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    """An empty working directory, and an environment without the variables of a job."""
    for name in list(os.environ):
        if name.startswith(_JOB_VARIABLE_PREFIXES):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


class JobFileWriter:
    """Writes the files of a synthetic job. Times are seconds after `START_TIMESTAMP`."""

    def __init__(self, directory):
        self.directory = directory

    @staticmethod
    def format_sample(host, end_time, interval=0.5, job_id="7", **fields):
        sample = {"event": "job_log", "job_id": job_id, "hostname": host}
        sample |= {"t": round(START_TIMESTAMP + end_time, 3), "dt_sec": interval, "cpu_pct_sum": 0}
        return json.dumps(sample | fields) + "\n"

    def write_stream(
        self,
        host,
        cpu_percents,
        start_time=0,
        interval=0.5,
        job_id="7",
        exit_status=0,
        start_fields=(),
        **columns,
    ):
        """Write a sample for each of `cpu_percents`. `exit_status=None` omits the end event."""
        start_event = {"event": "job_start", "job_id": job_id, "hostname": host}
        start_event |= {"t": START_TIMESTAMP + start_time, "allowed_cpus": [0, 1, 2, 3]}
        text = json.dumps(start_event | dict(start_fields)) + "\n"
        for index, cpu_percent in enumerate(cpu_percents):
            fields = {name: values[index] for name, values in columns.items()}
            end_time = start_time + (index + 1) * interval
            text += self.format_sample(
                host, end_time, interval, job_id, cpu_pct_sum=cpu_percent, **fields
            )
        if exit_status is not None:
            end_event = {"event": "job_end", "job_id": job_id, "exit_status": exit_status}
            text += json.dumps(end_event) + "\n"
        path = self.directory / f"psutil_{job_id}_{host}.log"
        path.write_text(text)
        return path

    def write_summary(self, host, job_id="7", **fields):
        record = {"job_id": job_id, "hostname": host, "duration_sec": 10, "cpu_core_seconds": 10}
        record |= {"allowed_cpus": [0, 1], "exit_status": 0} | fields
        path = self.directory / f"psutil_{job_id}_{host}.log.summary.json"
        path.write_text(json.dumps(record))
        return path

    def write_manifest(self, *hosts, job_id="7"):
        stream_names = {host: f"psutil_{job_id}_{host}.log" for host in hosts}
        entries = [
            {"hostname": host, "node_rank": rank, "log": name, "summary": f"{name}.summary.json"}
            for rank, (host, name) in enumerate(stream_names.items())
        ]
        record = {"schema": "manifest-v1", "job_id": job_id, "files": entries}
        (self.directory / f"psutil_{job_id}.manifest.json").write_text(json.dumps(record))


@pytest.fixture
def job_files(tmp_path):
    return JobFileWriter(tmp_path)
