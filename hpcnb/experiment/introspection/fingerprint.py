"""The fingerprint of a function or a value: its digest, and the modules and paths that it uses."""

import heapq
from typing import Any

import msgspec

from hpcnb.experiment.introspection.graph_digest import Node
from hpcnb.experiment.introspection.module_patches import ModulePatches, add_module_patches
from hpcnb.experiment.introspection.object_graph import (
    MAX_PATH_LENGTH,
    ObjectGraph,
)
from hpcnb.experiment.introspection.user_modules import UserModuleFinder

MAX_STRING_COUNT = 10_000


class Fingerprint(msgspec.Struct, frozen=True):
    digest: str  # of the value and of everything that is pickled by value with it
    modules: dict[str, str]  # the absolute path of each required user module, by dotted name
    strings: frozenset[str]  # the strings in code and values that can be a path or a glob
    patches: ModulePatches  # the notebook's changes to those modules


def compute_fingerprint(value: Any) -> Fingerprint:
    """Return the fingerprint of `value`. It accepts any object, and imports no module here."""
    return Fingerprinter().compute_fingerprint(value)


class Fingerprinter:
    """Computes many fingerprints, and reads the objects and files that they share only once.

    It is valid only while those objects and files are unchanged.
    """

    def __init__(self) -> None:
        self._graph, self._module_finder = ObjectGraph(), UserModuleFinder()

    def compute_fingerprint(self, value: Any) -> Fingerprint:
        root, patches, patch_count = self._graph.add_value(value), ModulePatches(), -1
        modules = self._find_modules(root)
        while patch_count < (patch_count := len(patches.values)):  # a patch can use more modules
            add_module_patches(patches, self._graph, root, modules)
            if patches.hashed_values:
                hashed_values = sorted(patches.hashed_values.items(), key=lambda item: str(item[0]))
                root = self._graph.add_value(value, hashed_values)
                modules = self._find_modules(root)
        digest = self._graph.compute_digest(root)
        return Fingerprint(digest, modules, self._find_strings(root), patches)

    def _find_modules(self, root: Node) -> dict[str, str]:
        imports: set[str] = set()
        packages: set[str] = set()
        attribute_names: set[str] = set()
        for components in self._graph.iter_components(root):
            imports.update(components.imports)
            packages.update(components.packages)
            attribute_names.update(components.attribute_names)
        for package in packages:
            imports.update(self._module_finder.find_submodules(package, attribute_names))
        return self._module_finder.find_modules(imports)

    def _find_strings(self, root: Node) -> frozenset[str]:
        strings = {
            text
            for components in self._graph.iter_components(root, paths_only=True)
            for text in components.strings
            if 0 < len(text) <= MAX_PATH_LENGTH and "\n" not in text and "\0" not in text
        }
        return frozenset(
            heapq.nsmallest(MAX_STRING_COUNT, strings, key=lambda text: (text[0] != "/", text))
        )
