"""Behaviour specific to HTCondor: holds, evictions, and the wrapper that replaces the engine."""

import json
from pathlib import Path

import hpcnb
from backends.conformance.runner import assert_equal, wait_for_experiment, wait_until
from programs import get_states, read_run_log, run_cli, submit_from_subprocess, write_config_file

CHECKPOINTING_SCRIPT = """
[ -e state ] && { echo "resumed from $(cat state)"; exit; }
echo started; until [ -e "$HPCNB_STOP_FILE" ]; do sleep 0.1; done; echo here > state; exit 85
"""
READ_MEMORY_COMMAND = 'sed -n "s/^Memory = //p" "$(printenv _CONDOR_MACHINE_AD)"'


def check_hold_reason_is_reported_and_resubmit_releases_the_run(site):
    hold_directives = (
        "periodic_hold = RequestMemory < 500",
        'periodic_hold_reason = "over its memory"',
    )
    runs = hpcnb.parse_runlist("set mem_request 0.1\n1 r [ -e small ] || sleep 300")
    write_config_file("other", "")
    status = wait_for_experiment(hpcnb.submit(runs, directives=hold_directives)).iloc[0]
    assert_equal((status["state"], status["reason"]), ("held", "HTCondor says: over its memory"))
    write_config_file("small", "")
    assert_equal(list(wait_for_experiment(hpcnb.resubmit(runs, mem_request=1))["state"]), ["done"])


def check_run_that_is_held_for_its_memory_gets_twice_as_much(site):
    directives = "periodic_hold = RequestMemory < 200", 'periodic_hold_reason = "over its memory"'
    runs = hpcnb.parse_runlist("1 r (( ${mem_request#0.} == 2 )) || sleep 300")
    hpcnb.submit(runs, directives=directives, mem_request=0.1, max_mem_request=1)
    site.wait_until_idle()
    status = hpcnb.status("results").iloc[0]
    assert_equal((status["state"], status["attempt"]), ("done", 2))


def check_evicted_run_resumes_from_its_checkpoint(site):
    write_config_file("saves.sh", CHECKPOINTING_SCRIPT)
    submit_from_subprocess("1 r sh saves.sh")
    wait_until(lambda: hpcnb.status("results")["state"]["r_1"] == "running")
    pool_directory = Path(site.backend.environment["CONDOR_CONFIG"]).parent
    if site.stages_files:
        log_root, log_pattern = pool_directory, "execute/*/work/output"
    else:
        log_root, log_pattern = Path(), "results/*/run.log"
    wait_until(lambda: any(path.read_text() for path in log_root.glob(log_pattern)))
    site.backend.tell(["condor_vacate_job"], [hpcnb.status("results")["job_id"]["r_1"]])
    site.wait_until_idle()
    status = hpcnb.status("results").iloc[0]
    assert_equal((status["state"], status["attempt"], status["segment"]), ("done", 1, 2))
    assert_equal(read_run_log("r_1"), "started\nresumed from here\n")


def check_signals_background_processes_and_retries_match_the_engine(site):
    write_config_file(
        "trap.sh", "[ -e s ] && exit; trap 'touch s; exit 85' USR1; while sleep 0.1; do :; done"
    )
    write_config_file("orphan.sh", "sleep 300 &")
    submit_from_subprocess(
        "1 signalled sh trap.sh | cat\nwith signalled checkpoint=signal walltime=0.001\n"
        "1 orphan sh orphan.sh\n1 flaky [ $HPCNB_ATTEMPT = 2 ]\nwith flaky retries=1"
    )
    status = wait_for_experiment()
    assert_equal(
        get_states(status), {"signalled_1": "done", "orphan_1": "failed", "flaky_1": "done"}
    )
    assert_equal((list(status["segment"]), list(status["attempt"])), ([2, 1, 1], [1, 1, 2]))
    assert "in the background" in status["reason"]["orphan_1"]
    assert_equal(list(Path("results/.hpcnb").rglob("*.tar")), [])


def check_lazily_created_runs_finish_unless_cancelled(site):
    runs = hpcnb.sweep("r", f"[ $seed != 0 ] || sleep 5; {READ_MEMORY_COMMAND}", range(12))
    hpcnb.submit(runs, directives="max_materialize = 2")
    assert_equal(set(hpcnb.status(runs)["state"]) - {"running"}, {"queued"})
    hpcnb.cancel(runs.loc[["r_5"]])
    hpcnb.cancel(runs.loc[["r_7"]])
    expected_states = ["done"] * 5 + ["cancelled", "done", "cancelled"] + ["done"] * 4
    assert_equal(list(wait_for_experiment()["state"]), expected_states)
    site.wait_until_idle()
    assert_equal(read_run_log("r_6"), "2048\n")
    history = site.backend.ask("condor_history", "-af", "ClusterId", "ProcId", "NumJobStarts")
    assert f"{hpcnb.status(runs)['job_id']['r_6'].partition('.')[0]} 5 1\n" not in history


def check_removal_of_a_cluster_cancels_its_uncreated_runs(site):
    hpcnb.submit(hpcnb.sweep("r", "sleep 300", range(6)), directives="max_materialize = 2")
    wait_until(lambda: "running" in set(hpcnb.status("results")["state"]))
    site.backend.tell(["condor_rm"], [hpcnb.status("results")["job_id"]["r_0"].partition(".")[0]])
    assert_equal(list(wait_for_experiment()["state"]), ["cancelled"] * 6)


def check_lazily_created_single_job_is_suspended_cancelled_and_completed(site):
    def run_job(seconds, directive):
        fields = {"arguments": [seconds], "count": 4, "directives": [directive]}
        return hpcnb.Job(hpcnb.JobDescription(executable="sleep", **fields)).run()

    job = run_job("300", "max_materialize = 1")
    job.suspend()
    assert_equal([status.state for status in site.list_jobs()], ["held"] * 4)
    job.resume()
    assert_equal(job.state, "Running")
    job.cancel()
    assert_equal(job.wait(60), "Canceled")
    site.wait_until_idle()
    assert_equal(run_job("0", "max_idle = 1").wait(100), "Done")


def check_doctor_detects_file_staging(site):
    result = run_cli("doctor", "--json")
    findings = {row["check"]: row["found"] for row in json.loads(result.stdout)}
    assert result.returncode == 0 and findings["backend"].startswith("condor"), result.stdout
    assert_equal("is transferred" in findings.get("files", ""), site.stages_files)
    assert_equal((list(Path().glob("hpcnb-doctor-*")), site.list_jobs()), ([], []))
