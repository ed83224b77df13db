"""Select the nodes to split next under `max_leaves`.

The tree is the one that splitting the best leaf, one at a time, would give. But on several workers each step
costs barriers and collectives, so it also splits, speculatively, the leaves that are likely to be selected
soon. A split is committed once it is the best in the queue, and is dropped if the tree is finished first.
"""

from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.types import Ints
from mpigbdt.tree.records import NO_FEATURE, NONE, Nodes, Splits, TreeParams

_LOOKAHEAD_FRACTION = 0.33  # of the splits that are not committed
# These limit the number of nodes that the lookahead visits. Otherwise every step of a deep tree would revisit
# all speculative splits.
_BASE_VISIT_COUNT = 256
_VISITS_PER_SELECTED_NODE = 16
_HEAP_SIZE, _COMMITTED_COUNT = range(2)


class LeafQueue(NamedTuple):
    """The leaves of the committed tree that have a split. Only worker 0 uses it."""

    heap: Ints  # a binary heap of node indexes, kept from step to step
    scratch_heap: Ints
    counts: Ints  # at _HEAP_SIZE and _COMMITTED_COUNT
    lookahead_fraction: float


def make_leaf_queue(node_capacity: int, worker_count: int) -> LeafQueue:
    """Allocate a queue for trees of up to `node_capacity` nodes, which `worker_count` workers grow in all."""
    heap, scratch_heap = np.empty((2, node_capacity), np.int64)
    return LeafQueue(heap, scratch_heap, np.zeros(2, np.int64), _LOOKAHEAD_FRACTION * (worker_count > 1))


@helper
def select_best_first_nodes(
    nodes: Nodes, splits: Splits, params: TreeParams, queue: LeafQueue, selected_nodes: Ints
) -> int:
    """Write the nodes to split now to `selected_nodes`, and return their number.

    If there are none, the tree is finished, and the splits that are not committed are dropped.
    """
    heap = queue.heap
    heap_size = queue.counts[_HEAP_SIZE]
    committed_count = queue.counts[_COMMITTED_COUNT]
    if nodes.size == 1:
        heap[0] = 0
        heap_size = int(splits[0].feature != NO_FEATURE)
        committed_count = 0
    max_split_count = params.max_leaves - 1
    while heap_size and committed_count < max_split_count and nodes[heap[0]].left != NONE:
        heap_size = _expand_best_leaf(heap, heap_size, committed_count, nodes, splits, params)
        committed_count += 1
    queue.counts[_HEAP_SIZE] = heap_size
    queue.counts[_COMMITTED_COUNT] = committed_count
    if not heap_size or committed_count == max_split_count:
        _drop_speculative_splits(nodes, heap[:heap_size])
        return 0

    scratch_heap = queue.scratch_heap
    for index in range(heap_size):
        scratch_heap[index] = heap[index]
    selected_count = 0
    for visit in range(1 + int(queue.lookahead_fraction * (max_split_count - committed_count - 1))):
        if not heap_size or visit >= _BASE_VISIT_COUNT + _VISITS_PER_SELECTED_NODE * selected_count:
            break
        if nodes[scratch_heap[0]].left == NONE:
            selected_nodes[selected_count] = scratch_heap[0]
            selected_count += 1
        heap_size = _expand_best_leaf(scratch_heap, heap_size, committed_count + visit, nodes, splits, params)
    return selected_count


@inlined
def _drop_speculative_splits(nodes: Nodes, leaves: Ints) -> None:
    """Mark `leaves` and all their descendants as not split."""
    for index in leaves:
        nodes[index].left = NONE
    for index in range(1, nodes.size):  # parents before their children
        if nodes[nodes[index].parent].left == NONE:
            nodes[index].left = NONE


@helper
def _expand_best_leaf(
    heap: Ints, heap_size: int, split_number: int, nodes: Nodes, splits: Splits, params: TreeParams
) -> int:
    """Replace the top of `heap` by those of its children that have a split, and return the new size.

    `split_number` is the number of splits that precede this one, which orders leaves of equal gain.
    """
    left = nodes[heap[0]].left
    heap_size -= 1
    last_node = heap[heap_size]
    slot = 0
    while 2 * slot + 1 < heap_size:
        child_slot = 2 * slot + 1
        if child_slot + 1 < heap_size and _has_priority(
            heap[child_slot + 1], heap[child_slot], nodes, splits, params
        ):
            child_slot += 1
        if not _has_priority(heap[child_slot], last_node, nodes, splits, params):
            break
        heap[slot] = heap[child_slot]
        slot = child_slot
    heap[slot] = last_node

    for side in range(0 if left == NONE else 2):
        child = left + side
        if splits[child].feature == NO_FEATURE:
            continue
        nodes[child].queue_order = 2 * split_number + side
        slot = heap_size
        while slot and _has_priority(child, heap[(slot - 1) // 2], nodes, splits, params):
            heap[slot] = heap[(slot - 1) // 2]
            slot = (slot - 1) // 2
        heap[slot] = child
        heap_size += 1
    return heap_size


@inlined
def _has_priority(index: int, other: int, nodes: Nodes, splits: Splits, params: TreeParams) -> bool:
    """Return whether node `index` is split before node `other`.

    The order is by lower depth (unless `params.is_leafwise`), then higher gain, then lower `queue_order`.
    """
    if not params.is_leafwise and nodes[index].depth != nodes[other].depth:
        return nodes[index].depth < nodes[other].depth
    gain = splits[index].score - nodes[index].score
    other_gain = splits[other].score - nodes[other].score
    if gain != other_gain:
        return gain > other_gain
    return nodes[index].queue_order < nodes[other].queue_order
