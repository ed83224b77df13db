"""Rows are drawn by their gradients, and their inverse probabilities make every sum unbiased."""

import numpy as np
import pytest

import mpigbdt
from mpigbdt.compiled.hashing import draw_uniforms
from mpigbdt.config import ModelSettings
from mpigbdt.selection.defaults import choose_by_size
from mpigbdt.tree import gradient_sampling
from tests.support.array_training import fit_model, predict_raw

ROW_COUNT = 20_000
STUMP_SETTINGS = {"rounds": 1, "learning_rate": 1, "max_depth": 1, "l2": 0, "base_score": 0}
SAMPLING_SETTINGS = {"sampling_method": "gradient", "row_sample": 0.2}


def make_two_groups():
    """Return one binary feature, and a skewed target that is greater by 3 where the feature is 1."""
    rng = np.random.default_rng(0)
    is_second = rng.random(ROW_COUNT) < 0.3
    return is_second[:, None] * 1.0, rng.exponential(size=ROW_COUNT) + 3 * is_second


@pytest.fixture
def drawn_indices(monkeypatch):
    """Return a list that receives the indexes of the drawn rows of each tree."""
    indices_by_tree = []
    draw_rows = gradient_sampling.GradientSampler.draw_rows

    def record_draw(*arguments):
        samples = draw_rows(*arguments)
        indices_by_tree.append(np.concatenate([sample.local_indices for sample in samples]))
        return samples

    monkeypatch.setattr(gradient_sampling.GradientSampler, "draw_rows", record_draw)
    return indices_by_tree


def test_tree_loop_accepts_one_proxy_id_and_rejects_the_other():
    proxy_ids = np.array([gradient_sampling._IN_BAG_PROXY_ID, gradient_sampling._OUT_OF_BAG_PROXY_ID])
    in_bag_draw, out_of_bag_draw = draw_uniforms(gradient_sampling._PROXY_KEY, proxy_ids)
    assert in_bag_draw < gradient_sampling._PROXY_FRACTION <= out_of_bag_draw


@pytest.mark.parametrize("row_fraction", [0.001, 0.1, 0.5, 0.99])
def test_probabilities_add_up_to_the_fraction(row_fraction):
    rng = np.random.default_rng(1)
    gradients = rng.standard_cauchy(500)
    hessians, weights = rng.random((2, 500))
    rule = gradient_sampling._choose_probability_rule(gradients, hessians, weights, row_fraction)
    magnitudes = weights * np.sqrt(gradients**2 + rule.hessian_factor * hessians)
    assert np.minimum(magnitudes * rule.inverse_threshold, 1).mean() == pytest.approx(row_fraction)


def test_large_gradients_are_always_drawn_and_each_round_draws_other_rows(drawn_indices):
    x, y = make_two_groups()
    y[::100] = 50
    fit_model(x, y, rounds=2, learning_rate=1e-9, **SAMPLING_SETTINGS)
    for indices in drawn_indices:
        assert len(indices) == pytest.approx(0.2 * ROW_COUNT, rel=0.08)
        assert np.isin(np.arange(0, ROW_COUNT, 100), indices).all()
    assert len(np.intersect1d(*drawn_indices)) < 0.1 * ROW_COUNT


@pytest.mark.parametrize("multi_output", [None, "shared", "separate"])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("objective", ["squared_error", "quantile"])
def test_leaf_values_estimate_those_of_all_rows(objective, is_weighted, multi_output):
    x, y = make_two_groups()
    weights = np.where(y % 1 < 0.3, 4.0, 1.0) if is_weighted else np.ones(ROW_COUNT)
    options = STUMP_SETTINGS | SAMPLING_SETTINGS | {"objective": objective, "base_score": 2}
    if multi_output:
        options["multi_output"] = multi_output
    target = np.column_stack([y, y]) if multi_output else y
    model = fit_model(x, target, weight=weights if is_weighted else None, **options)
    for value in (0, 1):
        group_target = y[x[:, 0] == value]
        group_weights = weights[x[:, 0] == value]
        expected = np.average(group_target, weights=group_weights)
        if objective == "quantile":
            expected = np.quantile(group_target, 0.9, weights=group_weights, method="inverted_cdf")
        np.testing.assert_allclose(predict_raw(model, [[value]]), expected, atol=0.12)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_exact_split_is_the_best_for_the_drawn_rows(drawn_indices, is_sparse):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(3000, 6)) * (rng.random((3000, 6)) < (0.05 if is_sparse else 1))
    y = np.sin(x[:, 2]) + rng.normal(size=len(x)) / 4
    tree = fit_model(x, y, **STUMP_SETTINGS, **SAMPLING_SETTINGS).trees[0]
    # A table this small is its own subset, so the threshold can be found here by iteration.
    probabilities = np.sqrt(y**2 + 0.1 * np.mean(y**2))
    for _ in range(50):
        probabilities *= 0.2 / np.minimum(probabilities, 1).mean()
    gains = []
    for column in x.T:
        rows = drawn_indices[0][np.argsort(column[drawn_indices[0]])]
        hessian_sums = np.cumsum(1 / np.minimum(probabilities[rows], 1))
        gradient_sums = np.cumsum(y[rows] / np.minimum(probabilities[rows], 1))
        left = np.flatnonzero(np.diff(column[rows]))
        right_scores = (gradient_sums[-1] - gradient_sums[left]) ** 2 / (
            hessian_sums[-1] - hessian_sums[left]
        )
        left_scores = gradient_sums[left] ** 2 / hessian_sums[left]
        gains.append((left_scores + right_scores).max() - gradient_sums[-1] ** 2 / hessian_sums[-1])
    assert tree.feature[0] == np.argmax(gains)
    assert tree.gain[0] == pytest.approx(max(gains), rel=1e-3)


def test_node_counts_include_the_rows_that_are_not_drawn():
    x, y = make_two_groups()
    tree = fit_model(x, y, valid=(x[:50], y[:50]), **STUMP_SETTINGS, **SAMPLING_SETTINGS).trees[0]
    assert tree.count.tolist() == [ROW_COUNT, ROW_COUNT - x.sum(), x.sum()]


@pytest.mark.parametrize("row_count", [2, 300])
def test_zero_gradients_and_empty_samples_leave_the_base_score(row_count):
    x = np.arange(row_count, dtype=float)[:, None]
    model = fit_model(x, np.full(row_count, 7.0), sampling_method="gradient", row_sample=0.05)
    assert (predict_raw(model, x) == 7).all()


def test_estimator_loses_less_accuracy_than_with_uniform_sampling():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(ROW_COUNT, 4))
    y = x[:, 0] + x[:, 1] * x[:, 2] > 2
    losses = {}
    for sampling_method in ("uniform", "gradient"):
        classifier = mpigbdt.Classifier(rounds=40, row_sample=0.05, sampling_method=sampling_method)
        losses[sampling_method] = classifier.fit(x, y).model_.history["train"]["logloss"][-1]
    assert losses["gradient"] < 0.7 * losses["uniform"]


@pytest.mark.parametrize(("row_count", "expected"), [(199, 1), (200, 0.7), (500_000, 0.5), (5_000_000, 0.3)])
def test_automatic_fraction_decreases_with_the_row_count(row_count, expected):
    choices = choose_by_size(ModelSettings(sampling_method="gradient"), "logistic", row_count)
    assert choices["row_sample"] == expected


@pytest.mark.parametrize("objective", ["normal", "huber", "poisson"])
def test_scores_are_close_to_those_without_sampling(objective):
    x, y = make_two_groups()
    expected = predict_raw(fit_model(x, y, objective=objective), [[0], [1]])
    model = fit_model(x, y, objective=objective, **SAMPLING_SETTINGS)
    np.testing.assert_allclose(predict_raw(model, [[0], [1]]), expected, atol=0.06)


def test_negative_weights_keep_their_sign():
    x, y = make_two_groups()
    weights = np.where(np.arange(ROW_COUNT) % 10, 1.0, -1.0)
    options = {"weight": weights, "objective": "absolute_error"}
    expected = predict_raw(fit_model(x, y + (weights < 0), **options), [[0], [1]])
    model = fit_model(x, y + (weights < 0), **options, sampling_method="gradient", row_sample=0.5)
    np.testing.assert_allclose(predict_raw(model, [[0], [1]]), expected, atol=0.06)
