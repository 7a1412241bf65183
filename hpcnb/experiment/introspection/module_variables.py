"""A user module's state, as variables that can be compared and assigned one by one."""

import functools
import types
from collections.abc import Iterator
from typing import Any

import msgspec

from hpcnb.experiment.introspection import references
from hpcnb.experiment.introspection.components import remove_metadata
from hpcnb.experiment.introspection.definition_components import get_class_attributes
from hpcnb.experiment.introspection.user_modules import get_module_variables, is_library_module
from hpcnb.experiment.notebook_state import VariablePath

_MAX_INSTANCE_DEPTH = 4  # a more deeply nested instance is one variable
_DESCRIPTOR_FUNCTIONS: dict[type, str] = {
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    functools.cached_property: "func",
}


class Variable(msgspec.Struct, frozen=True):
    path: VariablePath
    names: tuple[str, ...]  # by which code refers to it
    value: Any
    identity: str = ""  # of a definition or an instance whose members are variables themselves

    def create_member(self, attribute: str, value: Any, *names: str) -> Variable:
        return Variable((*self.path, attribute), names or (attribute,), value)


def list_global_variables(module_name: str, module: types.ModuleType) -> list[Variable]:
    return [
        Variable((module_name, name), (name,), value)
        for name, value in list(get_module_variables(module).items())
        if not (name.startswith("__") and name.endswith("__"))
    ]


def _list_function_members(variable: Variable) -> list[Variable]:
    function = variable.value
    code = function.__code__
    mutable_names = [
        name
        for name, default in references.get_default_values(function).items()
        if not references.is_constant(default)
    ]
    members = [
        variable.create_member("__code__", code, *variable.names),
        variable.create_member("__defaults__", function.__defaults__, *mutable_names),
        variable.create_member("__kwdefaults__", function.__kwdefaults__, *mutable_names),
    ]
    for name, value in references.get_closure_variables(function).items():
        if not name.startswith("__"):  # those are the compiler's
            steps = "__closure__", code.co_freevars.index(name), "cell_contents"
            members.append(Variable((*variable.path, *steps), (name,), value))
    return members + _list_attributes(variable, remove_metadata(vars(function)))


def _list_attributes(variable: Variable, attributes: dict[str, Any]) -> list[Variable]:
    return [variable.create_member(name, value) for name, value in attributes.items()]


def _split_variable(variable: Variable) -> tuple[str, list[Variable]]:
    """Return the identity and members of a value that the module defines, or else "" and none."""
    value, value_type = variable.value, type(variable.value)
    if attribute := _DESCRIPTOR_FUNCTIONS.get(value_type):
        member = variable.create_member(attribute, getattr(value, attribute), *variable.names)
        identity, _ = _split_variable(member)
        return (f"{value_type.__name__} {identity}", [member]) if identity else ("", [])
    if references.is_main_function(value) or issubclass(value_type, types.ModuleType):
        return "", []
    if issubclass(value_type, type):
        if value.__module__ != variable.path[0]:
            return "", []
        attributes = get_class_attributes(value)
        if "__dataclass_fields__" in vars(value) and "__init__" in vars(value):
            attributes["__init__"] = value.__init__  # it has the fields' defaults
        return f"class {value.__qualname__}", _list_attributes(variable, attributes)
    if value_type is types.FunctionType:
        is_own = value.__module__ == variable.path[0] or "<locals>" in value.__qualname__
        if is_own and not is_library_module(str(value.__globals__.get("__name__"))):
            return f"function {value.__qualname__}", _list_function_members(variable)
    if not value_type.__dictoffset__:
        return "", []
    attributes = object.__getattribute__(value, "__dict__")
    if "__wrapped__" in attributes and getattr(value, "__module__", "") == variable.path[0]:
        member = variable.create_member("__wrapped__", attributes["__wrapped__"], *variable.names)
        identity, _ = _split_variable(member)  # a library's decorator keeps only caches itself
        return (f"decorated {identity}", [member]) if identity else ("", [])
    if len(variable.path) <= _MAX_INSTANCE_DEPTH and all(map(_is_plain_class, value_type.__mro__)):
        identity = f"instance {value_type.__module__}.{value_type.__qualname__}"
        return identity, _list_attributes(variable, attributes)
    return "", []


def _is_plain_class(cls: type) -> bool:
    """Return whether `cls` keeps no state of an instance outside that instance's `__dict__`."""
    if cls is object or cls.__module__ in ("abc", "typing"):
        return True
    is_user_class = cls.__module__ != "__main__" and not is_library_module(cls.__module__)
    return is_user_class and not vars(cls).get("__slots__")


def expand_variable(variable: Variable, ancestor_ids: tuple[int, ...] = ()) -> Iterator[Variable]:
    """Yield `variable`, and then its members recursively."""
    if id(variable.value) not in ancestor_ids:
        identity, members = _split_variable(variable)
        yield msgspec.structs.replace(variable, identity=identity)
        for member in members:
            yield from expand_variable(member, (*ancestor_ids, id(variable.value)))
