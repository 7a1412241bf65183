"""Static analysis of code objects: the names that they use, and a digest without positions."""

import bisect
import dis
import hashlib
import inspect
import marshal
import types
from collections.abc import Iterator
from typing import Any

import msgspec

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_VARIABLE_LOADS = (*_GLOBAL_LOADS, "LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF")
_PADDING_OPERATIONS = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN")
_IMPORT_FUNCTIONS = ("import_module", "__import__")
_IGNORED_FLAGS = inspect.CO_NESTED | inspect.CO_HAS_DOCSTRING | inspect.CO_METHOD


class CodeNames(msgspec.Struct, frozen=True):
    """The names that a code object and its nested code use."""

    global_names: frozenset[str]  # those that are read
    attribute_names: frozenset[str]
    attribute_paths: frozenset[tuple[str, ...]]  # a global or free variable, then its attributes
    imports: frozenset[str]  # dotted names, with leading dots if relative; may end in an attribute


def encode_plain_data(value: Any) -> bytes:
    """Return a type-exact encoding of built-in scalars, and of lists and tuples of them."""
    return marshal.dumps(value, 2)  # later versions encode reference counts and interning


def iter_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code` and all the code that is nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from iter_code_objects(constant)


def _list_instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [item for item in dis.get_instructions(code) if item.opname not in _PADDING_OPERATIONS]


def find_code_names(root_code: types.CodeType) -> CodeNames:
    global_names: set[str] = set()
    attribute_names: set[str] = set()
    attribute_paths: set[tuple[str, ...]] = set()
    imports: set[str] = set()
    for code in iter_code_objects(root_code):
        instructions = _list_instructions(code)
        class_variables = {"__name__"}  # every class body reads it, to set `__module__`
        for index, instruction in enumerate(instructions):
            operation, name = instruction.opname, instruction.argval
            if operation == "STORE_NAME":
                class_variables.add(name)
            elif operation == "IMPORT_NAME":
                imports.update(_read_import_statement(instructions[index - 2 : index + 1]))
            elif operation == "LOAD_ATTR":
                attribute_names.add(name)
            elif operation in _VARIABLE_LOADS:
                if operation != "LOAD_NAME" or name not in class_variables:
                    attribute_paths.add(_read_attribute_path(instructions, index))
                    if operation in _GLOBAL_LOADS:
                        global_names.add(name)
            if operation.startswith(("LOAD_", "STORE_FAST_LOAD")) and operation != "LOAD_CONST":
                if (name[-1] if isinstance(name, tuple) else name) in _IMPORT_FUNCTIONS:
                    imports.update(_read_import_call(instructions[index + 1 : index + 3]))
    return CodeNames(
        frozenset(global_names),
        frozenset(attribute_names),
        frozenset(attribute_paths),
        frozenset(imports),
    )


def _read_attribute_path(instructions: list[dis.Instruction], index: int) -> tuple[str, ...]:
    end = index + 1
    while end < len(instructions) and instructions[end].opname == "LOAD_ATTR":
        end += 1
    return tuple(instruction.argval for instruction in instructions[index:end])


def _read_import_statement(instructions: list[dis.Instruction]) -> list[str]:
    level, attributes, name = (instruction.argval for instruction in instructions)
    module_name = "." * level + name
    if not isinstance(attributes, tuple):
        return [module_name]
    separator = "." if name else ""
    return [module_name + separator + attribute for attribute in attributes]


def _read_import_call(arguments: list[dis.Instruction]) -> list[str]:
    """Return the module that `import_module` receives, if it is a literal."""
    literals = [
        item.argval if item.opname == "LOAD_CONST" and isinstance(item.argval, str) else ""
        for item in arguments
    ]
    if len(literals) < 2 or not literals[0]:
        return []
    name, package = literals
    return [resolve_import_name(name, package) if package else name]


def resolve_import_name(name: str, package: str) -> str:
    """Return the absolute form of an import in `package`, or "" if it has too many dots."""
    relative_name = name.lstrip(".")
    level = len(name) - len(relative_name)
    if level == 0:
        return name
    parts = package.split(".") if package else []
    if level > len(parts):
        return ""
    return ".".join([*parts[: len(parts) - level + 1], relative_name]).rstrip(".")


def _list_effective_instructions(code: types.CodeType) -> list[dis.Instruction]:
    """Return the instructions, except those that store a class's docstring and line number."""
    instructions: list[dis.Instruction] = []
    for item in _list_instructions(code):
        is_metadata = item.opname == "STORE_NAME" and item.argval in ("__doc__", "__firstlineno__")
        if is_metadata and instructions[-1].opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            instructions.pop()
        else:
            instructions.append(item)
    return instructions


def find_string_constants(root_code: types.CodeType) -> set[str]:
    """Return the strings that the code loads, which excludes docstrings."""
    constants = [
        instruction.argval
        for code in iter_code_objects(root_code)
        for instruction in _list_effective_instructions(code)
        if instruction.opname == "LOAD_CONST"
    ]
    strings = set()
    while constants:
        constant = constants.pop()
        if isinstance(constant, str):
            strings.add(constant)
        elif isinstance(constant, tuple | frozenset):
            constants.extend(constant)
    return strings


def compute_bytecode_digest(code: types.CodeType) -> bytes:
    """Return a digest without positions and docstrings. It is specific to a Python version."""
    instructions = _list_effective_instructions(code)
    offsets = [instruction.offset for instruction in instructions]
    operations: list[tuple[str, Any]] = []
    for instruction in instructions:
        if instruction.opname == "LOAD_CONST":
            argument = _normalize_constant(instruction.argval)
        elif instruction.opcode in dis.hasjump:
            argument = bisect.bisect_left(offsets, instruction.argval)
        else:
            argument = instruction.argrepr or instruction.arg
        operations.append((instruction.opname, argument))
    handlers = [
        (
            [bisect.bisect_left(offsets, offset) for offset in (item.start, item.end, item.target)],
            item.depth,
            item.lasti,
        )
        for item in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames
    flags = code.co_flags & ~_IGNORED_FLAGS
    return hashlib.sha256(
        encode_plain_data((code.co_name, signature, flags, operations, handlers))
    ).digest()


def _normalize_constant(constant: Any) -> Any:
    if isinstance(constant, types.CodeType):
        return ["code", compute_bytecode_digest(constant)]
    if isinstance(constant, frozenset):
        return ["set", sorted(encode_plain_data(_normalize_constant(item)) for item in constant)]
    if isinstance(constant, slice):
        return ["slice", _normalize_constant((constant.start, constant.stop, constant.step))]
    if isinstance(constant, tuple):
        return tuple(map(_normalize_constant, constant))
    try:
        return ["scalar", encode_plain_data(constant)]
    except ValueError:  # only code that a library generates has constants of other types
        return ["object", repr(constant)]
