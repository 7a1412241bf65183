"""The variables of user modules directly after their import, which a child process reports.

Python keeps no record of them, and a second import in this process would modify the notebook.
"""

import builtins
import contextlib
import functools
import importlib
import importlib.util
import io
import os
import subprocess
import sys
import types
from collections.abc import Mapping
from typing import Any

import msgspec

from hpcnb.experiment.introspection.bytecode import compute_bytecode_digest
from hpcnb.experiment.introspection.code_summary import summarize_code
from hpcnb.experiment.introspection.module_variables import (
    Variable,
    expand_variable,
    list_global_variables,
)
from hpcnb.experiment.introspection.object_graph import ObjectGraph
from hpcnb.experiment.notebook_state import VariablePath
from hpcnb.system import files

_IMPORT_TIMEOUT_SECONDS = 300
_MAX_STRING_COUNT = 100  # two imports do not order a larger set identically by chance


class Summary(msgspec.Struct, frozen=True, array_like=True):
    digests: tuple[str, ...]  # any match means equality; none for an unresolved lazy import
    is_empty: bool = False
    strings: tuple[str, ...] = ()  # the elements or keys of a small container of strings

    def shares_digest(self, other: Summary) -> bool:
        return not set(self.digests).isdisjoint(other.digests)

    def is_reordered(self, value: Any) -> bool:
        strings = _list_strings(value)
        return strings != self.strings and sorted(strings) == sorted(self.strings)


type Baseline = dict[VariablePath, Summary]


def _is_empty(value: Any) -> bool:
    if type(value) is tuple and value:  # a function's defaults
        return any(isinstance(item, dict | list | set) and not item for item in value)
    is_plain = isinstance(value, int | str | dict | list | set)
    return value is None or type(value) is object or (is_plain and not value)


def _list_strings(value: Any) -> tuple[str, ...]:
    is_small = type(value) in (list, tuple, dict) and len(value) <= _MAX_STRING_COUNT
    is_text = is_small and all(type(item) is str for item in value)
    return tuple(map(ascii, value)) if is_text else ()


def summarize_variable(variable: Variable, graph: ObjectGraph) -> Summary:
    value = variable.value
    if variable.identity:
        return Summary((variable.identity,))
    if type(value) is types.LazyImportType:
        return Summary(())
    if type(value) is types.CodeType:  # the source may be unavailable in one of the processes
        return Summary((summarize_code(value).digest.hex(), compute_bytecode_digest(value).hex()))
    digest = graph.compute_digest(graph.add_value(value))
    return Summary((digest,), _is_empty(value), _list_strings(value))


def read_baseline(module_paths: Mapping[str, str], sample_index: int = 0) -> Baseline:
    """A module whose import fails is absent. Each `sample_index` is a separate import."""
    if getattr(sys.modules["__main__"].__spec__, "name", "") == __name__:
        raise SystemExit  # the child must not repeat a `submit` at a module's top level
    versions = []
    for path in module_paths.values():
        with contextlib.suppress(OSError):
            stat = os.stat(path)
            versions.append((stat.st_ino, stat.st_size, stat.st_ctime_ns))
    return _run_import(tuple(module_paths.items()), (os.getcwd(), sample_index, *versions))


@functools.lru_cache(maxsize=32)
def _run_import(modules: tuple[tuple[str, str], ...], cache_key: object) -> Baseline:
    request = msgspec.json.encode([list(map(os.path.abspath, sys.path)), dict(modules)])
    try:
        output = subprocess.run(
            [sys.executable, "-B", "-P", "-m", __name__],
            input=request,
            capture_output=True,
            timeout=_IMPORT_TIMEOUT_SECONDS,
        ).stdout
        return dict(msgspec.json.decode(output, type=list[tuple[VariablePath, Summary]]))
    except subprocess.TimeoutExpired, msgspec.DecodeError:
        return {}


def _discard_file_writes() -> None:
    """An import that opens a log or clears a directory must not destroy the notebook's files."""
    for name in ("remove", "unlink", "rmdir", "rename", "replace", "truncate"):
        setattr(os, name, lambda *arguments, **options: None)
    open_file = io.open

    def open_without_writing(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if isinstance(file, str | bytes | os.PathLike) and not mode.startswith("r"):
            file, mode = os.devnull, mode.replace("x", "w")
            options.pop("opener", None)
        return open_file(file, mode, *arguments, **options)

    vars(builtins)["open"] = vars(io)["open"] = open_without_writing


def _import_file(name: str, path: str) -> None:
    spec = importlib.util.find_spec(name)
    if spec and spec.origin and os.path.abspath(spec.origin) == path:
        importlib.import_module(name)
    elif (spec := importlib.util.spec_from_file_location(name, path)) and spec.loader:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _report_baseline() -> None:
    sys.path[:], module_paths = msgspec.json.decode(sys.stdin.buffer.read())
    output_descriptor = os.dup(1)
    os.dup2(2, 1)  # the modules may print
    del sys.argv[1:]
    _discard_file_writes()
    imported_names = []
    for name, path in module_paths.items():
        with contextlib.suppress(Exception, SystemExit):
            _import_file(name, path)
            imported_names.append(name)
    graph = ObjectGraph()
    summaries = [((name,), Summary(())) for name in imported_names] + [
        (variable.path, summarize_variable(variable, graph))
        for name in imported_names
        for global_variable in list_global_variables(name, sys.modules[name])
        for variable in expand_variable(global_variable)
    ]
    files.write_all(output_descriptor, msgspec.json.encode(summaries))
    os._exit(0)  # without the modules' exit handlers and threads


if __name__ == "__main__":
    _report_baseline()
