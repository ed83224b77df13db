"""The normalized Gini coefficient of numeric targets, computed exactly over all ranks."""

import math

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import Labels
from mpigbdt.metrics.curves import compute_curve_area
from mpigbdt.objectives.base import (
    Objective,
    cache_per_labels,
    compute_capped_exp,
    compute_target_range,
    quantize_weights,
)
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool

# Subtracting the log of the exposure leaves rounding errors, which must not break ties.
LOG_RATE_DECIMALS = 10
_MIN_IDEAL_GINI = 1e-9  # A smaller value is the rounding error of equal rates.


def compute_normalized_gini(
    objective: Objective, labels: Labels, scores: Array, comm: Communicator, pool: ThreadPool
) -> float:
    """Return the Gini coefficient of the order of `scores`, divided by that of the targets' own order.

    With a log link, exp(offset) is a row's exposure: rows are ordered by rate, and weighted by it.
    The result is NaN for a constant target or rate. This is collective.
    """
    score = scores[0]
    has_exposure = False
    if objective.has_log_link() and labels.offset is not None:
        score = np.round(score - labels.offset, LOG_RATE_DECIMALS)
        has_exposure = True
    weights, ideal_gini = _prepare_lorenz_curve(labels, has_exposure, comm)
    return _compute_gini(score, weights, comm) / ideal_gini if ideal_gini > _MIN_IDEAL_GINI else math.nan


@cache_per_labels
def _prepare_lorenz_curve(labels: Labels, has_exposure: bool, comm: Communicator) -> tuple[Array, float]:
    """Return the integer steps [2, rows] along the target's and the weight's axis, and the ideal Gini."""
    weight = np.ones(len(labels)) if labels.weight is None else labels.weight
    if has_exposure and labels.offset is not None:
        target = labels.target
        exposure = compute_capped_exp(labels.offset)
        rate = target / exposure
    else:
        # The normalized coefficient does not depend on a shift, which makes the total positive.
        target = labels.target - compute_target_range(labels, comm)[0]
        exposure = np.ones(len(labels))
        rate = target
    steps = np.array([quantize_weights(Labels(target, weight * axis), comm) for axis in (target, exposure)])
    return steps, _compute_gini(rate, steps, comm)


def _compute_gini(score: Array, steps: Array, comm: Communicator) -> float:
    """Return twice the area between the diagonal and the Lorenz curve in the order of `score` [rows].

    That curve is the ROC curve if each row is a positive by its target, and a negative by its weight.
    """
    is_positive = np.repeat([True, False], len(score))
    return 2 * compute_curve_area(is_positive, np.tile(score, 2), steps.ravel(), comm, False) - 1
