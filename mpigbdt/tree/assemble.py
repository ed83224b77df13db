"""Convert the nodes of a grown tree to the model's `Tree`."""

from typing import Any

import numpy as np

from mpigbdt.compiled.kernel import kernel
from mpigbdt.compiled.types import Array
from mpigbdt.dataset.bin_edges import compute_midpoint
from mpigbdt.model.tree import LEAF, Tree
from mpigbdt.tree.gain import compute_leaf_value
from mpigbdt.tree.records import NONE, ROW_KINDS, GrowingTree, TreeParams

_ROW_KIND_COUNT = len(ROW_KINDS)


def assemble_tree(node_arrays: tuple[Array, ...], category_ranges: Array, categories: Array) -> Tree:
    """Return the `Tree` for the results of `flatten_nodes`. Its leaf values are Newton steps."""
    categories_by_node = {node: categories[start:stop] for node, start, stop in category_ranges.tolist()}
    fields: list[Any] = [*node_arrays, categories_by_node]
    return Tree(*fields)


@kernel
def flatten_nodes(
    tree: GrowingTree, node_count: int, params: TreeParams, gradient_scale: float, hessian_scale: float
) -> Any:
    """Return the nodes of `tree` as arrays in breadth-first order, whatever the order of growth was.

    Dropped nodes among the first `node_count` are left out, and the two scales convert from fixed point. The
    results are: the tuple of the array fields of a `Tree`; a row (node, start, stop) for each categorical
    split; the categories that those ranges index; and the spans [node, row kind, start or stop], which are
    empty for split nodes.
    """
    order = np.empty(node_count, np.int64)
    order[0] = 0
    output_count = 1
    category_count = 0
    for index in range(node_count):
        if index < output_count and tree.nodes[order[index]].left != NONE:
            order[output_count] = tree.nodes[order[index]].left
            order[output_count + 1] = order[output_count] + 1
            output_count += 2
            category_count = max(category_count, tree.splits[order[index]].category_stop)

    features = np.empty(output_count, np.int32)
    thresholds = np.empty(output_count)
    missing_left = np.empty(output_count, np.bool_)
    left_children = np.empty(output_count, np.int32)
    values = np.empty(output_count)
    gains = np.empty(output_count)
    covers = np.empty(output_count)
    row_counts = np.empty(output_count, np.int64)
    spans = np.empty((output_count, _ROW_KIND_COUNT, 2), np.int64)
    category_ranges = np.empty((output_count, 3), np.int64)
    next_child = 1
    categorical_count = 0
    for index in range(output_count):
        node = tree.nodes[order[index]]
        split = tree.splits[order[index]]
        covers[index] = node.hessian_sum / hessian_scale
        row_counts[index] = node.row_count
        for row_kind in range(_ROW_KIND_COUNT):
            for side in range(2):
                spans[index, row_kind, side] = tree.spans[order[index], row_kind, side] * (node.left == NONE)
        if node.left == NONE:
            features[index] = LEAF
            left_children[index] = LEAF
            thresholds[index] = 0.0
            missing_left[index] = False
            gains[index] = 0.0
            leaf_value = compute_leaf_value(node.gradient_sum, node.hessian_sum, node, params)
            values[index] = leaf_value * (hessian_scale / gradient_scale)
            continue
        features[index] = split.feature
        left_children[index] = next_child
        next_child += 2
        values[index] = 0.0
        thresholds[index] = compute_midpoint(split.value_below, split.value_above)
        missing_left[index] = split.missing_left
        gains[index] = (split.score - node.score) * (hessian_scale / gradient_scale / gradient_scale)
        category_ranges[categorical_count, 0] = index
        category_ranges[categorical_count, 1] = split.category_start
        category_ranges[categorical_count, 2] = split.category_stop
        categorical_count += split.category_start < split.category_stop
    node_arrays = features, thresholds, missing_left, left_children, values, gains, covers, row_counts
    return node_arrays, category_ranges[:categorical_count], tree.categories[:category_count].copy(), spans


def enforce_monotone_constraints(tree: Tree, directions: dict[int, int]) -> None:
    """Clip the leaf values of `tree` in place, so that it is monotone in `directions` {feature: 1 or -1}.

    This is for values from a line search, which ignores the constraints.
    """
    split_nodes = np.flatnonzero(tree.left != LEAF)
    edges = list(zip(split_nodes.tolist(), tree.left[split_nodes].tolist(), strict=True))
    means = tree.value.tolist()
    weights = tree.cover.tolist()
    for node, left in reversed(edges):
        means[node] = (means[left] * weights[left] + means[left + 1] * weights[left + 1]) / weights[node]
    min_values = [-np.inf] * len(means)
    max_values = [np.inf] * len(means)
    for node, left in edges:
        direction = directions.get(tree.feature[node], 0)
        middle_value = min(max((means[left] + means[left + 1]) / 2, min_values[node]), max_values[node])
        for child, child_direction in ((left, -direction), (left + 1, direction)):
            min_values[child] = middle_value if child_direction > 0 else min_values[node]
            max_values[child] = middle_value if child_direction < 0 else max_values[node]
    np.clip(tree.value, min_values, max_values, out=tree.value, where=tree.left == LEAF)
