"""cloudpickle, extended to lazy imports, annotations and the decorators of `functools`."""

import annotationlib
import enum
import functools
import io
import os
import random
import sys
import types
import typing
from typing import Any

import cloudpickle

from hpcnb.experiment.introspection import references
from hpcnb.experiment.introspection.code_summary import summarize_code
from hpcnb.experiment.pickling import (
    create_cached_function,
    create_sentinel,
    create_type_alias,
    restore_dispatch_function,
    restore_enum,
    set_alias_value,
)
from hpcnb.experiment.random_generators import find_global_generator

_FUNCTION_ATTRIBUTES = (
    "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__",
    "__dict__",
)  # fmt: skip


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        value_type = type(value)
        if value is os.environ:  # a copy would store the user's secrets, and hide the run's own
            return getattr, (os, "environ")
        if location := find_global_generator(value):  # a copy would not be seeded
            return getattr, (sys.modules[location[0]], location[1])
        if value_type is random.SystemRandom:
            return value_type, ()
        if value_type is types.LazyImportType:
            return references.read_lazy_import(value).__reduce__()
        if value_type is annotationlib.ForwardRef:  # it can hold the entire namespace
            module = value.__forward_module__
            return functools.partial(annotationlib.ForwardRef, module=module), (
                value.__forward_arg__,
            )
        if value_type is typing.ParamSpec or value_type is typing.TypeVarTuple:
            return value_type, (value.__name__,)
        if value_type is types.MethodType or value_type is types.BuiltinMethodType:
            if module_name := references.find_method_module(value):
                return getattr, (sys.modules[module_name], value.__name__)
        elif value_type in references.NAMED_OBJECT_TYPES:
            if value.__module__ == "__main__":
                return _reduce_named_object(value)
        elif references.is_definition(value) and not references.is_sent_by_reference(value):
            if value_type is references.CACHED_FUNCTION_TYPE:
                return _reduce_cached_function(value)
            if value_type is types.FunctionType:
                return self._reduce_function(value)
            return _complete_class_reduction(value, super().reducer_override(value))
        return super().reducer_override(value)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if references.is_dispatch_function(function):
            return _reduce_dispatch_function(function)
        # cloudpickle evaluates the annotations, which fails if a name in them is undefined.
        copy = types.FunctionType(
            function.__code__, function.__globals__, closure=function.__closure__
        )
        for name in _FUNCTION_ATTRIBUTES:
            setattr(copy, name, getattr(function, name))
        copy.__annotations__ = read_annotations(function)
        reduction = self._dynamic_function_reduce(copy)
        _, slot_state = reduction[2]
        _add_imports_and_globals(function, slot_state)
        return reduction


def read_annotations(definition: Any) -> dict[str, Any]:
    """Return the values of the annotations, or their texts if one cannot be evaluated."""
    try:
        return annotationlib.get_annotations(definition)
    except Exception:  # an annotation is an arbitrary expression
        return annotationlib.get_annotations(definition, format=annotationlib.Format.STRING)


def _complete_class_reduction(cls: type, reduction: Any) -> Any:
    """Add what cloudpickle omits: the annotations, the qualified name and the slots."""
    if reduction is NotImplemented or len(reduction) < 3:  # a type of the interpreter
        return reduction
    attributes, _ = reduction[2]
    attributes.pop("__annotate__", None)  # its closure can contain the namespace of the class
    if annotations := read_annotations(cls):
        attributes["__annotations__"] = annotations
    if isinstance(cls, enum.EnumType):
        return _complete_enum_reduction(cls, reduction)
    namespace = reduction[1][3]
    namespace["__qualname__"] = cls.__qualname__
    if "__slots__" in vars(cls) and not issubclass(cls, tuple):  # `NamedTuple` sets its own
        namespace["__slots__"] = vars(cls)["__slots__"]
    return reduction


def _complete_enum_reduction(cls: Any, reduction: Any) -> Any:
    """Add the aliases, and the attributes that `__new__` or `__init__` gave the members."""
    create_skeleton, arguments, class_state, _, _, set_class_state = reduction
    values, member_states = {}, {}
    for name, member in cls.__members__.items():
        values[name], member_states[name] = member._value_, dict(vars(member))
        class_state[0].pop(name, None)
    arguments = *arguments[:3], values, *arguments[4:]
    state = set_class_state, class_state, member_states
    return create_skeleton, arguments, state, None, None, restore_enum


def _reduce_named_object(value: Any) -> tuple[Any, ...]:
    if type(value) is sentinel:
        return create_sentinel, (value.__name__,)
    if type(value) is typing.NewType:
        return typing.NewType, (value.__name__, value.__supertype__), vars(value)
    # The value is an item of a list, because it can refer to the alias itself.
    contents: list[Any] = []
    state = contents, value.__value__
    return (
        create_type_alias,
        (value.__name__, value.__type_params__, contents),
        state,
        None,
        None,
        set_alias_value,
    )


def _reduce_cached_function(function: Any) -> tuple[Any, ...]:
    attributes = {name: item for name, item in vars(function).items() if name != "cache_parameters"}
    attributes.pop("__annotate__", None)  # its closure can contain the namespace of a class
    return create_cached_function, (function.__wrapped__, function.cache_parameters()), attributes


def _reduce_dispatch_function(function: Any) -> tuple[Any, ...]:
    attributes = {
        name: item
        for name, item in vars(function).items()
        if name not in references.DISPATCH_ATTRIBUTES
    }
    state = dict(function.registry), attributes
    arguments = (function.__wrapped__,)
    return functools.singledispatch, arguments, state, None, None, restore_dispatch_function


def _add_imports_and_globals(function: types.FunctionType, slot_state: dict[str, Any]) -> None:
    """Add what cloudpickle omits: the globals of class bodies, and lazily imported submodules."""
    used_globals = references.get_used_globals(function)
    slot_state["__globals__"] |= used_globals
    for variable, *attributes in sorted(summarize_code(function.__code__).names.attribute_paths):
        if name := references.get_imported_name(used_globals.get(variable)):
            for attribute in attributes:
                name = f"{name}.{attribute}"
                if name in sys.modules or name in sys.lazy_modules:
                    slot_state["_cloudpickle_submodules"].append(references.LazyImport(name))


def pickle_by_value(value: Any) -> bytes:
    file = io.BytesIO()
    ValuePickler(file).dump(value)
    return file.getvalue()


def is_picklable(value: Any) -> bool:
    try:
        pickle_by_value(value)
    except Exception:  # a user's __reduce__ can raise any exception
        return False
    return True
