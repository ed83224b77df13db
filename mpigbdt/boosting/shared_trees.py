"""One tree per round for all outputs, as in SketchBoost (Iosipoi and Vakhrushev, 2022).

The tree is grown on a random projection of the rows' gradients. Each leaf then has a value for each output.
"""

import math
from dataclasses import replace

import numpy as np
from numba import uint64

from mpigbdt.compiled.arithmetic import from_bits, to_bits
from mpigbdt.compiled.hashing import draw_uniforms
from mpigbdt.compiled.kernel import kernel
from mpigbdt.compiled.types import Array, Floats, Floats2D, Ints, Ints2D, ReadOnlyFloats, UInt32s
from mpigbdt.config import ResolvedSettings
from mpigbdt.model.tree import LEAF, Tree
from mpigbdt.objectives.base import Objective
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool

# The precision of an output's largest value in a tree. More digits would only enlarge the model file.
_SIGNIFICANT_DIGITS = 3
_LOG10_OF_2 = 0.30103
_MAX_DECIMAL_EXPONENT = 300
_MAX_SCALE_EXPONENT = 1000  # It keeps a power of two finite.
_SUM_BITS = 62  # A fixed-point sum stays below 2 to this power.


def project_derivatives(derivatives: Array, scales: Array, random_key: int, pool: ThreadPool) -> Array:
    """Reduce the gradients and hessians [2, outputs, rows] of all outputs to those of one, as [2, rows].

    The gradients are multiplied by `scales` [outputs] and projected on a direction drawn from `random_key`.
    The direction's mean square is 1, so the sum of the hessians estimates the curvature along it.
    """
    output_count = len(scales)
    direction = draw_uniforms(random_key, np.arange(output_count)) - 0.5
    direction *= math.sqrt(output_count / math.fsum(direction * direction))
    gradient_factors = direction * scales
    hessian_factors = np.ones(output_count)
    projected = np.zeros_like(derivatives[:, 0])

    def project_slice(row_slice: slice) -> None:
        _add_weighted_outputs(derivatives[0], gradient_factors, row_slice.start, projected[0, row_slice])
        _add_weighted_outputs(derivatives[1], hessian_factors, row_slice.start, projected[1, row_slice])

    pool.parallel_for(projected.shape[1], project_slice, output_count)
    return projected


def compute_newton_steps(
    objective: Objective,
    settings: ResolvedSettings,
    derivatives: Array,
    row_weights: Array | None,
    leaf_rows: tuple[Array, Array, Array],
    in_bag_count: int,
    comm: Communicator,
    pool: ThreadPool,
) -> Array:
    """Return the regularized Newton steps [leaves, outputs] of a shared tree. This is collective.

    Args:
        derivatives: The gradients and hessians [2, outputs, rows] of the local rows.
        row_weights: The weights [rows], or None if all are 1.
        leaf_rows: The local in-bag row indices ordered by leaf, and each leaf's start and stop in them.
        in_bag_count: The number of in-bag rows on all ranks.
    """
    _, output_count, row_count = derivatives.shape
    terms = derivatives.reshape(2 * output_count, row_count)
    leaf_count = len(leaf_rows[1])
    leaf_indices = np.full(row_count, leaf_count, np.uint32)  # Out-of-bag rows go to an extra leaf.
    weights = _assign_leaves(*leaf_rows, np.empty(0) if row_weights is None else row_weights, leaf_indices)

    def compute_slice_maxima(term_slice: slice) -> Array:
        return _compute_max_magnitudes(terms[term_slice], weights)

    # The terms are summed in fixed point, so that the sums do not depend on the order of the rows.
    local_maxima = np.concatenate(pool.parallel_for(len(terms), compute_slice_maxima, row_count))
    exponents = _SUM_BITS - in_bag_count.bit_length() - np.frexp(comm.allreduce(local_maxima, "max"))[1]
    scales = np.ldexp(1.0, np.minimum(exponents, _MAX_SCALE_EXPONENT))
    local_sums = np.zeros((len(terms), leaf_count + 1), np.int64)

    def sum_slice(term_slice: slice) -> None:
        _sum_by_leaf(terms[term_slice], weights, scales[term_slice], leaf_indices, local_sums[term_slice])

    pool.parallel_for(len(terms), sum_slice, row_count)
    sums = comm.allreduce(local_sums)[:, :leaf_count] / scales[:, None]
    gradient_sums, hessian_sums = sums.reshape(2, output_count, leaf_count)
    denominators = np.maximum(hessian_sums + settings.l2, 1 / scales[output_count:, None])
    steps = (np.clip(gradient_sums, -settings.l1, settings.l1) - gradient_sums) / denominators
    return objective.clip_leaf_values(steps.T)


def replace_leaf_values(tree: Tree, leaf_values: Array) -> Tree:
    """Return `tree` with `leaf_values` [leaves, outputs], rounded to 3 digits of each output's maximum."""
    binary_exponents = np.frexp(np.abs(leaf_values).max(axis=0))[1]
    decimals = _SIGNIFICANT_DIGITS - np.floor(binary_exponents * _LOG10_OF_2)
    decimals = np.clip(decimals, -_MAX_DECIMAL_EXPONENT, _MAX_DECIMAL_EXPONENT).astype(int)
    scales = np.array([float(f"1e{exponent}") for exponent in decimals.tolist()])
    node_values = np.zeros((len(tree.left), leaf_values.shape[1]))
    node_values[tree.left == LEAF] = np.rint(leaf_values * scales) / scales + 0.0  # This turns -0.0 into 0.0.
    return replace(tree, value=node_values)


@kernel
def _add_weighted_outputs(values: Floats2D, factors: Floats, row_start: int, totals: Floats) -> None:
    """Add to `totals` the sum over outputs of `factors` times `values` [outputs, rows], from `row_start`."""
    for output_index in range(len(values)):
        output_values = values[output_index, row_start:]
        factor = factors[output_index]
        for row in range(uint64(totals.size)):
            totals[row] += factor * output_values[row]


@kernel
def _assign_leaves(
    row_indices: UInt32s,
    leaf_starts: Ints,
    leaf_stops: Ints,
    row_weights: ReadOnlyFloats,
    leaf_indices: UInt32s,
) -> Floats:
    """Write each in-bag row's leaf into `leaf_indices` [rows], and return the absolute weights [rows].

    An out-of-bag row has the weight 0. An empty `row_weights` means that all weights are 1.
    """
    weights = np.zeros(leaf_indices.size)
    for leaf_index in range(leaf_starts.size):
        for row in row_indices[leaf_starts[leaf_index] : leaf_stops[leaf_index]]:
            leaf_indices[row] = leaf_index
            weights[row] = abs(row_weights[row]) if row_weights.size else 1.0
    return weights


@kernel
def _compute_max_magnitudes(terms: Floats2D, weights: Floats) -> Floats:
    """Return the largest absolute value over the rows of `terms` [terms, rows] times `weights` [rows]."""
    maxima = np.empty(len(terms))
    for term_index in range(len(terms)):
        # Positive floats have the same order as their bits, and a maximum of integers is vectorized.
        max_bits = 0
        for row in range(uint64(weights.size)):
            max_bits = max(max_bits, to_bits(abs(terms[term_index, row] * weights[row])))
        maxima[term_index] = from_bits(max_bits)
    return maxima


@kernel
def _sum_by_leaf(
    terms: Floats2D, weights: Floats, scales: Floats, leaf_indices: UInt32s, sums: Ints2D
) -> None:
    """Add the weighted `terms` [terms, rows], times `scales` and truncated, to `sums` [terms, leaves]."""
    for term_index in range(len(terms)):
        values = terms[term_index]
        scale = scales[term_index]
        leaf_sums = sums[term_index]
        for row in range(uint64(weights.size)):
            leaf_sums[leaf_indices[row]] += int(values[row] * weights[row] * scale)
