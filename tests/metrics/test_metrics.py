"""The metrics equal scikit-learn's, and their definitions where it has none."""

import itertools
import math

import numpy as np
import pytest
from sklearn import metrics as sk

from mpigbdt.boosting.stopping import BestRound
from mpigbdt.dataset.table import Labels
from mpigbdt.errors import InputError
from mpigbdt.metrics.registry import make_metrics
from mpigbdt.objectives.registry import OBJECTIVES
from tests.support.objective_samples import SERIAL_COMM, SERIAL_POOL, make_named_objective, make_sample

parametrize_weighted = pytest.mark.parametrize("weighted", [False, True])


def compute_metric(name, objective, labels, scores):
    return make_metrics([name], objective)[0](labels, scores, SERIAL_COMM, SERIAL_POOL)


@parametrize_weighted
@pytest.mark.parametrize(
    ("objective_name", "name", "reference_function", "options"),
    [
        ("squared_error", "rmse", sk.root_mean_squared_error, {}),
        ("squared_error", "mse", sk.mean_squared_error, {}),
        ("squared_error", "mae", sk.mean_absolute_error, {}),
        ("squared_error", "mape", sk.mean_absolute_percentage_error, {}),
        ("poisson", "mape", sk.mean_absolute_percentage_error, {}),
        ("squared_error", "r2", sk.r2_score, {}),
        ("absolute_error", "mae", sk.mean_absolute_error, {}),
        ("quantile", "pinball", sk.mean_pinball_loss, {"alpha": 0.8}),
        ("huber", "pinball", sk.mean_pinball_loss, {"alpha": 0.8}),
        ("poisson", "rmse", sk.root_mean_squared_error, {}),
        ("poisson", "deviance", sk.mean_poisson_deviance, {}),
        ("gamma", "deviance", sk.mean_gamma_deviance, {}),
        ("tweedie", "deviance", sk.mean_tweedie_deviance, {"power": 1.2}),
    ],
)
def test_regression_metrics_equal_scikit_learns(objective_name, name, reference_function, options, weighted):
    objective = make_named_objective(objective_name, alpha=0.8, tweedie_power=1.2)
    labels, scores = make_sample(objective_name, rows=40_000, weighted=weighted)
    expected = reference_function(
        labels.target, objective.apply_inverse_link(scores), sample_weight=labels.weight, **options
    )
    assert compute_metric(name, objective, labels, scores) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("power", [1.001, 1.999])
def test_the_tweedie_deviance_near_the_ends_of_its_range(power):
    labels, scores = make_sample("tweedie", weighted=False)
    actual = compute_metric("deviance", make_named_objective("tweedie", tweedie_power=power), labels, scores)
    assert actual == pytest.approx(sk.mean_tweedie_deviance(labels.target, np.exp(scores[0]), power=power))


@parametrize_weighted
@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("objective_name", ["logistic", "exponential", "softmax"])
def test_class_metrics_equal_scikit_learns(objective_name, positive, weighted):
    objective = make_named_objective(objective_name, positive)
    labels, scores = make_sample(objective_name, rows=2000, weighted=weighted)
    scores = (scores + labels.target * np.arange(1, len(scores) + 1)[:, None] / 3).round(1)  # It has ties.
    target = labels.target
    weight = {"sample_weight": labels.weight}
    probabilities = objective.apply_inverse_link(scores)
    classes = np.arange(4) if objective_name == "softmax" else positive
    is_positive = np.equal.outer(target, classes)
    class_probabilities = probabilities[:, classes]
    predicted_classes = probabilities.argmax(axis=1)
    expected = {
        "logloss": sk.log_loss(target, probabilities, **weight),
        "accuracy": sk.accuracy_score(target, predicted_classes, **weight),
        "balanced_accuracy": sk.balanced_accuracy_score(target, predicted_classes, **weight),
        "f1": sk.f1_score(
            target, predicted_classes, labels=np.atleast_1d(classes), average="macro", **weight
        ),
        "auc": sk.roc_auc_score(is_positive, class_probabilities, **weight),
        "average_precision": sk.average_precision_score(is_positive, class_probabilities, **weight),
    }
    actual = {name: compute_metric(name, objective, labels, scores) for name in expected}
    assert actual == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("objective_name", ["poisson", "logistic"])
def test_balance_is_the_predicted_total_over_the_observed_and_is_best_at_one(objective_name):
    objective = make_named_objective(objective_name)
    labels, scores = make_sample(objective_name)
    predicted = np.exp(scores[0]) if objective_name == "poisson" else 1 / (1 + np.exp(-scores[0]))
    expected = (predicted @ labels.weight) / (labels.target @ labels.weight)
    assert compute_metric("balance", objective, labels, scores) == pytest.approx(expected)
    best_round = BestRound(make_metrics(["balance"], objective)[0], "loss")
    best_round.update({"balance": [0.5, 0.8, 1.1, 1.5], "loss": [4, 3, 2, 1]})
    assert best_round.round == 3


@parametrize_weighted
@pytest.mark.parametrize("cutoff", [1, 10, 1000])
def test_ndcg_equals_scikit_learns_on_exponential_gains(cutoff, weighted):
    rng = np.random.default_rng(0)
    grades = rng.integers(0, 9, (20, 70)) / 2
    scores = rng.normal(size=(20, 70)).round(1)
    weight = rng.random(20) if weighted else None
    labels = Labels(grades.ravel(), np.repeat(weight, 70) if weighted else None, group=np.arange(1400) // 70)
    actual = compute_metric(
        f"ndcg@{cutoff}", make_named_objective("lambdarank"), labels, scores.reshape(1, -1)
    )
    assert actual == pytest.approx(sk.ndcg_score(2**grades - 1, scores, k=cutoff, sample_weight=weight))


def test_map_without_a_cutoff_is_average_precision():
    labels, scores = make_sample("lambdarank", weighted=False)
    queries = [labels.group == query for query in np.unique(labels.group)]
    expected = np.mean([sk.average_precision_score(labels.target[q] > 0, scores[0, q]) for q in queries])
    assert compute_metric("map@1000", make_named_objective("lambdarank"), labels, scores) == pytest.approx(
        expected
    )


def test_map_takes_the_mean_over_the_orders_of_ties():
    grades = np.array([1.0, 0, 2, 0, 1, 1])
    scores = np.array([[3.0, 2, 2, 2, 2, 0]])
    values = []
    for tied in itertools.permutations(range(1, 5)):
        is_positive = grades[[0, *tied[:2]]] > 0
        values.append((is_positive * is_positive.cumsum() / [1, 2, 3]).sum() / 3)
    labels = Labels(grades, group=np.zeros(6, np.int64))
    assert compute_metric("map@3", make_named_objective("lambdarank"), labels, scores) == pytest.approx(
        np.mean(values)
    )


@pytest.mark.parametrize("name", ["ndcg@5", "map@5"])
def test_a_query_without_relevant_rows_scores_one(name):
    labels = Labels(np.zeros(3), group=np.zeros(3, np.int64))
    assert compute_metric(name, make_named_objective("lambdarank"), labels, np.zeros((1, 3))) == 1


@pytest.mark.parametrize(
    ("objective_name", "name", "target"),
    [("logistic", "auc", [1, 1]), ("softmax", "average_precision", [0, 0]), ("huber", "r2", [0.1] * 3)],
)
def test_an_undefined_metric_is_nan(objective_name, name, target):
    objective = make_named_objective(objective_name)
    scores = np.zeros((objective.output_count, len(target)))
    assert math.isnan(compute_metric(name, objective, Labels(np.array(target, float)), scores))


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_default_metric_is_monotone_in_the_loss(name):
    objective = make_named_objective(name)
    (metric,) = make_metrics([], objective)
    labels, scores = make_sample(name)
    losses, values = (
        [function(labels, trial_scores, SERIAL_COMM, SERIAL_POOL) for trial_scores in (scores, -3 * scores)]
        for function in (objective.compute_loss, metric)
    )
    assert (losses[0] < losses[1]) == ((values[0] > values[1]) == metric.higher_is_better)


@pytest.mark.parametrize(
    ("objective_name", "name", "expected_message"),
    [
        ("squared_error", "auc", "which has rmse"),
        ("logistic", "log_loss", "did you mean 'logloss'"),
        ("logistic", "AUC", "did you mean 'auc'"),
        ("lambdarank", "ndcg", "did you mean 'ndcg@10'"),
        ("lambdarank", "ndcg@0", "did you mean 'ndcg@10'"),
        ("lambdarank", "ndcg@K", "did you mean 'ndcg@10'"),
    ],
)
def test_an_unknown_or_unsupported_metric_is_rejected(objective_name, name, expected_message):
    with pytest.raises(InputError, match=expected_message):
        make_metrics([name], make_named_objective(objective_name))


def compute_lorenz_gini(order_key, amounts, weights):
    """Return the Gini coefficient by the trapezoid rule, with equal `order_key` merged."""
    _, ranks = np.unique(-order_key, return_inverse=True)
    x, y = (np.bincount(ranks + 1, values).cumsum() / values.sum() for values in (weights, amounts))
    return 2 * np.trapezoid(y, x) - 1


@parametrize_weighted
@pytest.mark.parametrize(("objective_name", "has_exposure"), [("squared_error", False), ("poisson", True)])
def test_gini_is_the_normalized_area_of_the_lorenz_curve(objective_name, has_exposure, weighted):
    labels, scores = make_sample(objective_name, weighted=weighted, offset=has_exposure)
    offset = labels.offset if has_exposure else np.zeros(len(labels))
    order_key = (scores[0] + labels.target).round()  # It has ties.
    weight = labels.weight if weighted else np.ones(len(labels))
    arguments = (weight * labels.target, weight * np.exp(offset))
    ideal_gini = compute_lorenz_gini(labels.target / np.exp(offset), *arguments)
    actual = compute_metric("gini", make_named_objective(objective_name), labels, (order_key + offset)[None])
    assert actual == pytest.approx(compute_lorenz_gini(order_key, *arguments) / ideal_gini)


def test_gini_of_classes_and_of_a_constant_target():
    labels, scores = make_sample("logistic")
    expected = 2 * sk.roc_auc_score(labels.target, scores[0], sample_weight=labels.weight) - 1
    for objective in map(make_named_objective, ("logistic", "squared_error")):
        assert compute_metric("gini", objective, labels, scores) == pytest.approx(expected)
    assert math.isnan(compute_metric("gini", objective, Labels(np.ones(len(labels))), scores))
