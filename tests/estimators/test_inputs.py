"""Estimators pass masks, labels and types to the common input path, and score by their objective."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from sklearn.base import clone
from sklearn.metrics import d2_pinball_score, r2_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mpigbdt
from mpigbdt import Classifier, InputError, Regressor

ROW_COUNT = 200
SETTINGS = {"rounds": 8, "learning_rate": 0.5, "max_depth": 3}
X = np.random.default_rng(0).random((ROW_COUNT, 3))
y = 10 * X[:, 0] + 3 * X[:, 1]
IS_MASKED = np.arange(ROW_COUNT) % 5 == 0


def create_regressor(**settings):
    return Regressor(**SETTINGS | settings, threads=1)


def create_classifier(**settings):
    return Classifier(**SETTINGS | settings, threads=1)


def mask_rows(values, hidden_value):
    """Return `values` masked at `IS_MASKED`, with `hidden_value` under the mask."""
    return np.ma.array(np.where(IS_MASKED, hidden_value, values), mask=IS_MASKED)


@pytest.mark.parametrize("labels", [["a", "b", 0], [2, 0, 1], [0, 1, 2], [("a", 1), ("a", 2), ("b", 1)]])
def test_labels_that_are_not_strings_are_matched_by_label(labels):
    frame = pd.DataFrame(X, columns=labels)
    reordered = frame.iloc[:, ::-1]
    estimator = create_regressor().fit(frame, y, eval_set=(reordered, y))
    expected = estimator.predict(X)
    assert r2_score(y, expected) > 0.95
    assert estimator.model_.history["valid"]["rmse"][-1] == pytest.approx(np.std(y - expected), rel=0.01)
    assert np.array_equal(estimator.predict(reordered), expected)
    assert np.array_equal(estimator.model_.predict(reordered), expected)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("labels", [["a", "b", 0], ["a", "b", "c"]])
def test_other_labels_are_rejected(labels):
    estimator = create_regressor().fit(pd.DataFrame(X, columns=labels), y)
    with pytest.raises(InputError, match="X has the columns 'b', 'a', '7', but fit had 'a', 'b'"):
        estimator.predict(pd.DataFrame(X, columns=["b", "a", 7]))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("names", [["c", "b", "a"], ["C", "B", "A"]])
def test_an_array_has_the_column_order_of_the_last_fit(names):
    initial = create_regressor().fit(pd.DataFrame(X, columns=["a", "b", "c"]), y)
    reordered = pd.DataFrame(X[:, ::-1], columns=names)
    continued = create_regressor(init_model=initial).fit(reordered, y)
    assert np.array_equal(continued.predict(reordered.to_numpy()), continued.predict(reordered))
    assert continued.score(reordered, y) > 0.95
    assert continued.feature_importances_.argmax() == 2


def test_targets_are_matched_by_label():
    targets = pd.DataFrame({"u": y, "v": 100 - 50 * X[:, 2]})
    reordered = targets[["v", "u"]]
    initial = create_regressor().fit(X, targets, eval_set=(X, reordered))
    assert (
        initial.model_.history["valid"]
        == create_regressor().fit(X, targets, eval_set=(X, targets)).model_.history["valid"]
    )
    assert initial.score(X, reordered) == initial.score(X, targets) > 0.8
    continued = create_regressor(init_model=initial).fit(X, reordered)
    assert r2_score(reordered, continued.predict(X)) > initial.score(X, targets)


def test_integer_labels_are_matched_to_those_of_init_model():
    frame = pd.DataFrame(X)
    targets = pd.DataFrame({0: y, 1: 100 - 50 * X[:, 2]})
    initial = create_regressor().fit(frame, targets)
    expected = create_regressor(init_model=initial).fit(frame, targets).predict(frame)
    continued = create_regressor(init_model=initial).fit(frame[[2, 0, 1]], targets[[1, 0]])
    assert np.array_equal(continued.predict(frame), expected[:, ::-1])


def test_alpha_is_inherited_and_may_not_differ_from_that_of_init_model():
    initial = create_regressor(objective="quantile", alpha=0.1).fit(X, y)
    assert create_regressor(init_model=initial).fit(X, y).model_.settings.alpha == 0.1
    with pytest.raises(InputError, match=r"model.alpha is 0.9, but that of model.init_model is 0.1"):
        create_regressor(init_model=initial, alpha=0.9).fit(X, y)


def test_a_search_over_a_cox_model_maximises_concordance():
    generator = np.random.default_rng(1)
    time = generator.exponential(np.exp(-5 * X[:, 0]))
    event = generator.random(ROW_COUNT) < 0.8
    search = GridSearchCV(create_regressor(), {"min_samples_leaf": [45, 5]}, cv=2, error_score="raise")
    with pytest.warns(UserWarning, match="treats every time as uncensored"):
        assert search.fit(X, time, event=event).best_score_ > 0.7
    with sklearn.config_context(enable_metadata_routing=True):
        assert search.fit(X, time, event=event).best_score_ > 0.7
    assert search.best_params_ == {"min_samples_leaf": 5}


@pytest.mark.parametrize("objective", ["cox", "aft"])
def test_a_survival_score_is_the_concordance_metric(objective):
    time = np.random.default_rng(1).exponential(np.exp(-5 * X[:, 0]))
    estimator = create_regressor(objective=objective, metrics=["concordance"])
    estimator.fit(X, time, event=~IS_MASKED, eval_set=(X, time, ~IS_MASKED))
    expected = estimator.model_.history["valid"]["concordance"][-1]
    assert estimator.score(X, time, event=~IS_MASKED) == pytest.approx(expected)


@pytest.mark.parametrize("alpha", [0.9, [0.1, 0.5, 0.9]])
def test_a_quantile_score_is_the_explained_pinball_loss(alpha):
    estimator = create_regressor(objective="quantile", alpha=alpha).fit(X, y)
    columns = estimator.predict(X).reshape(ROW_COUNT, -1).T
    weight = 1 + X[:, 2]
    scores = [
        d2_pinball_score(y, column, sample_weight=weight, alpha=quantile)
        for column, quantile in zip(columns, np.ravel(alpha), strict=True)
    ]
    assert estimator.score(X, y, weight) == pytest.approx(np.mean(scores))


@pytest.mark.parametrize("dtype", [float, int, object])
def test_masked_features_are_missing(dtype):
    values = np.floor(100 * X)
    mask = np.outer(IS_MASKED, [True, False, False])
    masked = np.ma.array(np.where(mask, -999, values).astype(dtype), mask=mask)
    with_nan = np.where(mask, np.nan, values)
    target = np.where(IS_MASKED, 20, y)
    expected = create_regressor().fit(with_nan, target).predict(with_nan)
    estimator = create_regressor().fit(masked, target)
    for table in (with_nan, masked, list(masked)):
        assert np.array_equal(estimator.predict(table), expected)
        assert np.array_equal(estimator.model_.predict(table), expected)


def test_masked_text_is_missing():
    masked = mask_rows(np.where(y > 6, "high", "low"), "hidden")[:, None]
    estimator = create_regressor().fit(masked, y)
    assert estimator.model_.schema.features[0].levels == ("high", "low")
    assert estimator.predict(masked)[0] == estimator.predict(np.array([[None]]))[0]


@pytest.mark.parametrize("dtype", [float, int])
def test_rows_with_a_masked_target_are_dropped_as_by_train(dtype):
    masked = mask_rows(y, -999).astype(dtype)
    data = {"train": {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": masked}, "target": "y"}
    expected = mpigbdt.train({"data": data, "model": SETTINGS, "output": False}).predict(X)
    estimator = create_regressor().fit(X, masked)
    assert np.array_equal(estimator.predict(X), expected)
    assert estimator.score(X, masked) == pytest.approx(r2_score(masked.compressed(), expected[~IS_MASKED]))


def test_a_masked_label_is_not_a_class():
    masked = mask_rows(1 * (X[:, 0] > 0.5), -999)
    estimator = create_classifier().fit(X, masked)
    assert estimator.classes_.tolist() == [0, 1]
    assert estimator.score(X, masked) == 1
    indicators = np.ma.stack([masked, 1 * (X[:, 1] > 0.5)], axis=1)
    assert create_classifier().fit(X, indicators).score(X, indicators) == 1


def test_labels_that_are_all_masked_are_rejected():
    with pytest.raises(InputError, match="every label of y is masked"):
        create_classifier().fit(X, np.ma.masked_all(ROW_COUNT, int))


def test_a_masked_exposure_is_rejected():
    data = {"train": {"x": X[:, 0], "hours": 1 + X[:, 1], "y": y}, "target": "y", "exposure": "hours"}
    model = mpigbdt.train({"data": data, "model": SETTINGS, "output": False})
    with pytest.raises(InputError, match="but it is missing"):
        model.predict(X[:, :1], exposure=mask_rows(1.0, 5.0))


def test_targets_of_other_types_are_scored_as_their_numbers():
    seconds = (100 * y).astype(int)
    expected = create_regressor().fit(X, seconds).score(X, seconds)
    for target in (pl.Series(seconds, dtype=pl.Int128), (1000 * seconds).astype("timedelta64[ms]")):
        assert create_regressor().fit(X, target).score(X, target) == expected


def test_a_masked_weight_is_rejected():
    with pytest.raises(InputError, match=r"the weight must be a number .* but it is missing"):
        create_regressor().fit(X, y, sample_weight=mask_rows(1.0, 5.0))


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(["a", "b", pd.NA, "a"], dtype="string"),
        pd.Series([True, False, pd.NA, True], dtype="boolean"),
        pd.Series([0, 1, pd.NA, 0], dtype=object),
        pl.Series(["a", "b", None, "a"]),
        ["a", "b", np.nan, "a"],
    ],
)
def test_every_null_label_is_rejected_as_nan_is(labels):
    with pytest.raises(InputError, match="Input y contains NaN"):
        create_classifier().fit(X[:4], labels)


def test_na_among_several_targets_is_missing():
    indicators = pd.DataFrame(X[:, :2] > 0.5).astype("boolean")
    indicators.loc[IS_MASKED, 0] = pd.NA
    expected = create_classifier().fit(X, indicators.astype(float)).predict_proba(X)
    assert np.array_equal(create_classifier().fit(X, indicators).predict_proba(X), expected)


def test_clone_keeps_metadata_requests_and_shares_init_model():
    initial = create_regressor().fit(X, y)
    assert clone(create_regressor(init_model=initial)).init_model is initial
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = create_regressor().set_fit_request(sample_weight=True)
        estimator.set_score_request(sample_weight=False)
        cloned = pickle.loads(pickle.dumps(clone(estimator)))
        assert cloned.get_metadata_routing().fit.requests["sample_weight"] is True
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), estimator)
        scores = cross_val_score(pipeline, X, y, cv=2, params={"sample_weight": 1 + X[:, 2]})
    assert scores.min() > 0.8


def test_class_weight_may_list_an_absent_class_if_it_lists_all_present_ones():
    labels = 1 * (y > 6)
    expected = create_classifier(class_weight={0: 1, 1: 2}).fit(X, labels).predict_proba(X)
    weights = {0: 1, 1: 2, 2: 9}
    assert np.array_equal(create_classifier(class_weight=weights).fit(X, labels).predict_proba(X), expected)
    data = {"train": np.column_stack([labels, X]), "target": 0}
    model = mpigbdt.train({"data": data, "model": SETTINGS | {"class_weight": weights}, "output": False})
    assert model.predict(X) == pytest.approx(expected)
    with pytest.raises(InputError, match="'2' is not among the classes"):
        create_classifier(class_weight={1: 2, 2: 9}).fit(X, labels)


def test_lone_surrogates_in_labels_and_column_names():
    labels = np.where(X[:, 0] > 0.5, "a\udc80", "b")
    assert create_classifier().fit(X, labels).predict(X).tolist() == labels.tolist()
    with pytest.raises(InputError, match="has a lone surrogate"):
        create_regressor().fit({"a\udc80": X[:, 0]}, y)
