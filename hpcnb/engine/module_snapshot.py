"""Importing the user's modules from the snapshots that were taken at submission."""

import os
import sys
from importlib import machinery
lazy import marshal
lazy from collections.abc import Mapping, Sequence
lazy from importlib.util import decode_source
lazy from types import CodeType, ModuleType

_BYTECODE_HEADER_SIZE = 16


class _SnapshotLoader(machinery.SourceFileLoader):
    """Its `path` is the original's, so that `importlib.resources` finds the data files."""

    def __init__(self, name: str, snapshot_path: str, original_path: str) -> None:
        super().__init__(name, original_path)
        self._snapshot_path = snapshot_path
        self._is_bytecode = original_path.endswith(tuple(machinery.BYTECODE_SUFFIXES))

    def get_code(self, fullname: str) -> CodeType:
        data = self.get_data(self._snapshot_path)
        if self._is_bytecode:
            code: CodeType = marshal.loads(data[_BYTECODE_HEADER_SIZE:])
            return code
        return compile(data, self._snapshot_path, "exec", dont_inherit=True)

    def get_source(self, fullname: str) -> str | None:
        return None if self._is_bytecode else decode_source(self.get_data(self._snapshot_path))


class _ExtensionSnapshotLoader(machinery.ExtensionFileLoader):
    def __init__(self, name: str, snapshot_path: str, original_path: str) -> None:
        super().__init__(name, original_path)
        self._snapshot_path = snapshot_path

    def create_module(self, spec: machinery.ModuleSpec) -> ModuleType:
        snapshot_spec = machinery.ModuleSpec(spec.name, self, origin=self._snapshot_path)
        module = super().create_module(snapshot_spec)
        module.__file__ = self.path
        return module


def _is_package_file(path: str) -> bool:
    return os.path.basename(path).startswith("__init__.")


class _SnapshotFinder:
    def __init__(self, modules: Mapping[str, Sequence[str]]) -> None:
        self._modules = dict(modules)
        self._parent_directories: dict[str, dict[str, None]] = {}
        for name, (_, original_path) in modules.items():
            is_package = _is_package_file(original_path)
            directory = os.path.dirname(original_path) if is_package else original_path
            while name := name.rpartition(".")[0]:
                directory = os.path.dirname(directory)
                self._parent_directories.setdefault(name, {})[directory] = None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        if name in self._modules:
            return self._create_module_spec(name)
        if name in self._parent_directories:
            return self._create_namespace_spec(name, path)
        return None

    def _create_module_spec(self, name: str) -> machinery.ModuleSpec:
        snapshot_path, original_path = self._modules[name]
        is_extension = original_path.endswith(tuple(machinery.EXTENSION_SUFFIXES))
        loader_class = _ExtensionSnapshotLoader if is_extension else _SnapshotLoader
        loader = loader_class(name, snapshot_path, original_path)
        spec = machinery.ModuleSpec(name, loader, origin=original_path)
        spec.has_location = True
        if _is_package_file(original_path):
            spec.submodule_search_locations = [os.path.dirname(original_path)]
        return spec

    def _create_namespace_spec(
        self, name: str, path: Sequence[str] | None
    ) -> machinery.ModuleSpec | None:
        """Return a spec for a parent without a snapshot, whose directory may no longer exist."""
        spec = machinery.PathFinder.find_spec(name, path)
        if spec is None:
            spec = machinery.ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = list(self._parent_directories[name])
        return spec


def install_snapshot_finder(modules: Mapping[str, Sequence[str]]) -> None:
    """Make later imports of the dotted names in `modules` execute their snapshots.

    Each value is `(snapshot_path, original_path)`. `__file__` and `__path__` refer to the
    original, so that adjacent data files and submodules without a snapshot are found.
    """
    other_finders = (finder for finder in sys.meta_path if type(finder) is not _SnapshotFinder)
    sys.meta_path[:] = [_SnapshotFinder(modules), *other_finders]
