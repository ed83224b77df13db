"""The dense columns, which store a code for every row. They are binned and presorted once per job."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from numba import uint64

from mpigbdt.compiled.kernel import inlined, kernel
from mpigbdt.compiled.sorting import argsort_stable
from mpigbdt.compiled.types import (
    Array,
    ArraySpec,
    Bools,
    FeatureValues,
    Floats,
    Floats2D,
    Ints,
    UInt32s,
    UInt32s2D,
)
from mpigbdt.dataset.bin_edges import MAX_FLOAT, MAX_SINGLE_VALUE_BINS, NUMERIC, map_to_codes
from mpigbdt.dataset.table import compute_offsets
from mpigbdt.parallel.layouts import Layout
from mpigbdt.parallel.memory import release_freed_memory

# These constants determine `Bins.min_category_rows`: see `_compute_min_category_rows`.
_MAX_UNRESTRICTED_CATEGORIES = 31
_CATEGORIES_PER_REQUIRED_ROW = 4
_MAX_REQUIRED_CATEGORY_ROWS = 10.0

_SORT_KEY_CODE_SHIFT = 47
_MAX_UINT8_CODES = 256
_BATCH_VALUE_COUNT = 2**18  # The values per worker and batch. A batch has at least one column.

CODE_TYPES: list = [np.uint8, np.uint16]
Codes = Annotated[Array, ArraySpec(CODE_TYPES)]
Codes2 = Annotated[Array, ArraySpec(CODE_TYPES, 2)]


class Bins(NamedTuple):
    """The bins of all dense columns, which every rank stores.

    The arrays before `code_offsets` are indexed by column, and those after it by
    `code_offsets[column] + code`.
    """

    is_exact: bool
    is_categorical: Bools
    has_mixed_bins: Bools  # Whether a bin may contain a split. It is always false for the hist method.
    min_category_rows: Floats  # A category with fewer rows in a node follows the missing values.
    code_offsets: Ints
    row_counts: Ints  # The number of training rows with the code.
    upper_edges: Floats  # No value with the code is greater.
    min_values: Floats  # For the exact method, the minimum value of this code and all later codes.
    # For the exact method, an exclusive prefix sum of 1 for a code with one value and 2 for one with more.
    cumulative_value_counts: Ints


class DenseColumns(NamedTuple):
    """This team's dense columns, as [column, row]. The validation rows follow the training rows."""

    first_column: int  # The global index of this team's first column.
    max_code_count: int  # The maximum over the columns of all teams.
    codes: Codes2
    # The exact method stores the values as float32 if that is lossless, or else as float64.
    float32_values: Annotated[Array, ArraySpec([np.float32], 2)]
    float64_values: Floats2D
    # For the exact method, the training rows that have a value, in ascending order of it.
    sorted_rows: UInt32s2D
    sorted_row_offsets: UInt32s  # Each code's start in `sorted_rows`, indexed like `Bins.row_counts`.


class ColumnValues(NamedTuple):
    """The values [row] of one column. One of the arrays is empty."""

    float32_values: Array
    float64_values: Array


@inlined
def get_column_values(dense: DenseColumns, column: int) -> ColumnValues:
    """Return the values of `column`, which this team holds. The caller must not count references."""
    local_column = column - dense.first_column
    return ColumnValues(dense.float32_values[local_column], dense.float64_values[local_column])


@inlined
def get_value(values: ColumnValues, row: int) -> float:
    """Return the value of `row`."""
    if values.float32_values.size:
        return float(values.float32_values[uint64(row)])
    return values.float64_values[uint64(row)]


def build_dense_columns(
    pop_column: Callable[[int], Sequence[Array]],
    category_counts: Sequence[int],
    edges: Sequence[Array],
    train_row_count: int,
    team_row_count: int,
    value_dtype: type | None,
    layout: Layout,
) -> tuple[Bins, DenseColumns]:
    """Send each column to the teams that hold it, and bin and presort it there. This is collective.

    Args:
        pop_column: It returns this rank's values of one column, as an array for each table. It is called
            once per column, so the caller can free the values.
        category_counts: Each column's number of categories, or `NUMERIC`.
        edges: Each column's bin edges.
        train_row_count: The number of training rows that the team holds.
        team_row_count: The number of training and validation rows that the team holds.
        value_dtype: The type in which the exact method stores values, or None for the hist method.
    """
    team = layout.team
    pool = team.pool
    is_exact = value_dtype is not None
    # A column has one more bin than edges, and a code for missing values.
    code_counts = np.array([len(column_edges) + 2 for column_edges in edges], np.int64)
    code_offsets = compute_offsets(code_counts)
    is_categorical = np.array(category_counts) != NUMERIC
    has_mixed_bins = ~is_categorical & (code_counts > MAX_SINGLE_VALUE_BINS + 1) & is_exact
    dense = _allocate_dense_columns(code_counts, train_row_count, team_row_count, value_dtype, layout)
    values = dense.float32_values if value_dtype is np.float32 else dense.float64_values
    row_counts = np.zeros(code_offsets[-1], np.int64)
    min_values = np.full(code_offsets[-1] + 1, np.inf)
    max_values = -min_values

    def prepare_column(column_index: int) -> list[Array]:
        """Return the arrays to send for one column: values for the exact method, or else codes."""
        table_values = pop_column(column_index)
        if is_exact:
            return list(table_values)
        return [map_to_codes(local_values, edges[column_index]) for local_values in table_values]

    def store_column(received: tuple[int, Array]) -> None:
        """Store a received pair of column index and array in `dense`, and compute its statistics."""
        column_index, column = received
        local_index = column_index - dense.first_column
        code_range = slice(code_offsets[column_index], code_offsets[column_index + 1])
        column_values = values[local_index]
        if is_exact:
            column_values[:] = column
            if value_dtype is np.float64:
                # No finite threshold could separate -inf from the minimum finite number.
                np.maximum(column_values, -MAX_FLOAT, out=column_values)
        dense.codes[local_index] = map_to_codes(column_values, edges[column_index]) if is_exact else column
        train_codes = dense.codes[local_index, :train_row_count]
        value_bounds = (min_values[code_range], max_values[code_range])
        _accumulate_code_statistics(train_codes, column_values, row_counts[code_range], *value_bounds)
        if has_mixed_bins[column_index]:
            # The missing code has no range in `sorted_rows`, so its element holds the end of the last range.
            stops = np.cumsum(row_counts[code_range][1:])
            dense.sorted_row_offsets[code_range] = np.concatenate([stops[-1:], [0], stops[:-1]])
            keys = _compute_sort_keys(train_codes, column_values, *value_bounds)
            keys.sort()  # This is three times as fast as argsort.
            present_keys = keys[train_row_count - stops[-1] :]
            _extract_sorted_rows(present_keys, column_values, train_row_count, dense.sorted_rows[local_index])

    columns_per_worker = 1 + _BATCH_VALUE_COUNT // max(layout.comm.allgather(team_row_count))
    for batch in layout.iter_column_batches(pool.size * columns_per_worker):
        pool.map(store_column, layout.distribute_columns(batch, pool.map(prepare_column, batch)))
        if team.comm.size > 1:
            release_freed_memory()
    release_freed_memory()

    layout.comm.allreduce(row_counts)
    layout.comm.allreduce(min_values, "min")
    layout.comm.allreduce(max_values, "max")
    capped_value_counts = (min_values <= max_values).astype(np.int64) + (min_values < max_values)
    for column_index in np.flatnonzero(has_mixed_bins):
        reversed_minima = min_values[code_offsets[column_index] : code_offsets[column_index + 1]][::-1]
        np.minimum.accumulate(reversed_minima, out=reversed_minima)
    min_category_rows = np.zeros(len(edges))
    for column_index in np.flatnonzero(is_categorical):
        category_row_counts = row_counts[code_offsets[column_index] + 1 : code_offsets[column_index + 1]]
        min_category_rows[column_index] = _compute_min_category_rows(category_row_counts)
    padded_edges = [np.concatenate([[-np.inf], column_edges, [np.inf]]) for column_edges in edges]
    bins = Bins(
        is_exact=is_exact,
        is_categorical=is_categorical,
        has_mixed_bins=has_mixed_bins,
        min_category_rows=min_category_rows,
        code_offsets=code_offsets,
        row_counts=row_counts,
        upper_edges=np.concatenate([np.empty(0), *padded_edges]),
        min_values=min_values,
        cumulative_value_counts=compute_offsets(capped_value_counts),
    )
    return bins, dense


def _allocate_dense_columns(
    code_counts: Array, train_row_count: int, team_row_count: int, value_dtype: type | None, layout: Layout
) -> DenseColumns:
    """Allocate this team's columns in shared memory. Unused arrays get zero rows. This is collective."""
    team = layout.team
    column_count = len(layout.local_columns)
    max_code_count = int(code_counts.max(initial=0))
    code_dtype = np.uint16 if max_code_count > _MAX_UINT8_CODES else np.uint8
    float32_row_count = team_row_count if value_dtype is np.float32 else 0
    float64_row_count = team_row_count if value_dtype is np.float64 else 0
    sorted_row_count = 0 if value_dtype is None else train_row_count
    return DenseColumns(
        first_column=layout.local_columns.start,
        max_code_count=max_code_count,
        codes=team.allocate_empty((column_count, team_row_count), code_dtype),
        float32_values=team.allocate_empty((column_count, float32_row_count), np.float32),
        float64_values=team.allocate_empty((column_count, float64_row_count), np.float64),
        sorted_rows=team.allocate_empty((column_count, sorted_row_count), np.uint32),
        sorted_row_offsets=team.allocate_zeros((code_counts.sum() + 1,), np.uint32),
    )


def has_multiple_codes(bins: Bins) -> Array:
    """Return for each dense column whether its training rows have more than one distinct code."""
    return np.diff(compute_offsets(bins.row_counts > 0)[bins.code_offsets]) > 1


def _compute_min_category_rows(row_counts: Array) -> float:
    """Return the row count that a category needs in a node to be split from the missing values.

    `row_counts` has the training rows of each category of one column. The result grows from 0 with the
    number of categories, and is at most half the mean size of a row's category.
    """
    mean_category_size = sum(count * count for count in row_counts.tolist()) / max(int(row_counts.sum()), 1)
    excess_category_count = max(len(row_counts) - _MAX_UNRESTRICTED_CATEGORIES, 0)
    return min(
        excess_category_count / _CATEGORIES_PER_REQUIRED_ROW,
        mean_category_size / 2,
        _MAX_REQUIRED_CATEGORY_ROWS,
    )


@kernel
def _accumulate_code_statistics(
    codes: Codes, values: FeatureValues, row_counts: Ints, min_values: Floats, max_values: Floats
) -> None:
    """Update each code's row count and, unless `values` is empty, its minimum and maximum value.

    `codes` and `values` are indexed by row, and the other arrays by code.
    """
    for row in range(codes.size):
        code = codes[row]
        row_counts[code] += 1
        if code and values.size:
            min_values[code] = min(min_values[code], values[row])
            max_values[code] = max(max_values[code], values[row])


@kernel
def _compute_sort_keys(codes: Codes, values: FeatureValues, min_values: Floats, max_values: Floats) -> Array:
    """Return an int64 key for each row, whose order is approximately that of `values`.

    From the highest bits down, a key has the row's code, its value quantized between that code's
    minimum and maximum, and the row index.
    """
    keys = np.empty(codes.size, np.int64)
    row_bit_count = _count_bits(codes.size)
    max_quantized_value = 2.0 ** (_SORT_KEY_CODE_SHIFT - row_bit_count) - 1
    for row in range(codes.size):
        code = np.int64(codes[row])
        fraction = (values[row] - min_values[code]) / (max_values[code] - min_values[code])
        quantized_value = int(fraction * max_quantized_value if 0 <= fraction <= 1 else 0)
        keys[row] = (code << _SORT_KEY_CODE_SHIFT) | (quantized_value << row_bit_count) | row
    return keys


@kernel
def _extract_sorted_rows(keys: Ints, values: FeatureValues, row_count: int, sorted_rows: UInt32s) -> None:
    """Write the rows of the sorted `keys`, out of `row_count`, to `sorted_rows` in the order of `values`.

    The keys are from `_compute_sort_keys`, so rows whose keys differ only in the row may be out of order.
    """
    row_bit_count = _count_bits(row_count)
    run_start = 0
    is_run_sorted = True
    for index in range(keys.size):
        sorted_rows[index] = keys[index] & (1 << row_bit_count) - 1
        if index + 1 < keys.size and keys[index] >> row_bit_count == keys[index + 1] >> row_bit_count:
            next_row = uint64(keys[index + 1] & (1 << row_bit_count) - 1)
            is_run_sorted &= values[sorted_rows[index]] <= values[next_row]
            continue
        if not is_run_sorted:
            run_rows = sorted_rows[run_start : index + 1]
            run_values = np.empty(run_rows.size)
            order = np.empty((2, run_rows.size), np.uint32)
            for run_index in range(run_rows.size):
                run_values[run_index] = values[run_rows[run_index]]
            argsort_stable(run_values, order[0], order[1], run_rows.size)
            for run_index in range(run_rows.size):
                run_rows[run_index] = keys[run_start + order[0, run_index]] & (1 << row_bit_count) - 1
        run_start = index + 1
        is_run_sorted = True


@inlined
def _count_bits(number: int) -> int:
    """Return the bit length of `number`, which must not be negative."""
    bit_count = 0
    while number >> bit_count:
        bit_count += 1
    return bit_count
