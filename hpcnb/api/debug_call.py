"""Calling a run's function in this process, with none of the notebook's own objects."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import sys
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from typing import Any

import cloudpickle

from hpcnb.api.parent_runs import read_parent_runs
from hpcnb.engine.function import pickle_return_value
from hpcnb.engine.function_failures import format_hint
from hpcnb.engine.function_process import (
    CallDescription,
    install_main_module,
    load_call,
    load_function,
)
from hpcnb.engine.random_state import use_seeded_generators
from hpcnb.engine.shared_objects import clear_shared_objects
from hpcnb.errors import Error
from hpcnb.experiment.pickling import load_data
from hpcnb.experiment.values import PARENTS_ARGUMENT
from hpcnb.runs.layout import CALL_FILE
from hpcnb.service.replies import DebugCall


def call_in_process(
    call: DebugCall, directory: Path, seed: int, dest_dir: str, parents: list[str]
) -> Any:
    """Return the value as `collect` would load it. `parents` are runs of `dest_dir`."""
    description = CallDescription(call.function_path, call.objects_path, call.values)
    (directory / CALL_FILE).write_text(json.dumps(description))  # for a process pool's workers
    project_directory = os.getcwd()
    with _enter_directory(directory, call.environment_path), _hide_definitions(call.module_names):
        function, arguments = load_call(description)
        if PARENTS_ARGUMENT in call.names and PARENTS_ARGUMENT not in arguments:
            arguments |= read_parent_runs(dest_dir, parents)
        try:
            with use_seeded_generators(seed):
                value = function(**arguments)
                if isinstance(value, Coroutine):  # a kernel's thread already has an event loop
                    with ThreadPoolExecutor(1) as executor:
                        value = executor.submit(asyncio.run, value).result()
        except SystemExit as exit_request:
            raise Error(f"the function exited without returning: {exit_request!r}") from None
        except Exception as error:
            if hint := format_hint(error, str(directory), project_directory):
                error.add_note(hint)
            raise
        data = pickle_return_value(value)
    return load_data(BytesIO(data))


@contextlib.contextmanager
def _enter_directory(directory: Path, environment_path: str) -> Iterator[None]:
    """Give this process the run's directory and environment, and then restore its own."""
    environment, import_path = dict(os.environ), list(sys.path)
    start_method = multiprocessing.get_start_method(allow_none=True)
    entries = filter(None, os.fsdecode(Path(environment_path).read_bytes()).split("\0"))
    os.remove(environment_path)  # it may hold secrets
    try:
        os.environ.update(entry.partition("=")[::2] for entry in entries)
        if start_method != "fork":  # a fork server would keep the first run's environment
            multiprocessing.set_start_method("spawn", force=True)
        sys.path.insert(0, str(directory))
        with contextlib.chdir(directory):
            yield
    finally:
        multiprocessing.set_start_method(start_method, force=True)
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:] = import_path


@contextlib.contextmanager
def _hide_definitions(module_names: list[str]) -> Iterator[None]:
    """Otherwise loading the function would assign to the notebook's modules and classes."""
    packages = {name.partition(".")[0] for name in module_names} - {"hpcnb"} | {"__main__"}

    def pop_modules() -> dict[str, Any]:
        names = [name for name in sys.modules if name.partition(".")[0] in packages]
        return {name: sys.modules.pop(name) for name in names}

    tracked_classes = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
    modules, classes = pop_modules(), dict(tracked_classes)
    try:
        tracked_classes.clear()
        install_main_module()
        yield
    finally:
        clear_shared_objects()
        load_function.cache_clear()
        pop_modules()
        sys.modules.update(modules)
        tracked_classes.update(classes)
