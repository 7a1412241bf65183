"""telemetry_start and telemetry_stop in real scripts. PBS's launchers are stubs."""

import json
import os
import signal
import subprocess
import time

import pytest

from hpcnb import telemetry
from hpcnb.cli.main import main
from hpcnb.recorder import allocation, launch
from support import wait_until


def read_merged_summary(directory):
    manifest = json.loads(next(directory.glob("*.manifest.json")).read_text())
    return json.loads((directory / manifest["merged_summary"]).read_text())


def test_the_scripts_status_and_traps_are_kept(run_job_script, tmp_path):
    result = run_job_script("""
        trap 'echo "it'\\''s $?"' EXIT
        telemetry_start --output "a b/"
        telemetry_start
        sleep 0.1 & wait
        exit 3""")
    assert (result.returncode, result.stdout) == (3, "it's 3\n")
    assert "already recording" in result.stderr
    assert read_merged_summary(tmp_path / "a b")["exit_reason"] == "failed with exit status 3"
    assert not list((tmp_path / "a b").glob(".*"))


def test_stop_returns_the_status_and_a_second_recording_keeps_the_first(run_job_script, tmp_path):
    result = run_job_script("""
        trap 'echo user_trap' TERM
        telemetry_start --output usage.log
        (exit 5) || telemetry_stop || echo "status $?"
        trap -p
        telemetry_start --output usage.log --no-merge
        telemetry_stop 0; echo $$""")
    *lines, shell_pid = result.stdout.splitlines()
    assert lines[:2] == ["status 5", "trap -- 'echo user_trap' SIGTERM"]
    assert "hpcnb" not in result.stdout
    assert not (tmp_path / f"psutil_local_{shell_pid}-2.summary.json").exists()
    assert telemetry.merge(tmp_path, f"local_{shell_pid}")["exit_status"] == 5
    assert telemetry.merge(tmp_path, f"local_{shell_pid}-2")["exit_status"] == 0


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--color", "unrecognized arguments: --color"),
        ("--interval 0", "interval must be 0.1 to 3600"),
        ("--output job.sh/x/", "Not a directory"),
        ("--telemetry-bin absent", "absent is not an executable program"),
    ],
)
def test_a_start_failure_only_warns(run_job_script, options, expected_message):
    result = run_job_script(f"telemetry_start {options}; echo ran; telemetry_stop")
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert expected_message in result.stderr


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, None)])
def test_a_signalled_script_exits_by_that_signal_and_is_summarized(
    write_job_script, tmp_path, number, status
):
    body = "telemetry_start; touch ready; while :; do sleep 0.1; done"
    job = subprocess.Popen(["bash", write_job_script(body)], start_new_session=True)
    wait_until((tmp_path / "ready").exists)
    os.killpg(job.pid, number)
    assert job.wait() == -number
    wait_until(lambda: "job_end" in next(tmp_path.glob("*.log")).read_text())
    assert telemetry.merge(tmp_path)["exit_status"] == status


def test_sigterm_during_stop_ends_the_script_after_the_merge(write_job_script, tmp_path):
    # As a scheduler does, signal both the script and its child.
    body = """
        telemetry_start
        _hpcnb() { kill -TERM $$; $PY -m hpcnb "$@" & kill -TERM $!; wait $!; }
        exit 3"""
    result = subprocess.run(["bash", write_job_script(body)], timeout=60)
    assert result.returncode == -signal.SIGTERM
    assert read_merged_summary(tmp_path)["exit_status"] == 3


@pytest.fixture
def pbs_head_node(tmp_path, monkeypatch, install_stub):
    hostname = allocation.get_hostname({})
    (tmp_path / "nodes").write_text(f"{hostname}.x\n{hostname}.x\nzz.x\nzz.x\naa.x\naa.x\n")
    monkeypatch.setenv("PBS_NODEFILE", str(tmp_path / "nodes"))
    monkeypatch.setenv("PBS_JOBID", f"{os.getpid()}[2].server")
    monkeypatch.setenv("USER", "a user")
    install_stub(
        "qstat", "echo '    Resource_List.mem = 6gb\n    Resource_List.walltime = 01:30:00'"
    )
    return hostname


@pytest.mark.parametrize(
    ("launcher", "body"),
    [
        ("pbs_tmrsh", 'shift; cd /; exec env -i PBS_JOBID="$PBS_JOBID" "$@"'),
        (
            "pbsdsh",
            'host=$(sed -n "$(($2 + 1))p" "$PBS_NODEFILE"); shift 3; cd /\n'
            'exec env -i PBS_JOBID="$PBS_JOBID" "$@" --hostname="${host%.x}"',
        ),
    ],
)
def test_pbs_starts_one_logger_on_each_node(
    pbs_head_node, install_stub, run_job_script, tmp_path, launcher, body
):
    install_stub(launcher, f"ls {tmp_path}/a_user/*.manifest.json || exit 9\n{body}")
    run_job_script("telemetry_start --output '{user}/use-{jobid}.log'")
    summary = read_merged_summary(tmp_path / "a_user")
    ranks = [(node["hostname"], node["node_rank"]) for node in summary["per_node"]]
    assert ranks == [(pbs_head_node, 0), ("aa", 1), ("zz", 2)]
    manifest = json.loads(next(tmp_path.glob("a_user/*.manifest.json")).read_text())
    assert [(entry["hostname"], entry["node_rank"]) for entry in manifest["files"]] == ranks
    assert (tmp_path / "a_user" / f"use-{os.getpid()}_2_.server_zz.log").exists()
    assert (summary["exit_status"], summary["total_cpus"]) == (0, 6)
    advice = telemetry.load(tmp_path / "a_user").advice().iloc[0]
    assert (advice.walltime_booked, advice.mem_booked) == (1.5, 2)


def test_a_failed_launch_is_reported_before_the_work_begins(
    pbs_head_node, install_stub, run_job_script, tmp_path
):
    install_stub("pbs_tmrsh", "exit 254")
    result = run_job_script("telemetry_start; echo working >&2")
    startup_stderr, shutdown_stderr = result.stderr.split("working")
    assert "logger for zz failed to start (exit status 254)" in startup_stderr
    assert "missing from the totals: aa, zz" in shutdown_stderr
    assert (result.returncode, read_merged_summary(tmp_path)["nodes_missing"]) == (0, ["aa", "zz"])


def test_a_hung_launcher_is_reported_and_terminated(
    pbs_head_node, install_stub, monkeypatch, capsys, tmp_path
):
    install_stub("pbs_tmrsh", "exec sleep 600")
    monkeypatch.setattr("hpcnb.recorder.session.START_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr("hpcnb.recorder.session.STOP_TIMEOUT_SECONDS", 0.3)
    with telemetry.record() as recording:
        assert "aa, zz after 0.3 s" in capsys.readouterr().err
        wait_until(lambda: list(tmp_path.glob("*.log")))
        time.sleep(0.1)
    assert not any(logger.is_running() for logger in recording.loggers)


def test_without_a_launcher_only_the_head_node_is_measured_with_a_warning(
    pbs_head_node, run_job_script, tmp_path
):
    result = run_job_script("PATH=/nonexistent telemetry_start")
    assert "only the head node is measured" in result.stderr
    summary = read_merged_summary(tmp_path)
    assert (summary["num_nodes_reporting"], summary["nodes_missing"]) == (1, ["aa", "zz"])


def test_single_node_uses_no_launcher_and_expects_no_other_node(
    pbs_head_node, install_stub, run_job_script, tmp_path
):
    install_stub("pbs_tmrsh", "touch launched")
    assert run_job_script("telemetry_start --single-node").stderr == ""
    assert read_merged_summary(tmp_path)["num_nodes_allocated"] == 1
    assert not (tmp_path / "launched").exists()


def test_a_logger_does_not_inherit_the_descriptors_of_the_script(run_job_script):
    result = run_job_script("""
        exec 7> >(cat; touch closed)
        telemetry_start
        exec 7>&-
        for attempt in {1..200}; do [[ -e closed ]] && exit 0; sleep 0.1; done
        exit 1""")
    assert (result.returncode, result.stderr) == (0, "")


def test_stop_accepts_the_state_that_the_shell_stores(job_files):
    job_files.write_summary("a")
    exited_logger = {"hostname": "a", "pid": os.getpid(), "born": -1, "remote": False}
    recording = {"directory": str(job_files.directory), "job_id": "7", "loggers": [exited_logger]}
    assert main(["telemetry", "stop", json.dumps({"recording": recording, "merge": True})]) == 0
    assert (job_files.directory / "psutil_7.summary.json").exists()


def test_launchers_are_chosen_in_order_and_by_absolute_path(install_stub, tmp_path):
    for name in ("srun", "pbsdsh", "pbs_tmrsh"):
        install_stub(name, "")
    assert launch.find_launcher({"PATH": "bin", "PBS_NODEFILE": "x"}) == f"{tmp_path}/bin/pbs_tmrsh"
    assert launch.find_launcher({"PATH": "bin"}) == f"{tmp_path}/bin/srun"
    assert launch.resolve_hpcnb_command("srun", {"PATH": "bin"}) == [f"{tmp_path}/bin/srun"]
