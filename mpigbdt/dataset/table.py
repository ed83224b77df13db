"""A table in memory, as numbers. Each rank holds a slice of its rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import numpy as np

from mpigbdt.compiled.kernel import kernel
from mpigbdt.compiled.types import Array, ArraySpec, Ints, UInt32s
from mpigbdt.parallel.communicator import Communicator

Reals = Annotated[Array, ArraySpec([np.float32, np.float64])]


@dataclass(frozen=True)
class Labels:
    """The per-row arrays that losses and metrics read. An optional array is None on all ranks or on none.

    All arrays are float64, except `group`.
    """

    # The number, or the index in `Schema.classes`, or NaN for a row that is only predicted.
    # Multiple targets are [rows, targets], with NaN for a missing value.
    target: Array
    weight: Array | None = None  # The reader drops the rows of weight 0.
    offset: Array | None = None  # `data.offset` plus the logarithm of `data.exposure`.
    group: Array | None = None  # The int64 id of the row's query.
    event: Array | None = None  # It is 1 if the target is the time of the event, and 0 if it is censored.

    def __len__(self) -> int:
        return len(self.target)

    def take(self, rows: Array | slice) -> Labels:
        """Return the labels of `rows`, which is a slice, a mask or an array of indices."""
        return self.map_arrays(lambda array: array[rows])

    def map_arrays(self, transform: Callable[[Array], Array]) -> Labels:
        """Return the labels that result from applying `transform` to each array that is not None."""
        return Labels(**{name: transform(array) for name, array in vars(self).items() if array is not None})


class SparseRows(NamedTuple):
    """All features of a table, in compressed sparse row format. They are numeric, and NaN is missing."""

    row_offsets: Ints  # [rows + 1]: offsets into `features` and `values`.
    features: UInt32s  # The feature indices, which ascend within a row.
    values: Reals  # They are never zero. They are float32 if that is lossless on all ranks.
    width: int  # The number of features.

    @classmethod
    def from_columns(cls, columns: list[Array]) -> SparseRows:
        """Convert dense columns, each of shape [rows]."""
        matrix = np.stack(columns, axis=1)
        rows, features = matrix.nonzero()
        row_offsets = rows.searchsorted(np.arange(len(matrix) + 1))
        return cls(row_offsets, features.astype(np.uint32), matrix[rows, features], len(columns))

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(self.row_offsets) - 1

    def to_dense(self, absent_value: float = 0.0) -> Array:
        """Convert to a dense matrix [features, rows], with `absent_value` where there is no entry."""
        matrix = np.zeros((self.width, self.row_count), self.values.dtype)
        if absent_value:
            matrix.fill(absent_value)
        matrix[self.features, np.repeat(np.arange(self.row_count), np.diff(self.row_offsets))] = self.values
        return matrix

    def take(self, rows: Array | slice) -> SparseRows:
        """Return `rows`: a view for a slice, or a copy for a mask or an array of indices."""
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(self.row_count)
            row_offsets = self.row_offsets[start : stop + 1]
            entries = slice(self.row_offsets[start], self.row_offsets[stop])
            return SparseRows(
                row_offsets - row_offsets[0], self.features[entries], self.values[entries], self.width
            )
        row_indices = np.arange(self.row_count)[rows]
        row_offsets = compute_offsets(np.diff(self.row_offsets)[row_indices])
        features = np.empty(row_offsets[-1], self.features.dtype)
        values = np.empty(row_offsets[-1], self.values.dtype)
        result = SparseRows(row_offsets, features, values, self.width)
        _copy_rows(self, row_indices, result)
        return result

    def redistribute_rows(self, redistribute: Callable[[Array], Array], comm: Communicator) -> SparseRows:
        """Move the rows between ranks as `redistribute` moves an array [local rows]. This is collective."""
        # Each rank finds the origin of its new rows, and requests them from there.
        source_ranks = redistribute(np.full(self.row_count, comm.rank))
        source_rows = redistribute(np.arange(self.row_count))
        request_order = np.argsort(source_ranks, kind="stable")
        request_counts = np.bincount(source_ranks, minlength=comm.size)
        requested_rows, send_row_counts = comm.alltoallv(source_rows[request_order], request_counts)
        outgoing = self.take(requested_rows)
        send_entry_counts = np.diff(outgoing.row_offsets[compute_offsets(send_row_counts)])
        row_lengths, _ = comm.alltoallv(np.diff(outgoing.row_offsets), send_row_counts)
        features, _ = comm.alltoallv(outgoing.features, send_entry_counts)
        values, _ = comm.alltoallv(outgoing.values, send_entry_counts)
        del outgoing  # This frees its memory before the next copy.
        received = SparseRows(compute_offsets(row_lengths), features, values, self.width)
        return received.take(np.argsort(request_order)) if comm.size > 1 else received


@kernel
def _copy_rows(source: SparseRows, row_indices: Ints, target: SparseRows) -> None:
    """Copy the entries of the rows `row_indices` of `source` to `target`, whose row offsets are set."""
    for target_row in range(row_indices.size):
        shift = source.row_offsets[row_indices[target_row]] - target.row_offsets[target_row]
        for entry in range(target.row_offsets[target_row], target.row_offsets[target_row + 1]):
            target.features[entry] = source.features[entry + shift]
            target.values[entry] = source.values[entry + shift]


def compute_offsets(sizes: Array) -> Array:
    """Return the int64 prefix sums of `sizes`, starting with 0 and ending with the total."""
    return np.cumulative_sum(sizes, dtype=np.int64, include_initial=True)


type Features = Array | list[Array] | SparseRows  # A matrix [rows, features], or a form of `Table.columns`.


def take_rows(features: Features, rows: Array | slice) -> Features:
    """Return the `rows` (a slice, a mask or indices) of `features`, in the same representation."""
    if isinstance(features, list):
        return [column[rows] for column in features]
    return features.take(rows) if isinstance(features, SparseRows) else features[rows]


def extract_column(features: list[Array] | SparseRows, feature_index: int) -> Array:
    """Return the dense values [rows] of one feature."""
    if isinstance(features, list):
        return features[feature_index]
    entries = np.flatnonzero(features.features == feature_index)
    column = np.zeros(features.row_count, features.values.dtype)
    column[features.row_offsets.searchsorted(entries, "right") - 1] = features.values[entries]
    return column


def ensure_owned_array(column: Array) -> Array:
    """Return `column` if it owns its memory, or else a copy that kernels accept.

    A view of a user's array may be strided or read-only, and may contain -0.0, which the copy has as 0.0.
    """
    return column if column.flags.owndata else column + 0


def count_rows(features: Features) -> int:
    """Return the number of rows of `features`."""
    if isinstance(features, SparseRows):
        return features.row_count
    return len(features[0] if isinstance(features, list) else features)


@dataclass
class Table:
    """This rank's rows. The slices of all ranks, in rank order, form the complete table in order."""

    # The features, as float32 if that is lossless. A column may be a view: see `ensure_owned_array`.
    columns: list[Array] | SparseRows
    labels: Labels
    row_ids: Array  # The ascending int64 index of each row in all files, before any row was dropped.
    split_by: Array | None = None  # The int64 id of the row's group, which a holdout does not divide.
    time: Array | None = None  # The float64 values of `data.time`.
    # The text columns that `predict --keep` copies, by name.
    passthrough_columns: dict[str, Array] = field(default_factory=dict, kw_only=True)

    def __len__(self) -> int:
        return len(self.row_ids)

    def select_metadata(self, rows: Array | slice = slice(None)) -> Table:
        """Return a table without features that has the labels, ids, groups and times of `rows`."""
        return self.map_metadata(lambda array: array[rows], [])

    def redistribute_rows(self, redistribute: Callable[[Array], Array], comm: Communicator) -> Table:
        """Return this rank's table after `redistribute` has moved every per-row array between ranks.

        To save memory, this table loses its features. This is collective.
        """
        columns = self.columns
        self.columns = []
        if isinstance(columns, SparseRows):
            return self.map_metadata(redistribute, columns.redistribute_rows(redistribute, comm))
        for index, column in enumerate(columns):
            columns[index] = redistribute(column)  # The reader gives a column one dtype on all ranks.
        return self.map_metadata(redistribute, columns)

    def map_metadata(self, transform: Callable[[Array], Array], columns: list[Array] | SparseRows) -> Table:
        """Return a table of `columns`, with `transform` applied to the labels, ids, groups and times."""
        labels = self.labels.map_arrays(transform)
        row_ids = transform(self.row_ids)
        split_by = None if self.split_by is None else transform(self.split_by)
        time = None if self.time is None else transform(self.time)
        return Table(columns, labels, row_ids, split_by, time)
