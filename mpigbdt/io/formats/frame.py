"""A table in memory, with the interface of a file. It is never modified, and its floats are not copied."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mpigbdt.dataset.feature_subset import FeatureSubset
from mpigbdt.dataset.numbered_names import MAX_NAMED_COLUMNS, MAX_NUMBERED_COLUMNS, NumberedNames
from mpigbdt.dataset.table import SparseRows
from mpigbdt.errors import InputError
from mpigbdt.io.cells.chunk import Chunk, NumericCells
from mpigbdt.io.formats.base import ColumnRequest, is_index_name
from mpigbdt.io.formats.categorical import Levels, TypedTable, extract_level_orders, find_categorical_types
from mpigbdt.io.formats.columns import (
    Column,
    ColumnFile,
    RowReader,
    get_common_length,
    split_columns,
    to_column,
)
from mpigbdt.parallel.threads import ThreadPool


class Frame(ColumnFile, TypedTable):
    """A dense table in memory. `columns` maps each column index to its values."""

    format_description = "in memory"

    def __init__(self, table_name: str, table: Any) -> None:
        """Wrap `table`, which is anything that `split_columns` accepts, or None for an empty table.

        `table_name` replaces the path in messages.
        """
        labels, columns, self.row_count = split_columns({} if table is None else table)
        index_labels = []
        if hasattr(table, "iloc") and type(table.index).__name__ != "RangeIndex":
            # The named levels of a pandas index become columns, as they do in `to_parquet`.
            index_labels = [level for level in table.index.names if level is not None and level not in labels]
            columns += [table.index.get_level_values(level).to_series() for level in index_labels]
        self.path = table_name
        self.names = [str(label).strip() for label in labels + index_labels]
        check_column_names(self.names, table_name)
        self.roles = {}
        self.index_names = [
            name for index, name in enumerate(self.names) if index >= len(labels) or is_index_name(name)
        ]
        self.columns = dict(enumerate(map(to_column, columns)))
        named_columns = list(zip(self.names, self.columns.values(), strict=True))
        self.nested_names = [name for name, column in named_columns if _is_nested(column)]
        self.categorical_types = find_categorical_types(
            (name, column.type) for name, column in named_columns if not isinstance(column, np.ndarray)
        )
        self.level_orders: dict[str, list[Levels]] = {}
        for name, column in named_columns:
            if self.categorical_types.get(name):
                with suppress(InputError):  # Reading the column reports its type, unless it is ignored.
                    self.level_orders[name] = extract_level_orders([column], name)

    def read_level_orders(self, name: str) -> list[Levels]:
        """Return each distinct list of levels of the ordered column `name`."""
        return self.level_orders.get(name, [])

    def _open_reader(self, column_indices: list[int], row_range: range) -> nullcontext[RowReader]:
        """Return a reader that slices the columns at `column_indices`."""
        return nullcontext(lambda rows: [self.columns[index][rows] for index in column_indices])

    def _wrap_read_errors(self) -> nullcontext[None]:
        """Return a context that converts no errors, because there is no file that could be damaged."""
        return nullcontext()

    def _format_row_location(self, chunk_start: int, row_index: int) -> str:
        """Return "NAME, row N" for row `row_index` of the chunk at `chunk_start`, from 0 as in Python."""
        return f"{self.path}, row {chunk_start + row_index}"


def check_column_names(names: Iterable[str], table_name: str) -> None:
    """Raise an InputError if one of `names` has a lone surrogate, which no model file can store."""
    try:
        for name in names:
            name.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{table_name}: the column name {error.object!r} has a lone surrogate, which UTF-8 cannot "
            "encode; rename the column"
        ) from None


def _is_nested(column: Column) -> bool:
    """Return whether `column` has several values in a row."""
    return column.ndim > 1 if isinstance(column, np.ndarray) else pa.types.is_nested(column.type)


class SparseTable(NamedTuple):
    """A SciPy sparse matrix of features, with the dense columns that belong to its rows."""

    matrix: Any  # Its column i is named `column_i`.
    named_columns: dict[str, Any]  # The target comes first.


class SparseFrame(Frame):
    """A sparse table in memory. As in LibSVM, its columns are the target, the matrix's, and the others."""

    def __init__(self, table_name: str, table: SparseTable, absent_value: float = 0.0) -> None:
        """Wrap `table`, whose omitted entries are `absent_value`. Messages call it `table_name`."""
        super().__init__(table_name, table.named_columns)
        row_count, feature_count = table.matrix.shape
        get_common_length({"X": row_count, self.names[0]: self.row_count}, table_name)
        if feature_count > MAX_NUMBERED_COLUMNS:
            raise InputError(
                f"{table_name} has {feature_count:,} columns, which is more columns than the limit, "
                f"{MAX_NUMBERED_COLUMNS:,}"
            )
        self._absent_value = absent_value
        self.sparse_rows = to_sparse_rows(table.matrix, absent_value)
        self.entry_count = len(self.sparse_rows.values)
        self.columns = {
            index + feature_count if index > 0 else 0: column for index, column in self.columns.items()
        }
        feature_names = NumberedNames(range(feature_count))
        names = replace(
            feature_names, leading_names=tuple(self.names[:1]), trailing_names=tuple(self.names[1:])
        )
        if len(names) > MAX_NAMED_COLUMNS:
            self.names = names
            self.sparse_names = feature_names
        else:
            self.names = list(names)
            self.sparse_names = self.names[1 : feature_count + 1]

    def read_chunks(self, start: int, stop: int, request: ColumnRequest, pool: ThreadPool) -> Iterator[Chunk]:
        """Yield rows `start` to `stop`, with all features as sparse rows and the requested columns dense."""
        dense_indices = {
            name: index for name, index in request.column_indices.items() if index in self.columns
        }
        requested_features = sorted(
            (index - 1, name) for name, index in request.column_indices.items() if name not in dense_indices
        )
        feature_names = [name for _, name in requested_features]
        subset = FeatureSubset([index for index, _ in requested_features], self.sparse_rows.width)
        dense_request = replace(request, column_indices=dense_indices)
        chunk_start = start
        for chunk in self._read_dense_chunks(start, stop, dense_request, len(request.column_indices)):
            chunk.sparse_rows = self.sparse_rows.take(slice(chunk_start, chunk_start + chunk.row_count))
            if feature_names:
                feature_columns = subset.take(chunk.sparse_rows).to_dense(self._absent_value)
                chunk.cells |= zip(feature_names, map(NumericCells, feature_columns), strict=True)
            # An absent entry is 0, so no row counts as blank.
            chunk.cells[""] = NumericCells(np.zeros(chunk.row_count))
            chunk_start += chunk.row_count
            yield chunk


def to_sparse_rows(matrix: Any, absent_value: float = 0.0) -> SparseRows:
    """Convert a numeric SciPy `matrix`. It is not copied if it is canonical CSR in the required dtypes.

    Stored zeros are dropped if an omitted entry has the same value, which is `absent_value`.
    """
    matrix = matrix.tocsr()
    if not (matrix.has_canonical_format and matrix.data.all()):
        matrix = matrix.copy()
        matrix.sum_duplicates()
        if absent_value == 0:
            matrix.eliminate_zeros()
    feature_count = matrix.shape[1]
    value_dtype = np.float32 if np.can_cast(matrix.dtype, np.float32) else np.float64
    row_offsets = np.require(matrix.indptr, np.int64, ["C", "W"])
    features = np.require(matrix.indices, np.int32, ["C", "W"]).view(np.uint32)
    values = np.require(matrix.data, value_dtype, ["C", "W"])
    if features.max(initial=0) >= feature_count:
        raise InputError(
            f"the sparse matrix has an index outside its {feature_count:,} columns: "
            f"{matrix.indices[features.argmax()]}"
        )
    return SparseRows(row_offsets, features, values, feature_count)
