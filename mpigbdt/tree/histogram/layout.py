"""Histograms of the dense features: their memory layout, prefix sums, coarsening and subtraction.

A histogram is a flat array of int64 words that holds the bins of one feature after another. A bin has two
lanes, the gradient sum and the hessian sum, or four, with the sum of the positive gradients and the row
count. If all rows have the same hessian, which is then a high power of two, two lanes hold all four sums: the
hessian sum also counts the rows, and its lower half, which would be zero, is `packed` with the positive
gradients, each rounded up to its upper half.

For the exact method a small node has a lower resolution, at which 2**shift adjacent codes share a bin:

    code   0 (missing) | 1 2 3 4 | 5 6 7 8 | ...      shift 2
    bin    0           | 1       | 2       | ...

Once built, a numeric feature's bins are converted to prefix sums. Subtraction preserves prefix sums, and
merging bins then only takes skipping some.

Throughout the package, a column's `position` is its index in `Blocks.columns`.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from mpigbdt.compiled.intrinsics import allocate_aligned, store_lanes
from mpigbdt.compiled.kernel import inlined
from mpigbdt.compiled.types import Array, Ints, Ints2D
from mpigbdt.compiled.vectors import VECTOR_WIDTH, accumulate_records
from mpigbdt.dataset.dense import Bins
from mpigbdt.tree.gain import Sums

GRADIENT_LANE, HESSIAN_LANE, POSITIVE_LANE, COUNT_LANE = range(4)
COARSEST_BIN_COUNT = 8  # of a feature with merged bins, at resolution 0; each further resolution doubles it
PADDING_WORDS = 4 * VECTOR_WIDTH  # Bins are loaded up to a vector at a time, also past the end.
CACHE_LINE_WORDS = 8
LOWER_HALF_MASK = 2**32 - 1

# These are empty bins. Their types also tell vector code the number of lanes.
TWO_LANES = (0, 0)
FOUR_LANES = (0, 0, 0, 0)


class HistogramLayout(NamedTuple):
    """The sizes and offsets of the columns in a histogram. The arrays are [resolution, position]."""

    lane_count: int
    is_packed: bool
    shifts: Ints2D  # 2**shift codes share a bin
    bin_counts: Ints2D
    offsets: Ints2D  # in words; one more entry ends the last column


class FeatureHistogram(NamedTuple):
    """The bins of one feature in one node's histogram."""

    feature: int
    column: int
    words: Ints
    bin_count: int
    lane_count: int
    shift: int
    count_shift: int  # this and the next are as in TreeParams
    count_mask: int
    direction: int  # of its monotone constraint, or 0
    is_coarse: bool  # whether split/coarse.py refines its candidate bins


def make_histogram_layout(bins: Bins, columns: Array, lane_count: int) -> HistogramLayout:
    """Return the layout at every resolution of a histogram of the dense `columns`."""
    present_code_counts = np.diff(bins.code_offsets)[columns] - 1
    max_merge_factors = np.where(bins.has_mixed_bins[columns], present_code_counts // COARSEST_BIN_COUNT, 1)
    max_shifts = np.frexp(max_merge_factors)[1].astype(np.int64) - 1
    resolutions = np.arange(max_shifts.max(initial=0) + 1)
    shifts = np.maximum(max_shifts - resolutions[:, None], 0)
    bin_counts = (present_code_counts >> shifts) + 1
    # An odd number of cache lines for each feature keeps their most frequent bins in different cache sets.
    line_counts = -(-bin_counts * lane_count // CACHE_LINE_WORDS) | 1
    offsets = np.zeros((len(resolutions), len(present_code_counts) + 1), np.int64)
    np.cumsum(line_counts * CACHE_LINE_WORDS, axis=1, out=offsets[:, 1:])
    is_packed = lane_count == 2 and bool(bins.has_mixed_bins[columns].any())
    return HistogramLayout(lane_count, is_packed, shifts, bin_counts, offsets)


def allocate_histogram(word_count: int) -> Array:
    """Return `word_count` uninitialized words that start on a cache line and are followed by padding."""
    return allocate_aligned((word_count + PADDING_WORDS,), np.int64)[:word_count]


@inlined
def get_bin_sums(histogram: FeatureHistogram, bin_index: int) -> Sums:
    """Return the gradient sum, hessian sum and row count that are stored in one bin."""
    words = histogram.words
    offset = bin_index * histogram.lane_count
    hessian_sum = words[uint64(offset + HESSIAN_LANE)] & -1 << (histogram.count_shift & 63)
    last_lane = words[uint64(offset + histogram.lane_count - 1)]
    row_count = last_lane >> (histogram.count_shift & 63) & histogram.count_mask
    return words[uint64(offset + GRADIENT_LANE)], hessian_sum, row_count


@inlined
def get_bin_lanes(histogram: FeatureHistogram, bin_index: int) -> tuple[int, int, int, int]:
    """Return all four sums of one bin, which has four lanes or is packed, in the order of four lanes."""
    gradient_sum, hessian_sum, row_count = get_bin_sums(histogram, bin_index)
    if histogram.lane_count == 4:
        positive_sum = histogram.words[uint64(4 * bin_index + POSITIVE_LANE)]
    else:
        positive_sum = (histogram.words[uint64(2 * bin_index + HESSIAN_LANE)] & LOWER_HALF_MASK) << 32
    return gradient_sum, hessian_sum, positive_sum, row_count


@inlined
def compute_prefix_sums(words: Ints, bin_count: int, lane_count: int) -> None:
    """Convert the bins of one feature at the start of `words` to prefix sums, in place."""
    if lane_count == 2:
        accumulate_records(words, bin_count, TWO_LANES)
    else:
        accumulate_records(words, bin_count, FOUR_LANES)


@inlined
def coarsen_histogram(source: Ints, target: Ints, bin_count: int, lane_count: int, shift: int) -> None:
    """Write `bin_count` prefix sums to `target`, merging 2**shift bins of `source` into each.

    The two arrays may be the same.
    """
    if shift and lane_count == 2:
        for offset in range(0, 2 * bin_count, 2):
            store_lanes(target, offset, load_two_lanes(source, offset << shift))
    elif shift:
        for offset in range(0, 4 * bin_count, 4):
            store_lanes(target, offset, load_four_lanes(source, offset << shift))
    elif source.ctypes.data != target.ctypes.data:
        copy_words(source, 0, target, 0, bin_count * lane_count)


@inlined
def copy_words(source: Ints, source_offset: int, target: Ints, target_offset: int, word_count: int) -> None:
    """Copy `word_count` words from `source[source_offset:]` to `target[target_offset:]`."""
    for index in range(word_count):
        target[uint64(target_offset + index)] = source[uint64(source_offset + index)]


@inlined
def subtract_histogram(parent: Ints, child: Ints, word_count: int) -> None:
    """Subtract `word_count` words of `child` from `parent`, which becomes the other child's histogram."""
    for index in range(uint64(word_count)):
        parent[index] -= child[index]


@inlined
def load_two_lanes(words: Ints, offset: int) -> tuple[int, int]:
    """Return `words[offset : offset + 2]` as a tuple."""
    return words[uint64(offset)], words[uint64(offset + 1)]


@inlined
def load_four_lanes(words: Ints, offset: int) -> tuple[int, int, int, int]:
    """Return `words[offset : offset + 4]` as a tuple."""
    return (
        words[uint64(offset)],
        words[uint64(offset + 1)],
        words[uint64(offset + 2)],
        words[uint64(offset + 3)],
    )
