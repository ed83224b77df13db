import pickle

import numpy as np
import pytest

from mpigbdt.dataset.schema import Feature
from mpigbdt.errors import InputError
from mpigbdt.model.row_sets import is_suited_to_row_sets
from tests.support.random_models import (
    OBJECTIVES,
    compute_reference_scores,
    make_random_model,
    make_random_rows,
    make_random_tree,
    with_roles,
)


def cast_rows(rows, dtype):
    """Convert `rows` to `dtype`, with infinity where a value overflows."""
    with np.errstate(over="ignore"):
        return rows.astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "model_options",
    [
        {"leaves": 1},
        {"leaves": 4, "rounds": 20},
        {"leaves": 300},
        {"leaves": 300, "features": tuple(Feature(f"x{index}") for index in range(6))},
        {"leaves": 40, "features": tuple(Feature(f"x{index}") for index in range(900)), "rounds": 30},
        {"leaves": 3000, "is_chain": True, "rounds": 2},
        {"objective": "softmax"},
        {"rounds": 0},
    ],
)
def test_raw_scores_equal_the_reference_predictor(model_options, dtype):
    model = make_random_model(**model_options)
    rows = cast_rows(make_random_rows(600, features=model.schema.features), dtype)
    assert np.array_equal(
        model.predict(rows, raw=True, codes=True).reshape(600, -1), compute_reference_scores(model, rows)
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("depth", range(4, 10))
def test_complete_trees_with_few_missing_values(depth, dtype):
    features = tuple(Feature(f"x{index}") for index in range(9))
    rng = np.random.default_rng(depth)
    model = make_random_model(rounds=0, features=features)
    model.trees.extend(make_random_tree(rng, 2**depth, features, is_balanced=True) for _ in range(3))
    rows = rng.normal(size=(1100, 9)).astype(dtype)
    # Only the last row of each later block has a missing value.
    rows[1023, :] = np.nan
    rows[1099, 8] = np.nan
    assert np.array_equal(model.predict(rows, codes=True), compute_reference_scores(model, rows)[:, 0])


def test_a_row_can_reach_the_bottom_of_a_very_deep_tree():
    features = (Feature("x"),)
    model = make_random_model(leaves=5000, is_chain=True, rounds=1, features=features)
    (tree,) = model.trees
    splits = np.flatnonzero(tree.left >= 0)
    tree.threshold[splits] = np.arange(len(splits))
    rows = np.array([[0.5], [len(splits) / 2], [1e9]])
    assert len(splits) > 1000
    assert np.array_equal(
        model.predict(rows, raw=True, codes=True), compute_reference_scores(model, rows)[:, 0]
    )


@pytest.mark.parametrize("row_count", [0, 1, 63, 65, 513])
def test_a_row_scores_the_same_in_any_batch(row_count):
    model = make_random_model(leaves=100)
    rows = make_random_rows(600)
    assert np.array_equal(
        model.predict(rows[:row_count], codes=True), model.predict(rows, codes=True)[:row_count]
    )


def test_memory_layout_and_threads_do_not_change_predictions():
    model = make_random_model(leaves=100, rounds=20)
    rows = make_random_rows(60_000)
    expected = model.predict(rows, threads=1, codes=True)
    assert np.array_equal(model.predict(rows, threads=3, codes=True), expected)
    assert np.array_equal(model.predict(np.asfortranarray(rows), codes=True), expected)
    assert np.array_equal(model.predict(rows[::-7], codes=True), expected[::-7])
    assert np.array_equal(model.predict(np.repeat(rows, 2, axis=1)[:, ::2], codes=True), expected)
    assert np.array_equal(model.predict(rows.astype(">f8"), codes=True), expected)
    assert np.array_equal(
        model.predict(
            np.ma.masked_array(np.nan_to_num(rows, posinf=np.inf, neginf=-np.inf), np.isnan(rows)), codes=True
        ),
        expected,
    )
    assert rows.flags.writeable


def test_large_integers_keep_their_last_digit():
    model = make_random_model(rounds=30, features=(Feature("day"),), boundary_values=np.array([20180130.5]))
    rows = np.array([[20180130], [20180131]])
    assert np.array_equal(model.predict(rows, codes=True), compute_reference_scores(model, rows)[:, 0])
    assert len(set(model.predict(rows, codes=True))) == 2


@pytest.mark.parametrize("invalid_code", [-1, 1.5, 150, 1e30, np.inf, -np.inf])
def test_an_invalid_level_code_is_missing(invalid_code):
    model = make_random_model(leaves=50)
    rows = make_random_rows(100)
    rows[:, [2, 4]] = np.nan
    expected = model.predict(rows, codes=True)
    rows[:, [2, 4]] = invalid_code
    assert np.array_equal(model.predict(rows, codes=True), expected)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_prediction_shapes(objective):
    model = make_random_model(objective=objective)
    rows = make_random_rows(7)
    column_count = 2 if objective == "normal" else len(model.classes)
    assert model.predict(rows, codes=True).shape == ((7, column_count) if column_count else (7,))
    expected_raw_shape = {"softmax": (7, 3), "normal": (7, 2)}.get(objective, (7,))
    assert model.predict(rows, raw=True, codes=True).shape == expected_raw_shape


def test_first_rounds_truncates_the_model():
    model = make_random_model(objective="softmax")
    rows = make_random_rows(50)
    truncated_model = model.first_rounds(2)
    assert len(truncated_model.trees) == 6
    assert np.array_equal(
        truncated_model.predict(rows, raw=True, codes=True), compute_reference_scores(truncated_model, rows)
    )
    with pytest.raises(InputError, match="has 5"):
        model.first_rounds(6)


def test_an_array_takes_its_offset_and_exposure_as_arguments():
    base_model = make_random_model(objective="poisson")
    rows = make_random_rows(20)
    model = with_roles(base_model, exposure="years", offset="prior")
    years = np.linspace(0.1, 2, 20)
    assert model.predict(rows, exposure=years, offset=1, codes=True) == pytest.approx(
        base_model.predict(rows, codes=True) * years * np.e
    )
    for invalid_arguments, message in [
        ({"offset": 0}, "pass exposure="),
        ({"offset": 0, "exposure": -years}, "above 0"),
        ({"offset": [0, 1], "exposure": years}, "20 rows"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict(rows, **invalid_arguments, codes=True)
    with pytest.raises(InputError, match="without an offset"):
        base_model.predict(rows, offset=1, codes=True)


@pytest.mark.parametrize("shape", [(5,), (3, 4), (3, 6), (1, 3, 5)])
def test_an_array_of_the_wrong_shape_is_rejected(shape):
    with pytest.raises(InputError, match=r"needs \(rows, 5\), with the columns 'a', 'b', 'colour'"):
        make_random_model().predict(np.zeros(shape), codes=True)


def test_a_used_model_can_be_pickled():
    model = make_random_model()
    rows = make_random_rows(10)
    expected = model.predict(rows, codes=True)
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict(rows, codes=True), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "model_options",
    [
        {"leaves": 2, "rounds": 70},
        {"leaves": 37, "rounds": 50},
        {"leaves": 400, "rounds": 50},
        {"leaves": 100, "rounds": 50, "is_chain": True},
        {"leaves": 9, "rounds": 30, "objective": "softmax"},
    ],
)
def test_row_sets_and_traversal_equal_the_reference_predictor(model_options, dtype):
    model = make_random_model(**model_options)
    model.trees[3] = make_random_tree(np.random.default_rng(0), 1, model.schema.features)
    assert is_suited_to_row_sets(model.forest)
    rows = cast_rows(make_random_rows(600), dtype)
    expected = compute_reference_scores(model, rows)
    assert np.array_equal(model.predict(rows, raw=True, codes=True).reshape(600, -1), expected)
    scores = [model.predict(batch, raw=True, codes=True) for batch in np.split(rows, 200)]
    assert np.array_equal(np.concatenate(scores).reshape(600, -1), expected)
