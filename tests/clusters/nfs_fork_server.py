"""Runs in an NFS guest, where importing pandas takes seconds: forks a process for each request.

A request is `NAME.py` in the directory `sys.argv[1]`. Its output goes to `NAME.out`, and then
`NAME.ended` is created.
"""

import os
import signal
import sys
import time
import traceback
from pathlib import Path

from programs import preload_modules


def execute_request(path):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open(path.with_suffix(".out"), "w") as output_file:
        sys.stdout = sys.stderr = output_file
        try:
            exec(compile(path.read_text(), path, "exec"), {})
        except BaseException:
            traceback.print_exc()
    path.with_suffix(".ended").touch()


if __name__ == "__main__":
    preload_modules()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    started_paths = set()
    while True:
        for request_path in set(Path(sys.argv[1]).glob("*.py")) - started_paths:
            started_paths.add(request_path)
            if not os.fork():
                execute_request(request_path)
                os._exit(0)
        time.sleep(0.1)
