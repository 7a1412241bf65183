"""A study whose graph grows as it runs. Engines run this program with each bundle.

A study has two cases, a case has two chains, and a chain averages pairs of samples until its mean
reaches 200. A sample's value is the square of its task's id. Cases and the study sum their parts.
It communicates with the server only through `hpcnb-task`, as a program in any language would.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

TASK_ID = int(os.environ["HPCNB_TASK_ID"])
IS_RETRY = int(os.environ["HPCNB_TASK_ATTEMPT"]) > 1
PART_LEVELS = {"study": "case", "case": "chain", "chain": "sample"}


def send_command(*arguments):
    address = os.environ["HPCNB_TASK_HOST"], os.environ["HPCNB_TASK_PORT"]
    result = subprocess.run(
        ["hpcnb-task", *address, *map(str, arguments)], capture_output=True, text=True
    )
    # A killed attempt may have sent this command already.
    is_duplicate = IS_RETRY and ("already" in result.stderr or "started" in result.stderr)
    if result.returncode and not is_duplicate:
        sys.exit(result.stderr)
    return result.stdout.partition("\n")[2]


def write_json(path, value):
    Path(f"{path}.{os.getpid()}").write_text(json.dumps(value))
    os.replace(f"{path}.{os.getpid()}", path)


def read_json(path):
    return json.loads(Path(path).read_text())


def queue_subgraph(level, dependent_id, previous_values=()):
    """Queue a reducer and its two parts, and make task `dependent_id` wait for the reducer."""
    if not os.path.exists(ids_path := f"ids-{TASK_ID}.json"):
        write_json(ids_path, [int(text) for text in send_command("assign", 3).split(",")])
    reducer_id, *part_ids = read_json(ids_path)
    for part_id in part_ids:
        send_command("add_dependency", part_id, reducer_id)
    if dependent_id:
        send_command("add_dependency", reducer_id, dependent_id)
    reducer_bundle = {
        "action": "reduce",
        "level": level,
        "part_ids": part_ids,
        "dependent_id": dependent_id,
        "previous_values": previous_values,
    }
    send_command("queue", reducer_id, json.dumps(reducer_bundle), TASK_ID)
    part_bundle = {"action": PART_LEVELS[level], "dependent_id": reducer_id}
    for part_id in part_ids:
        send_command("queue", part_id, json.dumps(part_bundle), TASK_ID)
    return {"redirect": reducer_id}


def read_value(task_id):
    result = read_json(f"result-{task_id}.json")
    return read_value(result["redirect"]) if "redirect" in result else result["value"]


def run_task(action, dependent_id=None, level=None, part_ids=(), previous_values=()):
    if action == "sample":
        Path(f"started-{TASK_ID}").touch()
        while os.path.exists("pause"):
            time.sleep(0.05)
        return {"value": TASK_ID**2}
    if action != "reduce":
        return queue_subgraph(action, dependent_id)
    values = [*previous_values, *map(read_value, part_ids)]
    if level != "chain":
        return {"value": sum(values)}
    mean = sum(values) / len(values)
    return {"value": mean} if mean >= 200 else queue_subgraph("chain", dependent_id, values)


write_json(f"result-{TASK_ID}.json", run_task(**json.loads(sys.argv[1])))
