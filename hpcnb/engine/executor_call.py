"""The function of a run that is a call of an `Executor`. Stored pickles name these classes."""

import contextlib
import io
import os
import sys
import types
lazy import asyncio
lazy from collections.abc import Callable
lazy from concurrent.futures.process import BrokenProcessPool
lazy from typing import Any

from hpcnb.engine.random_state import seed_global_generators
from hpcnb.engine.shared_objects import load_with_shared_objects
from hpcnb.experiment.data_pickles import pickle_data
from hpcnb.runs import layout
from hpcnb.system import files
from hpcnb.system.import_hooks import call_after_import
lazy from hpcnb.experiment.exception_pickles import pickle_exception

EXCEPTION_FILE = ".hpcnb-exception"
_INITIALIZED_VARIABLES = "__hpcnb_initialized_variables__"
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes)


def call_for_each(function: Callable[..., Any], chunk: tuple[tuple[Any, ...], ...]) -> list[Any]:
    return [function(*args) for args in chunk]


def _disable_tracking(shared_memory: Any) -> None:
    """A pool's workers share the caller's tracker. A run's own would delete each segment."""
    shared_memory.SharedMemory.__init__.__kwdefaults__["track"] = False


class CallTable:
    """The pickles of the callable and of the arguments, by seed, for the runs of one file."""

    def __init__(self, calls: dict[int, tuple[bytes, bytes]], shared_directory: Any) -> None:
        self.calls, self.shared_directory = calls, shared_directory

    def load_value(self, data: bytes) -> Any:
        return load_with_shared_objects(io.BytesIO(data), self.shared_directory)


class CallRunner:
    """Makes one call of a table, and stores the exception that it raises."""

    def __init__(
        self,
        dependencies: list[Any],
        executor_id: str,
        initializer_data: bytes,
        working_directory: str,
        argv: list[str],
    ) -> None:
        # The calls' imported definitions, and the source of the others. A template sees only
        # the runner, from which it decides what to preload.
        self.dependencies = dependencies
        self.executor_id, self.initializer_data = executor_id, initializer_data
        self.working_directory, self.argv = working_directory, argv

    def __call__(self, seed: int, table: CallTable) -> Any:
        run_directory, sys.argv = os.getcwd(), list(self.argv)
        call_after_import("multiprocessing.shared_memory", "tracking", _disable_tracking)
        try:
            with contextlib.suppress(FileNotFoundError):  # this node may lack the directory
                os.chdir(self.working_directory or run_directory)
            value = self._make_call(seed, table, run_directory)
            if type(value) not in _SCALAR_TYPES:
                pickle_data(value)  # the future gets the pickler's own exception
            return value
        except BaseException as error:
            if not (isinstance(error, SystemExit) and error.code == layout.CONTINUE_STATUS):
                files.write_atomically(f"{run_directory}/{EXCEPTION_FILE}", pickle_exception(error))
            raise
        finally:
            os.chdir(run_directory)

    def _make_call(self, seed: int, table: CallTable, run_directory: str) -> Any:
        module_count = len(sys.modules)
        function_data, arguments_data = table.calls[seed]
        initialized_variables = self._run_initializer(table) if self.initializer_data else {}
        function = table.load_value(function_data)
        args, kwargs = table.load_value(arguments_data)
        # Loading has assigned the values that the function's globals have in the notebook.
        vars(sys.modules["__main__"]).update(initialized_variables)
        # An import or the initializer may have given every call the same random state.
        if self.initializer_data or len(sys.modules) != module_count:
            if not layout.has_checkpoint(run_directory):
                seed_global_generators(seed)
        value = function(*args, **kwargs)
        return asyncio.run(value) if type(value) is types.CoroutineType else value

    def _run_initializer(self, table: CallTable) -> dict[str, Any]:
        """Run it once in each process. Return the variables of `__main__` that it defines."""
        namespace = vars(sys.modules["__main__"])
        variables_by_executor = namespace.setdefault(_INITIALIZED_VARIABLES, {})
        if self.executor_id not in variables_by_executor:
            previous_variables = dict(namespace)
            initializer: Callable[..., Any]
            initializer, initargs = table.load_value(self.initializer_data)
            try:
                initializer(*initargs)
            except BaseException as error:
                raise BrokenProcessPool(f"the initializer raised {error!r}") from error
            variables_by_executor[self.executor_id] = [
                name
                for name, value in namespace.items()
                if name not in previous_variables or previous_variables[name] is not value
            ]
        names = variables_by_executor[self.executor_id]
        return {name: namespace[name] for name in names if name in namespace}
