"""The pickle that carries a value to a job, with the state of the notebook that it depends on."""

import annotationlib
import io
import os
import pickle
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from hpcnb.experiment import notebook_state
from hpcnb.experiment.introspection import references
from hpcnb.experiment.introspection.bytecode import iter_code_objects
from hpcnb.experiment.introspection.code_summary import summarize_code
from hpcnb.experiment.introspection.module_patches import ModulePatches
from hpcnb.experiment.introspection.value_pickler import (
    ValuePickler,
    is_picklable,
    read_annotations,
)
from hpcnb.experiment.library_settings import capture_library_settings

_TYPE_MODULES = ("typing", "types", "collections.abc")


class Writer(Protocol):
    def write(self, data: bytes | pickle.PickleBuffer, /) -> object: ...


class _DeferredCall:
    """Is unpickled as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


class _RemainingGlobals:
    """A placeholder for the globals that the objects before it need, and that are not yet sent."""


class JobPickler(ValuePickler):
    """Makes the job's `__main__` the notebook's namespace, in which `pickle` looks up names."""

    def __init__(self, file: Writer) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []  # the functions, classes and modules that it has pickled
        self._namespace = vars(sys.modules["__main__"])
        self._global_names: set[str] = set()
        self._sent_names: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _RemainingGlobals:
            return self._reduce_remaining_globals()
        reduction = super().reducer_override(value)
        if (is_definition := references.is_definition(value)) or type(value) is types.ModuleType:
            self.definitions.append(value)
        if reduction is NotImplemented or not is_definition:
            return reduction
        name = getattr(value, "__qualname__", getattr(value, "__name__", ""))
        if is_global := references.get_attribute("__main__", name) is value:
            self._global_names.add(name.partition(".")[0])
        if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
            self._global_names.update(self._find_annotation_names(value))
        if type(value) is types.FunctionType and not references.is_dispatch_function(value):
            create_function, (code, namespace, *_, closure), *state = reduction
            code = _add_source(code)
            if value.__globals__ is not self._namespace:
                return create_function, (code, namespace, None, None, closure), *state
            arguments = code, closure, name if is_global else None
            return notebook_state.create_main_function, arguments, *state
        return reduction

    def dump_with_globals(self, value: Any) -> None:
        """Pickle `value`, so that loading it also defines the notebook's names that it uses."""
        self.dump(_DeferredCall(notebook_state.finish_loading, value, _RemainingGlobals(), {}))

    def dump_with_state(self, value: Any, patches: Iterable[ModulePatches]) -> None:
        """Like `dump_with_globals`, but add `patches` and the libraries' settings."""
        patch_calls = [
            _DeferredCall(notebook_state.apply_module_patches, item.module_names, item.values)
            for item in patches
            if item.values
        ]
        state, settings = [*patch_calls, _RemainingGlobals()], capture_library_settings()
        self.dump(_DeferredCall(notebook_state.finish_loading, value, state, settings))

    def _find_annotation_names(self, definition: Any) -> Iterator[str]:
        """Yield the notebook's names that `typing.get_type_hints` has to evaluate."""
        for annotation in read_annotations(definition).values():
            text = annotationlib.type_repr(annotation)
            quoted_texts = [text] if type(annotation) is str else re.findall(r"'(.*?)'", text)
            for name in re.findall(r"(?<![\w.])\w+", " ".join(quoted_texts)):
                value = self._namespace.get(name)
                is_type = isinstance(value, type) or type(value).__module__ in _TYPE_MODULES
                if (is_type and is_picklable(value)) or type(value) in (
                    types.ModuleType,
                    types.LazyImportType,
                ):
                    yield name

    def _reduce_remaining_globals(self) -> tuple[Any, ...]:
        """Pickling a global can reveal further ones, so this repeats until there are none."""
        if not (names := sorted(self._global_names - self._sent_names)):
            return tuple, ()
        self._sent_names.update(names)
        variables = {name: self._namespace.get(name) for name in names}
        definition = _DeferredCall(notebook_state.define_main_variables, variables)
        return tuple, ([definition, _RemainingGlobals()],)


def get_source_lines(code: types.CodeType) -> dict[int, str]:
    """Return the function's own lines only, since the rest of its cell may hold secrets."""
    positions = (position for item in iter_code_objects(code) for position in item.co_positions())
    last_line = max(end_line or 0 for _, end_line, _, _ in positions)
    lines = io.StringIO(summarize_code(code).source).readlines()[:last_line]
    return dict(list(enumerate(lines, 1))[code.co_firstlineno - 1 :])


def _add_source(code: types.CodeType) -> Any:
    if not (numbered_lines := get_source_lines(code)):
        return code
    file_name = code.co_filename
    if not file_name.startswith(prefix := f"<{code.co_qualname} in "):  # unless a run submits it
        file_name = f"{prefix}{os.path.basename(file_name)}>"
    return _DeferredCall(notebook_state.attach_source, code, file_name, numbered_lines)
