"""The variables of a MATLAB 7.3 file, which is HDF5 with the axes of each array reversed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.errors import InputError

MATLAB_INTERNAL_GROUPS = ("/#refs#", "/#subsystem#")
_NUMERIC_CLASSES = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class MatlabArray:
    """A numeric array in MATLAB's orientation. A row vector is read as a column."""

    def __init__(self, dataset: Any, is_logical: bool) -> None:
        """Wrap the h5py `dataset`. With `is_logical`, its values are read as booleans."""
        self._dataset = dataset
        self._is_row_vector = dataset.shape[1:] == (1,)
        self.shape = dataset.shape if self._is_row_vector else dataset.shape[::-1]
        self.dtype = np.dtype(bool) if is_logical else dataset.dtype

    def __getitem__(self, rows: slice) -> Array:
        """Return the slice `rows` of the first axis in MATLAB's orientation."""
        values = self._dataset[rows] if self._is_row_vector else self._dataset[..., rows].T
        return np.asarray(values, self.dtype)


def list_matlab_arrays(nodes: Mapping[str, Any], path: str) -> dict[str, MatlabArray]:
    """Return the numeric arrays among `nodes`, the h5py objects of one group of `path`, by name.

    Scalars, strings and structs are skipped. Any other class raises an InputError.
    """
    arrays = {}
    for name, node in nodes.items():
        class_name = np.asarray(node.attrs.get("MATLAB_class", "struct")).astype(str).item()
        shape = getattr(node, "shape", ())
        is_string = class_name == "char" and shape[1:] == (1,)
        if class_name == "struct" or is_string or "MATLAB_empty" in node.attrs:
            continue
        if class_name not in _NUMERIC_CLASSES or not shape or node.dtype.names:
            if class_name in _NUMERIC_CLASSES:
                class_name = f"complex {class_name}" if shape else f"sparse {class_name}"
            raise InputError(
                f"{path}: the MATLAB variable {node.name.lstrip('/')!r} has the class "
                f"{class_name}, but only full, real numeric and logical arrays are read; "
                "set data.table to such an array, or save the table with parquetwrite"
            )
        if node.size > 1:
            arrays[name] = MatlabArray(node, class_name == "logical")
    return arrays
