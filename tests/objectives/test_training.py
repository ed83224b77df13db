"""The objectives inside real training."""

import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor

from mpigbdt.dataset.table import Labels
from tests.support.array_training import fit_model, predict_raw
from tests.support.objective_samples import (
    CLASS_COUNT_BY_OBJECTIVE,
    SERIAL_COMM,
    SERIAL_POOL,
    make_named_objective,
)

SCIKIT_LEARN_SETTINGS = {"l2": 0.0, "min_child_weight": 0.0, "max_depth": 3, "learning_rate": 0.2}


def make_regression_data(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 3)).astype(np.float32)
    return x, np.sin(2 * x[:, 0]) + x[:, 1] + 0.2 * rng.normal(size=row_count)


@pytest.mark.parametrize("name", ["absolute_error", "huber", "quantile", "exponential"])
def test_the_training_loss_is_close_to_scikit_learns(name):
    x, y = make_regression_data(1500)
    options = {"loss": name, "n_estimators": 30, "max_depth": 3, "learning_rate": 0.2, "random_state": 0}
    if name == "exponential":
        y = 1.0 * (y > 0)
        reference_scores = GradientBoostingClassifier(**options).fit(x, y).decision_function(x)
    else:
        reference_scores = GradientBoostingRegressor(**options).fit(x, y).predict(x)
    actual_scores = predict_raw(fit_model(x, y, objective=name, rounds=30, **SCIKIT_LEARN_SETTINGS), x)
    objective = make_named_objective(name)
    labels = Labels(y)
    losses = [
        objective.compute_loss(labels, scores[None], SERIAL_COMM, SERIAL_POOL)
        for scores in (actual_scores, reference_scores)
    ]
    assert losses[0] < 1.1 * losses[1]


def test_robust_losses_have_lower_error_with_outliers():
    x, y = make_regression_data(3000)
    test_x, test_y = make_regression_data(1000, seed=1)
    y[::20] += 100 * np.random.default_rng(2).normal(size=150)
    squared, absolute, huber = (
        np.mean(
            (predict_raw(fit_model(x, y, objective=name, rounds=40, learning_rate=0.2), test_x) - test_y) ** 2
        )
        for name in ("squared_error", "absolute_error", "huber")
    )
    assert max(absolute, huber) < squared / 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("l2", [0.0, 1.0])
@pytest.mark.parametrize("name", ["poisson", "gamma", "tweedie", "logistic", "exponential", "softmax"])
def test_rare_and_huge_targets_do_not_diverge(name, l2):
    x, y = make_regression_data(4000)
    y = 1.0 * (y > 3.5) if name in CLASS_COUNT_BY_OBJECTIVE else np.where(y > 3.5, 1e9, np.exp(4 * y))
    model = fit_model(x, y, objective=name, rounds=60, learning_rate=0.3, l2=l2, min_child_weight=l2)
    losses = next(iter(model.history["train"].values()))
    assert losses[-1] < losses[0] and max(losses) < 2 * losses[0]
