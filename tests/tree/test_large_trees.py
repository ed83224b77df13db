"""Best-first growth of deep trees, and many interaction groups."""

import heapq
import tracemalloc

import numpy as np
import pytest

import mpigbdt
from mpigbdt.model.file import to_document
from mpigbdt.model.tree import LEAF
from mpigbdt.tree.records import MAX_LABEL
from tests.support.array_training import fit_model

UNREGULARIZED = {
    "objective": "squared_error",
    "rounds": 1,
    "learning_rate": 1,
    "max_depth": 0,
    "l2": 0,
    "row_sample": 1,
    "feature_sample": 1,
}


def train_model(table, **settings):
    data = {"train": table, "target": "y"}
    return mpigbdt.train({"data": data, "model": UNREGULARIZED | settings, "output": False})


def list_best_first_gains(tree, split_count):
    """Return the gains of the first `split_count` splits that best-first growth takes from `tree`."""
    queue = [(-tree.gain[0], 0)]
    gains = []
    while len(gains) < split_count:
        _, node = heapq.heappop(queue)
        gains.append(tree.gain[node])
        for child in (tree.left[node], tree.left[node] + 1):
            if tree.left[child] != LEAF:
                heapq.heappush(queue, (-tree.gain[child], child))
    return gains


@pytest.mark.parametrize("max_leaves", [2, 3, 40, 2500])
def test_leafwise_tree_has_the_best_first_splits_of_the_unlimited_tree(max_leaves):
    generator = np.random.default_rng(0)
    table = {name: generator.normal(size=4000) for name in ("a", "b", "y")}
    [unlimited] = train_model(table).trees
    [tree] = train_model(table, growth="leafwise", max_leaves=max_leaves).trees
    assert sorted(tree.gain[tree.left != LEAF]) == sorted(list_best_first_gains(unlimited, max_leaves - 1))


def test_speculation_on_several_threads_changes_no_leafwise_tree():
    generator = np.random.default_rng(1)
    x = generator.normal(size=(60_000, 3))
    y = x[:, 0] * x[:, 1] + generator.normal(size=len(x))
    settings = {"growth": "leafwise", "max_leaves": 90, "max_depth": 0, "rounds": 2}
    single, several = (fit_model(x, y, run={"threads": count}, **settings) for count in (1, 3))
    assert to_document(single)["trees"] == to_document(several)["trees"]


def test_a_tree_with_more_leaves_than_row_labels_isolates_every_row():
    generator = np.random.default_rng(2)
    row_count = MAX_LABEL + 20_000
    table = {name: generator.permutation(row_count).astype(float) for name in ("a", "b", "y")}
    model = train_model(table, method="exact")
    assert (model.trees[0].left == LEAF).sum() == row_count
    assert model.predict(table) == pytest.approx(table["y"], abs=0.4)


def test_leafwise_chain_isolates_every_row():
    x = np.arange(3000.0)
    model = train_model({"x": x, "y": x % 2}, growth="leafwise", max_leaves=len(x))
    assert len(model.trees[0].left) == 2 * len(x) - 1
    assert model.predict({"x": x}) == pytest.approx(x % 2)


def test_every_branch_stays_in_one_of_many_overlapping_interaction_groups():
    generator = np.random.default_rng(0)
    names = [f"x{index}" for index in range(100)]
    table = {name: generator.random(200) for name in [*names, "y"]}
    index_groups = [set(generator.choice(len(names), 3, replace=False)) for _ in range(500)]
    interactions = [[names[index] for index in group] for group in index_groups]
    [tree] = train_model(table, interactions=interactions, feature_sample_per_tree=0.5).trees
    branch_features = {0: set()}
    for node in np.flatnonzero(tree.left != LEAF):
        features = branch_features[node] | {tree.feature[node]}
        branch_features |= dict.fromkeys([tree.left[node], tree.left[node] + 1], features)
        assert any(features <= group for group in index_groups)
    assert max(map(len, branch_features.values())) == 3


def test_memory_of_interaction_groups_is_not_quadratic():
    column_count = 3000
    generator = np.random.default_rng(0)
    names = [f"x{index}" for index in range(column_count)]
    table = {name: generator.random(8) for name in [*names, "y"]}

    def measure_peak_bytes(group_count):
        tracemalloc.start()
        train_model(table, max_depth=1, interactions=[[name] for name in names[:group_count]])
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    train_model(table, max_depth=1)  # Loading the kernels would add to the first peak.
    assert measure_peak_bytes(column_count) - measure_peak_bytes(1) < column_count**2 / 3
