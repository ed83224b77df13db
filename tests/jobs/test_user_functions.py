"""Metric functions, and objective functions with several outputs."""

import threading

import numpy as np
import pytest
from scipy.special import expit, softmax

import mpigbdt
from mpigbdt.jobs.evaluate import select_metrics
from mpigbdt.model.file import to_document
from tests.io.test_frame_source import get_local_row_slice, get_mpi_comm, make_frame_config
from tests.jobs.test_python_inputs import FIXED_SETTINGS, MULTICLASS_FRAME, differentiate_log_loss
from tests.support.data_files import raises_input_error
from tests.support.sample_tables import make_churn_frame, make_houses_frame

pytestmark = pytest.mark.multi_rank

HOUSES = make_houses_frame().drop(columns="id")
STOPPING_SETTINGS = {"rounds": 100, "learning_rate": 0.6, "early_stopping_rounds": 3}
ZERO_START_SETTINGS = FIXED_SETTINGS | {"base_score": 0}


def root_error(target, prediction, weight):
    assert threading.current_thread() is threading.main_thread()
    return np.sqrt(np.average((target - prediction) ** 2, weights=weight))


def negated_error(target, prediction, weight):
    prediction -= target
    target[:] = 0
    return -root_error(target, prediction, weight)


negated_error.greater_is_better = True


def differentiate_softmax(target, score):
    class_count = score.shape[1]
    probability = softmax(score, axis=1)
    hessian = probability * (1 - probability) * class_count / (class_count - 1)
    return probability - np.eye(class_count)[target], hessian


def train(table, target="price", model=(), **data):
    return mpigbdt.train(make_frame_config(table, target, model, **data))


@pytest.mark.parametrize("function", [root_error, negated_error])
def test_a_metric_function_stops_at_the_round_of_the_built_in_metric(data_files, function):
    table = HOUSES.iloc[get_local_row_slice(data_files.comm)]
    data = {"valid_fraction": 0.3, "weight": "area"}
    expected = train(table, model=STOPPING_SETTINGS | {"metrics": "rmse"}, **data)
    config = make_frame_config(table, model=STOPPING_SETTINGS | {"metrics": [function, "gini"]}, **data)
    config["output"] = data_files.directory / "model.json"
    with pytest.raises(mpigbdt.Stopped):
        mpigbdt.train(config | {"run": {"time_limit": 0}})
    mpigbdt.train(config)
    model = mpigbdt.load(config["output"])
    assert 1 < model.rounds == expected.rounds < 90
    assert np.array_equal(model.predict(HOUSES), expected.predict(HOUSES))
    curve = model.history["valid"][function.__name__]
    np.testing.assert_allclose(np.abs(curve), expected.history["valid"]["rmse"])
    assert [metric.name for metric in select_metrics(model)][:2] == ["gini", "rmse"]


@pytest.mark.parametrize("run", [{}, {"team_size": 1, "parallel": "rows"}])
def test_a_metric_function_gets_all_rows_in_order(comm, run):
    def rmse(target, prediction, weight):
        return (target == (frame.churn == "yes")) @ weight + prediction.shape[1] / 10

    frame = make_churn_frame()
    for table, target, expected in ((frame, "churn", 300.2), (frame.assign(y=1.0 * frame.months), "y", 7)):
        function = rmse if target == "churn" else lambda *_: 7
        function.__name__ = "rmse"
        config = make_frame_config(table.iloc[get_local_row_slice(comm)], target, {"metrics": function})
        assert mpigbdt.train(config | {"run": run}).history["train"]["rmse"] == [expected] * 4


def test_a_metric_function_can_take_the_queries(comm):
    def query_count(target, prediction, weight, group):
        return 1 + np.count_nonzero(np.diff(group))

    table = HOUSES.assign(query=np.arange(300) % 30)
    model = train(table, "rooms", {"objective": "lambdarank", "metrics": [query_count]}, group="query")
    assert model.history["train"]["query_count"][-1] == 30


@pytest.mark.slow
@pytest.mark.parametrize("run_job", [mpigbdt.train, lambda config: mpigbdt.tune(config, trials=3)])
def test_a_metric_function_chooses_as_the_built_in_metric(comm, run_job):
    settings = {"rounds": "auto", "learning_rate": 0.5}
    expected, model = (
        run_job(make_frame_config(HOUSES, model=settings | {"metrics": metric}) | {"run": {"threads": 2}})
        for metric in ("rmse", root_error)
    )
    assert to_document(model)["trees"] == to_document(expected)["trees"]


def test_cv_reports_a_metric_function(comm):
    config = make_frame_config(HOUSES, model={"metrics": [root_error, "rmse"]}) | {"run": {"threads": 2}}
    result = mpigbdt.cv(config, folds=3)
    assert result.mean["root_error"] == pytest.approx(result.mean["rmse"])


def mse(target, prediction, weight):
    return 0


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (lambda *_: np.nan, "returned NaN"),
        (lambda target, *_: target, "returned an array of shape (300,)"),
        (lambda *_: ("name", 1.0, True), "returned ('name', 1.0, True)"),
        (lambda *_: None, "returned None"),
        ([lambda *_: 0, lambda *_: 1], "two metrics named <lambda>"),
        (mse, "rename the function"),
    ],
)
def test_an_invalid_metric_function_is_rejected_on_every_rank(comm, metrics, message):
    with raises_input_error("model.metrics", message):
        train(HOUSES, model={"metrics": metrics})


@pytest.mark.parametrize("multi_output", ["separate", "shared"])
def test_softmax_as_a_function_predicts_as_the_built_in_one(data_files, multi_output):
    settings = ZERO_START_SETTINGS | {"multi_output": multi_output}
    expected = train(MULTICLASS_FRAME, model=settings, weight="area").predict(MULTICLASS_FRAME)
    table = MULTICLASS_FRAME.iloc[get_local_row_slice(data_files.comm)]
    config = make_frame_config(table, model=settings | {"objective": differentiate_softmax}, weight="area")
    config["output"] = data_files.directory / "model.json"
    with pytest.raises(mpigbdt.Stopped):
        mpigbdt.train(config | {"run": {"time_limit": 0}})
    mpigbdt.train(config)
    np.testing.assert_allclose(mpigbdt.load(config["output"]).predict(MULTICLASS_FRAME), expected, rtol=1e-9)


def test_two_text_labels_give_a_function_the_log_odds(comm):
    frame = make_churn_frame()
    expected = train(frame, "churn", ZERO_START_SETTINGS).predict(frame)
    model = train(frame, "churn", ZERO_START_SETTINGS | {"objective": differentiate_log_loss})
    np.testing.assert_allclose(model.predict(frame), expected, rtol=1e-9)


def test_a_classifier_takes_a_function_of_several_classes_or_labels(comm):
    features = HOUSES[["area", "age"]]
    settings = ZERO_START_SETTINGS | {"rounds": 3, "multi_output": "separate", "comm": get_mpi_comm(comm)}
    for function, labels in [
        (differentiate_softmax, HOUSES.area // 16 * 3),
        (differentiate_log_loss, np.stack([HOUSES.area > 90, HOUSES.age > 40], axis=1)),
    ]:
        expected = mpigbdt.Classifier(**settings).fit(features, labels)
        estimator = mpigbdt.Classifier(**settings, objective=function).fit(features, labels)
        np.testing.assert_allclose(estimator.predict_proba(features), expected.predict_proba(features), 1e-9)
        assert np.array_equal(estimator.predict(features), expected.predict(features))


def test_a_function_of_several_targets_ignores_missing_ones(comm):
    def differentiate(target, score):
        assert target.shape == score.shape == (len(score), 2)
        return score - target, np.ones_like(score)

    targets = ["price", "age"]
    settings = ZERO_START_SETTINGS | {"multi_output": "separate", "row_sample": 1, "feature_sample": 1}
    model = train(HOUSES.iloc[get_local_row_slice(comm)], targets, settings | {"objective": differentiate})
    table = HOUSES.dropna()
    expected = train(HOUSES, "age", settings, ignore="price").predict(table)
    np.testing.assert_allclose(model.predict(table)[:, 1], expected, rtol=1e-4)
    settings = {"objective": differentiate, "rounds": "auto", "metrics": "r2", "preset": "fast"}
    assert np.corrcoef(train(HOUSES, targets, settings).predict(HOUSES)[:, 0], HOUSES.price)[0, 1] > 0.9


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y, s: (s[:, 0], s[:, 0]), "gradients of shape"),
        (lambda y, s: (s.T, s.T), "gradients of shape"),
        (lambda y, s: (s, expit(s) * np.nan), "the hessian NaN"),
    ],
)
@pytest.mark.parametrize("target", ["district", ["price", "rooms"]])
def test_invalid_derivatives_of_several_outputs_are_rejected(comm, target, function, message):
    with raises_input_error("objective function", message):
        train(HOUSES, target, {"objective": function})
