"""Imported models predict and explain as LightGBM and XGBoost do."""

import json

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost

import mpigbdt
from mpigbdt.dataset.derived import ZERO_THRESHOLD
from tests.support.foreign_models import (
    ROW_COUNT,
    load_booster,
    make_matrix,
    make_target,
    train_lightgbm,
    train_xgboost,
)
from tests.support.model_consumers import load_documented_predictor

pytestmark = pytest.mark.filterwarnings("ignore:.*new categories", "ignore:.*deprecated")

LIGHTGBM_OBJECTIVES = [
    *("regression", "regression_l1", "huber", "fair", "mape", "quantile", "poisson", "gamma", "tweedie"),
    *("binary", "cross_entropy", "multiclass", "multiclassova", "lambdarank", "rank_xendcg"),
]
LIGHTGBM_VARIANTS = [
    {},
    {"zero_as_missing": True},
    {"use_missing": False, "boosting": "dart", "drop_rate": 0.5, "skip_drop": 0},
    {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.7, "sigmoid": 0.7},
]
XGBOOST_OBJECTIVES = [
    *("reg:squarederror", "reg:absoluteerror", "reg:pseudohubererror", "reg:squaredlogerror"),
    *("reg:quantileerror", "reg:expectileerror", "count:poisson", "reg:gamma", "reg:tweedie"),
    *("binary:logistic", "binary:logitraw", "reg:logistic", "multi:softprob", "rank:ndcg", "rank:pairwise"),
    *("survival:cox", "survival:aft"),
]
XGBOOST_VARIANTS = [
    {"max_cat_to_onehot": 1},
    {"max_cat_to_onehot": 100, "num_parallel_tree": 2, "subsample": 0.7},
    {"booster": "dart", "rate_drop": 0.5, "grow_policy": "lossguide"},
]
UNUSUAL_CODES = [np.nan, -1, -0.5, 0.5, 2.9, 4, 1000]
TINY_VALUES = [0, -0.0, 1e-40, -1e-40, ZERO_THRESHOLD, -ZERO_THRESHOLD, 1.0000001e-35, -1.0000001e-35, np.nan]


def make_probe_rows(rng, thresholds_by_feature, extra_values=()):
    """Return rows with unusual category codes, tiny values, and values on and next to the thresholds."""
    rows = make_matrix(rng)
    for feature in range(3):
        thresholds = np.array(thresholds_by_feature.get(feature, []), np.float64)
        neighbors = [np.nextafter(thresholds, bound) for bound in (-np.inf, np.inf)]
        values = np.concatenate([thresholds, *neighbors, TINY_VALUES, extra_values])
        rows[::2, feature] = rng.choice(values, ROW_COUNT // 2)
    rows[::3, 3] = rng.choice(UNUSUAL_CODES, len(rows[::3]))
    return rows


def select_positive_class(predictions, expected):
    """Return `predictions` without the negative class, if the peer's `expected` values omit it."""
    return predictions[:, 1] if predictions.ndim > expected.ndim else predictions


@pytest.mark.parametrize("objective", LIGHTGBM_OBJECTIVES)
def test_lightgbm_predictions_and_contributions_match(objective, tmp_path):
    for seed, variant in enumerate(LIGHTGBM_VARIANTS):
        rng = np.random.default_rng([seed, *objective.encode()])
        matrix = make_matrix(rng)
        parameters = {"objective": objective, **variant}
        booster = train_lightgbm(parameters, matrix, make_target(rng, matrix, objective), [3])
        model = load_booster(booster, tmp_path)
        splits = booster.trees_to_dataframe().query("decision_type == '<='")
        thresholds = {
            index: splits.threshold[splits.split_feature == f"Column_{index}"] for index in range(3)
        }
        rows = make_probe_rows(rng, thresholds, [np.inf, -np.inf])

        expected = booster.predict(rows)
        predictions = select_positive_class(model.predict(rows), expected)
        np.testing.assert_allclose(predictions, expected, rtol=1e-12, atol=1e-12)
        # LightGBM's raw scores omit the sigmoid factor, and are a sum over a random forest.
        scale = variant.get("sigmoid", 1) if objective in ("binary", "multiclassova") else 1
        scale /= booster.current_iteration() if variant.get("boosting") == "rf" else 1
        expected = scale * booster.predict(rows, pred_contrib=True)
        np.testing.assert_allclose(model.contributions(rows).reshape(expected.shape), expected, atol=1e-12)
        model.save(tmp_path / "saved.json")
        np.testing.assert_array_equal(
            mpigbdt.load(tmp_path / "saved.json").predict(rows), model.predict(rows)
        )


def check_xgboost_model(booster, rng, directory, has_contributions=True):
    """Assert that the import of `booster` agrees with it, also between adjacent float32 values."""
    model = load_booster(booster, directory)
    thresholds = {}
    for tree in json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]:
        for feature, condition in zip(
            tree["split_indices"], np.float32(tree["split_conditions"]), strict=True
        ):
            midpoint = (float(condition) + float(np.nextafter(condition, np.float32(-np.inf)))) / 2
            thresholds.setdefault(feature, []).extend([condition, midpoint])
    rows = make_probe_rows(rng, thresholds)
    data = xgboost.DMatrix(rows, feature_types=booster.feature_types, enable_categorical=True, nthread=1)

    expected = booster.predict(data, output_margin=True)
    np.testing.assert_allclose(model.predict(rows, raw=True), expected, rtol=2e-6, atol=2e-6)
    if "logitraw" not in booster.save_config():
        expected = booster.predict(data)
        predictions = select_positive_class(model.predict(rows), expected)
        np.testing.assert_allclose(predictions, expected, rtol=2e-6, atol=2e-6)
    if has_contributions:
        expected = booster.predict(data, pred_contribs=True)
        np.testing.assert_allclose(model.contributions(rows), expected, rtol=1e-5, atol=1e-5)
    model.save(directory / "saved.json")
    np.testing.assert_array_equal(mpigbdt.load(directory / "saved.json").predict(rows), model.predict(rows))


@pytest.mark.parametrize("objective", XGBOOST_OBJECTIVES)
def test_xgboost_predictions_and_contributions_match(objective, tmp_path):
    for seed, variant in enumerate(XGBOOST_VARIANTS):
        if objective in ("reg:absoluteerror", "reg:quantileerror") and "num_parallel_tree" in variant:
            continue
        rng = np.random.default_rng([seed, *objective.encode()])
        matrix = make_matrix(rng)
        target = make_target(rng, matrix, objective)
        booster = train_xgboost({"objective": objective, **variant}, matrix, target, ["q", "q", "q", "c"])
        check_xgboost_model(booster, rng, tmp_path)


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
@pytest.mark.parametrize(
    "objective", ["reg:squarederror", "binary:logistic", "multi:softprob", "reg:quantileerror"]
)
def test_xgboost_multiple_outputs_match(objective, strategy, tmp_path):
    rng = np.random.default_rng(0)
    matrix = make_matrix(rng)
    target = make_target(rng, matrix, objective)
    parameters = {"objective": objective, "multi_strategy": strategy}
    if objective == "reg:quantileerror":
        parameters["quantile_alpha"] = [0.45, 0.5, 0.9]
    elif objective != "multi:softprob":
        target = np.column_stack([target, make_target(rng, matrix[::-1], objective)])
    booster = train_xgboost(parameters, matrix, target, ["q", "q", "q", "c"])
    check_xgboost_model(booster, rng, tmp_path, has_contributions=strategy == "one_output_per_tree")


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_xgboost_log_variance_becomes_a_standard_deviation(strategy, tmp_path):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(ROW_COUNT, 3))
    target = matrix[:, 0] + rng.normal(size=ROW_COUNT) * np.exp(matrix[:, 1])
    booster = train_xgboost({"objective": "reg:normal", "multi_strategy": strategy}, matrix, target)
    means, log_variances = booster.inplace_predict(matrix).T
    expected = np.column_stack([means, np.exp(log_variances / 2)])
    load_booster(booster, tmp_path).save(tmp_path / "saved.json")
    np.testing.assert_allclose(mpigbdt.load(tmp_path / "saved.json").predict(matrix), expected, 2e-6, 2e-6)


def test_pruned_xgboost_trees_match(tmp_path):
    rng = np.random.default_rng(0)
    matrix = make_matrix(rng)
    booster = train_xgboost({"tree_method": "exact", "gamma": 5}, matrix, make_target(rng, matrix, ""))
    assert b"2147483647,2147483647" in booster.save_raw("json")
    check_xgboost_model(booster, rng, tmp_path)


def test_best_iteration_applies_as_in_the_class_that_saved_the_model(tmp_path):
    rng = np.random.default_rng(0)
    matrix = make_matrix(rng)
    target = make_target(rng, matrix, "multi")
    estimator = xgboost.XGBClassifier(n_estimators=20, early_stopping_rounds=3, num_parallel_tree=2, n_jobs=1)
    estimator.fit(matrix, target, eval_set=[(matrix, target[::-1])], verbose=False)
    expected = estimator.get_booster().inplace_predict(matrix)
    np.testing.assert_allclose(
        load_booster(estimator.get_booster(), tmp_path).predict(matrix), expected, atol=1e-6
    )
    assert not np.allclose(expected, estimator.predict_proba(matrix))
    predictions = load_booster(estimator, tmp_path).predict(matrix)
    np.testing.assert_allclose(predictions, estimator.predict_proba(matrix), atol=1e-6)


def make_frame(rng):
    """Return a frame with categories of several types among other columns, and a target that uses all."""
    frame = pd.DataFrame(
        {
            "unit price": rng.normal(size=ROW_COUNT),
            "constant": pd.Categorical(["only"] * ROW_COUNT),
            "town": pd.Categorical(rng.choice([" Zug", "Genève", "Bern", None], ROW_COUNT)),
            "count": rng.integers(0, 9, ROW_COUNT),
            "size": pd.Categorical(rng.choice(["S", "M", "L"], ROW_COUNT), ["S", "M", "L"], ordered=True),
            "zone": pd.Categorical(rng.choice([70, -5, 3, 12], ROW_COUNT)),
        }
    )
    effects = [rng.normal(size=5)[frame[name].cat.codes] for name in ("town", "size", "zone")]
    return frame, frame["unit price"] + frame["count"] % 2 + sum(effects)


@pytest.mark.parametrize("categorical_names", ["auto", ["count", "town"]])
def test_lightgbm_pandas_categories_match(categorical_names, tmp_path):
    frame, target = make_frame(np.random.default_rng(0))
    booster = train_lightgbm({}, frame, target, categorical_names)
    model = load_booster(booster, tmp_path)
    frame["town"] = frame["town"].cat.add_categories("Chur").where(frame.index % 7 > 0, "Chur")
    predictions = model.predict(frame.iloc[:, ::-1].astype({"town": object}))
    np.testing.assert_allclose(predictions, booster.predict(frame), atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lightgbm_float32_categories_match(dtype, tmp_path):
    codes = np.arange(ROW_COUNT) % 3
    frame = pd.DataFrame({"dose": pd.Categorical(np.float32([0.1, 0.2, 0.3]).astype(dtype)[codes])})
    booster = train_lightgbm({}, frame, codes)
    np.testing.assert_allclose(load_booster(booster, tmp_path).predict(frame), booster.predict(frame), 1e-12)


def test_xgboost_stored_categories_match(tmp_path):
    frame, target = make_frame(np.random.default_rng(0))
    booster = train_xgboost({"max_cat_to_onehot": 1}, frame, target)
    predictions = load_booster(booster, tmp_path).predict(frame.iloc[:, ::-1].astype({"town": object}))
    np.testing.assert_allclose(predictions, booster.inplace_predict(frame), atol=2e-6)


def test_ambiguous_pandas_categories_are_not_guessed(tmp_path, capsys):
    codes = np.random.default_rng(0).integers(0, 2, (2, ROW_COUNT))
    frame = pd.DataFrame(
        {"flag": codes[0], "size": pd.Categorical.from_codes(codes[1], [5, 1], ordered=True)}
    )
    with pytest.raises(mpigbdt.InputError, match=r"'5'.*belong to 'flag' or to 'size'"):
        load_booster(train_lightgbm({}, frame, codes.sum(axis=0)), tmp_path)
    frame["size"] = frame["size"].cat.rename_categories(["S", "L"])
    booster = train_lightgbm({}, frame, codes.sum(axis=0))
    model = load_booster(booster, tmp_path)
    assert "pass their indices" in capsys.readouterr().err
    np.testing.assert_allclose(model.predict(codes.T), booster.predict(frame), atol=1e-12)


@pytest.mark.parametrize("width", [4, 100_001])
def test_sparse_matrices_follow_the_rule_of_each_library(width, tmp_path):
    rng = np.random.default_rng(0)
    matrix = make_matrix(rng)
    target = make_target(rng, matrix, "")
    is_stored = ~np.isnan(matrix)  # Zeros are stored.
    rows = scipy.sparse.csr_matrix((matrix[is_stored], is_stored.nonzero()), (ROW_COUNT, width))
    booster = train_xgboost({"max_depth": 2, "tree_method": "exact"}, rows, target, rounds=2)
    model = load_booster(booster, tmp_path)
    expected = booster.predict(xgboost.DMatrix(rows))
    np.testing.assert_allclose(model.predict(rows), expected, atol=2e-6)
    np.testing.assert_allclose(model.contributions(rows).sum(axis=1), expected, atol=2e-6)
    booster = train_lightgbm({"zero_as_missing": width == 4}, rows, target)
    np.testing.assert_allclose(
        load_booster(booster, tmp_path).predict(rows), booster.predict(rows), atol=1e-12
    )


def test_lightgbm_models_without_splits_or_objective_match(tmp_path):
    rng = np.random.default_rng(0)
    matrix = make_matrix(rng)
    target = make_target(rng, matrix, "")
    for parameters in (
        {"min_data_in_leaf": ROW_COUNT},
        {"objective": lambda scores, _: (scores - target, np.ones(ROW_COUNT))},
    ):
        booster = train_lightgbm(parameters, matrix, target)
        np.testing.assert_allclose(load_booster(booster, tmp_path).predict(matrix), booster.predict(matrix))


@pytest.mark.parametrize("parameters", [{}, {"zero_as_missing": True}, None])
def test_imported_models_export(parameters, tmp_path):
    import onnxruntime

    rng = np.random.default_rng(0)
    matrix = make_matrix(rng)
    target = make_target(rng, matrix, "")
    if parameters is None:
        model = load_booster(train_xgboost({}, matrix, target, ["q", "q", "q", "c"]), tmp_path)
    else:
        model = load_booster(train_lightgbm(parameters, matrix, target, [3]), tmp_path)
    expected = model.predict(matrix)
    model.export(tmp_path / "export.txt", "lightgbm")
    inputs = model.matrix(matrix)
    np.testing.assert_allclose(lightgbm.Booster(model_file=tmp_path / "export.txt").predict(inputs), expected)
    np.testing.assert_allclose(mpigbdt.load(tmp_path / "export.txt").predict(inputs, codes=True), expected)
    model.export(tmp_path / "export.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "export.onnx")
    outputs = session.run(None, {"features": model.matrix(matrix, "onnx")})
    np.testing.assert_allclose(outputs[0].ravel(), expected)


def test_documented_predictor_reads_saved_imports(tmp_path):
    rng = np.random.default_rng(0)
    matrix = make_matrix(rng)
    target = make_target(rng, matrix, "")
    rows = make_probe_rows(rng, {})
    compute_raw_scores = load_documented_predictor()
    for booster in (
        train_lightgbm({"zero_as_missing": True}, matrix, target, [3]),
        train_xgboost({}, matrix, target, ["q", "q", "q", "c"]),
    ):
        model = load_booster(booster, tmp_path)
        model.save(tmp_path / "saved.json")
        document = json.loads((tmp_path / "saved.json").read_text())
        assert document["format_version"] == 3
        records = np.where(np.isnan(rows), None, rows)
        scores = [
            compute_raw_scores(document, dict(zip(model.feature_names, row, strict=True))) for row in records
        ]
        np.testing.assert_array_equal(np.ravel(scores), model.predict(rows))
