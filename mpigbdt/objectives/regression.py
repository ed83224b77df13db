"""The losses of the residual: squared error, and Friedman's robust losses with their line searches."""

import math
from typing import ClassVar

import numpy as np

from mpigbdt.compiled.kernel import kernel
from mpigbdt.compiled.types import Array, Floats, Ints, ReadOnlyFloats, UInt32s
from mpigbdt.dataset.table import Labels
from mpigbdt.objectives.base import (
    SHIFTS_KEY,
    FittedParameters,
    Objective,
    cache_per_labels,
    compute_mean_at_offsets,
    find_root,
    get_offsets,
    quantize_weights,
)
from mpigbdt.objectives.weights import has_negative_weights
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.quantiles import compute_group_quantiles, compute_quantile
from mpigbdt.parallel.sums import compute_group_sums
from mpigbdt.parallel.threads import ThreadPool

_MIN_ROWS_BEYOND_QUANTILE = 4
_MAX_QUANTILE_LEAF_ROWS = 100
_MIN_HUBER_LEAF_ROWS = 8


class SquaredError(Objective):
    """The squared error. The derivatives are those of half of it, so `l2` matches other libraries'."""

    name = "squared_error"
    loss_name = "mse"
    default_metric = "rmse"
    has_unit_hessians = True

    def compute_base_score(self, labels: Labels, comm: Communicator) -> Array:
        """Return the weighted mean [1] of the targets minus the offsets."""
        return np.array([compute_mean_at_offsets(np.subtract, labels, comm)])

    def compute_pointwise_gradients(
        self, target: Array, score: Array, gradient: Array, hessian: Array
    ) -> None:
        """Write `score - target` into `gradient` [rows]."""
        np.subtract(score, target, out=gradient)

    def compute_pointwise_losses(self, target: Array, score: Array) -> Array:
        """Return each row's squared error [rows]."""
        return compute_squared_errors(target, score)

    def derive_default_metric(self, loss: float) -> float:
        """Return the RMSE from the mean squared error `loss`."""
        return math.sqrt(max(loss, 0))


class Quantile(Objective):
    """The pinball loss, whose minimum is at the `alpha` quantile."""

    name = "quantile"
    loss_name = "pinball"
    default_metric = "pinball"
    parameter_names: ClassVar[tuple[str, ...]] = ("alpha",)
    has_unit_hessians = True
    has_line_search = True
    can_calibrate = True
    allows_multiple_alphas = True

    def fit_after_trees(self, labels: Labels, scores: Array, comm: Communicator) -> FittedParameters:
        """Return the shift that gives new rows a coverage of `alpha`, if `model.calibrate` is true."""
        if self.settings.calibrate is not True:
            return {}
        residuals = labels.target - scores[0]
        row_count = max(comm.allreduce_sum(len(labels)), 1)
        # A new row is below the kth of n residuals with probability k / (n + 1), so k is interpolated.
        order, fraction = divmod(min(max(self.alpha * (row_count + 1), 1), row_count), 1)
        lower, upper = (
            compute_quantile(residuals, quantize_weights(labels, comm), (k - 0.5) / row_count, comm)
            for k in (order, min(order + 1, row_count))
        )
        return {SHIFTS_KEY: [lower + fraction * (upper - lower)]}

    def get_min_auto_leaf_rows(self) -> int:
        """Return the leaf size at which four rows lie beyond the quantile, up to a limit."""
        tail_fraction = min(self.alpha, 1 - self.alpha)
        return round(min(_MIN_ROWS_BEYOND_QUANTILE / tail_fraction, _MAX_QUANTILE_LEAF_ROWS))

    def compute_base_score(self, labels: Labels, comm: Communicator) -> Array:
        """Return the weighted `alpha` quantile [1] of the targets minus the offsets."""
        residuals = labels.target - get_offsets(labels)
        return np.array([compute_quantile(residuals, quantize_weights(labels, comm), self.alpha, comm)])

    def compute_pointwise_gradients(
        self, target: Array, score: Array, gradient: Array, hessian: Array
    ) -> None:
        """Write into `gradient` [rows] 1 - alpha where the score is too high, and -alpha where too low."""
        _compute_step_gradients(target, score, -self.alpha, 1 - self.alpha, gradient)

    def compute_pointwise_losses(self, target: Array, score: Array) -> Array:
        """Return each row's pinball loss [rows]."""
        return compute_pinball_losses(target, score, self.alpha)

    def compute_leaf_values(
        self, labels: Labels, scores: Array, rows: Array, starts: Array, stops: Array, comm: Communicator
    ) -> Array:
        """Return the weighted `alpha` quantile of each leaf's residuals [leaves]."""
        residuals, weights, leaf_offsets = _group_residuals_by_leaf(labels, scores, rows, starts, stops, comm)
        return compute_group_quantiles(residuals, weights, leaf_offsets, self.alpha, comm)


class AbsoluteError(Quantile):
    """The absolute error, which is twice the pinball loss of the median."""

    name = "absolute_error"
    loss_name = "mae"
    default_metric = "mae"
    alpha = 0.5
    parameter_names = ()
    can_calibrate = False
    allows_multiple_alphas = False

    def compute_pointwise_gradients(
        self, target: Array, score: Array, gradient: Array, hessian: Array
    ) -> None:
        """Write the sign of `score - target` into `gradient` [rows]."""
        _compute_step_gradients(target, score, -1.0, 1.0, gradient)

    def compute_pointwise_losses(self, target: Array, score: Array) -> Array:
        """Return each row's absolute error [rows]."""
        return compute_absolute_errors(target, score)


class Huber(Objective):
    """The Huber loss, which is quadratic up to a transition point delta, and linear beyond it.

    Each round sets delta to the `alpha` quantile of its absolute residuals. The reported loss always uses
    the delta of the residuals from the median, so that rounds can be compared.
    """

    name = "huber"
    loss_name = "huber"
    default_metric = "huber"
    parameter_names = ("alpha",)
    has_unit_hessians = True
    has_line_search = True

    def get_min_auto_leaf_rows(self) -> int:
        """Return the fixed leaf size that makes the step from the median robust to one outlier."""
        return _MIN_HUBER_LEAF_ROWS

    def compute_base_score(self, labels: Labels, comm: Communicator) -> Array:
        """Return the constant [1] that minimises the reported loss, by Newton's method from the median."""
        median, delta = _compute_median_and_delta(labels, self.alpha, comm)

        def compute_mean_derivatives(constant: float) -> tuple[float, float]:
            mean_gradient = compute_mean_at_offsets(
                lambda target, offset: np.clip(constant + offset - target, -delta, delta), labels, comm
            )
            mean_hessian = compute_mean_at_offsets(
                lambda target, offset: 1.0 * (abs(constant + offset - target) <= delta), labels, comm
            )
            return mean_gradient, mean_hessian

        return np.array([find_root(compute_mean_derivatives, median, max_step=delta)])

    def compute_gradients(
        self,
        labels: Labels,
        scores: Array,
        gradients: Array,
        hessians: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> None:
        """Set this round's delta, and write the errors, clipped to ±delta, into `gradients` [1, rows]."""
        errors = np.subtract(scores[0], labels.target, out=gradients[0])
        self._delta = _compute_delta(errors, quantize_weights(labels, comm), self.alpha, comm)
        errors.clip(-self._delta, self._delta, out=errors)

    def compute_loss(self, labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        """Return the weighted mean Huber loss, at a delta that depends only on `labels`."""
        _, delta = _compute_median_and_delta(labels, self.alpha, comm)

        def compute_losses(target: Array, score: Array) -> Array:
            return _compute_huber_losses(target, score, delta)

        return self.compute_weighted_mean(compute_losses, labels, scores, comm, pool)

    def compute_leaf_values(
        self, labels: Labels, scores: Array, rows: Array, starts: Array, stops: Array, comm: Communicator
    ) -> Array:
        """Return Friedman's step [leaves]: the median residual plus the mean clipped deviation from it."""
        residuals, weights, leaf_offsets = _group_residuals_by_leaf(labels, scores, rows, starts, stops, comm)
        medians = compute_group_quantiles(residuals, weights, leaf_offsets, 0.5, comm)
        _clip_deviations(residuals, leaf_offsets, medians, self._delta)
        if weights is None:
            weight_sums = comm.allreduce(stops - starts)
        else:
            weight_sums = compute_group_sums(abs(weights), leaf_offsets, comm)
            if has_negative_weights(labels, comm):
                # The loss of a leaf whose weights cancel has no minimum to step to.
                weight_sums[compute_group_sums(weights, leaf_offsets, comm) <= 0] = np.inf
            residuals *= weights
        return medians + compute_group_sums(residuals, leaf_offsets, comm) / np.maximum(weight_sums, 1)


def compute_squared_errors(target: Array, prediction: Array) -> Array:
    """Return (target - prediction)² for each row [rows]."""
    errors = target - prediction
    return np.square(errors, out=errors)


def compute_absolute_errors(target: Array, prediction: Array) -> Array:
    """Return |target - prediction| for each row [rows]."""
    errors = target - prediction
    return np.abs(errors, out=errors)


def compute_pinball_losses(target: Array, prediction: Array, alpha: float) -> Array:
    """Return each row's pinball loss [rows] for the quantile `alpha`."""
    errors = target - prediction
    return np.maximum(alpha * errors, (alpha - 1) * errors, out=errors)


@kernel
def _compute_step_gradients(
    target: ReadOnlyFloats, score: ReadOnlyFloats, low_gradient: float, high_gradient: float, gradient: Floats
) -> None:
    """Write into `gradient` [rows] `low_gradient` below the target, `high_gradient` above it, or else 0."""
    for row in range(target.size):
        other_gradient = low_gradient if score[row] < target[row] else 0.0
        gradient[row] = high_gradient if score[row] > target[row] else other_gradient


@kernel
def _compute_huber_losses(target: ReadOnlyFloats, score: ReadOnlyFloats, delta: float) -> Floats:
    """Return each row's Huber loss [rows] for the transition point `delta`."""
    losses = np.empty(target.size)
    for row in range(target.size):
        error = abs(target[row] - score[row])
        clipped_error = delta if error > delta else error
        losses[row] = clipped_error * (error - 0.5 * clipped_error)
    return losses


@kernel
def _clip_deviations(residuals: Floats, leaf_offsets: Ints, medians: Floats, delta: float) -> None:
    """Subtract from `residuals`, which are ordered by leaf, their leaf's median, and clip them to ±delta."""
    for leaf in range(medians.size):
        leaf_residuals = residuals[leaf_offsets[leaf] : leaf_offsets[leaf + 1]]
        median = medians[leaf]
        for index in range(leaf_residuals.size):
            leaf_residuals[index] = min(max(leaf_residuals[index] - median, -delta), delta)


@cache_per_labels
def _compute_median_and_delta(labels: Labels, alpha: float, comm: Communicator) -> tuple[float, float]:
    """Return the median of the targets minus the offsets, and Huber's delta around it. Collective."""
    residuals = labels.target - get_offsets(labels)
    weights = quantize_weights(labels, comm)
    median = compute_quantile(residuals, weights, 0.5, comm)
    return median, _compute_delta(residuals - median, weights, alpha, comm)


def _compute_delta(residuals: Array, weights: Array | None, alpha: float, comm: Communicator) -> float:
    """Return Huber's transition point: the `alpha` quantile of the absolute `residuals`. Collective."""
    absolute_residuals = np.abs(residuals)
    if delta := compute_quantile(absolute_residuals, weights, alpha, comm):
        return delta
    # A delta of zero would make every gradient zero, so the rows that fit exactly are excluded.
    is_nonzero = absolute_residuals > 0
    nonzero_weights = None if weights is None else weights[is_nonzero]
    return compute_quantile(absolute_residuals[is_nonzero], nonzero_weights, alpha, comm) or 1.0


def _group_residuals_by_leaf(
    labels: Labels, scores: Array, rows: Array, starts: Array, stops: Array, comm: Communicator
) -> tuple[Array, Array | None, Array]:
    """Return the residuals and the quantized weights, ordered by leaf, and the offsets [leaves + 1].

    Leaf k holds the row indices `rows[starts[k]:stops[k]]`. The call is collective.
    """
    residuals, leaf_offsets = _gather_by_leaf(labels.target - scores[0], rows, starts, stops)
    if (weights := quantize_weights(labels, comm)) is not None:
        weights = _gather_by_leaf(weights.view(np.float64), rows, starts, stops)[0].view(np.int64)
    return residuals, weights, leaf_offsets


@kernel
def _gather_by_leaf(values: ReadOnlyFloats, rows: UInt32s, starts: Ints, stops: Ints) -> tuple[Array, Array]:
    """Return the `values` of `rows[starts[k]:stops[k]]` for each leaf k in turn, and the leaves' offsets."""
    leaf_offsets = np.empty(starts.size + 1, np.int64)
    leaf_offsets[0] = 0
    for leaf in range(starts.size):
        leaf_offsets[leaf + 1] = leaf_offsets[leaf] + stops[leaf] - starts[leaf]
    gathered = np.empty(leaf_offsets[-1])
    for leaf in range(starts.size):
        leaf_values = gathered[leaf_offsets[leaf] : leaf_offsets[leaf + 1]]
        leaf_rows = rows[starts[leaf] :]
        for index in range(leaf_values.size):
            leaf_values[index] = values[leaf_rows[index]]
    return gathered, leaf_offsets
