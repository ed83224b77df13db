"""The base classes of the file formats. Any rank can read any range of a file's rows."""

import itertools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from mpigbdt.compiled.types import Array
from mpigbdt.io.cells.chunk import Chunk
from mpigbdt.io.formats.streams import TextStream
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool

WIDE_COLUMN_COUNT = 64  # With more columns than this, Parquet is read in batches of columns.
TYPED_CHUNK_FACTOR = 4  # Typed columns need no parsing, so their chunks have this many times the rows.
_CHUNK_CELL_COUNT = 2**19
_MIN_CHUNK_COLUMNS = 4  # A narrower table gets the chunk row count of a table of this width.
_MIN_CHUNK_ROWS = 2**10  # With fewer, the overhead per column of a wide table would exceed the parsing time.
_MAX_CHUNK_BYTES = 2**27

# These are the names that pandas, Dask, Spark and Polars give to an unnamed row index, and that CSV readers
# give to it later.
_INDEX_NAME = re.compile(
    r"|Unnamed: 0(\.\d+)*|\.\.\.1|row_nr|__(index_level_\d+|null_dask_index|natural_order)__"
)

type ByteRange = tuple[int, int | None]  # The start and stop offsets. A stop of None is the end of the file.


@dataclass(frozen=True)
class ColumnRequest:
    """The columns to read from a file."""

    column_indices: dict[str, int]  # The index of each column in the file, by its name in the chunks.
    text_names: frozenset[str]  # The columns that must keep their exact tokens. Others may also be text.


def is_index_name(name: str) -> bool:
    """Return whether `name` is empty, or one that a library generates for a stored row index."""
    return _INDEX_NAME.fullmatch(name) is not None


def compute_chunk_row_count(column_count: int) -> int:
    """Return the number of rows in one chunk of text that has `column_count` columns."""
    return max(_CHUNK_CELL_COUNT // max(column_count, _MIN_CHUNK_COLUMNS), _MIN_CHUNK_ROWS)


class DataFile(ABC):
    """One file of a table: its column names, its row count and a reader for its rows."""

    path: str
    format_description: str  # The format and dialect, for messages.
    names: Sequence[str]  # The column names.
    roles: dict[str, str]  # The columns to which the format itself gives a role, by role.
    index_names: list[str]  # The columns that hold a stored row index.
    nested_names: Sequence[str] = ()  # The columns that have several values in a row.
    trailing_empty_row_count: int = 0  # These rows of delimited text are neither read nor in `row_count`.
    is_columnar: bool = False  # Whether some columns can be read without the others.
    has_names: bool = True  # It is False if `names` were generated from the column indices.
    sparse_names: Sequence[str] = ()  # The columns in `Chunk.sparse_rows`.
    entry_count: int = 0  # The number of stored entries in the sparse columns.
    row_count: int = 0  # For delimited text, this is the number of lines.

    @abstractmethod
    def read_chunks(self, start: int, stop: int, request: ColumnRequest, pool: ThreadPool) -> Iterator[Chunk]:
        """Yield the requested columns of rows `start` to `stop`, in order.

        A text file rounds both bounds to block boundaries. Adjacent ranges neither skip nor repeat a row.
        """

    def read_arrow_type(self, column_index: int) -> pa.DataType | None:
        """Return the stored type of a column, or None if the file stores none."""
        return None

    def read_arrow_column(self, column_index: int, start: int, stop: int) -> Iterator[pa.Array]:
        """Yield rows `start` to `stop` of a column that has a stored type, in batches."""
        raise NotImplementedError

    def distribute_decoding(  # noqa: B027
        self, request: ColumnRequest, rows_by_rank: Sequence[range], comm: Communicator
    ) -> None:
        """Decode the requested columns together, if a rank cannot seek to its rows. This is collective."""


class TextFile(DataFile):
    """A text file. A scan finds offsets at which rows start, so that each rank parses only its local rows."""

    def __init__(self, stream: TextStream, data_offset: int) -> None:
        """Prepare to scan `stream`, whose first data row starts at byte `data_offset`."""
        self.path = stream.path
        self.stream = stream
        self.roles = {}
        self.index_names = []
        self._data_offset = data_offset
        # Both arrays have the shape (block_count + 1,), and count the bytes or rows before each block.
        self._byte_offsets: Array = np.array([data_offset])
        self._row_offsets: Array = np.array([0])

    @abstractmethod
    def _scan_block(self, offset: int, block: bytes) -> Any:
        """Return the summary that `index_rows` needs of `block`, the lines that start at byte `offset`."""

    @abstractmethod
    def _parse_block(self, offset: int, block: bytes, request: ColumnRequest) -> Chunk:
        """Parse the requested columns of `block`, the complete rows that start at byte `offset`."""

    @abstractmethod
    def index_rows(self, scans: list[Any]) -> None:
        """Count and locate the rows, from the results of `scan_byte_range` for the entire file, in order."""

    def split_byte_ranges(self, range_size: int) -> list[ByteRange]:
        """Split the data into ranges of `range_size` bytes for parallel scans, if the file is seekable."""
        if not self.stream.is_seekable:
            return [(self._data_offset, None)]
        starts = range(self._data_offset, os.path.getsize(self.path), range_size)
        return [(start, start + range_size) for start in starts]

    def scan_byte_range(self, byte_range: ByteRange, block_size: int) -> list[Any]:
        """Scan the lines that start in `byte_range`, in blocks of about `block_size` bytes.

        Return the stop offset and the result of `_scan_block` for each block.
        """
        start, stop = byte_range
        blocks = self.stream.read_blocks(start, stop, block_size, may_start_in_line=start > self._data_offset)
        return [(offset + len(block), self._scan_block(offset, block)) for offset, block in blocks]

    def _set_block_bounds(self, byte_stops: list[int], row_stops: list[int]) -> None:
        """Store the byte offset and the row index at which each block ends, and set `row_count`."""
        self._byte_offsets = np.array([self._data_offset, *byte_stops])
        self._row_offsets = np.array([0, *row_stops])
        self.row_count = int(self._row_offsets[-1])

    def read_chunks(self, start: int, stop: int, request: ColumnRequest, pool: ThreadPool) -> Iterator[Chunk]:
        """Yield the blocks that start in rows `start` to `stop`, parsing one chunk per thread at a time."""
        spans = self.stream.read_spans(self._find_chunk_offsets(start, stop, pool.size))
        while span_batch := list(itertools.islice(spans, pool.size)):
            yield from pool.map(lambda span: self._parse_block(*span, request), span_batch)

    def _find_chunk_offsets(self, start: int, stop: int, thread_count: int) -> list[int]:
        """Group the blocks that start in rows `start` to `stop` into chunks, and return their byte bounds."""
        block_index, stop_block_index = np.searchsorted(self._row_offsets, [start, stop]).tolist()
        rows_per_thread = max((stop - start) // thread_count + 1, _MIN_CHUNK_ROWS)
        chunk_row_count = min(compute_chunk_row_count(len(self.names)), rows_per_thread)
        chunk_offsets = [int(self._byte_offsets[block_index])]
        while block_index < stop_block_index:
            stop_by_rows = np.searchsorted(
                self._row_offsets, self._row_offsets[block_index] + chunk_row_count
            )
            stop_by_bytes = np.searchsorted(self._byte_offsets, chunk_offsets[-1] + _MAX_CHUNK_BYTES)
            block_index = int(min(stop_by_rows, stop_by_bytes, stop_block_index))
            chunk_offsets.append(int(self._byte_offsets[block_index]))
        return chunk_offsets

    def _reread_block(self, offset: int, byte_count: int) -> bytes:
        """Read `byte_count` bytes at `offset` again, to locate a row for an error message."""
        [(_, block)] = self.stream.read_spans([offset, offset + byte_count])
        return block
