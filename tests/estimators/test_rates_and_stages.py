"""The estimators' exposures and offsets, and their predictions after each round."""

import numpy as np
import pytest
import sklearn
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mpigbdt
from mpigbdt import Classifier, Ranker, Regressor
from tests.support.data_files import raises_input_error
from tests.support.sample_tables import make_houses_frame

HOUSES = make_houses_frame()
X = HOUSES[["area", "age"]].rename(columns={"age": "exposure"})
YEARS = np.linspace(0.1, 2, len(X))
PRIOR = np.sin(np.arange(len(X)))
CLAIMS = np.random.default_rng(0).poisson(YEARS * X.area / 50)


def test_rates_equal_those_of_train():
    table = X.assign(y=CLAIMS, years=YEARS, prior=PRIOR)
    data = {"train": table[:200], "valid": table[200:], "target": "y", "exposure": "years", "offset": "prior"}
    model = mpigbdt.train({"data": data, "model": {"rounds": 5}, "output": False})
    eval_set = (X[200:], CLAIMS[200:], PRIOR[200:], YEARS[200:])
    estimator = Regressor(rounds=5)
    estimator.fit(X[:200], CLAIMS[:200], eval_set=eval_set, exposure=YEARS[:200], offset=PRIOR[:200])
    assert estimator.model_.history == model.history
    expected = model.predict(table)
    assert np.array_equal(estimator.predict(X, exposure=YEARS, offset=PRIOR), expected)
    assert estimator.score(X, CLAIMS, exposure=YEARS, offset=PRIOR) == r2_score(CLAIMS, expected)
    with raises_input_error("need exposure="):
        estimator.predict(X, offset=0)
    with raises_input_error("(X, target, exposure, weight)"):
        estimator.fit(X, CLAIMS, eval_set=(X, CLAIMS), exposure=YEARS)
    with raises_input_error("must be above 0"):
        estimator.fit(X, CLAIMS, exposure=0)


def test_metadata_routing_passes_the_exposure():
    pipeline = make_pipeline(StandardScaler(), Regressor(rounds=5))
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_val_score(pipeline, X, CLAIMS, params={"exposure": YEARS}, cv=KFold(2))
        pipeline.fit(X[150:], CLAIMS[150:], exposure=YEARS[150:])
        assert scores[0] == r2_score(CLAIMS[:150], pipeline.predict(X[:150], exposure=YEARS[:150]))


def test_an_offset_shifts_the_scores_of_a_classifier_and_a_ranker():
    classifier = Classifier(rounds=3).fit(X, CLAIMS > 1, offset=PRIOR)
    ranker = Ranker(rounds=3).fit(X, CLAIMS, group=np.arange(len(X)) // 10, offset=PRIOR)
    for predict in (classifier.decision_function, ranker.predict):
        np.testing.assert_allclose(predict(X, offset=PRIOR) - predict(X, offset=0), PRIOR, atol=1e-12)


@pytest.mark.parametrize(
    ("estimator", "y", "methods"),
    [
        (Regressor(), HOUSES[["price", "rooms"]], ["predict"]),
        (Classifier(), HOUSES.district, ["predict", "predict_proba", "decision_function"]),
        (Classifier(), HOUSES[["price", "rooms"]] % 2, ["predict", "predict_proba"]),
    ],
)
def test_each_stage_equals_a_fit_of_so_many_rounds(estimator, y, methods):
    estimator.set_params(rounds=4, learning_rate=0.3).fit(X, y)
    stages = {method: list(getattr(estimator, f"staged_{method}")(X)) for method in methods}
    estimator.set_params(rounds=2).fit(X, y)
    for method in methods:
        assert len(stages[method]) == 4
        assert np.array_equal(stages[method][1], getattr(estimator, method)(X))


def test_log_probabilities_and_the_stages_of_a_normal_model():
    classifier = Classifier(rounds=3).fit(X, HOUSES.district)
    np.testing.assert_allclose(np.exp(classifier.predict_log_proba(X)), classifier.predict_proba(X))
    regressor = Regressor(rounds=3, objective="normal").fit(X, HOUSES.price)
    assert np.array_equal(list(regressor.staged_predict(X))[-1], regressor.predict(X))
