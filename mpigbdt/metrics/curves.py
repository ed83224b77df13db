"""The areas under the ROC and precision-recall curves, computed exactly over all ranks.

Each class's scores are sorted across the ranks, with equal scores merged. The weights are integers, so their
cumulative sums do not depend on the boundaries between the ranks' ranges.
"""

import math
from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.kernel import kernel
from mpigbdt.compiled.types import Array, Floats, Ints
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.ordering import choose_pivots, count_keys_per_rank, find_run_starts
from mpigbdt.parallel.sums import compute_global_sum


class _ScoreDistribution(NamedTuple):
    """The distinct scores of one class in ascending order, and the total weight at each."""

    scores: Floats
    weights: Ints


def compute_curve_area(
    is_positive: Array, scores: Array, weights: Array | None, comm: Communicator, use_precision: bool
) -> float:
    """Return the ROC AUC, or with `use_precision` the average precision. Collective.

    The arrays are [local rows], and `weights` holds integers. The result is NaN unless both classes occur.
    """
    positives, negatives = (
        _build_distribution(
            np.compress(mask, scores), None if weights is None else np.compress(mask, weights)
        )
        for mask in (is_positive, ~is_positive)
    )
    nonempty_rank_count = comm.allreduce(np.array([int(len(scores) > 0)]))[0]
    if nonempty_rank_count > 1:
        pivots = choose_pivots(np.sort(np.concatenate([positives.scores, negatives.scores])), comm)
        positives = _redistribute_by_score(positives, pivots, comm)
        negatives = _redistribute_by_score(negatives, pivots, comm)
    weights_by_rank = comm.allgather_stacked(np.array([positives.weights.sum(), negatives.weights.sum()]))
    positive_weight, negative_weight = weights_by_rank.sum(axis=0).tolist()
    if min(positive_weight, negative_weight) <= 0:
        return math.nan
    true_positives, false_positives = weights_by_rank[comm.rank + 1 :].sum(axis=0).tolist()
    areas = _compute_segment_areas(
        positives, negatives, true_positives, false_positives, negative_weight, use_precision
    )
    return compute_global_sum(areas, comm) / positive_weight


def _build_distribution(scores: Array, weights: Array | None) -> _ScoreDistribution:
    """Sort `scores` [rows], and add up the `weights` of equal scores. Without weights, each row counts 1."""
    if weights is None:
        scores = np.sort(scores)
        run_starts = find_run_starts(scores)
        return _ScoreDistribution(scores[run_starts], np.diff(run_starts, append=len(scores)))
    order = np.argsort(scores)
    scores = scores[order]
    run_starts = find_run_starts(scores)
    return _ScoreDistribution(scores[run_starts], np.add.reduceat(weights[order], run_starts))


def _redistribute_by_score(
    distribution: _ScoreDistribution, pivots: Array, comm: Communicator
) -> _ScoreDistribution:
    """Send each score to the rank whose range in `pivots` holds it, and return this rank's. Collective."""
    send_counts = count_keys_per_rank(distribution.scores, pivots, comm)
    scores = comm.alltoallv(distribution.scores, send_counts)[0]
    weights = comm.alltoallv(distribution.weights, send_counts)[0]
    return _build_distribution(scores, weights)


@kernel
def _compute_segment_areas(
    positives: _ScoreDistribution,
    negatives: _ScoreDistribution,
    true_positives: int,
    false_positives: int,
    negative_weight: int,
    use_precision: bool,
) -> Floats:
    """Return, for each distinct positive score, its weight times the precision or specificity at it.

    `true_positives` and `false_positives` are the classes' weights on the ranks that hold higher scores.
    `negative_weight` is the total over all ranks.
    """
    areas = np.empty(positives.scores.size)
    negative_index = negatives.scores.size - 1
    for positive_index in range(positives.scores.size - 1, -1, -1):
        threshold = positives.scores[positive_index]
        while negative_index >= 0 and negatives.scores[negative_index] > threshold:
            false_positives += negatives.weights[negative_index]
            negative_index -= 1
        tied_weight = 0
        if negative_index >= 0 and negatives.scores[negative_index] == threshold:
            tied_weight = negatives.weights[negative_index]
        true_positives += positives.weights[positive_index]
        if use_precision:
            # With negative weights, either cumulative sum may be below zero.
            height = max(true_positives, 0) / max(true_positives + max(false_positives + tied_weight, 0), 1)
        else:
            height = (negative_weight - false_positives - 0.5 * tied_weight) / negative_weight
        areas[positive_index] = positives.weights[positive_index] * height
    return areas
