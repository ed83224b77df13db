"""Simulated events, of which a fifth have a negative weight."""

import numpy as np
import pytest
from scipy import special

from tests.support.array_training import fit_model, predict_raw


def make_events(row_count, seed=0):
    """Return features, classes and weights. In each class, the density of x depends on the sign."""
    rng = np.random.default_rng(seed)
    is_signal = rng.random(row_count) < 0.5
    sign = np.where(rng.random(row_count) < 0.2, -1.0, 1.0)
    # The density of x on [-1, 1] is proportional to 1 + slope * x.
    slope = np.where(sign > 0, 0.5, -0.9) * np.where(is_signal, 1, -1)
    x = (np.sqrt((1 - slope) ** 2 + 4 * slope * rng.random(row_count)) - 1) / slope
    return np.column_stack([x, rng.random(row_count)]), is_signal, sign


def compute_probability_rmse(row_count):
    """Return the RMSE of the predicted probabilities, with every setting at its default."""
    x, y, weight = make_events(row_count)
    settings = dict.fromkeys(["rounds", "learning_rate", "max_depth", "row_sample", "feature_sample"], "auto")
    model = fit_model(x, y, weight=weight, objective="logistic", **settings)
    test_x = make_events(5000, 1)[0]
    true_probabilities = (1 + test_x[:, 0] * (0.8 * 0.5 + 0.2 * 0.9) / 0.6) / 2
    return np.sqrt(np.mean(np.square(special.expit(predict_raw(model, test_x)) - true_probabilities)))


@pytest.mark.slow
def test_probabilities_approach_the_true_ones():
    small_sample_rmse = compute_probability_rmse(1500)
    large_sample_rmse = compute_probability_rmse(24_000)
    assert large_sample_rmse < 0.05  # Ignoring the signs would give 0.21.
    assert large_sample_rmse < 0.7 * small_sample_rmse


@pytest.mark.parametrize(
    "objective", ["squared_error", "huber", "quantile", "poisson", "logistic", "softmax"]
)
def test_scores_and_metrics_are_bounded_where_weights_cancel(objective):
    """The weights add up to 0 where x is 0, to -20 where it is 1, and to more than 0 elsewhere."""
    x = np.repeat(np.arange(6.0), 40)[:, None]
    y = np.arange(240) % 2
    weight = np.select([x[:, 0] == 0, x[:, 0] == 1], [1 - 2.0 * y, 1 - 3.0 * y], 1.0)
    metrics = (
        ["logloss", "auc", "average_precision"] if objective in ("logistic", "softmax") else ["rmse", "mae"]
    )
    model = fit_model(
        x, y, weight=weight, objective=objective, rounds=300, min_samples_leaf=1, metrics=metrics
    )
    assert abs(predict_raw(model, x)).max() < 12
    assert all(
        np.isfinite(curve).all() and np.abs(curve).max() < 5 for curve in model.history["train"].values()
    )
