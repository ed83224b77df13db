"""Tests the estimators against scikit-learn's checks and tools, and against `mpigbdt.train`."""

import gc
import logging
import os
import pickle
import signal
import threading

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import mpigbdt
from mpigbdt import Classifier, Ranker, Regressor
from tests.support.launch import run_python
from tests.support.sample_tables import make_churn_frame, make_houses_frame

X = make_houses_frame().drop(columns="price")
y = make_houses_frame().price


@pytest.mark.parametrize("estimator_class", [Regressor, Classifier])
def test_scikit_learn_estimator_checks(estimator_class):
    equivalence_checks = [f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")]
    estimator = estimator_class(rounds=20, threads=1)
    check_estimator(
        estimator, expected_failed_checks=dict.fromkeys(equivalence_checks, "weights are not repeated rows")
    )
    check_dataframe_column_names_consistency(estimator_class.__name__, estimator)


def test_an_estimator_gives_the_trees_of_train_and_predicts_from_any_form():
    settings = {"rounds": 10, "monotone": {1: 1}}
    model = mpigbdt.train(
        {"data": {"train": make_houses_frame(), "target": "price"}, "model": settings, "output": False}
    )
    estimator = pickle.loads(pickle.dumps(Regressor(**settings).fit(X, y)))
    assert "id" not in estimator.model_.feature_names
    assert estimator.feature_importances_[0] == 0 < 0.5 < estimator.feature_importances_[1:3].sum()
    for table in (X, pl.from_pandas(X), X.to_dict("list")):
        assert np.array_equal(estimator.predict(table), model.predict(X))
    with pytest.warns(UserWarning, match="feature names"):
        assert np.array_equal(estimator.predict(X.to_numpy()), model.predict(X))


@pytest.mark.slow
def test_searches_pipelines_calibration_and_importance():
    frame = make_churn_frame()
    features = frame[["months", "charge"]]
    label = frame.churn
    pipeline = make_pipeline(StandardScaler(), Classifier(rounds=10))
    search = GridSearchCV(
        pipeline, {"classifier__max_depth": np.arange(1, 3)}, cv=2, n_jobs=2, error_score="raise"
    )
    assert search.fit(features, label).best_score_ > 0.7
    assert (
        CalibratedClassifierCV(Classifier(rounds=10), cv=2).fit(features, label).score(features, label) > 0.7
    )
    importance = permutation_importance(Regressor(rounds=10).fit(X, y), X, y, n_repeats=1, random_state=0)
    assert X.columns[importance.importances_mean.argmax()] in ("area", "rooms")


@pytest.mark.parametrize(
    "labels", [("NA", "None", "x"), ("1", "1.0", " 1"), ("b", "A", "a"), ("10", "9"), (True, False)]
)
def test_predict_returns_the_original_labels(labels):
    x = np.arange(60)[:, None] % len(labels)
    target = np.array(labels)[x[:, 0]]
    estimator = Classifier(rounds=10).fit(x, target)
    assert estimator.predict(x).tolist() == target.tolist()
    assert estimator.classes_[estimator.predict_proba(x).argmax(axis=1)].tolist() == target.tolist()


def test_an_eval_set_decides_early_stopping():
    valid_frame = make_houses_frame(100, seed=1)
    for eval_set in (
        (valid_frame[X.columns], valid_frame.price),
        [(valid_frame[X.columns], valid_frame.price, np.ones(100))],
    ):
        model = (
            Regressor(rounds=200, learning_rate=0.5, early_stopping_rounds=3)
            .fit(X, y, eval_set=eval_set)
            .model_
        )
        assert model.rounds == np.argmin(model.history["valid"]["rmse"]) + 1 < 100


def test_pickles_may_refer_to_the_classes_by_their_public_path():
    for estimator_class in (Regressor, Classifier, Ranker):
        reference = f"cmpigbdt.estimators\n{estimator_class.__name__}\n.".encode()
        assert pickle.loads(reference) is estimator_class


def test_a_ranker_orders_each_query():
    x = np.random.default_rng(0).random((200, 2))
    group = np.arange(200) % 20
    relevance = (4 * x[:, 0]).astype(int)
    ranker = Ranker(rounds=20).fit(x, relevance, group=group, eval_set=(x[:50], relevance[:50], group[:50]))
    assert ranker.model_.history["valid"]["ndcg@10"][-1] > 0.98
    assert np.corrcoef(ranker.predict(x), relevance)[0, 1] > 0.8


def test_a_wide_sparse_matrix_is_neither_densified_nor_modified():
    rows = np.arange(200)
    values = np.stack([rows % 2, rows % 3], 1).ravel() * 1.0
    columns = np.tile([2_999_999, 5], 200)
    matrix = sparse.csr_array((values, columns, 2 * np.arange(201)), (200, 3_000_000))
    estimator = Regressor(rounds=30, feature_sample=1).fit(
        matrix, 3.0 * (rows % 2), sample_weight=1 + rows % 5
    )
    assert (matrix.nnz, matrix.indices[0]) == (400, 2_999_999)
    assert estimator.predict(matrix[:2]) == pytest.approx([0, 3], abs=0.01)
    assert estimator.feature_importances_.argmax() == 2_999_999


def test_an_estimator_prints_nothing_and_leaks_no_resources(
    as_a_library, tmp_path, monkeypatch, capfd, caplog
):
    def get_resource_usage():
        gc.collect()
        for thread in threading.enumerate():
            if thread.name.startswith("ThreadPoolExecutor"):
                thread.join(1)  # The threads of a freed pool exit asynchronously.
        return threading.active_count(), len(os.listdir("/proc/self/fd")), os.listdir()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", None)
    Regressor(rounds=2, threads=2).fit(X, y)
    initial_usage = get_resource_usage()
    with caplog.at_level(logging.INFO, "mpigbdt"):
        for _ in range(10):
            Regressor(rounds=2, threads=2).fit(X, y)
    assert "Training ended after 2 rounds" in caplog.text
    for current, initial in zip(get_resource_usage(), initial_usage, strict=True):
        assert current <= initial
    with pytest.warns(UserWarning, match="the model has no split"):
        Regressor(rounds=2).fit(X, y * 0)
    assert capfd.readouterr() == ("", "")


def test_ctrl_c_ends_a_fit_and_the_next_one_works(request):
    # A background job would ignore SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    rounds = []
    estimator = Regressor(rounds=50, threads=2)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(
            X,
            y,
            callbacks=[
                lambda round_number, *_: rounds.append(round_number),
                lambda *_: signal.raise_signal(signal.SIGINT),
            ],
        )
    assert rounds == [1]
    assert estimator.fit(X, y).model_.rounds == 50


@pytest.mark.parametrize(
    ("estimator", "table", "message"),
    [
        (Regressor(max_depth=-1), X, "model.max_depth should be"),
        (Regressor(objective="logistic"), X, "Regressor cannot have the objective logistic"),
        (Regressor(), X[:-1], "'price' has 300 rows and 'id' has 299"),
        (Regressor(), pd.concat([X, X.age], axis=1), "age"),
        (Classifier(categorical=["areas"]), X, "did you mean 'area'"),
    ],
)
def test_invalid_arguments_raise_input_errors_that_are_value_errors(estimator, table, message):
    with pytest.raises(mpigbdt.InputError, match=message) as caught:
        estimator.fit(table, y)
    assert isinstance(caught.value, ValueError)


@pytest.mark.slow
def test_training_needs_neither_mpi_nor_scikit_learn(tmp_path):
    program = """
import sys, mpigbdt
sys.modules["mpi4py.MPI"] = sys.modules["sklearn"] = None
table = {"x": [1, 2, 3, 4], "y": [1.5, 2, 3, 9]}
print(mpigbdt.train({"data": {"train": table, "target": "y"}, "model": {"rounds": 2}, "output": False}))
try:
    mpigbdt.Regressor
except mpigbdt.MpigbdtError as error:
    print(error)
del sys.modules["sklearn"]
print(mpigbdt.Regressor(rounds=3).fit([[1], [2], [3]], [1, 2, 4]).model_)
"""
    run = run_python("-c", program, cwd=tmp_path)
    assert (run.stderr, os.listdir(tmp_path)) == ("", [])
    assert all(phrase in run.stdout for phrase in ("2 rounds", "pip install scikit-learn", "3 rounds"))
