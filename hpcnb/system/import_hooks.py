"""Configuring a library in this process without causing its import."""

import sys
lazy from collections.abc import Callable, Sequence
lazy from importlib.machinery import ModuleSpec
lazy from types import ModuleType
lazy from typing import Any

type ImportCallback = Callable[[Any], object]


class _CallbackFinder:
    """Finds modules through the other finders, and adds the callbacks to their loaders."""

    def __init__(self) -> None:
        self.callbacks: dict[str, dict[str, ImportCallback]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self.callbacks.get(name):
            return None
        specs = (item.find_spec(name, path, target) for item in sys.meta_path if item is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        execute_module = spec.loader.exec_module

        def execute_and_notify(module: ModuleType) -> None:
            execute_module(module)
            # A loader can serve other modules too, so `name` may not be this module's.
            for callback in self.callbacks.pop(module.__name__, {}).values():
                callback(module)

        spec.loader.exec_module = execute_and_notify
        return spec  # type: ignore[no-any-return]


_finder = _CallbackFinder()


def call_after_import(module_name: str, key: str, callback: ImportCallback) -> None:
    """Call `callback(module)` now if the module is imported, and otherwise once it is.

    It replaces the module's pending callback that has the same `key`.
    """
    if module := sys.modules.get(module_name):
        callback(module)
        return
    _finder.callbacks.setdefault(module_name, {})[key] = callback
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def cancel_import_callback(module_name: str, key: str) -> None:
    _finder.callbacks.get(module_name, {}).pop(key, None)
