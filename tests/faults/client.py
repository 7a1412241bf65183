"""A fork server: for each input line `OPERATION PATH`, it prints a child's PID and exit status.

Modules are imported before the fork, so that a kill interrupts the operation, not its imports.
"""

import importlib
import os
import pkgutil
import sys
import traceback

import sitecustomize

import hpcnb

PRELOADED_PACKAGES = ("api", "service", "control", "backends", "runs", "ledger", "experiment")


def preload_modules():
    for package_name in PRELOADED_PACKAGES:
        package = importlib.import_module(f"hpcnb.{package_name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    importlib.import_module("pandas")


def execute_operation(operation, path):
    """Return the exit status: 0 for success, 2 for an expected error, and 3 for a crash."""
    try:
        if operation == "submit":
            hpcnb.submit(hpcnb.read_runlist(path))
        else:
            hpcnb.advance(path)
    except hpcnb.Error, OSError:
        return 2
    except BaseException:
        traceback.print_exc()
        return 3
    return 0


def serve_requests():
    for line in sys.stdin:
        operation, path = line.split()
        pid = os.fork()
        if pid == 0:
            sitecustomize.apply_clock_skew()
            print(os.getpid(), flush=True)
            with open(os.devnull, "w") as sys.stdout:
                os._exit(execute_operation(operation, path))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    preload_modules()
    serve_requests()
