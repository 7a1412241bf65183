"""Stage-in, the real wrapper and stage-out, with a fake HTCondor pool between them."""

import os
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import psutil
import pytest

import hpcnb
from hpcnb.backends.condor import Condor
from hpcnb.backends.job import INDEX_PLACEHOLDER, JobStatus
from hpcnb.control import observations, stage_out
from hpcnb.ledger.records import Site
from programs import (
    COLLISION_CASES,
    DETACHING_COMMANDS,
    get_states,
    read_run_log,
    write_config_file,
)


class FakePool:
    def __init__(self, scratch_directory):
        self.scratch_directory, self.submitted_jobs, self.queued_jobs = scratch_directory, [], {}

    def submit(self, job, script):
        self.submitted_jobs.append(job)
        job_ids = [f"{len(self.submitted_jobs)}.{index}" for index in range(job.count)]
        self.queued_jobs |= {job_id: (job, index) for index, job_id in enumerate(job_ids)}
        return job_ids

    def cancel(self, job_ids):
        for job_id in job_ids:
            self.queued_jobs.pop(job_id, None)

    def query(self, job_ids):
        return [
            JobStatus(job_id, job.name, index, "queued")
            for job_id, (job, index) in self.queued_jobs.items()
        ]

    def execute_queued_jobs(self):
        """Execute each queued run as a node would, and return the paths of the output archives."""
        archive_paths = []
        for job_id, (job, index) in list(self.queued_jobs.items()):
            if job.file_transfer:
                node_directory = self.scratch_directory / job_id
                node_directory.mkdir(parents=True)
                for input_transfer in job.transfers(">"):
                    shutil.copy(
                        input_transfer.local.replace(INDEX_PLACEHOLDER, str(index)),
                        node_directory / input_transfer.remote,
                    )
                subprocess.run([job.executable, *job.arguments], cwd=node_directory, check=True)
                [output_transfer] = job.transfers("<")
                archive_path = Path(output_transfer.local.replace(INDEX_PLACEHOLDER, str(index)))
                archive_paths.append(archive_path)
                archive_path.parent.mkdir(exist_ok=True)
                shutil.copy(node_directory / output_transfer.remote, archive_path)
                del self.queued_jobs[job_id]
        return archive_paths


@pytest.fixture
def pool(working_directory, profile, monkeypatch):
    profile('backend = "condor"\nshared_files = false')
    pool = FakePool(working_directory / "nodes")
    monkeypatch.setattr(observations, "SNAPSHOT_MAX_AGE_SECONDS", 0)
    monkeypatch.setattr(Condor, "site", lambda _: Site())
    monkeypatch.setattr(Condor, "submit", staticmethod(pool.submit))
    monkeypatch.setattr(Condor, "query", staticmethod(pool.query))
    monkeypatch.setattr(Condor, "cancel", staticmethod(pool.cancel))
    return pool


def test_result_survives_a_crash_during_stage_out(pool, monkeypatch):
    hpcnb.submit(hpcnb.parse_runlist("1 r echo once; false"))
    pool.execute_queued_jobs()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(stage_out, "conclude_segment", lambda *_: 1 / 0)
        hpcnb.status("results")
    assert read_run_log("r_1") == "once\n"
    status = hpcnb.status("results").loc["r_1"]
    assert (status["state"], status["reason"]) == ("failed", "`false` exited with status 1")
    assert sorted(os.listdir("results")) == [".hpcnb", "r_1"]


def test_corrupt_archive_is_kept_and_fails_the_run(pool):
    hpcnb.submit(hpcnb.parse_runlist("1 r seq 100000 > big"))
    [archive_path] = pool.execute_queued_jobs()
    os.truncate(archive_path, 200_000)
    status = hpcnb.status("results").loc["r_1"]
    assert status["state"] == "failed" and "cannot be unpacked" in status["reason"]
    assert [path.stat().st_size for path in Path("results").rglob("*.tar")] == [200_000]


def test_step_failure_persists_across_segments_and_unchanged_inputs_are_not_staged_out(pool):
    write_config_file("large", "data")
    write_config_file("edited", "old")
    command = (
        "[ -e saved ] || { false; echo new > edited; touch saved; exit 85; }; cat large edited"
    )
    hpcnb.submit(hpcnb.sweep("r", command, 1), inputs="large,edited")
    for _ in range(2):
        [archive_path] = pool.execute_queued_jobs()
        assert b"/large" not in archive_path.read_bytes()
        status = hpcnb.advance("results").iloc[0]
    assert (status["state"], status["segment"]) == ("failed", 2)
    assert Path(status["path"], "run.log").read_text() == "datanew\n"
    assert Path(status["path"], "large").is_symlink()
    assert Path(status["path"], "edited").read_text() == "new\n"


def test_checkpointed_run_restarts_if_its_directory_was_deleted(pool):
    hpcnb.submit(hpcnb.parse_runlist("1 r [ $HPCNB_ATTEMPT = 2 ] || exit 85"))
    pool.execute_queued_jobs()
    hpcnb.status("results")
    shutil.rmtree("results/r_1")
    hpcnb.advance("results")
    pool.execute_queued_jobs()
    assert hpcnb.status("results").loc["r_1", ["state", "attempt"]].tolist() == ["done", 2]


def test_submitter_environment_is_not_staged(pool, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret")
    hpcnb.submit(hpcnb.parse_runlist("1 r true"))
    staged_paths = [path for path in Path("results/.hpcnb/jobs").rglob("*") if path.is_file()]
    assert staged_paths and not any(b"s3cret" in path.read_bytes() for path in staged_paths)
    pool.execute_queued_jobs()
    assert get_states(hpcnb.status("results")) == {"r_1": "done"}


def execute_commands(pool, commands):
    hpcnb.submit(pd.DataFrame({"name": "a", "seed": range(len(commands)), "command": commands}))
    pool.execute_queued_jobs()
    return hpcnb.status("results")


def test_files_of_the_program_and_of_hpcnb_both_survive(pool):
    status = execute_commands(pool, list(COLLISION_CASES))
    for expected_files, row in zip(COLLISION_CASES.values(), status.itertuples(), strict=True):
        assert row.state == "done", row.reason
        assert {name: Path(row.path, name).read_text() for name in expected_files} == expected_files


@pytest.mark.skipif(not os.path.exists("/proc"), reason="needs Linux")
def test_no_process_outlives_the_wrapper(pool):
    status = execute_commands(pool, [*DETACHING_COMMANDS, "timeout 70 sleep 61.25 & sleep 0.1"])
    assert status["state"].tolist() == ["done"] * len(DETACHING_COMMANDS) + ["failed"]
    assert not [p for p in psutil.process_iter(["cmdline"]) if "61.25" in (p.info["cmdline"] or ())]
