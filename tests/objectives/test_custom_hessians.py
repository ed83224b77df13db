"""The `auto` leaf limits follow the scale of an objective function's hessians."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import mpigbdt


def make_frame(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.random(600)
    return pd.DataFrame({"x": x, "y": 1000 + 4000 * x + 70 * rng.normal(size=len(x))})


def train_model(frame, objective, rounds=1, **data):
    model = {"objective": objective, "rounds": rounds}
    return mpigbdt.train({"data": {"train": frame, "target": "y", **data}, "model": model, "output": False})


def compute_rmse(model, frame):
    return np.sqrt(np.mean((model.predict(frame) - frame.y) ** 2))


def test_squared_percentage_error_equals_the_same_loss_as_weights():
    frame = make_frame()
    function = train_model(frame, lambda y, score: (2 * (score - y) / y**2, 2 / y**2), 100)
    weighted = train_model(frame.assign(w=frame.y**-2), "squared_error", 100, weight="w")
    assert compute_rmse(function, make_frame(1)) == pytest.approx(compute_rmse(weighted, make_frame(1)), 0.1)


def differentiate_pseudo_huber(target, score):
    scale = 1 + (score - target) ** 2
    return (score - target) / scale**0.5, scale**-1.5


@pytest.mark.parametrize(
    ("function", "make_target", "expected_l2"),
    [
        (lambda y, score: (1e6 * (score - y), 1e6 + 0 * y), np.asarray, 1e6),
        (differentiate_pseudo_huber, np.asarray, 1),
        (lambda y, score: (1 - y * np.exp(-score), y * np.exp(-score)), np.asarray, 1),
        (lambda y, score: (np.exp(score) - y, np.exp(score)), lambda y: 900.0 * (y > 4000), 900),
        (lambda y, score: (expit(score) - y, expit(score) * expit(-score)), lambda y: 1.0 * (y > 4000), 1),
    ],
    ids=["scaled squared error", "pseudo-Huber", "gamma", "Poisson", "logistic"],
)
def test_l2_is_the_hessian_at_the_minimum(function, make_target, expected_l2):
    frame = make_frame().assign(y=lambda frame: make_target(frame.y))
    assert train_model(frame, function).settings.l2 == pytest.approx(expected_l2)


@pytest.mark.parametrize("hessian", [0.0, -1.0])
def test_hessians_that_are_never_positive_are_rejected(hessian):
    with pytest.raises(mpigbdt.InputError, match=r"no hessian above 0.*np\.ones_like"):
        train_model(make_frame(), lambda y, score: (np.sign(score - y), np.full(len(y), hessian)))


def test_negligible_hessians_are_rejected():
    with pytest.raises(mpigbdt.InputError, match="hessians are too small"):
        train_model(make_frame(), lambda y, score: (np.sign(score - y), np.full(len(y), 1e-16)))


def test_rows_with_a_zero_hessian_do_not_overshoot():
    frame = make_frame().assign(y=lambda frame: frame.y / 1000 - 1)
    model = train_model(frame, lambda y, score: (np.clip(score - y, -1, 1), abs(score - y) <= 1), 100)
    assert compute_rmse(model, frame) < 0.08
