"""The classification losses. A target is an index into the schema's classes."""

from typing import ClassVar

import numpy as np

from mpigbdt.compiled.arithmetic import log, scalar_exp, scalar_log1p
from mpigbdt.compiled.kernel import helper, kernel
from mpigbdt.compiled.types import Array, Floats, Floats2D, ReadOnlyFloats, ReadOnlyFloats2D
from mpigbdt.config import ObjectiveSettings
from mpigbdt.dataset.schema import Schema
from mpigbdt.dataset.table import Labels
from mpigbdt.objectives.base import (
    Link,
    Objective,
    compute_capped_exp,
    compute_log_ratio,
    compute_mean_at_offsets,
    find_root,
)
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.sums import compute_group_sums
from mpigbdt.parallel.threads import ThreadPool

# A leaf that isolates a class of probability p has a Newton step of about 1 / p. The optimum is log(1 / p).
_MAX_LEAF_VALUE = 10.0
_ROWS_PER_BLOCK = 512  # The scores of all classes for this many rows stay in the L1 cache.
_MIN_CLASSES_FOR_SHARED_TREES = 10  # With fewer classes, shared trees have a higher loss on some real tables.


class Logistic(Objective):
    """The binary cross-entropy. The score is the log-odds of the positive class."""

    name = "logistic"
    loss_name = "logloss"
    default_metric = "logloss"
    task = "binary"
    max_leaf_value = _MAX_LEAF_VALUE
    log_odds_per_score: ClassVar[float] = 1.0

    def __init__(self, settings: ObjectiveSettings, schema: Schema) -> None:
        super().__init__(settings, schema)
        scale = self.log_odds_per_score if schema.positive else -self.log_odds_per_score
        self.link = Link(
            lambda scores: _compute_binary_probabilities.select_implementation(scores.size)(
                np.ascontiguousarray(scores[0]), scale
            )
        )

    def compute_base_score(self, labels: Labels, comm: Communicator) -> Array:
        """Return the log-odds [1] of the positive class, refined by Newton's method if there are offsets."""
        positive_index = self.schema.positive
        positive_rate = compute_mean_at_offsets(lambda y, _: 1.0 * (y == positive_index), labels, comm)
        negative_rate = compute_mean_at_offsets(lambda y, _: 1.0 * (y != positive_index), labels, comm)
        log_odds = compute_log_ratio(positive_rate, negative_rate)
        if labels.offset is None or not (positive_rate and negative_rate):
            return np.array([log_odds])

        def compute_mean_derivatives(constant: float) -> tuple[float, float]:
            def compute_derivatives(target: Array, offset: Array) -> Array:
                derivatives = np.empty((2, len(target)))
                self.compute_pointwise_gradients(target, constant + offset, derivatives[0], derivatives[1])
                return derivatives

            return (
                compute_mean_at_offsets(lambda y, offset: compute_derivatives(y, offset)[0], labels, comm),
                compute_mean_at_offsets(lambda y, offset: compute_derivatives(y, offset)[1], labels, comm),
            )

        return np.array([find_root(compute_mean_derivatives, log_odds, max_step=1.0)])

    def compute_pointwise_gradients(
        self, target: Array, score: Array, gradient: Array, hessian: Array
    ) -> None:
        """Write p - y into `gradient` and p (1 - p) into `hessian`, for the positive class's probability."""
        _compute_logistic_derivatives(target, self.schema.positive, score, gradient, hessian)

    def compute_pointwise_losses(self, target: Array, score: Array) -> Array:
        """Return each row's log loss [rows]."""
        return self.compute_log_losses(target, score)

    def compute_log_losses(self, target: Array, score: Array) -> Array:
        """Return each row's log loss [rows], computed from the score so that it cannot overflow."""
        return _compute_logistic_losses(target, self.schema.positive, score, self.log_odds_per_score)

    def predict_most_likely_classes(self, scores: Array) -> Array:
        """Return a boolean array [rows] that is true where class 1 is more likely than class 0."""
        return scores[0] > 0 if self.schema.positive else scores[0] < 0

    def compute_one_vs_rest_scores(self, scores: Array) -> dict[int, Array]:
        """Map the positive class to the raw scores [rows], which unlike probabilities never round to 1."""
        return {self.schema.positive: scores[0]}


class Exponential(Logistic):
    """AdaBoost's loss, exp(-y score) for y = ±1. The score is half the log-odds."""

    name = "exponential"
    loss_name = "exponential"
    default_metric = "exponential"
    log_odds_per_score = 2.0

    def compute_base_score(self, labels: Labels, comm: Communicator) -> Array:
        """Return half the log-ratio [1] of the positive rows' loss to the negative rows', at the offsets."""

        def compute_class_loss(is_positive: bool) -> float:
            def compute_terms(target: Array, offset: Array) -> Array:
                is_in_class = (target == self.schema.positive) == is_positive
                return self.compute_pointwise_losses(target, offset) * is_in_class

            return compute_mean_at_offsets(compute_terms, labels, comm)

        positive_loss = compute_class_loss(is_positive=True)
        negative_loss = compute_class_loss(is_positive=False)
        return np.array([compute_log_ratio(positive_loss, negative_loss) / 2])

    def compute_pointwise_gradients(
        self, target: Array, score: Array, gradient: Array, hessian: Array
    ) -> None:
        """Write each row's loss into `hessian`, and -y times the loss into `gradient`."""
        hessian[:] = self.compute_pointwise_losses(target, score)
        np.multiply(self._compute_negated_signs(target), hessian, out=gradient)

    def compute_pointwise_losses(self, target: Array, score: Array) -> Array:
        """Return exp(-y score) for each row [rows]."""
        return compute_capped_exp(self._compute_negated_signs(target) * score)

    def _compute_negated_signs(self, target: Array) -> Array:
        """Return -y [rows]: -1 for the positive class, and 1 for the negative class."""
        return 1 - 2 * target if self.schema.positive else 2 * target - 1


class Softmax(Objective):
    """The multiclass cross-entropy, with one score per class. An offset shifts them all, to no effect."""

    name = "softmax"
    loss_name = "logloss"
    default_metric = "logloss"
    task = "multiclass"
    max_leaf_value = _MAX_LEAF_VALUE
    min_auto_learning_rate = 0.05  # The cost of a round grows with the number of classes.
    min_shared_learning_rate = 0.15  # A shared tree fits each class less closely.

    def __init__(self, settings: ObjectiveSettings, schema: Schema) -> None:
        super().__init__(settings, schema)
        self.link = Link(
            lambda scores: _compute_softmax.select_implementation(scores.size)(np.ascontiguousarray(scores)).T
        )

    def prefers_shared_trees(self) -> bool:
        """Return whether there are so many classes that `multi_output: auto` means `shared`."""
        return self.output_count >= _MIN_CLASSES_FOR_SHARED_TREES

    def compute_base_score(self, labels: Labels, comm: Communicator) -> Array:
        """Return the logarithm [classes] of each class's total weight, relative to the largest total."""
        class_indices = labels.target.astype(np.min_scalar_type(self.output_count))
        row_counts = np.bincount(class_indices, minlength=self.output_count)
        if labels.weight is None:
            class_weights = comm.allreduce(row_counts)
        else:
            sorted_weights = labels.weight[np.argsort(class_indices, kind="stable")]
            class_offsets = np.concatenate([[0], np.cumsum(row_counts)])
            class_weights = compute_group_sums(sorted_weights, class_offsets, comm)
        # A class without rows starts far below the rarest class that has rows.
        min_weight = class_weights[class_weights > 0].min()
        log_ratios = np.array([compute_log_ratio(weight, min_weight) for weight in class_weights])
        return log_ratios + compute_log_ratio(min_weight, class_weights.max())

    def compute_gradients(
        self,
        labels: Labels,
        scores: Array,
        gradients: Array,
        hessians: Array,
        comm: Communicator,
        pool: ThreadPool,
    ) -> None:
        """Write the gradients and the scaled diagonal hessians [classes, rows] of the cross-entropy."""

        def process_rows(row_slice: slice) -> None:
            _compute_softmax_derivatives(
                labels.target, scores, gradients, hessians, row_slice.start, row_slice.stop
            )

        pool.parallel_for(len(labels), process_rows, self.output_count)

    def compute_pointwise_losses(self, target: Array, score: Array) -> Array:
        """Return each row's log loss [rows]."""
        return self.compute_log_losses(target, score)

    def compute_log_losses(self, target: Array, score: Array) -> Array:
        """Return each row's log loss [rows], without storing the probabilities of all classes."""
        return -log(_compute_true_class_probabilities(target, np.ascontiguousarray(score)))

    def predict_most_likely_classes(self, scores: Array) -> Array:
        """Return the index of each row's highest score [rows]."""
        return scores.argmax(axis=0)


@kernel
def _compute_logistic_derivatives(
    target: ReadOnlyFloats, positive_index: float, score: ReadOnlyFloats, gradient: Floats, hessian: Floats
) -> None:
    """Write the derivatives of the log loss into `gradient` and `hessian`. All arrays are [rows]."""
    for row in range(target.size):
        sign = -1.0 if target[row] == positive_index else 1.0
        error_odds = scalar_exp(sign * score[row])
        true_probability = 1.0 / (1.0 + error_odds)
        gradient[row] = sign * (error_odds * true_probability)
        hessian[row] = true_probability * (error_odds * true_probability)


@kernel
def _compute_logistic_losses(
    target: ReadOnlyFloats, positive_index: float, score: ReadOnlyFloats, scale: float
) -> Floats:
    """Return each row's log loss [rows], where `scale * score` is the log-odds of the positive class."""
    losses = np.empty(target.size)
    # In a single loop, a row's dependency chain would be too long for the CPU to overlap with the next row's.
    for row in range(target.size):
        losses[row] = scalar_exp(-abs(scale * score[row]))
    for row in range(target.size):
        error_log_odds = (-scale if target[row] == positive_index else scale) * score[row]
        losses[row] = scalar_log1p(losses[row]) + (error_log_odds if error_log_odds > 0.0 else 0.0)
    return losses


@kernel
def _compute_binary_probabilities(score: ReadOnlyFloats, scale: float) -> Floats2D:
    """Return the class probabilities [rows, 2], where `scale * score` is the log-odds of class 1."""
    probabilities = np.empty((score.size, 2))
    for row in range(score.size):
        odds = scalar_exp(scale * score[row])
        probabilities[row, 0] = 1.0 / (1.0 + odds)
        probabilities[row, 1] = odds / (1.0 + odds)
    return probabilities


@helper
def _compute_shifted_exponentials(
    scores: ReadOnlyFloats2D, row_start: int, output: Floats2D, output_start: int, row_sums: Floats
) -> None:
    """Compute exp(score - the row's maximum score) for `row_sums.size` rows, beginning at `row_start`.

    The results go into `output[:, output_start:]`, and their sum over the classes into `row_sums`, which
    holds the maxima meanwhile. `scores` and `output` are [classes, rows].
    """
    for row in range(row_sums.size):
        row_sums[row] = -np.inf
    for class_index in range(len(scores)):
        class_scores = scores[class_index, row_start:]
        for row in range(row_sums.size):
            row_sums[row] = max(row_sums[row], class_scores[row])
    for class_index in range(len(scores)):
        class_scores = scores[class_index, row_start:]
        exponentials = output[class_index, output_start:]
        for row in range(row_sums.size):
            exponentials[row] = scalar_exp(class_scores[row] - row_sums[row])
    for row in range(row_sums.size):
        row_sums[row] = 0.0
    for class_index in range(len(scores)):
        exponentials = output[class_index, output_start:]
        for row in range(row_sums.size):
            row_sums[row] += exponentials[row]


@kernel
def _compute_softmax(scores: ReadOnlyFloats2D) -> Floats2D:
    """Return the probabilities [classes, rows] for the raw scores [classes, rows]."""
    probabilities = np.empty(scores.shape)
    row_sums = np.empty(scores.shape[1])
    _compute_shifted_exponentials(scores, 0, probabilities, 0, row_sums)
    for class_index in range(len(scores)):
        for row in range(row_sums.size):
            probabilities[class_index, row] /= row_sums[row]
    return probabilities


@kernel
def _compute_true_class_probabilities(target: ReadOnlyFloats, scores: ReadOnlyFloats2D) -> Floats:
    """Return the softmax probability [rows] of each row's class in `target`. `scores` is [classes, rows]."""
    probabilities = np.empty(target.size)
    exponentials = np.empty((len(scores), _ROWS_PER_BLOCK))
    for block_start in range(0, target.size, _ROWS_PER_BLOCK):
        # This block of the result holds the row sums until it is overwritten.
        block = probabilities[block_start : block_start + _ROWS_PER_BLOCK]
        _compute_shifted_exponentials(scores, block_start, exponentials, 0, block)
        for row in range(block.size):
            block[row] = exponentials[int(target[block_start + row]), row] / block[row]
    return probabilities


@kernel
def _compute_softmax_derivatives(
    target: ReadOnlyFloats,
    scores: ReadOnlyFloats2D,
    gradients: Floats2D,
    hessians: Floats2D,
    row_start: int,
    row_stop: int,
) -> None:
    """Write the derivatives of the rows in [row_start, row_stop). The 2D arrays are [classes, rows]."""
    # All classes step at once, which Friedman's factor K / (K - 1) compensates for.
    factor = len(scores) / max(len(scores) - 1, 1)
    sum_buffer = np.empty(_ROWS_PER_BLOCK)
    for block_start in range(row_start, row_stop, _ROWS_PER_BLOCK):
        row_sums = sum_buffer[: row_stop - block_start]
        block_targets = target[block_start:]
        _compute_shifted_exponentials(scores, block_start, gradients, block_start, row_sums)
        for class_index in range(len(scores)):
            gradient = gradients[class_index, block_start:]
            hessian = hessians[class_index, block_start:]
            for row in range(row_sums.size):
                probability = gradient[row] / row_sums[row]
                gradient[row] = probability - (block_targets[row] == class_index)
                hessian[row] = probability * (factor - factor * probability)
