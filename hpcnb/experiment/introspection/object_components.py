"""The components of any object. A type without a rule is decomposed as pickle would reduce it."""

import annotationlib
import contextlib
import enum
import functools
import hashlib
import os
import pathlib
import sys
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from hpcnb.experiment.introspection import array_components, definition_components, references
from hpcnb.experiment.introspection.bytecode import encode_plain_data
from hpcnb.experiment.introspection.code_summary import summarize_code
from hpcnb.experiment.introspection.components import Components, decompose_attributes
from hpcnb.experiment.introspection.user_modules import get_module_variables

_PICKLE_PROTOCOL = 4  # the last one whose reductions contain no buffers
_MODULE_METADATA = ("__builtins__", "__file__", "__cached__", "__loader__", "__spec__", "__path__")
_LIBRARY_CACHES = {"pandas": ["_cache"], "functools": ["_method_cache"]}


def decompose_object(value: Any) -> Components:
    """Return the components of `value`. An object that cannot be pickled raises nothing."""
    value_type = type(value)
    if value is os.environ:
        return _decompose_reference("os", "environ")
    try:
        if value_type in _EXACT_TYPE_RULES:
            return _EXACT_TYPE_RULES[value_type](value)
        return _decompose_by_base_class(value) or _decompose_reduction(value)
    except Exception:  # a user's methods can raise any exception
        pass
    with contextlib.suppress(Exception):
        return Components(("pickle", hashlib.sha256(cloudpickle.dumps(value)).digest()))
    attributes = {}
    with contextlib.suppress(Exception):
        attributes = dict(vars(value))
    return Components(("unpicklable",), [value_type, decompose_attributes(attributes)])


def _decompose_reference(module_name: str, qualified_name: str) -> Components:
    label = "import", references.get_stable_name(module_name, qualified_name)
    return Components(label, imports=[module_name])


def _decompose_import(dotted_name: str) -> Components:
    return Components(("import", dotted_name), imports=[dotted_name], packages=[dotted_name])


def _decompose_module(module: types.ModuleType) -> Components:
    if name := references.get_imported_name(module):
        return _decompose_import(name)
    variables = dict(sorted(get_module_variables(module).items()))
    values = [decompose_attributes(variables, _MODULE_METADATA)]
    return Components(("module",), values, has_identity=True)


def _decompose_definition(definition: Any) -> Components:
    if references.is_sent_by_reference(definition):
        return _decompose_reference(definition.__module__, definition.__qualname__)
    if type(definition) is types.FunctionType:
        return definition_components.decompose_function(definition)
    if not isinstance(definition, type):  # an `lru_cache` wrapper
        parameters = definition.cache_parameters()
        attributes = decompose_attributes(vars(definition), ["cache_parameters", "__name__"])
        values = [parameters["maxsize"], parameters["typed"], attributes]
        return Components(("lru_cache",), values, has_identity=True)
    return definition_components.decompose_class(definition)


def _decompose_method(method: Any) -> Components:
    if module_name := references.find_method_module(method):
        return _decompose_reference(module_name, method.__name__)
    if type(method) is types.MethodType:
        return Components(("method",), [method.__func__, method.__self__])
    return _decompose_reduction(method)


def _decompose_code(code: types.CodeType) -> Components:
    summary = summarize_code(code)
    label = "code", summary.digest
    return Components(label, strings=summary.strings, imports=summary.names.imports)


def _decompose_long_scalar(value: str | bytes) -> Components:
    return Components(("scalar", hashlib.sha256(encode_plain_data(value)).digest()))


def _decompose_instance(value: Any, *attribute_names: str) -> Components:
    """Return the components of an object whose state is `attribute_names` and its `__dict__`."""
    values = [getattr(value, name, None) for name in attribute_names]
    attributes = decompose_attributes(getattr(value, "__dict__", {}), ["__name__"])
    return Components(("instance",), [type(value), *values, attributes])


_EXACT_TYPE_RULES: dict[type, Callable[[Any], Components]] = {
    Components: lambda value: value,
    str: _decompose_long_scalar,
    bytes: _decompose_long_scalar,
    tuple: lambda value: Components(("tuple",), value),
    list: lambda value: Components(("list",), value, has_identity=True),
    dict: lambda value: Components(("dict",), [*value, *value.values()], has_identity=True),
    set: lambda value: Components(("set",), value, has_identity=True, is_unordered=True),
    frozenset: lambda value: Components(("frozenset",), value, is_unordered=True),
    bytearray: lambda value: Components(("bytearray",), [bytes(value)], has_identity=True),
    types.FunctionType: _decompose_definition,
    references.CACHED_FUNCTION_TYPE: _decompose_definition,
    types.MethodType: _decompose_method,
    types.BuiltinMethodType: _decompose_method,
    types.CodeType: _decompose_code,
    types.LazyImportType: lambda value: _decompose_import(
        references.read_lazy_import(value).dotted_name
    ),
    functools.partial: lambda value: _decompose_instance(value, "func", "args", "keywords"),
    # cloudpickle's reduction of a type variable contains a random identifier.
    typing.TypeVar: lambda value: Components(
        ("TypeVar", value.__name__), [value.__bound__, value.__constraints__]
    ),
    typing.TypeAliasType: lambda value: Components(("alias", value.__name__), [value.__value__]),
    annotationlib.ForwardRef: lambda value: Components(("ForwardRef", value.__forward_arg__)),
}


def _decompose_by_base_class(value: Any) -> Components | None:
    value_type = type(value)
    if issubclass(value_type, type):
        return _decompose_definition(value)
    if issubclass(value_type, types.ModuleType):
        return _decompose_module(value)
    if issubclass(value_type, enum.Enum):
        return definition_components.decompose_enum_member(value)
    if issubclass(value_type, property):
        return _decompose_instance(value, "fget", "fset", "fdel")
    if issubclass(value_type, staticmethod | classmethod):
        return _decompose_instance(value, "__func__")
    if issubclass(value_type, pathlib.PurePath) and value_type.__module__.startswith("pathlib"):
        return Components(("path",), [value_type, str(value)])
    if issubclass(value_type, set | frozenset | weakref.WeakSet):
        # The reduction lists the elements in iteration order.
        state = None if issubclass(value_type, weakref.WeakSet) else value.__getstate__()
        return Components(("set subclass",), [value_type, frozenset(value), state], True)
    if "numpy" in sys.modules and issubclass(value_type, sys.modules["numpy"].ndarray):
        return array_components.decompose_array(value)
    if "pandas" in sys.modules:
        return array_components.decompose_pandas_object(value)
    return None


def _decompose_reduction(value: Any) -> Components:
    value_type = type(value)
    reducer = cloudpickle.Pickler.dispatch_table.get(value_type)
    reduction = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
    if isinstance(reduction, str):
        return _decompose_named_object(value, reduction)
    constructor, arguments, state, elements, items, state_setter = (*reduction, *[None] * 4)[:6]
    if type(state) is dict and all(type(name) is str for name in state):
        package = str(value_type.__module__).partition(".")[0]
        state = decompose_attributes(state, _LIBRARY_CACHES.get(package, ()))
    values = [
        constructor,
        arguments,
        state,
        tuple(elements or ()),
        tuple(items or ()),
        state_setter,
    ]
    hash_method: Any = value_type.__hash__
    is_path = issubclass(value_type, os.PathLike)
    return Components(
        ("reduction",),
        values,
        has_identity=hash_method in (None, object.__hash__),
        strings=[os.fsdecode(value)] if is_path else (),
    )


def _decompose_named_object(value: Any, name: str) -> Components:
    """Return the components of an object whose reduction is the name of a global variable."""
    module_name = getattr(value, "__module__", None) or type(value).__module__
    if references.is_exported_as(value, module_name, name):
        return _decompose_reference(module_name, name)
    return Components(("named", name), [_decompose_instance(value)])
