"""Missing values in the array-likes that Python callers pass: masks, None, NaN and pandas' NA."""

from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array

_NULL_TYPE_NAMES = ("NoneType", "NAType")  # They are compared by name, since pandas is optional.


def stack_masked_rows(table: Any) -> Any:
    """Return a list of rows as one masked array if any row has a mask, and any other `table` unchanged."""
    if isinstance(table, list | tuple) and any(isinstance(row, np.ma.MaskedArray) for row in table):
        return np.ma.array(table)
    return table


def fill_masked_cells(array: np.ma.MaskedArray) -> Array:
    """Return a plain array that has NaN, NaT or None in place of the masked cells of `array`."""
    if array.dtype.kind in "mM":
        return np.where(array.mask, np.array("NaT", array.dtype), array.data)
    if array.dtype.kind in "biuf":
        return np.ma.filled(array if array.dtype.kind == "f" else array.astype(float), np.nan)
    values = array.data.astype(object)
    values[np.ma.getmaskarray(array)] = None
    return values


def to_array(values: Any) -> Array:
    """Convert `values` to an array that keeps any mask, and has NaN in place of None and pandas' NA."""
    if str(getattr(values, "dtype", "")) in ("Int128", "UInt128"):  # NumPy lacks these Polars types.
        values = values.to_list()
    values = stack_masked_rows(values)
    array = values if isinstance(values, np.ma.MaskedArray) else np.asarray(values)
    if isinstance(values, list | tuple) and array.dtype.kind == "U":
        cells = np.array(values, object)  # NumPy would convert a NaN among strings to "nan".
        array = cells if (cells != cells).any() else array
    if array.dtype == object:
        array = array.copy()
        cells = np.ma.getdata(array)
        is_null = [type(cell).__name__ in _NULL_TYPE_NAMES for cell in cells.flat]
        cells[np.array(is_null, bool).reshape(cells.shape)] = np.nan
    return array
