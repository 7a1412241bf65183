"""The changes that the notebook has made to the user modules that a function uses."""

import functools
import re
import sys
import types
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from typing import Any

import msgspec

from hpcnb.experiment.introspection import references
from hpcnb.experiment.introspection.assignments import find_top_level_assignments
from hpcnb.experiment.introspection.captured_generators import (
    describe_generator,
    get_private_generator,
)
from hpcnb.experiment.introspection.code_summary import iter_candidate_sources, summarize_code
from hpcnb.experiment.introspection.graph_digest import Node
from hpcnb.experiment.introspection.module_baseline import (
    Baseline,
    read_baseline,
    summarize_variable,
)
from hpcnb.experiment.introspection.module_variables import (
    Variable,
    expand_variable,
    list_global_variables,
)
from hpcnb.experiment.introspection.object_graph import ObjectGraph
from hpcnb.experiment.introspection.user_modules import get_module_variables
from hpcnb.experiment.introspection.value_pickler import is_picklable
from hpcnb.experiment.notebook_state import VariablePath

_DYNAMIC_ACCESS_NAMES = frozenset({"getattr", "globals", "vars", "eval", "__dict__"})


class ModulePatches(msgspec.Struct):
    module_names: tuple[str, ...] = ()
    values: dict[VariablePath, Any] = {}  # what a job assigns after importing those modules
    hashed_values: dict[VariablePath, Any] = {}  # those that a call does not modify itself
    rejection: str = ""  # why the function cannot be submitted, as a predicate


def format_path(path: VariablePath) -> str:
    return ".".join(map(str, path))


def _get_loader(module_name: str) -> object:
    module = sys.modules.get(module_name)
    return get_module_variables(module).get("__loader__") if module else None


class _Usage:
    """The variables that a call may read, and the names that it may modify, matched by name."""

    def __init__(self, graph: ObjectGraph, root: Node, module_names: tuple[str, ...]) -> None:
        self._graph, self.read_names = graph, set[str]()
        self.variables: list[Variable] = []
        self.assigned_names: set[str] = set()
        self._add_node(root)
        unread = [
            item for name in module_names for item in list_global_variables(name, sys.modules[name])
        ]
        while read := [item for item in unread if item.names[0] in self.read_names]:
            unread = [item for item in unread if item.names[0] not in self.read_names]
            for variable in read:
                self._add_variable(variable)
        # A method that no code names, such as a setter, is not called.
        for variable in self.variables:
            name = variable.names[0]
            if type(variable.value) is functools.cached_property:
                self.assigned_names.add(name)
            elif type(variable.value) is types.CodeType:
                if name in self.read_names or name.startswith("__"):
                    self.assigned_names |= summarize_code(variable.value).assigned_names
        if self.read_names & _DYNAMIC_ACCESS_NAMES:
            self._add_unnamed_variables(unread)

    def _add_node(self, root: Node) -> None:
        for components in self._graph.iter_components(root):
            self.read_names.update(components.attribute_names, components.strings)
            self.assigned_names.update(components.assigned_names)
            label_names = components.label[1:] if components.label[0] == "import" else ()
            for dotted_name in (*label_names, *components.imports):
                self.read_names.update(dotted_name.split("."))

    def _add_variable(self, global_variable: Variable) -> None:
        for variable in expand_variable(global_variable):
            self.variables.append(variable)
            value = variable.value
            if type(value) is types.CodeType:
                summary = summarize_code(value)
                names = summary.names
                self.read_names.update(names.global_names, names.attribute_names, summary.strings)
                self.read_names.update(name.rpartition(".")[2] for name in names.imports)
                self.read_names.update(value.co_freevars)
            elif not variable.identity:
                self._add_node(self._graph.add_value(value))
            else:
                classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
                self.read_names.update(cls.__name__ for cls in classes)

    def _add_unnamed_variables(self, global_variables: list[Variable]) -> None:
        """Add what a computed name may select, except the state that other functions keep."""
        variables = [item for variable in global_variables for item in expand_variable(variable)]
        codes = [item.value for item in variables if type(item.value) is types.CodeType]
        state_names = {name for code in codes for name in summarize_code(code).assigned_names}
        self.variables += [
            item
            for item in variables
            if state_names.isdisjoint(item.names) and not get_private_generator(item.value)
        ]


def _iter_notebook_sources() -> Iterator[str]:
    """Yield IPython's history, or else the running script."""
    namespace = vars(sys.modules["__main__"])
    yield from namespace.get("_ih", ())
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is namespace:
            yield from iter_candidate_sources(frame.f_code)
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _parse_assignments(source: str) -> list[tuple[str, ...]]:
    return find_top_level_assignments(references.parse_source(source))


def _is_assigned_by_notebook(variable: Variable) -> bool:
    namespace = vars(sys.modules["__main__"])
    return any(
        namespace.get(name, ...) is variable.value or not set(attributes).isdisjoint(variable.names)
        for source in _iter_notebook_sources()
        for *attributes, name in _parse_assignments(source)
    )


def _describe_edit(path: VariablePath) -> str:
    name = re.sub(r"\.__(code|wrapped|func)__", "", format_path(path))
    return (
        f"uses {name}, which differs from its definition in {sys.modules[str(path[0])].__file__}; "
        f"after an edit, call importlib.reload({path[0]}), or restart the kernel"
    )


def _is_sent_as_own_name(variable: Variable) -> bool:
    """Return whether a patch would only assign the file's definition to itself."""
    is_own_name = variable.identity.rpartition(" ")[2] == format_path(variable.path[1:])
    return is_own_name and references.is_sent_by_reference(variable.value)


def _iter_differences(
    variables: list[Variable], baseline: Baseline, graph: ObjectGraph
) -> Iterator[Variable]:
    """Yield each generator, and each variable that differs from `baseline` but not its members."""
    equal_paths: set[VariablePath] = set()
    for variable in variables:
        path, value = variable.path, variable.value
        owner_path = path[:-3] if path[-1] == "cell_contents" else path[:-1]
        if len(owner_path) > 1 and owner_path not in equal_paths:
            continue
        # An import may be pending, or may have bound a submodule to its package.
        is_import = references.get_imported_name(value) == format_path(path)
        if is_import or type(value) is types.LazyImportType:
            continue
        is_equal = path in baseline and baseline[path].shares_digest(
            summarize_variable(variable, graph)
        )
        if is_equal and not get_private_generator(value):
            equal_paths.add(path)
        else:
            yield variable


def add_module_patches(
    patches: ModulePatches, graph: ObjectGraph, root: Node, module_paths: Mapping[str, str]
) -> None:
    """Compare the variables that `root` may read with their values after a fresh import."""
    paths = {
        name: path
        for name, path in module_paths.items()
        if isinstance(_get_loader(name), SourceFileLoader)
    }
    if not paths or not (usage := _Usage(graph, root, tuple(paths))).variables:
        return
    baseline = read_baseline(paths)

    def is_reproducible(path: VariablePath) -> bool:
        """Return whether each import gives the same value, or none, unlike for a timestamp."""
        if initial := baseline.get(path):
            return initial.shares_digest(read_baseline(paths, 1).get(path, initial))
        return path[:1] in baseline

    for variable in _iter_differences(usage.variables, baseline, graph):
        path, value, initial = variable.path, variable.value, baseline.get(variable.path)
        is_modified_by_call = not usage.assigned_names.isdisjoint(variable.names)
        if generator := get_private_generator(value):
            if not is_modified_by_call and not usage.read_names.isdisjoint(variable.names):
                if _is_assigned_by_notebook(variable) or is_reproducible(path):
                    patches.rejection = describe_generator(format_path(path), generator)
        elif type(value) is types.CodeType or _is_sent_as_own_name(variable):
            # Another loader may rewrite the code, or may have read it from a snapshot.
            if path[:1] in baseline and type(_get_loader(str(path[0]))) is SourceFileLoader:
                patches.rejection = _describe_edit(path)
        elif initial and initial.is_reordered(value) and not _is_assigned_by_notebook(variable):
            patches.values[path] = value  # `list(set(...))` has another order in each kernel
        elif _is_assigned_by_notebook(variable) or (
            not is_modified_by_call and is_reproducible(path)
        ):
            patches.values[path] = patches.hashed_values[path] = value
        elif is_modified_by_call and initial and not initial.is_empty and is_picklable(value):
            patches.values[path] = value  # one that starts empty is a cache, which a run fills
    patches.module_names = tuple(paths) if patches.values else ()
