"""The search at bin edges agrees with an exhaustive search, where every value has a separate bin."""

import numpy as np
import pytest

from mpigbdt.model.tree import LEAF
from tests.support.array_training import fit_model
from tests.support.exhaustive_search import list_allowed_splits, traverse_tree

MAX_DEPTH = 4
ORACLE_DEFAULTS = {"l2": 1.0, "min_child_weight": 1.0}


def fit_tree(x, y, **settings):
    """Return one tree of the hist method on the gradients `-y`."""
    defaults = {"method": "hist", "rounds": 1, "max_depth": MAX_DEPTH, "base_score": 0}
    return fit_model(x, y, **ORACLE_DEFAULTS | defaults | settings).trees[0]


def make_integer_problem(value_count, missing_fraction=0.0):
    """Return three features of `value_count` values, a target and weights."""
    generator = np.random.default_rng(value_count)
    x = generator.integers(0, value_count, (1500, 3)).astype(float)
    y = np.sin(6 * x / value_count).sum(axis=1) + generator.normal(size=len(x))
    x[generator.random(x.shape) < missing_fraction] = np.nan
    return x, y, generator.uniform(0.5, 2, len(x))


@pytest.mark.parametrize(
    "settings",
    [{}, {"l2": 30.0, "l1": 2.0}, {"min_child_weight": 60.5}, {"min_samples_leaf": 45}],
    ids=["plain", "penalties", "min_child_weight", "min_samples_leaf"],
)
@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("value_count", [2, 8, 9, 200, 600])  # around the ends of a strip and of a strip mask
def test_every_node_has_the_highest_gain(value_count, missing_fraction, settings):
    x, y, weights = make_integer_problem(value_count, missing_fraction)
    tree = fit_tree(x, y, weight=weights, max_bins=max(value_count, 255), **settings)
    for node, depth, rows in traverse_tree(tree, x):
        assert tree.count[node] == len(rows)
        if depth < MAX_DEPTH:
            splits = list_allowed_splits(x[rows], -(y * weights)[rows], weights[rows], **settings)
            assert tree.gain[node] == pytest.approx(max([0, *(split.gain for split in splits)]), abs=1e-6)


@pytest.mark.parametrize("direction", [1, -1])
def test_a_monotone_root_has_the_highest_gain_in_its_direction(direction):
    x, y, _ = make_integer_problem(200)
    monotone = dict.fromkeys(range(3), direction)
    tree = fit_tree(x, y, max_depth=1, monotone=monotone)
    splits = list_allowed_splits(x, -y, np.ones(len(y)), monotone=monotone)
    assert tree.gain[0] == pytest.approx(max(split.gain for split in splits))


def test_ties_go_to_the_first_feature_and_the_lowest_threshold():
    column = np.repeat([0.0, 1.0, 2.0], 10)
    tree = fit_tree(np.column_stack([column, column]), np.repeat([1, -2, 1], 10), max_depth=1)
    assert (tree.feature[0], tree.threshold[0]) == (0, 0.5)


def test_an_infinite_threshold_separates_the_missing_values():
    x = np.tile([1.0, 2.0, np.nan], 10)[:, None]
    tree = fit_tree(x, np.isnan(x[:, 0]), max_depth=1)
    assert (tree.threshold[0], tree.missing_left[0], tree.count[2]) == (np.inf, False, 10)


@pytest.mark.parametrize(("factor", "is_split"), [(0.999, True), (1.001, False)])
def test_a_split_must_reach_min_gain(factor, is_split):
    x, y, _ = make_integer_problem(9)
    best_gain = max(split.gain for split in list_allowed_splits(x, -y, np.ones(len(y))))
    assert (fit_tree(x, y, min_gain=float(factor * best_gain)).left[0] != LEAF) == is_split


def test_random_thresholds_vary_and_have_the_gain_of_their_split():
    x, y, _ = make_integer_problem(200)
    gains = {
        (split.feature, split.threshold): split.gain for split in list_allowed_splits(x, -y, np.ones(len(y)))
    }
    roots = set()
    for seed in range(5):
        tree = fit_tree(x, y, max_depth=1, random_thresholds=True, seed=seed)
        root = tree.feature[0], tree.threshold[0]
        assert tree.gain[0] == pytest.approx(gains[root])
        roots.add(root)
    assert len(roots) > 1
