"""Builds a `Table` one chunk at a time, without a second copy of its columns."""

from collections.abc import Collection, Mapping
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import Labels, SparseRows, Table, compute_offsets
from mpigbdt.parallel.communicator import Communicator

_INTEGER_FIELDS = ("row_ids", "group", "split_by")
_FLOAT64_BYTES = 8
_GROWTH_DIVISOR = 64  # A full buffer grows to the required size plus 1/64 of it.


class ColumnBuffer:
    """A growable column. A float32 buffer is promoted to float64 at the first value that needs it."""

    def __init__(self, capacity: int, dtype: DTypeLike = np.float32) -> None:
        self._values = np.empty(capacity, dtype)
        self._size = 0

    @property
    def is_64_bit(self) -> bool:
        """Whether the finished column will have 64-bit elements."""
        return self._values.itemsize == _FLOAT64_BYTES

    def append(self, values: Array) -> None:
        """Copy `values` [rows] to the end of the column, with -0.0 converted to 0.0."""
        start = self._size
        stop = start + len(values)
        if stop > len(self._values):
            self._values.resize(stop + stop // _GROWTH_DIVISOR, refcheck=False)
        stored_values = self._values[start:stop]
        with np.errstate(over="ignore", invalid="ignore"):
            np.add(values, 0, out=stored_values, casting="unsafe")  # The addition converts -0.0 to 0.0.
        if values.itemsize > stored_values.itemsize and _is_lossy(stored_values, values):
            self.promote_to_float64()
            np.add(values, 0, out=self._values[start:stop])
        self._size = stop

    def promote_to_float64(self) -> None:
        """Convert the buffer to float64, unless its elements already have 64 bits."""
        if self._values.itemsize < _FLOAT64_BYTES:
            float32_values = self._values
            self._values = np.empty(len(float32_values))
            self._values[: self._size] = float32_values[: self._size]

    def finish(self) -> Array:
        """Release the unused capacity, and return the column [rows] without copying it."""
        self._values.resize(self._size, refcheck=False)
        return self._values


class BorrowedColumnBuffer(ColumnBuffer):
    """A buffer that aliases a caller's column, and copies it only if anything else is appended."""

    def __init__(self, borrowed_column: Array) -> None:
        super().__init__(0)
        self._borrowed_column: Array | None = borrowed_column  # It is None after the copy.
        self._borrowed_count = 0
        self._needs_float64 = False

    @property
    def is_64_bit(self) -> bool:
        """Whether the finished column will be float64."""
        return self._needs_float64 or super().is_64_bit

    def append(self, values: Array) -> None:
        """Append `values` [rows], without a copy if they are a view of the borrowed column's next rows."""
        if self._borrowed_column is not None:
            next_rows = self._borrowed_column[self._borrowed_count : self._borrowed_count + len(values)]
            if values.__array_interface__ == next_rows.__array_interface__:
                self._borrowed_count += len(values)
                if values.itemsize == _FLOAT64_BYTES and not self._needs_float64:
                    with np.errstate(over="ignore"):
                        self._needs_float64 = _is_lossy(values.astype(np.float32), values)
                return
            self._copy_borrowed_rows()
        super().append(values)

    def _copy_borrowed_rows(self) -> None:
        """Copy the rows appended so far into an owned buffer, unless that has already been done."""
        borrowed_column = self._borrowed_column
        if borrowed_column is not None:
            self._borrowed_column = None
            self._values = np.empty(len(borrowed_column), np.float64 if self.is_64_bit else np.float32)
            super().append(borrowed_column[: self._borrowed_count])

    def promote_to_float64(self) -> None:
        """Make the finished column float64."""
        self._needs_float64 = True
        super().promote_to_float64()

    def finish(self) -> Array:
        """Return a view of the borrowed column if it has the required dtype, and otherwise a copy."""
        column = self._borrowed_column
        if column is not None and self._needs_float64 == (column.itemsize == _FLOAT64_BYTES):
            return column[: self._borrowed_count]
        self._copy_borrowed_rows()
        return super().finish()


def _is_lossy(converted_values: Array, values: Array) -> bool:
    """Return whether `converted_values` differs from `values` anywhere that is not NaN."""
    return bool(((converted_values != values) & (values == values)).any())


class SparseBuffer:
    """A growable `SparseRows`."""

    def __init__(self, feature_count: int, row_capacity: int, entry_capacity: int) -> None:
        self._feature_count = feature_count
        self._row_lengths = ColumnBuffer(row_capacity, np.int64)
        self._features = ColumnBuffer(entry_capacity, np.uint32)
        self.values = ColumnBuffer(entry_capacity)

    def append(self, rows: SparseRows) -> None:
        """Copy `rows` to the end of the buffer."""
        self._row_lengths.append(np.diff(rows.row_offsets))
        self._features.append(rows.features)
        self.values.append(rows.values)

    def finish(self) -> SparseRows:
        """Release the unused capacity, and return all appended rows."""
        row_offsets = compute_offsets(self._row_lengths.finish())
        return SparseRows(row_offsets, self._features.finish(), self.values.finish(), self._feature_count)


class TableBuilder:
    """Buffers for this rank's features and metadata, which are the other fields of `Table` and `Labels`."""

    def __init__(
        self,
        feature_names: Collection[str],
        roles: Collection[str],
        row_capacity: int,
        entry_capacity: int | None,
        borrowed_columns: Mapping[str, Array],
    ) -> None:
        """The features go to `column_buffers` if `entry_capacity` is None, and otherwise to `sparse_buffer`.

        `borrowed_columns` holds the columns that are already in memory and need no copy, by name.
        """
        self.sparse_buffer: SparseBuffer | None = None
        self.column_buffers: dict[str, ColumnBuffer] = {}
        if entry_capacity is not None:
            self.sparse_buffer = SparseBuffer(len(feature_names), row_capacity, entry_capacity)
        else:
            for name in feature_names:
                if name in borrowed_columns:
                    self.column_buffers[name] = BorrowedColumnBuffer(borrowed_columns[name])
                else:
                    self.column_buffers[name] = ColumnBuffer(row_capacity)
        # Multiple targets share one buffer, in row-major order.
        self._target_count = sum(role.startswith("target") for role in roles)
        fields = {"offset" if role == "exposure" else role.rstrip("_0123456789") for role in roles}
        self._metadata_buffers = {
            field: ColumnBuffer(row_capacity, np.int64 if field in _INTEGER_FIELDS else np.float64)
            for field in {"row_ids", *fields}
        }

    def append_metadata(self, arrays: Mapping[str, Array | None]) -> None:
        """Append `arrays`, which are keyed by the field names of `Table` and `Labels`. None is skipped."""
        for field, values in arrays.items():
            if values is not None:
                self._metadata_buffers[field].append(values.ravel())

    def append_table(self, table: Table) -> None:
        """Append the features and the metadata of all rows of `table`."""
        self.append_metadata(vars(table.labels))
        self.append_metadata({"row_ids": table.row_ids, "split_by": table.split_by, "time": table.time})
        columns = table.columns
        if self.sparse_buffer:
            self.sparse_buffer.append(
                columns if isinstance(columns, SparseRows) else SparseRows.from_columns(columns)
            )
        else:
            for buffer, values in zip(self.column_buffers.values(), cast(list[Array], columns), strict=True):
                buffer.append(values)

    def build_table(self, first_row_id: int, comm: Communicator) -> Table:
        """Return this rank's table, with `first_row_id` added to its row ids.

        This is collective, and gives each column the same dtype on every rank.
        """
        buffers = [self.sparse_buffer.values] if self.sparse_buffer else list(self.column_buffers.values())
        is_64_bit = comm.allreduce(np.array([buffer.is_64_bit for buffer in buffers], np.int32), "max")
        for index in np.flatnonzero(is_64_bit):
            buffers[index].promote_to_float64()
        metadata = {field: buffer.finish() for field, buffer in self._metadata_buffers.items()}
        row_ids = metadata.pop("row_ids")
        row_ids += first_row_id
        split_by = metadata.pop("split_by", None)
        time = metadata.pop("time", None)
        if self._target_count > 1:
            metadata["target"] = metadata["target"].reshape(-1, self._target_count)
        features = (
            self.sparse_buffer.finish() if self.sparse_buffer else [buffer.finish() for buffer in buffers]
        )
        return Table(features, Labels(**metadata), row_ids, split_by, time)
