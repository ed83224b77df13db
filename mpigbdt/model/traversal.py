"""Compute leaf indices, or the scores of a few rows, directly from the `Forest` without preparation."""

import numpy as np

from mpigbdt.compiled.kernel import inlined, kernel
from mpigbdt.compiled.types import Array, Floats2D, Ints, uint64
from mpigbdt.model.forest import Forest, get_level_code, is_left_category
from mpigbdt.model.tree import LEAF

_GROUP_TREES = 64  # So many trees descend together, which lets the processor overlap their cache misses.
_LEAF_BLOCK_ROWS = 256  # This bounds the temporary arrays of `store_leaf_indices`.


def add_traversal_scores(forest: Forest, rows: Array, scores: Array, first_row: int) -> None:
    """Add the leaf values for `rows` [rows, features] to `scores` [outputs, all rows], from `first_row`."""
    _add_scores_unchecked(forest, np.array(rows, np.float64, order="C"), scores, first_row)


def store_leaf_indices(forest: Forest, rows: Array, leaves: Array, first_row: int) -> None:
    """Write the leaves' node indices for `rows` [rows, features] to `leaves` [all rows, trees]."""
    for start in range(0, len(rows), _LEAF_BLOCK_ROWS):
        block = np.array(rows[start : start + _LEAF_BLOCK_ROWS], np.float64, order="C")
        block_leaves = leaves[first_row + start :][: len(block)]
        block_leaves[:] = _find_leaves(forest, block).reshape(block_leaves.shape)


def add_scores_with_numpy(forest: Forest, rows: Array, scores: Array, first_row: int) -> None:
    """Do the work of `add_traversal_scores` without a kernel."""
    row_count, feature_count = rows.shape
    cells = np.array(rows, np.float64, order="C")
    for feature in set(forest.feature[forest.bitset_offsets > 0].tolist()):
        codes = forest.codes[forest.code_offsets[feature] : forest.code_offsets[feature + 1]]
        column = cells[:, feature]
        is_valid = (column >= 0) & (column < len(codes)) & (column == np.floor(column))
        column[is_valid] = codes[column[is_valid].astype(np.int64)]
        column[~is_valid] = 0
    nodes = np.repeat(forest.tree_offsets[:-1], row_count)  # [trees * rows]
    active = np.flatnonzero(forest.left[nodes] != LEAF)
    while active.size:
        splits = nodes[active]
        values = cells.ravel()[active % row_count * feature_count + forest.feature[splits]]
        goes_left = (values <= forest.threshold[splits]) | (forest.missing_left[splits] & np.isnan(values))
        categorical = np.flatnonzero(forest.bitset_offsets[splits])
        bits = forest.bitset_offsets[splits[categorical]] + values[categorical].astype(np.int64)
        goes_left[categorical] = forest.bitsets[bits >> 3] >> (bits & 7) & 1
        children = forest.left[splits] + ~goes_left
        nodes[active] = children
        active = active.compress(forest.left[children] != LEAF)
    leaf_values = forest.value.reshape(-1, forest.leaf_width)[nodes.reshape(-1, row_count)].swapaxes(1, 2)
    for round_values in leaf_values.reshape(-1, len(scores), row_count):
        scores[:, first_row : first_row + row_count] += round_values


@kernel
def _add_scores(forest: Forest, rows: Floats2D, scores: Floats2D, first_row: int) -> None:
    """Add the leaf values for `rows` [rows, features] to `scores` [outputs, all rows], from `first_row`."""
    tree_count = forest.tree_offsets.size - 1
    nodes = np.empty(_GROUP_TREES, np.uint64)
    for row in range(len(rows)):
        output = 0
        for first_tree in range(0, tree_count, _GROUP_TREES):
            group_size = min(_GROUP_TREES, tree_count - first_tree)
            _find_group_leaves(forest, first_tree, group_size, rows, row, nodes)
            for index in range(group_size):
                for value_index in range(forest.leaf_width):
                    value = forest.value[np.int64(nodes[index]) * forest.leaf_width + value_index]
                    scores[output, first_row + row] += value
                    output = output + 1 if output + 1 < len(scores) else 0


@kernel
def _find_leaves(forest: Forest, rows: Floats2D) -> Ints:
    """Return the node index [rows * trees] within each tree of the leaves of `rows` [rows, features]."""
    tree_count = forest.tree_offsets.size - 1
    leaves = np.empty(len(rows) * tree_count, np.int64)
    nodes = np.empty(_GROUP_TREES, np.uint64)
    for first_tree in range(0, tree_count, _GROUP_TREES):
        group_size = min(_GROUP_TREES, tree_count - first_tree)
        for row in range(len(rows)):
            _find_group_leaves(forest, first_tree, group_size, rows, row, nodes)
            for tree in range(first_tree, first_tree + group_size):
                leaves[row * tree_count + tree] = (
                    np.int64(nodes[tree - first_tree]) - forest.tree_offsets[tree]
                )
    return leaves


@inlined
def _find_group_leaves(
    forest: Forest, first_tree: int, group_size: int, rows: Floats2D, row: int, nodes: Array
) -> None:
    """Write the leaves of `row` of `rows` in `group_size` trees, from `first_tree`, to `nodes`."""
    for index in range(group_size):
        nodes[index] = forest.tree_offsets[first_tree + index]
    has_splits = True
    while has_splits:
        has_splits = False
        for index in range(group_size):
            if forest.left[nodes[index]] != LEAF:
                nodes[index] = _select_child(forest, nodes[index], rows, row)
                has_splits = True


@inlined
def _select_child(forest: Forest, node: int, rows: Floats2D, row: int) -> int:
    """Return the child of the split `node` that `row` of `rows` [rows, features] goes to."""
    feature = forest.feature[node]
    value = rows[row, uint64(feature)]
    if forest.bitset_offsets[node]:
        goes_left = is_left_category(forest, int(np.int64(node)), get_level_code(forest, feature, value))
    else:
        goes_left = (value <= forest.threshold[node]) | (forest.missing_left[node] & np.isnan(value))
    return forest.left[node] + 1 - goes_left


# Checking the types of a `Forest` would take longer than predicting a row.
_add_scores_unchecked = _add_scores.bind_argument_types()
