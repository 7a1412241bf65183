"""The `__main__` of a process that a function starts with multiprocessing's spawn or forkserver."""

import contextlib
import os
import sys

from hpcnb.engine import function_process


def _load_main_variables() -> dict[str, object]:
    run_directory = os.environ["HPCNB_RUN_DIR"]
    call = function_process.read_call_description(run_directory)
    with contextlib.chdir(run_directory):
        function_process.prepare_interpreter()
        function_process.enter_run_directory(run_directory, call)
        function_process.load_call(call)
    return vars(sys.modules["__main__"])


if __name__ == "__mp_main__":
    globals().update(_load_main_variables())
