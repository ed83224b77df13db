"""Route 64 rows at once through the top of a tree, in vector registers.

A tree's top is its first 31 numeric splits in breadth-first order. It has up to 32 exits, numbered from
the left, and a row starts with an exit mask in which all their bits are set. Every split of the top is
tested, whether or not the row would reach it. A split that sends the row right clears the exits under
its left child:

            a            a clears 0 and 1
          /   \\          b clears 0
         b     c         c clears 2
        / \\   / \\
       0   1 2   3       The lowest set bit is the row's exit.

This is the QuickScorer method (Lucchese et al., 2015). It has no branches and no scattered reads.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from mpigbdt.compiled.intrinsics import emit_broadcast, emit_element_address
from mpigbdt.compiled.kernel import helper, inlined, kernel
from mpigbdt.compiled.types import Ints, UInt32s2D
from mpigbdt.model.forest import Forest
from mpigbdt.model.tree import LEAF

LANE_COUNT = 64  # The rows per call. LLVM divides them over the registers that the processor has.
_MAX_EXITS = 32
# While more than this fraction of the rows is at splits, advancing all rows is faster than listing those.
_MIN_DENSE_FRACTION = 0.3


class TreeTops(NamedTuple):
    """The top of every tree. Nodes are indexes into the `Forest`."""

    split_counts: Ints  # [trees]: the number of splits in the top.
    split_nodes: UInt32s2D  # [trees, 32]
    right_masks: UInt32s2D  # [trees, 32]: the exits that remain possible if the split sends a row right.
    exit_nodes: UInt32s2D  # [trees, 32]
    dense_depths: Ints  # [trees]: the last depth below the top with _MIN_DENSE_FRACTION of rows at splits.
    depths: Ints  # [trees]: the depth of the tree below its top.


def find_tree_tops(forest: Forest) -> TreeTops:
    """Select the top of each tree of `forest`, and compute its exit masks."""
    tree_count = len(forest.tree_offsets) - 1
    split_counts, dense_depths, depths = np.zeros((3, tree_count), np.int64)
    split_nodes, right_masks, exit_nodes = np.zeros((3, tree_count, _MAX_EXITS), np.uint32)
    tops = TreeTops(split_counts, split_nodes, right_masks, exit_nodes, dense_depths, depths)
    _fill_tops(forest, tops, *np.zeros((3, len(forest.left)), np.int64))
    return tops


@kernel
def _fill_tops(
    forest: Forest, tops: TreeTops, exit_counts: Ints, first_exits: Ints, node_depths: Ints
) -> None:
    """Fill in the zeroed arrays of `tops`. The last three parameters are zeroed scratch arrays [nodes]."""
    queue = np.empty(2 * _MAX_EXITS, np.int64)
    for tree in range(tops.split_counts.size):
        split_count = 0
        queue_head = 0
        queue_size = 1
        queue[0] = forest.tree_offsets[tree]
        while queue_head < queue_size:
            node = queue[queue_head]
            queue_head += 1
            if split_count < _MAX_EXITS - 1 and forest.left[node] != LEAF and not forest.bitset_offsets[node]:
                tops.split_nodes[tree, split_count] = node
                queue[queue_size] = forest.left[node]
                queue[queue_size + 1] = forest.left[node] + 1
                split_count += 1
                queue_size += 2
            else:
                exit_counts[node] = 1
                node_depths[node] = 1
        tops.split_counts[tree] = split_count
        for split in range(split_count - 1, -1, -1):
            left = forest.left[tops.split_nodes[tree, split]]
            exit_counts[tops.split_nodes[tree, split]] = exit_counts[left] + exit_counts[left + 1]
        for split in range(split_count):
            first_exit = first_exits[tops.split_nodes[tree, split]]
            left = forest.left[tops.split_nodes[tree, split]]
            first_exits[left] = first_exit
            first_exits[left + 1] = first_exit + exit_counts[left]
            tops.right_masks[tree, split] = ~(((1 << exit_counts[left]) - 1) << first_exit)
        # A split's leftmost exit comes later in the queue, and so overwrites the entry of the split.
        for index in range(queue_size):
            tops.exit_nodes[tree, first_exits[queue[index]]] = queue[index]
        _measure_depths(forest, tops, tree, node_depths, first_exits)


@helper
def _measure_depths(
    forest: Forest, tops: TreeTops, tree: int, node_depths: Ints, rows_at_depth: Ints
) -> None:
    """Set `tops.depths` and `tops.dense_depths` for `tree`.

    `node_depths` [nodes] must be 1 at the exits and 0 elsewhere. `rows_at_depth` [nodes] is scratch.
    """
    root = forest.tree_offsets[tree]
    stop_node = forest.tree_offsets[tree + 1]
    for node in range(root, stop_node):
        rows_at_depth[node] = 0
    for node in range(root, stop_node):
        depth = node_depths[node]
        left = forest.left[node]
        if depth and left != LEAF:
            node_depths[left] = depth + 1
            node_depths[left + 1] = depth + 1
            rows_at_depth[root + depth] += forest.row_counts[node]
            tops.depths[tree] = max(tops.depths[tree], depth)
            if rows_at_depth[root + depth] > _MIN_DENSE_FRACTION * forest.row_counts[root]:
                tops.dense_depths[tree] = max(tops.dense_depths[tree], depth)


@inlined
def get_exit_node(tops: TreeTops, tree: int, exit_mask: int) -> Any:
    """Return the node at which a row with `exit_mask` leaves the top of `tree`."""
    return tops.exit_nodes[tree, uint64(trailing_zeros(exit_mask))]


@intrinsic
def route_through_top(
    _: Any,
    values: Any,
    column_offsets: Any,
    thresholds: Any,
    right_masks: Any,
    split_count: Any,
    exit_masks: Any,
) -> Any:
    """Compute the exit masks of LANE_COUNT rows.

    It equals this loop, but keeps `exit_masks` in registers, which the vectorizer does not reliably do:

        exit_masks[:LANE_COUNT] = all bits set
        for split in range(split_count):
            for row in range(LANE_COUNT):
                if not values[column_offsets[split] + row] <= thresholds[split]:
                    exit_masks[row] &= right_masks[split]
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        """Emit the LLVM instructions of the loop."""
        values, column_offsets, thresholds, right_masks, split_count, exit_masks = range(len(arguments))

        def emit_address(argument_index: int, element_index: Any) -> Any:
            """Emit the address of one element of an array argument."""
            array_signature = types.void(signature.args[argument_index])
            operands = (arguments[argument_index], element_index)
            return emit_element_address(context, builder, array_signature, operands)

        def to_vector_pointer(pointer: Any, element_type: Any) -> Any:
            """Cast `pointer` to a pointer to LANE_COUNT elements."""
            return builder.bitcast(pointer, ir.VectorType(element_type, LANE_COUNT).as_pointer())

        masks = cgutils.alloca_once_value(builder, emit_broadcast(builder, cgutils.int32_t(-1), LANE_COUNT))
        with cgutils.for_range(builder, arguments[split_count]) as loop:
            column_offset = builder.load(emit_address(column_offsets, loop.index))
            threshold = builder.load(emit_address(thresholds, loop.index))
            right_mask = builder.load(emit_address(right_masks, loop.index))
            column_pointer = to_vector_pointer(emit_address(values, column_offset), threshold.type)
            column = builder.load(column_pointer, align=4)
            goes_right = builder.fcmp_unordered(">", column, emit_broadcast(builder, threshold, LANE_COUNT))
            masks_if_left = builder.load(masks)
            masks_if_right = builder.and_(masks_if_left, emit_broadcast(builder, right_mask, LANE_COUNT))
            builder.store(builder.select(goes_right, masks_if_right, masks_if_left), masks)
        result_pointer = to_vector_pointer(emit_address(exit_masks, cgutils.intp_t(0)), cgutils.int32_t)
        builder.store(builder.load(masks), result_pointer, align=4)

    return types.void(values, column_offsets, thresholds, right_masks, types.intp, exit_masks), generate_code
