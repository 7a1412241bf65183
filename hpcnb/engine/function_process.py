"""Preparing a process for a run's function, and loading that function."""

import builtins
import copyreg
import functools
import io
import json
import os
import sys
import types
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from typing import IO, Any, NamedTuple

from hpcnb.engine.file_reads import READ_LOGGER
from hpcnb.engine.shared_objects import load_with_shared_objects
from hpcnb.errors import Error
from hpcnb.experiment.pickling import PYTHON_VERSION, load_pickle, read_pickled_python_version
from hpcnb.runs.layout import CALL_FILE, CALL_VARIABLE
from hpcnb.system import files
lazy from hpcnb.engine.module_snapshot import install_snapshot_finder
lazy from hpcnb.experiment.introspection.references import read_lazy_import

_WORKER_MODULE = "hpcnb.engine.function_worker"
_import_path: list[str] = []  # as hpcnb has set it, without the run's directory


class CallDescription(NamedTuple):
    """The JSON that describes a run's call. That of an earlier release lacks the last fields."""

    function_path: str
    objects_path: str
    arguments: dict[str, Any]
    modules: dict[str, list[str]] | None = None
    seed: int | None = None
    project_directory: str = ""
    config_dir: str = ""


def get_call_text(variables: Mapping[str, str], run_directory: str) -> str | bytes:
    return variables.get(CALL_VARIABLE) or files.read_bytes(f"{run_directory}/{CALL_FILE}")


def read_call_description(run_directory: str) -> CallDescription:
    """The file takes precedence, since a call of `debug_run` can inherit another's variable."""
    has_file = os.path.exists(f"{run_directory}/{CALL_FILE}")
    return CallDescription(
        *json.loads(get_call_text({} if has_file else os.environ, run_directory))
    )


def install_main_module() -> None:
    """Replace `__main__` with an empty module, which a job's pickles fill with their globals."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    # Under spawn and forkserver, multiprocessing runs this module to build a worker's `__main__`.
    module.__spec__ = ModuleSpec(_WORKER_MODULE, None)


def prepare_interpreter() -> None:
    # Buffered output would be lost at a timeout. The variable applies to child processes.
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    install_main_module()
    # joblib pickles a function's globals, which the notebook may have resolved already.
    copyreg.pickle(types.LazyImportType, lambda proxy: read_lazy_import(proxy).__reduce__())
    _import_path[:] = sys.path
    if dest_dir := os.environ.get("HPCNB_DEST_DIR"):
        READ_LOGGER.install_hook(dest_dir)


def _locate_module(path: str, run_directory: str, config_dir: str) -> str:
    """Return the path beside which a module finds its data files."""
    if config_dir and files.is_within(path, config_dir):
        if os.path.exists(copy_path := f"{run_directory}/{os.path.relpath(path, config_dir)}"):
            return copy_path
    return path


def enter_run_directory(run_directory: str, call: CallDescription) -> None:
    # The run's directory comes first, so a module in config_dir is used as it was at submit.
    sys.path.insert(0, run_directory)
    READ_LOGGER.start_run(run_directory)
    if call.modules:
        install_snapshot_finder({
            name: (snapshot_path, _locate_module(path, run_directory, call.config_dir))
            for name, (snapshot_path, path) in call.modules.items()
        })  # fmt: skip


def leave_run_directory(run_directory: str) -> None:
    if run_directory in sys.path:
        sys.path.remove(run_directory)
    sys.path_importer_cache.pop(run_directory, None)


def has_original_import_path(run_directory: str) -> bool:
    return sys.path == [run_directory, *_import_path]


def _read_import_path(file: IO[bytes], path: str) -> None:
    """Put the submitter's `sys.path` before this interpreter's own, and after the run's entries."""
    # A function's pickle holds bytecode, which another version may misread or crash on.
    if (version := read_pickled_python_version(path)) not in ("", PYTHON_VERSION):
        raise Error(
            f"its function was pickled by Python {version}, but this is Python {PYTHON_VERSION}; "
            "submit it again from its frame, with resubmit or force_rerun"
        )
    own_entries = [entry for entry in sys.path if entry not in _import_path]
    _import_path[:] = dict.fromkeys([*load_pickle(file), *_import_path])
    sys.path[:] = dict.fromkeys([*own_entries, *_import_path])


def adopt_import_path(path: str) -> None:
    with open(path, "rb") as file:
        _read_import_path(file, path)


def load_private_file(path: str) -> Any:
    with open(path, "rb") as file:
        _read_import_path(file, path)
        return load_with_shared_objects(file, os.path.dirname(path))


@functools.cache
def load_function(path: str) -> Callable[..., Any]:
    """A template or a reused worker loads it only once."""
    return load_private_file(path)  # type: ignore[no-any-return]


def load_call(call: CallDescription) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the function and its keyword arguments."""
    if not call.objects_path:
        return load_function(call.function_path), dict(call.arguments)
    objects = load_private_file(call.objects_path)
    arguments = {name: objects.get(name, value) for name, value in call.arguments.items()}
    return load_function(call.function_path), arguments
