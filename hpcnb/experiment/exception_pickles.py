"""An exception and its traceback as bytes, also if the exception cannot be pickled or loaded."""

import contextlib
import io
import pickle
import traceback
from typing import Any

from hpcnb.errors import Error
from hpcnb.experiment.data_pickles import pickle_data
from hpcnb.experiment.pickling import load_data


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that another process raised. Its text is the traceback."""


def _try_pickle(value: Any) -> bytes:
    try:
        return pickle_data(value)
    except Exception:  # a user's __reduce__ can raise any exception
        return b""


def _try_load(data: bytes, default: Any = None) -> Any:
    try:
        return load_data(io.BytesIO(data))
    except Exception:  # as can any constructor
        return default


def _pickle_with_text(value: Any) -> tuple[bytes, str]:
    if type(value) is str:
        return b"", value
    with contextlib.suppress(Exception):
        return _try_pickle(value), repr(value)
    return b"", object.__repr__(value)


def pickle_exception(error: BaseException) -> bytes:
    """Store the whole exception, and separately its classes, arguments and attributes."""
    frames = error.__traceback__
    while (
        frames
        and frames.tb_next
        and frames.tb_frame.f_globals.get("__package__") == ("hpcnb.engine")
    ):
        frames = frames.tb_next
    return pickle.dumps(
        (
            "".join(traceback.format_exception(type(error), error, frames)),
            _try_pickle(error),
            [_try_pickle(cls) for cls in type(error).__mro__ if issubclass(cls, BaseException)],
            list(map(_pickle_with_text, error.args)),
            {name: _pickle_with_text(value) for name, value in vars(error).items()},
        )
    )


def _create_bare_exception(class_pickles: list[bytes]) -> BaseException:
    """Return an instance of the most specific class that loads, without calling `__init__`."""
    for class_data in class_pickles:
        with contextlib.suppress(Exception):
            cls = _try_load(class_data)
            if isinstance(error := cls.__new__(cls), BaseException):
                return error
    return Error()


def load_exception(data: bytes) -> BaseException:
    """An argument or an attribute that cannot be transferred is replaced with its `repr`."""
    traceback_text, error_data, class_pickles, arguments, attributes = pickle.loads(data)
    if not isinstance(error := _try_load(error_data), BaseException):
        error = _create_bare_exception(class_pickles)
        vars(error).update({name: _try_load(*item) for name, item in attributes.items()})
    # Unpickling passes `args` to `__init__`, which may have formatted them a second time.
    error.args = tuple(_try_load(*item) for item in arguments)
    error.__cause__ = RemoteTraceback(f'\n"""\n{traceback_text}"""')
    return error
