"""Initialize the root and the children of split nodes, and list the nodes that have a split."""

from typing import Any

import numpy as np

from mpigbdt.compiled.hashing import hash_item
from mpigbdt.compiled.kernel import helper, inlined
from mpigbdt.compiled.types import Ints
from mpigbdt.tree.gain import compute_leaf_score, compute_leaf_value
from mpigbdt.tree.records import MAX_LABEL, NO_FEATURE, NO_LABEL, NONE, Nodes, RootInput, Splits, TreeParams

_ROUNDING_TOLERANCE = 1e-14  # A gain below this fraction of the node's score is rounding error.
_MIN_POSITIVE_GAIN = 1e-30  # This rejects a gain of zero where the node's score is zero too.


@helper
def _initialize_leaf(node: Any, split: Any, params: TreeParams) -> None:
    """Mark `node` as a leaf, compute its score, and reset `split` to the score that a split must reach."""
    node.left = NONE
    node.cache_offset = NONE
    node.score = compute_leaf_score(node.gradient_sum, node.hessian_sum, node, params)
    rounding_error = abs(node.score) * _ROUNDING_TOLERANCE
    min_gain = params.min_gain * (1 + _ROUNDING_TOLERANCE)
    split.score = node.score + rounding_error + min_gain + _MIN_POSITIVE_GAIN
    split.feature = NO_FEATURE


@inlined
def initialize_root(nodes: Nodes, splits: Splits, root: RootInput, params: TreeParams) -> None:
    """Make `nodes[0]` a leaf with the sums of `root`, and reset `splits[0]`."""
    node = nodes[0]
    node.parent = NONE
    node.depth = 0
    node.min_value = -np.inf
    node.max_value = np.inf
    node.random_key = root.features_key
    node.label = root.features_key
    node.row_label = NO_LABEL + 1
    node.gradient_sum = root.gradient_sum
    node.hessian_sum = root.hessian_sum
    node.row_count = root.in_bag_count
    _initialize_leaf(node, splits[0], params)


@helper
def initialize_children(
    nodes: Nodes,
    splits: Splits,
    parents: Ints,
    first_child: int,
    left_counts: Ints,
    directions: Ints,
    params: TreeParams,
) -> None:
    """Create two leaves for each node in `parents`, at consecutive indexes from `first_child`.

    `left_counts` [parent] has the in-bag row counts of the left children over all teams, and `directions`
    [column] the monotone constraints.
    """
    for parent_index in range(parents.size):
        parent = nodes[parents[parent_index]]
        split = splits[parents[parent_index]]
        parent.left = first_child + 2 * parent_index
        left = nodes[parent.left]
        right = nodes[parent.left + 1]
        left.gradient_sum = split.left_gradient_sum
        left.hessian_sum = split.left_hessian_sum
        left.row_count = left_counts[parent_index]
        right.gradient_sum = parent.gradient_sum - split.left_gradient_sum
        right.hessian_sum = parent.hessian_sum - split.left_hessian_sum
        right.row_count = parent.row_count - left_counts[parent_index]
        left_value = compute_leaf_value(left.gradient_sum, left.hessian_sum, parent, params)
        right_value = compute_leaf_value(right.gradient_sum, right.hessian_sum, parent, params)
        middle_value = left_value / 2 + right_value / 2
        for side in range(2):
            child = nodes[parent.left + side]
            child.parent = parents[parent_index]
            child.depth = parent.depth + 1
            child.random_key = hash_item(parent.random_key, side)
            is_larger = side == (left.row_count <= right.row_count)
            child.label = parent.label if is_larger else child.random_key
            new_label = parent.left // 2 + NO_LABEL + 2
            child.row_label = parent.row_label if is_larger else new_label * (new_label <= MAX_LABEL)
            # This is positive if the child's values must exceed its sibling's, and negative for the reverse.
            child_direction = directions[split.column] * (2 * side - 1)
            child.min_value = middle_value if child_direction > 0 else parent.min_value
            child.max_value = middle_value if child_direction < 0 else parent.max_value
            _initialize_leaf(child, splits[parent.left + side], params)


@helper
def order_siblings_by_size(nodes: Nodes, left: int) -> tuple[int, int]:
    """Return the indexes of node `left` and its right sibling, the one with fewer rows first.

    For the root, return (0, 0).
    """
    right = left + 1 if left else 0
    return (left, right) if nodes[left].row_count <= nodes[right].row_count else (right, left)


@helper
def select_splittable_nodes(splits: Splits, start_node: int, stop_node: int, selected_nodes: Ints) -> int:
    """Write the nodes of the range that have a split to `selected_nodes`, and return their number."""
    selected_count = 0
    for node_index in range(start_node, stop_node):
        selected_nodes[selected_count] = node_index
        selected_count += splits[node_index].feature != NO_FEATURE
    return selected_count
