"""The extreme values that the config accepts give a model that can be saved, loaded and applied."""

import sys

import numpy as np
import pytest

import mpigbdt


@pytest.mark.parametrize(
    "settings",
    [
        {"early_stopping_rounds": 2**64 - 1},
        {"seed": 2**63 - 1, "derive": "categories"},
        {"learning_rate": 1e-320, "rounds": "auto"},
        {"objective": "quantile", "alpha": 5e-324, "row_sample": 1},
        {"base_score": -1e150},
        dict.fromkeys(["l1", "l2", "min_gain", "min_child_weight"], sys.float_info.max),
        dict.fromkeys(["row_sample", "feature_sample", "feature_sample_per_tree"], 5e-324),
        {"max_leaves": 2**31 - 1, "min_samples_leaf": 2**63 - 1},
    ],
    ids=", ".join,
)
def test_extreme_value_gives_finite_predictions(tmp_path, settings):
    generator = np.random.default_rng(0)
    table = {"x": generator.random(180), "store": [f"store {index % 40}" for index in range(180)]}
    data = {"train": table | {"y": generator.random(180)}, "target": "y", "valid_fraction": 0.2}
    path = tmp_path / "model.json"
    run = {"team_size": 1_000_000}
    mpigbdt.train({"data": data, "model": {"rounds": 3} | settings, "run": run, "output": path})
    assert np.isfinite(mpigbdt.load(path).predict(table)).all()
