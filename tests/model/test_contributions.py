import itertools
import math

import numpy as np
import pytest

from mpigbdt.dataset.schema import Feature
from tests.support.random_models import (
    OBJECTIVES,
    is_routed_left,
    make_random_model,
    make_random_rows,
    with_roles,
)


def compute_expectation(tree, row, known_features, node=0):
    """Return the mean value of `tree` for `row`, conditional on only `known_features`."""
    left = tree.left[node]
    if left < 0:
        return tree.value[node]
    if tree.feature[node] in known_features:
        return compute_expectation(
            tree, row, known_features, left + (not is_routed_left(tree, node, row[tree.feature[node]]))
        )
    children = (left, left + 1)
    return (
        sum(tree.count[child] * compute_expectation(tree, row, known_features, child) for child in children)
        / tree.count[node]
    )


def compute_shapley_values(trees, row):
    """Return the Shapley values of `trees` for `row`, and the bias, by enumerating all feature subsets."""
    feature_count = len(row)
    subsets = [
        frozenset(subset)
        for size in range(feature_count + 1)
        for subset in itertools.combinations(range(feature_count), size)
    ]
    expectations = {
        known_features: sum(compute_expectation(tree, row, known_features) for tree in trees)
        for known_features in subsets
    }
    values = [
        sum(
            (expectations[subset | {feature}] - expectations[subset])
            / (feature_count * math.comb(feature_count - 1, len(subset)))
            for subset in subsets
            if feature not in subset
        )
        for feature in range(feature_count)
    ]
    return [*values, expectations[frozenset()]]


@pytest.mark.parametrize("seed", range(6))
def test_contributions_equal_brute_force_shapley_values(seed):
    model = make_random_model(seed, "softmax", rounds=2, leaves=25, is_chain=seed == 0)
    rows = make_random_rows(5, seed)
    expected = np.array(
        [[compute_shapley_values(model.trees[output::3], row) for output in range(3)] for row in rows]
    )
    expected[:, :, -1] += model.base_score
    assert model.contributions(rows, codes=True) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_contributions_sum_to_the_raw_score(objective):
    model = with_roles(make_random_model(objective=objective, leaves=200), offset="o")
    rows = make_random_rows(150)
    offset = np.arange(150) / 100
    total = model.contributions(rows, offset=offset, codes=True).sum(axis=-1)
    assert total == pytest.approx(model.predict(rows, raw=True, offset=offset, codes=True), abs=1e-12)


def test_contributions_stay_accurate_on_paths_through_hundreds_of_features():
    features = tuple(Feature(f"x{index}") for index in range(300))
    model = make_random_model(leaves=1500, is_chain=True, rounds=2, features=features)
    rows = np.vstack([make_random_rows(5, features=features), np.full(300, 1e300)])
    assert model.contributions(rows, codes=True).sum(axis=1) == pytest.approx(
        model.predict(rows, codes=True), abs=1e-10
    )


@pytest.mark.parametrize("shape", [{"rounds": 0}, {"leaves": 1}])
def test_a_model_without_splits_has_only_a_bias(shape):
    model = make_random_model(**shape)
    rows = make_random_rows(3)
    values = model.contributions(rows, codes=True)
    assert not values[:, :-1].any()
    assert values[:, -1] == pytest.approx(model.predict(rows, codes=True))


def test_threads_and_batches_give_bit_identical_contributions():
    model = make_random_model(leaves=100)
    rows = make_random_rows(1000)
    values = model.contributions(rows, threads=1, codes=True)
    assert np.array_equal(model.contributions(rows, threads=3, codes=True), values)
    assert np.array_equal(model.contributions(rows[70:71], codes=True), values[70:71])
