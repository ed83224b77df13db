"""Exact weighted quantiles over all ranks, without sending any value to another rank.

The ranks count their values into buckets between the minimum and the maximum, sum the counts, keep the
bucket that contains the quantile, and repeat until one value is left. Many groups are processed at once.
A single rank without weights selects the same values directly.
"""

import itertools
from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.arithmetic import to_bits
from mpigbdt.compiled.hashing import hash_item
from mpigbdt.compiled.kernel import helper, inlined, kernel
from mpigbdt.compiled.types import Array, Floats, Floats2D, Ints, Ints2D, ReadOnlyFloats, uint64
from mpigbdt.parallel.communicator import Communicator

# These index a group's bounds: the candidates' minimum and negated maximum, and the smallest value above
# the candidates. All three are reduced over ranks as minima.
_MIN, _NEGATED_MAX, _NEXT_ABOVE = range(3)
_MAX_MAGNITUDE = 1e300  # Clipping to it keeps differences finite.
_RELATIVE_TOLERANCE = 2.0**-50  # 0.1 * 30 is not exactly 3, but a tenth of 30 rows is 3 rows.
_TOTAL_BUCKETS = 16_384  # All groups share these.
_MIN_BUCKETS_PER_GROUP = 16
_MAX_BUCKETS_PER_GROUP = 2048
# Buckets of equal width suit most data. Later buckets hold equally many floats, which bounds the iterations.
_LINEAR_ITERATIONS = 2
_PIVOT_BITS = 32  # This many random bits choose the index of one pivot candidate.
_PIVOT_MASK = 2**_PIVOT_BITS - 1


class _Candidates(NamedTuple):
    """This rank's values that may still be their group's quantile."""

    values: Floats  # Group k has the elements from starts[k] to stops[k].
    weights: Ints  # It is empty if all weights are 1.
    starts: Ints
    stops: Ints
    bounds: Floats2D  # Its shape is [groups, 3].


def compute_quantile(values: Array, weights: Array | None, alpha: float, comm: Communicator) -> float:
    """Return the `alpha` quantile of `values` over all ranks, with integer `weights`. This is collective."""
    return float(compute_group_quantiles(values, weights, np.array([0, len(values)]), alpha, comm)[0])


def compute_group_quantiles(
    values: Array, weights: Array | None, group_offsets: Array, alpha: float, comm: Communicator
) -> Array:
    """Return the `alpha` quantile over all ranks of each group, or 0 if it is empty. This is collective.

    Group k is `values[group_offsets[k] : group_offsets[k + 1]]`, and `weights` are integers of the same
    shape as `values`. Neither array is modified. A quantile that falls exactly between two values is their
    mean. With negative weights, the result is one of the values at which the cumulative weight passes
    `alpha` times the total, and 0 for a group whose total is not positive.
    """
    if weights is None and comm.size == 1:
        return _select_group_quantiles(values, group_offsets, alpha)
    group_count = len(group_offsets) - 1
    candidates = _Candidates(
        values=np.empty(len(values)),
        weights=np.empty(0, np.int64) if weights is None else weights.copy(),
        starts=group_offsets[:-1],
        stops=group_offsets[1:].copy(),
        bounds=np.empty((group_count, 3)),
    )
    _initialize_candidates(values, candidates)
    bucket_count = min(max(_TOTAL_BUCKETS // group_count, _MIN_BUCKETS_PER_GROUP), _MAX_BUCKETS_PER_GROUP)
    weights_below = np.zeros(group_count, np.int64)  # These total the values that were dropped as too low.
    for iteration in itertools.count():
        comm.allreduce(candidates.bounds, "min")
        is_linear = iteration < _LINEAR_ITERATIONS
        bucket_weights = np.zeros((group_count, bucket_count), np.int64)
        _accumulate_buckets(candidates, is_linear, bucket_weights)
        candidate_weights = comm.allreduce(bucket_weights).sum(axis=1)
        if iteration == 0:
            exact_targets = alpha * candidate_weights
            rounded_targets = np.ceil(exact_targets * (1 - _RELATIVE_TOLERANCE)).astype(np.int64)
            target_weights = np.clip(rounded_targets, 1, candidate_weights)
        if not (candidates.bounds[:, _MIN] < -candidates.bounds[:, _NEGATED_MAX]).any():
            break
        _narrow_candidates(candidates, is_linear, bucket_weights, target_weights, weights_below)
    quantiles, _, next_values = candidates.bounds.T
    is_at_boundary = weights_below + candidate_weights <= exact_targets * (1 + _RELATIVE_TOLERANCE)
    quantiles = np.where(is_at_boundary & (next_values < np.inf), (quantiles + next_values) / 2, quantiles)
    return np.where(exact_targets > 0, quantiles, 0.0)


@inlined
def _clip_to_finite(value: float) -> float:
    """Return `value` clipped to ±_MAX_MAGNITUDE. NaN becomes the lowest value, and -0.0 becomes 0.0."""
    return min(value, _MAX_MAGNITUDE) + 0.0 if value > -_MAX_MAGNITUDE else -_MAX_MAGNITUDE


@kernel
def _select_group_quantiles(values: ReadOnlyFloats, group_offsets: Ints, alpha: float) -> Floats:
    """Return the result of `compute_group_quantiles` for unweighted `values` that are all on this rank."""
    quantiles = np.empty(group_offsets.size - 1)
    buffer = np.empty(values.size)
    for group in range(quantiles.size):
        source = values[group_offsets[group] : group_offsets[group + 1]]
        group_values = buffer[: source.size]
        exact_count = alpha * source.size
        quantiles[group] = 0.0
        if exact_count <= 0:
            continue
        for i in range(source.size):
            group_values[i] = _clip_to_finite(source[i])
        count = min(max(int(np.ceil(exact_count * (1 - _RELATIVE_TOLERANCE))), 1), source.size)
        quantile = _select_order_statistic(group_values, count - 1)
        if count < source.size and count <= exact_count * (1 + _RELATIVE_TOLERANCE):
            next_value = np.inf
            for value in group_values[count:]:
                next_value = min(next_value, value)
            quantile = (quantile + next_value) / 2
        quantiles[group] = quantile
    return quantiles


@helper
def _select_order_statistic(values: Floats, order: int) -> float:
    """Return the element `order` of the sorted `values`, by quickselect. No later element is then smaller."""
    while values.size > 1:
        # Pseudorandom pivots make the expected time linear for any order of the values.
        random_bits = uint64(hash_item(values.size, order))
        first, second, third = (
            values[(random_bits & uint64(_PIVOT_MASK)) * uint64(values.size) >> uint64(_PIVOT_BITS)],
            values[(random_bits >> uint64(64 - _PIVOT_BITS)) * uint64(values.size) >> uint64(_PIVOT_BITS)],
            values[uint64(order)],
        )
        pivot = max(min(first, second), min(max(first, second), third))
        lower_count = _partition_values(values, pivot, False)
        if not lower_count:
            lower_count = _partition_values(values, pivot, True)
            if order < lower_count:
                return pivot
        if order < lower_count:
            values = values[:lower_count]
        else:
            values = values[lower_count:]
            order -= lower_count
    return values[0]


@inlined
def _partition_values(values: Floats, pivot: float, includes_pivot: bool) -> int:
    """Move the `values` below `pivot`, or equal to it if `includes_pivot`, to the front, and count them."""
    lower_count = uint64(0)
    for i in range(values.size):
        # The unconditional swap avoids a branch, which would be mispredicted for every other value.
        value = values[i]
        values[i] = values[lower_count]
        values[lower_count] = value
        lower_count += uint64(value <= pivot if includes_pivot else value < pivot)
    return int(np.int64(lower_count))


@inlined
def _to_ordinal(value: float) -> int:
    """Map a float to an int64 so that the order is kept and adjacent floats become adjacent integers."""
    bits = to_bits(value)
    return bits ^ ((bits >> 63) & (2**63 - 1))


@inlined
def _compute_distance(value: float, origin: float, is_linear: bool) -> float:
    """Return `value - origin` if `is_linear`, or else the number of floats from `origin` up to `value`."""
    return value - origin if is_linear else float(uint64(_to_ordinal(value)) - uint64(_to_ordinal(origin)))


@inlined
def _compute_bucket_scale(bounds: Floats, is_linear: bool, bucket_count: int) -> float:
    """Return the factor that maps a distance from the minimum of one group's `bounds` to a bucket index."""
    max_distance = _compute_distance(-bounds[_NEGATED_MAX], bounds[_MIN], is_linear)
    return min((bucket_count - 0.5) / max_distance, _MAX_MAGNITUDE)


@kernel
def _initialize_candidates(input_values: ReadOnlyFloats, candidates: _Candidates) -> None:
    """Copy `input_values` into `candidates`, clipped to finite numbers, and set each group's local bounds."""
    for group in range(len(candidates.bounds)):
        source = input_values[candidates.starts[group] : candidates.stops[group]]
        values = candidates.values[candidates.starts[group] : candidates.stops[group]]
        min_value = np.inf
        max_value = -np.inf
        for i in range(values.size):
            value = _clip_to_finite(source[i])
            values[i] = value
            min_value = min(min_value, value)
            max_value = max(max_value, value)
        candidates.bounds[group, _MIN] = min_value
        candidates.bounds[group, _NEGATED_MAX] = -max_value
        candidates.bounds[group, _NEXT_ABOVE] = np.inf


@kernel
def _accumulate_buckets(candidates: _Candidates, is_linear: bool, bucket_weights: Ints2D) -> None:
    """Add the weight of each local candidate to its bucket in `bucket_weights` [groups, buckets]."""
    values = candidates.values
    weights = candidates.weights
    for group in range(len(bucket_weights)):
        origin = candidates.bounds[group, _MIN]
        scale = _compute_bucket_scale(candidates.bounds[group], is_linear, bucket_weights.shape[1])
        for i in range(uint64(candidates.starts[group]), uint64(candidates.stops[group])):
            bucket = np.uint32(_compute_distance(values[i], origin, is_linear) * scale)
            bucket_weights[group, bucket] += weights[i] if weights.size else 1


@kernel
def _narrow_candidates(
    candidates: _Candidates,
    is_linear: bool,
    bucket_weights: Ints2D,
    target_weights: Ints,
    weights_below: Ints,
) -> None:
    """Keep only the candidates in the bucket where each group's cumulative weight reaches its target.

    `bucket_weights` [groups, buckets] is summed over all ranks. The weight of the lower buckets is added
    to `weights_below` [groups].
    """
    values = candidates.values
    weights = candidates.weights
    for group in range(len(bucket_weights)):
        target_bucket = 0
        while weights_below[group] + bucket_weights[group, target_bucket] < target_weights[group]:
            weights_below[group] += bucket_weights[group, target_bucket]
            target_bucket += 1
        origin = candidates.bounds[group, _MIN]
        scale = _compute_bucket_scale(candidates.bounds[group], is_linear, bucket_weights.shape[1])
        min_value = np.inf
        max_value = -np.inf
        next_above = candidates.bounds[group, _NEXT_ABOVE]
        stop = candidates.starts[group]
        for i in range(uint64(candidates.starts[group]), uint64(candidates.stops[group])):
            value = values[i]
            bucket = int(_compute_distance(value, origin, is_linear) * scale)
            # This arithmetic replaces a branch, which would be mispredicted for every other value.
            next_above = min(next_above, value + (bucket <= target_bucket) * (4 * _MAX_MAGNITUDE))
            if bucket == target_bucket:
                values[stop] = value
                if weights.size:
                    weights[stop] = weights[i]
                stop += 1
                min_value = min(min_value, value)
                max_value = max(max_value, value)
        candidates.stops[group] = stop
        candidates.bounds[group, _MIN] = min_value
        candidates.bounds[group, _NEGATED_MAX] = -max_value
        candidates.bounds[group, _NEXT_ABOVE] = next_above if next_above <= _MAX_MAGNITUDE else np.inf
