"""Build the histograms of one block of dense features from a node's rows. Most of a tree's time goes here.

A block's histograms exceed the first-level cache, but those of a group of slots do not. So the pass that
loads a batch of rows adds only to the leading slots, and stages the other codes for a pass over each group.
The loops over slots have fixed lengths, so that they unroll and keep the slot layout in registers.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64

from mpigbdt.compiled.intrinsics import add_lanes, allocate_aligned, copy_elements, prefetch, store_lanes
from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.types import Array, Bools, Bytes, Ints, Ints2D, UInt32s
from mpigbdt.dataset.blocks import BLOCK_BYTES, MAX_BUNDLE_CODES, Blocks
from mpigbdt.tree.histogram.layout import (
    LOWER_HALF_MASK,
    TWO_LANES,
    HistogramLayout,
    allocate_histogram,
    load_four_lanes,
    load_two_lanes,
)

MAX_STAGED_ROWS = 4088  # A power of two would put all groups of a row into one cache set.

_PREFETCH_DISTANCE = 56  # in rows
_OFFSET, _SHIFT = range(2)  # the rows of BuildBuffers.slot_layout


class BuildBuffers(NamedTuple):
    """One thread's memory for building histograms."""

    histogram: Ints  # of one block
    slot_layout: Ints2D  # [_OFFSET or _SHIFT, slot]: how a slot's code maps to its bin in `histogram`
    staged_codes: Bytes  # [group, row, slot], viewed as the block's code type
    staged_lanes: Ints  # [row, lane]: what the row adds to a bin


def make_build_buffers(layout: HistogramLayout) -> BuildBuffers:
    """Allocate buffers that are large enough for a block of any of the columns in `layout`."""
    largest_word_counts = np.sort(np.diff(layout.offsets[-1]))[-BLOCK_BYTES:]
    bundle_word_count = len(largest_word_counts) // 2 * MAX_BUNDLE_CODES * layout.lane_count
    return BuildBuffers(
        histogram=allocate_histogram(int(largest_word_counts.sum()) + bundle_word_count),
        slot_layout=allocate_aligned((2, BLOCK_BYTES), np.int64),
        staged_codes=allocate_aligned((MAX_STAGED_ROWS * BLOCK_BYTES,), np.uint8),
        staged_lanes=allocate_aligned((4 * MAX_STAGED_ROWS,), np.int64),
    )


@helper
def build_histogram(
    histogram: Ints,
    buffers: BuildBuffers,
    layout: HistogramLayout,
    resolution: int,
    blocks: Blocks,
    start_position: int,
    rows: UInt32s,
    gradient_pairs: Ints,
    is_categorical: Bools,
    min_partial_bins: int,
) -> None:
    """Sum the gradient pairs of `rows` into `histogram`, for the block that starts at `start_position`.

    `histogram` must be as large as `buffers.histogram`, since the bins of bundles follow those of the
    features. A column that `is_categorical` [column] and has at least `min_partial_bins` bins gets a partial
    histogram, in which only the bins that `rows` occupy are valid.
    """
    first_row = start_position // blocks.width * blocks.row_count
    codes = blocks.codes[first_row : first_row + blocks.row_count]
    for row in rows[:_PREFETCH_DISTANCE]:
        _prefetch_row(codes, gradient_pairs, int64(row))

    stop_position = min(start_position + blocks.width, blocks.columns.size)
    lane_count = layout.lane_count
    has_shifts = lane_count == 4 or layout.is_packed
    offsets = layout.offsets[resolution]
    slot_layout = buffers.slot_layout
    word_count = offsets[stop_position] - offsets[start_position]
    slot_count = 0
    for position in range(start_position, stop_position):
        if blocks.multipliers[position] == 1:  # This is the first column of its slot.
            offset = (
                word_count if blocks.bundle_sizes[position] else offsets[position] - offsets[start_position]
            )
            shift = layout.shifts[resolution, position]
            slot_layout[_OFFSET, slot_count] = (
                ((offset // lane_count + 1) << shift) - 1 if has_shifts else offset
            )
            slot_layout[_SHIFT, slot_count] = shift
            word_count += blocks.bundle_sizes[position] * lane_count
            slot_count += 1

    cleared_word_count = 0
    may_be_partial = word_count >= min_partial_bins
    for position in range(start_position, stop_position if may_be_partial else start_position):
        if (
            is_categorical[blocks.columns[position]]
            and layout.bin_counts[resolution, position] >= min_partial_bins
        ):
            column_offset = offsets[position] - offsets[start_position]
            _clear_words(histogram, cleared_word_count, column_offset)
            for row in rows:
                bin_offset = column_offset + codes[row, blocks.slot_indices[position]] * lane_count
                store_lanes(histogram, bin_offset, TWO_LANES)
                store_lanes(histogram, bin_offset + lane_count - 2, TWO_LANES)
            cleared_word_count = offsets[position + 1] - offsets[start_position]
    _clear_words(histogram, cleared_word_count, word_count)

    for start in range(0, rows.size, MAX_STAGED_ROWS):
        # The constant arguments compile a version for each format of bins.
        if lane_count == 4:
            _accumulate_rows(histogram, buffers, slot_count, codes, rows[start:], gradient_pairs, 4, True)
        elif has_shifts:
            _accumulate_rows(histogram, buffers, slot_count, codes, rows[start:], gradient_pairs, 2, True)
        else:
            _accumulate_rows(histogram, buffers, slot_count, codes, rows[start:], gradient_pairs, 2, False)

    # The columns of a bundle are the digits of its code, and are extracted from the highest digit down.
    for position in range(stop_position - 1, start_position - 1, -1):
        if blocks.bundle_sizes[position]:
            slot_offset = slot_layout[_OFFSET, blocks.slot_indices[position]]
            bundle = histogram[slot_offset * (lane_count if has_shifts else 1) :]
            target = histogram[offsets[position] - offsets[start_position] :]
            bin_count = layout.bin_counts[resolution, position]
            _unbundle_feature(bundle, blocks.multipliers[position], target, bin_count, lane_count)


@inlined
def _clear_words(histogram: Ints, start: int, stop: int) -> None:
    """Set `histogram[start:stop]` to zero."""
    for index in range(uint64(start), uint64(stop)):
        histogram[index] = 0


@inlined
def _accumulate_rows(
    histogram: Ints,
    buffers: BuildBuffers,
    slot_count: int,
    codes: Array,
    rows: UInt32s,
    gradient_pairs: Ints,
    lane_count: int,
    has_shifts: bool,
) -> None:
    """Add the first MAX_STAGED_ROWS of `rows` to the bins of all slots. `codes` is [row, slot].

    Bins of two lanes are packed if `has_shifts`.
    """
    slot_layout = buffers.slot_layout
    flat_codes = codes.reshape(-1)
    staged_codes = buffers.staged_codes.view(codes.dtype)
    staged_lanes = buffers.staged_lanes
    bin_format = lane_count, has_shifts
    group_size = 4 if has_shifts else 8
    row_count = min(rows.size, MAX_STAGED_ROWS)
    group_count = slot_count // group_size
    leading_count = slot_count - group_size * group_count  # the slots that are in no group
    low_slots = _load_slot_layouts(slot_layout, 0)
    high_slots = _load_slot_layouts(slot_layout, 4)
    for index in range(row_count):
        _prefetch_row(
            codes, gradient_pairs, int64(rows[uint64(min(index + _PREFETCH_DISTANCE, rows.size - 1))])
        )
        row = int64(rows[uint64(index)])
        gradient, hessian = load_two_lanes(gradient_pairs, 2 * row)
        if has_shifts and lane_count == 2:
            hessian += max(gradient, 0) + LOWER_HALF_MASK >> 32
        lanes = gradient, hessian, max(gradient, 0), 1
        code_offset = row * codes.shape[1]
        _accumulate_slots(histogram, low_slots, leading_count, flat_codes, code_offset, lanes, bin_format)
        high_count = min(leading_count, group_size) - 4
        _accumulate_slots(histogram, high_slots, high_count, flat_codes, code_offset + 4, lanes, bin_format)
        if group_count and lane_count == 2:
            store_lanes(staged_lanes, 2 * index, lanes[:2])
        elif group_count:
            store_lanes(staged_lanes, 4 * index, lanes)
        for group in range(BLOCK_BYTES // group_size):
            if group == group_count:
                break
            staged_offset = (group * MAX_STAGED_ROWS + index) * group_size
            group_offset = code_offset + leading_count + group_size * group
            copy_elements(staged_codes, staged_offset, flat_codes, group_offset, group_size)
    for group in range(group_count):
        first_slot = leading_count + group_size * group
        low_slots = _load_slot_layouts(slot_layout, first_slot)
        high_slots = _load_slot_layouts(slot_layout, first_slot + group_size - 4)
        for index in range(row_count):
            lanes = load_four_lanes(staged_lanes, lane_count * index)  # Unused lanes are never loaded.
            code_offset = (group * MAX_STAGED_ROWS + index) * group_size
            _accumulate_slots(histogram, low_slots, 4, staged_codes, code_offset, lanes, bin_format)
            _accumulate_slots(
                histogram, high_slots, group_size - 4, staged_codes, code_offset + 4, lanes, bin_format
            )


@inlined
def _prefetch_row(codes: Array, gradient_pairs: Ints, row: int) -> None:
    """Prefetch the codes of `row`, which may lie in two cache lines, and its gradient pair."""
    prefetch(codes, row * codes.shape[1])
    prefetch(codes, (row + 1) * codes.shape[1] - 1)
    prefetch(gradient_pairs, row * 2)


@inlined
def _load_slot_layouts(slot_layout: Ints2D, first_slot: int) -> Any:
    """Return the offsets and the shifts of four slots from `first_slot` on, as two tuples."""
    return load_four_lanes(slot_layout[_OFFSET], first_slot), load_four_lanes(slot_layout[_SHIFT], first_slot)


@inlined
def _accumulate_slots(
    histogram: Ints,
    slot_layouts: Any,
    slot_count: int,
    codes: Array,
    code_offset: int,
    lanes: Any,
    bin_format: tuple[int, bool],
) -> None:
    """Add one row's `lanes` to `slot_count` slots, at most four, by its codes at `code_offset`.

    `bin_format` has the number of lanes, and whether the offsets in `slot_layouts` count codes and need a
    shift. Otherwise they count words.
    """
    lane_count, has_shifts = bin_format
    for slot in range(4):
        if slot >= slot_count:
            return
        offset = slot_layouts[_OFFSET][slot]
        shift = slot_layouts[_SHIFT][slot] & 63
        code = codes[uint64(code_offset + slot)]
        bin_offset = ((offset + code) >> shift) * lane_count if has_shifts else offset + code * lane_count
        if lane_count == 2:
            add_lanes(histogram, bin_offset, lanes[:2])
        else:
            add_lanes(histogram, bin_offset, lanes)


@helper
def _unbundle_feature(bundle: Ints, multiplier: int, target: Ints, bin_count: int, lane_count: int) -> None:
    """Write to `target` the `bin_count` bins of the feature that is the highest digit of a bundle's code.

    `multiplier` is the value of that digit. The first `multiplier` bins of `bundle` become the histogram of
    the remaining digits.
    """
    for lane_pair in range(lane_count // 2):
        for bin_index in range(bin_count):
            first_sum = 0
            second_sum = 0
            for remainder in range(multiplier):
                pair = load_two_lanes(
                    bundle, (bin_index * multiplier + remainder) * lane_count + 2 * lane_pair
                )
                first_sum += pair[0]
                second_sum += pair[1]
                if bin_index:
                    add_lanes(bundle, remainder * lane_count + 2 * lane_pair, pair)
            store_lanes(target, bin_index * lane_count + 2 * lane_pair, (first_sum, second_sum))
