"""The weights of `eval_set` and of `fit` are independent of each other."""

import numpy as np
import pytest
from sklearn.metrics import root_mean_squared_error

import mpigbdt


@pytest.mark.parametrize("has_train_weights", [False, True])
@pytest.mark.parametrize("has_valid_weights", [False, True])
def test_the_validation_metric_uses_the_weights_of_eval_set(has_train_weights, has_valid_weights):
    rng = np.random.default_rng(0)
    X, X_valid = rng.random((2, 100, 2))
    y, y_valid, weights = rng.random((3, 100))
    valid_weights = weights**4 if has_valid_weights else None
    regressor = mpigbdt.Regressor(rounds=3)
    regressor.fit(X, y, weights if has_train_weights else None, eval_set=(X_valid, y_valid, valid_weights))
    expected = root_mean_squared_error(y_valid, regressor.predict(X_valid), sample_weight=valid_weights)
    assert regressor.model_.history["valid"]["rmse"][-1] == pytest.approx(expected)
