"""The components of NumPy and pandas objects, whose pickles depend on their memory layout."""

import hashlib
from typing import Any

lazy import numpy as np
lazy import pandas as pd

from hpcnb.experiment.introspection.components import (
    Components,
    decompose_attributes,
    decompose_variables,
)

_CHUNK_BYTES = 1 << 24
_X87_MANTISSA_BITS = 63
_X87_BYTES = 10


def decompose_array(array: Any) -> Components:
    values = [type(array), _decompose_array_content(np.asarray(array))]
    if type(array) is not np.ndarray:
        attributes = getattr(array, "__dict__", {})
        if isinstance(array, np.ma.MaskedArray):  # it creates `_fill_value` on first use
            attributes = {"mask": np.ma.getmaskarray(array), "fill_value": array.view().fill_value}
            attributes["is_hard"] = array.hardmask
        values.append(decompose_attributes(attributes))
    return Components(("array",), values, has_identity=True, has_paths=False)


def _decompose_array_content(array: Any) -> Components:
    dtype = array.dtype
    label = "content", str(dtype), array.shape
    if dtype.names is not None:  # the padding between fields is uninitialized
        return Components(label, [_decompose_array_content(array[name]) for name in dtype.names])
    if dtype.hasobject or dtype.kind == "T":
        return Components(label, array.ravel().tolist())
    digest = hashlib.sha256()
    if array.nbytes:
        elements = array.reshape(-1) if array.flags.c_contiguous else array.flat
        step = max(1, _CHUNK_BYTES // dtype.itemsize)
        for start in range(0, array.size, step):
            data = elements[start : start + step].view(np.uint8)
            if dtype.char in "gG" and np.finfo(dtype).nmant == _X87_MANTISSA_BITS:
                padded_size = np.dtype(np.longdouble).itemsize
                data = data.reshape(-1, padded_size)[:, :_X87_BYTES].copy()
            digest.update(data)
    return Components((*label, digest.digest()), list((dtype.metadata or {}).items()))


def decompose_pandas_object(value: Any) -> Components | None:
    """Return the components of a frame, series, index or extension array, and otherwise None."""
    values: list[Any]
    if isinstance(value, pd.DataFrame):
        values = [value.columns, *(_decompose_cells(column) for _, column in value.items())]
        values += _list_metadata(value)
    elif isinstance(value, pd.Series):
        values = [value.name, _decompose_cells(value), *_list_metadata(value)]
    elif isinstance(value, pd.MultiIndex):
        codes = [_decompose_array_content(level.astype(np.int64)) for level in value.codes]
        values = [tuple(value.names), *value.levels, *codes]
    elif isinstance(value, pd.RangeIndex):
        values = [value.name, value.start, value.stop, value.step]
    elif isinstance(value, pd.Index):
        values = [value.name, getattr(value, "freq", None), _decompose_cells(value)]
    elif isinstance(value, pd.api.extensions.ExtensionArray) and _is_pandas_type(value):
        values = _list_extension_array_values(value)
    else:
        return None
    has_identity = isinstance(value, pd.DataFrame | pd.Series)
    return Components(("pandas",), [type(value), *values], has_identity, has_paths=False)


def _is_pandas_type(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "pandas"


def _list_metadata(table: Any) -> list[Any]:
    subclass_attributes = {
        name: getattr(table, name, None) for name in table._metadata if name != "_name"
    }
    return [
        table.index,
        tuple(table.attrs.items()),
        table.flags.allows_duplicate_labels,
        decompose_variables(subclass_attributes),
    ]


def _decompose_cells(column: Any) -> Any:
    if isinstance(column.dtype, np.dtype):
        return _decompose_array_content(column.to_numpy())
    if _is_pandas_type(column.array):
        return Components(("cells",), _list_extension_array_values(column.array))
    return column.array


def _list_extension_array_values(array: Any) -> list[Any]:
    dtype = array.dtype
    values: list[Any] = [str(dtype)]
    if isinstance(dtype, pd.CategoricalDtype):
        values += [dtype.categories, dtype.ordered]
        content = array.codes.astype(np.int64)
    elif hasattr(array, "asi8"):  # datetimes, timedeltas and periods
        content = array.asi8
    elif isinstance(array, pd.arrays.IntegerArray | pd.arrays.FloatingArray):
        values.append(_decompose_array_content(np.asarray(array.isna())))
        content = array.to_numpy(dtype.numpy_dtype, na_value=0)
    else:
        content = np.asarray(array, dtype=object)
    return [*values, _decompose_array_content(content)]
