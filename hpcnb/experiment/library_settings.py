"""Process-wide settings of common libraries, which a function run takes from the notebook."""

import contextlib
import functools
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from hpcnb.system.import_hooks import call_after_import

_SESSION_RC_PARAMS = ("backend", "backend_fallback", "interactive")


def _read_numpy(numpy: Any) -> Any:
    # The other error modes need a callback, and a formatter is one.
    error_modes = {
        kind: mode for kind, mode in numpy.geterr().items() if mode not in ("call", "log")
    }
    print_options = numpy.get_printoptions()
    return error_modes, {name: item for name, item in print_options.items() if name != "formatter"}


def _apply_numpy(numpy: Any, settings: Any) -> None:
    numpy.seterr(**settings[0])
    numpy.set_printoptions(**settings[1])


def _read_pandas(pandas: Any) -> dict[str, Any]:
    return {
        name: value
        for name, option in pandas._config.config._registered_options.items()
        if (value := pandas.get_option(name)) != option.defval and not callable(value)
    }


def _read_matplotlib(matplotlib: Any) -> dict[str, Any]:
    return {
        name: matplotlib.rcParams[name]
        for name in matplotlib.rcParams
        if name not in _SESSION_RC_PARAMS
        and matplotlib.rcParams[name] != matplotlib.rcParamsDefault.get(name)
    }


def _read_logging(logging: Any) -> Any:
    """Return each logger's level, and the formatter of the root logger's console handler."""
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    levels = {name: item.level for name, item in loggers.items() if getattr(item, "level", 0)}
    handlers = [item for item in logging.root.handlers if type(item) is logging.StreamHandler]
    return levels, [
        item.formatter for item in handlers if type(item.formatter) is logging.Formatter
    ]


def _apply_logging(logging: Any, settings: Any) -> None:
    levels, formatters = settings
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    if formatters and not logging.root.handlers:
        logging.basicConfig()
        logging.root.handlers[0].setFormatter(formatters[0])


# For each module, a function that reads its settings and one that applies them.
_LIBRARIES: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    "sys": (lambda sys: sys.getrecursionlimit(), lambda sys, limit: sys.setrecursionlimit(limit)),
    "decimal": (lambda module: module.getcontext(), lambda module, item: module.setcontext(item)),
    "logging": (_read_logging, _apply_logging),
    "numpy": (_read_numpy, _apply_numpy),
    "pandas": (_read_pandas, lambda pandas, options: options and pandas.set_option(options)),
    "matplotlib": (_read_matplotlib, lambda module, values: module.rcParams.update(values)),
    "torch": (
        lambda torch: torch.get_default_dtype(),
        lambda torch, item: torch.set_default_dtype(item),
    ),
}


def capture_library_settings() -> dict[str, bytes]:
    """Return a pickle for each imported library. Loading one may import that library."""
    settings = {}
    for name, (read_settings, _) in _LIBRARIES.items():
        if module := sys.modules.get(name):
            # A library version with other internals must not prevent a submission.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                settings[name] = pickle.dumps(read_settings(module))
    return settings


def _apply_settings(name: str, data: bytes, module: Any) -> None:
    try:
        _LIBRARIES[name][1](module, pickle.loads(data))
    except Exception as error:  # it would otherwise appear as a failure of the library's import
        print(f"hpcnb: cannot apply the notebook's {name} settings: {error!r}", file=sys.stderr)


def apply_library_settings(settings: Mapping[str, bytes]) -> None:
    """Configure each library now, or at its import if it has not been imported."""
    for name, data in settings.items():
        call_after_import(name, "settings", functools.partial(_apply_settings, name, data))
