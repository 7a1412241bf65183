"""HTCondor's submit descriptions, statuses and errors. test_conformance.py uses a real pool."""

import subprocess
from datetime import datetime

import pytest

import hpcnb
from backends.fake_commands import FakeCommands
from hpcnb import JobDescription
from hpcnb.backends.base import Full, Rejected, Unreachable
from hpcnb.backends.classads import parse_job_status
from hpcnb.backends.condor import Condor
from hpcnb.jobs.states import convert_status


@pytest.fixture
def commands(tmp_path):
    return FakeCommands(tmp_path / "bin")


def render_submit_description(**fields):
    lines = Condor({}).script(JobDescription(executable="true", **fields)).splitlines()
    return dict(line[8:].partition(" = ")[::2] for line in lines if line.startswith("#CONDOR "))


@pytest.mark.parametrize(
    ("ad", "expected_state"),
    [
        ({"JobStatus": 0}, "Running"),
        ({"JobStatus": 1}, "Running"),
        ({"JobStatus": 2}, "Running"),
        ({"JobStatus": 5}, "Suspended"),
        ({"JobStatus": 4, "ExitCode": 0}, "Done"),
        ({"JobStatus": 4, "ExitCode": 0, "NumJobStarts": 2}, "Done"),
        ({"JobStatus": 4, "ExitCode": 2}, "Failed"),
        ({"JobStatus": 4, "ExitBySignal": True, "ExitSignal": 9}, "Failed"),
        ({"JobStatus": 3, "ExitCode": 0}, "Canceled"),
        ({"JobStatus": 42}, "Unknown"),
    ],
)
def test_job_status_maps_to_saga_state(ad, expected_state):
    assert (
        convert_status(parse_job_status({"ClusterId": 1, "ProcId": 0, **ad})).state
        == expected_state
    )


def test_fields_become_submit_commands_and_requirements():
    description = render_submit_description(
        queue="Container", count=3, ppn=2, mem_request=1.5, gpus=1, email="mailto:me@example.org",
        candidate_hosts=["a", "b.example.org"], architecture="x86_32", operating_system="MACOS",
    )  # fmt: skip
    expected = {"universe": "container", "request_cpus": "2", "request_memory": "1536"}
    expected |= {"request_gpus": "1", "notify_user": "me@example.org", "queue 3": ""}
    assert expected.items() <= description.items()
    for fragment in ("^(a|b[.]example[.]org)[.]", 'Arch == "INTEL"', 'OpSys == "OSX"'):
        assert fragment in description["requirements"]


@pytest.mark.parametrize(
    ("site_default", "is_replaced"),
    [
        ("128", True),
        ("ifthenelse(MemoryUsage =!= UNDEFINED,MemoryUsage,(ImageSize+1023)/1024)", True),
        ("4096", False),
    ],
)
def test_only_the_built_in_default_memory_is_replaced(commands, site_default, is_replaced):
    commands.set_output("condor_config_val", f"{site_default}\n")
    script = commands.create_backend(Condor).script(JobDescription(executable="true", ppn=3))
    assert ("request_memory" in script) == ("{6144," in script) == is_replaced


@pytest.mark.parametrize("has_home", [True, False])
def test_staged_job_gets_a_home_that_exists(tmp_path, has_home):
    job = JobDescription(executable="sh", arguments=["-c", "cd && pwd"], shared_files=False)
    home = tmp_path / "home"
    if has_home:
        home.mkdir()
    command = ["sh", "-c", Condor({}).script(job), "job.sh", "1", "0"]
    subprocess.run(command, cwd=tmp_path, env={"HOME": str(home)}, check=True)
    assert (tmp_path / "out/to.0/0.log").read_text() == f"{home if has_home else tmp_path}\n"


def test_past_start_time_sets_no_deferral_time():
    assert "deferral_time" not in render_submit_description(start_time=datetime(2001, 1, 1))
    start_time = datetime(2100, 1, 1)
    assert (
        0
        <= int(render_submit_description(start_time=start_time)["deferral_time"])
        - start_time.timestamp()
        <= 2
    )


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"queue": "short"}, "universe"),
        ({"nodes": 2}, "nodes=2"),
        ({"directives": ["queue 5"]}, "NAME = VALUE"),
    ],
)
def test_unsupported_field_is_rejected_by_name(fields, expected_message):
    with pytest.raises(Rejected, match=expected_message):
        render_submit_description(**fields)


@pytest.mark.parametrize(
    ("stderr", "expected_error"),
    [
        ("ERROR: Number of submitted jobs would exceed MAX_JOBS_PER_OWNER", Full),
        ("ERROR: Can't find address of local schedd", Unreachable),
        ("ERROR: Failed to create cluster\nUser is disabled", Full),
        ("ERROR: Failed to create cluster", Unreachable),
        ("ERROR: Failed to commit job submission into the queue.", Unreachable),
        ('ERROR: Failed to set Cmd="sh" for job 4.0 (110)', Unreachable),
        ("ERROR: Failed to commit job submission into the queue.\nERROR: no project", Rejected),
        ("ERROR: Parse error in expression", Rejected),
    ],
)
def test_submit_errors_are_classified(commands, tmp_path, stderr, expected_error):
    commands.set_output("condor_submit", stderr=stderr, exit_status=1)
    (tmp_path / "job.sh").write_text("#!/bin/sh\n")
    with pytest.raises(expected_error):
        commands.create_backend(Condor).submit(
            JobDescription(executable="true"), f"{tmp_path}/job.sh"
        )


def test_empty_output_is_an_empty_queue_but_truncated_output_is_an_error(commands):
    commands.set_output("condor_q")
    assert commands.create_backend(Condor).query([]) == []
    commands.set_output("condor_q", '[\n{"ClusterId": 1,')
    with pytest.raises(Unreachable):
        commands.create_backend(Condor).query([])


@pytest.mark.parametrize(
    ("command", "settings", "expected_message"),
    [
        (lambda seed: seed, {}, "Python function"),
        ("true", {"pack": 2}, "pack"),
        ("true", {"telemetry": True}, "telemetry"),
        ("true", {"nodes": 2}, "nodes=2"),
        ("true", {"backend": "slurm"}, "shared_files"),
    ],
)
def test_dry_run_rejects_features_that_require_shared_files(
    working_directory, command, settings, expected_message
):
    settings = {"backend": "condor", "shared_files": False, "dry_run": True} | settings
    with pytest.raises(hpcnb.Error, match=expected_message):
        hpcnb.submit(hpcnb.sweep("r", command, 1), **settings)


def test_dry_run_requires_no_pool(working_directory, capsys):
    hpcnb.submit(hpcnb.sweep("r", "true", range(3)), "condor", shared_files=False, dry_run=True)
    stdout = capsys.readouterr().out
    assert "#CONDOR queue 3" in stdout and "should_transfer_files = YES" in stdout
