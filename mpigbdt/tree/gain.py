"""Leaf values, split scores, and the order of two splits. All searches on all ranks use these functions.

`node` is a NODE record and `best_split` a SPLIT record. Sums, values and scores are in fixed-point units.
The gain of a split is its score minus the score of its node as a leaf.
"""

import math
from typing import Any

from mpigbdt.compiled.kernel import inlined
from mpigbdt.tree.records import TreeParams

RELATIVE_MARGIN = 1e-12  # Bounds are widened by this fraction, which is far above any rounding error.

type Sums = tuple[int, int, int]  # the gradient sum, the hessian sum and the row count


@inlined
def apply_soft_threshold(gradient_sum: int, params: TreeParams) -> float:
    """Return the absolute value of `gradient_sum` minus the L1 penalty, and at least zero."""
    return max(abs(gradient_sum * 1.0) - params.l1, 0.0)


@inlined
def compute_newton_step(gradient_sum: int, hessian_sum: int, params: TreeParams) -> float:
    """Return the leaf value that minimizes the regularized second-order loss, without constraints."""
    step = apply_soft_threshold(gradient_sum, params) / max(hessian_sum + params.l2, 1.0)
    return -step if gradient_sum > 0 else step


@inlined
def compute_leaf_value(gradient_sum: int, hessian_sum: int, node: Any, params: TreeParams) -> float:
    """Return the Newton step, clipped to the monotone bounds of `node`."""
    return min(max(compute_newton_step(gradient_sum, hessian_sum, params), node.min_value), node.max_value)


@inlined
def compute_leaf_score(gradient_sum: int, hessian_sum: int, node: Any, params: TreeParams) -> float:
    """Return twice the decrease in the second-order loss that a leaf with these sums achieves.

    The leaf value is clipped to the monotone bounds of `node`. The score is convex in the two sums.
    """
    step = compute_newton_step(gradient_sum, hessian_sum, params)
    value = min(max(step, node.min_value), node.max_value)
    if value == step:
        return apply_soft_threshold(gradient_sum, params) * abs(step)
    return -(2 * (gradient_sum * value + params.l1 * abs(value)) + (hessian_sum + params.l2) * value * value)


@inlined
def _compute_unconstrained_score(
    left_gradient: int, left_hessian: int, total_gradient: int, total_hessian: int, params: TreeParams
) -> tuple[float, float]:
    """Return the numerator and denominator of the score of a split whose leaf values have no bounds."""
    left_norm = apply_soft_threshold(left_gradient, params)
    right_norm = apply_soft_threshold(total_gradient - left_gradient, params)
    left_weight = left_hessian + params.l2
    right_weight = (total_hessian - left_hessian) + params.l2
    numerator = left_norm * left_norm * right_weight + right_norm * right_norm * left_weight
    return numerator, left_weight * right_weight


@inlined
def compute_split_score(left_gradient: int, left_hessian: int, node: Any, params: TreeParams) -> float:
    """Return the sum of both leaf scores for the split of `node` whose left side has these sums."""
    if node.min_value > -math.inf or node.max_value < math.inf:
        left_score = compute_leaf_score(left_gradient, left_hessian, node, params)
        right_gradient = node.gradient_sum - left_gradient
        right_hessian = node.hessian_sum - left_hessian
        return left_score + compute_leaf_score(right_gradient, right_hessian, node, params)
    # With a single division, splits of integers that tie in exact arithmetic tie here too.
    numerator, denominator = _compute_unconstrained_score(
        left_gradient, left_hessian, node.gradient_sum, node.hessian_sum, params
    )
    return numerator / denominator


@inlined
def can_reach_score(
    min_score: float, gradient_sum: int, hessian_sum: int, node_sums: Sums, params: TreeParams
) -> bool:
    """Return False only if the split that has these sums on one side scores below `min_score`."""
    numerator, denominator = _compute_unconstrained_score(
        gradient_sum, hessian_sum, node_sums[0], node_sums[1], params
    )
    return numerator >= min_score * denominator


@inlined
def is_split_allowed(left_sums: Sums, node_sums: Sums, params: TreeParams) -> bool:
    """Return whether both sides reach the minimum hessian sum and row count."""
    _, left_hessian, left_count = left_sums
    has_min_hessian = min(left_hessian, node_sums[1] - left_hessian) >= params.min_hessian_sum
    has_min_rows = min(left_count, node_sums[2] - left_count) >= params.min_row_count
    return has_min_hessian & has_min_rows


@inlined
def can_split(node: Any, params: TreeParams) -> bool:
    """Return whether `node` is large enough for two leaves and is above the maximum depth."""
    is_large = node.row_count >= 2 * params.min_row_count and node.hessian_sum // 2 >= params.min_hessian_sum
    return is_large and node.depth < params.max_depth


@inlined
def get_node_sums(node: Any) -> Sums:
    """Return the gradient sum, hessian sum and row count of `node`."""
    return node.gradient_sum, node.hessian_sum, node.row_count


@inlined
def is_better_split(
    score: float, feature: int, value_below: float, missing_left: int, best_split: Any
) -> bool:
    """Return whether the split with these fields replaces `best_split`.

    The higher score wins. Ties go to the lowest feature, then to the lowest threshold, and then to the split
    that sends missing values right.
    """
    if score != best_split.score:
        return score > best_split.score
    if feature != best_split.feature:
        return feature < best_split.feature
    return value_below < best_split.value_below or (
        value_below == best_split.value_below and missing_left < best_split.missing_left
    )


@inlined
def evaluate_threshold(
    present_sums: Sums,
    missing_sums: Sums,
    feature: int,
    value_below: float,
    direction: int,
    node: Any,
    params: TreeParams,
    best_split: Any,
) -> bool:
    """Evaluate the split just above `value_below`, with the missing values on either side.

    `present_sums` covers the non-missing values up to `value_below`, and `direction` is the feature's
    monotone constraint. Return whether the split was better than `best_split`, which then holds it.
    """
    is_improved = False
    node_sums = get_node_sums(node)
    for missing_left in range(1 + (missing_sums[1] > 0)):
        left_gradient = present_sums[0] + missing_left * missing_sums[0]
        left_hessian = present_sums[1] + missing_left * missing_sums[1]
        min_score = best_split.score * (1 - RELATIVE_MARGIN)
        if not can_reach_score(min_score, left_gradient, left_hessian, node_sums, params):
            continue
        left_count = present_sums[2] + missing_left * missing_sums[2]
        if not is_split_allowed((left_gradient, left_hessian, left_count), node_sums, params):
            continue
        if direction:
            right_value = compute_leaf_value(
                node.gradient_sum - left_gradient, node.hessian_sum - left_hessian, node, params
            )
            left_value = compute_leaf_value(left_gradient, left_hessian, node, params)
            if (right_value - left_value) * direction < 0:
                continue
        score = compute_split_score(left_gradient, left_hessian, node, params)
        # If the node has no missing values, those met in prediction go to the child with more weight.
        default_left = (
            missing_left if missing_sums[1] else int(left_hessian > node.hessian_sum - left_hessian)
        )
        if is_better_split(score, feature, value_below, default_left, best_split):
            best_split.score = score
            best_split.feature = feature
            best_split.value_below = value_below
            best_split.missing_left = default_left
            best_split.left_gradient_sum = left_gradient
            best_split.left_hessian_sum = left_hessian
            is_improved = True
    return is_improved
