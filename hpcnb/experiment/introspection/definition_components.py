"""The components of the functions and classes that are pickled by value."""

import abc
import annotationlib
import dataclasses
import enum
import inspect
import types
from typing import Any

from hpcnb.experiment.introspection import references
from hpcnb.experiment.introspection.bytecode import resolve_import_name
from hpcnb.experiment.introspection.code_summary import summarize_code
from hpcnb.experiment.introspection.components import (
    Components,
    decompose_attributes,
    decompose_variables,
    remove_metadata,
)
from hpcnb.experiment.introspection.user_modules import is_installed_path, is_standard_library_path

_GENERATING_MODULES = ("collections", "dataclasses", "enum", "typing")
# Free variables of the compiler, and the caches of `singledispatch` and `recursive_repr`.
_INTERNAL_VARIABLES = (
    "__classdict__", "__conditional_annotations__", "dispatch_cache", "cache_token", "repr_running",
)  # fmt: skip
_DERIVED_CLASS_ATTRIBUTES = (
    "_abc_impl", "__abstractmethods__", "__protocol_attrs__", "__non_callable_proto_members__",
    "__parameters__", "__dataclass_fields__", "__dataclass_params__",
)  # fmt: skip
_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")
_ENUM_MEMBER_RECORDS = ("_name_", "_value_", "__objclass__", "_sort_order_", "_inverted_")


def _is_standard_function(function: types.FunctionType) -> bool:
    is_main = references.is_main_function(function)
    return not is_main and is_standard_library_path(function.__code__.co_filename)


def decompose_function(function: types.FunctionType) -> Components:
    code, namespace = function.__code__, function.__globals__
    if references.is_dispatch_function(function):
        attributes = decompose_attributes(vars(function), references.DISPATCH_ATTRIBUTES)
        registry = tuple(vars(function)["registry"].items())
        return Components(("singledispatch",), [registry, attributes], has_identity=True)
    values = [
        function.__defaults__,
        decompose_variables(function.__kwdefaults__ or {}),
        decompose_attributes(vars(function), ["_clear_cache"]),
        _decompose_annotations(function),
    ]
    if _is_standard_function(function):
        # The code and the globals of such a wrapper differ between Python versions.
        label = "standard function", namespace.get("__name__"), code.co_qualname
        values.append(_decompose_bindings(function, {}))
        return Components(label, values, has_identity=True)
    summary = summarize_code(code)
    is_installed = is_installed_path(code.co_filename) and namespace.get("__name__") != "__main__"
    used_globals = references.get_used_globals(function)
    if is_installed:  # the mutable globals of a library are caches and registries of the process
        used_globals = {
            name: value for name, value in used_globals.items() if references.is_constant(value)
        }
    package = namespace.get("__package__") or ""
    return Components(
        ("function", function.__name__, summary.digest),
        [*values, _decompose_bindings(function, used_globals)],
        has_identity=True,
        strings=() if is_installed else summary.strings,
        imports=[resolve_import_name(name, package) for name in summary.names.imports],
        attribute_names=summary.names.attribute_names,
        assigned_names=summary.assigned_names,
    )


def _decompose_bindings(function: types.FunctionType, used_globals: dict[str, Any]) -> Components:
    """Return the components of `used_globals` and of the function's free variables."""
    closure_variables = references.get_closure_variables(function)
    attribute_paths = summarize_code(function.__code__).names.attribute_paths
    scopes = []
    for variables in (used_globals, closure_variables):
        bindings = {}
        for name, value in sorted(variables.items()):
            if variables is closure_variables and _is_internal_variable(function, name):
                continue
            if module_name := references.get_imported_name(value):
                paths = [path[1:] for path in attribute_paths if path[0] == name]
                imports = [".".join([module_name, *path]) for path in paths]
                # A path that ends at a package passes that package to other code.
                label = "import", module_name
                value = Components(label, imports=[module_name, *imports], packages=imports)
            bindings[name] = value
        scopes.append(decompose_variables(bindings))
    return Components(("bindings",), scopes)


def _is_internal_variable(function: types.FunctionType, name: str) -> bool:
    return name in _INTERNAL_VARIABLES and (name[:2] == "__" or _is_standard_function(function))


def _decompose_annotations(owner: Any) -> Components:
    """Return the text of the annotations and the variables in them, without evaluating them."""
    annotate: Any = getattr(owner, "__annotate__", None)
    is_compiled = type(annotate) is types.FunctionType and not _is_standard_function(annotate)
    values: list[Any]
    try:
        if annotate is None:
            values = list(annotationlib.get_annotations(owner).items())
        else:
            # annotationlib also calls the function normally, which would resolve lazy imports.
            function = _copy_without_globals(annotate) if is_compiled else annotate
            texts = annotationlib.call_annotate_function(
                function, annotationlib.Format.STRING, owner=owner
            )
            values = list(texts.items())
    except Exception as error:  # an annotation is an arbitrary expression
        values = [type(error).__name__]
    if values and is_compiled:
        values.append(_decompose_bindings(annotate, references.get_used_globals(annotate)))
    return Components(("annotations",), values, has_paths=False)


def _copy_without_globals(function: types.FunctionType) -> types.FunctionType:
    return types.FunctionType(
        function.__code__, {}, None, function.__defaults__, function.__closure__
    )


def get_class_attributes(cls: type) -> dict[str, Any]:
    """Return the attributes that the user defined."""
    attributes = {
        name: value
        for name, value in sorted(vars(cls).items(), key=lambda item: str(item[0]))
        if not _is_generated_attribute(cls, str(name), value)
    }
    return remove_metadata(attributes, _DERIVED_CLASS_ATTRIBUTES)


def decompose_class(cls: type) -> Components:
    values = [
        type(cls),
        cls.__bases__,
        decompose_variables(get_class_attributes(cls)),
        _decompose_annotations(cls),
    ]
    if "__dataclass_params__" in vars(cls):
        values.append(_decompose_dataclass(cls))
    if isinstance(cls, enum.EnumType):
        values.append(decompose_variables(cls.__members__))
    if isinstance(cls, abc.ABCMeta):
        registry = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
        if subclasses := [reference() for reference in registry]:
            values.append(Components(("virtual subclasses",), subclasses, is_unordered=True))
    return Components(("class", cls.__name__), values, has_identity=True)


def _is_generated_attribute(cls: type, name: str, value: Any) -> bool:
    """Return whether Python derived the attribute from other components of `cls`."""
    if isinstance(cls, enum.EnumType):
        is_record = name[:1] == name[-1:] == "_" and name[:2] != "__" and name != "_boundary_"
        is_hook = isinstance(value, types.FunctionType | classmethod | staticmethod)
        if name in cls.__members__ or (is_record and not is_hook):
            return True
    if type(value) is types.MemberDescriptorType or type(value) is types.GetSetDescriptorType:
        return value.__objclass__ is cls and value.__name__ == name
    if type(value).__name__ == "_tuplegetter":
        return True
    if name == "__closed__":
        return value is None
    if name == "__extra_items__":
        return "NoExtraItems" in repr(value)
    if name == "__init__" and any(vars(base).get(name) is value for base in cls.__mro__[1:]):
        return True  # a subclass of a protocol copies it when it is first instantiated
    return name[:1] == "_" and _is_generated_method(value)


def _is_generated_method(value: Any) -> bool:
    if not issubclass(type(value), types.FunctionType | classmethod | staticmethod):
        return False
    function = inspect.unwrap(value)
    if type(function) is not types.FunctionType:
        return False
    module_name = str(function.__globals__.get("__name__"))
    return (
        function.__code__.co_qualname.startswith("__create_fn__.")
        or (module_name.startswith("namedtuple_") and function.__code__.co_filename == "<string>")
        or (module_name in _GENERATING_MODULES and _is_standard_function(function))
    )


def _decompose_dataclass(cls: Any) -> Components:
    values: list[Any] = [getattr(cls.__dataclass_params__, name) for name in _DATACLASS_OPTIONS]
    for field in cls.__dataclass_fields__.values():
        options = {name: getattr(field, name) for name in _FIELD_OPTIONS}
        options = {name: item for name, item in options.items() if item is not dataclasses.MISSING}
        label = "field", field.name, field._field_type.name
        values.append(Components(label, [decompose_variables(options), *field.metadata.items()]))
    return Components(("dataclass",), values)


def decompose_enum_member(member: enum.Enum) -> Components:
    enum_class = type(member)
    if references.is_sent_by_reference(enum_class):
        name_or_value = member._value_ if isinstance(member, enum.Flag) else member._name_
        return Components(("member",), [enum_class, name_or_value], strings=_list_text(member))
    values = [enum_class, member._value_, decompose_attributes(vars(member), _ENUM_MEMBER_RECORDS)]
    if hasattr(member, "__getnewargs__"):
        values.append(member.__getnewargs__())  # `__new__` can make it differ from the value
    return Components(("member", member._name_), values)


def _list_text(member: enum.Enum) -> list[str]:
    return [member._value_] if type(member._value_) is str else []
