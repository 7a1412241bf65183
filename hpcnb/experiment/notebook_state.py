"""Rebuilding the notebook's state in a job. Stored pickles call these functions by name."""

import importlib
import linecache
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

from hpcnb.experiment.library_settings import apply_library_settings

type VariablePath = tuple[str | int, ...]  # a module's name, then attributes and indexes


def create_main_function(code: types.CodeType, closure: Any, global_name: str | None) -> Any:
    """Return a function whose globals are those of `__main__`, as in the notebook.

    A run's function and its arguments are separate pickles, which can both have `global_name`.
    """
    namespace = vars(sys.modules["__main__"])
    function = namespace.get(global_name or "")
    if type(function) is types.FunctionType and function.__code__ == code:
        return function
    return types.FunctionType(code, namespace, None, None, closure)


def define_main_variables(variables: Mapping[str, Any]) -> None:
    vars(sys.modules["__main__"]).update(variables)


def attach_source(code: types.CodeType, file_name: str, lines: Mapping[int, str]) -> types.CodeType:
    """Return `code` with `file_name`, under which tracebacks find `lines` by their numbers."""
    all_lines = dict(enumerate(linecache.getlines(file_name), 1)) | dict(lines)
    padded_lines = [all_lines.get(number, "\n") for number in range(1, max(all_lines) + 1)]
    linecache.cache[file_name] = 0, None, padded_lines, file_name
    return _set_file_name(code, file_name)


def _set_file_name(code: types.CodeType, file_name: str) -> types.CodeType:
    constants = tuple(
        _set_file_name(item, file_name) if isinstance(item, types.CodeType) else item
        for item in code.co_consts
    )
    return code.replace(co_filename=file_name, co_consts=constants)


def apply_module_patches(module_names: Iterable[str], patches: Mapping[VariablePath, Any]) -> None:
    """Import all modules first, so that no patch affects what their import computes."""
    modules = {name: importlib.import_module(name) for name in module_names}
    for (module_name, *steps, attribute), value in patches.items():
        owner: Any = modules[str(module_name)]
        for step in steps:
            owner = owner[step] if isinstance(step, int) else getattr(owner, step)
        set_attribute = setattr if isinstance(owner, type) else object.__setattr__  # may be frozen
        set_attribute(owner, str(attribute), value)


def finish_loading(value: Any, _restored_state: object, settings: Mapping[str, bytes]) -> Any:
    apply_library_settings(settings)
    return value
