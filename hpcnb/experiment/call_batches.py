"""An executor's calls, captured as pickles and collected into batches of runs."""

import functools
import os
import re
import secrets
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import msgspec

from hpcnb.experiment.definitions import DefinitionBatch, RunDefinition
from hpcnb.experiment.function_calls import FunctionCall
from hpcnb.experiment.functions import format_function_text, pickle_for_job
from hpcnb.experiment.introspection import references
from hpcnb.experiment.introspection.fingerprint import compute_fingerprint
from hpcnb.experiment.introspection.job_pickler import JobPickler, get_source_lines
from hpcnb.experiment.introspection.shared_pickles import (
    SHARED_DIRECTORY,
    Pickled,
    pickle_with_references,
)
from hpcnb.experiment.pickling import pickle_import_path
from hpcnb.experiment.values import format_run_id

# Each run loads its whole table, and each table is a file that is synced.
_MAX_TABLE_CALLS = 256
_MAX_TABLE_BYTES = 2**18
_SEEDS_PER_EXECUTOR = 10**7
_ARGUMENT_NAMES = ("seed", "table")
_PARAMETERS = {"table": "<call>"}

type CallPickles = dict[int, tuple[bytes, bytes]]


class CallFormat(NamedTuple):
    """The constructors of the two objects that a run loads: its function and its table."""

    create_runner: Callable[[list[Any], str, bytes, str, list[str]], Any]
    create_table: Callable[[CallPickles, Any], Any]


class _Table(msgspec.Struct):
    shared_names: tuple[str, ...]
    calls: CallPickles = {}
    byte_count: int = 0


class _Program(msgspec.Struct):
    """What the calls of a batch that use the same definitions share."""

    name: str
    command: str
    function_data: bytes
    modules: dict[str, str]
    definitions: list[Any]  # keeps the ids in its key unique
    tables: list[_Table] = []
    callable_pickles: dict[bytes, bytes] = {}  # equal ones become one object, which is stored once

    def add_call(self, seed: int, function: Pickled, arguments: Pickled, names: Any) -> None:
        table = self.tables[-1] if self.tables else None
        if (
            table is None
            or table.shared_names != names
            or len(table.calls) >= _MAX_TABLE_CALLS
            or table.byte_count >= _MAX_TABLE_BYTES
        ):
            self.tables.append(table := _Table(names))
            self.callable_pickles.clear()
        if function.data not in self.callable_pickles:
            self.callable_pickles[function.data] = function.data
            table.byte_count += len(function.data)
        table.calls[seed] = self.callable_pickles[function.data], arguments.data
        table.byte_count += len(arguments.data)


def get_callable_name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) else type(function).__name__


def _identify_definition(definition: Any) -> int:
    """The closures and lambdas that a loop creates have the same code."""
    return id(definition.__code__ if type(definition) is types.FunctionType else definition)


class CallCollector:
    """The calls of one executor that have not been submitted yet."""

    def __init__(
        self, call_format: CallFormat, initializer: Pickled | None, keeps_run_directory: bool
    ) -> None:
        self._format, self._keeps_run_directory = call_format, keeps_run_directory
        self._initializer = initializer or Pickled(b"", [], {})
        # The id makes run ids unique, and the seeds make the executors' random numbers differ.
        self._executor_id = secrets.token_hex(5)
        self._next_seed = secrets.randbelow(10**8) * _SEEDS_PER_EXECUTOR
        self._programs: dict[Hashable, _Program] = {}
        self._shared_objects: dict[str, bytes] = {}

    def add_call(self, function_name: str, function: Pickled, arguments: Pickled) -> str:
        """Return the id of the call's run."""
        definitions = function.definitions + arguments.definitions
        key = function_name, frozenset(map(_identify_definition, definitions))
        if (program := self._programs.get(key)) is None:
            program = self._create_program(function_name, definitions)
            self._programs[key] = program
        shared_objects = (
            self._initializer.shared_objects | function.shared_objects | arguments.shared_objects
        )
        self._shared_objects |= shared_objects
        seed, self._next_seed = self._next_seed, self._next_seed + 1
        program.add_call(seed, function, arguments, tuple(shared_objects))
        return format_run_id(program.name, seed)

    def _create_program(self, function_name: str, definitions: list[Any]) -> _Program:
        definitions = definitions + self._initializer.definitions
        fingerprint = compute_fingerprint(definitions)
        dependencies: list[Any] = []
        for item in definitions:
            if references.is_sent_by_reference(item):
                if not str(getattr(item, "__module__", "")).startswith(("cloudpickle", "hpcnb")):
                    dependencies.append(item)
            elif type(item) is types.FunctionType:
                dependencies.append("".join(get_source_lines(item.__code__).values()))
        directory = "" if self._keeps_run_directory else os.getcwd()
        runner = self._format.create_runner(
            dependencies, self._executor_id, self._initializer.data, directory, sys.argv
        )
        label = re.sub(r"\W+", "", function_name)[:40] or "call"
        return _Program(
            f"{label}-{self._executor_id}",
            format_function_text(label, fingerprint.digest),
            pickle_for_job(runner, function_name, [fingerprint.patches]),
            fingerprint.modules,
            definitions,
        )

    def pop_batch(self, is_selected: Callable[[str], bool]) -> DefinitionBatch:
        """Remove all calls. Return those whose run id `is_selected`, in the order of submission."""
        batch = DefinitionBatch(column_settings=[{}], shared_objects=self._shared_objects)
        programs, self._programs, self._shared_objects = self._programs, {}, {}
        for program in programs.values():
            function_index = len(batch.pickles)
            batch.pickles.append(program.function_data)
            for table in program.tables:
                call = FunctionCall(
                    frozenset(_ARGUMENT_NAMES), _ARGUMENT_NAMES, function_index,
                    len(batch.pickles), modules=program.modules,
                )  # fmt: skip
                batch.pickles.append(self._pickle_table(table))
                batch.runs += (
                    RunDefinition(
                        run, program.name, seed, program.command, _PARAMETERS, "", "", 0, call
                    )
                    for seed in table.calls
                    if is_selected(run := format_run_id(program.name, seed))
                )
        batch.runs.sort(key=lambda run: run.seed)
        return batch

    def _pickle_table(self, table: _Table) -> bytes:
        objects = {"table": self._format.create_table(table.calls, SHARED_DIRECTORY)}
        data = pickle_with_references(objects, JobPickler.dump).data
        return pickle_import_path(table.shared_names) + data
