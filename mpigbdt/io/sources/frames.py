"""A table whose rows the ranks hold in memory, concatenated in rank order."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mpigbdt.config import NamedObject, ReadSettings
from mpigbdt.dataset.numbered_names import NumberedNames
from mpigbdt.dataset.schema import Schema
from mpigbdt.errors import InputError
from mpigbdt.io.cells.chunk import Chunk, NumericCells
from mpigbdt.io.formats.categorical import merge_categorical_types
from mpigbdt.io.formats.columns import Column, column_to_cells
from mpigbdt.io.formats.frame import Frame, SparseFrame, SparseTable
from mpigbdt.io.sources.base import TableSource, get_explicit_names, scan_day_first, validate_column_names
from mpigbdt.messages import format_name_list
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.job_log import log_for_job
from mpigbdt.parallel.threads import ThreadPool

_ROWS_PER_DIGEST = 2**16


class _FrameLayout(NamedTuple):
    """The size and the columns of one rank's frame."""

    row_count: int
    entry_count: int
    names: Sequence[str]
    index_names: list[str]
    sparse_names: Sequence[str]
    value_types: dict[str, str]  # The results of `_classify_column` that are not empty, by column name.


class FrameSource(TableSource):
    """The table in the ranks' frames. Constructing it is collective.

    `local_rows` counts within this rank's frame. If all ranks pass the same rows, they are used once.
    """

    def __init__(
        self,
        table: NamedObject,
        settings: ReadSettings,
        schema: Schema | None,
        comm: Communicator,
        pool: ThreadPool,
    ) -> None:
        super().__init__(str(table), settings, schema, comm, pool)
        frame: Frame
        if isinstance(table.value, SparseTable):
            frame = SparseFrame(self.name, table.value, schema.absent_value if schema else 0.0)
        else:
            frame = Frame(self.name, table.value)
        if not isinstance(frame.names, NumberedNames):
            validate_column_names(frame)
        self._frame = frame
        self._day_first_by_column: dict[str, bool] = {}  # It is used only on several ranks.
        self.files = [frame]
        self.names = frame.names
        self.index_names = frame.index_names
        self.sparse_names = frame.sparse_names
        self.row_count = frame.row_count
        self.entry_count = frame.entry_count
        self.local_rows = range(frame.row_count)
        if comm.size > 1:
            layouts = comm.allgather(_get_layout(frame))
            self._unify_columns(layouts)
            self._assign_rows(layouts)
            self._gather_date_orders(layouts[comm.rank].value_types)
            self._merge_declared_types()
        if not self.row_count:
            raise InputError(f"{self.name} has no rows")
        self.borrowed_columns = {
            frame.names[index]: column[self.local_rows.start : self.local_rows.stop]
            for index, column in frame.columns.items()
            if isinstance(column, np.ndarray)
        }

    def _unify_columns(self, layouts: list[_FrameLayout]) -> None:
        """Adopt the columns of the first rank with rows. Raise `InputError` if another such rank differs."""
        nonempty_ranks = [rank for rank, layout in enumerate(layouts) if layout.row_count] or [0]
        first_rank = nonempty_ranks[0]
        first_layout = layouts[first_rank]
        first_type_and_rank: dict[str, tuple[str, int]] = {}
        for rank in nonempty_ranks:
            layout = layouts[rank]
            prefix = f"{self.name} differs between ranks {first_rank} and {rank}"
            if unmatched_names := get_explicit_names(layout.names) ^ get_explicit_names(first_layout.names):
                raise InputError(
                    f"{prefix}: only one has the column {format_name_list(sorted(unmatched_names))}"
                )
            if layout.sparse_names != first_layout.sparse_names:
                raise InputError(
                    f"{prefix}: they have {len(first_layout.sparse_names)} and {len(layout.sparse_names)} "
                    "sparse columns"
                )
            for name, value_type in layout.value_types.items():
                earlier_type, earlier_rank = first_type_and_rank.setdefault(name, (value_type, rank))
                if earlier_type != value_type:
                    raise InputError(
                        f"{self.name}: column {name!r} holds {earlier_type} on rank {earlier_rank} and "
                        f"{value_type} on rank {rank}; give it one type"
                    )
        self.names = first_layout.names
        self.index_names = first_layout.index_names
        self.sparse_names = first_layout.sparse_names
        if not self._frame.row_count:
            self._frame.names = self.names
            self._frame.sparse_names = self.sparse_names

    def _assign_rows(self, layouts: list[_FrameLayout]) -> None:
        """Divide the rows if all ranks hold the same frame, and else concatenate. This is collective."""
        comm = self._comm
        has_equal_lengths = len({layout.row_count for layout in layouts}) == 1
        digests = _iter_block_digests(self._frame)
        if has_equal_lengths and all(len(set(comm.allgather(digest))) == 1 for digest in digests):
            log_for_job(comm, f"Every rank passed the same rows as {self.name}, so they are used once.")
            self.local_rows = self._split_rows_evenly(comm.rank)
        else:
            self.row_count = sum(layout.row_count for layout in layouts)
            self.entry_count = sum(layout.entry_count for layout in layouts)
            self._frame.path = f"{self.name} on rank {comm.rank}"

    def _gather_date_orders(self, value_types: dict[str, str]) -> None:
        """Detect the date order of every text column from the rows of all ranks. This is collective.

        It is done in advance, because a rank that meets an ambiguous date cannot read another rank's rows.
        """
        local_orders = {}
        for name, value_type in value_types.items():
            if value_type == "text" and self._configured_day_first is None:
                with suppress(InputError):  # A column that is not valid UTF-8 can only be ignored.
                    local_orders[name] = self._scan_local_day_first(name)
        for rank_orders in self._comm.allgather(local_orders):
            for name, day_first in rank_orders.items():
                if day_first is not None:
                    self._day_first_by_column.setdefault(name, day_first)

    def _merge_declared_types(self) -> None:
        """Give the frame the declared types of all ranks with rows, so that all plan the same columns.

        This is collective.
        """
        frame = self._frame
        local_types = frame.categorical_types, frame.level_orders, frame.nested_names
        rank_types = self._comm.allgather(local_types if frame.row_count else ({}, {}, []))
        categorical_types, level_orders, nested_names = zip(*rank_types, strict=True)
        frame.categorical_types = merge_categorical_types(categorical_types)
        frame.level_orders = {
            name: [order for orders in level_orders for order in orders.get(name, [])]
            for name in frame.categorical_types
        }
        frame.nested_names = list(dict.fromkeys(chain(*nested_names)))

    def read_chunks(self, names: Collection[str], text_names: Collection[str]) -> Iterator[Chunk]:
        """Yield this rank's rows of the columns `names`, with `text_names` as text."""
        request = self._make_request(self._frame, names, text_names)
        return self._frame.read_chunks(self.local_rows.start, self.local_rows.stop, request, self._pool)

    def _scan_local_day_first(self, name: str) -> bool | None:
        """Return the date order that this rank's rows of column `name` show, or None."""
        return scan_day_first(self.read_chunks([name], [name]), name)

    def _infer_day_first(self, name: str) -> bool | None:
        """Return the date order that the rows of all ranks show for column `name`, or None."""
        return (
            self._day_first_by_column.get(name) if self._comm.size > 1 else self._scan_local_day_first(name)
        )


def _get_layout(frame: Frame) -> _FrameLayout:
    """Return the size and the columns of `frame`, for comparison between ranks."""
    value_types = {
        frame.names[index]: value_type
        for index, column in frame.columns.items()
        if (value_type := _classify_column(column))
    }
    return _FrameLayout(
        frame.row_count, frame.entry_count, frame.names, frame.index_names, frame.sparse_names, value_types
    )


def _classify_column(column: Column) -> str:
    """Return the type of the values in `column`, on which ranks must agree, as a phrase for messages.

    The result is empty for a column that is nested or has only nulls.
    """
    if isinstance(column, np.ndarray):
        return "" if np.isnan(column).all() else "numbers"
    arrow_type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if column.null_count == len(column) or pa.types.is_nested(arrow_type):
        return ""
    if pa.types.is_temporal(arrow_type) and not pa.types.is_duration(arrow_type):
        return "dates"
    if pa.types.is_boolean(arrow_type):
        return "booleans"
    return "text" if "string" in str(arrow_type) or "binary" in str(arrow_type) else "numbers"


def _iter_block_digests(frame: Frame) -> Iterator[bytes]:
    """Yield a SHA-256 digest of each block of rows, so that comparing different frames can stop early."""
    for start in range(0, frame.row_count, _ROWS_PER_DIGEST):
        digest = hashlib.sha256()
        row_slice = slice(start, start + _ROWS_PER_DIGEST)
        for index in sorted(frame.columns, key=frame.names.__getitem__):
            with suppress(InputError):  # An unreadable column can only be ignored.
                cells = column_to_cells(frame.columns[index][row_slice], "", False)
                if isinstance(cells, NumericCells):
                    digest.update(np.where(np.isnan(cells.values), np.nan, cells.values).astype(float))
                else:
                    digest.update(repr(cells.raw_tokens).encode() + cells.codes.tobytes())
        if isinstance(frame, SparseFrame):
            block = frame.sparse_rows.take(row_slice)
            for array in (block.row_offsets, block.features, block.values):
                digest.update(array.data)
        yield digest.digest()
