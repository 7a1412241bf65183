"""Experiment behaviour that every backend must have."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import hpcnb
from backends.conformance.runner import SPECIAL_TEXT, assert_equal, wait_for_experiment, wait_until
from hpcnb.control import observations
from programs import get_states, read_run_log, submit_from_subprocess, write_config_file

# Counts to 6. Each of its first two segments waits for the stop file, then checkpoints.
COUNTING_SCRIPT = """
n=$(cat state 2>/dev/null || echo 0)
while [ "$n" -lt 6 ]; do
  n=$((n + 1)); echo "step $n"
  if [ $n = 2 ] || [ $n = 4 ]; then
    until [ -e "$HPCNB_STOP_FILE" ]; do sleep 0.1; done
    echo $n > state; exit 85
  fi
done
"""


def check_single_element_arrays_and_sparse_resubmit(site):
    write_config_file("bad", "1 3 4")
    runs = hpcnb.parse_runlist(
        "0 alone echo one\n0..5 r [ -e fixed ] || ! grep -qw $seed bad || exit 3"
    )
    runs.loc["alone_0", "walltime"] = 0.5  # a different walltime requires a separate job
    status = wait_for_experiment(hpcnb.submit(runs))
    failed_runs = status.query("state == 'failed'")
    assert_equal(dict(failed_runs["exit_code"]), {"r_1": 3, "r_3": 3, "r_4": 3})
    assert_equal(read_run_log("alone_0"), "one\n")
    write_config_file("fixed", "")
    final_status = wait_for_experiment(hpcnb.resubmit(runs))
    assert_equal(set(final_status["state"]), {"done"})
    assert_equal(
        [run for run in runs.index if final_status["ended"][run] != status["ended"][run]],
        [*failed_runs.index],
    )
    assert_equal(Path("results/.backups/r_1_bak/bad").read_text(), "1 3 4")


def check_update_reruns_stale_runs_with_their_parents_inputs_and_tests(site):
    write_config_file("k", "old")
    write_config_file("data", " shared")
    runs = hpcnb.parse_runlist(
        "set inputs data\n1..2 r echo $seed $(cat k data) > out\n0 silent true\n"
        '0 all while read -r parent; do cat "$parent/out"; done < "$HPCNB_PARENTS_FILE"\n'
        "after all r\nwith silent expect_log=. source_files=data"
    ).iloc[[1, 0, 2, 3]]
    wait_for_experiment(hpcnb.update_runs(runs))
    write_config_file("k", "new")
    status = wait_for_experiment(hpcnb.update_runs(runs))
    assert_equal(list(status["state"]), ["done", "done", "failed", "done"])
    assert_equal(list(status["attempt"]), [2, 2, 1, 2])
    assert_equal(read_run_log("all_0"), "2 new shared\n1 new shared\n")
    write_config_file("k", "old")
    assert_equal(set(hpcnb.update_runs(runs)["attempt"]), {1})


def check_sweep_above_the_array_limit_is_split(site):
    backend_class, real_site = type(site.backend), site.backend.site()
    backend_class.site = lambda _: type(real_site)(real_site.name, 3, real_site.max_queue)
    status = wait_for_experiment(hpcnb.submit(hpcnb.parse_runlist("1..7 r echo $seed")))
    assert_equal([read_run_log(run) for run in status.index], [f"{seed}\n" for seed in range(1, 8)])
    assert_equal(set(status["state"]), {"done"})
    if site.is_scheduler:
        array_ids = status["job_id"].str.extract(r"^([0-9]+)")[0]
        assert_equal(sorted(array_ids.value_counts()), [1, 3, 3])


def check_backlog_and_dependents_advance_without_a_client(site):
    submit_from_subprocess(
        "set max_queue 6\n1..6 r echo $seed > x\n0 sum cat ../r_*/x\nafter sum r\n"
        "0 bad false; true\n0 never true\nafter never bad"
    )
    assert site.wait_until_idle() <= 6
    status = hpcnb.status("results")
    assert_equal(list(status["state"]), ["done"] * 7 + ["failed", "blocked"])
    assert_equal(read_run_log("sum_0").split(), list("123456"))
    assert "`false` exited with status 1" in status["reason"]["bad_0"]


def check_run_resumes_from_a_checkpoint_or_times_out(site):
    write_config_file("count.sh", COUNTING_SCRIPT)
    submit_from_subprocess("set walltime 0.001\n1 saves sh count.sh\n1 slow sleep 300")
    site.wait_until_idle()
    status = hpcnb.status("results")
    assert_equal(get_states(status), {"saves_1": "done", "slow_1": "timeout"})
    assert_equal((list(status["attempt"]), list(status["segment"])), ([1, 1], [3, 1]))
    assert_equal(read_run_log("saves_1"), "".join(f"step {step}\n" for step in range(1, 7)))


def check_another_process_reattaches_and_cancels(site):
    submit_from_subprocess("1..2 r sleep 300\n0 last true\nafter last r")
    wait_until(lambda: list(hpcnb.status("results")["state"]) == ["running", "running", "waiting"])
    assert hpcnb.status("results")["job_id"]["r_1"]
    hpcnb.cancel("results")
    assert_equal(set(wait_for_experiment()["state"]), {"cancelled"})
    site.wait_until_idle()
    assert_equal(set(hpcnb.advance("results")["state"]), {"cancelled"})
    assert_equal(site.list_jobs(), [])


def check_no_run_is_resubmitted_after_a_scheduler_cancel(site):
    submit_from_subprocess("set max_queue 5\n1..6 r sleep 300", "--set", "watchdog_seconds=200")
    wait_until(lambda: list(hpcnb.status("results")["state"]).count("running") >= 2)
    site.cancel_all_jobs()
    status = wait_for_experiment()
    assert set(status["state"]) <= {"cancelled", "lost"}
    assert_equal((set(status["attempt"]), site.list_jobs()), ({1}, []))


def check_run_restarts_after_its_engine_is_killed(site):
    # With no shared files, the run's parent is the wrapper; otherwise it is the engine.
    submit_from_subprocess("1 r [ $HPCNB_ATTEMPT = 2 ] || { kill -KILL $PPID; sleep 20; }")
    assert_equal(wait_for_experiment().loc["r_1", ["state", "attempt"]].tolist(), ["done", 2])


def check_special_characters_are_preserved(site):
    os.environ["SPECIAL"] = SPECIAL_TEXT
    write_config_file(file_name := SPECIAL_TEXT.replace("/", ""), "in")
    Path("config/sub").mkdir()
    write_config_file("sub/large", "linked")
    command = 'printf "%s\\n" "$text" "$SPECIAL"; cat sub/large "$text" > "out $text"'
    runs = hpcnb.sweep("r", command, 1, text=[SPECIAL_TEXT])
    # The submitter's environment is not sent to nodes without a shared file system.
    setup = f"export SPECIAL={shlex.quote(SPECIAL_TEXT)}" if site.stages_files else "true"
    [path] = wait_for_experiment(hpcnb.submit(runs, inputs="sub/large", setup=setup))["path"]
    assert_equal(Path(path, "run.log").read_text(), f"{SPECIAL_TEXT}\n{SPECIAL_TEXT}\n")
    assert_equal(Path(path, f"out {file_name}").read_text(), "linkedin")
    assert Path(path, "sub/large").is_symlink()


def check_status_makes_one_query_for_any_run_count(site):
    hpcnb.submit(hpcnb.sweep("r", "sleep 300", range(16), ppn=4))
    wait_until(lambda: "running" in set(hpcnb.status("results")["state"]))
    executed_programs, original_run = [], subprocess.run

    def record_and_run(command, **options):
        executed_programs.append(command[0])
        return original_run(command, **options)

    subprocess.run = record_and_run
    try:
        for _ in range(3):
            time.sleep(observations.SNAPSHOT_MAX_AGE_SECONDS)
            initial_call_count = len(executed_programs)
            assert_equal(len(hpcnb.status("results")), 16)
            max_call_count = 1 if site.is_scheduler else 0
            assert len(executed_programs) - initial_call_count <= max_call_count, executed_programs
    finally:
        subprocess.run = original_run
    assert executed_programs or not site.is_scheduler


def check_nodes_access_submit_host_files_only_if_shared(site):
    import_command = f"{shlex.quote(sys.executable)} -c 'import hpcnb.runs.script'"
    runs = hpcnb.sweep("sees", 'test -e "$directory/results"', 1, directory=[os.getcwd()])
    hpcnb.submit(runs)
    hpcnb.submit(hpcnb.sweep("imports", import_command, 1))
    assert_equal(
        list(wait_for_experiment()["state"]), ["failed" if site.stages_files else "done"] * 2
    )
