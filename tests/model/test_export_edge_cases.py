"""Exports agree with `predict` on extreme numbers and on unusual tokens for levels."""

import dataclasses
import itertools
import tomllib

import numpy as np
import pandas as pd
import pytest

import mpigbdt
from mpigbdt.dataset.derived import ARITHMETIC_FORMULAS, CALENDAR_FORMULAS, DerivedFeature
from mpigbdt.dataset.schema import Feature
from mpigbdt.model.export.onnx import MIN_ONNXRUNTIME_VERSION
from mpigbdt.model.tree import LEAF, Tree
from tests.support.launch import ROOT
from tests.support.model_consumers import (
    export_to_lightgbm,
    run_onnx_export,
)
from tests.support.random_models import make_random_model

MAGNITUDES = [0.0, 5e-324, 1e-310, 1e-46, 1e-36, float(np.float32(1e-35)), 1.1e-35, 0.1, 1.0, 86_400.0]
MAGNITUDES += [2.0**53 + 2, 1e22, 1e39, 1.7e308, np.inf]
EXTREME_VALUES = [np.nan, *MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)]


def assert_exports_equal_predict(model, table, output_directory, codes=False):
    """Assert that both exports of `model` give the raw scores of `predict` for `table`."""
    expected = model.predict(table, raw=True, codes=codes)
    _, raw_scores = run_onnx_export(
        model, output_directory, features=model.matrix(table, "onnx", codes=codes)
    )
    np.testing.assert_allclose(raw_scores[:, 0], expected, rtol=0, atol=1e-9)
    booster = export_to_lightgbm(model, output_directory)
    raw_scores = booster.predict(model.matrix(table, codes=codes), raw_score=True, num_threads=1)
    np.testing.assert_allclose(raw_scores, expected, rtol=0, atol=1e-9)


def build_threshold_model(features, derived, thresholds):
    """Return a model with one split at each of `thresholds` on its last feature or derived feature."""
    feature_index = len(features) + len(derived) - 1
    trees = [
        Tree(
            feature=np.array([feature_index, LEAF, LEAF], np.int32),
            threshold=np.array([threshold, 0.0, 0.0]),
            missing_left=np.array([index % 2 == 1 and threshold < np.inf, False, False]),
            left=np.array([1, LEAF, LEAF], np.int32),
            value=np.array([0.0, 0.0, 1.0 + index]),
            gain=np.array([1.0, 0.0, 0.0]),
            cover=np.array([2.0, 1.0, 1.0]),
            count=np.array([2, 1, 1]),
            categories={},
        )
        for index, threshold in enumerate(thresholds)
    ]
    return dataclasses.replace(make_random_model(features=features), trees=trees, derived=derived)


def test_trained_ratio_with_a_negative_zero_divisor(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"a": random.uniform(1, 9, 600), "b": np.round(random.normal(size=600) * 3)})
    target = np.clip(table.a / (table.b + 0.0), -3, 3)
    settings = {"rounds": 10, "max_depth": 3, "derive": ["pairs"]}
    model = mpigbdt.train(
        {"data": {"train": table.assign(y=target), "target": "y"}, "model": settings, "output": False}
    )
    assert "ratio" in {feature.operation for feature in model.derived}
    assert np.signbit(table.b[table.b == 0]).any()
    assert_exports_equal_predict(model, table, tmp_path)


@pytest.mark.parametrize("operation", [None, *ARITHMETIC_FORMULAS])
def test_extreme_values_take_the_same_branches(operation, tmp_path):
    thresholds = [0.0, -0.0, 1.1e-35, -1.1e-35, 0.1, 1.0, -1.0, 1e39, -1e39, 1.7e308, -1.7e308, np.inf]
    derived = (DerivedFeature(operation, (0, 1)),) if operation else ()
    model = build_threshold_model((Feature("a"), Feature("b")), derived, thresholds)
    matrix = np.array(list(itertools.product(EXTREME_VALUES, repeat=2)))
    assert_exports_equal_predict(model, matrix, tmp_path)
    with np.errstate(over="ignore"):
        single_precision = matrix.astype(np.float32)
    assert_exports_equal_predict(model, single_precision, tmp_path)


@pytest.mark.parametrize("operation", CALENDAR_FORMULAS)
def test_extreme_dates_take_the_same_branches(operation, tmp_path):
    thresholds = [*np.arange(32.0), *np.arange(100.5, 1300, 25), 43_200.0, 86_399.5, np.inf]
    model = build_threshold_model(
        (Feature("date", "datetime"),), (DerivedFeature(operation, (0,)),), thresholds
    )
    midnights = 86_400.0 * np.arange(-800, 800)
    large = 10 ** np.random.default_rng(0).uniform(10, 25, 500)
    seconds = np.concatenate([EXTREME_VALUES, midnights, np.nextafter(midnights, -np.inf), large, -large])
    assert_exports_equal_predict(model, seconds[:, None], tmp_path)


@pytest.mark.parametrize("kind", ["categorical", "ordinal", "derived"])
def test_invalid_codes_are_missing(kind, tmp_path):
    features = (Feature("c", "ordinal" if kind == "ordinal" else "categorical", ("1", "2", "3")),)
    if kind == "categorical":
        model = make_random_model(features=features, rounds=20)
    else:
        counts = DerivedFeature("count", (0,), keys=np.arange(4), values=np.array([3.0, 1.0, 2.0, 1.0]))
        model = build_threshold_model(
            features, (counts,) if kind == "derived" else (), [0.5, 1.5, 2.5, np.inf]
        )
    invalid_codes = [np.nan, -1, -2, -0.5, 1.5, 3, 4, 65_536, 1e39, np.inf, -np.inf]
    matrix = np.array([*invalid_codes, -0.0, 0, 1, 2])[:, None]
    assert len(set(model.predict(matrix, codes=True)[: len(invalid_codes)])) == 1
    assert_exports_equal_predict(model, matrix, tmp_path, codes=True)


@pytest.mark.parametrize(
    "categories",
    [
        ["2023_01", "2023_02"],
        ["1_0", "2_0", "10"],
        ["007", "008"],
        ["07", "007", "7"],
        ["1", "2"],
        ["3.1", "3.10"],
        ["1e3", "+1", "x"],
        ["12e999", "inf"],
        ["nan", "NA"],
        ["True", "False"],
        ["True", "1", "maybe"],
        ["\u0661", "\u0662", "\uff13"],
        [1, 20],
        [2**62, 2**62 + 1],
        [0.1, 1e20, -2.0],
        np.array([0.1, 0.7], np.float32),
        [True, False],
    ],
    ids=ascii,
)
def test_lightgbm_matches_the_categories_of_training(categories, tmp_path):
    column = pd.Series(categories).repeat(30).reset_index(drop=True)
    table = pd.DataFrame({"c": column, "y": np.arange(len(column)) // 30 * 10.5})
    data = {"train": table, "target": "y", "categorical": ["c"], "missing": []}
    model = mpigbdt.train(
        {"data": data, "model": {"rounds": 5, "objective": "squared_error"}, "output": False}
    )
    frame = table[["c"]].astype("category")
    expected = model.predict(frame)
    assert len(set(expected)) == len(categories)
    np.testing.assert_allclose(export_to_lightgbm(model, tmp_path).predict(frame, num_threads=1), expected)


@pytest.mark.parametrize(
    "categories",
    [
        ["+1", "+2"],
        [" 5", " 6"],
        ["1e3", "2e3"],
        ["1.0", "2.50"],
        ["1E-3", "-2.5e+04"],
        [" red", "blue "],
        ["true", "FALSE"],
        ["e\u0301", "e"],
    ],
)
def test_exports_match_the_tokens_that_training_normalized(categories, tmp_path):
    table = pd.DataFrame({"c": np.repeat(categories, 30), "y": np.repeat([0.5, 10.5], 30)})
    data = {"train": table, "target": "y", "categorical": ["c"]}
    model = mpigbdt.train(
        {"data": data, "model": {"rounds": 5, "objective": "squared_error"}, "output": False}
    )
    assert len(set(model.predict(table))) == 2
    assert_exports_equal_predict(model, table, tmp_path)
    frame = table[["c"]].astype("category")
    predictions = export_to_lightgbm(model, tmp_path).predict(frame, num_threads=1)
    np.testing.assert_allclose(predictions, model.predict(frame))


def test_lightgbm_export_warns_of_numbers_as_levels_and_limits_their_tokens(tmp_path, capsys):
    levels = tuple(map(str, range(1000)))
    booster = export_to_lightgbm(
        make_random_model(features=(Feature("zip", "categorical", levels),)), tmp_path
    )
    assert "the categories of 'zip' are numbers" in capsys.readouterr().err
    assert "+999" in booster.pandas_categorical[0]
    assert len(booster.pandas_categorical[0]) < 5000


@pytest.mark.parametrize(
    ("levels", "categories"),
    [
        (("007", "008", "009"), [7, 8, 9]),
        (("1", "2", "x"), [1.0, 2.0, 3.0]),
        (("1_0", "2_0", "5"), [10, 20, 5]),
        (("0", "1", "2"), [False, True]),
        (("FALSE", "TRUE", "maybe"), [0, 1]),
        (("1", "2", "3"), ["1", "2", "3"]),
    ],
)
@pytest.mark.parametrize("kind", ["categorical", "ordinal"])
@pytest.mark.filterwarnings("ignore:Constructing a Categorical")
def test_lightgbm_matches_categories_by_value_as_predict_does(kind, levels, categories, tmp_path):
    features = (Feature("c", kind, levels),)
    if kind == "ordinal":
        model = build_threshold_model(features, (), [0.5, 1.5, 1.0, 0.0, np.inf])
    else:
        model = make_random_model(features=features, rounds=20)
    frame = pd.DataFrame({"c": pd.Categorical([*categories, None])})
    booster = export_to_lightgbm(model, tmp_path)
    np.testing.assert_allclose(booster.predict(frame, num_threads=1), model.predict(frame))


@pytest.mark.parametrize(
    "name", ["quantiles", "derived_features", "shared_trees", "leafwise", "several_targets"]
)
def test_onnx_export_takes_zero_rows(name, tmp_path):
    model = mpigbdt.load(ROOT / "tests/checkpoint/version2" / f"{name}.model.json")
    prediction, raw_scores = run_onnx_export(
        model, tmp_path, features=np.empty((0, len(model.feature_names)))
    )
    assert prediction.shape == (0, len(model.classes) or model.output_count)
    assert raw_scores.shape == (0, model.output_count)


def test_the_documented_onnxruntime_is_the_oldest_that_the_tests_run_on(tmp_path, capsys):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert any(line.startswith(f"onnxruntime>={MIN_ONNXRUNTIME_VERSION}") for line in extras["test"])
    make_random_model().export(tmp_path / "model.onnx")
    expected = f"onnxruntime {MIN_ONNXRUNTIME_VERSION} or later"
    assert expected in capsys.readouterr().err
    assert expected in (ROOT / "docs/export.md").read_text()


@pytest.mark.parametrize("format_name", ["tflite", "ONNX", "", None])
def test_unknown_format_is_rejected_and_leaves_the_file(format_name, tmp_path):
    path = tmp_path / "exported"
    path.write_text("previous content")
    with pytest.raises(mpigbdt.InputError, match=f"lightgbm, onnx, c, xgboost, not {format_name!r}"):
        make_random_model().export(path, format=format_name)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "previous content"
