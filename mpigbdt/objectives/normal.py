"""The normal distribution's likelihood, with a mean and a standard deviation for each row.

Training residuals shrink as the trees overfit, so they say little about the size of new rows' errors.
With `model.calibrate`, the deviation's trees therefore learn only how the rows differ. Held-out rows then
give the slope and the intercept that map their sum to the logarithm of the standard deviation.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mpigbdt.compiled.arithmetic import exp, log
from mpigbdt.compiled.types import Array
from mpigbdt.config import ObjectiveSettings
from mpigbdt.dataset.schema import Schema
from mpigbdt.dataset.table import Labels
from mpigbdt.objectives.base import (
    IS_FITTED_KEY,
    SHIFTS_KEY,
    SLOPES_KEY,
    FittedParameters,
    Link,
    MetricFunction,
    Objective,
    compute_capped_exp,
    compute_target_range,
    quantize_weights,
)
from mpigbdt.objectives.regression import SquaredError
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.quantiles import compute_quantile
from mpigbdt.parallel.sums import compute_weighted_mean
from mpigbdt.parallel.threads import ThreadPool

MEAN, LOG_STDDEV = range(2)  # These index the raw scores.

# The deviation's gradients are far noisier than the mean's. Its trees take this fraction of each step, and
# its hessian makes `l2` and `min_child_weight` count 200 times as many rows.
_STDDEV_STEP_FRACTION = 0.3
_STDDEV_HESSIAN = 0.005
_MAX_SQUARED_Z_SCORE = 30.0  # It limits the gradient of an outlier.
_MAX_PRECISION_FACTOR = 4.0  # The deviation changes a row's weight in the mean's trees by at most this.

# A residual counts as at least these fractions of the targets' range and of their magnitude.
_MIN_RESIDUAL_PER_RANGE = 1e-7
_MIN_RESIDUAL_PER_MAGNITUDE = 1e-15
_MIN_RESIDUAL = 1e-100

_MAX_SLOPE = 2
_LOSS_SLOPE_STEP = 1 / 4
_CALIBRATION_SLOPE_STEP = 1 / 8
_MIN_CALIBRATION_ROWS = 10

_COVERAGE_Z_SCORE = 1.6448536269514722  # It bounds the 90% interval.
_HOLDOUT_COVERAGE = 0.89  # Heavy tails and the refit's smaller errors both tend to raise the coverage.
_MIN_COVERAGE_TOLERANCE = 0.01
_MAX_COVERAGE_SHIFT = 0.35  # It applies to the logarithm of the deviation.
_LOG_SQRT_2_PI = 0.9189385332046727


class _Residuals(NamedTuple):
    """The absolute residuals and the deviations of the local rows, in a form that is safe at any scale."""

    relative: Array  # [rows]: the absolute residual divided by `scale`. It is positive and at most 1.
    scale: float
    centered_log_stddev: Array  # [rows]: the second raw score minus `mean_log_stddev`.
    mean_log_stddev: float


class _SlopeFit(NamedTuple):
    """The most likely deviations of the form `stddev * exp(slope * centered_log_stddev)`."""

    slope: float
    stddev: float
    constant_stddev: float  # It is the most likely deviation at the slope 0.


class Normal(Objective):
    """The negative log-likelihood of a normal distribution. The raw scores are its mean and log deviation."""

    name = "normal"
    loss_name = "weighted_rmse"
    default_metric = "weighted_rmse"
    allows_negative_weights = False
    can_calibrate = True
    has_stddev = True
    link = Link(lambda scores: np.stack([scores[MEAN], exp(scores[LOG_STDDEV])], axis=1))

    def __init__(self, settings: ObjectiveSettings, schema: Schema) -> None:
        super().__init__(settings, schema)
        self.output_count = 2

    @property
    def output_names(self) -> Sequence[str]:
        """The names of the raw scores."""
        return "mean", "log_stddev"

    @property
    def point_objective(self) -> Objective:
        """The squared error, whose prediction is the mean."""
        return SquaredError(self.settings, self.schema)

    @property
    def report_metrics(self) -> tuple[str, ...]:
        """The metrics of the distribution, and then those of the mean."""
        return "nll", "coverage", "rmse", "mae", "r2"

    def get_column_names(self) -> tuple[list[str], list[str]]:
        """Return no label columns, and the names of the mean and of the standard deviation."""
        return [], ["prediction", "stddev"]

    def prefers_shared_trees(self) -> bool:
        """Return False, because the mean and the deviation seldom depend on the same splits."""
        return False

    def compute_base_score(self, labels: Labels, comm: Communicator) -> Array:
        """Return the targets' mean and log deviation [2].

        The latter is 0 if it is to be calibrated, so that the calibration of a fold holds for the refit.
        """
        mean, stddev = _compute_mean_and_stddev(labels, comm)
        return np.array([mean, 0.0 if self.settings.calibrate is True else float(log(stddev))])

    def compute_gradient_scales(self, labels: Labels, comm: Communicator) -> Array:
        """Return the factors [2] that give the initial gradients of both outputs a magnitude near 1."""
        _, stddev = _compute_mean_and_stddev(labels, comm)
        return 1 / np.array([stddev, _STDDEV_STEP_FRACTION * _STDDEV_HESSIAN])

    def compute_gradients(
        self,
        labels: Labels,
        scores: Array,
        gradients: Array,
        hessians: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> None:
        """Write derivatives [2, rows] whose ratio is the natural gradient, at any scale of the target.

        The mean weights a row by 1 / deviation. The likelihood's 1 / variance would neglect the hard rows.
        """
        residuals = _measure_residuals(labels, scores, comm, pool)
        precisions = compute_capped_exp(residuals.centered_log_stddev, -1.0)
        np.clip(precisions, 1 / _MAX_PRECISION_FACTOR, _MAX_PRECISION_FACTOR, out=hessians[MEAN])
        gradients[MEAN] = hessians[MEAN] * (scores[MEAN] - labels.target)

        squares = np.square(residuals.relative * precisions)
        mean_square = _compute_mean(squares, labels, comm, pool)
        hessians[LOG_STDDEV] = _STDDEV_HESSIAN
        if math.isnan(mean_square):  # No row has a weight.
            gradients.fill(0)
            hessians.fill(0)
            return
        squares = np.minimum(squares / mean_square, _MAX_SQUARED_Z_SCORE)
        excess = _STDDEV_STEP_FRACTION / 2 * (_compute_mean(squares, labels, comm, pool) - squares)
        if self.settings.calibrate is not True:
            excess += residuals.mean_log_stddev - float(log(residuals.scale * math.sqrt(mean_square)))
        gradients[LOG_STDDEV] = _STDDEV_HESSIAN * excess

    def compute_loss(self, labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        """Return the geometric mean of the most likely deviations, over any slope and intercept.

        Its logarithm is their negative log-likelihood minus a constant. Unlike that, it is positive and
        proportional to the target's scale, as the relative tolerances of early stopping and trials need.
        """
        residuals = _measure_residuals(labels, scores, comm, pool)
        return _fit_slope(residuals, _LOSS_SLOPE_STEP, labels, comm, pool).stddev

    def fit_after_trees(self, labels: Labels, scores: Array, comm: Communicator) -> FittedParameters:
        """Return each output's slope and shift, if `model.calibrate` is true."""
        if self.settings.calibrate is not True:
            return {}
        slope, shift = _fit_calibration(labels, scores, comm)
        if math.isnan(shift):
            return {SLOPES_KEY: [0.0, 0.0], SHIFTS_KEY: [0.0, 0.0], IS_FITTED_KEY: [0.0, 0.0]}
        return {SLOPES_KEY: [1.0, slope], SHIFTS_KEY: [0.0, shift], IS_FITTED_KEY: [1.0, 1.0]}

    def get_metric_functions(self) -> dict[str, MetricFunction]:
        """Return the loss, the negative log-likelihood and the coverage of the 90% interval, by name."""
        return super().get_metric_functions() | {
            "nll": partial(
                self._compute_metric,
                lambda z_scores, log_stddev: np.square(z_scores) / 2 + log_stddev + _LOG_SQRT_2_PI,
            ),
            "coverage": partial(
                self._compute_metric, lambda z_scores, _: 1.0 * (z_scores <= _COVERAGE_Z_SCORE)
            ),
        }

    def _compute_metric(
        self,
        compute_terms: Callable[[Array, Array], Array],
        labels: Labels,
        scores: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> float:
        """Return the weighted mean of `compute_terms(absolute z-scores, log deviations)`.

        Deviations that await their calibration are first calibrated on `labels`.
        """
        log_stddev = scores[LOG_STDDEV]
        if self.settings.calibrate is True and not self.has_final_scores:
            slope, shift = _fit_calibration(labels, scores, comm)
            log_stddev = slope * log_stddev + shift
        z_scores = _compute_absolute_residuals(labels, scores[MEAN]) * exp(log_stddev, -1.0)
        return _compute_mean(compute_terms(z_scores, log_stddev), labels, comm, pool)


def split_means_and_stddevs(predictions: Array) -> tuple[Array, Array]:
    """Split `predictions` [rows, 2 * targets] into two arrays [rows], or [rows, targets] for several."""
    if predictions.shape[1] == 2:
        return predictions[:, 0].copy(), predictions[:, 1].copy()
    return predictions[:, ::2].copy(), predictions[:, 1::2].copy()


def _compute_mean(values: Array, labels: Labels, comm: Communicator, pool: ThreadPool | None) -> float:
    """Return the weighted mean of `values` [rows] over all ranks, or NaN without any weight. Collective."""
    return compute_weighted_mean(values.__getitem__, len(labels), labels.weight, comm, pool)


def _compute_absolute_residuals(labels: Labels, means: Array) -> Array:
    """Return the distances [rows] of the targets from `means`, and 0 for the rows without weight."""
    distances = abs(labels.target - means)
    return distances if labels.weight is None else np.where(labels.weight != 0, distances, 0.0)


def _measure_residuals(
    labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool | None
) -> _Residuals:
    """Return the residuals of `scores` [2, rows], with a floor that keeps deviations positive. Collective."""
    min_target, max_target = compute_target_range(labels, comm)
    min_residual = max(
        _MIN_RESIDUAL,
        _MIN_RESIDUAL_PER_RANGE * (max_target - min_target),
        _MIN_RESIDUAL_PER_MAGNITUDE * max(-min_target, max_target),
    )
    distances = np.maximum(_compute_absolute_residuals(labels, scores[MEAN]), min_residual)
    scale = float(comm.allreduce(np.array([distances.max(initial=min_residual)]), "max")[0])
    mean_log_stddev = _compute_mean(scores[LOG_STDDEV], labels, comm, pool)
    return _Residuals(distances / scale, scale, scores[LOG_STDDEV] - mean_log_stddev, mean_log_stddev)


def _compute_mean_and_stddev(labels: Labels, comm: Communicator) -> tuple[float, float]:
    """Return the weighted mean of the targets, and their positive standard deviation. Collective."""
    mean = _compute_mean(np.ascontiguousarray(labels.target), labels, comm, None)
    residuals = _measure_residuals(labels, np.repeat([[mean], [0.0]], len(labels), axis=1), comm, None)
    return mean, residuals.scale * math.sqrt(_compute_mean(np.square(residuals.relative), labels, comm, None))


def _fit_slope(
    residuals: _Residuals, slope_step: float, labels: Labels, comm: Communicator, pool: ThreadPool | None
) -> _SlopeFit:
    """Return the most likely deviations whose slope is a multiple of `slope_step`. Collective."""
    factors = compute_capped_exp(residuals.centered_log_stddev, -2 * slope_step)
    squares = np.square(residuals.relative)
    constant_variance = _compute_mean(squares, labels, comm, pool)
    best_variance = constant_variance
    slope = 0.0
    while slope < _MAX_SLOPE:  # The variance is convex in the slope, so its first rise ends the search.
        squares *= factors
        variance = _compute_mean(squares, labels, comm, pool)
        if not variance < best_variance:
            break
        best_variance = variance
        slope += slope_step
    return _SlopeFit(
        slope, residuals.scale * math.sqrt(best_variance), residuals.scale * math.sqrt(constant_variance)
    )


def _fit_calibration(labels: Labels, scores: Array, comm: Communicator) -> tuple[float, float]:
    """Return the slope and the shift that calibrate the log deviations in `scores` [2, rows]. Collective.

    The shift is NaN if no row has a weight.
    """
    residuals = _measure_residuals(labels, scores, comm, None)
    fit = _fit_slope(residuals, _CALIBRATION_SLOPE_STEP, labels, comm, None)
    if math.isnan(fit.stddev):
        return 0.0, math.nan
    row_count = comm.allreduce_sum(len(labels) if labels.weight is None else np.count_nonzero(labels.weight))
    if row_count < _MIN_CALIBRATION_ROWS:  # So few rows may be the training rows, which are fitted too well.
        return 0.0, float(log(max(fit.constant_stddev, _compute_mean_and_stddev(labels, comm)[1])))
    z_scores = residuals.relative * exp(residuals.centered_log_stddev, -fit.slope)
    z_scores *= residuals.scale / fit.stddev
    # The correction costs about its square in log-likelihood, which stays below the gain over a constant.
    max_correction = min(math.sqrt(log(fit.constant_stddev / fit.stddev)) / 2, _MAX_COVERAGE_SHIFT)
    correction = _compute_coverage_shift(z_scores, row_count, labels, comm)
    correction = min(max(correction, -max_correction), max_correction)
    return fit.slope, float(log(fit.stddev)) + correction - fit.slope * residuals.mean_log_stddev


def _compute_coverage_shift(z_scores: Array, row_count: int, labels: Labels, comm: Communicator) -> float:
    """Return the smallest change of the log deviation that makes the 90% interval's coverage about 90%.

    With heavy tails, the most likely deviation covers more. `z_scores` [rows] are positive. Collective.
    """
    tolerance = max(
        _MIN_COVERAGE_TOLERANCE, math.sqrt(_HOLDOUT_COVERAGE * (1 - _HOLDOUT_COVERAGE) / row_count)
    )
    lower_bound, upper_bound = (
        compute_quantile(z_scores, quantize_weights(labels, comm), coverage, comm) / _COVERAGE_Z_SCORE
        for coverage in (_HOLDOUT_COVERAGE - tolerance, _HOLDOUT_COVERAGE + tolerance)
    )
    return float(log(min(max(1.0, lower_bound), upper_bound)))
