"""A real server, through the Python client and `hpcnb-task`."""

import os
import re
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import psutil
import pytest

import hpcnb
from clusters.slurm import find_free_ports
from hpcnb.tasks import TaskError, Unreachable
from support import wait_until


def test_the_client_prints_exactly_what_engines_parse(server, run_hpcnb_task):
    exchanges = [
        (["assign"], "id\n1"),
        (["assign", 1], "id\n2"),
        (["assign", 3], "ids\n3,4,5"),
        (["receive"], "input_bundle\n"),
        (["add_dependency", 2, 1], "\n"),
        (["queue", 1, "input/1.json", -1], "\n"),
        (["queue", 2, "--naïve $name", 1], "\n"),
        (["receive", "node 7"], "input_bundle\n--naïve $name"),
        (["finish", 2], "\n"),
        (["add_dependency", 1, 3], "\n"),
        (["add_dependency", 3, 4], "\n"),
        *[(["receive"], "input_bundle\ninput/1.json"), (["requeue", 1], "requeue_failed\n0")] * 4,
        (["receive"], "input_bundle\ninput/1.json"),
        (["requeue", 1], "requeue_failed\n1"),
        (["status", 4], "state\ncancelled"),
        (["cancel", 5], "\n"),
        (["status"], "assigned,queued,running,finished,cancelled\n0,0,0,1,4"),
    ]
    for arguments, expected_stdout in exchanges:
        result = run_hpcnb_task("localhost", server.port, *arguments)
        assert (result.returncode, result.stdout, result.stderr) == (0, expected_stdout, "")


def test_every_usage_error_fails_and_names_its_cause(server, run_hpcnb_task):
    address = server.host, server.port
    for arguments, expected_message in [
        ((), "usage"),
        (address, "usage"),
        ((*address, "fly"), "unknown command 'fly'"),
        ((*address, "finish"), "usage: finish ID"),
        ((*address, "finish", 1, 2), "usage: finish ID"),
        ((*address, "finish", "one"), "ID must be an integer"),
        ((*address, "finish", 10**30), "out of range"),
        ((*address, "finish", 1), "unknown task 1"),
        ((*address, "assign", 0), "count must be from 1"),
        ((*address, "receive", "me", "nan"), "LEASE is out of range"),
        ((*address, "queue", 1, "\udcff", -1), "not UTF-8"),
        ((server.host, "http", "assign"), "PORT must be"),
    ]:
        result = run_hpcnb_task(*arguments)
        assert (result.returncode, result.stdout) == (
            1,
            "",
        ) and expected_message in result.stderr, result
    os.kill(server.pid, signal.SIGKILL)
    server.wait()
    result = run_hpcnb_task(*address, "assign")
    assert result.returncode == 1 and f"at 127.0.0.1:{server.port}" in result.stderr


def test_rejected_commands_report_the_cause_and_change_nothing(client):
    client.assign(5)
    client.queue(1, "a"), client.receive()
    client.add_dependency(2, 3), client.add_dependency(3, 4), client.cancel(5)
    initial_status = client.status()
    for method_name, arguments, expected_message in [
        ("add_dependency", (4, 2), "dependency cycle 2 -> 3 -> 4 -> 2"),
        ("add_dependency", (2, 2), "dependency cycle 2 -> 2"),
        ("add_dependency", (2, 1), "task 1: it has started"),
        ("add_dependency", (5, 2), "task 5, which is cancelled"),
        ("add_dependency", (9, 2), "unknown task 9: ids run from 1 to 5"),
        ("remove_dependency", (2, 4), "task 4 has no dependency on task 2"),
        ("queue", (1, "again"), "it is already running"),
        ("queue", (2, ""), "is empty"),
        ("queue", (2, "two\nlines"), "one line"),
        ("queue", (2, "x" * 70_000), "the limit is 65536"),
        ("queue", (2, "x" * 5_000_000), "a request may hold"),
        ("queue", (2, "b", 9), "unknown task 9"),
        ("queue", (2, {"not": "text"}), "invalid argument in queue"),
        ("finish", (2,), "it is assigned, not running"),
        ("finish", ([2],), "invalid argument in finish(id=[2]"),
        ("requeue", (0,), "unknown task 0"),
        ("assign", (10**9,), "count must be from 1 to 1000000"),
        ("receive", ("me", -1), "a lease must be"),
    ]:
        with pytest.raises(TaskError, match=re.escape(expected_message)):
            getattr(client, method_name)(*arguments)
    pd.testing.assert_frame_equal(client.status(), initial_status)


def test_status_is_the_same_from_the_server_and_from_its_journal(
    server, client, job_directory, start_command
):
    assert client.status().empty
    task_ids = client.assign(10_005)  # more than one page
    with client.batch():
        for task_id in task_ids[:3]:
            client.add_dependency(task_id, task_ids[-1])
        client.queue(task_ids[-1], "last", queued_from=1)
        client.queue(1, job_directory / "first"), client.queue(2, "second")
    assert client.receive("me") == (1, str(job_directory / "first"), 1)
    live_status = hpcnb.tasks.status(job_directory)
    assert list(live_status.index) == task_ids and list(
        live_status.index[live_status["ready"]]
    ) == [2]
    assert live_status.loc[task_ids[-1], ["state", "parents", "queued_from"]].tolist() == [
        "queued",
        (1, 2, 3),
        1,
    ]
    assert live_status.loc[1, ["state", "instance", "attempt"]].tolist() == ["running", "me", 1]
    assert abs(live_status.at[1, "started_at"] - pd.Timestamp.now("UTC")) < pd.Timedelta("5min")
    assert live_status["ended_at"].isna().all()
    server.stop()
    pd.testing.assert_frame_equal(hpcnb.tasks.status(job_directory), live_status)
    assert (
        "10005,queued,False,last,1 2 3,1,"
        in start_command("status", job_directory, "--csv").communicate()[0]
    )


def test_a_batch_stops_at_its_first_error(client):
    client.assign(2)
    with pytest.raises(TaskError, match="unknown task 3"), client.batch():
        client.queue(1, "a"), client.queue(3, "c"), client.queue(2, "b")
    assert list(client.status()["state"]) == ["queued", "assigned"]


def test_threads_and_forks_may_share_a_client(server):
    code = f"""
import os, hpcnb
client = hpcnb.tasks.connect({str(server.directory)!r})
os.fork()
os.write(1, " ".join(str(*client.assign()) for _ in range(200)).encode() + b" ")
"""
    task_ids = list(map(int, subprocess.check_output([sys.executable, "-c", code]).split()))
    with server.client() as client, ThreadPoolExecutor(4) as pool:
        task_ids += pool.map(lambda _: client.assign()[0], range(200))
    assert sorted(task_ids) == list(range(1, 601))


def test_each_command_takes_effect_once_while_the_server_is_killed_repeatedly(job_directory):
    task_ids, stop_event = [], threading.Event()

    def queue_tasks():
        with hpcnb.tasks.connect(job_directory, patience=60) as client:
            while not stop_event.is_set():
                task_ids.extend(client.assign())
                client.queue(task_ids[-1], "x")

    ports = set()
    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(queue_tasks) for _ in range(3)]
        try:
            for _ in range(3):
                with hpcnb.tasks.serve(job_directory) as server:
                    ports.add(server.port)
                    wait_until(lambda threshold=len(task_ids) + 50: len(task_ids) > threshold)  # noqa: B008
                    os.kill(server.pid, signal.SIGKILL)
        finally:
            stop_event.set()
        with hpcnb.tasks.serve(job_directory) as server:
            [worker.result() for worker in workers]
            counts = server.client().counts()
    assert sorted(task_ids) == list(range(1, len(task_ids) + 1))
    assert counts["queued"] == sum(counts.values()) == len(task_ids)


def test_a_full_disk_stops_the_server_before_it_acknowledges(job_directory, start_command):
    server = start_command(
        "serve",
        job_directory,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000,) * 2),
    )
    server.stdout.readline()
    client, task_ids = hpcnb.tasks.connect(job_directory), []
    with pytest.raises(Unreachable):
        while True:
            task_ids += client.assign()
    assert server.wait() == 1 and "File too large" in server.stderr.read()
    assert task_ids and list(hpcnb.tasks.status(job_directory).index) == task_ids


def test_jobs_have_their_own_stores_ports_and_secrets(
    server, job_directory, tmp_path, run_hpcnb_task
):
    with pytest.raises(TaskError, match=f"already served by process {server.pid}"):
        hpcnb.tasks.serve(job_directory)
    with pytest.raises(TaskError, match=f"cannot listen on 127.0.0.1:{server.port}"):
        hpcnb.tasks.serve(tmp_path / "other", port=server.port)
    first_port = find_free_ports(3)
    ports = range(first_port, first_port + 3)
    with hpcnb.tasks.serve(tmp_path / "other", port=ports):
        outputs = [
            run_hpcnb_task("127.0.0.1", port, "assign").stdout for port in [*ports, server.port]
        ]
    assert outputs == ["id\n1", "id\n2", "id\n3", "id\n1"]
    with hpcnb.tasks.serve(tmp_path / "other") as restarted_server:
        assert restarted_server.ports == list(ports)


def test_a_server_stops_when_done_and_logs_it(job_directory):
    with hpcnb.tasks.serve(job_directory, until_done=True) as server:
        client = server.client()
        client.queue(*client.assign(), "a")
        client.finish(client.receive().id)
        assert server.wait(60)
    assert "stopped: every task has ended; 0 assigned" in (job_directory / "server.log").read_text()
    with pytest.raises(Unreachable, match="every task has ended"):
        hpcnb.tasks.connect(job_directory, patience=600)


def test_a_server_is_not_idle_while_a_task_runs(job_directory):
    with hpcnb.tasks.serve(job_directory) as server, server.client() as client:
        client.queue(*client.assign(), "a"), client.receive()
    with hpcnb.tasks.serve(job_directory, idle=0.2, keep_running=True) as server:
        assert not server.wait(1)
        server.client().finish(1)
        assert server.wait(60)


def test_a_server_exits_with_the_python_process_that_started_it(job_directory):
    code = f"""
import os, hpcnb
print(hpcnb.tasks.serve({str(job_directory)!r}).pid, flush=True)
os._exit(0)
"""
    pid = int(subprocess.check_output([sys.executable, "-c", code]))
    wait_until(lambda: "stdin was closed" in (job_directory / "server.log").read_text())
    assert not (job_directory / "server.json").exists()

    def list_live_pids():
        processes = psutil.process_iter(["status"])
        return [process.pid for process in processes if process.info["status"] != "zombie"]

    wait_until(lambda: pid not in list_live_pids())
