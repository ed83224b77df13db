import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

from mpigbdt.dataset.schema import Feature
from mpigbdt.errors import InputError
from tests.support.model_consumers import (
    export_to_lightgbm,
    run_onnx_export,
)
from tests.support.random_models import (
    BOUNDARY_VALUES,
    OBJECTIVES,
    make_random_model,
    make_random_rows,
    with_roles,
)

LIGHTGBM_SAFE_VALUES = BOUNDARY_VALUES[np.abs(BOUNDARY_VALUES) > 1e-30]
HIGH_CARDINALITY_FEATURES = (
    Feature("x"),
    Feature("id", "categorical", tuple(f"n{index}" for index in range(5000))),
)
MODEL_OPTIONS = [
    *({"objective": name} for name in OBJECTIVES),
    {"leaves": 400},
    {"leaves": 2000, "is_chain": True, "rounds": 2},
    {"leaves": 20, "features": HIGH_CARDINALITY_FEATURES},
    {"leaves": 2, "rounds": 30, "objective": "softmax"},
    {"leaves": 1, "objective": "softmax"},
    {"rounds": 0, "objective": "logistic"},
]


@pytest.mark.parametrize(
    "model_options",
    [options for options in MODEL_OPTIONS if options.get("objective") != "normal"],
    ids=lambda model_options: str(model_options)[:50],
)
def test_lightgbm_predicts_the_same(model_options, tmp_path):
    model = make_random_model(boundary_values=LIGHTGBM_SAFE_VALUES, **model_options)
    rows = make_random_rows(500, features=model.schema.features, boundary_values=LIGHTGBM_SAFE_VALUES)
    booster = export_to_lightgbm(model, tmp_path)
    expected = model.predict(rows, codes=True)
    assert booster.predict(rows) == pytest.approx(
        expected[:, 1] if len(model.classes) == 2 else expected, 1e-12
    )
    assert booster.predict(rows, raw_score=True) == pytest.approx(
        model.predict(rows, raw=True, codes=True), abs=1e-12
    )


@pytest.mark.parametrize("model_options", MODEL_OPTIONS, ids=lambda model_options: str(model_options)[:50])
def test_onnxruntime_predicts_the_same(model_options, tmp_path):
    model = make_random_model(**model_options)
    rows = make_random_rows(500, features=model.schema.features)
    predicted, raw = run_onnx_export(model, tmp_path, features=rows)
    assert predicted.squeeze() == pytest.approx(model.predict(rows, codes=True), 1e-9)
    assert raw.squeeze() == pytest.approx(model.predict(rows, raw=True, codes=True), abs=1e-9)


def test_numeric_columns_have_a_range_for_lleaves(tmp_path):
    features = (Feature("a=b"), Feature("when", "datetime"), Feature("c", "categorical", ("p", "q")))
    export_to_lightgbm(
        make_random_model(features=features, boundary_values=[-9.5, 8.0], rounds=20, leaves=50), tmp_path
    )
    header = (tmp_path / "model.txt").read_text().splitlines()
    assert any(line.startswith("feature_infos=[-9.5:8.0] [-9.5:8.0] -1:0:1") for line in header)
    assert "feature_names=a_b when c" in header  # lleaves allows only one = on a line.

    export_to_lightgbm(make_random_model(features=features, rounds=0), tmp_path)
    assert "feature_infos=[0.0:0.0] [0.0:0.0] -1:0:1" in (tmp_path / "model.txt").read_text()


def test_lightgbm_computes_the_same_contributions(tmp_path):
    model = make_random_model(leaves=60, boundary_values=LIGHTGBM_SAFE_VALUES)
    rows = make_random_rows(100, boundary_values=LIGHTGBM_SAFE_VALUES)
    expected = export_to_lightgbm(model, tmp_path).predict(rows, pred_contrib=True)
    assert model.contributions(rows, codes=True) == pytest.approx(expected, abs=1e-9)


def test_the_first_class_can_be_the_positive_one(tmp_path):
    model = make_random_model(objective="logistic", boundary_values=LIGHTGBM_SAFE_VALUES)
    rows = make_random_rows(50, boundary_values=LIGHTGBM_SAFE_VALUES)
    model = dataclasses.replace(model, schema=dataclasses.replace(model.schema, positive=0))
    assert export_to_lightgbm(model, tmp_path).predict(rows) == pytest.approx(
        model.predict(rows, codes=True)[:, 0]
    )
    assert run_onnx_export(model, tmp_path, features=rows)[0] == pytest.approx(
        model.predict(rows, codes=True)
    )
    assert json.loads((tmp_path / "model.txt.codes.json").read_text())["positive"] == "no"


def test_names_and_category_codes_are_written_with_the_export(tmp_path):
    names = ["distance, km", "distance; km", "distance,_km", 'x"=\n\\', "价格"]
    features = (*map(Feature, names[:4]), Feature(names[4], "categorical", ("a b", 'c"', "é")))
    model = make_random_model(features=features, boundary_values=LIGHTGBM_SAFE_VALUES)
    booster = export_to_lightgbm(model, tmp_path)
    codes = json.loads((tmp_path / "model.txt.codes.json").read_text())
    assert codes["features"] == names
    assert codes["categories"] == {"价格": {"a b": 0, 'c"': 1, "é": 2}}
    assert len(set(booster.dump_model()["feature_names"])) == 5

    rows = np.column_stack([np.ones((3, 4)), [2, 0, np.nan]])
    frame = pd.DataFrame(rows).assign(last=pd.Categorical(["é", "a b", "new"])).drop(columns=4)
    assert booster.predict(frame) == pytest.approx(model.predict(rows, codes=True))


@pytest.mark.parametrize("levels", [("False", "True"), ("FALSE", "TRUE")])
def test_lightgbm_matches_pandas_booleans(tmp_path, levels):
    model = make_random_model(features=(Feature("paid", "categorical", levels),), rounds=20)
    frame = pd.DataFrame({"paid": pd.Categorical([True, False, None])})
    assert len(set(model.predict(frame, codes=True))) == 3
    assert export_to_lightgbm(model, tmp_path).predict(frame) == pytest.approx(
        model.predict(frame, codes=True)
    )


def test_onnx_takes_offset_and_exposure_as_inputs(tmp_path):
    model = with_roles(make_random_model(objective="poisson"), offset="o", exposure="e")
    rows = make_random_rows(9)
    offset, exposure = np.random.default_rng(0).random((2, 9))
    predicted, _ = run_onnx_export(
        model, tmp_path, features=rows, offset=offset[:, None], exposure=exposure[:, None]
    )
    assert predicted[:, 0] == pytest.approx(model.predict(rows, offset=offset, exposure=exposure, codes=True))


def test_models_that_lightgbm_cannot_express_are_rejected(tmp_path):
    model = with_roles(
        make_random_model(objective="poisson", boundary_values=LIGHTGBM_SAFE_VALUES), exposure="years"
    )
    with pytest.raises(InputError, match="no input for the exposure column 'years'"):
        export_to_lightgbm(model, tmp_path)
    with pytest.raises(InputError, match="within 1e-35 of zero"):
        export_to_lightgbm(make_random_model(boundary_values=[1e-40]), tmp_path)
    assert not list(tmp_path.iterdir())

    rows = make_random_rows(9, boundary_values=LIGHTGBM_SAFE_VALUES)
    rates = export_to_lightgbm(model, tmp_path, without_offset=True).predict(rows)
    assert rates == pytest.approx(model.predict(rows, exposure=1, codes=True))
