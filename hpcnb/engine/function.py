"""The program of a run whose command is a Python function."""

import os
import sys
from collections.abc import Callable, Coroutine
from typing import Any
lazy import asyncio

from hpcnb.engine.function_process import (
    CallDescription,
    enter_run_directory,
    load_call,
    prepare_interpreter,
    read_call_description,
)
from hpcnb.engine.random_state import seed_global_generators
from hpcnb.errors import Error
from hpcnb.experiment.data_pickles import pickle_data
from hpcnb.runs import layout
from hpcnb.runs.generator_states import restore_generator_states, save_generator_states
from hpcnb.system import files
lazy from hpcnb.engine.function_failures import report_failure


def call_function(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    value = function(**arguments)
    return asyncio.run(value) if isinstance(value, Coroutine) else value


def pickle_return_value(value: Any) -> bytes:
    try:
        return pickle_data(value)
    except Exception as error:  # a user's __reduce__ can raise any exception
        description = f"the function's return value, of type {type(value).__name__},"
        raise Error(f"{description} cannot be pickled: {error}") from error


def store_return_value(run_directory: str, value: Any) -> None:
    """The engine syncs the file before it records the outcome."""
    data, name_path = pickle_return_value(value), f"{run_directory}/{layout.RESULT_NAME_FILE}"
    files.write_in_place(name_path, data)
    if os.access(path := f"{run_directory}/{layout.RESULT_FILE}", os.F_OK, follow_symlinks=False):
        alternate_path = f"{run_directory}/{layout.ALTERNATE_RESULT_FILE}"
        files.write_atomically(alternate_path, data)
        files.write_in_place(name_path, layout.ALTERNATE_RESULT_FILE.encode())
    else:
        os.rename(name_path, path)


def run_function(load_arguments: Callable[[], dict[str, Any]] = dict) -> int:
    """Return the exit status. `load_arguments` returns those that the call file does not have."""
    run_directory = os.getcwd()
    os.environ.setdefault("HPCNB_RUN_DIR", run_directory)  # a manual `command.sh` lacks it
    prepare_interpreter()
    return run_call(run_directory, read_call_description(run_directory), load_arguments)


def run_call(
    run_directory: str, call: CallDescription, load_arguments: Callable[[], dict[str, Any]]
) -> int:
    external_checkpoint = f"{run_directory}/{layout.EXTERNAL_CHECKPOINT_FILE}"
    try:
        enter_run_directory(run_directory, call)
        function, arguments = load_call(call)
        arguments |= load_arguments()
        if call.seed is not None:  # after loading, since a module's import may seed or draw
            seed_global_generators(call.seed)
        if os.access(f"{run_directory}/{layout.CHECKPOINT_DIRECTORY}", os.F_OK):
            if not layout.find_newest_checkpoint(run_directory):  # else `checkpoint.load` does it
                restore_generator_states(external_checkpoint)
        store_return_value(run_directory, call_function(function, arguments))
    except SystemExit as exit_request:
        if exit_request.code == layout.CONTINUE_STATUS:
            save_generator_states(external_checkpoint)
            raise
        failure = Error(f"the function exited without returning a value: {exit_request!r}")
        exit_status = exit_request.code % 256 if isinstance(exit_request.code, int) else 1
        failure.with_traceback(exit_request.__traceback__)
        return report_failure(failure, run_directory, "", exit_status or 1)
    except BaseException as error:
        return report_failure(error, run_directory, call.project_directory)
    return 0


if __name__ == "__main__":
    sys.exit(run_function())
