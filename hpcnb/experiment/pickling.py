"""The format of stored pickles, which refer to hpcnb's own functions and classes by module."""

import functools
import os
import pickle
import sys
lazy import re
lazy from collections.abc import Callable, Collection
lazy from typing import IO, Any

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

# Pickles and function digests of ledger format 1 contain these module names. The key is the
# stored module and the public name; the value is the module that defines that name.
MOVED_NAMES = {
    ("hpcnb.control.submit", "submit"): "hpcnb.api.submission",
    ("hpcnb.control.resubmit", "resubmit"): "hpcnb.api.submission",
    ("hpcnb.control.status", "status"): "hpcnb.api.monitoring",
    ("hpcnb.control.verbs", "wait"): "hpcnb.api.monitoring",
    ("hpcnb.control.verbs", "advance"): "hpcnb.api.monitoring",
    ("hpcnb.control.verbs", "cancel"): "hpcnb.api.run_control",
    ("hpcnb.control.verbs", "accept"): "hpcnb.api.run_control",
    ("hpcnb.control.verbs", "add_dependency"): "hpcnb.api.run_control",
    ("hpcnb.control.logs", "logs"): "hpcnb.api.run_logs",
    ("hpcnb.control.logs", "attempts"): "hpcnb.api.run_logs",
    ("hpcnb.control.collect", "collect"): "hpcnb.api.collection",
    ("hpcnb.control.housekeeping", "cleanup"): "hpcnb.api.maintenance",
    ("hpcnb.control.housekeeping", "restore_backups"): "hpcnb.api.maintenance",
    ("hpcnb.control.single", "Job"): "hpcnb.jobs.job",
    ("hpcnb.sim.custom", "Cluster"): "hpcnb.sim.custom_policy",
    ("hpcnb.sim.custom", "Job"): "hpcnb.sim.custom_policy",
    ("hpcnb.sim.custom", "Task"): "hpcnb.sim.custom_policy",
    ("hpcnb.sim.result", "Snapshot"): "hpcnb.sim.result_data",
    ("hpcnb.sim.inputs", "SimulationError"): "hpcnb.sim.errors",
    ("hpcnb.notebook.sim_compare", "compare"): "hpcnb.sim.views.comparison_view",
    ("hpcnb.sim.machines", "hosts"): "hpcnb.sim.host_table",
    ("hpcnb.sim.config", "read_config"): "hpcnb.sim.cook_config",
    ("hpcnb.sim.machines", "read_hosts"): "hpcnb.sim.host_table",
    ("hpcnb.tasks.report", "status"): "hpcnb.tasks.status_query",
    ("hpcnb.telemetry.formats", "TelemetryError"): "hpcnb.recorder.diagnostics",
    ("hpcnb.telemetry.formats", "TelemetryWarning"): "hpcnb.recorder.diagnostics",
    ("hpcnb.telemetry.advice", "advise"): "hpcnb.telemetry.run_advice",
    ("hpcnb.notebook.telemetry_charts", "compare"): "hpcnb.telemetry.views.charts",
    ("hpcnb.telemetry.merging", "merge"): "hpcnb.recorder.merging",
}
_RENAMED_CLASSES = {("hpcnb.sim.metrics", "Samples"): "UsageSamples"}
_STORED_MODULES = {(module, name): stored for (stored, name), module in MOVED_NAMES.items()}

_VERSION_PREFIX = pickle.UNICODE + b"python "
_SHARED_NAMES_PREFIX = pickle.UNICODE + b"shared "
# In order of reliability: a user may have added the site-packages of another version.
_STANDARD_LIBRARY_PATTERNS = (
    r"/python(\d)(\d+)t?\.zip$",
    r"/lib(?:64)?/python(\d)\.(\d+)t?(?:/lib-dynload)?$",
    r"/lib(?:64)?/python(\d)\.(\d+)t?/",
)


def get_stored_module(module: str, name: str) -> str:
    """Return the module name under which a function or class is digested."""
    return _STORED_MODULES.get((module, name), module)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str, /) -> Any:
        key = module, name
        return super().find_class(MOVED_NAMES.get(key, module), _RENAMED_CLASSES.get(key, name))


def load_pickle(file: IO[bytes], load_reference: Callable[[Any], Any] | None = None) -> Any:
    """`load_reference` returns the object that a persistent id stands for."""
    unpickler = _Unpickler(file)
    if load_reference:
        unpickler.persistent_load = load_reference  # type: ignore[method-assign]
    return unpickler.load()


class _DataUnpickler(_Unpickler):
    """Uses this process's own classes, which cloudpickle would duplicate or overwrite."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._existing_classes: list[type] = []

    def find_class(self, module: str, name: str, /) -> Any:
        value = super().find_class(module, name)
        if module.startswith("cloudpickle."):
            if name in ("_make_skeleton_class", "_make_skeleton_enum"):
                return functools.partial(self._create_class, value)
            if name == "_class_setstate":
                return lambda cls, state: cls in self._existing_classes or value(cls, state)
        return value

    def _create_class(self, create_skeleton: Callable[..., type], *arguments: Any) -> type:
        if create_skeleton.__name__ == "_make_skeleton_enum":
            _, _, qualified_name, _, module, class_id, _ = arguments
        else:
            _, name, _, namespace, class_id, _ = arguments
            module, qualified_name = (
                namespace.get("__module__"),
                namespace.get("__qualname__", name),
            )
        cls: Any = sys.modules["__main__"] if module == "__main__" else None
        for attribute in qualified_name.split("."):
            cls = getattr(cls, attribute, None)
        if not isinstance(cls, type) or cls.__module__ != module:
            cls = create_skeleton.__globals__["_DYNAMIC_CLASS_TRACKER_BY_ID"].get(class_id)
        if cls is None:
            return create_skeleton(*arguments)
        self._existing_classes.append(cls)
        return cls  # type: ignore[no-any-return]


def load_data(file: IO[bytes]) -> Any:
    """Load a return value or a checkpoint. A class of `__main__` replaces its stored copy."""
    return _DataUnpickler(file).load()


def restore_attributes(instance: object, state: dict[str, Any], renamed: dict[str, str]) -> None:
    """Implement `__setstate__`, translating the stored attribute names that are in `renamed`."""
    vars(instance).update({renamed.get(name, name): value for name, value in state.items()})


def pickle_import_path(shared_names: Collection[str] = ()) -> bytes:
    """Return the first pickle of a job's file: the absolute `sys.path`, as a list of str.

    The Python version and `shared_names`, the files that the second pickle refers to, precede the
    list, as strings that an unpickler pushes and discards.
    """
    header = _VERSION_PREFIX + f"{PYTHON_VERSION}\n".encode() + pickle.POP
    if shared_names:
        header += _SHARED_NAMES_PREFIX + f"{' '.join(shared_names)}\n".encode() + pickle.POP
    return header + pickle.dumps([os.path.abspath(entry) for entry in sys.path])


def read_shared_names(file: IO[bytes]) -> list[str]:
    """Return the `shared_names` in the header of a job's file."""
    prefix = pickle.POP + _SHARED_NAMES_PREFIX
    if file.readline(64).startswith(_VERSION_PREFIX) and file.read(len(prefix)) == prefix:
        return file.readline().decode().split()
    return []


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str, /) -> Any:
        raise pickle.UnpicklingError(f"expected plain data, found a reference to {module}.{name}")


def read_pickled_python_version(path: str | os.PathLike[str]) -> str:
    """Return the Python version that wrote a job's file, such as "3.15", or "" if it is unknown.

    The value is not unpickled. The version of a format 1 file is inferred from its `sys.path`.
    """
    try:
        with open(path, "rb") as file:
            if file.read(len(_VERSION_PREFIX)) == _VERSION_PREFIX:
                match = re.fullmatch(rb"(\d+\.\d+)\n", file.readline(16))
                return match[1].decode() if match else ""
            file.seek(0)
            import_path = _PlainDataUnpickler(file).load()
        for pattern in _STANDARD_LIBRARY_PATTERNS:
            for entry in import_path:
                if version_match := re.search(pattern, entry):
                    return ".".join(version_match.groups())
    except Exception:  # a corrupt pickle can raise any exception
        return ""
    return ""


# Stored pickles call the following functions by module and name.


def create_lazy_import(module_name: str, attribute: str | None) -> Any:
    """Return the object that `lazy import` binds, or `lazy from` if `attribute` is not None."""
    if attribute is None:
        statement, name = f"lazy import {module_name}", module_name.partition(".")[0]
    else:
        statement, name = f"lazy from {module_name} import {attribute}", attribute
    namespace: dict[str, Any] = {}
    exec(statement, namespace)
    return namespace[name]


def create_cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def create_type_alias(name: str, parameters: tuple[Any, ...], contents: list[Any]) -> Any:
    """Return an alias of `contents[0]`, which is evaluated on its first use."""
    namespace: dict[str, Any] = {"__name__": "__main__", "_contents": contents}
    names = f"[{', '.join(item.__name__ for item in parameters)}]" if parameters else ""
    exec(f"type {name}{names} = _contents[0]", namespace)
    return namespace[name]


def set_alias_value(_alias: Any, state: tuple[list[Any], Any]) -> None:
    contents, value = state
    contents.append(value)


def create_sentinel(name: str) -> Any:
    """Return the sentinel of `__main__` that has this name, or a new one."""
    if type(value := vars(sys.modules["__main__"]).get(name)) is sentinel:
        return value
    return eval(f"sentinel({name!r})", {"__name__": "__main__"})  # these globals name its module


def restore_enum(cls: Any, state: tuple[Callable[..., Any], Any, dict[str, Any]]) -> None:
    set_class_state, class_state, member_states = state
    set_class_state(cls, class_state)
    for name, member in cls.__members__.items():
        vars(member).update(member_states.get(name, {}) | vars(member))


def restore_dispatch_function(function: Any, state: tuple[dict[Any, Any], dict[str, Any]]) -> None:
    """Set the registry and the attributes of a `functools.singledispatch` function."""
    registry, attributes = state
    for argument_type, implementation in registry.items():
        function.register(argument_type, implementation)
    vars(function).update(attributes)
