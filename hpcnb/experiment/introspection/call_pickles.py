"""Pickling the callable and the arguments of each call of an executor, with two fast paths."""

import operator
import pickle
import sys
import threading
import types
from typing import Any

from hpcnb.experiment.introspection import references
from hpcnb.experiment.introspection.code_summary import summarize_code
from hpcnb.experiment.introspection.shared_pickles import Pickled, SharingPickler
from hpcnb.experiment.values import MIN_SHARED_BYTES

_SCALAR_TYPES = frozenset((types.NoneType, bool, int, float, complex, str, bytes))


def _list_state(function: Any) -> list[Any] | None:
    """Return the immutable objects that determine a function's pickle, or None if others do."""
    state, function_ids = [function], set()
    for value in state:
        value_type = type(value)
        if value_type in _SCALAR_TYPES or value_type in (types.CodeType, types.LazyImportType):
            continue
        if value_type is types.BuiltinFunctionType and type(value.__self__) is types.ModuleType:
            continue
        if id(value) in function_ids or references.is_sent_by_reference(value):
            continue
        if value_type is not types.FunctionType or vars(value) or value.__kwdefaults__:
            return None
        function_ids.add(id(value))
        state += value.__code__, *(value.__defaults__ or ())
        state += references.get_closure_variables(value).values()
        state += map(value.__globals__.get, summarize_code(value.__code__).names.global_names)
    return state


class CallPickler:
    def __init__(self) -> None:
        self._pickler, self._lock = SharingPickler(), threading.RLock()
        # The last function's state, the number of imported modules then, and its pickle.
        self._last_function: tuple[list[Any], int, Pickled] | None = None

    def pickle_function(self, function: Any) -> Pickled:
        """This begins a call: any large object may have been modified since the previous one."""
        with self._lock:
            self._pickler.expect_mutations()
            if (state := _list_state(function)) and self._last_function:
                last_state, module_count, pickled = self._last_function
                if (len(state), len(sys.modules)) == (len(last_state), module_count):
                    if all(map(operator.is_, state, last_state, strict=True)):
                        return pickled
            pickled = self._pickler.pickle_value(function)
            self._last_function = (state, len(sys.modules), pickled) if state else None
            return pickled

    def pickle_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pickled:
        if all(map(_is_small_scalar, (*args, *kwargs.values()))):
            return Pickled(pickle.dumps((args, kwargs)), [], {})
        with self._lock:
            return self._pickler.pickle_value((args, kwargs))


def _is_small_scalar(value: Any) -> bool:
    return type(value) in _SCALAR_TYPES and sys.getsizeof(value) < MIN_SHARED_BYTES
