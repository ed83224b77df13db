"""The objectives that a Python caller passes as a function: of a number, of classes or of several targets."""

import hashlib
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from mpigbdt.compiled.arithmetic import log
from mpigbdt.compiled.types import Array
from mpigbdt.config import NamedObject, ObjectiveSettings
from mpigbdt.dataset.schema import Schema
from mpigbdt.dataset.table import Labels
from mpigbdt.errors import InputError
from mpigbdt.objectives.base import Objective, cache_per_labels, get_offsets
from mpigbdt.objectives.classification import Logistic, Softmax
from mpigbdt.objectives.multi_output import MultiTargetObjective
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.sums import compute_global_sum, compute_weighted_mean
from mpigbdt.parallel.threads import ThreadPool

_MAX_DERIVATIVE = 1e150  # Beyond this, the square of a sum overflows.
_STATIONARY_TOLERANCE = (
    1e-5  # A Newton step at a minimum is at most this relative size, allowing for float32.
)
_MAX_OVERSHOOT = 100  # This limits a row's Newton step, divided by its distance from the minimum.
_LOGISTIC_HESSIAN = 0.25  # This is at a score of 0, where the built-in classifiers have a hessian scale of 1.
_FINGERPRINT_LENGTH = 6


def make_custom_objective(settings: ObjectiveSettings, schema: Schema) -> Objective:
    """Return the objective that calls the function in `settings` for the targets or classes of `schema`."""
    if len(schema.targets) > 1:
        return _CustomMultiTarget(partial(_CustomTarget, settings, schema.targets), settings, schema)
    if len(schema.classes) > 2:
        return _CustomSoftmax(settings, schema)
    return (_CustomLogistic if schema.classes else CustomObjective)(settings, schema)


class CustomObjective(Objective):
    """A user's function `(target, score) -> (gradient, hessian)`, which provides no loss.

    A model that was saved or pickled has only the name, and not the function.
    """

    name = "custom"
    loss_name = ""
    default_metric = "rmse"

    def compute_base_score(self, labels: Labels, comm: Communicator) -> Array:
        """Return zeros [outputs], since there is no loss to minimise."""
        return np.zeros(self.output_count)

    def compute_gradients(
        self,
        labels: Labels,
        scores: Array,
        gradients: Array,
        hessians: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> None:
        """Write the function's derivatives [outputs, rows]. It may not be thread-safe: `pool` is unused."""
        gradients[:], hessians[:] = _compute_derivatives(self, labels, scores)
        _require_positive_hessian(gradients, hessians, comm)
        if not self.schema.classes:
            self.replace_zero_hessians(labels.target, scores[0], gradients[0], hessians[0])

    def replace_zero_hessians(self, target: Array, score: Array, gradient: Array, hessian: Array) -> None:
        """Replace a zero in `hessian` by the secant slope to the target, where that is the row's minimum.

        A leaf of such rows would otherwise step by the sum of their gradients, and overshoot.
        """
        rows = np.flatnonzero((hessian == 0) & (gradient * (score - target) > 0))
        with np.errstate(all="ignore"):  # The target may be outside the function's domain.
            gradient_at_target, _ = self._call_function(target[rows], target[rows])
        rows = rows[gradient_at_target == 0]
        hessian[rows] = gradient[rows] / (score[rows] - target[rows])

    def measure_hessian_scale(self, labels: Labels, comm: Communicator) -> Array:
        """Return each row's hessian [rows] at the minimum of its loss, or 0 if the minimum is not found.

        A regression loss has its minimum where the score is the target or its logarithm. A loss for which
        that holds in no row, such as a classifier's, is measured at the offsets.
        """
        target = labels.target
        hessians = np.zeros(len(target))
        is_positive = target > 0
        # The logarithm comes first, since a function that has it as its link may overflow at the target.
        hessians[is_positive] = self._probe_minimum(target[is_positive], log(target[is_positive]))
        is_pending = hessians == 0
        hessians[is_pending] = self._probe_minimum(target[is_pending], target[is_pending])
        offsets = get_offsets(labels)
        initial_gradients, initial_hessians = _validate_derivatives(
            *self._call_function(target, offsets), target, offsets
        )
        if not comm.allreduce_sum(np.count_nonzero(hessians)):
            return initial_hessians / np.where((target == 0) | (target == 1), _LOGISTIC_HESSIAN, 1.0)
        if self.settings.is_l2_pending:
            max_gradients = _MAX_OVERSHOOT * np.maximum(hessians, initial_hessians) * abs(target - offsets)
            is_overshooting = is_pending & (hessians > 0) & (abs(initial_gradients) > max_gradients)
            _reject_frequent_overshoot(is_overshooting, comm)
        return hessians

    def _probe_minimum(self, target: Array, score: Array) -> Array:
        """Return the hessian of each row whose gradient at `score` is zero, and 0 for the other rows."""
        with np.errstate(all="ignore"):  # `score` may be outside the function's domain.
            gradient, hessian = self._call_function(target, score)
            is_minimum = abs(gradient) <= _STATIONARY_TOLERANCE * hessian * np.maximum(abs(score), 1)
        return np.where(is_minimum & (hessian <= _MAX_DERIVATIVE), hessian, 0.0)

    def is_out_of_range(self, labels: Labels, scores: Array, comm: Communicator) -> Array:
        """Return False for every row [rows], since the link function is unknown."""
        return np.zeros(len(labels), bool)

    def compute_fingerprint(self, labels: Labels, comm: Communicator) -> str:
        """Return a hash of the sums of the function's absolute derivatives at the offsets."""
        return _hash_derivatives(_compute_initial_derivatives(self, labels), comm)

    def _call_function(self, target: Array, score: Array) -> tuple[Array, Array]:
        """Return the function's gradients and hessians [rows], which need not be finite."""
        return _call_user_function(self.settings, target, score)


class _CustomClassifier(CustomObjective):
    """A function of class indices. A subclass takes the link function of a built-in classifier."""

    default_metric = "logloss"

    def measure_hessian_scale(self, labels: Labels, comm: Communicator) -> Array:
        """Return each row's mean hessian [rows] at the offsets, relative to that of the log loss at 0."""
        _, hessians = _compute_initial_derivatives(self, labels)
        # The sum has the same order for any number of rows.
        mean_hessians = sum(hessians, np.zeros(len(labels))) / self.output_count
        return mean_hessians * max(len(self.schema.classes), 1 / _LOGISTIC_HESSIAN)


class _CustomLogistic(_CustomClassifier, Logistic):
    """A function of two classes, whose score [rows] is the log-odds of the second."""


class _CustomSoftmax(_CustomClassifier, Softmax):
    """A function of more than two classes, whose probabilities are the softmax of the scores."""


class _CustomTarget(CustomObjective):
    """One of several targets. To probe its loss, the function gets this target in every column."""

    def __init__(self, settings: ObjectiveSettings, target_names: list[str], schema: Schema) -> None:
        super().__init__(settings, schema)
        self._target_count = len(target_names)
        self._target_index = target_names.index(schema.roles["target"])

    def _call_function(self, target: Array, score: Array) -> tuple[Array, Array]:
        """Return the function's gradients and hessians [rows] of this target, which need not be finite."""
        arguments = (np.tile(values[:, None], self._target_count) for values in (target, score))
        with np.errstate(all="ignore"):  # The target may be outside the domain of another column.
            gradients, hessians = _call_user_function(self.settings, *arguments)
        return gradients[:, self._target_index], hessians[:, self._target_index]


class _CustomMultiTarget(MultiTargetObjective):
    """A function whose arguments and results are all [rows, targets]."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.loss_name = CustomObjective.loss_name
        self.default_metric = CustomObjective.default_metric

    def compute_gradients(
        self,
        labels: Labels,
        scores: Array,
        gradients: Array,
        hessians: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> None:
        """Write the function's derivatives [targets, rows], which are 0 where a target is missing."""
        gradients[:], hessians[:] = _compute_derivatives(self, labels, scores)
        _require_positive_hessian(gradients, hessians, comm)
        for part, *part_arrays in zip(self.parts, labels.target.T, scores, gradients, hessians, strict=True):
            assert isinstance(part, CustomObjective)
            part.replace_zero_hessians(*part_arrays)

    def compute_gradient_scales(self, labels: Labels, comm: Communicator) -> Array:
        """Return the factors [targets] that give the initial gradients a standard deviation of 1."""
        return _compute_gradient_scales(labels, self, comm)

    def compute_fingerprint(self, labels: Labels, comm: Communicator) -> str:
        """Return a hash of the sums of the function's absolute derivatives at the offsets."""
        return _hash_derivatives(_compute_initial_derivatives(self, labels), comm)


@cache_per_labels
def _compute_gradient_scales(labels: Labels, objective: _CustomMultiTarget, comm: Communicator) -> Array:
    """Return the inverse standard deviation [targets] of the initial gradients, or 0. Collective."""
    gradients = np.ascontiguousarray(_compute_initial_derivatives(objective, labels)[0])
    scales = []
    for gradient, part_labels in zip(gradients, objective.split_labels(labels, comm), strict=True):
        weights = None if part_labels.weight is None else abs(part_labels.weight)
        mean = compute_weighted_mean(gradient.__getitem__, len(labels), weights, comm)
        variance = compute_weighted_mean(np.square(gradient - mean).__getitem__, len(labels), weights, comm)
        # Equal gradients, as of an absolute error, leave only their magnitude as a scale.
        deviation = np.sqrt(variance) if variance > (_STATIONARY_TOLERANCE * mean) ** 2 else abs(mean)
        scales.append(1 / deviation if deviation > 0 else 0.0)
    return np.array(scales)


def _hash_derivatives(derivatives: Iterable[Array], comm: Communicator) -> str:
    """Return a hash of the sums of the absolute gradients and hessians [outputs, rows]. Collective."""
    sums = [compute_global_sum(abs(values), comm) for outputs in derivatives for values in outputs]
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:_FINGERPRINT_LENGTH]


def _compute_initial_derivatives(objective: Objective, labels: Labels) -> tuple[Array, Array]:
    """Return the result of `_compute_derivatives` for scores that are the offsets."""
    return _compute_derivatives(objective, labels, np.tile(get_offsets(labels), (objective.output_count, 1)))


def _compute_derivatives(objective: Objective, labels: Labels, scores: Array) -> tuple[Array, Array]:
    """Return the function's valid derivatives [outputs, rows] at `scores` [outputs, rows]."""
    target = labels.target.astype(np.intp) if objective.schema.classes else labels.target
    score = scores.T if objective.output_count > 1 else scores[0]
    gradient, hessian = _call_user_function(objective.settings, target, score)
    if target.ndim > 1:
        is_missing = np.isnan(target)
        gradient = np.where(is_missing, 0.0, gradient)
        hessian = np.where(is_missing, 0.0, hessian)
    gradient, hessian = _validate_derivatives(gradient, hessian, target, score)
    return np.atleast_2d(gradient.T), np.atleast_2d(hessian.T)


def _call_user_function(settings: ObjectiveSettings, target: Array, score: Array) -> tuple[Array, Array]:
    """Return the gradients and hessians of the function in `settings`, in the shape of `score`."""
    if not len(target):
        return score, score
    named_function = settings.objective
    assert isinstance(named_function, NamedObject)
    result = named_function.value(target.copy(), score.copy())
    expectation = "the objective function should return a pair: (gradients, hessians)"
    if not isinstance(result, tuple | list):
        raise InputError(f"{expectation}, not an object of type {type(result).__name__}")
    if len(result) != 2:
        raise InputError(f"{expectation}, not a {type(result).__name__} of length {len(result)}")
    return _to_float_array("gradient", result[0], score), _to_float_array("hessian", result[1], score)


def _validate_derivatives(
    gradient: Array, hessian: Array, target: Array, score: Array
) -> tuple[Array, Array]:
    """Check the range of `gradient` and `hessian`, and return them with non-negative hessians."""
    _validate_range("gradient", gradient, target, score)
    _validate_range("hessian", hessian, target, score)
    return gradient, np.maximum(hessian, 0.0)  # A negative hessian would reverse a Newton step.


def _require_positive_hessian(gradients: Array, hessians: Array, comm: Communicator) -> None:
    """Raise `InputError` if some rank has a gradient other than 0, but none has a hessian. Collective."""
    has_gradient, has_hessian = comm.allreduce(np.array([gradients.any(), hessians.any()], np.int64), "max")
    if has_gradient and not has_hessian:
        raise InputError(
            "model.objective: the objective function returned no hessian above 0 (the maximum is 0), "
            "so the size of a step is undefined: "
            "return positive hessians, such as np.ones_like(score) for gradient steps"
        )


def _reject_frequent_overshoot(is_overshooting: Array, comm: Communicator) -> None:
    """Raise `InputError` if the mask `is_overshooting` is true for over half of all rows. Collective."""
    overshoot_count = comm.allreduce_sum(is_overshooting.sum())
    row_count = comm.allreduce_sum(len(is_overshooting))
    if 2 * overshoot_count > row_count:
        raise InputError(
            f"the objective function's hessians are too small: for {overshoot_count:,} of {row_count:,} "
            f"rows, gradient / hessian is over {_MAX_OVERSHOOT} times the distance to the target. "
            "Return larger hessians, or set model.l2"
        )


def _to_float_array(derivative_name: str, returned_value: Any, score: Array) -> Array:
    """Convert `returned_value` to float64, or raise `InputError` unless it has one number per score."""
    values = np.asarray(returned_value)
    if values.shape != score.shape or values.dtype.kind not in "biuf":
        raise InputError(
            f"the objective function returned {derivative_name}s of shape {values.shape} and type "
            f"{values.dtype} for scores of shape {score.shape}; it should return a number for each score"
        )
    return values.astype(np.float64, copy=False)


def _validate_range(derivative_name: str, values: Array, target: Array, score: Array) -> None:
    """Raise `InputError` for the first of `values` that is NaN or exceeds `_MAX_DERIVATIVE` in magnitude."""
    is_valid = abs(values) <= _MAX_DERIVATIVE
    if not is_valid.all():
        index = np.unravel_index(is_valid.argmin(), values.shape)
        value_text = str(values[index]).replace("nan", "NaN")
        raise InputError(
            f"the objective function returned the {derivative_name} {value_text} for the target "
            f"{target[index[: target.ndim]]:g} and the score {score[index]:g}; "
            f"it should be finite, within ±{_MAX_DERIVATIVE:g}"
        )
