from dataclasses import replace

import numpy as np
import pytest

from mpigbdt.dataset.schema import Feature
from mpigbdt.model.rounding import round_tree
from mpigbdt.model.tree import LEAF
from tests.support.array_training import fit_model, predict_raw
from tests.support.random_models import make_random_tree

TREE = make_random_tree(np.random.default_rng(0), 500, (Feature("x"),))
IS_LEAF = TREE.left == LEAF


def round_leaf_values(leaf_values):
    """Return `leaf_values` [500] as `round_tree` rounds them."""
    tree = replace(TREE, value=np.zeros(len(IS_LEAF)), gain=TREE.gain.copy(), cover=TREE.cover.copy())
    tree.value[IS_LEAF] = leaf_values
    round_tree(tree)
    return tree.value[IS_LEAF]


def test_gains_and_covers_equal_their_six_digit_decimals():
    numbers = 10 ** np.random.default_rng(1).uniform(-17, 27, len(IS_LEAF))
    tree = replace(TREE, value=TREE.value.copy(), gain=numbers * ~IS_LEAF, cover=numbers.copy())
    round_tree(tree)
    expected = np.array([float(f"{number:.6g}") for number in numbers])
    assert np.array_equal(tree.cover, expected)
    assert np.array_equal(tree.gain, expected * ~IS_LEAF)


@pytest.mark.parametrize("scale", [1e-310, 1e-30, 1e-18, 1e-6, 1, 1e9, 1e27, 1e290])
@pytest.mark.parametrize("offset", [0, 1e3, -1e12])
def test_leaf_values_keep_their_order_and_their_differences(scale, offset):
    values = np.sort(np.random.default_rng(2).standard_cauchy(500) + offset) * scale
    rounded = round_leaf_values(values)
    assert (np.diff(rounded) >= 0).all()
    assert (abs(rounded - values) <= 5e-6 * np.ptp(values) + 2 * np.spacing(abs(values))).all()
    assert (abs(rounded - values) <= 5e-3 * abs(values)).all()


def test_leaf_values_are_short_decimals():
    values = np.random.default_rng(3).uniform(1, 5, 500)
    assert round_leaf_values(values).tolist() == [round(value, 5) for value in values.tolist()]


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1, 0), (1, 1e9), (1e15, 0)])
def test_rounding_does_not_raise_the_loss(scale, offset, request):
    generator = np.random.default_rng(4)
    x = generator.normal(size=(500, 2))
    y = (np.sin(2 * x[:, 0]) + x[:, 1]) * scale + offset
    settings = {"rounds": 40, "learning_rate": 1, "l2": 0, "base_score": 0, "monotone": {1: 1}}
    model = fit_model(x, y, **settings)
    assert model.history["train"]["mse"][-1] == pytest.approx(np.mean((predict_raw(model, x) - y) ** 2))
    assert model.trees[-1].gain[0] == float(f"{model.trees[-1].gain[0]:.6g}") or scale != 1
    grid = np.column_stack([np.zeros(500), np.sort(x[:, 1])])
    assert (np.diff(predict_raw(model, grid)) >= 0).all()
    request.getfixturevalue("unrounded_trees")
    expected_loss = fit_model(x, y, **settings).history["train"]["mse"][-1]
    assert model.history["train"]["mse"][-1] <= 1.001 * expected_loss
