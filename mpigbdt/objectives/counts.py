"""The losses for counts and positive amounts, whose score is the logarithm of the mean."""

from typing import ClassVar

import numpy as np

from mpigbdt.compiled.arithmetic import log, scalar_exp, scalar_log
from mpigbdt.compiled.kernel import inlined, kernel
from mpigbdt.compiled.types import Array, Floats, ReadOnlyFloats
from mpigbdt.dataset.table import Labels
from mpigbdt.objectives.base import (
    LOG_LINK,
    MAX_EXPONENT,
    Objective,
    cache_per_labels,
    compute_capped_exp,
    compute_log_ratio,
    compute_mean_at_offsets,
)
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool

_MIN_LOG_ARGUMENT = 1e-300  # This replaces zero as the argument of a logarithm.
_MIN_EXPONENTIAL = 5.148200222412013e-131  # This is exp(-MAX_EXPONENT).
_DEFAULT_POWER = 1.5


class Tweedie(Objective):
    """The Tweedie deviance, for which the variance is the power p of the mean m.

    The derivatives are those of half the deviance. The gradient is the expected term m^(2-p) minus the
    observed term y m^(1-p).
    """

    name = "tweedie"
    loss_name = "deviance"
    default_metric = "deviance"
    target_requirement = "0 or more"
    link = LOG_LINK
    parameter_names: ClassVar[tuple[str, ...]] = ("tweedie_power",)

    @classmethod
    def is_valid_target(cls, target: Array) -> Array:
        """Return a mask [rows] of the non-negative targets."""
        return target >= 0

    @property
    def power(self) -> float:
        """The variance power p."""
        return self.settings.tweedie_power

    def _compute_expected_terms(self, score: Array) -> Array:
        """Return m^(2-p) [rows], where m is exp(score)."""
        return compute_capped_exp(score, 2 - self.power)

    def _compute_observed_terms(self, target: Array, score: Array) -> Array:
        """Return y m^(1-p) [rows], where m is exp(score)."""
        return target * compute_capped_exp(score, 1 - self.power)

    def compute_base_score(self, labels: Labels, comm: Communicator) -> Array:
        """Return the log-ratio [1] of the mean observed term to the mean expected term, at the offsets."""
        expected = compute_mean_at_offsets(
            lambda _, offset: self._compute_expected_terms(offset), labels, comm
        )
        observed = compute_mean_at_offsets(self._compute_observed_terms, labels, comm)
        return np.array([compute_log_ratio(observed, expected)])

    def compute_pointwise_gradients(
        self, target: Array, score: Array, gradient: Array, hessian: Array
    ) -> None:
        """Write the derivatives of half the deviance into `gradient` and `hessian` [rows]."""
        _compute_tweedie_derivatives(target, score, self.power, gradient, hessian)

    def compute_pointwise_losses(self, target: Array, score: Array) -> Array:
        """Return each row's deviance [rows] plus a term in the target, which `compute_loss` subtracts."""
        return _compute_tweedie_losses(target, score, self.power)

    def compute_loss(self, labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool) -> float:
        """Return the weighted mean deviance over the rows of all ranks."""
        mean_loss = super().compute_loss(labels, scores, comm, pool)
        return max(mean_loss - _compute_saturated_loss(labels, self, comm), 0.0)

    def compute_hessian_scale(self, target: Array) -> Array:
        """Return y^(2-p) [rows], the hessian at an exact prediction, or 0 where the target is 0."""
        return target if self.power == 1 else self._compute_expected_terms(log(target)) * (target > 0)

    def clip_leaf_values(self, steps: Array) -> Array:
        """Clip each Newton step [leaves] at the leaf's exact minimum, log(observed / expected)."""
        return _clip_steps(steps.ravel(), self.power).reshape(steps.shape)


class Poisson(Tweedie):
    """The Poisson deviance, which is the Tweedie deviance at the power 1."""

    name = "poisson"
    power = 1.0
    parameter_names = ()

    def _compute_observed_terms(self, target: Array, score: Array) -> Array:
        """Return the targets, since m^(1-p) is 1."""
        return target

    def compute_pointwise_gradients(
        self, target: Array, score: Array, gradient: Array, hessian: Array
    ) -> None:
        """Write m - y into `gradient` and m into `hessian` [rows], where m is exp(score)."""
        _compute_poisson_derivatives(target, score, gradient, hessian)

    def compute_pointwise_losses(self, target: Array, score: Array) -> Array:
        """Return each row's Poisson deviance [rows] plus a term in the target."""
        return _compute_poisson_losses(target, score)


class Gamma(Tweedie):
    """The gamma deviance, which is the Tweedie deviance at the power 2."""

    name = "gamma"
    target_requirement = "above 0"
    power = 2.0
    parameter_names = ()

    @classmethod
    def is_valid_target(cls, target: Array) -> Array:
        """Return a mask [rows] of the positive targets."""
        return target > 0

    def _compute_expected_terms(self, score: Array) -> Array:
        """Return ones [rows], since m^(2-p) is 1."""
        return np.ones(len(score))

    def compute_pointwise_gradients(
        self, target: Array, score: Array, gradient: Array, hessian: Array
    ) -> None:
        """Write 1 - y / m into `gradient` and y / m into `hessian` [rows], where m is exp(score)."""
        np.multiply(target, compute_capped_exp(score, -1.0), out=hessian)
        np.subtract(1, hessian, out=gradient)

    def compute_pointwise_losses(self, target: Array, score: Array) -> Array:
        """Return each row's gamma deviance [rows] plus a term in the target."""
        return 2 * (score + self._compute_observed_terms(target, score))


@inlined
def _compute_tweedie_terms(target: float, score: float, power: float) -> tuple[float, float]:
    """Return one row's expected term m^(2-p) and observed term y m^(1-p), where m is exp(score)."""
    expected = scalar_exp(min((2 - power) * score, MAX_EXPONENT))
    if power == _DEFAULT_POWER:  # The two exponents are opposite, so a division replaces an exponential.
        return expected, target / max(expected, _MIN_EXPONENTIAL)
    return expected, target * scalar_exp(min((1 - power) * score, MAX_EXPONENT))


@kernel
def _compute_tweedie_derivatives(
    target: ReadOnlyFloats, score: ReadOnlyFloats, power: float, gradient: Floats, hessian: Floats
) -> None:
    """Write the derivatives of half the Tweedie deviance into `gradient` and `hessian` [rows]."""
    for row in range(target.size):
        expected, observed = _compute_tweedie_terms(target[row], score[row], power)
        gradient[row] = expected - observed
        hessian[row] = (2 - power) * expected + (power - 1) * observed


@kernel
def _compute_tweedie_losses(target: ReadOnlyFloats, score: ReadOnlyFloats, power: float) -> Floats:
    """Return each row's Tweedie deviance [rows] plus a term in the target."""
    losses = np.empty(target.size)
    for row in range(target.size):
        expected, observed = _compute_tweedie_terms(target[row], score[row], power)
        losses[row] = expected * (2 / (2 - power)) + observed * (2 / (power - 1))
    return losses


@kernel
def _clip_steps(steps: ReadOnlyFloats, power: float) -> Floats:
    """Return the shorter of each Newton step in `steps` [leaves] and the step to the leaf's minimum."""
    clipped_steps = np.empty(steps.size)
    for leaf in range(steps.size):
        observed = max(1 + (2 - power) * steps[leaf], _MIN_LOG_ARGUMENT)
        expected = max(1 - (power - 1) * steps[leaf], _MIN_LOG_ARGUMENT)
        exact_step = scalar_log(observed) - scalar_log(expected)
        clipped_steps[leaf] = exact_step if abs(exact_step) < abs(steps[leaf]) else steps[leaf]
    return clipped_steps


@kernel
def _compute_poisson_derivatives(
    target: ReadOnlyFloats, score: ReadOnlyFloats, gradient: Floats, hessian: Floats
) -> None:
    """Write exp(score) - target into `gradient` and exp(score) into `hessian`. All arrays are [rows]."""
    for row in range(target.size):
        hessian[row] = scalar_exp(min(score[row], MAX_EXPONENT))
        gradient[row] = hessian[row] - target[row]


@kernel
def _compute_poisson_losses(target: ReadOnlyFloats, score: ReadOnlyFloats) -> Floats:
    """Return 2 (exp(score) - target * score) for each row [rows]."""
    losses = np.empty(target.size)
    for row in range(target.size):
        losses[row] = 2 * (scalar_exp(min(score[row], MAX_EXPONENT)) - target[row] * score[row])
    return losses


@cache_per_labels
def _compute_saturated_loss(labels: Labels, objective: Tweedie, comm: Communicator) -> float:
    """Return the mean pointwise loss of a model that predicts every target exactly. Collective."""

    def compute_terms(target: Array, _: Array) -> Array:
        return objective.compute_pointwise_losses(target, log(target + _MIN_LOG_ARGUMENT)) * (target > 0)

    return compute_mean_at_offsets(compute_terms, labels, comm)
