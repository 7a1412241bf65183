import signal
import time

import psutil
import pytest

from support import wait_until

BACKGROUND_SLEEP = "sleep 300 & echo $! > pid.tmp; mv pid.tmp pid; wait"


def queue_bundles(client, *bundles):
    for task_id, bundle in zip(client.assign(len(bundles)), bundles, strict=True):
        client.queue(task_id, bundle)


def wait_for_sleep_process(directory):
    wait_until((directory / "pid").exists)
    return psutil.Process(int((directory / "pid").read_text()))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failing_bundle_is_tried_five_times_and_its_dependents_are_cancelled(
    client, job_directory, start_command
):
    queue_bundles(client, "echo try $HPCNB_TASK_ATTEMPT; exit 3", "true", "true")
    client.add_dependency(1, 2)
    assert start_command("engine", job_directory).wait() == 0
    assert client.status()[["state", "reason"]].to_numpy().tolist() == [
        ["cancelled", "failed 5 times; last: exit status 3"],
        ["cancelled", "task 1 was cancelled"],
        ["finished", ""],
    ]
    assert (job_directory / "logs/1.log").read_text() == "".join(
        f"try {attempt}\n" for attempt in range(1, 6)
    )


def test_with_a_command_the_shell_does_not_expand_the_bundle(client, job_directory, start_command):
    bundle = 'it\'s $(echo no); `echo no` * "x"'
    queue_bundles(client, bundle)
    assert start_command("engine", job_directory, "--command", "printf %s").wait() == 0
    assert (job_directory / "logs/1.log").read_text() == bundle


def test_a_task_may_run_longer_than_its_lease(client, job_directory, start_command):
    queue_bundles(client, "sleep 3")
    assert start_command("engine", job_directory, "--lease", 2).wait() == 0
    assert client.status().loc[1, ["state", "attempt"]].tolist() == ["finished", 1]


@pytest.mark.parametrize(
    ("stop_signal", "lease", "reason"),
    [(signal.SIGKILL, 2, "the lease of e ran out"), (signal.SIGTERM, 600, "engine e stopped")],
)
def test_a_task_is_killed_with_its_engine_and_requeued(
    client, job_directory, start_command, tmp_path, stop_signal, lease, reason
):
    queue_bundles(client, BACKGROUND_SLEEP)
    engine = start_command("engine", job_directory, "--lease", lease, "--name", "e")
    process = wait_for_sleep_process(tmp_path)
    engine.send_signal(stop_signal)
    wait_until(lambda: has_exited(process) and client.counts()["queued"])
    assert client.status().at[1, "reason"] == reason
    assert client.receive().attempt == 2


def test_cancelling_a_running_task_kills_it_and_the_engine_continues(
    client, job_directory, start_command, tmp_path
):
    queue_bundles(client, BACKGROUND_SLEEP, "true")
    engine = start_command("engine", job_directory, "--lease", 2)
    process = wait_for_sleep_process(tmp_path)
    client.cancel(1)
    assert engine.wait() == 0
    wait_until(lambda: has_exited(process))
    assert list(client.status()["state"]) == ["cancelled", "finished"]


def test_an_engine_exits_when_idle_and_fails_without_a_server(server, job_directory, start_command):
    idle_engine = start_command("engine", job_directory, "--idle", 0.1)
    assert idle_engine.wait() == 0 and "no task has run" in idle_engine.stderr.read()
    server.stop()
    serverless_engine = start_command("engine", job_directory, "--patience", 0.1)
    assert (
        serverless_engine.wait() == 1
        and "no task server is running" in serverless_engine.stderr.read()
    )


def test_an_engine_that_starts_before_a_restart_waits_for_it(
    server, client, job_directory, start_command
):
    queue_bundles(client, "true")
    server.stop()
    engine = start_command("engine", job_directory)
    time.sleep(0.5)
    start_command("serve", job_directory)
    assert engine.wait() == 0 and client.counts()["finished"] == 1
