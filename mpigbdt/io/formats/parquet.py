"""Parquet files. A rank reads the row groups that hold its rows, or receives its rows from the others."""

import base64
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from mpigbdt.io.cells.chunk import Cells, Chunk, TextCells
from mpigbdt.io.formats.arrow import (
    combine_chunks,
    find_data_fields,
    find_nested_columns,
    find_yearly_period_columns,
    to_cells,
    to_year_cells,
)
from mpigbdt.io.formats.base import (
    TYPED_CHUNK_FACTOR,
    WIDE_COLUMN_COUNT,
    ColumnRequest,
    DataFile,
    compute_chunk_row_count,
)
from mpigbdt.io.formats.categorical import Levels, TypedTable, extract_level_orders, find_categorical_types
from mpigbdt.io.formats.read_errors import convert_read_error
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool

_COLUMNS_PER_READ = 16
_MAX_BATCH_ROWS = 2**15
_PAGE_ROW_COUNT = 2**17  # An open column holds about this many rows in its pages.
_MAX_PACKED_BYTES_PER_CELL = 3
_READ_BUFFER_BYTES = 2**16
_MIN_DISTRIBUTION_SPEEDUP = (
    2  # Dividing the columns must save this factor of decoding, to pay for the exchange.
)
_MAX_DISTRIBUTED_CELLS = 2**24  # A rank holds up to three copies of its cells during the exchange.

type _Fields = pa.RecordBatch | dict[str, pa.ChunkedArray]  # Either gives an Arrow array by field name.
type _Batch = tuple[int, _Fields]  # The first element is the row count.


class ParquetFile(DataFile, TypedTable):
    """A Parquet file, with the partition columns that its directories name."""

    format_description = "Parquet"
    is_columnar = True
    _footer = None  # It is cached once this rank has read rows, because a wide file is opened many times.

    def __init__(self, path: str, partition_values: dict[str, str]) -> None:
        """Read the metadata of `path`. `partition_values` holds the value of each partition column."""
        self.path = path
        self.roles = {}
        self._dictionary_fields: list[str] = []
        # `distribute_decoding` stores these rows of some fields.
        self._decoded_rows = range(0)
        self._decoded_fields: dict[str, pa.ChunkedArray] = {}
        try:
            with self._open_file() as file:
                schema = file.schema_arrow
                metadata = file.metadata
                field_indices, self.index_names = find_data_fields(schema)
                self._yearly_period_fields = find_yearly_period_columns(schema)
                self.nested_names = find_nested_columns(schema)
                self.categorical_types = _read_categorical_types(file)
                group_sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        except (OSError, pa.ArrowException, ValueError) as error:
            raise convert_read_error(path, error) from None
        all_field_names = schema.names
        self._field_names = [all_field_names[index] for index in field_indices]
        self._dictionary_fields = [
            name for name in self._field_names if name.strip() in self.categorical_types
        ]
        stored_names = [name.strip() for name in self._field_names]
        self._partition_values = {
            name: value for name, value in partition_values.items() if name not in stored_names
        }
        self.names = [*stored_names, *self._partition_values]
        self._group_offsets = np.cumsum([0, *group_sizes])  # The number of rows before each row group.
        self.row_count = sum(group_sizes)

    def read_level_orders(self, name: str) -> list[Levels]:
        """Return each row group's dictionary. Parquet keeps the declared levels of text columns only."""
        field_names = [self._field_names[self.names.index(name)]]
        try:
            with self._open_file() as file:
                groups = (file.read_row_group(index, field_names) for index in range(file.num_row_groups))
                columns = (group.column(0) for group in groups)
                return extract_level_orders(columns, f"{self.path}: column {name!r}")
        except (OSError, pa.ArrowException, ValueError, KeyError) as error:
            raise convert_read_error(self.path, error) from None

    def _open_file(self) -> pyarrow.parquet.ParquetFile:
        """Open the file with a buffer, so that pages are read on demand instead of a row group at once."""
        return pyarrow.parquet.ParquetFile(
            pa.OSFile(os.fsencode(self.path)),
            metadata=self._footer,
            read_dictionary=self._dictionary_fields,  # This gives int32 indices, where int8 could overflow.
            buffer_size=_READ_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # Nanoseconds would overflow after the year 2262.
        )

    def distribute_decoding(
        self, request: ColumnRequest, rows_by_rank: Sequence[range], comm: Communicator
    ) -> None:
        """Decode some requested columns entirely, and exchange rows with the other ranks, if that is faster.

        A row group can only be decoded from its start, so ranks that share one would repeat each other's
        work. Afterwards, `read_chunks` takes this rank's rows from memory. This is collective.
        """
        field_names = self._get_field_names(request.column_indices, request)
        cells_by_rows = len(field_names) * int(np.diff(self._group_offsets).max(initial=0))
        cells_by_columns = math.ceil(len(field_names) / comm.size) * self.row_count
        is_faster = _MIN_DISTRIBUTION_SPEEDUP * cells_by_columns < cells_by_rows
        if not is_faster or cells_by_columns > _MAX_DISTRIBUTED_CELLS:
            return
        try:
            with self._open_file() as file:
                table = file.read(field_names[comm.rank :: comm.size], use_threads=False)
            if table.num_columns and table.num_rows < self.row_count:
                raise ValueError(self._describe_truncation())
        except (OSError, pa.ArrowException, ValueError, KeyError) as error:
            raise convert_read_error(self.path, error) from None
        stream = pa.BufferOutputStream()
        stream_offsets = [0]
        for rows in rows_by_rank:
            with pa.ipc.new_stream(stream, table.schema) as writer:
                writer.write_table(table.slice(rows.start, len(rows)))
            stream_offsets.append(stream.tell())
        del table
        received, byte_counts = comm.alltoallv(
            np.frombuffer(stream.getvalue(), np.uint8), np.diff(stream_offsets)
        )
        for message in np.split(received, np.cumsum(byte_counts)[:-1]):
            table = pa.ipc.open_stream(pa.py_buffer(message)).read_all()
            self._decoded_fields |= zip(table.column_names, table.columns, strict=True)
        self._decoded_rows = rows_by_rank[comm.rank]

    def read_chunks(self, start: int, stop: int, request: ColumnRequest, pool: ThreadPool) -> Iterator[Chunk]:
        """Yield exactly the rows `start` to `stop`, dividing the requested columns among the threads."""
        names = list(request.column_indices)
        names_by_thread = [names[index :: pool.size] for index in range(min(pool.size, len(names)))]
        readers = [self._read_columns(start, stop, thread_names, request) for thread_names in names_by_thread]
        chunk_start = start
        while chunk_start < stop:
            batches = pool.map(next, readers)
            [row_count] = {batch_row_count for batch_row_count, _ in batches}
            cells = {name: column for _, columns in batches for name, column in columns.items()}
            yield Chunk(row_count, cells, partial(self._format_row_location, chunk_start))
            chunk_start += row_count

    def read_arrow_type(self, column_index: int) -> pa.DataType | None:
        """Return the stored type of a column, or None for a partition column."""
        if column_index >= len(self._field_names):
            return None
        with self._open_file() as file:
            return file.schema_arrow.field(self._field_names[column_index]).type

    def read_arrow_column(self, column_index: int, start: int, stop: int) -> Iterator[pa.Array]:
        """Yield rows `start` to `stop` of a column in its stored type, in batches."""
        field_name = self._field_names[column_index]
        batches = self._iter_file_batches(start, stop, [field_name], _MAX_BATCH_ROWS)
        try:
            while start < stop:
                row_count, fields = next(batches)
                yield fields[field_name]
                start += row_count
        except (OSError, pa.ArrowException, ValueError, KeyError) as error:
            raise convert_read_error(self.path, error) from None

    def _format_row_location(self, chunk_start: int, row_index: int) -> str:
        """Return "PATH, row N", counting from 1, for row `row_index` of the chunk at row `chunk_start`."""
        return f"{self.path}, row {chunk_start + row_index + 1}"

    def _read_columns(
        self, start: int, stop: int, names: list[str], request: ColumnRequest
    ) -> Iterator[tuple[int, dict[str, Cells]]]:
        """Yield the row count and the cells of each batch of rows `start` to `stop` of the columns `names`.

        The caller must stop at row `stop`: asking for more reports the file as truncated.
        """
        field_names = self._get_field_names(names, request)
        chunk_row_count = TYPED_CHUNK_FACTOR * compute_chunk_row_count(len(request.column_indices))
        batch_size = min(chunk_row_count, _MAX_BATCH_ROWS)
        # All threads must take the same source, or their batches would have different bounds.
        is_decoded = self._decoded_rows == range(start, stop) and self._decoded_fields.keys() >= set(
            self._get_field_names(request.column_indices, request)
        )
        iter_batches = self._iter_decoded_batches if is_decoded else self._iter_file_batches
        try:
            for row_count, fields in iter_batches(start, stop, field_names, batch_size):
                yield (
                    row_count,
                    {name: self._convert_column(fields, row_count, name, request) for name in names},
                )
        except (OSError, pa.ArrowException, ValueError, KeyError) as error:
            raise convert_read_error(self.path, error) from None

    def _get_field_names(self, names: Iterable[str], request: ColumnRequest) -> list[str]:
        """Return the fields that store the requested columns `names`. Partition columns have none."""
        column_indices = (request.column_indices[name] for name in names)
        return [self._field_names[index] for index in column_indices if index < len(self._field_names)]

    def _describe_truncation(self) -> str:
        """Return the reason to reject a file whose row groups end early."""
        return f"it has fewer rows than the {self.row_count:,} that its footer declares"

    def _iter_decoded_batches(
        self, start: int, stop: int, field_names: list[str], batch_size: int
    ) -> Iterator[_Batch]:
        """Yield the batches of `field_names` that `distribute_decoding` stored: rows `start` to `stop`."""
        for offset in range(0, stop - start, batch_size):
            fields = {name: self._decoded_fields[name].slice(offset, batch_size) for name in field_names}
            yield min(batch_size, stop - start - offset), fields

    def _iter_file_batches(
        self, start: int, stop: int, field_names: list[str], batch_size: int
    ) -> Iterator[_Batch]:
        """Decode and yield the batches of `field_names` in rows `start` to `stop`."""
        first_group = int(np.searchsorted(self._group_offsets, start, "right")) - 1
        with self._open_file() as file:
            self._footer = file.metadata
            for group_index in range(first_group, len(self._group_offsets) - 1):
                batch_start = int(self._group_offsets[group_index])
                for batch in _read_batches(file, group_index, field_names, batch_size):
                    local_start = max(start, batch_start)
                    local_batch = batch.slice(local_start - batch_start, max(stop - local_start, 0))
                    batch_start += len(batch)
                    if len(local_batch):
                        yield len(local_batch), local_batch
        raise ValueError(self._describe_truncation())

    def _convert_column(self, fields: _Fields, row_count: int, name: str, request: ColumnRequest) -> Cells:
        """Return the cells of the requested column `name` in `fields`, which have `row_count` rows."""
        if name in self._partition_values:
            return TextCells(np.zeros(row_count, np.int32), [self._partition_values[name]], ".")
        field_name = self._field_names[request.column_indices[name]]
        column = fields[field_name]
        if field_name in self._yearly_period_fields and column.type == pa.int64():
            return to_year_cells(combine_chunks(column))
        return to_cells(column, f"{self.path}: column {name!r}", name in request.text_names)


def _read_categorical_types(file: pyarrow.parquet.ParquetFile) -> dict[str, bool]:
    """Return the categorical types that the writer declared. Dictionary encoding alone declares nothing.

    `schema_arrow` restores them for text only, so this reads the writer's Arrow schema or pandas metadata.
    """
    if encoded_schema := (file.metadata.metadata or {}).get(b"ARROW:schema"):
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded_schema)))
        return find_categorical_types(zip(schema.names, schema.types, strict=True))
    return {
        str(column.get("field_name")).strip(): bool((column.get("metadata") or {}).get("ordered"))
        for column in (file.schema_arrow.pandas_metadata or {}).get("columns", [])
        if column.get("pandas_type") == "categorical"
    }


def _read_batches(
    file: pyarrow.parquet.ParquetFile, group_index: int, field_names: list[str], batch_size: int
) -> Iterable[pa.RecordBatch]:
    """Read the fields `field_names` of row group `group_index`, in batches of `batch_size` rows.

    A short and wide row group is loaded entirely, which takes less memory than keeping all of its columns
    open, unless its pages are tightly packed, as those of one-hot columns are.
    """
    group = file.metadata.row_group(group_index)
    is_packed = group.total_byte_size < _MAX_PACKED_BYTES_PER_CELL * group.num_rows * group.num_columns
    if len(field_names) <= WIDE_COLUMN_COUNT or group.num_rows > _PAGE_ROW_COUNT or is_packed:
        return file.iter_batches(batch_size, [group_index], field_names, use_threads=False)
    columns: dict[str, pa.ChunkedArray] = {}
    for start in range(0, len(field_names), _COLUMNS_PER_READ):
        table = file.read_row_group(
            group_index, field_names[start : start + _COLUMNS_PER_READ], use_threads=False
        )
        columns |= zip(table.column_names, table.columns, strict=True)
    return pa.table(columns).combine_chunks().to_batches(batch_size)
