"""List this rank's rows in the leaves of a finished tree, and update their scores."""

from typing import NamedTuple

import numpy as np
from numba import uint64

from mpigbdt.compiled.intrinsics import prefetch
from mpigbdt.compiled.kernel import inlined, kernel
from mpigbdt.compiled.types import Array, Floats, Ints, Ints3D, UInt32s
from mpigbdt.tree.records import IN_BAG, VALID

# The scores of a tile of rows stay cached while every leaf adds to them and the next tile is prefetched.
_TILE_ROW_COUNT = 2**15
_MIN_TILE_ROWS_PER_NODE = 32
_SCORES_PER_CACHE_LINE = 8
_ROWS_PER_CACHE_LINE = 16


class LocalRows(NamedTuple):
    """A rank's training or validation rows, which lie from `start` to `stop` among the team's rows."""

    start: int
    stop: int
    local_indices: UInt32s  # [row - start]: the index of its label and score; empty if that is row - start


def make_local_rows(rows: Array) -> LocalRows:
    """Return the mapping from each of the ascending team `rows` to its index in `rows`."""
    if not len(rows):
        return LocalRows(0, 0, np.zeros(0, np.uint32))
    start = int(rows[0])
    stop = int(rows[-1]) + 1
    if stop - start == len(rows):
        return LocalRows(start, stop, np.zeros(0, np.uint32))
    local_indices = np.zeros(stop - start, np.uint32)
    local_indices[rows - np.uint32(start)] = np.arange(len(rows))
    return LocalRows(start, stop, local_indices)


@inlined
def _get_local_index(local_rows: LocalRows, row: int) -> int:
    """Return the index of the team's `row` among this rank's labels and scores."""
    offset = uint64(row - local_rows.start)
    return uint64(local_rows.local_indices[offset]) if local_rows.local_indices.size else offset


@kernel
def restrict_spans_to_local_rows(
    spans: Ints3D, rows: UInt32s, train_rows: LocalRows, valid_rows: LocalRows
) -> None:
    """Narrow each of `spans` [node, row kind, start or stop] in `rows` to this rank's rows, in place."""
    for node in range(len(spans)):
        for row_kind in range(spans.shape[1]):
            span = spans[node, row_kind]
            local_rows = valid_rows if row_kind == VALID else train_rows
            for side in range(2):
                low = span[0]
                high = span[1]
                boundary_row = local_rows.stop if side else local_rows.start
                while low < high:
                    middle = (low + high) // 2
                    if rows[uint64(middle)] < boundary_row:
                        low = middle + 1
                    else:
                        high = middle
                span[side] = low


@kernel
def list_in_bag_rows(
    leaf_spans: Ints3D, rows: UInt32s, train_rows: LocalRows, local_indices: UInt32s, leaf_stops: Ints
) -> None:
    """Write the local indexes of the in-bag rows of `leaf_spans` to `local_indices`, leaf after leaf.

    `leaf_stops` [leaf] receives the offset at which each leaf's rows stop.
    """
    row_count = 0
    for leaf in range(len(leaf_spans)):
        for row in rows[leaf_spans[leaf, IN_BAG, 0] : leaf_spans[leaf, IN_BAG, 1]]:
            local_indices[uint64(row_count)] = _get_local_index(train_rows, row)
            row_count += 1
        leaf_stops[leaf] = row_count


@kernel
def add_leaf_values(
    spans: Ints3D,
    values: Floats,
    rows: UInt32s,
    train_rows: LocalRows,
    valid_rows: LocalRows,
    train_scores: Floats,
    valid_scores: Floats,
    thread_index: int,
    thread_count: int,
) -> None:
    """Add `values` [node] to the scores [local row] of one thread's fraction of each node's rows.

    Split nodes have empty `spans`. The same fraction of every leaf's span lies in about the same tile of the
    scores, so the leaves are visited once for each tile.
    """
    tile_row_count = max(_TILE_ROW_COUNT, _MIN_TILE_ROWS_PER_NODE * values.size)
    tiles_per_thread = max(1, train_scores.size // tile_row_count // thread_count)
    tile_count = tiles_per_thread * thread_count
    is_tiled = tiles_per_thread > 1  # Without tiles, the ranges to prefetch are empty.
    prefetch_size = train_scores.size // (tile_count * values.size) + 1  # scores for each node
    for tile in range(thread_index * tiles_per_thread, (thread_index + 1) * tiles_per_thread):
        next_tile_start = train_scores.size * (tile + 1) // tile_count
        for node in range(values.size):
            prefetch_start = next_tile_start + node * prefetch_size
            prefetch_stop = next_tile_start + (node + 1) * prefetch_size * is_tiled
            for score_index in range(prefetch_start, prefetch_stop, _SCORES_PER_CACHE_LINE):
                prefetch(train_scores, score_index)
            for row_kind in range(spans.shape[1]):
                span_start = spans[node, row_kind, 0]
                span_size = spans[node, row_kind, 1] - span_start
                if not span_size:
                    continue
                scores = valid_scores if row_kind == VALID else train_scores
                local_rows = valid_rows if row_kind == VALID else train_rows
                value = values[node]
                start = span_start + span_size * tile // tile_count
                stop = span_start + span_size * (tile + 1) // tile_count
                for next_offset in range(
                    stop, stop + span_size // tile_count * is_tiled, _ROWS_PER_CACHE_LINE
                ):
                    prefetch(rows, next_offset)
                for offset in range(uint64(start), uint64(stop)):
                    scores[_get_local_index(local_rows, rows[offset])] += value
