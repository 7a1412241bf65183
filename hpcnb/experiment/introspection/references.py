"""Objects that a job receives by name, and the global variables that a function is sent with.

The digest and the pickle both use this module, so whatever is hashed by name is sent by name.
"""

import ast
import contextlib
import functools
import gc
import linecache
import pathlib
import sys
import types
import typing
import warnings
from typing import Any

import cloudpickle
import msgspec

from hpcnb.experiment.introspection.bytecode import resolve_import_name
from hpcnb.experiment.introspection.code_summary import summarize_code
from hpcnb.experiment.introspection.user_modules import get_module_variables, is_library_module
from hpcnb.experiment.pickling import create_lazy_import, get_stored_module

CACHED_FUNCTION_TYPE: type = type(functools.cache(len))
DISPATCH_ATTRIBUTES = ("register", "dispatch", "registry", "_clear_cache")
_IMMUTABLE_TYPE_FLAG = 1 << 8
_SCALAR_TYPES = (types.NoneType, bool, int, float, complex, str, bytes)
_DEFINITION_TYPES = (
    type, types.FunctionType, types.ModuleType, CACHED_FUNCTION_TYPE, pathlib.PurePath,
)  # fmt: skip
NAMED_OBJECT_TYPES = (typing.TypeAliasType, typing.NewType, sentinel)
_NAMED_TYPES = (type, types.FunctionType, CACHED_FUNCTION_TYPE, *NAMED_OBJECT_TYPES)
_DISPATCH_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


class LazyImport(msgspec.Struct, frozen=True):
    """The target of a `lazy import` statement, or of `lazy from` if it has an `attribute`."""

    module_name: str
    attribute: str | None = None

    @property
    def dotted_name(self) -> str:
        return f"{self.module_name}.{self.attribute}" if self.attribute else self.module_name

    def __reduce__(self) -> tuple[Any, ...]:
        return create_lazy_import, (self.module_name, self.attribute)


def read_lazy_import(proxy: Any) -> LazyImport:
    """Return the target of an unresolved proxy, which has no attributes that expose it."""
    dotted_name = repr(proxy).split("'")[1]
    if any(type(referent) is types.LazyImportType for referent in gc.get_referents(proxy)):
        module_name, _, attribute = dotted_name.rpartition(".")
        return LazyImport(module_name, attribute)
    return LazyImport(dotted_name.partition(".")[0])  # `lazy import a.b` binds `a`


def get_attribute(module_name: str, qualified_name: str) -> Any:
    """Return an attribute of an imported module, or None if it has no such attribute."""
    try:
        return functools.reduce(getattr, qualified_name.split("."), sys.modules[module_name])
    except Exception:  # a module's `__getattr__` can raise any exception
        return None


def is_exported_as(value: Any, module_name: Any, qualified_name: str) -> bool:
    """Return whether a job obtains `value` by importing that name."""
    return module_name != "__main__" and get_attribute(module_name, qualified_name) is value


def is_definition(value: Any) -> bool:
    """Return whether `value` is an object that `pickle` stores by name, such as a class."""
    return issubclass(type(value), _NAMED_TYPES)


def is_main_function(value: Any) -> bool:
    return type(value) is types.FunctionType and value.__globals__.get("__name__") == "__main__"


def is_sent_by_reference(value: Any) -> bool:
    """Return whether `value` is a function, class or module that a job imports."""
    value_type = type(value)
    if is_main_function(value):  # with `functools.wraps`, it can replace a module's function
        return False
    if value_type is CACHED_FUNCTION_TYPE:
        return is_exported_as(value, value.__module__, getattr(value, "__qualname__", ""))
    if issubclass(value_type, type) and value.__flags__ & _IMMUTABLE_TYPE_FLAG:
        return True
    if issubclass(value_type, type | types.FunctionType | types.ModuleType):
        return bool(cloudpickle.cloudpickle._should_pickle_by_reference(value))
    return False


def is_dispatch_function(function: types.FunctionType) -> bool:
    """Return whether `function` is a result of `functools.singledispatch`."""
    return function.__code__ is _DISPATCH_CODE


def find_method_module(method: Any) -> str | None:
    """Return the library module that exports a bound method as a function, like `random.gauss`.

    Its instance is state of the process: a copy would not be affected by `random.seed`.
    """
    if issubclass(type(method.__self__), types.ModuleType):  # a built-in function
        return None
    module_name, name = type(method.__self__).__module__, getattr(method, "__name__", "")
    if is_library_module(module_name) and is_exported_as(method, module_name, name):
        return module_name
    return None


@functools.lru_cache(maxsize=4096)
def _find_public_module(module_name: str, qualified_name: str) -> str:
    """Return the outermost package that exports a library's object, without private components.

    The top-level package alone is ambiguous: `numpy.power` is not `numpy.random.power`.
    """
    parts = module_name.split(".")
    with warnings.catch_warnings(action="ignore"):
        if (value := get_attribute(module_name, qualified_name)) is not None:
            for count in range(1, len(parts)):
                if get_attribute(".".join(parts[:count]), qualified_name) is value:
                    parts = parts[:count]
                    break
    return ".".join([parts[0].lstrip("_"), *(part for part in parts[1:] if part[:1] != "_")])


def get_stable_name(module_name: str, qualified_name: str) -> str:
    """Return a dotted name that does not change when a library reorganizes its modules."""
    if is_library_module(module_name) and module_name.partition(".")[0] != "hpcnb":
        return f"{_find_public_module(module_name, qualified_name)}.{qualified_name}"
    return f"{get_stored_module(module_name, qualified_name)}.{qualified_name}"


def get_imported_name(value: Any) -> str | None:
    """Return the dotted name of a `LazyImport` or of an importable module, and otherwise None."""
    if type(value) is LazyImport:
        return value.dotted_name
    if issubclass(type(value), types.ModuleType):
        name = str(get_module_variables(value).get("__name__"))
        # Reading an attribute of a module that `LazyLoader` has deferred would execute it.
        is_deferred = type(value).__name__ == "_LazyModule"
        return name if is_deferred or is_sent_by_reference(value) else None
    return None


def get_used_globals(function: types.FunctionType) -> dict[str, Any]:
    """Return the global variables that `function` reads, with `LazyImport` for lazy imports."""
    summary, namespace = summarize_code(function.__code__), function.__globals__
    lazy_imports = _find_lazy_imports(summary.source, namespace)
    used_globals: dict[str, Any] = {}
    for name in sorted(summary.names.global_names):
        if name not in namespace:
            continue
        value = namespace.get(name)
        if type(value) is types.LazyImportType:
            used_globals[name] = read_lazy_import(value)
        elif not _is_ipython_builtin(name, value):
            targets = (item for item in lazy_imports.get(name, ()) if _is_resolved_to(item, value))
            used_globals[name] = next(targets, value)
    return used_globals


def get_closure_variables(function: types.FunctionType) -> dict[str, Any]:
    """Return the free variables of `function` that have a value."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


def get_default_values(function: types.FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    pairs = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(pairs) | (function.__kwdefaults__ or {})


def _is_ipython_builtin(name: str, value: Any) -> bool:
    """Return whether `value` is IPython's replacement for the built-in function `name`."""
    if name not in ("open", "exit", "quit"):
        return False
    is_function = type(value) is types.FunctionType
    module_name = value.__globals__.get("__name__") if is_function else type(value).__module__
    return str(module_name).startswith("IPython.")


def _is_resolved_to(target: LazyImport, value: Any) -> bool:
    """Return whether `value` is the object that `target` names, and has not been modified."""
    module = sys.modules.get(target.module_name)
    if module is None or get_module_variables(module).get(target.attribute or "") is not value:
        return False
    if is_library_module(target.module_name) or is_constant(value):
        return True
    source = "".join(linecache.getlines(str(get_module_variables(module).get("__file__"))))
    literal = _parse_literal_assignments(source).get(target.attribute)
    return type(value) in (dict, list, tuple) and literal == repr(value)


@functools.lru_cache(maxsize=64)
def _parse_literal_assignments(source: str) -> dict[str | None, str]:
    """Return the `repr` of each literal that a module assigns to a global variable."""
    literals: dict[str | None, str] = {}
    for node in parse_source(source).body:
        match node:
            case ast.Assign([ast.Name(name)], ast.expr() as expression) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as expression
            ):
                with contextlib.suppress(ValueError, TypeError):
                    literals[name] = repr(ast.literal_eval(expression))
    return literals


def parse_source(source: str) -> ast.Module:
    """Return the syntax tree of `source`, which is empty if `source` is invalid."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except SyntaxError, ValueError, RecursionError:
        return ast.Module([], [])


def is_constant(value: Any) -> bool:
    """Return whether `value` is a definition or immutable data."""
    if type(value) is tuple or type(value) is frozenset:
        return all(map(is_constant, value))
    if type(value) in _SCALAR_TYPES or issubclass(type(value), _DEFINITION_TYPES):
        return True
    return callable(value) and is_library_module(type(value).__module__) and not _has_state(value)


def _has_state(function: Any) -> bool:
    """Return whether a library's callable is an instance that was configured, like a model."""
    if isinstance(function, types.MethodType | types.BuiltinMethodType):
        is_function = function.__self__ is None or isinstance(function.__self__, types.ModuleType)
        return not is_function and find_method_module(function) is None
    return not hasattr(function, "__name__")


def _find_lazy_imports(source: str, namespace: dict[str, Any]) -> dict[str, list[LazyImport]]:
    """Return the targets of the `lazy from` statements in `source` and in IPython's history.

    Resolution replaces the proxy, after which only the statement shows what it had named.
    """
    history = namespace.get("_ih")
    targets: dict[str, list[LazyImport]] = {}
    for text in [source, *history] if type(history) is list else [source]:
        if isinstance(text, str):
            for name, target in _parse_lazy_imports(text, namespace.get("__package__") or ""):
                targets.setdefault(name, []).insert(0, target)
    return targets


@functools.lru_cache(maxsize=4096)
def _parse_lazy_imports(source: str, package: str) -> list[tuple[str, LazyImport]]:
    if "lazy" not in source:
        return []
    bindings = []
    for node in ast.walk(parse_source(source)):
        if isinstance(node, ast.ImportFrom) and getattr(node, "is_lazy", False):
            module_name = resolve_import_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                bindings.append((alias.asname or alias.name, LazyImport(module_name, alias.name)))
        elif isinstance(node, ast.Import) and getattr(node, "is_lazy", False):
            for alias in node.names:
                module_name, _, attribute = alias.name.rpartition(".")
                if alias.asname and module_name:
                    bindings.append((alias.asname, LazyImport(module_name, attribute)))
    return bindings
