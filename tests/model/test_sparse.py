"""Models on sparse rows, and models of wide tables."""

import dataclasses
import io
import json
import pickle
import tracemalloc
from pathlib import Path

import jsonschema
import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy import sparse

import mpigbdt
from mpigbdt.dataset.numbered_names import NumberedNames
from mpigbdt.dataset.schema import Feature, NumberedFeatures, Schema
from mpigbdt.model.file import save_model, to_document
from mpigbdt.model.loading import from_document
from tests.support.data_files import raises_input_error
from tests.support.model_consumers import (
    MODEL_SCHEMA,
    load_documented_predictor,
)
from tests.support.random_models import compute_reference_scores, make_random_model, make_random_rows
from tests.support.sparse_tables import format_libsvm, make_sparse_table

FEATURES = tuple(Feature(f"x{index}") for index in range(40))
WIDE_FEATURE_COUNT = 2**24 - 2
# The index of each of FEATURES in the wide table.
WIDE_INDEXES = np.linspace(0, WIDE_FEATURE_COUNT - 1, len(FEATURES)).astype(np.int32)
WIDE_NAMES = [f"column_{index + 1 + 2 * (index > 1)}" for index in WIDE_INDEXES]


def make_zero_heavy_rows(row_count, features=FEATURES):
    """Return a dense matrix of random rows in which 70% of the cells are zero."""
    rows = make_random_rows(row_count, features=features)
    return np.where(np.random.default_rng(1).random(rows.shape) < 0.3, rows, 0)


def make_narrow_and_wide_models(objective="squared_error"):
    """Return a narrow model and its dense rows, then the equivalent wide model and its sparse rows."""
    narrow = make_random_model(
        objective=objective, rounds=4, features=FEATURES, boundary_values=np.array([0, 0.1])
    )
    trees = [
        dataclasses.replace(tree, feature=np.where(tree.left < 0, -1, WIDE_INDEXES[tree.feature]))
        for tree in narrow.trees
    ]
    numbers = range(1, 2**24 + 1)
    features = NumberedFeatures(NumberedNames(numbers, excluded_numbers=(3, 4)))
    columns = NumberedNames(numbers, leading_names=("column_0",))
    schema = Schema(features, columns, {"target": "column_0"}, narrow.schema.classes)
    rows = sparse.csr_array(np.clip(make_zero_heavy_rows(150), -9, 9).round(3))
    wide_rows = sparse.csr_array(
        (rows.data, WIDE_INDEXES[rows.indices], rows.indptr), (150, WIDE_FEATURE_COUNT)
    )
    return narrow, rows.toarray(), dataclasses.replace(narrow, schema=schema, trees=trees), wide_rows


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
@pytest.mark.parametrize("leaves", [1, 3, 90])
def test_sparse_scores_equal_the_reference_predictor(dtype, leaves):
    model = make_random_model(objective="softmax", rounds=2, leaves=leaves, features=FEATURES)
    with np.errstate(all="ignore"):
        rows = make_zero_heavy_rows(700).astype(dtype)
    scores = model.predict(sparse.csr_array(rows), raw=True)
    assert np.array_equal(scores, compute_reference_scores(model, rows))
    assert np.array_equal(model.predict(sparse.csr_array(np.tile(rows, (60, 1))), True, 2)[-700:], scores)


def test_every_sparse_format_predicts_as_its_dense_array():
    model = make_random_model(features=FEATURES)
    rows = make_zero_heavy_rows(50)
    for sparse_type in (sparse.csr_matrix, sparse.csc_array, sparse.coo_array, sparse.lil_array):
        assert np.array_equal(model.predict(sparse_type(rows)), model.predict(rows))
    assert np.array_equal(model.contributions(sparse.csr_array(rows)), model.contributions(rows))
    assert model.predict(sparse.csr_array(rows[:0])).shape == (0,)
    repeated = sparse.csr_array((np.tile([2.0, -3], 40), np.arange(80)[::-1] // 2, [0, 80]), (1, 40))
    assert model.predict(repeated) == model.predict(np.full((1, 40), -1)) and repeated.nnz == 80
    for missing in ("0", "1"):
        model_with_missing_token = dataclasses.replace(
            model, schema=dataclasses.replace(model.schema, missing=(missing,))
        )
        assert np.array_equal(
            model_with_missing_token.predict(sparse.csr_array(rows)), model_with_missing_token.predict(rows)
        )
        assert not np.array_equal(model_with_missing_token.predict(rows), model.predict(rows))
    with raises_input_error("shape (50, 39)"):
        model.predict(sparse.csr_array(rows[:, 1:]))
    with raises_input_error("an index outside its 40 columns"):
        model.predict(sparse.csr_array(([1.0], [40], [0, 1]), (1, 40)))


def test_categories_in_a_sparse_matrix():
    model = make_random_model()
    rows = make_zero_heavy_rows(200, model.schema.features)
    assert np.array_equal(
        model.predict(sparse.csr_array(rows), True, codes=True), compute_reference_scores(model, rows)[:, 0]
    )
    with raises_input_error("codes=True"):
        model.predict(sparse.csr_array(rows))


@pytest.mark.parametrize("objective", ["logistic", "softmax"])
def test_a_wide_model_predicts_as_its_narrow_equivalent(objective, tmp_path):
    narrow, rows, wide, wide_rows = make_narrow_and_wide_models(objective)
    expected = narrow.predict(rows), narrow.contributions(rows), narrow.predict(sparse.csr_array(rows))
    save_model(wide, tmp_path / "wide.json")
    tracemalloc.start()
    loaded = pickle.loads(pickle.dumps(mpigbdt.load(tmp_path / "wide.json")))
    predictions = loaded.predict(wide_rows)
    values = loaded.contributions(wide_rows).tocoo()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * WIDE_FEATURE_COUNT and (tmp_path / "wide.json").stat().st_size < 20_000
    assert loaded.schema == wide.schema and loaded.feature_names[WIDE_INDEXES[5]] == WIDE_NAMES[5]
    assert np.array_equal(predictions, expected[0])
    assert values.shape == (*expected[1].shape[:-1], WIDE_FEATURE_COUNT + 1)
    gathered = np.zeros_like(expected[1])
    gathered[
        *values.coords[:-1], np.append(WIDE_INDEXES, WIDE_FEATURE_COUNT).searchsorted(values.coords[-1])
    ] = values.data
    assert np.array_equal(gathered, expected[1])
    with raises_input_error("pass a sparse matrix"):
        loaded.predict({"column_1": [1]})


def test_the_documented_predictor_reads_a_wide_model():
    narrow, rows, wide, _ = make_narrow_and_wide_models()
    document = to_document(wide)
    assert document["format_version"] == 2
    jsonschema.validate(document, MODEL_SCHEMA)
    predict_row = load_documented_predictor()
    for row, expected in zip(rows, compute_reference_scores(narrow, rows).tolist(), strict=True):
        row_by_name = {
            name: None if np.isnan(value) else value
            for name, value in zip(WIDE_NAMES, row, strict=True)
            if value
        }
        assert predict_row(document, row_by_name) == expected
    with pytest.raises(KeyError):
        document["features"][0]  # A predictor for version 1 does this.


@pytest.mark.parametrize(
    ("key", "value", "phrase"),
    [
        ("format_version", 1, "need format_version 2"),
        ("columns", [], "a column before them"),
        ("features", {"first": 1, "count": 9, "left_out": []}, "its feature is out of range"),
        ("features", {"first": 1, "count": 2**24, "left_out": [4, 3]}, "features.left_out"),
        ("features", {"first": 1, "count": 2**24 + 1, "left_out": []}, "count"),
    ],
)
def test_a_corrupt_wide_model_is_rejected(key, value, phrase):
    with raises_input_error("damaged", phrase):
        from_document(to_document(make_narrow_and_wide_models()[2]) | {key: value}, "wide.json")


@pytest.mark.slow
def test_the_commands_show_only_the_features_in_use(run_cli):
    narrow, rows, wide, wide_rows = make_narrow_and_wide_models()
    save_model(wide, Path("wide.json"))
    wide_rows.indices += 2 * (wide_rows.indices > 1)
    Path("rows.svm").write_text(format_libsvm(wide_rows, np.arange(150)))
    used_features = sorted({*np.concatenate([tree.feature for tree in narrow.trees]).tolist()} - {-1})
    names = [WIDE_NAMES[index] for index in used_features]
    raw = compute_reference_scores(narrow, rows)[:, 0]
    assert len(used_features) < len(FEATURES)

    text = run_cli("predict wide.json rows.svm --raw --contributions --keep column_0")
    table = pd.read_csv(io.StringIO(text))
    assert list(table) == ["column_0", "raw", *names, "bias"] and np.array_equal(table.raw, raw)
    assert np.array_equal(table[names], narrow.contributions(rows)[:, used_features])
    error = json.loads(run_cli("evaluate wide.json rows.svm --metric mae --json"))["mae"]
    assert error == pytest.approx(np.abs(raw - np.arange(150)).mean())

    summary = json.loads(run_cli("inspect wide.json --json"))
    assert {entry["feature"] for entry in summary["importance"]} == set(names)
    assert summary["unused_features"] == WIDE_FEATURE_COUNT - len(used_features)
    assert f"{WIDE_FEATURE_COUNT:,} ({len(used_features)} numeric, and" in run_cli("inspect wide.json")
    run_cli("report wide.json rows.svm -o wide.html")
    assert "Partial dependence" in Path("wide.html").read_text()

    run_cli("export wide.json --format lightgbm -o wide.txt")
    run_cli("export wide.json --format onnx -o wide.onnx")
    assert json.loads(Path("wide.txt.codes.json").read_text())["features"] == names
    assert lightgbm.Booster(model_file="wide.txt").predict(rows[:, used_features]) == pytest.approx(raw)
    [scores] = onnxruntime.InferenceSession("wide.onnx").run(["raw"], {"features": rows[:, used_features]})
    assert scores[:, 0] == pytest.approx(raw)


def test_a_wide_table_trains_resumes_and_cross_validates(run_cli):
    matrix, target = make_sparse_table(600, 2**20)
    Path("rows.svm").write_text(format_libsvm(matrix, target))
    Path("wide.yaml").write_text("data: {train: rows.svm, target: 0}\nmodel: {rounds: 6}\noutput: wide.json")
    model = mpigbdt.train("wide.yaml")
    expected_bytes = Path("wide.json").read_bytes()
    assert len(expected_bytes) < 50_000 and np.std(model.predict(matrix) - target) < np.std(target) / 2
    with pytest.raises(mpigbdt.Stopped):
        run_cli("train wide.yaml run.time_limit=0")
    mpigbdt.train("wide.yaml")
    assert Path("wide.json").read_bytes() == expected_bytes and not list(Path().glob("wide.checkpoint*"))
    assert json.loads(run_cli("cv wide.yaml --json"))["mean"]["rmse"] < np.std(target) / 2
    with raises_input_error("it is from other data"):
        run_cli("train wide.yaml --continue data.ignore=[5]")
