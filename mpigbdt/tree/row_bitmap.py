"""Apply the splits to the chunks of partition.py: set a bit for each row that goes to the left child."""

from typing import Annotated, Any

import numpy as np
from numba import int64, uint64

from mpigbdt.compiled.intrinsics import pop_lowest_bit, prefetch
from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.types import Array, ArraySpec, Bytes, Floats, Ints, UInt32s
from mpigbdt.compiled.vectors import gather_vector, to_bitmask
from mpigbdt.dataset.bin_edges import compute_midpoint
from mpigbdt.dataset.dense import Bins, ColumnValues, DenseColumns, get_column_values, get_value
from mpigbdt.dataset.sparse import SparseColumns
from mpigbdt.tree.partition import Chunks, count_bitmap_bits, get_chunk_range
from mpigbdt.tree.records import NONE, GrowingTree

_PREFETCH_DISTANCE = 192  # in rows
_MIN_PREFETCH_STRIDE_BYTES = 8  # The processor prefetches codes that are closer on average.
_MAX_CACHED_BYTES = 2**19  # The codes of a column up to this size are usually in its cache.

SideTable = Annotated[Array, ArraySpec([np.uint8])]  # [code]: 1 if it goes left, and 0 if it goes right


@helper
def mark_left_dense(
    chunks: Chunks,
    tree: GrowingTree,
    dense: DenseColumns,
    bins: Bins,
    side_table: SideTable,
    left_bitmap: Ints,
    worker_index: int,
    worker_count: int,
) -> None:
    """Fill `left_bitmap` for one worker's range of the `chunks` that are split on the team's dense columns.

    This also sets those chunks' `left_count`. `side_table` is scratch memory.
    """
    prepared_node = NONE
    column_range = dense.first_column, dense.first_column + len(dense.codes)
    start, stop = get_chunk_range(chunks, tree.splits, column_range, worker_index, worker_count)
    for chunk in chunks[start:stop]:
        split = tree.splits[chunk.node]
        codes = dense.codes[split.column - dense.first_column]
        upper_edges = bins.upper_edges[bins.code_offsets[split.column] : bins.code_offsets[split.column + 1]]
        if not bins.is_categorical[split.column]:
            values = get_column_values(dense, split.column)
            _mark_by_threshold(chunk, tree.rows, codes, values, upper_edges, split, left_bitmap)
            continue
        if prepared_node != chunk.node:
            left_categories = tree.categories[split.category_start : split.category_stop]
            _fill_categorical_sides(left_categories, side_table[: upper_edges.size])
            prepared_node = chunk.node
        _mark_by_table(chunk, tree.rows, codes, side_table, left_bitmap)


@inlined
def _fill_categorical_sides(left_categories: Array, side_table: SideTable) -> None:
    """Set `side_table` to 1 for the codes of `left_categories`, and to 0 for all others."""
    for code in range(side_table.size):
        side_table[uint64(code)] = 0
    for category in left_categories:
        side_table[uint64(category + 1)] = 1


@helper
def mark_left_sparse(
    chunks: Chunks,
    tree: GrowingTree,
    sparse: SparseColumns,
    row_marks: Bytes,
    side_table: SideTable,
    left_bitmap: Ints,
    thread_index: int,
    thread_count: int,
) -> None:
    """Fill `left_bitmap` for one thread's range of the `chunks` that are split on this rank's sparse columns.

    This also sets those chunks' `left_count`. `row_marks` [row] is all zero before and after. In between it
    serves as the rows' codes, and is 1 for a row that goes to the other side than the zeros do.
    """
    marked_column = NONE
    marked_threshold = 0.0
    marked_missing_left = 0
    column_range = sparse.first_column, sparse.first_column + sparse.train_stops.size
    start, stop = get_chunk_range(chunks, tree.splits, column_range, thread_index, thread_count)
    for chunk_index in range(start, stop + 1):  # The last iteration only clears the marks.
        column = NONE
        threshold = 0.0
        missing_left = 0
        if chunk_index < stop:
            split = tree.splits[chunks[chunk_index].node]
            column = split.column - sparse.first_column
            threshold = compute_midpoint(split.value_below, split.value_above)
            missing_left = split.missing_left
        if marked_column != column and marked_column != NONE:
            for row in sparse.rows[
                sparse.column_offsets[marked_column] : sparse.column_offsets[marked_column + 1]
            ]:
                row_marks[row] = 0
        if column == NONE:
            return
        if marked_column != column or marked_threshold != threshold or marked_missing_left != missing_left:
            marked_column = column
            marked_threshold = threshold
            marked_missing_left = missing_left
            side_table[0] = threshold >= 0
            side_table[1] = threshold < 0
            for entry in range(
                uint64(sparse.column_offsets[column]), uint64(sparse.column_offsets[column + 1])
            ):
                value = sparse.values[entry]
                goes_left = (value <= threshold) | (np.isnan(value) & (missing_left > 0))
                row_marks[sparse.rows[entry]] = goes_left != (threshold >= 0)
        _mark_by_table(chunks[chunk_index], tree.rows, row_marks, side_table, left_bitmap)


@helper
def _mark_by_threshold(
    chunk: Any,
    rows: UInt32s,
    codes: Array,
    values: ColumnValues,
    upper_edges: Floats,
    split: Any,
    left_bitmap: Ints,
) -> None:
    """Write the bits of one chunk's rows to `left_bitmap` by a numeric `split`, and set its `left_count`.

    `codes` and `values` are indexed by row, and `upper_edges` by code.
    """
    threshold = compute_midpoint(split.value_below, split.value_above)
    start_code = 1 - split.missing_left  # The codes from this to `stop_code` go left.
    last_code = 0
    stop_code = upper_edges.size
    while stop_code - last_code > 1:
        middle = (last_code + stop_code) // 2
        if upper_edges[uint64(middle)] <= threshold:
            last_code = middle
        else:
            stop_code = middle
    # The threshold may lie inside the next code, which it never does for the hist method.
    divided_code = stop_code if upper_edges[last_code] < threshold else NONE
    bitmap_bytes, needs_prefetch = _prepare_chunk(chunk, rows, codes, left_bitmap)
    for byte_index in range((chunk.row_count + 7) // 8):
        offset = chunk.start + 8 * byte_index
        row_count = chunk.row_count - 8 * byte_index
        if row_count >= 8:
            if needs_prefetch:
                _prefetch_codes(codes, rows, offset)
            row_codes = gather_vector(codes, rows, offset)
            byte = to_bitmask((row_codes >= start_code) & (stop_code > row_codes))
            undecided_bits = to_bitmask(row_codes == divided_code)
        else:
            byte = 0
            undecided_bits = 0
            for bit in range(row_count):
                code = codes[rows[uint64(offset + bit)]]
                byte |= int64((code >= start_code) & (code < stop_code)) << bit
                undecided_bits |= int64(code == divided_code) << bit
        while undecided_bits:
            bit, undecided_bits = pop_lowest_bit(undecided_bits)
            byte |= int64(get_value(values, rows[uint64(offset + bit)]) <= threshold) << bit
        bitmap_bytes[uint64(byte_index)] = byte
    count_left_rows(chunk, left_bitmap)


@helper
def _mark_by_table(chunk: Any, rows: UInt32s, codes: Array, side_table: SideTable, left_bitmap: Ints) -> None:
    """Write `side_table[codes[row]]` to `left_bitmap` for one chunk's rows, and set its `left_count`."""
    bitmap_bytes, needs_prefetch = _prepare_chunk(chunk, rows, codes, left_bitmap)
    for byte_index in range((chunk.row_count + 7) // 8):
        offset = chunk.start + 8 * byte_index
        row_count = chunk.row_count - 8 * byte_index
        if row_count >= 8:
            if needs_prefetch:
                _prefetch_codes(codes, rows, offset)
            bitmap_bytes[uint64(byte_index)] = _look_up_sides(rows, offset, 8, codes, side_table)
        else:
            bitmap_bytes[uint64(byte_index)] = _look_up_sides(rows, offset, row_count, codes, side_table)
    count_left_rows(chunk, left_bitmap)


@inlined
def _prepare_chunk(chunk: Any, rows: UInt32s, codes: Array, left_bitmap: Ints) -> tuple[Bytes, bool]:
    """Clear the chunk's last word of `left_bitmap`. Return its bytes, and whether to prefetch its `codes`."""
    left_bitmap[chunk.word_offset + (chunk.row_count - 1) // 64] = 0
    byte_range = (rows[chunk.start + chunk.row_count - 1] - rows[chunk.start]) * codes.itemsize
    needs_prefetch = byte_range > max(_MIN_PREFETCH_STRIDE_BYTES * chunk.row_count, _MAX_CACHED_BYTES)
    return left_bitmap[chunk.word_offset :].view(np.uint8), needs_prefetch


@inlined
def _prefetch_codes(codes: Array, rows: UInt32s, offset: int) -> None:
    """Prefetch the codes of eight rows, some distance after `rows[offset]`."""
    start = uint64(min(offset + _PREFETCH_DISTANCE, rows.size - 8))
    for index in range(uint64(8)):
        prefetch(codes, int64(rows[start + index]))


@inlined
def count_left_rows(chunk: Any, left_bitmap: Ints) -> None:
    """Set `chunk.left_count` to the number of its bits that are set in `left_bitmap`."""
    chunk.left_count = count_bitmap_bits(
        left_bitmap[chunk.word_offset : chunk.word_offset + (chunk.row_count + 63) // 64]
    )


@inlined
def _look_up_sides(rows: UInt32s, offset: int, row_count: int, codes: Array, side_table: SideTable) -> int:
    """Return the sides of up to eight rows from `rows[offset]` on, as the bits of a byte."""
    byte = 0
    for bit in range(row_count):
        byte += int64(side_table[codes[rows[uint64(offset + bit)]]]) << bit
    return byte
