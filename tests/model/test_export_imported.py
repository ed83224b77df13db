"""Imported models export again, and exported models import again."""

import numpy as np
import pytest
import xgboost

import mpigbdt
from tests.model.test_export_c import assert_same_bits
from tests.model.test_export_xgboost import (
    SEPARABLE_VALUES,
    TOLERANCE,
    assert_same_predictions,
    export_to_xgboost,
)
from tests.support.foreign_models import load_booster, make_matrix, make_target, train_lightgbm, train_xgboost
from tests.support.model_consumers import export_to_lightgbm
from tests.support.random_models import make_random_model, make_random_rows, with_derived_features


@pytest.mark.parametrize(
    ("train_booster", "parameters"),
    [
        (train_lightgbm, {"objective": "regression", "zero_as_missing": True}),
        (train_lightgbm, {"objective": "binary", "sigmoid": 0.7}),
        (train_lightgbm, {"objective": "multiclassova"}),
        (train_xgboost, {"objective": "count:poisson"}),
        (train_xgboost, {"objective": "multi:softprob"}),
    ],
)
def test_imported_models_export_to_every_format(train_booster, parameters, tmp_path):
    rng = np.random.default_rng(0)
    rows = make_matrix(rng)
    categorical_features = [3] if train_booster is train_lightgbm else ["q", "q", "q", "c"]
    target = make_target(rng, rows, parameters["objective"])
    booster = train_booster(parameters, rows, target, categorical_features)
    model = load_booster(booster, tmp_path)
    rows[:4, :3] = [[0], [1e-40], [np.nan], [-1e-30]]
    assert_same_bits(model, rows, tmp_path, codes=True)
    assert_same_predictions(model, rows, tmp_path)

    expected = model.contributions(rows, codes=True).reshape(len(rows), -1)
    if not model.derived:
        matrix = xgboost.DMatrix(model.matrix(rows, format="xgboost", codes=True))
        contributions = export_to_xgboost(model, tmp_path).predict(matrix, pred_contribs=True)
        np.testing.assert_allclose(contributions.reshape(expected.shape), expected, **TOLERANCE)
    if not model.objective.parts:
        scores = export_to_lightgbm(model, tmp_path).predict(model.matrix(rows, codes=True), raw_score=True)
        np.testing.assert_allclose(scores, model.predict(rows, raw=True, codes=True), atol=1e-12)


@pytest.mark.parametrize("objective", ["poisson", "logistic", "softmax"])
def test_an_xgboost_export_imports_again(objective, tmp_path):
    model = with_derived_features(make_random_model(objective=objective))
    rows = make_random_rows(300, 0, model.schema.features, SEPARABLE_VALUES)
    export_to_xgboost(model, tmp_path)
    matrix = model.matrix(rows, format="xgboost", codes=True)
    predictions = mpigbdt.load(tmp_path / "xgboost.json").predict(matrix, codes=True)
    np.testing.assert_allclose(predictions, model.predict(rows, codes=True), **TOLERANCE)
