"""Rows of every kind reach the leaves to which a NumPy traversal of the tree sends them."""

import numpy as np
import pytest

from mpigbdt.model.tree import LEAF
from tests.support.array_training import fit_model
from tests.support.exhaustive_search import traverse_tree

CATEGORY_COUNT = 12


def make_problem(row_count, sparse_column_count=0, seed=0):
    """Return features and a target. Feature 0 is categorical, and all features have missing values."""
    generator = np.random.default_rng(seed)
    sparse_shape = row_count, sparse_column_count
    x = np.column_stack(
        [
            generator.integers(0, CATEGORY_COUNT, row_count),
            generator.integers(0, 5, row_count),
            generator.normal(size=row_count),
            generator.normal(size=sparse_shape) * (generator.random(sparse_shape) < 0.2),
        ]
    )
    y = x[:, 0] % 2 * 2 + x[:, 1] / 2 + x[:, 2] + 2 * x[:, 3:].sum(axis=1) + generator.normal(size=row_count)
    x[generator.random(x.shape) < 0.05] = np.nan
    return x, y


def predict_by_traversal(model, x):
    """Return the raw scores of `x`, without the package's predictor."""
    scores = np.full(len(x), model.base_score[0])
    for tree in model.trees:
        for node, _, rows in traverse_tree(tree, x):
            scores[rows] += tree.value[node]
    return scores


def assert_scores_match_traversal(row_count, sparse_column_count=0, **settings):
    """Fit a model, assert that its losses are those of the traversed scores, and return it."""
    train = make_problem(row_count, sparse_column_count)
    valid = make_problem(row_count // 2 + 1, sparse_column_count, seed=1)
    model = fit_model(*train, valid=valid, levels={0: CATEGORY_COUNT}, **settings)
    for name, (x, y) in {"train": train, "valid": valid}.items():
        assert model.history[name]["mse"][-1] == pytest.approx(
            np.mean((predict_by_traversal(model, x) - y) ** 2), rel=1e-9
        )
    return model


@pytest.mark.parametrize("method", ["hist", "exact"])
@pytest.mark.parametrize("row_count", [7, 8, 63, 64, 65, 511, 512, 513, 5000])
def test_node_counts_match_around_the_ends_of_bytes_words_and_chunks(row_count, method):
    x, y = make_problem(row_count)
    for tree in fit_model(x, y, levels={0: CATEGORY_COUNT}, method=method).trees:
        assert tree.count.tolist() == [len(rows) for _, _, rows in traverse_tree(tree, x)]


@pytest.mark.parametrize("method", ["hist", "exact"])
@pytest.mark.parametrize("sparse_column_count", [0, 8])
@pytest.mark.parametrize(("row_count", "thread_count"), [(65, 1), (3000, 1), (60_000, 3)])
def test_out_of_bag_and_validation_rows_follow_the_splits(
    row_count, thread_count, sparse_column_count, method
):
    run = {"threads": thread_count}
    model = assert_scores_match_traversal(
        row_count, sparse_column_count, method=method, row_sample=0.6, run=run
    )
    assert all(tree.count[0] < row_count for tree in model.trees)


@pytest.mark.parametrize("max_leaves", [5, 31, 200])
def test_rows_return_to_the_leaves_whose_speculative_splits_are_dropped(max_leaves):
    """Only several workers speculate, and only a large table gets several threads."""
    model = assert_scores_match_traversal(
        60_000, growth="leafwise", max_leaves=max_leaves, max_depth=0, row_sample=0.6, run={"threads": 3}
    )
    assert all((tree.left == LEAF).sum() == max_leaves for tree in model.trees)


def test_a_line_search_gets_the_rows_of_each_leaf():
    x, y = make_problem(2000)
    settings = {"objective": "absolute_error", "rounds": 1, "learning_rate": 1, "base_score": 0}
    [tree] = fit_model(x, y, levels={0: CATEGORY_COUNT}, **settings).trees
    for node, _, rows in traverse_tree(tree, x):
        if tree.left[node] == LEAF:
            assert np.quantile(y[rows], 0.5, method="lower") <= tree.value[node]
            assert tree.value[node] <= np.quantile(y[rows], 0.5, method="higher")
