"""Tests `model.preset`, which decides what `rounds: auto` spends."""

import numpy as np
import pandas as pd
import pytest

import mpigbdt
from mpigbdt.config import ModelSettings
from mpigbdt.model.file import to_document
from mpigbdt.selection import defaults
from tests.boosting.test_rank_invariance import serialize_model
from tests.io.test_frame_source import get_mpi_comm
from tests.selection.test_groups import get_single_rank_comm

pytestmark = pytest.mark.multi_rank

ROW_COUNT = 1200
RNG = np.random.default_rng(0)
FEATURES = pd.DataFrame(RNG.normal(size=(ROW_COUNT, 4)), columns=[*"abcd"])
TARGET = FEATURES.a + FEATURES.b * FEATURES.c + RNG.normal(size=ROW_COUNT)


def make_config(**settings):
    return {
        "data": {"train": FEATURES.assign(y=TARGET), "target": "y"},
        "model": {"preset": "fast"} | settings,
        "run": {"threads": 1},
        "output": False,
    }


@pytest.mark.parametrize("row_count", [100, 5000, 60_000, 500_000, 5_000_000])
def test_fast_has_a_higher_learning_rate(row_count):
    balanced_choices = defaults.choose_by_size(ModelSettings(), "logistic", row_count)
    fast_choices = defaults.choose_by_size(ModelSettings(preset="fast"), "logistic", row_count)
    assert fast_choices["learning_rate"] > balanced_choices["learning_rate"]
    assert fast_choices["early_stopping_min_delta"] > balanced_choices["early_stopping_min_delta"] > 0


def test_fast_keeps_explicit_settings():
    explicit_values = {"learning_rate": 0.01, "feature_sample": 1, "early_stopping_min_delta": 0}
    choices = defaults.choose_by_size(ModelSettings(preset="fast", **explicit_values), "logistic", 5000)
    assert not choices.keys() & explicit_values.keys()


def test_fast_does_not_change_the_trees_of_fixed_rounds(comm):
    fast_model, balanced_model = (
        mpigbdt.train(make_config(preset=preset, rounds=5), comm=get_mpi_comm(comm))
        for preset in ("fast", "balanced")
    )
    assert to_document(fast_model)["trees"] == to_document(balanced_model)["trees"]
    assert fast_model.settings.early_stopping_min_delta == 0


def test_fast_runs_no_trials_in_train_cv_or_tune(comm, capsys):
    model = mpigbdt.train(make_config(), comm=get_mpi_comm(comm))
    mpigbdt.cv(make_config(), 2, get_mpi_comm(comm))
    assert "Tried" not in capsys.readouterr().err
    tuned_model = mpigbdt.tune(make_config(), 1, comm=get_mpi_comm(comm))
    assert "Tried max_depth" not in capsys.readouterr().err
    assert tuned_model.settings.learning_rate == model.settings.learning_rate == 0.07


def test_fast_gives_the_same_bytes_on_any_workers_and_across_stops(comm, tmp_path):
    config = make_config()
    expected_bytes = serialize_model(mpigbdt.train(config, comm=get_single_rank_comm(comm)))
    run_settings = {"threads": 5} if comm.size == 1 else {"threads": 1, "parallel": "features"}
    model = mpigbdt.train(config | {"run": run_settings}, comm=get_mpi_comm(comm))
    assert serialize_model(model) == expected_bytes

    config["output"] = comm.broadcast(tmp_path) / "model.json"
    for _ in range(3):
        with pytest.raises(mpigbdt.Stopped):
            mpigbdt.train(config | {"run": {"threads": 1, "time_limit": 0}}, comm=get_mpi_comm(comm))
    assert serialize_model(mpigbdt.train(config, comm=get_mpi_comm(comm))) == expected_bytes


def test_an_estimator_takes_both_settings(comm):
    settings = {"preset": "fast", "early_stopping_min_delta": 0.01}
    estimator = mpigbdt.Regressor(threads=1, comm=get_single_rank_comm(comm), **settings)
    model = mpigbdt.train(make_config(**settings), comm=get_single_rank_comm(comm))
    assert np.array_equal(estimator.fit(FEATURES, TARGET).predict(FEATURES), model.predict(FEATURES))
