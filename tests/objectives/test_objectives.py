"""The gradients, base scores and leaf values of each objective agree with its loss."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize, minimize_scalar

from mpigbdt.dataset.table import Labels
from mpigbdt.objectives.base import get_offsets
from mpigbdt.objectives.registry import OBJECTIVES
from mpigbdt.parallel.threads import ThreadPool
from tests.support.objective_samples import (
    SERIAL_COMM,
    SERIAL_POOL,
    SURVIVAL_OBJECTIVES,
    compute_derivatives,
    make_named_objective,
    make_sample,
    run_line_search,
)

POINTWISE_OBJECTIVES = [
    name for name in OBJECTIVES if name not in ("lambdarank", "normal", *SURVIVAL_OBJECTIVES)
]
SMOOTH_OBJECTIVES = ["squared_error", "poisson", "gamma", "tweedie", "logistic", "exponential", "softmax"]
HALF_LOSS_OBJECTIVES = [
    "squared_error",
    "poisson",
    "gamma",
    "tweedie",
]  # Their derivatives are those of half the loss.


def compute_loss(objective, labels, scores):
    return objective.compute_loss(labels, scores, SERIAL_COMM, SERIAL_POOL)


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("name", POINTWISE_OBJECTIVES)
def test_derivatives_match_differences_of_the_loss(name, positive):
    objective = make_named_objective(name, positive, tweedie_power=1.3)
    labels, scores = make_sample(name, rows=30, weighted=False)
    if name == "huber":  # At the median, the round's delta equals that of the reported loss.
        scores[:] = np.median(labels.target)
    gradients, hessians = compute_derivatives(objective, labels, scores)
    for index in np.ndindex(scores.shape):
        perturbation = np.zeros_like(scores)
        perturbation[index] = 1e-4
        scale = len(labels) / (2 if name in HALF_LOSS_OBJECTIVES else 1)
        loss_below, loss_center, loss_above = (
            scale * compute_loss(objective, labels, scores + k * perturbation) for k in (-1, 0, 1)
        )
        assert gradients[index] == pytest.approx((loss_above - loss_below) / 2e-4, rel=1e-6, abs=1e-7)
        if name in SMOOTH_OBJECTIVES:
            factor = 4 / 3 if name == "softmax" else 1
            assert hessians[index] == pytest.approx(
                factor * (loss_above - 2 * loss_center + loss_below) / 1e-8, abs=1e-4
            )


@pytest.mark.parametrize(("weighted", "offset"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("name", POINTWISE_OBJECTIVES)
def test_the_base_score_minimises_the_loss(name, weighted, offset):
    objective = make_named_objective(name, positive=int(weighted), alpha=0.7)
    labels, _ = make_sample(name, weighted=weighted, offset=offset)

    def compute_loss_at(constants):
        return compute_loss(objective, labels, np.reshape(constants, (-1, 1)) + get_offsets(labels))

    if name == "softmax":
        min_loss = minimize(compute_loss_at, np.zeros(objective.output_count), tol=1e-10).fun
    else:
        min_loss = minimize_scalar(compute_loss_at, bracket=(-1, 1), tol=1e-12).fun
    assert compute_loss_at(objective.compute_base_score(labels, SERIAL_COMM)) == pytest.approx(
        min_loss, rel=1e-10
    )


def test_the_logistic_base_score_compensates_for_a_large_offset():
    labels, _ = make_sample("logistic", offset=True)
    near, far = (
        make_named_objective("logistic").compute_base_score(
            replace(labels, offset=labels.offset + shift), SERIAL_COMM
        )
        for shift in (0, 5000)
    )
    assert far + 5000 == pytest.approx(near, abs=1e-9)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ["squared_error", "absolute_error", "quantile"])
def test_leaves_minimise_the_loss(name, weighted):
    objective = make_named_objective(name)
    labels, scores = make_sample(name, weighted=weighted)
    leaf_indices = np.random.default_rng(1).integers(0, 7, len(labels))
    values = run_line_search(objective, labels, scores, leaf_indices, 7)
    if name == "squared_error":
        assert values is None
        weight = labels.weight if weighted else np.ones(len(labels))
        gradients = compute_derivatives(objective, labels, scores)[0][0]
        values = objective.clip_leaf_values(
            -np.bincount(leaf_indices, weight * gradients) / np.bincount(leaf_indices, weight)
        )
    for leaf, value in enumerate(values):

        def compute_loss_at(step, rows=leaf_indices == leaf):
            return compute_loss(objective, labels.take(rows), scores[:, rows] + step)

        assert compute_loss_at(value) == pytest.approx(
            minimize_scalar(compute_loss_at, tol=1e-12).fun, rel=1e-9
        )


def test_huber_follows_friedman():
    labels, scores = make_sample("huber", rows=301, weighted=False)
    residuals = labels.target - scores[0]
    delta = np.quantile(abs(residuals), 0.9, method="inverted_cdf")
    objective = make_named_objective("huber")
    leaf_indices = np.arange(301) % 3
    np.testing.assert_array_equal(
        compute_derivatives(objective, labels, scores)[0][0], -residuals.clip(-delta, delta)
    )
    parts = [residuals[leaf_indices == leaf] for leaf in range(3)]
    expected = [np.median(part) + (part - np.median(part)).clip(-delta, delta).mean() for part in parts]
    np.testing.assert_allclose(
        run_line_search(objective, labels, scores, leaf_indices, 3), expected, rtol=1e-13
    )


def test_hubers_loss_does_not_depend_on_earlier_rounds():
    labels, scores = make_sample("huber")
    used_objective = make_named_objective("huber")
    compute_derivatives(used_objective, labels, 100 * scores)
    assert compute_loss(used_objective, labels, scores) == compute_loss(
        make_named_objective("huber"), replace(labels), scores
    )


def test_huber_learns_where_most_rows_already_fit():
    labels = Labels(np.array([0.0] * 99 + [5.0]))
    scores = np.zeros((1, 100))
    assert compute_derivatives(make_named_objective("huber"), labels, scores)[0][0, -1] == -5


@pytest.mark.parametrize("name", POINTWISE_OBJECTIVES)
def test_integer_weights_equal_repeated_rows(name):
    objective = make_named_objective(name)
    labels, scores = make_sample(name, weighted=False, offset=True)
    repeat_counts = np.random.default_rng(1).integers(1, 4, len(labels))
    rows = np.repeat(np.arange(len(labels)), repeat_counts)
    leaf_indices = np.arange(len(labels)) % 20
    weighted = replace(labels, weight=1.0 * repeat_counts)
    repeated = labels.take(rows)
    assert objective.compute_base_score(weighted, SERIAL_COMM) == pytest.approx(
        objective.compute_base_score(repeated, SERIAL_COMM), rel=1e-12
    )
    assert compute_loss(objective, weighted, scores) == pytest.approx(
        compute_loss(objective, repeated, scores.take(rows, 1))
    )
    if (values := run_line_search(objective, weighted, scores, leaf_indices, 20)) is not None:
        expected = run_line_search(objective, repeated, scores.take(rows, 1), leaf_indices[rows], 20)
        assert values == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("name", ["absolute_error", "huber"])
def test_one_huge_weight_and_target_do_not_affect_other_leaves(name):
    target = np.append(np.arange(1000) * 1e-6, 1e9)
    weight = np.append(np.full(1000, 0.1), 1e6)
    scores = np.zeros((1, 1001))
    leaf_indices = np.arange(1001) // 1000
    values = run_line_search(make_named_objective(name), Labels(target, weight), scores, leaf_indices, 2)
    assert values == pytest.approx([499.5e-6, 1e9], rel=1e-12)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("value", [0.0, 1.0])
@pytest.mark.parametrize("name", [*POINTWISE_OBJECTIVES, "lambdarank"])
def test_a_constant_target_is_predicted(name, value, rows):
    objective = make_named_objective(name)
    if name == "gamma":
        value += 1
    labels = Labels(np.full(rows, value), group=np.zeros(rows, np.int64))
    scores = np.repeat(objective.compute_base_score(labels, SERIAL_COMM)[:, None], rows, axis=1)
    assert np.isfinite([scores, *compute_derivatives(objective, labels, scores)]).all()
    assert compute_loss(objective, labels, scores) == pytest.approx(0, abs=1e-3)
    prediction = objective.apply_inverse_link(scores)[0]
    if name != "lambdarank":
        assert (prediction.argmax() if prediction.ndim else prediction) == pytest.approx(value, abs=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", OBJECTIVES)
def test_derivatives_are_finite_at_extreme_scores(name):
    labels, scores = make_sample(name)
    gradients, hessians = compute_derivatives(make_named_objective(name), labels, scores * 1e4)
    assert np.isfinite([gradients**2, hessians**2]).all() and (hessians >= 0).all()


@pytest.mark.parametrize("size", [1e-6, 0.5, 3, 1e6])
@pytest.mark.parametrize("name", ["poisson", "gamma", "tweedie"])
def test_a_clipped_step_never_passes_the_minimum(name, size):
    objective = make_named_objective(name)
    gradients, hessians = compute_derivatives(objective, Labels(np.array([size], float)), np.zeros((1, 1)))
    assert 0 < objective.clip_leaf_values(-gradients[0] / hessians[0])[0] / np.log(size) <= 1 + 1e-9


@pytest.mark.parametrize("name", OBJECTIVES)
def test_clipping_preserves_the_order_of_steps(name):
    clipped_steps = make_named_objective(name).clip_leaf_values(np.sinh(np.linspace(-12, 12, 2001)))
    assert np.isfinite(clipped_steps).all() and (np.diff(clipped_steps) >= 0).all()


@pytest.mark.parametrize(("name", "log_odds"), [("logistic", 1), ("exponential", 2)])
def test_a_high_score_means_the_positive_class(name, log_odds):
    probability = 1 / (1 + np.exp(-log_odds))
    for positive in (0, 1):
        probabilities = make_named_objective(name, positive).apply_inverse_link(np.ones((1, 1)))[0]
        assert probabilities[[positive, 1 - positive]] == pytest.approx([probability, 1 - probability])


@pytest.mark.parametrize("name", OBJECTIVES)
def test_results_are_bit_identical_for_any_thread_count(name):
    objective = make_named_objective(name)
    labels, scores = make_sample(name, rows=160_001)
    serial, threaded = (
        compute_derivatives(objective, labels, scores, pool=ThreadPool(size)) for size in (1, 3)
    )
    np.testing.assert_array_equal(serial, threaded)
    assert compute_loss(objective, labels, scores) == objective.compute_loss(
        labels, scores, SERIAL_COMM, ThreadPool(3)
    )


def test_lambdas_are_the_derivatives_of_the_weighted_pair_loss():
    labels, scores = make_sample("lambdarank", weighted=False)
    gradients, hessians = compute_derivatives(make_named_objective("lambdarank"), labels, scores)
    assert np.bincount(labels.group).max() > 64
    for query in np.unique(labels.group):
        rows = labels.group == query
        score = scores[0, rows]
        gain = 2 ** labels.target[rows] - 1
        index = np.argsort(np.argsort(-score))
        discount = 1 / np.log2(index + 2)
        ideal_dcg = (np.sort(gain)[::-1] * np.sort(discount)[::-1])[:30].sum() or 1
        margins = np.subtract.outer(score, score)
        weight = (
            np.subtract.outer(gain, gain).clip(0) * abs(np.subtract.outer(discount, discount)) / ideal_dcg
        )
        weight *= (np.minimum.outer(index, index) < 30) / (0.01 + abs(margins))
        lambda_sum = 2 * (weight / (1 + np.exp(margins))).sum() or 1
        weight *= np.log2(1 + lambda_sum) / lambda_sum
        for row, perturbation in enumerate(1e-4 * np.eye(len(score))):
            perturbed_margins = (
                margins + k * np.subtract.outer(perturbation, perturbation) for k in (-1, 0, 1)
            )
            loss_below, loss_center, loss_above = (
                (weight * np.logaddexp(0, -margin)).sum() for margin in perturbed_margins
            )
            assert gradients[0, rows][row] == pytest.approx((loss_above - loss_below) / 2e-4, abs=1e-7)
            assert hessians[0, rows][row] == pytest.approx(
                (loss_above - 2 * loss_center + loss_below) / 1e-8, abs=1e-5
            )
