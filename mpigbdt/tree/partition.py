"""Partition each split node's rows between its children.

A node's rows are three ascending spans, one for each row kind, in one half of `GrowingTree.rows`. Its
children's spans take the same offsets in the other half. First, row_bitmap.py marks the rows that go left in
a bitmap, which teams that divide the features share. Then the rows are moved.

The spans are divided into chunks. Every worker takes the same fraction of each long span, and so visits
nearly the same rows at each depth, whose codes stay in its cache. Short spans are divided by their cost.
"""

from typing import Annotated, NamedTuple

import numpy as np
from numba import uint64

from mpigbdt.compiled.intrinsics import HAS_COMPRESS_STORE, compress_store, count_set_bits, pop_lowest_bit
from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.sorting import argsort_stable
from mpigbdt.compiled.types import Array, ArraySpec, Floats, Ints, Ints2D, Ints3D, UInt32s
from mpigbdt.parallel.team import Team
from mpigbdt.tree.records import NONE, ROW_KINDS, UNLIMITED, GrowingTree, Nodes, Splits, make_record_dtype

_CHUNKS_PER_WORKER = 32
_CHUNK_OVERHEAD = 100  # in rows
_CHUNK_ALIGNMENT = 512  # in rows
_MIN_ROWS_PER_WORKER = 512  # in a long span

# A chunk is a range of rows of one span, which one worker partitions.
_CHUNK = make_record_dtype(
    node=int,
    parent_index=int,  # the node's index among the nodes that are being split
    row_kind=int,
    start=int,  # in GrowingTree.rows
    row_count=int,
    word_offset=int,  # of its bits in the bitmap
    left_count=int,
    left_offset=int,  # the destinations of its two sides in GrowingTree.rows
    right_offset=int,
)
Chunks = Annotated[Array, ArraySpec([_CHUNK])]


class PartitionBuffers(NamedTuple):
    """The team's memory for partitioning. The last three arrays are private, and only worker 0 uses them."""

    chunk_row_count: int  # in a short span; a multiple of 64, so that the bitmap does not depend on it
    chunks: Chunks
    left_bitmap: Ints
    left_counts: Ints2D  # [row kind, parent index]
    sort_keys: Floats  # [parent index]
    sort_order: Ints2D  # [result or scratch, parent index]


def make_partition_buffers(
    row_count: int, max_parent_count: int, worker_count: int, team: Team
) -> PartitionBuffers:
    """Allocate buffers to split up to `max_parent_count` nodes at once. This is collective over `team`."""
    chunk_row_count = (row_count // (_CHUNKS_PER_WORKER * worker_count) | (_CHUNK_ALIGNMENT - 1)) + 1
    max_chunk_count = len(ROW_KINDS) * max_parent_count + row_count // min(
        chunk_row_count, _MIN_ROWS_PER_WORKER
    )
    return PartitionBuffers(
        chunk_row_count=chunk_row_count,
        chunks=team.allocate_empty((max_chunk_count,), _CHUNK),
        left_bitmap=team.allocate_empty((row_count // 64 + max_chunk_count + 1,), np.int64),
        left_counts=np.empty((len(ROW_KINDS), max_parent_count), np.int64),
        sort_keys=np.empty(max_parent_count),
        sort_order=np.empty((2, max_parent_count), np.int64),
    )


@helper
def get_chunk_range(
    chunks: Chunks, splits: Splits, column_range: tuple[int, int], worker_index: int, worker_count: int
) -> tuple[int, int]:
    """Return the start and stop of one worker's range of the chunks whose split column is in `column_range`.

    `chunks` must be sorted by split column. All workers' ranges cost about the same.
    """
    start_column, stop_column = column_range
    total_cost = 0
    for chunk in chunks:
        column = splits[chunk.node].column
        total_cost += (chunk.row_count + _CHUNK_OVERHEAD) * (start_column <= column < stop_column)
    preceding_cost = 0
    start = 0
    stop = 0
    for chunk in chunks:
        column = splits[chunk.node].column
        cost = (chunk.row_count + _CHUNK_OVERHEAD) * (start_column <= column < stop_column)
        scaled_midpoint = (2 * preceding_cost + cost) * worker_count
        start += column < start_column or scaled_midpoint < 2 * total_cost * worker_index
        stop += column < start_column or scaled_midpoint < 2 * total_cost * (worker_index + 1)
        preceding_cost += cost
    return start, stop


@helper
def divide_into_chunks(
    tree: GrowingTree, parents: Ints, buffers: PartitionBuffers, dense_column_count: int, worker_count: int
) -> tuple[int, int, int]:
    """Divide the spans of the nodes in `parents` into `buffers.chunks`.

    The chunks of the long spans come first, worker by worker, and then those of the short spans. Each of
    these lists is sorted by split column, so that a column enters the processor's cache once. Return the
    numbers of long spans, of chunks and of words in their bitmap.
    """
    order = buffers.sort_order[0]
    long_span_count = 0
    for parent_index in range(parents.size):
        buffers.sort_keys[parent_index] = tree.splits[parents[parent_index]].column
        for row_kind in range(tree.spans.shape[1]):
            long_span_count += _is_long_span(
                tree, parents[parent_index], row_kind, dense_column_count, worker_count
            )
    argsort_stable(buffers.sort_keys, order, buffers.sort_order[1], parents.size)
    chunk_count = long_span_count * worker_count
    long_span_index = 0
    word_count = 0
    for parent_index in order[: parents.size]:
        node = parents[parent_index]
        for row_kind in range(tree.spans.shape[1]):
            span_start = tree.spans[node, row_kind, 0]
            span_size = tree.spans[node, row_kind, 1] - span_start
            is_long = _is_long_span(tree, node, row_kind, dense_column_count, worker_count)
            start = 0
            for index in range(worker_count if is_long else -(-span_size // buffers.chunk_row_count)):
                if is_long:
                    chunk_index = index * long_span_count + long_span_index
                    stop = (span_size * (index + 1) // worker_count + 63) & -64
                else:
                    chunk_index = chunk_count
                    stop = start + buffers.chunk_row_count
                    chunk_count += 1
                chunk = buffers.chunks[chunk_index]
                chunk.node = node
                chunk.parent_index = parent_index
                chunk.row_kind = row_kind
                chunk.word_offset = word_count + start // 64
                chunk.start = span_start + start
                chunk.row_count = min(stop, span_size) - start
                start = stop
            long_span_index += is_long
            word_count += (span_size + 63) // 64
    return long_span_count, chunk_count, word_count


@inlined
def _is_long_span(
    tree: GrowingTree, node: int, row_kind: int, dense_column_count: int, worker_count: int
) -> bool:
    """Return whether all workers take a part of the span of `node` and `row_kind`.

    They never do for a split on a sparse column, which only one rank holds.
    """
    span_size = tree.spans[node, row_kind, 1] - tree.spans[node, row_kind, 0]
    return span_size >= worker_count * _MIN_ROWS_PER_WORKER and tree.splits[node].column < dense_column_count


@helper
def assign_child_spans(
    chunks: Chunks, left_counts: Ints2D, tree: GrowingTree, parents: Ints, first_child: int
) -> None:
    """Set the spans of the children of `parents`, and the two destinations of each of `chunks`.

    The children have consecutive indexes from `first_child`. `left_counts` [row kind, parent index] receives
    this team's row counts of the left children.
    """
    spans = tree.spans
    half_size = tree.rows.size // 2
    for row_kind in range(spans.shape[1]):
        for parent_index in range(parents.size):
            left_counts[row_kind, parent_index] = 0
    for chunk in chunks:
        chunk.left_offset = left_counts[chunk.row_kind, chunk.parent_index]
        left_counts[chunk.row_kind, chunk.parent_index] += chunk.left_count
    for parent_index in range(parents.size):
        for row_kind in range(spans.shape[1]):
            span = spans[parents[parent_index], row_kind]
            displacement = half_size if span[0] < half_size else -half_size
            left_span = spans[first_child + 2 * parent_index, row_kind]
            right_span = spans[first_child + 2 * parent_index + 1, row_kind]
            left_span[0] = span[0] + displacement
            left_span[1] = left_span[0] + left_counts[row_kind, parent_index]
            right_span[0] = left_span[1]
            right_span[1] = span[1] + displacement
    for chunk in chunks:
        left_child = first_child + 2 * chunk.parent_index
        preceding_row_count = chunk.start - spans[chunk.node, chunk.row_kind, 0]
        chunk.right_offset = (
            spans[left_child + 1, chunk.row_kind, 0] + preceding_row_count - chunk.left_offset
        )
        chunk.left_offset += spans[left_child, chunk.row_kind, 0]


@helper
def move_rows(
    chunks: Chunks, tree: GrowingTree, left_bitmap: Ints, worker_index: int, worker_count: int
) -> None:
    """Copy the rows of one worker's range of `chunks` to the children's spans, by `left_bitmap`."""
    rows = tree.rows
    start, stop = get_chunk_range(chunks, tree.splits, (0, UNLIMITED), worker_index, worker_count)
    for chunk in chunks[start:stop]:
        left_rows = rows[chunk.left_offset :][: chunk.left_count]
        right_rows = rows[chunk.right_offset :][: chunk.row_count - chunk.left_count]
        partition_rows(
            rows[chunk.start :][: chunk.row_count], left_bitmap[chunk.word_offset :], left_rows, right_rows
        )


@helper
def count_bitmap_bits(bitmap: Ints) -> int:
    """Return the number of set bits in all words of `bitmap`."""
    bit_count = 0
    for word_index in range(bitmap.size):
        bit_count += count_set_bits(bitmap[word_index])
    return bit_count


@helper
def partition_rows(rows: UInt32s, bitmap: Ints, left_rows: UInt32s, right_rows: UInt32s) -> None:
    """Copy the `rows` whose bit in `bitmap` is set to `left_rows`, and the others to `right_rows`, in order.

    Both outputs must have exactly the size of their result.
    """
    bitmap_bytes = bitmap.view(np.uint8)
    for flip_mask in range(0, -2, -1):  # The second pass inverts all bits.
        target = right_rows if flip_mask else left_rows
        copied_count = 0
        offset = 0
        # A vector store must not pass the end of `target`, since another worker may write there.
        while HAS_COMPRESS_STORE and copied_count + 8 <= target.size:
            byte = (bitmap_bytes[uint64(offset >> 3)] ^ flip_mask) & 255
            compress_store(target, copied_count, rows, offset, byte)
            copied_count += count_set_bits(byte)
            offset += 8
        while copied_count < target.size:
            bits = (bitmap[uint64(offset >> 6)] ^ flip_mask) & (-1 << (offset & 63))
            while bits and copied_count < target.size:
                bit, bits = pop_lowest_bit(bits)
                target[uint64(copied_count)] = rows[uint64((offset & -64) + bit)]
                copied_count += 1
            offset = (offset | 63) + 1


@helper
def undo_dropped_splits(nodes: Nodes, spans: Ints3D, rows: UInt32s) -> None:
    """Restore the rows of each node whose split was dropped, by merging those of its children.

    The node's span may have been overwritten by its grandchildren.
    """
    for left in range(nodes.size - 2, 0, -2):  # This visits children before their parents.
        parent = nodes[left].parent
        for row_kind in range(spans.shape[1] * (nodes[parent].left == NONE)):
            left_offset = spans[left, row_kind, 0]
            left_stop = spans[left, row_kind, 1]
            right_offset = left_stop
            right_stop = spans[left + 1, row_kind, 1]
            for offset in range(spans[parent, row_kind, 0], spans[parent, row_kind, 1]):
                is_from_left = right_offset == right_stop or (
                    left_offset < left_stop and rows[uint64(left_offset)] < rows[uint64(right_offset)]
                )
                rows[uint64(offset)] = rows[uint64(left_offset if is_from_left else right_offset)]
                left_offset += is_from_left
                right_offset += 1 - is_from_left
