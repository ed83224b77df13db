"""The XGBoost export, loaded by XGBoost and explained by shap."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
import xgboost

import mpigbdt
from mpigbdt.dataset.schema import Feature
from mpigbdt.errors import InputError
from tests.support.launch import ROOT
from tests.support.random_models import (
    BOUNDARY_VALUES,
    OBJECTIVES,
    make_random_model,
    make_random_rows,
    with_derived_features,
    with_roles,
)

FLOAT32_MAX = float(np.finfo(np.float32).max)
SEPARABLE_VALUES = np.array([0.0, 0.1, 1.0, -2.5, 20180130.5])  # A float32 lies between any two of them.
NUMERIC_FEATURES = (Feature("a"), Feature("b"))
TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}


def export_to_xgboost(model, directory, **options):
    """Export `model` to xgboost.json in `directory`, and return it as a booster."""
    model.export(directory / "xgboost.json", format="xgboost", **options)
    return xgboost.Booster({"nthread": 1}, model_file=directory / "xgboost.json")


def make_separable_model_and_rows(**model_options):
    """Return a random model, and rows that float32 can route as it does."""
    model = make_random_model(boundary_values=SEPARABLE_VALUES, **model_options)
    return model, make_random_rows(300, features=model.schema.features, boundary_values=SEPARABLE_VALUES)


def assert_same_predictions(model, rows, directory):
    """Assert that XGBoost predicts as `model` does, for `rows` with level codes."""
    matrix = xgboost.DMatrix(model.matrix(rows, format="xgboost", codes=True), nthread=1)
    expected = model.predict(rows, codes=True)
    if model.objective.task == "binary" and model.output_count == 1:
        expected = expected[:, model.schema.positive]
    np.testing.assert_allclose(export_to_xgboost(model, directory).predict(matrix), expected, **TOLERANCE)


@pytest.mark.parametrize(
    "model_options",
    [
        *({"objective": name} for name in OBJECTIVES if name != "normal"),
        {"leaves": 400},
        {"leaves": 1, "objective": "softmax"},
        {"rounds": 0, "objective": "logistic"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_xgboost_predicts_the_same(model_options, tmp_path):
    assert_same_predictions(*make_separable_model_and_rows(**model_options), tmp_path)


@pytest.mark.parametrize("name", ["quantiles", "derived_features", "shared_trees", "several_targets"])
def test_trained_models_predict_the_same(name, tmp_path):
    model = mpigbdt.load(ROOT / "tests/checkpoint/version2" / f"{name}.model.json")
    assert_same_predictions(
        model, make_random_rows(300, 0, model.schema.features, SEPARABLE_VALUES), tmp_path
    )


@pytest.mark.parametrize("objective", ["quantile", "poisson", "exponential"])
def test_several_outputs_predict_the_same(objective, tmp_path):
    model, rows = make_separable_model_and_rows(objective=objective, rounds=12)
    settings = model.settings.model_copy(update={"multi_output": "separate"})
    schema = model.schema
    if objective == "quantile":
        settings = settings.model_copy(update={"alpha": [0.1, 0.5, 0.9]})
    else:
        schema = with_roles(model, target_2="y2", target_3="y3").schema
        schema = dataclasses.replace(
            schema, classes=(), target_classes=(schema.classes,) * 3 if schema.classes else ()
        )
    model = dataclasses.replace(model, settings=settings, schema=schema, base_score=(0.1, 0.2, 0.3))
    assert_same_predictions(model, rows, tmp_path)


def test_derived_and_ordinal_features_and_a_positive_first_class(tmp_path):
    model = with_derived_features(make_random_model(objective="logistic"))
    model = dataclasses.replace(model, schema=dataclasses.replace(model.schema, positive=0))
    assert_same_predictions(
        model, make_random_rows(300, 0, model.schema.features, SEPARABLE_VALUES), tmp_path
    )


def test_every_float32_is_routed_the_same(tmp_path):
    thresholds = np.array([*BOUNDARY_VALUES, FLOAT32_MAX, -FLOAT32_MAX, float(np.float32(0.1)), 2.0**-149])
    model = make_random_model(features=NUMERIC_FEATURES[:1], rounds=600, leaves=2, boundary_values=thresholds)
    with np.errstate(over="ignore"):
        values = model.forest.threshold.astype(np.float32)
        values = np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)])
    rows = np.unique(np.append(values, np.float32(np.nan)))[:, None]
    predictions = export_to_xgboost(model, tmp_path).inplace_predict(rows)
    np.testing.assert_allclose(predictions, model.predict(rows), atol=5e-5)


def test_matrix_warns_if_float32_cannot_separate_the_thresholds():
    model = make_random_model(features=NUMERIC_FEATURES, rounds=30, boundary_values=[1.7e9 + 1, 1.7e9 + 3])
    with pytest.warns(UserWarning, match="cannot resolve the thresholds of 'b'"):
        model.matrix(np.array([[1.7e9, 1.7e9 + 2]]), format="xgboost")


@pytest.mark.parametrize("kind", ["categorical", "ordinal"])
def test_pandas_categories_are_matched_by_name(kind, tmp_path):
    features = (Feature("a"), Feature("c", kind, ("b", "Z", "é", "a")))
    split_features = features if kind == "categorical" else NUMERIC_FEATURES
    model = make_random_model(features=split_features, rounds=20, boundary_values=[0.0, 1.0, 2.0])
    model = dataclasses.replace(model, schema=dataclasses.replace(model.schema, features=features))
    frame = pd.DataFrame({"a": 0.5, "c": pd.Categorical(["é", "a", "Z", None])})
    predictions = export_to_xgboost(model, tmp_path).predict(xgboost.DMatrix(frame, enable_categorical=True))
    np.testing.assert_allclose(predictions, model.predict(frame), **TOLERANCE)


@pytest.mark.parametrize("objective", ["squared_error", "logistic", "poisson", "softmax"])
def test_shap_gives_the_same_contributions(objective, tmp_path):
    import shap

    model, rows = make_separable_model_and_rows(objective=objective)
    explainer = shap.TreeExplainer(export_to_xgboost(model, tmp_path))
    values = explainer.shap_values(model.matrix(rows, format="xgboost", codes=True))
    expected = np.moveaxis(model.contributions(rows, codes=True), -1, 1)
    np.testing.assert_allclose(values, expected[:, :-1], **TOLERANCE)
    np.testing.assert_allclose(explainer.expected_value, expected[0, -1], **TOLERANCE)


def test_the_file_has_what_the_reader_of_root_needs(tmp_path):
    """ROOT takes strict JSON, one base score and four objectives, and reads only four lists of each tree."""
    model, rows = make_separable_model_and_rows(objective="softmax", features=NUMERIC_FEATURES)
    export_to_xgboost(model, tmp_path)
    learner = json.loads((tmp_path / "xgboost.json").read_text(), parse_constant=pytest.fail)["learner"]
    assert learner["objective"]["name"] == "multi:softprob"
    rows = rows[~np.isnan(rows).any(axis=1)]
    scores = np.full((len(rows), 3), float(learner["learner_model_param"]["base_score"]))
    for row, row_scores in zip(model.matrix(rows, format="xgboost"), scores, strict=True):
        for tree_index, tree in enumerate(learner["gradient_booster"]["model"]["trees"]):
            with np.errstate(over="ignore"):
                conditions = np.float32(tree["split_conditions"])
            node = 0
            while tree["left_children"][node] != -1:
                goes_left = row[tree["split_indices"][node]] < conditions[node]
                node = tree["left_children" if goes_left else "right_children"][node]
            row_scores[tree_index % 3] += conditions[node]
    np.testing.assert_allclose(scores, model.predict(rows, raw=True), **TOLERANCE)


def test_an_exposure_is_rejected_and_can_be_a_base_margin(tmp_path):
    model, rows = make_separable_model_and_rows(objective="poisson")
    model = with_roles(model, exposure="years")
    with pytest.raises(InputError, match="no input for the exposure column 'years'"):
        export_to_xgboost(model, tmp_path)
    assert not list(tmp_path.iterdir())
    years = np.linspace(0.1, 2, len(rows))
    matrix = xgboost.DMatrix(model.matrix(rows, format="xgboost", codes=True), base_margin=np.log(years))
    predictions = export_to_xgboost(model, tmp_path, without_offset=True).predict(matrix)
    np.testing.assert_allclose(predictions, model.predict(rows, exposure=years, codes=True), **TOLERANCE)


def test_a_leaf_beyond_float32_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"tree 0 has a leaf value of magnitude 1e\+40"):
        export_to_xgboost(dataclasses.replace(make_random_model(), base_score=(1e40,)), tmp_path)
