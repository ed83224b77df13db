"""Stores the codes of the training rows in row-major blocks, from which histograms are built."""

import math
from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.kernel import kernel
from mpigbdt.compiled.types import Array, Ints, Ints2D
from mpigbdt.dataset.dense import Bins, Codes2, DenseColumns
from mpigbdt.parallel.team import Team

BLOCK_BYTES = 64  # The maximum size of one row's codes in a block, whose histograms are built in one pass.
MAX_BUNDLE_CODES = 256
# With fewer rows per code, unpacking a bundle's histogram costs more than the bundle saves.
_ROWS_PER_BUNDLE_CODE = 200
_MAX_PADDING_SLOTS = 7
_TRANSPOSE_TILE_ROWS = 512


class Blocks(NamedTuple):
    """Dense columns in blocks of `width` columns, with `codes` as [block * row_count + row, slot].

    Columns with few codes form a bundle: they share one slot as the digits of a mixed-radix number,
    and so cost one histogram update per row.
    """

    columns: Ints  # The ascending column indices. The last three arrays are parallel to this one.
    width: int
    row_count: int
    codes: Codes2
    slot_indices: Ints
    multipliers: Ints  # The weight of the column's digit, which is 1 for the first column in a slot.
    bundle_sizes: Ints  # The code count of the column's slot if the slot is a bundle, or else 0.


def make_blocks(
    dense: DenseColumns, bins: Bins, columns: Array, row_count: int, team: Team, buffer: Array | None = None
) -> Blocks:
    """Build the blocks of those `columns` that are in `dense`. This is collective over `team`.

    Args:
        columns: Global column indices, which may include sparse columns and those of other teams.
        row_count: The number of training rows that the team holds.
        buffer: Memory from `allocate_block_buffer` for the codes. By default, new memory is allocated.
    """
    local_indices = columns - dense.first_column
    columns = np.sort(columns[(local_indices >= 0) & (local_indices < len(dense.codes))])
    block_count = max(1, math.ceil(len(columns) * dense.codes.itemsize / BLOCK_BYTES))
    width = max(1, math.ceil(len(columns) / block_count))
    code_counts = bins.code_offsets[columns + 1] - bins.code_offsets[columns]
    max_bundle_size = min(MAX_BUNDLE_CODES, row_count // _ROWS_PER_BUNDLE_CODE)
    slot_indices, multipliers, bundle_sizes = _assign_slots(code_counts, width, max_bundle_size)
    slot_count = int(slot_indices.max(initial=0)) + 1
    # With a power of two of slots, no row spans two cache lines.
    padded_slot_count = 1 << (slot_count - 1).bit_length()
    if padded_slot_count - slot_count <= _MAX_PADDING_SLOTS:
        slot_count = padded_slot_count
    shape = (block_count * row_count, slot_count)
    if buffer is None:
        codes = team.allocate_empty(shape, dense.codes.dtype)
    else:
        codes = buffer[: math.prod(shape)].reshape(shape)
    blocks = Blocks(columns, width, row_count, codes, slot_indices, multipliers, bundle_sizes)
    team.parallel_for(
        row_count, lambda rows: _transpose_codes(dense, blocks, rows.start, rows.stop), len(columns)
    )
    return blocks


def allocate_block_buffer(dense: DenseColumns, row_count: int, team: Team) -> Array:
    """Allocate shared memory for the blocks of any subset of the columns. This is collective over `team`."""
    return team.allocate_empty((row_count * (len(dense.codes) + BLOCK_BYTES),), dense.codes.dtype)


@kernel
def _assign_slots(code_counts: Ints, width: int, max_bundle_size: int) -> Ints2D:
    """Assign each column to the first slot of its block that is empty or stays within `max_bundle_size`.

    `code_counts` is [columns]. The result is [3, columns]: slot indices, multipliers and bundle sizes.
    """
    result = np.empty((3, code_counts.size), np.int64)
    slot_sizes = np.empty(width, np.int64)
    for start in range(0, code_counts.size, width):
        stop = min(start + width, code_counts.size)
        for slot in range(width):
            slot_sizes[slot] = 1
        for column in range(start, stop):
            slot = 0
            while slot_sizes[slot] > 1 and slot_sizes[slot] * code_counts[column] > max_bundle_size:
                slot += 1
            result[0, column] = slot
            result[1, column] = slot_sizes[slot]
            slot_sizes[slot] *= code_counts[column]
        for column in range(start, stop):
            slot_size = slot_sizes[result[0, column]]
            result[2, column] = slot_size if slot_size > code_counts[column] else 0
    return result


@kernel
def _transpose_codes(dense: DenseColumns, blocks: Blocks, start: int, stop: int) -> None:
    """Fill `blocks.codes` for the rows from `start` to `stop`, from the column-major `dense.codes`."""
    for tile_start in range(start, stop, _TRANSPOSE_TILE_ROWS):
        tile_stop = min(tile_start + _TRANSPOSE_TILE_ROWS, stop)
        for index in range(blocks.columns.size):
            source = dense.codes[blocks.columns[index] - dense.first_column, tile_start:tile_stop]
            target_start = index // blocks.width * blocks.row_count + tile_start
            target = blocks.codes[target_start : target_start + source.size, blocks.slot_indices[index]]
            multiplier = blocks.multipliers[index]
            for row in range(source.size):
                target[row] = source[row] if multiplier == 1 else target[row] + multiplier * source[row]
