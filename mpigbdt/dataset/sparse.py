"""The sparse columns, which store only their nonzero entries: by column, and as bin indices by row."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.kernel import helper, kernel
from mpigbdt.compiled.sorting import argsort_stable
from mpigbdt.compiled.types import Array, Bools, FeatureValues, Floats, Ints, Ints2D, UInt32s, UInt32s2D
from mpigbdt.dataset.bin_edges import (
    MAX_FLOAT,
    compute_midpoint,
    compute_quantile_edges,
    count_distinct_values,
    draw_sample_mask,
)
from mpigbdt.dataset.table import Reals, SparseRows, compute_offsets
from mpigbdt.errors import InputError
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.layouts import partition_by_cost

# These flags are the low `FLAG_BITS` bits of a bin descriptor.
MISSING_FLAG = 1  # The bin has the missing values.
MIXED_FLAG = 2  # The bin has more than one distinct value.
POSITIVE_FLAG = 4  # The bin's values are greater than zero.
FLAG_BITS = 3
# A mixed bin has at most this many entries, or the square root of its column's entry count if that is more.
_MIN_BIN_CAPACITY = 16
_MAX_RANK_ENTRIES = 2**32 - 1  # Entry indices are uint32.


class ColumnEntries(NamedTuple):
    """The nonzero entries of some columns, in compressed sparse column format."""

    column_offsets: Array  # [columns + 1]
    rows: Array
    values: Array


class SparseColumns(NamedTuple):
    """This rank's sparse columns, in compressed sparse column format, and their bins.

    A column has its training entries, sorted by value with NaN first, and then its validation entries.
    For the hist method, a training value is the upper edge of its hist bin, or 0 in the bin of the zeros.
    The bins here are coarser. A column's bins have first the missing values, then the negative values in
    ascending order, and then the positive values in descending order.
    """

    first_column: int  # The global index of this rank's first sparse column.
    column_offsets: Ints  # [columns + 1]
    train_stops: Ints  # For each column, the end of its training entries.
    rows: UInt32s
    values: Floats
    bin_descriptors: UInt32s  # For each bin, `(local column index << FLAG_BITS) + flags`.
    bin_ranges: UInt32s2D  # [bins, 2]: the start and the stop of the bin's entries.
    zero_edges: Floats  # For the hist method, the upper edge of each column's bin of the zeros.


class RowBins(NamedTuple):
    """The bin indices of each training row. They are divided by column into one part per thread."""

    row_offsets: Ints2D  # [parts, rows + 1]: offsets into `bins`.
    bins: UInt32s
    part_offsets: Ints  # [parts + 1]: the first bin index of each part.


def extract_column_entries(columns: list[Array] | SparseRows, feature_indices: Array) -> ColumnEntries:
    """Return the nonzero entries of the features `feature_indices` of `columns`, in that order."""
    if not isinstance(columns, SparseRows):
        rows_by_column = [np.flatnonzero(columns[index]).astype(np.uint32) for index in feature_indices]
        values_by_column = [
            columns[index][rows] for index, rows in zip(feature_indices, rows_by_column, strict=True)
        ]
        column_offsets = np.cumsum([0, *map(len, rows_by_column)])
        return ColumnEntries(column_offsets, np.concatenate(rows_by_column), np.concatenate(values_by_column))
    column_offsets = compute_offsets(count_entries(columns)[feature_indices])
    write_offsets = np.full(columns.width, -1)
    write_offsets[feature_indices] = column_offsets[:-1]
    rows = np.empty(column_offsets[-1], np.uint32)
    values = np.empty(column_offsets[-1], columns.values.dtype)
    _transpose_entries(columns.row_offsets, columns.features, columns.values, write_offsets, rows, values)
    return ColumnEntries(column_offsets, rows, values)


def count_entries(columns: list[Array] | SparseRows) -> Array:
    """Return the number of nonzero values of each feature in this rank's rows. NaN counts as nonzero."""
    if not isinstance(columns, SparseRows):
        return np.array([np.count_nonzero(column) for column in columns], np.int64)
    entry_counts = np.zeros(columns.width, np.int64)
    np.add.at(entry_counts, columns.features, 1)
    return entry_counts


@kernel
def _transpose_entries(
    row_offsets: Ints,
    features: UInt32s,
    values: Reals,
    write_offsets: Ints,
    output_rows: UInt32s,
    output_values: Reals,
) -> None:
    """Copy row-major entries to the column-major output arrays.

    `write_offsets` [features] has each feature's next output index and is advanced. A feature whose
    offset is -1 is skipped.
    """
    for row in range(row_offsets.size - 1):
        for entry in range(row_offsets[row], row_offsets[row + 1]):
            offset = write_offsets[features[entry]]
            if offset >= 0:
                output_rows[offset] = row
                output_values[offset] = values[entry]
                write_offsets[features[entry]] = offset + 1


def build_sparse_columns(
    table_entries: list[ColumnEntries],
    local_row_counts: Sequence[int],
    column_costs: Array,
    first_column: int,
    row_ids: Array,
    max_bins: int | None,
    comm: Communicator,
) -> SparseColumns:
    """Send each sparse column to one rank, and sort and bin it there. This is collective.

    Args:
        table_entries: This rank's entries of each table. The list is emptied, to free its memory.
        local_row_counts: This rank's row count in each table.
        column_costs: The relative cost of each column, by which the ranks divide the columns.
        first_column: The global index of the first sparse column.
        row_ids: The ids of the training rows of all ranks.
        max_bins: The hist method's limit, or None for the exact method.
    """
    rank_offsets = partition_by_cost(column_costs, comm.size).tolist()
    fragments: list[ColumnEntries] = []  # It is ordered by table, and then by source rank.
    while table_entries:
        fragments += comm.alltoall(_split_by_column(table_entries.pop(0), rank_offsets))
    fragment_row_offsets = compute_offsets(np.transpose(comm.allgather(local_row_counts)).ravel())
    column_offsets = np.sum([fragment.column_offsets for fragment in fragments], axis=0)
    entry_count = column_offsets[-1]
    if entry_count > _MAX_RANK_ENTRIES:
        raise InputError(
            f"data.train and data.valid put {entry_count:,} sparse entries on one rank, and the limit is "
            f"{_MAX_RANK_ENTRIES:,}: use more ranks"
        )
    train_entry_counts = np.diff(sum(fragment.column_offsets for fragment in fragments[: comm.size]))
    train_stops = column_offsets[:-1] + train_entry_counts
    rows = np.empty(entry_count, np.uint32)
    values = np.empty(entry_count)
    write_offsets = column_offsets[:-1].copy()
    for row_offset in fragment_row_offsets[:-1]:
        _append_entries(*fragments.pop(0), row_offset, write_offsets, rows, values)
    _sort_columns(column_offsets, train_stops, rows, values)

    zero_edges = np.empty(len(train_stops) if max_bins else 0)
    if max_bins:
        sample_mask = draw_sample_mask(row_ids, len(row_ids), max_bins)
        sample_size = len(row_ids) if sample_mask is None else int(sample_mask.sum())
        needs_quantiles = _quantize_by_distinct_values(
            column_offsets, train_stops, values, max_bins, zero_edges
        )
        for column in np.flatnonzero(needs_quantiles):
            train_range = slice(column_offsets[column], train_stops[column])
            train_values = values[train_range]
            sample = train_values if sample_mask is None else train_values[sample_mask[rows[train_range]]]
            zero_edges[column] = _quantize_by_quantiles(
                train_values, sample, sample_size - len(sample), max_bins
            )
    bin_descriptors, bin_ranges = _build_bins(column_offsets, train_stops, values)
    first_column += rank_offsets[comm.rank]
    return SparseColumns(
        first_column, column_offsets, train_stops, rows, values, bin_descriptors, bin_ranges, zero_edges
    )


def _split_by_column(entries: ColumnEntries, part_offsets: list[int]) -> list[ColumnEntries]:
    """Return a view of `entries` for each range of columns between consecutive `part_offsets`."""
    parts = []
    for start, stop in pairwise(part_offsets):
        offsets = entries.column_offsets[start : stop + 1]
        entry_range = slice(offsets[0], offsets[-1])
        parts.append(
            ColumnEntries(offsets - offsets[0], entries.rows[entry_range], entries.values[entry_range])
        )
    return parts


@kernel
def _append_entries(
    column_offsets: Ints,
    rows: UInt32s,
    values: FeatureValues,
    row_offset: int,
    write_offsets: Ints,
    output_rows: UInt32s,
    output_values: Floats,
) -> None:
    """Copy each column's entries to the output arrays at `write_offsets` [columns], and advance those.

    `row_offset` is added to the rows, and -inf becomes `-MAX_FLOAT`.
    """
    for column in range(write_offsets.size):
        for entry in range(column_offsets[column], column_offsets[column + 1]):
            output_rows[write_offsets[column]] = row_offset + rows[entry]
            output_values[write_offsets[column]] = -MAX_FLOAT if values[entry] == -np.inf else values[entry]
            write_offsets[column] += 1


@kernel
def _sort_columns(starts: Ints, stops: Ints, rows: UInt32s, values: Floats) -> None:
    """Sort each column's entries from `starts[column]` to `stops[column]` by value, NaN first, in place."""
    max_entry_count = 0
    for column in range(stops.size):
        max_entry_count = max(max_entry_count, stops[column] - starts[column])
    keys = np.empty(max_entry_count)
    order = np.empty(max_entry_count, np.int64)
    scratch = np.empty(max_entry_count, np.int64)
    for column in range(stops.size):
        start = starts[column]
        entry_count = stops[column] - start
        is_sorted = True
        for index in range(entry_count):
            keys[index] = -np.inf if np.isnan(values[start + index]) else values[start + index]
            is_sorted &= keys[max(index - 1, 0)] <= keys[index]
        if not is_sorted:
            argsort_stable(keys, order, scratch, entry_count)
            for index in range(entry_count):
                key = keys[order[index]]
                values[start + index] = key if key > -np.inf else np.nan
                scratch[index] = rows[start + order[index]]
            for index in range(entry_count):
                rows[start + index] = scratch[index]


@kernel
def _quantize_by_distinct_values(
    starts: Ints, stops: Ints, values: Floats, max_bins: int, zero_edges: Floats
) -> Bools:
    """Replace values by their bins' upper edges, in each column with at most `max_bins` distinct values.

    A column is the sorted range of `values` from `starts[column]` to `stops[column]`, plus implicit zeros.
    The upper edge for zero goes to `zero_edges`. Return the mask of the columns that have more distinct
    values, which are unchanged.
    """
    exceeds_max_bins = np.empty(stops.size, np.bool_)
    for column in range(stops.size):
        column_values = values[starts[column] : stops[column]]
        distinct_count = 1
        previous_value = 0.0
        for value in column_values:
            distinct_count += value != previous_value and value == value
            previous_value = value
        exceeds_max_bins[column] = distinct_count > max_bins
        if exceeds_max_bins[column]:
            continue
        greater_value = np.nan
        edge = np.nan
        zero_edges[column] = np.nan
        # The scan descends. Its extra step at -1 sets the zero edge if all values are positive.
        for index in range(column_values.size - 1, -2, -1):
            value = column_values[index] if index >= 0 else np.nan
            if not value > 0 and np.isnan(zero_edges[column]):
                zero_edges[column] = (
                    np.inf if np.isnan(greater_value) else compute_midpoint(0.0, greater_value)
                )
                greater_value = 0.0
            if np.isnan(value):
                break
            if value != greater_value:
                edge = np.inf if np.isnan(greater_value) else compute_midpoint(value, greater_value)
                greater_value = value
            column_values[index] = edge
    return exceeds_max_bins


def _quantize_by_quantiles(values: Array, sample: Array, zero_count: int, max_bins: int) -> float:
    """Replace one column's sorted `values` by their bins' upper edges, and return the upper edge for zero.

    The edges are those that a dense column gets from `sample` plus `zero_count` zeros. Values in the bin
    of the zeros become 0.
    """
    distinct_values, counts = count_distinct_values(sample[~np.isnan(sample)])
    zero_index = np.searchsorted(distinct_values, 0)
    distinct_values = np.insert(distinct_values, zero_index, 0)
    counts = np.insert(counts, zero_index, zero_count)
    upper_edges = np.append(compute_quantile_edges(distinct_values, counts, max_bins), np.inf)
    zero_edge = upper_edges[np.searchsorted(upper_edges, 0)]
    present_values = values[np.isnan(values).sum() :]
    present_values[:] = upper_edges[np.searchsorted(upper_edges, present_values)]
    present_values[present_values == zero_edge] = 0
    return zero_edge


@kernel
def _build_bins(starts: Ints, stops: Ints, values: Floats) -> tuple[Array, Array]:
    """Divide each column's sorted `values` into bins, and return their descriptors and entry ranges.

    A column extends from `starts[column]` to `stops[column]`. See `SparseColumns` for the results.
    """
    descriptors = np.empty(0, np.uint32)
    ranges = np.empty((0, 2), np.uint32)
    # The first pass counts the bins, and the second pass stores them.
    for is_second_pass in range(2):
        bin_count = 0
        for column in range(stops.size):
            start = starts[column]
            stop = stops[column]
            capacity = max(_MIN_BIN_CAPACITY, int(math.sqrt(stop - start)))
            while start < stop:
                is_positive = values[start] >= 0
                if is_positive and not values[stop - 1]:
                    break
                bin_size, is_mixed = _measure_next_bin(
                    values[start:stop][:: -1 if is_positive else 1], capacity
                )
                bin_start = stop - bin_size if is_positive else start
                if is_second_pass:
                    flags = (
                        MISSING_FLAG * np.isnan(values[bin_start])
                        + MIXED_FLAG * is_mixed
                        + POSITIVE_FLAG * is_positive
                    )
                    descriptors[bin_count] = (column << FLAG_BITS) + flags
                    ranges[bin_count, 0] = bin_start
                    ranges[bin_count, 1] = bin_start + bin_size
                if is_positive:
                    stop = bin_start
                else:
                    start += bin_size
                bin_count += 1
        if not is_second_pass:
            descriptors = np.empty(bin_count, np.uint32)
            ranges = np.empty((bin_count, 2), np.uint32)
    return descriptors, ranges


@helper
def _measure_next_bin(values: Array, capacity: int) -> tuple[int, bool]:
    """Return how many leading sorted `values` form one bin, and whether they have several distinct values.

    A bin consists of runs of equal values with one sign. Only a single run may exceed `capacity`.
    """
    bin_size = 0
    run_count = 0
    while bin_size < values.size and (not bin_size or values[bin_size] * np.sign(values[0]) > 0):
        run_stop = bin_size + 1
        while run_stop < values.size and (
            values[run_stop] == values[bin_size] or np.isnan(values[run_stop]) & np.isnan(values[bin_size])
        ):
            run_stop += 1
        if bin_size and run_stop > capacity:
            break
        bin_size = run_stop
        run_count += 1
    return bin_size, run_count > 1


def build_row_bins(sparse: SparseColumns, row_count: int, part_count: int) -> RowBins:
    """List the bins of each of `row_count` training rows, in `part_count` parts of about equal size."""
    column_costs = sparse.train_stops - sparse.column_offsets[:-1] + 1
    first_columns = partition_by_cost(column_costs, part_count)
    part_offsets = np.searchsorted(sparse.bin_descriptors, first_columns << FLAG_BITS)
    row_offsets = np.zeros((part_count, row_count + 1), np.int64)
    bins = _group_bins_by_row(sparse, part_offsets, row_offsets)
    return RowBins(row_offsets, bins, part_offsets)


@kernel
def _group_bins_by_row(sparse: SparseColumns, part_offsets: Ints, row_offsets: Ints2D) -> UInt32s:
    """Return `RowBins.bins` by a counting sort, and fill the zeroed `row_offsets` [parts, rows + 1]."""
    entry_count = 0
    for part in range(len(row_offsets)):
        for bin_index in range(part_offsets[part], part_offsets[part + 1]):
            for row in sparse.rows[sparse.bin_ranges[bin_index, 0] : sparse.bin_ranges[bin_index, 1]]:
                row_offsets[part, row] += 1
        for row in range(row_offsets.shape[1]):
            entry_count += row_offsets[part, row]
            row_offsets[part, row] = entry_count
    bins = np.empty(entry_count, np.uint32)
    for part in range(len(row_offsets)):
        for bin_index in range(part_offsets[part + 1] - 1, part_offsets[part] - 1, -1):
            for row in sparse.rows[sparse.bin_ranges[bin_index, 0] : sparse.bin_ranges[bin_index, 1]]:
                row_offsets[part, row] -= 1
                bins[row_offsets[part, row]] = bin_index
    return bins


@kernel
def filter_row_bins(source: RowBins, bin_mask: Bools, target: RowBins) -> None:
    """Copy to `target` the bin indices in `source` for which `bin_mask` [bins] is true.

    `target.bins` needs a capacity of one more element than is copied.
    """
    entry_count = 0
    for part in range(len(source.row_offsets)):
        for row in range(source.row_offsets.shape[1] - 1):
            target.row_offsets[part, row] = entry_count
            for bin_index in source.bins[source.row_offsets[part, row] : source.row_offsets[part, row + 1]]:
                target.bins[entry_count] = bin_index
                entry_count += bin_mask[bin_index]  # This avoids an unpredictable branch.
        target.row_offsets[part, -1] = entry_count
