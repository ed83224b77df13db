"""Leaf indices from `Model.predict_leaves`, `predict --leaves` and the estimators' `apply`."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import mpigbdt
from mpigbdt.errors import InputError
from mpigbdt.model.tree import LEAF
from tests.support.launch import run_mpigbdt
from tests.support.random_models import is_routed_left, make_random_model, make_random_rows


def find_reference_leaf(tree, row):
    """Return the node index of the leaf of `row` in `tree`, by traversing it in Python."""
    node = 0
    while tree.left[node] != LEAF:
        node = tree.left[node] + (not is_routed_left(tree, node, row[tree.feature[node]]))
    return node


def sum_leaf_values(model, leaves):
    """Return the raw scores [rows] of a model with one output, from its `leaves` [rows, trees]."""
    values = (tree.value[nodes] for tree, nodes in zip(model.trees, leaves.T, strict=True))
    return sum(values, model.base_score[0])


@pytest.mark.parametrize(("objective", "rounds"), [("squared_error", 70), ("softmax", 3)])
def test_leaves_equal_a_traversal_in_python(objective, rounds):
    model = make_random_model(1, objective, rounds)
    rows = make_random_rows(300)
    expected = [[find_reference_leaf(tree, row) for tree in model.trees] for row in rows]
    np.testing.assert_array_equal(model.predict_leaves(rows, codes=True), expected)
    many_leaves = model.predict_leaves(np.tile(rows, (20, 1)), threads=3, codes=True)
    np.testing.assert_array_equal(many_leaves, np.tile(expected, (20, 1)))
    assert model.first_rounds(0).predict_leaves(rows, codes=True).shape == (300, 0)


def test_apply_with_derived_features():
    rng = np.random.default_rng(0)
    days = pd.to_datetime(rng.integers(18_000, 19_000, 400), unit="D")
    frame = pd.DataFrame({"day": days, "size": rng.random(400), "empty": np.nan})
    estimator = mpigbdt.Regressor(rounds=5, derive="calendar").fit(frame, days.dayofweek + frame["size"])
    assert estimator.model_.derived
    np.testing.assert_array_equal(
        sum_leaf_values(estimator.model_, estimator.apply(frame)), estimator.predict(frame)
    )


@pytest.mark.parametrize("column_count", [30, 200_000])
def test_apply_with_sparse_rows(column_count):
    matrix = sparse.random_array((300, 30), density=0.1, rng=0, format="csr")
    target = matrix[:, 20:].sum(axis=1)
    matrix.resize(300, column_count)
    estimator = mpigbdt.Regressor(rounds=5).fit(matrix, target)
    np.testing.assert_array_equal(
        sum_leaf_values(estimator.model_, estimator.apply(matrix)), estimator.predict(matrix)
    )


def test_command_writes_integer_columns_on_any_number_of_ranks(run_cli):
    model = mpigbdt.load("houses.json").first_rounds(4)
    expected = model.predict_leaves(pd.read_csv("houses.csv"))
    command_line = "predict houses.json houses.csv --leaves --rounds 4 --keep id"
    csv_table = pd.read_csv(io.StringIO(run_cli(command_line)))
    process = run_mpigbdt(*command_line.split(), "-o", "leaves.parquet", ranks=2)
    assert process.returncode == 0, process.stderr
    for table in (csv_table, pd.read_parquet("leaves.parquet")):
        assert table.columns.tolist() == ["id", "leaf_0", "leaf_1", "leaf_2", "leaf_3"]
        np.testing.assert_array_equal(table.iloc[:, 1:].to_numpy(), expected.astype(np.int64), strict=True)
    for options in ("--raw", "--rounds 0"):
        with pytest.raises(InputError, match="--leaves"):
            run_cli(f"predict houses.json houses.csv --leaves {options}")
