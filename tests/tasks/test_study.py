import json
import os
import shlex
import signal
import sys
from pathlib import Path

import hpcnb
from support import wait_until

PROGRAM = shlex.join([sys.executable, str(Path(__file__).with_name("study.py"))])


def queue_root_task(client):
    client.queue(*client.assign(), json.dumps({"action": "study"}))


def read_total(directory):
    return json.loads((directory / "result-2.json").read_text())["value"]


def test_one_engine_gives_the_published_result(client, job_directory, start_command, tmp_path):
    queue_root_task(client)
    assert start_command("engine", job_directory, "--command", PROGRAM).wait() == 0
    tasks = client.status()
    assert list(tasks["state"]) == ["finished"] * 25
    assert read_total(tmp_path) == 1424.0
    assert tasks.loc[23, "queued_from"] == 11


def test_a_study_on_slurm_completes_after_an_engine_and_the_server_are_killed(
    slurm, job_directory, start_command, tmp_path
):
    (tmp_path / "pause").touch()
    first_server = start_command("serve", job_directory)
    client = hpcnb.tasks.connect(job_directory, patience=120)
    queue_root_task(client)
    engine_command = [
        sys.executable,
        "-m",
        "hpcnb",
        "task",
        "engine",
        str(job_directory),
        "--command",
        PROGRAM,
    ]
    script = f"exec {shlex.join(engine_command)} --lease 4"
    slurm.run_command("sbatch", "--array=1-4", f"--chdir={tmp_path}", "--wrap", script)
    wait_until(lambda: len(list(tmp_path.glob("started-*"))) == 4)
    running_tasks = client.status().query("state == 'running'")
    assert running_tasks["instance"].nunique() == 4

    killed_id = running_tasks.index[0]
    # Not scancel, which begins with SIGTERM and so lets the engine requeue its task.
    os.kill(int(running_tasks.at[killed_id, "instance"].rpartition(":")[2]), signal.SIGKILL)
    wait_until(lambda: len(slurm.list_jobs()) == 3)
    first_server.kill()
    first_server.wait()
    (tmp_path / "pause").unlink()  # the other tasks end while no server is running
    wait_until(
        lambda: all(
            (tmp_path / f"result-{task_id}.json").exists() for task_id in running_tasks.index[1:]
        )
    )
    assert start_command("serve", job_directory, "--until-done").wait(120) == 0
    wait_until(lambda: not slurm.list_jobs())

    tasks = hpcnb.tasks.status(job_directory)
    assert set(tasks["state"]) == {"finished"}
    assert tasks.loc[killed_id, "attempt"] == 2
    assert f"task {killed_id} is queued: the lease of" in (job_directory / "server.log").read_text()
    assert tasks.loc[killed_id, "instance"] != running_tasks.loc[killed_id, "instance"]
    for task_id, parents in tasks["parents"].items():
        assert all(
            tasks.at[parent_id, "ended_at"] <= tasks.at[task_id, "started_at"]
            for parent_id in parents
        )

    # The ids, and so the total, depend on the order in which the engines received tasks.
    bundles = {task_id: json.loads(bundle) for task_id, bundle in tasks["bundle"].items()}
    squares_by_chain = {}
    for task_id in (task_id for task_id, bundle in bundles.items() if bundle["action"] == "sample"):
        chain_id = task_id
        while bundles[chain_id]["action"] != "chain":
            chain_id = tasks.at[chain_id, "queued_from"]
        squares_by_chain.setdefault(chain_id, []).append(task_id**2)
    means = [sum(squares) / len(squares) for squares in squares_by_chain.values()]
    assert len(means) == 4 and min(means) >= 200
    assert abs(read_total(tmp_path) - sum(means)) < 1e-9
