"""`convert_params` against the installed LightGBM and XGBoost: their names, defaults and predictions."""

import json
import math
import re
import runpy

import lightgbm
import numpy as np
import pytest
import xgboost

import mpigbdt
from mpigbdt.config.peer_parameters import LIGHTGBM_PARAMETERS, XGBOOST_PARAMETERS
from mpigbdt.config.settings import KEYS
from mpigbdt.conversion.sources import CONVERSIONS
from mpigbdt.errors import InputError
from tests.support.launch import ROOT

ROW_COUNT = 600
ROUND_COUNT = 8
RNG = np.random.default_rng(0)
# With few distinct values, every library has one bin for each, and so the same candidate splits.
FEATURES = RNG.integers(1, 12, (ROW_COUNT, 4)).astype(float)
SIGNAL = np.sin(FEATURES[:, 0]) + 0.2 * FEATURES[:, 1] * (FEATURES[:, 2] > 5) + RNG.normal(0, 0.5, ROW_COUNT)
TARGETS = {
    "number": SIGNAL,
    "count": RNG.poisson(np.exp(0.3 * SIGNAL)).astype(float),
    "binary": (SIGNAL > 1).astype(int),
    "class": np.digitize(SIGNAL, np.quantile(SIGNAL, [0.25, 0.5, 0.75])),
}


def predict_converted(params, source, target):
    """Return the training predictions of the model that is trained with the converted `params`."""
    table = {f"x{index}": column for index, column in enumerate(FEATURES.T)} | {"y": target}
    config = {"data": {"train": table, "target": "y"}, "run": {"threads": 1}, "output": False}
    model = mpigbdt.train(config | {"model": mpigbdt.convert_params(params, source)})
    return model.predict(FEATURES)[:, 1] if len(model.classes) == 2 else model.predict(FEATURES)


def find_xgboost_parameters(node):
    """Return the parameters in all groups of a nested configuration that XGBoost has saved."""
    if isinstance(node, list):
        node = dict(enumerate(node))
    parameters = {}
    for key, child in node.items() if isinstance(node, dict) else ():
        if not str(key).endswith("_param"):
            parameters |= find_xgboost_parameters(child)
        elif not key.endswith("model_param"):  # These groups describe the fitted model.
            parameters |= child
    return parameters


def test_table_has_every_name_and_alias_of_lightgbm():
    expected_names = lightgbm.basic._ConfigAliases._get_all_param_aliases()
    names = {parameter.name: set(parameter.names) for parameter in LIGHTGBM_PARAMETERS}
    assert {name: names.get(name) for name in expected_names} == {
        name: set(aliases) for name, aliases in expected_names.items()
    }


def test_defaults_are_those_that_lightgbm_records():
    booster = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(FEATURES, SIGNAL))
    recorded_params = dict(re.findall(r"^\[(\w+): (.*)\]$", booster.model_to_string(), re.MULTILINE))
    expected_section = mpigbdt.convert_params({}, "lightgbm")
    assert mpigbdt.convert_params(recorded_params) == expected_section | {"metrics": ["mse"]}
    assert mpigbdt.convert_params(lightgbm.LGBMRegressor(objective="l2").get_params()) == expected_section
    assert "objective" not in mpigbdt.convert_params(lightgbm.LGBMClassifier().get_params())


def test_defaults_are_those_that_xgboost_records():
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(FEATURES, SIGNAL), 1)
    recorded_params = find_xgboost_parameters(json.loads(booster.save_config()))
    expected_section = mpigbdt.convert_params({}, "xgboost")
    assert mpigbdt.convert_params(recorded_params) == pytest.approx(expected_section)
    assert mpigbdt.convert_params(xgboost.XGBRegressor().get_params()) == expected_section


@pytest.mark.filterwarnings("ignore")
def test_table_has_every_name_and_objective_of_xgboost():
    conversion_type = CONVERSIONS["xgboost"]
    matrix = xgboost.DMatrix(FEATURES, TARGETS["binary"])
    with pytest.raises(xgboost.core.XGBoostError) as error:
        xgboost.train({"objective": "unknown"}, matrix, 1)
    objectives = set(re.findall(r"Objective candidate: (\S+)", str(error.value)))
    assert objectives == {*conversion_type.objective_by_name, *conversion_type.nearest_objective_by_name}

    expected_names = {*xgboost.XGBRanker().get_params(), *xgboost.get_config()}
    common_params = {"num_class": 2, "quantile_alpha": 0.5, "expectile_alpha": 0.5}
    for params in [{"booster": "gblinear"}, *({"objective": name} for name in objectives)]:
        booster = xgboost.Booster(common_params | params, [matrix])
        expected_names |= find_xgboost_parameters(json.loads(booster.save_config())).keys()
    assert expected_names - conversion_type.index_parameters().keys() == set()


@pytest.mark.parametrize("parameters", [LIGHTGBM_PARAMETERS, XGBOOST_PARAMETERS])
def test_names_are_unique_and_keys_exist(parameters):
    names = [name for parameter in parameters for name in parameter.names]
    assert len(names) == len(set(names))
    assert {parameter.key for parameter in parameters} <= {"", *KEYS}


@pytest.mark.parametrize(
    ("target_kind", "params"),
    [
        ("number", {"max_depth": -1, "reg_alpha": 2, "lambda": 5, "min_split_gain": 3, "min_data": 30}),
        ("number", {"max_depth": 3, "boost_from_average": False, "mc": "0,1,0,0"}),
        ("binary", {"objective": "binary", "min_data": 0, "min_hessian": 6, "num_leaves": 8}),
        ("class", {"objective": "multiclass", "num_class": 4, "min_data": 0, "min_hessian": 9}),
        ("count", {"objective": "poisson", "min_data": 0, "min_hessian": 150, "lambda": 300, "eta": 0.3}),
    ],
)
def test_converted_job_predicts_as_lightgbm(target_kind, params):
    params = params | {"num_trees": ROUND_COUNT, "verbose": -1, "num_threads": 1}
    expected = lightgbm.train(params, lightgbm.Dataset(FEATURES, TARGETS[target_kind])).predict(FEATURES)
    predictions = predict_converted(params, "lightgbm", TARGETS[target_kind])
    tolerance = 0.15 if target_kind == "count" else 0.01  # Our Poisson steps are clipped.
    assert np.abs(predictions - expected).mean() < tolerance * expected.std()


@pytest.mark.filterwarnings("ignore:objective=")
@pytest.mark.parametrize(
    ("target_kind", "params"),
    [
        ("number", {"max_depth": 4, "alpha": 2, "lambda": 5, "gamma": 3, "min_child_weight": 10}),
        ("number", {"grow_policy": "lossguide", "max_leaves": 6, "max_depth": 0, "base_score": 3}),
        ("binary", {"objective": "binary:logistic", "base_score": 0.2, "scale_pos_weight": 3, "eta": 0.2}),
        ("class", {"objective": "multi:softprob", "num_class": 4, "max_depth": 2, "eta": 0.1}),
    ],
)
def test_converted_job_predicts_as_xgboost(target_kind, params):
    matrix = xgboost.DMatrix(FEATURES, TARGETS[target_kind])
    expected = xgboost.train(params | {"nthread": 1}, matrix, ROUND_COUNT).predict(matrix)
    predictions = predict_converted(
        params | {"num_boost_round": ROUND_COUNT}, "xgboost", TARGETS[target_kind]
    )
    tolerance = 0.25 if target_kind == "class" else 0.01  # The softmax hessians agree only on average.
    assert np.abs(predictions - expected).mean() < tolerance * expected.std()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("source", "params", "expected_settings"),
    [
        ("lightgbm", {"subsample": 0.5, "subsample_freq": 1}, {"row_sample": 0.5}),
        ("lightgbm", {"app": "Binary", "task": "Train", "unbalance": "+"}, {"class_weight": "balanced"}),
        ("lightgbm", {"scale_pos_weight": np.float32(4)}, {"class_weight": {1: 4}, "objective": None}),
        ("lightgbm", {"objective": "quantile", "alpha": 0.2}, {"alpha": 0.2, "l1": 0, "calibrate": False}),
        ("lightgbm", {"alpha": 0.2}, {"alpha": None}),
        ("lightgbm", {"objective": "tweedie", "tweedie_variance_power": 1}, {"objective": "poisson"}),
        ("lightgbm", {"objective": "lambdarank", "eval_at": [5, 1]}, {"metrics": ["ndcg@1", "ndcg@5"]}),
        ("lightgbm", {"metric": "None", "n_estimators": np.int64(7)}, {"metrics": None, "rounds": 7}),
        ("lightgbm", {"mc": np.array([0, -1, 1])}, {"monotone": {1: -1, 2: 1}}),
        ("lightgbm", {"metric": "mape"}, {"metrics": ["mape"]}),
        ("xgboost", {"sampling_method": "gradient_based", "subsample": 0.2}, {"sampling_method": "gradient"}),
        ("xgboost", {"monotone_constraints": "(1,0,-1)"}, {"monotone": {0: 1, 2: -1}}),
        ("xgboost", {"monotone_constraints": {"age": -1}}, {"monotone": {"age": -1}}),
        ("xgboost", {"interaction_constraints": "[[0, 1], [2]]"}, {"interactions": [[0, 1], [2]]}),
        ("xgboost", {"objective": "reg:tweedie", "base_score": math.e}, {"base_score": 1}),
        ("xgboost", {"eval_metric": ["rmse", "mae"], "alpha": 0.2}, {"metrics": ["mae", "rmse"], "l1": 0.2}),
        ("xgboost", {"tree_method": "exact", "device": "cuda"}, {"method": "exact", "max_bins": None}),
    ],
)
def test_parameter_is_converted_by_its_meaning(source, params, expected_settings):
    section = mpigbdt.convert_params(params, source)
    assert {key: section.get(key) for key in expected_settings} == expected_settings


@pytest.mark.parametrize(
    ("source", "params", "expected_phrase", "expected_settings"),
    [
        ("lightgbm", {"subsample": 0.5}, "subsample=0.5: LightGBM ignores it", {"row_sample": 1}),
        ("lightgbm", {"subsample": 0.5, "bagging_freq": 5}, "bagging_freq=5", {"row_sample": 0.5}),
        ("lightgbm", {"min_child_samples": 20, "min_data_in_leaf": 5}, "both set", {"min_samples_leaf": 5}),
        ("lightgbm", {"boosting": "goss"}, "top_rate", {"sampling_method": "gradient", "row_sample": 0.3}),
        ("lightgbm", {"metric": "l2,fair"}, "fair has no equal", {"metrics": ["mse"]}),
        ("lightgbm", {"categorical_feature": "name:a,b"}, r"data.categorical to \['a', 'b'\]", {}),
        ("xgboost", {"objective": "count:poisson"}, "only on average", {"objective": "poisson"}),
        ("xgboost", {"missing": -999}, "set data.missing", {}),
        ("xgboost", {"colsample_bylevel": 0.5, "colsample_bynode": 0.5}, "level", {"feature_sample": 0.25}),
    ],
)
def test_different_effect_gets_a_warning(source, params, expected_phrase, expected_settings):
    with pytest.warns(UserWarning, match=expected_phrase):
        section = mpigbdt.convert_params(params, source)
    assert {key: section[key] for key in expected_settings} == expected_settings


@pytest.mark.parametrize("source", CONVERSIONS)
def test_every_unsupported_parameter_is_an_error_or_a_warning(source):
    default_section = mpigbdt.convert_params({}, source)
    for parameter in CONVERSIONS[source].parameters:
        if parameter.handling == "unsupported":
            default = parameter.default
            value = not default if isinstance(default, bool) else 2
            name = parameter.names[-1]
            with pytest.raises(InputError, match=f"{name}=.* has no equal"):
                mpigbdt.convert_params({name: value}, source)
            with pytest.warns(UserWarning, match=f"dropped: {name}="):
                assert mpigbdt.convert_params({name: value}, source, errors="warn") == default_section


@pytest.mark.parametrize(
    ("source", "params", "expected_phrase"),
    [
        ("lightgbm", {"num_leafs": 3}, "no parameter num_leafs; did you mean 'num_leaf'"),
        ("lightgbm", {"num_leaves": "many"}, "num_leaves should be an integer, not 'many'"),
        ("lightgbm", {"n_estimators": 5, "num_round": 6}, "n_estimators=5 and num_round=6 set the same"),
        ("lightgbm", {"objective": "huber"}, "objective='huber' has no equal"),
        ("lightgbm", {"objective": len}, "pass the function as model.objective"),
        ("lightgbm", {"metric": "fair", "early_stopping": 5}, "fair decides early stopping"),
        ("lightgbm", {"colsample_bytree": 2}, "colsample_bytree=2.0 is invalid"),
        ("xgboost", {"eta": 0.1, "learning_rate": 0.2}, "set the same parameter"),
        ("xgboost", {"objective": "binary:logistic", "base_score": 1}, "not a possible prediction"),
        ("xgboost", {"interaction_constraints": [1, 2]}, "should hold lists of features"),
        ("xgboost", {"missing": 0}, "missing='0' has no equal"),
        ("catboost", {}, 'pass source="lightgbm" or source="xgboost"'),
        (None, {"max_depth": 3}, "could be LightGBM's or XGBoost's"),
        (None, "train.conf", "params should be a dict"),
    ],
)
def test_invalid_parameters_are_rejected(source, params, expected_phrase):
    with pytest.raises(InputError, match=re.escape(expected_phrase)):
        mpigbdt.convert_params(params, source)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("source", CONVERSIONS)
def test_value_of_any_type_gives_a_section_or_an_input_error(source):
    values = [-1, 0, 1e300, math.nan, True, "x", "[", [["a"]], {"a": [1]}, np.ones((2, 2)), len]
    section_count = 0
    for parameter in CONVERSIONS[source].parameters:
        for value in values if parameter.handling == "converted" else ():
            try:
                section_count += "rounds" in mpigbdt.convert_params({parameter.name: value}, source, "warn")
            except InputError as error:
                assert parameter.name in str(error)
    assert section_count


def test_parameter_table_in_the_docs_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "migration_reference.py"))
    assert script["render_page"]() == script["PAGE_PATH"].read_text(encoding="utf-8")


def test_converted_goss_job_is_as_accurate_as_lightgbm():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8000, 4))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + rng.normal(size=len(x)) / 3
    params = {"data_sample_strategy": "goss", "num_iterations": 40, "num_threads": 1, "verbose": -1}
    with pytest.warns(UserWarning, match="top_rate"):
        settings = mpigbdt.convert_params(params, source="lightgbm")
    estimator = mpigbdt.Regressor(**settings).fit(x[:6000], y[:6000])
    peer_model = lightgbm.train(params, lightgbm.Dataset(x[:6000], y[:6000]))
    error, peer_error = (np.std(model.predict(x[6000:]) - y[6000:]) for model in (estimator, peer_model))
    assert error == pytest.approx(peer_error, rel=0.05)
