"""The settings that limit trees and end training."""

import heapq
import itertools

import numpy as np
import pytest

from mpigbdt.errors import InputError
from tests.support.array_training import fit_model, predict_raw
from tests.support.exhaustive_search import traverse_tree

both_methods = pytest.mark.parametrize("method", ["exact", "hist"])


def make_noisy_data(row_count=1500, feature_count=5, seed=0):
    """Return normal features and a nonlinear target with noise."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, feature_count))
    return x, np.sin(2 * x).sum(axis=1) + x[:, 0] * x[:, 1] + rng.normal(size=row_count)


def collect_path_features(tree):
    """Return the distinct sets of features on the paths from the root to the nodes of `tree`."""
    features_by_node = {0: frozenset()}
    for node in np.flatnonzero(tree.left >= 0):
        features_by_node[tree.left[node]] = features_by_node[tree.left[node] + 1] = features_by_node[node] | {
            tree.feature[node]
        }
    return set(features_by_node.values())


@both_methods
@pytest.mark.parametrize("growth", ["leafwise", "depthwise"])
@pytest.mark.parametrize("leaf_count", [1, 2, 7, 40, 200])
def test_max_leaves_keeps_the_splits_of_sequential_growth(method, growth, leaf_count):
    x, y = make_noisy_data()
    options = {"method": method, "rounds": 1, "max_depth": 0}
    unlimited_tree = fit_model(x, y, **options).trees[0]
    gains = []
    queue = [(0, 0.0, 0, 0, 0)]
    insertion_order = itertools.count(1)
    while len(gains) < leaf_count - 1:
        *_, node, depth = heapq.heappop(queue)
        gains.append(unlimited_tree.gain[node])
        for child in (unlimited_tree.left[node], unlimited_tree.left[node] + 1):
            if unlimited_tree.left[child] >= 0:
                priority = depth + 1 if growth == "depthwise" else 0
                heapq.heappush(
                    queue, (priority, -unlimited_tree.gain[child], next(insertion_order), child, depth + 1)
                )
    tree = fit_model(x, y, growth=growth, max_leaves=leaf_count, **options).trees[0]
    assert sorted(tree.gain[tree.left >= 0]) == sorted(gains)
    assert all(tree.count[node] == len(rows) for node, _, rows in traverse_tree(tree, x))


@both_methods
@pytest.mark.parametrize("leaf_count", [15, 31, 100])
def test_discarded_splits_do_not_affect_the_scores(method, leaf_count):
    x, y = make_noisy_data(2000)
    options = {
        "growth": "leafwise",
        "max_leaves": leaf_count,
        "max_depth": 0,
        "rounds": 30,
        "row_sample": 0.8,
    }
    model = fit_model(x[:1500], y[:1500], valid=(x[1500:], y[1500:]), method=method, **options)
    errors = (predict_raw(model, x) - y) ** 2
    assert model.history["train"]["mse"][-1] == pytest.approx(errors[:1500].mean(), rel=1e-12)
    assert model.history["valid"]["mse"][-1] == pytest.approx(errors[1500:].mean(), rel=1e-12)


def test_unlimited_depth_can_fit_every_row():
    x = np.arange(300.0)[:, None]
    y = np.where(np.arange(300) % 2, 1.0, -1.0)  # Each split separates one row.
    model = fit_model(x, y, rounds=1, max_depth=0, l2=0, learning_rate=1)
    assert predict_raw(model, x) == pytest.approx(y)


@both_methods
def test_min_samples_leaf_counts_rows_whatever_their_weights(method):
    x, y = make_noisy_data(400)
    x[:, 4] = np.arange(400) % 30
    weight = np.random.default_rng(0).lognormal(0, 3, 400)
    model = fit_model(x, y, weight=weight, min_samples_leaf=5, max_depth=0, method=method, levels={4: 30})
    assert min(len(rows) for tree in model.trees for _, _, rows in traverse_tree(tree, x)) == 5


@both_methods
@pytest.mark.parametrize("growth", [{}, {"growth": "leafwise", "max_leaves": 9}])
@pytest.mark.parametrize(
    "objective",
    [
        *("squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie"),
        *("logistic", "exponential", "softmax", "lambdarank"),
    ],
)
def test_monotone_predictions_never_decrease(objective, growth, method):
    rng = np.random.default_rng(1)
    x = np.column_stack([rng.uniform(0, 15, 600), rng.normal(size=600)])
    y = x[:, 0] * np.sin(x[:, 0]) + 3 * x[:, 1] + x[:, 0] / 2 + 25
    is_classification = objective in ("logistic", "exponential", "softmax", "lambdarank")
    group = np.arange(600) // 20 if objective == "lambdarank" else None
    options = {"objective": objective, "method": method, "rounds": 8, "group": group, **growth}
    model = fit_model(x, y > 30 if is_classification else y, monotone={"x0": 1}, **options)
    grid = np.array(list(itertools.product(np.linspace(-2, 2, 9), np.linspace(0, 15, 200))))[:, ::-1]
    increments = np.diff(predict_raw(model, grid).reshape(-1, 200))
    assert increments.min() >= 0
    assert increments.max() > 0


@both_methods
def test_only_listed_features_interact(method):
    model = fit_model(*make_noisy_data(), interactions=[[0, 1], [1, 2]], rounds=25, method=method)
    path_features = set().union(*map(collect_path_features, model.trees))
    assert path_features - {frozenset()} <= set(map(frozenset, [{0}, {1}, {2}, {3}, {4}, {0, 1}, {1, 2}]))
    assert {frozenset({0, 1}), frozenset({3})} <= path_features


def test_samples_have_the_requested_size_and_depend_on_the_seed():
    x, _ = make_noisy_data(4000, 4)
    options = {"row_sample": 0.3, "feature_sample": 0.5, "rounds": 60, "max_depth": 1, "learning_rate": 0.001}
    model = fit_model(x, x @ [9, 1, 0.5, 0.2], **options)
    root_row_counts = [tree.count[0] for tree in model.trees]
    root_features = [tree.feature[0] for tree in model.trees]
    assert np.mean(root_row_counts) == pytest.approx(1200, abs=15)
    assert len(set(root_row_counts)) > 20
    assert 20 <= root_features.count(0) <= 40  # The strongest feature is chosen whenever it is sampled.
    assert [tree.count[0] for tree in fit_model(x, x[:, 0], seed=1, **options).trees] != root_row_counts


def test_early_stopping_keeps_the_best_round():
    model = fit_model(
        *make_noisy_data(300),
        valid=make_noisy_data(300, seed=1),
        rounds=200,
        early_stopping_rounds=5,
        metrics=["r2"],
    )
    curve = model.history["valid"]["r2"]
    assert model.rounds == np.argmax(curve) + 1 == len(curve) - 5


def test_target_loss_ends_training_in_the_first_round_that_reaches_it():
    losses = fit_model(*make_noisy_data(), rounds=200, target_loss=1.5).history["train"]["mse"]
    assert losses[-1] <= 1.5 < losses[-2]


def test_automatic_rounds_are_found_on_a_holdout_and_then_all_rows_are_used():
    model = fit_model(*make_noisy_data(), rounds="auto")
    best_round = np.argmin(model.history["holdout"]["rmse"]) + 1
    assert (
        best_round <= model.rounds == model.chosen["rounds"] == model.settings.rounds <= 1.5 * best_round + 1
    )
    assert model.trees[0].count[0] == 1500


def test_a_diverging_run_is_an_error():
    with pytest.raises(InputError, match="learning_rate"):
        fit_model(*make_noisy_data(100), learning_rate=10, rounds=1000)


def test_an_uninformative_column_of_many_levels_does_not_overfit():
    x, y = make_noisy_data(24_000, 2)
    with_ids = np.column_stack([x, np.random.default_rng(3).integers(0, 4000, len(y))])

    def compute_valid_loss(table, **options):
        model = fit_model(
            table[:16_000], y[:16_000], valid=(table[16_000:], y[16_000:]), rounds=25, **options
        )
        return model.history["valid"]["mse"][-1]

    assert compute_valid_loss(with_ids, levels={2: 4000}) < 1.01 * compute_valid_loss(x)


@pytest.mark.parametrize("weight", [1 / 4000, 100.5])
def test_the_scale_of_fractional_weights_does_not_change_categorical_splits(weight):
    rng = np.random.default_rng(4)
    x = np.column_stack([rng.integers(0, 40, 4000), rng.integers(0, 1000, 4000)]) * 1.0
    y = x[:, 0] % 2 + rng.normal(size=4000)
    options = {"levels": {0: 40, 1: 1000}, "l2": 0, "min_child_weight": 0, "max_depth": 2}
    weighted = fit_model(x, y, weight=np.full(4000, weight), **options)
    assert predict_raw(weighted, x) == pytest.approx(predict_raw(fit_model(x, y, **options), x))
