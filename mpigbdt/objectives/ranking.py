"""Ranking: the LambdaRank objective, and the metrics NDCG and mean average precision."""

from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.arithmetic import LN2, exp, log, scalar_exp, scalar_log
from mpigbdt.compiled.kernel import helper, kernel
from mpigbdt.compiled.sorting import argsort_stable
from mpigbdt.compiled.types import Array, Floats, Floats2D, Ints, Ints2D, ReadOnlyFloats, uint64
from mpigbdt.dataset.table import Labels
from mpigbdt.objectives.base import Objective, cache_per_labels
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.ordering import find_run_starts
from mpigbdt.parallel.sums import compute_weighted_mean
from mpigbdt.parallel.threads import ThreadPool

_OPERATIONS_PER_ROW = 30  # This is the cost of a row for `ThreadPool.parallel_for`.
# One row of each pair is among this many highest scores, so the time is linear in a query's size.
_TRUNCATION_LEVEL = 30
_LOSS_CUTOFF = 10  # The loss is 1 - NDCG at this cutoff.
_MAX_GRADE = 31
_MIN_SCORE_DISTANCE = 0.01
_MIN_IDEAL_DCG = 1e-300
_MIN_LOG_ODDS = -600.0
_MIN_LAMBDA_SUM = 1e-8

# The fields of the array `ranked` [fields, positions], which holds one query in order of descending score.
_FIELD_COUNT = 7
_SCORE, _ODDS, _GAIN, _GRADIENT, _HESSIAN, _LAMBDA, _PAIR_HESSIAN = range(_FIELD_COUNT)


class LambdaRank(Objective):
    """A logistic loss on pairs of a query's rows, weighted by the change in NDCG if the two are swapped."""

    name = "lambdarank"
    loss_name = "1-ndcg@10"
    default_metric = "ndcg@10"
    task = "ranking"
    allows_negative_weights = False
    target_requirement = f"a grade from 0 to {_MAX_GRADE}"
    max_leaf_value = 10.0

    @classmethod
    def is_valid_target(cls, target: Array) -> Array:
        """Return a mask [rows] of the targets that are relevance grades from 0 to 31."""
        return (target >= 0) & (target <= _MAX_GRADE)

    def compute_base_score(self, labels: Labels, comm: Communicator) -> Array:
        """Return zero [1], since a constant does not change any ranking."""
        return np.zeros(1)

    def compute_gradients(
        self,
        labels: Labels,
        scores: Array,
        gradients: Array,
        hessians: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> None:
        """Write the derivatives [1, rows] of the pair losses. Each query must be on a single rank."""
        queries = _build_queries(labels)

        def process_rows(row_slice: slice) -> None:
            start, stop = np.searchsorted(queries.row_offsets, [row_slice.start, row_slice.stop]).tolist()
            _compute_lambdarank_derivatives(queries, start, stop, scores[0], gradients[0], hessians[0])

        pool.parallel_for(len(labels), process_rows, _OPERATIONS_PER_ROW)

    def compute_loss(self, labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        """Return 1 minus the mean NDCG@10 of the queries of all ranks."""
        return 1 - compute_ranking_metric(labels, scores, comm, pool, _LOSS_CUTOFF)

    def derive_default_metric(self, loss: float) -> float:
        """Return NDCG@10 from `loss`."""
        return 1 - loss


class Queries(NamedTuple):
    """This rank's queries, in the form that the kernels take."""

    row_offsets: Ints  # Query q has the rows from row_offsets[q] up to row_offsets[q + 1].
    gains: Floats  # This is 2^grade - 1 for each row.
    ideal_gains: Floats  # These are the gains in descending order within each query.
    discounts: Floats  # There is one for each position in the longest query.


@cache_per_labels
def _build_queries(labels: Labels) -> Queries:
    """Return the queries of `labels`, whose rows must be grouped by query."""
    assert labels.group is not None
    row_offsets = np.append(find_run_starts(labels.group), len(labels))
    query_sizes = np.diff(row_offsets)
    integer_grades = np.floor(labels.target)
    gains = np.ldexp(exp((labels.target - integer_grades) * LN2), integer_grades.astype(np.int32)) - 1
    query_indices = np.repeat(np.arange(len(query_sizes)), query_sizes)
    ideal_gains = gains[np.lexsort((-gains, query_indices))]
    discounts = LN2 / log(np.arange(query_sizes.max(initial=0)) + 2)
    return Queries(row_offsets, gains, ideal_gains, discounts)


@cache_per_labels
def _compute_query_weights(labels: Labels) -> Array | None:
    """Return the mean weight of each query's rows [queries], or None if the rows have no weights."""
    if labels.weight is None:
        return None
    query_sizes = np.diff(_build_queries(labels).row_offsets)
    query_indices = np.repeat(np.arange(len(query_sizes)), query_sizes)
    return np.bincount(query_indices, labels.weight) / query_sizes


def compute_ranking_metric(
    labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool, cutoff: int, use_map: bool = False
) -> float:
    """Return the weighted mean NDCG of the queries' first `cutoff` positions. Collective.

    With `use_map`, return the mean average precision instead. `scores` is [1, rows].
    """
    queries = _build_queries(labels)
    query_count = len(queries.row_offsets) - 1

    def compute_terms(chunk: slice) -> Array:
        return _compute_query_metrics(queries, chunk.start, chunk.stop, scores[0], cutoff, use_map)

    operations_per_query = _OPERATIONS_PER_ROW * len(labels) // max(query_count, 1) + 1
    query_weights = _compute_query_weights(labels)
    return compute_weighted_mean(compute_terms, query_count, query_weights, comm, pool, operations_per_query)


@helper
def _argsort_descending(scores: ReadOnlyFloats, workspace: Ints2D) -> None:
    """Write the stable order of descending `scores` into `workspace[0]`. `workspace[1:3]` is scratch."""
    keys = workspace[2].view(np.float64)
    for row in range(scores.size):
        keys[row] = -scores[row]
    argsort_stable(keys, workspace[0], workspace[1], scores.size)


@helper
def _compute_ideal_dcg(queries: Queries, query: int, cutoff: int) -> float:
    """Return the DCG of the first `cutoff` positions of the best ranking of the query with index `query`."""
    gains = queries.ideal_gains[queries.row_offsets[query] : queries.row_offsets[query + 1]]
    dcg = 0.0
    for position in range(min(cutoff, gains.size)):
        dcg += gains[position] * queries.discounts[position]
    return dcg


@kernel
def _compute_query_metrics(
    queries: Queries,
    query_start: int,
    query_stop: int,
    all_scores: ReadOnlyFloats,
    cutoff: int,
    use_map: bool,
) -> Floats:
    """Return the NDCG, or with `use_map` the average precision, of each query in [query_start, query_stop).

    The metric is averaged over all orders of tied rows, and is 1 for a query without a relevant row.
    """
    metrics = np.empty(query_stop - query_start)
    workspace = np.empty((3, queries.discounts.size), np.int64)
    order = workspace[0]
    for query in range(query_start, query_stop):
        row_start = queries.row_offsets[query]
        row_stop = queries.row_offsets[query + 1]
        scores = all_scores[row_start:row_stop]
        gains = queries.gains[row_start:row_stop]
        _argsort_descending(scores, workspace)
        dcg = 0.0
        precision_sum = 0.0
        relevant_count = 0
        tie_start = 0
        while tie_start < (scores.size if use_map else min(scores.size, cutoff)):
            tie_stop = tie_start
            tie_gain = 0.0
            tie_relevant_count = 0
            while tie_stop == tie_start or (
                tie_stop < scores.size and scores[order[tie_stop]] == scores[order[tie_start]]
            ):
                tie_gain += gains[order[tie_stop]]
                tie_relevant_count += gains[order[tie_stop]] > 0
                tie_stop += 1
            tie_size = tie_stop - tie_start
            mean_gain = tie_gain / tie_size
            for position in range(tie_start, min(tie_stop, cutoff)):
                if not use_map:
                    dcg += mean_gain * queries.discounts[position]
                    continue
                # This is the expected number of relevant tied rows before a relevant row at this position.
                earlier_in_tie = (position - tie_start) * (tie_relevant_count - 1) / max(tie_size - 1, 1)
                earlier_count = relevant_count + earlier_in_tie
                precision_sum += tie_relevant_count / tie_size * (earlier_count + 1) / (position + 1)
            tie_start = tie_stop
            relevant_count += tie_relevant_count
        if queries.ideal_gains[row_start] <= 0:
            metric = 1.0
        elif use_map:
            metric = precision_sum / min(relevant_count, cutoff)
        else:
            metric = dcg / _compute_ideal_dcg(queries, query, cutoff)
        metrics[query - query_start] = metric
    return metrics


@helper
def _compute_pair_derivatives(ranked: Floats2D, upper: int, row_count: int, discounts: Floats) -> None:
    """Write into `ranked` the lambda and the hessian of the pair of position `upper` with each lower one."""
    scores = ranked[_SCORE]
    odds = ranked[_ODDS]
    gains = ranked[_GAIN]
    lambdas = ranked[_LAMBDA]
    pair_hessians = ranked[_PAIR_HESSIAN]
    upper_score = scores[upper]
    upper_odds = odds[upper]
    upper_gain = gains[upper]
    upper_discount = discounts[upper]
    # A pair's weight falls with the distance between its scores, unless all scores are equal.
    min_distance = _MIN_SCORE_DISTANCE if scores[0] != scores[row_count - 1] else 1.0
    for lower in range(uint64(upper + 1), uint64(row_count)):
        ndcg_change = (upper_gain - gains[lower]) * (upper_discount - discounts[lower])
        distance = min_distance + (upper_score - scores[lower])
        lower_odds = odds[lower]
        scale = 1.0 / ((upper_odds + lower_odds) * distance)
        lambdas[lower] = ndcg_change * scale * (lower_odds if ndcg_change > 0 else upper_odds)
        pair_hessians[lower] = abs(ndcg_change) * (upper_odds * scale) * (lower_odds * scale) * distance


@helper
def _accumulate_pair_derivatives(ranked: Floats2D, row_count: int, discounts: Floats) -> float:
    """Add each pair's derivatives to both of its rows in `ranked`, and return twice the sum of |lambda|."""
    gradients = ranked[_GRADIENT]
    hessians = ranked[_HESSIAN]
    lambdas = ranked[_LAMBDA]
    pair_hessians = ranked[_PAIR_HESSIAN]
    lambda_sum = 0.0
    for upper in range(min(row_count, _TRUNCATION_LEVEL)):
        # This is a separate loop, since the sums below cannot be vectorised.
        _compute_pair_derivatives(ranked, upper, row_count, discounts)
        upper_gradient = gradients[upper]
        upper_hessian = hessians[upper]
        for lower in range(uint64(upper + 1), uint64(row_count)):
            pair_gradient = lambdas[lower]
            pair_hessian = pair_hessians[lower]
            gradients[lower] += pair_gradient
            hessians[lower] += pair_hessian
            upper_gradient -= pair_gradient
            upper_hessian += pair_hessian
            lambda_sum += abs(pair_gradient)
        gradients[upper] = upper_gradient
        hessians[upper] = upper_hessian
    return 2 * lambda_sum


@kernel
def _compute_lambdarank_derivatives(
    queries: Queries,
    query_start: int,
    query_stop: int,
    scores: ReadOnlyFloats,
    gradients: Floats,
    hessians: Floats,
) -> None:
    """Write the derivatives of the rows of the queries in [query_start, query_stop). Arrays are [rows]."""
    workspace = np.empty((3, queries.discounts.size), np.int64)
    order = workspace[0]
    ranked = np.empty((_FIELD_COUNT, queries.discounts.size))
    for query in range(query_start, query_stop):
        row_start = queries.row_offsets[query]
        row_stop = queries.row_offsets[query + 1]
        row_count = row_stop - row_start
        _argsort_descending(scores[row_start:row_stop], workspace)
        ideal_dcg = max(_compute_ideal_dcg(queries, query, _TRUNCATION_LEVEL), _MIN_IDEAL_DCG)
        for position in range(row_count):
            ranked[_SCORE, position] = scores[row_start + order[position]]
            ranked[_GAIN, position] = queries.gains[row_start + order[position]] / ideal_dcg
            ranked[_GRADIENT, position] = 0.0
            ranked[_HESSIAN, position] = 0.0
        for position in range(row_count):
            log_odds = ranked[_SCORE, position] - ranked[_SCORE, 0]
            ranked[_ODDS, position] = scalar_exp(max(log_odds, _MIN_LOG_ODDS))
        lambda_sum = _accumulate_pair_derivatives(ranked, row_count, queries.discounts)
        # A query's total gradient grows only logarithmically with its misordered pairs.
        scale = scalar_log(1 + lambda_sum) / (LN2 * lambda_sum) if lambda_sum > _MIN_LAMBDA_SUM else 1 / LN2
        for position in range(row_count):
            gradients[row_start + order[position]] = scale * ranked[_GRADIENT, position]
            hessians[row_start + order[position]] = scale * ranked[_HESSIAN, position]
