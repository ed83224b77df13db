"""Build and subtract the histograms of the sparse features, at a cost proportional to a node's entries.

A node's histogram is a list of only the bins that its rows occupy. Each has four lanes, and the upper 32 bits
of the count lane hold the bin's index. The bin of the zeros is never built, since it is the remainder of the
node. Rows are first accumulated in `bin_sums`, which has four lanes for every bin and is zero between uses.
"""

from typing import Any

from numba import int64, uint64

from mpigbdt.compiled.intrinsics import add_lanes, prefetch, store_lanes
from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.types import Ints, UInt32s
from mpigbdt.tree.histogram.layout import (
    COUNT_LANE,
    FOUR_LANES,
    GRADIENT_LANE,
    HESSIAN_LANE,
    POSITIVE_LANE,
    load_four_lanes,
)

BIN_INDEX_SHIFT = 32  # in the count lane
ROW_COUNT_MASK = 2**BIN_INDEX_SHIFT - 1

_PREFETCH_DISTANCE = 4  # in rows
_MAX_UNPREFETCHED_WORDS = 2**20  # If `bin_sums` is larger, its bins are prefetched one row ahead.


@helper
def accumulate_sparse_rows(
    row_offsets: Ints, row_bins: UInt32s, rows: UInt32s, gradient_pairs: Ints, bin_sums: Ints
) -> None:
    """Add `rows` to `bin_sums`. Row r occupies the bins `row_bins[row_offsets[r] : row_offsets[r + 1]]`."""
    for index in range(rows.size):
        row = int64(rows[uint64(index)])
        prefetched_row = rows[uint64(min(index + _PREFETCH_DISTANCE, rows.size - 1))]
        prefetch(row_bins, row_offsets[prefetched_row])
        if bin_sums.size > _MAX_UNPREFETCHED_WORDS:
            next_row = rows[uint64(min(index + 1, rows.size - 1))]
            for entry in range(uint64(row_offsets[next_row]), uint64(row_offsets[next_row + 1])):
                prefetch(bin_sums, 4 * int64(row_bins[entry]))
        gradient = gradient_pairs[uint64(2 * row)]
        lanes = gradient, gradient_pairs[uint64(2 * row + 1)], max(gradient, 0), 1
        for entry in range(uint64(row_offsets[uint64(row)]), uint64(row_offsets[uint64(row + 1)])):
            add_lanes(bin_sums, 4 * int64(row_bins[entry]), lanes)


@inlined
def _move_bin(bin_sums: Ints, bin_index: int, histogram: Ints, offset: int) -> Any:
    """Move one bin from `bin_sums` to `histogram[offset:]`, with its index. Return its four lanes."""
    lanes = load_four_lanes(bin_sums, 4 * bin_index)
    store_lanes(bin_sums, 4 * bin_index, FOUR_LANES)
    indexed_count = lanes[COUNT_LANE] + (bin_index << BIN_INDEX_SHIFT)
    store_lanes(
        histogram, offset, (lanes[GRADIENT_LANE], lanes[HESSIAN_LANE], lanes[POSITIVE_LANE], indexed_count)
    )
    return lanes


@helper
def move_occupied_bins(bin_sums: Ints, start_bin: int, stop_bin: int, histogram: Ints) -> int:
    """Move the non-empty bins of a range from `bin_sums` to `histogram`, and return its length in words."""
    word_count = 0
    for bin_index in range(start_bin, stop_bin):
        word_count += 4 * (_move_bin(bin_sums, bin_index, histogram, word_count)[COUNT_LANE] > 0)
    return word_count


@helper
def subtract_from_parent(parent: Ints, bin_sums: Ints, child: Ints) -> tuple[int, int]:
    """Move a child's bins from `bin_sums` to `child`, and turn `parent` into its sibling's histogram.

    Return the lengths in words of the child's and the sibling's histogram.
    """
    child_word_count = 0
    sibling_word_count = 0
    for offset in range(0, parent.size, 4):
        parent_lanes = load_four_lanes(parent, offset)
        child_lanes = _move_bin(
            bin_sums, parent_lanes[COUNT_LANE] >> BIN_INDEX_SHIFT, child, child_word_count
        )
        sibling_lanes = (
            parent_lanes[GRADIENT_LANE] - child_lanes[GRADIENT_LANE],
            parent_lanes[HESSIAN_LANE] - child_lanes[HESSIAN_LANE],
            parent_lanes[POSITIVE_LANE] - child_lanes[POSITIVE_LANE],
            parent_lanes[COUNT_LANE] - child_lanes[COUNT_LANE],
        )
        store_lanes(parent, sibling_word_count, sibling_lanes)
        child_word_count += 4 * (child_lanes[COUNT_LANE] > 0)
        sibling_word_count += 4 * (sibling_lanes[HESSIAN_LANE] > 0)
    return child_word_count, sibling_word_count
