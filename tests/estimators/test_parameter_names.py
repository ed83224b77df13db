"""scikit-learn's parameter names, and the hints for unknown parameters."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import mpigbdt

FEATURES = np.random.default_rng(0).random((300, 3))
TARGET = FEATURES[:, 0] + FEATURES[:, 1] ** 2


def test_sklearn_names_give_the_same_model():
    expected = mpigbdt.Regressor(rounds=4, seed=7, threads=1).fit(FEATURES, TARGET).predict(FEATURES)
    estimator = clone(mpigbdt.Regressor(n_estimators=np.int64(4), random_state=7, n_jobs=-2))
    assert (estimator.get_params()["random_state"], estimator.get_params()["rounds"]) == (7, "auto")
    estimator = pickle.loads(pickle.dumps(estimator.fit(FEATURES, TARGET)))
    np.testing.assert_array_equal(estimator.predict(FEATURES), expected)
    assert (estimator.set_params(random_state=8).fit(FEATURES, TARGET).predict(FEATURES) != expected).any()


def test_grid_search_over_n_estimators():
    estimator = mpigbdt.Classifier(learning_rate=0.2, n_jobs=-1, random_state=np.random.RandomState(1))
    search = GridSearchCV(estimator, {"n_estimators": [1, 6]}, cv=2, scoring="neg_log_loss")
    assert len(search.fit(FEATURES, TARGET > 0.8).best_estimator_.model_.trees) == 6


@pytest.mark.parametrize(
    "params", [{"rounds": 2, "n_estimators": 2}, {"seed": 0, "random_state": 1}, {"threads": 1, "n_jobs": 1}]
)
def test_both_names_of_a_pair_are_an_error(params):
    with pytest.raises(ValueError, match="{}=.* and {}=.*set only one".format(*params)):
        mpigbdt.Regressor(**params).fit(FEATURES, TARGET)


@pytest.mark.parametrize(
    ("name", "expected_hint"),
    [
        ("num_leaves", "; did you mean max_leaves "),
        ("learning_rat", "; did you mean learning_rate "),
        ("nthread", "; did you mean threads "),
        ("max_delta_step", ": this parameter of another library is not supported"),
    ],
)
def test_unknown_parameter_gets_the_hint_of_a_config(name, expected_hint):
    with pytest.raises(TypeError, match=f"Ranker has no parameter {name}{expected_hint}"):
        mpigbdt.Ranker(**{name: 1})
    with pytest.raises(ValueError, match=f"Classifier has no parameter {name}{expected_hint}"):
        mpigbdt.Classifier().set_params(**{name: 1})
