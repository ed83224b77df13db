"""The sums in histograms equal NumPy's, whether they are built, bundled, subtracted or summed from parts."""

import numpy as np
import pytest

from mpigbdt.model.tree import LEAF
from mpigbdt.tree import memory
from mpigbdt.tree.histogram.build import MAX_STAGED_ROWS
from tests.support.array_training import fit_model
from tests.support.exhaustive_search import traverse_tree


def find_best_stump(x, residuals):
    """Return the feature and the left mask of the split of integer `x` with the lowest squared error."""
    scores = []
    for column in x.T:
        sums = np.bincount(column, residuals).cumsum()
        counts = np.bincount(column).cumsum()
        left_sums = sums[:-1]
        left_counts = counts[:-1]
        scores.append(left_sums**2 / left_counts + (sums[-1] - left_sums) ** 2 / (counts[-1] - left_counts))
    feature = int(np.argmax([feature_scores.max() for feature_scores in scores]))
    return feature, x[:, feature] <= scores[feature].argmax()


def assert_node_sums(x, generator, **settings):
    """Fit one weighted tree on `x`, assert that every node has the sums of its rows, and return the tree."""
    y = np.nan_to_num((x - np.nanmean(x, axis=0)) / np.nanstd(x, axis=0)).sum(axis=1) + generator.normal(
        size=len(x)
    )
    weights = generator.uniform(0.5, 2, len(x))
    settings |= {"rounds": 1, "max_depth": 6, "base_score": 0, "l2": 0, "learning_rate": 1}
    [tree] = fit_model(x, y, weight=weights, **settings).trees
    for node, _, rows in traverse_tree(tree, x):
        assert tree.count[node] == len(rows)
        assert tree.cover[node] == pytest.approx(weights[rows].sum())
        if tree.left[node] == LEAF:
            assert tree.value[node] == pytest.approx(np.average(y[rows], weights=weights[rows]))
    return tree


@pytest.mark.parametrize(("method", "value_count"), [("hist", 200), ("exact", 200), ("exact", 300)])
@pytest.mark.parametrize("feature_count", [*range(1, 22), 32, 33, 64, 65])
def test_every_slot_of_a_block_gives_the_best_stump(feature_count, method, value_count):
    """Histograms are built in groups of features and batches of rows. This covers every group remainder."""
    generator = np.random.default_rng(feature_count)
    x = generator.integers(0, value_count, (2 * MAX_STAGED_ROWS + feature_count, feature_count))
    y = (x > generator.integers(80, 120, feature_count)).sum(axis=1) + generator.normal(size=len(x)) / 9
    model = fit_model(
        x.astype(float), y, method=method, rounds=feature_count, max_depth=1, learning_rate=1, l2=0
    )
    residuals = y - y.mean()
    for tree in model.trees:
        feature, is_left = find_best_stump(x, residuals)
        leaf_values = residuals[is_left].mean(), residuals[~is_left].mean()
        assert (tree.feature[0], tree.count[1]) == (feature, is_left.sum())
        assert tree.value[1:] == pytest.approx(leaf_values)
        residuals -= np.where(is_left, *leaf_values)
    assert {tree.feature[0] for tree in model.trees} == set(range(feature_count))


@pytest.mark.parametrize("method", ["hist", "exact"])
def test_bundled_features_have_the_sums_of_their_rows(method):
    """Features of few values share a slot. The continuous feature gives the exact method four lanes."""
    generator = np.random.default_rng(0)
    x = np.column_stack(
        [generator.integers(0, [2, 3, 2, 5, 4, 2], (20_000, 6)), generator.normal(size=20_000)]
    )
    tree = assert_node_sums(x, generator, method=method)
    assert set(tree.feature) == {LEAF, *range(7)}


@pytest.mark.parametrize("method", ["hist", "exact"])
@pytest.mark.parametrize("cache_word_count", [0, 10_000, memory.MAX_CACHE_WORDS])
def test_node_sums_are_correct_with_and_without_subtraction(monkeypatch, method, cache_word_count):
    monkeypatch.setattr(memory, "MAX_CACHE_WORDS", cache_word_count)
    generator = np.random.default_rng(1)
    x = generator.normal(size=(10_000, 4))
    x[generator.random(x.shape) < 0.1] = np.nan
    assert_node_sums(x, generator, method=method)


@pytest.mark.parametrize("method", ["hist", "exact"])
def test_node_sums_are_correct_if_threads_build_parts_of_a_histogram(method):
    generator = np.random.default_rng(2)
    assert_node_sums(generator.normal(size=(60_000, 8)), generator, method=method, run={"threads": 3})


@pytest.mark.parametrize("method", ["hist", "exact"])
@pytest.mark.parametrize("cache_word_count", [0, memory.MAX_CACHE_WORDS])
def test_sparse_histograms_have_the_sums_of_their_rows(monkeypatch, method, cache_word_count):
    monkeypatch.setattr(memory, "MAX_CACHE_WORDS", cache_word_count)
    generator = np.random.default_rng(3)
    x = generator.normal(size=(3000, 12)) * (generator.random((3000, 12)) < 0.15)
    assert_node_sums(x, generator, method=method)
