"""An exhaustive search over all thresholds, as an oracle for the package's bounded search."""

from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    gain: float
    feature: int
    threshold: float
    missing_left: bool


def compute_leaf_score(gradient_sum, hessian_sum, l2, l1):
    """Return twice the decrease in the regularized second-order loss for a leaf with these sums."""
    return np.maximum(np.abs(gradient_sum) - l1, 0) ** 2 / (hessian_sum + l2)


def list_allowed_splits(
    x, gradients, hessians, l2=1.0, l1=0.0, min_child_weight=1.0, min_samples_leaf=1, monotone=None
):
    """Return every allowed numeric `Split` of the rows `x` [row, feature], in the order that breaks ties."""
    splits = []
    lanes = np.array([gradients, hessians, np.ones(len(gradients))])
    node_sums = np.array([[lane.sum()] for lane in lanes])
    node_score = compute_leaf_score(*node_sums[:2], l2, l1)
    for feature, column in enumerate(x.T):
        is_missing = np.isnan(column)
        values, value_indices = np.unique(column[~is_missing], return_inverse=True)
        prefix_sums = np.array(
            [np.bincount(value_indices, lane[~is_missing], len(values)).cumsum() for lane in lanes]
        )
        missing_sums = np.array([[lane[is_missing].sum()] for lane in lanes])
        thresholds = np.append(values[:-1] / 2 + values[1:] / 2, np.inf)[: len(values)]
        for missing_left in (False, True) if is_missing.any() else (False,):
            left = prefix_sums + missing_sums if missing_left else prefix_sums
            right = node_sums - left
            is_allowed = np.minimum(left[1], right[1]) >= min_child_weight
            is_allowed &= np.minimum(left[2], right[2]) >= min_samples_leaf
            left = left[:, is_allowed]
            right = right[:, is_allowed]
            gains = (
                compute_leaf_score(*left[:2], l2, l1) + compute_leaf_score(*right[:2], l2, l1) - node_score
            )
            value_increases = left[0] / (left[1] + l2) - right[0] / (right[1] + l2)
            is_monotone = value_increases * (monotone or {}).get(feature, 0) >= 0
            default_left = np.full(len(gains), missing_left) if is_missing.any() else left[1] > right[1]
            fields = gains[is_monotone], thresholds[is_allowed][is_monotone], default_left[is_monotone]
            splits += [
                Split(gain, feature, threshold, bool(is_left))
                for gain, threshold, is_left in zip(*fields, strict=True)
            ]
    return sorted(splits, key=lambda split: split[1:])


def compute_left_mask(tree, node, x):
    """Return which rows of `x` the split at `node` sends to its left child."""
    column = x[:, tree.feature[node]]
    if node in tree.categories:
        return np.isin(column, tree.categories[node])
    return np.where(np.isnan(column), tree.missing_left[node], column <= tree.threshold[node])


def traverse_tree(tree, x):
    """Yield each node of `tree` in breadth-first order, with its depth and the indexes of its rows in `x`."""
    queue = [(0, 0, np.arange(len(x)))]
    for node, depth, rows in queue:
        yield node, depth, rows
        if tree.left[node] >= 0:
            is_left = compute_left_mask(tree, node, x[rows])
            queue.append((tree.left[node], depth + 1, rows[is_left]))
            queue.append((tree.left[node] + 1, depth + 1, rows[~is_left]))


def assert_optimal_splits(tree, x, gradients, hessians, max_depth, ties_are_exact=False, **settings):
    """Assert that each node of `tree` has the best split, or is a leaf because no split has a gain.

    If `ties_are_exact`, the split must also be the first of those that tie. `settings` are the keywords of
    `list_allowed_splits`.
    """
    x = x.astype(float)
    for node, depth, rows in traverse_tree(tree, x):
        assert tree.count[node] == len(rows)
        if depth == max_depth:
            assert tree.left[node] < 0
            continue
        node_gradients = gradients[rows]
        splits = list_allowed_splits(x[rows], node_gradients, hessians[rows], **settings)
        best_gain = max((split.gain for split in splits), default=0.0)
        tolerance = (
            1e-9 * max(best_gain, 0) + 1e-11 * (node_gradients**2).sum() + 1e-12 * node_gradients.sum() ** 2
        )
        if tree.left[node] < 0:
            assert best_gain <= tolerance
            continue
        best_splits = [split[1:] for split in splits if split.gain >= best_gain - tolerance]
        actual_split = (tree.feature[node], tree.threshold[node], tree.missing_left[node])
        assert actual_split in (best_splits[:1] if ties_are_exact else best_splits)
        assert abs(tree.gain[node] - best_gain) <= tolerance
