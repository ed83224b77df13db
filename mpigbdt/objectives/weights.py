"""Support for negative row weights, such as those of simulated events.

Trees are grown on the absolute weights, and the gradients carry the signs. So a leaf's hessians never cancel.
"""

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import Labels
from mpigbdt.errors import FitError, InputError
from mpigbdt.objectives.base import Objective, cache_per_labels
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.sums import compute_global_sum, compute_weighted_mean, sum_weights_by_class

_MIN_WEIGHT_SUM_Z_SCORE = 5


@cache_per_labels
def has_negative_weights(labels: Labels, comm: Communicator) -> bool:
    """Return whether any rank has a row of negative weight. Collective."""
    return labels.weight is not None and any(comm.allgather(bool((labels.weight < 0).any())))


def validate_weights(objective: Objective, labels: Labels, rows_description: str, comm: Communicator) -> None:
    """Raise `InputError` for negative weights that `objective` does not support, or whose sum is not above 0.

    `rows_description` names the rows in the message, as in "the training rows". The call is collective.
    """
    if labels.weight is None or not has_negative_weights(labels, comm):
        return
    if not objective.allows_negative_weights:
        min_weight = min(comm.allgather(float(labels.weight.min(initial=0))))
        raise InputError(
            f"{rows_description} have negative weights, which the objective {objective.name} cannot take: "
            f"data.weight must be 0 or more, but the minimum row weight is {min_weight:g}"
        )
    _validate_weight_sum(compute_global_sum(labels.weight, comm), rows_description)


def validate_weights_by_output(objective: Objective, labels: Labels, comm: Communicator) -> None:
    """Apply `validate_weights` to the training rows, and check the sum for each target and each class."""
    validate_weights(objective, labels, "the training rows", comm)
    if not has_negative_weights(labels, comm):
        return
    for part, part_labels in objective.pair_parts_with_labels(labels, comm):
        assert part_labels.weight is not None
        classes = part.schema.classes
        class_count = max(len(classes), 1)
        class_indices = part_labels.target if classes else np.zeros(len(part_labels))
        weight_sums = sum_weights_by_class(class_indices, part_labels.weight, class_count, comm)
        absolute_sums = sum_weights_by_class(class_indices, abs(part_labels.weight), class_count, comm)
        target_name = part.schema.roles["target"]
        for class_index in np.flatnonzero(absolute_sums):
            condition = repr(classes[class_index]) if classes else "present"
            _validate_weight_sum(weight_sums[class_index], f"the rows whose {target_name!r} is {condition}")


def _validate_weight_sum(weight_sum: float, rows_description: str) -> None:
    """Raise `FitError` unless `weight_sum` is positive."""
    if not weight_sum > 0:
        raise FitError(
            f"the weights of {rows_description} add up to {weight_sum:g}, "
            "but the sum of data.weight must be positive"
        )


def estimate_min_rows_for_positive_weight(labels: Labels, comm: Communicator) -> float:
    """Return the row count whose expected weight sum is five standard deviations above zero. Collective."""
    weights = labels.weight
    if weights is None or not has_negative_weights(labels, comm):
        return 1
    mean = compute_weighted_mean(lambda chunk: weights[chunk], len(labels), None, comm)
    # Only the variance that the signs cause counts, so a few negative weights have little effect.
    absolute_mean = compute_weighted_mean(lambda chunk: abs(weights[chunk]), len(labels), None, comm)
    return _MIN_WEIGHT_SUM_Z_SCORE**2 * (absolute_mean - mean) / mean * (absolute_mean + mean) / mean


def apply_weight_signs(
    objective: Objective, labels: Labels, scores: Array, derivatives: Array, comm: Communicator
) -> None:
    """Negate the gradients of the rows of negative weight in `derivatives` [2, outputs, rows]. Collective.

    Such a row moves its score away from its target, without limit unless other rows outweigh it. So its
    gradient is zero once its prediction is outside the range that the data can support.
    """
    assert labels.weight is not None
    gradients, hessians = derivatives
    is_negative = labels.weight < 0
    is_in_range = ~objective.is_out_of_range(labels, scores, comm)
    gradients *= np.where(is_negative, is_in_range * -1.0, 1.0)
    if not objective.has_unit_hessians:
        # The hessian would vanish as the score moves away from the target, and cause large steps.
        np.maximum(hessians, abs(gradients) * is_negative, out=hessians)
