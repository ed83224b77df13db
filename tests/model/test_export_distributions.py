"""The exports and the documented predictor of standard deviations, and of quantiles of several targets."""

import dataclasses

import numpy as np
import pytest

from mpigbdt.errors import InputError
from mpigbdt.model.file import to_document
from tests.model.test_export_c import assert_same_bits
from tests.support.model_consumers import load_documented_predictor, run_onnx_export
from tests.support.random_models import make_random_model, make_random_rows, with_roles

pytestmark = pytest.mark.parametrize(("objective", "alpha"), [("normal", 0.9), ("quantile", [0.1, 0.9])])


def make_model_of_three_targets(objective, alpha):
    model = with_roles(make_random_model(objective=objective, rounds=12), target_2="y2", target_3="y3")
    settings = model.settings.model_copy(update={"alpha": alpha, "multi_output": "separate"})
    return dataclasses.replace(model, settings=settings, base_score=(0.1, 0.2, 0.3, 0.0, -0.5, -0.4))


def test_c_and_onnx_predict_the_same(objective, alpha, tmp_path):
    model = make_model_of_three_targets(objective, alpha)
    rows = make_random_rows(200)
    assert_same_bits(model, rows, tmp_path, codes=True)
    predictions, _ = run_onnx_export(model, tmp_path, features=rows)
    assert predictions == pytest.approx(model.predict(rows, codes=True), 1e-9)


@pytest.mark.parametrize("format_name", ["lightgbm", "xgboost"])
def test_other_formats_are_rejected(objective, alpha, format_name, tmp_path):
    with pytest.raises(InputError, match="Export to C or ONNX"):
        make_model_of_three_targets(objective, alpha).export(tmp_path / "model.txt", format=format_name)


def test_the_documented_predictor_gives_the_columns(objective, alpha):
    model = make_model_of_three_targets(objective, alpha)
    document = to_document(model)
    assert document["format_version"] == 3
    rows = make_random_rows(20)
    convert_scores = load_documented_predictor().__globals__["convert_scores"]
    predictions = [
        convert_scores(document, scores) for scores in model.predict(rows, True, codes=True).tolist()
    ]
    assert np.array(predictions) == pytest.approx(model.predict(rows, codes=True), 1e-12)
