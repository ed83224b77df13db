"""The `score` of a scikit-learn regressor, which depends on its objective. This module needs scikit-learn."""

import numpy as np
from sklearn.metrics import d2_pinball_score, r2_score

from mpigbdt.compiled.types import Array
from mpigbdt.metrics.concordance import compute_concordance
from mpigbdt.objectives.base import Objective
from mpigbdt.objectives.survival import SurvivalObjective


def compute_regression_score(
    objective: Objective, targets: Array, predictions: Array, weights: Array | None, events: Array | None
) -> float:
    """Return the concordance for survival, D² of the pinball loss for quantiles, and otherwise R².

    `targets` is [rows, targets] with NaN for a missing value, and `predictions` is [rows, outputs],
    without the deviations of `normal`.
    The result is the mean over the outputs. Without `events`, no time is censored.
    """
    scores = []
    parts = [part for outer in objective.parts or [objective] for part in outer.parts or [outer]]
    for output_index, part in enumerate(parts):
        target = targets[:, output_index * targets.shape[1] // len(parts)]
        is_present = ~np.isnan(target)
        target = target[is_present]
        prediction = predictions[is_present, output_index]
        weight = np.ones(len(target)) if weights is None else weights[is_present]
        if isinstance(part, SurvivalObjective):
            event = np.ones(len(target)) if events is None else events[is_present]
            scores.append(compute_concordance(target, event, part.risk_per_score * prediction, weight))
        elif part.loss_name == "pinball":
            weight_argument = None if weights is None else weight
            scores.append(
                d2_pinball_score(target, prediction, sample_weight=weight_argument, alpha=part.alpha)
            )
        else:
            scores.append(r2_score(target, prediction, sample_weight=weight))
    return float(np.mean(scores))
