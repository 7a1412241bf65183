"""Finding the libraries that a run imports, and whether later runs may have them preloaded."""

import os
import sys
import sysconfig
from types import FrameType
lazy from typing import Any

from hpcnb.engine.file_reads import PACKAGE_DIRECTORY
from hpcnb.experiment.file_versions import is_system_path


def is_library_path(path: str) -> bool:
    prefixes = "<frozen ", f"{PACKAGE_DIRECTORY}/", f"{sysconfig.get_path('stdlib')}/"
    return path.startswith(prefixes) or is_system_path(path)


def list_module_paths() -> dict[str, str]:
    """Return the file of each imported module that has one, in the order of their imports."""
    paths = {}
    for name, module in list(sys.modules.items()):
        # A lazily loaded module would be executed by an ordinary attribute access.
        spec = object.__getattribute__(module, "__dict__").get("__spec__") if module else None
        if spec and spec.name == name and spec.has_location:
            paths[name] = spec.origin
    return paths


def _is_in_library_import(frame: FrameType | None) -> bool:
    while frame and is_library_path(frame.f_code.co_filename):
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
            return True
        frame = frame.f_back
    return False


class ImportObserver:
    """An audit hook. A library may read the environment or the run's files as it is imported."""

    def __init__(self, run_directory: str) -> None:
        self._run_directory, self._module_paths = run_directory, list_module_paths()
        self._is_active = self._is_order_irrelevant = True
        sys.addaudithook(self._observe_event)

    def _observe_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_active:
            return
        if event in ("os.putenv", "os.unsetenv"):
            self._is_order_irrelevant &= _is_in_library_import(sys._getframe(1))
        elif event == "open" and isinstance(path := arguments[0], str | os.PathLike):
            if os.path.abspath(os.fsdecode(path)).startswith(f"{self._run_directory}/"):
                self._is_order_irrelevant &= not (
                    os.path.exists(path) and _is_in_library_import(sys._getframe(1))
                )

    def finish_observation(self, has_original_import_path: bool) -> str | None:
        """Return the names of the libraries' new modules, or None if they must not be preloaded."""
        self._is_active = False
        if not (self._is_order_irrelevant and has_original_import_path):
            return None
        return " ".join(
            name
            for name, path in list_module_paths().items()
            if name not in self._module_paths and is_library_path(path)
        )
