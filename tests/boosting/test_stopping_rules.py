"""Which rounds early stopping keeps, and when a tree without a split ends training."""

import numpy as np
import pandas as pd
import pytest

import mpigbdt
from mpigbdt.model.file import to_document


def make_frame(seed=0, row_count=300, column_count=2):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((row_count, column_count))).add_prefix("x")
    return frame.assign(y=10 * frame.x0 + 0.1 * rng.normal(size=row_count))


def make_config(frame, data=None, **settings):
    return {"data": {"train": frame, "target": "y"} | (data or {}), "model": settings, "output": False}


@pytest.mark.parametrize("settings", [{"rounds": 20, "early_stopping_rounds": 3}, {"learning_rate": 0.3}])
def test_no_harmful_round_is_added_to_an_initial_model(tmp_path, settings):
    frame = make_frame()
    initial = mpigbdt.train(make_config(frame, rounds=20))
    config = make_config(frame.assign(y=-frame.y), {"valid": make_frame(1)}, init_model=initial, **settings)
    model = mpigbdt.train(config | {"output": tmp_path / "uninterrupted.json"})
    assert model.rounds == 20
    loaded = mpigbdt.load(tmp_path / "uninterrupted.json")
    assert np.array_equal(loaded.predict(frame), initial.predict(frame))
    config["output"] = tmp_path / "resumed.json"
    with pytest.raises(mpigbdt.Stopped):
        mpigbdt.train(config | {"run": {"time_limit": 0}})
    assert to_document(mpigbdt.train(config)) == to_document(model)


def test_the_search_for_rounds_may_add_none(tmp_path):
    frame = make_frame().assign(y=np.random.default_rng(1).normal(size=300))
    initial = mpigbdt.train(make_config(frame, rounds=1, min_gain=1e9))
    settings = {"learning_rate": 1, "max_depth": 8, "random_thresholds": False}
    mpigbdt.train(make_config(frame, init_model=initial, **settings) | {"output": tmp_path / "model.json"})
    assert mpigbdt.load(tmp_path / "model.json").rounds == 1


def test_a_feature_sample_without_a_split_does_not_end_training():
    settings = {"row_sample": 1, "feature_sample": 1, "feature_sample_per_tree": 0.1, "min_gain": 200}
    model = mpigbdt.train(make_config(make_frame(0, 500, 40), rounds=300, learning_rate=0.1, **settings))
    test_frame = make_frame(1, 500, 40)
    assert model.rounds == 300
    assert np.sqrt(np.mean((model.predict(test_frame) - test_frame.y) ** 2)) < 1


@pytest.mark.parametrize(
    ("data", "settings", "expected_rounds"),
    [({}, {}, 2), ({}, {"random_thresholds": True}, 10), ({"target": ["y", "x1"]}, {}, 10)],
    ids=["deterministic", "random thresholds", "random projection"],
)
def test_only_deterministic_trees_run_out_of_splits(data, settings, expected_rounds):
    settings = settings | {"row_sample": 1, "feature_sample": 1, "min_gain": 1e9, "rounds": 10}
    assert mpigbdt.train(make_config(make_frame(), data, **settings)).rounds == expected_rounds
