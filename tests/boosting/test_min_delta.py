"""Tests `model.early_stopping_min_delta`, the relative improvement that counts for early stopping."""

import math

import pytest

import mpigbdt
from mpigbdt.boosting.stopping import BestRound
from mpigbdt.metrics.registry import make_metrics
from mpigbdt.model.file import to_document
from mpigbdt.selection.defaults import choose_refit_rounds
from tests.boosting.test_stopping_rules import make_config, make_frame

MIN_DELTA = 0.05
SETTINGS = {"learning_rate": 0.2, "max_depth": 2, "derive": "none", "method": "exact"}


def find_expected_round(curve, min_delta=MIN_DELTA):
    """Return the number of the last round of the positive `curve` whose decrease counts."""
    best_index = 0
    for index, value in enumerate(curve):
        if value / curve[best_index] < 1 - min_delta:
            best_index = index
    return best_index + 1


@pytest.mark.parametrize(
    ("metric_name", "values", "losses", "expected_round"),
    [
        ("mae", [100, 94, 89, 85], [1] * 4, 3),
        ("mae", [-100, -106, -111, -115], [1] * 4, 3),
        ("r2", [0.5, 0.53, 0.56, 0.6], [1] * 4, 3),
        ("r2", [-100, -94, -89, -85], [1] * 4, 3),
        ("r2", [1, 1, 1, 1], [100, 94, 89, 85], 3),
        ("r2", [math.nan] * 4, [100, 94, 89, 85], 3),
        ("mae", [math.inf, 100, 95], [1] * 3, 2),
    ],
    ids=["minimized", "negative", "maximized", "negative maximized", "tie", "undefined", "infinite"],
)
def test_improvements_accumulate_until_they_exceed_min_delta(metric_name, values, losses, expected_round):
    objective = mpigbdt.train(make_config(make_frame(), rounds=1)).objective
    best_round = BestRound(make_metrics([metric_name], objective)[0], "loss", min_delta=0.1)
    best_round.update({metric_name: values, "loss": losses})
    assert best_round.round == expected_round


def test_early_stopping_keeps_the_last_round_that_counts_also_after_a_stop(tmp_path):
    settings = SETTINGS | {"rounds": 200, "early_stopping_rounds": 5}
    config = make_config(make_frame(), {"valid": make_frame(1)}, **settings)
    default_model = mpigbdt.train(config)
    assert default_model.settings.early_stopping_min_delta == 0
    config["model"]["early_stopping_min_delta"] = MIN_DELTA
    model = mpigbdt.train(config)
    curve = model.history["valid"]["rmse"]
    assert model.rounds == find_expected_round(curve) == len(curve) - 5
    assert model.rounds < default_model.rounds

    config["output"] = tmp_path / "model.json"
    for _ in range(3):
        with pytest.raises(mpigbdt.Stopped):
            mpigbdt.train(config | {"run": {"time_limit": 0}})
    assert to_document(mpigbdt.train(config)) == to_document(model)


def test_min_delta_applies_to_the_mean_curve_of_folds():
    model = mpigbdt.train(make_config(make_frame(), early_stopping_min_delta=0.2, **SETTINGS))
    curve = model.history["holdout"]["rmse"]
    assert model.rounds == choose_refit_rounds(find_expected_round(curve, 0.2))
    assert find_expected_round(curve, 0.2) < find_expected_round(curve, 0)


@pytest.mark.parametrize("data", [{}, {"valid": make_frame(1)}], ids=["folds", "valid"])
def test_a_small_improvement_adds_no_round_to_an_initial_model(data):
    initial_model = mpigbdt.train(make_config(make_frame(), rounds=20, **SETTINGS))
    config = make_config(make_frame(), data, init_model=initial_model, **SETTINGS)
    assert mpigbdt.train(config).rounds > 20
    config["model"]["early_stopping_min_delta"] = 0.9
    assert mpigbdt.train(config).rounds == 20


def test_min_delta_shortens_the_fits_of_tune():
    config = make_config(make_frame(), {"valid": make_frame(1)}, early_stopping_min_delta=0.3, **SETTINGS)
    expected_rounds = mpigbdt.train(config).rounds
    assert mpigbdt.tune(config, 1).rounds == expected_rounds
    config["model"]["early_stopping_min_delta"] = 0
    assert mpigbdt.tune(config, 1).rounds > expected_rounds


@pytest.mark.parametrize("min_delta", [-0.1, 1])
def test_min_delta_out_of_range_is_rejected(min_delta):
    with pytest.raises(mpigbdt.InputError, match=r"model\.early_stopping_min_delta should be"):
        mpigbdt.train(make_config(make_frame(), early_stopping_min_delta=min_delta))


@pytest.mark.parametrize("requested_rounds", [None, 20])
def test_only_automatic_stopping_rounds_grow_with_a_long_curve(requested_rounds):
    settings = {"learning_rate": 0.15, "max_depth": 1, "preset": "fast", "early_stopping_min_delta": 0.02}
    train, valid = (make_frame(seed, 2000).eval("y = sin(20 * x0) + sin(20 * x1)") for seed in (0, 1))
    config = make_config(train, {"valid": valid}, early_stopping_rounds=requested_rounds, **settings)
    model = mpigbdt.train(config)
    assert model.rounds > 20 * 21
    assert len(model.history["valid"]["rmse"]) - model.rounds == (requested_rounds or model.rounds // 20)
