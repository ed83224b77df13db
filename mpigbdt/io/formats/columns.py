"""Converts columns of pandas, Polars, Arrow and NumPy to cells, whether they are in memory or in a file."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.numbered_names import format_column_name
from mpigbdt.errors import InputError
from mpigbdt.io.cells.chunk import Cells, Chunk, NumericCells
from mpigbdt.io.cells.tokens import format_number_token
from mpigbdt.io.formats.arrow import combine_chunks, to_cells
from mpigbdt.io.formats.base import TYPED_CHUNK_FACTOR, ColumnRequest, DataFile, compute_chunk_row_count
from mpigbdt.io.formats.read_errors import wrap_read_errors
from mpigbdt.messages import format_name_list
from mpigbdt.parallel.threads import ThreadPool

type Column = Array | pa.Array | pa.ChunkedArray  # A NumPy vector holds float32 or float64.
type RowReader = Callable[[slice], Sequence[Any]]  # It returns a slice of rows of each selected column.


class ColumnFile(DataFile):
    """A table of typed columns, of which any range of rows can be read."""

    def __init__(self, path: str, table_name: str | None = None) -> None:
        """Read the column names and the row count of `path`. `table_name` is data.table.

        The file is not kept open, because this object is sent to other ranks.
        """
        self.path = path
        self._table_name = table_name
        self.roles = {}
        self.index_names = []
        with self._wrap_read_errors():
            names, self.row_count = self._read_metadata()
        self.names = [name.strip() for name in names]

    def _read_metadata(self) -> tuple[list[str], int]:
        """Return the column names and the row count."""
        raise NotImplementedError

    def _open_reader(self, column_indices: list[int], row_range: range) -> AbstractContextManager[RowReader]:
        """Open a reader of the columns at `column_indices`, for slices of rows within `row_range`."""
        raise NotImplementedError

    def _wrap_read_errors(self) -> AbstractContextManager[None]:
        """Return a context that converts library errors to errors that name this file."""
        return wrap_read_errors(self.path)

    def _select_table(self, table_names: Collection[str]) -> str:
        """Return the one of `table_names` that data.table names, or the only one, or raise an InputError."""
        requested_name = self._table_name
        matches = [
            name for name in table_names if requested_name is None or name == requested_name.strip("/")
        ]
        if len(matches) == 1:
            return matches[0]
        if not table_names:
            raise InputError(f"{self.path} holds no table (read as {self.format_description})")
        problem = "holds several tables" if requested_name is None else f"has no table {requested_name!r}"
        raise InputError(
            f"{self.path} {problem}; set data.table to one of {format_name_list([*table_names])}"
        )

    def read_chunks(self, start: int, stop: int, request: ColumnRequest, pool: ThreadPool) -> Iterator[Chunk]:
        """Yield the requested columns of exactly the rows `start` to `stop`, on the calling thread."""
        return self._read_dense_chunks(start, stop, request, len(request.column_indices))

    def read_arrow_type(self, column_index: int) -> pa.DataType | None:
        """Return the type of a column's first row, or None if it has no rows."""
        arrays = list(self.read_arrow_column(column_index, 0, min(self.row_count, 1)))
        return arrays[0].type if arrays else None

    def read_arrow_column(self, column_index: int, start: int, stop: int) -> Iterator[pa.Array]:
        """Yield rows `start` to `stop` of a column in its stored type, in batches."""
        batch_size = TYPED_CHUNK_FACTOR * compute_chunk_row_count(1)
        with self._wrap_read_errors(), self._open_reader([column_index], range(start, stop)) as read_rows:
            for batch_start in range(start, stop, batch_size):
                [values] = read_rows(slice(batch_start, min(batch_start + batch_size, stop)))
                column = to_column(values)
                array = pa.array(column) if isinstance(column, np.ndarray) else column
                # NumPy and HDF5 deliver text as bytes.
                is_encoded_text = isinstance(values, np.ndarray) and pa.types.is_binary(array.type)
                yield array.cast(pa.string()) if is_encoded_text else array

    def _read_dense_chunks(
        self, start: int, stop: int, request: ColumnRequest, column_count: int
    ) -> Iterator[Chunk]:
        """Yield the requested columns of rows `start` to `stop`, in chunks sized for `column_count`."""
        chunk_row_count = TYPED_CHUNK_FACTOR * compute_chunk_row_count(column_count)
        column_indices = list(request.column_indices.values())
        with self._wrap_read_errors(), self._open_reader(column_indices, range(start, stop)) as read_rows:
            for chunk_start in range(start, stop, chunk_row_count):
                chunk_stop = min(chunk_start + chunk_row_count, stop)
                rows = slice(chunk_start, chunk_stop)
                cells = {
                    name: self._convert_column(column, name, name in request.text_names)
                    for name, column in zip(request.column_indices, read_rows(rows), strict=True)
                }
                yield Chunk(chunk_stop - chunk_start, cells, partial(self._format_row_location, chunk_start))

    def _convert_column(self, column: Any, name: str, as_text: bool) -> Cells:
        """Convert rows of the column `name` to cells. With `as_text`, integers keep all their digits."""
        return column_to_cells(to_column(column), f"{self.path}: column {name!r}", as_text)

    def _format_row_location(self, chunk_start: int, row_index: int) -> str:
        """Return "PATH, row N", counting from 1, for row `row_index` of the chunk at row `chunk_start`."""
        return f"{self.path}, row {chunk_start + row_index + 1}"


def column_to_cells(column: Column, location: str, as_text: bool) -> Cells:
    """Convert a result of `to_column` to cells. `location` names the column in errors.

    With `as_text`, integers and decimals become text, so that they keep all their digits.
    """
    if not isinstance(column, np.ndarray):
        return to_cells(column, location, as_text)
    if column.ndim > 1:
        raise InputError(
            f"{location} has an array of shape {column.shape[1:]} in each row; list it in data.ignore"
        )
    return NumericCells(column)


def to_column(column: Any, keeps_periods: bool = True) -> Column:
    """Convert a column of any library to a NumPy array of floats or to an Arrow array.

    Values for which Arrow has no built-in type become the text that `to_csv` writes. With `keeps_periods`,
    pandas periods remain numbers, as in a Parquet file.
    """
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, np.dtype):
        if not dtype.isnative:
            column = column.astype(dtype.newbyteorder())
        if dtype.kind in "mM":
            column = _to_arrow_time_unit(column)
        if dtype.char in "fd" or column.ndim > 1:
            values = getattr(column, "values", column)
            return values if type(values) is np.ndarray else np.asarray(np.ma.filled(values, np.nan))
    array = _to_arrow(column)
    if pa.types.is_dictionary(array.type) and isinstance(array.type.value_type, pa.ExtensionType):
        chunks = getattr(array, "chunks", None) or [combine_chunks(array)]
        return pa.chunked_array(
            pa.DictionaryArray.from_arrays(
                chunk.indices,
                _format_pandas_extension(chunk.dictionary, keeps_periods),
                ordered=array.type.ordered,
            )
            for chunk in chunks
        )
    return _format_pandas_extension(array, keeps_periods)


def _format_pandas_extension(array: pa.Array, keeps_periods: bool) -> pa.Array:
    """Return an `array` of a pandas extension type as text, and any other array unchanged.

    With `keeps_periods`, periods are unchanged too.
    """
    extension_name = getattr(array.type, "extension_name", "")
    if not extension_name.startswith("pandas.") or (extension_name == "pandas.period" and keeps_periods):
        return array
    return _format_objects(combine_chunks(array).to_pandas())


def _to_arrow_time_unit(column: Any) -> Any:
    """Convert NumPy dates or durations of any unit, such as `h` or `15m`, to a unit that Arrow has."""
    unit, _ = np.datetime_data(column.dtype)
    if unit not in ("ms", "us", "ns"):
        unit = "ns" if unit in ("ps", "fs", "as") else "s"
    dtype = np.dtype(f"{column.dtype.kind}8[{unit}]")
    return column if column.dtype == dtype else column.astype(dtype)


def _to_arrow(column: Any) -> pa.Array | pa.ChunkedArray:
    """Convert a column of any library to Arrow, as text if its values have no common Arrow type."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    try:
        dtype = getattr(column, "dtype", None)
        is_polars = not hasattr(column, "iloc") and hasattr(column, "__arrow_c_stream__")
        if is_polars:
            # Polars would export Python objects as pointers.
            return _format_objects(column) if str(dtype) == "Object" else pa.chunked_array(column)
        if getattr(dtype, "kind", "") == "c":  # As text, complex numbers would become categories.
            return pa.StructArray.from_arrays([np.real(column), np.imag(column)], ["real", "imaginary"])
        array = pa.array(column, from_pandas=True)
        # Arrow infers a date from the first value, and would drop the time of day of the others.
        if not (isinstance(array, pa.Date32Array) and any(isinstance(value, datetime) for value in column)):
            return array
    except pa.ArrowException, OverflowError, TypeError, UnicodeError:  # The values have no Arrow type.
        pass
    return _format_objects(column)


def _format_objects(column: Any) -> pa.Array:
    """Format each value of `column` as a string, which is empty for a null. A categorical stays one."""
    categorical = getattr(column, "array", column)
    if hasattr(categorical, "categories"):  # It is a pandas categorical with levels of mixed types.
        indices = pa.array(categorical.codes, mask=categorical.codes < 0)
        levels = _format_objects(categorical.categories.to_series())
        return pa.DictionaryArray.from_arrays(indices, levels, ordered=categorical.ordered)
    if hasattr(column, "iloc"):
        column = column.astype(object).where(column.notna(), None)
    values = ("" if value is None or value is np.ma.masked else value for value in column)
    tokens = [
        format_number_token(value) if isinstance(value, float | np.floating) else str(value)
        for value in values
    ]
    return pa.array([token.encode(errors="backslashreplace") for token in tokens], pa.large_string())


def split_columns(table: Any) -> tuple[list[Any], list[Any], int]:
    """Return the column labels, the columns and the row count of `table`.

    It may be a pandas, Polars or Arrow table, a NumPy array or a mapping of columns.
    """
    try:
        if hasattr(table, "iloc") and table.ndim == 2:
            return table.columns.tolist(), [column for _, column in table.items()], len(table)
        if isinstance(table, np.ndarray):
            return get_array_column_names(table), split_array_columns(table), len(table)
        if hasattr(table, "iter_columns"):  # Polars has column types that Arrow lacks.
            return table.columns, table.get_columns(), len(table)
        if not isinstance(table, Mapping):
            table = pa.table(table)
            return table.column_names, table.columns, len(table)
        for label, column in table.items():
            if isinstance(column, Mapping | str) or getattr(column, "ndim", 1) != 1:
                raise TypeError(f"column {label!r} is not a one-dimensional sequence")
        lengths = {str(label): len(column) for label, column in table.items()}
    except (TypeError, ValueError) as error:
        raise InputError(
            f"cannot read this {type(table).__name__} as a table: pass a pandas or Polars DataFrame, "
            "an Arrow table, a dict of equally long columns or a two-dimensional array "
            f"({error!s:.200})"
        ) from error
    return list(table), list(table.values()), get_common_length(lengths, "the table")


def get_common_length(lengths: Mapping[str, int], table_name: str) -> int:
    """Return the length that all columns have in `lengths`, or 0 without columns.

    If the lengths differ, raise an InputError that names `table_name`.
    """
    first_name, row_count = next(iter(lengths.items()), ("", 0))
    for name, length in lengths.items():
        if length != row_count:
            raise InputError(
                f"{table_name} needs equally long columns, but {name!r} has {length:,} rows "
                f"and {first_name!r} has {row_count:,}"
            )
    return row_count


def is_table(array: Any) -> bool:
    """Return whether `array`, which needs only `shape` and `dtype`, is a vector, matrix or record vector."""
    return 0 < len(array.shape) <= (1 if array.dtype.names else 2)


def get_array_column_names(array: Any) -> list[str]:
    """Return the field names of a record `array`, or generated names for a matrix or a vector.

    `array` needs only `shape` and `dtype`. Any other shape raises a TypeError.
    """
    if not is_table(array):
        raise TypeError(f"an array of shape {array.shape} is not a table")
    if array.dtype.names:
        return list(array.dtype.names)
    column_count = array.shape[1] if len(array.shape) == 2 else 1
    return list(map(format_column_name, range(column_count)))


def split_array_columns(array: Array) -> list[Array]:
    """Return views of the fields of a record `array` or the columns of a matrix. Any other is one column."""
    if array.dtype.names:
        return [array[name] for name in array.dtype.names]
    return list(array.T) if array.ndim == 2 else [array]
