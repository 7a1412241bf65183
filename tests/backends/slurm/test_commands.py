"""Rejections, timeouts and unusual output of Slurm's commands."""

from pathlib import Path

import pytest

import hpcnb
from backends.slurm.helpers import (
    IS_FIRST_ARRAY,
    uses_accounting,
    wait_for_empty_queue,
    wait_for_started_runs,
)
from hpcnb.control import observations
from programs import get_states, run_cli, run_experiment, submit_from_subprocess


def test_rejection_reports_slurms_message_and_leaves_the_runs_new(slurm):
    runs = hpcnb.parse_runlist("1..2 r true\n0 last true\nafter last r")
    with pytest.raises(hpcnb.Error, match=r"(?i)invalid partition"):
        hpcnb.submit(runs, queue="nowhere")
    assert set(hpcnb.status(runs)["state"]) == {"new"}
    assert slurm.list_jobs() == []
    assert set(hpcnb.wait(hpcnb.submit(runs))["state"]) == {"done"}


def test_long_rejection_keeps_its_cause(slurm, wrap_command):
    lines = ["project mylab has used up its allocation", *[f"Rule: {'x' * 80}"] * 30, "failed"]
    Path("message").write_text("\n".join(lines))
    wrap_command("sbatch", f"cat {Path('message').resolve()} >&2; exit 1")
    with pytest.raises(hpcnb.Error, match=" ".join(lines)):
        hpcnb.submit(hpcnb.parse_runlist("1 r true"))
    assert lines[0] in hpcnb.status("results")["reason"].item()


def test_settings_and_directives_override_sbatch_variables(slurm, monkeypatch):
    variables = {"TIMELIMIT": "5", "PARTITION": "absent", "MEM_PER_CPU": "1", "WAIT": "1"}
    for name, value in {**variables, "RESERVATION": "absent"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    runs = hpcnb.parse_runlist("1 r squeue -h -j $HPCNB_JOB_ID -o '%P %l %m'")
    settings = {"walltime": 2, "queue": "debug", "mem_request": "64M"}
    with pytest.raises(hpcnb.Error, match=r"(?i)reservation"):  # no setting contradicts this one
        hpcnb.submit(runs, **settings)
    status = hpcnb.wait(hpcnb.submit(runs, directives=["--reservation="], **settings))
    assert hpcnb.logs(status)["log"].item() == "debug 2:00:00 64M"


def test_number_in_a_banner_is_not_taken_for_the_job_id(slurm, wrap_command):
    wrap_command("sbatch", "echo 12; $REAL \"$@\" && printf 'Hours used:\\n3400\\n'")
    status = hpcnb.submit(hpcnb.parse_runlist("1 banner true"), directives=["--hold"])
    jobs = slurm.run_command("squeue", "-h", "-r", "-o", "%i %j")
    assert f"{status['job_id'].item()} banner." in jobs


def test_unsatisfiable_request_is_held_until_resubmitted_with_fewer_nodes(slurm):
    slurm.run_command("scontrol", "create", "PartitionName=serial", "Nodes=ALL", "MaxNodes=1")
    runlist = "set queue serial\n1 r true\nwith r nodes=2\n0 last true\nafter last r"
    status = run_experiment(runlist)
    assert get_states(status) == {"r_1": "held", "last_0": "waiting"}
    assert "Partition" in status["reason"]["r_1"]
    assert set(hpcnb.wait(hpcnb.resubmit(status, nodes=1))["state"]) == {"done"}


def test_job_accepted_despite_an_sbatch_timeout_is_not_submitted_twice(slurm, wrap_command):
    timeout_command = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"
    wrap_command(
        "sbatch",
        f'if {IS_FIRST_ARRAY}; then $REAL "$@" >/dev/null; {timeout_command}; fi; exec $REAL "$@"',
    )
    status = run_experiment("1..3 timed_out echo $seed >> ../../ran; sleep 3")
    assert Path("once").exists() and set(status["state"]) == {"done"}
    assert sorted(Path("ran").read_text().split()) == ["1", "2", "3"]
    assert slurm.run_command("squeue", "-h", "-r", "-t", "all", "-o", "%j").count("timed_out.") == 3


def test_job_lost_in_an_sbatch_timeout_is_submitted_again(slurm, wrap_command):
    timeout_command = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"
    fail_once_command = f"if {IS_FIRST_ARRAY}; then {timeout_command}; fi"
    wrap_command("sbatch", f'{fail_once_command}; exec $REAL "$@"')
    submit_from_subprocess("1..3 r true")
    wait_for_empty_queue(slurm)
    assert Path("once").exists()
    assert set(hpcnb.status("results")["state"]) == {"done"}


@uses_accounting
@pytest.mark.parametrize("sbatch_output", ["$id;test", "Submitted batch job $id on cluster test"])
def test_cluster_name_is_kept_in_the_job_id_despite_a_banner(
    accounting_slurm, wrap_command, sbatch_output
):
    wrap_command(
        "sbatch", f'echo "Maintenance on day 5"; id=$($REAL "$@") || exit; echo "{sbatch_output}"'
    )
    for program in ("squeue", "scancel"):
        wrap_command(program, f'echo "$@" >> {program}.txt; exec $REAL "$@"')
    status = hpcnb.submit(hpcnb.parse_runlist("1 r sleep 300"))
    assert status["job_id"]["r_1"].endswith("_0;test")
    wait_for_started_runs(1)
    assert get_states(hpcnb.cancel("results")) == {"r_1": "cancelled"}
    assert "--clusters=test" in Path("squeue.txt").read_text()
    assert "--clusters=test" in Path("scancel.txt").read_text()


def test_repeated_status_calls_share_one_query(slurm, wrap_command, monkeypatch):
    wrap_command("squeue", 'echo >> queries; exec $REAL "$@"')
    monkeypatch.setattr(observations, "SNAPSHOT_MAX_AGE_SECONDS", 10)
    runs = hpcnb.sweep("r", "true", range(2000))
    hpcnb.submit(runs, directives=["--hold"])
    initial_queries = Path("queries").read_text()
    for _ in range(5):
        status = hpcnb.status(runs)
    assert set(status["state"]) == {"held"}
    assert run_cli("status", "results").returncode == 0
    assert len(Path("queries").read_text()) - len(initial_queries) <= 1


def test_last_state_is_marked_stale_while_the_scheduler_is_down(slurm, wrap_command):
    failure_command = "echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 1"
    wrap_command("squeue", f'if [ -e down ]; then {failure_command}; fi; exec $REAL "$@"')
    hpcnb.submit(hpcnb.parse_runlist("1 r until [ -e ../../go ]; do sleep 0.1; done"))
    wait_for_started_runs(1)
    Path("down").touch()
    status = hpcnb.wait("results", timeout=4)
    assert status["state"]["r_1"] == "running" and status["reason"]["r_1"].startswith("stale")
    with pytest.warns(UserWarning, match="Unable to contact"):
        assert "stale" in hpcnb.status("results").attrs
    Path("down").unlink()
    Path("go").touch()
    assert hpcnb.wait("results").loc["r_1", ["state", "attempt"]].tolist() == ["done", 1]


def test_cron_can_advance_when_nodes_cannot_submit(slurm, wrap_command):
    denial_command = "echo 'sbatch: error: Access/permission denied' >&2; exit 1"
    wrap_command(
        "sbatch",
        f"if grep -qz ^SLURMD_NODENAME= /proc/$PPID/environ; then {denial_command}; fi; "
        'exec $REAL "$@"',
    )
    submit_from_subprocess("1 first true\n1 second true\nafter second first")
    wait_for_empty_queue(slurm)
    second_run = hpcnb.status("results").loc["second_1"]
    assert second_run["state"] == "waiting" and "hpcnb advance" in second_run["reason"]
    cron_environment = {"PATH": "/nowhere"}
    assert (
        run_cli("advance", Path("results").resolve(), env=cron_environment, cwd="/").returncode == 0
    )
    wait_for_empty_queue(slurm)
    assert set(hpcnb.status("results")["state"]) == {"done"}
