"""Upper bounds on the scores of the splits inside a bin.

Inside a bin, the left gradient sum lies between the sums with only the bin's negative or only its positive
gradients added, and the left hessian sum between the sums without and with the bin. The score is convex, so
the corners of that box bound every split in the bin.

`start_sums` and `stop_sums` are the lanes of the prefix sums before and after the bin.
`excluded_sums` is subtracted from them to give the left side.
"""

import math
from typing import Any

import numpy as np

from mpigbdt.compiled.kernel import inlined
from mpigbdt.tree.gain import (
    RELATIVE_MARGIN,
    Sums,
    can_reach_score,
    compute_split_score,
    get_node_sums,
)
from mpigbdt.tree.histogram.layout import (
    COUNT_LANE,
    GRADIENT_LANE,
    HESSIAN_LANE,
    POSITIVE_LANE,
    FeatureHistogram,
    get_bin_lanes,
    get_bin_sums,
)
from mpigbdt.tree.records import TreeParams


@inlined
def can_box_reach_score(
    start_sums: Any,
    stop_sums: Any,
    excluded_sums: Sums,
    min_score: float,
    node_sums: Sums,
    params: TreeParams,
) -> bool:
    """Return whether an allowed split between two prefix sums of four lanes may reach `min_score`."""
    min_gradient, max_gradient, min_hessian, max_hessian = _compute_bounding_box(
        start_sums, stop_sums, excluded_sums, node_sums, params
    )
    can_reach = (
        can_reach_score(min_score, min_gradient, min_hessian, node_sums, params)
        | can_reach_score(min_score, min_gradient, max_hessian, node_sums, params)
        | can_reach_score(min_score, max_gradient, min_hessian, node_sums, params)
        | can_reach_score(min_score, max_gradient, max_hessian, node_sums, params)
    )
    max_left_count = stop_sums[COUNT_LANE] - excluded_sums[2]
    max_right_count = node_sums[2] + excluded_sums[2] - start_sums[COUNT_LANE]
    has_min_rows = min(max_left_count, max_right_count) >= params.min_row_count
    return can_reach & (max_hessian >= min_hessian) & has_min_rows


@inlined
def _compute_bounding_box(
    start_sums: Any, stop_sums: Any, excluded_sums: Sums, node_sums: Sums, params: TreeParams
) -> tuple[int, int, int, int]:
    """Return the min and max left gradient sum, then left hessian sum, of the allowed splits in a bin."""
    positive_sum = stop_sums[POSITIVE_LANE] - start_sums[POSITIVE_LANE]
    min_hessian = max(start_sums[HESSIAN_LANE] - excluded_sums[1], params.min_hessian_sum)
    max_hessian = min(stop_sums[HESSIAN_LANE] - excluded_sums[1], node_sums[1] - params.min_hessian_sum)
    min_gradient = stop_sums[GRADIENT_LANE] - excluded_sums[0] - positive_sum
    max_gradient = start_sums[GRADIENT_LANE] - excluded_sums[0] + positive_sum
    return min_gradient, max_gradient, min_hessian, max_hessian


@inlined
def compute_score_bound(histogram: FeatureHistogram, bin_index: int, node: Any, params: TreeParams) -> float:
    """Return an upper bound on the score of any allowed split inside one bin, or -inf if there is none.

    `histogram` holds prefix sums, of four lanes or packed.
    """
    missing_sums = get_bin_sums(histogram, 0)
    score_bound = -np.inf
    start_sums = get_bin_lanes(histogram, bin_index - 1)
    stop_sums = get_bin_lanes(histogram, bin_index)
    for missing_right in range(1 + (missing_sums[1] > 0)):
        excluded_sums = (
            missing_right * missing_sums[0],
            missing_right * missing_sums[1],
            missing_right * missing_sums[2],
        )
        min_gradient, max_gradient, min_hessian, max_hessian = _compute_bounding_box(
            start_sums, stop_sums, excluded_sums, get_node_sums(node), params
        )
        min_count = max(start_sums[COUNT_LANE] - excluded_sums[2] + 1, params.min_row_count)
        max_count = min(stop_sums[COUNT_LANE] - excluded_sums[2] - 1, node.row_count - params.min_row_count)
        if min_hessian > max_hessian or min_count > max_count:
            continue
        if histogram.direction and params.l1 == 0:
            # The side with the greater value is the sign of a linear function of the left sums, so two
            # corners decide it.
            left_gradient = max_gradient if histogram.direction > 0 else min_gradient
            if not (
                _may_be_monotone(left_gradient, min_hessian, histogram.direction, node, params)
                or _may_be_monotone(left_gradient, max_hessian, histogram.direction, node, params)
            ):
                continue
        for corner in range(4):
            left_gradient = max_gradient if corner & 1 else min_gradient
            left_hessian = max_hessian if corner & 2 else min_hessian
            score_bound = max(score_bound, compute_split_score(left_gradient, left_hessian, node, params))
    return score_bound * (1 + math.copysign(RELATIVE_MARGIN, score_bound))


@inlined
def _may_be_monotone(
    left_gradient: int, left_hessian: int, direction: int, node: Any, params: TreeParams
) -> bool:
    """Return False only if, without L1, the leaf values of the split with these sums violate `direction`."""
    left_term = left_gradient * (node.hessian_sum - left_hessian + params.l2)
    right_term = (node.gradient_sum - left_gradient) * (left_hessian + params.l2)
    return direction * (left_term - right_term) >= -RELATIVE_MARGIN * (abs(left_term) + abs(right_term))
