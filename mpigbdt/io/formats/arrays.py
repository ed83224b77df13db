"""The base class of the formats that store arrays. A rank reads only its local rows of each array."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

from mpigbdt.compiled.types import Array
from mpigbdt.errors import InputError
from mpigbdt.io.formats.base import is_index_name
from mpigbdt.io.formats.columns import (
    ColumnFile,
    RowReader,
    get_array_column_names,
    get_common_length,
    is_table,
    split_array_columns,
)


class ArrayFile(ColumnFile):
    """A table of one or more arrays of equal length. Each has `shape` and `dtype`, and slices by rows."""

    def _open_arrays(self, row_range: range) -> AbstractContextManager[Mapping[str, Any]]:
        """Open the table's arrays, by name. No rows outside `row_range` will be read from them."""
        raise NotImplementedError

    def _read_metadata(self) -> tuple[list[str], int]:
        """Return the column names of all arrays and the row count, and record the source of each column."""
        names = []
        nested_names = []
        self._column_sources: list[tuple[str, int]] = []  # The array of each column, and its index there.
        with self._open_arrays(range(0)) as arrays:
            for array_name, array in arrays.items():
                column_names = self._name_columns(array_name, array, is_only_array=len(arrays) == 1)
                names += column_names
                nested_names += [name.strip() for name in column_names if _is_nested(array, name)]
                self._column_sources += [(array_name, index) for index in range(len(column_names))]
            row_count = get_common_length({name: array.shape[0] for name, array in arrays.items()}, self.path)
        self.index_names = list(filter(is_index_name, names))
        self.nested_names = nested_names
        return names, row_count

    def _name_columns(self, array_name: str, array: Any, is_only_array: bool) -> list[str]:
        """Return the names of the columns of `array`, and clear `has_names` if they are only positional."""
        if is_only_array and not is_table(array):
            raise InputError(f"{self.path} holds an array of shape {array.shape}, which is not a table")
        if array.dtype.names or (is_only_array and (len(array.shape) == 2 or not array_name)):
            self.has_names = bool(array.dtype.names)
            return get_array_column_names(array)
        if len(array.shape) == 2 and array.shape[1] != 1:
            return [f"{array_name}_{index}" for index in range(array.shape[1])]
        return [array_name]

    @contextmanager
    def _open_reader(self, column_indices: list[int], row_range: range) -> Iterator[RowReader]:
        """Open a reader of the columns at `column_indices`, for slices of rows within `row_range`."""
        sources = [self._column_sources[index] for index in column_indices]
        with self._open_arrays(row_range) as arrays:

            def read_rows(rows: slice) -> list[Array]:
                """Return `rows` of each selected column, reading each array once."""
                read_columns = cache(lambda array_name: split_array_columns(arrays[array_name][rows]))
                return [read_columns(array_name)[index] for array_name, index in sources]

            yield read_rows


def _is_nested(array: Any, name: str) -> bool:
    """Return whether the column `name` of `array` has several values in a row."""
    dtype = array.dtype[name] if array.dtype.names else array.dtype
    # h5py declares the element type of a variable-length type in the dtype's metadata.
    is_variable_length = (dtype.metadata or {}).get("vlen", str) not in (str, bytes)
    is_compound = bool(dtype.shape or dtype.names) or dtype.kind == "c"
    return len(array.shape) > 2 or is_compound or is_variable_length
