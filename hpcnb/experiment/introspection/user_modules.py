"""Finding the files of the user's modules, and of those that they import, without importing."""

import contextlib
import functools
import os
import pkgutil
import sys
import sysconfig
import types
import warnings
from collections.abc import Iterable
from importlib.machinery import SOURCE_SUFFIXES, PathFinder

import msgspec

from hpcnb.experiment.introspection import bytecode

_INSTALLATION_DIRECTORIES = {"site-packages", "dist-packages"}


class _Location(msgspec.Struct, frozen=True):
    path: str | None  # None for a namespace package or a built-in module
    package_directories: tuple[str, ...] = ()


class _ModuleScan(msgspec.Struct, frozen=True):
    imports: frozenset[str] = frozenset()
    exported_names: frozenset[str] = frozenset()  # a superset of `__all__`


@functools.lru_cache(maxsize=4096)
def is_installed_path(path: str) -> bool:
    """Return whether `path` is a file of an installed package."""
    return not _INSTALLATION_DIRECTORIES.isdisjoint(path.split(os.sep))


@functools.lru_cache(maxsize=4096)
def is_standard_library_path(path: str) -> bool:
    """Return whether `path`, which may be a code object's file name, is in the standard library."""
    if path.startswith("<frozen "):
        return True
    directories = tuple(
        os.path.realpath(directory) + os.sep
        for directory in (sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED"))
        if directory
    )
    return not is_installed_path(path) and os.path.realpath(path).startswith(directories)


def _is_library_path(path: str) -> bool:
    return is_installed_path(path) or is_standard_library_path(path)


def is_library_module(name: str) -> bool:
    """Return whether `name` is an imported module of Python or of an installed package."""
    if name in sys.builtin_module_names:
        return True
    location = _locate_imported_module(name)
    return bool(location and location.path and _is_library_path(location.path))


def get_module_variables(module: types.ModuleType) -> dict[str, object]:
    """Return `vars(module)`, without executing a module that `LazyLoader` has deferred."""
    variables: dict[str, object] = object.__getattribute__(module, "__dict__")
    return variables


def _locate_imported_module(name: str) -> _Location | None:
    module = sys.modules.get(name)
    if module is None or not issubclass(type(module), types.ModuleType):
        return None
    variables = get_module_variables(module)
    path, directories = variables.get("__file__"), variables.get("__path__")
    return _Location(
        os.path.abspath(path) if isinstance(path, str) else None,
        tuple(directories) if isinstance(directories, Iterable) else (),
    )


def _search_directories(name: str, directories: Iterable[str]) -> _Location | None:
    """Search like `PathFinder`, which fails for a namespace package in an unimported parent."""
    portions: list[str] = []
    for directory in directories:
        finder = pkgutil.get_importer(directory or os.getcwd())
        if spec := finder and finder.find_spec(name):
            if spec.loader is not None:
                return _Location(spec.origin, tuple(spec.submodule_search_locations or ()))
            portions.extend(spec.submodule_search_locations or ())
    return _Location(None, tuple(portions)) if portions else None


def _search_module(name: str, parent: _Location | None) -> _Location | None:
    directories = list(parent.package_directories) if parent else None
    for finder in sys.meta_path:
        with contextlib.suppress(Exception):  # a third-party finder can raise any exception
            if finder is PathFinder:
                if location := _search_directories(name, directories or sys.path):
                    return location
            elif spec := finder.find_spec(name, directories):
                path = spec.origin if spec.has_location else None
                return _Location(path, tuple(spec.submodule_search_locations or ()))
    return None


def _scan_module(path: str) -> _ModuleScan:
    if not path.endswith(tuple(SOURCE_SUFFIXES)):
        return _ModuleScan()
    try:
        stat = os.stat(path)
        return _scan_file(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    except OSError:
        return _ModuleScan()


@functools.lru_cache(maxsize=16384)
def _scan_file(path: str, file_version: tuple[int, ...]) -> _ModuleScan:
    """`file_version` is only a part of the cache key."""
    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            code = compile(file.read(), path, "exec", dont_inherit=True)
    except SyntaxError, ValueError, RecursionError:
        return _ModuleScan()  # the job reports the error, if it imports the module
    exported_names = bytecode.find_string_constants(code) if "__all__" in code.co_names else ()
    return _ModuleScan(bytecode.find_code_names(code).imports, frozenset(exported_names))


class UserModuleFinder:
    """Caches each lookup, so it is valid only while `sys.path` and the files are unchanged."""

    def __init__(self) -> None:
        self._locations: dict[str, _Location | None] = {}
        self._dependencies: dict[str, set[str]] = {}

    def find_modules(self, dotted_names: Iterable[str]) -> dict[str, str]:
        """Return the file of each user module that `dotted_names` need, directly or not.

        A name may continue with attributes after its last module.
        """
        modules = {}
        visited_names = set(dotted_names)
        pending = list(visited_names)
        while pending:
            name = pending.pop()
            if (location := self._locate(name)) and location.path:
                modules[name] = location.path
            if name not in self._dependencies:
                self._dependencies[name] = self._find_dependencies(name)
            new_names = self._dependencies[name] - visited_names
            visited_names |= new_names
            pending.extend(new_names)
        return dict(sorted(modules.items()))

    def find_submodules(self, package: str, attribute_names: set[str]) -> list[str]:
        """Return the user modules that any sequence of `attribute_names` selects from `package`."""
        location = self._locate(package)
        if location is None or not location.package_directories:
            return []
        names = [f"{package}.{attribute}" for attribute in attribute_names]
        submodules = [name for name in names if self._locate(name)]
        for submodule in list(submodules):
            submodules += self.find_submodules(submodule, attribute_names)
        return submodules

    def _find_dependencies(self, name: str) -> set[str]:
        parent_name, _, attribute = name.rpartition(".")
        dependencies = {parent_name}
        if attribute == "*":
            if (parent := self._locate(parent_name)) and parent.path:
                exported_names = _scan_module(parent.path).exported_names
                dependencies |= {
                    f"{parent_name}.{item}" for item in exported_names if item.isidentifier()
                }
        elif (location := self._locate(name)) and location.path:
            package = name if location.package_directories else parent_name
            imports = _scan_module(location.path).imports
            dependencies |= {bytecode.resolve_import_name(item, package) for item in imports}
        return dependencies - {""}

    def _locate(self, name: str) -> _Location | None:
        """Return the location of a user module or a namespace package, and otherwise None."""
        if name not in self._locations:
            self._locations[name] = self._locate_uncached(name)
        return self._locations[name]

    def _locate_uncached(self, name: str) -> _Location | None:
        if name.partition(".")[0] in ("", "__main__", "__mp_main__", "hpcnb"):
            return None
        location = _locate_imported_module(name)
        if location is None:
            parent_name = name.rpartition(".")[0]
            parent = self._locate(parent_name)
            if not parent_name or (parent and parent.package_directories):
                location = _search_module(name, parent)
        if location is None or location.path is None:
            return location
        path = os.path.abspath(location.path)
        if _is_library_path(path) or not os.path.isfile(path):
            return None
        return _Location(path, location.package_directories)
