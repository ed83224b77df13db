"""Tests small tables on which defaults that depend on scale or on random variation would fit poorly."""

import lightgbm
import numpy as np
import pytest

from mpigbdt.errors import InputError
from mpigbdt.objectives.registry import OBJECTIVES
from tests.support.array_training import fit_model, predict_raw

AUTO_SETTINGS = dict.fromkeys(
    ["rounds", "learning_rate", "max_depth", "row_sample", "feature_sample"], "auto"
)


def fit_with_defaults(x, y, **options):
    """Train on `x` [rows] or [rows, features], with `auto` for the settings that `options` omits."""
    return fit_model(np.reshape(x, (len(y), -1)).astype(float), y, **AUTO_SETTINGS | options)


def predict_rows(model, x):
    """Return the model's predictions for `x` [rows] or [rows, features]."""
    return model.predict(np.reshape(x, (len(x), -1)).astype(float))


def compute_rmse(model, x, expected):
    """Return the root mean squared difference between the raw scores for `x` and `expected`."""
    return np.sqrt(np.mean((predict_raw(model, np.reshape(x, (len(x), -1))) - expected) ** 2))


def test_weights_that_sum_to_one():
    x = np.arange(100) % 2
    model = fit_with_defaults(x, x, objective="logistic", weight=np.full(100, 0.01), rounds=100)
    assert predict_rows(model, [0, 1])[:, 1] == pytest.approx([0, 1], abs=0.02)


def test_one_row_of_enormous_weight():
    x = np.append(np.arange(1000) % 2 * 2 - 1, 1)
    model = fit_with_defaults(x, x > 0, objective="logistic", weight=np.append(np.ones(1000), 1e6))
    assert predict_rows(model, [-1, 1])[:, 1] == pytest.approx([0, 1], abs=0.01)


@pytest.mark.slow
def test_three_separable_positives():
    y = np.arange(900) % 300 == 7
    x = np.column_stack([y, np.random.default_rng(0).random(900)])
    model = fit_with_defaults(x, y, objective="logistic", learning_rate=0.3, method="exact")
    probability = predict_rows(model, x)[:, 1]
    assert probability == pytest.approx(y * 1.0, abs=0.05)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_small_rates_at_any_scale(scale):
    x = np.arange(200) % 2
    model = fit_with_defaults(x, scale * (0.001 + 0.008 * x), objective="poisson", rounds=100)
    assert predict_rows(model, [0, 1]) / scale == pytest.approx([0.001, 0.009], rel=0.01)


def test_large_integer_weights_do_not_count_as_repeated_rows():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.random((900, 2)), rng.integers(0, 400, 900)])
    expected = x[:, :2] @ [2, 1]
    weight = rng.integers(800, 3000, 900)
    y = expected + rng.normal(size=900)
    options = {"levels": {2: 400}, "learning_rate": 0.1}
    errors = [
        compute_rmse(fit_with_defaults(x, y, weight=weight + fraction, **options), x, expected)
        for fraction in (0.0, 0.5)
    ]
    assert max(errors) < 0.21


@pytest.mark.parametrize("seed", range(3))
def test_a_constant_column_does_not_end_training(seed):
    rng = np.random.default_rng(seed)
    x = np.column_stack([10 * rng.random(900), np.ones(900)])
    expected = x[:, 0] * np.sin(3 * x[:, 0])
    model = fit_with_defaults(x, expected + 0.1 * rng.normal(size=900), seed=seed, rounds=200)
    assert compute_rmse(model, x, expected) < 0.15


def test_only_an_unsampled_search_ends_training():
    x = np.random.default_rng(0).random((300, 30))
    model = fit_with_defaults(x, x[:, 0], rounds=150, feature_sample=0.01, min_gain=2)
    assert model.rounds == 150


@pytest.mark.parametrize("objective", ["huber", pytest.param("absolute_error", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("row", "outlier_offset"), [(0, 999_999_999), (451, 999_999_999), (2, 1000), (899, 1000)]
)
def test_one_outlier(objective, row, outlier_offset):
    rng = np.random.default_rng(0)
    x = rng.random(900)
    y = 5 * x + 0.1 * rng.normal(size=900)
    y[row] += outlier_offset
    errors = abs(predict_rows(fit_with_defaults(x, y, objective=objective, learning_rate=0.2), x) - 5 * x)
    assert np.median(errors) < 0.04
    assert errors.max() < 0.5


def test_ties_in_the_metric_go_to_the_lower_loss():
    x = np.arange(1000) % 5
    model = fit_with_defaults(
        x, x == 4, objective="logistic", metrics=["auc"], learning_rate=0.5, target_loss=1e-3
    )
    assert predict_rows(model, range(5))[:, 1] == pytest.approx([0, 0, 0, 0, 1], abs=0.01)


@pytest.mark.slow
def test_eighty_rows_are_fitted_as_accurately_as_by_lightgbm():
    errors = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = rng.random((80, 4))
        test_x = rng.random((1000, 4))
        y = 3 * x[:, 0] + rng.normal(size=80)
        model = fit_with_defaults(x, y)
        reference = lightgbm.train({"verbose": -1, "n_jobs": 1}, lightgbm.Dataset(x, y))
        assert model.rounds > 10
        errors.append(
            [
                np.sqrt(np.mean((trained.predict(test_x) - 3 * test_x[:, 0]) ** 2))
                for trained in (model, reference)
            ]
        )
    assert np.less_equal(*np.mean(errors, axis=0))


@pytest.mark.parametrize("rounds", [10, 100])
def test_the_learning_rate_adapts_to_the_rounds(rounds):
    x = np.arange(200) % 2
    assert predict_rows(fit_with_defaults(x, x, rounds=rounds), [0, 1]) == pytest.approx([0, 1], abs=1e-3)


@pytest.mark.parametrize(
    ("level_count", "rows_per_level"), [(28, 2), (35, 2), (35, 1), (120, 2), (120, 3), (1000, 2)]
)
def test_many_levels_of_few_rows(level_count, rows_per_level):
    x = np.arange(level_count).repeat(rows_per_level)
    model = fit_with_defaults(x, 10.0 * x, levels={0: level_count})
    assert rows_per_level == 1 or compute_rmse(model, x, 10 * x) < 0.2 * np.std(10 * x)


@pytest.mark.parametrize(
    ("x", "y", "options", "reason"),
    [
        ([1, 2, 3], [4, 4, 4], {}, "the target has one value"),
        ([1, 1, 1], [4, 5, 6], {}, "every feature has one value"),
        ([1, 2, 3], [4, 5, 6], {"min_samples_leaf": 2}, "model.min_samples_leaf"),
    ],
)
def test_a_model_without_a_split_logs_the_reason(x, y, options, reason, capsys):
    fit_with_defaults(x, y, **options)
    [warning] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert reason in warning


def test_a_loss_that_ends_far_above_its_start_is_an_error():
    with pytest.raises(InputError, match=r"diverged.*learning_rate"):
        fit_with_defaults(np.arange(100), np.arange(100), learning_rate=3, rounds=10)


def make_objective_sample(objective, seed):
    """Return features, a target that `objective` accepts, and training options with weights."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.normal(size=(240, 3)), rng.integers(0, 12, 240)])
    signal = x[:, 0] + x[:, 3] % 2 + rng.normal(size=240) / 2
    task = OBJECTIVES[objective].task
    y = (
        np.exp(signal)
        if task in ("regression", "survival")
        else np.clip(signal, 0, 1 if task == "binary" else 2) // 1
    )
    options = {"objective": objective, "levels": {3: 12}, "rounds": 8, "seed": seed}
    options["group"] = np.arange(240) // 8 if task == "ranking" else None
    options["event"] = 1.0 * (np.arange(240) % 4 > 0) if task == "survival" else None
    return x, y, options | {"weight": rng.integers(1, 9, 240) * 1.0}


every_objective = pytest.mark.parametrize(("seed", "objective"), list(enumerate(OBJECTIVES)))


@every_objective
@pytest.mark.parametrize("factor", [2.0**-40, 0.5, 2.0**30])
def test_the_scale_of_the_weights_changes_nothing(objective, seed, factor):
    x, y, options = make_objective_sample(objective, seed)
    scaled = fit_with_defaults(x, y, **options | {"weight": options["weight"] * factor})
    assert predict_raw(scaled, x) == pytest.approx(
        predict_raw(fit_with_defaults(x, y, **options), x), rel=1e-12, abs=1e-12
    )


@every_objective
@pytest.mark.parametrize("method", ["exact", "hist"])
def test_a_constant_column_changes_nothing(objective, seed, method):
    x, y, options = make_objective_sample(objective, seed)
    extended_x = np.insert(x, seed % 3, 7.0, axis=1)
    model = fit_with_defaults(extended_x, y, method=method, **options | {"levels": {4: 12}})
    assert np.array_equal(
        predict_raw(model, extended_x), predict_raw(fit_with_defaults(x, y, method=method, **options), x)
    )


@pytest.mark.parametrize(
    "objective",
    [
        name
        for name, objective in OBJECTIVES.items()
        if objective.task == "regression" and not objective.has_stddev
    ],
)
@pytest.mark.parametrize("factor", [1e-12, 3.0, 1e15])
@pytest.mark.usefixtures("unrounded_trees")
def test_predictions_scale_with_the_target(objective, factor):
    x, y, options = make_objective_sample(objective, 0)
    models = fit_with_defaults(x, y * factor, **options), fit_with_defaults(x, y, **options)
    scaled, unscaled = (model.objective.apply_inverse_link(predict_raw(model, x)[None]) for model in models)
    assert scaled / factor == pytest.approx(unscaled, rel=1e-6)
