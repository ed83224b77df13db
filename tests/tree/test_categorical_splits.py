"""Categorical splits agree with a search over all subsets, and with the rules in docs/training.md."""

import itertools

import numpy as np
import pytest

from mpigbdt.model.tree import LEAF
from tests.support.array_training import fit_model
from tests.support.exhaustive_search import traverse_tree

UNREGULARIZED = {"rounds": 1, "base_score": 0, "l2": 0, "learning_rate": 1}
UNPENALIZED_CATEGORY_COUNT = 8
SMOOTHING_ROW_COUNT = 10


def fit_stump(column, y, category_count, **settings):
    """Return a tree of one split on the categorical `column`."""
    model = fit_model(
        column[:, None] * 1.0, y, levels={0: category_count}, max_depth=1, **UNREGULARIZED, **settings
    )
    return model.trees[0]


def compute_gain(y, is_left):
    """Return the decrease in the sum of squared errors if `y` is split by the mask `is_left`."""
    return sum(side.sum() ** 2 / len(side) for side in (y[is_left], y[~is_left])) - y.sum() ** 2 / len(y)


@pytest.mark.parametrize("method", ["hist", "exact"])
@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize("category_count", [2, 3, 7])
def test_few_categories_get_the_best_of_all_subsets(category_count, has_missing, method):
    """All groups have the same size, so smoothing does not change their order."""
    generator = np.random.default_rng(category_count)
    group_count = category_count + 1 if has_missing else category_count
    groups = np.repeat(np.arange(group_count), 100)
    y = generator.normal(size=group_count)[groups] + generator.normal(size=len(groups))
    column = np.where(groups < category_count, groups, np.nan)
    subsets = [
        subset
        for size in range(1, group_count)
        for subset in itertools.combinations(range(group_count), size)
    ]
    best_gain = max(compute_gain(y, np.isin(groups, subset)) for subset in subsets)
    tree = fit_stump(column, y, category_count, method=method)
    assert tree.gain[0] == pytest.approx(best_gain)
    assert compute_gain(y, np.isin(column, tree.categories[0])) == pytest.approx(best_gain)
    assert not tree.missing_left[0]


@pytest.mark.parametrize("category_count", [9, 30, 65, 127])
def test_many_categories_get_the_best_prefix_by_smoothed_mean_with_a_penalty(category_count):
    generator = np.random.default_rng(category_count)
    row_counts = generator.integers(11, 60, category_count)
    column = np.repeat(np.arange(category_count), row_counts)
    y = generator.normal(size=category_count)[column] + generator.normal(size=len(column))
    order = np.argsort(np.bincount(column, y - y.mean()) / (row_counts + SMOOTHING_ROW_COUNT))
    best_gain = max(compute_gain(y, np.isin(column, order[:size])) for size in range(1, category_count))
    penalty = (category_count - UNPENALIZED_CATEGORY_COUNT) * 2 / np.pi * np.mean(y**2)
    tree = fit_stump(column, y, category_count)
    assert compute_gain(y, np.isin(column, tree.categories[0])) == pytest.approx(best_gain)
    assert tree.gain[0] == pytest.approx(best_gain - penalty)


@pytest.mark.parametrize("category_count", [128, 1000])
def test_buckets_of_many_categories_nearly_reach_the_gain_of_a_full_sort(category_count):
    generator = np.random.default_rng(category_count)
    column = np.repeat(np.arange(category_count), 20)
    y = generator.normal(size=category_count)[column] + generator.normal(size=len(column))
    order = np.argsort(np.bincount(column, y))
    best_gain = max(compute_gain(y, np.isin(column, order[:size])) for size in range(1, category_count))
    tree = fit_stump(column, y, category_count)
    gain = compute_gain(y, np.isin(column, tree.categories[0]))
    assert gain == pytest.approx(best_gain, rel=1e-3)
    penalty = (category_count - UNPENALIZED_CATEGORY_COUNT) * 2 / np.pi * np.mean(y**2)
    assert tree.gain[0] == pytest.approx(gain - penalty, rel=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_without_missing_values_the_side_with_more_rows_is_the_right_one(sign):
    column = np.repeat([0, 1, 2], [50, 20, 50])
    tree = fit_stump(column, sign * (column == 1), 3)
    assert tree.categories[0].tolist() == [1]


@pytest.mark.parametrize("sign", [1, -1])
def test_rare_categories_go_right(sign):
    """The buckets of 300 categories still separate two clusters."""
    column = np.repeat(np.arange(400), [20] * 300 + [2] * 100)
    tree = fit_stump(column, sign * np.where((column % 2 == 0) | (column >= 320), 1, -1), 400)
    assert tree.categories[0].tolist() == list(range(1, 300, 2))


@pytest.mark.parametrize("method", ["hist", "exact"])
def test_small_nodes_split_a_column_of_many_categories_on_correct_sums(method):
    """Such nodes have partial histograms, in which only the occupied bins are valid."""
    generator = np.random.default_rng(0)
    column = generator.integers(0, 600, 6000)
    y = generator.normal(size=600)[column] + generator.normal(size=len(column)) / 10
    x = np.column_stack([generator.random(len(y)), column, generator.random(len(y))])
    settings = {"method": method, "max_depth": 0, "rounds": 1, "l2": 0, "learning_rate": 1}
    [tree] = fit_model(x, y, levels={1: 600}, **settings).trees
    assert ((tree.feature == 1) & (tree.count < 70)).sum() > 10
    leaf_rows = {node: rows for node, _, rows in traverse_tree(tree, x) if tree.left[node] == LEAF}
    expected_values = [y[rows].mean() - y.mean() for rows in leaf_rows.values()]
    assert tree.value[list(leaf_rows)] == pytest.approx(expected_values, abs=1e-9)
