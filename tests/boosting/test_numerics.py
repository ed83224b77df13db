"""Tests textbook examples, numerical edge cases, and agreement with other libraries."""

import json

import numpy as np
import pytest
import xgboost
from sklearn.ensemble import GradientBoostingRegressor

from mpigbdt.model.file import to_document
from mpigbdt.model.loading import from_document
from tests.support.array_training import fit_model, predict_raw
from tests.support.exhaustive_search import traverse_tree

STUMP = {"rounds": 1, "max_depth": 1, "learning_rate": 1, "l2": 0}
both_methods = pytest.mark.parametrize("method", ["exact", "hist"])

# This is example 8.2 of Li Hang, Statistical Learning Methods.
LI_HANG = np.arange(1.0, 11)[:, None], np.array([5.56, 5.70, 5.91, 6.40, 6.80, 7.05, 8.90, 8.70, 9.00, 9.05])


def round_trip_model(model):
    """Return `model` after conversion to strict JSON and back."""
    return from_document(json.loads(json.dumps(to_document(model), allow_nan=False)), "model")


def to_column(values):
    """Convert `values` to a float matrix [rows, 1]."""
    return np.array(values, float)[:, None]


def test_li_hangs_first_tree():
    model = fit_model(*LI_HANG, **STUMP)
    assert model.base_score == pytest.approx([7.307])
    assert model.trees[0].threshold[0] == 6.5
    assert model.trees[0].value[1:] == pytest.approx([-1.0703, 1.6055], abs=5e-5)


@pytest.mark.usefixtures("unrounded_trees")
def test_li_hangs_six_trees():
    model = fit_model(*LI_HANG, **STUMP | {"rounds": 6, "base_score": 0})
    assert [tree.threshold[0] for tree in model.trees] == [6.5, 3.5, 6.5, 4.5, 6.5, 2.5]
    errors = [1.930008, 0.800675, 0.478008, 0.305559, 0.228915, 0.172178]
    assert 10 * np.array(model.history["train"]["mse"]) == pytest.approx(errors, abs=1e-6)


@both_methods
@pytest.mark.parametrize(
    "pair",
    [
        (20180130, 20180131),
        (0, 1e-7),
        (1.0, np.nextafter(1.0, 2)),
        (np.nextafter(1.0, 0), 1.0),
        (0, 5e-324),
        (1e308, 1.7e308),
        (-np.inf, 3),
        (3, np.inf),
        (-np.inf, np.inf),
    ],
)
def test_adjacent_values_are_separated(pair, method):
    model = round_trip_model(fit_model(to_column(pair), [0, 1], method=method, **STUMP))
    assert np.isfinite(model.trees[0].threshold).all()
    assert predict_raw(model, to_column(pair)).tolist() == [0, 1]


@both_methods
def test_infinities_in_single_precision(method):
    x = np.array([[-np.inf], [1], [np.inf]], np.float32)
    model = round_trip_model(fit_model(x, [0, 1, 2], method=method, **STUMP | {"max_depth": 2}))
    assert predict_raw(model, x) == pytest.approx([0, 1, 2])


def test_extreme_values_among_many():
    x = np.concatenate([np.full(300, -np.inf), np.arange(-500, 500) * 1e305, np.full(300, np.inf)])
    y = np.isinf(x) * np.sign(x)
    assert predict_raw(
        round_trip_model(fit_model(x[:, None], y, **STUMP | {"max_depth": 2})), x[:, None]
    ) == pytest.approx(y)


@both_methods
def test_positive_and_negative_zero_are_one_value(method):
    assert len(fit_model(to_column([-0.0, 0.0]), [0, 1], method=method, **STUMP).trees[0].left) == 1


@both_methods
def test_split_between_present_and_missing_values(method):
    model = round_trip_model(
        fit_model(to_column([1, 2, np.nan, np.nan]), [0, 0, 1, 1], method=method, **STUMP)
    )
    assert predict_raw(model, to_column([100, np.inf, -100, np.nan])).tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("levels", [None, {0: 4}])
@pytest.mark.parametrize("y", [[0, 0, 0, 1], [1, 0, 0, 0]])
def test_a_value_missing_only_at_prediction_goes_to_the_heavier_child(y, levels):
    assert predict_raw(
        fit_model(to_column([0, 1, 2, 3]), y, levels=levels, **STUMP), to_column([np.nan])
    ) == pytest.approx([0])


def test_one_huge_weight_or_label_does_not_hide_the_other_rows():
    x = to_column([-1, 1] * 500)
    weight = np.append(1e6, np.ones(999))
    assert predict_raw(fit_model(x, x[:, 0], weight=weight, **STUMP), x) == pytest.approx(x[:, 0])
    y = np.append(x[:, 0], 1e9)
    x = np.vstack([x, [[5]]])
    assert predict_raw(fit_model(x, y, **STUMP | {"max_depth": 2, "base_score": 0}), x) == pytest.approx(y)


@pytest.mark.parametrize("objective", ["squared_error", "logistic", "absolute_error", "poisson"])
def test_integer_weights_equal_repeated_rows_with_explicit_penalties(objective):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(500, 3))
    y = (x[:, 0] + x[:, 2] ** 2 + rng.normal(size=500) > 0.5) * 1.0
    repeat_counts = rng.integers(1, 5, 500)
    options = {"objective": objective, "max_depth": 2, "l2": 1, "min_child_weight": 1, "min_samples_leaf": 1}
    weighted = fit_model(x, y, weight=repeat_counts * 1.0, **options)
    repeated = fit_model(x.repeat(repeat_counts, axis=0), y.repeat(repeat_counts), **options)
    assert predict_raw(weighted, x) == pytest.approx(predict_raw(repeated, x), abs=1e-9)


@both_methods
@pytest.mark.parametrize(
    ("x", "y"),
    [([[1], [2], [3]], [4, 4, 4]), ([[7], [7]], [0, 1]), ([[np.nan], [np.nan]], [0, 1]), ([[1]], [3])],
    ids=["constant target", "constant column", "missing column", "one row"],
)
def test_data_without_a_useful_split_gives_the_mean(x, y, method):
    model = round_trip_model(fit_model(np.array(x, float), y, method=method, rounds=50))
    assert model.rounds < 5
    assert predict_raw(model, x) == pytest.approx(np.mean(y))


def test_single_leaf_trees_continue_while_they_lower_the_loss():
    assert predict_raw(
        fit_model(to_column([7, 7]), [4, 6], base_score=0, rounds=100), [[7]]
    ) == pytest.approx([5], abs=1e-5)


@pytest.mark.usefixtures("unrounded_trees")
def test_training_predictions_equal_scikit_learns():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(3000, 6)).astype(np.float32)
    y = x[:, 0] * x[:, 1] + np.sin(3 * x[:, 2]) + rng.normal(size=3000)
    reference = GradientBoostingRegressor(
        n_estimators=15, max_depth=5, learning_rate=0.2, random_state=0
    ).fit(x, y)
    assert predict_raw(fit_model(x, y, rounds=15, max_depth=5, learning_rate=0.2, l2=0), x) == pytest.approx(
        reference.predict(x), abs=1e-6
    )


def test_penalties_match_those_of_xgboost():
    rng = np.random.default_rng(3)
    x = rng.integers(0, 50, (2000, 4)).astype(float)
    y = x[:, 0] / 10 + np.sin(x[:, 1]) + rng.normal(size=2000)
    xgboost_parameters = {
        "lambda": 5,
        "alpha": 3,
        "gamma": 8,
        "min_child_weight": 20,
        "eta": 0.5,
        "max_depth": 4,
    }
    reference = xgboost.train({**xgboost_parameters, "base_score": 0, "nthread": 1}, xgboost.DMatrix(x, y), 3)
    model = fit_model(x, y, l2=5, l1=3, min_gain=8, min_child_weight=20, base_score=0)
    assert predict_raw(model, x) == pytest.approx(reference.inplace_predict(x), abs=1e-4)


def test_hist_is_exact_on_the_training_rows_where_values_are_few():
    rng = np.random.default_rng(4)
    x = rng.integers(0, 200, (3000, 3)).astype(float)
    x[::7, 1] = np.nan
    y = np.sin(x[:, 0] / 9) + np.isnan(x[:, 1]) + rng.normal(size=3000)
    assert (predict_raw(fit_model(x, y, method="hist"), x) == predict_raw(fit_model(x, y), x)).all()


@pytest.mark.parametrize("max_bins", [2, 16, 255, 1000])
def test_hist_uses_no_more_thresholds_than_its_bins_allow(max_bins):
    x = np.random.default_rng(5).normal(size=(5000, 1))
    tree = fit_model(x, x[:, 0], method="hist", max_bins=max_bins, rounds=1, max_depth=0, l2=0).trees[0]
    assert (tree.left >= 0).sum() == max_bins - 1


@both_methods
def test_the_saved_model_routes_rows_as_training_did(method):
    rng = np.random.default_rng(6)
    x = np.column_stack([rng.normal(size=(4000, 2)), rng.integers(0, 20, 4000)])
    x[rng.random(x.shape) < 0.1] = np.nan
    y = np.nan_to_num(x[:, 0] + x[:, 2] % 3) + rng.normal(size=4000)
    options = {"levels": {2: 20}, "method": method, "max_depth": 9, "valid": (x[3000:], y[3000:])}
    model = round_trip_model(fit_model(x[:3000], y[:3000], row_sample=0.6, **options))
    errors = (predict_raw(model, x) - y) ** 2
    assert model.history["train"]["mse"][-1] == pytest.approx(errors[:3000].mean(), rel=1e-12)
    assert model.history["valid"]["mse"][-1] == pytest.approx(errors[3000:].mean(), rel=1e-12)
    tree = round_trip_model(fit_model(x[:3000], y[:3000], **options)).trees[-1]
    assert all(tree.count[node] == len(rows) for node, _, rows in traverse_tree(tree, x[:3000]))
