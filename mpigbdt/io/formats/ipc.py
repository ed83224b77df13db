"""Arrow IPC files and streams, including Feather. A rank reads only the batches that hold its rows."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from mpigbdt.io.cells.chunk import Cells
from mpigbdt.io.formats.arrow import (
    combine_chunks,
    find_data_fields,
    find_nested_columns,
    find_yearly_period_columns,
    to_cells,
    to_year_cells,
)
from mpigbdt.io.formats.categorical import Levels, TypedTable, extract_level_orders, find_categorical_types
from mpigbdt.io.formats.columns import ColumnFile, RowReader

_FILE_MAGIC = b"ARROW1"  # A stream lacks it.


class ArrowFile(ColumnFile, TypedTable):
    """An Arrow IPC file or stream."""

    format_description = "Arrow"
    is_columnar = True

    def _read_metadata(self) -> tuple[list[str], int]:
        """Return the column names and the row count, which is counted from the batches of one column."""
        with self._open_batches([]) as (schema, _, _):
            self._field_indices, self.index_names = find_data_fields(schema)
            self._yearly_period_fields = find_yearly_period_columns(schema)
            self.nested_names = find_nested_columns(schema)
            self.categorical_types = find_categorical_types(zip(schema.names, schema.types, strict=True))
        with self._open_batches(self._field_indices[:1]) as (_, batch_count, read_batch):
            batch_sizes = [len(read_batch(index)) for index in range(batch_count)]
        self._batch_offsets = np.cumsum([0, *batch_sizes])  # The number of rows before each batch.
        field_names = schema.names
        return [field_names[index] for index in self._field_indices], sum(batch_sizes)

    def read_level_orders(self, name: str) -> list[Levels]:
        """Return each distinct dictionary that the batches have for the ordered column `name`."""
        field_index = self._field_indices[self.names.index(name)]
        with self._wrap_read_errors(), self._open_batches([field_index]) as (_, batch_count, read_batch):
            columns = [read_batch(index).column(0) for index in range(batch_count)]
            for column in columns:
                column.validate(full=True)
            return extract_level_orders(columns, f"{self.path}: column {name!r}")

    @contextmanager
    def _open_batches(
        self, field_indices: list[int]
    ) -> Iterator[tuple[pa.Schema, int, Callable[[int], pa.RecordBatch]]]:
        """Yield the schema of the fields at `field_indices`, the batch count, and a reader of one batch.

        Empty `field_indices` give the schema of all fields, and no batches of a stream.
        """
        options = pa.ipc.IpcReadOptions(included_fields=field_indices, use_threads=False)
        with pa.memory_map(os.fsencode(self.path)) as file:
            if file.read_at(len(_FILE_MAGIC), 0) == _FILE_MAGIC:
                reader = pa.ipc.open_file(file, options=options)
                yield reader.schema, reader.num_record_batches, reader.get_batch
            else:  # A stream has no index of its batches.
                reader = pa.ipc.open_stream(file, options=options)
                batches = list(reader) if field_indices else []
                yield reader.schema, len(batches), batches.__getitem__

    @contextmanager
    def _open_reader(self, column_indices: list[int], row_range: range) -> Iterator[RowReader]:
        """Open a reader of the columns at `column_indices`, for any slice of rows."""
        requested_fields = [self._field_indices[index] for index in column_indices]
        included_fields = sorted(set(requested_fields))
        batch_offsets = self._batch_offsets
        with self._open_batches(included_fields) as (schema, _, read_batch):

            @lru_cache(1)
            def read_validated_batch(batch_index: int) -> pa.RecordBatch:
                """Read and validate a batch, because Arrow does not check the offsets in a file."""
                batch = read_batch(batch_index)
                batch.validate(full=True)
                return batch

            def read_rows(rows: slice) -> list[pa.ChunkedArray]:
                """Return `rows` of each requested column."""
                start_batch = int(batch_offsets.searchsorted(rows.start, "right")) - 1
                stop_batch = batch_offsets.searchsorted(rows.stop)
                table = pa.Table.from_batches(
                    map(read_validated_batch, range(start_batch, stop_batch)), schema
                )
                table = table.slice(rows.start - batch_offsets[start_batch], rows.stop - rows.start)
                columns_by_field = dict(zip(included_fields, table.columns, strict=True))
                return [columns_by_field[field_index] for field_index in requested_fields]

            yield read_rows

    def _convert_column(self, column: Any, name: str, as_text: bool) -> Cells:
        """Convert rows of the column `name` to cells. pandas periods and intervals are read as in Parquet."""
        if name in self._yearly_period_fields and column.type == pa.int64():
            return to_year_cells(combine_chunks(column))
        return to_cells(column, f"{self.path}: column {name!r}", as_text)
